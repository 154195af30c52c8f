"""Registering rules once DTensor is imported. Importing it here would slow every start-up."""

from __future__ import annotations

import importlib
import importlib.util
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

DTENSOR = "torch.distributed.tensor"


def import_with_dtensor(rules: str) -> None:
    """Import the module named `rules` right after DTensor, or now if that is loaded."""
    if DTENSOR in sys.modules:
        importlib.import_module(rules)
    else:
        sys.meta_path.insert(0, _Finder(rules))


class _Finder:
    """Lets the other finders locate DTensor, and wraps the loader that they give."""

    def __init__(self, rules: str) -> None:
        self.rules, self.searching = rules, False

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name != DTENSOR or self.searching:
            return None
        self.searching = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self.searching = False
        if spec is not None and spec.loader is not None:
            loader: Any = _Loader(spec.loader, self.rules)
            spec.loader = loader
        return spec


class _Loader:
    def __init__(self, loader: Any, rules: str) -> None:
        self.loader, self.rules = loader, rules

    def __getattr__(self, name: str) -> Any:
        return getattr(self.loader, name)

    def exec_module(self, module: ModuleType) -> None:
        self.loader.exec_module(module)
        importlib.import_module(self.rules)
