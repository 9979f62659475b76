"""Prune finished trees for `max_leaf_nodes` and `ccp_alpha`, using only the statistics in their leaves."""

import heapq

import numpy as np

from daskforest.core.arithmetic import divide_rounding_up
from daskforest.core.dtypes import BITSET_WORD_BITS, CATEGORICAL, PAYLOAD_SHIFT, Array, Tree
from daskforest.kernels.common.tree_analysis import mark_retained_splits
from daskforest.model.metadata import TreeMetadata
from daskforest.model.trees import compute_topology, merge_leaves


def prune_tree(tree: Tree, metadata: TreeMetadata) -> Tree:
    """Apply `max_leaf_nodes` and then `ccp_alpha` to a whole tree. The input is not modified."""
    return _prune_splits(tree, metadata, metadata.params.ccp_alpha, None)


def prune_subtree(subtree: Tree, metadata: TreeMetadata, tree_weight: int | None) -> Tree:
    """Remove only splits that `prune_tree` is certain to remove, so that the whole tree fits in memory.

    `tree_weight` is the fixed-point weight of the whole tree. With `max_leaf_nodes`, `ccp_alpha` is not applied yet:
    best-first selection comes first, and may select splits that `ccp_alpha` would remove.
    """
    ccp_alpha = 0 if metadata.params.max_leaf_nodes else metadata.params.ccp_alpha
    return _prune_splits(subtree, metadata, ccp_alpha, tree_weight)


def _prune_splits(tree: Tree, metadata: TreeMetadata, ccp_alpha: float, tree_weight: int | None) -> Tree:
    if not len(tree.splits) or not metadata.params.has_pruning:
        return tree
    topology = compute_topology(tree)
    decreases = metadata.compute_impurity_decreases(tree, topology)
    is_retained = _select_best_first(tree, topology, decreases, metadata.params.max_leaf_nodes or len(tree.leaves))
    if ccp_alpha:
        total_weight = tree_weight or tree.leaves[:, 0].sum()
        # `ccp_alpha` is per unit of weight, and in squared units of the target.
        normalized_decreases = np.ldexp(decreases / total_weight, -2 * metadata.scale_bits)
        mark_retained_splits(tree.splits, topology, normalized_decreases - ccp_alpha, is_retained)
    return _build_pruned_tree(tree, topology, is_retained, metadata)


def _select_best_first(tree: Tree, topology: Array, decreases: Array, max_leaves: int) -> Array:
    """Return bool[n_splits]: the splits that best-first growth by impurity decrease makes up to `max_leaves`."""
    if max_leaves >= len(tree.leaves):
        return np.ones(len(tree.splits), bool)
    is_retained = np.zeros(len(tree.splits), bool)
    candidates = [(-decreases[0], 0)]
    for _ in range(max_leaves - 1):
        _, split_index = heapq.heappop(candidates)
        is_retained[split_index] = True
        n_left_splits = int(tree.splits["n_left"][split_index])
        n_right_splits = topology["size"][split_index] - 1 - n_left_splits
        left_index = split_index + 1
        right_index = left_index + n_left_splits
        if n_left_splits > 0:
            heapq.heappush(candidates, (-decreases[left_index], left_index))
        if n_right_splits > 0:
            heapq.heappush(candidates, (-decreases[right_index], right_index))
    return is_retained


def _build_pruned_tree(tree: Tree, topology: Array, is_retained: Array, metadata: TreeMetadata) -> Tree:
    """Return the tree in which the subtree of each removed split is merged into one leaf."""
    retained_indices = np.flatnonzero(is_retained)
    cumulative_counts = np.cumsum(is_retained)
    splits = tree.splits[retained_indices]
    # Each new leaf except the first starts at the first old leaf to the right of a retained split.
    first_leaves = np.sort(np.append(topology["first_leaf"][retained_indices] + splits["n_left"] + 1, 0))
    splits["n_left"] = cumulative_counts[retained_indices + splits["n_left"]] - cumulative_counts[retained_indices]

    categorical_indices = np.flatnonzero(splits["rule"] & CATEGORICAL)
    word_counts = divide_rounding_up(metadata.schema.n_bins[splits["feature"][categorical_indices]], BITSET_WORD_BITS)
    old_offsets = splits["rule"][categorical_indices] >> PAYLOAD_SHIFT
    new_offsets = np.cumsum(word_counts) - word_counts
    word_indices = np.repeat(old_offsets - new_offsets, word_counts) + np.arange(word_counts.sum())
    splits["rule"][categorical_indices] = new_offsets << PAYLOAD_SHIFT | CATEGORICAL

    leaves, mixtures = merge_leaves(tree, first_leaves, metadata.n_outputs, metadata.params.is_regression)
    return Tree(splits, leaves, mixtures, tree.category_sets[word_indices])
