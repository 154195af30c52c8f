"""Linear attention for PyTorch."""

from fa_linear.delta.api import gated_delta_rule

__all__ = ["gated_delta_rule"]
