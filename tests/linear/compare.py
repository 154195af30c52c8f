"""What "matches" means, and failure messages that say where a result is wrong.

Results are dicts from names to tensors. Every tensor is judged before a test fails.
"""

import math

import pytest
import torch

from ..conformance.harness import memory
from ..conformance.harness.compare import _runs

# The relative error of a long fp32 sum, or of a GPU's approximate exp and log.
FP32_NOISE = 64 * torch.finfo(torch.float32).eps


def fill_free_memory_with_nan(device):
    """Make reads of uninitialised memory show. `device` may be a name such as "cuda"."""
    if torch.device(device).type == "cuda":
        memory.fill_free_memory_with_nan(torch.device("cuda", torch.cuda.current_device()))


def assert_matches(results, exact, plain=None, *, dtype=None, floors=None, axes=None, context=""):
    """Each result is as close to `exact` as `plain` is, within a factor of 2.

    That holds for the largest error and for the root mean square, each with a floor of one ulp at
    the tensor's magnitude.

    Args:
        exact: The results in float64.
        plain: The results of plain PyTorch at the precision under test, whose dtypes the results
            must have. Without it, only the floor is allowed.
        dtype: Whose ulp is the floor; by default each result's own, and no finer than fp32 noise.
        floors: An absolute error that a result may have on top, by name.
        axes: The labels of a result's axes, by name.
    """
    __tracebackhide__ = True
    assert results.keys() == exact.keys()
    faults = {}
    for name, got in results.items():
        expected = exact[name].detach()
        wanted = (expected.shape, got.dtype if plain is None else plain[name].dtype)
        if (got.shape, got.dtype) != wanted:
            faults[name] = f"is {tuple(got.shape)} {got.dtype}, not {tuple(wanted[0])} {wanted[1]}"
        elif got.numel():
            yardstick = expected if plain is None else plain[name].detach().to(expected)
            faults[name] = _inaccuracy(
                got.detach().to(expected),
                expected,
                yardstick,
                _ulp(dtype or got.dtype),
                (floors or {}).get(name, 0),
                (axes or {}).get(name),
            )
    _report(faults, results, context)


def assert_identical(results, expected, *, axes=None, context=""):
    """Equal bit for bit (but for the sign of 0), and free of NaN."""
    __tracebackhide__ = True
    assert results.keys() == expected.keys()
    faults = {}
    for name, got in results.items():
        other = expected[name]
        assert (got.shape, got.dtype) == (other.shape, other.dtype), name
        if not torch.equal(got, other):
            faults[name] = "differs\n" + locate(got != other, got, other, (axes or {}).get(name))
    _report(faults, results, context)


def _ulp(dtype):
    return 1e-11 if dtype == torch.float64 else max(torch.finfo(dtype).eps, FP32_NOISE)


def _report(faults, results, context):
    __tracebackhide__ = True
    wrong = [name for name in results if faults.get(name)]
    if wrong:
        right = [name for name in results if name not in wrong]
        lines = [f"wrong: {' '.join(wrong)}; right: {' '.join(right) or 'none'}", context]
        pytest.fail("\n".join([*lines, *(f"{name}: {faults[name]}" for name in wrong)]))


def peak(x):
    return x.abs().max()


def rms(x):
    return x.square().mean().sqrt()


def _inaccuracy(got, exact, yardstick, ulp, noise, axes):
    error, excused = (got - exact).abs(), yardstick - exact
    figures = [
        torch.stack([norm(error), norm(excused), ulp * norm(exact) + noise]) for norm in (peak, rms)
    ]
    for label, (size, plain, floor) in zip(
        ("max", "rms"), torch.stack(figures).tolist(), strict=True
    ):
        bound = 2 * plain + floor
        if not math.isfinite(bound):
            return "cannot be judged: plain PyTorch is not finite on these inputs"
        if not size <= bound:  # NaN fails too
            summary = f"{label} error {size:.3g} > {bound:.3g} = 2 * {plain:.3g} + {floor:.3g}"
            return summary + "\n" + locate(~(error <= bound), got, exact, axes)
    return None


def locate(wrong, got, expected, axes=None):
    """How many elements are wrong, where they lie along each axis, and the worst of them."""
    spans = []
    for axis in range(wrong.dim()):
        hit = wrong.movedim(axis, 0).reshape(wrong.shape[axis], -1).any(1)
        label = axes[axis] if axes else f"axis {axis}:"
        spans.append(f"{label} {_runs(hit.nonzero().flatten().tolist())} of {len(hit)}")

    bad, good = got.detach()[wrong].double(), expected.detach()[wrong].double()
    worst = int((bad - good).abs().nan_to_num(torch.inf).argmax())
    # A slope near 1 means noise; any other hints at a missing factor or term.
    slope = (bad * good).nan_to_num(0, 0, 0).sum() / good.nan_to_num(0, 0, 0).square().sum()
    return (
        f"  {len(bad)} wrong ({len(bad) / wrong.numel():.2%}): {int(bad.isnan().sum())} NaN, "
        f"{int(bad.isinf().sum())} infinite, {int((bad == 0).sum())} zero; slope {slope:.3g}\n"
        f"  at {'; '.join(spans)}\n"
        f"  worst {wrong.nonzero()[worst].tolist()}: {bad[worst]:.6g}, expected {good[worst]:.6g}"
    )
