"""Fit one expert to its rows, independently of all other regions."""

import pickle
from typing import NamedTuple

import numpy as np

from daskforest.core.dtypes import MISSING_BIN, Array
from daskforest.core.params import MAX_SEED
from daskforest.kernels.common.hashing import derive_key, fill_uniform
from daskforest.learners.experts.expert import Expert, ExpertModel, compute_prediction_errors
from daskforest.learners.experts.external_estimators import ExternalEstimator
from daskforest.learners.experts.feature_encoder import FeatureEncoder
from daskforest.learners.experts.linear import fit_linear_expert, normalize_weights
from daskforest.learners.experts.params import ExpertParams, ExternalEstimatorStub, LinearExpertParams
from daskforest.learners.experts.trees import train_expert_trees
from daskforest.model.tree_params import TreeParams
from daskforest.store.blocks import RawBlock, find_numeric_features

MIN_EXPERT_ROWS = 16  # an expert with fewer rows predicts their mean

_EXTRAPOLATION_FRACTION = 0.25  # of the range of its targets: how far beyond that range a linear expert may predict


class ExpertFitConfig(NamedTuple):
    """The inputs that are the same for every expert of a model."""

    feature_encoder: FeatureEncoder
    params: ExpertParams
    seed: int
    is_single_expert: bool  # the only expert of a model is fitted even with fewer than MIN_EXPERT_ROWS


def fit_expert(config: ExpertFitConfig, expert_index: int, rows: RawBlock) -> Expert:
    """Fit the candidate with the lowest cross-validated loss. The result depends only on the arguments."""
    params = config.params
    key = derive_key(config.seed, expert_index)
    column_indices = np.arange(config.feature_encoder.n_columns)
    is_too_small = rows.n_rows < MIN_EXPERT_ROWS and not config.is_single_expert
    if is_too_small or _has_constant_target(rows):
        return _fit_constant_expert(config, rows, column_indices)
    if params.collinearity is not None:
        collinear_columns = _find_collinear_columns(config.feature_encoder, rows, params.collinearity)
        column_indices = np.delete(column_indices, collinear_columns)
        rows = _mask_numeric_features(config.feature_encoder, rows, collinear_columns)
    if len(params.candidates) == 1:
        return _fit_candidate(config, 0, rows, column_indices, key)
    cv_losses = _cross_validate(config, rows, column_indices, key)
    expert = _fit_candidate(config, int(cv_losses.argmin()), rows, column_indices, key)
    return expert._replace(cv_losses=cv_losses)


def _has_constant_target(rows: RawBlock) -> bool:
    return bool((rows.target == rows.target[:1]).all())


def _fit_constant_expert(config: ExpertFitConfig, rows: RawBlock, column_indices: Array) -> Expert:
    """Return an expert that predicts the mean. With no rows, it predicts the table's median or class fractions."""
    target_schema = config.feature_encoder.schema.target
    if target_schema.classes is None:
        if rows.n_rows:
            mean = np.average(rows.target, axis=0, weights=rows.weights_or_none)
            extremes = np.array([rows.target.min(axis=0), rows.target.max(axis=0)])
        else:
            mean = np.array(target_schema.centers)
            extremes = np.array([mean, mean])
        output_indices = np.arange(len(mean))
        prediction_bounds = extremes + _EXTRAPOLATION_FRACTION * (extremes - extremes[::-1])
    else:
        if rows.n_rows:
            class_weights = np.bincount(rows.target, rows.weights_or_none, len(target_schema.classes))
        else:
            class_weights = np.array(target_schema.class_weights)
        mean = class_weights / class_weights.sum()
        output_indices = np.flatnonzero(class_weights)
        prediction_bounds = np.outer([0.0, 1.0], np.ones(len(mean)))
    cv_losses = np.full(len(config.params.candidates), np.nan)
    return Expert(rows.n_rows, mean, prediction_bounds, output_indices, column_indices, cv_losses)


def _find_collinear_columns(encoder: FeatureEncoder, rows: RawBlock, max_explained_fraction: float) -> list[int]:
    """Return the numeric columns of whose variance the preceding kept columns explain `max_explained_fraction`.

    This is Gaussian elimination on the covariance matrix: each pivot is a column's residual variance.
    """
    values = encoder.encode_rows(rows)[:, : len(encoder.centers)]
    values -= np.average(values, axis=0, weights=rows.weights_or_none)
    covariance = (values.T * rows.weights if len(rows.weights) else values.T) @ values
    variances = covariance.diagonal().copy()
    collinear_columns = []
    for column in np.flatnonzero(np.ptp(values, axis=0)).tolist():
        residual_variance = covariance[column, column]
        if residual_variance <= (1 - max_explained_fraction) * variances[column]:
            collinear_columns.append(column)
        else:
            pivot_row = covariance[column, column + 1 :]
            covariance[column + 1 :, column + 1 :] -= np.outer(pivot_row, pivot_row / residual_variance)
    return collinear_columns


