"""Attention for PyTorch."""

from typing import TYPE_CHECKING

from fa_core import linear_package
from fa_core.api import attention, attention_varlen, explain
from fa_core.explanation import Explanation
from fa_core.kvcache.api import attention_with_kvcache
from fa_core.merge import merge_attention

__version__ = "0.1.0"

__all__ = [
    "Explanation",
    "__version__",
    "attention",
    "attention_varlen",
    "attention_with_kvcache",
    "explain",
    "merge_attention",
]

if TYPE_CHECKING:  # a type checker that saw `__getattr__` would accept any misspelt name
    import fa_linear

    linear = fa_linear
else:

    def __getattr__(name):
        if name != "linear":
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        globals()[name] = linear_package.require()
        return globals()[name]
