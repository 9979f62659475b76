"""Exact sums equal the sums of the same values as rational numbers."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from daskforest.kernels.common.validation import EXACT_SUM_FRACTION_BITS
from daskforest.metrics.exact_sums import compute_exact_sums


@given(st.lists(st.tuples(st.floats(allow_nan=False, allow_infinity=False), st.integers(0, 2)), min_size=1))
def test_sums_are_exact(pairs):
    expected = [0, 0, 0]
    for value, group in pairs:
        numerator, denominator = value.as_integer_ratio()
        expected[group] += (numerator << EXACT_SUM_FRACTION_BITS) // denominator
    values, groups = map(np.array, zip(*pairs, strict=True))
    assert compute_exact_sums(values, groups, 3).tolist() == expected
