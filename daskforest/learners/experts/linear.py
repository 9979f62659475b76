"""Linear experts: fit one as a ridge or logistic regression, and predict with many in one kernel call.

An *equation* is a coefficient for each column of the design matrix, followed by an intercept. An expert has one for
each target, or for each class among its rows. The class scores are converted to probabilities by a softmax.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from daskforest.core.dtypes import Array
from daskforest.engine.weighting import compute_reference_weight
from daskforest.kernels.experts.linear import LinearExpertBatch, accumulate_linear_predictions
from daskforest.learners.experts.feature_encoder import FeatureEncoder
from daskforest.learners.experts.params import LinearExpertParams
from daskforest.store.blocks import RawBlock

MAX_NEWTON_COEFFICIENTS = 300  # up to this size, a few Newton iterations are faster than many of L-BFGS

_MAX_SOLVER_ITERATIONS = 200
_MIN_COLUMN_RANGE = 1e-9  # within a region, in standard deviations of the table: less may be rounding error
_BINARY_VARIANCE_TOLERANCE = 0.999


class LinearEquations(NamedTuple):
    """Everything that the predictions of one linear expert depend on."""

    coefficients: Array  # float64[n_equations, n_columns + 1]
    output_indices: Array  # int64[n_equations]
    prediction_bounds: Array  # float64[2, n_outputs]


def fit_linear_expert(
    params: LinearExpertParams, encoder: FeatureEncoder, rows: RawBlock, column_indices: Array, n_equations: int
) -> Array | None:
    """Return float64[n_equations, n_columns + 1], or None if all of `column_indices` are constant in `rows`.

    The coefficients of constant columns, and of those outside `column_indices`, are 0.
    """
    from sklearn import config_context
    from sklearn.linear_model import LogisticRegression, Ridge

    design_matrix = encoder.encode_rows(rows)
    weights = normalize_weights(rows)
    minimums = design_matrix.min(axis=0)
    maximums = design_matrix.max(axis=0)
    column_indices = column_indices[(maximums - minimums)[column_indices] > _MIN_COLUMN_RANGE]
    if not len(column_indices):
        return None
    if len(column_indices) < encoder.n_columns:
        design_matrix = design_matrix.take(column_indices, axis=1)
    means, scales = _standardize_columns(design_matrix, weights, minimums[column_indices], maximums[column_indices])

    if encoder.is_regression:
        model = Ridge(params.alpha, solver="cholesky", copy_X=False)
    else:
        n_coefficients = len(column_indices) * (n_equations - 1)
        solver = "newton-cholesky" if n_coefficients <= MAX_NEWTON_COEFFICIENTS else "lbfgs"
        model = LogisticRegression(C=1 / params.alpha, solver=solver, max_iter=_MAX_SOLVER_ITERATIONS)
    with config_context(assume_finite=True, skip_parameter_validation=True):
        model.fit(design_matrix, rows.target, weights)

    # Undo the standardization. For two classes scikit-learn fits one equation, and the first class keeps a score of 0.
    coefficients = np.zeros((n_equations, encoder.n_columns + 1))
    fitted_equations = coefficients[-np.size(model.intercept_) :]
    fitted_equations[:, column_indices] = model.coef_ / scales
    fitted_equations[:, -1] = model.intercept_ - model.coef_ @ (means / scales)
    return coefficients


def normalize_weights(rows: RawBlock) -> Array | None:
    """Return a copy of the weights, scaled so that an estimator's penalty is as strong as with unit weights."""
    if not len(rows.weights):
        return None
    mean_weight = float(rows.weights.mean())
    if (rows.weights % 1).any():
        return rows.weights / mean_weight
    return rows.weights / compute_reference_weight(mean_weight, has_integer_weights=True)


def _standardize_columns(
    design_matrix: Array, weights: Array | None, minimums: Array, maximums: Array
) -> tuple[Array, Array]:
    """Center and scale the columns in place, and return their means and scales.

    Otherwise the penalty would shrink the coefficients of a narrow region too much. A binary column is scaled to a
    range of 1 instead of a variance of 1, so that the coefficient of a rare category is still regularized.
    """
    n_rows = len(design_matrix)
    row_fractions = np.full(n_rows, 1 / n_rows) if weights is None else weights / weights.sum()
    means = row_fractions @ design_matrix
    design_matrix -= means
    variances = np.einsum("i,ij,ij->j", row_fractions, design_matrix, design_matrix)
    # (maximum - mean) * (mean - minimum) is an upper bound of the variance, which only a binary column reaches.
    is_binary = variances >= _BINARY_VARIANCE_TOLERANCE * (maximums - means) * (means - minimums)
    scales = np.where(is_binary, maximums - minimums, np.sqrt(variances))
    design_matrix /= scales
    return means, scales


def build_linear_expert_batch(
    experts: Sequence[LinearEquations], expert_starts: Array, encoder: FeatureEncoder
) -> LinearExpertBatch:
    """Concatenate the equations of `experts`. `expert_starts[n_regions + 1]` delimits the experts of each region."""
    return LinearExpertBatch(
        expert_starts=np.array(expert_starts),
        equation_starts=np.cumsum([0, *(len(expert.output_indices) for expert in experts)], dtype=np.int64),
        coefficients=np.concatenate([expert.coefficients for expert in experts]),
        output_indices=np.concatenate([expert.output_indices for expert in experts]),
        prediction_bounds=np.array([expert.prediction_bounds for expert in experts]),
        is_regression=encoder.is_regression,
    )


def add_linear_predictions(
    experts: LinearExpertBatch,
    encoder: FeatureEncoder,
    block: RawBlock,
    region_indices: Array,
    weights: Array,
    out: Array,
) -> None:
    """Add to `out[n_rows, n_outputs]` the predictions of `region_indices[n_rows, k]`, times `weights[n_rows, k]`."""
    scores = np.empty(out.shape[1])
    for rows in encoder.iter_row_slices(block.n_rows):
        design_matrix = encoder.encode_rows(block.slice_rows(rows.start, rows.stop))
        accumulate_linear_predictions(design_matrix, experts, region_indices[rows], weights[rows], scores, out[rows])
