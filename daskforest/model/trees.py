"""Assemble trees from fragments, and analyze their structure. core/dtypes.py defines the arrays of a `Tree`.

- A tree of any size is a stream of *fragments* in preorder. Each is a whole subtree, or a *split-only fragment*: one
  split and no leaves, followed by the fragments of its two subtrees. Offsets in a fragment are relative to its arrays.
- A leaf's *payload* is its second value: a target sum, a class, or `~offset` of its entries in `mixtures`.
- A *topology* has, for each split, its subtree's number of splits ("size"), its "first_leaf" and its "depth".
"""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from daskforest.core.dtypes import (
    CATEGORICAL,
    MAX_BITSET_WORDS,
    MAX_SPLITS,
    PAYLOAD_SHIFT,
    SPLIT_DTYPE,
    Array,
    Tree,
    allocate_tree,
)
from daskforest.core.errors import ResourceError
from daskforest.kernels.common.tree_analysis import SUBTREE_INFO_DTYPE, compute_subtree_info, write_impurity_decreases

TreeFragments = Iterable[Tree]

TREE_ARRAY_ITEM_BYTES = np.array([SPLIT_DTYPE.itemsize, 16, 16, 4])  # the bytes per row of each array of a tree

_MAX_INT64_SHIFT = 63


def count_tree_bytes(tree: Tree) -> int:
    """Return the total size of the four arrays."""
    return sum(array.nbytes for array in tree)


def compute_tree_offsets(array_lengths: Sequence[Sequence[int]]) -> Array:
    """Return int64[n_trees + 1, 4], each tree's offsets after concatenation, from `array_lengths` [n_trees, 4]."""
    return np.cumsum([(0,) * len(Tree._fields), *array_lengths], axis=0, dtype=np.int64)


def concatenate_trees(trees: list[Tree]) -> tuple[Tree, Array]:
    """Return the concatenated trees and their offsets. `trees` is emptied while copying, so memory is not doubled."""
    tree_offsets = compute_tree_offsets([[len(array) for array in tree] for tree in trees])
    concatenated = allocate_tree(*tree_offsets[-1])
    for tree_index in reversed(range(len(trees))):
        for destination, source, start in zip(concatenated, trees.pop(), tree_offsets[tree_index], strict=True):
            # NumPy copies records one field at a time, but uint32 views in one block.
            destination[start : start + len(source)].view(np.uint32)[...] = source.view(np.uint32)
    return concatenated, tree_offsets


def rebase_fragments(fragments: TreeFragments) -> Iterator[Tree]:
    """Yield the fragments with offsets relative to the whole tree. Raise ResourceError if the tree is too large."""
    n_splits = n_mixtures = n_bitset_words = 0
    for fragment in fragments:
        yield shift_fragment_offsets(fragment, n_mixtures, n_bitset_words)
        n_splits += len(fragment.splits)
        n_mixtures += len(fragment.mixtures)
        n_bitset_words += len(fragment.category_sets)
        if n_splits > MAX_SPLITS or n_bitset_words > MAX_BITSET_WORDS:
            raise ResourceError(
                f"a tree can have at most {MAX_SPLITS:,} splits and {MAX_BITSET_WORDS:,} words of category sets, but "
                f"this one has reached {n_splits:,} and {n_bitset_words:,}; set max_depth or min_samples_leaf"
            )


def shift_fragment_offsets(fragment: Tree, n_mixtures: int, n_bitset_words: int) -> Tree:
    """Return the fragment with these counts added to its offsets into `mixtures` and `category_sets`.

    The counts may be negative. An array that changes is copied first.
    """
    splits = fragment.splits
    if n_bitset_words and len(fragment.category_sets):
        splits = splits.view(np.uint32).copy().view(SPLIT_DTYPE)
        rules = splits["rule"]
        has_bitset = rules & CATEGORICAL != 0
        rules[has_bitset] = rules[has_bitset].astype(np.int64) + (n_bitset_words << PAYLOAD_SHIFT)
    leaves = fragment.leaves
    if n_mixtures and len(fragment.mixtures):  # without mixtures, a negative payload is the sum of a single target
        leaves = leaves.copy()
        payloads = leaves[:, 1]
        payloads[payloads < 0] -= n_mixtures
    return fragment._replace(splits=splits, leaves=leaves)


def join_fragments(fragments: TreeFragments) -> Tree:
    """Return the whole tree. A single fragment is not copied."""
    rebased_fragments = list(rebase_fragments(fragments))
    if len(rebased_fragments) == 1:
        return rebased_fragments[0]
    tree, _ = concatenate_trees(rebased_fragments)
    return tree


