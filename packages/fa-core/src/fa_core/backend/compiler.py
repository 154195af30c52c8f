"""From a variant to a function that launches it: found in memory, found on disk, or compiled."""

from __future__ import annotations

import functools
import glob
import hashlib
import logging
import platform
import sys
import tempfile
import time
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from fa_core.backend.device import Device
from fa_core.backend.forking import ThreadLock
from fa_core.backend.store import Entry

Launcher = Callable[..., None]

_SYMBOL = "launch"
_OPTIONS = "--enable-tvm-ffi --keep-ptx --keep-cubin"

# The target and TVM-FFI are options of each compile, and the libraries' paths reach no object file.
_OVERRIDDEN_SETTINGS = ("arch", "enable_tvm_ffi", "shared_libs")

_LONG_WAIT = 10.0  # seconds
_logger = logging.getLogger("fa_core.compiler")

# The DSL traces through global state. A fork's wait is bounded in case the compile waits for it.
_compiler_lock = ThreadLock(patience=30)
_loaded: dict[Kernel, Launcher] = {}
_unwritable: set[Path] = set()


class Variant(Protocol):
    """Everything that is compiled into a kernel: a frozen dataclass whose `repr` is its key."""

    @property
    def name(self) -> str:
        """A readable summary that is safe in a file name."""

    def program(self) -> tuple[Any, tuple[Any, ...]]:
        """The DSL's host function and symbolic arguments for it."""


class Binary(NamedTuple):
    ptx: str
    cubin: bytes
    object_code: bytes


@dataclass(frozen=True)
class Kernel:
    """A variant for one target."""

    variant: Variant
    arch: str

    @property
    def name(self) -> str:
        return f"{self.variant.name}-{self.arch}"

    def launcher(self) -> Launcher:
        """The function that launches this kernel on the current stream."""
        if self not in _loaded:
            _loaded.setdefault(self, self._load_or_build())
        return _loaded[self]

    def ensure_cached(self) -> bool:
        """Compile into the disk cache unless it is there, and say whether it compiled."""
        entry = self._entry()
        if entry.is_intact():
            return False
        with entry.locked():
            missing = not entry.is_intact()
            if missing:
                entry.write(self._build().object_code)
        return missing

    def compile(self) -> Binary:
        """Compile whatever the cache holds, and store the result."""
        binary = self._build()
        self._entry().write(binary.object_code)
        return binary

    def _load_or_build(self) -> Launcher:
        entry = self._entry()
        if entry.is_intact():
            return _load(entry.path)
        _logger.info("fa is compiling %s", self.name)
        start = time.perf_counter()
        launcher = self._build_once(entry)
        waited = time.perf_counter() - start
        _logger.log(
            logging.WARNING if waited >= _LONG_WAIT else logging.INFO,
            "fa waited %.0f s for %s to compile. `python -m fa_core precompile` does that ahead.",
            *(waited, self.name),
        )
        return launcher

    def _build_once(self, entry: Entry) -> Launcher:
        with entry.locked():
            if entry.is_intact():  # whoever held the lock has built it
                return _load(entry.path)
            code = self._build().object_code
            try:
                entry.write(code)
            except OSError as error:
                _warn_once(entry.path.parent, error)
        with tempfile.NamedTemporaryFile(suffix=".o", buffering=0) as file:
            file.write(code)
            return _load(Path(file.name))

    def _build(self) -> Binary:
        with _compiler_lock.held(), tempfile.TemporaryDirectory(prefix="fa-") as scratch:
            from cutlass import cute

            _check_target(self.arch)
            function, arguments = self.variant.program()
            options = f"{_OPTIONS} --gpu-arch {self.arch} --dump-dir '{scratch}'"
            # Only the object file is launched. An engine would compile the host's code twice more.
            compiled = cute.compile(function, *arguments, options=options, no_jit_engine=True)
            object_file = Path(scratch, "kernel.o")
            compiled.export_to_c(str(object_file), function_name=_SYMBOL)
            ptx = compiled.__ptx__.rstrip("\0")
            return Binary(ptx, compiled.__cubin__, object_file.read_bytes())

    def _entry(self) -> Entry:
        package = type(self.variant).__module__.partition(".")[0]
        compiler = (_toolchain(), _dsl_settings(), _OPTIONS, _SYMBOL, platform.machine())
        key = repr((self.variant, self.arch, source_digest(package), compiler))
        return Entry(f"{self.name}-{hashlib.sha256(key.encode()).hexdigest()[:24]}")


def loaded_kernel_count() -> int:
    """How many kernels this process has compiled or loaded for launching."""
    return len(_loaded)


def _load(path: Path) -> Launcher:
    from cutlass.runtime import load_module

    return load_module(str(path), enable_tvm_ffi=True)[_SYMBOL]


@functools.cache
def source_digest(package: str) -> str:
    """In a checkout, the toolkit is a link, which `glob` follows and `Path.rglob` does not."""
    location = Path(str(sys.modules[package].__file__))
    pattern = "**/*.py" if location.name == "__init__.py" else location.name
    files = [
        location.parent / x for x in glob.glob(pattern, root_dir=location.parent, recursive=True)
    ]
    digest = hashlib.sha256()
    for file in sorted(files):
        digest.update(hashlib.sha256(file.read_bytes()).digest())
    return digest.hexdigest()


@functools.cache
def _toolchain() -> tuple[str, ...]:
    with _compiler_lock.held():  # a child would wait for ever for an import that was under way
        import cutlass
        import tvm_ffi

    # The DSL loads its build for CUDA 12 or 13 by the driver that it finds.
    cuda = cutlass.CUDA_VERSION
    return cutlass.__version__, f"{cuda.major}.{cuda.minor}", tvm_ffi.__version__


@functools.cache
def _dsl_settings() -> list[tuple[str, object]]:
    """Those that the DSL declares to change its code, as it read them from the environment."""
    from cutlass.cutlass_dsl import CuTeDSL

    settings = CuTeDSL._get_dsl().envar
    names = (entry.key_name for entry in settings._ENV_VAR_SPEC if entry.affects_compile)
    return [(name, getattr(settings, name)) for name in names if name not in _OVERRIDDEN_SETTINGS]


def _check_target(arch: str) -> None:
    from cutlass.base_dsl.enums import Arch

    if arch not in Arch.__members__:
        known = dict.fromkeys(Device("cuda", (x.major, x.minor)).arch for x in Arch)
        raise ValueError(
            f"the installed CuTe DSL cannot compile for {arch}: the target must be one of "
            + ", ".join(known)
        )


def _warn_once(directory: Path, error: OSError) -> None:
    if directory not in _unwritable:
        _unwritable.add(directory)
        warnings.warn(
            f"fa cannot store kernels in {directory} ({error}), so each process will compile "
            "them again. Set FA_CACHE_DIR to a directory that only you can write to.",
            RuntimeWarning,
            stacklevel=2,
        )
