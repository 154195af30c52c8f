"""Check the kernels' barriers, races and use of tensor memory with sentryward, without a GPU.

    python tests/sm100/sentry.py [part of a check's name ...]

Each kernel must be free of races in every schedule of one block, and each planted fault must be
found. The checker's cost grows with every value that is moved, so the tiles are narrow. It does
not see the order between blocks, as in a deterministic backward, nor any fence.
"""

import functools
import json
import re
import sys
import tempfile
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import sentryward
from sentry_ptx import checkable, main_kernel, shifted, without, without_wait_before

from fa_core.backend import OPEN_SIDE
from fa_core.backend.compiler import Kernel
from fa_sm100._toolkit.attention.features import Features
from fa_sm100._toolkit.attention.workspace import QueryGradientSums, RowRecord
from fa_sm100._toolkit.primitives.fragment import FRAGMENT_ROWS
from fa_sm100._toolkit.primitives.shared_memory import PANEL_COLUMNS, SharedMemory
from fa_sm100._toolkit.primitives.sizes import round_up
from fa_sm100.variants import Overlay, Sm100BackwardVariant, Sm100ForwardVariant

SECONDS, MEBIBYTES = 900, 6000  # for one check
FEATURES = Features("bfloat16", 32, 32, packed=False, key_range=False, softcap=False, sinks=False)
BACKWARD_KINDS = {
    **{f"overlay {overlay.name}": {"overlay": overlay} for overlay in Overlay},
    "two passes": {"two_passes": True},
}
BY_ONE = (1, 2**30, 30)  # the fields of a `Divisor`
CLEAN, FOUND = {"race_free"}, {"potential_race", "not_wellsynced", "invalid_lifecycle"}


class AlignedBackward(Sm100BackwardVariant):
    """Its records are padded in shared memory, so that a tensor map can fetch them."""

    @property
    def memory(self):
        rings = super().memory.rings
        stages, size = rings["record"]
        return SharedMemory(**rings | {"record": (stages, round_up(size, 128))})


class Launch:
    """A kernel's parameters, given in their order, for one sequence with one head."""

    def __init__(self, variant):
        self.variant, self.count = variant, 0
        self.fields = {"declarations": [], "arguments": [], "tma_descriptors": []}

    def tensor_map(self, name, element_type, shape, strides, box, swizzle):
        parameter = self._next()
        self._add("declarations", parameter, type="tensor_map")
        self._add(
            "tma_descriptors",
            parameter,
            object=name,
            element_type=element_type,
            global_shape=shape,
            coordinate_strides_bytes=strides,
            box_shape=box,
            element_strides=[1] * len(shape),
            swizzle=swizzle,
            interleave="none",
            oob_fill="zero",
        )

    def source(self, name, rows, box_rows):
        dim = self.variant.features.head_dim
        strides, box = [2, 2 * dim, 2 * dim, 2 * dim * rows], [PANEL_COLUMNS, box_rows, 1, 1]
        self.tensor_map(name, "bf16", [dim, rows, 1, 1], strides, box, "128B")
        self._next()  # the extents of its coordinates, which are never read

    def memory(self, name, strides=(), words=None):
        """A pointer, or a tensor if it has strides. `words` are its contents, in rows."""
        parameter = self._next()
        self._add("declarations", parameter, type="pointer", space="global", object=name)
        for i, stride in enumerate(strides):
            self._add("arguments", parameter, offset=24 + 8 * i, type="u64", value=stride)
        if words:
            self._add("shape_arrays", parameter, shapes=words)

    def scalars(self, *values):
        for value in values:
            kind = "f32" if isinstance(value, float) else "u32"
            self._add("arguments", self._next(), type=kind, value=value)

    def sequences(self, queries, keys):
        self.memory("table")
        self.scalars(1, queries, keys, 1)

    def description(self, entry, ptx):
        assert len(re.findall(r"\t\.param ", ptx)) == self.count
        threads = int(re.search(r"\.reqntid (\d+)", ptx)[1])
        shape = {"grid_dim": [1, 1, 1], "block_dim": [threads, 1, 1]}
        shape["dynamic_shared_bytes"] = self.variant.memory.size
        return {"schema": "spverify.kernel-input/v1", "entry": entry, "launch": shape} | self.fields

    def _next(self):
        self.count += 1
        return self.count - 1

    def _add(self, field, parameter, **record):
        self.fields.setdefault(field, []).append({"parameter": parameter, **record})


def forward(variant, tiles, steps):
    """Causal with few keys: the first tile takes `steps`, and each other one a single step."""
    queries, keys, dim = tiles * variant.rows, steps * variant.keys, variant.features.head_dim_v
    launch = Launch(variant)
    launch.source("q", queries, FRAGMENT_ROWS)
    launch.source("k", keys, variant.keys)
    launch.source("v", keys, variant.keys)
    launch.memory("out", (queries * dim, dim, dim))
    launch.memory("lse", (queries, queries))
    launch.sequences(queries, keys)
    launch.scalars(1, 0, int(tiles <= 2), *BY_ONE)  # heads, section, dealt, heads in a tile
    launch.scalars(OPEN_SIDE, 0, 1.0)  # window, scale
    return launch


