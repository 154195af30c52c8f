"""Calls with FP8 tensors: seeded inputs and scales, and the check of a backend.

The oracle gets the true values in float64. With a 16-bit q, "matches" means what it always does.
"""

import torch

from .compare import FP32_NOISE, MATHEMATICAL_OPTIONS, _fail, _inaccuracy, _leak, assert_matches
from .inputs import Inputs
from .kvcache import (
    CACHES,
    _append,
    _as_packed,
    assert_same_tensors,
    assert_sequences_match,
    packed_results,
    run_cache,
)
from .memory import fill_free_memory_with_nan
from .oracle import naive_attention
from .runner import attend

FP8 = torch.float8_e4m3fn
TYPICAL_SCALE = 0.02  # with which normal values fill half of the format's range

# From a table by sequence and KV head, each way to give a scale.
SCALE_FORMS = {
    "default": lambda table: None,
    "number": lambda table: table[0, 0].item(),
    "scalar": lambda table: table[-1, -1],
    "by_head": lambda table: table[-1],
    "by_head_strided": lambda table: table.mT.contiguous()[:, 0],
    "by_sequence": lambda table: table,
    "by_sequence_transposed": lambda table: table.mT.contiguous().mT,
    "expanded_over_sequences": lambda table: table[:1].expand_as(table),
    "expanded_over_heads": lambda table: table[:, :1].expand_as(table),
}


def to_fp8(x):
    return x.float().clamp(-448, 448).to(FP8)


def bits(x):
    return x.view(torch.uint8) if x.dtype == FP8 else x


def quantised(inputs, form="by_sequence", *, q=False):
    """`Inputs` or `CacheInputs` with FP8 keys and values, and their scales as keywords."""
    fields = ("k", "v") if isinstance(inputs, Inputs) else CACHES
    sequences = len(inputs.q) if inputs.cu_seqlens_q is None else len(inputs.cu_seqlens_q) - 1
    shape = (sequences, getattr(inputs, fields[0]).shape[-2])
    generator, scales = torch.Generator().manual_seed(7), {}
    for field in ("q", *fields) if q else fields:
        table = TYPICAL_SCALE * (0.5 + torch.rand(shape, generator=generator))
        scale = scales[f"{field[0]}_scale"] = SCALE_FORMS[form](table.to(inputs.q.device))
        stored = getattr(inputs, field).float() / (1 if scale is None else TYPICAL_SCALE)
        inputs = inputs._replace(**{field: to_fp8(stored)})
    return inputs, scales


