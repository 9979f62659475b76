"""Grow one boosted tree best-first, with few passes over the rows.

A *pass* builds the histograms of several nodes at once. To fill a pass, the grower *expands* nodes speculatively: it
applies the best split of each node that the tree is likely to split, and requests histograms for the children.
A split is *committed* only when it is the best of the *frontier*, the current leaves that have a positive gain. The
result is therefore the tree that node-by-node growth gives, however many nodes were expanded.

A *slot* stores one node's histogram. While a parent's histogram is in a slot, only the smaller child's is built from
rows; the larger child's is the difference. A *histogram job* is one histogram to build in the current pass.
"""

from typing import NamedTuple

import numpy as np

from daskforest.core.dtypes import CATEGORICAL, PAYLOAD_SHIFT, Array, DenseOrSparseView
from daskforest.core.jit import inlined, kernel, noinline, signed
from daskforest.kernels.boosting.histogram import (
    GRADIENT_SUMS,
    HESSIAN_SUMS,
    N_HISTOGRAM_STATISTICS,
    ROW_COUNTS,
    GradientAccumulator,
    build_gradient_histogram,
)
from daskforest.kernels.boosting.row_partition import (
    RECORD_FEATURE,
    RECORD_NODE,
    RECORD_RULE,
    BoostingRowPartition,
    apply_split_record,
)
from daskforest.kernels.boosting.split_search import (
    BoostingSplitConfig,
    BoostingSplitInfo,
    BoostingSplitWorkspace,
    GradientStatistics,
    compute_gain,
    find_split,
)
from daskforest.kernels.common.hashing import LEFT_CHILD_SALT, RIGHT_CHILD_SALT, mix_key

GROWER_NODE_DTYPE = np.dtype(
    [
        ("gradient", "i8"),  # the GradientStatistics of the node
        ("hessian", "i8"),
        ("n_rows", "i8"),
        ("left_gradient", "i8"),  # the GradientStatistics of the left side of its best split
        ("left_hessian", "i8"),
        ("left_n_rows", "i8"),
        ("key", "i8"),  # seeds feature sampling and breaks ties between nodes
        ("depth", "i8"),
        ("feature", "i8"),
        ("rule", "i8"),
        ("left_child", "i8"),  # 0 until the node is expanded; the right child is the next node
        ("is_committed", "i8"),  # whether the finished tree contains the node's split
        ("gain", "f8"),  # positive only if the node has a valid split
    ],
    align=True,
)
GROWER_PROGRESS_DTYPE = np.dtype(
    [
        ("n_split_records", "i8"),  # split records written, which is the number of expanded nodes
        ("n_remaining_splits", "i8"),  # splits that may still be committed
        ("frontier_size", "i8"),
        ("n_histogram_jobs", "i8"),  # histogram jobs in the current pass
        ("noise_gain", "f8"),  # see `find_split`
    ],
    align=True,
)

# Rows of `GrowerState.histogram_jobs`: the node, the slot for its histogram, and the slot that holds its parent's.
_JOB_NODE, _JOB_SLOT, _JOB_PARENT_SLOT = range(3)
_NO_NODE = -1
_NO_SLOT = -1
_NO_SPLIT = -1


class GrowerState(NamedTuple):
    """A tree during growth. Node 0 is the root, and split record i creates nodes 2i + 1 and 2i + 2."""

    progress: Array  # GROWER_PROGRESS_DTYPE[1]
    nodes: Array  # GROWER_NODE_DTYPE[max_nodes]
    category_sets: Array  # uint32[max_nodes * n_words]: each node's bitset, used if its split is categorical
    split_records: Array  # int64[max_nodes // 2, 3]: see `row_partition`
    heaps: Array  # int64[2, max_nodes]: the frontier as a binary heap of nodes, and a copy for speculation
    histogram_slots: Array  # int64[2 * max_jobs, 3, n_total_bins]
    slot_nodes: Array  # int64[2 * max_jobs]: the node in each slot, or -1 if the slot is free
    histogram_jobs: Array  # int64[3, max_jobs]


@kernel
def initialize_root(
    state: GrowerState, key: int, noise_gain: float, config: BoostingSplitConfig, workspace: BoostingSplitWorkspace
) -> None:
    """Reset `state` to a single root and find its best split. Slot 0 must hold the root's histogram."""
    progress = state.progress[0]
    progress.n_split_records = 0
    progress.n_remaining_splits = config.max_leaves - 1
    progress.noise_gain = noise_gain

    histogram = state.histogram_slots[0]
    n_bins = config.bin_offsets[1]  # the bins of any one feature cover all rows
    statistics = GradientStatistics(
        histogram[GRADIENT_SUMS, :n_bins].sum(),
        histogram[HESSIAN_SUMS, :n_bins].sum(),
        histogram[ROW_COUNTS, :n_bins].sum(),
    )
    _initialize_node(state.nodes[0], key, 0, statistics)
    for slot in range(len(state.slot_nodes)):
        state.slot_nodes[slot] = _NO_NODE if slot else 0
    _find_slot_split(state, 0, config, workspace)
    state.heaps[0, 0] = 0
    progress.frontier_size = state.nodes[0].gain > 0


