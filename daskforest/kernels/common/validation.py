"""Row-wise kernels for validation: holdout selection, per-row losses, and exact sums.

An *exact sum* is a fixed-point integer that can represent any float64, so it does not depend on the order of its
terms. It counts units of `2**-EXACT_SUM_FRACTION_BITS` in EXACT_SUM_DIGITS digits of 32 bits. Each digit is stored in
an int64, the least significant first, and only the last digit can be negative.
"""

from daskforest.core.dtypes import Array
from daskforest.core.jit import kernel, signed, unsigned
from daskforest.kernels.common.criteria import compute_natural_log
from daskforest.kernels.common.hashing import draw_uniform_bits, mix_key
from daskforest.kernels.common.simd import float_to_bits

EXACT_SUM_DIGITS = 68
EXACT_SUM_FRACTION_BITS = 1075

_DIGIT_MASK = 2**32 - 1


@kernel
def accumulate_exact_sums(values: Array, groups: Array, digits: Array) -> None:
    """Add each float64 `values[i]` to the exact sum `digits[groups[i]]`.

    `digits` is int64[n_groups, EXACT_SUM_DIGITS]. Carries are propagated only at the end, so one call can add at most
    2**29 values.
    """
    for i in range(len(values)):
        bits = float_to_bits(values[i])
        group_digits = digits[unsigned(groups[i])]
        exponent = (bits >> 52) & 0x7FF
        sign = (bits >> 63) | 1
        mantissa = (bits & ((1 << 52) - 1)) | (signed(exponent > 0) << 52)  # a denormal has no implicit leading bit
        first_digit = unsigned(max(exponent, 1) >> 5)
        shift = max(exponent, 1) & 31
        low = (mantissa & _DIGIT_MASK) << shift
        high = (mantissa >> 32) << shift
        group_digits[first_digit] += sign * (low & _DIGIT_MASK)
        group_digits[first_digit + unsigned(1)] += sign * ((low >> 32) + (high & _DIGIT_MASK))
        group_digits[first_digit + unsigned(2)] += sign * (high >> 32)
    for group in range(len(digits)):
        for digit in range(EXACT_SUM_DIGITS - 1):
            digits[group, digit + 1] += digits[group, digit] >> 32
            digits[group, digit] &= _DIGIT_MASK


@kernel
def mark_correct_predictions(labels: Array, probabilities: Array, out: Array) -> None:
    """Write 1 for each row whose most probable class is its label, and otherwise 0. The first class wins a tie."""
    for row in range(len(labels)):
        row_probabilities = probabilities[row]
        predicted_label = 0
        max_probability = probabilities[row, 0]
        for label in range(1, len(row_probabilities)):
            predicted_label = label if row_probabilities[label] > max_probability else predicted_label
            max_probability = max(max_probability, row_probabilities[label])
        out[row] = predicted_label == labels[row]


@kernel
def compute_log_losses(labels: Array, probabilities: Array, epsilon: float, out: Array) -> None:
    """Write each row's log loss, with probabilities clipped to [epsilon, 1 - epsilon].

    The label -1 is a class that the model does not know, and has the probability 0 before clipping.
    """
    for row in range(len(labels)):
        probability = probabilities[row, labels[row]] if labels[row] >= 0 else 0.0
        out[row] = -compute_natural_log(min(max(probability, epsilon), 1.0 - epsilon))


@kernel
def mark_holdout_rows(
    key: int, numerator: int, denominator: int, strata: Array, stratum_row_counts: Array, out: Array
) -> None:
    """Mark the fraction `numerator / denominator` of each stratum as holdout rows, in boolean `out`.

    The first row of a stratum is never held out. Its other rows are divided into consecutive groups, and a hash selects
    one row of each group. The selected rows are the holdout rows or, for a fraction above 1/2, the training rows.

    `stratum_row_counts` has the number of earlier rows in each stratum, and is updated. A row whose stratum is -1 is
    neither counted nor held out.
    """
    selected_numerator = min(numerator, denominator - numerator)
    for row in range(len(strata)):
        stratum = strata[row]
        out[row] = False
        if stratum < 0:
            continue
        rank = stratum_row_counts[stratum] - 1
        stratum_row_counts[stratum] += 1
        group = rank * selected_numerator // denominator
        group_start = -(-group * denominator // selected_numerator)  # both divisions round up
        group_stop = -(-(group + 1) * denominator // selected_numerator)
        is_selected = rank == group_start + draw_uniform_bits(mix_key(key, stratum), group) % (group_stop - group_start)
        out[row] = rank >= 0 and is_selected == (selected_numerator == numerator)
