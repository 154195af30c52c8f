"""The main loop of both kernels of the backward: a block keeps 32 rows while the others stream.

Four warps share a fragment, and each has a quarter of the columns of its operands and gradients.
Each sums a quarter of S and dP over the four, and gives all of them its part of dS and P.
"""

from dataclasses import dataclass
from typing import Any

import cutlass
from cutlass import Constexpr, Float32, Int32, Int64, cute

from ..primitives import fragment
from ..primitives.fragment import FRAGMENT_ROWS
from ..primitives.memory import address_of, load, registers, shared_base, store
from ..primitives.scalar import lane_index, select, warp_index
from ..primitives.sequences import KEYS, QUERIES
from .backward_pass import WideBackwardPass
from .columns import ColumnShare
from .stream import TileStream
from .variants import THREADS, GradientKernel, WideBackwardVariant

_SHARERS = 4  # warps, and as many words in a lane's part of a 16 x 16 left operand
_WIDTH = 16


def launch(variant: WideBackwardVariant, backward: WideBackwardPass, stream: Any) -> None:
    for kernel in (variant.of_queries, variant.of_keys):
        _launch(kernel, backward, stream)


def _launch(kernel: GradientKernel, backward: WideBackwardPass, stream: Any) -> None:
    function = attention_wide_dk_dv if kernel.keeps_keys else attention_wide_dq
    tiles = backward.most_tiles(KEYS if kernel.keeps_keys else QUERIES)
    function(kernel, backward).launch(
        grid=(tiles, backward.inputs.k.shape[2], 1),
        block=THREADS,
        smem=kernel.memory.size,
        min_blocks_per_mp=1,
        stream=stream,
    )


@cute.kernel
def attention_wide_dq(kernel: Constexpr[GradientKernel], backward: WideBackwardPass) -> None:
    if backward.has_work(QUERIES, cute.arch.block_idx()[0]):
        QuarterFragment.open(kernel, backward).run()


@cute.kernel
def attention_wide_dk_dv(kernel: Constexpr[GradientKernel], backward: WideBackwardPass) -> None:
    if backward.has_work(KEYS, cute.arch.block_idx()[0]):
        QuarterFragment.open(kernel, backward).run()


