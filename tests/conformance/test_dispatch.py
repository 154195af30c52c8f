"""Which backend and which kernels a call gets, and how a wrong call is refused."""

import pytest
import torch

import fa_core as fa

from .harness import (
    assert_identical,
    attend,
    check,
    dense_inputs,
    differentiate,
    packed_inputs,
    run,
)


def small_inputs(backend, packed):
    return packed_inputs(backend, [0, 100, 300]) if packed else dense_inputs(backend, 2, 150)


dense_or_packed = pytest.mark.parametrize("packed", [False, True], ids=["dense", "packed"])


@pytest.mark.needs("first_choice")
@dense_or_packed
def test_default_dispatch_picks_the_backend(backend, packed):
    inputs = small_inputs(backend, packed)
    options = {"causal": True, "deterministic": True}
    bounds = {"cu_seqlens_q": inputs.cu_seqlens_q, "cu_seqlens_k": inputs.cu_seqlens_k}
    assert fa.explain(*inputs[:3], **bounds, **options).backend == backend.name
    by_default = differentiate(lambda leaves: attend(None, leaves, **options), inputs)
    assert_identical(by_default, run(backend, inputs, **options))


def test_explain_names_the_forced_backend_and_its_config(backend):
    q, k, v = (tensor.requires_grad_() for tensor in small_inputs(backend, packed=False)[:3])
    explanation = fa.explain(q, k, v, backend=backend.name)
    assert explanation.backend == backend.name
    assert backend.config in explanation.plan


def loaded_kernel_count():
    from fa_core.backend import compiler as cache  # needs the DSL, which the reference does without

    return cache.loaded_kernel_count()


@pytest.mark.needs("cuda")
@dense_or_packed
def test_new_sizes_and_values_never_compile(backend, packed):
    check(backend, small_inputs(backend, packed), causal=True)
    loaded = loaded_kernel_count()
    assert loaded > 0
    for batch, seq_q, seq_k, heads, kv_heads, options in [
        (1, 1, 1, 1, 1, {"causal": True}),
        (5, 33, 700, 7, 1, {"causal": True, "scale": 0.3}),
        (3, 2100, 64, 6, 6, {"window": (40, 3)}),
        (40, 128, 128, 16, 4, {"window": (None, 9)}),
    ]:
        shape = {"heads": heads, "kv_heads": kv_heads}
        if packed:
            cu_q, cu_k = ([n * entry for entry in range(batch + 1)] for n in (seq_q, seq_k))
            inputs = packed_inputs(backend, cu_q, cu_k, **shape)
        else:
            inputs = dense_inputs(backend, batch, seq_q, seq_k, **shape)
        run(backend, inputs, **options)
        assert loaded_kernel_count() == loaded, inputs.describe()


@pytest.mark.needs("cuda")
def test_hints_never_compile(backend):
    inputs = packed_inputs(backend, [0, 300, 350])
    check(backend, inputs, causal=True)
    loaded = loaded_kernel_count()
    for hint in (128, 300, 4096):
        for form in (hint, torch.tensor(hint, device=backend.device)):
            run(backend, inputs, causal=True, max_seqlen_q=form, max_seqlen_k=form)
    assert loaded_kernel_count() == loaded


# The argument, how to spoil it, and what the message must quote about it.
WRONG_TENSORS = {
    "rank": ("q", lambda q: q[0], "150, 4, 64"),
    "mixed_dtypes": ("k", lambda k: k.half(), "float16"),
    "integers": ("q", lambda q: q.int(), "int32"),
    "device": ("v", lambda v: v.to("meta"), "meta"),
    "batch": ("k", lambda k: k[:1], "1"),
    "head_dim": ("k", lambda k: k[..., :48], "48"),
    "length": ("v", lambda v: v[:, :149], "149"),
    "kv_heads": ("v", lambda v: v[:, :, :1], "1"),
    "group": ("q", lambda q: q[:, :, :3], "3"),
}


@pytest.mark.parametrize("fault", WRONG_TENSORS)
def test_wrong_call_names_the_argument_and_its_value(backend, fault):
    name, spoil, quoted = WRONG_TENSORS[fault]
    inputs = dense_inputs(backend, 2, 150)
    with pytest.raises((ValueError, TypeError), match=rf"\b{name}\b") as refusal:
        attend(backend.name, inputs._replace(**{name: spoil(getattr(inputs, name))}))
    assert quoted in str(refusal.value)


@pytest.mark.needs("cuda")
@pytest.mark.parametrize(
    ("shape", "was", "must_be"),
    [
        ({"dim": 1032, "dim_v": 64}, "1032", "must be from 1 to"),
        ({"dim": 64, "dim_v": 1032}, "1032", "must be from 1 to"),
        ({"dtype": torch.float32}, "float32", "16"),
    ],
    ids=["dim", "dim_v", "dtype"],
)
@pytest.mark.parametrize("forced", [False, True], ids=["default", "forced"])
def test_unsupported_call_is_refused_and_not_run_slowly(backend, forced, shape, was, must_be):
    inputs = dense_inputs(backend, 1, 8, **shape)
    with pytest.raises((ValueError, TypeError), match=was) as refusal:
        attend(backend.name if forced else None, inputs)
    assert must_be in str(refusal.value)
