"""How the training ops run under `torch.vmap`."""

from __future__ import annotations

from fa_core.backend import batching
from fa_core.backend.batching import Folding
from fa_linear.conv import ops as conv
from fa_linear.delta import ops as delta
from fa_linear.library import library
from fa_linear.norm import ops as norm

_DELTA = Folding(("q", "k", "v", "g", "beta", "initial_state", "saved", "dout", "dfinal_state"))
_CONV = Folding(("x", "initial_state"), shared=("weight", "bias"))
_NORM = Folding(("x", "gate"), shared=("weight",))

batching.register(library, delta.forward, lambda _: _DELTA)
batching.register(library, delta.backward, lambda _: _DELTA)
batching.register(library, conv.conv_forward, lambda _: _CONV)
batching.register(library, norm.norm_forward, lambda _: _NORM)
# These loop, because one call would sum the weights' gradients over all samples.
batching.register(library, conv.conv_backward)
batching.register(library, norm.norm_backward)
