"""The `torch.library` ops, which all take the fields of one `Call`."""

from fa_core.backend import import_hook
from fa_core.ops import legacy as legacy
from fa_core.ops.attention import attend, attend_rotated, make_and_attend

__all__ = ["attend", "attend_rotated", "make_and_attend"]

import_hook.import_after(import_hook.DTENSOR, "fa_core.ops.dtensor_rules")
import_hook.import_after(import_hook.FLOP_COUNTER, "fa_core.ops.flops")
