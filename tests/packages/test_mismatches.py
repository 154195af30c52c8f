"""Packages that do not fit together give an error with both versions and what to install.

The stand-ins for release 0.2.0 begin with the imports that its packages begin with.
"""

import json
from importlib import metadata

import fa_core
from fa_core.backend import API_VERSION

ERRORS = """
import json
import sys

errors = []
for statement in sys.argv[1:]:
    try:
        exec(statement)
    except ImportError as error:
        errors.append(str(error))
    else:
        sys.exit(f"{statement} raised nothing")
print(json.dumps(errors))
"""
CORE = f"fa-core {fa_core.__version__}"


def errors_of(site, *statements):
    return json.loads(site.python("-c", ERRORS, *statements))


def call_on(backend):
    inputs = "*torch.ones(3, 1, 2, 1, 8)"
    return f"import fa_core, torch; fa_core.attention({inputs}, backend={backend!r})"


def advice(package):
    return f"pip install ./packages/fa-core ./packages/{package}`"


def test_packages_of_0_2_beside_this_core(site):
    sm90 = "from fa_core.backend import CachePlan, Device, Plan, Problem"
    linear = "from fa_core.dtensor_hook import import_with_dtensor"
    site.install(
        site.project("fa-sm90", "0.2.0", sm90, backend="sm90"),
        site.project("fa-linear", "0.2.0", linear),
    )
    errors = errors_of(site, call_on("sm90"), "import fa_linear", "import fa_core; fa_core.linear")
    for package, error in zip(("fa-sm90", "fa-linear", "fa-linear"), errors, strict=True):
        assert f"{package} 0.2.0" in error
        assert CORE in error
        assert advice(package) in error


def test_these_packages_beside_core_0_2(site):
    core = site.project("fa-core", "0.2.0", '__version__ = "0.2.0"')
    (core / "fa_core/backend.py").write_text("Backend = Device = Plan = Problem = object")
    site.install(core)
    packages = ["fa-sm90", "fa-sm100", "fa-sm120", "fa-linear"]
    errors = errors_of(site, *(f"import {name.replace('-', '_')}" for name in packages))
    for package, error in zip(packages, errors, strict=True):
        assert f"{package} {metadata.version(package)}" in error
        assert "fa-core 0.2.0" in error
        assert "Install a newer fa-core" in error
        assert advice(package) in error


def test_a_backend_for_a_later_core(site):
    source = f"class backend: api_version = {API_VERSION + 1}"
    site.install(site.project("later-attention", "7.1", source, backend="later"))
    (error,) = errors_of(site, call_on("later"))
    assert f"later-attention 7.1 declares api_version {API_VERSION + 1}" in error
    assert CORE in error
    assert f"to {API_VERSION} of fa_core.backend" in error
    assert "Install a newer fa-core" in error
