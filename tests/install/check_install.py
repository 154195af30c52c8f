"""Try each command of docs/install.md outside the checkout. The argument is the wheel directory.

Every command runs beside an index that offers higher versions of our names, as a stranger's
packages on PyPI would. The git URL installs the last commit, not the working tree.
"""

import os
import subprocess
import sys
import tempfile
import venv
import zipfile
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement

ROOT = Path(__file__).resolve().parents[2]
NAMES = ("fa-core", "fa-sm90", "fa-sm100", "fa-sm120")
BACKENDS = ["sm100", "sm120", "sm90"]
EXTRAS = {"sm90": ["sm90"], "sm100": ["sm100", "sm120"], "sm120": ["sm120"]}
DECOY_VERSION = "0.1.999"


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
        (site_packages,) = directory.glob("env/lib/*/site-packages")
        (site_packages / "borrowed.pth").write_text(f"{borrowed}\n")
        self.decoy_index = write_decoy_index(directory / "decoys")

    def run(self, *arguments):
        environment = {**os.environ, "FA_CACHE_DIR": str(self.directory / "cache")}
        environment.pop("PYTHONPATH", None)
        command = [self.directory / "env/bin/python", *arguments]
        subprocess.run(command, cwd=self.directory, env=environment, check=True)

    def pip(self, command, *arguments):
        self.run("-m", "pip", command, "--quiet", *arguments)

    def check(self, arguments, backends, then=()):
        print("\npip install", *arguments, flush=True)
        self.pip("install", "--extra-index-url", self.decoy_index, *arguments)
        assert not list(self.directory.glob(f"env/lib/*/site-packages/fa_*-{DECOY_VERSION}.*"))
        self.run(
            "-W", "ignore:Failed to initialize NumPy", ROOT / "tests/install/smoke.py", *backends
        )
        if then:
            self.run(*then)
        self.pip("uninstall", "--yes", "fa-core", *(f"fa-{name}" for name in backends))

    def check_linear(self, arguments):
        print("\npip install", *arguments, flush=True)
        self.pip("install", "--extra-index-url", self.decoy_index, *arguments)
        self.run("-W", "ignore:Failed to initialize NumPy", ROOT / "tests/install/smoke_linear.py")
        self.pip("uninstall", "--yes", "fa-core", "fa-linear")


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
    for name in (*NAMES, "fa-linear"):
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


def main(dist):
    (core,) = dist.glob("fa_core-*-py3-none-any.whl")
    (sm90,) = dist.glob("fa_sm90-*-py3-none-any.whl")
    (sm120,) = dist.glob("fa_sm120-*-py3-none-any.whl")
    paths = [ROOT / "packages" / name for name in NAMES]
    urls = [f"git+{ROOT.as_uri()}#subdirectory=packages/{name}" for name in NAMES]
    precompile = "-m fa_core precompile --arch sm_90a --head-dim 64 --layout dense --mask causal"

    with tempfile.TemporaryDirectory(prefix="fa-install-") as directory:
        sandbox = Sandbox(Path(directory))
        # The decoys prove something only if pip would take them when given the chance.
        decoys = [f"{name}=={DECOY_VERSION}" for name in NAMES]
        sandbox.pip("download", "--no-deps", "--index-url", sandbox.decoy_index, *decoys)

        sandbox.check([core], backends=[], then=["-m", "fa_core", "info"])
        sandbox.check_linear([core, *dist.glob("fa_linear-*-py3-none-any.whl")])
        sandbox.check_linear(["--no-index", "--find-links", dist, "fa-core[linear]"])
        sandbox.check([core, sm90], backends=["sm90"], then=precompile.split())
        portable = precompile.replace("sm_90a", "sm_120a").split()
        sandbox.check([core, sm120], backends=["sm120"], then=portable)
        for extra, backends in EXTRAS.items():
            sandbox.check(["--no-index", "--find-links", dist, f"fa-core[{extra}]"], backends)
        sandbox.check(paths, BACKENDS)
        sandbox.check(urls, BACKENDS)


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve())
