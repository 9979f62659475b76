"""Profile the columns of a sparse table, and compute the same bin edges as for its dense equivalent.

The work is proportional to the number of stored entries, so the distinct values of all columns are kept in one sorted
list of (column, value) *pairs*. An *implicit zero* is a cell without a stored entry. `sample_stride` is the number of
table rows per sampled row, and `extremes.py` defines extremes and tails.
"""

from collections.abc import Callable, Iterable, Sequence
from functools import reduce
from typing import NamedTuple

import numpy as np
import scipy.sparse

from daskforest.core.batch import Batch
from daskforest.core.dtypes import Array
from daskforest.core.params import BinningParams
from daskforest.ingestion.bin_edges import (
    MAX_UNPADDED_VALUES,
    BinEdges,
    compute_edges,
    compute_exact_edges,
    map_columns,
)
from daskforest.ingestion.extremes import EXTREMES_GROUP_COUNT, GroupExtremes, extract_tails
from daskforest.kernels.ingest.binning import write_midpoints
from daskforest.runtime.runner import Runner

# A pair is sorted as one int64 key: the column in the high bits, and the index of its value in the low bits.
_COLUMN_SHIFT = 32
_VALUE_INDEX_MASK = 0xFFFF_FFFF


class ColumnValuePairs(NamedTuple):
    """Parallel arrays: `values[i]` occurs in `columns[i]`."""

    columns: Array  # int32
    values: Array


def _find_run_starts(sorted_values: Array) -> Array:
    """Return the index of the first occurrence of each distinct value."""
    is_start = np.ones(len(sorted_values), bool)
    np.not_equal(sorted_values[1:], sorted_values[:-1], out=is_start[1:])
    return np.flatnonzero(is_start)


def _merge_distinct_pairs(chunks: Sequence[ColumnValuePairs], max_distinct_values: int) -> ColumnValuePairs:
    """Return the distinct pairs, sorted by column and value, with NaN last in each column.

    Only the lowest `max_distinct_values + 2` values of a column are kept, which shows whether it exceeds the limit.
    """
    values = np.unique(np.concatenate([np.unique(chunk.values) for chunk in chunks])) + 0.0  # turns -0.0 into 0.0
    keys = np.concatenate(
        [(chunk.columns.astype(np.int64) << _COLUMN_SHIFT) | np.searchsorted(values, chunk.values) for chunk in chunks]
    )
    keys.sort()
    keys = keys[_find_run_starts(keys)]
    # A key is among the first `max_kept` of its column if the key that many positions earlier has another column.
    max_kept = max_distinct_values + 2
    is_kept = np.ones(len(keys), bool)
    is_kept[max_kept:] = (keys[max_kept:] >> _COLUMN_SHIFT) != (keys[:-max_kept] >> _COLUMN_SHIFT)
    keys = keys[is_kept]
    return ColumnValuePairs((keys >> _COLUMN_SHIFT).astype(np.int32), values[keys & _VALUE_INDEX_MASK])


