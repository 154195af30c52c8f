"""`bias`, `alibi_slopes` and `dropout_p`."""

import functools

import pytest
import torch
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import fa_core as fa

from .harness import (
    MAIN_DIMS,
    assert_identical,
    assert_matches,
    attend,
    check,
    dense_inputs,
    differentiate,
    packed_inputs,
    run,
    with_dlse,
    with_key_range,
    with_sinks,
)
from .harness.kvcache import cache_inputs, run_cache

CU_Q, CU_K = [3, 3, 130, 190], [0, 70, 230, 250]
dense_or_packed = pytest.mark.parametrize("packed", [False, True], ids=["dense", "packed"])


def some_inputs(backend, packed=False, **shape):
    if packed:
        return packed_inputs(backend, CU_Q, CU_K, total_q=200, total_k=261, **shape)
    return dense_inputs(backend, 3, 200, 261, **shape)


def with_bias(inputs, shape=None, dtype=torch.bfloat16, needs_grad=True):
    *batch, rows, heads, _ = inputs.q.shape
    shape = (*batch, heads, rows, inputs.k.shape[-3]) if shape is None else shape
    bias = torch.randn(shape, generator=torch.Generator().manual_seed(7))
    bias = (bias > 0 if dtype == torch.bool else 2 * bias).to(inputs.q.device, dtype)
    return inputs._replace(bias=bias.requires_grad_(needs_grad and dtype != torch.bool))


def with_slopes(inputs, *shape):
    slopes = 0.2 * torch.rand(shape, generator=torch.Generator().manual_seed(8))
    return inputs._replace(alibi_slopes=slopes.to(inputs.q.device))


@pytest.mark.memcheck
@dense_or_packed
@pytest.mark.parametrize("dim", MAIN_DIMS)
def test_bias_and_its_gradient(backend, packed, dim):
    check(backend, with_dlse(with_bias(some_inputs(backend, packed, dim=dim))), causal=True)


@pytest.mark.parametrize(
    "shape", [(1, 4, 200, 261), (3, 1, 1, 261), (200, 261), (261,), (3, 4, 200, 1), ()], ids=str
)
@pytest.mark.parametrize("deterministic", [False, True])
def test_a_bias_broadcasts(backend, shape, deterministic):
    # Without a sink, a bias that is constant along a row would change nothing.
    inputs = with_sinks(with_bias(some_inputs(backend), shape, torch.float32), [5.0, 6, 4, 7])
    check(backend, inputs, deterministic=deterministic)


def test_a_broadcast_gradient_repeats_bit_for_bit(backend):
    inputs = with_bias(some_inputs(backend), (1, 261))
    assert_identical(*(run(backend, inputs, deterministic=True) for _ in range(2)))


@pytest.mark.parametrize("dtype", [torch.float16, torch.float64])
def test_a_bias_of_another_dtype_and_layout(backend, dtype):
    inputs = with_bias(some_inputs(backend), dtype=dtype, needs_grad=False)
    check(backend, inputs._replace(bias=inputs.bias.mT.contiguous().mT))


@dense_or_packed
@pytest.mark.parametrize("kind", ["bool", "-inf", "lowest"])
def test_a_bias_can_hide_keys_and_whole_rows(backend, packed, kind):
    inputs = with_bias(some_inputs(backend, packed), dtype=torch.bool)
    inputs.bias[..., 10:30, :] = inputs.bias[..., 64:200] = False
    given = inputs
    if kind != "bool":
        low = -torch.inf if kind == "-inf" else torch.finfo(torch.bfloat16).min
        given = inputs._replace(bias=torch.where(inputs.bias, 0, low).bfloat16())
    results = run(backend, given)
    assert_matches(results, inputs)
    assert not results["out"][..., 10:30, :, :].any()


def test_a_row_of_huge_negative_biases_spoils_no_other(backend):
    inputs = with_bias(some_inputs(backend), dtype=torch.float32, needs_grad=False)
    inputs.dout[:, :20] = 0
    inputs.bias[:, :, :20] = -1e9
    results = run(backend, inputs)
    assert all(x.isfinite().all() for x in results.values())
    inputs.bias[:, :, :20] = 0
    assert_matches({name: results[name] for name in ("dq", "dk", "dv")}, inputs)


def test_what_lies_between_packed_sequences_is_not_used(backend):
    inputs = with_bias(some_inputs(backend, packed=True))
    spoiled = torch.full_like(inputs.bias, torch.nan)
    for rows, keys in inputs.sequences():
        spoiled[:, rows, keys] = inputs.bias.detach()[:, rows, keys]
    assert_matches(run(backend, inputs._replace(bias=spoiled.requires_grad_())), inputs)


