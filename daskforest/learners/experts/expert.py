"""One fitted expert. Its *outputs* are the targets of a regression, or the classes of a classification."""

from typing import NamedTuple

import numpy as np

from daskforest.core.dtypes import Array
from daskforest.learners.experts.external_estimators import ExternalEstimator
from daskforest.learners.experts.feature_encoder import FeatureEncoder
from daskforest.learners.experts.linear import LinearEquations, add_linear_predictions, build_linear_expert_batch
from daskforest.model.tree_ensemble import TreeEnsemble
from daskforest.store.blocks import RawBlock

CONSTANT_EXPERT_INDEX = -1  # the `candidate_index` of an expert that predicts its mean

# The array is a linear expert's coefficients, float64[len(output_indices), n_columns + 1]. None is a constant expert.
ExpertModel = Array | TreeEnsemble | ExternalEstimator | None


class Expert(NamedTuple):
    """The model of one bucket of rows, with the statistics of those rows."""

    n_rows: int
    mean: Array  # float64[n_outputs]: the mean of each target, or the fraction of each class
    # float64[2, n_outputs]: the limits of a linear regression, which could otherwise extrapolate far for an outlier
    prediction_bounds: Array
    output_indices: Array  # int64: all targets, or the classes that occur in its rows
    column_indices: Array  # int64: the columns of the design matrix that were not dropped as collinear
    cv_losses: Array  # float64[n_candidates]: the cross-validated loss of each candidate, or NaN
    candidate_index: int = CONSTANT_EXPERT_INDEX
    model: ExpertModel = None
    model_bytes: int = 0

    @property
    def n_bytes(self) -> int:
        """The memory size of the model and the statistics."""
        arrays = (self.mean, self.prediction_bounds, self.output_indices, self.column_indices, self.cv_losses)
        return self.model_bytes + sum(array.nbytes for array in arrays)

    @property
    def is_linear(self) -> bool:
        """A constant expert counts as linear, with only an intercept."""
        return self.model is None or isinstance(self.model, np.ndarray)

    def get_linear_equations(self, encoder: FeatureEncoder) -> LinearEquations:
        """Return the expert's equations, of which there are 0 unless it `is_linear`."""
        if isinstance(self.model, np.ndarray):
            return LinearEquations(self.model, self.output_indices, self.prediction_bounds)
        output_indices = self.output_indices if self.model is None else self.output_indices[:0]
        means = self.mean[output_indices]
        coefficients = np.zeros((len(output_indices), encoder.n_columns + 1))
        coefficients[:, -1] = means if encoder.is_regression else np.log(means)  # the softmax inverts the logarithm
        return LinearEquations(coefficients, output_indices, self.prediction_bounds)

    def predict(self, encoder: FeatureEncoder, block: RawBlock, row_indices: Array | None = None) -> Array:
        """Return float64[n_rows, n_outputs], for `row_indices` of `block` or for all of its rows."""
        if row_indices is None:
            row_indices = np.arange(block.n_rows)
        n_rows = len(row_indices)
        if self.model is None:
            return np.tile(self.mean, (n_rows, 1))
        outputs = np.zeros((n_rows, len(self.mean)))
        if isinstance(self.model, TreeEnsemble):
            outputs[:, self.output_indices] = self.model.predict_encoded(block.X_binned.take(row_indices, axis=0))
        elif isinstance(self.model, np.ndarray):
            # A batch with one region, whose only expert is this one.
            batch = build_linear_expert_batch([self.get_linear_equations(encoder)], np.arange(2), encoder)
            region_indices = np.zeros((n_rows, 1), np.int64)
            weights = np.ones((n_rows, 1))
            add_linear_predictions(batch, encoder, block.take(row_indices), region_indices, weights, outputs)
        else:
            for rows in encoder.iter_row_slices(n_rows):
                design_matrix = encoder.encode_rows(block, row_indices[rows])[:, self.column_indices]
                predictions = self._predict_external(self.model, design_matrix, encoder.is_regression)
                outputs[rows, self.output_indices] = predictions
        return outputs

    def _predict_external(self, estimator: ExternalEstimator, design_matrix: Array, is_regression: bool) -> Array:
        """Return [n_rows, len(output_indices)]. A classifier without probabilities gives a one-hot row."""
        if is_regression:
            return np.reshape(estimator.predict(design_matrix), (len(design_matrix), len(self.output_indices)))
        if hasattr(estimator, "predict_proba"):
            return estimator.predict_proba(design_matrix)
        return np.equal.outer(estimator.predict(design_matrix), self.output_indices)


def compute_prediction_errors(outputs: Array, target: Array) -> Array:
    """Return `outputs - target`. A one-dimensional `target` holds class indices, and is treated as one-hot."""
    if target.ndim == 2:
        return outputs - target
    errors = outputs.copy()
    errors[np.arange(len(target)), target] -= 1
    return errors