class SparseProfiler:
    """Collect the distinct pairs and the sample of one row range."""

    def __init__(self, max_distinct_values: int) -> None:
        self.max_distinct_values = max_distinct_values
        self.pair_chunks: list[ColumnValuePairs] = []  # a pair can occur in several chunks
        self.fully_stored_columns: Array = np.empty(0, np.int32)  # the columns without an implicit zero so far
        self.sample_chunks: list[scipy.sparse.csr_array] = []
        self.n_sampled_rows = 0

    @property
    def n_pairs(self) -> int:
        """The number of stored pairs, which is at most twice the number of distinct pairs."""
        return sum(len(chunk.columns) for chunk in self.pair_chunks)

    def add_batch(self, batch: Batch, sampled_rows: Array) -> None:
        """Add the pairs of a batch, and append its `sampled_rows` to the sample."""
        matrix = batch.numeric_values
        is_first_batch = not self.pair_chunks
        batch_pairs = ColumnValuePairs(matrix.indices, matrix.data)
        self.pair_chunks.append(_merge_distinct_pairs([batch_pairs], self.max_distinct_values))
        if self.n_pairs > 2 * len(self.pair_chunks[0].columns):
            self.pair_chunks = [_merge_distinct_pairs(self.pair_chunks, self.max_distinct_values)]
        if is_first_batch:
            self.fully_stored_columns = _find_fully_stored_columns(matrix)
        elif len(self.fully_stored_columns):
            self.fully_stored_columns = np.intersect1d(self.fully_stored_columns, _find_fully_stored_columns(matrix))
        self.sample_chunks.append(matrix[sampled_rows])
        self.n_sampled_rows += len(sampled_rows)

    def count_nonzero(self, columns: Array) -> int:
        """Count the sampled values of ascending `columns` that are not zero. Missing values count as nonzero."""
        entry_columns = np.concatenate(
            [np.empty(0, int), *(chunk.indices[chunk.data != 0] for chunk in self.sample_chunks)]
        )
        match_counts = np.searchsorted(columns, entry_columns, side="right") - np.searchsorted(columns, entry_columns)
        return int(match_counts.sum())


def _find_fully_stored_columns(matrix: scipy.sparse.csr_array) -> Array:
    columns, entry_counts = np.unique(matrix.indices, return_counts=True)
    return columns[entry_counts == matrix.shape[0]]


def collect_sparse_extremes(batches: Iterable[Batch], first_row: int, columns: Array) -> GroupExtremes:
    """Return the extremes of ascending `columns`, including implicit zeros, in batches that start at `first_row`."""
    extremes = GroupExtremes.allocate_empty(len(columns), np.float64)
    entry_counts = np.zeros(extremes.minima.shape, np.int64)
    group_row_counts = np.zeros(EXTREMES_GROUP_COUNT, np.int64)
    for batch in batches:
        rows = np.arange(batch.n_rows) if batch.weights is None else np.flatnonzero(batch.weights)
        row_groups = (first_row + rows) % EXTREMES_GROUP_COUNT
        first_row += batch.n_rows
        matrix = batch.numeric_values if len(rows) == batch.n_rows else batch.numeric_values[rows]
        column_indices = np.searchsorted(columns, matrix.indices).clip(max=len(columns) - 1)
        is_selected = columns[column_indices] == matrix.indices
        flat_indices = column_indices * EXTREMES_GROUP_COUNT + np.repeat(row_groups, np.diff(matrix.indptr))
        flat_indices = flat_indices[is_selected]
        values = matrix.data[is_selected].astype(np.float64)
        np.fmin.at(extremes.minima.reshape(-1), flat_indices, values)
        np.fmax.at(extremes.maxima.reshape(-1), flat_indices, values)
        np.add.at(entry_counts.reshape(-1), flat_indices, 1)
        group_row_counts += np.bincount(row_groups, minlength=EXTREMES_GROUP_COUNT)
    has_implicit_zero = entry_counts < group_row_counts
    np.fmin(extremes.minima, 0, out=extremes.minima, where=has_implicit_zero)
    np.fmax(extremes.maxima, 0, out=extremes.maxima, where=has_implicit_zero)
    return extremes