def is_split_only_fragment(fragment: Tree) -> bool:
    """Return whether the fragment is one split whose subtrees are separate fragments."""
    return not len(fragment.leaves)


def build_stump(split_fragment: Tree, *leaves: Tree) -> Tree:
    """Return a tree of a split-only fragment and two single-leaf trees. Without `leaves`, use placeholder leaves."""
    splits = split_fragment.splits.copy()
    splits["n_left"] = 0
    root = split_fragment._replace(splits=splits)
    return join_fragments([root, *leaves]) if leaves else root._replace(leaves=np.ones((2, 2), np.int64))


def reduce_leaf_precision(tree: Tree, n_bits: int) -> Tree:
    """Return a regression tree whose fixed-point sums have `n_bits` fewer bits."""
    column_shifts = np.array([0, min(n_bits, _MAX_INT64_SHIFT)])
    if len(tree.mixtures):  # with several targets, all sums are there
        return tree._replace(mixtures=tree.mixtures >> column_shifts)
    return tree._replace(leaves=tree.leaves >> column_shifts)


def compute_topology(tree: Tree) -> Array:
    """Return SUBTREE_INFO_DTYPE[n_splits] for a valid tree."""
    topology = np.empty(len(tree.splits), SUBTREE_INFO_DTYPE)
    compute_subtree_info(tree.splits, topology)
    return topology


def compute_impurity_decreases(tree: Tree, topology: Array, criterion: int, n_statistics: int) -> Array:
    """Return each split's weight times impurity, minus that of its children, in fixed-point units."""
    stack = np.empty((topology["depth"].max(initial=0) + 3, n_statistics), np.int64)
    decreases = np.empty(len(topology))
    write_impurity_decreases(tree, topology, criterion, stack, decreases)
    return decreases


def compute_node_indices(topology: Array) -> tuple[Array, Array]:
    """Return the indices of the splits, and those of the leaves, when all nodes are numbered in preorder."""
    n_splits = len(topology)
    first_leaves = np.ascontiguousarray(topology["first_leaf"])
    leaf_indices = np.arange(n_splits + 1)
    n_preceding_splits = np.searchsorted(first_leaves, leaf_indices, side="right")
    return np.arange(n_splits) + first_leaves, leaf_indices + n_preceding_splits


def list_leaf_entries(tree: Tree, n_outputs: int, is_regression: bool) -> tuple[Array, Array, Array]:
    """Return the leaves' statistics in coordinate form: leaf indices, class or target indices, and weights or sums."""
    weights, payloads = tree.leaves.T
    if is_regression and n_outputs == 1:
        return np.arange(len(weights)), np.zeros_like(weights), payloads
    pure_leaves = np.flatnonzero(payloads >= 0)
    mixed_leaves = np.flatnonzero(payloads < 0)
    entry_counts = np.diff(~payloads[mixed_leaves], append=len(tree.mixtures))
    mixture_outputs, mixture_statistics = tree.mixtures.T
    return (
        np.append(pure_leaves, np.repeat(mixed_leaves, entry_counts)),
        np.append(payloads[pure_leaves], mixture_outputs),
        np.append(weights[pure_leaves], mixture_statistics),
    )


def merge_leaves(tree: Tree, first_leaves: Array, n_outputs: int, is_regression: bool) -> tuple[Array, Array]:
    """Merge the ranges of leaves that start at the ascending `first_leaves`. Return the new leaves and mixtures."""
    old_leaf_indices, output_indices, statistics = list_leaf_entries(tree, n_outputs, is_regression)
    new_leaf_indices = np.searchsorted(first_leaves, old_leaf_indices, side="right") - 1
    keys, entry_indices = np.unique(new_leaf_indices * n_outputs + output_indices, return_inverse=True)
    entries = np.column_stack([keys % n_outputs, np.zeros_like(keys)])
    np.add.at(entries[:, 1], entry_indices, statistics)

    entry_counts = np.bincount(keys // n_outputs)
    is_mixed = entry_counts > 1
    mixture_sizes = np.where(is_mixed, entry_counts, 0)
    mixture_offsets = np.cumsum(mixture_sizes) - mixture_sizes
    # A leaf with a single entry stores its sum or its class as the payload.
    single_payloads = entries[np.cumsum(entry_counts) - 1, 1 if is_regression else 0]
    payloads = np.where(is_mixed, ~mixture_offsets, single_payloads)
    weights = np.add.reduceat(tree.leaves[:, 0], first_leaves)
    return np.column_stack([weights, payloads]), entries[np.repeat(is_mixed, entry_counts)]
