"""Passes over a finished tree: subtree sizes, validation, impurity decreases and pruning.

Splits are in preorder. So split i has its left child at `i + 1` if `n_left` is positive, and its right child at
`i + 1 + n_left` if its subtree has further splits. Any other child is a leaf. A leaf's *payload* is the second column
of `Tree.leaves`: a target sum, a class, or the complement of an offset in `Tree.mixtures`.
"""

import numpy as np

from daskforest.core.dtypes import CATEGORICAL, ENTROPY, PAYLOAD_SHIFT, SQUARED_ERROR, Array, Tree
from daskforest.core.jit import inlined, kernel, signed
from daskforest.kernels.common.categorical import count_bitset_words
from daskforest.kernels.common.criteria import compute_contrast_score, compute_entropy_score, compute_x_log2_x

# For one split: the number of splits in its subtree, including itself; the index of its leftmost leaf; its depth.
SUBTREE_INFO_DTYPE = np.dtype([("size", np.int64), ("first_leaf", np.int64), ("depth", np.int64)])


@kernel
def compute_subtree_info(splits: Array, out: Array) -> bool:
    """Fill `out`, which is SUBTREE_INFO_DTYPE[n_splits]. Return False if the splits do not form a tree."""
    if len(splits):
        out[0].size = len(splits)
        out[0].first_leaf = 0
        out[0].depth = 0
    for index in range(len(splits)):
        parent = out[index]
        n_left = signed(splits[index].n_left)
        if n_left >= parent.size:
            return False
        left_child = (index + 1, n_left, 0)
        right_child = (index + 1 + n_left, parent.size - 1 - n_left, n_left + 1)
        for child_index, size, leaf_offset in (left_child, right_child):
            if size:
                out[child_index].size = size
                out[child_index].first_leaf = parent.first_leaf + leaf_offset
                out[child_index].depth = parent.depth + 1
    return True


@kernel
def has_valid_indices(tree: Tree, n_bins: Array, n_outputs: int, is_regression: bool) -> bool:
    """Return whether prediction would stay within its arrays, provided that the splits form a tree."""
    for index in range(len(tree.splits)):
        feature = tree.splits[index].feature
        rule = signed(tree.splits[index].rule)
        if feature >= len(n_bins):
            return False
        if rule & CATEGORICAL:
            bitset_stop = (rule >> PAYLOAD_SHIFT) + count_bitset_words(n_bins[feature])
            if bitset_stop > len(tree.category_sets):
                return False
    entry = 0
    for leaf in range(len(tree.leaves)):
        weight = tree.leaves[leaf, 0]
        payload = tree.leaves[leaf, 1]
        if weight <= 0:
            return False
        is_single_value = n_outputs == 1 if is_regression else 0 <= payload < n_outputs
        if is_single_value:
            continue
        if ~payload != entry:
            return False
        # A mixture has one entry for each target, or entries whose class weights add up to the leaf's weight.
        remaining = n_outputs if is_regression else weight
        while remaining > 0:
            if entry >= len(tree.mixtures) or not 0 <= tree.mixtures[entry, 0] < n_outputs:
                return False
            consumed = 1 if is_regression else tree.mixtures[entry, 1]
            if not 0 < consumed <= remaining:
                return False
            entry += 1
            remaining -= consumed
    return len(tree.leaves) == len(tree.splits) + 1


@kernel
def write_impurity_decreases(tree: Tree, subtree_info: Array, criterion: int, stack: Array, out: Array) -> None:
    """Write each split's weight times its impurity, less the same product for both children.

    `stack` is scratch space, int64[depth + 2, n_statistics]. In reverse preorder, both subtrees of a split are visited
    before the split, so their statistics are on top of the stack.
    """
    stack_size = 0
    for index in range(len(tree.splits) - 1, -1, -1):
        subtree = subtree_info[index]
        n_left = signed(tree.splits[index].n_left)
        if n_left == 0:
            _write_leaf_statistics(tree, subtree.first_leaf, criterion, stack[stack_size])
            stack_size += 1
        if n_left == subtree.size - 1:
            _write_leaf_statistics(tree, subtree.first_leaf + subtree.size, criterion, stack[stack_size])
            stack_size += 1
        stack_size -= 1
        out[index] = _compute_decrease(stack[stack_size - 1], stack[stack_size], criterion)
        for column in range(stack.shape[1]):
            stack[stack_size - 1, column] += stack[stack_size, column]


@inlined
def _write_leaf_statistics(tree: Tree, leaf: int, criterion: int, out: Array) -> None:
    weight = tree.leaves[leaf, 0]
    payload = tree.leaves[leaf, 1]
    if criterion == SQUARED_ERROR:
        out[0] = weight
        for column in range(1, len(out)):
            out[column] = payload if len(out) == 2 else tree.mixtures[~payload + column - 1, 1]
        return
    for column in range(len(out)):
        out[column] = weight if column == payload else 0
    entry = ~payload
    while payload < 0 and weight > 0:
        out[tree.mixtures[entry, 0]] = tree.mixtures[entry, 1]
        weight -= tree.mixtures[entry, 1]
        entry += 1


@inlined
def _compute_decrease(first: Array, second: Array, criterion: int) -> float:
    """Return the weighted impurity decrease of a split from the statistics of its two children, in either order."""
    first_sum_column = 1 if criterion == SQUARED_ERROR else 0
    first_weight = second_weight = 0
    n_weight_columns = first_sum_column or len(first)
    for column in range(n_weight_columns):
        first_weight += first[column]
        second_weight += second[column]
    weight = first_weight + second_weight
    child_terms = node_terms = 0.0
    for column in range(first_sum_column, len(first)):
        if criterion == ENTROPY:
            child_terms += compute_x_log2_x(first[column]) + compute_x_log2_x(second[column])
            node_terms += compute_x_log2_x(first[column] + second[column])
        else:  # Gini impurity is the squared error of the class indicators
            mean = (first[column] + second[column]) // weight
            first_sum = first[column] - mean * first_weight
            second_sum = second[column] - mean * second_weight
            child_terms += compute_contrast_score(
                float(first_weight), float(first_sum), float(second_weight), float(second_sum)
            )
    if criterion == ENTROPY:
        return compute_entropy_score(first_weight, child_terms, weight, node_terms)
    return child_terms / weight / (len(first) - 1 if criterion == SQUARED_ERROR else 1)


@kernel
def mark_retained_splits(splits: Array, subtree_info: Array, gains: Array, is_retained: Array) -> None:
    """Find the pruned tree with the highest sum of `gains`.

    On entry, `is_retained` marks the splits that may be retained, and on return those that are. `gains` is overwritten
    with the highest sum within each split's subtree.
    """
    for index in range(len(splits) - 1, -1, -1):
        n_left = signed(splits[index].n_left)
        gains[index] += gains[index + 1] if n_left else 0.0
        gains[index] += gains[index + 1 + n_left] if n_left < subtree_info[index].size - 1 else 0.0
        gains[index] = max(gains[index], 0.0) if is_retained[index] else 0.0
    pruned_stop = 0
    for index in range(len(splits)):
        if gains[index] == 0.0:
            pruned_stop = max(pruned_stop, index + subtree_info[index].size)
        is_retained[index] = index >= pruned_stop
