"""Try each command of docs/install.md outside the checkout. The argument is the wheel directory.

Every command runs beside an index that offers higher versions of our names, as a stranger's
packages on PyPI would. The git URL installs the last commit, not the working tree.
"""

import json
import os
import subprocess
import sys
import tarfile
import tempfile
import venv
import zipfile
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement

ROOT = Path(__file__).resolve().parents[2]
KERNEL_PACKAGES = ["linear", "sm100", "sm120", "sm90"]
PACKAGES = ["core", *KERNEL_PACKAGES]
EXTRAS = {
    "sm90": ["sm90"],
    "sm100": ["sm100", "sm120"],
    "sm120": ["sm120"],
    "linear": ["linear"],
    "all": KERNEL_PACKAGES,
}
DECOY_VERSION = "0.999.0"  # above ours, and within the ranges that our packages ask of each other


class Sandbox:
    """A virtual environment that borrows PyTorch from this one, and nothing else."""

    def __init__(self, directory):
        self.directory = directory
        venv.create(directory / "env", with_pip=True, symlinks=True)
        borrowed = directory / "borrowed"
        borrowed.mkdir()
        for distribution in with_dependencies("torch"):
            for top in {file.parts[0] for file in distribution.files} - {"..", "__pycache__"}:
                if not (borrowed / top).is_symlink():
                    (borrowed / top).symlink_to(distribution.locate_file(top))
        (self.site_packages,) = directory.glob("env/lib/*/site-packages")
        (self.site_packages / "borrowed.pth").write_text(f"{borrowed}\n")
        self.decoy_index = write_decoy_index(directory / "decoys")

    def run(self, *arguments):
        environment = {**os.environ, "FA_CACHE_DIR": str(self.directory / "cache")}
        environment.pop("PYTHONPATH", None)
        command = [self.directory / "env/bin/python", *arguments]
        subprocess.run(command, cwd=self.directory, env=environment, check=True)

    def pip(self, command, *arguments):
        self.run("-m", "pip", command, "--quiet", *arguments)

    def install(self, arguments, packages):
        """`packages` are those that the arguments must bring beside core, and no others."""
        print("\npip install", *arguments, flush=True)
        self.pip("install", "--extra-index-url", self.decoy_index, *arguments)
        found = metadata.distributions(path=[str(self.site_packages)])
        ours = {x.name: x.version for x in found if x.name.startswith("fa-")}
        assert DECOY_VERSION not in ours.values(), f"pip took a stranger's package: {ours}"
        assert ours.keys() == {f"fa-{name}" for name in ("core", *packages)}, ours

    def uninstall(self, packages):
        self.pip("uninstall", "--yes", *(f"fa-{name}" for name in ("core", *packages)))

    def check(self, arguments, packages, then=()):
        self.install(arguments, packages)
        home = ROOT / "packages" if "--editable" in arguments else self.site_packages
        quiet = ("-W", "ignore:Failed to initialize NumPy")
        self.run(*quiet, ROOT / "tests/install/smoke.py", home, *packages)
        if then:
            self.run(*then)
        self.uninstall(packages)


def with_dependencies(name):
    pending, seen = [Requirement(name)], set()
    while pending:
        requirement = pending.pop()
        if requirement in seen:
            continue
        seen.add(requirement)
        distribution = metadata.distribution(requirement.name)
        yield distribution
        extras = [{"extra": extra} for extra in ("", *requirement.extras)]
        for needed in map(Requirement, distribution.requires or ()):
            if needed.marker is None or any(map(needed.marker.evaluate, extras)):
                pending.append(needed)


def write_decoy_index(directory):
    for name in (f"fa-{name}" for name in PACKAGES):
        stem = f"{name.replace('-', '_')}-{DECOY_VERSION}"
        wheel = directory / name / f"{stem}-py3-none-any.whl"
        wheel.parent.mkdir(parents=True)
        files = {
            "METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: {DECOY_VERSION}\n",
            "WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
            "RECORD": "",
        }
        with zipfile.ZipFile(wheel, "w") as archive:
            for file, text in files.items():
                archive.writestr(f"{stem}.dist-info/{file}", text)
        (wheel.parent / "index.html").write_text(f'<!DOCTYPE html><a href="{wheel.name}">x</a>')
    return directory.as_uri()


