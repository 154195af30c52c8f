"""Run-time branches for plain functions, which the DSL traces without rewriting their `if`."""

from collections.abc import Callable
from functools import partial

from cutlass import Boolean, Int64, cute


@cute.jit
def only_if(condition: Boolean, action: Callable[[], None]) -> None:
    if condition:
        action()


def if_present(address: Int64, action: Callable[[Int64], None]) -> None:
    only_if(address != 0, partial(action, address))