def _mask_numeric_features(encoder: FeatureEncoder, rows: RawBlock, column_indices: list[int]) -> RawBlock:
    """Merge the non-missing bins of these numeric columns, so that trees can split them only on missing values."""
    features = find_numeric_features(encoder.schema)[column_indices]
    X_binned = rows.X_binned.copy()
    X_binned[:, features] = X_binned[:, features] != MISSING_BIN
    return rows._replace(X_binned=X_binned)


def _cross_validate(config: ExpertFitConfig, rows: RawBlock, column_indices: Array, key: int) -> Array:
    """Return each candidate's mean squared error, which for classes is the Brier score. NaN becomes infinity."""
    n_folds = min(config.params.effective_n_folds, rows.n_rows)
    uniforms = np.empty(rows.n_rows)
    fill_uniform(key, uniforms)
    fold_indices = np.argsort(uniforms, kind="stable") % n_folds
    weights = rows.weights if len(rows.weights) else np.ones(rows.n_rows)
    losses = np.zeros(len(config.params.candidates))
    for fold_index in range(n_folds):
        is_validation = fold_indices == fold_index
        validation_rows = rows.take(np.flatnonzero(is_validation))
        training_rows = rows.take(np.flatnonzero(~is_validation))
        for candidate_index in range(len(losses)):
            expert = _fit_candidate(config, candidate_index, training_rows, column_indices, key)
            outputs = expert.predict(config.feature_encoder, validation_rows)
            del expert  # free it before the next one is fitted
            squared_errors = (compute_prediction_errors(outputs, validation_rows.target) ** 2).sum(axis=1)
            losses[candidate_index] += squared_errors @ weights[is_validation]
    return np.nan_to_num(losses / weights.sum(), nan=np.inf)


def _fit_candidate(
    config: ExpertFitConfig, candidate_index: int, rows: RawBlock, column_indices: Array, key: int
) -> Expert:
    """Return a constant expert instead if the target is constant, or if a linear expert has no varying column."""
    encoder = config.feature_encoder
    candidate = config.params.candidates[candidate_index]
    constant_expert = _fit_constant_expert(config, rows, column_indices)
    if _has_constant_target(rows):
        return constant_expert
    model: ExpertModel
    if isinstance(candidate, TreeParams):
        model = train_expert_trees(encoder.schema, rows, candidate, key & MAX_SEED)
        model_bytes = model.loaded_bytes
    elif isinstance(candidate, LinearExpertParams):
        model = fit_linear_expert(candidate, encoder, rows, column_indices, len(constant_expert.output_indices))
        if model is None:
            return constant_expert
        model_bytes = 2 * model.nbytes  # including its copy in the `LinearExpertBatch`
    else:
        assert not isinstance(candidate, ExternalEstimatorStub)
        model = _fit_external_estimator(candidate, encoder.encode_rows(rows)[:, column_indices], rows, key & MAX_SEED)
        model_bytes = _measure_pickled_bytes(model)
    return constant_expert._replace(candidate_index=candidate_index, model=model, model_bytes=model_bytes)


def _fit_external_estimator(
    candidate: ExternalEstimator, design_matrix: Array, rows: RawBlock, seed: int
) -> ExternalEstimator:
    """Fit a clone of `candidate`. Every `random_state` in it that is None, nested ones too, is set to `seed`."""
    from sklearn.base import clone

    estimator = clone(candidate)
    unseeded_names = [
        name for name, value in estimator.get_params().items() if name.endswith("random_state") and value is None
    ]
    estimator.set_params(**dict.fromkeys(unseeded_names, seed))
    y = rows.target.astype(np.int64) if rows.target.ndim == 1 else rows.target.copy()
    if y.shape[1:] == (1,):
        y = y[:, 0]
    fit_params = {"sample_weight": normalize_weights(rows)} if len(rows.weights) else {}
    estimator.fit(design_matrix, y, **fit_params)
    return estimator


def _measure_pickled_bytes(estimator: ExternalEstimator) -> int:
    import cloudpickle

    buffers: list[pickle.PickleBuffer] = []  # out-of-band, so that arrays are measured without being copied
    pickled = cloudpickle.dumps(estimator, protocol=5, buffer_callback=buffers.append)
    return len(pickled) + sum(buffer.raw().nbytes for buffer in buffers)
