"""The launches of a forward, and symbolic arguments for compiling them."""

from collections.abc import Callable
from typing import Any, NamedTuple

from cutlass import Boolean, Int32, cute

from ..primitives.scalar import Divisor
from ..primitives.sequence_index import index_sequences
from ..primitives.sequence_table import Padding
from ..primitives.sequences import QUERIES, Sequences
from ..primitives.symbolic import current_stream, scratch_bytes
from . import symbolic, tile_listing
from .block_mask import MaskCells
from .forward_pass import ForwardPass
from .inputs import AttentionInputs, batched
from .listed_passes import ListedForwardPass
from .mask import IntervalMask
from .modifiers import Modifiers
from .scheduler import TileScheduler
from .softmax import ScoreTransform
from .tile_lists import ListScheduler, TileLists
from .variants import TiledVariant, TileShape

ForwardLaunch = Callable[[Any, AttentionInputs, ForwardPass, Int32, Any], None]


class ForwardOperands(NamedTuple):
    inputs: AttentionInputs
    out: cute.Tensor
    lse: cute.Tensor
    score: ScoreTransform
    modifiers: Any
    block_mask: MaskCells | None


def start_forward(
    variant: TileShape,
    operands: ForwardOperands,
    launch_arguments: tuple[cute.Tensor, Int32, Any],
    persistent: bool,
    padding: Padding | None = None,
) -> ForwardPass:
    """Launch what precedes the pass, given the scratch, the multiprocessors and the stream."""
    inputs, out, lse, score, modifiers, block_mask = operands
    (table, multiprocessors, stream), tile = launch_arguments, (variant.rows, variant.keys)
    features = variant.features
    results, mask = (out, lse, inputs.sinks), IntervalMask.of(inputs, features.has_gaps)
    if block_mask is None:
        sequences = inputs.sequences(table, tile, inputs.group)
        order = TileScheduler.of(inputs, sequences, QUERIES, inputs.k.shape[2], multiprocessors)
        order = order.sharing_bias(modifiers)
        if features.packed or (persistent and features.key_range):
            index_sequences(
                inputs.cu_seqlens, sequences, stream, release_early=persistent, padding=padding
            )
        elif persistent:
            order = order.dealing_to(multiprocessors)
            _reset_counter_if(order.dealt == 0, sequences, stream)
        group = Divisor.of(sequences.heads_in_tile)
        # ALiBi's largest scores are at the diagonal, so `row_max` settles at once from that end.
        keys = {"key_multiple": 8 if features.aligned_bias else 1, "descends": features.alibi}
        return ForwardPass(*results, order, group, mask, score, modifiers, **keys)
    sequences, heads = inputs.sequences(table, tile), (inputs.q.shape[2], Int32(1))
    lists = TileLists.of(
        block_mask, sequences, QUERIES, heads, has_key_range=inputs.key_range is not None
    )
    lister = tile_listing.Lister(lists, mask, None)
    tile_listing.launch(lister, multiprocessors, stream, persistent)
    order, alone = ListScheduler.over(lists), Divisor.of(Int32(1))
    return ListedForwardPass(*results, order, alone, mask, score, modifiers, group=inputs.group)


@cute.jit
def _reset_counter_if(wanted: Boolean, sequences: Sequences, stream: Any) -> None:
    if wanted:
        index_sequences((None, None), sequences, stream, release_early=True)


def forward_program(
    variant: TiledVariant, launch: ForwardLaunch, *, persistent: bool = True
) -> tuple[Any, tuple[Any, ...]]:
    """The function that `KernelPlan.forward` calls, and symbolic arguments for it.

    `launch` gets the variant, the inputs, the pass, the number of multiprocessors and the stream.
    A `persistent` kernel is a programmatic dependent of the one before, which may be the caller's.
    Any other has a block for each tile.
    """
    features = variant.features

    @cute.jit
    def forward(*arguments: Any) -> None:
        inputs, rest = AttentionInputs.split(arguments)
        score, modifiers, rest = Modifiers.split(inputs, features, rest)
        block_mask, (out, lse, table, multiprocessors, stream) = MaskCells.split(features, rest)
        results = batched(out, 4), batched(lse, 3)
        operands = ForwardOperands(inputs, *results, score, modifiers, block_mask)
        shared = start_forward(variant, operands, (table, multiprocessors, stream), persistent)
        launch(variant, inputs, shared, multiprocessors, stream)

    return forward, (
        *symbolic.call(features),
        *symbolic.modifiers(features),
        *(symbolic.block_mask() if features.block_mask else ()),
        symbolic.rows(features, features.head_dim_v),
        symbolic.lse(features),
        scratch_bytes(),
        Int32(0),
        current_stream(),
    )
