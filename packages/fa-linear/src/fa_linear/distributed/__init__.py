"""The delta rule and the conv over a sequence that is sharded among the ranks of a group."""

from fa_linear.distributed.conv import causal_conv1d
from fa_linear.distributed.delta import gated_delta_rule

__all__ = ["causal_conv1d", "gated_delta_rule"]
