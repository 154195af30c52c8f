"""Attention for PyTorch."""

import importlib
from typing import TYPE_CHECKING

from fa_core import import_hook, linear_package
from fa_core.api import attention, attention_varlen, explain
from fa_core.explanation import Explanation
from fa_core.kvcache.api import attention_with_kvcache
from fa_core.merge import merge_attention

__version__ = "0.2.0"

__all__ = [
    "Explanation",
    "__version__",
    "attention",
    "attention_varlen",
    "attention_with_kvcache",
    "explain",
    "merge_attention",
]

import_hook.import_after(import_hook.DTENSOR, "fa_core.dtensor.rules")
import_hook.import_after(import_hook.FLOP_COUNTER, "fa_core.flops")

if TYPE_CHECKING:  # a type checker that saw `__getattr__` would accept any misspelt name
    import fa_linear
    from fa_core import distributed as distributed

    linear = fa_linear
else:

    def __getattr__(name):
        if name == "distributed":
            return importlib.import_module("fa_core.distributed")
        if name != "linear":
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        globals()[name] = linear_package.require()
        return globals()[name]
