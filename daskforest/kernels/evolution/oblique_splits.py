"""Fit oblique splits (see `genome`) to a split sample (see `split_sample`).

A split is built in three stages. `fit_direction` finds a *direction*: coefficients for the standardized values of the
numeric features in `term_indices`. `write_terms` converts it to short decimal coefficients for the raw values.
`fit_threshold` then chooses the threshold. `raw_values` is float64[n_numeric_features, n_sample_rows].
"""

import numpy as np

from daskforest.core.dtypes import MISSING_BIN, MISSING_RIGHT, PAYLOAD_SHIFT, Array
from daskforest.core.jit import inlined, noinline, signed, unsigned
from daskforest.kernels.common.intrinsics import bits_to_float
from daskforest.kernels.common.simd import float_to_bits
from daskforest.kernels.evolution.genome import OBLIQUE, PAYLOAD, PAYLOAD_LENGTH, RULE, THRESHOLD, set_split
from daskforest.kernels.evolution.split_sample import N_PROJECTION_BINS, EvolutionFeatureInfo
from daskforest.kernels.evolution.univariate_splits import (
    SplitProposalScore,
    accumulate_signed_weight,
    create_invalid_score,
    find_best_threshold,
)

_MAX_STANDARD_SCORE = 16.0  # outliers are clipped to this many scales from the center
_RIDGE_PENALTY = 1e-7  # relative to the total weight of the rows
_MAX_EXACT_POWER_OF_TEN = 1e22  # the largest that a float64 represents exactly
_MAX_ROUNDING_UNIT = 1e300  # keeps the next power of ten finite
_MAX_GRID_POINTS_PER_SCALE = 1e5  # on a finer grid, almost no projection equals the threshold
_MIN_GRID_DISTANCE = 0.04  # as a fraction of the grid spacing; exceeds the rounding error of float32 values
_HISTOGRAM_HALF_WIDTH = 3.0  # in mean absolute deviations of the projections


@inlined
def standardize_value(raw_values: Array, numeric_index: int, row: int, feature_info: EvolutionFeatureInfo) -> float:
    """Return one value, centered, scaled and clipped. NaN stays NaN."""
    deviation = raw_values[unsigned(numeric_index), unsigned(row)] - feature_info.centers[numeric_index]
    value = deviation / feature_info.scales[numeric_index]
    if value > _MAX_STANDARD_SCORE:
        return _MAX_STANDARD_SCORE
    return -_MAX_STANDARD_SCORE if value < -_MAX_STANDARD_SCORE else value


@noinline
def fit_direction(
    term_indices: Array,
    raw_values: Array,
    feature_info: EvolutionFeatureInfo,
    rows: Array,
    signed_weights: Array,
    normal_equations: Array,
    direction: Array,
) -> None:
    """Write `direction` by weighted ridge regression of each row's side, -1 for left and 1 for right.

    For rows near a class boundary, the result is the boundary's normal. Rows with a missing value are skipped.
    `normal_equations` is overwritten.
    """
    n_unknowns = len(term_indices) + 1  # the first is the intercept
    values = normal_equations[0, : n_unknowns + 1]  # for one row: 1, the standardized values, and the side
    system = normal_equations[1 : n_unknowns + 1]  # the augmented matrix; symmetric, so only the upper half is used
    system[:, : n_unknowns + 1] = 0.0
    for index in range(len(rows)):
        value_sum = 0.0
        weight = abs(signed_weights[index])
        for term in range(len(term_indices)):
            values[term + 1] = standardize_value(raw_values, term_indices[term], rows[index], feature_info)
            value_sum += values[term + 1]
        values[0] = 1.0
        values[n_unknowns] = -1.0 if signed_weights[index] > 0 else 1.0
        if np.isnan(value_sum):
            continue
        for i in range(n_unknowns):
            factor = weight * values[i]
            equation = system[i]
            for j in range(i, n_unknowns + 1):
                equation[unsigned(j)] += factor * values[unsigned(j)]

    ridge = _RIDGE_PENALTY * system[0, 0]
    for pivot in range(n_unknowns):  # Gaussian elimination
        system[pivot, pivot] += ridge
        for i in range(pivot + 1, n_unknowns):
            factor = system[pivot, i] / system[pivot, pivot]
            for j in range(i, n_unknowns + 1):
                system[i, j] -= factor * system[pivot, j]
    for i in range(n_unknowns - 1, 0, -1):  # back substitution, without the intercept
        remainder = system[i, n_unknowns]
        for j in range(i + 1, n_unknowns):
            remainder -= system[i, j] * direction[j - 1]
        direction[i - 1] = remainder / system[i, i]