def test_only_the_bias_needs_a_gradient(backend):
    inputs = with_bias(some_inputs(backend))
    (dbias,) = torch.autograd.grad(attend(backend.name, inputs)[0], inputs.bias, inputs.dout)
    assert_matches({"dbias": dbias}, inputs)


@dense_or_packed
@pytest.mark.parametrize("shape", [(4,), (3, 4)], ids=["by head", "by sequence"])
@pytest.mark.parametrize("causal", [False, True], ids=["full", "causal"])
def test_alibi(backend, packed, shape, causal):
    check(backend, with_slopes(some_inputs(backend, packed), *shape), causal=causal)


def test_no_keys(backend):
    results = check(backend, with_bias(dense_inputs(backend, 2, 5, 0), (4, 5, 1)))
    assert not results["dbias"].any()


def dropout_factors(backend, inputs, probability, seed):
    """Each weight's factor, read off a call with equal scores and one-hot values."""
    keys, kv_heads = inputs.k.shape[-3:-1]
    one_hot = torch.eye(keys, dtype=inputs.q.dtype, device=inputs.q.device)
    blank = inputs._replace(q=0 * inputs.q, bias=None, alibi_slopes=None, key_range=None)
    parts = []
    for columns in one_hot.split(64, dim=1):
        v = inputs.v.new_zeros((*inputs.v.shape[:-2], kv_heads, 64))
        v[..., : columns.shape[1]] = columns[:, None]
        torch.manual_seed(seed)
        out, _ = attend(backend.name, blank._replace(v=v), dropout_p=probability)
        parts.append(out[..., : columns.shape[1]])
    return (torch.cat(parts, -1) != 0).transpose(-2, -3) / (1 - probability)


def check_dropout(backend, inputs, probability, **options):
    __tracebackhide__ = True
    inputs = inputs._replace(dropout=dropout_factors(backend, inputs, probability, seed=3))
    torch.manual_seed(3)
    check(backend, inputs, dropout_p=probability, **options)


@dense_or_packed
@pytest.mark.parametrize("dim", MAIN_DIMS)
def test_dropout_drops_the_same_weights_in_both_directions(backend, packed, dim):
    check_dropout(backend, with_dlse(some_inputs(backend, packed, dim=dim)), 0.3, causal=True)


@pytest.mark.memcheck
@pytest.mark.parametrize("dim", [104, 192, 256])
def test_every_option(backend, dim):
    inputs = some_inputs(backend, packed=True, dim=dim, dtype=torch.float16)
    inputs = with_slopes(with_bias(inputs, dtype=torch.float32), 3, 4)
    inputs = with_dlse(with_sinks(with_key_range(inputs, "prefix_lm")))
    options = {"window": (100, 30), "softcap": 3.0, "scale": -0.2, "deterministic": True}
    check_dropout(backend, inputs, 0.1, **options)


def test_dropout_is_independent_along_every_axis_and_between_calls(backend):
    inputs = dense_inputs(backend, 4, 256, heads=8)
    first, second = (dropout_factors(backend, inputs, 0.25, seed) > 0 for seed in (1, 2))
    kept = torch.stack([first, second]).double()
    noise = kept[:1].numel() ** -0.5
    assert abs(kept.mean() - 0.75) < 4 * noise * (0.25 * 0.75) ** 0.5
    centred = (kept - 0.75) / (0.25 * 0.75) ** 0.5
    for axis in range(kept.dim()):
        assert abs((centred * centred.roll(1, axis)).mean()) < 4 * noise, axis


def test_dropout_under_checkpointing(backend):
    forward = functools.partial(attend, backend.name, dropout_p=0.5, deterministic=True)

    def checkpointed(leaves):
        def tensors_first(q):
            return forward(leaves._replace(q=q))

        return checkpoint(tensors_first, leaves.q, use_reentrant=False)

    results = []
    for function in (forward, checkpointed):
        torch.manual_seed(0)
        results.append(differentiate(function, some_inputs(backend)))
    assert_identical(*results)


def saving_attention():
    return create_selective_checkpoint_contexts([torch.ops.fa_core.attend.default])


@pytest.mark.parametrize("preserve_rng_state", [False, True])
def test_dropout_under_selective_checkpointing(backend, preserve_rng_state):
    def forward(leaves):
        # Two calls, so that neither may get the other's seed.
        options = {"dropout_p": 0.5, "deterministic": True}
        first, _ = attend(backend.name, leaves, **options)
        out, lse = attend(backend.name, leaves._replace(q=first), **options)
        # A later draw is repeated only if the recomputation draws as often as the forward.
        return out * torch.rand_like(out) if preserve_rng_state else out, lse

    def checkpointed(leaves):
        return checkpoint(
            lambda q: forward(leaves._replace(q=q)),
            leaves.q,
            use_reentrant=False,
            context_fn=saving_attention,
            preserve_rng_state=preserve_rng_state,
        )

    results = []
    for function in (forward, checkpointed):
        torch.manual_seed(0)
        results.append(differentiate(function, some_inputs(backend)))
    assert_identical(*results)


