"""Rules for names in the sources, which import-linter cannot hold: it sees only modules."""

import ast
import importlib
import inspect
from collections import defaultdict
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
PACKAGES = {path.name: path for path in [ROOT / "toolkit", *ROOT.glob("packages/*/src/fa_*")]}


def modules(directory):
    for path in sorted(directory.rglob("*.py")):
        if "_toolkit" not in path.parts:
            yield path.relative_to(ROOT), ast.parse(path.read_text())


def names_used_of_core(tree):
    """Dotted names: those imported, and the attributes that are read of them."""
    bound = {}
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom) and node.level == 0:
            bound |= {x.asname or x.name: f"{node.module}.{x.name}" for x in node.names}
        elif isinstance(node, ast.Import):
            bound |= {x.asname or x.name: x.name for x in node.names}
    bound = {"fa_core": "fa_core", **bound}
    used = set(bound.values())
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute):
            owner = ast.unparse(node.value)
            if owner in bound:
                used.add(f"{bound[owner]}.{node.attr}")
    return {name for name in used if name.startswith("fa_core.")}


def is_public(name):
    module, *rest = name.split(".")
    for part in rest:
        owner = importlib.import_module(module)
        if part in owner.__dict__.get("__all__", ()) and not inspect.ismodule(getattr(owner, part)):
            return True
        module = f"{module}.{part}"
        if not f"{module}.".startswith("fa_core.backend."):
            return False
        if not hasattr(owner, "__path__") or importlib.util.find_spec(module) is None:
            return False
    return hasattr(importlib.import_module(module), "__all__")


def private_names(tree):
    return sorted(name for name in names_used_of_core(tree) if not is_public(name))


@pytest.mark.parametrize("package", sorted(PACKAGES.keys() - {"fa_core"}))
def test_only_public_names_of_core_are_used(package):
    found = {str(path): private_names(tree) for path, tree in modules(PACKAGES[package])}
    assert found
    assert {path: names for path, names in found.items() if names} == {}


@pytest.mark.parametrize(
    ("source", "private"),
    [
        ("from fa_core import attention; from fa_core.backend import Call; Call._fields", []),
        ("from fa_core import dispatch", ["fa_core.dispatch"]),
        ("import fa_core as fa; fa.ops", ["fa_core.ops"]),
        ("from fa_core.backend import _hidden", ["fa_core.backend._hidden"]),
        ("from fa_core.backend import import_hook as x; x._y", ["fa_core.backend.import_hook._y"]),
    ],
)
def test_a_private_name_is_found(source, private):
    assert private_names(ast.parse(source)) == private


def test_no_two_classes_share_a_name():
    homes = defaultdict(list)
    for directory in PACKAGES.values():
        for path, tree in modules(directory):
            for node in ast.walk(tree):
                if isinstance(node, ast.ClassDef):
                    homes[node.name].append(str(path))
    clashes = [f"{name}: {', '.join(paths)}" for name, paths in homes.items() if len(paths) > 1]
    assert not clashes, "\n".join(clashes)
