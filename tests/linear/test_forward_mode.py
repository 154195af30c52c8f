"""Forward-mode AD gives an error, and never a tangent of 0."""

import pytest
import torch

import fa_linear
from fa_linear.compat import causal_conv1d, fla

from .. import forward_mode

TOKENS = {"q": (2, 1, 1, 64), "k": (2, 1, 1, 64), "v": (2, 1, 1, 64)}
GATES = {"g": (2, 1, 1), "beta": (2, 1, 1)}
FILTER = {"x": (2, 1, 64), "weight": (64, 4), "bias": (64,)}
SHAPES = {
    "gated_delta_rule": TOKENS | GATES | {"initial_state": (2, 1, 64, 64)},
    "gated_delta_rule_step": TOKENS | GATES | {"state": (2, 1, 64, 64)},
    "causal_conv1d": FILTER | {"initial_state": (2, 64, 3)},
    "causal_conv1d_step": FILTER | {"state": (2, 64, 3)},
    "gated_rms_norm": {"x": (2, 64), "gate": (2, 64), "weight": (64,)},
}


def arguments(name, device):
    return {
        key: torch.rand(shape, device=device).to(
            torch.float32 if "state" in key else torch.bfloat16
        )
        for key, shape in SHAPES[name].items()
    }


@pytest.mark.parametrize("name", SHAPES)
def test_a_tangent_on_any_input_is_refused(device, name):
    function, tensors = getattr(fa_linear, name), arguments(name, device)
    trains = not name.endswith("step")
    forward_mode.assert_refuses_tangents(name, function, tensors, mappable=trains)
    if trains:
        forward_mode.assert_backward_refuses_a_tangent(name, function, tensors)


@pytest.mark.parametrize("name", ["causal_conv1d", "gated_rms_norm"])
def test_a_call_without_tangents_is_a_constant(device, name):
    function, tensors = getattr(fa_linear, name), arguments(name, device)
    one = tensors["x"].new_ones(())
    _, tangent = torch.func.jvp(lambda factor: factor * function(**tensors), (one,), (one,))
    assert torch.equal(tangent, function(**tensors))


def test_layers_and_drop_ins_that_turn_gradients_off(device):
    layer = fa_linear.nn.GatedDeltaNet(64, 1, 1, 64, 64, device=device)
    x, weight, _, state = arguments("causal_conv1d_step", device).values()
    for function in (
        lambda x: layer.step(x.float(), layer.zero_state(2)),
        lambda x: causal_conv1d.causal_conv1d_update(x, state, weight),
        lambda x: fla.causal_conv1d_update(x, state, weight=weight),
    ):
        with forward_mode.refused("causal_conv1d_step"):
            forward_mode.transform(function, x[:, 0])


def test_an_exported_program(device):
    norm = fa_linear.nn.GatedRMSNorm(64, device=device).requires_grad_(False)
    x, gate, _ = arguments("gated_rms_norm", device).values()
    program = torch.export.export(norm, (x, gate)).module()
    with forward_mode.refused("gated_rms_norm"):
        forward_mode.dual(lambda x: program(x, gate), x)
