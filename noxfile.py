"""Development sessions. They share one environment, .venv, so that PyTorch is installed once."""

from __future__ import annotations

import hashlib
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import nox

nox.options.default_venv_backend = "none"
nox.options.sessions = ["lint", "check"]

ROOT = Path(__file__).resolve().parent
ENVIRONMENT = ROOT / ".venv"
PACKAGES = sorted(path.parent for path in ROOT.glob("packages/*/pyproject.toml"))

TORCH = "torch==2.13.0"
CORE = [f"--editable={ROOT / 'packages' / 'fa-core'}", "numpy"]
# All in one pip command, so that pip never looks for one of our names on an index.
EVERY_PACKAGE = [*(f"--editable={package}" for package in PACKAGES), "numpy"]
TESTS = [*EVERY_PACKAGE, "pytest", "pytest-timeout", "pytest-xdist", "hypothesis"]
KERNEL_TESTS = [*TESTS, "nvidia-cuda-cuobjdump", "nvidia-cuda-nvdisasm"]
TRANSFORMERS = "transformers~=5.17.0"
MODELS = [TRANSFORMERS, "peft~=0.22.0"]
# The other end of the supported range. `register` warns on anything newer.
NEWEST_TRANSFORMERS = "transformers==5.27.1"
MYPY = "mypy~=2.5.0"
WORKERS = ["--numprocesses=auto", "--maxprocesses=8"]


def prepare(session: nox.Session, *requirements: str, torch: bool = True) -> str:
    """Install what a session needs, unless that is done already, and return its Python."""
    if ready := os.environ.get("FA_DEV_PYTHON"):
        return ready
    python = str(ENVIRONMENT / "bin" / "python")
    if not Path(python).exists():
        session.run(sys.executable, "-m", "venv", str(ENVIRONMENT))
    metadata = [(package / "pyproject.toml").read_text() for package in PACKAGES]
    digests = {x: hashlib.sha256(repr((x, metadata)).encode()).hexdigest() for x in requirements}
    stamps = {x: ENVIRONMENT / f".installed-{digest[:16]}" for x, digest in digests.items()}
    if missing := [x for x in requirements if not stamps[x].exists()]:
        install = (python, "-m", "pip", "install", "--quiet")
        if torch and not any(ENVIRONMENT.glob("lib/*/site-packages/torch")):
            session.run(*install, TORCH)
        session.run(*install, *missing)
        for requirement in missing:
            stamps[requirement].touch()
    return python


def with_newest_transformers(session: nox.Session, python: str) -> dict[str, str]:
    """Variables that put that release, in a directory of its own, before the installed one."""
    target = ENVIRONMENT / NEWEST_TRANSFORMERS.replace("==", "-")
    if not (target / ".installed").exists():
        install = (python, "-m", "pip", "install", "--quiet", "--no-compile", "--upgrade")
        session.run(*install, f"--target={target}", NEWEST_TRANSFORMERS)
        (target / ".installed").touch()
    paths = [str(target), os.environ.get("PYTHONPATH")]
    return {"PYTHONPATH": os.pathsep.join(filter(None, paths))}


def gpu_capability(python: str) -> tuple[int, ...]:
    """The compute capability of the GPU, or () if there is none."""
    code = "from torch import cuda; cuda.is_available() and print(*cuda.get_device_capability())"
    return tuple(map(int, subprocess.check_output([python, "-c", code], text=True).split()))


@nox.session
def check(session: nox.Session) -> None:
    """Run every test suite, with a sample of the compile checks, and `types` and `build`."""
    python = prepare(session, *KERNEL_TESTS, *MODELS, MYPY, "build")
    pytest = (python, "-m", "pytest", *session.posargs)
    others = [sys.executable, "-m", "nox", "--sessions", "types", "build"]
    # Those two keep only one core busy, so they run beside the tests.
    with tempfile.TemporaryFile("w+") as log:
        with subprocess.Popen(others, stdout=log, stderr=subprocess.STDOUT) as beside:
            session.run(*pytest, *WORKERS, "--sample-compiles", "--ignore=tests/distributed")
            session.run(*pytest, "tests/distributed")
            newest = with_newest_transformers(session, python)
            session.run(*pytest, "tests/transformers_integration", "-m", "both_ends", env=newest)
        log.seek(0)
        print(log.read())
    if beside.returncode:
        session.error("types or build failed")


