"""From FlashAttention's arguments to this library's options."""

from __future__ import annotations

from typing import Any

from fa_core.arguments import Window

Options = dict[str, Any]


def translate(
    softmax_scale: float | None,
    causal: bool,
    window_size: Window,
    softcap: float | None,
    deterministic: bool = False,
    num_splits: int = 0,
) -> Options:
    options = {
        "scale": softmax_scale,
        "causal": bool(causal),
        "window": window_size,
        "softcap": softcap if softcap is not None and softcap > 0 else None,
        "deterministic": bool(deterministic),
    }
    return {**options, "num_splits": num_splits} if num_splits > 0 else options


def refuse(**arguments: object) -> None:
    """Raise for an argument that is not None: to ignore it would change the result."""
    for name, value in arguments.items():
        if value is not None:
            raise NotImplementedError(
                f"{name} is not supported by fa_core: leave it at its default"
            )
