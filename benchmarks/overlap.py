"""Whether a transfer runs beside attention, and what leaving multiprocessors to it costs.

The transfer is the ring's, of one shard's K and V, in an NCCL group of one. It is queued just
before the kernel, as in the ring's forward; behind another transfer, as in its backward; or once
the kernel holds the GPU, as a prefetch of FSDP may be.
"""

import argparse
import statistics
import time
from collections.abc import Callable
from functools import partial

import torch
import torch.distributed as dist
from harness.cases import AttentionCase
from harness.inputs import make_inputs
from harness.timing import CYCLES_PER_MS, TurnTimer
from torch import Tensor
from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity, profile

import fa_core as fa
from fa_core.backend import collectives

CASE = AttentionCase(128, 32, 8, False, 16_384)
HEAD_START_MS = 2
ROW = "{:<10}{:>7}{:>8}{:>7}" + "{:>14}" * 3

Run = Callable[[], object]


def passes(margin: int, q: Tensor, k: Tensor, v: Tensor, dout: Tensor) -> dict[str, Run]:
    forward = partial(fa.attention, q, k, v, sm_margin=margin)
    backward = partial(torch.autograd.grad, forward(), (q, k, v), dout, retain_graph=True)
    backward()  # compiles
    return {"forward": forward, "backward": backward}


def queued(run: Run, send: Run, transfers: int) -> list[Tensor]:
    torch.cuda._sleep(HEAD_START_MS * CYCLES_PER_MS)  # in training the host is ahead
    arriving = [send() for _ in range(transfers)]
    run()
    return arriving


def late(run: Run, send: Run, side: torch.cuda.Stream) -> list[Tensor]:
    run()
    time.sleep(HEAD_START_MS / 2e3)
    with torch.cuda.stream(side):
        return [send()]


def arrival(step: Callable[[], list[Tensor]], trials: int) -> str:
    """When the last transfer ended, in the median and at the latest, after the kernel's start."""
    with profile(activities=[ProfilerActivity.CUDA]) as profiler:
        for _ in range(1 + trials):  # the first allocates
            count = len([collectives.wait(x) for x in step()])
            torch.cuda.synchronize()
    kernels = [event for event in profiler.events() if event.device_type == DeviceType.CUDA]
    transfers, attentions = (
        sorted((x.time_range for x in kernels if x.name.startswith(name)), key=lambda x: x.start)
        for name in ("ncclDevKernel", "kernel_cutlass_attention_")
    )
    pairs = zip(transfers[count - 1 :: count], attentions, strict=True)
    ends = [(transfer.end - attention.start) / 1e3 for transfer, attention in pairs][1:]
    return f"{statistics.median(ends):.2f} / {max(ends):.2f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--margins", type=int, nargs="+", default=[4, 8, 24], help="besides 0")
    parser.add_argument("--trials", type=int, default=20)
    options = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("there is no GPU")
    dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
    *inputs, dout = make_inputs(CASE).values()
    sent, side = torch.cat([x.flatten() for x in inputs[1:]]), torch.cuda.Stream()
    send = partial(collectives.start_shift, sent, 1, collectives.resolve(None))
    orders = {
        "first": partial(queued, transfers=1),
        "second": partial(queued, transfers=2),
        "late": partial(late, side=side),
    }
    inputs = [x.requires_grad_() for x in inputs]
    runs = {margin: passes(margin, *inputs, dout) for margin in (0, *options.margins)}

    print(f"{CASE.name}, {sent.nbytes >> 20} MiB a transfer; ms until its end, median / latest")
    print(ROW.format("", "margin", "ms", "speed", *orders))
    for name in CASE.passes:
        timers = {margin: TurnTimer(own[name], "cuda") for margin, own in runs.items()}
        turns = [{m: x.gpu_turn()["GPU"] for m, x in timers.items()} for _ in range(options.trials)]
        for margin, own in runs.items():
            alone = statistics.median(turn[margin] for turn in turns)
            speed = statistics.median(turn[0] / turn[margin] for turn in turns)
            ends = (arrival(partial(x, own[name], send), options.trials) for x in orders.values())
            print(ROW.format(name, margin, f"{alone:.2f}", f"{speed:.3f}", *ends))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
