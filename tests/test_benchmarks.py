"""The benchmarks' harness, on the CPU. No time is judged here."""

import itertools
import json
import math
import os
import runpy
import shutil
import sys
from pathlib import Path

import pytest
import torch
from torch.nn.attention.flex_attention import create_block_mask

ROOT = Path(__file__).parents[1]
sys.path.insert(0, str(ROOT / "benchmarks"))

import overview  # noqa: E402
from harness import commands, fp8, grids, inputs  # noqa: E402
from harness.cases import AttentionCase  # noqa: E402
from harness.masks import MASK_RULES  # noqa: E402
from harness.summary import AGREEMENT, columns, disagreements  # noqa: E402

EVERY_KIND = [
    grids.TRAINING[-3]._replace(heads=7, kv_heads=1),
    *(case._replace(heads=2, kv_heads=2) for case in grids.MASKS),
    *grids.KINDS,
    *grids.DECODE[4:6],
    grids.SMALL_CALL._replace(seq_q=2048),
    grids.HOST[1]._replace(seq_k=8192),
    grids.HOST[2]._replace(seq_q=(2048, 2048)),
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
    cells = "2048-trained|times:3(0000)?$|ahead:7"
    arguments = ["--smoke", "--contenders", "fa", "--cells", cells]
    monkeypatch.setattr(sys, "argv", ["accuracy.py", *arguments])
    with pytest.raises(SystemExit, match="1"):
        runpy.run_path(str(ROOT / "benchmarks" / "accuracy.py"), run_name="__main__")
    mild, peaked, ahead, failure = capsys.readouterr().out.splitlines()
    assert "dq -" not in mild
    assert "dq -  dk -" in peaked
    assert "dq -  dk -" in ahead
    assert "not v 0.00%" in ahead
    assert failure.startswith("fa failed in d64-h6/2-causal-8-trained: FileNotFoundError")


def test_serving_and_fp8_cases_agree_across_our_calls(tmp_path, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    mixed = AttentionCase(64, 4, 2, True, (2048, 1), seq_k=(5000, 9000), cache="paged")
    cases = [
        mixed,
        mixed._replace(page_size=1, append=True, fp8="kv"),
        mixed._replace(seq_q=1, cache="dense", fp8="kv"),
        mixed._replace(fp8="qkv"),
        mixed._replace(cache="", fp8="qkv"),
        AttentionCase(64, 4, 2, True, 4096, 2, fp8="qkv"),
    ]
    arguments = f"--smoke --rounds 0 --contenders fa unpaged fa16 float64 sdpa --output {tmp_path}"
    options = commands.timing_parser("", "serving").parse_args(arguments.split())
    assert commands.time_grid(options, cases) == 0
    for record in json.loads((tmp_path / "serving.json").read_text())["cases"]:
        assert list(record["results"]) == ["fa", "unpaged", "fa16", "float64"]
        assert ("FP8" in record["declined"]["sdpa"]) == bool(record["case"]["fp8"])
        # On the original values, it would be several times as far.
        assert 0 < record["differences"]["fa16 and float64"]["out"] < AGREEMENT / 2


@pytest.mark.slow
def test_wide_latent_and_top_k_cases_agree_with_float64(tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    chosen = (grids.WIDE[0], *grids.LATENT_DECODE[2:4], grids.TOP_K[0], grids.TOP_K[-1])
    cases = [case._replace(heads=4) for case in chosen]
    cases.append(cases[2]._replace(seq_q=512))  # two queries, after shortening
    arguments = f"--smoke --rounds 1 --ms 0 --contenders fa float64 sdpa --output {tmp_path}"
    options = commands.timing_parser("", "latent-decode").parse_args(arguments.split())
    assert commands.time_grid(options, cases) == 0
    records = json.loads((tmp_path / "latent-decode.json").read_text())["cases"]
    for case, record in zip(cases, records, strict=True):
        assert not record["errors"] and ("sdpa" in record["declined"]) == bool(case.top_k)
        gradients = [] if case.cache else ["dq", "dk"] if case.latent else ["dq", "dk", "dv"]
        assert list(record["differences"]["fa and float64"]) == ["out", *gradients]
    heading = capsys.readouterr().out.splitlines()[0]
    assert "forward TB/s" in heading and "forward TFLOP/s" in heading


def test_the_work_of_latent_and_top_k_cases():
    assert grids.LATENT_DECODE[0].moved_bytes("forward") == 128 * 4096 * 576 * 2
    assert grids.TOP_K[0].flops("forward") == 2 * 4096 * 128 * 2048 * (576 + 512)
    case = grids.TOP_K[-1].for_smoke()
    indices = inputs.key_indices(case, torch.device("cpu"))[0, :, 0]
    for row, keys in enumerate(indices.tolist()):
        real = set(keys) - {-1}
        assert len(real) == min(row + 1, case.top_k) and max(real) <= row
    assert case.flops("backward") == 2 * 128 * (indices >= 0).sum() * (3 * 576 + 2 * 512)


def test_accuracy_tells_quantised_inputs_from_the_kernels_error(capsys, monkeypatch):
    arguments = ["--smoke", "--contenders", "fa", "--cells", "d128.*4096.*fp8q?kv$"]
    monkeypatch.setattr(sys, "argv", ["accuracy.py", *arguments])
    with pytest.raises(SystemExit, match="0"):
        runpy.run_path(str(ROOT / "benchmarks" / "accuracy.py"), run_name="__main__")
    cache, products = (
        dict(zip(words[2::2], map(float, words[3::2]), strict=True))
        for words in map(str.split, capsys.readouterr().out.splitlines())
    )
    assert 0 < cache["kernel"] < 4 < 20 < cache["inputs"] < products["inputs"] < 60
    for errors in (cache, products):
        whole = math.hypot(errors["inputs"], errors["kernel"])
        assert errors["out"] == pytest.approx(whole, rel=0.1)


def test_each_kv_head_fills_the_fp8_range():
    case = AttentionCase(16, 4, 2, True, 50, 2, fp8="qkv")
    q, k, v, _ = inputs.make_inputs(case, "cpu").values()
    q[:, :, 3] *= 1000
    k[:, :, 0] *= 1000
    stored, scales = fp8.quantised(case, q, k, v)
    for name, x, narrow in zip("qkv", (q, k, v), stored, strict=True):
        x, narrow = (y.float().view(100, 2, -1) for y in (x, narrow))
        assert narrow.abs().amax((0, 2)).tolist() == [448, 448]
        torch.testing.assert_close(scales[f"{name}_scale"] * 448, x.abs().amax((0, 2)))


def test_fp8_products_may_round_probabilities_but_not_lose_keys():
    case = AttentionCase(128, 1, 1, False, 64, seq_k=8192, fp8="qkv")
    *tensors, _ = inputs.make_inputs(case, "cpu").values()
    q, k, v = (x[0, :, 0].double() for x in fp8.dequantised(case, *tensors))
    probs = (q @ k.T / 128**0.5).softmax(-1)
    scale = probs.amax(-1, keepdim=True) / 256

    def complaints(out, mode):
        gap = ((out - probs @ v).norm() / out.norm()).item()
        differences = {"fa and fa16": {"out": gap}}
        return disagreements({"name": "", "case": {"fp8": mode}, "differences": differences})

    rounded = ((probs / scale).to(fp8.FP8).double() * scale) @ v
    assert not complaints(rounded, "qkv")
    assert complaints(rounded, "kv")
    assert complaints(probs[:, 128:] @ v[128:], "qkv")


def test_a_cache_lacks_the_rows_that_the_call_appends():
    case = AttentionCase(16, 2, 1, True, (5, 1), seq_k=(21, 17), cache="paged", append=True)
    _, k, v, _ = inputs.make_inputs(case, "cpu").values()
    k_cache, _, lengths, table = inputs.kv_cache(case, k, v)
    assert lengths.tolist() == [16, 16]
    assert torch.equal(k_cache[table[:, 0]], torch.stack((k[0, :16], k[0, 21:37])))
    assert not k_cache[table[:, 1]].any()
    assert torch.equal(inputs.rows_to_append(case, k), k[0, [16, 17, 18, 19, 20, 37]])


@pytest.mark.parametrize("rule", MASK_RULES)
@pytest.mark.parametrize("rows", [1024, 700])
def test_stripes_make_the_mask_that_flex_attention_would(monkeypatch, rule, rows):
    monkeypatch.setattr(inputs, "STRIPE_ROWS", 256)
    case = AttentionCase(64, 1, 1, False, rows, seq_k=1024, mask=rule)
    ours = inputs.flex_mask(case, "cpu")
    theirs = create_block_mask(*inputs.mask_arguments(case), device="cpu")
    # The last is the rule.
    torch.testing.assert_close(ours.as_tuple()[:-1], theirs.as_tuple()[:-1], check_stride=True)


@pytest.mark.parametrize("name", grids.GRIDS)
def test_a_grid_names_its_cases_apart(name):
    names = [case.name for case in grids.GRIDS[name].cases]
    assert len(set(names)) == len(names)


def test_best_is_the_faster_peer_of_each_case():
    def record(**times):
        results = {name: {"forward GPU ms": [ms]} for name, ms in times.items()}
        return {"results": results, "work": {"forward": 1}}

    cases = [record(fa=2, fa4=3, cudnn=4), record(fa=2, fa4=5, cudnn=1), record(fa=2, cudnn=8)]
    contenders = dict.fromkeys(("fa", "fa4", "cudnn"))
    run = {"cases": cases, "contenders": contenders, "unit": "TFLOP/s", "clocks": ()}
    assert [x.values for x in columns(run) if x.title == "/best"] == [[1.5, 0.5, 4]]


def test_the_overview_holds_each_cells_ratio_to_its_faster_peer(tmp_path):
    def record(name, **times):
        return {"name": name, "results": {x: {"backward GPU ms": [ms]} for x, ms in times.items()}}

    cases = [record("won", fa=2, fa4=3, cudnn=4, plain=1), record("lost", fa=2, cudnn=1)]
    cases.append(record("alone", fa=2))
    run = {
        "cases": cases,
        "contenders": ["fa", "fa4", "cudnn", "plain"],
        "machine": {"device": "x"},
    }
    grid = overview.cells_of("models", run)
    assert [x[2:5] for x in grid] == [("backward", "won", 1.5), ("backward", "lost", 0.5)]
    overview.write(tmp_path / "table.csv", {"models": grid})
    assert overview.read(tmp_path / "table.csv") == {"models": grid}


def test_the_overview_names_cases_that_exist():
    for name, cells in overview.read(ROOT / "docs" / "overview.csv").items():
        cases = grids.GRIDS[name.removesuffix("-sm120")].cases
        assert {x.case for x in cells} <= {x.name for x in cases}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("command", "printed"),
    [
        ("mask_building.py --smoke --rounds 1", "random-quarter-16384 "),
        ("first_use.py --smoke --cells d64 --contenders fa", "d64-h8/2-causal-2048 fa "),
        ("layer_chain.py --device cpu --rounds 1", "times SDPA's"),
    ],
)
def test_the_scripts_for_overheads(monkeypatch, capsys, command, printed):
    monkeypatch.setattr("os.environ", os.environ.copy())
    monkeypatch.setattr(sys, "argv", command.split())
    runpy.run_path(str(ROOT / "benchmarks" / sys.argv[0]), run_name="__main__")
    assert printed in capsys.readouterr().out


@pytest.mark.parametrize("window", [0, 100])
def test_flops_count_the_visible_scores(window):
    case = AttentionCase(192, 4, 2, True, 300, 2, seq_k=700, dim_v=128, window=window)
    visible = torch.ones(300, 700).tril(400).triu(401 - window if window else -300)
    scores = 2 * 4 * visible.sum().item()
    assert case.flops("forward") == pytest.approx(2 * scores * (192 + 128), rel=0.01)
