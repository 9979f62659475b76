"""Determine the schema of a source. This is the first pass of ingestion.

One task per row range feeds its batches to *profilers*, which accumulate summaries of the numeric columns, of each
categorical column and of the target. The coordinator merges them into bin edges, categories and classes. The *sample*
is a subset of the rows that depends only on the shape of the table and on `max_bins`.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple, cast

import numpy as np

from daskforest.core.batch import Batch
from daskforest.core.dtypes import Array
from daskforest.core.errors import DataError
from daskforest.core.params import BinningParams, TaskType
from daskforest.core.schema import ColumnType, Schema
from daskforest.ingestion.bin_edges import BinEdges
from daskforest.ingestion.category_profile import CategoryProfiler, ColumnCategories, select_categories
from daskforest.ingestion.dense_profile import DenseProfiler, compute_dense_edges
from daskforest.ingestion.extremes import GroupExtremes, merge_extremes
from daskforest.ingestion.read_planner import (
    ReadPlan,
    add_profile_memory,
    compute_edge_sample_size,
    count_extremes_row_ranges,
)
from daskforest.ingestion.sparse_profile import SparseProfiler, collect_sparse_extremes, compute_sparse_edges
from daskforest.ingestion.target_profile import TargetProfiler, build_target_schema, build_weight_summary
from daskforest.kernels.common.hashing import fill_uniform
from daskforest.readers.source import RowRange, Source
from daskforest.readers.tasks import create_row_range_tasks
from daskforest.runtime.runner import Runner

NumericProfiler = DenseProfiler | SparseProfiler

_SAMPLE_KEY = 1  # independent of random_state, so that a table that is binned once is valid for every seed


class ColumnProfile(NamedTuple):
    """The profilers of one row range."""

    numeric_profiler: NumericProfiler
    category_profilers: dict[int, CategoryProfiler]  # by column
    target_profiler: TargetProfiler

    @property
    def n_sparse_pairs(self) -> int:
        """The number of stored (column, value) pairs, or 0 for a dense table."""
        return self.numeric_profiler.n_pairs if isinstance(self.numeric_profiler, SparseProfiler) else 0

    @property
    def category_bytes(self) -> int:
        """The memory that all category counts use."""
        return sum(profiler.n_bytes for profiler in self.category_profilers.values())


def profile_columns(
    source: Source, binning: BinningParams, task_type: TaskType | None, read_plan: ReadPlan, runner: Runner
) -> tuple[Schema, ReadPlan]:
    """Return the schema of `source`, and `read_plan` updated with the memory that the profiles used.

    The schema lacks the sums over the targets and weights, which `TargetSums` adds in the binning pass.
    """
    check_memory = partial(
        add_profile_memory, read_plan, n_columns=len(source.column_types), resources=runner.resources
    )
    row_ranges = source.split_row_ranges(read_plan.n_row_ranges)
    tasks = create_row_range_tasks(
        _profile_row_range,
        source,
        row_ranges,
        runner,
        max_bins=binning.n_bins,
        collects_classes=task_type != "regression",
        batch_rows=read_plan.batch_rows,
        check_memory=check_memory,
    )
    profiles: list[ColumnProfile] = runner.run_tasks(tasks, "Finding bins", _count_range_rows(row_ranges))

    target_profilers = [profile.target_profiler for profile in profiles]
    weights = build_weight_summary(source.weight_name, target_profilers)
    if weights is not None and weights.max_weight == 0:
        raise DataError("every weight is zero; sample weights must contain at least one non-zero number")
    target = build_target_schema(source.target_names, target_profilers)
    if task_type is not None:
        target.check_task(task_type)

    n_sparse_pairs = sum(profile.n_sparse_pairs for profile in profiles)
    read_plan = check_memory(n_sparse_pairs, sum(profile.category_bytes for profile in profiles))
    numeric_profilers = [profile.numeric_profiler for profile in profiles]
    edges = _compute_bin_edges(source, numeric_profilers, binning, read_plan, runner)
    selections = _select_all_categories(source, profiles, binning)
    aliases = {column: selection.aliases for column, selection in selections.items() if selection.aliases}
    schema = Schema(
        source.column_names,
        source.column_types,
        *edges,
        density=_estimate_density(numeric_profilers, edges.feature_columns, source.column_types),
        categories={column: selection.names for column, selection in selections.items()},
        pooled_columns=tuple(column for column, selection in selections.items() if selection.is_pooled),
        max_bins=binning.n_bins,
        binning=binning.method,
        target=target,
        weights=weights,
        parse_options=source.parse_options,
        text_formats=replace(source.text_formats, category_aliases=aliases),
    )
    return schema, read_plan


def _count_range_rows(row_ranges: Sequence[RowRange]) -> list[int]:
    return [stop - start for start, stop in row_ranges]


def _compute_bin_edges(
    source: Source, profilers: Sequence[NumericProfiler], binning: BinningParams, read_plan: ReadPlan, runner: Runner
) -> BinEdges:
    sample_stride = source.n_rows / compute_edge_sample_size(source.n_rows, len(source.column_types), binning.n_bins)
    if source.table.n_entries is None:
        dense_profilers = cast(Sequence[DenseProfiler], profilers)
        return compute_dense_edges(dense_profilers, source.column_types, sample_stride, binning, runner)
    sparse_profilers = cast(Sequence[SparseProfiler], profilers)
    read_extremes = partial(_read_sparse_extremes, source, read_plan, runner)
    return compute_sparse_edges(sparse_profilers, read_extremes, sample_stride, binning, runner)


def _select_all_categories(
    source: Source, profiles: Sequence[ColumnProfile], binning: BinningParams
) -> dict[int, ColumnCategories]:
    selections = {}
    for column in profiles[0].category_profilers:
        profilers = [profile.category_profilers[column] for profile in profiles]
        selections[column] = select_categories(
            profilers, binning, source.describe_column(column), source.is_case_sensitive
        )
    return selections


def _read_sparse_extremes(source: Source, read_plan: ReadPlan, runner: Runner, columns: Array) -> GroupExtremes:
    """Read a sparse source again to compute the extremes of `columns`."""
    row_ranges = source.split_row_ranges(count_extremes_row_ranges(read_plan, len(columns)))
    tasks = create_row_range_tasks(
        _collect_range_extremes, source, row_ranges, runner, columns=columns, batch_rows=read_plan.batch_rows
    )
    return merge_extremes(runner.run_tasks(tasks, "Finding extreme values", _count_range_rows(row_ranges)))


def _collect_range_extremes(source: Source, row_range: RowRange, columns: Array, batch_rows: int) -> GroupExtremes:
    return collect_sparse_extremes(source.read(row_range, batch_rows), row_range[0], columns)


def _estimate_density(profilers: Sequence[NumericProfiler], feature_columns: Array, column_types: Array) -> float:
    """Return the smoothed fraction of sampled feature values that are nonzero. Every category counts as nonzero."""
    is_categorical = column_types[feature_columns] == ColumnType.CATEGORY
    n_sampled_rows = sum(profiler.n_sampled_rows for profiler in profilers)
    n_nonzero = sum(profiler.count_nonzero(feature_columns[~is_categorical]) for profiler in profilers)
    n_nonzero += n_sampled_rows * int(is_categorical.sum())
    return (n_nonzero + 1) / (n_sampled_rows * len(feature_columns) + 1)


def sample_row_indices(n_rows: int, n_sampled: int) -> Array:
    """Return ascending row indices: one pseudorandom, reproducible row from each of `n_sampled` equal ranges."""
    bounds = np.arange(n_sampled + 1) * n_rows // max(n_sampled, 1)
    fractions = np.empty(n_sampled)
    fill_uniform(_SAMPLE_KEY, fractions)
    return bounds[:-1] + (fractions * np.diff(bounds)).astype(np.int64)


def _slice_sample(sample_rows: Array, start: int, stop: int) -> Array:
    """Return the entries of ascending `sample_rows` that are in [start, stop), relative to `start`."""
    first_index, stop_index = np.searchsorted(sample_rows, [start, stop])
    return sample_rows[first_index:stop_index] - start


def _profile_row_range(
    source: Source,
    row_range: RowRange,
    max_bins: int,
    collects_classes: bool,
    batch_rows: int,
    check_memory: Callable[[int, int], ReadPlan],
) -> ColumnProfile:
    """Profile one row range. `check_memory(n_pairs, category_bytes)` raises if the profile exceeds the budget."""
    n_columns = len(source.column_types)
    sample_rows = sample_row_indices(source.n_rows, compute_edge_sample_size(source.n_rows, n_columns, max_bins))
    max_distinct_values = min(max_bins, source.n_rows)
    numeric_profiler: NumericProfiler
    if source.table.n_entries is None:
        numeric_profiler = DenseProfiler(n_columns, max_distinct_values, len(_slice_sample(sample_rows, *row_range)))
    else:
        numeric_profiler = SparseProfiler(max_distinct_values)
    categorical_columns = np.flatnonzero(source.column_types == ColumnType.CATEGORY).tolist()
    category_profilers = {column: CategoryProfiler() for column in categorical_columns}
    profile = ColumnProfile(numeric_profiler, category_profilers, TargetProfiler(collects_classes))

    first_row = row_range[0]
    for batch in source.read(row_range, batch_rows):
        sampled_rows = _slice_sample(sample_rows, first_row, first_row + batch.n_rows)
        if isinstance(numeric_profiler, DenseProfiler) and len(sample_rows) < source.n_rows:
            numeric_profiler.add_extremes(batch, first_row)
        first_row += batch.n_rows
        profile.target_profiler.add_batch(batch, sampled_rows)
        batch, sampled_rows = _drop_zero_weight_rows(batch, sampled_rows)
        if batch.n_rows:
            numeric_profiler.add_batch(batch, sampled_rows)
            for column, categorical_column in batch.categorical_columns.items():
                category_profilers[column].add_batch(categorical_column, sampled_rows)
        check_memory(profile.n_sparse_pairs // 2, profile.category_bytes)  # up to half of the pairs are duplicates
    return profile


def _drop_zero_weight_rows(batch: Batch, sampled_rows: Array) -> tuple[Batch, Array]:
    """Return the rows with positive weight, and the indices of the sampled rows among them."""
    if batch.weights is None or batch.weights.all():
        return batch, sampled_rows
    weighted_rows = np.flatnonzero(batch.weights)
    weighted_sampled_rows = sampled_rows[batch.weights[sampled_rows] > 0]
    return batch.take(weighted_rows), np.searchsorted(weighted_rows, weighted_sampled_rows)
