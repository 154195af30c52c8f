"""Inputs for the delta rule, running it, and judging its results."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid, normalize

import fa_linear
from fa_core.backend.compiler import loaded_kernel_count
from fa_linear.delta import launch
from fa_linear.delta.kernels.variants import DeltaSchedule

from . import compare, delta_oracle

DIFFERENTIABLE = ("q", "k", "v", "g", "beta", "initial_state")
PER_TOKEN = ("q", "k", "v", "g", "beta", "dout")
STATE_RESULTS = ("final_state", "dinitial_state")
AXES = {
    **dict.fromkeys(("out", "dq", "dk", "dv", "dg", "dbeta"), ("batch", "row", "head", "dim")),
    **dict.fromkeys(STATE_RESULTS, ("sequence", "head", "dk", "dv")),
}


class Inputs(NamedTuple):
    """A call and its incoming gradients. The final state is asked for if it has a gradient."""

    q: Tensor
    k: Tensor
    v: Tensor
    g: Tensor
    beta: Tensor
    dout: Tensor
    cu_seqlens: Tensor | None = None
    initial_state: Tensor | None = None
    dfinal_state: Tensor | None = None
    normalize_qk: bool = False
    scale: float | None = None

    @property
    def state_shape(self):
        sequences = len(self.q) if self.cu_seqlens is None else len(self.cu_seqlens) - 1
        return sequences, self.v.shape[2], self.q.shape[3], self.v.shape[3]

    def map(self, function, names=None):
        tensors = {name: getattr(self, name) for name in names or self._fields}
        return self._replace(**{n: function(x) for n, x in tensors.items() if torch.is_tensor(x)})

    def describe(self):
        def text(name, x):
            if name == "cu_seqlens" and x is not None:
                return x[:20].tolist()
            return f"{list(x.shape)}:{list(x.stride())}" if torch.is_tensor(x) else x

        fields = " ".join(f"{name}={text(name, x)}" for name, x in self._asdict().items())
        return f"{self.q.dtype} {fields}"


def on_device(device, cuda, *, cpu):
    """The full size of a case, or the one that the CPU's share of the tests can afford."""
    return cpu if device == "cpu" else cuda


def make_inputs(
    device,
    batch=2,
    length=150,
    *,
    cu_seqlens=None,
    heads=(1, 2),
    dims=None,
    dtype=torch.bfloat16,
    states=True,
    normalize_qk=False,
    kda=False,
    seed=0,
):
    """Random inputs whose state lasts a few chunks. Each head decays at its own rate."""
    generator = torch.Generator().manual_seed(seed)
    wide = torch.promote_types(dtype, torch.float32)
    dk, dv = dims or on_device(device, (128, 128), cpu=(32, 24))
    tokens = (batch if cu_seqlens is None else 1, length)

    def randn(*shape):
        return torch.randn(shape, generator=generator, dtype=wide)

    q, k = (randn(*tokens, heads[0], dk) for _ in range(2))
    if not normalize_qk:
        q, k = normalize(q, dim=-1), normalize(k, dim=-1)
    v, dout = (randn(*tokens, heads[1], dv).to(dtype) for _ in range(2))
    g = logsigmoid(randn(*tokens, heads[1])) / torch.linspace(128, 16, heads[1], dtype=wide)
    beta = randn(*tokens, heads[1]).sigmoid()
    inputs = Inputs(q.to(dtype), k.to(dtype), v, g, beta, dout, normalize_qk=normalize_qk)
    if cu_seqlens is not None:
        inputs = inputs._replace(cu_seqlens=torch.tensor(cu_seqlens, dtype=torch.int32))
    if states:  # of the size that the tokens give them, so that neither hides the other
        inputs = inputs._replace(
            initial_state=randn(*inputs.state_shape) / 2,
            dfinal_state=randn(*inputs.state_shape) * dk**-0.5,
        )
    if kda:  # the channels of a head forget at rates far apart
        rates = torch.logspace(-1, 1, dk, dtype=wide)[torch.randperm(dk, generator=generator)]
        inputs = inputs._replace(g=g[..., None] * rates * randn(*g.shape, dk).abs())
    return inputs.map(lambda x: x.to(device))


