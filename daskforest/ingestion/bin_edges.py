"""Compute the bin edges of a numeric column from its values, for dense and sparse tables alike.

Terms:

- `sample_stride`: the number of table rows per sampled row. It is 1 if the sample is the whole table.
- ranks: for ascending distinct `values`, `ranks[i]` estimates the number of table rows below `values[i]`, and the
  last entry is the total.
- boundary: the index in `values` of the first value of a bin.
- gap: an unusually wide empty interval between two consecutive values.
- residual: the difference between a 64-bit integer and its nearest float64. Values and edges that need one are
  complex numbers, with the residual as the imaginary component, because NumPy sorts those lexicographically.
"""

import math
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import numpy as np

from daskforest.core.dtypes import Array
from daskforest.core.params import BinningParams
from daskforest.ingestion.extremes import ColumnTails
from daskforest.kernels.common.hashing import derive_key, fill_uniform
from daskforest.kernels.ingest import edges as kernels
from daskforest.kernels.ingest.binning import write_midpoints
from daskforest.kernels.ingest.boundaries import add_boundaries, append_values
from daskforest.kernels.ingest.edges import (
    EXTREMES_GROUP_COUNT,
    UNRESOLVED_EDGE_COUNT,
    StackedTails,
    allocate_workspace,
)
from daskforest.runtime.runner import Runner
from daskforest.runtime.tasks import create_task

ResultT = TypeVar("ResultT")

MAX_UNPADDED_VALUES = 16  # a column with at most this many distinct values gets no extra edges inside its gaps

_RANDOM_EDGES_KEY = 2
_NEIGHBORS_OF_ZERO = np.array([-5e-324, 5e-324])  # the float64 values closest to zero
_NO_TAILS = StackedTails(np.empty((0, 0)), np.empty((0, 0)), np.empty(0, np.int64), np.empty(0), np.empty(0))
_MAX_TAIL_VALUES = 2 * EXTREMES_GROUP_COUNT  # one minimum and one maximum per group of rows
_MIN_VALUES_PER_TASK = 2**17
_MAX_VALUES_PER_TASK = 2**18


class BinEdges(NamedTuple):
    """The bin edges of all features. `Schema` documents the fields, which have the same names there."""

    feature_columns: Array
    bin_edges: Array
    edge_offsets: Array
    edge_residuals: Array

    @classmethod
    def from_edge_counts(cls, columns: Array, edges: Array, edge_counts: Array) -> "BinEdges":
        """Build from the concatenated `edges` of `columns`, which are complex if they have residuals.

        A table needs at least one feature, so if `columns` is empty, column 0 becomes a feature without edges.
        """
        has_residuals = np.iscomplexobj(edges) and edges.imag.any()
        residuals = edges.imag.copy() if has_residuals else np.empty(0)
        if not len(columns):
            columns = np.zeros(1)
            edge_counts = np.zeros(1)
        offsets = np.cumsum(np.insert(edge_counts, 0, 0), dtype=np.int64)
        return cls(columns.astype(np.int64), edges.real.copy(), offsets, residuals)


class _WeightedValues(NamedTuple):
    """Sorted values, of which only those in [low, high] are used. The fields are arguments of `append_values`."""

    values: Array
    weights: Array  # the number of table rows that each value represents, or one number for all values
    low: float = -np.inf
    high: float = np.inf


