"""`dim_v` and `key_indices` on the host: errors, other options beside them, and PyTorch's tools."""

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import fa_core as fa
from fa_core.backend import FP8

from .helpers import dense, int32

Q, K, _ = dense()
BATCH, ROWS, HEADS, DIM = Q.shape
KEYS, KV_HEADS = K.shape[1:3]
DIM_V = 3
LISTS = torch.rand(BATCH, ROWS, KV_HEADS, KEYS, generator=torch.Generator().manual_seed(0))
LISTS = LISTS.argsort()[..., :4]
BOTH = {"dim_v": DIM_V, "key_indices": LISTS}


def as_bias(lists):
    listed = torch.zeros(*lists.shape[:3], KEYS, dtype=torch.bool).scatter(3, lists, True)
    hidden = ~listed.transpose(1, 2).repeat_interleave(HEADS // lists.shape[2], 1)
    return torch.zeros(hidden.shape, dtype=Q.dtype).masked_fill(hidden, -torch.inf)


def with_gradients(attend):
    q, k = (x.clone().requires_grad_() for x in (Q, K))
    torch.manual_seed(0)
    out = attend(q, k)
    return out, *torch.autograd.grad(out.square().sum(), (q, k))


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"v": None}, TypeError, "only with dim_v may it be None"),
        ({"dim_v": 3}, ValueError, "v, v_cache and v_scale must be None"),
        ({"v": None, "dim_v": 3, "v_scale": 2.0}, ValueError, "v_scale must be None"),
        ({"v": None, "dim_v": 0}, ValueError, "dim_v must be at least 1, got 0"),
        ({"v": None, "dim_v": DIM + 1}, ValueError, f"at most the keys' head dim, {DIM}, got"),
        ({"v": None, "dim_v": 3.0}, TypeError, "dim_v must be an integer or None, got float"),
        ({"key_indices": LISTS.float()}, TypeError, "key_indices must have an integer dtype"),
        ({"key_indices": LISTS.tolist()}, TypeError, "key_indices must be a"),
        ({"key_indices": LISTS.to("meta")}, ValueError, "key_indices must be on q's device"),
        ({"key_indices": LISTS[:, :, 0]}, ValueError, "key_indices must have the query rows'"),
        ({"key_indices": LISTS[:, 1:]}, ValueError, "key_indices must have the query rows'"),
        ({"key_indices": LISTS.repeat(1, 1, 2, 1)}, ValueError, f"1 or the {KV_HEADS} KV heads"),
    ],
)
def test_a_wrong_call_names_its_cause(arguments, error, message):
    with pytest.raises(error, match=message):
        fa.attention(Q, K, **{"v": K, **arguments})


def test_values_cannot_be_appended_to_a_latent_cache():
    cache = K.clone()
    with pytest.raises(ValueError, match="must be None"):
        fa.attention_with_kvcache(Q, cache, None, int32(0, 0), k=K[:, 1:], v=K[:, 1:], dim_v=DIM)
    assert torch.equal(cache, K)


@pytest.mark.parametrize(
    "options",
    [
        {"alibi_slopes": torch.linspace(0.1, 1, HEADS)},
        {"dropout_p": 0.3},
        {"mask": fa.block_mask(torch.ones(ROWS, KEYS, dtype=torch.bool).triu(1))},
        {"bias": torch.linspace(-2, 2, ROWS * KEYS).view(ROWS, KEYS)},
    ],
    ids=lambda options: next(iter(options)),
)
def test_the_reference_takes_any_option_beside_them(options):
    spelt_out = options | {"bias": as_bias(LISTS) + options.get("bias", 0)}
    torch.testing.assert_close(
        with_gradients(lambda q, k: fa.attention(q, k, None, **BOTH, **options)),
        with_gradients(lambda q, k: fa.attention(q, k, k[..., :DIM_V], **spelt_out)),
    )


def test_the_values_of_an_fp8_cache_have_the_scale_of_its_keys():
    def step(cache, values, **options):
        new = {"k": K[:, :1].float(), "k_scale": 0.5, **options}
        return fa.attention_with_kvcache(Q.float(), cache, values, int32(2, 5), **new)

    latent, plain = K.to(FP8), K.to(FP8)
    expected = step(plain, plain[..., :DIM_V].clone(), v=K[:, :1, :, :DIM_V].float(), v_scale=0.5)
    torch.testing.assert_close(step(latent, None, dim_v=DIM_V), expected)
    assert torch.equal(latent.float(), plain.float())


def test_out():
    out = Q.new_empty(BATCH, ROWS, HEADS, DIM_V)
    for _ in range(2):  # the second is a repeat, on the fast path
        assert fa.attention(Q, K, None, out=out.fill_(torch.nan), **BOTH) is out
        torch.testing.assert_close(out, fa.attention(Q, K, K[..., :DIM_V], bias=as_bias(LISTS)))


def test_the_cost_grows_with_the_count_of_keys_and_not_with_the_sequence():
    def cost(keys):
        k = K[:, :1].expand(-1, keys, -1, -1)
        call = fa.ops.operands.for_plan(fa.backend.Call(Q, k, None, **BOTH))
        with FlopCounterMode(display=False) as counter:
            fa.ops.execution.plan_of(call).forward(call)
        return counter.get_total_flops()

    assert cost(10) == cost(10_000) == 2 * BATCH * ROWS * HEADS * 4 * (DIM + DIM_V)


def test_flop_counter():
    with FlopCounterMode(display=False) as counter:
        fa.attention(Q, K, None, **BOTH)
        fa.attention_with_kvcache(Q, K, None, int32(2, 5), **BOTH)
    assert counter.get_total_flops() == 2 * 2 * BATCH * ROWS * HEADS * 4 * (DIM + DIM_V)


@pytest.mark.parametrize("dynamic", [False, True])
def test_compiled_training(dynamic):
    def attend(q, k):
        return fa.attention(q, k, None, causal=True, **BOTH)

    compiled = torch.compile(attend, fullgraph=True, dynamic=dynamic, backend="aot_eager")
    torch.testing.assert_close(with_gradients(compiled), with_gradients(attend))


def test_a_compiled_step_appends():
    def step(cache):
        return fa.attention_with_kvcache(Q, cache, None, int32(2, 5), k=-K[:, :1], **BOTH)

    caches = K.clone(), K.clone()
    compiled = torch.compile(step, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(compiled(caches[0]), step(caches[1]))
    assert torch.equal(*caches) and not torch.equal(caches[0], K)


def test_per_sample_gradients():
    def loss(k, q, lists):
        out = fa.attention(q[None], k[None], None, dim_v=DIM_V, key_indices=lists[None])
        return out.square().sum()

    _, _, expected = with_gradients(lambda q, k: fa.attention(q, k, None, **BOTH))
    torch.testing.assert_close(torch.vmap(torch.func.grad(loss))(K, Q, LISTS), expected)
