"""Encode rows as a design matrix, and evaluate linear models on it.

The *design matrix* is float64. Its columns are the standardized numeric features, then the missing-value indicators,
then the one-hot columns of the categorical features. An *equation* is a coefficient for each of those columns,
followed by an intercept. An *expert* is a model that was fitted to one *region* of the table.
"""

import math
from typing import NamedTuple

import numpy as np

from daskforest.core.dtypes import Array
from daskforest.core.jit import inlined, kernel, signed, unsigned


class EncodingTables(NamedTuple):
    """The mapping from raw numeric values and categorical bin indices to the design matrix."""

    centers: Array  # float64[n_numeric]
    scale_factors: Array  # float64[n_numeric]
    missing_indicator_indices: Array  # int64: the numeric features that have a missing-value indicator
    categorical_features: Array  # int64[n_categorical]: column indices in `X_binned`
    one_hot_starts: Array  # int64: each categorical feature's offset in `one_hot_columns`
    one_hot_columns: Array  # int64: the design matrix column for each bin of each categorical feature, or -1


class LinearExpertBatch(NamedTuple):
    """The concatenated linear experts of a model. Each has an equation for each target, or each class that it saw."""

    expert_starts: Array  # int64[n_regions + 1]: each region's range of experts
    equation_starts: Array  # int64[n_experts + 1]: each expert's range of equations, empty if it is not linear
    coefficients: Array  # float64[n_equations, n_columns + 1]
    output_indices: Array  # int64[n_equations]: the target or class of each equation
    prediction_bounds: Array  # float64[n_experts, 2, n_outputs]: the lower and upper limits of a regression expert
    is_regression: bool


@kernel
def encode_features(
    raw_values: Array, X_binned: Array, rows: Array, tables: EncodingTables, limit: float, out: Array
) -> None:
    """Overwrite `out[len(rows), n_columns]` with the design matrix of the selected `rows`.

    A numeric value is standardized and clipped to ±`limit`. If it is not finite it counts as missing, and becomes 0.
    """
    centers, scale_factors, missing_indicator_indices, categorical_features, one_hot_starts, one_hot_columns = tables
    n_numeric = len(centers)
    for index in range(len(rows)):
        row = unsigned(rows[index])
        encoded_row = out[index]
        values = raw_values[row]
        for column in range(n_numeric):
            scaled = min(max((values[column] - centers[column]) * scale_factors[column], -limit), limit)
            encoded_row[column] = scaled if abs(values[column]) < np.inf else 0.0
        for column in range(n_numeric, len(encoded_row)):
            encoded_row[unsigned(column)] = 0.0
        for i in range(len(missing_indicator_indices)):
            is_finite = abs(values[missing_indicator_indices[i]]) < np.inf
            encoded_row[n_numeric + i] = not is_finite
        for i in range(len(categorical_features)):
            one_hot_column = one_hot_columns[one_hot_starts[i] + signed(X_binned[row, categorical_features[i]])]
            if one_hot_column >= 0:
                encoded_row[one_hot_column] = 1.0


@inlined
def _evaluate_equation(encoded_row: Array, coefficients: Array) -> float:
    result = coefficients[len(encoded_row)]  # the intercept
    for column in range(len(encoded_row)):
        result += encoded_row[column] * coefficients[column]
    return result


@kernel
def compute_linear_outputs(design_matrix: Array, coefficients: Array, out: Array) -> None:
    """Overwrite `out[n_rows, n_equations]` with the values of `coefficients[n_equations, n_columns + 1]`."""
    for row in range(len(design_matrix)):
        for equation in range(len(coefficients)):
            out[row, equation] = _evaluate_equation(design_matrix[row], coefficients[equation])


@inlined
def _add_expert_prediction(
    encoded_row: Array, experts: LinearExpertBatch, expert: int, weight: float, scores: Array, out: Array
) -> None:
    """Add `weight` times one expert's prediction to `out[n_outputs]`: clipped targets, or softmax probabilities."""
    first_equation = experts.equation_starts[expert]
    n_equations = experts.equation_starts[expert + 1] - first_equation
    max_score = -np.inf
    for i in range(n_equations):
        scores[i] = _evaluate_equation(encoded_row, experts.coefficients[first_equation + i])
        max_score = max(max_score, scores[i])
    exp_sum = 0.0
    for i in range(n_equations):
        if experts.is_regression:
            bounds = experts.prediction_bounds
            scores[i] = min(max(scores[i], bounds[expert, 0, i]), bounds[expert, 1, i])
        else:
            scores[i] = math.exp(scores[i] - max_score)
            exp_sum += scores[i]
    for i in range(n_equations):
        output = experts.output_indices[first_equation + i]
        out[output] += weight * (scores[i] if experts.is_regression else scores[i] / exp_sum)


@kernel
def accumulate_linear_predictions(
    design_matrix: Array, experts: LinearExpertBatch, regions: Array, weights: Array, scores: Array, out: Array
) -> None:
    """Add to `out[n_rows, n_outputs]` the weighted predictions of the linear experts of each row's regions.

    `regions` and `weights` have shape [n_rows, k]. A region's weight is divided equally among its experts.
    `scores` is scratch, float64[n_outputs].
    """
    for row in range(len(design_matrix)):
        for rank in range(regions.shape[1]):
            region = regions[row, rank]
            start, stop = experts.expert_starts[region], experts.expert_starts[region + 1]
            if weights[row, rank]:
                for expert in range(start, stop):
                    expert_weight = weights[row, rank] / (stop - start)
                    _add_expert_prediction(design_matrix[row], experts, expert, expert_weight, scores, out[row])
