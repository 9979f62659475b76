"""Partition a column's distinct values into bins.

`values` is float64[m], ascending and without NaN. `ranks` is float64[m + 1]: `ranks[i]` estimates the number of rows
below `values[i]`, and `ranks[m]` is the total. `is_boundary` is bool[m + 1]: true at each bin's first value, and at m.

A *gap* is a wide empty interval between two consecutive values, not a missing value. A *tail* is the outermost range
of values at either end. A *quota* is `max_bins / BINS_PER_QUOTA` boundaries: the unit in which boundaries are allotted
to tails, gaps and wide bins, so that the allotments scale with `max_bins`.

All arithmetic is IEEE `+ - * /` and `sqrt`, so every machine selects the same boundaries.
"""

import math
from typing import NamedTuple

import numpy as np

from daskforest.core.dtypes import Array
from daskforest.core.jit import inlined, kernel, unsigned
from daskforest.kernels.common.intrinsics import select_branchless

BINS_PER_QUOTA = 16

_TAIL_STEP = 3.5  # divided by the quota: the relative decrease of the rank from one tail boundary to the next
_TAIL_STEP_GROWTH = 6.0  # divided by the quota: how fast that step grows in the outermost quarter of the boundaries
_TAIL_FRACTIONS = (0.5, 0.02, 0.001)  # of the rows, from one end: the median, and the start and end of a tail
_NORMAL_TAIL_LENGTH = 0.5  # a normal distribution's tail, relative to its distance from the median
_MIN_TAIL_BIN_ROWS = 2.0  # in a normal tail; smaller bins come only from gaps and from splits by width
_QUOTA_PER_WIDTH_SPLIT = 2  # the quota divided by this is the number of splits of the widest bins
_GAP_WINDOW = 64  # the minimum number of neighbouring values from which a local scale is estimated
_SCALES_PER_WINDOW = 4.0  # the local scale is the range of those values divided by this


class BinHeap(NamedTuple):
    """A max-heap of the bins that hold several values. Each array has `max_bins` entries."""

    priorities: Array  # float64
    starts: Array  # int64: the index of the bin's first value
    stops: Array  # int64


def allocate_heap(max_bins: int) -> BinHeap:
    """Return uninitialized arrays for a heap. The functions that use it track its size."""
    return BinHeap(np.empty(max_bins), np.empty(max_bins, np.int64), np.empty(max_bins, np.int64))


@kernel
def append_values(
    source: Array, weights: Array, low: float, high: float, values: Array, ranks: Array, n_values: int
) -> int:
    """Append the entries of sorted `source` that lie in [low, high] to the `n_values` distinct `values`.

    `weights` has the number of rows that each entry represents, or one number for all. `source` and `values` may be
    complex. Extend `ranks` to match, and return the new number of values.
    """
    rank = ranks[n_values]
    weight_stride = 1 if len(weights) > 1 else 0
    for index in range(len(source)):
        value = source[unsigned(index)] + 0.0  # turns -0.0 into 0.0
        if low <= value.real <= high:
            if n_values == 0 or value != values[unsigned(n_values - 1)]:
                values[unsigned(n_values)] = value
                ranks[unsigned(n_values)] = rank
                n_values += 1
            rank += weights[unsigned(index * weight_stride)]
    ranks[n_values] = rank
    return n_values


