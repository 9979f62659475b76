"""The *flat top levels* of a tree: a breadth-first copy of its first levels, which is faster to traverse.

A step in the stored tree reads 12 bytes and updates three integers. A step in the flat top levels reads 8 bytes that
are in the CPU cache, and updates one integer. The copy is built for each batch of rows, with a size that the batch
amortizes, so a model needs no second representation in memory.

An *exit node* is a leaf, or a split whose children were not copied. Traversal continues from it in the stored tree.
"""

from typing import NamedTuple

import numpy as np

from daskforest.core.dtypes import (
    BITSET_WORD_BITS,
    CATEGORICAL,
    MAX_BINS,
    MISSING_RIGHT,
    PAYLOAD_SHIFT,
    Array,
    DenseView,
    Tree,
)
from daskforest.core.jit import inlined, signed, unsigned

MAX_FLAT_NODES = 2**15
FLAT_ROOT_INDEX = 1  # not 0, because an exit node stores `index - 1` as its `left_child`

# A row goes to `left_child` if `bin_index - first_left_bin` is in [0, n_left_bins), and otherwise to `left_child + 1`.
# An exit node has no left bins and is its own right child, so a row that has reached it stays there.
FLAT_NODE_DTYPE = np.dtype([(name, np.uint16) for name in ("feature", "left_child", "first_left_bin", "n_left_bins")])

# A categorical node has no left bins either: a row goes to `left_child` if its bin index is in the bitset at `start`
# in the tree's `category_sets`. All other nodes have a `mask` of 0, so every node executes the same instructions.
FLAT_BITSET_DTYPE = np.dtype([("start", np.uint32), ("mask", np.uint32)])

_MAX_FEATURES = 2**16  # a flat node stores its feature in a uint16
_MAX_LEVELS = 24
_MAX_SPLITS_PER_REMAINING_SPLIT = 6  # a level is added only while at least 1/6 of the splits are not yet copied


class FlatTopLevels(NamedTuple):
    """Parallel arrays with one entry for each flat node, level by level from FLAT_ROOT_INDEX."""

    nodes: Array  # FLAT_NODE_DTYPE
    bitset_references: Array  # FLAT_BITSET_DTYPE
    packed_positions: Array  # int64: `split index << 32 | index of the leftmost leaf`, in the stored tree
    subtree_sizes: Array  # int64: the number of splits in the node's subtree, including itself


# The flat top levels, the rows' bin indices, the tree's `category_sets`, and whether those are non-empty.
_TraversalInputs = tuple[FlatTopLevels, Array, Array, bool]


def allocate_top_levels(n_nodes: int) -> FlatTopLevels:
    """Return uninitialized arrays for `n_nodes` nodes, but at least for the root and at most for MAX_FLAT_NODES."""
    length = FLAT_ROOT_INDEX + max(1, min(n_nodes, MAX_FLAT_NODES))
    return FlatTopLevels(
        nodes=np.empty(length, FLAT_NODE_DTYPE),
        bitset_references=np.empty(length, FLAT_BITSET_DTYPE),
        packed_positions=np.empty(length, np.int64),
        subtree_sizes=np.empty(length, np.int64),
    )


@inlined
def flatten_top_levels(tree: Tree, top_levels: FlatTopLevels) -> int:
    """Fill `top_levels` with as many whole levels of `tree` as fit, and return the number of levels of splits."""
    nodes, bitset_references, packed_positions, subtree_sizes = top_levels
    packed_positions[FLAT_ROOT_INDEX] = 0
    subtree_sizes[FLAT_ROOT_INDEX] = len(tree.splits)
    level_start = FLAT_ROOT_INDEX
    level_stop = FLAT_ROOT_INDEX + 1
    n_levels = 0
    while level_start < level_stop:
        # Every row takes a step on every level, so stop once few splits, which few rows reach, remain.
        n_remaining_splits = len(tree.splits) - (level_stop - FLAT_ROOT_INDEX) // 2
        has_enough_splits = _MAX_SPLITS_PER_REMAINING_SPLIT * n_remaining_splits >= len(tree.splits)
        can_add_level = (
            level_stop + 2 * (level_stop - level_start) <= len(nodes) and n_levels < _MAX_LEVELS and has_enough_splits
        )
        next_child = level_stop
        for index in range(level_start, level_stop):
            node = nodes[unsigned(index)]
            packed_position = packed_positions[unsigned(index)]
            subtree_size = subtree_sizes[unsigned(index)]
            # Each node starts as an exit node.
            node.feature = 0
            node.left_child = index - 1
            node.first_left_bin = node.n_left_bins = 0
            bitset = bitset_references[unsigned(index)]
            bitset.start = bitset.mask = 0
            if not can_add_level or subtree_size == 0:
                continue
            split = tree.splits[unsigned(packed_position >> 32)]
            rule = signed(split.rule)
            n_left = signed(split.n_left)
            if split.feature >= _MAX_FEATURES:
                continue
            first_left_bin = rule & MISSING_RIGHT
            node.feature = split.feature
            node.left_child = next_child
            node.first_left_bin = first_left_bin
            node.n_left_bins = (rule >> PAYLOAD_SHIFT) + 1 - first_left_bin
            if rule & CATEGORICAL:
                node.n_left_bins = 0
                bitset.start = rule >> PAYLOAD_SHIFT
                bitset.mask = MAX_BINS
            packed_positions[unsigned(next_child)] = packed_position + (1 << 32)
            subtree_sizes[unsigned(next_child)] = n_left
            # The right child is `n_left + 1` splits and as many leaves further on.
            packed_positions[unsigned(next_child + 1)] = packed_position + (n_left + 1) * (1 << 32 | 1)
            subtree_sizes[unsigned(next_child + 1)] = subtree_size - 1 - n_left
            next_child += 2
        n_levels += next_child > level_stop
        level_start = level_stop
        level_stop = next_child
    return n_levels


