"""The launches of the forward and of the backward, and symbolic arguments for compiling them."""

from typing import Any, NamedTuple, TypeVar

from cutlass import Float32, Int32, Int64, cute
from cutlass.cute.runtime import make_fake_tensor

from fa_linear._toolkit.primitives import symbolic
from fa_linear._toolkit.primitives.sequence_index import index_sequences
from fa_linear._toolkit.primitives.sequence_table import SequenceTable
from fa_linear._toolkit.primitives.sequences import Sequences
from fa_linear.delta.kernels.chunk_scan import BoundaryStates, ChunkScan, ScanTensors
from fa_linear.delta.kernels.config import DeltaConfig
from fa_linear.delta.kernels.gradients import DeltaGradientTensors, gradients
from fa_linear.delta.kernels.layouts import CHUNK
from fa_linear.delta.kernels.prepare import prepare
from fa_linear.delta.kernels.problem import DeltaProblem, GatedProblem
from fa_linear.delta.kernels.scan import scan_sequences
from fa_linear.delta.kernels.warp_scan import WarpScan
from fa_linear.delta.kernels.warpgroup_scan import WarpgroupScan

Program = tuple[Any, tuple[Any, ...]]
_Gated = TypeVar("_Gated", bound=GatedProblem)


class _DeltaArguments(NamedTuple):
    """The arguments that both programs begin with."""

    q: cute.Tensor
    k: cute.Tensor
    v: cute.Tensor
    cu_seqlens: Any
    table: Int64
    records: Int64
    chunks: Int32
    splits: Int64
    split_spacing: Int32
    longest_unsplit: Int32
    scan_solves: Int32
    normalize: Int32


def forward_program(config: DeltaConfig) -> Program:
    @cute.jit
    def forward(*arguments: Any) -> None:
        problem, tensors, states = begin_forward(config, GatedProblem, arguments)
        prepare(problem, arguments[-1])
        scan_sequences(_scan_kind(config), problem, tensors, states, arguments[-1])

    return forward, forward_arguments(config)


def backward_program(config: DeltaConfig) -> Program:
    @cute.jit
    def backward(*arguments: Any) -> None:
        problem, tensors, states, results = begin_backward(config, arguments)
        scan_sequences(_scan_kind(config), problem, tensors, states, arguments[-1])
        gradients(problem, tensors, results, arguments[-1])

    return backward, (*backward_arguments(config), symbolic.current_stream())


def forward_arguments(config: DeltaConfig) -> tuple[Any, ...]:
    own = (_symbolic_rows(config, config.dv), *symbolic_gates(), Int64(0), Int64(0))
    return *_common_arguments(config), *own, symbolic.current_stream()


def begin_forward(
    config: DeltaConfig, kind: type[_Gated], arguments: tuple[Any, ...]
) -> tuple[_Gated, ScanTensors, BoundaryStates]:
    problem, (out, *gates, initial, final, _) = _begin(config, arguments)
    states = BoundaryStates(initial, Int64(0), final)
    return kind.of(problem, *gates), ScanTensors(out, None, Int64(0)), states


def backward_arguments(config: DeltaConfig) -> tuple[Any, ...]:
    """A program adds its own, and the stream."""
    rows = (_symbolic_rows(config, dim) for dim in (config.dk, config.dk, config.dv, config.dv))
    return *_common_arguments(config), *rows, *(Int64(0) for _ in range(6))


def begin_backward(
    config: DeltaConfig, arguments: tuple[Any, ...]
) -> tuple[DeltaProblem, ScanTensors, BoundaryStates, DeltaGradientTensors]:
    problem, (dq, dk, dv, dout, dg, dbeta, checkpoints, *rest) = _begin(config, arguments)
    tensors, results = ScanTensors(dv, dout, checkpoints), DeltaGradientTensors(dq, dk, dg, dbeta)
    return problem, tensors, BoundaryStates(*rest[:3]), results


def symbolic_gates() -> tuple[Int64, Int64, Float32]:
    return Int64(0), Int64(0), Float32(1)


def _begin(config: DeltaConfig, arguments: tuple[Any, ...]) -> tuple[DeltaProblem, tuple[Any, ...]]:
    """Index the sequences, and return the problem and the arguments that it does not hold."""
    given, stream = _DeltaArguments._make(arguments[: len(_DeltaArguments._fields)]), arguments[-1]
    count, rows = given.k.shape[:2]
    if config.packed:
        count = SequenceTable.sequences(given.cu_seqlens.shape[0])
    sequences = Sequences(given.table, count, (rows, rows), Int32(1), (CHUNK, CHUNK), config.packed)
    if config.packed:
        index_sequences((given.cu_seqlens, given.cu_seqlens), sequences, stream)
    problem = DeltaProblem(config, given.q, given.k, given.v, sequences, *given[5:])
    return problem, arguments[len(given) :]


def _scan_kind(config: DeltaConfig) -> type[ChunkScan]:
    return WarpgroupScan if config.tuning.warpgroups else WarpScan


def _common_arguments(config: DeltaConfig) -> _DeltaArguments:
    q, k, v = (_symbolic_rows(config, dim) for dim in (config.dk, config.dk, config.dv))
    cu_seqlens = symbolic.vector(Int32) if config.packed else None
    scratch = (Int64(0), Int64(0), Int32(0), Int64(0))
    return _DeltaArguments(q, k, v, cu_seqlens, *scratch, *(Int32(0) for _ in range(4)))


def _symbolic_rows(config: DeltaConfig, dim: int) -> cute.Tensor:
    dtype = symbolic.element_type(config.dtype)
    shape = (*(cute.sym_int32() for _ in range(3)), dim)
    stride = (*(cute.sym_int64(divisibility=8) for _ in range(3)), 1)
    return make_fake_tensor(dtype, shape, stride, assumed_align=16)
