"""Build the gradient histogram of a node from its rows.

A *histogram* is int64[3, n_total_bins]: the gradient sum, hessian sum and row count of each bin. The bins of all
features are concatenated, and `bin_offsets[feature]` is the position of a feature's first bin.

Rows are accumulated as *gradient pairs* (see `losses`), which are unpacked once for each bin. Dense rows are first
gathered into a *tile*, a contiguous buffer of up to 2,048 rows by 32 features. A *bundle* is several features with
few bins that were combined into one column; its sums are distributed to the features' bins afterwards.
"""

from typing import NamedTuple

import numpy as np

from daskforest.core.dtypes import Array, DenseOrSparseView, DenseView, SparseView
from daskforest.core.jit import dispatch_by_layout, inlined, kernel, noinline, signed, unsigned
from daskforest.kernels.boosting.losses import ROW_COUNT_BITS
from daskforest.kernels.boosting.row_partition import BoostingRowPartition
from daskforest.kernels.common.intrinsics import copy_items, prefetch_item
from daskforest.kernels.common.simd import Vector, create_lane_indices, load_vector, store_vector

N_HISTOGRAM_STATISTICS = 3
GRADIENT_SUMS, HESSIAN_SUMS, ROW_COUNTS = range(N_HISTOGRAM_STATISTICS)  # the first axis of a histogram
N_BUNDLE_BINS = 2**14  # reserved for bundles at the end of `GradientAccumulator.bin_sums`

_ROW_COUNT_MASK = (1 << ROW_COUNT_BITS) - 1
_PREFETCH_DISTANCE_ROWS = 32
_TILE_ROWS = 2048
_TILE_FEATURES = 32
_GROUP_FEATURES = 4  # features that are accumulated in one loop; their bins fit in the L1 cache together


class GradientAccumulator(NamedTuple):
    """One thread's buffers for building histograms."""

    bin_offsets: Array  # int64[n_features + 1], followed by padding for an incomplete feature group
    n_features: int  # the columns of the view; a bundle is one column
    bin_sums: Array  # int64, flat: the sum of the gradient pairs in each bin; all zero between nodes
    tile_bin_indices: Array  # [_TILE_ROWS * _TILE_FEATURES], row-major
    tile_gradient_pairs: Array  # int64[2 * _TILE_ROWS]
    bundle_bin_map: Array = np.empty((0, 2), np.int32)  # rows of (bundle bin, feature bin that it is added to)


def create_gradient_accumulator(bin_offsets: Array, max_n_bins: int, bin_dtype: np.dtype) -> GradientAccumulator:
    """Allocate an accumulator without bundles.

    `bin_sums` is padded by `max_n_bins`, because a store validates bin indices only against that bound and not
    against the bin count of each feature.
    """
    return GradientAccumulator(
        bin_offsets=np.pad(bin_offsets, (0, _GROUP_FEATURES)),
        n_features=len(bin_offsets) - 1,
        bin_sums=np.zeros(2 * (bin_offsets[-1] + max_n_bins + N_BUNDLE_BINS), np.int64),
        tile_bin_indices=np.empty(_TILE_FEATURES * _TILE_ROWS, bin_dtype),
        tile_gradient_pairs=np.empty(2 * _TILE_ROWS, np.int64),
    )


@inlined
def _add_pair(bin_sums: Array, bin_index: int, pair: Vector) -> None:
    store_vector(bin_sums, 2 * signed(bin_index), load_vector(bin_sums, 2 * signed(bin_index), 2) + pair)


@noinline
def _fill_tile(
    bin_indices: Array,
    row_stride: int,
    n_features: int,
    rows: Array,
    n_rows: int,
    gradient_pairs: Array,
    accumulator: GradientAccumulator,
) -> None:
    """Copy the gradient pairs and the first `n_features` bin indices of `rows[:n_rows]` to the tile."""
    for index in range(n_rows):
        row = signed(rows[index])
        prefetch_row = signed(rows[unsigned(min(index + _PREFETCH_DISTANCE_ROWS, len(rows) - 1))])
        prefetch_item(bin_indices, prefetch_row * row_stride)
        prefetch_item(bin_indices, prefetch_row * row_stride + n_features - 1)
        prefetch_item(gradient_pairs, 2 * prefetch_row)
        store_vector(accumulator.tile_gradient_pairs, 2 * index, load_vector(gradient_pairs, 2 * row, 2))
        row_start = row * row_stride
        tile_start = index * _TILE_FEATURES
        if row_start + _TILE_FEATURES <= len(bin_indices):
            store_vector(accumulator.tile_bin_indices, tile_start, load_vector(bin_indices, row_start, _TILE_FEATURES))
        else:  # a full vector would read past the end of the array
            copy_items(bin_indices, row_start, accumulator.tile_bin_indices, tile_start, n_features)


@inlined
def _accumulate_tile_columns(
    tile: Array, bin_offsets: Array, n_features: int, n_rows: int, accumulator: GradientAccumulator
) -> None:
    """Add the tile's gradient pairs to the bins of its first `n_features` columns, at most four."""
    bin_sums = accumulator.bin_sums
    feature_sums = (
        bin_sums[2 * bin_offsets[0] :],
        bin_sums[2 * bin_offsets[1] :],
        bin_sums[2 * bin_offsets[2] :],
        bin_sums[2 * bin_offsets[3] :],
    )
    for index in range(n_rows):
        pair = load_vector(accumulator.tile_gradient_pairs, 2 * index, 2)
        _add_pair(feature_sums[0], tile[unsigned(index * _TILE_FEATURES)], pair)
        if n_features > 1:
            _add_pair(feature_sums[1], tile[unsigned(index * _TILE_FEATURES + 1)], pair)
        if n_features > 2:
            _add_pair(feature_sums[2], tile[unsigned(index * _TILE_FEATURES + 2)], pair)
        if n_features > 3:
            _add_pair(feature_sums[3], tile[unsigned(index * _TILE_FEATURES + 3)], pair)


