"""benchmarks/end_to_end.py with its tiny models on the CPU. No time is judged here."""

import importlib
import json
from pathlib import Path

import pytest

from fa_core.integrations import sdpa

BENCHMARKS = Path(__file__).parents[2] / "benchmarks"


@pytest.fixture
def benchmark_script(monkeypatch):
    monkeypatch.syspath_prepend(BENCHMARKS)
    monkeypatch.setattr(sdpa, "_DEVICE_TYPE", "cpu")  # so that the reference serves the hook
    return importlib.import_module("end_to_end")


@pytest.mark.parametrize("mode", ["eager", pytest.param("compiled", marks=pytest.mark.slow)])
def test_each_contender_runs_its_own_attention(benchmark_script, mode, tmp_path, capsys):
    arguments = f"--smoke --modes {mode} --compiler aot_eager --rounds 1 --ms 0 --output {tmp_path}"
    assert benchmark_script.main(arguments.split()) == 0
    cases = json.loads((tmp_path / "end-to-end.json").read_text())["cases"]
    assert list(cases) == [f"{x}, {mode}" for x in ("training", "diffusion", "generation")]
    for record in cases.values():
        assert record["attention ran on"] == {"sdpa": ["sdpa"], "fa": ["fa"]}
        for (turn,) in record["turns"].values():
            assert 0 < turn["attention_ms"] < turn["gpu_ms"]
    assert capsys.readouterr().out.count(" speed ") == len(cases)


def test_kernels_are_told_apart_by_name(benchmark_script):
    kernels = {
        "kernel_cutlass_attention_forward_Sm90ForwardVariant": 1,
        "kernel_cutlass__finish_kernel_GradientWorkspace": 2,
        "cudnn_generated_fort_native_sdpa_sm90_flash_fprop_wgmma_f16": 4,
        "void pytorch_flash::flash_fwd_kernel<Flash_fwd_kernel_traits>": 8,
        "fmha_cutlassF_bf16_aligned_64x128_rf_sm80": 16,
        "triton_poi_fused__scaled_dot_product_cudnn_attention_mul_0": 32,
        "void cutlass::Kernel2<cutlass_80_tensorop_bf16_s16816gemm>": 64,
    }
    assert benchmark_script.attention_milliseconds(kernels) == {"fa": 3, "sdpa": 28}


def test_a_declined_call_or_a_wrong_result_is_a_problem(benchmark_script):
    record = {"difference": float("nan"), "attention ran on": {"sdpa": ["sdpa"], "fa": ["sdpa"]}}
    differs, declined = benchmark_script.problems(record, "cuda")
    assert differs.startswith("the results differ") and declined.startswith("fa's profile")
