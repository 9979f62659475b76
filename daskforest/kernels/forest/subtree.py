"""Grow a whole subtree, depth first and left child first, from rows that are in memory.

A *sample* is a row of the bootstrap sample, packed into an int64, and a node is a range of samples. A node's
*statistics* are its weight for each class or, for regression, its weight and the weighted sum of each target.

Large nodes read column-major bin indices, most of which they use. Smaller nodes would waste most of each cache line,
so their rows are copied to a contiguous buffer that their descendants share:

- the *region*, which has both a row-major and a column-major copy, and exists only for a long table;
- the *compact* buffer, which is row-major, once the rows fit the processor's cache.

Copying rewrites the samples' row indices. Nodes are grown in the order of their ranges, so one sample index in the
cursor tells which of the pending nodes are in each buffer.
"""

import numpy as np

from daskforest.core.dtypes import (
    CATEGORICAL,
    PAYLOAD_SHIFT,
    SQUARED_ERROR,
    Array,
    DenseOrSparseView,
    DenseView,
    SparseView,
    SplitConfig,
    Tree,
)
from daskforest.core.jit import dispatch_by_layout, inlined, kernel, unsigned
from daskforest.kernels.common import split_search
from daskforest.kernels.common.bootstrap import get_sample_row
from daskforest.kernels.common.categorical import count_bitset_words
from daskforest.kernels.common.hashing import LEFT_CHILD_SALT, RIGHT_CHILD_SALT, compute_permutation_bits, mix_key
from daskforest.kernels.common.node import (
    NodeSummary,
    add_squared_targets,
    can_split,
    has_equal_targets,
    is_variance_required,
    summarize_node,
)
from daskforest.kernels.common.partitioning import gather_rows, partition_samples, transpose_rows
from daskforest.kernels.common.split_search import SplitCandidate, SplitSearchBuffers
from daskforest.kernels.forest import dense_search, sparse_search
from daskforest.kernels.forest.histogram import compute_node_statistics, get_target_count
from daskforest.kernels.forest.workspace import SubtreeWorkspace

NO_PARENT = -1


def _copy_dense_rows(
    samples: Array, source: DenseView, config: SplitConfig, by_row: DenseView, by_column: DenseView
) -> None:
    """Copy the samples' rows to `by_row`, and also to `by_column` if that is column-major."""
    gather_rows(samples, source, len(config.n_bins), get_target_count(config), by_row)
    if by_column.feature_stride > 1:
        transpose_rows(len(samples), len(config.n_bins), by_row, by_column)


def _skip_sparse_copy(
    samples: Array, source: SparseView, config: SplitConfig, by_row: SparseView, by_column: SparseView
) -> None:
    """Do nothing: sparse rows are never copied."""


_copy_node_rows = dispatch_by_layout(_copy_dense_rows, _skip_sparse_copy)
_find_split = dispatch_by_layout(dense_search.find_dense_split, sparse_search.find_sparse_split)


@kernel
def initialize_subtree(
    n_samples: int, depth: int, key: int, by_row: DenseOrSparseView, config: SplitConfig, workspace: SubtreeWorkspace
) -> None:
    """Reset the workspace, with `workspace.packed_samples[depth % 2, :n_samples]` as the only pending node."""
    cursor = workspace.cursor[0]
    cursor.n_splits = cursor.n_leaves = cursor.n_mixtures = cursor.n_bitset_words = 0
    cursor.region_stop = cursor.compact_stop = 0
    cursor.n_pending = 1
    _set_pending_node(workspace.stack, 0, 0, n_samples, depth, key, NO_PARENT)
    # The permutation's size is a power of two. Its values beyond the last feature are skipped as constant features.
    for feature in range(len(workspace.constant_until)):
        workspace.constant_until[feature] = 0 if feature < len(config.n_bins) else n_samples
    samples = workspace.packed_samples[depth & 1, :n_samples]
    compute_node_statistics(samples, by_row, config, workspace.stack_statistics[0])


