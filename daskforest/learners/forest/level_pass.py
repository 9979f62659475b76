"""A level pass: one scan of the table that searches for the splits of nodes whose rows do not fit in memory.

Each task builds histograms over a range of blocks. These partial histograms are summed, and each node's best split is
selected from the sums. A *slot* is the histogram of one (node, feature) pair, and each node has consecutive slots.
`kernels.forest.level_pass` has the kernels, and defines routing tables and their destination nodes.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from daskforest.core.dtypes import CATEGORICAL, SQUARED_ERROR, Array, SplitConfig
from daskforest.engine.context import TreeContext, get_node_weight
from daskforest.engine.plan import TreePlan
from daskforest.engine.scan import BlockRange, TableScan, route_rows
from daskforest.kernels.common.categorical import count_bitset_words
from daskforest.kernels.common.criteria import NO_SPLIT_SCORE
from daskforest.kernels.common.node import SQUARED_SUM_DIGITS, count_candidate_features
from daskforest.kernels.common.split_search import SplitSearchBuffers, allocate_split_buffers
from daskforest.kernels.forest.histogram import allocate_histograms
from daskforest.kernels.forest.level_pass import (
    LevelAccumulator,
    RoutingTable,
    accumulate_block_histograms,
    find_histogram_split,
    mark_left_bins,
)
from daskforest.kernels.forest.sparse_search import allocate_column_entries
from daskforest.learners.forest.partial_tree import SplitInfo
from daskforest.learners.forest.planner import MERGE_FAN_IN
from daskforest.runtime.resources import count_row_ranges
from daskforest.runtime.tasks import create_task, mark_as_shard

# If the partial histograms on a cluster total more than this, the workers merge them and return only the splits.
MAX_DIRECT_MERGE_BYTES = 2**23

_INT64_BYTES = 8


class HistogramRequest(NamedTuple):
    """The candidate features to evaluate for one node."""

    key: int  # the node's
    features: Array  # uint32: the next features of the node's permutation
    n_required_features: int  # the number of non-constant features to evaluate; any others replace constant ones
    tree_weight: int | None  # None for a root whose rows have not been counted yet
    variant_index: int


# The routing table of each tree, and a request for each of their destination nodes, in the same order.
LevelPassRequest = tuple[list[RoutingTable], list[HistogramRequest]]


class SplitSearchResult(NamedTuple):
    """The result of one `HistogramRequest`."""

    node_statistics: Array  # int64[n_statistics]
    n_rows: int  # distinct in-bag rows
    is_pure: bool  # all rows have the same class or target values
    constant_features: Array  # the requested features that do not vary in the node
    n_evaluated_features: int
    best_split: SplitInfo | None  # None if no evaluated feature has a valid split


class PartialHistograms(NamedTuple):
    """The sums of a `LevelAccumulator` over some of the table's blocks."""

    statistics: Array  # int64[n_slots, max_n_bins * n_statistics]
    row_counts: Array  # int64[n_slots, max_n_bins]
    target_minima: Array  # int64[n_nodes, n_targets]
    target_maxima: Array  # int64[n_nodes, n_targets]
    squared_sums: Array  # int64[n_nodes, SQUARED_SUM_DIGITS]