def check_decoys(sandbox, wheels):
    """They prove something only if pip prefers them to ours whenever it looks a name up."""
    asked = set()
    for wheel in wheels.values():
        (info,) = (x for x in zipfile.Path(wheel).iterdir() if x.name.endswith(".dist-info"))
        needed = map(Requirement, metadata.PathDistribution(info).requires)
        asked |= {f"{x.name}{x.specifier}" for x in needed if x.name.startswith("fa-")}
    report = sandbox.directory / "report.json"
    sources = ("--index-url", sandbox.decoy_index, "--find-links", wheels["core"].parent)
    sandbox.pip("install", "--dry-run", "--no-deps", "--report", report, *sources, *asked)
    chosen = [x["metadata"]["version"] for x in json.loads(report.read_text())["install"]]
    assert chosen == [DECOY_VERSION] * len(PACKAGES), chosen


def check_toolkit(name, wheel, sdist):
    """Both archives hold each of its files, and not the link."""
    toolkit = ROOT / "toolkit"
    expected = {str(x.relative_to(toolkit)): x.read_bytes() for x in toolkit.rglob("*.py")}
    prefix = f"fa_{name}/_toolkit/"
    with zipfile.ZipFile(wheel) as archive:
        files = {x.removeprefix(prefix): archive.read(x) for x in archive.namelist() if prefix in x}
    assert files == expected, wheel
    with tarfile.open(sdist) as archive:
        members = [x for x in archive if x.isfile() and prefix in x.name]
        files = {x.name.partition(prefix)[2]: archive.extractfile(x).read() for x in members}
    assert files == expected, sdist


def precompile(arch):
    options = f"--arch {arch} --head-dim 64 --layout dense --mask causal --forward-only"
    return ["-m", "fa_core", "precompile", *options.split()]


def main(dist):
    wheels = {name: next(dist.glob(f"fa_{name}-*-py3-none-any.whl")) for name in PACKAGES}
    sdists = {name: next(dist.glob(f"fa_{name}-*.tar.gz")) for name in PACKAGES}
    paths = {name: ROOT / "packages" / f"fa-{name}" for name in PACKAGES}
    urls = {name: f"git+{ROOT.as_uri()}#subdirectory=packages/fa-{name}" for name in PACKAGES}
    for name in KERNEL_PACKAGES:
        check_toolkit(name, wheels[name], sdists[name])

    with tempfile.TemporaryDirectory(prefix="fa-install-") as directory:
        sandbox = Sandbox(Path(directory))
        check_decoys(sandbox, wheels)
        # First, while the DSL is not installed.
        sandbox.check([wheels["core"]], [], then=["-m", "fa_core", "info"])
        sandbox.check([wheels["core"], wheels["linear"]], ["linear"])
        sandbox.check([wheels["core"], wheels["sm90"]], ["sm90"], then=precompile("sm_90a"))
        sandbox.check([wheels["core"], wheels["sm120"]], ["sm120"], then=precompile("sm_120a"))
        for extra, packages in EXTRAS.items():  # the same wheels, so only their choice is new
            sandbox.install(["--no-index", "--find-links", dist, f"fa-core[{extra}]"], packages)
            sandbox.uninstall(packages)
        sandbox.check([*paths.values()], KERNEL_PACKAGES)
        # The kernel packages are built alike, so one stands for all in each of the other ways.
        sandbox.check([urls["core"], urls["sm90"]], ["sm90"])
        sandbox.check([sdists["core"], sdists["sm100"]], ["sm100"])
        sandbox.check(["--editable", paths["core"], "--editable", paths["linear"]], ["linear"])


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve())
