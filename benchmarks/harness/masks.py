"""Masks that models use, as rules: (row's position, key's position, seq_k) -> visible."""

import math

from torch import Tensor

BLOCK = 128


def causal(row: Tensor, key: Tensor, n: int) -> Tensor:
    return key <= row


def first_keys_and_window(row: Tensor, key: Tensor, n: int) -> Tensor:
    return (key <= row) & ((key < 4) | (row - key < 1024))


def shared_prompt(row: Tensor, key: Tensor, n: int) -> Tensor:
    """A fifth is the prompt, and seven replies follow it, as in reinforcement learning."""
    prompt, reply = n // 5, (n - n // 5) // 7 + 1
    return (key <= row) & ((key < prompt) | ((row - prompt) // reply == (key - prompt) // reply))


def global_and_window(row: Tensor, key: Tensor, n: int) -> Tensor:
    """An encoder's, whose first tokens see all and are seen by all."""
    return (row < 64) | (key < 64) | ((row - key).abs() <= 512)


def dilated_window(row: Tensor, key: Tensor, n: int) -> Tensor:
    return (key <= row) & (row - key < 2048) & ((row - key) % 2 == 0)


def neighbourhood(row: Tensor, key: Tensor, n: int) -> Tensor:
    """13 x 13 pixels of an image in raster order."""
    width = math.isqrt(n)
    return ((row // width - key // width).abs() <= 6) & ((row % width - key % width).abs() <= 6)


def video_tiles(row: Tensor, key: Tensor, n: int) -> Tensor:
    """3 x 3 x 3 tiles of 256 tokens, in frames of 4 x 4 tiles."""
    a, b = row // 256, key // 256
    near = [(a // unit % size - b // unit % size).abs() <= 1 for unit, size in ((1, 4), (4, 4))]
    return near[0] & near[1] & ((a // 16 - b // 16).abs() <= 1)


def block_diffusion(row: Tensor, key: Tensor, n: int) -> Tensor:
    """A noised copy of a text precedes the clean one. A block of 32 sees the clean ones before."""
    half = max(n // 2, 1)
    a, b = row % half // 32, key % half // 32
    return ((a == b) & (row // half == key // half)) | ((a > b) & (key >= half))


def random_quarter(row: Tensor, key: Tensor, n: int) -> Tensor:
    """Each row of blocks shuffles its columns in its own way. `n` is a power of 2."""
    columns, column = max(n // BLOCK, 1), key // BLOCK
    for prime in (7919, 104_729, 15_487):
        column = (column * 37 + row // BLOCK * prime // 13) % columns
        column = column ^ (column >> 2)
    return 4 * column < columns


MASK_RULES = {
    rule.__name__.replace("_", "-"): rule
    for rule in (
        *(causal, first_keys_and_window, shared_prompt, global_and_window, dilated_window),
        *(neighbourhood, video_tiles, block_diffusion, random_quarter),
    )
}
