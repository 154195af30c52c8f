"""Linear attention for PyTorch."""

import importlib
from typing import TYPE_CHECKING

from fa_linear import _toolkit  # noqa: F401 (first, as it checks the version of core)

# isort: split
from fa_core.backend import import_hook
from fa_linear import batching_rules, nn  # noqa: F401 (it registers them)
from fa_linear.conv.api import causal_conv1d, causal_conv1d_step
from fa_linear.delta.api import gated_delta_rule
from fa_linear.norm.api import gated_rms_norm
from fa_linear.step.api import gated_delta_rule_step

__version__ = "0.9.0"

__all__ = [
    "__version__",
    "causal_conv1d",
    "causal_conv1d_step",
    "gated_delta_rule",
    "gated_delta_rule_step",
    "gated_rms_norm",
    "nn",
]

import_hook.import_after(import_hook.DTENSOR, "fa_linear.dtensor_rules")
import_hook.import_after(import_hook.FLOP_COUNTER, "fa_linear.flops")

if TYPE_CHECKING:  # a type checker that saw `__getattr__` would accept any misspelt name
    from fa_linear import distributed as distributed
else:

    def __getattr__(name):
        if name != "distributed":
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return importlib.import_module("fa_linear.distributed")
