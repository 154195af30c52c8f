"""Answering to FlashAttention's module names, in one process and only on request."""

from __future__ import annotations

import importlib
import importlib.util
import sys
from collections.abc import Iterator
from importlib import abc, metadata
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple


class _Release(NamedTuple):
    version: str
    modules: dict[str, tuple[str, ...]]  # each with those of ours whose `__all__` it holds


_RELEASES = {
    "flash-attn": _Release(
        "2.8.4",
        {
            "flash_attn": ("fa2",),
            "flash_attn.flash_attn_interface": ("fa2", "fa2_passes"),
            "flash_attn.bert_padding": ("padding",),
            "flash_attn.layers": (),
            "flash_attn.layers.rotary": ("rotary_layer",),
            "flash_attn.ops": (),
            "flash_attn.ops.triton": (),
            "flash_attn.ops.triton.rotary": ("rotary_layer",),
        },
    ),
    "flash-attn-3": _Release(
        "3.0.0",
        {
            "flash_attn_interface": ("fa3", "fa3_passes"),
            "flash_attn_3": (),
            "flash_attn_3.flash_attn_interface": ("fa3", "fa3_passes"),
        },
    ),
    "flash-attn-4": _Release(
        "4.0.0b43", {"flash_attn.cute": ("fa4",), "flash_attn.cute.interface": ("fa4",)}
    ),
}
_RELEASE_OF = {name: release for release in _RELEASES.values() for name in release.modules}
_TOP_LEVEL = [name for name in _RELEASE_OF if "." not in name]


def install(*, shadow: bool = False) -> None:
    """Make `import flash_attn` and `import flash_attn_interface` give this library's drop-ins.

    It holds for this process, and writes no file. Call it before importing libraries that look for
    FlashAttention, since they remember what they found. Calling it again does nothing.

    Args:
        shadow: Hides an installed FlashAttention, which is otherwise an error.
    """
    if not isinstance(shadow, bool):
        raise TypeError(f"shadow must be a bool, got {shadow!r}")
    if _finder in sys.meta_path:
        return
    for name in _TOP_LEVEL:
        if name in sys.modules:
            raise RuntimeError(
                f"{name} is already imported, and its users would keep it: "
                "call fa_core.compat.install() before that import"
            )
        if not shadow and (spec := importlib.util.find_spec(name)) is not None:
            place = spec.origin or ", ".join(spec.submodule_search_locations or ())
            raise RuntimeError(
                f"{name} is installed at {place}: "
                "call fa_core.compat.install(shadow=True) to hide it in this process"
            )
    sys.meta_path.insert(0, _finder)


class _AliasMetadata(metadata.Distribution):
    """transformers and diffusers trust a module only if a distribution claims it."""

    def __init__(self, name: str, release: _Release) -> None:
        self._texts = {
            "METADATA": f"Name: {name}\nVersion: {release.version}\nSummary: fa_core.compat\n",
            "top_level.txt": "\n".join({x.partition(".")[0] for x in release.modules}),
        }

    def read_text(self, filename: str) -> str | None:
        return self._texts.get(filename)

    def locate_file(self, path: Any) -> Path:
        return Path(__file__).parent / path


class _AliasFinder(metadata.DistributionFinder, abc.Loader):
    def find_spec(self, fullname: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if fullname not in _RELEASE_OF:
            return None
        is_package = any(name.startswith(f"{fullname}.") for name in _RELEASE_OF)
        return ModuleSpec(fullname, self, origin="fa_core.compat", is_package=is_package)

    def exec_module(self, module: ModuleType) -> None:
        release = _RELEASE_OF[module.__name__]
        vars(module)["__version__"] = release.version
        for source in release.modules[module.__name__]:
            ours = importlib.import_module(f"fa_core.compat.{source}")
            vars(module).update({name: getattr(ours, name) for name in ours.__all__})
        if module.__name__ == "flash_attn":  # the original's import binds this attribute too
            importlib.import_module("flash_attn.flash_attn_interface")

    def find_distributions(self, context: Any = None) -> Iterator[metadata.Distribution]:
        context = context or self.Context()
        if context.path is not sys.path:  # a search of some folder, where these are not
            return
        for name, release in _RELEASES.items():
            if context.name is None or context.name.lower().replace("_", "-") == name:
                yield _AliasMetadata(name, release)


_finder = _AliasFinder()
