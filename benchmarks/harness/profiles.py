"""Where a step's time goes. Kernels are told apart by name, which works inside CUDA graphs too."""

import re
from collections import Counter
from collections.abc import Callable

import torch
from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity, _ExperimentalConfig, profile

# Every kernel of the CuTe DSL is ours here, the passes around the backward included. The models
# have no convolution, so every kernel of cuDNN is attention's. Inductor names a fused kernel after
# the ops near it, and none of those is attention.
_ATTENTION = {
    "fa": re.compile(r"kernel_cutlass_|fa_core::"),
    "sdpa": re.compile(r"(?!triton_|kernel_cutlass_).*(cudnn|flash|fmha)"),
}


def kernel_milliseconds(step: Callable[[], object], device: str) -> dict[str, float]:
    """The time in each kernel, longest first. On the CPU, ops stand in for kernels."""
    if device == "cuda":
        profiler = profile(activities=[ProfilerActivity.CUDA])
    else:  # `generate_batch` runs the model in a thread of its own
        threads = _ExperimentalConfig(profile_all_threads=True)
        profiler = profile(activities=[ProfilerActivity.CPU], experimental_config=threads)
    with profiler:
        step()
        torch.get_device_module(device).synchronize()
    times: Counter[str] = Counter()
    if device == "cuda":  # `events` would take seconds to build their tree
        for event in profiler.profiler.kineto_results.events():
            if event.device_type() == DeviceType.CUDA and not event.is_user_annotation():
                times[event.name()] += event.duration_ns() / 1e6
    else:
        for event in profiler.events():
            if not event.is_user_annotation:
                times[event.name] += event.self_cpu_time_total / 1e3
    return dict(times.most_common())


def attention_milliseconds(kernels: dict[str, float]) -> dict[str, float]:
    """The time in the attention kernels of each contender, if any of them ran."""
    times = {
        contender: sum(ms for name, ms in kernels.items() if pattern.match(name))
        for contender, pattern in _ATTENTION.items()
    }
    return {contender: ms for contender, ms in times.items() if ms}
