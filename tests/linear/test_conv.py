"""`causal_conv1d` against a float64 `conv1d` of each sequence on its own."""

from itertools import accumulate, pairwise

import pytest
import torch
from torch.nn import functional

from fa_linear import causal_conv1d

from ..conformance.test_streams import synchronising_is_an_error
from . import compare
from .streaming_harness import (
    LAYOUTS,
    assert_compiles,
    assert_passes_opcheck,
    check_gradients,
    differentiate,
    launches,
    mapped,
    on_device,
    sampler,
    sliced,
)

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
# Lengths around the filter's width and around each size of tile.
RAGGED = list(accumulate([0, 1, 2, 3, 0, 4, 7, 8, 9, 0, 0, 15, 16, 17, 63, 64, 65, 130, 2, 0]))


def make_case(
    device,
    shape=(2, 77, 72),
    *,
    cu_seqlens=None,
    width=4,
    dtype=BF16,
    weight_dtype=None,
    activation="silu",
    states=True,
    seed=0,
):
    randn, dim, weight_dtype = sampler(device, seed), shape[2], weight_dtype or dtype
    case = {
        "x": randn(*shape, dtype=dtype),
        "weight": randn(dim, width, dtype=weight_dtype) / 2,
        "bias": randn(dim, dtype=weight_dtype),
        "activation": activation,
        "dout": randn(*shape, dtype=dtype),
    }
    if cu_seqlens is not None:
        case["cu_seqlens"] = torch.tensor(cu_seqlens, dtype=torch.int32, device=device)
    if states:
        state_shape = (shape[0] if cu_seqlens is None else len(cu_seqlens) - 1, dim, width - 1)
        case["initial_state"] = randn(*state_shape, dtype=weight_dtype)
        case["dfinal_state"] = randn(*state_shape, dtype=weight_dtype)
        case["return_final_state"] = True
    return case


def packed_case(device, cu_seqlens=RAGGED, rows=None, dim=72, **options):
    return make_case(device, (1, rows or cu_seqlens[-1], dim), cu_seqlens=cu_seqlens, **options)


def without(case, *names):
    return {name: value for name, value in case.items() if name not in names}


def conv(**arguments):
    results = causal_conv1d(**arguments)
    if arguments.get("return_final_state"):
        return {"out": results[0], "final_state": results[1]}
    return {"out": results}


def oracle(
    x, weight, bias=None, activation=None, cu_seqlens=None, initial_state=None, **final_state
):
    (batch, rows, dim), history = x.shape, weight.shape[1] - 1
    edges = [0, rows]
    if cu_seqlens is not None:
        edges = list(accumulate((min(max(edge, 0), rows) for edge in cu_seqlens.tolist()), max))
    if initial_state is None:
        initial_state = x.new_zeros(batch * (len(edges) - 1), dim, history)
    pieces, finals = [x[:, : edges[0]] * 0], [initial_state[:0]]
    for number, (start, end) in enumerate(pairwise(edges)):
        state = initial_state[number * batch : (number + 1) * batch]
        tokens = torch.cat([state, x[:, start:end].mT], dim=2)
        finals.append(tokens[..., end - start :])
        if end > start and x.numel():
            sums = functional.conv1d(tokens, weight.unsqueeze(1), bias, groups=dim).mT
            pieces.append(sums * sums.sigmoid() if activation else sums)
    out = torch.cat([*pieces, x[:, edges[-1] :] * 0], dim=1) if x.numel() else x * 0
    return {"out": out} | ({"final_state": torch.cat(finals)} if final_state else {})


def check(case):
    __tracebackhide__ = True
    return check_gradients(conv, oracle, case)


@pytest.mark.memcheck
@pytest.mark.parametrize("shape", [(2, 77, 72), (3, 1, 8), (2, 2, 13), (1, 64, 1), (5, 259, 1100)])
def test_dense(device, shape):
    check(make_case(device, shape))


