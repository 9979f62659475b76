"""Derive shallower trees from deeper ones. A node's split does not depend on `max_depth`, so none is grown again."""

from collections.abc import Iterator

import numpy as np

from daskforest.core.dtypes import Tree, allocate_tree
from daskforest.kernels.forest.truncation import write_truncated_tree
from daskforest.model.metadata import TreeMetadata
from daskforest.model.tree_ensemble import TreeEnsemble
from daskforest.model.trees import build_stump, is_split_only_fragment

_MAX_INT64_EXPONENT = 62
_N_STACK_FIELDS = 3  # of an entry in the stack of `write_truncated_tree`


def truncate_tree(tree: Tree, max_depth: int, metadata: TreeMetadata) -> Tree:
    """Return a copy in which each subtree at `max_depth` is merged into one leaf."""
    max_depth = min(max_depth, len(tree.splits))
    n_outputs, holds_sums = metadata.leaf_format
    max_leaves = min(len(tree.leaves), 2 ** min(max_depth, _MAX_INT64_EXPONENT))
    max_mixtures = min(max_leaves * n_outputs, len(tree.mixtures) + len(tree.leaves))
    out = allocate_tree(max_leaves - 1, max_leaves, max_mixtures, len(tree.category_sets))
    output_sums = np.zeros(n_outputs, np.int64)
    stack = np.empty((max_depth + 1, _N_STACK_FIELDS), np.int64)
    n_splits, n_mixtures, n_bitset_words = write_truncated_tree(
        tree, max_depth, metadata.tree_schema.n_bins, holds_sums, output_sums, stack, out
    )
    return Tree(
        splits=out.splits[:n_splits],
        leaves=out.leaves[: n_splits + 1],
        mixtures=out.mixtures[:n_mixtures],
        category_sets=out.category_sets[:n_bitset_words],
    )


def iter_truncated_fragments(ensemble: TreeEnsemble, tree_index: int, max_depth: int) -> Iterator[Tree]:
    """Yield the fragments of one tree, truncated to `max_depth`.

    A tree of several fragments is never held in memory. It is read twice, first to compute each new `n_left`.
    """
    fragments = _iter_unlinked_fragments(ensemble, tree_index, max_depth)
    root = next(fragments)
    if not is_split_only_fragment(root):
        yield root
        return
    split_counts = [None if is_split_only_fragment(fragment) else len(fragment.splits) for fragment in fragments]
    left_split_counts = _count_left_splits([None, *split_counts])
    for fragment in _iter_unlinked_fragments(ensemble, tree_index, max_depth):
        if is_split_only_fragment(fragment):
            fragment = fragment._replace(splits=fragment.splits.copy())
            fragment.splits["n_left"] = left_split_counts.pop()
        yield fragment


def _count_left_splits(split_counts: list[int | None]) -> list[int]:
    """Return `n_left` of each split-only fragment, in reverse order.

    `split_counts` has the number of splits of each fragment in preorder, or None for a split-only fragment.
    """
    subtree_sizes: list[int] = []
    left_split_counts = []
    for n_splits in reversed(split_counts):
        if n_splits is None:
            n_left = subtree_sizes.pop()
            n_right = subtree_sizes.pop()
            left_split_counts.append(n_left)
            subtree_sizes.append(1 + n_left + n_right)
        else:
            subtree_sizes.append(n_splits)
    return left_split_counts


def _iter_unlinked_fragments(ensemble: TreeEnsemble, tree_index: int, max_depth: int) -> Iterator[Tree]:
    """Yield the truncated fragments, in which split-only fragments still have their old `n_left`."""
    # Each split-only fragment that is being merged into a leaf, followed by its left leaf once that is complete.
    stack: list[list[Tree]] = []
    for position, fragment, _ in ensemble.traverse_fragments(range(tree_index, tree_index + 1)):
        if not is_split_only_fragment(fragment):
            fragment = truncate_tree(fragment, max(max_depth - position.depth, 0), ensemble.metadata)
        elif position.depth >= max_depth:
            stack.append([fragment])
            continue
        while stack and len(stack[-1]) == 2:
            split_fragment, left_leaf = stack.pop()
            fragment = truncate_tree(build_stump(split_fragment, left_leaf, fragment), 0, ensemble.metadata)
        if stack:
            stack[-1].append(fragment)
        else:
            yield fragment
