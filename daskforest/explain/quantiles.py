"""Predict quantiles of a regression target: the prediction, plus quantiles of the residuals of similar rows.

Training stores the out-of-bag residuals of a sample of rows, and the leaves that those rows reach in the first trees
(`OutOfBagResiduals`). The *neighbors* of a new row are sampled rows that reach its leaf, or a nearby leaf, in one of
those trees. If the model has a noise model, each residual is divided by its row's noise scale, and the quantiles are
multiplied by the noise scale of the new row.
"""

from collections.abc import Sequence

import numpy as np

from daskforest.core.arithmetic import divide_rounding_up
from daskforest.core.dtypes import Array
from daskforest.core.errors import ParameterError
from daskforest.core.params import is_finite_number, validate_parameter
from daskforest.engine.queries import Query
from daskforest.kernels.explain.neighbors import sample_neighbors
from daskforest.model.artifacts import OutOfBagResiduals
from daskforest.model.noise import predict_noise_scales
from daskforest.model.tree_ensemble import TreeEnsemble
from daskforest.store.blocks import BinnedMatrix

_DRAWS_PER_ROW = 512  # of neighbors, over all trees
_MIN_NEIGHBORS_PER_TREE = 6
_MIN_TOTAL_NEIGHBORS = 64
_TILE_ROWS = 512  # the rows whose neighbors are sorted together
_GOLDEN_RATIO = 0.6180339887498949  # its multiples modulo 1 are evenly distributed


def check_quantiles(quantiles: object, parameter_name: str) -> Array:
    """Return `quantiles`, a number or a sequence, as float64 of the same shape. Raise ParameterError if invalid."""
    values = np.asarray(quantiles, object)
    has_valid_shape = values.ndim <= 1 and values.size > 0
    is_valid = has_valid_shape and all(is_finite_number(value) and 0 <= value <= 1 for value in values.flat)
    validate_parameter(parameter_name, quantiles, is_valid, "one or more numbers from 0 to 1")
    return values.astype(float)


class QuantileQuery(Query[TreeEnsemble]):
    """Predicts float64[n_rows, n_targets, n_quantiles].

    The second axis is omitted if there is one target, and the last if `quantiles` is a scalar.
    """

    series_name = "quantile"

    def __init__(self, model: TreeEnsemble, quantiles: object) -> None:
        _require_residuals(model)
        quantile_array = check_quantiles(quantiles, "quantiles")
        self.quantiles = quantile_array.reshape(-1)
        self._row_shape = quantile_array.shape
        if model.metadata.n_outputs > 1:
            self._row_shape = (model.metadata.n_outputs, *self._row_shape)

    def __call__(self, model: TreeEnsemble, X_binned: BinnedMatrix) -> Array:
        values = self.compute_quantiles(model, X_binned, model.predict_encoded(X_binned))
        return values.reshape(X_binned.shape[0], *self._row_shape)

    def compute_quantiles(self, model: TreeEnsemble, X_binned: BinnedMatrix, predictions: Array) -> Array:
        """Return float64[n_rows, n_targets, n_quantiles], clipped to the range of the training targets."""
        residuals = _require_residuals(model)
        neighbors = _draw_neighbors(model, residuals, X_binned)
        if residuals.noise_features is not None and residuals.noise_factors is not None:
            standardized_residuals = residuals.values / residuals.noise_scales
            noise_scales = predict_noise_scales(
                X_binned, residuals.noise_features, residuals.noise_factors, model.metadata.schema
            )
        else:
            standardized_residuals = residuals.values
            noise_scales = np.ones(predictions.shape)

        residual_quantiles = np.empty((*predictions.shape, len(self.quantiles)))
        for target_index, target_residuals in enumerate(standardized_residuals.T):
            sort_indices = target_residuals.argsort(kind="stable")
            sorted_residuals = target_residuals[sort_indices]
            ranks = sort_indices.argsort().astype(np.int32)
            for start in range(0, len(predictions), _TILE_ROWS):
                tile = slice(start, start + _TILE_ROWS)
                residual_quantiles[tile, target_index] = _interpolate_quantiles(
                    ranks.take(neighbors[tile]), sorted_residuals, self.quantiles
                )
        min_targets, max_targets = residuals.target_bounds[..., None]
        return (predictions[..., None] + residual_quantiles * noise_scales[..., None]).clip(min_targets, max_targets)

    def create_empty_result(self, model: TreeEnsemble) -> Array:
        return np.zeros((0, *self._row_shape))

    def get_output_labels(self, model: TreeEnsemble) -> Sequence[float | str]:
        quantiles = self.quantiles.tolist()
        target_names = model.metadata.output_names
        if len(target_names) == 1:
            return quantiles
        return [f"{name}_{quantile}" for name in target_names for quantile in quantiles]

    def count_values_per_row(self, model: TreeEnsemble) -> int:
        n_output_values = model.metadata.n_outputs * (1 + len(self.quantiles))
        n_neighbor_values = _DRAWS_PER_ROW // 4  # four uint16 take the space of one value
        n_leaf_indices = len(_require_residuals(model).tree_offsets)
        return n_output_values + n_neighbor_values + n_leaf_indices

    def estimate_task_bytes(self, model: TreeEnsemble) -> int:
        return 2 * 8 * _TILE_ROWS * _DRAWS_PER_ROW  # two arrays of at most 8 bytes for each draw of a tile

    def estimate_traversals_per_row(self, model: TreeEnsemble) -> int:
        return len(model) + _DRAWS_PER_ROW


