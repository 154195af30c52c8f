"""Asynchronous copies between global and shared memory."""

from dataclasses import dataclass
from typing import Any, TypeVar

from cutlass import Constexpr, Int32, Int64, cute
from cutlass.cute.nvgpu import cpasync

from .scalar import ptx
from .sequences import Span
from .shared_memory import PANEL_COLUMNS, panel_count
from .tile import Tile

_FAR = 1 << 30
_WRAP_STRIDE = 1 << 34  # times _FAR elements is 0 in a 64-bit address

Boxes = TypeVar("Boxes", bound="_RowBoxes")


@dataclass(frozen=True)
class _RowBoxes:
    """Boxes of rows in one head of a sequence. Past its end, loads give 0 and stores do nothing.

    TMA pads only at the end of an axis, and a neighbour's NaN would survive a weight of 0. So a
    packed tensor is described with a row axis of `_FAR` entries, and a sequence is placed flush
    with the end of that axis. Two more axes correct the address: one adds the sequence's true
    end, and one subtracts `_FAR` rows by overflowing.
    """

    atom: cute.CopyAtom
    coordinates: cute.Tensor
    box_rows: Constexpr[int]
    panels: Constexpr[int]
    packed: Constexpr[bool]

    @staticmethod
    def operation() -> Any:
        raise NotImplementedError

    @classmethod
    def of(cls: type[Boxes], tensor: cute.Tensor, box_rows: int, packed: bool) -> Boxes:
        (batch, rows, heads, dim), (batch_stride, row_stride, head_stride, _) = (
            tensor.shape,
            tensor.stride,
        )
        shape: tuple[Any, ...] = (rows, dim, heads, batch)
        stride: tuple[Any, ...] = (row_stride, 1, head_stride, batch_stride)
        if packed:
            shape = (_FAR, dim, heads, rows + 1, _FAR + 1)
            wrap = cute.assume(Int64(_WRAP_STRIDE) - row_stride, divby=8)
            stride = (row_stride, 1, head_stride, row_stride, wrap)
        atom, coordinates = cpasync.make_tiled_tma_atom(
            cls.operation(),
            cute.make_tensor(tensor.iterator, cute.make_layout(shape, stride=stride)),
            cute.make_composed_layout(cute.make_swizzle(3, 4, 3), 0, _box(box_rows)),
            (box_rows, PANEL_COLUMNS),
        )
        return cls(atom, coordinates, box_rows, panel_count(dim), packed)

    def _ends(self, target: Tile, span: Span, head: Int32, row: Int32, panel: Int32 | int) -> Any:
        shared = cute.make_tensor(target.pointer(), _box(self.box_rows))
        source = self._box_at(span, head, row, panel)
        ends = (cute.group_modes(end, 0, 2) for end in (shared, source))
        return cpasync.tma_partition(self.atom, 0, cute.make_layout(1), *ends)

    def _box_at(self, span: Span, head: Int32, row: Int32, panel: Int32 | int) -> cute.Tensor:
        origin: tuple[Any, ...] = (row, panel * PANEL_COLUMNS, head, span.batch)
        if self.packed:
            origin = (_FAR - span.length + row, panel * PANEL_COLUMNS, head, span.end, _FAR)
        moved = cute.domain_offset(origin, self.coordinates)
        box = cute.make_layout((self.box_rows, PANEL_COLUMNS), stride=moved.stride[:2])
        return cute.make_tensor(moved.iterator, box)


@dataclass(frozen=True)
class RowSource(_RowBoxes):
    @staticmethod
    def operation() -> Any:
        return cpasync.CopyBulkTensorTileG2SOp()

    def load(self, target: Tile, span: Span, head: Int32, row: Int32, barrier: Any) -> None:
        """Start copying a box. A whole warp calls this."""
        for panel in range(self.panels):
            self.load_panel(target.view(panel=panel), span, head, row, panel, barrier)

    def load_panel(
        self, target: Tile, span: Span, head: Int32, row: Int32, panel: Int32 | int, barrier: Any
    ) -> None:
        shared, source = self._ends(target, span, head, row, panel)
        cute.copy(self.atom, source, shared, tma_bar_ptr=barrier)

    def prefetch(self, target: Tile, span: Span, head: Int32, row: Int32) -> None:
        """Bring a box into L2 while its buffer is still in use."""
        for panel in range(self.panels):
            cute.prefetch(self.atom, self._ends(target, span, head, row, panel)[1])


@dataclass(frozen=True)
class RowTarget(_RowBoxes):
    @staticmethod
    def operation() -> Any:
        return cpasync.CopyBulkTensorTileS2GOp()

    def store(self, tile: Tile, span: Span, head: Int32, row: Int32) -> None:
        """Start copying a box, in a bulk group that the caller commits. A whole warp calls this."""
        for panel in range(self.panels):
            cute.copy(self.atom, *self._ends(tile.view(panel=panel), span, head, row, panel))


def _box(rows: int) -> cute.Layout:
    return cute.make_layout((rows, PANEL_COLUMNS), stride=(PANEL_COLUMNS, 1))


def load_bytes(target: Int32, source: Int64, size: int, barrier: cute.Pointer) -> None:
    """Start copying a contiguous block into shared memory. A whole warp calls this."""
    with cute.arch.elect_one():
        ptx(
            "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes "
            f"[{{$r0}}], [{{$r1}}], {size}, [{{$r2}}];",
            target,
            source,
            Int32(barrier.toint()),
        )


def store_bytes(target: Int64, source: Int32, size: Int32) -> None:
    """Start copying a block of shared memory to global memory, in this thread's bulk group."""
    ptx(
        "cp.async.bulk.global.shared::cta.bulk_group [{$r0}], [{$r1}], {$r2};", target, source, size
    )


def add_floats(target: Int64, source: Int32, size: Int32) -> None:
    """Start adding a block of shared memory to global memory, in this thread's bulk group."""
    ptx(
        "cp.reduce.async.bulk.global.shared::cta.bulk_group.add.f32 [{$r0}], [{$r1}], {$r2};",
        target,
        source,
        size,
    )


def make_visible_to_async_readers() -> None:
    """Order stores to shared memory before reads by TMA or by tensor cores.

    The writers may call this before they publish, or the reader after its wait.
    """
    cute.arch.fence_proxy("async.shared", space="cta")
