"""Which backends are installed, and how to install the others."""

from __future__ import annotations

import functools
from importlib import metadata
from typing import NamedTuple

from fa_core import reference
from fa_core.backend import ENTRY_POINT_GROUP, Backend, Device
from fa_core.dispatch import versions

REFERENCE = "reference"


class _Package(NamedTuple):
    name: str
    capability_majors: tuple[int, ...]
    companions: tuple[str, ...] = ()  # the packages that run what it declines


# Used only to give advice. Backends are found through their entry points.
_PACKAGES = {
    "sm90": _Package("fa-sm90", (9,)),
    "sm100": _Package("fa-sm100", (10,), companions=("fa-sm120",)),
    "sm120": _Package("fa-sm120", (8, 10, 11, 12)),
}


@functools.cache
def entry_points() -> dict[str, metadata.EntryPoint]:
    """The installed kernel backends by name. This imports none of them."""
    found = metadata.entry_points(group=ENTRY_POINT_GROUP)
    return {entry.name: entry for entry in sorted(found, key=lambda entry: entry.name)}


def load(name: str) -> Backend:
    """Import a backend. If it is installed but broken, its own exception is raised."""
    if name == REFERENCE:
        return reference.backend
    if name not in entry_points():
        choices = ", ".join(repr(choice) for choice in (*entry_points(), REFERENCE))
        advice = f". To add it, {install_advice(name)}" if name in _PACKAGES else ""
        raise ValueError(
            f"backend must be None or one of {choices}, got {name!r}, "
            f"which is not installed{advice}"
        )
    entry = entry_points()[name]
    assert entry.dist is not None
    versions.refuse_before_import(entry.dist)
    backend: Backend = entry.load()
    versions.check_api_version(entry.dist, backend)
    return backend


def missing() -> list[str]:
    """The backends that exist and are not installed."""
    return [name for name in _PACKAGES if name not in entry_points()]


def is_made_for(name: str, device: Device) -> bool:
    return device.type == "cuda" and device.capability[0] in _PACKAGES[name].capability_majors


def install_advice(name: str) -> str:
    package = _PACKAGES[name]
    return versions.install_advice(package.name, *package.companions)
