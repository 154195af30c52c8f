import itertools
import subprocess
import sys

import pytest
import torch

from fa_core import block_mask, dispatch
from fa_core.backend import OPEN_SIDE, Call, Device, Kernel, Problem
from fa_sm90 import backend
from fa_sm90.plan import typical_keys
from fa_sm90.variants import SHARED_MEMORY_LIMIT

HOPPER = Device("cuda", (9, 0))
TILE_RINGS = ("q", "k", "v", "dout", "dscores")


def test_every_pair_of_head_dims_has_a_plan_that_fits():
    dims = (1, *range(8, 257, 8))
    switches = (
        *({"packed": True}, {"softcap": True}, {"alibi": True}, {"bias": torch.float16}),
        {"bias": torch.bool},
        *({"block_mask": True}, {"block_mask": True, "softcap": True, "dropout": True}),
    )
    for dim, dim_v, switch, repeats in itertools.product(dims, dims, switches, (False, True)):
        problem = Problem.of(
            torch.float16, dim, dim_v, backward=True, deterministic=repeats, **switch
        )
        assert backend.decline(problem, HOPPER) is None
        for kernel in backend.plan(problem, HOPPER).kernels():
            if kernel.name.startswith("pack-bias"):  # it has no shared memory
                continue
            memory = kernel.variant.memory
            assert memory.size <= SHARED_MEMORY_LIMIT, kernel.name
            for name in memory.rings.keys() & TILE_RINGS:
                assert memory.buffers[name] % 1024 == memory.rings[name][1] % 1024 == 0


@pytest.mark.parametrize("dim", [64, 128])
def test_compute_sanitizer_finds_the_folded_operand_in_bounds(dim):
    plan = backend.plan(Problem.of(torch.bfloat16, dim, dim, backward=True), HOPPER)
    for variant in plan.choice.backwards:
        record, memory = variant.record, variant.memory
        last = memory.buffers["record"] + (variant.q_stages - 1) * record.size
        sixteen_terms = 16 * 2 * variant.rows
        assert record.folded and last + record.array("folded") + sixteen_terms <= memory.size


def backward_names(dim, **fields):
    plan = backend.plan(Problem.of(torch.bfloat16, dim, dim, backward=True, **fields), HOPPER)
    return [x.variant.name for x in plan.kernels() if x.name.startswith("backward")]


def call_with_mask(rule, dim):
    q = torch.zeros(1, 1024, 2, dim, dtype=torch.bfloat16)
    mask = block_mask(rule, None, None, 1024, 1024, device="cpu")
    return Call(q, q, q, 1.0, mask_cells=mask.cells, mask_bits=mask.bits)


