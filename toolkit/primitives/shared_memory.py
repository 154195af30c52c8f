"""The map of a block's shared memory. Plans check its size and kernels take addresses from it."""

from __future__ import annotations

from .sizes import round_up

PANEL_COLUMNS = 64  # 16-bit elements in the 128 bytes that one swizzle pattern spans
PANEL_ROW_BYTES = 128
BARRIER_BYTES = 8
WORK_QUEUE = {"work_ring": (2, 64), "demand": (1, 0)}  # the rings of `warp_roles.WorkQueue`


def panel_count(columns: int) -> int:
    return round_up(columns, PANEL_COLUMNS) // PANEL_COLUMNS


def tile_bytes(rows: int, columns: int) -> int:
    return rows * panel_count(columns) * PANEL_ROW_BYTES


class SharedMemory:
    """Named rings of buffers, each stage with a full and an empty barrier.

    Rings are given as `(stages, bytes of one stage)` and placed in order, so those that need the
    1024-byte alignment of a swizzled tile come first.
    """

    def __init__(self, **rings: tuple[int, int]) -> None:
        self.rings = rings
        self.buffers: dict[str, int] = {}
        self.barriers: dict[str, int] = {}
        self.size = 0
        for name, (stages, stage_bytes) in rings.items():
            self.buffers[name] = self.size
            self.size += stages * stage_bytes
        for name, (stages, _) in rings.items():
            self.barriers[name] = self.size
            self.size += 2 * stages * BARRIER_BYTES
