"""Replacing a function of transformers with one that acts only for our name."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

NAME = "fa_core"

Method = Callable[..., Any]


def wrap(owner: Any, name: str, wrapper: Callable[[Method], Method]) -> None:
    stock = getattr(owner, name)
    if not hasattr(stock, "fa_core_stock"):
        method: Any = functools.wraps(stock)(wrapper(stock))
        method.fa_core_stock = stock
        setattr(owner, name, method)
