"""A state that is missing, or that two rows share."""

import pytest
import torch

import fa_linear


@pytest.fixture
def layer(device):
    return fa_linear.nn.GatedDeltaNet(16, 1, 1, 64, 64, device=device)


@pytest.mark.parametrize("name", ["conv", "recurrent"])
def test_a_shared_place_is_named_before_any_write(device, layer, name, monkeypatch):
    monkeypatch.setenv("FA_CHECK_INPUTS", "1")
    state, x = getattr(layer.zero_state(2), name), torch.ones(4, 1, 64, device=device)

    def step(*places):
        indices = torch.tensor(places, device=device)
        if name == "conv":
            x_wide, weight = x.repeat(1, 1, 3), x.new_ones(192, 4)
            return fa_linear.causal_conv1d_step(x_wide, state, weight, state_indices=indices)
        gate = x[..., 0]
        return fa_linear.gated_delta_rule_step(x, x, x, -gate, gate, state, state_indices=indices)

    with pytest.raises(ValueError, match=r"state_indices .* rows 1 and 3 both have place 1"):
        step(0, 1, -1, 1)
    assert not state.any()
    assert step(-1, 1, -1, 0).flatten(1).any(1).tolist() == [False, True, False, True]


def test_a_layer_names_a_state_of_the_wrong_kind(device, layer):
    x = torch.ones(2, 16, device=device)
    with pytest.raises(TypeError, match=r"state must be a GatedDeltaNetState, .* got NoneType"):
        layer.step(x, None)
    with pytest.raises(TypeError, match=r"initial_state must be .* got Tensor"):
        layer(x[:, None], initial_state=layer.zero_state(2).recurrent)
    with pytest.raises(TypeError, match="x must be a tensor"):
        layer.step(None, layer.zero_state(2))
