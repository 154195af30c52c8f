"""The Gated DeltaNet and KDA parts of flash-linear-attention's `fla.ops` and `fla.modules`."""

from fa_linear.compat.fla.conv import ShortConvolution, causal_conv1d, causal_conv1d_update
from fa_linear.compat.fla.delta import chunk_gated_delta_rule, fused_recurrent_gated_delta_rule
from fa_linear.compat.fla.kda import chunk_kda, fused_recurrent_kda
from fa_linear.compat.fla.norm import FusedRMSNormGated, l2norm, rms_norm_gated

__all__ = [
    "FusedRMSNormGated",
    "ShortConvolution",
    "causal_conv1d",
    "causal_conv1d_update",
    "chunk_gated_delta_rule",
    "chunk_kda",
    "fused_recurrent_gated_delta_rule",
    "fused_recurrent_kda",
    "l2norm",
    "rms_norm_gated",
]
