"""Kernels of a level pass, which splits the nodes whose rows do not fit in memory.

A pass scans the table block by block. It *routes* each block's samples down the splits that a tree has so far, to the
*destination nodes* that the pass serves, and adds them to those nodes' histograms. Once the histograms of all blocks
are merged, `find_histogram_split` chooses each node's split.

A *sample* is a row of the bootstrap sample, packed into an int64. `sample_buffers` is int64[2, n]: a node's samples
are a range of one buffer, and are partitioned into the same range of the other. A *slot* is the histogram of one
(node, feature) pair.
"""

from typing import NamedTuple

import numpy as np

from daskforest.core.dtypes import Array, DenseOrSparseView, DenseView, SparseView, SplitConfig, Tree
from daskforest.core.jit import dispatch_by_layout, kernel, signed
from daskforest.kernels.common import split_search
from daskforest.kernels.common.bootstrap import get_sample_row
from daskforest.kernels.common.hashing import PERMUTATION_BATCH_SIZE, compute_permutation_bits, draw_feature_permutation
from daskforest.kernels.common.node import add_squared_targets, is_variance_required, summarize_node
from daskforest.kernels.common.partitioning import gather_rows, is_routed_left, partition_samples
from daskforest.kernels.common.split_search import SplitCandidate, SplitSearchBuffers
from daskforest.kernels.forest import histogram, sparse_search
from daskforest.kernels.forest.histogram import HistogramBuffers
from daskforest.kernels.forest.sparse_search import ColumnEntries
from daskforest.kernels.forest.subtree import write_leaf

NO_ROUTING_NODE = -1

# A node on a path from the root to a destination. `left` and `right` are indices of routing nodes, or NO_ROUTING_NODE
# for a child that leads to no destination.
ROUTING_NODE_DTYPE = np.dtype([(name, np.int64) for name in ("feature", "rule", "left", "right")], align=True)

# The samples of a routing node, once a block is routed: `sample_buffers[buffer_index, start:stop]`.
SAMPLE_RANGE_DTYPE = np.dtype([(name, np.int64) for name in ("buffer_index", "start", "stop")])


class RoutingTable(NamedTuple):
    """The nodes of one tree that lead to the destinations of a pass."""

    bootstrap_key: int
    nodes: Array  # ROUTING_NODE_DTYPE[n]: the root is first, and parents precede their children
    category_sets: Array  # uint32: the bit sets to which categorical rules refer
    destination_nodes: Array  # int64: indices in `nodes`


class LevelAccumulator(NamedTuple):
    """The sums of a pass for its destination nodes, each of which has a range of histogram slots."""

    histograms: HistogramBuffers
    # int64[n_nodes, n_targets] each: the extremes of the fixed-point targets, which are equal in a pure node
    target_minima: Array
    target_maxima: Array
    squared_sums: Array  # int64[n_nodes, SQUARED_SUM_DIGITS]
    column_entries: ColumnEntries  # scratch space for a sparse table
    node_statistics: Array  # int64[n_statistics]: scratch space for a sparse table


@kernel
def route_block(
    sample_buffers: Array, n_samples: int, view: DenseOrSparseView, routing: RoutingTable, sample_ranges: Array
) -> None:
    """Partition `sample_buffers[0, :n_samples]` down the routing table, and write each node's sample range.

    `sample_ranges` is SAMPLE_RANGE_DTYPE[len(routing.nodes)]. A split node's range is overwritten by its descendants.
    """
    sample_ranges[0].buffer_index = 0
    sample_ranges[0].start = 0
    sample_ranges[0].stop = n_samples
    for index in range(len(routing.nodes)):
        node = routing.nodes[index]
        node_range = sample_ranges[index]
        if node.left == NO_ROUTING_NODE and node.right == NO_ROUTING_NODE:
            continue
        samples = sample_buffers[node_range.buffer_index, node_range.start : node_range.stop]
        partitioned = sample_buffers[1 - node_range.buffer_index, node_range.start : node_range.stop]
        middle = node_range.start + partition_samples(
            samples, view, node.feature, node.rule, routing.category_sets, partitioned
        )
        for child, start, stop in ((node.left, node_range.start, middle), (node.right, middle, node_range.stop)):
            if child != NO_ROUTING_NODE:
                sample_ranges[child].buffer_index = 1 - node_range.buffer_index
                sample_ranges[child].start = start
                sample_ranges[child].stop = stop


def _accumulate_dense_histograms(
    samples: Array,
    view: DenseView,
    features: Array,
    config: SplitConfig,
    accumulator: LevelAccumulator,
    first_slot: int,
) -> None:
    histogram.build_histograms(samples, view, features, config, accumulator.histograms, first_slot, True)


def _accumulate_sparse_histograms(
    samples: Array,
    view: SparseView,
    features: Array,
    config: SplitConfig,
    accumulator: LevelAccumulator,
    first_slot: int,
) -> None:
    entries = accumulator.column_entries
    histogram.compute_node_statistics(samples, view, config, accumulator.node_statistics)
    sparse_search.set_node_membership(samples, True, entries)
    n_features = len(features) if len(samples) else 0  # a node with no samples in this block reads no column
    for index in range(n_features):
        feature = signed(features[index])
        statistics = accumulator.histograms.statistics[first_slot + index]
        row_counts = accumulator.histograms.row_counts[first_slot + index]
        n_entries = sparse_search.collect_column_entries(view, feature, entries)
        sparse_search.build_sparse_histogram(
            n_entries, entries, view, feature, accumulator.node_statistics, config, statistics
        )
        sparse_search.count_sparse_histogram_rows(n_entries, entries, view, feature, len(samples), row_counts)
    sparse_search.set_node_membership(samples, False, entries)


