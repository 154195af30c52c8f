"""fa-linear, which is optional, and imported only when `fa_core.linear` is used."""

from __future__ import annotations

import importlib
import importlib.util
from types import ModuleType

from fa_core.dispatch import versions

NAME = "fa_linear"
INSTALL_ADVICE = versions.install_advice("fa-linear")


def load() -> ModuleType | None:
    """The package, or None if it is not installed. If it is broken, its own exception is raised."""
    try:
        return importlib.import_module(NAME)
    except ModuleNotFoundError as error:
        if error.name != NAME:
            raise
        return None


def require() -> ModuleType:
    package = load()
    if package is None:
        message = f"fa_core.linear needs fa-linear, which is not installed; {INSTALL_ADVICE}"
        raise ModuleNotFoundError(message, name=NAME)
    return package


def kernel_lists() -> ModuleType | None:
    """Its module for `precompile` and `info`, or None if it is too old to have one."""
    name = f"{require().__name__}.precompile"
    return importlib.import_module(name) if importlib.util.find_spec(name) else None
