"""The launches of a backward, and symbolic arguments for compiling them."""

from collections.abc import Callable
from typing import Any, NamedTuple

from cutlass import Int32, cute

from ..primitives.sequence_index import index_sequences
from ..primitives.sequence_table import Padding
from ..primitives.sequences import KEYS
from ..primitives.symbolic import current_stream, scratch_bytes
from . import backward_postprocess, backward_preprocess, symbolic, tile_listing
from .backward_pass import BackwardPass
from .block_mask import MaskCells
from .forward_program import ForwardOperands, start_forward
from .gradient_workspace import GradientWorkspace
from .inputs import AttentionInputs, batched
from .listed_passes import ListedBackwardPass
from .mask import IntervalMask
from .modifiers import Modifiers
from .query_gradient_pass import QueryGradientPass
from .scheduler import TileScheduler
from .softmax import ScoreTransform
from .tile_lists import ListScheduler, TileLists
from .variants import Gating, TiledBackwardVariant, TileShape

BackwardLaunch = Callable[[Any, AttentionInputs, cute.Tensor, BackwardPass, Int32, Any], None]


class QueryKernel(NamedTuple):
    """Finds dQ if the variant does not sum it. It may start before the sequences are indexed."""

    variant: TileShape
    launch: Callable[[Any, AttentionInputs, QueryGradientPass, Int32, Any], None]


def backward_program(
    variant: TiledBackwardVariant,
    launch: BackwardLaunch,
    *,
    floats_at_once: int = 4,
    dq_kernel: QueryKernel | None = None,
    has_gates: bool = False,
) -> tuple[Any, tuple[Any, ...]]:
    """The function that `KernelPlan.backward` calls, and symbolic arguments for it.

    `launch` gets the variant, the inputs, dout, the pass, the number of multiprocessors and the
    stream. `floats_at_once` chooses the layout of `QueryGradientSums`. A kernel that `has_gates`
    follows the plan's `Gating`.
    """
    features, sums_dq = variant.features, variant.sums_dq
    is_ordered = variant.deterministic and sums_dq

    def launch_all(*arguments: Any) -> None:
        inputs, rest = AttentionInputs.split(arguments)
        score, modifiers, rest = Modifiers.split(inputs, features, rest)
        block_mask, rest = MaskCells.split(features, rest)
        out, dout, dq, dk, dv = (batched(tensor, 4) for tensor in rest[:5])
        lse, dlse, dsinks = (batched(tensor, 3) for tensor in rest[5:8])
        has_dlse, records, sums, most_tiles, gated, staggered = rest[8:14]
        padding, (table, multiprocessors, stream) = Padding(*rest[14:16]), rest[16:]
        sequences = inputs.sequences(table, (variant.rows, variant.keys))
        workspace = GradientWorkspace.of(
            inputs, sequences, records, sums, variant.record, floats_at_once
        )
        mask = IntervalMask.of(inputs, features.has_gaps)
        to_exponent = ScoreTransform.of(inputs, features.softcap).to_exponent
        outputs = backward_preprocess.OutputTensors(
            out, dout, lse, dlse, has_dlse, inputs.sinks, dsinks, to_exponent, modifiers
        )
        heads = (dk.shape[2], inputs.q.shape[2] // dk.shape[2])  # the splits, and in each
        if not has_gates:
            staggered = Int32(1) if is_ordered else None
        if dq_kernel is not None:
            operands = ForwardOperands(inputs, out, lse, score, modifiers, block_mask)
            launch_arguments = (table, multiprocessors, stream)
            forward = start_forward(dq_kernel.variant, operands, launch_arguments, True, padding)
            gradients = QueryGradientPass.of(forward, outputs, workspace, dq, inputs.scale)
            dq_kernel.launch(dq_kernel.variant, inputs, gradients, multiprocessors, stream)
        start = backward_preprocess.DqOrdering(Int32(is_ordered), gated) if sums_dq else None
        order: Any
        if block_mask is None:
            order = TileScheduler.of(inputs, sequences, KEYS, heads[0], multiprocessors, staggered)
            order = order.sharing_bias(modifiers)
            index_sequences(inputs.cu_seqlens, sequences, stream, padding=padding)
        backward_preprocess.launch(workspace, outputs, mask, start, most_tiles, stream)
        if block_mask is not None:
            kind = {"has_key_range": features.key_range, "is_ordered": is_ordered}
            lists = TileLists.of(block_mask, sequences, KEYS, heads, **kind)
            lister = tile_listing.Lister(lists, mask, workspace)
            tile_listing.launch(lister, multiprocessors, stream)
            order = ListScheduler.over(lists)
        shared = (BackwardPass if block_mask is None else ListedBackwardPass)(
            *(dk, dv, workspace, order, mask, score, modifiers),
            *(inputs.scale, inputs.group, heads[1]),
        )
        launch(variant, inputs, dout, shared, multiprocessors, stream)
        if sums_dq:
            backward_postprocess.launch(workspace, dq, inputs.scale, most_tiles, stream)

    @cute.jit
    def backward(*arguments: Any) -> None:
        # Apart, so that the DSL leaves its branches to Python.
        launch_all(*arguments)

    dim, dim_v = features.head_dim, features.head_dim_v
    return backward, (
        *symbolic.call(features),
        *symbolic.modifiers(features, backward=True),
        *(symbolic.block_mask() if features.block_mask else ()),
        *(symbolic.rows(features, size) for size in (dim_v, dim_v, dim, dim, dim_v)),
        *(symbolic.lse(features), symbolic.lse(features)),
        symbolic.lse(features) if features.sinks else None,
        *(Int32(0), scratch_bytes(), scratch_bytes(), Int32(0)),
        *(Int32(0) for _ in Gating._fields + Padding._fields),
        *(scratch_bytes(), Int32(0), current_stream()),
    )
