"""Edits of a kernel's PTX: those that let sentryward follow it, and faults for it to find.

The first kind moves no barrier, product or access to shared or tensor memory. All edits keep the
line numbers, so a diagnostic points at the line that the compiler wrote.
"""

import re
from collections import defaultdict

_REGISTER = r"%\w+"
_WAIT = r"mbarrier\.try_wait\S* (\w+),[^;]*;"
_ARITHMETIC = re.compile(
    r"\s*(?!tcgen05|mbarrier|elect|bar|ld\.shared|ld\.global)[a-z][\w.]*\s+({.*?}|%\w+),([^;]*);"
)


def main_kernel(ptx):
    """The name of the attention kernel, and the module with the other kernels blanked."""
    kernels = re.compile(r"\.visible \.entry (\w+)\(.*?^}$", re.DOTALL | re.MULTILINE)
    (name,) = (name for name in kernels.findall(ptx) if "_attention_" in name)
    return name, kernels.sub(lambda m: m[0] if m[1] == name else "\n" * m[0].count("\n"), ptx)


def checkable(ptx):
    """Restate what sentryward cannot evaluate, for a launch of one block."""
    declarations = ".reg .b32 %claimed, %other, %data; mov.b32 %claimed, 0; mov.b32 %data, 0;"
    for pattern, replacement in (
        (r"\.reg \.b64\s+%rd<\d+>;", rf"\g<0> {declarations}"),
        # A lone block draws 0, 1, 2, ... from the scheduler's counter.
        (r"atom\.global\.add\.u32\s+(%\w+),.*", r"mov.b32 \1, %claimed; add.s32 %claimed, \1, 1;"),
        (r"redux\.sync\.(min|max)\.s32\s+(%\w+), (%\w+),.*", _butterfly),
        # Take the branches that depend on data, which only add accesses: masking and rescaling.
        (r"vote\.sync\.any\.pred\s+(%\w+),.*", r"mov.pred \1, -1;"),
        # It loses track of the allocation's address in the shuffle that marks it as uniform.
        (r"(bar\.sync\s+0;\s+ld\.shared\.b32.*\s+)shfl\S+\s+(%\w+, %\w+),.*", r"\1mov.b32 \2;"),
        (r"\.collector::a::discard", ""),  # the default, which it rejects when spelled out
    ):
        ptx = _substitute(pattern, replacement, ptx)
    # It has no model of prefetches, nor of the reductions of dQ.
    ptx = re.sub(
        r"cp\.(async\.bulk\.(prefetch|commit_group|wait_group)|reduce).*|pmevent.*", "", ptx
    )
    return _without_arithmetic(_with_record_by_map(ptx))


def without_wait_before(instruction):
    """A fault: the last mbarrier wait ahead of the first such instruction passes at once."""

    def plant(ptx):
        *_, wait = re.finditer(_WAIT, ptx[: re.search(instruction, ptx).start()])
        return ptx[: wait.start()] + f"mov.pred {wait[1]}, -1;" + ptx[wait.end() :]

    return plant


def without(instruction):
    """A fault: every such instruction is gone."""
    return lambda ptx: _substitute(rf"{instruction}[^;]*;", "", ptx)


def shifted(store, columns):
    """A fault: every such store to tensor memory lands in other columns."""
    return lambda ptx: _substitute(rf"({store}\S*\s+\[%\w+)\]", rf"\1+{columns}]", ptx)


def _substitute(pattern, replacement, ptx):
    edited, count = re.subn(pattern, replacement, ptx)
    assert count, f"the PTX no longer has {pattern}"
    return edited


def _butterfly(match):
    operation, result, value = match.groups()
    rounds = (
        f"shfl.sync.bfly.b32 %other, {result}, {distance}, 31, -1; "
        f"{operation}.s32 {result}, {result}, %other;"
        for distance in (1, 2, 4, 8, 16)
    )
    return " ".join((f"mov.b32 {result}, {value};", *rounds))


def _with_record_by_map(ptx):
    """Fetch the backward's record through a tensor map, in a new last parameter."""
    ptx, count = re.subn(
        r"cp\.async\.bulk(\.shared\S+) (\[\S+\]), \S+ \d+, (\[\S+\]);",
        r"{ .reg .b64 %map; mov.b64 %map, record_map; cvta.param.u64 %map, %map; "
        r"cp.async.bulk.tensor.1d\1 \2, [%map, {%data}], \3; }",
        ptx,
    )
    parameter = ",\t.param .align 64 .b8 record_map[128]"
    return _substitute(r"\n\)\n", rf"{parameter}\g<0>", ptx) if count else ptx


def _without_arithmetic(ptx):
    """Store zeros, and drop what then feeds no address or branch. That halves the code."""
    stores = r"(\b(?:tcgen05\.st|st\.global|stmatrix)\.\S+\s+\[.*?\],)(.*)"
    ptx = _substitute(stores, lambda m: m[1] + re.sub(_REGISTER, "%data", m[2]), ptx)
    lines = [(line, _ARITHMETIC.fullmatch(line)) for line in ptx.split("\n")]
    sources, pending, needed = defaultdict(list), [], set()
    for line, arithmetic in lines:
        if arithmetic:
            for result in re.findall(_REGISTER, arithmetic[1]):
                sources[result] += re.findall(_REGISTER, arithmetic[2])
        else:
            pending += re.findall(_REGISTER, line)
    while pending:
        needed.add(register := pending.pop())
        pending += sources.pop(register, [])
    return "\n".join(
        "" if arithmetic and needed.isdisjoint(re.findall(_REGISTER, arithmetic[1])) else line
        for line, arithmetic in lines
    )
