"""Layouts of the scratch memory that the kernels share. The arithmetic serves host and device."""

from __future__ import annotations

from dataclasses import dataclass

from fa_linear._toolkit.primitives.sizes import Count

CHUNK = 64  # tokens
SUBTILE = 16  # a subtile is 16 x 16, the operand of two mma.sync
SUBCHUNKS = CHUNK // SUBTILE  # of 16 tokens each
SUBTILE_BYTES = 2 * SUBTILE * SUBTILE
TRIANGLE_BYTES = SUBCHUNKS * (SUBCHUNKS + 1) // 2 * SUBTILE_BYTES
VECTOR_BYTES = 4 * CHUNK
SLICE_ROW_BYTES = 2 * SUBTILE  # a slice is 16 value columns of a chunk
SLICE_BYTES = CHUNK * SLICE_ROW_BYTES


def triangle_offset(earlier: Count, later: Count) -> Count:
    """Where a causal 64 x 64 matrix keeps the subtile that joins two subchunks."""
    return (((later * (later + 1)) >> 1) + earlier) * SUBTILE_BYTES


class SystemLayout:
    """A chunk's triangular system in shared memory.

    First two triangles, subtile by subtile: the two terms of what lies above the diagonal, and of
    the inverses on it. Then the floats of the subtiles on the diagonal.
    """

    SQUARES = 2 * TRIANGLE_BYTES
    PITCH = 4 * SUBTILE + 32  # the padding spreads rows and squares over the banks
    SQUARE_BYTES = SUBTILE * PITCH + 32
    BYTES = SQUARES + SUBCHUNKS * SQUARE_BYTES


class ChunkRecord:
    """What the scans need to know of one chunk of one value head, apart from q, k and v.

    The rows of both triangles are the earlier tokens. The vectors have a float for each token.
    """

    SCORES = 0
    INVERSE = TRIANGLE_BYTES
    VECTORS = 2 * TRIANGLE_BYTES
    VECTOR_NAMES = ("read", "write", "query", "gate", "beta", "key_norm", "query_norm")
    SCAN_BYTES = VECTORS + 4 * VECTOR_BYTES  # the rest is for the gradient pass
    BYTES = VECTORS + len(VECTOR_NAMES) * VECTOR_BYTES

    @classmethod
    def vector(cls, name: str) -> int:
        """The offset from the first vector."""
        return cls.VECTOR_NAMES.index(name) * VECTOR_BYTES


@dataclass(frozen=True)
class ChunkCheckpoint:
    """What the backward's scans leave for 16 value columns of one chunk of one head.

    Subtiles of the state before the chunk, subtiles of the gradient of the state after it, and
    subtiles of v_new. The rows of each are the value columns.
    """

    dk: int
    has_gradient: bool = True  # not if the reverse scan finds all gradients itself

    STATE = 0

    @property
    def state_gradient(self) -> int:
        return self.dk // SUBTILE * SUBTILE_BYTES

    @property
    def v_new(self) -> int:
        return (2 if self.has_gradient else 1) * self.state_gradient

    @property
    def size(self) -> int:
        return self.v_new + SLICE_BYTES


@dataclass(frozen=True)
class SplitPoint:
    """One head's floats at a split point of a sequence, for one direction.

    First the state there, (dk, dv). Then the affine map of the segment that leads to it,
    transposed: its constant, (dv, dk), and its matrix, (dk, dk).
    """

    dk: int
    dv: int

    STATE = 0

    @property
    def constant(self) -> int:
        return 4 * self.dk * self.dv

    @property
    def matrix(self) -> int:
        return 2 * self.constant

    @property
    def size(self) -> int:
        return self.matrix + 4 * self.dk * self.dk
