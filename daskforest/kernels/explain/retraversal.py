"""Compute how predictions change when one feature of a row is replaced, for many features and values at once.

Permutation importance and partial dependence both need this. A row keeps its leaf unless the replacement value takes
the other side of a split on the row's path. So each row traverses a tree once, and a *retraversal* starts only at the
first such split, in the child that the row did not visit.

A *slot* numbers one of the features that are replaced, and a *variant* one of a row's replacement values. A *packed
node* is `split index << 32 | index of the first leaf below it`. With the number of splits in its subtree, which is 0
for a leaf, it identifies a node of a tree that is stored in preorder.
"""

from typing import NamedTuple

import numpy as np

from daskforest.core.dtypes import Array, DenseOrSparseView, Tree
from daskforest.core.jit import inlined, kernel, noinline, signed, unsigned
from daskforest.kernels.common.intrinsics import prefetch_item, select_branchless
from daskforest.kernels.common.partitioning import get_bin_index, is_routed_left
from daskforest.kernels.predict.traversal import (
    TRAVERSAL_BATCH_ROWS,
    add_leaf_value,
    advance_leaf_output,
    get_tree_view,
)

_SPLIT_SHIFT = 32
_LEAF_MASK = (1 << _SPLIT_SHIFT) - 1
_ONE_SPLIT = 1 << _SPLIT_SHIFT
_ONE_SPLIT_AND_LEAF = _ONE_SPLIT | 1

# A split on a row's path.
PATH_SPLIT_DTYPE = np.dtype(
    [
        ("feature", np.int64),
        ("rule", np.int64),
        ("is_left", np.int64),  # whether the unchanged row goes left
        ("other_child", np.int64),  # the packed node that it does not visit
        ("other_n_splits", np.int64),
    ]
)

RETRAVERSAL_DTYPE = np.dtype(
    [
        ("node", np.int64),  # the current packed node
        ("n_splits", np.int64),
        ("row", np.int64),
        ("feature", np.int64),  # the replaced feature
        ("bin_index", np.int64),  # its replacement value
        ("delta_index", np.int64),  # in `PredictionChanges.deltas`
        ("baseline_leaf", np.int64),  # of the unchanged row
        ("decision", np.int64),  # at the current split: n_left << 1 | whether the row goes left
    ]
)


class FeatureReplacements(NamedTuple):
    """Variant v of a row takes a feature's bin index from row `replacement_indices[row, v]` of `replacement_view`."""

    replacement_view: DenseOrSparseView
    replacement_indices: Array  # int64[n_rows, n_variants]
    feature_slots: Array  # int32[n_features]: each feature's slot, or -1 if it is not replaced


class PredictionChanges(NamedTuple):
    """Sums of leaf values over the trees, before and after each replacement."""

    baseline_sums: Array  # float64[n_rows, n_outputs]: for the unchanged rows
    deltas: Array  # float64[n_rows * n_slots * n_variants, n_outputs]: what each replacement adds to the baseline
    may_have_changed: Array  # bool[n_rows, n_slots]: if False, the deltas of all variants are 0


class RetraversalWorkspace(NamedTuple):
    """The scratch space of `accumulate_prediction_changes`."""

    path_splits: Array  # PATH_SPLIT_DTYPE[max_depth + 1]
    retraversals: Array  # RETRAVERSAL_DTYPE[TRAVERSAL_BATCH_ROWS + n_variants]: the current batch
    active_indices: Array  # int64: the retraversals that have not reached a leaf
    last_visit_ids: Array  # int64[n_slots * n_variants]: the last (tree, row) visit whose path the replacement left


def create_retraversal_workspace(max_depth: int, n_slots: int, n_variants: int) -> RetraversalWorkspace:
    """Return a workspace for one call of `accumulate_prediction_changes`, on trees no deeper than `max_depth`."""
    capacity = TRAVERSAL_BATCH_ROWS + n_variants  # one split may add every variant to a batch that is almost full
    return RetraversalWorkspace(
        path_splits=np.empty(max_depth + 1, PATH_SPLIT_DTYPE),
        retraversals=np.empty(capacity, RETRAVERSAL_DTYPE),
        active_indices=np.empty(capacity, np.int64),
        last_visit_ids=np.zeros(n_slots * n_variants, np.int64),
    )


@inlined
def _get_child(node: int, n_splits: int, n_left: int, is_left: bool) -> tuple[int, int]:
    """Return a child's packed node and number of splits. The left subtree has `n_left` splits and one more leaf."""
    child = node + select_branchless(is_left, _ONE_SPLIT, (n_left + 1) * _ONE_SPLIT_AND_LEAF)
    return child, select_branchless(is_left, n_left, n_splits - 1 - n_left)