_accumulate_histograms = dispatch_by_layout(_accumulate_dense_histograms, _accumulate_sparse_histograms)


@kernel
def accumulate_block_histograms(
    sample_buffers: Array,
    sample_ranges: Array,
    view: DenseOrSparseView,
    config: SplitConfig,
    features: Array,
    slot_starts: Array,
    first_node: int,
    accumulator: LevelAccumulator,
) -> None:
    """Add the samples of `sample_ranges[i]` to node `first_node + i` of the accumulator, for each i.

    Node k has the slots from `slot_starts[k]` up to `slot_starts[k + 1]`, and `features` gives each slot's feature.
    """
    for index in range(len(sample_ranges)):
        node_range = sample_ranges[index]
        node = first_node + index
        samples = sample_buffers[node_range.buffer_index, node_range.start : node_range.stop]
        node_features = features[slot_starts[node] : slot_starts[node + 1]]
        _accumulate_histograms(samples, view, node_features, config, accumulator, slot_starts[node])
        n_targets = histogram.get_target_count(config)
        if is_variance_required(config):
            add_squared_targets(samples, view.targets, n_targets, accumulator.squared_sums[node])
        for target in range(n_targets):
            minimum = accumulator.target_minima[node, target]
            maximum = accumulator.target_maxima[node, target]
            for i in range(len(samples)):
                value = view.targets[get_sample_row(samples[i]) * n_targets + target]
                minimum = min(minimum, value)
                maximum = max(maximum, value)
            accumulator.target_minima[node, target] = minimum
            accumulator.target_maxima[node, target] = maximum


@kernel
def concatenate_sample_ranges(sample_buffers: Array, sample_ranges: Array, out: Array) -> int:
    """Copy the samples of each range to `out`, in the order of the ranges. Return the number of samples."""
    n_samples = 0
    for index in range(len(sample_ranges)):
        node_range = sample_ranges[index]
        for position in range(node_range.start, node_range.stop):
            out[n_samples] = sample_buffers[node_range.buffer_index, position]
            n_samples += 1
    return n_samples


@kernel
def copy_rows(samples: Array, view: DenseView, n_features: int, out: DenseView) -> None:
    """Copy the bin indices of sample i to row i of `out`, and set its row index to i. Both views are row-major."""
    gather_rows(samples, view, n_features, 0, out)


@kernel
def draw_candidate_features(
    key: int, n_features: int, position: int, is_constant: Array, permutation_batch: Array, out: Array
) -> tuple[int, int]:
    """Fill `out` from the node's feature permutation, starting at `position` and skipping the constant features.

    Return the number of features written, and the position at which to continue. `is_constant` is bool[n_features],
    or empty if no feature is known to be constant. `permutation_batch` is scratch, uint32[PERMUTATION_BATCH_SIZE].
    """
    permutation_bits = compute_permutation_bits(n_features)
    n_drawn = 0
    if position % PERMUTATION_BATCH_SIZE:
        batch_start = position - position % PERMUTATION_BATCH_SIZE
        draw_feature_permutation(key, n_features, permutation_bits, batch_start, permutation_batch)
    while n_drawn < len(out) and position < 1 << permutation_bits:
        if position % PERMUTATION_BATCH_SIZE == 0:
            draw_feature_permutation(key, n_features, permutation_bits, position, permutation_batch)
        feature = permutation_batch[position % PERMUTATION_BATCH_SIZE]
        if feature < n_features and not (len(is_constant) and is_constant[feature]):
            out[n_drawn] = feature
            n_drawn += 1
        position += 1
    return n_drawn, position


@kernel
def find_histogram_split(
    statistics: Array,
    row_counts: Array,
    features: Array,
    key: int,
    node_statistics: Array,
    tree_weight: int,
    config: SplitConfig,
    buffers: SplitSearchBuffers,
) -> SplitCandidate:
    """Return a node's best split on `features`, or the null split if its gain is insufficient.

    No feature may be constant in the node. `statistics[i]` and `row_counts[i]` are the merged histogram of
    `features[i]`, and `buffers.squared_sums` must hold the node's sum of squared targets.
    """
    n_rows = 0
    for bin_index in range(row_counts.shape[1]):
        n_rows += row_counts[0, bin_index]
    node = summarize_node(key, n_rows, node_statistics, buffers.squared_sums, tree_weight, config, buffers.classes)
    best = split_search.create_null_split()
    for slot in range(len(features)):
        n_occupied = histogram.list_occupied_bins(row_counts[slot], 1, buffers.occupied_bins)
        feature = signed(features[slot])
        best = split_search.update_best_split(
            best, feature, n_occupied, statistics[slot], row_counts[slot], node, config, buffers
        )
    if split_search.has_sufficient_gain(best, node, tree_weight, config):
        return best
    return split_search.create_null_split()


@kernel
def mark_left_bins(rule: int, category_sets: Array, out: Array) -> None:
    """Overwrite bool `out[n_bins]` with whether a split's rule sends each bin to the left child."""
    for bin_index in range(len(out)):
        out[bin_index] = is_routed_left(bin_index, rule, category_sets)


@kernel
def write_single_leaf(node_statistics: Array, config: SplitConfig, buffers: SplitSearchBuffers, out: Tree) -> int:
    """Write a node as the only leaf of `out`, and return the number of entries written to `out.mixtures`."""
    node = summarize_node(0, 0, node_statistics, buffers.squared_sums, 0, config, buffers.classes)
    return write_leaf(node, config, 0, 0, out)