class PredictionAndQuantileQuery(QuantileQuery):
    """Predicts float64[n_rows, n_targets, 1 + n_quantiles], with the ordinary prediction first."""

    def __call__(self, model: TreeEnsemble, X_binned: BinnedMatrix) -> Array:
        predictions = model.predict_encoded(X_binned)
        return np.dstack([predictions, self.compute_quantiles(model, X_binned, predictions)])

    def create_empty_result(self, model: TreeEnsemble) -> Array:
        return np.zeros((0, model.metadata.n_outputs, 1 + len(self.quantiles)))


def _require_residuals(model: TreeEnsemble) -> OutOfBagResiduals:
    """Return the model's residuals, or raise ParameterError with the reason why it has none."""
    if model.artifacts.residuals is not None:
        return model.artifacts.residuals
    params = model.metadata.params
    if not params.is_regression:
        raise ParameterError("quantiles need a regression model, but this model is a classifier")
    if params.is_additive:
        raise ParameterError("quantiles need a forest with bootstrap sampling, but this model is boosted")
    if not params.bootstrap:
        raise ParameterError(
            "quantiles need out-of-bag residuals, but this model has bootstrap=False; train it with bootstrap=True"
        )
    if model.artifacts.history is None:
        raise ParameterError("quantiles need a model that was trained by daskforest 0.5 or later; train it again")
    raise ParameterError(
        "quantiles need out-of-bag residuals, but too few training rows, or too few high-weight rows, were out of bag; "
        "train the model with a lower max_samples, and without a warm start on other rows"
    )


def _draw_neighbors(model: TreeEnsemble, residuals: OutOfBagResiduals, X_binned: BinnedMatrix) -> Array:
    """Return uint16[n_rows, n_draws]: the neighbors of each row, as indices into `residuals.values`."""
    n_rows = X_binned.shape[0]
    tree_offsets = residuals.tree_offsets
    n_recorded_trees = len(tree_offsets) - 1
    leaf_indices = np.empty((n_recorded_trees, n_rows), np.int64)
    for position, _, rows, subtree_leaf_indices in model.iter_leaf_assignments(X_binned, range(n_recorded_trees)):
        leaf_indices[position.tree_index, rows] = position.first_leaf + subtree_leaf_indices

    tree_indices = np.flatnonzero(np.diff(tree_offsets)).tolist()  # the trees that have sampled rows
    draws_per_tree = divide_rounding_up(_DRAWS_PER_ROW, len(tree_indices))
    min_neighbors = max(_MIN_NEIGHBORS_PER_TREE, _MIN_TOTAL_NEIGHBORS // len(tree_indices))
    neighbors = np.empty((n_rows, len(tree_indices), draws_per_tree), np.uint16)
    for i, tree_index in enumerate(tree_indices):
        entries = slice(tree_offsets[tree_index], tree_offsets[tree_index + 1])
        phase = (0.5 + i * _GOLDEN_RATIO) % 1
        sample_neighbors(
            residuals.leaf_indices[entries],
            residuals.row_indices[entries],
            leaf_indices[tree_index],
            min_neighbors,
            phase,
            neighbors[:, i],
        )
    return neighbors.reshape(n_rows, -1)


def _interpolate_quantiles(ranks: Array, sorted_values: Array, quantiles: Array) -> Array:
    """Return [n_rows, n_quantiles] for `ranks[n_rows, n_draws]`, which index `sorted_values` and are sorted in place.

    A new value is outside the range of n others with probability 2 / (n + 1). To compensate, the quantiles are moved
    away from the median by a factor of 1 + 1 / n, where n is the row's number of distinct neighbors.
    """
    ranks.sort(axis=1)
    n_draws = ranks.shape[1]
    n_distinct = 1 + np.count_nonzero(np.diff(ranks), axis=1, keepdims=True)
    adjusted_quantiles = 0.5 + (quantiles - 0.5) * (1 + 1 / n_distinct)
    positions = (adjusted_quantiles * n_draws - 0.5).clip(0, n_draws - 1)
    lower_values = sorted_values[np.take_along_axis(ranks, positions.astype(int), 1)]
    upper_values = sorted_values[np.take_along_axis(ranks, np.ceil(positions).astype(int), 1)]
    interpolated_values = lower_values + positions % 1 * (upper_values - lower_values)
    return np.minimum(interpolated_values, upper_values)  # so that rounding cannot make quantiles cross