def run_level_pass(
    scan: TableScan,
    routing_tables: list[RoutingTable],
    requests: list[HistogramRequest],
    plan: TreePlan,
    stage_name: str,
) -> list[SplitSearchResult]:
    """Return a result for each request. `requests[i]` is for the i-th destination node of all `routing_tables`."""
    runner = scan.runner
    config = scan.context.split_config
    n_slots = int(_compute_slot_offsets(requests)[-1])
    n_threads = runner.count_live_threads()
    pass_request = (routing_tables, requests)
    request_task = runner.broadcast_value(pass_request)
    # Each task's result stays in memory until the merge, so a thread gets only as many tasks as the plan has slots for.
    max_tasks_per_thread = max(1, plan.slots_per_pass // n_slots)
    n_tasks = min(count_row_ranges(n_threads), n_threads * max_tasks_per_thread)
    tasks = scan.create_tasks(_build_partial_histograms, n_tasks, request_task, on_gpu=plan.task_gpu_bytes > 0)

    slot_bytes = config.max_n_bins * (config.n_statistics + 1) * _INT64_BYTES  # the 1 is the row count
    if runner.client is None or len(tasks) * n_slots * slot_bytes <= MAX_DIRECT_MERGE_BYTES:
        return _select_splits(scan.context, pass_request, *runner.run_tasks(tasks, stage_name))
    # Consecutive shards are assigned to the same worker, so the first round of merges transfers no data.
    tasks = [mark_as_shard(task) for task in tasks]
    while len(tasks) > MERGE_FAN_IN:
        tasks = [
            create_task(_merge_histograms, *tasks[start : start + MERGE_FAN_IN])
            for start in range(0, len(tasks), MERGE_FAN_IN)
        ]
    final_task = create_task(_select_splits, scan.context_task, request_task, *tasks)
    results: list[SplitSearchResult] = runner.run_tasks([final_task], stage_name)[0]
    return results


def _compute_slot_offsets(requests: Sequence[HistogramRequest]) -> Array:
    """Return int64[n_nodes + 1]: the index of each node's first slot, and the number of slots."""
    return np.cumsum([0, *(len(request.features) for request in requests)])


def _build_partial_histograms(
    block_range: BlockRange, pass_request: LevelPassRequest, on_gpu: bool
) -> PartialHistograms:
    context = block_range.context
    config = context.split_config
    routing_tables, requests = pass_request
    slot_offsets = _compute_slot_offsets(requests)
    slot_features = np.concatenate([request.features for request in requests])
    n_nodes = len(requests)
    accumulator = LevelAccumulator(
        histograms=allocate_histograms(slot_offsets[-1], config),
        target_minima=np.full((n_nodes, context.n_targets), np.iinfo(np.int64).max),
        target_maxima=np.full((n_nodes, context.n_targets), np.iinfo(np.int64).min),
        squared_sums=np.zeros((n_nodes, SQUARED_SUM_DIGITS), np.int64),
        column_entries=allocate_column_entries(block_range.block_rows if block_range.is_sparse else 0),
        node_statistics=np.empty(config.n_statistics, np.int64),
    )
    if on_gpu:
        from daskforest.learners.forest.cuda.level_pass import accumulate_histograms_on_gpu  # needs CUDA

        accumulate_histograms_on_gpu(block_range, routing_tables, slot_features, slot_offsets, accumulator)
    else:
        for first_row, _, rows in block_range.read_kernel_rows():
            for samples, sample_ranges, first_node in route_rows(context, first_row, rows, routing_tables):
                accumulate_block_histograms(
                    samples, sample_ranges, rows.by_column, config, slot_features, slot_offsets, first_node, accumulator
                )
    return PartialHistograms(
        *accumulator.histograms, accumulator.target_minima, accumulator.target_maxima, accumulator.squared_sums
    )


def _merge_histograms(first: PartialHistograms, *others: PartialHistograms) -> PartialHistograms:
    # The arrays are copied because a task can run again, so it must not modify its inputs.
    merged = PartialHistograms(*(array.copy() for array in first))
    for other in others:
        np.add(merged.statistics, other.statistics, out=merged.statistics)
        np.add(merged.row_counts, other.row_counts, out=merged.row_counts)
        np.minimum(merged.target_minima, other.target_minima, out=merged.target_minima)
        np.maximum(merged.target_maxima, other.target_maxima, out=merged.target_maxima)
        np.add(merged.squared_sums, other.squared_sums, out=merged.squared_sums)
    return merged


def _select_splits(
    context: TreeContext, pass_request: LevelPassRequest, *partial_histograms: PartialHistograms
) -> list[SplitSearchResult]:
    """Merge histograms that together cover the whole table, and return a result for each request."""
    _, requests = pass_request
    histograms = _merge_histograms(*partial_histograms)
    slot_offsets = _compute_slot_offsets(requests)
    buffers = allocate_split_buffers(context.split_config)
    has_constant_targets = (histograms.target_minima == histograms.target_maxima).all(axis=1)
    results = []
    for node_index, request in enumerate(requests):
        slots = slice(slot_offsets[node_index], slot_offsets[node_index + 1])
        result = _select_node_split(
            request,
            histograms.statistics[slots],
            histograms.row_counts[slots],
            has_constant_targets[node_index],
            context.variants[request.variant_index].split_config,
            buffers._replace(squared_sums=histograms.squared_sums[node_index]),
        )
        results.append(result)
    return results


def _select_node_split(
    request: HistogramRequest,
    statistics: Array,
    row_counts: Array,
    has_constant_targets: bool,
    config: SplitConfig,
    buffers: SplitSearchBuffers,
) -> SplitSearchResult:
    """Search one node. `statistics[i]` and `row_counts[i]` are its histogram of `request.features[i]`."""
    bin_statistics = statistics.reshape(len(statistics), -1, config.n_statistics)
    node_statistics = bin_statistics[0].sum(axis=0)  # the histogram of any feature has all of the node's rows
    n_rows = int(row_counts[0].sum())
    is_pure = bool(
        has_constant_targets if config.criterion == SQUARED_ERROR else np.count_nonzero(node_statistics) == 1
    )
    is_constant = np.count_nonzero(row_counts, axis=1) <= 1
    # A root's request was made before its rows were counted, so the limit by rows is applied here too.
    max_features = min(request.n_required_features, count_candidate_features(n_rows, config))
    evaluated_slots = np.flatnonzero(~is_constant)[:max_features]
    constant_features = request.features[is_constant]
    result = SplitSearchResult(node_statistics, n_rows, is_pure, constant_features, len(evaluated_slots), None)
    if is_pure or not len(evaluated_slots):
        return result

    split = find_histogram_split(
        statistics[evaluated_slots],
        row_counts[evaluated_slots],
        request.features[evaluated_slots],
        request.key,
        node_statistics,
        request.tree_weight or get_node_weight(node_statistics, config),
        config,
        buffers,
    )
    if split.packed_score == NO_SPLIT_SCORE:
        return result

    n_bins = config.n_bins[split.feature]
    n_bitset_words = count_bitset_words(n_bins) if split.rule & CATEGORICAL else 0
    category_bitset = buffers.best_category_set[:n_bitset_words].copy()
    is_left_bin = np.zeros(row_counts.shape[1], bool)
    mark_left_bins(split.rule, category_bitset, is_left_bin[:n_bins])
    slot = request.features.tolist().index(split.feature)
    left_statistics = bin_statistics[slot, is_left_bin].sum(axis=0)
    n_left_rows = int(row_counts[slot, is_left_bin].sum())
    return result._replace(best_split=SplitInfo(*split, category_bitset, left_statistics, n_left_rows))
