"""What release 0.2.0 saved still loads, and gives the results that it gave then."""

import re
import zipfile
from pathlib import Path

import pytest
import torch

import fa_core.distributed  # noqa: F401 (defines the ring's ops)
import fa_linear

SAVED = Path(__file__).with_name("saved_0_2")
RESULTS = torch.load(SAVED / "results.pt")
SCHEMAS = {x.partition("(")[0]: x for x in (SAVED / "schemas.txt").read_text().splitlines()}
TRAINING = ["attention", "varlen", "modifiers", "linear"]
INFERENCE = ["cache", "cache_append", "linear_steps"]
# A program with these holds the name of a live process group.
NEED_A_GROUP = {"fa_core::check_agreement", "fa_core::ring_forward", "fa_core::ring_backward"}


def load(name):
    return torch.export.load(SAVED / f"{name}.pt2")


def compiled(program):
    torch.compiler.reset()
    return torch.compile(program.module(), fullgraph=True, backend="aot_eager")


@pytest.fixture(params=[torch.export.ExportedProgram.module, compiled], ids=["eager", "compiled"])
def runnable(request):
    return request.param


def run(module, case, gradients=False):
    inputs = [x.clone().requires_grad_(gradients and x.is_floating_point()) for x in case["inputs"]]
    torch.manual_seed(1)  # of dropout
    return inputs, list(module(*inputs))


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("name", TRAINING)
def test_gradients_flow_through_a_loaded_program(name, runnable):
    inputs, outputs = run(runnable(load(name)), RESULTS[name], gradients=True)
    loss = sum(x.sin().sum() for x in outputs)
    leaves = [x for x in inputs if x.requires_grad]
    gradients = torch.autograd.grad(loss, leaves, materialize_grads=True)
    assert_close([*outputs, *gradients], RESULTS[name]["outputs"])


@pytest.mark.parametrize("name", TRAINING)
def test_a_graph_that_holds_the_backward_op(name):
    _, outputs = run(load(f"{name}-joint").module(), RESULTS[name])
    assert_close(outputs, RESULTS[name]["outputs"])


@pytest.mark.parametrize("form", ["", "-functional"], ids=["in_place", "functional"])
@pytest.mark.parametrize("name", INFERENCE)
def test_caches_and_states_are_read_and_updated(name, form, runnable):
    inputs, outputs = run(runnable(load(name + form)), RESULTS[name])
    assert_close(outputs, RESULTS[name]["outputs"])
    assert_close(inputs, RESULTS[name]["inputs_after"])


def test_the_programs_hold_every_op():
    held = set()
    for path in SAVED.glob("*.pt2"):
        with zipfile.ZipFile(path) as archive:
            (graph,) = (archive.read(x) for x in archive.namelist() if x.endswith("/model.json"))
        held |= set(map("::".join, re.findall(r"torch\.ops\.(fa_\w+)\.(\w+)", graph.decode())))
    assert held == SCHEMAS.keys() - NEED_A_GROUP


@pytest.mark.parametrize("name", SCHEMAS)
def test_a_schema_stands_letter_for_letter(name):
    namespace, op = name.split("::")
    assert str(getattr(getattr(torch.ops, namespace), op).default._schema) == SCHEMAS[name]


def test_a_layer_loads_its_state_dict():
    saved = RESULTS["layer"]
    layer = fa_linear.nn.GatedDeltaNet(8, 1, 2, 4, 4)
    layer.load_state_dict(saved["state_dict"])
    assert_close(layer(saved["x"]), saved["out"])