def map_columns(
    function: Callable[[Array], list[ResultT]], n_columns: int, n_sampled_rows: int, runner: Runner
) -> list[ResultT]:
    """Call `function(indices)` on ranges of column indices in local threads, and concatenate the results."""
    n_values = n_columns * n_sampled_rows
    n_parallel_tasks = min(n_values // _MIN_VALUES_PER_TASK, runner.local_resources.n_threads)
    n_tasks = max(n_values // _MAX_VALUES_PER_TASK, n_parallel_tasks)
    index_groups = np.array_split(np.arange(n_columns), max(1, min(n_tasks, n_columns)))
    tasks = [create_task(_call_with_indices, callee=function, indices=indices) for indices in index_groups]
    return [result for task_results in runner.local_runner.run_tasks(tasks) for result in task_results]


def _call_with_indices(callee: Callable[[Array], list[ResultT]], indices: Array) -> list[ResultT]:
    return callee(indices)


def compute_exact_edges(values: Array, max_bins: int) -> Array:
    """Return edges that put each of at most `max_bins` distinct, ascending values in a separate bin.

    Unused bins become empty padding bins inside gaps; `kernels.append_padding_edges` explains why.
    """
    edges = _compute_boundary_edges(values, np.arange(1, len(values)))
    if len(values) <= MAX_UNPADDED_VALUES:
        return edges
    real_values = np.ascontiguousarray(values.real)
    workspace = allocate_workspace(len(values), max_bins)
    n_gaps = kernels.find_gaps(real_values, np.empty(0), max_bins, workspace)
    if not n_gaps:
        return edges
    kernels.mark_gaps(len(values), n_gaps, workspace)
    gaps = workspace.gaps[:n_gaps]
    padding_edges = workspace.inner_edges[: max_bins - len(values)]
    n_padding_edges = kernels.append_padding_edges(real_values, gaps, workspace.is_boundary, padding_edges, 0)
    return np.union1d(edges, padding_edges[:n_padding_edges])


def _compute_boundary_edges(values: Array, boundaries: Array) -> Array:
    """Return an edge that separates `values[i - 1]` from `values[i]` for each i in `boundaries`."""
    if np.iscomplexobj(values):
        # Consecutive large integers have no float between them. A value on an edge is in the lower bin.
        return values[boundaries - 1]
    pairs = np.empty(2 * len(boundaries))
    pairs[::2] = values[boundaries - 1]
    pairs[1::2] = values[boundaries]
    midpoints = np.empty(len(pairs))
    write_midpoints(pairs, midpoints)
    return midpoints[::2].copy()


def select_boundaries(values: Array, ranks: Array, max_bins: int) -> Array:
    """Partition distinct, ascending `values` into at most `max_bins` bins, and return all boundaries except 0."""
    if len(values) <= max_bins:
        return np.arange(1, len(values))
    workspace = allocate_workspace(len(values), max_bins)
    n_gaps = kernels.find_gaps(values, ranks, max_bins, workspace)
    kernels.mark_gaps(len(values), n_gaps, workspace)
    is_boundary = workspace.is_boundary[: len(values) + 1]
    add_boundaries(values, ranks, max_bins, workspace.heap, is_boundary)
    return is_boundary.nonzero()[0][1:-1]


def compute_batch_edges(
    samples: Array, tails: StackedTails | None, sample_stride: float, max_bins: int
) -> list[Array | None]:
    """Compute the edges of many columns in one kernel call, with the same results as `compute_edges`.

    `samples` is real, has shape [n_columns, n_sampled_rows] and is sorted in place. The result is None for a column
    that the kernel does not handle, which the caller must pass to `compute_edges`.
    """
    samples.sort(axis=1)
    capacity = samples.shape[1] + _MAX_TAIL_VALUES
    values = np.empty(capacity)
    ranks = np.empty(capacity + 1)
    workspace = allocate_workspace(capacity, max_bins)
    edges = np.empty((len(samples), max_bins))
    edge_counts = np.empty(len(samples), np.int64)
    kernels.compute_batch_edges(
        samples, np.array([sample_stride]), tails or _NO_TAILS, max_bins, values, ranks, workspace, edges, edge_counts
    )
    return [
        None if n_edges == UNRESOLVED_EDGE_COUNT else column_edges[:n_edges]
        for column_edges, n_edges in zip(edges, edge_counts.tolist(), strict=True)
    ]


def compute_edges(
    sample: Array, tails: ColumnTails | None, sample_stride: float, column: int, binning: BinningParams
) -> Array:
    """Return the edges of a column that has more distinct values than bins.

    `sample` is complex if it has residuals. `tails` is None if the sample is the whole table. `column` only seeds the
    edges of `binning="random"`.
    """
    max_bins = binning.n_bins
    if binning.method == "random":
        return _draw_random_edges(sample.real, column, max_bins)
    values, ranks = _rank_values(np.sort(sample), tails, sample_stride)
    if len(values) <= max_bins:
        has_unused_bins = len(values) + len(_NEIGHBORS_OF_ZERO) <= max_bins
        if has_unused_bins and not np.iscomplexobj(values) and (values == 0).any():
            # The sample missed many values of a column that is nearly all zero. They must not get the bin of zero.
            values = np.union1d(values, _NEIGHBORS_OF_ZERO)
        return compute_exact_edges(values, max_bins)
    workspace = allocate_workspace(len(values), max_bins)
    has_tails = tails is not None
    n_inner_edges = kernels.select_edges(np.ascontiguousarray(values.real), ranks, has_tails, max_bins, workspace)
    boundaries = workspace.is_boundary[: len(values)].nonzero()[0][1:]
    edges = _compute_boundary_edges(values, boundaries)
    return np.union1d(edges, workspace.inner_edges[:n_inner_edges]) if n_inner_edges else edges


def _draw_random_edges(sample: Array, column: int, max_bins: int) -> Array:
    """Draw edges uniformly between the sample's finite minimum and maximum."""
    finite_values = sample[np.isfinite(sample)].astype(np.float64) + 0.0  # adding 0.0 turns -0.0 into 0.0
    if not len(finite_values):
        return finite_values
    fractions = np.empty(max_bins - 1)
    fill_uniform(derive_key(_RANDOM_EDGES_KEY, column), fractions)
    return np.unique(finite_values.min() * (1 - fractions) + finite_values.max() * fractions)


def _rank_values(sorted_sample: Array, tails: ColumnTails | None, sample_stride: float) -> tuple[Array, Array]:
    """Return the distinct values of the sample and the tails, and their ranks."""
    capacity = len(sorted_sample) + _MAX_TAIL_VALUES
    values = np.empty(capacity, np.promote_types(sorted_sample.dtype, np.float64))
    ranks = np.empty(capacity + 1)
    ranks[0] = 0
    n_values = 0
    for weighted_values in _replace_sample_tails(sorted_sample, tails, sample_stride):
        n_values = append_values(*weighted_values, values, ranks, n_values)
    return values[:n_values], ranks[: n_values + 1]


def _replace_sample_tails(
    sorted_sample: Array, tails: ColumnTails | None, sample_stride: float
) -> list[_WeightedValues]:
    """Return the sample with its outermost values replaced by `tails`, as consecutive ascending sequences."""
    sample_weight = np.array([sample_stride])
    if tails is None or not len(tails.lower):
        return [_WeightedValues(sorted_sample, sample_weight)]
    low, high = tails.lower[-1], tails.upper[0]
    if low <= high and not np.iscomplexobj(sorted_sample):
        return [
            _WeightedValues(tails.lower, tails.lower_weights),
            _WeightedValues(sorted_sample, sample_weight, low, high),
            _WeightedValues(tails.upper, tails.upper_weights),
        ]
    # The tails overlap, or can tie with integers that have residuals, so the concatenation must be sorted.
    inner_values = sorted_sample[(low <= sorted_sample.real) & (sorted_sample.real <= high)]
    values = np.concatenate([tails.lower, inner_values, tails.upper])
    weights = np.concatenate([tails.lower_weights, sample_weight.repeat(len(inner_values)), tails.upper_weights])
    sort_indices = np.argsort(values, kind="stable")
    return [_WeightedValues(values[sort_indices], weights[sort_indices])]


def estimate_bin_values(edges: Array) -> Array:
    """Return a representative value for each of the `len(edges) + 1` bins.

    The values are relative to the middle edge, and scaled by a power of two so that sums of their squares cannot
    overflow. A value is the center of its bin if both adjacent bins are equally wide. Otherwise it is closer to the
    narrower one, because a bin that extends into a gap has its rows at the opposite end. The two unbounded bins are
    assumed to be as wide as their neighbors.
    """
    finite_edges = edges[np.isfinite(edges)]
    if len(finite_edges) < 2 or finite_edges[0] == finite_edges[-1]:
        return np.linspace(-1, 1, len(edges) + 1)
    _, max_exponent = math.frexp(np.abs(finite_edges).max())
    edges = np.ldexp(edges.clip(finite_edges[0], finite_edges[-1]), -max_exponent)
    padded_widths = np.pad(np.diff(edges), 2, mode="edge")
    left_widths, widths, right_widths = padded_widths[:-2], padded_widths[1:-1], padded_widths[2:]
    lower_bounds = np.insert(edges, 0, edges[0] - widths[0]) - edges[len(edges) // 2]
    neighbor_widths = left_widths + right_widths
    # With few bins, their widths do not indicate the local density, so the centers are used.
    is_off_center = (neighbor_widths > 0) & (len(edges) >= MAX_UNPADDED_VALUES)
    fractions = np.divide(left_widths, neighbor_widths, out=np.full(len(widths), 0.5), where=is_off_center)
    return np.maximum.accumulate(lower_bounds + fractions * widths)  # rounding must not reverse two bins
