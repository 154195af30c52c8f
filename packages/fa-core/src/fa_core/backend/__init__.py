"""All of fa-core that backends and fa-linear may import. docs/backends.md is its manual.

Public are the names in `__all__`, here and in each submodule that has one. They grow by addition,
as `API_VERSION` counts.
"""

from fa_core.backend.ahead import compile_ahead, load_together
from fa_core.backend.call import (
    FP8,
    MASKING_BIAS,
    OPEN_SIDE,
    Call,
    Gradients,
    Results,
    capacity,
    is_modified,
    lse_dtype,
    out_dtype,
)
from fa_core.backend.compiler import Binary, Kernel, Launcher, Variant
from fa_core.backend.contract import (
    API_VERSION,
    ENTRY_POINT_GROUP,
    OLDEST_API_VERSION,
    Backend,
    BoundForward,
    Plan,
    PreparedBackward,
    PreparedForward,
    Problem,
)
from fa_core.backend.device import Device
from fa_core.backend.rotary import Rotary

__all__ = [
    "API_VERSION",
    "ENTRY_POINT_GROUP",
    "FP8",
    "MASKING_BIAS",
    "OLDEST_API_VERSION",
    "OPEN_SIDE",
    "Backend",
    "Binary",
    "BoundForward",
    "Call",
    "Device",
    "Gradients",
    "Kernel",
    "Launcher",
    "Plan",
    "PreparedBackward",
    "PreparedForward",
    "Problem",
    "Results",
    "Rotary",
    "Variant",
    "capacity",
    "compile_ahead",
    "is_modified",
    "load_together",
    "lse_dtype",
    "out_dtype",
]
