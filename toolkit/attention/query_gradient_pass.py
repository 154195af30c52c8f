"""dQ in a pass of its own, as far as it does not depend on how a kernel loads and multiplies.

It has the forward's tiles, so a block sums its rows' dQ in registers, in a fixed order. It runs
first, and leaves each row's out . dout for the pass that finds dK and dV.
"""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

from cutlass import Float32, Int32, Int64, cute

from ..primitives import fragment
from ..primitives.memory import address_of, load, store_if
from ..primitives.scalar import LOG2_E, lane_index, select, smaller
from ..primitives.tile import Tile
from .backward_preprocess import OutputTensors
from .forward_pass import ForwardPass, ForwardWork, QueryFragment
from .gradient_workspace import RowProducts
from .score_gradients import ScoreGradients
from .softmax import any_is_large, sum_across_quad


class FetchedRow(NamedTuple):
    out: list[list[Float32]]  # this lane's chunks
    lse: Float32
    dlse: Float32


class DqFragment(NamedTuple):
    """One fragment. Each list has an entry for each of this thread's two rows."""

    rows: QueryFragment
    lse: list[Float32]
    delta: list[Float32]
    has_large_lse: Any  # with modifiers


@dataclass(frozen=True)
class QueryGradientPass:
    forward: ForwardPass
    outputs: OutputTensors
    products: RowProducts
    dq: cute.Tensor
    scale: Float32

    @staticmethod
    def of(
        forward: ForwardPass,
        outputs: OutputTensors,
        products: RowProducts,
        dq: cute.Tensor,
        scale: Float32,
    ) -> "QueryGradientPass":
        if forward.modifiers is not None:  # the other pass adds to dbias
            given = forward.modifiers.given._replace(dbias=None)
            forward = replace(forward, modifiers=replace(forward.modifiers, given=given))
        return QueryGradientPass(forward, outputs, products, dq, scale)

    def fetch(self, work: ForwardWork, rows: QueryFragment) -> list[FetchedRow]:
        """Start reading what `queries` needs of this thread's two rows."""
        outputs, batch, fetched = self.outputs, work.queries.batch, []
        for half in range(2):
            token = _token(work, rows, half)
            start = address_of(outputs.out, batch, token, rows.head)
            places = (start + Int64(16 * smaller(chunk, self._chunks - 1)) for chunk in self._own)
            out = [load(place, outputs.out.element_type, 8) for place in places]
            (lse,), (dlse,) = (
                load(address_of(tensor, batch, rows.head, token), Float32)
                for tensor in (outputs.lse, outputs.dlse)
            )
            fetched.append(FetchedRow(out, lse, dlse))
        return fetched

    def queries(
        self, work: ForwardWork, rows: QueryFragment, fetched: list[FetchedRow], dout: Tile
    ) -> DqFragment:
        """`dout` starts at the fragment's first row, and is 0 past the head dim."""
        outputs, lses, deltas = self.outputs, [], []
        is_large = None if rows.modifiers is None else any_is_large([x.lse for x in fetched])
        for half, seen in enumerate(rows.seen_keys()):
            out, lse, dlse = fetched[half]
            at = (work.queries.batch, rows.head, _token(work, rows, half))
            product = self._row_product(out, dout, half)
            exists = rows.first + fragment.own_row(half) < work.queries.length
            store_if(exists & ((lane_index() & 3) == 0), self.products.address(*at), [product])
            # An lse of +inf makes every probability of the row 0.
            is_blind = self.forward.mask.sees_nothing(seen, lse)
            lse = lse if is_large is None else select(is_large, Float32(0), lse)
            lses.append(select(is_blind, Float32(Float32.inf), lse * LOG2_E))
            deltas.append(product - select(outputs.has_dlse != 0, dlse, 0.0))
        return DqFragment(rows, lses, deltas, is_large)

    def gradients(
        self, queries: DqFragment, scores: cute.Tensor, first_key: Int32
    ) -> ScoreGradients:
        def of_rows(name: str) -> list[Float32]:
            return [getattr(queries, name)[fragment.half(i)] for i in range(cute.size(scores))]

        rows, forward = queries.rows, self.forward
        mask, indices = (
            partial(rows.mask, scores, first_key),
            partial(rows.indices, scores, first_key),
        )
        known = (mask, indices, of_rows, lambda: queries.has_large_lse)
        return ScoreGradients(forward.score, forward.modifiers, self.dq.element_type, *known)

    def store(self, work: ForwardWork, rows: QueryFragment, dq: cute.Tensor) -> None:
        """A row that sees no key gets 0, even if its q or dout is NaN."""
        span, seen = work.queries, rows.seen_keys()
        for i in range(cute.size(dq)):
            dq[i] = select(seen[fragment.half(i)].is_empty, Float32(0), dq[i] * self.scale)
        fragment.store_rows(dq, self.dq, span.batch, span.start + rows.first, rows.head, span.end)

    def _row_product(self, out: list[list[Float32]], dout: Tile, half: int) -> Float32:
        total = Float32(0)
        for index, values in enumerate(out):
            panel, first = divmod(4 * index, 8)
            place = dout.view(panel=panel).chunk(fragment.own_row(half), first + (lane_index() & 3))
            for a, b in zip(values, load(place, dout.dtype, 8), strict=True):
                total += Float32(a) * Float32(b)
        return sum_across_quad(total)

    @property
    def _chunks(self) -> int:
        return int(self.outputs.out.shape[3]) // 8

    @property
    def _own(self) -> list[Int32]:
        """The chunks of a row that this lane multiplies."""
        return [first + (lane_index() & 3) for first in range(0, self._chunks, 4)]


def _token(work: ForwardWork, rows: QueryFragment, half: int) -> Int32:
    return work.queries.token(rows.first + fragment.own_row(half))
