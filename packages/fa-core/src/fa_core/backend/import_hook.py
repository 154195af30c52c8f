"""Registering rules with parts of PyTorch once they load. To import them would slow start-up."""

from __future__ import annotations

import importlib
import importlib.util
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

__all__ = ["DTENSOR", "FLOP_COUNTER", "import_after"]

DTENSOR = "torch.distributed.tensor"
FLOP_COUNTER = "torch.utils.flop_counter"


def import_after(trigger: str, rules: str) -> None:
    """Import the module named `rules` right after `trigger`, or now if that is loaded."""
    if trigger in sys.modules:
        importlib.import_module(rules)
    else:
        sys.meta_path.insert(0, _Finder(trigger, rules))


class _Finder:
    """Lets the other finders locate the trigger, and wraps the loader that they give."""

    def __init__(self, trigger: str, rules: str) -> None:
        self.trigger, self.rules, self.searching = trigger, rules, False

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name != self.trigger or self.searching:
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
