"""Conversion of the node pools, which are in level order, to `Tree` arrays in preorder.

A subtree's *extent* in one of a Tree's four arrays is the number of entries that it occupies there. `extents` is
int64[n_nodes, 4], with one column for each array, and is used in two passes of one launch per level:

1. Bottom-up, `compute_subtree_extents` stores the extents of each node's subtree.
2. Top-down, `write_preorder_level` replaces them by the offsets at which the subtree starts in the output. The host
   replaces those of the roots before this pass.
"""

from numba import cuda

from daskforest.core.dtypes import CATEGORICAL, PAYLOAD_SHIFT, Array, Tree
from daskforest.kernels.cuda.buffers import NO_CHILD, NodePools
from daskforest.kernels.cuda.compilation import device_function, device_kernel

# The columns of `extents`, in the order of Tree's fields.
_N_TREE_ARRAYS = 4
_SPLITS, _LEAVES, _MIXTURES, _CATEGORY_SETS = range(_N_TREE_ARRAYS)


@device_function
def _count_node_entries(nodes: Array, node_index: int, array_index: int) -> int:
    """Return the number of entries that the node itself, without its descendants, has in one array of a Tree."""
    is_leaf = nodes[node_index].left_child == NO_CHILD
    if array_index == (_MIXTURES if is_leaf else _CATEGORY_SETS):
        return nodes[node_index].pool_length
    if array_index == (_LEAVES if is_leaf else _SPLITS):
        return 1
    return 0


@device_kernel
def compute_subtree_extents(nodes: Array, level_start: int, level_stop: int, extents: Array) -> None:
    """Write `extents[level_start:level_stop]`. The extents of the next deeper level must be complete."""
    for node_index in range(level_start + cuda.grid(1), level_stop, cuda.gridsize(1)):
        left_child = nodes[node_index].left_child
        for array_index in range(_N_TREE_ARRAYS):
            if left_child == NO_CHILD:
                children_extent = 0
            else:
                children_extent = extents[left_child, array_index] + extents[left_child + 1, array_index]
            extents[node_index, array_index] = _count_node_entries(nodes, node_index, array_index) + children_extent


@device_kernel
def write_preorder_level(
    pools: NodePools, level_start: int, level_stop: int, extents: Array, tree_offsets: Array, out: Tree
) -> None:
    """Write one level's nodes to `out`, and replace their children's extents by offsets.

    `out` holds the concatenated trees, and `tree_offsets[i]` is where tree i starts in each of its arrays. References
    to mixtures and category sets are stored relative to the start of their tree.
    """
    for node_index in range(level_start + cuda.grid(1), level_stop, cuda.gridsize(1)):
        node = pools.nodes[node_index]
        offsets = extents[node_index]
        if node.left_child == NO_CHILD:
            leaf = out.leaves[offsets[_LEAVES]]
            leaf[0] = pools.leaves[node_index, 0]
            leaf[1] = (
                ~(offsets[_MIXTURES] - tree_offsets[node.tree_index, _MIXTURES])
                if node.pool_length
                else pools.leaves[node_index, 1]
            )
            for i in range(node.pool_length):
                for column in range(2):
                    out.mixtures[offsets[_MIXTURES] + i, column] = pools.mixtures[node.pool_start + i, column]
            continue

        split = out.splits[offsets[_SPLITS]]
        left_extents = extents[node.left_child]
        right_extents = extents[node.left_child + 1]
        bitset_start = offsets[_CATEGORY_SETS] - tree_offsets[node.tree_index, _CATEGORY_SETS]
        categorical_rule = (bitset_start << PAYLOAD_SHIFT) | CATEGORICAL
        split.feature, split.n_left = node.feature, left_extents[_SPLITS]
        split.rule = categorical_rule if node.pool_length else node.rule
        for i in range(node.pool_length):
            out.category_sets[offsets[_CATEGORY_SETS] + i] = pools.category_sets[node.pool_start + i]
        for array_index in range(_N_TREE_ARRAYS):
            left_offset = offsets[array_index] + _count_node_entries(pools.nodes, node_index, array_index)
            right_offset = left_offset + left_extents[array_index]
            left_extents[array_index] = left_offset
            right_extents[array_index] = right_offset
