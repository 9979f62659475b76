"""Compute a column's bin edges from its distinct values and their ranks.

`boundaries.py` defines `values`, `ranks`, `is_boundary`, *gaps*, *tails* and *quotas*. A gap is identified by the index
of the value after it. One edge lies in the middle of each wide gap, and one at each boundary that `add_boundaries`
selects. *Inner edges* are further edges inside gaps, of two kinds:

- *Guard edges*, near both sides of a gap, isolate a cluster of rows that the sample missed.
- *Padding edges*, around the middle of a gap, create empty bins that keep split thresholds inside the gap.
"""

import sys
from typing import NamedTuple

import numpy as np

from daskforest.core.dtypes import Array
from daskforest.core.jit import inlined, kernel
from daskforest.kernels.ingest.binning import compute_midpoint
from daskforest.kernels.ingest.boundaries import (
    BINS_PER_QUOTA,
    BinHeap,
    add_boundaries,
    allocate_heap,
    append_values,
    estimate_scales,
    list_gaps,
)

# Profiling records the minimum and maximum of each of this many groups of rows. The number is prime, so that rows with
# a regular period still fall in different groups.
EXTREMES_GROUP_COUNT = 251
UNRESOLVED_EDGE_COUNT = -1  # the edge count of a column whose edges `compute_batch_edges` leaves to its caller

_GAP_QUOTAS = 4
_INNER_EDGE_QUOTAS = 2
_MAX_CLUSTER_VALUES = 64
_MAX_PADDING_PAIRS = 4
_LARGE_TABLE_ROWS = 2**19  # from here on, the tail boundaries do not reach the outermost rows
_OUTER_VALUES = 128  # the values at each end of a large table that are searched for narrow gaps
_QUOTA_PER_OUTER_GAP = 4  # the quota divided by this is the number of such gaps at each end
_GUARD_DISTANCES = (1.0, 2.0, 4.0, 8.0)  # from each side of a gap, in units of that side's local scale
_MIN_NORMAL_FLOAT = sys.float_info.min


class EdgeWorkspace(NamedTuple):
    """The scratch and output arrays for selecting the edges of one column at a time."""

    gaps: Array  # int64: the index of the value after each gap, in order of priority
    gap_scores: Array  # float64
    candidates: Array  # int64: the gaps from which `gaps` is selected
    candidate_scores: Array  # float64
    is_boundary: Array  # bool[value_count + 1], or longer
    inner_edges: Array  # float64[max_bins]: edges inside gaps, in order of priority
    heap: BinHeap


class StackedTails(NamedTuple):
    """The outermost values of several columns. Column i has `lower[i, :counts[i]]`, and as many in `upper`."""

    lower: Array  # float64[n_columns, k], ascending
    upper: Array
    counts: Array
    weights: Array  # float64[k]: the number of rows that each value represents, from the outside inward
    reversed_weights: Array


