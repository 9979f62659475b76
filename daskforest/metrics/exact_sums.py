"""Sums of floats that are exact, and so do not depend on how the rows are divided among tasks.

An *exact sum* is a Python integer that counts units of `2**-EXACT_SUM_FRACTION_BITS`.
"""

import math

import numpy as np

from daskforest.core.dtypes import Array
from daskforest.kernels.common.validation import EXACT_SUM_DIGITS, EXACT_SUM_FRACTION_BITS, accumulate_exact_sums


def compute_exact_sums(values: Array, groups: Array, n_groups: int) -> Array:
    """Return object[n_groups] of exact sums, where float64 `values[i]` belongs to the group `groups[i]`."""
    digits = np.zeros((n_groups, EXACT_SUM_DIGITS), np.int64)
    accumulate_exact_sums(values, groups, digits)
    sums = [int.from_bytes(group_digits.data, "little", signed=True) for group_digits in digits.astype("<u4")]
    return np.array(sums, object)


def exact_sum_to_float(exact_sum: int) -> float:
    """Return the nearest float, or NaN if the sum is beyond the range of float64."""
    return divide_or_nan(exact_sum, 1 << EXACT_SUM_FRACTION_BITS)


def divide_or_nan(numerator: int, denominator: int) -> float:
    """Return the correctly rounded quotient, or NaN if it is undefined or overflows."""
    try:
        return numerator / denominator
    except (ZeroDivisionError, OverflowError):
        return math.nan
