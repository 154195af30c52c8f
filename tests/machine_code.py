"""Compiles a kernel for its target and reads the result, without a GPU."""

import re
import shutil
import subprocess
import sysconfig
import tempfile
from collections import Counter
from pathlib import Path
from typing import NamedTuple


class Function(NamedTuple):
    registers: int
    stack_bytes: int
    static_shared_bytes: int
    instructions: list[str]  # opcodes with their modifiers, in order
    listing: str

    def count(self, prefix):
        return sum(n for name, n in Counter(self.instructions).items() if name.startswith(prefix))


class MachineCode(NamedTuple):
    ptx: str
    functions: dict[str, Function]

    def function(self, part_of_name):
        (found,) = (f for name, f in self.functions.items() if part_of_name in name)
        return found


def machine_code(kernel):
    binary = kernel.compile()
    with tempfile.NamedTemporaryFile(suffix=".cubin", buffering=0) as cubin:
        cubin.write(binary.cubin)
        usage = _run("cuobjdump", "--dump-resource-usage", cubin.name)
        listing = _run("nvdisasm", "--print-code", cubin.name)
    parts = re.split(r"^\.text\.(\w+):$", listing, flags=re.MULTILINE)
    code = dict(zip(parts[1::2], parts[2::2], strict=True))
    functions = {
        name: Function(*map(int, figures), _opcodes(code[name]), code[name])
        for name, *figures in re.findall(
            r"Function (\w+):\s+REG:(\d+) STACK:(\d+) SHARED:(\d+)", usage
        )
    }
    assert functions.keys() == code.keys()
    for name, text in code.items():
        assert not unset_descriptors(text), f"{name} reads a descriptor that nothing sets"
    return MachineCode(binary.ptx, functions)


def unset_descriptors(listing):
    """Pairs of uniform registers. CUDA 12's ptxas leaves those of a hinted cp.async unset."""
    used = re.findall(r"\bdesc\[UR(\d+)\]", listing)
    written = re.findall(r"\*/\s+(?:@\S+\s+)?[A-Z][\w.]*\s+(?:U?P\w+,\s+)?UR(\d+),", listing)
    return {int(n) // 2 for n in used} - {int(n) // 2 for n in written}


def assert_unmasked_steps_skip_the_mask(function):
    """The mask's choices of -inf lie behind a branch that skips no exponential and no product.

    ptxas likes to turn that branch into predicates, which every step then pays for.
    """
    lines = function.listing.splitlines()
    labels = {line.rstrip(":"): i for i, line in enumerate(lines) if line.startswith(".L")}
    choices = {i for i, line in enumerate(lines) if re.search(r"SEL .*(0xff800000|-INF)", line)}
    skipped = set()
    for start, line in enumerate(lines):
        if branch := re.search(r"(?:@\S+ BRA|BRA\S* !?U?P\d).*`\((\S+)\)", line):
            span = range(start, labels[branch[1]])
            if not any(re.search("MUFU.EX2|MMA", lines[i]) for i in span):
                skipped.update(span)
    # A mask has 8 at least. A sink and a row's state may account for a few others.
    assert len(choices - skipped) <= 4, "unmasked steps run the mask"
    assert len(choices & skipped) >= 8, "the mask was not found"


def _opcodes(listing):
    return re.findall(r"/\*[0-9a-f]{4,}\*/\s+(?:@!?U?P\w+\s+)?([A-Z][\w.]*)", listing)


def _run(tool, *arguments):
    from_wheel = Path(sysconfig.get_path("purelib")).glob(f"nvidia/*/bin/{tool}")
    program = next(from_wheel, None) or shutil.which(tool)
    assert program, f"{tool} is missing: pip install nvidia-cuda-{tool}"
    return subprocess.check_output([program, *arguments], text=True)
