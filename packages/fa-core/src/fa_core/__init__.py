"""Attention for PyTorch."""

import importlib
from typing import TYPE_CHECKING

from fa_core import linear_package
from fa_core.api.attention import attention, attention_varlen, attention_with_kvcache, explain
from fa_core.api.block_mask import BlockMask, block_mask
from fa_core.api.merge import merge_attention
from fa_core.dispatch.explanation import Explanation
from fa_core.version import __version__

__all__ = [
    "BlockMask",
    "Explanation",
    "__version__",
    "attention",
    "attention_varlen",
    "attention_with_kvcache",
    "block_mask",
    "explain",
    "merge_attention",
]

if TYPE_CHECKING:  # a type checker that saw `__getattr__` would accept any misspelt name
    import fa_linear
    from fa_core import compat as compat
    from fa_core import distributed as distributed

    linear = fa_linear
else:

    def __getattr__(name):
        if name in ("compat", "distributed"):
            return importlib.import_module(f"fa_core.{name}")
        if name != "linear":
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        globals()[name] = linear_package.require()
        return globals()[name]
