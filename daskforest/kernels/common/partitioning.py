"""Routing rows through a split, and copying rows between memory layouts.

Tree growth, level passes and prediction all route by `is_routed_left`. `core/dtypes.py` defines *rules*, *packed
samples* and the views.
"""

from daskforest.core.dtypes import (
    BITSET_WORD_BITS,
    CATEGORICAL,
    MISSING_RIGHT,
    PAYLOAD_SHIFT,
    ROW_MASK,
    Array,
    DenseOrSparseView,
    DenseView,
    SparseView,
)
from daskforest.core.jit import dispatch_by_layout, inlined, kernel, signed, unsigned
from daskforest.kernels.common.bootstrap import get_sample_row
from daskforest.kernels.common.intrinsics import (
    TRANSPOSE_TILE_SIZE,
    copy_items,
    prefetch_item,
    select_branchless,
    transpose_tile,
)

_PREFETCH_DISTANCE_ROWS = 48
_TRANSPOSE_BATCH_ROWS = 256  # rows that stay in the CPU cache while all of their features are transposed


@inlined
def get_dense_bin_index(view: DenseView, row: int, feature: int) -> int:
    """Return one bin index of a view in either memory order, as an int64."""
    return signed(view.bin_indices[unsigned(row * view.row_stride + feature * view.feature_stride)])


def _get_sparse_bin_index(view: SparseView, row: int, feature: int) -> int:
    """Find `feature` among the row's entries by a branchless binary search."""
    entry = view.row_starts[unsigned(row)]
    stop = view.row_starts[unsigned(row + 1)]
    n_remaining = stop - entry
    while n_remaining > 1:
        half = n_remaining >> 1
        entry = select_branchless(view.features[unsigned(entry + half)] <= feature, entry + half, entry)
        n_remaining = n_remaining - half
    is_stored = entry < stop and view.features[unsigned(entry)] == feature
    return signed(view.bin_indices[unsigned(entry)] if is_stored else view.zero_bins[unsigned(feature)])


# `get_bin_index(view, row, feature)` reads either kind of view.
get_bin_index = dispatch_by_layout(get_dense_bin_index, _get_sparse_bin_index)


@inlined
def is_routed_left(bin_index: int, rule: int, category_sets: Array) -> bool:
    """Return whether a split with `rule` sends `bin_index` to the left child. `category_sets` is the tree's array."""
    payload = rule >> PAYLOAD_SHIFT
    if rule & CATEGORICAL:
        bitset_word = category_sets[unsigned(payload + bin_index // BITSET_WORD_BITS)]
        return (bitset_word >> (bin_index % BITSET_WORD_BITS)) & 1 != 0
    first_left_bin = rule & MISSING_RIGHT  # subtracting 1 wraps MISSING_BIN around to the highest unsigned value
    return unsigned(bin_index - first_left_bin) < unsigned(payload + 1 - first_left_bin)


@inlined
def partition_samples(
    packed_samples: Array, view: DenseOrSparseView, feature: int, rule: int, category_sets: Array, out: Array
) -> int:
    """Copy the samples that go left to the front of `out` and the others to its back. Return how many go left.

    The right child's samples end up reversed, which saves a pass. Each child's rows are still monotonic in memory.
    """
    front = 0
    back = len(packed_samples) - 1
    for i in range(len(packed_samples)):
        packed_sample = packed_samples[i]
        # Writing to both ends avoids a branch. The wrong copy is overwritten later.
        out[unsigned(front)] = packed_sample
        out[unsigned(back)] = packed_sample
        is_left = is_routed_left(get_bin_index(view, get_sample_row(packed_sample), feature), rule, category_sets)
        front = front + is_left
        back = back + is_left - 1
    return front


@inlined
def gather_rows(packed_samples: Array, source: DenseView, n_features: int, n_targets: int, target: DenseView) -> None:
    """Copy the row of sample i to row i of `target`, and set the sample's row to i. Both views are row-major."""
    for i in range(len(packed_samples)):
        later_row = get_sample_row(packed_samples[unsigned(min(i + _PREFETCH_DISTANCE_ROWS, len(packed_samples) - 1))])
        prefetch_item(source.bin_indices, later_row * source.row_stride)
        prefetch_item(source.bin_indices, later_row * source.row_stride + n_features - 1)
        row = get_sample_row(packed_samples[i])
        copy_items(source.bin_indices, row * source.row_stride, target.bin_indices, i * target.row_stride, n_features)
        for column in range(n_targets):
            target.targets[unsigned(i * n_targets + column)] = source.targets[unsigned(row * n_targets + column)]
        packed_samples[i] = (packed_samples[i] & ~ROW_MASK) | i


@inlined
def transpose_rows(n_rows: int, n_features: int, source: DenseView, target: DenseView) -> None:
    """Copy the bin indices of the row-major `source` to the column-major `target`."""
    if min(n_rows, n_features) < TRANSPOSE_TILE_SIZE:
        for feature in range(n_features):
            column = target.bin_indices[feature * target.feature_stride :]
            for row in range(n_rows):
                column[row] = source.bin_indices[unsigned(row * source.row_stride + feature)]
        return
    for batch_start in range(0, n_rows, _TRANSPOSE_BATCH_ROWS):
        for first_feature in range(0, n_features, TRANSPOSE_TILE_SIZE):
            for first_row in range(batch_start, min(batch_start + _TRANSPOSE_BATCH_ROWS, n_rows), TRANSPOSE_TILE_SIZE):
                # The last tile in each direction is moved back, and overlaps its predecessor.
                row = min(first_row, n_rows - TRANSPOSE_TILE_SIZE)
                feature = min(first_feature, n_features - TRANSPOSE_TILE_SIZE)
                source_layout = (row * source.row_stride + feature, source.row_stride)
                target_layout = (feature * target.feature_stride + row, target.feature_stride)
                transpose_tile(source.bin_indices, source_layout, target.bin_indices, target_layout)


@kernel
def transpose_view(n_rows: int, n_features: int, source: DenseView, target: DenseView) -> None:
    """Run `transpose_rows` from Python code."""
    transpose_rows(n_rows, n_features, source, target)