def schedule(monkeypatch, spacing=None, *, longest_unsplit=0, scan_solves=False):
    """Have calls split after so many chunks, or never, whatever their sizes."""

    def choose(variant, sizes):
        return DeltaSchedule(spacing or sizes.chunks, longest_unsplit, scan_solves)

    monkeypatch.setattr(launch, "schedule", choose)


def call(inputs):
    """`(out, final_state or None)` from the library."""
    results = fa_linear.gated_delta_rule(
        *inputs[:5],
        scale=inputs.scale,
        normalize_qk=inputs.normalize_qk,
        cu_seqlens=inputs.cu_seqlens,
        initial_state=inputs.initial_state,
        return_final_state=inputs.dfinal_state is not None,
    )
    return (results, None) if inputs.dfinal_state is None else results


def differentiate(forward, inputs, *, fill_with_nan=True):
    """Run `forward(inputs) -> (out, final_state)` and its backward. Return the results by name."""
    inputs = inputs.map(lambda x: x.detach().requires_grad_(), DIFFERENTIABLE)
    leaves = {n: getattr(inputs, n) for n in DIFFERENTIABLE if getattr(inputs, n) is not None}
    if fill_with_nan:
        compare.fill_free_memory_with_nan(inputs.q.device)
    out, final_state = forward(inputs)

    outputs, incoming = {"out": out}, [inputs.dout]
    if inputs.dfinal_state is not None:
        outputs["final_state"] = final_state
        incoming.append(inputs.dfinal_state)
    if fill_with_nan:
        compare.fill_free_memory_with_nan(inputs.q.device)
    # The oracle leaves the tokens out of its graph if all sequences are empty.
    pairs = [(y, dy) for y, dy in zip(outputs.values(), incoming, strict=True) if y.requires_grad]
    gradients = torch.autograd.grad(
        [y for y, _ in pairs], list(leaves.values()), [dy for _, dy in pairs], allow_unused=True
    )
    results = {name: x.detach() for name, x in outputs.items()}
    for (name, leaf), gradient in zip(leaves.items(), gradients, strict=True):
        results[f"d{name}"] = torch.zeros_like(leaf) if gradient is None else gradient
    return results


def run(inputs, *, fill_with_nan=True):
    results = differentiate(call, inputs, fill_with_nan=fill_with_nan)
    if inputs.q.is_cuda and inputs.v.numel() and inputs.state_shape[0]:
        assert loaded_kernel_count() > 0
    return results


def model(method, inputs, dtype):
    """The results of one of the oracle's methods, on the CPU, which a GPU's tests leave idle."""
    inputs = inputs.map(torch.Tensor.cpu)
    if dtype == torch.float64:
        inputs = inputs.map(lambda x: x.double() if x.is_floating_point() else x)
    return differentiate(lambda x: delta_oracle.evaluate(method, x, dtype), inputs)


def assert_matches(results, inputs):
    """Each result is within twice the yardstick's error, plus an ulp, of the float64 recurrence."""
    __tracebackhide__ = True
    exact = model(delta_oracle.recurrence, inputs, torch.float64)
    plain = model(delta_oracle.chunked, inputs, inputs.q.dtype)
    # dg is a difference of sums as large as these, and may be exactly 0 where they are not.
    terms = (inputs.v.cpu() * exact["dv"]).abs().sum(-1).max().item()
    noise = 64 * torch.finfo(torch.promote_types(inputs.q.dtype, torch.float32)).eps
    compare.assert_matches(
        results,
        exact,
        plain,
        dtype=inputs.q.dtype,
        floors={"dg": noise * terms / inputs.v.shape[-1] ** 0.5},
        axes=AXES,
        context=inputs.describe(),
    )


def assert_identical(results, expected, context=""):
    __tracebackhide__ = True
    compare.assert_identical(results, expected, axes=AXES, context=context)


def check(inputs):
    """Run the library, compare every result with the oracle, and return the results."""
    __tracebackhide__ = True
    results = run(inputs)
    assert_matches(results, inputs)
    return results


def per_token(results, rows):
    return {name: x[:, rows] for name, x in results.items() if name not in STATE_RESULTS}
