"""The launches of the backward, and symbolic arguments for compiling them."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from cutlass import Int32, Uint8, cute

from ..attention import symbolic
from ..attention.inputs import AttentionInputs, batched
from ..attention.mask import IntervalMask
from ..attention.softmax import ScoreTransform
from ..decode.arguments import KeyLists
from ..primitives.memory import address_of
from ..primitives.scalar import Divisor
from ..primitives.sequence_index import index_sequences
from ..primitives.symbolic import current_stream, scalars, scratch_bytes, take
from . import backward_preprocess
from .backward_pass import GradientTensors, WideBackwardPass
from .query_rows import Records
from .variants import GradientVariant


def backward_program(
    variant: GradientVariant, launch: Callable[..., None], *own_arguments: Any
) -> tuple[Any, tuple[Any, ...]]:
    """The function that `WidePlan.backward` calls, and symbolic arguments for it.

    `launch` gets the variant, the pass, the variant's own arguments and the stream.
    """
    features = variant.features

    def launch_all(*arguments: Any) -> None:
        inputs, others = AttentionInputs.split(arguments)
        rest = iter(others)
        lists = take(KeyLists, rest) if features.key_indices else None
        given, (records, table, *own, stream) = take(GradientTensors, rest), rest
        by_row, by_head = (batched(x, 4) for x in given[:5]), (batched(x, 3) for x in given[5:8])
        sequences = inputs.sequences(table, (variant.kept_rows, variant.kept_rows), inputs.group)
        shared = WideBackwardPass(
            *(inputs, GradientTensors._make((*by_row, *by_head, *given[8:])), lists),
            *(Records(address_of(records), *inputs.q.shape[1:3]), sequences),
            *(IntervalMask.of(inputs), ScoreTransform.of(inputs, features.softcap)),
            Divisor.of(inputs.group),
        )
        if features.packed:
            index_sequences(inputs.cu_seqlens, sequences, stream)
        backward_preprocess.launch(shared, stream)
        launch(variant, shared, *own, stream)

    @cute.jit
    def wide_backward(*arguments: Any) -> None:
        # Apart, so that the DSL leaves its branches to Python.
        launch_all(*arguments)

    dim, dim_v = features.head_dim, features.head_dim_v
    of_keys = replace(features, dtype="float32") if variant.sums_dk_dv else features
    tensors = GradientTensors(
        out=symbolic.rows(features, dim_v),
        dout=symbolic.rows(features, dim_v),
        dq=symbolic.rows(features, dim),
        dk=symbolic.rows(of_keys, dim),
        dv=None if features.latent else symbolic.rows(of_keys, dim_v),
        lse=symbolic.lse(features),
        dlse=symbolic.lse(features),
        dsinks_by_row=symbolic.lse(features) if features.sinks else None,
        bias=symbolic.scores(Uint8) if features.bias else None,
        has_dlse=Int32(0),
    )
    lists = scalars(KeyLists() * features.key_indices)
    scratch = (scratch_bytes(), scratch_bytes(), *own_arguments)
    return wide_backward, (*symbolic.call(features), *lists, *tensors, *scratch, current_stream())