def allocate_workspace(value_count: int, max_bins: int) -> EdgeWorkspace:
    """Return an uninitialized workspace for columns with up to `value_count` distinct values."""
    max_gaps = _GAP_QUOTAS * (max_bins // BINS_PER_QUOTA)
    capacity = max(value_count + 1, _OUTER_VALUES)
    return EdgeWorkspace(
        gaps=np.empty(max_gaps, np.int64),
        gap_scores=np.empty(max_gaps),
        candidates=np.empty(capacity, np.int64),
        candidate_scores=np.empty(capacity),
        is_boundary=np.empty(capacity, bool),
        inner_edges=np.empty(max_bins),
        heap=allocate_heap(max_bins),
    )


@inlined
def _append_best_gaps(candidate_count: int, start: int, stop: int, workspace: EdgeWorkspace) -> int:
    """Fill `gaps[start:stop]` with the best candidates that are not in `gaps[:start]`. Return the new length."""
    length = start
    for candidate in range(candidate_count if start < stop else 0):
        gap = workspace.candidates[candidate]
        score = workspace.candidate_scores[candidate]
        is_listed = False
        for index in range(start):
            is_listed |= workspace.gaps[index] == gap
        if is_listed or (length == stop and not score > workspace.gap_scores[stop - 1]):
            continue
        length = min(length + 1, stop)
        index = length - 1
        while index > start and score > workspace.gap_scores[index - 1]:
            workspace.gaps[index] = workspace.gaps[index - 1]
            workspace.gap_scores[index] = workspace.gap_scores[index - 1]
            index -= 1
        workspace.gaps[index] = gap
        workspace.gap_scores[index] = score
    return length


@kernel
def find_gaps(values: Array, ranks: Array, max_bins: int, workspace: EdgeWorkspace) -> int:
    """List the wide gaps in `workspace.gaps`, and return their number. `ranks` is empty if it is unknown.

    A large table also gets the gaps among each end's outermost values with the largest width times the rows beyond
    them. In a smooth tail that product is about constant, so a gap before a rare cluster stands out even if narrow.
    """
    gap_count = 0
    outer_count = min(_OUTER_VALUES, (len(values) + 1) // 2) - 1
    searched_end_count = 2 if len(ranks) and ranks[len(values)] >= _LARGE_TABLE_ROWS else 0
    for is_upper in range(searched_end_count):
        for candidate in range(outer_count):
            gap = len(values) - 1 - candidate if is_upper else 1 + candidate
            row_count = ranks[len(values)] - ranks[gap] if is_upper else ranks[gap]
            workspace.candidates[candidate] = gap
            workspace.candidate_scores[candidate] = (values[gap] - values[gap - 1]) * row_count
        stop = gap_count + max_bins // BINS_PER_QUOTA // _QUOTA_PER_OUTER_GAP
        gap_count = _append_best_gaps(outer_count, gap_count, stop, workspace)
    candidate_count = list_gaps(values, max_bins, workspace.candidates, workspace.candidate_scores)
    return _append_best_gaps(candidate_count, gap_count, len(workspace.gaps), workspace)


@kernel
def mark_gaps(value_count: int, gap_count: int, workspace: EdgeWorkspace) -> None:
    """Make the gaps, and both ends of the values, the only boundaries."""
    for index in range(value_count + 1):
        workspace.is_boundary[index] = index == 0 or index == value_count
    for index in range(gap_count):
        workspace.is_boundary[workspace.gaps[index]] = True


@inlined
def _append_guard_edges(values: Array, ranks: Array, gaps: Array, max_bins: int, edges: Array) -> int:
    """Write edges near both sides of the gaps, so that a cluster that the sample missed there gets a separate bin.

    Return their number. All gaps get their nearest edges before any gets more distant ones. Gaps among the outermost
    rows need none, because the group extremes include those rows.
    """
    edge_count = 0
    for factor in _GUARD_DISTANCES:
        for gap in gaps:
            if min(ranks[gap], ranks[len(values)] - ranks[gap]) <= EXTREMES_GROUP_COUNT / 2:
                continue
            low = values[gap - 1]
            high = values[gap]
            scales = estimate_scales(values, gap, max_bins)
            for is_upper in range(2):
                side = high if is_upper else low
                # Beside an isolated value the scale is 0, and the edge must still clear its rounding to float32.
                distance = min(
                    max(factor * scales[is_upper], abs(side) * 2.0**-20 + _MIN_NORMAL_FLOAT), (high - low) / 3
                )
                edge = side - distance if is_upper else side + distance
                is_new = edge_count < len(edges) and low < edge < high
                for index in range(edge_count if is_new else 0):
                    is_new &= edges[index] != edge
                if is_new:
                    edges[edge_count] = edge
                    edge_count += 1
    return edge_count


@inlined
def _count_cluster_values(values: Array, is_boundary: Array, gap: int, step: int) -> int:
    """Count the values from `gap` to the next boundary in the direction `step`, which is 1 or -1.

    Return 0 unless they form a small cluster: at most _MAX_CLUSTER_VALUES values, with a range narrower than the gap.
    """
    cluster_size = 1
    while cluster_size <= _MAX_CLUSTER_VALUES and not is_boundary[gap + step * cluster_size]:
        cluster_size += 1
    start = min(gap, gap + step * cluster_size)
    if cluster_size > _MAX_CLUSTER_VALUES:
        return 0
    return cluster_size if values[start + cluster_size - 1] - values[start] < values[gap] - values[gap - 1] else 0


@kernel
def append_padding_edges(values: Array, gaps: Array, is_boundary: Array, edges: Array, edge_count: int) -> int:
    """Append edges of empty bins in the middle of each gap beside a small cluster, and return the new `edge_count`.

    A threshold lies midway between a node's occupied bins. With as many empty bins in the gap as the cluster has, it
    stays in the gap even if the node holds only the cluster's far end. `is_boundary` is from `mark_gaps`.
    """
    for gap in gaps:
        low = values[gap - 1]
        high = values[gap]
        cluster_size = max(
            _count_cluster_values(values, is_boundary, gap, -1), _count_cluster_values(values, is_boundary, gap, 1)
        )
        pair_count = min(cluster_size // 2, _MAX_PADDING_PAIRS)
        for step in range(1, pair_count + 1):
            offset = (high - low) * step / (4 * pair_count)
            for edge in (low / 2 + high / 2 - offset, low / 2 + high / 2 + offset):
                if low < edge < high and edge_count < len(edges):
                    edges[edge_count] = edge
                    edge_count += 1
    return edge_count


@kernel
def select_edges(values: Array, ranks: Array, has_tails: bool, max_bins: int, workspace: EdgeWorkspace) -> int:
    """Fill `workspace.is_boundary` and `workspace.inner_edges`, and return the number of inner edges.

    There must be more than `max_bins` values. `has_tails` means that they are a sample, extended by the group extremes.
    """
    gap_count = find_gaps(values, ranks, max_bins, workspace)
    mark_gaps(len(values), gap_count, workspace)
    gaps = workspace.gaps[:gap_count]
    is_boundary = workspace.is_boundary[: len(values) + 1]
    inner_edges = workspace.inner_edges[: _INNER_EDGE_QUOTAS * (max_bins // BINS_PER_QUOTA)]
    inner_count = _append_guard_edges(values, ranks, gaps, max_bins, inner_edges) if has_tails else 0
    inner_count = append_padding_edges(values, gaps, is_boundary, inner_edges, inner_count)
    add_boundaries(values, ranks, max_bins - inner_count, workspace.heap, is_boundary)
    return inner_count


@inlined
def _write_edges(values: Array, inner_count: int, workspace: EdgeWorkspace, edges: Array) -> int:
    """Write the union of the boundaries' midpoints and the inner edges, ascending, and return its length."""
    edge_count = 0
    for index in range(1, len(values)):
        if workspace.is_boundary[index]:
            edges[edge_count] = compute_midpoint(values[index - 1], values[index])
            edge_count += 1
    for edge in workspace.inner_edges[:inner_count]:
        position = edge_count
        while position > 0 and edges[position - 1] > edge:
            position -= 1
        if position == 0 or edges[position - 1] != edge:
            for index in range(edge_count, position, -1):
                edges[index] = edges[index - 1]
            edges[position] = edge
            edge_count += 1
    return edge_count


@kernel
def compute_batch_edges(
    samples: Array,
    sample_weight: Array,
    tails: StackedTails,
    max_bins: int,
    values: Array,
    ranks: Array,
    workspace: EdgeWorkspace,
    edges: Array,
    counts: Array,
) -> None:
    """Write the edges of each sorted column `samples[i]` to `edges[i, :counts[i]]`, all in one release of the GIL.

    A column's count is UNRESOLVED_EDGE_COUNT if it has at most `max_bins` values, or if its tails overlap. `tails` has
    no rows if the sample is the whole table. `sample_weight[0]` is the number of rows that a sampled value represents.
    `values` and `ranks` are scratch space.
    """
    for column in range(len(samples)):
        tail_count = tails.counts[column] if len(tails.counts) else 0
        ranks[0] = 0
        value_count = 0
        low = -np.inf
        high = np.inf
        if tail_count:
            low = tails.lower[column, tail_count - 1]
            high = tails.upper[column, 0]
            value_count = append_values(
                tails.lower[column, :tail_count], tails.weights, -np.inf, np.inf, values, ranks, 0
            )
        value_count = append_values(samples[column], sample_weight, low, high, values, ranks, value_count)
        if tail_count:
            upper_tail = tails.upper[column, :tail_count]
            upper_weights = tails.reversed_weights[len(tails.weights) - tail_count :]
            value_count = append_values(upper_tail, upper_weights, -np.inf, np.inf, values, ranks, value_count)
        counts[column] = UNRESOLVED_EDGE_COUNT
        if low <= high and value_count > max_bins:
            inner_count = select_edges(
                values[:value_count], ranks[: value_count + 1], len(tails.counts) > 0, max_bins, workspace
            )
            counts[column] = _write_edges(values[:value_count], inner_count, workspace, edges[column])
