"""Partial dependence: the mean prediction when one column is set to the same value in every row.

A column's *grid* is the values that are tried. Grid point i of every column forms row i of the replacement values, so
one pass of `evaluate_replacements` computes all the curves.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from daskforest.core.dtypes import MISSING_BIN, Array
from daskforest.core.params import is_integer_value, validate_parameter
from daskforest.core.schema import Schema
from daskforest.explain.context import ExplanationContext
from daskforest.explain.replacement import (
    ReplacementValues,
    RowStatistic,
    evaluate_replacements,
    resolve_column_indices,
)
from daskforest.explain.rows import EncodedRows

DEFAULT_GRID_RESOLUTION = 20
MAX_GRID_RESOLUTION = 1000

_GRID_QUANTILES = (0.05, 0.95)  # the range of a numeric grid, as in scikit-learn


class DependenceCurve(NamedTuple):
    """The partial dependence on one column."""

    column: int
    grid_values: Array  # float64 numbers, or categories as objects; a final NaN or None is the missing value
    averages: Array  # float64[n_grid_values, n_outputs]


class _ColumnGrid(NamedTuple):
    values: Array
    bin_indices: Array


def check_grid_resolution(grid_resolution: object) -> None:
    """Raise ParameterError unless `grid_resolution` is a supported number of grid points."""
    is_valid = is_integer_value(grid_resolution, 2, MAX_GRID_RESOLUTION)
    expected = f"an integer from 2 to {MAX_GRID_RESOLUTION:,}"
    validate_parameter("the number of grid points", grid_resolution, is_valid, expected)


def compute_partial_dependence(
    context: ExplanationContext, columns: Sequence[str | int] | None, grid_resolution: int, max_rows: int | None
) -> list[DependenceCurve]:
    """Return a curve for each of `columns` or, if that is None, for each column that the model uses.

    A grid has at most `grid_resolution` values, plus the missing value if it occurs in the context's sample.
    """
    check_grid_resolution(grid_resolution)
    schema = context.model.metadata.schema
    if columns is None:
        column_indices = context.model.used_columns
    else:
        column_indices = np.array(resolve_column_indices(schema, columns), int)
    sample = context.sample
    if not isinstance(sample.raw_values, np.ndarray):  # CSC is much faster to read by column
        sample = sample._replace(raw_values=sample.raw_values.tocsc())
    grids = {column: _build_grid(schema, sample, column, grid_resolution) for column in column_indices.tolist()}

    # A short grid is repeated to the length of the longest, and its extra results are discarded.
    n_variants = max((len(grid.values) for grid in grids.values()), default=1)
    X_binned = np.zeros((n_variants, schema.n_features), schema.bin_dtype)
    for column, grid in grids.items():
        feature = schema.get_feature_index(column)
        if feature is not None:
            X_binned[:, feature] = np.resize(grid.bin_indices, n_variants)
    result = evaluate_replacements(
        context,
        "Computing partial dependence",
        column_indices,
        ReplacementValues(X_binned, lambda column: np.resize(grids[column].values, n_variants)),
        np.arange(n_variants)[None],
        RowStatistic(_get_outputs),
        max_rows,
    )
    return [
        DependenceCurve(column, grid.values, result.baseline_means + changes[: len(grid.values)])
        for (column, grid), changes in zip(grids.items(), result.mean_changes, strict=True)
    ]


def _get_outputs(outputs: Array, _targets: Array) -> Array:
    return outputs


def _build_grid(schema: Schema, sample: EncodedRows, column: int, grid_resolution: int) -> _ColumnGrid:
    if column in schema.categories:
        return _build_categorical_grid(schema, sample, column, grid_resolution)
    return _build_numeric_grid(schema, sample, column, grid_resolution)


def _build_categorical_grid(schema: Schema, sample: EncodedRows, column: int, grid_resolution: int) -> _ColumnGrid:
    """Select the most frequent categories, in the order of the schema."""
    feature = schema.get_feature_index(column)
    bin_counts = np.bincount(sample.X_binned[:, feature], minlength=schema.n_bins[feature])
    category_counts = bin_counts[1:-1]  # without the bins for missing values and for other categories
    bin_indices = 1 + np.sort(np.argsort(-category_counts, kind="stable")[:grid_resolution])
    if bin_counts[MISSING_BIN] or not len(bin_indices):
        bin_indices = np.append(bin_indices, MISSING_BIN)
    values_by_bin = np.array([None, *schema.categories[column]], object)
    return _ColumnGrid(values_by_bin[bin_indices], bin_indices)


def _build_numeric_grid(schema: Schema, sample: EncodedRows, column: int, grid_resolution: int) -> _ColumnGrid:
    """Select all distinct finite values if they are few enough, and otherwise evenly spaced values."""
    raw_values = sample.get_raw_column(column)
    finite_values = raw_values[np.isfinite(raw_values)]
    values = np.unique(finite_values)
    if len(values) > grid_resolution:
        # The values are halved so that no difference between them overflows.
        half_low, half_high = np.quantile(finite_values / 2, _GRID_QUANTILES)
        if half_low >= half_high:
            half_low, half_high = values[[0, -1]] / 2
        values = 2 * np.linspace(half_low, half_high, grid_resolution)
    if np.isnan(raw_values).any() or not len(values):
        values = np.append(values, np.nan)

    feature = schema.get_feature_index(column)
    if feature is None:
        edges = np.empty(0)
    else:
        edges = schema.bin_edges[schema.edge_offsets[feature] : schema.edge_offsets[feature + 1]]
    return _ColumnGrid(values, np.where(np.isnan(values), MISSING_BIN, 1 + edges.searchsorted(values)))
