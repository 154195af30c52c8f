"""What the host hands to the KV-cache kernels."""

import pytest
import torch

from fa_core.backend import OPEN_SIDE, CacheCall, Device, Problem
from fa_core.kernels import serving
from fa_core.kernels.serving import Limits, ServingPlan


def cache_call(batch, seq, capacity, *, heads=32, kv_heads=8, dim=128, device="meta", **fields):
    def zeros(*shape):
        return torch.zeros(shape, dtype=torch.bfloat16, device=device)

    caches = (zeros(batch, capacity, kv_heads, dim) for _ in range(2))
    lengths = torch.zeros(batch, dtype=torch.int32, device=device)
    options = (1.0, 0.0, OPEN_SIDE, 0, 0)
    call = CacheCall(zeros(batch, seq, heads, dim), *caches, lengths, *[None] * 6, *options)
    return call._replace(**fields)


@pytest.mark.parametrize(
    ("call", "deterministic", "splits", "partial_rows"),
    [
        (cache_call(1, 1, 131_072), False, 128, 32 * 128),
        (cache_call(1, 1, 131_072, num_splits=3), False, 3, 32 * 3),
        (cache_call(1, 1, 100), False, 1, 1),
        (cache_call(256, 512, 131_072), False, 128, 264 * 64),
        (cache_call(256, 512, 131_072), True, 16, 256 * 4 * 32 * 16),
        (cache_call(2, 1, 1024), True, 2, 2 * 32 * 2),
    ],
)
def test_scratch_memory_grows_with_neither_keys_nor_prefill(
    call, deterministic, splits, partial_rows
):
    limits = Limits.of(call, 64, deterministic, resident_blocks=264)
    assert (limits.most_splits, limits.partial_rows) == (splits, partial_rows)


@pytest.fixture
def launches(monkeypatch):
    """Records the arguments of each launch, and marks the caches that it was given."""
    recorded = []

    def launch(q, k_cache, v_cache, *rest):
        recorded.append((q, k_cache, v_cache, *rest))
        k_cache[0, 0], v_cache[0, 0] = 1, 2

    monkeypatch.setattr(serving.Kernel, "launcher", lambda kernel: launch)
    monkeypatch.setattr(serving, "_resident_blocks", lambda *_: 264)
    return recorded


@pytest.mark.parametrize(("dim", "in_place"), [(64, True), (37, False)])
def test_an_append_reaches_the_cache_even_through_a_copy(launches, dim, in_place):
    call = cache_call(2, 1, 16, heads=2, kv_heads=2, dim=dim, device="cpu")
    call = call._replace(k=call.q, v=call.q)
    plan = ServingPlan.of(Problem(torch.bfloat16, dim, dim, kv_cache=True), Device("cuda", (9, 0)))
    out, lse = plan.attend(call)
    assert (launches[0][1] is call.k_cache) == in_place
    assert (call.k_cache[0, 0] == 1).all() and (call.v_cache[0, 0] == 2).all()
    assert (out.shape, lse.shape) == (call.q.shape, (2, 2, 1))


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("appends", [False, True])
def test_the_launch_has_the_arguments_that_the_program_declares(launches, packed, appends):
    call = cache_call(2, 1, 16, dim=64, device="cpu", page_table=torch.zeros(2, 1).int())
    if packed:
        call = call._replace(q=call.q[:, 0], cu_seqlens_q=torch.arange(3).int())
    if appends:
        call = call._replace(k=call.q[..., :8, :], v=call.q[..., :8, :])
    problem = Problem(torch.bfloat16, 64, 64, packed=packed, kv_cache=True, paged=True)
    plan = ServingPlan.of(problem, Device("cuda", (9, 0)))
    plan.attend(call)

    def kind(argument):
        if hasattr(argument, "shape"):
            dtype = getattr(argument, "element_type", argument.dtype)
            return len(argument.shape), str(dtype).lower().rpartition(".")[2]
        return type(argument).__name__.lower().removesuffix("32")

    *declared, _stream = plan.variant.program()[1]
    assert list(map(kind, launches[0])) == list(map(kind, declared))