@kernel
def accumulate_prediction_changes(
    trees: Tree,
    tree_starts: Array,
    view: DenseOrSparseView,
    is_included: Array,
    replacements: FeatureReplacements,
    first_leaf_value_mode: int,
    workspace: RetraversalWorkspace,
    out: PredictionChanges,
) -> None:
    """Add to `out` the leaf values of concatenated trees, and the change that each replacement makes to them.

    `is_included` is bool[n_trees, n_rows]: whether the tree predicts the row. `first_leaf_value_mode` is the mode that
    `add_leaf_value` takes for the first tree. `workspace.last_visit_ids` must be all zero.
    """
    n_slots = out.may_have_changed.shape[1]
    n_variants = replacements.replacement_indices.shape[1]
    visit_id = 0
    for tree_index in range(len(tree_starts) - 1):
        tree = get_tree_view(trees, tree_starts, tree_index)
        leaf_value_mode = advance_leaf_output(first_leaf_value_mode, tree_index, out.baseline_sums.shape[1])
        n_retraversals = 0
        for row in range(len(out.baseline_sums)):
            if not is_included[tree_index, row]:
                continue
            leaf, n_path_splits = _trace_path(tree, view, row, replacements.feature_slots, workspace.path_splits)
            add_leaf_value(tree, leaf, leaf_value_mode, out.baseline_sums, row, 1.0)
            visit_id += 1
            replacement_rows = replacements.replacement_indices[row]
            for path_index in range(n_path_splits):
                split = workspace.path_splits[path_index]
                feature, rule = split.feature, split.rule
                is_left = split.is_left != 0
                other_child, other_n_splits = split.other_child, split.other_n_splits
                slot = signed(replacements.feature_slots[unsigned(feature)])
                out.may_have_changed[row, unsigned(slot)] = True
                last_visit_ids = workspace.last_visit_ids[slot * n_variants :]
                first_delta_index = (row * n_slots + slot) * n_variants
                for variant in range(n_variants):
                    bin_index = get_bin_index(replacements.replacement_view, replacement_rows[variant], feature)
                    retraversal = workspace.retraversals[unsigned(n_retraversals)]
                    is_diverging = is_routed_left(bin_index, rule, tree.category_sets) != is_left
                    is_first_divergence = is_diverging & (last_visit_ids[variant] != visit_id)
                    last_visit_ids[variant] = select_branchless(is_first_divergence, visit_id, last_visit_ids[variant])
                    # To avoid a branch, the record is always written, and is kept only if it is needed.
                    retraversal.node = other_child
                    retraversal.n_splits = other_n_splits
                    retraversal.row = row
                    retraversal.baseline_leaf = leaf
                    retraversal.feature = feature
                    retraversal.bin_index = bin_index
                    retraversal.delta_index = first_delta_index + variant
                    n_retraversals += is_first_divergence
                if n_retraversals >= TRAVERSAL_BATCH_ROWS:
                    _run_retraversals(tree, view, leaf_value_mode, workspace, n_retraversals, out.deltas)
                    n_retraversals = 0
        _run_retraversals(tree, view, leaf_value_mode, workspace, n_retraversals, out.deltas)


@inlined
def _trace_path(
    tree: Tree, view: DenseOrSparseView, row: int, feature_slots: Array, path_splits: Array
) -> tuple[int, int]:
    """Write the splits on a row's path whose features are replaced. Return the row's leaf, and their number."""
    node = 0
    n_splits = len(tree.splits)
    n_path_splits = 0
    while n_splits:
        record = tree.splits[unsigned(node >> _SPLIT_SHIFT)]
        split = path_splits[unsigned(n_path_splits)]
        feature, rule, n_left = record.feature, record.rule, signed(record.n_left)
        split.feature = feature
        split.rule = rule
        is_left = is_routed_left(get_bin_index(view, row, split.feature), split.rule, tree.category_sets)
        split.is_left = is_left
        split.other_child, split.other_n_splits = _get_child(node, n_splits, n_left, not is_left)
        node, n_splits = _get_child(node, n_splits, n_left, is_left)
        n_path_splits += feature_slots[unsigned(split.feature)] >= 0
    return node & _LEAF_MASK, n_path_splits


@noinline
def _run_retraversals(
    tree: Tree,
    view: DenseOrSparseView,
    leaf_value_mode: int,
    workspace: RetraversalWorkspace,
    n_retraversals: int,
    deltas: Array,
) -> None:
    """Advance a batch of retraversals to their leaves, and add each new leaf value less the baseline to `deltas`.

    As in prediction, they advance together one level at a time, so that their cache misses overlap.
    """
    retraversals = workspace.retraversals
    active_indices = workspace.active_indices
    n_active = 0
    for index in range(n_retraversals):
        active_indices[unsigned(n_active)] = index
        n_active += retraversals[index].n_splits > 0

    while n_active:
        for i in range(n_active):
            retraversal = retraversals[unsigned(active_indices[i])]
            record = tree.splits[unsigned(retraversal.node >> _SPLIT_SHIFT)]
            feature = signed(record.feature)
            bin_index = select_branchless(
                feature == retraversal.feature, retraversal.bin_index, get_bin_index(view, retraversal.row, feature)
            )
            n_left = signed(record.n_left)
            retraversal.decision = n_left << 1 | is_routed_left(bin_index, signed(record.rule), tree.category_sets)
        n_still_active = 0
        for i in range(n_active):
            index = active_indices[i]
            retraversal = retraversals[unsigned(index)]
            node, n_splits = _get_child(
                retraversal.node, retraversal.n_splits, retraversal.decision >> 1, (retraversal.decision & 1) != 0
            )
            retraversal.node = node
            retraversal.n_splits = n_splits
            active_indices[unsigned(n_still_active)] = index
            prefetch_item(tree.splits, node >> _SPLIT_SHIFT)
            n_still_active += n_splits > 0
        n_active = n_still_active

    for index in range(n_retraversals):
        prefetch_item(tree.leaves, 2 * (retraversals[index].node & _LEAF_MASK))  # a leaf is two items
        prefetch_item(deltas, retraversals[index].delta_index * deltas.shape[1])
    for index in range(n_retraversals):
        retraversal = retraversals[index]
        new_leaf = unsigned(retraversal.node & _LEAF_MASK)
        add_leaf_value(tree, new_leaf, leaf_value_mode, deltas, unsigned(retraversal.delta_index), 1.0)
        baseline_leaf = unsigned(retraversal.baseline_leaf)
        add_leaf_value(tree, baseline_leaf, leaf_value_mode, deltas, unsigned(retraversal.delta_index), -1.0)
