"""What "matches" means, and failure messages that say where a result is wrong."""

import math

import pytest
import torch

from .memory import caching_is_off
from .oracle import naive_attention

# The relative error of a long fp32 sum, or of a GPU's approximate exp and log.
FP32_NOISE = 64 * torch.finfo(torch.float32).eps

MATHEMATICAL_OPTIONS = ("causal", "window", "scale", "softcap", "dim_v")


def assert_matches(results, inputs, **options):
    """Each result is as close to float64 as plain PyTorch in the same dtype, within a factor of 2.

    That holds for the largest error and for the root mean square, each with a floor of one ulp at
    the tensor's magnitude. What the mask makes 0 or -inf must be exactly that.
    """
    __tracebackhide__ = True
    original = inputs
    if caching_is_off():  # each GPU op would cost a cudaMalloc, and a sanitizer is watching
        inputs = inputs.map(torch.Tensor.cpu)
    formula = {name: options[name] for name in MATHEMATICAL_OPTIONS if name in options}
    oracle = naive_attention(inputs, torch.float64, **formula)
    yardstick = naive_attention(inputs, inputs.q.dtype, **formula).results
    noise = _noise_floors(inputs, oracle.results, options.get("scale"))
    unmasked = dict.fromkeys(("out", "dq"), oracle.row_sees_a_key)
    unmasked |= dict.fromkeys(("dk", "dv"), oracle.key_is_seen)
    dtypes = {"lse": torch.promote_types(inputs.q.dtype, torch.float32)}
    if inputs.sinks is not None:
        dtypes["dsinks"] = inputs.sinks.dtype
    if inputs.bias is not None:
        dtypes["dbias"] = inputs.bias.dtype

    faults = {}
    for name, got in results.items():
        exact, dtype = oracle.results[name], dtypes.get(name, inputs.q.dtype)
        if (got.shape, got.dtype) != (exact.shape, dtype):
            faults[name] = f"is {tuple(got.shape)} {got.dtype}, not {tuple(exact.shape)} {dtype}"
        elif got.numel():
            got = got.detach().to(exact.device).double()
            ulp = 0 if name == "lse" else torch.finfo(inputs.q.dtype).eps
            faults[name] = _inaccuracy(name, got, exact, yardstick[name], ulp, noise.get(name, 0))
            if not faults[name] and name in unmasked:
                faults[name] = _leak(name, got, unmasked[name])
    if any(faults.values()):
        _fail(faults, results, f"{original.describe()}; {options}")


def assert_identical(results, expected, context=""):
    """Equal bit for bit (but for the sign of 0), and free of NaN."""
    __tracebackhide__ = True
    assert results.keys() == expected.keys()
    faults = {}
    for name, got in results.items():
        assert (got.shape, got.dtype) == (expected[name].shape, expected[name].dtype), name
        if not torch.equal(got, expected[name]):
            faults[name] = "differs\n" + locate(name, got != expected[name], got, expected[name])
    if faults:
        _fail(faults, results, context)


def _fail(faults, results, context):
    __tracebackhide__ = True
    wrong = [name for name in results if faults.get(name)]
    right = [name for name in results if name not in wrong]
    lines = [f"wrong: {' '.join(wrong)}; right: {' '.join(right) or 'none'}", context]
    pytest.fail("\n".join([*lines, *(f"{name}: {faults[name]}" for name in wrong)]))


def _peak(x):
    return x.abs().max()


def _rms(x):
    return x.square().mean().sqrt()


def _finite(x):
    return x.nan_to_num(0, 0, 0)


