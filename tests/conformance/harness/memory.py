"""Makes reads of uninitialised GPU memory visible."""

import os

import torch

MIB = 1 << 20
LARGEST_SMALL_BLOCK = MIB  # the allocator serves requests up to this size from a separate pool


def caching_is_off():
    return os.environ.get("PYTORCH_NO_CUDA_MEMORY_CACHING", "0") != "0"


def fill_free_memory_with_nan(device):
    """Fill every block that the caching allocator could hand out next on the current stream."""
    if device.type != "cuda" or caching_is_off():
        return
    # Stock both pools first: memory that comes fresh from the driver tends to be zero.
    _allocate([256 * MIB] + [LARGEST_SMALL_BLOCK] * 16, device)
    # The allocator picks the best fit, so asking for the free sizes returns the free blocks.
    for block in _allocate(sorted(_free_block_sizes(device), reverse=True), device):
        block.fill_(0xFF)  # NaN in every float type


def release_large_cache():
    """Leave room for the other processes on the card."""
    if torch.cuda.memory_reserved() > 1024 * MIB:
        torch.cuda.empty_cache()


def _allocate(sizes, device):
    return [torch.empty(size, dtype=torch.uint8, device=device) for size in sizes]


def _free_block_sizes(device):
    stream = torch.cuda.current_stream(device).cuda_stream
    for segment in torch.cuda.memory_snapshot():
        if (segment["device"], segment["stream"]) != (device.index, stream):
            continue
        for block in segment["blocks"]:
            if block["state"] != "inactive":
                continue
            if segment["segment_type"] == "small" and block["size"] > LARGEST_SMALL_BLOCK:
                yield from (LARGEST_SMALL_BLOCK, block["size"] - LARGEST_SMALL_BLOCK)
            else:
                yield block["size"]
