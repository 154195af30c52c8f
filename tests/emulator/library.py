"""Builds the interpreter in `native`, and links a kernel's own launcher against it."""

import ctypes
import functools
import hashlib
import re
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
import tvm_ffi
from filelock import FileLock

SOURCES = Path(__file__).with_name("native")
BUILT = Path(__file__).parents[2] / ".nox" / "emulator"
_TORCH = Path(torch.__file__).parent
_FFI = tvm_ffi.libinfo.find_libtvm_ffi()
_COMPILE = ("g++", "-std=c++20", "-O3", "-march=native", "-fPIC", "-fno-strict-aliasing", "-c")
_CUDA = 2  # DLPack's number for it

_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class Fault(RuntimeError):
    """A kernel did what a GPU would answer with an error, a hang or undefined results."""


def _made(target, make):
    target.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{target}.lock"):
        if not target.exists():
            make(unfinished := target.with_suffix(".part"))
            unfinished.rename(target)
    return target


def _digest(*contents):
    return hashlib.sha256(repr(contents).encode()).hexdigest()[:16]


def _object(source):
    texts = [x.read_text() for x in (source, *sorted(SOURCES.glob("*.h")))]
    target = BUILT / f"{source.stem}-{_digest(texts, torch.__version__)}.o"
    command = (*_COMPILE, f"-I{_TORCH / 'include'}", source, "-o")
    return _made(target, lambda path: subprocess.run([*command, path], check=True))


@functools.cache
def interpreter():
    with ThreadPoolExecutor() as pool:
        objects = list(pool.map(_object, sorted(SOURCES.glob("*.cpp"))))
    command = ("g++", "-shared", *objects, _TORCH / "lib" / "libc10.so", _FFI, "-o")
    target = BUILT / f"interpreter-{_digest(objects)}.so"
    _made(target, lambda path: subprocess.run([*command, path], check=True))
    library = ctypes.CDLL(str(target), ctypes.RTLD_GLOBAL)
    library.install_allocator()
    return library


def _link(kernel, target):
    binary = kernel._build()
    target.with_suffix(".ptx").write_text(binary.ptx)
    (code := target.with_suffix(".o")).write_bytes(binary.object_code)
    wrapped = re.findall(r"__wrap_(\w+)", (SOURCES / "runtime.cpp").read_text())
    options = (*(f"-Wl,--wrap={name}" for name in wrapped), "-Wl,-Bsymbolic,-z,noexecstack")
    subprocess.run(["g++", "-shared", code, _FFI, *options, "-o", target], check=True)
    code.unlink()


def _as_on_a_gpu(argument):
    if not isinstance(argument, torch.Tensor):
        return argument
    capsule = torch.utils.dlpack.to_dlpack(argument.detach())
    ctypes.c_int32.from_address(_capsule_pointer(capsule, b"dltensor") + 8).value = _CUDA
    return tvm_ffi.from_dlpack(capsule)


def launcher(kernel):
    """It takes CPU tensors, and returns when the kernel has ended."""
    library = interpreter()
    cached = kernel._entry().path
    path = cached.parent / "emulated" / f"{cached.stem}.so"
    _made(path, functools.partial(_link, kernel))
    ptx, function = path.with_suffix(".ptx").read_bytes(), tvm_ffi.load_module(str(path))["launch"]

    def launch(*arguments):
        library.offer_ptx(ptx)
        try:
            function(*map(_as_on_a_gpu, arguments))
        except RuntimeError as error:
            raise Fault(f"{kernel.name}: {error}") from None

    return launch