@inlined
def _initialize_node(node: np.record, key: int, depth: int, statistics: GradientStatistics) -> None:
    node.gradient, node.hessian, node.n_rows = statistics
    node.key = key
    node.depth = depth
    node.left_child = 0
    node.is_committed = False
    node.gain = 0.0


@inlined
def _can_split(node: np.record, config: BoostingSplitConfig) -> bool:
    return node.depth < config.max_depth and node.n_rows >= 2 * config.min_leaf_rows


@inlined
def record_split(node: np.record, split: BoostingSplitInfo, bitset_start: int, config: BoostingSplitConfig) -> None:
    """Store `split` and its gain in `node`. A categorical split's bitset is at `category_sets[bitset_start]`."""
    node.gain = compute_gain(split, GradientStatistics(node.gradient, node.hessian, node.n_rows), config)
    node.left_gradient, node.left_hessian, node.left_n_rows = split.left_statistics
    node.feature = split.feature
    node.rule = split.rule | (bitset_start << PAYLOAD_SHIFT) if split.rule & CATEGORICAL else split.rule


@noinline
def _find_slot_split(
    state: GrowerState, slot: int, config: BoostingSplitConfig, workspace: BoostingSplitWorkspace
) -> None:
    """Find the best split of the node in `slot`. Free the slot if no split has a positive gain."""
    node_index = state.slot_nodes[slot]
    n_bitset_words = len(state.category_sets) // len(state.nodes)
    node = state.nodes[node_index]
    if _can_split(node, config):
        statistics = GradientStatistics(node.gradient, node.hessian, node.n_rows)
        bitset_start = node_index * n_bitset_words
        bitset = state.category_sets[bitset_start:]
        histogram = state.histogram_slots[slot]
        split = find_split(histogram, statistics, node.key, state.progress[0].noise_gain, config, workspace, bitset)
        record_split(node, split, bitset_start, config)
    if node.gain <= 0:
        state.slot_nodes[slot] = _NO_NODE


@inlined
def _has_priority(nodes: Array, node_index: int, other_index: int, config: BoostingSplitConfig) -> bool:
    """Return whether `node_index` is split before `other_index`.

    Without a leaf limit any order gives the same tree, and ordering by depth leaves no speculative split pending.
    """
    node, other = nodes[node_index], nodes[other_index]
    if not config.is_best_first:
        return (node.depth, node.key) < (other.depth, other.key)
    return (-node.gain, node.key) < (-other.gain, other.key)


