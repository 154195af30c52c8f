"""Choosing the backend for a problem on a device."""

from __future__ import annotations

import functools
from dataclasses import replace
from types import MappingProxyType
from typing import Any, NamedTuple

import torch

from fa_core import registry
from fa_core.backend import Device, Plan, Problem
from fa_core.explanation import Explanation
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


def choose(problem: Problem, device: Device, forced: str | None = None) -> Choice:
    """The backend of the highest priority that accepts the problem, and the refusals."""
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
    return Choice(max(accepting, key=lambda name: backends[name].priority, default=None), refusals)


def plan(problem: Problem, device: Device, forced: str | None = None) -> Plan:
    """The chosen backend's plan. Raises with each refusal if there is none."""
    name, refusals = choose(problem, device, forced)
    if name is not None:
        return registry.load(name).plan(problem, device)

    dtype_is_the_fault = choose(replace(problem, dtype=torch.bfloat16), device, forced).backend
    subject = "no backend accepts" if forced is None else f"backend={forced!r} does not accept"
    summary = (
        f"{subject} q, k and v of dtype {problem.dtype} with head dim {problem.head_dim} "
        f"({problem.head_dim_v} for v) on {device.arch if device.type == 'cuda' else device.type}:"
    )
    lines = (f"  {name}: {reason}" for name, reason in refusals.items())
    raise (TypeError if dtype_is_the_fault else ValueError)("\n".join((summary, *lines)))


@functools.cache
def cached_plan(problem_fields: tuple[Any, ...], device: torch.device, forced: str | None) -> Plan:
    return plan(Problem(*problem_fields), describe_device(device), forced)


def explain(problem: Problem, device: Device, forced: str | None = None) -> Explanation:
    name, refusals = choose(problem, device, forced)
    description = "" if name is None else registry.load(name).plan(problem, device).describe()
    return Explanation(name, description, MappingProxyType(refusals))
