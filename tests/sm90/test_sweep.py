import subprocess
import sys
from pathlib import Path

SWEEP = Path(__file__).parents[2] / "benchmarks" / "sweep_tiles.py"


def test_screening_needs_no_gpu_and_goes_on_after_a_candidate_that_is_too_large(
    tmp_path, monkeypatch
):
    monkeypatch.setenv("FA_CACHE_DIR", str(tmp_path))
    candidates = ["sm90:forward:8:stages=40", "sm90:forward:8:keys=16"]
    printed = subprocess.check_output(
        [sys.executable, SWEEP, "--screen", "sm_90a", *candidates], text=True
    )
    table, too_large, narrow = (line.split() for line in printed.splitlines()[1:])
    assert too_large[1:] == ["too", "large", "stages=40"]
    assert int(narrow[0]) < int(table[0]) <= 227 * 1024 < int(too_large[0])
    assert table[1] == narrow[1] == "0"
