"""Hopper's kernels for head dims of 128, which keep on the chip what the others write to memory."""
