"""Choosing the backend for a problem on a device."""

from __future__ import annotations

import functools
from dataclasses import replace
from types import MappingProxyType
from typing import Any, NamedTuple

import torch

from fa_core import registry
from fa_core.backend import CachePlan, Device, Plan, Problem
from fa_core.explanation import Explanation
from fa_core.gate import ADVICE, Gate
from fa_core.registry import REFERENCE


class Choice(NamedTuple):
    backend: str | None
    refusals: dict[str, str]


def describe_device(device: torch.device) -> Device:
    if device.type != "cuda":
        return Device(device.type)
    if torch.version.hip:  # ROCm calls its GPUs "cuda", with capabilities that look like NVIDIA's
        return Device("hip")
    return Device("cuda", torch.cuda.get_device_capability(device))


def choose(
    problem: Problem, device: Device, forced: str | None = None, gate: Gate | None = None
) -> Choice:
    """The best backend that accepts the problem and, unless forced, passes the gate."""
    if forced is None and device.type in ("cpu", "meta"):
        reason = f"it runs CUDA tensors, and these are on the {device.type} device"
        return Choice(REFERENCE, dict.fromkeys(registry.entry_points(), reason))

    names = registry.entry_points() if forced is None else [forced]
    backends = {name: registry.load(name) for name in names}
    answers = {name: backend.decline(problem, device) for name, backend in backends.items()}
    refusals = {name: reason for name, reason in answers.items() if reason is not None}
    if forced is None:
        for name in registry.missing():
            if registry.is_made_for(name, device):
                refusals[name] = f"it is not installed; {registry.install_advice(name)}"
        refusals[REFERENCE] = "it is slow on a GPU, so it runs only with backend='reference'"
    accepting = (name for name in backends if name not in refusals)
    for name in sorted(accepting, key=lambda name: -backends[name].priority):
        objection = gate.objection(name) if gate and forced is None else None
        if objection is None:
            return Choice(name, refusals)
        refusals[name] = objection
    return Choice(None, refusals)


def plan(problem: Problem, device: Device, forced: str | None = None) -> Plan | CachePlan:
    """The chosen backend's plan, whatever a self-test would say. Raises if there is none."""
    name, refusals = choose(problem, device, forced)
    if name is not None:
        return _plan_of(name, problem, device)
    dtype_is_the_fault = choose(replace(problem, dtype=torch.bfloat16), device, forced).backend
    subject = "no backend accepts" if forced is None else f"backend={forced!r} does not accept"
    message = _refusal_message(subject, problem, device, refusals)
    raise (TypeError if dtype_is_the_fault else ValueError)(message)


@functools.cache
def cached_plan(problem_fields: tuple[Any, ...], gpu: torch.device, forced: str | None) -> Any:
    """The `Plan` or `CachePlan` of a call. The first call may wait for a self-test."""
    problem, device = Problem(*problem_fields), describe_device(gpu)
    gate = Gate(problem, device, gpu, may_test=True)
    name, refusals = choose(problem, device, forced, gate)
    if name is not None:
        gate.warn_of_failures(name)
        return _plan_of(name, problem, device)
    if gate.failures:
        message = _refusal_message("no backend is left for", problem, device, refusals)
        raise RuntimeError(f"{message}\n{ADVICE}")
    return plan(problem, device, forced)  # which raises


def explain(
    problem: Problem, device: Device, forced: str | None = None, gpu: torch.device | None = None
) -> Explanation:
    """With `gpu`, the self-test's known verdicts for it count too."""
    gate = None if gpu is None else Gate(problem, device, gpu, may_test=False)
    name, refusals = choose(problem, device, forced, gate)
    description = "" if name is None else _plan_of(name, problem, device).describe()
    return Explanation(name, description, MappingProxyType(refusals), gate.status if gate else "")


def _plan_of(name: str, problem: Problem, device: Device) -> Plan | CachePlan:
    backend = registry.load(name)
    return (backend.cache_plan if problem.kv_cache else backend.plan)(problem, device)


def _refusal_message(
    subject: str, problem: Problem, device: Device, refusals: dict[str, str]
) -> str:
    tensors = "q and a KV cache" if problem.kv_cache else "q, k and v"
    summary = (
        f"{subject} {tensors} of dtype {problem.dtype} with head dim {problem.head_dim} "
        f"({problem.head_dim_v} for v) on {device.arch if device.type == 'cuda' else device.type}:"
    )
    return "\n".join((summary, *(f"  {name}: {reason}" for name, reason in refusals.items())))
