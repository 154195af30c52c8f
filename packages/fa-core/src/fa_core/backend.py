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


class Gradients(NamedTuple):
    """Contiguous gradients, each with the shape and dtype of its input."""

    dq: torch.Tensor
    dk: torch.Tensor
    dv: torch.Tensor
    dsinks: torch.Tensor | None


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


class Backend(Protocol):
    """What an entry point in `ENTRY_POINT_GROUP` refers to. The entry's name is the backend's."""

    priority: int  # of the backends that accept a call, the highest runs it

    def decline(self, problem: Problem, device: Device) -> str | None:
        """Why this backend cannot run the problem, or None if it can."""

    def plan(self, problem: Problem, device: Device) -> Plan:
        """The plan for a problem that it does not decline."""
