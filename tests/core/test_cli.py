import subprocess
import sys

import pytest
import torch

import fa_core as fa
from fa_core.backend import Problem
from fa_core.cli import info, main

from .helpers import FakeBackend, like_a_gpu_backend

PRECOMPILE = ["precompile", "--arch", "sm_90a", "--head-dim", "128"]


@pytest.fixture
def backend(install):
    return install("gpu", FakeBackend(decline=like_a_gpu_backend))


def test_info_runs_as_a_module(monkeypatch, tmp_path):
    monkeypatch.setenv("FA_CACHE_DIR", str(tmp_path))
    text = subprocess.check_output([sys.executable, "-m", "fa_core", "info"], text=True)
    for fact in (fa.__version__, torch.__version__, "reference", str(tmp_path)):
        assert fact in text


def test_info_names_what_runs_on_each_gpu_and_what_to_install(
    backend, on_hopper, monkeypatch, capsys
):
    monkeypatch.setattr(info, "_gpus", lambda: {"cuda:0 Some GPU": torch.device("cpu")})
    assert main(["info"]) == 0
    text = capsys.readouterr().out
    for fact in ("Some GPU", "sm_90a", "fake_gpu 1.2", "gpu: a fake plan", "./packages/fa-sm90"):
        assert fact in text


def test_info_reports_a_broken_backend(install, capsys):
    install("broken", "raise ImportError('libsomething.so is missing')")
    assert main(["info"]) == 1
    captured = capsys.readouterr()
    assert "libsomething.so is missing" in captured.out
    assert "fake_broken.py" in captured.err


def test_precompile_compiles_each_kernel_once(backend, capsys):
    assert main(PRECOMPILE) == 0
    assert backend.cache == {
        f"{direction}-128-{switches}-sm_90a"
        for direction in ("forward", "backward")
        for switches in ("00", "01", "10", "11")
    }
    text = capsys.readouterr().out
    assert text.count("compiled in") == 8 and "[8/8]" in text
    assert main(PRECOMPILE) == 0
    assert capsys.readouterr().out.count("... cached") == 8


def test_precompile_passes_its_flags_on(backend):
    flags = "--head-dim-v 64 --dtype fp16 --layout packed --mask causal --forward-only"
    switches = "--key-range --softcap --sinks --deterministic"
    assert main([*PRECOMPILE, *flags.split(), *switches.split()]) == 0
    features = {"packed", "window", "key_range", "softcap", "sinks", "deterministic"}
    assert backend.problems == [Problem(torch.float16, 128, 64, frozenset(features))]


@pytest.mark.parametrize(
    ("flags", "paged"), [("--kv-cache", 0), ("--kv-cache --paged", 1), ("--paged", 1)]
)
def test_precompile_for_a_kv_cache(backend, flags, paged):
    assert main([*PRECOMPILE, *flags.split()]) == 0
    assert backend.cache == {f"cache-0{paged}", f"cache-1{paged}"}
    assert not any(problem.has("backward") for problem in backend.problems)


@pytest.mark.parametrize(
    ("flag", "features"), [("--fp8-kv", {"fp8_kv"}), ("--fp8-q", {"fp8_kv", "fp8_q"})]
)
def test_precompile_for_fp8(backend, flag, features):
    assert main([*PRECOMPILE, flag, "--layout", "dense", "--mask", "full"]) == 0
    assert backend.problems == [Problem(torch.bfloat16, 128, 128, frozenset(features))]


def test_precompile_for_latent_attention_on_chosen_keys(backend):
    flags = "--latent --head-dim-v 64 --key-indices --layout dense --mask full --forward-only"
    assert main([*PRECOMPILE, *flags.split()]) == 0
    features = frozenset({"latent", "key_indices"})
    assert backend.problems == [Problem(torch.bfloat16, 128, 64, features)]


def test_precompile_writes_ptx_for_cached_kernels_too(backend, tmp_path):
    main(PRECOMPILE)
    assert main([*PRECOMPILE, "--ptx-dir", str(tmp_path / "new" / "ptx")]) == 0
    written = {file.stem: file.read_text() for file in tmp_path.glob("new/ptx/*.ptx")}
    assert written == {name: f"// {name}" for name in backend.cache}


def test_precompile_reports_a_refusal_before_it_compiles(backend, capsys):
    assert main([*PRECOMPILE, "512"]) == 1
    assert "the head dim must be at most 256" in capsys.readouterr().err
    assert not backend.cache


def test_precompile_reports_a_directory_that_it_cannot_write(backend, tmp_path, capsys):
    (tmp_path / "file").touch()
    assert main([*PRECOMPILE, "--ptx-dir", str(tmp_path / "file")]) == 1
    assert str(tmp_path / "file") in capsys.readouterr().err


@pytest.mark.parametrize("wrong", [["--arch", "hopper"], ["--head-dim", "0"]])
def test_precompile_rejects_a_wrong_argument(wrong, capsys):
    with pytest.raises(SystemExit):
        main([*PRECOMPILE, *wrong])
    assert f"argument {wrong[0]}: must be" in capsys.readouterr().err
