"""The benchmarks' harness, on the CPU. No time is judged here."""

import itertools
import json
import runpy
import shutil
import sys
from pathlib import Path

import pytest
import torch

ROOT = Path(__file__).parents[1]
sys.path.insert(0, str(ROOT / "benchmarks"))

from harness import commands, grids  # noqa: E402
from harness.cases import AttentionCase  # noqa: E402
from harness.summary import AGREEMENT  # noqa: E402

EVERY_KIND = [
    grids.TRAINING[-3]._replace(heads=7, kv_heads=1),
    *(case._replace(heads=2, kv_heads=2) for case in grids.MASKS),
    *grids.KINDS,
    *grids.DECODE[4:6],
    grids.SMALL_CALL._replace(seq_q=2048),
    grids.DELTA_RULE_CHECK,
    *(case._replace(seq=min(case.seq, 4096)) for case in grids.BANDWIDTH),
]


def test_every_kind_of_case_agrees_with_float64_and_with_a_baseline(tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    checkout = tmp_path / "checkout"
    for package in ("fa-core", "fa-linear"):
        shutil.copytree(
            ROOT / "packages" / package / "src", checkout / "packages" / package / "src"
        )
    arguments = f"--smoke --rounds 1 --ms 0 --contenders fa float64 sdpa --output {tmp_path}"
    parser = commands.timing_parser("", "decode")
    options = parser.parse_args([*arguments.split(), "--baseline", str(checkout)])
    assert commands.time_grid(options, EVERY_KIND) == 0

    run = json.loads((tmp_path / "decode.json").read_text())
    assert run["contenders"]["baseline"].endswith(str(checkout))
    for case, record in zip(EVERY_KIND, run["cases"], strict=True):
        assert not record["errors"]
        assert ("sdpa" in record["results"]) != ("sdpa" in record["declined"])
        gaps = record["differences"]["fa and float64"]
        assert 0 < gaps["out"] <= max(gaps.values()) < AGREEMENT
        assert any(name.startswith("d") for name in gaps) == ("backward" in case.passes)
        assert record["differences"]["fa and baseline"] == dict.fromkeys(gaps, 0)
        for pass_name, clock in itertools.product(case.passes, ("GPU", "eager")):
            ours, theirs = (record["results"][x] for x in ("fa", "baseline"))
            key = f"{pass_name} {clock} ms"
            assert len(ours[key]) == len(theirs[key]) > 0
    printed = capsys.readouterr().out
    assert "backward eager µs" in printed
    assert "sdpa cannot run d128-h2/2-window4-64: it takes no window" in printed


def test_accuracy_marks_zero_results_and_outlives_a_failed_case(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)  # which has no recorded activations, so the trained case fails
    arguments = ["--smoke", "--contenders", "fa", "--cells", "trained|times:3(0000)?$|ahead:7"]
    monkeypatch.setattr(sys, "argv", ["accuracy.py", *arguments])
    with pytest.raises(SystemExit, match="1"):
        runpy.run_path(str(ROOT / "benchmarks" / "accuracy.py"), run_name="__main__")
    mild, peaked, ahead, failure = capsys.readouterr().out.splitlines()
    assert "dq -" not in mild
    assert "dq -  dk -" in peaked
    assert "dq -  dk -" in ahead
    assert "not v 0.00%" in ahead
    assert failure.startswith("fa failed in d64-h6/2-causal-8-trained: FileNotFoundError")


@pytest.mark.parametrize("name", grids.GRIDS)
def test_a_grid_names_its_cases_apart(name):
    names = [case.name for case in grids.GRIDS[name].cases]
    assert len(set(names)) == len(names)


@pytest.mark.parametrize("window", [0, 100])
def test_flops_count_the_visible_scores(window):
    case = AttentionCase(192, 4, 2, True, 300, 2, seq_k=700, dim_v=128, window=window)
    visible = torch.ones(300, 700).tril(400).triu(401 - window if window else -300)
    scores = 2 * 4 * visible.sum().item()
    assert case.flops("forward") == pytest.approx(2 * scores * (192 + 128), rel=0.01)
