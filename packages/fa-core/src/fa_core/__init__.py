"""Attention for PyTorch."""

from fa_core.api import attention, attention_varlen, explain
from fa_core.explanation import Explanation
from fa_core.merge import merge_attention

__version__ = "0.1.0"

__all__ = [
    "Explanation",
    "__version__",
    "attention",
    "attention_varlen",
    "explain",
    "merge_attention",
]
