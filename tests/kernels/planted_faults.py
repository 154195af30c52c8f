"""Faults for the real kernels. Each is a patch that is in place while one kernel is compiled.

`python -m tests.kernels.planted_faults FAULT DEVICE` runs the suite that must catch one, and a key
of `SUITES` runs it without. The sm100 kernels run through their twin, except on Blackwell.
"""

import os
import pkgutil
import sys
import tempfile
from collections.abc import Callable
from contextlib import contextmanager
from dataclasses import replace
from typing import NamedTuple
from unittest import mock

import torch
from cutlass import Float32, cute

from fa_core import dispatch
from fa_core.backend import Device, Kernel, Problem
from fa_core.backend.selftest import child, judging
from fa_core.cli import selftest_cases
from fa_linear.delta import launch as delta
from fa_linear.selftest import FAMILIES
from fa_sm120._toolkit.primitives.scalar import select, smaller

from ..sm100 import twin_backend

TRAINING = Problem.of(torch.bfloat16, 128, 128, window=True, backward=True)
DECODE = Problem.of(torch.bfloat16, 128, 128, kv_cache=True)
PREFILL = Problem.of(torch.bfloat16, 128, 128, kv_cache=True, window=True, deterministic=True)


def portable_tuning():
    """The self-test guards the delta rule's kernels for other GPUs, so Hopper runs those."""
    return mock.patch("fa_linear.delta.kernels.config.HOPPER_TUNINGS", {})


class Target(NamedTuple):
    """One of the kernels that a suite launches."""

    backend: str  # or "linear"
    suite: str
    problem: Problem | None
    index: int  # among the kernels of that problem

    def kernel(self, device):
        if self.backend == "linear":
            with portable_tuning():
                return delta.kernels(torch.bfloat16, 128, 128, device.arch)[self.index]
        if self.backend == "sm100":
            return twin_backend.plan(self.problem, device).kernels()[self.index]
        return dispatch.plan(self.problem, device, self.backend).kernels()[self.index]


class Fault(NamedTuple):
    target: Target
    place: str  # as "module:attribute", within the target's package
    stand_in: Callable  # takes the sound function, and then its arguments

    @contextmanager
    def planted(self):
        module, _, attribute = f"fa_{self.target.backend}.{self.place}".partition(":")
        sound = pkgutil.resolve_name(f"{module}:{attribute}")
        with mock.patch(f"{module}.{attribute}", lambda *given: self.stand_in(sound, *given)):
            yield


def nothing(sound, *arguments):
    pass


def constant(value):
    return lambda sound, *arguments: Float32(value)


def carry_the_output(sound, warp, tile, item, accumulate):
    sound(warp, tile, item, item > 0)  # items count on from one tile to the next


def carry_dk(sound, warp, items, accumulate):
    sound(warp, items, items.own > 0)


def leave_the_row_sum(sound, softmax, scores, factor):
    softmax.correction.fill(1.0)
    sound(softmax, scores, factor)


def see_one_key_more(sound, mask, *place):
    return sound(replace(mask, right=mask.right + 1), *place)


def forget_delta(sound, probs, dprobs, delta):
    sound(probs, dprobs, [Float32(0)] * len(delta))


def stay_on_the_first_head(sound, backward, work, index):
    """Only a call with many tiles gives a block more than one."""
    return sound(backward, work, index - backward.heads_per_split.divide(index)[1])


def ignore_the_maxima(sound, exponent):
    return select(exponent > -1e30, Float32(1), Float32(0))


def take_one_item(sound, outputs, *given):
    first, end = sound(outputs, *given)
    return first, smaller(end, first + cute.arch.grid_dim()[0])


def append_to_the_next_slot(sound, append, token, slot, length):
    sound(append, token, slot._replace(row=slot.row ^ 1), length)


SM100_FORWARD, SM100_BACKWARD = (Target("sm100", "attention", TRAINING, i) for i in range(2))
SM120_FORWARD, SM120_BACKWARD = (Target("sm120", "attention", TRAINING, i) for i in range(2))
SM100_PREFILL = Target("sm100", "kv-cache", PREFILL, 1)
SM120_DECODE = Target("sm120", "kv-cache", DECODE, 0)
DELTA_FORWARD, DELTA_BACKWARD = (Target("linear", "delta", None, i) for i in range(2))

_SOFTMAX = "_toolkit.attention.softmax:OnlineSoftmax"

