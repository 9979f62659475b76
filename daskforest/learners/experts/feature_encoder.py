"""Encode rows as a *design matrix*: the float64 input of k-means, linear experts and external estimators.

Its columns are the standardized numeric features, then missing-value indicators, then one-hot encoded categories.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from daskforest.core.dtypes import Array
from daskforest.core.schema import ColumnType, Schema
from daskforest.kernels.experts.linear import EncodingTables, encode_features
from daskforest.store.blocks import RawBlock, find_numeric_features

_MAX_FULLY_ENCODED_BINS = 256  # a categorical feature with up to this many bins gets a one-hot column for each
_MAX_PARTLY_ENCODED_BINS = 64  # a larger one gets columns for only this many of its most frequent categories
_MAX_COLUMNS_PER_NUMERIC_FEATURE = 2  # the value and its missing-value indicator

_DEFAULT_CLIP_LIMIT = 1e15  # in standard deviations: beyond any real value, and its square is finite
_MIN_SCALE = 1e-300  # its reciprocal is finite

# `clip_outliers` clips at these quantiles, and at a multiple of the width of the central interval beyond its ends.
_TAIL_QUANTILE = 0.001
_CENTRAL_QUANTILE = 0.05
_MAX_CENTRAL_WIDTHS = 3

_SLICE_VALUES = 2**17  # a design matrix of this size stays in the CPU cache
_MIN_SLICE_ROWS = 64


@dataclass(frozen=True, eq=False)
class FeatureEncoder:
    """Maps rows to the design matrix. A numeric value becomes (value - center) * scale factor, or 0 if not finite."""

    schema: Schema
    centers: Array  # float64[n_numeric_features]
    scale_factors: Array  # float64[n_numeric_features]
    missing_indicator_indices: Array  # int64: indices among the numeric features
    one_hot_categories: Array  # int64[n_one_hot_columns, 2]: the feature index and the bin index of each

    @property
    def arrays(self) -> dict[str, Array]:
        """The arrays by Zarr array name. Their order is part of the model's fingerprint."""
        return {
            "design_centers": self.centers,
            "design_factors": self.scale_factors,
            "design_gappy": self.missing_indicator_indices,
            "design_levels": self.one_hot_categories,
        }

    @property
    def n_columns(self) -> int:
        return len(self.centers) + len(self.missing_indicator_indices) + len(self.one_hot_categories)

    @property
    def is_regression(self) -> bool:
        return self.schema.target.classes is None

    @property
    def source_features(self) -> Array:
        """int64[n_columns]: the index of the feature that each column is derived from."""
        numeric_features = find_numeric_features(self.schema)
        indicator_features = numeric_features[self.missing_indicator_indices]
        return np.concatenate([numeric_features, indicator_features, self.one_hot_categories[:, 0]])

    @cached_property
    def _encoding_tables(self) -> EncodingTables:
        features, bin_indices = self.one_hot_categories.T
        categorical_features, categorical_indices = np.unique(features, return_inverse=True)
        one_hot_starts = np.cumsum(np.insert(self.schema.n_bins[categorical_features], 0, 0))
        one_hot_columns = np.full(one_hot_starts[-1], -1)
        first_column = self.n_columns - len(features)
        one_hot_columns[one_hot_starts[categorical_indices] + bin_indices] = np.arange(first_column, self.n_columns)
        return EncodingTables(
            self.centers,
            self.scale_factors,
            self.missing_indicator_indices,
            categorical_features,
            one_hot_starts,
            one_hot_columns,
        )

    def encode_rows(
        self, block: RawBlock, row_indices: Array | None = None, clip_limit: float = _DEFAULT_CLIP_LIMIT
    ) -> Array:
        """Return float64[n_rows, n_columns] for `row_indices` or for all rows, with values within ±`clip_limit`."""
        if row_indices is None:
            row_indices = np.arange(block.n_rows)
        design_matrix = np.empty((len(row_indices), self.n_columns))
        encode_features(block.raw_values, block.X_binned, row_indices, self._encoding_tables, clip_limit, design_matrix)
        return design_matrix

    def iter_row_slices(self, n_rows: int) -> Iterator[slice]:
        """Divide `n_rows` into slices whose design matrices fit the CPU cache. The last can extend beyond `n_rows`."""
        slice_rows = max(_SLICE_VALUES // self.n_columns, _MIN_SLICE_ROWS)
        return (slice(start, start + slice_rows) for start in range(0, n_rows, slice_rows))


def count_max_encoded_columns(schema: Schema) -> int:
    """Return an upper bound of `n_columns` for any encoder that is fitted to a table with `schema`."""
    is_categorical = schema.column_types[schema.feature_columns] == ColumnType.CATEGORY
    return int(np.where(is_categorical, _count_max_one_hot_columns(schema), _MAX_COLUMNS_PER_NUMERIC_FEATURE).sum())


def _count_max_one_hot_columns(schema: Schema) -> Array:
    """Return int[n_features], of which only the entries of categorical features are meaningful."""
    return np.where(schema.n_bins <= _MAX_FULLY_ENCODED_BINS, schema.n_bins, _MAX_PARTLY_ENCODED_BINS)


def fit_feature_encoder(schema: Schema, sample: RawBlock) -> FeatureEncoder:
    """Fit the encoder to `sample`. Only missing values and categories that occur in it get columns."""
    weights = sample.weights_or_none
    is_finite = np.isfinite(sample.raw_values)
    scalings = [
        _compute_scaling(values[mask], None if weights is None else weights[mask])
        for values, mask in zip(sample.raw_values.T, is_finite.T, strict=True)
    ]
    centers, scale_factors = np.array(scalings).reshape(-1, 2).T.copy()
    missing_indicator_indices = np.flatnonzero(~is_finite.all(axis=0))
    return FeatureEncoder(schema, centers, scale_factors, missing_indicator_indices, _select_categories(schema, sample))


def _select_categories(schema: Schema, sample: RawBlock) -> Array:
    """Return `one_hot_categories`: the most frequent categories of each categorical feature, and at least one."""
    max_columns = _count_max_one_hot_columns(schema)
    is_categorical = schema.column_types[schema.feature_columns] == ColumnType.CATEGORY
    categories = []
    for feature in np.flatnonzero(is_categorical).tolist():
        counts = np.bincount(sample.X_binned[:, feature], sample.weights_or_none, minlength=1)
        n_columns = min(max_columns[feature], np.count_nonzero(counts) or 1)
        frequent_bins = np.argsort(-counts, kind="stable")[:n_columns]
        categories += [(feature, bin_index) for bin_index in sorted(frequent_bins.tolist())]
    return np.array(categories, np.int64).reshape(-1, 2)


def clip_outliers(values: Array, weights: Array | None) -> Array:
    """Clip the extreme quantiles, and values far outside the central interval, unless the result would be constant."""
    quantiles = [_TAIL_QUANTILE, _CENTRAL_QUANTILE, 1 - _CENTRAL_QUANTILE, 1 - _TAIL_QUANTILE]
    lower, central_start, central_stop, upper = np.quantile(
        values, quantiles, method="inverted_cdf", weights=weights
    ).tolist()
    if central_start < central_stop:
        margin = _MAX_CENTRAL_WIDTHS * (central_stop - central_start)
        lower = max(lower, central_start - margin)
        upper = min(upper, central_stop + margin)
    return values.clip(lower, upper) if lower < upper else values


def _compute_scaling(values: Array, weights: Array | None) -> tuple[float, float]:
    """Return the mean and the reciprocal standard deviation, without outliers, which would dominate both."""
    if not len(values):
        return 0.0, 1.0
    values = clip_outliers(values, weights)
    minimum = values.min()
    maximum = values.max()
    if np.isin(values, [minimum, maximum]).all():
        # A binary feature is mapped to 0 and 1. If it were standardized, a rare value would dominate the distances.
        value_range = float(maximum - minimum) or 1.0
        return float(minimum), 1 / max(value_range, _MIN_SCALE)
    magnitude = float(np.abs(values).max())
    values = values / magnitude  # so that no square overflows
    mean = np.average(values, weights=weights)
    standard_deviation = float(np.sqrt(np.average((values - mean) ** 2, weights=weights))) * magnitude
    return float(mean) * magnitude, 1 / max(standard_deviation, _MIN_SCALE)
