"""Vectorized prediction for small trees: every row evaluates every split, one SIMD vector of rows at a time.

Rows are processed in *tiles*, whose bin indices are first copied column by column. A row's state is the index of the
leftmost leaf below the node that it has reached. Splits are visited in preorder, so the rows whose state is a split's
leftmost leaf are at that split, and only those that go right need a new state. The final state is the row's leaf.

`traversal.py` defines `trees`, `tree_offsets` and `rows`.
"""

from typing import NamedTuple

import numpy as np

from daskforest.core.dtypes import CATEGORICAL, MISSING_RIGHT, PAYLOAD_SHIFT, Array, DenseOrSparseView, DenseView, Tree
from daskforest.core.jit import inlined, kernel, signed, unsigned
from daskforest.kernels.common.partitioning import get_dense_bin_index, is_routed_left
from daskforest.kernels.common.simd import load_vector, store_vector, where
from daskforest.kernels.predict.traversal import advance_leaf_output, get_tree_view

_N_LANES = 64
_TILE_ROWS = 1024
_COLUMN_STRIDE = _TILE_ROWS + _N_LANES  # not a power of two, so that columns map to different sets of the CPU cache
_MIN_ROWS = 256
_MAX_LEAVES = 256  # a leaf index must fit in a uint8
_MAX_COLUMNS = 1024

# Costs in CPU cycles per row.
_COLUMN_COPY_CYCLES = 2
_SPLIT_CYCLES = 0.06
_BITSET_WORD_CYCLES = 0.3
_TREE_TRAVERSAL_CYCLES = 14  # of `accumulate_leaf_values`, excluding the addition of the leaf value


class VectorizedPredictionBuffers(NamedTuple):
    """The inputs and scratch arrays of `predict_vectorized`, for one thread."""

    features: Array  # int64: the features that the trees split on
    column_indices: Array  # int64[n_features]: the index of each of those in `features`
    n_bins: Array  # by feature
    columns: Array  # [len(features) * _COLUMN_STRIDE]: the bin indices of one tile
    leaf_indices: Array  # [_TILE_ROWS]: the rows' states, with the dtype of the bin indices
    first_leaves: Array  # int64[_MAX_LEAVES]: each split's leftmost leaf
    leaf_values: Array  # float64[_MAX_LEAVES]


def prepare_vectorized_prediction(
    trees: Tree, tree_offsets: Array, view: DenseOrSparseView, n_rows: int, n_bins: Array
) -> VectorizedPredictionBuffers | None:
    """Return the buffers for `predict_vectorized`, or None if it does not apply or traversal would be faster."""
    if n_rows < _MIN_ROWS or not isinstance(view, DenseView):
        return None
    if np.diff(tree_offsets[:, 1]).max() > _MAX_LEAVES:
        return None
    n_splits, _, _, n_bitset_words = (tree_offsets[-1] - tree_offsets[0]).tolist()
    is_used = np.zeros(len(n_bins), bool)
    is_used[trees.splits["feature"][tree_offsets[0, 0] : tree_offsets[-1, 0]]] = True
    features = np.flatnonzero(is_used)
    cycles = _COLUMN_COPY_CYCLES * len(features) + _SPLIT_CYCLES * n_splits + _BITSET_WORD_CYCLES * n_bitset_words
    traversal_cycles = _TREE_TRAVERSAL_CYCLES * (len(tree_offsets) - 1)
    if cycles > traversal_cycles or len(features) > _MAX_COLUMNS:
        return None
    return VectorizedPredictionBuffers(
        features=features,
        column_indices=is_used.cumsum() - 1,
        n_bins=n_bins,
        columns=np.empty(len(features) * _COLUMN_STRIDE, view.bin_indices.dtype),
        leaf_indices=np.empty(_TILE_ROWS, view.bin_indices.dtype),
        first_leaves=np.empty(_MAX_LEAVES, np.int64),
        leaf_values=np.empty(_MAX_LEAVES),
    )


