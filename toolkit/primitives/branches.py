"""Keeps the code behind a rare branch out of the common path."""

from cutlass.cutlass_dsl import CuTeDSL

from .scalar import ptx


def target_capability() -> tuple[int, int]:
    """Of the GPU for which the kernel is being traced."""
    arch = CuTeDSL._get_dsl().get_arch_enum()
    return arch.major, arch.minor


def keep_branch() -> None:
    """Call this first in a branch that is seldom taken.

    ptxas replaces even a branch of 200 instructions by predicates, and each then takes an issue
    slot whether it applies or not. It leaves a branch that holds a profiler event, and an empty
    mask triggers none. Hopper's kernels were tuned without it, and stay as they were measured.
    """
    if target_capability() != (9, 0):
        ptx("pmevent.mask 0;")