@nox.session
def core(session: nox.Session) -> None:
    """Test fa-core: its own tests, the kernel cache, and the reference's conformance."""
    pytest = (prepare(session, *KERNEL_TESTS), "-m", "pytest", *WORKERS, *session.posargs)
    session.run(*pytest, "tests/core", "tests/kernels", "tests/conformance", "--backend=reference")


def test_backend(session: nox.Session, runs_on: Callable[[tuple[int, ...]], bool]) -> None:
    python = prepare(session, *KERNEL_TESTS)
    suites = [f"tests/{session.name}"]
    if runs_on(gpu_capability(python)):
        suites += ["tests/conformance", f"--backend={session.name}"]
    else:
        session.log("No suitable GPU: the kernels are compiled and inspected, not run.")
    session.run(python, "-m", "pytest", *WORKERS, *session.posargs, *suites)


@nox.session
def sm90(session: nox.Session) -> None:
    """Compile and inspect the Hopper kernels. On a Hopper GPU, test their conformance too."""
    test_backend(session, lambda capability: capability == (9, 0))


@nox.session
def sm100(session: nox.Session) -> None:
    """The same for the data-centre Blackwell kernels, which Hopper tests through their twin."""
    test_backend(session, lambda capability: capability in ((9, 0), (10, 0), (10, 3)))


@nox.session
def sm120(session: nox.Session) -> None:
    """The same for the portable kernels, which any GPU from SM80 on can test."""
    test_backend(session, lambda capability: capability >= (8, 0))


@nox.session
def linear(session: nox.Session) -> None:
    """Test fa-linear's references and compile its kernels. On a GPU, test the kernels too."""
    python = prepare(session, *KERNEL_TESTS)
    session.run(python, "-m", "pytest", *WORKERS, *session.posargs, "tests/linear")


@nox.session
def transformers(session: nox.Session) -> None:
    """Compare every family with stock transformers, oldest and newest. Downloads a small model."""
    python = prepare(session, *TESTS, *MODELS)
    pytest = (python, "-m", "pytest", *WORKERS, "tests/transformers_integration", *session.posargs)
    for release in ({}, with_newest_transformers(session, python)):
        session.run(*pytest, env={"FA_ALL_FAMILIES": "1", **release})


@nox.session
def distributed(session: nox.Session) -> None:
    """Test sharded sequences and DTensors, on ranks that this starts."""
    session.run(prepare(session, *TESTS), "-m", "pytest", *session.posargs, "tests/distributed")


@nox.session
def lint(session: nox.Session) -> None:
    """Check style and formatting."""
    python = prepare(session, "ruff~=0.17.8", torch=False)
    session.run(python, "-m", "ruff", "check")
    session.run(python, "-m", "ruff", "format", "--check")


@nox.session
def types(session: nox.Session) -> None:
    """Type-check the packages' sources."""
    python = prepare(session, *EVERY_PACKAGE, TRANSFORMERS, MYPY)
    session.run(python, "-m", "mypy", *session.posargs)


@nox.session
def build(session: nox.Session) -> None:
    """Build the wheels into dist/, and try each documented way to install."""
    python = prepare(session, *CORE, "build")
    dist = ROOT / "dist"
    shutil.rmtree(dist, ignore_errors=True)
    for package in PACKAGES:
        session.run(python, "-m", "build", "--outdir", str(dist), str(package), silent=True)
    session.run(python, "tests/install/check_install.py", str(dist))


@nox.session
def sentry(session: nox.Session) -> None:
    """Check the Blackwell kernels' barriers and races statically. Needs no GPU; takes minutes."""
    python = prepare(session, *EVERY_PACKAGE, "sentryward==0.1.1")
    session.run(python, "tests/sm100/sentry.py", *session.posargs)


@nox.session
def bench(session: nox.Session) -> None:
    """Time training against FlashAttention-4 and cuDNN. Needs a GPU."""
    python = prepare(session, *EVERY_PACKAGE, "flash-attn-4==4.0.0b43", "matplotlib")
    session.run(python, "benchmarks/training.py", *session.posargs)


@nox.session
def demo(session: nox.Session) -> None:
    """Run a forward and a backward, checked and timed."""
    python = prepare(session, *CORE)
    if gpu_capability(python):
        prepare(session, *EVERY_PACKAGE)
    session.run(python, "examples/demo.py", *session.posargs)