@inlined
def _compute_window_length(value_count: int, max_bins: int) -> int:
    """Return the number of values on one side of a gap that determine the local scale."""
    return min(max(_GAP_WINDOW, value_count // max_bins), value_count // 2)


@inlined
def estimate_scales(values: Array, index: int, max_bins: int) -> tuple[float, float]:
    """Return the local scale of the values below, and of those above, the gap that precedes `values[index]`."""
    window = _compute_window_length(len(values), max_bins)
    below = values[index - 1] - values[max(index - 1 - window, 0)]
    above = values[min(index + window, len(values) - 1)] - values[index]
    return below / _SCALES_PER_WINDOW, above / _SCALES_PER_WINDOW


@inlined
def list_gaps(values: Array, max_bins: int, indices: Array, scores: Array) -> int:
    """List the gaps that exceed the smaller local scale beside them, and return their count.

    `indices` receives the index of the value after each gap, and `scores` the gap's width divided by that scale. A side
    with less than a full window of values has no scale.
    """
    window = _compute_window_length(len(values), max_bins)
    gap_count = 0
    for index in range(1, len(values)):
        low = values[unsigned(index - 1)]
        high = values[unsigned(index)]
        below = low - values[unsigned(index - 1 - window)] if index > window else np.inf
        above = values[unsigned(index + window)] - high if index + window < len(values) else np.inf
        scale = min(below, above) / _SCALES_PER_WINDOW
        if high - low > scale:
            indices[gap_count] = index
            scores[gap_count] = (high - low) / scale
            gap_count += 1
    return gap_count


@kernel
def add_boundaries(values: Array, ranks: Array, max_bins: int, heap: BinHeap, is_boundary: Array) -> None:
    """Add boundaries until there are `max_bins` bins: in the tails, then by row count, and last in the widest bins."""
    quota = (max_bins + 1) // BINS_PER_QUOTA
    value_count = len(values)
    bin_size = _estimate_bin_size(ranks, max_bins)
    body_start = _mark_tail(values, ranks, bin_size, quota, False, is_boundary)
    body_stop = _mark_tail(values, ranks, bin_size, quota, True, is_boundary)
    unused_bin_count = max_bins
    for index in range(value_count):
        unused_bin_count -= is_boundary[unsigned(index)]
    width_split_count = min(math.ceil(quota / _QUOTA_PER_WIDTH_SPLIT), unused_bin_count)
    if body_start < body_stop:
        bin_size = _estimate_bin_size(ranks[body_start : body_stop + 1], unused_bin_count - width_split_count + 1)
    _split_bins(values, ranks, unused_bin_count - width_split_count, bin_size, False, heap, is_boundary)
    _split_bins(values, ranks, width_split_count, bin_size, True, heap, is_boundary)


@inlined
def _estimate_bin_size(ranks: Array, bin_count: int) -> float:
    """Return the rows per bin if each value with more rows than that counts as exactly one bin."""
    total_rows = ranks[len(ranks) - 1] - ranks[0]
    bin_size = total_rows / bin_count
    while True:
        frequent_count = 0
        frequent_rows = 0.0
        for index in range(len(ranks) - 1):
            row_count = ranks[unsigned(index + 1)] - ranks[unsigned(index)]
            if row_count > bin_size:
                frequent_count += 1
                frequent_rows += row_count
        next_bin_size = (total_rows - frequent_rows) / max(bin_count - frequent_count, 1)
        if not 0.0 < next_bin_size < bin_size or frequent_count == 0:
            return bin_size
        bin_size = next_bin_size


@inlined
def _search_sorted(array: Array, target: float, low: int, high: int) -> int:
    """Return the first index in [low, high) whose entry is above `target`, or `high`."""
    while low < high:
        middle = (low + high) >> 1
        is_above = array[unsigned(middle)] > target
        low = select_branchless(is_above, low, middle + 1)
        high = select_branchless(is_above, middle, high)
    return low


@inlined
def _find_nearest_rank(ranks: Array, target: float, low: int, high: int) -> int:
    """Return the index in [low, high] whose rank is nearest to `target`."""
    index = _search_sorted(ranks, target, low, high)
    return index - 1 if index > low and target - ranks[index - 1] <= ranks[index] - target else index


@inlined
def _get_tail_value(values: Array, ranks: Array, fraction: float, is_upper: bool) -> float:
    """Return the quantile that has `fraction` of the rows between it and one end of the column."""
    rank = ranks[len(values)] * (1.0 - fraction if is_upper else fraction)
    return values[_search_sorted(ranks, rank, 1, len(values)) - 1]


@inlined
def _compute_tail_factor(values: Array, ranks: Array, is_upper: bool) -> float:
    """Return the resolution of a tail: 1 for a normal one, up to 2 for a longer one, down to 0.5 for a bounded one."""
    median = _get_tail_value(values, ranks, _TAIL_FRACTIONS[0], is_upper)
    start = _get_tail_value(values, ranks, _TAIL_FRACTIONS[1], is_upper)
    end = _get_tail_value(values, ranks, _TAIL_FRACTIONS[2], is_upper)
    factor = math.sqrt(abs(end - start) / abs(start - median) / _NORMAL_TAIL_LENGTH)
    if math.isnan(factor):  # the quantiles are equal or infinite
        return 1.0
    return min(max(factor, 0.5), 2.0)


@inlined
def _mark_tail(values: Array, ranks: Array, bin_size: float, quota: int, is_upper: bool, is_boundary: Array) -> int:
    """Mark up to `4 * quota` boundaries at geometrically decreasing distances, in rows, from one end of the column.

    The innermost bin has `bin_size` rows. Return the innermost boundary.
    """
    factor = _compute_tail_factor(values, ranks, is_upper)
    quota = int(np.rint(quota * factor))
    min_rows = _MIN_TAIL_BIN_ROWS / (factor * factor * factor)
    last = len(values)
    innermost = last if is_upper else 0
    if quota == 0:
        return innermost
    step = _TAIL_STEP / quota
    distance = bin_size * (1.0 + step) / step
    for boundary_number in range(2 * quota):
        index = _find_nearest_rank(ranks, ranks[last] - distance if is_upper else distance, 0, last)
        is_boundary[index] = True
        if boundary_number == 0:
            innermost = index
        if 2 * boundary_number >= 3 * quota:
            step *= 1.0 + _TAIL_STEP_GROWTH / quota
        distance = min(distance / (1.0 + step), distance - min_rows)
        if distance < min_rows:
            break
    return innermost


@inlined
def _split_bins(
    values: Array, ranks: Array, n_splits: int, bin_size: float, by_width: bool, heap: BinHeap, is_boundary: Array
) -> None:
    """Split the bin with the highest priority, `n_splits` times.

    With `by_width`, the priority follows the bin's squared quantization error, and the split is at its midrange.
    Otherwise the priority is its row count, and both new bins get about a whole multiple of `bin_size` rows.
    """
    heap_size = start = 0
    for stop in range(1, len(is_boundary)):
        if is_boundary[unsigned(stop)]:
            heap_size = _push_bin(heap, heap_size, values, ranks, start, stop, by_width)
            start = stop
    for _ in range(n_splits):
        if heap_size == 0:
            return
        start = heap.starts[0]
        stop = heap.stops[0]
        heap_size = _pop_bin(heap, heap_size)
        if by_width:
            index = _search_sorted(values, values[start] / 2 + values[stop - 1] / 2, start + 1, stop - 1)
        else:
            row_count = ranks[stop] - ranks[start]
            bin_count = max(2.0, np.rint(row_count / bin_size))
            target = ranks[start] + row_count * np.floor(bin_count / 2) / bin_count
            index = _find_nearest_rank(ranks, target, start + 1, stop - 1)
        is_boundary[index] = True
        heap_size = _push_bin(heap, heap_size, values, ranks, start, index, by_width)
        heap_size = _push_bin(heap, heap_size, values, ranks, index, stop, by_width)


@inlined
def _write_heap_entry(heap: BinHeap, slot: int, priority: float, start: int, stop: int) -> None:
    heap.priorities[unsigned(slot)] = priority
    heap.starts[unsigned(slot)] = start
    heap.stops[unsigned(slot)] = stop


@inlined
def _push_bin(heap: BinHeap, heap_size: int, values: Array, ranks: Array, start: int, stop: int, by_width: bool) -> int:
    """Add the bin of `values[start:stop]` if it can be split. Return the new length of the heap."""
    if stop - start < 2:
        return heap_size
    priority = ranks[stop] - ranks[start]
    if by_width:
        priority = math.sqrt(priority) * (values[stop - 1] - values[start])
    slot = heap_size
    while slot > 0 and heap.priorities[unsigned((slot - 1) // 2)] < priority:
        parent = (slot - 1) // 2
        _write_heap_entry(
            heap, slot, heap.priorities[unsigned(parent)], heap.starts[unsigned(parent)], heap.stops[unsigned(parent)]
        )
        slot = parent
    _write_heap_entry(heap, slot, priority, start, stop)
    return heap_size + 1


@inlined
def _pop_bin(heap: BinHeap, heap_size: int) -> int:
    """Remove the first entry. Return the new length of the heap."""
    last = heap_size - 1
    slot = 0
    while 2 * slot + 1 < last:
        child = 2 * slot + 1
        if child + 1 < last and heap.priorities[unsigned(child + 1)] > heap.priorities[unsigned(child)]:
            child += 1
        if heap.priorities[unsigned(child)] <= heap.priorities[unsigned(last)]:
            break
        _write_heap_entry(
            heap, slot, heap.priorities[unsigned(child)], heap.starts[unsigned(child)], heap.stops[unsigned(child)]
        )
        slot = child
    _write_heap_entry(
        heap, slot, heap.priorities[unsigned(last)], heap.starts[unsigned(last)], heap.stops[unsigned(last)]
    )
    return last