def _scale_by_head(x, scale, entry):
    """One sequence's scale in fp32, as it broadcasts to its `(rows, heads, dim)`."""
    scale = torch.as_tensor(1 if scale is None else scale, dtype=torch.float32, device=x.device)
    by_kv_head = (scale[entry] if scale.ndim == 2 else scale).reshape(-1)
    return by_kv_head.repeat_interleave(x.shape[-2] // len(by_kv_head))[:, None]


def _true_values(plain, options):
    """Packed `Inputs` with float64 in place of FP8."""
    sequences = plain.sequences()
    for name, side in (("q", 0), ("k", 1), ("v", 1)):
        if getattr(plain, name).dtype == FP8:
            x = getattr(plain, name).double()
            for entry, spans in enumerate(sequences):
                x[spans[side]] *= _scale_by_head(x, options.get(f"{name}_scale"), entry)
            plain = plain._replace(**{name: x})
    return plain._replace(dout=torch.zeros_like(plain.dout, dtype=plain.q.dtype))


def assert_matches_fp8_products(results, inputs, **options):
    """As `assert_matches`, for the true values of an FP8 q, k and v.

    The yardstick of `out` is exact but for its probabilities, which it rounds to e4m3. FP8 tensor
    cores sum scores to fewer bits than fp32, so the yardstick of `lse` has scores in bf16.
    """
    __tracebackhide__ = True
    formula = {name: options[name] for name in MATHEMATICAL_OPTIONS if name in options}
    oracle = naive_attention(inputs, torch.float64, **formula)
    exact, ulp = oracle.results, torch.finfo(torch.bfloat16).eps
    plain_out = naive_attention(inputs, torch.float32, **formula, fp8_probs=True).results["out"]
    plain_lse = naive_attention(inputs, torch.bfloat16, **formula).results["lse"]
    out, lse = results["out"].double(), results["lse"].double()
    assert (out.shape, lse.shape) == (exact["out"].shape, exact["lse"].shape)
    assert results["lse"].dtype == torch.float32
    faults = {}
    if out.numel():
        faults["out"] = _inaccuracy("out", out, exact["out"], plain_out, ulp, 0)
        faults["out"] = faults["out"] or _leak("out", out, oracle.row_sees_a_key)
        faults["lse"] = _inaccuracy("lse", lse, exact["lse"], plain_lse, FP32_NOISE, ulp)
    if any(faults.values()):
        _fail(faults, results, f"{inputs.describe()}; {formula}")


def _assert_packed_matches(results, q, plain, options):
    __tracebackhide__ = True
    judge = assert_matches
    if q.dtype == FP8:
        judge, out = assert_matches_fp8_products, options.get("out")
        assert results["out"].dtype == (torch.bfloat16 if out is None else out.dtype)
    true = _true_values(plain, options)
    assert_sequences_match(judge, packed_results(results, q), true, **options)


def run_fp8(backend, inputs, **options):
    """out and lse of `attention` or `attention_varlen`, from this backend and no other."""
    fill_free_memory_with_nan(inputs.q.device)
    return dict(zip(("out", "lse"), attend(backend.name, inputs, **options), strict=True))


def check_fp8(backend, inputs, **options):
    """Run the backend, compare the results with the oracle, and return them."""
    __tracebackhide__ = True
    results, plain = run_fp8(backend, inputs, **options), inputs
    if inputs.cu_seqlens_q is None:
        assert inputs.key_range is None and inputs.bias is None, "give these to a packed call"
        entries = torch.arange(len(inputs.q) + 1)
        plain = inputs._replace(
            **{name: getattr(inputs, name).flatten(0, 1) for name in ("q", "k", "v", "dout")},
            cu_seqlens_q=entries * inputs.q.shape[1],
            cu_seqlens_k=entries * inputs.k.shape[1],
        )
    _assert_packed_matches(results, inputs.q, plain, options)
    return results


def _with_rows_as_stored(inputs, options):
    """`CacheInputs` whose new rows are FP8."""
    for name in ("k", "v"):
        if (new := getattr(inputs, name)) is not None and new.dtype != FP8:
            new = new.float()
            for entry, rows in enumerate(inputs.rows()):
                new[rows] /= _scale_by_head(new, options.get(f"{name}_scale"), entry)
            inputs = inputs._replace(**{name: to_fp8(new)})
    return inputs


def assert_fp8_append_matches(before, after, **options):
    """Bit for bit. It appends to the copy made `before`, and returns the new lengths."""
    __tracebackhide__ = True
    lengths = _append(_with_rows_as_stored(before, options).map(bits))
    assert_same_tensors(after.map(bits), before.map(bits))
    return lengths


def assert_fp8_cache_matches(results, before, after, **options):
    """As `assert_cache_matches`."""
    __tracebackhide__ = True
    lengths = assert_fp8_append_matches(before, after, **options)
    plain = _as_packed(before.map(bits), lengths)
    plain = plain._replace(q=plain.q.view(before.q.dtype), k=plain.k.view(FP8), v=plain.v.view(FP8))
    _assert_packed_matches(results, before.q, plain, options)


def check_fp8_cache(backend, inputs, **options):
    """Run the backend, compare the results and the caches with the oracle, return the results."""
    __tracebackhide__ = True
    before = inputs.cloned()
    results = run_cache(backend, inputs, **options)
    assert_fp8_cache_matches(results, before, inputs, **options)
    return results
