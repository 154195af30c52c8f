"""Telling `FlopCounterMode` what an op costs."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from fa_core.backend.schemas import arguments_by_name

__all__ = ["Shapes", "register"]

Shapes = dict[str, Any]  # an op's arguments by name, with a shape in place of each tensor


def register(op: Any, formula: Callable[[Shapes], int]) -> None:
    # Not before: loading it imports the formulas, which need this function.
    from torch.utils.flop_counter import register_flop_formula

    def count(*args: Any, **kwargs: Any) -> int:
        return formula(arguments_by_name(op.default, args, kwargs))

    register_flop_formula(op)(count)
