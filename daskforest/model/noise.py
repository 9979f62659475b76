"""A multiplicative model of the size of a regression's errors, for features that change the noise but not the mean.

Trees rarely split on such a feature, so rows that share a leaf can have very different noise. Quantiles divide each
out-of-bag error by its row's scale, and multiply by the scale of the new row.

A row's *scale* is a product of *terms*. Each term merges one feature's bins into *groups*, with a factor per group.
"""

import numpy as np

from daskforest.core.dtypes import Array
from daskforest.core.schema import ColumnType, Schema
from daskforest.model.rotation import to_dense_binned
from daskforest.store.blocks import BinnedMatrix

MAX_NOISE_FEATURES = 3  # for each target

_MAX_CANDIDATE_FEATURES = 2048
_N_NUMERIC_GROUPS = 8
_MAX_GROUPS = 33  # group 0 is for missing values
_CLIP_QUANTILE = 0.99  # of the absolute errors, so that a few outliers cannot select a feature
_PRIOR_ROWS = 20  # shrinks each group's factor toward 1
_MIN_Z_SCORE = 8.0
_EXTRA_VARIANCE = 8  # added to the chi-squared variance, which lowers the z-scores of features with few groups


def _map_bins_to_groups(feature: int, schema: Schema) -> Array:
    """Return uint8[n_bins], each bin's group: equal ranges of numeric bins, or one for each of the first categories."""
    bin_indices = np.arange(schema.n_bins[feature])
    if schema.column_types[schema.feature_columns[feature]] == ColumnType.CATEGORY:
        return np.minimum(bin_indices, _MAX_GROUPS - 1).astype(np.uint8)
    groups = 1 + (bin_indices - 1) * _N_NUMERIC_GROUPS // (len(bin_indices) - 1)
    return np.where(bin_indices > 0, groups, 0).astype(np.uint8)


def _select_term(absolute_errors: Array, row_groups: list[Array], group_sizes: Array) -> tuple[int, Array] | None:
    """Return the most significant feature and its factors by group, or None if no feature is significant.

    `row_groups` has each row's group for each feature, and `group_sizes` [n_features, _MAX_GROUPS] counts them.
    """
    clipped_errors = absolute_errors.clip(max=np.quantile(absolute_errors, _CLIP_QUANTILE))
    if clipped_errors.min() == clipped_errors.max():
        return None
    deviations = clipped_errors / clipped_errors.mean() - 1
    deviation_sums = np.array([np.bincount(groups, deviations, _MAX_GROUPS) for groups in row_groups])
    chi_squares = (deviation_sums**2 / (group_sizes + _PRIOR_ROWS)).sum(axis=1) / deviations.var()
    degrees_of_freedom = (np.count_nonzero(group_sizes, axis=1) - 1).clip(1)
    z_scores = (chi_squares - degrees_of_freedom) / np.sqrt(2 * degrees_of_freedom + _EXTRA_VARIANCE)
    feature = int(z_scores.argmax())
    if z_scores[feature] < _MIN_Z_SCORE:
        return None
    return feature, 1 + deviation_sums[feature] / (group_sizes[feature] + _PRIOR_ROWS)


def fit_noise_model(X_binned: BinnedMatrix, errors: Array, schema: Schema) -> tuple[Array, Array] | None:
    """Select features greedily by an analysis of variance of the absolute `errors` [n_rows, n_targets].

    Return the features, int64[n_targets, MAX_NOISE_FEATURES], and their factors by bin index, float64[n_targets,
    MAX_NOISE_FEATURES, max_n_bins]. An unused term has factors of 1. Return None if no feature is significant.
    """
    if schema.n_features > _MAX_CANDIDATE_FEATURES:
        return None
    bin_groups = [_map_bins_to_groups(feature, schema) for feature in range(schema.n_features)]
    binned_columns = to_dense_binned(X_binned, schema.zero_bin_indices).T
    row_groups = [groups.take(column) for groups, column in zip(bin_groups, binned_columns, strict=True)]
    group_sizes = np.array([np.bincount(groups, minlength=_MAX_GROUPS) for groups in row_groups])
    features = np.zeros((errors.shape[1], MAX_NOISE_FEATURES), np.int64)
    factors = np.ones((*features.shape, schema.max_n_bins))
    for target_index, absolute_errors in enumerate(np.abs(errors).T):
        for term_index in range(MAX_NOISE_FEATURES):
            term = _select_term(absolute_errors, row_groups, group_sizes)
            if term is None:
                break
            feature, group_factors = term
            features[target_index, term_index] = feature
            factors[target_index, term_index, : schema.n_bins[feature]] = group_factors[bin_groups[feature]]
            absolute_errors = absolute_errors / group_factors[row_groups[feature]]
    return None if (factors == 1).all() else (features, factors)


def predict_noise_scales(X_binned: BinnedMatrix, features: Array, factors: Array, schema: Schema) -> Array:
    """Return float64[n_rows, n_targets]. `features` and `factors` are the result of `fit_noise_model`."""
    term_features = features.ravel()
    n_terms = len(term_features)
    bin_indices = to_dense_binned(X_binned[:, term_features], schema.zero_bin_indices[term_features])
    term_factors = factors.reshape(n_terms, -1)[np.arange(n_terms), bin_indices]
    return term_factors.reshape(len(bin_indices), *features.shape).prod(axis=-1)