@inlined
def _find_largest_term(direction: Array) -> int:
    largest = 0
    for term in range(len(direction)):
        largest = term if abs(direction[term]) > abs(direction[largest]) else largest
    return largest


@inlined
def drop_weak_terms(term_indices: Array, direction: Array, min_fraction: float, min_terms: int) -> int:
    """Remove the terms whose magnitude is below `min_fraction` of the largest, smallest first, down to `min_terms`.

    Both arrays are compacted in place. Return the number of remaining terms.
    """
    n_terms = len(term_indices)
    min_magnitude = min_fraction * abs(direction[_find_largest_term(direction)])
    while n_terms > min_terms:
        smallest = 0
        for term in range(n_terms):
            smallest = term if abs(direction[term]) < abs(direction[smallest]) else smallest
        if not abs(direction[smallest]) < min_magnitude:  # also stops on NaN
            break
        n_terms -= 1
        for term in range(smallest, n_terms):
            term_indices[term] = term_indices[term + 1]
            direction[term] = direction[term + 1]
    return n_terms


@inlined
def add_term(term_indices: Array, n_terms: int, numeric_index: int) -> int:
    """Insert `numeric_index` into the sorted `term_indices[:n_terms]`, and return the new number of terms.

    Nothing is inserted if the index is already present or the array is full.
    """
    position = 0
    while position < n_terms and term_indices[position] < numeric_index:
        position += 1
    if n_terms == len(term_indices) or (position < n_terms and term_indices[position] == numeric_index):
        return n_terms
    for term in range(n_terms, position, -1):
        term_indices[term] = term_indices[term - 1]
    term_indices[position] = numeric_index
    return n_terms + 1


@noinline
def _round_to_short_decimal(value: float, tolerance: float) -> float:
    """Round to a multiple of the largest power of ten that is at most `tolerance`.

    The result is the float64 that its decimal digits parse to, so printed rules reproduce it.
    """
    power = 1.0
    while 1.0 / power > tolerance:
        power *= 10.0
    if power > 1.0:
        return np.rint(value * power) / power
    while 10.0 * power <= min(tolerance, _MAX_ROUNDING_UNIT):
        power *= 10.0
    return np.rint(value / power) * power


@noinline
def write_terms(
    term_indices: Array, direction: Array, feature_info: EvolutionFeatureInfo, precision: float, out: Array
) -> bool:
    """Write `direction` to the node `out` as an oblique split; return whether all coefficients are finite and nonzero.

    The largest term gets the coefficient 1 or -1, and the first coefficient is positive. Rounding changes each
    standardized coefficient by at most `precision` times the largest.
    """
    scales = feature_info.scales
    largest = _find_largest_term(direction)
    sign = 1.0 if direction[0] > 0 else -1.0
    normalizer = scales[term_indices[largest]] / abs(direction[largest]) * sign
    set_split(out, OBLIQUE, 0)
    out[PAYLOAD_LENGTH] = 2 * len(term_indices)
    is_valid = True
    for term in range(len(term_indices)):
        tolerance = precision * scales[term_indices[largest]] / scales[term_indices[term]]
        exact_coefficient = direction[term] * normalizer / scales[term_indices[term]]
        coefficient = _round_to_short_decimal(exact_coefficient, min(tolerance, abs(exact_coefficient)))
        out[PAYLOAD + 2 * term] = term_indices[term]
        out[PAYLOAD + 2 * term + 1] = float_to_bits(coefficient)
        is_valid &= 0 < abs(coefficient) < np.inf
    return is_valid


