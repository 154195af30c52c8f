"""FP8 calls: their errors, the drop-ins' descales, and the rest of PyTorch."""

import pytest
import torch
from torch.testing import assert_close

import fa_core as fa
from fa_core.backend import FP8
from fa_core.compat import fa3

from ..conformance.test_compile import CustomOpCalls
from .helpers import cache_call, dense, fp8, int32, packed

SCALES = ("q_scale", "k_scale", "v_scale")
CU_Q, CU_K = int32(0, 5, 12), int32(0, 8, 14)
OTHER_FORMATS = [torch.float8_e5m2, torch.float8_e4m3fnuz, torch.float8_e5m2fnuz]


def on_dense(cast=fp8, **options):
    return fa.attention(*cast(dense()), **options)


def on_packed(cast=fp8, **options):
    return fa.attention_varlen(*cast(packed()), CU_Q, CU_K, **options)


def on_cache(cast=fp8, **options):
    return fa.attention_with_kvcache(*cast(dense()), int32(3, 7), **options)


def explained(cast=fp8, **options):
    return fa.explain(*cast(dense()), **options)


every_function = pytest.mark.parametrize("call", [on_dense, on_packed, on_cache, explained])


def with_dtypes(*dtypes):
    return lambda tensors: [x.to(dtype) for x, dtype in zip(tensors, dtypes, strict=True)]


def fp8_cache_call():
    step = cache_call(torch.bfloat16)
    caches = {name: step[name].to(FP8) for name in ("k_cache", "v_cache")}
    return step | caches | {"k_scale": torch.tensor([[0.5, 2], [3, 0.1]]), "v_scale": 0.3}


@every_function
@pytest.mark.parametrize("name", SCALES)
@pytest.mark.parametrize("shape", [(1,), (4,), (2, 1), (1, 2), (2, 4), (1, 2, 2)], ids=str)
def test_a_wrong_shape_of_a_scale(call, name, shape):
    with pytest.raises(ValueError, match=rf"^{name} must have shape .*\(2, 2\)") as refusal:
        call(**{name: torch.ones(shape)})
    assert str(refusal.value).endswith(f"got {shape}")


@every_function
@pytest.mark.parametrize(
    ("scale", "error", "message"),
    [
        (torch.ones(2).bfloat16(), TypeError, "must have dtype torch.float32, got torch.bfloat16"),
        (torch.ones(2, device="meta"), ValueError, "must be on q's device"),
        ([1.0, 2.0], TypeError, "must be a number.*got list"),
        (True, TypeError, "must be a number.*got bool"),
        (float("nan"), ValueError, "must be finite"),
    ],
)
def test_a_wrong_kind_of_scale(call, scale, error, message):
    with pytest.raises(error, match=f"^v_scale {message}"):
        call(v_scale=scale)


@every_function
@pytest.mark.parametrize("name", SCALES)
@pytest.mark.parametrize("scale", [1.0, torch.ones(())], ids=["number", "tensor"])
def test_a_scale_of_a_tensor_that_is_not_fp8(call, name, scale):
    with pytest.raises(TypeError, match=f"^{name} is only for .*FP8.*torch.float32"):
        call(list, **{name: scale})


@every_function
@pytest.mark.parametrize("other", OTHER_FORMATS, ids=str)
def test_another_fp8_format(call, other):
    for dtypes in [(other,) * 3, (torch.bfloat16, other, other), (FP8, FP8, other)]:
        with pytest.raises(TypeError, match=f"{other}, but the only FP8 format .* {FP8}$"):
            call(with_dtypes(*dtypes))


@every_function
@pytest.mark.parametrize(
    ("dtypes", "message"),
    [
        ((torch.bfloat16, FP8, torch.bfloat16), "must both be FP8, or neither"),
        ((torch.bfloat16, torch.bfloat16, FP8), "must both be FP8, or neither"),
        ((FP8, torch.bfloat16, torch.bfloat16), "must be FP8 if q is"),
    ],
)
def test_a_wrong_mix_of_dtypes(call, dtypes, message):
    with pytest.raises(TypeError, match=message):
        call(with_dtypes(*dtypes))


