"""Linear attention for PyTorch."""

from fa_linear import nn
from fa_linear.conv.api import causal_conv1d, causal_conv1d_step
from fa_linear.delta.api import gated_delta_rule
from fa_linear.norm.api import gated_rms_norm
from fa_linear.step.api import gated_delta_rule_step

__version__ = "0.1.0"

__all__ = [
    "__version__",
    "causal_conv1d",
    "causal_conv1d_step",
    "gated_delta_rule",
    "gated_delta_rule_step",
    "gated_rms_norm",
    "nn",
]
