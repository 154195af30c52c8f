"""The twin compiles anywhere. On a Hopper GPU, a kernel with a planted fault fails through it."""

import functools
from dataclasses import dataclass

import pytest
import torch

from fa_core import dispatch
from fa_core.backend import Device, Problem
from fa_sm100 import backward, forward
from fa_sm100._toolkit.primitives.channel import Channel

from ..conformance.harness import check, dense_inputs
from ..conformance.harness.backends import BACKENDS
from ..machine_code import machine_code
from . import twin_backend

(TWIN,) = (backend for backend in BACKENDS if backend.label == "sm100-twin")


@dataclass(frozen=True)
class Heedless(Channel):
    """Uses an item without waiting. It waits afterwards, or the barriers would lose their phase."""

    def wait(self, item):
        return self.buffer(item)

    def release(self, item):
        Channel.wait(self, item)
        Channel.release(self, item)

    def acquire(self, item):
        return self.buffer(item)

    def publish(self, item):
        Channel.acquire(self, item)
        Channel.publish(self, item)


def remove_forward_waits(name, patch):
    """Only the softmax warps stop waiting: the MMA warp has the same channels."""
    step = getattr(forward.Sm100ForwardBlock, name)

    class Block(forward.Sm100ForwardBlock):
        pass

    setattr(Block, name, lambda self, tile: Heedless(**vars(step(self, tile))))
    softmax = forward.SoftmaxWarp
    patch.setattr(forward, "SoftmaxWarp", lambda block, *rest: softmax(Block(**vars(block)), *rest))


def remove_backward_waits(role, name, patch):
    original = getattr(backward, role)

    def heedless(block, *rest):
        channel = Heedless(**vars(getattr(block, name)))
        return original(backward.Sm100BackwardBlock(**vars(block) | {name: channel}), *rest)

    patch.setattr(backward, role, heedless)


def shift_a_column(role, name, patch):
    own = role._own

    def shifted(self, which, *tile):
        region = own(self, which, *tile)
        return region._replace(address=region.address + int(which == name))

    patch.setattr(role, "_own", shifted)


FAULTS = {
    "forward: no wait for scores": functools.partial(remove_forward_waits, "scores"),
    "forward: no wait for the output": functools.partial(remove_forward_waits, "probs"),
    "forward: P one column off": functools.partial(shift_a_column, forward.SoftmaxWarp, "probs"),
    "backward: no wait for dP": functools.partial(
        remove_backward_waits, "ScoreGradientWarp", "dprobs"
    ),
    "backward: no wait for dQ": functools.partial(remove_backward_waits, "DqReduceWarp", "dq"),
    "backward: dS one column off": functools.partial(
        shift_a_column, backward.ScoreGradientWarp, "dscores"
    ),
}


def twin_kernel(direction, fault=""):
    problem = Problem.of(torch.bfloat16, 64, 64, backward=True)
    kernels = twin_backend.plan(problem, Device("cuda", (9, 0)), fault).kernels()
    return kernels[direction == "backward"]


@pytest.mark.parametrize("direction", ["forward", "backward"])
def test_the_twin_compiles_for_hopper_with_the_real_barriers(direction, tmp_path, monkeypatch):
    monkeypatch.setenv("FA_CACHE_DIR", str(tmp_path))
    code = machine_code(twin_kernel(direction))
    assert "tcgen05" not in code.ptx
    for opcode in ("HMMA", "UTMALDG", "SYNCS.PHASECHK"):
        assert code.function("attention_").count(opcode) > 0


if TWIN.obstacle() is None:

    @pytest.mark.parametrize("fault", ["", *FAULTS], ids=lambda fault: fault or "no fault")
    def test_a_planted_fault_gives_a_wrong_answer(fault, monkeypatch, request):
        monkeypatch.setattr("fa_sm100.backend.decline", twin_backend.decline)
        plan = functools.partial(twin_backend.plan, fault=fault)
        monkeypatch.setattr("fa_sm100.backend.plan", plan)
        dispatch.cached_plan.cache_clear()
        request.addfinalizer(dispatch.cached_plan.cache_clear)
        # One tile of one step, so that what is read too early is NaN.
        inputs = dense_inputs(TWIN, 1, 64, 128, heads=1, kv_heads=1)
        if not fault:
            check(TWIN, inputs)
            return
        FAULTS[fault](monkeypatch)
        with pytest.raises(pytest.fail.Exception, match="wrong: "):
            check(TWIN, inputs)