@kernel
def grow_subtree(
    by_row: DenseOrSparseView,
    by_column: DenseOrSparseView,
    config: SplitConfig,
    tree_weight: int,
    workspace: SubtreeWorkspace,
    out: Tree,
) -> bool:
    """Grow the pending nodes into `out`, in preorder, and return True.

    Return False if the stack or `out` is full; the caller then enlarges it and calls again. `by_row` and `by_column`
    hold the same table, row-major and in the memory order that suits large nodes.
    """
    cursor = workspace.cursor[0]
    buffers = workspace.split_buffers
    permutation_bits = compute_permutation_bits(len(config.n_bins))
    while cursor.n_pending > 0:
        if not has_buffer_capacity(cursor, workspace, out):
            return False
        top = cursor.n_pending - 1
        pending = workspace.stack[unsigned(top)]
        start, stop, depth, key = pending.start, pending.stop, pending.depth, pending.key
        if pending.parent != NO_PARENT:  # a right child: the parent's left subtree is now complete
            out.splits[unsigned(pending.parent)].n_left = cursor.n_splits - pending.parent - 1
        samples = workspace.packed_samples[unsigned(depth & 1), start:stop]
        is_compact = start < cursor.compact_stop
        is_in_region = start < cursor.region_stop
        if is_compact:
            view = workspace.compact_view
        elif is_in_region:
            view = workspace.region_by_column
        else:
            view = by_column
        statistics = workspace.stack_statistics[unsigned(top)]
        node = _summarize_samples(samples, key, statistics, view, tree_weight, config, buffers)

        split = split_search.create_null_split()
        if can_split(node.n_rows, depth, config) and not _is_pure(samples, view, node, config):
            if not is_compact and node.n_rows <= workspace.compact_rows:
                source = workspace.region_by_row if is_in_region else by_row
                _copy_node_rows(samples, source, config, workspace.compact_view, workspace.compact_view)
                view = workspace.compact_view
                cursor.compact_stop = stop
            elif (
                not is_compact
                and not is_in_region
                and node.n_rows <= workspace.region_rows
                and depth + 2 < config.max_depth  # with fewer levels to grow, the copy costs more than it saves
            ):
                _copy_node_rows(samples, by_row, config, workspace.region_by_row, workspace.region_by_column)
                view = workspace.region_by_column
                cursor.region_stop = stop
            split = _find_split(samples, start, view, node, permutation_bits, config, workspace)

        if split_search.has_sufficient_gain(split, node, tree_weight, config):
            # The right child replaces this node on the stack, and the left child is pushed above it.
            partitioned = workspace.packed_samples[unsigned(~depth & 1), start:stop]
            n_left = partition_samples(samples, view, split.feature, split.rule, buffers.best_category_set, partitioned)
            left_statistics = workspace.stack_statistics[unsigned(top + 1)]
            _compute_child_statistics(partitioned, n_left, view, config, node.statistics, left_statistics)
            right_key = mix_key(key, RIGHT_CHILD_SALT)
            _set_pending_node(workspace.stack, top, start + n_left, stop, depth + 1, right_key, cursor.n_splits)
            left_key = mix_key(key, LEFT_CHILD_SALT)
            _set_pending_node(workspace.stack, top + 1, start, start + n_left, depth + 1, left_key, NO_PARENT)
            _write_split(split, config, buffers.best_category_set, cursor, out)
            cursor.n_pending += 1
        else:
            cursor.n_mixtures = write_leaf(node, config, cursor.n_leaves, cursor.n_mixtures, out)
            cursor.n_leaves += 1
            cursor.n_pending -= 1
    return True


@inlined
def has_buffer_capacity(cursor: np.record, workspace: SubtreeWorkspace, out: Tree) -> bool:
    """Return whether the stack and `out` can take the next node, whether it becomes a split or a leaf."""
    return (
        cursor.n_pending < len(workspace.stack)
        and cursor.n_splits < len(out.splits)
        and cursor.n_leaves < len(out.leaves)
        and cursor.n_mixtures + workspace.stack_statistics.shape[1] <= len(out.mixtures)
        and cursor.n_bitset_words + len(workspace.split_buffers.best_category_set) <= len(out.category_sets)
    )