def backward(variant, *steps):
    """Each tile of keys is reached by its own number of query tiles, as `key_range` can do."""
    record, records = RowRecord(variant.rows), []
    for tile, count in enumerate(steps):
        words, at = [0] * (record.size // 4), record.reached_keys // 4
        words[at : at + 2] = tile * variant.keys, (tile + 1) * variant.keys
        records += [words] * count
    queries, keys = sum(steps) * variant.rows, len(steps) * variant.keys
    dim, launch = variant.features.head_dim, Launch(variant)
    launch.source("q", queries, variant.rows)
    launch.source("k", keys, variant.keys)
    launch.source("v", keys, variant.keys)
    launch.source("dout", queries, variant.rows)
    launch.memory("dk", (keys * dim, dim, dim))
    launch.memory("dv", (keys * dim, dim, dim))
    launch.sequences(queries, keys)
    launch.scalars(1)  # heads
    launch.memory("records", words=records)
    launch.memory("sums")
    launch.scalars(QueryGradientSums.octet(queries, 1))
    launch.sequences(queries, keys)
    launch.scalars(1, 0, OPEN_SIDE, OPEN_SIDE, 1.0, 1.0, 1)  # as above, scale, group
    launch.scalars(*BY_ONE)  # heads in a split
    box = [variant.memory.rings["record"][1] // 8]
    launch.tensor_map("record", "u64", box, [8], box, "none")
    return launch


class Check(NamedTuple):
    name: str
    launch: Launch
    fault: Callable[[str], str] | None = None


def checks():
    two_tiles = Sm100ForwardVariant(FEATURES, rows=256, keys=16, stages=2, q_stages=1)
    one_tile = Sm100ForwardVariant(FEATURES, rows=128, keys=16, stages=2, q_stages=2)
    narrow = AlignedBackward(FEATURES, deterministic=False, rows=16, q_stages=2, dout_stages=1)
    yield from with_faults(
        "forward",
        forward(one_tile, tiles=1, steps=2),
        reads_scores_early=without_wait_before(r"tcgen05\.ld"),
        overwrites_scores_early=without_wait_before(r"tcgen05\.mma"),
        overwrites_probs_early=without_wait_before(r"tcgen05\.st"),
        stores_probs_over_scores=shifted(r"tcgen05\.st\S+16x128b", -32),
        leaves_stores_unfinished=without(r"tcgen05\.wait::st"),
        frees_early=without_wait_before(r"tcgen05\.dealloc"),
    )
    yield from with_faults(
        "backward",
        backward(narrow, 2),
        overwrites_dscores_early=without_wait_before("stmatrix"),
        stores_operands_over_results=shifted(r"tcgen05\.st\S+16x128b", -64),
        leaves_loads_unfinished=without(r"tcgen05\.wait::ld"),
        frees_early=without_wait_before(r"tcgen05\.dealloc"),
    )
    # Long enough for every ring to wrap, and for its phase to carry over to another tile.
    for name, changes in BACKWARD_KINDS.items():
        yield Check(
            f"backward, persistent, {name}", backward(replace(narrow, **changes), 0, 3, 0, 1)
        )
    yield Check("forward, persistent, 128 rows", forward(one_tile, tiles=3, steps=2))
    yield Check("forward, persistent, 256 rows", forward(two_tiles, tiles=2, steps=2))


def with_faults(name, launch, **faults):
    yield Check(f"{name}, one tile", launch)
    for fault, plant in faults.items():
        yield Check(f"{name}, fault: {fault.replace('_', ' ')}", launch, plant)


@functools.cache
def compiled(variant):
    entry, ptx = main_kernel(Kernel(variant, "sm_100a").compile().ptx)
    return entry, checkable(ptx)


def verify(check):
    entry, ptx = compiled(check.launch.variant)
    with tempfile.TemporaryDirectory() as folder:
        code, launch = Path(folder, "kernel.ptx"), Path(folder, "input.json")
        code.write_text(check.fault(ptx) if check.fault else ptx)
        launch.write_text(json.dumps(check.launch.description(entry, ptx)))
        return sentryward.verify(
            code, input=launch, timeout_seconds=SECONDS, memory_limit_mib=MEBIBYTES
        )


def main(words):
    chosen = [check for check in checks() if all(word in check.name for word in words)]
    surprises = 0
    for check in chosen:
        report = verify(check)
        diagnostics = {item["code"]: item for item in report["diagnostics"]}
        cost = f"{report['elapsed_seconds']:.0f} s, {report.get('peak_rss_mib', 0):.0f} MiB"
        print(f"{check.name}: {report['result']}", *diagnostics, f"({cost})", flush=True)
        if report["result"] not in (FOUND if check.fault else CLEAN):
            surprises += 1
            print("This is a surprise.", *map(json.dumps, diagnostics.values()), sep="\n")
    return 1 if surprises or not chosen else 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