def compute_sparse_edges(
    profilers: Sequence[SparseProfiler],
    read_extremes: Callable[[Array], GroupExtremes],
    sample_stride: float,
    binning: BinningParams,
    runner: Runner,
) -> BinEdges:
    """Compute the bin edges from the profilers of all row ranges. Constant columns do not become features.

    `read_extremes(columns)` reads the table again. It is called only for columns with more distinct values than bins.
    """
    max_bins = binning.n_bins
    profilers = [profiler for profiler in profilers if profiler.pair_chunks]  # the others had only zero weights
    pairs = _merge_profiles(profilers)
    values = pairs.values.astype(np.float64)
    is_number = ~np.isnan(values)

    # These arrays have one entry per column that occurs in `pairs`.
    starts = _find_run_starts(pairs.columns)
    columns = pairs.columns[starts]
    pair_counts = np.diff(starts, append=len(values))
    has_missing = ~is_number[starts + pair_counts - 1]  # NaN sorts last
    value_counts = pair_counts - has_missing
    exceeds_max_bins = value_counts > max_bins
    has_many_values = exceeds_max_bins | (value_counts > MAX_UNPADDED_VALUES)

    # A column with few values has an edge between consecutive values. All such columns are handled at once.
    midpoints = np.empty(len(values))
    write_midpoints(values, midpoints)
    is_edge = np.repeat(~has_many_values, pair_counts) & np.roll(is_number, -1)
    is_edge[starts + pair_counts - 1] = False
    edge_counts = np.where(has_many_values, 0, np.maximum(value_counts - 1, 0))

    # The other columns are handled one at a time, and their edges are inserted in column order.
    sampled_edges = iter(
        _compute_sampled_edges(columns[exceeds_max_bins], profilers, read_extremes, sample_stride, binning, runner)
    )
    inserted_edges = []
    for start, n_values in zip(starts[has_many_values].tolist(), value_counts[has_many_values].tolist(), strict=True):
        if n_values > max_bins:
            inserted_edges.append(next(sampled_edges))
        else:
            inserted_edges.append(compute_exact_edges(values[start : start + n_values], max_bins))
    inserted_counts = np.array([len(column_edges) for column_edges in inserted_edges], np.int64)
    insert_indices = np.repeat(np.cumsum(edge_counts)[has_many_values], inserted_counts)
    edges = np.insert(midpoints[is_edge], insert_indices, np.concatenate([np.empty(0), *inserted_edges]))
    edge_counts[has_many_values] = inserted_counts

    is_feature = pair_counts > 1
    return BinEdges.from_edge_counts(columns[is_feature], edges, edge_counts[is_feature])


def _merge_profiles(profilers: Sequence[SparseProfiler]) -> ColumnValuePairs:
    """Return the distinct pairs of all row ranges, with the implicit zeros of the columns that have any entry."""
    max_distinct_values = profilers[0].max_distinct_values
    chunks = [chunk for profiler in profilers for chunk in profiler.pair_chunks]
    pairs = _merge_distinct_pairs(chunks, max_distinct_values)
    columns = pairs.columns[_find_run_starts(pairs.columns)]
    fully_stored_columns = reduce(np.intersect1d, (profiler.fully_stored_columns for profiler in profilers))
    zero_columns = columns[~np.isin(columns, fully_stored_columns)]
    zero_pairs = ColumnValuePairs(zero_columns, np.zeros(len(zero_columns), pairs.values.dtype))
    return _merge_distinct_pairs([pairs, zero_pairs], max_distinct_values)


def _compute_sampled_edges(
    columns: Array,
    profilers: Sequence[SparseProfiler],
    read_extremes: Callable[[Array], GroupExtremes],
    sample_stride: float,
    binning: BinningParams,
    runner: Runner,
) -> list[Array]:
    """Return the edges of `columns`, which have more distinct values than bins, from their samples and tails."""
    if not len(columns):
        return []
    extremes = read_extremes(columns) if sample_stride > 1 else None
    sample_chunks = [chunk for profiler in profilers for chunk in profiler.sample_chunks]
    sample = scipy.sparse.vstack(sample_chunks, "csr")[:, columns].tocsc()
    n_sampled_rows = sample.shape[0]

    def compute_group_edges(indices: Array) -> list[Array]:
        tails = None if extremes is None else extract_tails(extremes.select_columns(indices), sample_stride)
        edges = []
        for offset, index in enumerate(indices.tolist()):
            entries = sample.data[sample.indptr[index] : sample.indptr[index + 1]]
            dense_sample = np.pad(entries, (0, n_sampled_rows - len(entries)))
            column_tails = None if tails is None else tails[offset]
            edges.append(compute_edges(dense_sample, column_tails, sample_stride, int(columns[index]), binning))
        return edges

    return map_columns(compute_group_edges, len(columns), n_sampled_rows, runner)