def test_dropout_under_compiled_selective_checkpointing(backend):
    q, k = dense_inputs(backend, 1, 64, heads=1, kv_heads=1, dim=64)[:2]
    one_hot = torch.eye(64).to(q)[None, :, None].requires_grad_()

    def forward(v):
        return fa.attention(q, k, v, dropout_p=0.5, backend=backend.name)

    @torch.compile(fullgraph=True, backend=backend.size("inductor", cpu="aot_eager"))
    def checkpointed(v):
        options = {"context_fn": saving_attention, "preserve_rng_state": False}
        return checkpoint(forward, v, use_reentrant=False, **options)

    # With one-hot values and gradients, out and dv are both the weights after dropout.
    out = checkpointed(one_hot)
    (dv,) = torch.autograd.grad(out, one_hot, one_hot.detach())
    assert 0.4 < (out == 0).float().mean() < 0.6
    assert torch.equal(out[0, :, 0] == 0, dv[0, :, 0].T == 0)


def test_a_compiled_call_is_one_graph_that_draws_anew(backend):
    inputs = with_slopes(with_bias(some_inputs(backend)), 4)
    forward = functools.partial(attend, backend.name, dropout_p=0.5, deterministic=True)
    results = []
    for function in (forward, torch.compile(forward, fullgraph=True, backend="aot_eager")):
        torch.manual_seed(0)
        results.append(differentiate(function, inputs))
    assert_identical(*results)
    assert not torch.equal(differentiate(function, inputs)["out"], results[1]["out"])


@pytest.mark.needs("cuda")
def test_each_replay_of_a_cuda_graph_drops_other_weights(backend):
    forward = functools.partial(attend, backend.name, some_inputs(backend), dropout_p=0.5)
    forward()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out, _ = forward()
    replays = []
    for seed in (1, 2, 1):
        torch.manual_seed(seed)
        graph.replay()
        replays.append(out.clone())
    assert torch.equal(replays[0], replays[2]) and not torch.equal(replays[0], replays[1])


@pytest.mark.parametrize("seq_q", [2, [1, 70, 3]], ids=["dense", "packed"])
def test_bias_and_alibi_on_a_kv_cache(backend, seq_q):
    cache = cache_inputs(backend, [600, 90, 0], seq_q, page_size=16)
    *batch, rows, heads, _ = cache.q.shape
    bias = torch.randn(*batch, heads, rows, cache.capacity).to(cache.q)
    slopes = 0.02 * torch.rand(3, heads, device=backend.device)
    results = run_cache(backend, cache, bias=bias, alibi_slopes=slopes, causal=True)
    for entry, at in enumerate(cache.rows()):
        q = cache.q[at][None]
        page, row, _ = cache.slots(entry, 0, int(cache.cache_seqlens[entry]) + q.shape[1])
        own_bias = (bias[at] if batch else bias[:, at])[..., : len(row)]
        plain = dense_inputs(backend, 1, q.shape[1])._replace(
            q=q, k=cache.k_cache[None, page, row], v=cache.v_cache[None, page, row]
        )
        own = {"out": results["out"][at][None], "lse": results["lse"].mT[at].mT[None]}
        assert_matches(own, plain._replace(bias=own_bias, alibi_slopes=slopes[entry]), causal=True)


@pytest.mark.parametrize(
    ("name", "value", "cause"),
    [
        (
            "bias",
            lambda q: q.new_zeros(3, 4, 200, 260),
            r"\(3, 4, 200, 261\), got \(3, 4, 200, 260",
        ),
        ("bias", lambda q: q.new_zeros(1, 1, 1, 1, 1), "broadcast"),
        ("bias", lambda q: q.new_zeros(261).int(), "int32"),
        ("bias", lambda q: q.new_zeros(261, device="meta"), "meta"),
        ("alibi_slopes", lambda q: q.new_zeros(2), r"\(3, 4\), got \(2,\)"),
        ("alibi_slopes", lambda q: q.new_zeros(4, requires_grad=True), "gradient"),
        ("dropout_p", lambda q: 1.0, "below 1, got 1.0"),
        ("dropout_p", lambda q: "0.1", "str"),
    ],
)
def test_wrong_call(backend, name, value, cause):
    q, k, v = some_inputs(backend)[:3]
    with pytest.raises((ValueError, TypeError), match=f"{name} .*{cause}"):
        fa.attention(q, k, v, backend=backend.name, **{name: value(q)})
