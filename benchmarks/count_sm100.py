"""Count what an unmasked main-loop step issues on Blackwell, here and in flash-attn-4.

It compiles both for sm_100a and reads the machine code, so it needs no GPU and measures no speed.
docs/kernels.md gives the method.
"""

import argparse
import dataclasses
import os
import tempfile
from collections.abc import Callable
from typing import NamedTuple

import torch
from harness.cases import AttentionCase
from harness.offline import compile_fa4, import_fa4, in_new_process
from harness.sass import Instruction, Loop, count, disassemble, loops_of

DIMS = (64, 128)
SCORES = 128 * 128  # of the tile to which every figure is scaled
SCHEDULERS, EXPONENTIALS_A_CYCLE = 4, 16  # of a multiprocessor
PRODUCTS = {"forward": 2, "backward": 5}


class Role(NamedTuple):
    """The warps that run one loop."""

    name: str
    has_loop: Callable[[list[Instruction]], bool]
    trips: float  # of all these warps together, for each tile of `SCORES`


def having(*needed: str, without: tuple[str, ...] = ()) -> Callable[[list[Instruction]], bool]:
    return lambda body: all(count(body, x) for x in needed) and not count(body, *without)


SOFTMAX, MMA = having("MUFU.EX2", "LDTM"), having("UTCHMMA", "SYNCS")
# Only the loop over steps both waits for a buffer and fills it.
PRODUCER = having("UTMALDG", "SYNCS", without=("UTMAPF", "ATOMG"))


def our_roles(direction: str) -> list[Role]:
    if direction == "forward":  # a step is two tiles, and the MMA warp's loop takes one
        return [Role("softmax", SOFTMAX, 8), Role("MMA", MMA, 1), Role("loads", PRODUCER, 0.5)]
    return [
        Role("P and dS", SOFTMAX, 8),
        Role("dQ", having("UBLKRED", "LDTM"), 4),
        Role("MMA", MMA, 1),
        Role("loads", PRODUCER, 1),
    ]


def fa4_roles(direction: str, listing: str) -> list[Role]:
    """As release 4.0.0b43 has them."""
    issuers = 0.5 if "UTCHMMA.2CTA" in listing else 1  # one block of a pair issues for both
    if direction == "forward":  # a step is two tiles
        return [
            Role("softmax", SOFTMAX, 4),
            Role("rescale", having("LDTM", "STTM", without=("MUFU.EX2",)), 2),
            Role("MMA", MMA, issuers / 2),
            Role("loads", PRODUCER, 0.5),
        ]
    roles = [
        Role("P and dS", SOFTMAX, 8),
        Role("dQ", having("UBLKRED", "LDTM"), 4),
        Role("MMA", MMA, issuers),
        Role("loads", PRODUCER, 1),
    ]
    if issuers == 1:  # two warps, each in a loop of its own, make operands of lse and delta
        roles.append(Role("lse and delta", having("STS.U16", "UBLKCP"), 2))
    return roles


class Step(NamedTuple):
    instructions: dict[str, float]  # by role
    exponential_cycles: float
    tensor_cycles: float

    @property
    def total(self) -> float:
        return sum(self.instructions.values())


def count_step(listing: str, roles: list[Role], expected_cycles: int) -> Step:
    loops = loops_of(listing)
    instructions, exponentials, cycles = {}, 0.0, 0.0
    for role in roles:
        loop = next(loop for loop in loops if role.has_loop(loop.body))
        trip = with_inner_products(loop)
        instructions[role.name] = role.trips * len(trip)
        exponentials += 32 * role.trips * count(trip, "MUFU.EX2")
        blocks = 2 if count(trip, "UTCHMMA.2CTA") else 1
        cycles += blocks * role.trips * sum(instruction.tensor_cycles for instruction in trip)
    if cycles < expected_cycles:
        raise SystemExit(f"the products take {expected_cycles} cycles, but {cycles} were found")
    return Step(instructions, exponentials / EXPONENTIALS_A_CYCLE, cycles)


def with_inner_products(loop: Loop) -> list[Instruction]:
    """flash-attn-4 sums dQ over the keys of two blocks, in an inner loop of two trips."""
    return loop.trip + [
        x for inner in loop.inner if count(inner.body, "UTCHMMA") for x in inner.trip
    ]


def our_listings(dim: int) -> list[str]:
    from fa_core.backend import Device, Problem
    from fa_sm100 import backend

    plan = backend.plan(
        Problem.of(torch.bfloat16, dim, dim, backward=True), Device("cuda", (10, 0))
    )
    return [disassemble(kernel.compile().cubin) for kernel in plan.kernels()[:2]]


def fa4_listings(dim: int) -> list[str]:
    with tempfile.TemporaryDirectory() as scratch:
        os.environ.update(CUTE_DSL_KEEP="cubin", CUTE_DSL_DUMP_DIR=scratch)
        interface = import_fa4("sm_100a")
        # Its persistent scheduler asks the driver for the size of the grid.
        default = interface.select_fwd_config
        interface.select_fwd_config = lambda inputs: dataclasses.replace(
            default(inputs), is_static_persistent=False
        )
        compile_fa4(interface, AttentionCase(dim, 16, 16, False, 8192, batch=4))
        passes = (interface._flash_attn_fwd, interface._flash_attn_bwd)
        kernels = [kernel for each in passes for kernel in each.compile_cache.cache.values()]
        return [disassemble(kernel.__cubin__) for kernel in kernels]


def row(title: str, step: Step, ratio: str, by_role: bool) -> str:
    figures = (step.total, step.total / SCHEDULERS, step.exponential_cycles, step.tensor_cycles)
    cells = [title, *(f"{figure:,.0f}" for figure in figures), ratio]
    if by_role:
        cells.append(", ".join(f"{name} {n:,.0f}" for name, n in step.instructions.items()))
    return f"| {' | '.join(cells)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--alone", action="store_true", help="leave out flash-attn-4")
    parser.add_argument("--by-role", action="store_true", help="show each role's instructions")
    options = parser.parse_args()
    columns = ["Pass", "Dim", "Kernel", "Instructions", "Issue slots", "Exponential cycles"]
    columns += ["Tensor-core cycles", "Ratio", *(["By role"] if options.by_role else [])]
    print(f"| {' | '.join(columns)} |\n{'|---' * len(columns)}|")
    for dim in DIMS:
        ours = our_listings(dim)
        theirs = None if options.alone else in_new_process(fa4_listings, dim)
        for index, (direction, products) in enumerate(PRODUCTS.items()):
            title, cycles = f"{direction} | {dim}", products * SCORES * dim // 4096
            step, ratio = count_step(ours[index], our_roles(direction), cycles), ""
            if theirs is not None:
                peer = count_step(theirs[index], fa4_roles(direction, theirs[index]), cycles)
                print(row(f"{title} | flash-attn-4", peer, "", options.by_role))
                ratio = f"{step.total / peer.total:.2f}"
            print(row(f"{title} | fa-sm100", step, ratio, options.by_role), flush=True)


if __name__ == "__main__":
    main()
