"""The delta rule on dense batches: shapes, gates, states and layouts."""

import pytest
import torch
from torch.nn.functional import normalize

from fa_core.backend import compiler as cache
from fa_linear.delta import reference

from ..conformance.harness import LAYOUTS
from .delta_harness import (
    PER_TOKEN,
    assert_identical,
    assert_matches,
    call,
    check,
    differentiate,
    make_inputs,
    on_device,
    run,
)

BF16, FP16 = torch.bfloat16, torch.float16
memcheck = pytest.mark.memcheck


# Each new combination of dtype, padded dims, packing and normalisation costs a GPU a compile.
@pytest.mark.parametrize(
    ("dtype", "dk", "dv"),
    [
        pytest.param(BF16, 128, 128, marks=memcheck),
        (FP16, 128, 128),
        (BF16, 64, 64),
        (BF16, 256, 256),
        (BF16, 128, 256),
        (BF16, 128, 64),
        (BF16, 40, 24),
        (BF16, 1, 1),
        pytest.param(BF16, 72, 7, marks=memcheck),
        (BF16, 100, 200),
        (BF16, 255, 136),
    ],
    ids=str,
)
def test_dims(device, dtype, dk, dv):
    check(make_inputs(device, on_device(device, 2, cpu=1), 131, dims=(dk, dv), dtype=dtype))


@pytest.mark.parametrize("length", [1, 2, 17, 63, 64, 65, 127, 128, 129, 400])
def test_lengths(device, length):
    check(make_inputs(device, 3 if length < 100 else 1, length, heads=(2, 4)))


@pytest.mark.parametrize("heads", [(1, 1), (3, 3), (2, 6), (1, 8), (16, 32)], ids=str)
def test_grouped_heads(device, heads):
    check(make_inputs(device, 1, 70, heads=heads))


@pytest.mark.parametrize(("initial", "final"), [(False, False), (True, False), (False, True)])
def test_states_are_optional(device, initial, final):
    inputs = make_inputs(device)
    check(
        inputs._replace(
            initial_state=inputs.initial_state if initial else None,
            dfinal_state=inputs.dfinal_state if final else None,
        )
    )


def test_normalize_qk(device):
    inputs = make_inputs(device, heads=(2, 4), length=100, normalize_qk=True)
    sizes = torch.logspace(-0.5, 0.5, 100, device=device).view(-1, 1, 1)
    check(inputs._replace(q=(inputs.q * sizes).bfloat16(), k=(inputs.k / sizes).bfloat16()))


def test_normalize_qk_near_its_epsilon(device):
    inputs = make_inputs(device, normalize_qk=True).map(lambda x: x * 1e-4, ("q", "k"))
    inputs.q[:, 5] = inputs.k[:, 70] = 0
    check(inputs)


@pytest.mark.parametrize("scale", [1.0, -0.3, 0.0])
def test_scale(device, scale):
    check(make_inputs(device, length=70)._replace(scale=scale))


@pytest.mark.parametrize("dtype", [BF16, FP16], ids=str)
@pytest.mark.parametrize("spread", [0.1, 0.01])
def test_nearly_parallel_keys(device, dtype, spread):
    inputs = make_inputs(device, 1, 200, dtype=dtype)
    k = normalize(inputs.k[:, :1].float() + spread * inputs.k.float(), dim=-1).to(dtype)
    check(inputs._replace(k=k, beta=1 - inputs.beta / 50, g=inputs.g / 100))


GATES = {
    "strong_decay": lambda g, u: {"g": -4 - 12 * u},
    "no_decay": lambda g, u: {"g": 0 * g},
    "sudden_resets": lambda g, u: {"g": torch.where(u < 0.03, -100.0, g)},
    "beta_up_to_2": lambda g, u: {"beta": 2 * u},
    "beta_often_0": lambda g, u: {"beta": (2 * u - 1).relu()},
}


@pytest.mark.parametrize("states", [True, False])
@pytest.mark.parametrize("gates", GATES)
def test_extreme_gates(device, gates, states):
    inputs = make_inputs(device, 1, 200, states=states)
    uniform = torch.rand(inputs.g.shape, generator=torch.Generator().manual_seed(1)).to(device)
    check(inputs._replace(**GATES[gates](inputs.g, uniform)))


@pytest.mark.parametrize("cu_seqlens", [None, [0, 70, 4000, 4200]], ids=["dense", "packed"])
def test_history_lasts_through_a_long_sequence(device, cu_seqlens):
    # With so few heads a GPU splits the sequence. Weak writes keep its start in the state.
    inputs = make_inputs(device, 1, 4200, heads=(1, 1), cu_seqlens=cu_seqlens)
    check(
        inputs._replace(
            g=inputs.g / 50, beta=inputs.beta / 16, initial_state=inputs.initial_state / 4
        )
    )


