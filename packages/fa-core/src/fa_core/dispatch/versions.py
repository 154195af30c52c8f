"""Refusing a package that this release of core cannot work with, and saying what to install."""

from __future__ import annotations

from importlib import metadata

from fa_core.backend import API_VERSION, OLDEST_API_VERSION
from fa_core.version import __version__

_OUR_PACKAGES = ("fa-sm90", "fa-sm100", "fa-sm120", "fa-linear")


def install_advice(*packages: str) -> str:
    # By path, because these names on PyPI are not ours.
    paths = " ".join(f"./packages/{name}" for name in ("fa-core", *packages))
    return f"run `pip install {paths}` in a checkout of fa"


def refuse_before_import(package: metadata.Distribution) -> None:
    """Our 0.2 packages import private modules of their own core, so they cannot even load."""
    if package.name in _OUR_PACKAGES and package.version.startswith(("0.1.", "0.2.")):
        raise ImportError(
            f"{package.name} {package.version} is too old for fa-core {__version__}, which needs "
            f"0.3 or newer; {install_advice(package.name)}"
        )


def check_api_version(package: metadata.Distribution, backend: object) -> None:
    version = getattr(backend, "api_version", None)
    if version is not None and OLDEST_API_VERSION <= version <= API_VERSION:
        return
    outdated = "fa-core" if version is not None and version > API_VERSION else package.name
    ours = f": {install_advice(package.name)}" if package.name in _OUR_PACKAGES else ""
    raise ImportError(
        f"{package.name} {package.version} declares api_version {version}, but fa-core "
        f"{__version__} serves versions {OLDEST_API_VERSION} to {API_VERSION} of fa_core.backend. "
        f"Install a newer {outdated}{ours}"
    )
