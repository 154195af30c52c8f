"""Kernel packages that were built from different toolkits, beside one core."""

import json
import shutil
from pathlib import Path

PACKAGES = Path(__file__).resolve().parents[2] / "packages"

COMPILE = """
import importlib
import json

import torch

from fa_core.backend import Device, Problem

report = {"core": importlib.import_module("fa_core").__file__}
for name, capability in (("fa_sm90", (9, 0)), ("fa_sm120", (8, 0))):
    backend = importlib.import_module(name).backend
    plan = backend.plan(Problem.of(torch.bfloat16, 64, 64), Device("cuda", capability))
    toolkit = importlib.import_module(f"{name}._toolkit.primitives")
    report[name] = {"toolkit": toolkit.RELEASE, "compiled": plan.kernels()[0].ensure_cached()}
print(json.dumps(report))
"""


def append(path, line):
    path.write_text(f"{path.read_text()}\n{line}\n")


def test_each_package_compiles_and_caches_by_its_own_toolkit(site):
    # The copies hold the toolkit's files in place of the link.
    core, sm90, sm120 = (
        shutil.copytree(PACKAGES / name, site.directory / name)
        for name in ("fa-core", "fa-sm90", "fa-sm120")
    )
    append(sm90 / "src/fa_sm90/_toolkit/primitives/__init__.py", "RELEASE = 1")
    append(sm120 / "src/fa_sm120/_toolkit/primitives/__init__.py", "RELEASE = 2")
    site.install(core, sm90, sm120)
    assert json.loads(site.python("-c", COMPILE)) == {
        "core": str(site.path / "fa_core/__init__.py"),
        "fa_sm90": {"toolkit": 1, "compiled": True},
        "fa_sm120": {"toolkit": 2, "compiled": True},
    }

    append(site.path / "fa_sm120/_toolkit/primitives/__init__.py", "RELEASE = 3")
    for module in (site.path / "fa_core").rglob("*.py"):
        append(module, "# another release")
    report = json.loads(site.python("-c", COMPILE))
    assert report["fa_sm90"] == {"toolkit": 1, "compiled": False}
    assert report["fa_sm120"] == {"toolkit": 3, "compiled": True}
