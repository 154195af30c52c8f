"""`fa_linear.compat.causal_conv1d`: its conventions, against the convolution's oracle."""

import pytest
import torch

from fa_linear.compat.causal_conv1d import causal_conv1d_fn, causal_conv1d_update

from . import compare
from .streaming_harness import assert_compiles, check_gradients, in_float64, sampler
from .test_conv import make_case, oracle

SEQ_IDX = [[0, 0, 0, 0, 0, 1, 2, 2, 2], [2, 2, 3, 3, 3, 3, 3, -1, -1]]
CU_SEQLENS = [0, 5, 6, 9, 11, 16]


@pytest.mark.parametrize("own_buffer", [False, True])
def test_channels_come_first_and_states_are_one_short(device, own_buffer):
    def forward(x, weight, bias, activation, initial_state, return_final_state):
        buffer = torch.empty_like(initial_state) if own_buffer else None
        out, final_state = causal_conv1d_fn(
            x.mT, weight, bias, None, initial_state, return_final_state, buffer, activation
        )
        assert final_state is buffer or not own_buffer
        return {"out": out.mT, "final_state": final_state}

    check_gradients(forward, oracle, make_case(device, (2, 9, 72)))


def packed(x, weight, bias, activation, seq_idx):
    return {"out": causal_conv1d_fn(x.mT, weight, bias, seq_idx, activation=activation).mT}


def packed_case(device, seq_idx=SEQ_IDX):
    seq_idx = torch.tensor(seq_idx, dtype=torch.int32, device=device)
    return make_case(device, (2, 9, 72), states=False) | {"seq_idx": seq_idx}


def test_seq_idx_separates_sequences_and_rows(device):
    def flattened(x, seq_idx, **case):
        out = oracle(x.flatten(0, 1)[None], **case, cu_seqlens=torch.tensor(CU_SEQLENS))["out"]
        return {"out": out.view(x.shape)}

    check_gradients(packed, flattened, packed_case(device))


def test_a_new_seq_idx_reuses_the_graph(device):
    cases = [packed_case(device), packed_case(device, [list(range(9)), [0] * 9])]
    assert_compiles(packed, cases, device, backend="aot_eager")


@pytest.mark.parametrize("tokens", [None, 1, 3])
def test_an_update_advances_the_chosen_states(device, tokens):
    randn, slots = sampler(device), torch.tensor([2, -1, 0], device=device)
    x, pool, weight, bias = randn(3, 72, tokens or 1), randn(4, 72, 5), randn(72, 4), randn(72)
    live = slots >= 0
    case = {"x": x[live].mT, "weight": weight, "bias": bias, "activation": "silu"}
    exact = oracle(**in_float64(case | {"initial_state": pool[slots[live], :, 2:]}))["out"]
    expected_pool = pool.clone()
    expected_pool[slots[live]] = torch.cat([pool[slots[live]], x[live]], 2)[..., -5:]

    given = x if tokens else x[..., 0]
    out = causal_conv1d_update(given, pool, weight.requires_grad_(), bias, "silu", None, slots)
    assert out.shape == given.shape
    assert not out[~live].any()
    compare.assert_matches({"out": out.view(x.shape)[live].mT}, {"out": exact})
    assert torch.equal(pool, expected_pool)


def test_unsupported_arguments_name_themselves():
    x, weight, state = torch.ones(1, 8, 5), torch.ones(8, 4), torch.ones(1, 8, 3)
    seq_idx = torch.zeros(1, 5, dtype=torch.int32)
    with pytest.raises(ValueError, match="cache_seqlens must have shape"):
        causal_conv1d_update(x, state, weight, cache_seqlens=seq_idx[0])
    with pytest.raises(NotImplementedError, match=r"initial_states .* with seq_idx"):
        causal_conv1d_fn(x, weight, None, seq_idx, state)
    with pytest.raises(NotImplementedError, match=r"return_final_states .* with seq_idx"):
        causal_conv1d_fn(x, weight, None, seq_idx, return_final_states=True)
    with pytest.raises(ValueError, match="seq_idx must have shape"):
        causal_conv1d_fn(x, weight, None, seq_idx[:, 1:])