@pytest.mark.parametrize(
    ("width", "dtype", "weight_dtype", "activation"),
    [
        (1, BF16, BF16, "silu"),
        (2, FP16, FP16, None),
        (3, FP32, FP32, "swish"),
        (4, BF16, FP32, "silu"),
        (8, FP16, FP32, "silu"),
    ],
)
def test_widths_dtypes_and_activations(device, width, dtype, weight_dtype, activation):
    options = {"dtype": dtype, "weight_dtype": weight_dtype, "activation": activation}
    check(make_case(device, width=width, **options))
    results = check(packed_case(device, dim=21, width=width, **options))
    assert results["final_state"].dtype == weight_dtype


@pytest.mark.parametrize(
    "absent",
    [
        ["bias"],
        ["initial_state"],
        ["dfinal_state"],
        ["dout"],
        ["dfinal_state", "return_final_state"],
        ["bias", "initial_state", "dfinal_state", "return_final_state"],
    ],
    ids="-".join,
)
def test_optional_arguments(device, absent):
    check(without(make_case(device), *absent))
    check(without(packed_case(device), *absent))


def test_full_size_tiles_and_several_for_each_worker(device):
    rows, dim = on_device(device, (20_000, 8192), cpu=(2000, 16))
    edges = [5, 133, 133, rows // 2 + 1, rows - 300, rows - 2]
    case = packed_case(device, edges, rows, dim)
    for case_ in (case, without(make_case(device, (2, rows // 2, dim)), "bias")):
        results = differentiate(conv, case_)
        for channels in (slice(0, 8), slice(dim - 8, dim)):
            expected = check(of_channels(case_, dim, channels))
            compare.assert_matches(of_channels(results, dim, channels), mapped(as_exact, expected))


def of_channels(case, dim, channels):
    def cut(x):
        return x[(slice(None),) * x.shape.index(dim) + (channels,)] if dim in x.shape else x

    return mapped(cut, case)


def as_exact(x):
    return x.double()


@pytest.mark.memcheck
@pytest.mark.parametrize(
    ("cu_seqlens", "rows"),
    [
        (RAGGED, None),
        ([0, 64, 64, 128], 128),
        ([0, 100], 128),
        ([19, 20, 90], 150),
        ([0, 0], 9),
        ([7], 20),
        ([-5, 70, 30, 90, 2**31 - 1, 4], 100),
    ],
    ids=["ragged", "empty", "tail", "head", "only_empty", "no_sequence", "bad"],
)
def test_packed(device, cu_seqlens, rows):
    results = check(packed_case(device, cu_seqlens, rows))
    for name in ("out", "dx"):
        assert not results[name][:, : max(cu_seqlens[0], 0)].any()
        assert not results[name][:, max(cu_seqlens) :].any()


def test_many_sequences_equal_a_dense_batch(device):
    dense = make_case(device, (80_000, 5, 8))
    packed = dense | {name: dense[name].view(1, -1, 8) for name in ("x", "dout")}
    results = differentiate(conv, packed | {"cu_seqlens": torch.arange(80_001, device=device) * 5})
    results |= {name: results[name].view(-1, 5, 8) for name in ("out", "dx")}
    compare.assert_matches(results, mapped(as_exact, check(dense)))


def test_nan_stays_in_its_sequence(device):
    case = packed_case(device, [3, 40, 42, 75, 120], 130)
    clean = differentiate(conv, case)
    for name in ("x", "dout"):
        for rows in (slice(0, 3), slice(42, 75), slice(120, 130)):
            case[name][:, rows] = torch.nan
    for name in ("initial_state", "dfinal_state"):
        case[name][2] = torch.nan
    rows = [row for row in range(130) if not 42 <= row < 75]

    def others(results):
        tokens = {name: results[name][:, rows] for name in ("out", "dx")}
        return tokens | {n: results[n][[0, 1, 3]] for n in ("final_state", "dinitial_state")}

    compare.assert_identical(others(differentiate(conv, case)), others(clean))


def test_nan_in_padding_and_in_an_unused_state_reaches_no_gradient(device):
    case = packed_case(device, [3, 40, 40, 75], 90)
    clean = differentiate(conv, case)
    case["x"][:, :3] = case["x"][:, 75:] = case["dout"][:, 75:] = torch.nan
    case["initial_state"][1] = torch.nan
    results = differentiate(conv, case)
    compare.assert_identical(without(results, "final_state"), without(clean, "final_state"))


@pytest.mark.parametrize("cut", [0, 1, 2, 40, 76])
def test_continuing_from_the_final_state_equals_the_uncut_run(device, cut):
    def in_two(x, initial_state, **rest):
        head = conv(x=x[:, :cut], initial_state=initial_state, **rest)
        tail = conv(x=x[:, cut:], initial_state=head["final_state"], **rest)
        return tail | {"out": torch.cat([head["out"], tail["out"]], dim=1)}

    case = make_case(device, width=3, dtype=FP32)
    check_gradients(in_two, oracle, case)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts(device, layout):
    case = packed_case(device)
    floats = mapped(LAYOUTS[layout], without(case, "cu_seqlens"))
    strided_lengths = case["cu_seqlens"].long().repeat_interleave(2)[::2]
    results = differentiate(conv, floats | {"cu_seqlens": strided_lengths})
    compare.assert_identical(results, differentiate(conv, case))


def test_384_channels_sliced_from_514_and_a_gradient_of_stride_0(device):
    case = make_case(device, (2, 70, 384))
    ones = case["x"].new_ones(()).expand(2, 70, 384)
    check(case | {"x": sliced(case["x"], extra=130, start=0), "dout": ones})
    check(case | {"x": case["x"][:1].expand(2, 70, 384)})


@pytest.mark.parametrize("shape", [(0, 5, 8), (2, 0, 8), (2, 5, 0)])
def test_empty(device, shape):
    check(make_case(device, shape))


def test_sums_far_from_0(device):
    case = make_case(device)
    check(case | {"x": case["x"] * 300})


def test_gradients_repeat_bit_for_bit(device):
    case = packed_case(device, [0, 700, 1500, 4000], dim=on_device(device, 2048, cpu=16))
    first = differentiate(conv, case)
    for _ in range(5):
        compare.assert_identical(differentiate(conv, case, fill_with_nan=False), first)


def test_autocast_casts_only_x(device):
    case = make_case(device, weight_dtype=FP32)
    with torch.autocast(device, BF16):
        results = conv(**without(case, "dout", "dfinal_state") | {"x": case["x"].float()})
    compare.assert_identical(results, conv(**without(case, "dout", "dfinal_state")))


def test_the_reference_takes_float64_and_any_width():
    check(packed_case("cpu", width=11, dtype=torch.float64))


@pytest.mark.parametrize("make", [make_case, packed_case])
def test_opcheck(device, make):
    case = make(device, states=make is packed_case)
    assert_passes_opcheck(lambda: differentiate(conv, case, fill_with_nan=False), calls=2)


def test_one_graph_and_one_kernel_serve_every_length_and_batch(device):
    cases = [make_case(device, (batch, rows, 72)) for batch, rows in [(5, 70), (2, 300), (9, 13)]]
    with launches() as launched:
        assert_compiles(conv, cases, device, backend="aot_eager", dynamic=True)
    assert len(set(launched)) == (2 if device == "cuda" else 0)


def test_reduce_overhead_follows_new_boundaries(device):
    boundaries = [[0, 64, 256], [0, 1, 256], [0, 0, 130], [0, 200, 255]]
    cases = [packed_case(device, edges, 256, seed=edges[1]) for edges in boundaries]
    assert_compiles(conv, cases, device, mode="reduce-overhead")


@pytest.mark.cuda_only
@pytest.mark.filterwarnings("ignore:Synchronization debug mode")
def test_no_host_sync(device, monkeypatch):
    monkeypatch.delenv("FA_CHECK_INPUTS", raising=False)
    case = packed_case(device)
    with synchronising_is_an_error():
        results = differentiate(conv, case, fill_with_nan=False)
    compare.assert_identical(results, differentiate(conv, case))


@pytest.mark.cuda_only
@pytest.mark.usefixtures("most_of_the_gpu")
def test_offsets_past_2_to_the_31(device):
    rows, dim = 2**18 + 600, 8192
    tail = packed_case(device, [0, 0, 500], dim=dim)
    case = tail | {"cu_seqlens": tail["cu_seqlens"] + rows - 500}
    case["cu_seqlens"][0] = 0
    for name in ("x", "dout"):
        case[name] = functional.pad(tail[name], (0, 0, rows - 500, 0))
    results, expected = (differentiate(conv, x, fill_with_nan=False) for x in (case, tail))
    compare.assert_identical(
        {name: results[name][:, -500:] for name in ("out", "dx")},
        {name: expected[name] for name in ("out", "dx")},
    )
    compare.assert_matches(
        {"dweight": results["dweight"]}, {"dweight": expected["dweight"].double()}
    )


@pytest.mark.cuda_only
def test_what_the_kernels_refuse(device):
    x = torch.zeros(1, 4, 8, device=device)
    with pytest.raises(ValueError, match="weight must have a width of at most 8 on a GPU, got 9"):
        causal_conv1d(x, x.new_zeros(8, 9))
    with pytest.raises(TypeError, match=r"x must have dtype .* got torch\.float64"):
        causal_conv1d(x.double(), x.new_zeros(8, 4))


@pytest.mark.parametrize(
    ("name", "value", "error"),
    [
        ("x", torch.zeros(5, 72), ValueError),
        ("x", torch.zeros(2, 5, 72, dtype=torch.int32), TypeError),
        ("weight", torch.zeros(72, 1, 4), ValueError),
        ("weight", torch.zeros(71, 4), ValueError),
        ("weight", torch.zeros(72, 0), ValueError),
        ("weight", torch.zeros(72, 4, device="meta"), ValueError),
        ("bias", torch.zeros(4), ValueError),
        ("activation", "relu", ValueError),
        ("initial_state", torch.zeros(2, 72, 4), ValueError),
        ("cu_seqlens", torch.tensor([0, 77]), ValueError),
        ("return_final_state", 1, TypeError),
    ],
)
def test_a_wrong_call_names_the_argument(name, value, error):
    with pytest.raises(error, match=rf"^(with )?{name} "):
        causal_conv1d(**without(make_case("cpu"), "dout", "dfinal_state") | {name: value})


def test_checked_inputs_name_a_fault_in_cu_seqlens(device, monkeypatch):
    monkeypatch.setenv("FA_CHECK_INPUTS", "1")
    with pytest.raises(ValueError, match="cu_seqlens must not decrease"):
        differentiate(conv, packed_case(device, [0, 9, 4, 20]))


def test_double_backward_is_refused():
    x = torch.randn(1, 5, 3, requires_grad=True)
    (dx,) = torch.autograd.grad(causal_conv1d(x, torch.randn(3, 2)).sum(), x, create_graph=True)
    with pytest.raises(RuntimeError, match="no double backward"):
        dx.sum().backward()


@pytest.mark.parametrize("value", [torch.nan, torch.inf], ids=str)
def test_values_that_are_not_finite_reach_no_earlier_output(device, value):
    x, weight = (torch.randn(shape, device=device).bfloat16() for shape in ((2, 100, 64), (64, 4)))
    expected = causal_conv1d(x, weight, activation="silu")[:, :90]
    x[:, 90:] = value
    assert torch.equal(causal_conv1d(x, weight, activation="silu")[:, :90], expected)