@noinline
def _replace_top_with_children(nodes: Array, heap: Array, size: int, config: BoostingSplitConfig) -> int:
    """Pop the top node of `heap[:size]`, push its children that have a positive gain, and return the new size."""
    left_child = nodes[heap[0]].left_child
    size -= 1
    position = 0
    while 2 * position + 1 < size:  # sift the last entry, `heap[size]`, down from the top
        lower = 2 * position + 1
        lower += lower + 1 < size and _has_priority(nodes, heap[lower + 1], heap[lower], config)
        if not _has_priority(nodes, heap[lower], heap[size], config):
            break
        heap[position] = heap[lower]
        position = lower
    heap[position] = heap[size]

    n_children = 2 if left_child > 0 else 0
    for child in range(left_child, left_child + n_children):
        if nodes[child].gain > 0:
            position = size
            size += 1
            while position and _has_priority(nodes, child, heap[(position - 1) // 2], config):
                heap[position] = heap[(position - 1) // 2]
                position = (position - 1) // 2
            heap[position] = child
    return size


@noinline
def _create_children(state: GrowerState, node_index: int) -> None:
    """Append the split record of the node's best split, and initialize its two children."""
    node = state.nodes[node_index]
    progress = state.progress[0]
    record = state.split_records[progress.n_split_records]
    node.left_child = 2 * progress.n_split_records + 1
    record[RECORD_NODE] = node_index
    record[RECORD_FEATURE] = node.feature
    record[RECORD_RULE] = node.rule
    progress.n_split_records += 1
    left = GradientStatistics(node.left_gradient, node.left_hessian, node.left_n_rows)
    right = GradientStatistics(node.gradient - left.gradient, node.hessian - left.hessian, node.n_rows - left.n_rows)
    _initialize_node(state.nodes[node.left_child], mix_key(node.key, LEFT_CHILD_SALT), node.depth + 1, left)
    _initialize_node(state.nodes[node.left_child + 1], mix_key(node.key, RIGHT_CHILD_SALT), node.depth + 1, right)


@noinline
def _add_histogram_job(
    state: GrowerState, node_index: int, parent_slot: int, first_new_node: int, config: BoostingSplitConfig
) -> None:
    """Assign a slot to the node and add it to the current pass.

    If no slot is free, evict the node with the lowest priority. Nodes from `first_new_node` on were created for this
    pass and are never evicted.
    """
    slot_nodes = state.slot_nodes
    progress = state.progress[0]
    slot = _NO_SLOT
    for candidate in range(len(slot_nodes)):
        if slot_nodes[candidate] == _NO_NODE:
            slot = candidate
            break
        if slot_nodes[candidate] < first_new_node and (
            slot == _NO_SLOT or _has_priority(state.nodes, slot_nodes[slot], slot_nodes[candidate], config)
        ):
            slot = candidate
    job_index = progress.n_histogram_jobs
    progress.n_histogram_jobs += 1
    slot_nodes[slot] = node_index
    state.histogram_jobs[_JOB_NODE, job_index] = node_index
    state.histogram_jobs[_JOB_SLOT, job_index] = slot
    state.histogram_jobs[_JOB_PARENT_SLOT, job_index] = parent_slot


@inlined
def _expand_node(state: GrowerState, node_index: int, first_new_node: int, config: BoostingSplitConfig) -> None:
    """Create the node's children, and add the up to two histogram jobs that their split search needs."""
    _create_children(state, node_index)
    nodes = state.nodes
    left_child = nodes[node_index].left_child
    parent_slot = _NO_SLOT
    for slot in range(len(state.slot_nodes)):
        if state.slot_nodes[slot] == node_index:
            parent_slot = slot
    smaller_child = left_child + (nodes[left_child].n_rows > nodes[left_child + 1].n_rows)
    larger_child = 2 * left_child + 1 - smaller_child
    can_split_larger = _can_split(nodes[larger_child], config)
    if parent_slot != _NO_SLOT:  # the subtraction turns the parent's histogram into the larger child's
        state.slot_nodes[parent_slot] = larger_child if can_split_larger else _NO_NODE
    elif can_split_larger:
        _add_histogram_job(state, larger_child, _NO_SLOT, first_new_node, config)
    if _can_split(nodes[smaller_child], config) or (can_split_larger and parent_slot != _NO_SLOT):
        _add_histogram_job(state, smaller_child, parent_slot, first_new_node, config)


@inlined
def _has_node_capacity(state: GrowerState) -> bool:
    """Return whether `state.nodes` can hold two more children."""
    return 2 * state.progress[0].n_split_records + 3 <= len(state.nodes)


@noinline
def _plan_histogram_pass(state: GrowerState, lookahead_fraction: float, config: BoostingSplitConfig) -> bool:
    """Implement `plan_histogram_pass` as a helper that other kernels can call."""
    nodes = state.nodes
    progress = state.progress[0]
    frontier, lookahead_heap = state.heaps[0], state.heaps[1]
    progress.n_histogram_jobs = 0

    # Commit the best node if it is expanded. The last split is always committed: its children need no histograms.
    while (
        progress.frontier_size
        and progress.n_remaining_splits
        and (nodes[frontier[0]].left_child or progress.n_remaining_splits == 1)
    ):
        if not nodes[frontier[0]].left_child:
            if not _has_node_capacity(state):
                return True
            _create_children(state, frontier[0])
        nodes[frontier[0]].is_committed = True
        progress.n_remaining_splits -= 1
        progress.frontier_size = _replace_top_with_children(nodes, frontier, progress.frontier_size, config)

    # Simulate the next commits on a copy of the frontier, and expand the nodes that they reach.
    n_lookahead_splits = min(
        progress.n_remaining_splits - 1, 1 + signed(lookahead_fraction * progress.n_remaining_splits)
    )
    first_new_node = 2 * progress.n_split_records + 1
    size = min(progress.frontier_size, 1) if n_lookahead_splits == 1 else progress.frontier_size
    for position in range(size):
        lookahead_heap[position] = frontier[position]
    for _ in range(n_lookahead_splits):
        if not size or progress.n_histogram_jobs + 2 > state.histogram_jobs.shape[1] or not _has_node_capacity(state):
            break
        if not nodes[lookahead_heap[0]].left_child:
            _expand_node(state, lookahead_heap[0], first_new_node, config)
        size = _replace_top_with_children(nodes, lookahead_heap, size, config)
    return progress.frontier_size > 0 and progress.n_remaining_splits > 0


@kernel
def plan_histogram_pass(state: GrowerState, lookahead_fraction: float, config: BoostingSplitConfig) -> bool:
    """Commit the splits that are certain, fill `state.histogram_jobs`, and return whether more splits may follow.

    The pass expands the best node and up to `lookahead_fraction` of the remaining splits. They are chosen on the
    assumption that children whose histograms are unknown have no gain.
    """
    return _plan_histogram_pass(state, lookahead_fraction, config)


@noinline
def _finish_histogram_job(
    state: GrowerState, job_index: int, config: BoostingSplitConfig, workspace: BoostingSplitWorkspace
) -> None:
    """Find the best split of the job's node and, if the parent's histogram is stored, that of its sibling."""
    slot = state.histogram_jobs[_JOB_SLOT, job_index]
    parent_slot = state.histogram_jobs[_JOB_PARENT_SLOT, job_index]
    _find_slot_split(state, slot, config, workspace)
    if parent_slot != _NO_SLOT:
        for statistic in range(N_HISTOGRAM_STATISTICS):
            child_sums = state.histogram_slots[slot, statistic]
            parent_sums = state.histogram_slots[parent_slot, statistic]
            for bin_index in range(len(child_sums)):
                parent_sums[bin_index] -= child_sums[bin_index]
        _find_slot_split(state, parent_slot, config, workspace)


@kernel
def find_pending_splits(
    state: GrowerState, first_job: int, stride: int, config: BoostingSplitConfig, workspace: BoostingSplitWorkspace
) -> None:
    """Find the splits for histogram jobs `first_job`, `first_job + stride`, ..., so that threads can divide a pass.

    The histograms of those jobs must be in their slots.
    """
    for job_index in range(first_job, state.progress[0].n_histogram_jobs, stride):
        _finish_histogram_job(state, job_index, config, workspace)


@kernel
def grow_on_single_shard(
    state: GrowerState,
    row_view: DenseOrSparseView,
    column_view: DenseOrSparseView,
    partition: BoostingRowPartition,
    accumulator: GradientAccumulator,
    config: BoostingSplitConfig,
    workspace: BoostingSplitWorkspace,
) -> bool:
    """Run all passes, without speculation, on a shard that is the whole table.

    Return True if `state.nodes` is full: the caller must then enlarge the state and call again.
    """
    progress = state.progress[0]
    while _has_node_capacity(state):
        n_applied_records = progress.n_split_records
        is_growing = _plan_histogram_pass(state, 0.0, config)
        for record_index in range(n_applied_records, progress.n_split_records):
            apply_split_record(column_view, state.split_records, record_index, state.category_sets, partition)
        if not is_growing:
            return False
        for job_index in range(progress.n_histogram_jobs):
            node_index = state.histogram_jobs[_JOB_NODE, job_index]
            histogram = state.histogram_slots[state.histogram_jobs[_JOB_SLOT, job_index]]
            build_gradient_histogram(row_view, partition, node_index, accumulator, False, histogram)
            _finish_histogram_job(state, job_index, config, workspace)
    return True


@kernel
def write_preorder_splits(state: GrowerState, splits: Array, split_nodes: Array, leaf_nodes: Array) -> None:
    """Write the committed splits in preorder, and the node index of each split and each leaf.

    `splits` is SPLIT_DTYPE[n_splits], `split_nodes` int64[n_splits] and `leaf_nodes` int64[n_splits + 1].
    `state.heaps` is overwritten: it serves as the traversal stack.
    """
    node_stack = state.heaps[0]
    parent_stack = state.heaps[1]  # for a right child, the index of its parent in `splits`
    node_stack[0] = 0
    parent_stack[0] = _NO_SPLIT
    stack_size = 1
    n_splits = n_leaves = 0
    while stack_size:
        stack_size -= 1
        node_index = node_stack[stack_size]
        node = state.nodes[node_index]
        parent_split = parent_stack[stack_size]
        if parent_split != _NO_SPLIT:  # a right child starts where the left subtree ends
            splits[parent_split].n_left = n_splits - parent_split - 1
        if not node.is_committed:
            leaf_nodes[n_leaves] = node_index
            n_leaves += 1
            continue
        splits[n_splits].feature = node.feature
        splits[n_splits].rule = node.rule
        split_nodes[n_splits] = node_index
        node_stack[stack_size] = node.left_child + 1
        parent_stack[stack_size] = n_splits
        node_stack[stack_size + 1] = node.left_child
        parent_stack[stack_size + 1] = _NO_SPLIT
        stack_size += 2
        n_splits += 1
