from itertools import accumulate, pairwise

from hypothesis import given, settings
from hypothesis import strategies as st

from fa_sm90._toolkit.attention.workspace import OCTET_BYTES, OCTET_ROWS, QueryGradientSums


@settings(derandomize=True, database=None)
@given(st.lists(st.integers(0, 40), min_size=1, max_size=20))
def test_sequences_share_no_octet_and_waste_at_most_one_each(lengths):
    starts = [0, *accumulate(lengths)]
    octets = [QueryGradientSums.octet(start, number) for number, start in enumerate(starts)]
    for length, (first, following) in zip(lengths, pairwise(octets), strict=True):
        assert (following - first) * OCTET_ROWS >= length
    size = QueryGradientSums(64).size(heads=1, rows=starts[-1], sequences=len(lengths))
    assert size == octets[-1] * OCTET_BYTES
    assert size <= 4 * 64 * (starts[-1] + OCTET_ROWS * len(lengths))
