"""Profile the numeric columns of a dense table, and compute their bin edges from the profiles.

A *residual* is the difference between a 64-bit integer and its nearest float64. `sample_stride` is the number of table
rows per sampled row. `extremes.py` defines extremes and tails.
"""

from collections.abc import Sequence
from functools import partial

import numpy as np

from daskforest.core.batch import Batch
from daskforest.core.dtypes import Array
from daskforest.core.params import BinningParams
from daskforest.core.schema import ColumnType
from daskforest.ingestion.bin_edges import (
    BinEdges,
    compute_batch_edges,
    compute_edges,
    compute_exact_edges,
    map_columns,
)
from daskforest.ingestion.extremes import ColumnTails, GroupExtremes, get_tails, merge_extremes, stack_tails
from daskforest.kernels.ingest.binning import DistinctValueSets, collect_distinct_values
from daskforest.runtime.runner import Runner


class DenseProfiler:
    """Collect each column's distinct values, sample and extremes in one row range."""

    def __init__(self, n_columns: int, max_distinct_values: int, max_sampled_rows: int) -> None:
        self.distinct_values = DistinctValueSets.allocate_sets(n_columns, max_distinct_values)
        self.sample = np.zeros((n_columns, max_sampled_rows), np.float32)  # promoted to float64 if a batch is
        self.n_sampled_rows = 0
        self.extremes: GroupExtremes | None = None  # stays None if the sample is the whole table
        # By column, only for columns with residuals:
        self.large_integer_values: dict[int, Array] = {}  # complex: distinct values with a nonzero residual
        self.sample_residuals: dict[int, Array] = {}

    def add_extremes(self, batch: Batch, first_row: int) -> None:
        """Update the extremes with a batch that starts at `first_row` of the table, except rows with zero weight."""
        values = batch.numeric_values
        if batch.weights is not None and not batch.weights.all():
            values = values.copy("K")
            values[batch.weights == 0] = np.nan
        if self.extremes is None:
            is_row_major = values.strides[0] > values.strides[1]
            self.extremes = GroupExtremes.allocate_empty(values.shape[1], values.dtype, is_row_major)
        dtype = np.result_type(self.extremes.minima, values)
        self.extremes = GroupExtremes(*(array.astype(dtype, copy=False) for array in self.extremes))
        self.extremes.add_rows(values, first_row)

    def add_batch(self, batch: Batch, sampled_rows: Array) -> None:
        """Update the distinct values, and append the batch's `sampled_rows` to the sample."""
        collect_distinct_values(batch.numeric_values, self.distinct_values)
        destination = slice(self.n_sampled_rows, self.n_sampled_rows + len(sampled_rows))
        self.sample = self.sample.astype(np.result_type(self.sample, batch.numeric_values), copy=False)
        self.sample[:, destination] = batch.numeric_values[sampled_rows].T
        self.n_sampled_rows += len(sampled_rows)
        for column, residuals in batch.integer_residuals.items():
            batch_integers = batch.get_exact_values(column)[residuals != 0]
            large_integers = np.union1d(self.large_integer_values.get(column, ()), batch_integers)
            # One value over the limit is enough to show that the limit is exceeded.
            self.large_integer_values[column] = large_integers[: self.distinct_values.max_size + 1]
            sample_residuals = self.sample_residuals.setdefault(column, np.zeros(self.sample.shape[1]))
            sample_residuals[destination] = residuals[sampled_rows]

    def count_nonzero(self, columns: Array) -> int:
        """Count the sampled values of `columns` that are not zero. Missing values count as nonzero."""
        return sum(int(np.count_nonzero(self.sample[column])) for column in columns.tolist())


def compute_dense_edges(
    profilers: Sequence[DenseProfiler],
    column_types: Array,
    sample_stride: float,
    binning: BinningParams,
    runner: Runner,
) -> BinEdges:
    """Compute the bin edges from the profilers of all row ranges. Constant numeric columns do not become features."""
    compute_group_edges = partial(
        _compute_group_edges,
        column_types=column_types,
        profilers=profilers,
        sample_stride=sample_stride,
        binning=binning,
    )
    column_edges = map_columns(compute_group_edges, len(column_types), _count_sampled_rows(profilers), runner)
    feature_edges = {column: edges for column, edges in enumerate(column_edges) if edges is not None}
    edge_counts = np.array([len(edges) for edges in feature_edges.values()], np.int64)
    all_edges = np.concatenate([np.empty(0), *feature_edges.values()])
    return BinEdges.from_edge_counts(np.array(list(feature_edges)), all_edges, edge_counts)


