"""The custom ops under `opcheck` and `torch.compile`."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from .harness import (
    LAYOUTS,
    assert_identical,
    attend,
    dense_inputs,
    differentiate,
    packed_inputs,
    run,
    with_dlse,
    with_key_range,
    with_sinks,
)

CAUSAL = {"causal": True, "deterministic": True}
EVERY_OPTION = {"window": (90, 10), "scale": 0.2, "softcap": 8.0, "deterministic": True}


def dense_case(backend, batch=3, length=150):
    inputs = dense_inputs(backend, batch, length)
    return inputs._replace(q=LAYOUTS["heads_before_tokens"](inputs.q)), CAUSAL


def packed_case(backend, batch=4, length=70):
    """One tensor object is both `cu_seqlens_q` and `cu_seqlens_k`."""
    return packed_inputs(backend, [length * entry for entry in range(batch + 1)]), CAUSAL


def every_option_case(backend, batch=4, length=70):
    cu_q, cu_k = ([step * entry for entry in range(batch + 1)] for step in (length, length + 9))
    inputs = packed_inputs(backend, cu_q, cu_k, dtype=torch.float16)
    return with_dlse(with_sinks(with_key_range(inputs, "prefix_lm"))), EVERY_OPTION


every_case = pytest.mark.parametrize("make_case", [dense_case, packed_case, every_option_case])


class CustomOpCalls(TorchDispatchMode):
    """Records the calls to the library's own ops, whatever their names and signatures."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace.startswith("fa"):
            self.calls.append((op, args, kwargs or {}))
        return op(*args, **(kwargs or {}))


@every_case
def test_opcheck(backend, make_case):
    inputs, options = make_case(backend)
    with CustomOpCalls() as recorder:
        run(backend, inputs, fill_with_nan=False, **options)
    forward, backward = recorder.calls
    # The backward op has no derivative of its own.
    for op, args, kwargs in (forward, tree_map_only(torch.Tensor, torch.Tensor.detach, backward)):
        assert set(torch.library.opcheck(op, args, kwargs).values()) == {"SUCCESS"}


def compile_counting_graphs(backend, options, compiler, dynamic):
    torch.compiler.reset()
    graphs = []

    def counting_compiler(graph, example_inputs):
        compiled = torch._dynamo.lookup_backend(compiler)(graph, example_inputs)
        graphs.append(graph)  # only now: Dynamo abandons its first try if it must fix a float
        return compiled

    name = backend.name

    @torch.compile(backend=counting_compiler, fullgraph=True, dynamic=dynamic)
    def forward(inputs):
        return attend(name, inputs, **options)

    return forward, graphs


@pytest.mark.parametrize(
    ("compiler", "make_case"),
    [
        ("inductor", dense_case),
        ("inductor", packed_case),
        ("aot_eager", every_option_case),
    ],
)
def test_one_graph_equals_eager(backend, compiler, make_case):
    inputs, options = make_case(backend)
    forward, graphs = compile_counting_graphs(backend, options, compiler, dynamic=False)
    assert_identical(differentiate(forward, inputs), run(backend, inputs, **options))
    assert len(graphs) == 1


@every_case
def test_one_dynamic_graph_serves_every_length_and_batch(backend, make_case):
    _, options = make_case(backend)
    forward, graphs = compile_counting_graphs(backend, options, "aot_eager", dynamic=True)
    for batch, length in [(6, 70), (3, 200), (9, 33)]:
        inputs, _ = make_case(backend, batch, length)
        assert_identical(differentiate(forward, inputs), run(backend, inputs, **options))
    assert len(graphs) == 1