@inlined
def _set_pending_node(stack: Array, index: int, start: int, stop: int, depth: int, key: int, parent: int) -> None:
    pending = stack[unsigned(index)]
    pending.start = start
    pending.stop = stop
    pending.depth = depth
    pending.key = key
    pending.parent = parent


@inlined
def _summarize_samples(
    samples: Array,
    key: int,
    statistics: Array,
    view: DenseOrSparseView,
    tree_weight: int,
    config: SplitConfig,
    buffers: SplitSearchBuffers,
) -> NodeSummary:
    if is_variance_required(config):
        for digit in range(len(buffers.squared_sums)):
            buffers.squared_sums[digit] = 0
        add_squared_targets(samples, view.targets, get_target_count(config), buffers.squared_sums)
    return summarize_node(key, len(samples), statistics, buffers.squared_sums, tree_weight, config, buffers.classes)


@inlined
def _is_pure(samples: Array, view: DenseOrSparseView, node: NodeSummary, config: SplitConfig) -> bool:
    if config.criterion != SQUARED_ERROR:
        return len(node.classes) == 1
    return has_equal_targets(samples[1:], get_sample_row(samples[0]), view.targets, get_target_count(config))


@inlined
def _compute_child_statistics(
    partitioned: Array, n_left: int, view: DenseOrSparseView, config: SplitConfig, right: Array, left: Array
) -> None:
    """Overwrite `left` and `right` with the children's statistics. On entry, `right` holds those of the parent.

    Only the smaller child is summed; the other is the difference.
    """
    is_left_smaller = 2 * n_left <= len(partitioned)
    smaller_child = partitioned[:n_left] if is_left_smaller else partitioned[n_left:]
    compute_node_statistics(smaller_child, view, config, left)
    for i in range(len(left)):
        left[i] = left[i] if is_left_smaller else right[i] - left[i]
        right[i] -= left[i]


@inlined
def _write_split(split: SplitCandidate, config: SplitConfig, category_set: Array, cursor: np.record, out: Tree) -> None:
    """Append a split to `out`, with its bit set if it is categorical. Its `n_left` is written later."""
    record = out.splits[unsigned(cursor.n_splits)]
    record.feature = split.feature
    record.rule = split.rule
    cursor.n_splits += 1
    if split.rule & CATEGORICAL:
        record.rule = cursor.n_bitset_words << PAYLOAD_SHIFT | CATEGORICAL
        for i in range(count_bitset_words(config.n_bins[split.feature])):
            out.category_sets[cursor.n_bitset_words] = category_set[i]
            cursor.n_bitset_words += 1


@inlined
def count_mixture_entries(node: NodeSummary, config: SplitConfig) -> int:
    """Return how many entries `write_leaf` adds to `mixtures` for this node."""
    n_outputs = get_target_count(config) + len(node.classes)
    return n_outputs if n_outputs > 1 else 0


@inlined
def write_leaf(node: NodeSummary, config: SplitConfig, leaf_index: int, n_mixtures: int, out: Tree) -> int:
    """Write the node to `out.leaves[leaf_index]`, and return the new number of entries in `out.mixtures`.

    A leaf holds its weight, and then its single target sum or class. With several targets or classes it holds
    `~n_mixtures` instead, and (target, sum) or (class, weight) pairs are appended to `out.mixtures` from that index.
    """
    leaf = out.leaves[unsigned(leaf_index)]
    leaf[0] = node.weight
    if get_target_count(config) == 1:
        leaf[1] = node.statistics[1]
    elif get_target_count(config) > 1:
        leaf[1] = ~n_mixtures
        for target in range(get_target_count(config)):
            target_sum = node.statistics[1 + target]
            out.mixtures[n_mixtures, 0] = target
            out.mixtures[n_mixtures, 1] = target_sum
            n_mixtures += 1
    elif len(node.classes) == 1:
        leaf[1] = node.classes[0]
    else:
        leaf[1] = ~n_mixtures
        for i in range(len(node.classes)):
            out.mixtures[n_mixtures, 0] = node.classes[i]
            out.mixtures[n_mixtures, 1] = node.statistics[node.classes[i]]
            n_mixtures += 1
    return n_mixtures