def _count_sampled_rows(profilers: Sequence[DenseProfiler]) -> int:
    return sum(profiler.n_sampled_rows for profiler in profilers)


def _compute_group_edges(
    columns: Array,
    column_types: Array,
    profilers: Sequence[DenseProfiler],
    sample_stride: float,
    binning: BinningParams,
) -> list[Array | None]:
    """Return the edges of each of `columns`: None if it is constant, and an empty array if it is categorical."""
    extremes = [profiler.extremes.select_columns(columns) for profiler in profilers if profiler.extremes is not None]
    tails = stack_tails(merge_extremes(extremes), sample_stride) if extremes else None
    column_edges: list[Array | None] = [None] * len(columns)

    batch_indices = np.flatnonzero(_can_compute_in_batch(columns, column_types, profilers))
    if len(batch_indices) and binning.method != "random":
        samples = _gather_samples(profilers, columns[batch_indices])
        batch_tails = None
        if tails is not None:
            batch_tails = tails._replace(
                lower=tails.lower[batch_indices], upper=tails.upper[batch_indices], counts=tails.counts[batch_indices]
            )
        batch_edges = compute_batch_edges(samples, batch_tails, sample_stride, binning.n_bins)
        for index, edges in zip(batch_indices.tolist(), batch_edges, strict=True):
            column_edges[index] = edges

    for index, column in enumerate(columns.tolist()):
        if column_types[column] == ColumnType.CATEGORY:
            column_edges[index] = np.empty(0)
        elif column_edges[index] is None:
            column_tails = None if tails is None else get_tails(tails, index)
            column_edges[index] = _compute_column_edges(column, profilers, column_tails, sample_stride, binning)
    return column_edges


def _can_compute_in_batch(columns: Array, column_types: Array, profilers: Sequence[DenseProfiler]) -> Array:
    """Return a mask of the numeric columns without residuals that are known to have more values than bins."""
    value_sets = [profiler.distinct_values for profiler in profilers]
    has_many_values = np.any([sets.sizes[columns] > sets.max_size for sets in value_sets], axis=0)
    has_residuals = np.isin(columns, [column for profiler in profilers for column in profiler.large_integer_values])
    return has_many_values & ~has_residuals & (column_types[columns] != ColumnType.CATEGORY)


def _gather_samples(profilers: Sequence[DenseProfiler], columns: Array) -> Array:
    """Return the sampled values as an array of shape [len(columns), n_sampled_rows], without an intermediate copy."""
    dtype = np.result_type(*{profiler.sample.dtype for profiler in profilers})
    samples = np.empty((len(columns), _count_sampled_rows(profilers)), dtype)
    for sample, column in zip(samples, columns.tolist(), strict=True):
        np.concatenate([profiler.sample[column, : profiler.n_sampled_rows] for profiler in profilers], out=sample)
    return samples


def _compute_column_edges(
    column: int,
    profilers: Sequence[DenseProfiler],
    tails: ColumnTails | None,
    sample_stride: float,
    binning: BinningParams,
) -> Array | None:
    """Return the edges of one numeric column, or None if it is constant."""
    large_integers = [
        profiler.large_integer_values[column]
        for profiler in profilers
        if len(profiler.large_integer_values.get(column, ()))
    ]
    value_sets = [profiler.distinct_values.get_values(column) for profiler in profilers]
    complete_sets = [values for values in value_sets if values is not None]  # None means that the set overflowed
    if len(complete_sets) == len(profilers):
        values = np.unique(np.concatenate(complete_sets + large_integers))
        if len(values) <= binning.n_bins:
            has_missing = any(profiler.distinct_values.has_missing[column] for profiler in profilers)
            n_occupied_bins = len(values) + 1 if has_missing else len(values)
            return compute_exact_edges(values, binning.n_bins) if n_occupied_bins > 1 else None

    range_samples = []
    for profiler in profilers:
        sample = profiler.sample[column]
        if large_integers:
            sample = sample + 1j * profiler.sample_residuals.get(column, np.zeros(1))
        range_samples.append(sample[: profiler.n_sampled_rows])
    return compute_edges(np.concatenate(range_samples), tails, sample_stride, column, binning)
