"""Choosing the backend for a problem on a device."""

from __future__ import annotations

import functools
from dataclasses import replace
from types import MappingProxyType
from typing import NamedTuple

import torch

from fa_core.backend import Backend, Device, Plan, Problem
from fa_core.dispatch import registry
from fa_core.dispatch.explanation import Explanation
from fa_core.dispatch.gate import ADVICE, Gate
from fa_core.dispatch.registry import REFERENCE


class Choice(NamedTuple):
    backend: str | None
    refusals: dict[str, str]


def choose(
    problem: Problem, device: Device, forced: str | None = None, gate: Gate | None = None
) -> Choice:
    """The best backend that accepts the problem and, unless forced, passes the gate."""
    if forced is None and device.type in ("cpu", "meta"):
        reason = f"it runs CUDA tensors, and these are on the {device.type} device"
        return Choice(REFERENCE, dict.fromkeys(registry.entry_points(), reason))

    names = registry.entry_points() if forced is None else [forced]
    backends = {name: registry.load(name) for name in names}
    answers = {name: _refusal(backend, problem, device) for name, backend in backends.items()}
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


def plan(problem: Problem, device: Device, forced: str | None = None) -> Plan:
    """The chosen backend's plan, whatever a self-test would say. Raises if there is none."""
    name, refusals = choose(problem, device, forced)
    if name is not None:
        return registry.load(name).plan(problem, device)
    dtype_is_the_fault = choose(replace(problem, dtype=torch.bfloat16), device, forced).backend
    subject = "no backend accepts" if forced is None else f"backend={forced!r} does not accept"
    message = _refusal_message(subject, problem, device, refusals)
    raise (TypeError if dtype_is_the_fault else ValueError)(message)


@functools.cache
def cached_plan(problem: Problem, gpu: torch.device, forced: str | None) -> Plan:
    """The plan of a call. The first call may wait for a self-test."""
    device = Device.of(gpu)
    gate = Gate(problem, device, gpu, may_test=True)
    name, refusals = choose(problem, device, forced, gate)
    if name is not None:
        gate.warn_of_failures(name)
        return registry.load(name).plan(problem, device)
    if gate.failures:
        message = _refusal_message("no backend is left for", problem, device, refusals)
        raise RuntimeError(f"{message}\n{ADVICE}")
    return plan(problem, device, forced)  # which raises


def is_served(problem: Problem, gpu: torch.device) -> bool:
    """Whether `cached_plan` would find a backend unforced. This too may wait for a self-test."""
    device = Device.of(gpu)
    gate = Gate(problem, device, gpu, may_test=True)
    return choose(problem, device, None, gate).backend is not None


def explain(
    problem: Problem, device: Device, forced: str | None = None, gpu: torch.device | None = None
) -> Explanation:
    """With `gpu`, the self-test's known verdicts for it count too."""
    gate = None if gpu is None else Gate(problem, device, gpu, may_test=False)
    name, refusals = choose(problem, device, forced, gate)
    description = "" if name is None else registry.load(name).plan(problem, device).describe()
    return Explanation(name, description, MappingProxyType(refusals), gate.status if gate else "")


def _refusal(backend: Backend, problem: Problem, device: Device) -> str | None:
    """The backend's own reason comes first: on the wrong GPU its features are of no interest."""
    reason = backend.decline(problem, device)
    if reason is None and (lacking := problem.features - backend.features):
        return f"it does not support {', '.join(sorted(lacking))}"
    return reason


def _refusal_message(
    subject: str, problem: Problem, device: Device, refusals: dict[str, str]
) -> str:
    tensors = "q and a KV cache" if problem.has("kv_cache") else "q, k and v"
    dtypes = f"of dtype {problem.dtype}"
    if problem.has("fp8_q"):
        dtypes = f"in FP8, for an output {dtypes},"
    elif problem.has("fp8_kv"):
        dtypes = f"of dtypes {problem.dtype} and FP8"
    summary = (
        f"{subject} {tensors} {dtypes} with head dim {problem.head_dim} "
        f"({problem.head_dim_v} for v) on {device.arch if device.type == 'cuda' else device.type}:"
    )
    return "\n".join((summary, *(f"  {name}: {reason}" for name, reason in refusals.items())))