@inlined
def _find_child(index: int, row_start: int, inputs: _TraversalInputs) -> int:
    """Return the child of flat node `index` for the row whose bin indices begin at `row_start`."""
    top_levels, bin_indices, category_sets, has_category_sets = inputs
    node = top_levels.nodes[unsigned(index)]
    bin_index = signed(bin_indices[unsigned(row_start + signed(node.feature))])
    child = signed(node.left_child) + (unsigned(bin_index - signed(node.first_left_bin)) >= unsigned(node.n_left_bins))
    if not has_category_sets:
        return child
    bitset_start = signed(top_levels.bitset_references[unsigned(index)].start)
    mask = signed(top_levels.bitset_references[unsigned(index)].mask)
    bitset_word = signed(category_sets[unsigned(bitset_start + ((bin_index // BITSET_WORD_BITS) & mask))])
    return child - ((bitset_word >> (bin_index % BITSET_WORD_BITS)) & mask & 1)


@inlined
def traverse_top_levels(
    top_levels: FlatTopLevels, n_levels: int, category_sets: Array, view: DenseView, rows: Array, out: Array
) -> None:
    """Write the index of the exit node that each of `rows` reaches.

    `view` must be row-major unless `n_levels` is 0. The length of `out` must be rounded up to a multiple of 6.
    """
    if len(category_sets):  # each value of the constant flag compiles to a separate loop
        _traverse_interleaved((top_levels, view.bin_indices, category_sets, True), n_levels, view.row_stride, rows, out)
    else:
        _traverse_interleaved(
            (top_levels, view.bin_indices, category_sets, False), n_levels, view.row_stride, rows, out
        )


@inlined
def _traverse_interleaved(inputs: _TraversalInputs, n_levels: int, row_stride: int, rows: Array, out: Array) -> None:
    """Traverse with six rows at a time, to hide the latency of each load. The last group repeats the last row."""
    last = len(rows) - 1
    for first in range(0, len(rows), 6):
        row_starts = (
            rows[unsigned(first)] * row_stride,
            rows[unsigned(min(first + 1, last))] * row_stride,
            rows[unsigned(min(first + 2, last))] * row_stride,
            rows[unsigned(min(first + 3, last))] * row_stride,
            rows[unsigned(min(first + 4, last))] * row_stride,
            rows[unsigned(min(first + 5, last))] * row_stride,
        )
        node_0 = node_1 = node_2 = node_3 = node_4 = node_5 = FLAT_ROOT_INDEX
        for _ in range(n_levels):
            node_0 = _find_child(node_0, row_starts[0], inputs)
            node_1 = _find_child(node_1, row_starts[1], inputs)
            node_2 = _find_child(node_2, row_starts[2], inputs)
            node_3 = _find_child(node_3, row_starts[3], inputs)
            node_4 = _find_child(node_4, row_starts[4], inputs)
            node_5 = _find_child(node_5, row_starts[5], inputs)
        exit_nodes = out[first:]
        exit_nodes[0] = node_0
        exit_nodes[1] = node_1
        exit_nodes[2] = node_2
        exit_nodes[3] = node_3
        exit_nodes[4] = node_4
        exit_nodes[5] = node_5
