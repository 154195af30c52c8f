"""The wide backward. For each chunk, one kernel writes dS and P, and another multiplies them."""

from typing import Any

import cutlass
from cutlass import Constexpr, Int64, cute

from fa_sm90._toolkit.primitives.memory import address_of
from fa_sm90._toolkit.primitives.scalar import smaller
from fa_sm90._toolkit.primitives.sequences import QUERIES
from fa_sm90._toolkit.wide.backward_pass import WideBackwardPass
from fa_sm90.wide_backward import gradients, weights
from fa_sm90.wide_backward.chunk import QueryChunk
from fa_sm90.wide_backward.variants import ChunkSizes, Sm90WideBackwardVariant


def launch(variant: Sm90WideBackwardVariant, backward: WideBackwardPass, *arguments: Any) -> None:
    slots, hulls, *sizes, stream = arguments
    _launch_chunks(
        variant, backward, address_of(slots), address_of(hulls), ChunkSizes(*sizes), stream
    )


@cute.jit
def _launch_chunks(
    variant: Constexpr[Sm90WideBackwardVariant],
    backward: WideBackwardPass,
    slots: Int64,
    hulls: Int64,
    sizes: ChunkSizes,
    stream: Any,
) -> None:
    heads, tiles = backward.inputs.k.shape[2], backward.most_tiles(QUERIES)
    for first_head in cutlass.range(0, heads, sizes.heads):
        for first_tile in cutlass.range(0, tiles, sizes.tiles):
            chunk = QueryChunk(
                *(slots, hulls, sizes.pitch, sizes.key_tiles),
                *(first_head, smaller(sizes.heads, heads - first_head)),
                *(first_tile, smaller(sizes.tiles, tiles - first_tile)),
            )
            weights.launch(variant, backward, chunk, sizes.runs, stream)
            gradients.launch(variant, backward, chunk, sizes.most_blocks, stream)
