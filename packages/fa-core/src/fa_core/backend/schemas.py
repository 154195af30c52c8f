"""Reading an op's arguments by its schema."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any


def arguments_by_name(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
    """In the schema's order, with the defaults that PyTorch's dispatcher leaves out."""
    defaults = {argument.name: argument.default_value for argument in op._schema.arguments}
    return defaults | dict(zip(defaults, args, strict=False)) | kwargs