@dataclass(frozen=True)
class QuarterFragment:
    """Its pairs are (q, dout) and (dq,), or (k, v) and (dk, dv). Latent keys are one tensor."""

    kernel: GradientKernel
    backward: WideBackwardPass
    share: ColumnShare
    kept: Any  # `QueryRows` or `KeyRows`
    stream: TileStream
    note: Any  # of the row whose scores this thread finishes
    operands: list[cute.Tensor]
    gradients: list[cute.Tensor]

    @staticmethod
    def open(kernel: GradientKernel, backward: WideBackwardPass) -> "QuarterFragment":
        inputs, is_latent = backward.inputs, kernel.features.latent
        tile, kv_head, _ = cute.arch.block_idx()
        queries, keys = backward.describe(KEYS if kernel.keeps_keys else QUERIES, tile, kv_head)
        of_queries, of_keys = (
            (inputs.q, backward.tensors.dout),
            (inputs.k, inputs.v)[: 2 - is_latent],
        )
        sides: list[tuple[Any, Any]] = [(queries, of_queries), (keys, of_keys)]
        (kept, tensors), (streamed, streamed_tensors) = sides[::-1] if kernel.keeps_keys else sides
        stream = TileStream.open(kernel, streamed, *streamed_tensors)

        share, operands = ColumnShare(_WIDTH * _quarter(), _WIDTH), []
        for tensor in tensors:
            # Any row will do for one that does not exist: its scores are hidden, or never stored.
            starts = [select(x != 0, x, address_of(tensor)) for x in _own_rows(kept, tensor)]
            operands.append(share.load(starts, tensor.shape[3], tensor.element_type))
        with_gradients = tensors if kernel.keeps_keys else tensors[:1]
        gradients = [share.accumulator(tensor.shape[3]) for tensor in with_gradients]
        note = kept.note(kept.row(_own_row(_quarter() & 1)))
        return QuarterFragment(kernel, backward, share, kept, stream, note, operands, gradients)

    @cute.jit
    def run(self) -> None:
        for step in cutlass.range(self.stream.steps, unroll=1):
            self._step(step)
        self._store()

    def _step(self, step: Int32) -> None:
        share, features = self.share, self.kernel.features
        first, second = self.stream.take(step)
        scores = share.partial_scores(self.operands[0], first, features.head_dim)
        dprobs = share.partial_scores(self.operands[-1], second, features.head_dim_v)
        own = self._own_weights(step, self._own_sums(scores, dprobs))
        dscores, probs = self._all_weights(own)
        share.accumulate(self.gradients[0], dscores, first, features.head_dim)
        if self.kernel.keeps_keys:
            share.accumulate(self.gradients[-1], probs, second, features.head_dim_v)

    def _own_sums(self, scores: cute.Tensor, dprobs: cute.Tensor) -> list[Float32]:
        """Two neighbouring scores and their dP: the word of the fragment that is this warp's."""
        for word in range(_SHARERS):
            values = [x[2 * word + i] for x in (scores, dprobs) for i in range(2)]
            store(self._partial(word, _quarter()), values)
        _wait_for_sharers()
        parts = [load(self._partial(_quarter(), giver), Float32, 4) for giver in range(_SHARERS)]
        return [(a + b) + (c + d) for a, b, c, d in zip(*parts, strict=True)]

    def _own_weights(self, step: Int32, sums: list[Float32]) -> cute.Tensor:
        """Their dS and their P, in 16 bits."""
        exact, column = registers(4, Float32), 8 * (_quarter() >> 1) + fragment.own_column()
        for i in range(2):
            notes = (self.note, self.stream.note(step, column + i))
            query, key = notes[::-1] if self.kernel.keeps_keys else notes
            dscore, exact[2 + i] = self.backward.weights(query, key, sums[i], sums[2 + i])
            exact[i] = dscore * self.backward.inputs.scale if self._joins_gradients else dscore
        rounded = registers(4, self.backward.inputs.q.element_type)
        fragment.narrow(exact, rounded)
        return rounded

    def _all_weights(self, own: cute.Tensor) -> list[cute.Tensor]:
        """The fragment's dS and P, as left operands."""
        words = cute.recast_tensor(own, Int32)
        store(self._weights(_quarter()), [words[0], words[1]])
        _wait_for_sharers()
        dscores, probs = registers(_SHARERS, Int32), registers(_SHARERS, Int32)
        for word in range(_SHARERS):
            dscores[word], probs[word] = load(self._weights(word), Int32, 2)
        return [cute.recast_tensor(x, own.element_type) for x in (dscores, probs)]

    def _store(self) -> None:
        tensors, kernel, scale = self.backward.tensors, self.kernel, self.backward.inputs.scale
        if not self._joins_gradients:
            fragment.scale_rows(self.gradients[0], [scale, scale])
        targets = (tensors.dk, tensors.dv) if kernel.keeps_keys else (tensors.dq,)
        for gradient, target in zip(self.gradients, targets, strict=False):
            rows, dim = _own_rows(self.kept, target), target.shape[3]
            if kernel.keeps_keys and kernel.features.key_indices:
                self.share.add_floats(gradient, rows, dim, kernel.floats_at_once)
            else:
                self.share.store(gradient, rows, dim, target.element_type)

    @property
    def _joins_gradients(self) -> bool:
        """Whether dV is added to dK, which therefore cannot be scaled at the end."""
        return self.kernel.keeps_keys and self.kernel.features.latent

    def _partial(self, taker: Int32 | int, giver: Int32 | int) -> Int32:
        number = ((warp_index() & -_SHARERS) + taker) * _SHARERS + giver
        return self._buffer("partial_scores") + 16 * (32 * number + lane_index())

    def _weights(self, giver: Int32 | int) -> Int32:
        number = (warp_index() & -_SHARERS) + giver
        return self._buffer("weights") + 8 * (32 * number + lane_index())

    def _buffer(self, name: str) -> Int32:
        """The block's barrier in the next step lets it be written again."""
        return shared_base() + self.kernel.memory.buffers[name]


def _quarter() -> Int32:
    return warp_index() & (_SHARERS - 1)


def _own_row(half: Int32 | int) -> Int32:
    """Within the block's tile."""
    return FRAGMENT_ROWS * (warp_index() >> 2) + fragment.own_row(half)


def _own_rows(rows: Any, tensor: cute.Tensor) -> list[Int64]:
    return [rows.addresses(rows.row(_own_row(half)), [tensor])[0] for half in range(2)]


def _wait_for_sharers() -> None:
    cute.arch.barrier(barrier_id=1 + (warp_index() >> 2), number_of_threads=32 * _SHARERS)
