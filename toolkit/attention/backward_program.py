"""The launches of a backward."""

from collections.abc import Callable
from typing import Any

from cutlass import Int32, cute

from ..primitives.memory import address_of
from ..primitives.scalar import Divisor
from ..primitives.sequence_index import index_sequences
from ..primitives.sequences import KEYS
from . import backward_postprocess, backward_preprocess, tile_listing
from .backward_arguments import BackwardArguments
from .backward_pass import BackwardPass
from .features import Features
from .forward_program import start_forward
from .gradient_workspace import GradientWorkspace, RowProducts
from .inputs import AttentionInputs
from .listed_passes import ListedBackwardPass
from .mask import IntervalMask
from .query_gradient_pass import QueryGradientPass
from .scheduler import TileScheduler
from .tile_lists import ListScheduler, TileLists
from .variants import TiledBackwardVariant, TileShape

BackwardLaunch = Callable[[Any, AttentionInputs, cute.Tensor, BackwardPass, Int32, Any], None]


QueryGradientLaunch = Callable[[Any, AttentionInputs, QueryGradientPass, Int32, Any], None]
Program = tuple[Any, tuple[Any, ...]]


def backward_program(
    variant: TiledBackwardVariant,
    launch: BackwardLaunch,
    *,
    floats_at_once: int = 4,
    has_gates: bool = False,
    overlaps_launches: bool = False,
) -> Program:
    """The function that `KernelPlan.backward` calls, and symbolic arguments for it.

    `launch` gets the variant, the inputs, dout, the pass, the number of multiprocessors and the
    stream. `floats_at_once` chooses the layout of `QueryGradientSums`. A kernel that `has_gates`
    follows the plan's `Gating`. One that `overlaps_launches` is a programmatic dependent, and so
    are those around it.
    """
    features, sums_dq = variant.features, variant.sums_dq
    is_ordered = variant.deterministic and sums_dq

    def launch_all(given: BackwardArguments) -> None:
        inputs, _, _, score, modifiers, block_mask = given.forward
        multiprocessors, stream = given.multiprocessors, given.stream
        sequences = inputs.sequences(given.table, (variant.rows, variant.keys))
        workspace = GradientWorkspace.of(
            inputs, sequences, given.records, given.sums, variant.record, floats_at_once
        )
        mask = IntervalMask.of(inputs, features.has_gaps)
        splits = given.dk.shape[2]
        heads = (splits, inputs.q.shape[2] // splits)  # and those in each
        if features.packed:
            index_sequences(inputs.cu_seqlens, sequences, stream, padding=given.padding)
        start = backward_preprocess.DqOrdering(Int32(is_ordered), given.gated) if sums_dq else None
        around = (given.most_tiles, overlaps_launches, stream)
        backward_preprocess.launch(workspace, given.outputs, mask, start, *around)
        order: Any
        if block_mask is None:
            staggered = given.staggered if has_gates else Int32(1) if is_ordered else None
            order = TileScheduler.of(inputs, sequences, KEYS, splits, multiprocessors, staggered)
            order = order.sharing_bias(modifiers)
        else:
            kind = {"has_key_range": features.key_range, "is_ordered": is_ordered}
            lists = TileLists.of(block_mask, sequences, KEYS, heads, **kind)
            lister = tile_listing.Lister(lists, mask, workspace)
            tile_listing.launch(lister, multiprocessors, stream, overlaps_launches)
            order = ListScheduler.over(lists)
        shared = (BackwardPass if block_mask is None else ListedBackwardPass)(
            *(given.dk, given.dv, workspace, order, mask, score, modifiers),
            *(inputs.scale, inputs.group, Divisor.of(heads[1])),
        )
        launch(variant, inputs, given.outputs.dout, shared, multiprocessors, stream)
        if sums_dq:
            backward_postprocess.launch(workspace, given.dq, inputs.scale, *around)

    return _program(features, launch_all)


def query_gradient_program(variant: TileShape, launch: QueryGradientLaunch) -> Program:
    """What precedes a backward that does not sum dQ. Being apart, the two compile side by side."""

    def launch_all(given: BackwardArguments) -> None:
        inputs, places = given.forward.inputs, (given.multiprocessors, given.stream)
        forward = start_forward(variant, given.forward, (given.table, *places), True, given.padding)
        products = RowProducts(address_of(given.sums), inputs.q.shape[2], inputs.q.shape[1])
        gradients = QueryGradientPass.of(forward, given.outputs, products, given.dq, inputs.scale)
        launch(variant, inputs, gradients, *places)

    return _program(variant.features, launch_all)


def _program(features: Features, launch_all: Callable[[BackwardArguments], None]) -> Program:
    @cute.jit
    def backward(*arguments: Any) -> None:
        # Apart, so that the DSL leaves its branches to Python.
        launch_all(BackwardArguments.of(features, arguments))

    return backward, BackwardArguments.declared(features)
