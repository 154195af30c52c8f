"""What the host hands to the kernels."""

from functools import cache, partial

import pytest
import torch

import fa_core as fa
from fa_core import dispatch
from fa_core.backend import FP8, Call, Device, Problem
from fa_sm90._toolkit.attention import backward_launches
from fa_sm90._toolkit.attention import plan as plan_module
from fa_sm90._toolkit.decode import plan as kv_cache_plan
from fa_sm90._toolkit.decode.arguments import Routing, SplitLimits
from fa_sm90._toolkit.decode.plan import KvCachePlan
from fa_sm90._toolkit.wide import plan as wide_plan
from fa_sm90.wide_backward import variants as backward_variant


def cache_call(batch, seq, capacity, *, heads=32, kv_heads=8, dim=128, device="meta", **fields):
    def zeros(*shape):
        return torch.zeros(shape, dtype=torch.bfloat16, device=device)

    caches = (zeros(batch, capacity, kv_heads, dim) for _ in range(2))
    lengths = torch.zeros(batch, dtype=torch.int32, device=device)
    q = zeros(batch, seq, heads, dim)
    return Call(q, *caches, 1.0, window_right=0, cache_seqlens=lengths, **fields)


@pytest.mark.parametrize(
    ("call", "deterministic", "splits", "partial_rows"),
    [
        (cache_call(1, 1, 131_072), False, 264 // 8, 32 * 33),
        (cache_call(1, 1, 131_072, num_splits=3), False, 3, 32 * 3),
        (cache_call(1, 1, 100), False, 1, 0),
        (cache_call(256, 8, 131_072), False, 264 // 8, 264 * 64),
        (cache_call(256, 512, 131_072), False, 1, 0),
        (cache_call(256, 512, 131_072), True, 16, (256 << 20) // 528 + 4 * 32 * 16),
        (cache_call(2, 1, 1024), True, 2, 2 * 32 * 2),
    ],
)
def test_scratch_memory_grows_with_neither_keys_nor_prefill(
    call, deterministic, splits, partial_rows
):
    call = call._replace(deterministic=deterministic)
    limits = SplitLimits.of(call, 64, 128, resident_blocks=264, routes=False)
    assert (limits.max_splits, limits.partial_rows) == (splits, partial_rows)


@pytest.mark.parametrize(
    ("batch", "seq", "options", "routes"),
    [
        (512, 1, {}, False),
        (512, 16, {}, False),  # the rows of a KV head are one query tile
        (512, 17, {}, True),
        (1, 263, {}, False),
        (1, 264, {}, True),  # a third of the GPU is at work
        (1, 17, {"deterministic": True}, True),
        (1, 17, {"num_splits": 1}, True),
    ],
)
def test_which_sizes_go_to_the_forward_kernel(batch, seq, options, routes):
    routing = Routing.of(cache_call(batch, seq, 4096, **options), 192, 132, may_join=True)
    assert bool(routing.tile_rows) == routes


@pytest.fixture
def launches(monkeypatch):
    """Records each launch's variant and arguments, and marks its k and v."""
    recorded = []

    def launch(kernel, *arguments):
        recorded.append((kernel.variant, arguments))
        for mark in (1, 2):
            arguments[mark].data[0, 0] = mark

    monkeypatch.setattr(kv_cache_plan.Kernel, "launcher", lambda kernel: partial(launch, kernel))
    monkeypatch.setattr(kv_cache_plan, "_resident_blocks", lambda *_: 264)
    monkeypatch.setattr(kv_cache_plan, "multiprocessors", lambda _: 132)
    monkeypatch.setattr("fa_sm90.plan.multiprocessors", lambda _: 132)
    return recorded


@pytest.mark.parametrize(("dim", "in_place"), [(64, True), (37, False)])
def test_an_append_reaches_the_cache_even_through_a_copy(launches, dim, in_place):
    call = cache_call(2, 1, 16, heads=2, kv_heads=2, dim=dim, device="cpu")
    call = call._replace(new_k=call.q, new_v=call.q)
    plan = KvCachePlan.of(
        Problem.of(torch.bfloat16, dim, dim, kv_cache=True), Device("cuda", (9, 0))
    )
    out, lse, _ = plan.forward(call)
    assert (launches[0][1][1] is call.k) == in_place
    assert (call.k[0, 0] == 1).all() and (call.v[0, 0] == 2).all()
    assert (out.shape, lse.shape) == (call.q.shape, (2, 2, 1))


@pytest.mark.parametrize(
    ("capability", "seq", "dim", "resident"),
    [((9, 0), 4, 128, 132), ((9, 0), 5, 128, 264), ((9, 0), 1, 64, 264), ((10, 0), 1, 128, 264)],
)
def test_only_hopper_decoding_takes_one_block_a_multiprocessor(
    launches, capability, seq, dim, resident
):
    problem = Problem.of(torch.bfloat16, dim, dim, kv_cache=True)
    plan = KvCachePlan.of(problem, Device("cuda", capability))
    plan.forward(cache_call(2, seq, 16, dim=dim, device="cpu"))
    assert {132, 264} & {x for x in launches[0][1] if isinstance(x, int)} == {resident}


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("appends", [False, True])
def test_the_launch_has_the_arguments_that_the_program_declares(launches, packed, appends):
    call = cache_call(2, 1, 16, dim=64, device="cpu", page_table=torch.zeros(2, 1).int())
    if packed:
        call = call._replace(q=call.q[:, 0], cu_seqlens_q=torch.arange(3).int())
    if appends:
        call = call._replace(new_k=call.q[..., :8, :], new_v=call.q[..., :8, :])
    problem = Problem.of(torch.bfloat16, 64, 64, packed=packed, kv_cache=True, paged=True)
    plan = KvCachePlan.of(problem, Device("cuda", (9, 0)))
    plan.forward(call)

    assert_declared(*launches[0])


@pytest.mark.parametrize(("page_size", "source"), [(16, "paged"), (48, "paged"), (7, "scattered")])
@pytest.mark.parametrize("narrow", ["", "kv", "qkv"])
def test_so_has_a_prefill_of_any_dtype(launches, monkeypatch, page_size, source, narrow):
    monkeypatch.setattr(dispatch, "cached_plan", plan_for_hopper)
    q, k = torch.zeros(1, 300, 32, 64).bfloat16(), torch.zeros(50, page_size, 8, 64).bfloat16()
    q, k = (x.to(FP8) if name in narrow else x for name, x in (("q", q), ("k", k)))
    scales = {f"{name}_scale": torch.ones(8) for name in narrow}
    table = torch.arange(50)[None]
    fa.attention_with_kvcache(q, k, k, torch.tensor([300]), page_table=table, **scales)
    assert [variant.features.kv_source for variant, _ in launches] == ["paged", source]
    for launch in launches:
        assert_declared(*launch)


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("bias", [None, torch.bool, torch.float16, torch.float32])
def test_so_do_both_passes_with_and_without_modifiers(launches, monkeypatch, packed, bias):
    for module in (plan_module, backward_launches):
        monkeypatch.setattr(module, "multiprocessors", lambda device: 132)
    monkeypatch.setattr(dispatch, "cached_plan", plan_for_hopper)
    q = torch.zeros((4, 2, 64) if packed else (1, 4, 2, 64), dtype=torch.half, requires_grad=True)
    options = {}
    if bias is not None:
        given = torch.ones(4, 1, dtype=bias, requires_grad=bias.is_floating_point)
        options = {"bias": given, "alibi_slopes": torch.ones(2), "dropout_p": 0.5}
    bounds = [torch.tensor([0, 1, 4])] * 2 if packed else []
    (fa.attention_varlen if packed else fa.attention)(q, q, q, *bounds, **options).sum().backward()
    packings = 2 * (bias == torch.bool and not packed)
    has_dq_pass = packed and bias is None  # for so few keys
    assert len(launches) == 2 + packings + has_dq_pass
    for launch in launches:
        assert_declared(*launch)


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("kind", ["separate", "biased", "latent", "chosen", "chosen latent"])
def test_so_do_the_wide_kernels(launches, monkeypatch, packed, kind):
    for module in (wide_plan, backward_variant):
        monkeypatch.setattr(module, "multiprocessors", lambda device: 132)
    monkeypatch.setattr(dispatch, "cached_plan", plan_for_hopper)
    rows = (4,) if packed else (1, 4)
    q, k, v = (torch.zeros(*rows, 2, dim).half().requires_grad_() for dim in (300, 300, 270))
    options = {"sinks": torch.zeros(2, requires_grad=True), "scale": -1.0}
    if "latent" in kind:
        v, options["dim_v"] = None, 270
    if "chosen" in kind:
        options["key_indices"] = torch.zeros(*rows, 1, 5).long()
    if "biased" in kind:
        options["bias"] = torch.ones(4, dtype=torch.bool)
    bounds = [torch.tensor([0, 1, 4])] * 2 if packed else []
    (fa.attention_varlen if packed else fa.attention)(q, k, v, *bounds, **options).sum().backward()
    assert [variant.name.split("-")[1] for variant, _ in launches] == ["forward", "backward"]
    for launch in launches:
        assert_declared(*launch)
    assert (k.grad.shape, k.grad.dtype) == (k.shape, k.dtype)


def test_so_does_a_step_on_a_latent_cache_which_is_read_in_place(launches, monkeypatch):
    monkeypatch.setattr(wide_plan, "multiprocessors", lambda device: 132)
    monkeypatch.setattr(dispatch, "cached_plan", plan_for_hopper)
    q, cache = torch.zeros(2, 1, 16, 576).half(), torch.zeros(3, 64, 1, 576).half()
    where = {"page_table": torch.zeros(2, 3).int(), "key_indices": torch.zeros(2, 1, 1, 9).int()}
    fa.attention_with_kvcache(
        q, cache, None, torch.tensor([5, 9]), k=q[:, :, :1], dim_v=512, **where
    )
    ((variant, arguments),) = launches
    assert_declared(variant, arguments)
    assert arguments[1].data_ptr() == arguments[2].data_ptr() == cache.data_ptr()


@pytest.mark.parametrize(("margin", "blocks"), [(0, 132), (8, 124), (500, 1)])
def test_persistent_kernels_leave_the_margin_free(launches, monkeypatch, margin, blocks):
    for module in (plan_module, backward_launches):
        monkeypatch.setattr(module, "multiprocessors", lambda device: 132)
    monkeypatch.setattr(dispatch, "cached_plan", plan_for_hopper)
    q = torch.zeros(1, 300, 32, 64, dtype=torch.half, requires_grad=True)
    fa.attention(q, q, q, sm_margin=margin).sum().backward()
    with torch.no_grad():
        fa.attention_with_kvcache(q, q, q, torch.tensor([300]), sm_margin=margin)
    del launches[2]  # the split-KV kernel's
    together = [variant.blocks if i == 0 else 1 for i, (variant, _) in enumerate(launches)]
    assert together == [1 if margin else 3, 1, 1]  # small blocks would spread over a margin
    assert [arguments[-1] for _, arguments in launches] == [blocks * n for n in together]


@pytest.mark.parametrize("most_sequences", [1, 100], ids=["sliced", "whole"])
@pytest.mark.parametrize("keys", [40, 2000], ids=["two kernels", "summed"])
@pytest.mark.parametrize("packed", [False, True])
def test_prepared_training_launches_as_the_long_way_does(
    launches, monkeypatch, packed, keys, most_sequences
):
    for module in (plan_module, backward_launches):
        monkeypatch.setattr(module, "multiprocessors", lambda device: 132)
    monkeypatch.setattr("fa_sm90.plan.ChoiceBySize._fills_dq_tiles", lambda plan, call: True)
    monkeypatch.setattr(plan_module, "max_sequences", lambda *_: most_sequences)
    monkeypatch.setattr(dispatch, "cached_plan", cache(plan_for_hopper))
    q, k = torch.zeros(2, 8, 4, 64).half(), torch.zeros(2, keys, 2, 64).half()
    bounds = [torch.arange(3).int() * x.shape[1] for x in (q, k) if packed]
    q, k, v = ((x.flatten(0, 1) if packed else x).clone().requires_grad_() for x in (q, k, k))
    attend = partial(fa.attention_varlen if packed else fa.attention, q, k, v, *bounds, causal=True)

    def layout(x):
        return (x.shape, x.stride(), x.dtype) if torch.is_tensor(x) else x

    def step():
        launches.clear()
        torch.autograd.grad(attend(), (q, k, v), torch.zeros_like(q))
        return [(variant, *map(layout, arguments)) for variant, arguments in launches]

    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]):
        expected = step()
    monkeypatch.delattr(plan_module.KernelPlan, "backward")
    assert step() == step() == expected


def plan_for_hopper(problem, *_):
    return dispatch.plan(problem, Device("cuda", (9, 0)))


def assert_declared(variant, arguments):
    def kind(argument):
        if hasattr(argument, "shape"):
            dtype = getattr(argument, "element_type", argument.dtype)
            assert isinstance(argument.stride, tuple) or argument.stride(-1) == 1
            return len(argument.shape), str(dtype).lower().rpartition(".")[2]
        return type(argument).__name__.lower().rstrip("2346")

    *declared, _stream = variant.program()[1]
    assert list(map(kind, arguments)) == list(map(kind, declared))
    for given, wanted in zip(arguments, declared, strict=True):
        if hasattr(wanted, "shape") and isinstance(wanted.shape[-1], int):
            assert given.shape[-1] == wanted.shape[-1]
