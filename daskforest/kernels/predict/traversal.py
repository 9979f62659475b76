"""Prediction by traversing finished trees, first through their flat top levels and then through the stored splits.

`trees` holds the concatenated arrays of several trees. `tree_offsets` is int64[n_trees + 1, 4]: each tree's offset in
each of the four arrays. `rows` lists row indices of `view`. `core/dtypes.py` defines a tree's *leaf output*.
"""

from typing import NamedTuple

import numpy as np

from daskforest.core.dtypes import LEAF_TARGET_MEANS, Array, DenseOrSparseView, SparseView, Tree
from daskforest.core.jit import dispatch_by_layout, inlined, kernel, signed, unsigned
from daskforest.kernels.common.intrinsics import prefetch_item, select_branchless
from daskforest.kernels.common.partitioning import get_bin_index, is_routed_left
from daskforest.kernels.common.simd import load_vector, store_vector
from daskforest.kernels.predict.top_levels import (
    FLAT_ROOT_INDEX,
    MAX_FLAT_NODES,
    FlatTopLevels,
    allocate_top_levels,
    flatten_top_levels,
    traverse_top_levels,
)

# Rows that traverse a tree together, so that their cache misses overlap. `traverse_top_levels` needs a multiple of 6.
TRAVERSAL_BATCH_ROWS = 510

_PREFETCH_DISTANCE_ROWS = 32
_LOW_HALF_MASK = 0xFFFF_FFFF


class TraversalBuffers(NamedTuple):
    """One thread's scratch arrays.

    The four in the middle are int64[TRAVERSAL_BATCH_ROWS]. The packed ones have one entry for each *active* row of the
    batch, which is a row that has not yet reached a leaf, and describe the split that it is at.
    """

    top_levels: FlatTopLevels
    packed_positions: Array  # `split index << 32 | index of the leftmost leaf in its subtree`
    packed_extents: Array  # `number of splits in the subtree << 32 | the row's index in the batch`
    packed_branches: Array  # `the split's n_left << 1 | whether the row goes left`
    leaf_indices: Array  # the result, by index in the batch
    leaf_values: Array  # float64[n, 2]: each leaf's values, if there are two outputs and the tree has at most n leaves


