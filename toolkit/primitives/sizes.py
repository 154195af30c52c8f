"""Arithmetic on sizes, and the size of the GPU, for the host."""

from __future__ import annotations

import functools
from typing import Any

import torch

Count = Any  # an int on the host, a DSL integer on the device


def round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple


@functools.cache
def multiprocessors(device_index: int) -> int:
    return int(torch.cuda.get_device_properties(device_index).multi_processor_count)
