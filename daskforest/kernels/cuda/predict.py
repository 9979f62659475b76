"""Prediction kernels.

One thread takes one row through all trees in order, so floating-point sums round exactly as on the CPU. `trees` holds
the concatenated trees, and `tree_offsets[i]` is where tree i starts in each of its arrays.
"""

from numba import cuda

from daskforest.core.dtypes import Array, DenseView, Tree
from daskforest.core.jit import inlined, signed, unsigned
from daskforest.kernels.common.partitioning import get_dense_bin_index, is_routed_left
from daskforest.kernels.cuda.compilation import device_kernel
from daskforest.kernels.predict.traversal import add_leaf_value, advance_leaf_output, get_tree_view


@inlined
def _find_leaf(tree: Tree, view: DenseView, row: int) -> tuple[int, int]:
    """Return the number of splits and the number of leaves that precede the row's leaf in preorder."""
    split_index = 0
    leaf_index = 0
    n_subtree_splits = len(tree.splits)
    while n_subtree_splits:
        split = tree.splits[unsigned(split_index)]
        n_left_splits = signed(split.n_left)
        bin_index = get_dense_bin_index(view, row, signed(split.feature))
        if is_routed_left(bin_index, signed(split.rule), tree.category_sets):
            split_index = split_index + 1
            n_subtree_splits = n_left_splits
        else:  # skip the left subtree, which has one more leaf than splits
            split_index = split_index + n_left_splits + 1
            leaf_index = leaf_index + n_left_splits + 1
            n_subtree_splits = n_subtree_splits - n_left_splits - 1
    return split_index, leaf_index


@device_kernel
def sum_leaf_values(trees: Tree, tree_offsets: Array, view: DenseView, first_leaf_mode: int, sums: Array) -> None:
    """Overwrite float64 `sums[n_rows, n_outputs]` with each row's leaf values, summed over the trees.

    `first_leaf_mode` describes the first tree's leaves: LEAF_CLASS_FRACTIONS, LEAF_TARGET_MEANS or an output index.
    """
    for row in range(cuda.grid(1), len(sums), cuda.gridsize(1)):
        for output in range(sums.shape[1]):
            sums[row, output] = 0.0
        for tree_index in range(len(tree_offsets) - 1):
            tree = get_tree_view(trees, tree_offsets, tree_index)
            leaf_mode = advance_leaf_output(first_leaf_mode, tree_index, sums.shape[1])
            _, leaf_index = _find_leaf(tree, view, row)
            add_leaf_value(tree, unsigned(leaf_index), leaf_mode, sums, unsigned(row), 1.0)


@device_kernel
def write_leaf_node_indices(trees: Tree, tree_offsets: Array, view: DenseView, out: Array) -> None:
    """Write to `out[n_trees, n_rows]` the preorder index of each row's leaf among all nodes of the tree."""
    for row in range(cuda.grid(1), out.shape[1], cuda.gridsize(1)):
        for tree_index in range(len(out)):
            n_preceding_splits, n_preceding_leaves = _find_leaf(
                get_tree_view(trees, tree_offsets, tree_index), view, row
            )
            out[tree_index, row] = n_preceding_splits + n_preceding_leaves