FAULTS = {
    "forward: no rescale in tensor memory": Fault(
        SM100_FORWARD, "forward:SoftmaxWarp._rescale", nothing
    ),
    "forward: the output is carried into the next tile": Fault(
        SM100_FORWARD, "forward:ForwardMmaWarp._add_values", carry_the_output
    ),
    "forward: no rescale in registers": Fault(SM120_FORWARD, f"{_SOFTMAX}.rescale", nothing),
    "forward: no rescale of the row sum": Fault(
        SM120_FORWARD, f"{_SOFTMAX}.exponentiate", leave_the_row_sum
    ),
    "forward: a row sees one key more": Fault(
        SM120_FORWARD, "_toolkit.attention.mask:IntervalMask.keys_of", see_one_key_more
    ),
    "backward: dK is carried into the next tile": Fault(
        SM100_BACKWARD, "backward_products:BackwardMmaWarp._add_dk_and_dq", carry_dk
    ),
    "backward: delta is not subtracted": Fault(
        SM100_BACKWARD, "_toolkit.attention.score_gradients:score_gradients", forget_delta
    ),
    "backward: a block stays on its first head": Fault(
        SM120_BACKWARD, "_toolkit.attention.backward_pass:BackwardPass.step", stay_on_the_first_head
    ),
    "cache: no rescale": Fault(SM120_DECODE, f"{_SOFTMAX}.rescale", nothing),
    "cache: warps are merged without their maxima": Fault(
        SM120_DECODE, "_toolkit.decode.warp_split:exp2", ignore_the_maxima
    ),
    "cache: splits are merged without their maxima": Fault(
        SM120_DECODE, "_toolkit.decode.merge:exp2", ignore_the_maxima
    ),
    "cache: a block takes one item only": Fault(
        SM120_DECODE, "_toolkit.decode.call:DecodeOutputs.items_of_round", take_one_item
    ),
    "cache: the append is one slot off": Fault(
        SM120_DECODE, "_toolkit.decode.append:Append._store", append_to_the_next_slot
    ),
    "cache: a prefill's output is carried into the next tile": Fault(
        SM100_PREFILL, "forward:ForwardMmaWarp._add_values", carry_the_output
    ),
    "delta rule: no decay between chunks": Fault(
        DELTA_FORWARD, "delta.kernels.chunk_mma:ChunkMma.decay", nothing
    ),
    "delta rule: a segment forgets the state before it": Fault(
        DELTA_FORWARD, "delta.kernels.combine:_CombineBlock._add_terms", nothing
    ),
    "delta rule: dg lacks the carried state": Fault(
        DELTA_BACKWARD, "delta.kernels.gate_gradients:exp2", constant(0)
    ),
}
TARGETS = list(dict.fromkeys(fault.target for fault in FAULTS.values()))
SUITES = {f"{target.backend} {target.suite}": target for target in TARGETS}


def run_suite(target, device):
    if target.backend == "linear":
        cases = pkgutil.resolve_name(FAMILIES[target.suite].cases)
        with portable_tuning():
            return judging.run_cases(cases, lambda case: [case.check(device)], device)
    twin = {"decline": twin_backend.decline, "plan": twin_backend.plan}
    with mock.patch.multiple("fa_sm100.backend", **twin):
        return selftest_cases.main(target.backend, device, target.suite)


def run_with_fault(fault, device):
    spoilt, load = fault.target.kernel(Device.of(torch.device(device))), Kernel.launcher

    def launcher(kernel):
        if kernel != spoilt:
            return load(kernel)
        # The cache's key does not see a patch, so this kernel gets a cache of its own.
        with (
            tempfile.TemporaryDirectory() as scratch,
            mock.patch.dict(os.environ, FA_CACHE_DIR=scratch),
            fault.planted(),
        ):
            return load(kernel)

    def judge_or_stop(*errors, judge=judging.judge, **options):
        return judge(*errors, **options) or sys.exit(child.MISMATCH_STATUS)

    with (
        mock.patch.object(Kernel, "launcher", launcher),
        mock.patch.object(judging, "judge", judge_or_stop),
    ):
        return run_suite(fault.target, device)


if __name__ == "__main__":
    name, device = sys.argv[1:]
    if name in SUITES:
        sys.exit(run_suite(SUITES[name], device))
    sys.exit(run_with_fault(FAULTS[name], device))
