"""What the shared code needs to know of a kernel package's variants."""

from __future__ import annotations

from typing import NamedTuple, Protocol

from fa_core.backend import Variant

from .features import Features
from .workspace import RowRecord


class TileShape(Protocol):
    @property
    def features(self) -> Features: ...

    @property
    def rows(self) -> int: ...

    @property
    def keys(self) -> int: ...


class TiledVariant(Variant, TileShape, Protocol):
    pass


class TiledBackwardVariant(TiledVariant, Protocol):
    @property
    def deterministic(self) -> bool: ...

    @property
    def record(self) -> RowRecord: ...

    @property
    def sums_dq(self) -> bool:
        """Whether key tiles add dQ to sums in memory. If not, dQ has a pass of its own."""

    @property
    def dq_variant(self) -> TiledVariant | None:
        """That pass's, which takes the same arguments."""


class Gating(NamedTuple):
    """For a kernel whose sums of dQ have gates."""

    gated: bool = False  # the first key tile stores dQ, so the sums need no clearing
    staggered: bool = False  # the `TileScheduler` starts it well before the others
