"""The contract between the dispatcher and a backend."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple, Protocol

import torch

if TYPE_CHECKING:
    from fa_core.kernels.cache import Kernel

ENTRY_POINT_GROUP = "fa_core.backends"

# A window side of this size excludes no key, and sums with it still fit in 32 bits.
OPEN_SIDE = 1 << 30
# A bias below this hides its key, as -inf does. As an exponent of 2 it would overflow fp32.
MASKING_BIAS = -2.1e38


@dataclass(frozen=True)
class Problem:
    """What a plan may depend on. Sizes are absent, so a new length or batch never compiles."""

    dtype: torch.dtype
    head_dim: int
    head_dim_v: int
    packed: bool = False
    banded: bool = False  # causal or windowed
    key_range: bool = False
    softcap: bool = False
    sinks: bool = False
    deterministic: bool = False
    needs_grad: bool = False
    kv_cache: bool = False  # then `packed` is about the queries alone
    paged: bool = False
    bias: torch.dtype | None = None  # bool, q's dtype or lse's
    alibi: bool = False
    bias_needs_grad: bool = False
    dropout: bool = False

    @property
    def modified(self) -> bool:
        return self.bias is not None or self.alibi or self.dropout


@dataclass(frozen=True)
class Device:
    """A processor as plain data, so that planning and compiling need no GPU."""

    type: str
    capability: tuple[int, int] = (0, 0)

    @property
    def arch(self) -> str:
        """The compiler's target, such as `sm_90a`."""
        major, minor = self.capability
        return f"sm_{major}{minor}{'a' if major >= 9 else ''}"


class Modifiers(NamedTuple):
    """What changes single scores or weights. Here a packed call has a batch of 1."""

    bias: torch.Tensor | None  # (batch, heads, rows, keys), with 1 where it is broadcast
    alibi_slopes: torch.Tensor | None  # (batch, rows, heads) in lse's dtype; constant in a sequence
    bias_needs_grad: bool = False
    dropout_seed: torch.Tensor | None = None  # two int32
    dropout_p: float = 0.0
    # Two numbers a row, (batch, heads, rows, 2) in lse's dtype, that the forward may leave for the
    # backward. Beside a large bias, the lse has too few digits to give back the same weights.
    statistics: torch.Tensor | None = None


class Call(NamedTuple):
    """The validated inputs of one call. There is at least one query row and one key row."""

    q: torch.Tensor  # (batch, seq, heads, dim), or (total, heads, dim) if packed; any strides
    k: torch.Tensor
    v: torch.Tensor
    cu_seqlens_q: torch.Tensor | None  # contiguous int32; the values may be wrong
    cu_seqlens_k: torch.Tensor | None
    key_range: torch.Tensor | None  # contiguous int32 in the rows' shape + (2,), not clamped
    sinks: torch.Tensor | None  # contiguous (heads,), in the dtype of lse
    scale: float
    softcap: float  # 0 if there is none
    window_left: int  # in [0, OPEN_SIDE]
    window_right: int  # in [0, OPEN_SIDE]; 0 if causal
    modifiers: Modifiers | None = None


class CacheCall(NamedTuple):
    """The validated inputs of a call on a KV cache. It has a query row and a cache slot.

    The values of the integer tensors may be wrong. A length is clamped to the capacity, a write
    past the capacity or to a page that does not exist is dropped, and such a page reads as zeros.
    """

    q: torch.Tensor  # (batch, seq, heads, dim), or (total, heads, dim) if packed; any strides
    k_cache: torch.Tensor  # (batch, capacity, kv_heads, dim) or (pages, page_size, kv_heads, dim)
    v_cache: torch.Tensor
    cache_seqlens: torch.Tensor  # contiguous int32 (batch,): the lengths before the append
    k: torch.Tensor | None  # to append: (batch, new, kv_heads, dim), or a row for each packed query
    v: torch.Tensor | None
    page_table: torch.Tensor | None  # contiguous int32 (batch, pages of a sequence)
    cu_seqlens_q: torch.Tensor | None  # contiguous int32 (batch + 1,)
    key_range: torch.Tensor | None  # this and the next five are as in `Call`
    sinks: torch.Tensor | None
    scale: float
    softcap: float
    window_left: int
    window_right: int
    num_splits: int  # the most parts to cut one sequence's keys into; 0 leaves it to the backend
    modifiers: Modifiers | None = None  # a bias has a column for each key of the capacity


class Gradients(NamedTuple):
    """Contiguous gradients, each with the shape and dtype of its input."""

    dq: torch.Tensor
    dk: torch.Tensor
    dv: torch.Tensor
    dsinks: torch.Tensor | None
    dbias: torch.Tensor | None = None  # in the dtype of lse


class Plan(Protocol):
    """How one backend runs one `Problem`. Making a plan compiles nothing."""

    def forward(self, call: Call) -> tuple[torch.Tensor, torch.Tensor]:
        """Return contiguous `(out, lse)`."""

    def backward(
        self,
        call: Call,
        out: torch.Tensor,
        lse: torch.Tensor,
        dout: torch.Tensor,
        dlse: torch.Tensor | None,
    ) -> Gradients:
        """Return the gradients. All four tensors may have any strides."""

    def kernels(self) -> list[Kernel]:
        """The kernels that this plan launches: the backward too if gradients are needed."""

    def describe(self) -> str:
        """One line on the choices made, for `explain`."""


class CachePlan(Protocol):
    """How one backend runs a `Problem` with `kv_cache`."""

    def attend(self, call: CacheCall) -> tuple[torch.Tensor, torch.Tensor]:
        """Append `k` and `v` to the caches in place, and return contiguous `(out, lse)`."""

    def kernels(self) -> list[Kernel]: ...

    def describe(self) -> str: ...


class Backend(Protocol):
    """What an entry point in `ENTRY_POINT_GROUP` refers to. The entry's name is the backend's."""

    priority: int  # of the backends that accept a call, the highest runs it

    def decline(self, problem: Problem, device: Device) -> str | None:
        """Why this backend cannot run the problem, or None if it can."""

    def plan(self, problem: Problem, device: Device) -> Plan:
        """The plan for a problem that it does not decline."""

    def cache_plan(self, problem: Problem, device: Device) -> CachePlan:
        """The same for a problem with `kv_cache`."""

    def is_proven(self, problem: Problem, device: Device) -> bool:
        """Whether its authors have run these kernels. If not, a self-test precedes their use."""