@pytest.mark.parametrize(
    "dtypes", [(torch.float16,) * 2, (FP8, torch.bfloat16), (torch.float8_e5m2,) * 2], ids=str
)
def test_rows_of_a_wrong_dtype_are_not_appended(dtypes):
    step = fp8_cache_call()
    step["k"], step["v"] = with_dtypes(*dtypes)([step["k"], step["v"]])
    with pytest.raises(TypeError, match=f"k and v must both have .* got {dtypes[0]} and"):
        fa.attention_with_kvcache(**step)
    assert torch.equal(step["k_cache"].float(), fp8_cache_call()["k_cache"].float())


@every_function
@pytest.mark.parametrize("name", ["q", "k", "v", "sinks", "bias", "k_scale"])
def test_gradients_are_refused(call, name):
    def cast(tensors):
        tensors = [tensors[0], *fp8(tensors[1:])]
        return [x.requires_grad_(own == name) for own, x in zip("qkv", tensors, strict=True)]

    shapes = {"sinks": 4, "bias": 1, "k_scale": 2}
    options = {name: torch.ones(shapes[name], requires_grad=True)} if name in shapes else {}
    with pytest.raises(RuntimeError, match=f"FP8 tensors has no gradients, but {name} requires"):
        call(cast, **options)
    with torch.no_grad():
        call(cast, **options)


def test_gradients_are_refused_in_a_program_exported_for_inference():
    class Model(torch.nn.Module):
        def forward(self, q, k, v):
            return fa.attention(q, k, v, k_scale=0.5)

    q, k, v = dense()
    exported = torch.export.export(Model(), (q, *fp8([k, v]))).module()
    with pytest.raises(RuntimeError, match="FP8 tensors has no gradients"):
        exported(q.requires_grad_(), *fp8([k, v])).sum().backward()


@pytest.mark.parametrize("call", [on_dense, on_packed, explained])
def test_dropout_is_refused(call):
    with pytest.raises(ValueError, match="FP8 is for inference, so dropout_p must be 0"):
        call(dropout_p=0.1)


def test_autocast_leaves_fp8_as_it_is(spy):
    with torch.autocast("cpu", torch.float16):
        assert on_dense(with_dtypes(torch.float32, FP8, FP8)).dtype == torch.float16
        assert on_dense().dtype == torch.bfloat16
    dtypes = [[x.dtype for x in call[:3]] for call in spy.forwards]
    assert dtypes == [[torch.float16, FP8, FP8], [FP8] * 3]


@pytest.mark.parametrize("device", ["cpu", "meta"])
@pytest.mark.parametrize("seq_k", [0, 7])
def test_the_dtypes_of_the_results(device, seq_k):
    out, lse = fa.attention(*fp8(dense(seq_k=seq_k, device=device)), return_lse=True)
    assert (out.dtype, lse.dtype) == (torch.bfloat16, torch.float32)


def scales_and_descales():
    scales = {name: torch.rand(2, 2) + 0.5 for name in SCALES}
    return scales, {name.replace("scale", "descale"): x for name, x in scales.items()}


def test_descales_are_scales():
    (scales, descales), (q, k, v) = scales_and_descales(), fp8(dense(7, 7, dim_v=8))
    expected = fa.attention(q, k, v, **scales)
    assert not torch.equal(expected, fa.attention(q, k, v))
    assert_close(fa3.flash_attn_func(q, k, v, **descales), expected)
    assert_close(fa3.flash_attn_with_kvcache(q, k, v, **descales), expected)
    qkv = torch.cat([q, k, v], 2)
    assert_close(fa3.flash_attn_qkvpacked_func(qkv, num_heads_q=4, **descales), expected)
    rows, bounds = [x.flatten(0, 1) for x in (q, k, v)], int32(0, 7, 14)
    out = fa3.flash_attn_varlen_func(*rows, bounds, bounds, 7, 7, **descales)
    assert_close(out, expected.flatten(0, 1))


