"""How benchmarks/count_sm100.py reads machine code."""

import sys
from pathlib import Path

import pytest

sys.path.insert(0, str(Path(__file__).parents[2] / "benchmarks"))

from count_sm100 import MMA, SOFTMAX, Role, count_step

KERNEL = """
    UMOV UR9, 0x8200490
.L_products:
    SYNCS.PHASECHK.TRANS64.TRYWAIT P0, [UR4], R2
    @!P0 BRA `(.L_retry)
.L_ready:
    BRA.U UP0, `(.L_no_product)
    UTCHMMA gdesc[UR6], gdesc[UR10], tmem[UR5], tmem[UR8], idesc[UR9], UPT
.L_no_product:
    BRA.U UP1, `(.L_products)
.L_softmax:
    LDTM.16dp256bit.x1 R4, tmem[UR5]
    @P1 BRA `(.L_unmasked)
    FSEL R4, R4, -INF , P2
    FSEL R5, R5, -INF , P3
.L_unmasked:
    @P4 FMUL R4, R4, R3
    MUFU.EX2 R4, R4
    @P5 BRA `(.L_softmax)
    EXIT
.L_retry:
    NANOSLEEP.SYNCS 0x989680
    BRA `(.L_ready)
"""
LINES = (x if x.startswith(".L") else f"/*0000*/ {x} ;" for x in KERNEL.strip("\n").splitlines())
LISTING = "\n".join([".text.kernel:", *LINES])
ROLES = [Role("softmax", SOFTMAX, 8), Role("MMA", MMA, 2)]


def test_a_step_skips_the_mask_but_not_a_product_or_a_predicated_instruction():
    step = count_step(LISTING, ROLES, expected_cycles=128)
    assert step.instructions == {"softmax": 8 * 5, "MMA": 2 * 5}
    assert step.exponential_cycles == 8 * 32 / 16
    assert step.tensor_cycles == 2 * 128 * 128 * 16 / 4096


def test_a_count_that_misses_products_is_refused():
    with pytest.raises(SystemExit, match="the products take 192 cycles"):
        count_step(LISTING, ROLES, expected_cycles=192)
