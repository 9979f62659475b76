"""Truncate a tree at a depth, which gives the tree that growth with that `max_depth` would have produced.

Splits are stored in preorder and leaves from left to right, so a subtree of n splits covers n consecutive splits and
n + 1 consecutive leaves. A leaf is a weight and a *content*: a target sum, a class, or `~i` for a leaf with several
classes or targets, whose (output, sum) pairs start at `mixtures[i]`.
"""

from daskforest.core.dtypes import CATEGORICAL, PAYLOAD_SHIFT, Array, Tree
from daskforest.core.jit import inlined, kernel, signed
from daskforest.kernels.common.categorical import count_bitset_words

# The columns of the stack: a pending subtree's number of splits, its depth and, for a right child, the index of its
# parent in the output.
_N_SPLITS, _DEPTH, _PARENT = range(3)
_NO_PARENT = -1


@kernel
def write_truncated_tree(
    tree: Tree, max_depth: int, n_bins: Array, is_regression: bool, output_sums: Array, stack: Array, out: Tree
) -> tuple[int, int, int]:
    """Write the truncated tree to `out`, and return the used lengths of its `splits`, `mixtures` and `category_sets`.

    `n_bins` is int64[n_features]. `output_sums` is int64[n_outputs], all zero before and after. `stack` is scratch,
    int64[max_depth + 1, 3].
    """
    split_index = leaf_index = 0  # the next to read from `tree`
    n_splits = n_leaves = n_mixtures = n_bitset_words = 0  # written to `out`
    stack[0, _N_SPLITS] = len(tree.splits)
    stack[0, _DEPTH] = 0
    stack[0, _PARENT] = _NO_PARENT
    n_pending = 1
    while n_pending:
        n_pending -= 1
        n_subtree_splits = stack[n_pending, _N_SPLITS]
        depth = stack[n_pending, _DEPTH]
        parent = stack[n_pending, _PARENT]
        if parent >= 0:  # a right child starts where the left subtree ends
            out.splits[parent].n_left = n_splits - parent - 1
        if n_subtree_splits == 0 or depth == max_depth:
            leaf_stop = leaf_index + n_subtree_splits + 1
            n_mixtures = _merge_leaves(
                tree, leaf_index, leaf_stop, is_regression, output_sums, n_leaves, n_mixtures, out
            )
            split_index += n_subtree_splits
            leaf_index = leaf_stop
            n_leaves += 1
            continue

        source = tree.splits[split_index]
        destination = out.splits[n_splits]
        destination.feature, destination.rule = source.feature, source.rule
        if source.rule & CATEGORICAL:
            destination.rule = n_bitset_words << PAYLOAD_SHIFT | CATEGORICAL
            for i in range(count_bitset_words(n_bins[source.feature])):
                out.category_sets[n_bitset_words] = tree.category_sets[(signed(source.rule) >> PAYLOAD_SHIFT) + i]
                n_bitset_words += 1

        right = stack[n_pending]
        left = stack[n_pending + 1]
        right[_N_SPLITS] = n_subtree_splits - 1 - signed(source.n_left)
        right[_DEPTH] = depth + 1
        right[_PARENT] = n_splits
        left[_N_SPLITS] = signed(source.n_left)
        left[_DEPTH] = depth + 1
        left[_PARENT] = _NO_PARENT
        split_index += 1
        n_splits += 1
        n_pending += 2
    return n_splits, n_mixtures, n_bitset_words


@inlined
def _merge_leaves(
    tree: Tree,
    start: int,
    stop: int,
    is_regression: bool,
    output_sums: Array,
    out_index: int,
    n_mixtures: int,
    out: Tree,
) -> int:
    """Write the sum of `tree.leaves[start:stop]` to `out.leaves[out_index]`, and return the new `n_mixtures`."""
    is_single_target = is_regression and len(output_sums) == 1
    merged_weight = 0
    for leaf_index in range(start, stop):
        weight = tree.leaves[leaf_index, 0]
        content = tree.leaves[leaf_index, 1]
        merged_weight += weight
        if is_single_target:
            output_sums[0] += content
        elif content >= 0:
            output_sums[content] += weight
        else:
            # A regression leaf has an entry for each target. The entries of any other add up to its weight.
            entry = ~content
            remaining = len(output_sums) if is_regression else weight
            while remaining > 0:
                output_sums[tree.mixtures[entry, 0]] += tree.mixtures[entry, 1]
                remaining -= 1 if is_regression else tree.mixtures[entry, 1]
                entry += 1

    merged_content = output_sums[0] if is_single_target else ~n_mixtures
    out.leaves[out_index, 0] = merged_weight
    out.leaves[out_index, 1] = merged_content
    for output in range(len(output_sums)):
        if not is_regression and output_sums[output] == merged_weight:  # the leaf has only this class
            out.leaves[out_index, 1] = output
        elif not is_single_target and (is_regression or output_sums[output]):
            out.mixtures[n_mixtures, 0], out.mixtures[n_mixtures, 1] = output, output_sums[output]
            n_mixtures += 1
        output_sums[output] = 0
    return n_mixtures
