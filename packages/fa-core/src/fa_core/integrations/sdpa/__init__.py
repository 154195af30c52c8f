"""Runs `scaled_dot_product_attention` on our kernels. docs/sdpa.md is its manual.

The hook is a kernel of the aten op. So it serves every caller, comes after autocast, and comes
before PyTorch's choice among its own kernels.
"""

from __future__ import annotations

from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor
from torch._C import DispatchKey

from fa_core.dispatch import registry
from fa_core.integrations.sdpa import acceptance, translation
from fa_core.integrations.sdpa.arguments import SdpaArguments
from fa_core.version import __version__

__all__ = ["register", "unregister"]

_SDPA = torch.ops.aten.scaled_dot_product_attention.default
_COMPOSITE = DispatchKey.CompositeImplicitAutograd
_DEVICE_TYPE = "cuda"

_undo: ExitStack | None = None


def register() -> None:
    """Send the process's SDPA calls on CUDA to our kernels. Those they decline go to PyTorch.

    What `torch.compile` has compiled so far is traced again. A second call does nothing.
    """
    global _undo
    if _undo is not None:
        return
    with ExitStack() as undo:
        undo.callback(torch.compiler.reset)
        undo.callback(acceptance.is_served.cache_clear)
        _override(undo)
        _tag_compiled_graphs(undo)
        torch.compiler.reset()
        _undo = undo.pop_all()


def unregister() -> None:
    """Give SDPA back to PyTorch, in compiled functions too. Does nothing unless registered."""
    global _undo
    if _undo is not None:
        _undo.close()
        _undo = None


def _attend(*args: Any, **kwargs: Any) -> Tensor:
    arguments = SdpaArguments(*args, **kwargs)
    if arguments.query.device.type == _DEVICE_TYPE and acceptance.accepts(arguments):
        return translation.attend(arguments)
    return _SDPA._op_dk(_COMPOSITE, *args, **kwargs)


def _override(undo: ExitStack) -> None:
    kernel = torch.compiler.disable(_attend)  # Dynamo would take it for a frame of the user's
    library = torch.library.Library("aten", "IMPL")
    undo.callback(library._destroy)
    library.impl(_SDPA, kernel, f"Autograd{_DEVICE_TYPE.upper()}")
    library.impl(_SDPA, kernel, _DEVICE_TYPE.upper())  # inference mode skips autograd's key
    # Tracing in inference mode reaches neither, and asks for the op's decomposition.
    _SDPA.py_impl(_COMPOSITE)(kernel)
    undo.callback(_SDPA._dispatch_cache.clear)
    undo.callback(_SDPA.py_kernels.pop, _COMPOSITE)


def _tag_compiled_graphs(undo: ExitStack) -> None:
    """The compiler's disk cache keys a graph while it still says SDPA, whoever will run that."""
    config: Any = torch.compiler.config
    backends = sorted(
        (name, entry.dist and entry.dist.version) for name, entry in registry.entry_points().items()
    )
    # An assignment to the option would hold in this thread only, and the hook holds in all.
    option = config._config["cache_key_tag"]
    undo.callback(setattr, option, "env_value_force", option.env_value_force)
    option.env_value_force = f"{config.cache_key_tag} fa_core {__version__} sdpa {backends}"
