"""Find the best split of an in-memory node of a dense table.

The node's *candidate features* are the first non-constant features of its random permutation. They are drawn into a
queue and evaluated in groups: by a sorting network if the node is small, and otherwise by histograms. Both methods
give the same split. A feature that proves constant is recorded, so the node's descendants skip it.

`samples` are the node's rows, each packed into an int64, and `start` is the index of the first in the workspace.
"""

from daskforest.core.dtypes import Array, DenseView, SplitConfig
from daskforest.core.jit import inlined, noinline, signed, unsigned
from daskforest.kernels.common import split_search
from daskforest.kernels.common.categorical import can_split_by_subset
from daskforest.kernels.common.hashing import PERMUTATION_BATCH_SIZE, draw_feature_permutation
from daskforest.kernels.common.intrinsics import select_branchless
from daskforest.kernels.common.node import NodeSummary, count_candidate_features
from daskforest.kernels.common.split_search import SplitCandidate
from daskforest.kernels.forest import histogram, packed_histogram, small_node_search
from daskforest.kernels.forest.histogram import FEATURE_GROUP_SIZE, HistogramBuffers
from daskforest.kernels.forest.small_node_search import N_FEATURE_LANES, SortingNetworkBuffers
from daskforest.kernels.forest.workspace import SubtreeWorkspace


def find_dense_split(
    samples: Array,
    start: int,
    view: DenseView,
    node: NodeSummary,
    permutation_bits: int,
    config: SplitConfig,
    workspace: SubtreeWorkspace[SortingNetworkBuffers],
) -> SplitCandidate:
    """Return the best split on the node's candidate features, or the null split. Only kernels can call this."""
    best = split_search.create_null_split()
    n_remaining = count_candidate_features(node.n_rows, config)
    is_small = small_node_search.prepare_sort_keys(samples, view, node, config, workspace.search_buffers)
    position = 0  # in the permutation
    head = tail = 0  # of the queue
    while n_remaining > 0:
        group_size = N_FEATURE_LANES if is_small else FEATURE_GROUP_SIZE
        while tail - head < min(n_remaining, group_size) and position < 1 << permutation_bits:
            tail = _enqueue_features(node.key, permutation_bits, position, start, tail, config, workspace)
            position += PERMUTATION_BATCH_SIZE
        if head == tail:
            break

        # The group may exceed `n_remaining`: extra lanes cost nothing, and can replace constant features.
        group = workspace.candidate_features[head : min(tail, head + N_FEATURE_LANES)]
        n_lanes = _count_leading_threshold_features(group, node, config) if is_small else 0
        varying_mask, missing_mask = (
            small_node_search.load_feature_lanes(samples, view, group[:n_lanes], workspace.search_buffers)
            if n_lanes
            else (0, 0)
        )
        if n_lanes == 0 or (missing_mask and config.is_random):
            group = group[: 1 if is_small else min(n_remaining, FEATURE_GROUP_SIZE)]
            best, n_evaluated = _evaluate_by_histograms(best, group, samples, start, view, node, config, workspace)
            n_remaining -= n_evaluated
            head += len(group)
            continue

        candidate_mask = 0  # the lanes of the first `n_remaining` non-constant features
        for lane in range(n_lanes):
            feature = unsigned(group[lane])
            is_varying = varying_mask >> lane & 1
            workspace.constant_until[feature] = select_branchless(
                is_varying != 0, workspace.constant_until[feature], start + len(samples)
            )
            candidate_mask |= (is_varying & (n_remaining > 0)) << lane
            n_remaining -= is_varying
        if candidate_mask:
            best = small_node_search.update_best_split_by_sorting(
                best, candidate_mask, missing_mask & candidate_mask, node, config, workspace.search_buffers
            )
        head += n_lanes
    return best


@inlined
def _count_leading_threshold_features(group: Array, node: NodeSummary, config: SplitConfig) -> int:
    """Return how many features precede the first that is split by a subset of categories, which needs a histogram."""
    n_features = 0 if config.has_categories else len(group)
    while n_features < len(group) and not can_split_by_subset(signed(group[n_features]), node, config):
        n_features += 1
    return n_features


@inlined
def _enqueue_features(
    key: int,
    permutation_bits: int,
    position: int,
    start: int,
    tail: int,
    config: SplitConfig,
    workspace: SubtreeWorkspace[SortingNetworkBuffers],
) -> int:
    """Queue the permutation's batch at `position`, except the features known to be constant. Return the new tail."""
    draw_feature_permutation(key, len(config.n_bins), permutation_bits, position, workspace.permutation_batch)
    for i in range(PERMUTATION_BATCH_SIZE):
        feature = workspace.permutation_batch[i]
        workspace.candidate_features[unsigned(tail)] = feature
        tail += start >= workspace.constant_until[feature]
    return tail


@noinline
def _build_group_histograms(
    samples: Array, view: DenseView, group: Array, config: SplitConfig, out: HistogramBuffers
) -> None:
    """Build the histograms in a function of its own, so that the hot loop has all the registers."""
    histogram.build_histograms(samples, view, group, config, out, 0, False)


@inlined
def _evaluate_by_histograms(
    best: SplitCandidate,
    group: Array,
    samples: Array,
    start: int,
    view: DenseView,
    node: NodeSummary,
    config: SplitConfig,
    workspace: SubtreeWorkspace[SortingNetworkBuffers],
) -> tuple[SplitCandidate, int]:
    """Return the best split so far, and how many of the group's features are not constant in the node."""
    if packed_histogram.can_pack_histograms(node, config):
        packed_histogram.build_packed_histograms(
            samples, view, group, workspace.packed_histograms, workspace.histograms
        )
    else:
        _build_group_histograms(samples, view, group, config, workspace.histograms)
    if config.min_samples_leaf > 1:
        histogram.count_histogram_rows(samples, view, group, workspace.histograms, 0)

    occupied_bins = workspace.split_buffers.occupied_bins
    n_evaluated = 0
    for slot in range(len(group)):
        feature = signed(group[slot])
        n_bins = config.n_bins[unsigned(feature)]
        statistics = workspace.histograms.statistics[slot, : n_bins * config.n_statistics]
        row_counts = workspace.histograms.row_counts[slot]
        if 2 * len(samples) < len(statistics):
            n_occupied = histogram.list_bins_from_samples(
                samples, view, feature, n_bins, workspace.bin_flags, occupied_bins
            )
        elif config.n_statistics == 2:  # a constant argument compiles to a tighter loop
            n_occupied = histogram.list_occupied_bins(statistics, 2, occupied_bins)
        else:
            n_occupied = histogram.list_occupied_bins(statistics, config.n_statistics, occupied_bins)
        if n_occupied == 1:
            workspace.constant_until[unsigned(feature)] = start + len(samples)
        else:
            best = split_search.update_best_split(
                best, feature, n_occupied, statistics, row_counts, node, config, workspace.split_buffers
            )
            n_evaluated += 1
        histogram.clear_histogram(statistics, row_counts, occupied_bins[:n_occupied], config)
    return best, n_evaluated