@inlined
def _route_right(column: Array, low: int, high: int, split_state: int, right_state: int, states: Array) -> None:
    """Give `right_state` to the rows that have `split_state` and a bin index in [low, high].

    The comparison wraps around, so a `high` just beyond the range of the dtype includes MISSING_BIN.
    """
    for start in range(0, len(states), _N_LANES):
        old_states = load_vector(states, start, _N_LANES)
        is_unchanged = (old_states != split_state) | (load_vector(column, start, _N_LANES) - low > high - low)
        store_vector(states, start, where(is_unchanged, old_states, right_state))


@inlined
def _find_leaves(tree: Tree, buffers: VectorizedPredictionBuffers, states: Array) -> None:
    """Write to `states` the leaf of each row of the tile in `buffers.columns`."""
    first_leaves = buffers.first_leaves
    max_bin_index = (1 << (8 * states.itemsize)) - 1
    for row in range(len(states)):
        states[row] = 0
    for index in range(len(tree.leaves)):
        first_leaves[index] = 0
    for index in range(len(tree.splits)):
        split = tree.splits[index]
        split_state = first_leaves[index]
        rule = signed(split.rule)
        n_left = signed(split.n_left)
        column = buffers.columns[buffers.column_indices[split.feature] * _COLUMN_STRIDE :]
        right_state = split_state + n_left + 1
        right_child = index + 1 + n_left
        # If a child is a leaf, its index belongs to a later split, whose parent supplies a higher first leaf.
        first_leaves[index + 1] = max(first_leaves[index + 1], split_state)
        first_leaves[right_child] = max(first_leaves[right_child], right_state)
        if not rule & CATEGORICAL:
            low = min(rule >> PAYLOAD_SHIFT, max_bin_index) + 1
            high = max_bin_index + (rule & MISSING_RIGHT)
            if low <= high:
                _route_right(column, low, high, split_state, right_state, states)
            continue
        # A categorical split takes one pass for each range of consecutive categories that go right.
        low = 0
        n_bins = buffers.n_bins[split.feature]
        for bin_index in range(n_bins + 1):
            if bin_index == n_bins or is_routed_left(bin_index, rule, tree.category_sets):
                if low < bin_index:
                    _route_right(column, low, bin_index - 1, split_state, right_state, states)
                low = bin_index + 1


@kernel
def predict_vectorized(
    trees: Tree,
    tree_offsets: Array,
    view: DenseView,
    rows: Array,
    first_leaf_output: int,
    buffers: VectorizedPredictionBuffers,
    sums: Array,
) -> None:
    """Add to `sums` exactly what `accumulate_leaf_values` would, for trees whose leaves hold a single value."""
    n_outputs = sums.shape[1]
    for start in range(0, len(rows), _TILE_ROWS):
        tile_rows = rows[start : start + _TILE_ROWS]
        states = buffers.leaf_indices[: (len(tile_rows) + _N_LANES - 1) // _N_LANES * _N_LANES]
        for i in range(len(tile_rows)):
            row = tile_rows[i]
            for column in range(len(buffers.features)):
                bin_index = get_dense_bin_index(view, row, buffers.features[column])
                buffers.columns[unsigned(column * _COLUMN_STRIDE + i)] = bin_index
        for tree_index in range(len(tree_offsets) - 1):
            tree = get_tree_view(trees, tree_offsets, tree_index)
            output = advance_leaf_output(first_leaf_output, tree_index, n_outputs)
            _find_leaves(tree, buffers, states)
            for leaf in range(len(tree.leaves)):
                buffers.leaf_values[leaf] = tree.leaves[leaf, 1] / tree.leaves[leaf, 0]
            for i in range(len(tile_rows)):
                sums[unsigned(tile_rows[i]), unsigned(output)] += buffers.leaf_values[states[i]]
