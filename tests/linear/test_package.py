"""Reaching the package as `fa_core.linear`, whether it is installed, missing or broken."""

import subprocess
import sys

import pytest

import fa_core
import fa_linear
from fa_core.cli import main

FIRST_USE_IS_COMPILED = """
import sys
import torch
import fa_core as fa

assert "fa_linear" not in sys.modules

@torch.compile(fullgraph=True, backend="aot_eager")
def mix(x, g):
    return fa.linear.gated_delta_rule(x, x, x, -g, g, normalize_qk=True)

x, g = torch.randn(1, 9, 2, 8), torch.rand(1, 9, 2)
out = mix(x, g)
with torch.compiler.set_stance("fail_on_recompile"):
    mix(x, g)
assert torch.equal(out, fa.linear.gated_delta_rule(x, x, x, -g, g, normalize_qk=True))
assert fa.linear.nn.GatedDeltaNet
assert "cutlass" not in sys.modules and not torch.cuda.is_initialized()
"""


@pytest.fixture
def not_imported(monkeypatch):
    monkeypatch.delitem(vars(fa_core), "linear", raising=False)
    monkeypatch.delitem(sys.modules, "fa_linear")


def test_the_first_use_may_be_compiled_and_loads_no_kernels():
    subprocess.run([sys.executable, "-c", FIRST_USE_IS_COMPILED], check=True)


def test_installed(capsys):
    assert fa_core.linear is fa_linear
    assert not hasattr(fa_core, "quadratic")
    assert main(["info"]) == 0
    assert f"fa-linear {fa_linear.__version__}" in " ".join(capsys.readouterr().out.split())


@pytest.mark.usefixtures("not_imported")
def test_not_installed(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "fa_linear", None)
    with pytest.raises(ModuleNotFoundError, match=r"pip install .* \./packages/fa-linear"):
        _ = fa_core.linear
    assert main(["info"]) == 0
    assert "./packages/fa-linear" in capsys.readouterr().out


@pytest.mark.usefixtures("not_imported")
def test_a_broken_installation_reports_its_own_exception(monkeypatch, tmp_path, capsys):
    (tmp_path / "fa_linear.py").write_text("import a_missing_dependency")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(ModuleNotFoundError, match="No module named 'a_missing_dependency'"):
        _ = fa_core.linear
    assert main(["info"]) == 1
    assert "a_missing_dependency" in capsys.readouterr().out
