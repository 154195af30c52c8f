"""fa-linear, which is optional, and imported only when `fa_core.linear` is used."""

from __future__ import annotations

import importlib
from types import ModuleType

NAME = "fa_linear"
# By path, because these names on PyPI are not ours.
INSTALL_ADVICE = "run `pip install ./packages/fa-core ./packages/fa-linear` in a checkout of fa"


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
