"""The refusals that are expected, so that a family which matches today cannot join them."""

ENTIRELY = """"""
PACKING = """"""


def is_expected(family, scenario):
    is_packing = scenario.startswith("packing")
    return family in ENTIRELY.split() or (is_packing and family in PACKING.split())
