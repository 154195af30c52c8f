"""Plans that run the sm100 kernels through the twin, and the patches that put them in place."""

import functools
from dataclasses import dataclass, field

import torch

import fa_sm100
from fa_core.backend import Device
from fa_core.backend import compiler as cache
from fa_sm100._toolkit.attention.plan import KernelPlan
from fa_sm100._toolkit.decode.few_queries import InferencePlan
from fa_sm100._toolkit.decode.plan import KvCachePlan
from fa_sm100.variants import Sm100BackwardVariant, Sm100ForwardVariant

BLACKWELL = Device("cuda", (10, 0))
_Backend = type(fa_sm100.backend)


class _Twinned:
    """A variant whose program takes the scratch buffer first."""

    @property
    def name(self):
        return f"{super().name}-twin"

    def program(self):
        from cutlass import cute

        from fa_sm100._toolkit.primitives import symbolic
        from fa_sm100._toolkit.primitives.memory import address_of

        from .twin import TwinCore

        cores = []
        function, arguments = super().program(cores.pop)

        @cute.jit
        def with_scratch(scratch, *rest):
            cores.append(TwinCore(address_of(scratch)))
            function(*rest)

        return with_scratch, (symbolic.scratch_bytes(), *arguments)


def _sources():
    # The kernel cache hashes only the package that defines a variant, which here is the tests.
    return cache.source_digest("fa_sm100")


@dataclass(frozen=True)
class TwinForward(_Twinned, Sm100ForwardVariant):
    sources: str = field(default_factory=_sources)
    fault: str = ""  # keeps a mutant apart in the kernel cache


@dataclass(frozen=True)
class TwinBackward(_Twinned, Sm100BackwardVariant):
    sources: str = field(default_factory=_sources)
    fault: str = ""


def _launcher(variant, arch):
    from .twin import BLOCK_BYTES

    launch = cache.Kernel(variant, arch).launcher()

    def launch_twin(q, *rest):
        blocks = torch.cuda.get_device_properties(q.device).multi_processor_count
        launch(q.new_empty(blocks * BLOCK_BYTES, dtype=torch.uint8), q, *rest)

    return launch_twin if isinstance(variant, _Twinned) else launch


class TwinPlan(KernelPlan):
    @functools.cached_property
    def _launchers(self):
        return [_launcher(x, self.arch) for x in (*self._variants, *self.alternatives)]


class TwinInferencePlan(TwinPlan, InferencePlan):
    pass


class TwinCachePlan(KvCachePlan):
    def load(self, variant):
        is_twin = isinstance(variant, _Twinned)
        return _launcher(variant, self.arch) if is_twin else super().load(variant)


def decline(problem, device):
    return _Backend().decline(problem, BLACKWELL if device.type == "cuda" else device)


def plan(problem, device, fault=""):
    """On Blackwell the real kernels, and elsewhere their twins."""
    chosen = _Backend().plan(problem, device)
    is_twin = device.capability[0] != 10
    if isinstance(chosen, KvCachePlan):
        if not is_twin or chosen.prefill is None:
            return chosen
        prefill = TwinForward(**vars(chosen.prefill), fault=fault)
        return TwinCachePlan(chosen.variant, device.arch, prefill)
    forward, backward = chosen.forward_variant, chosen.backward_variant
    if is_twin:
        forward = TwinForward(**vars(forward), fault=fault)
        backward = TwinBackward(**vars(backward), fault=fault)
    fields = (forward, backward, device.arch, problem.has("backward"), chosen.packs_bias)
    if isinstance(chosen, InferencePlan):
        return TwinInferencePlan(*fields, chosen.kv_cache, alternatives=chosen.alternatives)
    return TwinPlan(*fields)
