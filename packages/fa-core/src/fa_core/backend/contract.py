"""What the dispatcher asks of a backend."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from fa_core.backend.call import FEATURES, MODIFIERS, Call, Gradients, Results
from fa_core.backend.compiler import Kernel
from fa_core.backend.device import Device
from fa_core.backend.rotary import Rotary

# An addition raises the first. The second rises only if an older backend can no longer work.
API_VERSION = 6
OLDEST_API_VERSION = 1

ENTRY_POINT_GROUP = "fa_core.backends"

BoundForward = Callable[[Tensor, Tensor, Tensor], tuple[Tensor, Tensor]]
PreparedForward = Callable[[Call, Tensor | None], Results]
PreparedBackward = Callable[[Call, Results, Tensor, Tensor | None], Gradients]


@dataclass(frozen=True)
class Problem:
    """What a plan may depend on. Sizes are absent, so a new length or batch never compiles."""

    dtype: torch.dtype  # of the output, and of q, k and v but for the features fp8_q and fp8_kv
    head_dim: int
    head_dim_v: int
    features: frozenset[str] = frozenset()
    bias_dtype: torch.dtype | None = None

    @staticmethod
    def of(
        dtype: torch.dtype,
        head_dim: int,
        head_dim_v: int,
        bias: torch.dtype | None = None,
        **features: bool,
    ) -> Problem:
        """For example `Problem.of(torch.bfloat16, 128, 128, packed=True, backward=True)`."""
        if unknown := features.keys() - FEATURES:
            raise TypeError(f"features must be among {sorted(FEATURES)}, got {sorted(unknown)}")
        named = (name for name, given in {**features, "bias": bias is not None}.items() if given)
        return Problem(dtype, head_dim, head_dim_v, frozenset(named), bias)

    def has(self, feature: str) -> bool:
        return feature in self.features

    @property
    def modified(self) -> bool:
        return any(self.has(field.option.feature) for field in MODIFIERS)


class Plan(ABC):
    """How one backend runs one `Problem`. Making a plan compiles nothing."""

    @abstractmethod
    def forward(self, call: Call) -> Results:
        """On a KV cache, first append `new_k` and `new_v` to it in place."""

    def backward(
        self, call: Call, results: Results, dout: Tensor, dlse: Tensor | None
    ) -> Gradients:
        """For the feature `backward`. The tensors may have any strides."""
        raise NotImplementedError(f"{type(self).__name__} has no backward")

    def forward_into(self, call: Call, out: Tensor) -> Results:
        """`forward`, with this tensor as the result. It has any strides, and overlaps no input."""
        results = self.forward(call)
        return results._replace(out=out.copy_(results.out))

    def forward_rotated(self, call: Call, rotary: Rotary) -> Results:
        """`forward` on a KV cache, of q and `new_k` as `rotary` turns them. Neither is FP8."""
        return self.forward(rotary.applied_to(call))

    def prepare(self, call: Call, out: Tensor | None) -> PreparedForward | None:
        """A faster `forward`, or with `out` a faster `forward_into`, for calls like this one.

        They need no gradients and have these options. Each of their tensors has the shape, strides,
        dtype, device and address modulo 16 that it has here. The result reads only the tensors of
        the call that it is given, and must not keep those of this one.
        """
        return None

    def prepare_training(self, call: Call) -> PreparedForward | None:
        """`prepare` for calls that need gradients. They have no `out`, modifiers or `dim_v`."""
        return None

    def prepare_backward(
        self, call: Call, results: Results, dout: Tensor, dlse: Tensor | None
    ) -> PreparedBackward | None:
        """A faster `backward` after such a forward, for arguments that are laid out as these.

        It must not keep these tensors.
        """
        return None

    def bind(self, call: Call) -> BoundForward | None:
        """A faster `forward` for other q, k and v with the layouts and the options of this call.

        Those are its only tensors, and the result must not keep them.
        """
        return None

    def kernels(self) -> list[Kernel]:
        """The kernels that this plan launches: the backward too if gradients are needed."""
        return []

    def describe(self) -> str:
        """One line on the choices made, for `explain`."""
        return type(self).__name__


class Backend(ABC):
    """What an entry point in `ENTRY_POINT_GROUP` refers to. The entry's name is the backend's."""

    api_version: int  # as a number in its own source: the version that it was written for
    features: frozenset[str]  # the dispatcher declines for it a problem that has any other
    priority: int = 0  # of the backends that accept a call, the highest runs it

    def decline(self, problem: Problem, device: Device) -> str | None:
        """Any other reason why it cannot run the problem."""
        return None

    @abstractmethod
    def plan(self, problem: Problem, device: Device) -> Plan:
        """The plan for a problem that is not declined."""

    def is_proven(self, problem: Problem, device: Device) -> bool:
        """Whether its authors have run these kernels. If not, a self-test precedes their use."""
        return True

    def may_run_untested(self, problem: Problem, device: Device) -> bool:
        """Whether it is used, with a warning, where that test cannot run."""
        return False
