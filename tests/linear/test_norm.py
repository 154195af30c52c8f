"""`gated_rms_norm` against float64 autograd."""

import pytest
import torch
from torch.nn import functional

from fa_linear import gated_rms_norm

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


def make_case(device, shape=(3, 37, 5, 128), *, dtype=BF16, weight_dtype=None, seed=0, **options):
    """Rows differ in size, so that a sum that is taken over the wrong row shows."""
    randn = sampler(device, seed)
    return {
        "x": (randn(*shape) * (randn(*shape[:-1], 1) / 2).exp()).to(dtype),
        "gate": randn(*shape, dtype=dtype) * 2,
        "weight": randn(shape[-1], dtype=weight_dtype or dtype),
        "dout": randn(*shape, dtype=dtype),
        **options,
    }


def norm(**arguments):
    return {"out": gated_rms_norm(**arguments)}


def oracle(x, gate, weight, eps=1e-6, activation="silu"):
    activate = torch.sigmoid if activation == "sigmoid" else functional.silu
    return {"out": weight * x / ((x * x).mean(-1, keepdim=True) + eps).sqrt() * activate(gate)}


def check(case):
    __tracebackhide__ = True
    return check_gradients(norm, oracle, case)


@pytest.mark.memcheck
@pytest.mark.parametrize(
    "shape",
    [(3, 37, 5, 128), (128,), (70, 100), (300, 5), (2, 9, 1000), (7, 8192), (3, 4100), (5, 20_001)],
    ids=str,
)
def test_shapes(device, shape):
    check(make_case(device, shape))


@pytest.mark.parametrize(
    ("width", "dtype", "weight_dtype", "activation"),
    [(256, FP16, FP16, "sigmoid"), (500, BF16, FP32, "swish"), (2047, FP32, FP32, "sigmoid")],
)
def test_dtypes_and_activations(device, width, dtype, weight_dtype, activation):
    options = {"dtype": dtype, "weight_dtype": weight_dtype, "activation": activation}
    check(make_case(device, (41, width), **options))


@pytest.mark.parametrize(
    "shape", [(500_003, 128), (9001, 1000), (1203, 8192), (301, 16_400)], ids=str
)
def test_each_block_takes_many_rows(device, shape):
    case = make_case(device, (on_device(device, shape[0], cpu=9), shape[1]))
    exact = differentiate(oracle, mapped(torch.Tensor.double, case), fill_with_nan=False)
    first = differentiate(norm, case)
    compare.assert_matches(first, exact)
    for _ in range(5):
        compare.assert_identical(differentiate(norm, case, fill_with_nan=False), first)


@pytest.mark.parametrize("eps", [0, 1e-12, 3.0])
def test_eps(device, eps):
    check(make_case(device, eps=eps))


def test_a_row_of_zeros_and_gates_far_from_0(device):
    case = make_case(device)
    case["x"][1, 2] = 0
    check(case | {"gate": case["gate"] * 100})


def test_nan_stays_in_its_row(device):
    case = make_case(device, (40, 128))
    clean = differentiate(norm, case)
    case["x"][7, 3] = torch.nan
    results, rows = differentiate(norm, case), [row for row in range(40) if row != 7]
    for name in ("out", "dx", "dgate"):
        assert results[name][7].isnan().all()
        compare.assert_identical({name: results[name][rows]}, {name: clean[name][rows]})


@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts(device, layout):
    check(mapped(LAYOUTS[layout], make_case(device)))


def test_a_gate_split_from_a_projection_and_a_gradient_of_stride_0(device):
    case = make_case(device)
    gate = sliced(case["gate"].flatten(2)).unflatten(2, (5, 128))
    check(case | {"gate": gate, "dout": gate.new_ones(()).expand(gate.shape)})


@pytest.mark.parametrize("shape", [(0, 128), (3, 0, 128), (3, 0)], ids=str)
def test_empty(device, shape):
    check(make_case(device, shape))


def test_autocast_leaves_the_weight_alone(device):
    x, gate, weight, _ = make_case(device, (9, 500), weight_dtype=FP32).values()
    with torch.autocast(device, BF16):
        out = gated_rms_norm(x.float(), gate, weight)
    compare.assert_identical({"out": out}, {"out": gated_rms_norm(x, gate, weight)})


def test_the_reference_takes_float64():
    check(make_case("cpu", dtype=torch.float64))


def test_opcheck(device):
    case = make_case(device)
    assert_passes_opcheck(lambda: differentiate(norm, case, fill_with_nan=False), calls=2)


def test_one_graph_and_one_kernel_serve_every_length_and_batch(device):
    cases = [make_case(device, (*shape, 128)) for shape in [(5, 70), (2, 300), (9, 13)]]
    with launches() as launched:
        assert_compiles(norm, cases, device, backend="aot_eager", dynamic=True)
    assert len(set(launched)) == (2 if device == "cuda" else 0)


def test_reduce_overhead(device):
    cases = [make_case(device, seed=seed) for seed in range(4)]
    assert_compiles(norm, cases, device, mode="reduce-overhead")


@pytest.mark.cuda_only
@pytest.mark.filterwarnings("ignore:Synchronization debug mode")
def test_no_host_sync(device):
    case = make_case(device)
    with synchronising_is_an_error():
        results = differentiate(norm, case, fill_with_nan=False)
    compare.assert_identical(results, differentiate(norm, case))


@pytest.mark.cuda_only
@pytest.mark.usefixtures("most_of_the_gpu")
def test_offsets_past_2_to_the_31(device):
    tail = make_case(device, (50, 8192))
    case = tail | {n: functional.pad(tail[n], (0, 0, 2**18, 0)) for n in ("x", "gate", "dout")}
    results = differentiate(norm, case, fill_with_nan=False)
    results |= {name: results[name][-50:].clone() for name in ("out", "dx", "dgate")}
    compare.assert_matches(results, mapped(torch.Tensor.double, check(tail)))


@pytest.mark.cuda_only
def test_the_kernels_refuse_float64(device):
    with pytest.raises(TypeError, match=r"x must have dtype .* got torch\.float64"):
        differentiate(norm, make_case(device, dtype=torch.float64))


@pytest.mark.parametrize(
    ("name", "value", "error"),
    [
        ("x", torch.zeros(()), ValueError),
        ("x", [1.0], TypeError),
        ("gate", torch.zeros(1, 8), ValueError),
        ("gate", torch.zeros(3, 8, dtype=FP16), TypeError),
        ("weight", torch.zeros(3), ValueError),
        ("weight", None, TypeError),
        ("eps", -1.0, ValueError),
        ("eps", None, TypeError),
        ("activation", None, ValueError),
    ],
)
def test_a_wrong_call_names_the_argument(name, value, error):
    call = {"x": torch.zeros(3, 8), "gate": torch.zeros(3, 8), "weight": torch.zeros(8)}
    with pytest.raises(error, match=rf"^{name} "):
        gated_rms_norm(**call | {name: value})


def test_double_backward_is_refused():
    x = torch.randn(5, 3, requires_grad=True)
    (dx,) = torch.autograd.grad(gated_rms_norm(x, x, torch.randn(3)).sum(), x, create_graph=True)
    with pytest.raises(RuntimeError, match="no double backward"):
        dx.sum().backward()