RULES = {"tall": lambda b, h, i, j: j <= i, "scattered": lambda b, h, i, j: i // 128 == j // 128}


@pytest.mark.parametrize(("dim", "keys"), [(64, 128), (128, 64)])
def test_a_scattered_mask_gets_tiles_that_follow_its_blocks(dim, keys, monkeypatch):
    launched = []
    monkeypatch.setattr(Kernel, "launcher", lambda x: lambda *_: launched.append(x.variant))
    monkeypatch.setattr("fa_sm90._toolkit.attention.plan.multiprocessors", lambda gpu: 132)
    plan = backend.plan(Problem.of(torch.bfloat16, dim, dim, block_mask=True), HOPPER)
    for rule in RULES.values():
        plan.forward(call_with_mask(rule, dim))
    assert [(x.rows, x.keys) for x in launched] == [(192, keys), (128, 128)]


def test_a_mask_with_more_steps_than_a_list_can_number_is_refused(monkeypatch):
    monkeypatch.setattr(Kernel, "launcher", lambda kernel: None)
    plan = backend.plan(Problem.of(torch.bfloat16, 64, 64, block_mask=True), HOPPER)
    call = call_with_mask(RULES["tall"], 64)
    k = call.k[:, :1].expand(-1, 2**29, -1, -1)
    with pytest.raises(ValueError, match="too long for a block mask"):
        plan.launcher_for(call._replace(k=k, v=k))


@pytest.mark.parametrize("backward", [False, True])
@pytest.mark.parametrize("first", RULES)
def test_the_first_mask_loads_the_kernels_for_any_other(first, backward, monkeypatch):
    loaded = set()
    monkeypatch.setattr(Kernel, "launcher", lambda kernel: loaded.add(kernel))
    monkeypatch.setattr("fa_sm90._toolkit.attention.plan.multiprocessors", lambda gpu: 132)
    problem = Problem.of(torch.bfloat16, 64, 64, block_mask=True, backward=backward)
    plan = backend.plan(problem, HOPPER)
    plan.launcher_for(call_with_mask(RULES[first], 64))
    assert loaded == set(plan.kernels()) and len(loaded) == 2 + 2 * backward


@pytest.mark.parametrize(
    ("shape", "kv_heads", "causal", "rows"),
    [
        ((8, 1536, 32, 64), 32, False, 192),
        ((512, 100, 8, 64), 8, False, 64),
        ((512, 230, 8, 64), 8, False, 256),
        ((512, 230, 8, 128), 8, False, 128),
        ((512, 48, 8, 128), 2, False, 192),  # a group's heads fill a tile together
        ((1, 6000, 4, 128), 1, True, 128),  # the longest tile sets the time
        ((16, 6000, 4, 128), 1, True, 192),
        ((1, 400, 32, 128), 8, False, 64),  # one wave
        ((1, 3000, 4, 128), 1, True, 64),
        ((1, 3000, 4, 128), 4, False, 128),  # too many keys to load twice
        ((1, 700, 16, 72), 16, False, 128),
    ],
)
@pytest.mark.parametrize("backward", [False, True])
def test_a_forward_takes_the_tiles_that_waste_least(
    monkeypatch, shape, kv_heads, causal, rows, backward
):
    launched = []
    monkeypatch.setattr(Kernel, "launcher", lambda x: lambda *_: launched.append(x.variant))
    for module in ("plan", "_toolkit.attention.plan", "_toolkit.decode.few_queries"):
        monkeypatch.setattr(f"fa_sm90.{module}.multiprocessors", lambda index: 132)
    q = torch.empty(shape, dtype=torch.bfloat16, device="meta")
    k = q.new_empty(*shape[:2], kv_heads, shape[3])
    call = Call(q, k, k, 1.0, window_right=0 if causal else OPEN_SIDE)
    for switch in ({}, {"deterministic": True}):
        problem = Problem.of(q.dtype, *[shape[3]] * 2, window=causal, backward=backward, **switch)
        plan = backend.plan(problem, HOPPER)
        plan.launcher_for(call)(call, None)
        assert Kernel(launched[-1], HOPPER.arch) in plan.kernels()
    assert [x.rows for x in launched] == [rows, 192]


def test_only_plain_calls_to_head_dim_128_have_both_backwards():
    summed, short = backward_names(128)
    assert summed.endswith("-summed") and "-dq" in short
    assert backward_names(128, deterministic=True) == [short]
    assert ["-dq" in name for name in backward_names(136)] == [True]
    for switch in ("softcap", "dropout"):
        assert [name[-6:] for name in backward_names(128, **{switch: True})] == ["summed"]


@pytest.mark.parametrize(
    ("queries", "keys", "window", "sequences", "expected"),
    [
        (1000, 1000, (OPEN_SIDE, OPEN_SIDE), None, 1000),
        (2000, 2000, (OPEN_SIDE, 0), None, 1000),
        (10, 2000, (OPEN_SIDE, 0), None, 1995),
        (2000, 10, (OPEN_SIDE, 0), None, 0),
        (50_000, 50_000, (600, 400), None, 1000),
        (50_000, 50_000, (OPEN_SIDE, 0), 100, 500),
        (900, 900, (OPEN_SIDE, OPEN_SIDE), 1, 900),
        (900, 900, (OPEN_SIDE, OPEN_SIDE), 0, 900),
    ],
)
def test_typical_keys(queries, keys, window, sequences, expected):
    batch, bounds = ((3,), None) if sequences is None else ((), torch.zeros(sequences + 1))
    q, k = (torch.empty(*batch, rows, 2, 8, device="meta") for rows in (queries, keys))
    call = Call(q, k, k, 1.0, *window, cu_seqlens_q=bounds, cu_seqlens_k=bounds)
    assert typical_keys(call) == expected


@pytest.mark.parametrize(
    ("problem", "device", "cause"),
    [
        (Problem.of(torch.float32, 64, 64), HOPPER, "float32"),
        (Problem.of(torch.bfloat16, 577, 64), HOPPER, "q and k is 577, but must be from 1 to 576"),
        (Problem.of(torch.bfloat16, 64, 513), HOPPER, "v is 513, but must be from 1 to 512"),
        (Problem.of(torch.bfloat16, 64, 64), Device("cuda", (8, 0)), "capability 8.0"),
        (Problem.of(torch.bfloat16, 64, 64), Device("cuda", (10, 0)), "capability 10.0"),
        (Problem.of(torch.bfloat16, 64, 64), Device("cpu"), "cpu"),
    ],
)
def test_refusals_name_their_cause(problem, device, cause):
    assert cause in backend.decline(problem, device)


@pytest.mark.parametrize(
    ("length", "kv_heads", "left", "expected"),
    [
        (4000, 2, OPEN_SIDE, (True, True)),
        (4000, 1, OPEN_SIDE, (True, False)),
        (9000, 2, OPEN_SIDE, (False, False)),
        (9000, 2, 1000, (True, False)),
    ],
)
def test_gating_of_causal_calls(monkeypatch, length, kv_heads, left, expected):
    monkeypatch.setattr("fa_sm90.plan.multiprocessors", lambda index: 132)
    q, k = (torch.empty(1, length, heads, 64, device="meta") for heads in (2, kv_heads))
    call = Call(q, k, k, 1.0, window_left=left, window_right=0)
    plan = backend.plan(Problem.of(torch.bfloat16, 64, 64, backward=True), HOPPER)
    assert plan.choice.plan_for(call).gating(call) == expected


def test_it_is_the_choice_on_hopper():
    problem = Problem.of(torch.bfloat16, 128, 128, backward=True)
    assert dispatch.choose(problem, HOPPER).backend == "sm90"


def test_planning_does_not_load_the_dsl():
    code = (
        "import sys, torch, fa_sm90; from fa_core.backend import Device, Problem;"
        "problem = Problem.of(torch.float16, 64, 64);"
        "fa_sm90.backend.plan(problem, Device('cuda', (9, 0))).describe();"
        "print('cutlass' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "False"


@pytest.mark.slow
def test_a_second_precompile_compiles_nothing(tmp_path, monkeypatch):
    monkeypatch.setenv("FA_CACHE_DIR", str(tmp_path))
    arguments = "-m fa_core precompile --arch sm_90a --head-dim 8 --layout dense --mask full"
    command = [sys.executable, *arguments.split()]
    first = subprocess.check_output([*command, "--ptx-dir", tmp_path / "ptx"], text=True)
    # One is for few queries, two are for few keys, and two have other tiles.
    assert first.count("compiled in") == 7
    ptx = {path.name.split("-")[0]: path.read_text() for path in tmp_path.glob("ptx/*.ptx")}
    assert {name for name in ptx if "wgmma" in ptx[name]} == {"forward", "backward", "dq"}
    second = subprocess.check_output(command, text=True)
    assert (second.count("cached"), second.count("compiled in")) == (7, 0)


@pytest.mark.parametrize(
    ("batch", "rows", "heads", "two_kernels"),
    [
        (64, 384, (12, 12), True),
        (64, 200, (12, 12), False),  # half of two tall tiles would be padding
        (64, 50, (12, 12), False),
        (64, 48, (32, 8), True),  # a group's heads fill a tile together
        (1, 384, (12, 12), False),  # too few tiles
    ],
)
def test_dq_gets_its_own_kernel_only_if_its_tiles_are_full(
    monkeypatch, batch, rows, heads, two_kernels
):
    monkeypatch.setattr("fa_sm90.plan.multiprocessors", lambda index: 132)
    plan = backend.plan(Problem.of(torch.bfloat16, 64, 64, backward=True), HOPPER)
    q, k = (torch.empty(batch, rows, count, 64, device="meta") for count in heads)
    assert plan.choice._fills_dq_tiles(Call(q, k, k, 1.0)) == two_kernels