def allocate_traversal_buffers(view: DenseOrSparseView, n_rows: int) -> TraversalBuffers:
    """Return buffers for predicting `n_rows` rows. Only a dense, row-major `view` uses flat top levels."""
    n_flat_nodes = 0 if isinstance(view, SparseView) or view.feature_stride > 1 else n_rows
    packed_positions, packed_extents, packed_branches, leaf_indices = np.empty((4, TRAVERSAL_BATCH_ROWS), np.int64)
    return TraversalBuffers(
        top_levels=allocate_top_levels(n_flat_nodes),
        packed_positions=packed_positions,
        packed_extents=packed_extents,
        packed_branches=packed_branches,
        leaf_indices=leaf_indices,
        leaf_values=np.empty((min(n_rows // 2, MAX_FLAT_NODES), 2)),
    )


@inlined
def get_tree_view(trees: Tree, tree_offsets: Array, tree_index: int) -> Tree:
    """Return one of the concatenated `trees`, without copying it."""
    starts = tree_offsets[tree_index]
    stops = tree_offsets[tree_index + 1]
    return Tree(
        trees.splits[starts[0] : stops[0]],
        trees.leaves[starts[1] : stops[1]],
        trees.mixtures[starts[2] : stops[2]],
        trees.category_sets[starts[3] : stops[3]],
    )


def _skip_top_levels(
    top_levels: FlatTopLevels, n_levels: int, category_sets: Array, view: SparseView, rows: Array, out: Array
) -> None:
    """Make the root the exit node of every sparse row."""
    for i in range(len(rows)):
        out[i] = FLAT_ROOT_INDEX


_find_exit_nodes = dispatch_by_layout(traverse_top_levels, _skip_top_levels)


@inlined
def _find_leaves(tree: Tree, n_levels: int, view: DenseOrSparseView, rows: Array, buffers: TraversalBuffers) -> None:
    """Write the leaf of each of up to TRAVERSAL_BATCH_ROWS `rows` to `buffers.leaf_indices`.

    `buffers.top_levels` must hold `n_levels` levels of `tree`. Below them, each iteration moves every active row down
    one level and removes the rows that have reached a leaf, without any branch that depends on a row.
    """
    top_levels, positions, extents, branches, leaf_indices, _ = buffers
    _find_exit_nodes(top_levels, n_levels, tree.category_sets, view, rows, leaf_indices)
    n_active = 0
    for batch_index in range(len(rows)):
        exit_node = unsigned(leaf_indices[batch_index])
        position = top_levels.packed_positions[exit_node]
        subtree_size = top_levels.subtree_sizes[exit_node]
        positions[unsigned(n_active)] = position
        extents[unsigned(n_active)] = subtree_size << 32 | batch_index
        leaf_indices[batch_index] = position & _LOW_HALF_MASK
        prefetch_item(tree.splits, position >> 32)
        n_active += subtree_size > 0
    while n_active:
        # The processor overlaps more iterations of two short loops than of one long loop.
        for i in range(n_active):
            split = tree.splits[unsigned(positions[i]) >> unsigned(32)]
            bin_index = get_bin_index(view, rows[unsigned(extents[i] & _LOW_HALF_MASK)], signed(split.feature))
            branches[i] = signed(split.n_left) << 1 | is_routed_left(bin_index, signed(split.rule), tree.category_sets)
        n_still_active = 0
        for i in range(n_active):
            position = positions[i]
            extent = extents[i]
            is_left = branches[i] & 1 != 0
            n_left = branches[i] >> 1
            batch_index = extent & _LOW_HALF_MASK
            skipped_splits = (n_left + 1) << 32  # going right skips this split, its left subtree, and as many leaves
            position += select_branchless(is_left, 1 << 32, skipped_splits + n_left + 1)
            extent = select_branchless(is_left, n_left << 32 | batch_index, extent - skipped_splits)
            leaf_indices[unsigned(batch_index)] = position & _LOW_HALF_MASK
            prefetch_item(tree.splits, position >> 32)
            positions[unsigned(n_still_active)] = position
            extents[unsigned(n_still_active)] = extent
            n_still_active += unsigned(extent) > unsigned(_LOW_HALF_MASK)
        n_active = n_still_active


@kernel
def accumulate_leaf_values(
    trees: Tree,
    tree_offsets: Array,
    view: DenseOrSparseView,
    rows: Array,
    first_leaf_output: int,
    buffers: TraversalBuffers,
    sums: Array,
) -> None:
    """Add each tree's class fractions or fixed-point means to the `rows` of `sums`, in the order of the trees.

    `sums` is float64[n_rows, n_outputs] and C-contiguous. `first_leaf_output` is the leaf output of the first tree.
    """
    for tree_index in range(len(tree_offsets) - 1):
        tree = get_tree_view(trees, tree_offsets, tree_index)
        leaf_output = advance_leaf_output(first_leaf_output, tree_index, sums.shape[1])
        n_levels = flatten_top_levels(tree, buffers.top_levels)
        has_value_table = sums.shape[1] == 2 and len(tree.leaves) <= len(buffers.leaf_values)
        for leaf in range(len(tree.leaves) if has_value_table else 0):
            buffers.leaf_values[leaf, 0] = buffers.leaf_values[leaf, 1] = 0.0
            add_leaf_value(tree, leaf, leaf_output, buffers.leaf_values, leaf, 1.0)
        for start in range(0, len(rows), TRAVERSAL_BATCH_ROWS):
            batch_rows = rows[start : start + TRAVERSAL_BATCH_ROWS]
            _find_leaves(tree, n_levels, view, batch_rows, buffers)
            if has_value_table:
                for i in range(len(batch_rows)):
                    row_offset = 2 * batch_rows[i]
                    leaf_offset = 2 * buffers.leaf_indices[i]
                    row_sums = load_vector(sums, row_offset, 2) + load_vector(buffers.leaf_values, leaf_offset, 2)
                    store_vector(sums, row_offset, row_sums)
                continue
            for i in range(len(batch_rows)):
                later_leaf = buffers.leaf_indices[unsigned(min(i + _PREFETCH_DISTANCE_ROWS, len(batch_rows) - 1))]
                prefetch_item(tree.leaves, 2 * later_leaf)
                add_leaf_value(tree, unsigned(buffers.leaf_indices[i]), leaf_output, sums, unsigned(batch_rows[i]), 1.0)


@inlined
def advance_leaf_output(leaf_output: int, n_trees: int, n_outputs: int) -> int:
    """Return the leaf output of the tree that is `n_trees` later. Single-output trees cycle through the outputs."""
    return leaf_output if leaf_output < 0 else (leaf_output + n_trees) % n_outputs


@inlined
def add_leaf_value(tree: Tree, leaf: int, leaf_output: int, sums: Array, row: int, sign: float) -> None:
    """Add the values of `leaf` to `sums[row]` if `sign` is 1, or subtract them if it is -1."""
    weight = tree.leaves[leaf, 0]
    payload = tree.leaves[leaf, 1]
    n_outputs = sums.shape[1]
    if leaf_output >= 0:  # the payload is a target sum
        sums[row, unsigned(leaf_output)] += sign * (payload / weight)
    elif payload >= 0:  # the payload is the leaf's only class
        sums[row, unsigned(payload)] += sign
    else:  # a mixture has one entry for each target, or entries whose class weights add up to the leaf's weight
        entry = unsigned(~payload)
        remaining = n_outputs if leaf_output == LEAF_TARGET_MEANS else weight
        while remaining > 0:
            sums[row, unsigned(tree.mixtures[entry, 0])] += sign * (tree.mixtures[entry, 1] / weight)
            remaining -= 1 if leaf_output == LEAF_TARGET_MEANS else tree.mixtures[entry, 1]
            entry += unsigned(1)


@kernel
def write_leaf_indices(tree: Tree, view: DenseOrSparseView, rows: Array, buffers: TraversalBuffers, out: Array) -> None:
    """Write to `out[i]` the index in `tree.leaves` of the leaf that `rows[i]` reaches."""
    n_levels = flatten_top_levels(tree, buffers.top_levels)
    for start in range(0, len(rows), TRAVERSAL_BATCH_ROWS):
        batch_rows = rows[start : start + TRAVERSAL_BATCH_ROWS]
        _find_leaves(tree, n_levels, view, batch_rows, buffers)
        for i in range(len(batch_rows)):
            out[start + i] = buffers.leaf_indices[i]