def in_pieces(cuts):
    def forward(inputs):
        outputs, state = [], inputs.initial_state
        for start, end in zip([0, *cuts], [*cuts, None], strict=True):
            piece = inputs.map(lambda x, rows=slice(start, end): x[:, rows], PER_TOKEN)
            out, state = call(piece._replace(initial_state=state))
            outputs.append(out)
        return torch.cat(outputs, 1), state

    return forward


@pytest.mark.parametrize("cuts", [[1], [64], [37, 37, 101], [149]], ids=str)
def test_a_cut_sequence_continues_from_its_state(device, cuts):
    inputs = make_inputs(device, 1)
    assert_matches(differentiate(in_pieces(cuts), inputs), inputs)


def test_many_heads_over_a_long_sequence_equal_each_head_alone(device):
    # Every block of a full GPU at once, at the price of one head's recurrence.
    one = make_inputs(device, 1, on_device(device, 2100, cpu=130), heads=(1, 2))
    copies = on_device(device, 80, cpu=3)
    many = one.map(lambda x: torch.cat([x] * copies, 2), PER_TOKEN)
    results = run(many.map(lambda x: torch.cat([x] * copies, 1), ("initial_state", "dfinal_state")))
    parts = {n: x.chunk(copies, 1 if n.endswith("state") else 2) for n, x in results.items()}
    first = {name: part[0] for name, part in parts.items()}
    assert_matches(first, one)
    for copy in range(1, copies):
        assert_identical({name: part[copy] for name, part in parts.items()}, first, f"copy {copy}")


@pytest.mark.parametrize(
    "layout", [pytest.param(x, marks=[memcheck] if x == "offset_1" else []) for x in LAYOUTS]
)
def test_layouts(device, layout):
    lay_out = LAYOUTS[layout]
    inputs = make_inputs(device, length=70, heads=(2, 4))
    inputs = inputs.map(lay_out, ("q", "k", "v", "dout", "initial_state", "dfinal_state"))
    inputs = inputs.map(lambda x: lay_out(x[..., None])[..., 0], ("g", "beta"))
    check(inputs)


def test_each_input_has_its_own_layout(device):
    inputs = make_inputs(device, length=70, heads=(2, 4))
    layouts = {"q": "every_other_token", "k": "heads_before_tokens", "v": "rows_wider_by_8"}
    check(
        inputs._replace(**{name: LAYOUTS[x](getattr(inputs, name)) for name, x in layouts.items()})
    )


def test_gradients_of_a_sum_have_stride_0(device):
    inputs = make_inputs(device)
    check(inputs.map(lambda x: x.new_ones(()).expand_as(x), ("dout", "dfinal_state")))


def test_a_loss_on_the_final_state_alone(device):
    def forward(inputs):
        out, final_state = call(inputs)
        return out.detach(), final_state

    inputs = make_inputs(device).map(torch.zeros_like, ["dout"])
    assert_matches(differentiate(forward, inputs), inputs)


@pytest.mark.parametrize("dtype", [BF16, FP16, torch.float64], ids=str)
def test_gates_and_initial_state_of_any_float_dtype(device, dtype):
    names = ("g", "beta", "initial_state")
    inputs = make_inputs(device).map(lambda x: x.to(dtype), names)
    expected = run(inputs.map(torch.Tensor.float, names))
    expected |= {f"d{name}": expected[f"d{name}"].to(dtype) for name in names}
    assert_identical(run(inputs), expected)


def test_autocast_casts_q_k_and_v_and_nothing_else(device):
    inputs = make_inputs(device)
    expected = run(inputs)
    with torch.autocast(device, BF16):
        results = run(inputs.map(torch.Tensor.float, ("q", "k")))
    assert_identical(results, expected | {name: expected[name].float() for name in ("dq", "dk")})


def test_inputs_are_left_alone_and_results_repeat(device):
    inputs = make_inputs(device, 2, on_device(device, 2000, cpu=100), heads=(2, 8))
    before = inputs.map(torch.clone)
    expected = run(inputs)
    for _ in range(on_device(device, 10, cpu=1)):
        assert_identical(run(inputs, fill_with_nan=False), expected)
    assert all(torch.equal(x, y) for x, y in zip(inputs, before, strict=True) if torch.is_tensor(x))


def test_inference_equals_training(device):
    inputs = make_inputs(device)
    expected = run(inputs)
    with torch.inference_mode():
        out, final_state = call(inputs)
    results = {"out": out, "final_state": final_state}
    assert_identical(results, {name: expected[name] for name in results})


@pytest.mark.cuda_only
def test_a_gpu_runs_the_kernels_and_new_sizes_compile_nothing(device, monkeypatch):
    monkeypatch.delattr(reference, "forward")
    monkeypatch.delattr(reference, "backward")
    run(make_inputs(device, 2, 150))
    loaded = set(cache._loaded)
    assert any(type(x.variant).__module__.startswith("fa_linear.delta") for x in loaded)
    run(make_inputs(device, 3, 200, heads=(2, 4)))
    assert set(cache._loaded) == loaded
