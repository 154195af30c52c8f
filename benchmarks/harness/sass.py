"""Finds the loops in a kernel's machine code, and what one ordinary trip through each issues."""

import re
import shutil
import subprocess
import sysconfig
import tempfile
from pathlib import Path
from typing import NamedTuple

# No ordinary step goes round these: products, loads by TMA, and additions to dQ.
_ESSENTIAL = ("UTCHMMA", "UTMALDG", "UBLKRED")
_PRODUCTS_A_CYCLE = 4096  # dense 16-bit multiply-adds of one multiprocessor
_PRODUCT_DEPTH = 16


class Instruction(NamedTuple):
    opcode: str  # with its modifiers
    target: int | None  # of a branch
    falls_through: bool
    tensor_cycles: int


class Loop(NamedTuple):
    body: list[Instruction]
    trip: list[Instruction]  # those of the body that an ordinary trip issues
    inner: list["Loop"]


def count(instructions: list[Instruction], *prefixes: str) -> int:
    return sum(instruction.opcode.startswith(prefixes) for instruction in instructions)


def disassemble(cubin: bytes) -> str:
    from_wheel = Path(sysconfig.get_path("purelib")).glob("nvidia/*/bin/nvdisasm")
    program = next(from_wheel, None) or shutil.which("nvdisasm")
    if program is None:
        raise SystemExit("nvdisasm is missing: pip install nvidia-cuda-nvdisasm")
    with tempfile.NamedTemporaryFile(suffix=".cubin", buffering=0) as file:
        file.write(cubin)
        return subprocess.check_output([program, "--print-code", file.name], text=True)


def loops_of(listing: str) -> list[Loop]:
    """Of the one function that uses the tensor cores, shortest first."""
    (function,) = (x for x in re.split(r"^\.text\.\w+:$", listing, flags=re.M) if "UTCHMMA" in x)
    code = _parse(function)
    # The retries of a failed wait lie after the last exit, and jump back without being loops.
    end = max(i for i, instruction in enumerate(code) if instruction.opcode == "EXIT")
    jumps = ((instruction.target, i) for i, instruction in enumerate(code[:end]))
    spans = [(first, last) for first, last in jumps if first is not None and first <= last]
    loops: dict[tuple[int, int], Loop] = {}
    for first, last in sorted(spans, key=lambda span: span[1] - span[0]):
        inner = [loop for (a, b), loop in loops.items() if first <= a and b <= last]
        loops[first, last] = Loop(code[first : last + 1], _trip(code, first, last), inner)
    return list(loops.values())


def _trip(code: list[Instruction], first: int, last: int) -> list[Instruction]:
    """The shortest of the forward paths that have the most essential instructions."""
    best: dict[int, tuple[int, int, tuple[int, ...]]] = {first: (0, 0, ())}
    for i in range(first, last):
        if i not in best:
            continue
        (missed, length, path), instruction = best[i], code[i]
        onward = (missed - instruction.opcode.startswith(_ESSENTIAL), length + 1, (*path, i))
        for successor in (i + 1 if instruction.falls_through else None, instruction.target):
            if successor is not None and i < successor <= last:
                best[successor] = min(onward, best.get(successor, onward))
    return [code[i] for i in (*best[last][2], last)] if last in best else []


def _parse(function: str) -> list[Instruction]:
    texts: list[str] = []
    labels = {}
    for line in function.splitlines():
        if found := re.search(r"/\*[0-9a-f]{4,}\*/\s+([^;]*);", line):
            texts.append(found[1])
        elif line.startswith(".L"):
            labels[line.rstrip(":")] = len(texts)
    code, constants = [], {}
    for text in texts:
        opcode = re.sub(r"^@\S+\s+", "", text).split()[0]
        if constant := re.match(r"UMOV (UR\d+), (0x\w+)", text):
            constants[constant[1]] = int(constant[2], 16)
        branch = re.search(r"BRA.*`\((\S+)\)", text)
        always_leaves = re.match(r"BRA(\.U)? `|EXIT", text)
        shape = re.search(r"idesc\[UR(\d+)\]", text)
        cycles = _cycles(constants[f"UR{shape[1]}"], opcode) if shape else 0
        target = labels[branch[1]] if branch else None
        code.append(Instruction(opcode, target, not always_leaves, cycles))
    return code


def _cycles(descriptor: int, opcode: str) -> int:
    """On each multiprocessor that takes part. The PTX manual gives the instruction descriptor."""
    rows, columns = 16 * (descriptor >> 24 & 31), 8 * (descriptor >> 17 & 63)
    blocks = 2 if "2CTA" in opcode else 1
    return rows * columns * _PRODUCT_DEPTH // (_PRODUCTS_A_CYCLE * blocks)