@noinline
def _accumulate_feature_group(
    tile: Array, bin_offsets: Array, n_features: int, n_rows: int, accumulator: GradientAccumulator
) -> None:
    if n_features >= _GROUP_FEATURES:  # the constant argument compiles to a separate loop without branches
        _accumulate_tile_columns(tile, bin_offsets, _GROUP_FEATURES, n_rows, accumulator)
    else:
        _accumulate_tile_columns(tile, bin_offsets, n_features, n_rows, accumulator)


def _accumulate_dense_rows(
    view: DenseView, rows: Array, gradient_pairs: Array, accumulator: GradientAccumulator
) -> None:
    """Add the gradient pairs of `rows` to `accumulator.bin_sums`, tile by tile. `view` must be row-major."""
    for first_row in range(0, len(rows), _TILE_ROWS):
        n_rows = min(_TILE_ROWS, len(rows) - first_row)
        for first_feature in range(0, accumulator.n_features, _TILE_FEATURES):
            n_features = min(_TILE_FEATURES, accumulator.n_features - first_feature)
            bin_indices = view.bin_indices[first_feature:]
            _fill_tile(bin_indices, view.row_stride, n_features, rows[first_row:], n_rows, gradient_pairs, accumulator)
            for column in range(0, n_features, _GROUP_FEATURES):
                tile = accumulator.tile_bin_indices[column:]
                bin_offsets = accumulator.bin_offsets[first_feature + column :]
                _accumulate_feature_group(tile, bin_offsets, n_features - column, n_rows, accumulator)


def _accumulate_sparse_rows(
    view: SparseView, rows: Array, gradient_pairs: Array, accumulator: GradientAccumulator
) -> None:
    """Add the stored entries of `rows`. Each feature's zero bin gets the node's sum minus that of its entries."""
    bin_offsets = accumulator.bin_offsets
    bin_sums = accumulator.bin_sums
    node_sum = create_lane_indices(np.int64, 2) * 0
    for index in range(len(rows)):
        row = signed(rows[index])
        pair = load_vector(gradient_pairs, 2 * row, 2)
        node_sum += pair
        for entry in range(view.row_starts[row], view.row_starts[row + 1]):
            bin_index = bin_offsets[view.features[unsigned(entry)]] + signed(view.bin_indices[unsigned(entry)])
            _add_pair(bin_sums, bin_index, pair)
    for feature in range(accumulator.n_features):
        remainder = node_sum
        for bin_index in range(bin_offsets[feature], bin_offsets[feature + 1]):
            remainder = remainder - load_vector(bin_sums, 2 * bin_index, 2)
        _add_pair(bin_sums, bin_offsets[feature] + view.zero_bins[feature], remainder)


_accumulate_rows = dispatch_by_layout(_accumulate_dense_rows, _accumulate_sparse_rows)


@noinline
def build_gradient_histogram(
    view: DenseOrSparseView,
    partition: BoostingRowPartition,
    node_index: int,
    accumulator: GradientAccumulator,
    add_to_out: bool,
    out: Array,
) -> None:
    """Write the node's histogram to `out`, int64[3, n_total_bins], or add it to `out` if `add_to_out`."""
    start, stop = partition.node_row_ranges[node_index, 0], partition.node_row_ranges[node_index, 1]
    _accumulate_rows(view, partition.row_indices[start:stop], partition.gradient_pairs, accumulator)

    bin_sums = accumulator.bin_sums
    bundle_bin_map = accumulator.bundle_bin_map
    for entry in range(len(bundle_bin_map)):
        _add_pair(bin_sums, bundle_bin_map[entry, 1], load_vector(bin_sums, 2 * signed(bundle_bin_map[entry, 0]), 2))
    for entry in range(len(bundle_bin_map)):  # a separate loop, since a bundle bin occurs once for each feature
        bin_sums[unsigned(2 * bundle_bin_map[entry, 0])] = 0
        bin_sums[unsigned(2 * bundle_bin_map[entry, 0] + 1)] = 0

    gradients, hessians, row_counts = out[GRADIENT_SUMS], out[HESSIAN_SUMS], out[ROW_COUNTS]
    for bin_index in range(len(row_counts)):
        gradient = bin_sums[unsigned(2 * bin_index)]
        hessian_and_count = bin_sums[unsigned(2 * bin_index + 1)]
        hessian = signed(unsigned(hessian_and_count) >> unsigned(ROW_COUNT_BITS))
        row_count = hessian_and_count & _ROW_COUNT_MASK
        gradients[bin_index] = gradient + (gradients[bin_index] if add_to_out else 0)
        hessians[bin_index] = hessian + (hessians[bin_index] if add_to_out else 0)
        row_counts[bin_index] = row_count + (row_counts[bin_index] if add_to_out else 0)
    for index in range(2 * len(row_counts)):
        bin_sums[index] = 0


@kernel
def build_gradient_histograms(
    view: DenseOrSparseView,
    partition: BoostingRowPartition,
    node_indices: Array,
    accumulator: GradientAccumulator,
    add_to_out: bool,
    out: Array,
) -> None:
    """Write each node's histogram to `out`, int64[n_nodes, 3, n_total_bins], or add it to `out` if `add_to_out`."""
    for index in range(len(node_indices)):
        build_gradient_histogram(view, partition, node_indices[index], accumulator, add_to_out, out[index])
