"""Refusing the arguments that fa-linear could only ignore, though they change the result."""

from __future__ import annotations


def refuse(function: str, **arguments: object) -> None:
    """Raise for the first argument that is neither None nor False."""
    for name, value in arguments.items():
        if value is not None and value is not False:
            raise NotImplementedError(f"fa_linear.compat does not support {name} in {function}")
