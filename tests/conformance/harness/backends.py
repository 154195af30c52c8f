"""The backends under test, and which of them this machine can run."""

import importlib.util
from collections.abc import Callable
from dataclasses import dataclass

import pytest
import torch


@dataclass(frozen=True)
class Backend:
    name: str
    package: str
    device: str
    runs_on: Callable[[tuple[int, int]], bool] | None = None  # of the GPU's compute capability
    config: str = ""  # a part of the plan's description that the tests must see
    patches: tuple[tuple[str, object], ...] = ()  # that make the backend choose this config
    is_small: bool = False  # whether its cases must be what a CPU can afford

    def __repr__(self):
        return self.label

    @property
    def label(self):
        return f"{self.name}-{self.config}" if self.config else self.name

    def obstacle(self):
        """Why this machine cannot run the backend, or None if it can."""
        if importlib.util.find_spec(self.package) is None:
            return f"{self.package} is not installed"
        if self.device == "cpu":
            return None
        if not torch.cuda.is_available():
            return "there is no CUDA device"
        if not self.runs_on(torch.cuda.get_device_capability()):
            return f"it does not support the {torch.cuda.get_device_name()}"
        return None

    def has(self, trait):
        """Whether a test marked `needs(trait)` applies."""
        on_gpu = self.device == "cuda"
        able = select_backends([])
        rivals = (other for other in able if other.device == self.device)
        return {
            "cuda": lambda: on_gpu,
            "kernels": lambda: self.name != "reference",
            "wide_kernels": lambda: self.name != "sm100",  # on its GPUs, sm120 takes those calls
            "two_gpus": lambda: on_gpu and torch.cuda.device_count() > 1,
            "first_choice": lambda: self == next(rivals),
        }[trait]()

    def size(self, full, *, cpu):
        """The full size of a case, or the one that a CPU can afford."""
        return cpu if self.is_small else full


def _sm100(name):
    def call(*arguments):
        from ...sm100 import twin_backend

        return getattr(twin_backend, name)(*arguments)

    return f"fa_sm100.backend.{name}", call


_TWIN_PATCHES = (_sm100("decline"), _sm100("plan"))


def _always_prefill(package):
    """Unpatched, small cases leave a prefill to the split-KV kernel."""
    return f"{package}._toolkit.decode.split_kv.PREFILL_IDLE_FACTOR", 2**30


def _split_prefills(package):
    """Unpatched, only long ones are split."""
    return f"{package}._toolkit.decode.split_kv.PREFILL_TILE_COST", 0


# In the order in which the dispatcher should prefer them.
BACKENDS = (
    Backend("sm100", "fa_sm100", "cuda", {(10, 0), (10, 3)}.__contains__),
    Backend(
        "sm90",
        "fa_sm90",
        "cuda",
        runs_on=lambda capability: capability == (9, 0),
        # Two kernels for few keys. Unpatched, a small case has too few tiles for them.
        patches=(("fa_sm90.plan.ChoiceBySize._fills_dq_tiles", lambda plan, call: True),),
    ),
    # Gated sums of dQ at every size. Above, small cases take two kernels and long ones clear.
    Backend(
        "sm90",
        "fa_sm90",
        "cuda",
        runs_on=lambda capability: capability == (9, 0),
        config="summed",
        patches=(
            ("fa_sm90.plan.MAX_SHORT_KEYS", -1),
            ("fa_sm90.plan.MAX_GATED_KEYS", 2**31),
            # The tall forward at every size, too.
            ("fa_sm90.plan.fastest", lambda *_: 0),
            ("fa_sm90.wide_backward.variants.scratch_budget", lambda call: 3 << 16),  # many chunks
            _always_prefill("fa_sm90"),
            _split_prefills("fa_sm90"),
        ),
    ),
    Backend(
        "sm100",
        "fa_sm100",
        "cuda",
        {(9, 0)}.__contains__,
        "twin",
        (*_TWIN_PATCHES, _always_prefill("fa_sm100")),
    ),
    Backend("sm120", "fa_sm120", "cuda", lambda capability: capability >= (9, 0), "tma"),
    Backend(
        "sm120",
        "fa_sm120",
        "cuda",
        runs_on=lambda capability: capability >= (8, 0),
        config="cp.async",
        patches=(
            ("fa_sm120.tiles.has_bulk_instructions", lambda device: False),
            ("fa_sm120._toolkit.decode.plan.converts_fp8", lambda device: False),
            _always_prefill("fa_sm120"),
            _split_prefills("fa_sm120"),
        ),
    ),
    Backend("reference", "fa_core", "cpu", is_small=True),
)


def select_backends(names):
    """The named backends or config, of which one each must run here; without names, all that do."""
    able = [backend for backend in BACKENDS if backend.obstacle() is None]
    for name in names:
        named = [backend for backend in BACKENDS if name in (backend.name, backend.label)]
        if not set(named) & set(able):
            obstacle = named[-1].obstacle() if named else f"choose from {list(BACKENDS)}"
            raise pytest.UsageError(f"cannot test --backend {name}: {obstacle}")
    return [backend for backend in able if not names or {backend.name, backend.label} & {*names}]
