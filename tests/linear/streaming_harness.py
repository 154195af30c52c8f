"""What the tests of the conv, the norm and the steps share. A case is a dict of arguments."""

import contextlib
from unittest import mock

import torch
from torch._dynamo.utils import counters
from torch.utils._pytree import tree_map_only

from fa_core.backend.repeats import Repeats
from fa_linear import eager, host

from ..conformance.test_compile import CustomOpCalls
from . import compare


def on_device(device, cuda, *, cpu):
    return cpu if device == "cpu" else cuda


def sampler(device, seed=0):
    generator = torch.Generator(device).manual_seed(seed)

    def randn(*shape, dtype=torch.float32):
        return torch.randn(shape, generator=generator, device=device).to(dtype)

    return randn


def mapped(function, case):
    return {name: function(x) if torch.is_tensor(x) else x for name, x in case.items()}


def in_float64(case):
    """A copy on the CPU, where the oracles run."""
    return mapped(
        lambda x: x.to("cpu", torch.float64, copy=True) if x.is_floating_point() else x.cpu(), case
    )


def describe(case):
    def text(x):
        if x.is_floating_point():
            return f"{x.dtype}{list(x.shape)}:{list(x.stride())}+{x.storage_offset()}"
        return x[:20].tolist()

    return " ".join(f"{name}={value}" for name, value in mapped(text, case).items())


def misaligned(x):
    return x.new_empty(x.numel() + 1)[1:].view(x.shape).copy_(x)


def sliced(x, extra=24, start=8):
    """x as some columns of a tensor whose other columns are NaN."""
    wider = x.new_full((*x.shape[:-1], x.shape[-1] + extra), torch.nan)
    return wider[..., start : start + x.shape[-1]].copy_(x)


def reversed_axes(x):
    order = list(range(x.ndim))[::-1]
    return x.permute(order).contiguous().permute(order)


LAYOUTS = {"misaligned": misaligned, "sliced": sliced, "reversed_axes": reversed_axes}


@contextlib.contextmanager
def launches():
    """The variant of each kernel that is launched."""
    launched, real = [], host.launcher

    def recording(variant, device):
        launch = real(variant, device)
        return lambda *arguments: launched.append(variant) or launch(*arguments)

    with (
        mock.patch.object(host, "launcher", recording),
        mock.patch.object(eager, "_prepared", Repeats()),
    ):
        yield launched


def differentiate(forward, case, *, fill_with_nan=True):
    """`forward` returns tensors by name, and the case holds their gradients as `d<name>`."""
    incoming = {name: case[name] for name in ("dout", "dfinal_state") if name in case}
    arguments = {name: x for name, x in case.items() if name not in incoming}
    leaves = {
        name: x.detach().requires_grad_()
        for name, x in arguments.items()
        if torch.is_tensor(x) and x.is_floating_point()
    }
    if fill_with_nan:
        compare.fill_free_memory_with_nan(case["x"].device)
    outputs = forward(**arguments | leaves)
    if fill_with_nan:
        compare.fill_free_memory_with_nan(case["x"].device)
    gradients = torch.autograd.grad(
        [outputs[name[1:]] for name in incoming],
        list(leaves.values()),
        list(incoming.values()),
        materialize_grads=True,
    )
    results = {name: x.detach() for name, x in outputs.items()}
    return results | {f"d{name}": x for name, x in zip(leaves, gradients, strict=True)}


def check_gradients(forward, oracle, case):
    """Each result has its input's dtype, and is within an ulp of the float64 oracle's."""
    __tracebackhide__ = True
    with launches() as launched:
        results = differentiate(forward, case)
    ran = {variant.direction for variant in launched}
    assert ran == ({"forward", "backward"} if case["x"].is_cuda and case["x"].numel() else set())
    context = f"{describe(case)}\n{[variant.name for variant in launched]}"
    compare.assert_matches(results, differentiate(oracle, in_float64(case)), context=context)
    assert results["out"].dtype == case["x"].dtype
    assert all(x.is_contiguous() for x in results.values())
    return results


def assert_passes_opcheck(action, *, calls):
    with CustomOpCalls() as recorder:
        action()
    assert len(recorder.calls) == calls
    first, *backward = recorder.calls
    # A backward op has no derivative of its own.
    for op, args, kwargs in (first, *tree_map_only(torch.Tensor, torch.Tensor.detach, backward)):
        assert set(torch.library.opcheck(op, args, kwargs).values()) == {"SUCCESS"}


@contextlib.contextmanager
def compiled_once(function, device, **options):
    """The function under `torch.compile`. It must give one graph, and skip no CUDA graph."""
    torch.compiler.reset()
    counters.clear()
    yield torch.compile(function, fullgraph=True, **options)
    assert counters["stats"]["unique_graphs"] == 1
    assert device == "cpu" or counters["inductor"]["cudagraph_skips"] == 0


def assert_compiles(forward, cases, device, **options):
    """One graph equals eager on every case, forward and backward."""
    with compiled_once(forward, device, **options) as compiled:
        for number, case in enumerate(cases):
            torch.compiler.cudagraph_mark_step_begin()
            results = mapped(torch.clone, differentiate(compiled, case, fill_with_nan=False))
            expected = differentiate(forward, case, fill_with_nan=False)
            compare.assert_identical(results, expected, context=f"call {number}: {describe(case)}")


def run_step(step, case):
    """The output, and the state after the step."""
    compare.fill_free_memory_with_nan(case["state"].device)
    return {"out": step(**case), "state": case["state"]}


def check_step(step, oracle, case):
    __tracebackhide__ = True
    exact, before = run_step(oracle, in_float64(case)), case["state"].clone()
    with launches() as launched:
        results = run_step(step, case)
    assert len(launched) == bool(before.is_cuda and len(before) and results["out"].numel())
    context = f"{describe(case)}\n{[variant.name for variant in launched]}"
    compare.assert_matches(results, exact, context=context)
    if case.get("state_indices") is not None:
        slots = case["state_indices"].tolist()
        idle = [slot for slot in range(len(before)) if slot not in slots]
        assert torch.equal(results["state"][idle], before[idle]), context
        padding = [row for row, slot in enumerate(slots) if not 0 <= slot < len(before)]
        assert not results["out"][padding].any(), context
    return results


def assert_step_compiles(step, cases, device, **options):
    """One graph equals eager over steps that share the first case's pool."""
    pool = cases[0]["state"]
    eager_pool = pool.clone()
    if options.get("mode") == "reduce-overhead":
        torch._dynamo.mark_static_address(pool)
    with compiled_once(lambda case: step(**case), device, **options) as compiled, torch.no_grad():
        for number, case in enumerate(cases):
            torch.compiler.cudagraph_mark_step_begin()
            results = {"out": compiled(case | {"state": pool}).clone(), "state": pool}
            expected = {"out": step(**case | {"state": eager_pool}), "state": eager_pool}
            compare.assert_identical(results, expected, context=f"call {number}")