@inlined
def read_terms(node: Array, feature_info: EvolutionFeatureInfo, term_indices: Array, direction: Array) -> int:
    """Write the node's oblique split to `term_indices` and `direction`, and return the number of terms."""
    for term in range(node[PAYLOAD_LENGTH] // 2):
        term_indices[term] = node[PAYLOAD + 2 * term]
        direction[term] = bits_to_float(node[PAYLOAD + 2 * term + 1]) * feature_info.scales[term_indices[term]]
    return node[PAYLOAD_LENGTH] // 2


@inlined
def estimate_projection_center_and_scale(node: Array, feature_info: EvolutionFeatureInfo) -> tuple[float, float]:
    """Estimate the center and standard deviation of the node's projections, assuming independent features."""
    center = variance = 0.0
    for column in range(PAYLOAD, PAYLOAD + node[PAYLOAD_LENGTH], 2):
        numeric_index = node[column]
        coefficient = bits_to_float(node[column + 1])
        center += coefficient * feature_info.centers[numeric_index]
        term_scale = coefficient * feature_info.scales[numeric_index]
        variance += term_scale * term_scale
    return center, np.sqrt(variance)


@inlined
def _move_threshold_off_grid(
    rounded_threshold: float, exact_threshold: float, scale: float, node: Array, feature_info: EvolutionFeatureInfo
) -> float:
    """Return `rounded_threshold` or, if it is on the grid of possible projections, the adjacent midpoint.

    Projections of short decimals lie on a grid. With a threshold on a grid point, rounding errors would decide the
    side of all the rows at that point.
    """
    grid_density = 1.0  # grid points per unit
    for column in range(PAYLOAD, PAYLOAD + node[PAYLOAD_LENGTH], 2):
        coefficient = bits_to_float(node[column + 1])
        power = 1.0
        while power < _MAX_EXACT_POWER_OF_TEN and np.rint(coefficient * power) / power != coefficient:
            power *= 10.0
        grid_density = max(grid_density, power * feature_info.decimal_multipliers[node[column]])
    grid_point = np.rint(rounded_threshold * grid_density)
    grid_distance = abs(rounded_threshold * grid_density - grid_point)
    if grid_density * scale > _MAX_GRID_POINTS_PER_SCALE or grid_distance > _MIN_GRID_DISTANCE:
        return rounded_threshold
    offset = 0.5 if exact_threshold * grid_density >= grid_point else -0.5
    return (grid_point + offset) / grid_density


@noinline
def fit_threshold(
    node: Array,
    raw_values: Array,
    feature_info: EvolutionFeatureInfo,
    rows: Array,
    signed_weights: Array,
    use_gini: bool,
    projections: Array,
    histogram: Array,
) -> SplitProposalScore:
    """Write the best threshold and missing-value side to a `node` that has its terms, and return the score.

    The candidates are equal-width bins around the mean projection. `projections` and `histogram` are overwritten.
    """
    projections = projections[: len(rows)]
    histogram = histogram[:N_PROJECTION_BINS]
    center, scale = estimate_projection_center_and_scale(node, feature_info)
    projections[:] = 0.0
    histogram[:] = 0.0
    for column in range(PAYLOAD, PAYLOAD + node[PAYLOAD_LENGTH], 2):
        feature_values = raw_values[node[column]]
        coefficient = bits_to_float(node[column + 1])
        for index in range(len(rows)):
            projections[index] += coefficient * feature_values[unsigned(rows[index])]

    mean = 0.0
    n_non_missing = 0
    for index in range(len(rows)):
        if not np.isnan(projections[index]):
            centered = projections[index] - center
            projections[index] = min(max(centered, -_MAX_STANDARD_SCORE * scale), _MAX_STANDARD_SCORE * scale)
            mean += projections[index]
            n_non_missing += 1
    mean /= n_non_missing
    deviation_sum = 0.0
    for index in range(len(rows)):
        deviation_sum += 0.0 if np.isnan(projections[index]) else abs(projections[index] - mean)

    bin_width = 2 * _HISTOGRAM_HALF_WIDTH * deviation_sum / n_non_missing / (N_PROJECTION_BINS - 2)
    lowest_edge = mean - bin_width * (N_PROJECTION_BINS // 2)
    bins_per_unit = 1.0 / bin_width
    if not 0 < bins_per_unit < np.inf:
        return create_invalid_score()
    for index in range(len(rows)):
        position = (projections[index] - lowest_edge) * bins_per_unit
        bin_index = MISSING_BIN if np.isnan(position) else signed(min(max(position, 1.0), N_PROJECTION_BINS - 1.0))
        accumulate_signed_weight(histogram, bin_index, signed_weights[index])

    proposal, rule = find_best_threshold(histogram, use_gini)
    exact_threshold = center + lowest_edge + bin_width * ((rule >> PAYLOAD_SHIFT) + 1)
    rounded_threshold = _round_to_short_decimal(exact_threshold, bin_width)
    threshold = _move_threshold_off_grid(rounded_threshold, exact_threshold, scale, node, feature_info)
    node[RULE] = rule & MISSING_RIGHT
    node[THRESHOLD] = float_to_bits(threshold + 0.0)  # the addition turns -0.0 into 0.0
    return proposal if abs(threshold) < np.inf else create_invalid_score()
