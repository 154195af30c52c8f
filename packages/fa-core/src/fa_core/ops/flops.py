"""Formulas for `FlopCounterMode`. As PyTorch's for SDPA, they count products and ignore masks.

They use shapes alone, so packed sequences count as equally long, and a KV cache as full.
"""

from __future__ import annotations

import torch

from fa_core.backend.flops import Shapes, register


def forward(shapes: Shapes) -> int:
    """The scores and the output."""
    return 2 * _scores(shapes) * (shapes["q"][-1] + _dim_v(shapes))


def backward(shapes: Shapes) -> int:
    """The scores again, dq and dk; the weights' gradient and dv."""
    return 2 * _scores(shapes) * (3 * shapes["q"][-1] + 2 * _dim_v(shapes))


def _dim_v(shapes: Shapes) -> int:
    return shapes["dim_v"] if shapes["v"] is None else shapes["v"][-1]


def _scores(shapes: Shapes) -> int:
    if shapes["key_indices"] is not None:
        return _query_vectors(shapes) * shapes["key_indices"][-1]
    bounds = shapes["cu_seqlens_q"]
    sequences = 1 if bounds is None else torch.sym_max(bounds[0] - 1, 1)
    return _query_vectors(shapes) * shapes["k"][-3] // sequences


def _query_vectors(shapes: Shapes) -> int:
    *batch, rows, heads, _ = shapes["q"]
    return (batch[0] if batch else 1) * rows * heads


def _on_cache(shapes: Shapes) -> int:
    if shapes["key_indices"] is not None:
        return forward(shapes)
    pages = 1 if shapes["page_table"] is None else shapes["page_table"][1]
    scores = _query_vectors(shapes) * pages * shapes["k"][1]
    return 2 * scores * (shapes["q"][-1] + _dim_v(shapes))


register(torch.ops.fa_core.attend, forward)
register(torch.ops.fa_core.attend_backward, backward)
register(torch.ops.fa_core.attend_to_cache, _on_cache)
register(torch.ops.fa_core.append_and_attend, _on_cache)
register(torch.ops.fa_core.rotate_and_attend, _on_cache)