def _noise_floors(inputs, exact, scale):
    """The error that a result may have however small it is."""
    if not inputs.q.numel() or not inputs.k.numel():
        return {}
    q, k, v, dout = (_finite(x.float()) for x in inputs[:4])
    # dq and dk come from dP - dout·out. For a row with one key that is exactly 0 in the oracle,
    # and in a kernel the difference between two fp32 sums.
    scale = q.shape[-1] ** -0.5 if scale is None else abs(scale)
    cancellation = FP32_NOISE * scale * math.sqrt(v.shape[-1]) * _rms(v)
    eps = torch.finfo(inputs.q.dtype).eps
    floors = {
        "dq": cancellation * _peak(dout) * _rms(k),
        "dk": cancellation * _peak(exact["dv"]) * _rms(q),
        # lse is a logarithm, so an ulp of the softmax's denominator is an absolute error.
        "lse": eps + FP32_NOISE * _peak(_finite(exact["lse"])),
    }
    if inputs.sinks is not None:
        # Each row adds a signed term, good to an ulp. The terms may cancel; their errors do not.
        share = (inputs.sinks - exact["lse"].mT).exp()
        terms = _finite(share * (dout * exact["out"]).sum(-1)).flatten(0, -2)
        floors["dsinks"] = eps * terms.norm(dim=0).max()
    if inputs.bias is not None and inputs.bias.shape[-1:] in ((), (1,)):
        # The same for a bias that is one number for a whole row.
        terms = _finite((dout * exact["out"]).sum(-1)).mT[..., None]
        floors["dbias"] = eps * terms.square().sum_to_size(inputs.bias.shape).max().sqrt()
    return floors


def _inaccuracy(name, got, exact, yardstick, ulp, noise):
    # Equal infinities are no error. NaN stays NaN, and fails every comparison below.
    error, excused = (torch.where(x == exact, 0, (x - exact).abs()) for x in (got, yardstick))
    figures = [
        torch.stack([norm(error), norm(excused), ulp * norm(_finite(exact)) + noise])
        for norm in (_peak, _rms)
    ]
    for label, (size, plain, floor) in zip(
        ("max", "rms"), torch.stack(figures).tolist(), strict=True
    ):
        bound = 2 * plain + floor
        if not math.isfinite(bound):
            return "cannot be judged: plain PyTorch is not finite on these inputs"
        if not size <= bound:
            summary = f"{label} error {size:.3g} > {bound:.3g} = 2 * {plain:.3g} + {floor:.3g}"
            return summary + "\n" + locate(name, ~(error <= bound), got, exact)
    return None


def _leak(name, got, unmasked):
    leaked = (got != 0) & ~unmasked[..., None, None]
    if not leaked.any():
        return None
    return "is not exactly 0 where it is masked\n" + locate(name, leaked, got, got * 0)


def locate(name, wrong, got, expected):
    """How many elements are wrong, where they lie along each axis, and the worst of them."""
    scores = ("batch", "head", "row", "key")
    axes = {"lse": scores[:3], "dsinks": ("head",), "dbias": scores}.get(
        name, ("batch", "key" if name in ("dk", "dv") else "row", "head", "dim")
    )[-wrong.dim() :]
    spans = []
    for axis, label in enumerate(axes):
        hit = wrong.movedim(axis, 0).reshape(wrong.shape[axis], -1).any(1)
        spans.append(f"{label} {_runs(hit.nonzero().flatten().tolist())} of {len(hit)}")

    bad, good = got[wrong].double(), expected[wrong].double()
    worst = int((bad - good).abs().nan_to_num(torch.inf).argmax())
    # A slope near 1 means noise; any other hints at a missing factor or term.
    slope = (_finite(bad) * _finite(good)).sum() / _finite(good).square().sum()
    return (
        f"  {len(bad)} wrong ({len(bad) / wrong.numel():.2%}): {int(bad.isnan().sum())} NaN, "
        f"{int(bad.isinf().sum())} infinite, {int((bad == 0).sum())} zero; slope {slope:.3g}\n"
        f"  at {'; '.join(spans)}\n"
        f"  worst {wrong.nonzero()[worst].tolist()}: {bad[worst]:.6g}, expected {good[worst]:.6g}"
    )


def _runs(indices):
    """Ascending indices as inclusive runs, such as `0-63,128`, without the middle of long lists."""
    runs = []
    for index in indices:
        if runs and runs[-1][1] == index - 1:
            runs[-1][1] = index
        else:
            runs.append([index, index])
    texts = [str(first) if first == last else f"{first}-{last}" for first, last in runs]
    if len(texts) > 10:
        texts[6:-2] = [f"...({len(indices)} in all)..."]
    return ",".join(texts)
