"""examples/train_qwen35.py at its tiny size. On a GPU that includes its CUDA graphs."""

import runpy
from pathlib import Path

import pytest

from .harness import DEVICE
from .test_compile import BACKEND

SCRIPT = Path(__file__).parents[2] / "examples" / "train_qwen35.py"


@pytest.mark.usefixtures("ran_on_the_expected_backend")
def test_the_training_example(capsys):
    status = runpy.run_path(str(SCRIPT))["main"](["--tiny", f"--backend={BACKEND}"])
    printed = capsys.readouterr().out
    assert status == 0, printed
    assert printed.count("ok: the loss falls") == 3
    assert "ok: no recompile" in printed
    assert "ok: the loss follows" in printed
    assert ("ok: no skipped CUDA graph" in printed) == (DEVICE == "cuda")
