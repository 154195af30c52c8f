"""All of fa-core that backends and fa-linear may import. docs/backends.md is its manual.

Public are the names in `__all__`, here and in each submodule that has one. They grow by addition,
as `API_VERSION` counts.
"""

from fa_core.backend.call import (
    MASKING_BIAS,
    OPEN_SIDE,
    Call,
    Gradients,
    Results,
    capacity,
    is_modified,
    lse_dtype,
)
from fa_core.backend.compiler import Binary, Kernel, Launcher, Variant
from fa_core.backend.contract import (
    API_VERSION,
    ENTRY_POINT_GROUP,
    OLDEST_API_VERSION,
    Backend,
    BoundForward,
    Plan,
    Problem,
)
from fa_core.backend.device import Device

__all__ = [
    "API_VERSION",
    "ENTRY_POINT_GROUP",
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
    "Problem",
    "Results",
    "Variant",
    "capacity",
    "is_modified",
    "lse_dtype",
]