def test_descales_stay_with_sequences_that_are_used_in_part():
    (scales, descales), (q, k, v) = scales_and_descales(), fp8(dense(7, 7))
    rows, bounds = [x.flatten(0, 1) for x in (q, k, v)], int32(0, 7, 14)
    used = {"seqused_q": int32(4, 4), "seqused_k": int32(6, 6)}
    out = fa3.flash_attn_varlen_func(*rows, bounds, bounds, 7, 7, **used, **descales)
    expected = fa.attention(q[:, :4], k[:, :6], v[:, :6], **scales)
    assert_close(out.unflatten(0, (2, 7))[:, :4], expected)


def test_new_rows_with_boundaries_of_their_own_are_divided_by_the_descales():
    ours, theirs = fp8_cache_call(), fp8_cache_call()
    expected = fa.attention_with_kvcache(**ours)
    theirs |= {name: theirs[name][:, 0] for name in "kv"}
    theirs |= {f"{name}_descale": theirs.pop(f"{name}_scale") for name in "kv"}
    assert_close(fa3.flash_attn_with_kvcache(**theirs, cu_seqlens_k_new=int32(0, 1, 2)), expected)
    assert torch.equal(theirs["k_cache"].float(), ours["k_cache"].float())


def test_descales_beside_16_bit_tensors_mean_nothing():
    (scales, descales), (q, k, v) = scales_and_descales(), dense(dtype=torch.bfloat16)
    assert torch.equal(fa3.flash_attn_func(q, k, v, **descales), fa.attention(q, k, v))
    del scales["q_scale"]
    expected = fa.attention(q, *fp8([k, v]), **scales)
    assert torch.equal(fa3.flash_attn_func(q, *fp8([k, v]), **descales), expected)


def forward_step():
    return dict(zip("qkv", fp8(dense()), strict=True)) | {"q_scale": 0.5, "v_scale": torch.rand(2)}


def read_only_step():
    return fp8_cache_call() | {"k": None, "v": None}


def rotary_step():
    step = fp8_cache_call()
    step |= {f"{name}_descale": step.pop(f"{name}_scale") for name in "kv"}
    angles = torch.rand(9, 3)
    return step | {"rotary_cos": angles.cos(), "rotary_sin": angles.sin(), "causal": True}


every_op = pytest.mark.parametrize(
    ("op", "function", "make_step"),
    [
        ("attend", fa.attention, forward_step),
        ("attend_to_cache", fa.attention_with_kvcache, read_only_step),
        ("append_and_attend", fa.attention_with_kvcache, fp8_cache_call),
        ("rotate_and_attend", fa3.flash_attn_with_kvcache, rotary_step),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)


@every_op
def test_opcheck(op, function, make_step):
    with CustomOpCalls() as recorder:
        function(**make_step())
    ((called, args, kwargs),) = recorder.calls
    assert called is getattr(torch.ops.fa_core, op).default
    # PyTorch's check of the schema cannot compare FP8 tensors. It runs on 16-bit ones elsewhere.
    checks = ("test_autograd_registration", "test_faketensor", "test_aot_dispatch_dynamic")
    results = torch.library.opcheck(called, args, kwargs, test_utils=checks)
    assert set(results.values()) == {"SUCCESS"}


@every_op
@pytest.mark.parametrize(("compiler", "dynamic"), [("aot_eager", True), ("inductor", False)])
def test_one_graph_equals_eager(op, function, make_step, compiler, dynamic):
    torch.compiler.reset()
    step = make_step()
    eager = {name: x.clone() if torch.is_tensor(x) else x for name, x in step.items()}
    compiled = torch.compile(function, fullgraph=True, backend=compiler, dynamic=dynamic)
    assert torch.equal(compiled(**step), function(**eager))
    for name in step.keys() & {"k_cache", "v_cache"}:
        assert torch.equal(step[name].float(), eager[name].float())


def test_a_compiled_call_follows_a_number_that_changes():
    torch.compiler.reset()
    compiled = torch.compile(fa.attention, fullgraph=True, backend="aot_eager", dynamic=True)
    tensors = fp8(dense())
    for scale in (0.5, 2.0, 1.0):
        assert torch.equal(compiled(*tensors, k_scale=scale), fa.attention(*tensors, k_scale=scale))
