"""Asynchronous copies between global and shared memory."""

from dataclasses import dataclass
from typing import Any, TypeVar

from cutlass import Constexpr, Int32, Int64, cute
from cutlass.cute.nvgpu import cpasync

from .scalar import ptx
from .sequences import Span
from .shared_memory import PANEL_COLUMNS, panel_count
from .tile import Tile

_CHUNK = 8  # elements in 16 bytes, of which every stride is a multiple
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
            stride = (row_stride, 1, head_stride, row_stride, _wrap(row_stride))
        described = _describe(cls.operation(), tensor, shape, stride, box_rows)
        return cls(*described, box_rows, panel_count(dim), packed)

    def _ends(self, target: Tile, span: Span, head: Int32, row: Int32, panel: Int32 | int) -> Any:
        origin: tuple[Any, ...] = (row, panel * PANEL_COLUMNS, head, span.batch)
        if self.packed:
            origin = (_FAR - span.length + row, panel * PANEL_COLUMNS, head, span.end, _FAR)
        return _partition(self, target, origin)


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


@dataclass(frozen=True)
class RunSource:
    """Boxes that start at any row of any head of a tensor, and hold 0 after their first rows.

    The trick is that of a packed `RowSource`. TMA has only five axes, so the two that are left
    hold the low and the high bits of an offset, in place of the batch, the head and the end.
    """

    atom: cute.CopyAtom
    coordinates: cute.Tensor
    box_rows: Constexpr[int]
    panels: Constexpr[int]

    @staticmethod
    def of(tensor: cute.Tensor, box_rows: int) -> "RunSource":
        dim, row_stride = tensor.shape[3], tensor.stride[1]
        zero = Int32(row_stride < 0)  # the DSL aborts if so large a layout is constant
        shape = (_FAR, dim, zero + _FAR, zero + _FAR, _FAR + 1)
        steps = (Int64(zero) + step for step in (_CHUNK, _CHUNK * _FAR))
        low, high = (cute.assume(step, divby=_CHUNK) for step in steps)
        stride = (row_stride, 1, low, high, _wrap(row_stride))
        described = _describe(RowSource.operation(), tensor, shape, stride, box_rows)
        return RunSource(*described, box_rows, panel_count(dim))

    @staticmethod
    def origin(end: Int64, rows: Int32) -> list[Int32]:
        """Of a box with so many rows, given the offset in elements of the row after them."""
        return [_FAR - rows, Int32(end >> 3) & (_FAR - 1), Int32(end >> 33)]

    def load(self, target: Tile, origin: list[Int32], barrier: Any) -> None:
        """Start copying a box. A whole warp calls this."""
        row, low, high = origin
        for panel in range(self.panels):
            place = (row, panel * PANEL_COLUMNS, low, high, _FAR)
            shared, source = _partition(self, target.view(panel=panel), place)
            cute.copy(self.atom, source, shared, tma_bar_ptr=barrier)


@dataclass(frozen=True)
class MatrixSource:
    """Boxes of one panel at any place in a (batch, heads, rows, columns) tensor."""

    atom: cute.CopyAtom
    coordinates: cute.Tensor
    box_rows: Constexpr[int]

    @staticmethod
    def of(tensor: cute.Tensor, box_rows: int) -> "MatrixSource":
        shape, stride = ((x[2], x[3], x[1], x[0]) for x in (tensor.shape, tensor.stride))
        described = _describe(RowSource.operation(), tensor, shape, stride, box_rows)
        return MatrixSource(*described, box_rows)

    def load(self, target: Tile, origin: tuple[Int32, ...], barrier: Any) -> None:
        """Start copying a box, whose first column is a multiple of 8. A whole warp calls this."""
        batch, head, row, column = origin
        shared, source = _partition(self, target, (row, column, head, batch))
        cute.copy(self.atom, source, shared, tma_bar_ptr=barrier)


def _wrap(row_stride: Int64) -> Int64:
    return cute.assume(Int64(_WRAP_STRIDE) - row_stride, divby=_CHUNK)


def _describe(
    operation: Any, tensor: cute.Tensor, shape: Any, stride: Any, box_rows: int
) -> tuple[cute.CopyAtom, cute.Tensor]:
    atom, coordinates = cpasync.make_tiled_tma_atom(
        operation,
        cute.make_tensor(tensor.iterator, cute.make_layout(shape, stride=stride)),
        cute.make_composed_layout(cute.make_swizzle(3, 4, 3), 0, _box(box_rows)),
        (box_rows, PANEL_COLUMNS),
    )
    return atom, coordinates


def _partition(
    boxes: _RowBoxes | RunSource | MatrixSource, tile: Tile, origin: tuple[Any, ...]
) -> Any:
    """The two ends of a copy: in shared and in global memory."""
    shared = cute.make_tensor(tile.pointer(), _box(boxes.box_rows))
    moved = cute.domain_offset(origin, boxes.coordinates)
    box = cute.make_layout((boxes.box_rows, PANEL_COLUMNS), stride=moved.stride[:2])
    ends = (cute.group_modes(end, 0, 2) for end in (shared, cute.make_tensor(moved.iterator, box)))
    return cpasync.tma_partition(boxes.atom, 0, cute.make_layout(1), *ends)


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
