"""What `KernelPlan` passes to each program of a backward."""

from typing import Any, NamedTuple

from cutlass import Int32, Int64, cute

from ..primitives.sequence_table import Padding
from ..primitives.symbolic import current_stream, scratch_bytes
from . import symbolic
from .backward_preprocess import OutputTensors
from .block_mask import MaskCells
from .features import Features
from .forward_program import ForwardOperands
from .inputs import AttentionInputs, batched
from .modifiers import Modifiers
from .softmax import ScoreTransform
from .variants import Gating


class BackwardArguments(NamedTuple):
    forward: ForwardOperands
    outputs: OutputTensors
    dq: cute.Tensor
    dk: cute.Tensor
    dv: cute.Tensor
    # Three parts of one allocation.
    records: cute.Tensor
    sums: cute.Tensor
    table: cute.Tensor
    most_tiles: Int32  # of queries
    gated: Int32
    staggered: Int32
    padding: Padding
    multiprocessors: Int32
    stream: Any

    @staticmethod
    def declared(features: Features) -> tuple[Any, ...]:
        dim, dim_v = features.head_dim, features.head_dim_v
        return (
            *symbolic.call(features),
            *symbolic.modifiers(features, backward=True),
            *(symbolic.block_mask() if features.block_mask else ()),
            *(symbolic.rows(features, size) for size in (dim_v, dim_v, dim, dim, dim_v)),
            *(symbolic.lse(features), symbolic.lse(features)),
            symbolic.lse(features) if features.sinks else None,
            *(Int32(0), scratch_bytes(), Int64(0), Int64(0), Int32(0)),
            *(Int32(0) for _ in Gating._fields + Padding._fields),
            *(Int32(0), current_stream()),
        )

    @staticmethod
    def of(features: Features, arguments: tuple[Any, ...]) -> "BackwardArguments":
        inputs, rest = AttentionInputs.split(arguments)
        score, modifiers, rest = Modifiers.split(inputs, features, rest)
        block_mask, rest = MaskCells.split(features, rest)
        out, dout, dq, dk, dv = (batched(tensor, 4) for tensor in rest[:5])
        lse, dlse, dsinks = (batched(tensor, 3) for tensor in rest[5:8])
        has_dlse, scratch, *starts = rest[8:12]
        sums, table = (cute.make_tensor(scratch.iterator + x, scratch.layout) for x in starts)
        to_exponent = ScoreTransform.of(inputs, features.softcap).to_exponent
        return BackwardArguments(
            ForwardOperands(inputs, out, lse, score, modifiers, block_mask),
            OutputTensors(
                out, dout, lse, dlse, has_dlse, inputs.sinks, dsinks, to_exponent, modifiers
            ),
            *(dq, dk, dv, scratch, sums, table),
            *(*rest[12:15], Padding(*rest[15:17]), *rest[17:]),
        )
