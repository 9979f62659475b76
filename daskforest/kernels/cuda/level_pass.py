"""The histogram kernel of a level pass, for a table that does not fit in the GPU's memory.

A level pass streams the table in blocks of rows, and builds histograms for a set of open nodes, its *destinations*.
Each GPU thread takes one (row, tree) pair, routes the row through the tree's *routing nodes* (the splits that lead to
destinations), and adds it to its destination's histograms. `kernels.forest.level_pass` is the CPU equivalent.
"""

from typing import NamedTuple

import numpy as np
from numba import cuda

from daskforest.core.dtypes import Array, DenseView, SplitConfig
from daskforest.core.jit import inlined, signed, unsigned
from daskforest.kernels.common.bootstrap import BootstrapSampler, draw_sample_count, pack_sample
from daskforest.kernels.common.node import is_variance_required
from daskforest.kernels.common.partitioning import get_dense_bin_index, is_routed_left
from daskforest.kernels.cuda.compilation import device_kernel
from daskforest.kernels.cuda.histogram import add_sample_atomic, add_squared_targets_atomic
from daskforest.kernels.forest.histogram import get_target_count
from daskforest.kernels.forest.level_pass import NO_ROUTING_NODE


class DeviceRoutingTables(NamedTuple):
    """The concatenated routing tables of many trees, and the features whose histograms each destination needs."""

    bootstrap_keys: Array  # int64[n_trees]
    tree_offsets: Array  # int64[n_trees + 1, 2]: where each tree starts in `routing_nodes` and in `category_sets`
    routing_nodes: Array
    category_sets: Array
    destination_indices: Array  # int64, by routing node: its index among the destinations, or NO_ROUTING_NODE
    features: Array  # the feature of each histogram slot
    slot_starts: Array  # destination i has the slots from `slot_starts[i]` to `slot_starts[i + 1]`


class DeviceLevelAccumulator(NamedTuple):
    """The arrays of a `LevelAccumulator` that the GPU updates."""

    statistics_uint32: Array  # by slot: the int64 histograms, viewed as uint32
    row_counts: Array  # by slot and bin
    target_minima: Array  # by destination and target
    target_maxima: Array
    squared_sums: Array  # by destination


class DeviceBlock(NamedTuple):
    """A block of table rows, with the inputs for drawing their bootstrap sample counts."""

    view: DenseView
    labels: Array
    sampling_rates: Array
    first_row: int  # the index of the block's first row in the table
    sampler: BootstrapSampler


@inlined
def _find_destination(tables: DeviceRoutingTables, tree_index: int, view: DenseView, row: int) -> int:
    """Return the index of the destination that the row reaches in one tree, or NO_ROUTING_NODE if it reaches none."""
    root = tables.tree_offsets[tree_index, 0]
    category_sets = tables.category_sets[tables.tree_offsets[tree_index, 1] :]
    node_index = signed(0)  # relative to `root`
    while node_index != NO_ROUTING_NODE and tables.destination_indices[root + node_index] == NO_ROUTING_NODE:
        node = tables.routing_nodes[root + node_index]
        bin_index = get_dense_bin_index(view, row, node.feature)
        node_index = node.left if is_routed_left(bin_index, node.rule, category_sets) else node.right
    return NO_ROUTING_NODE if node_index == NO_ROUTING_NODE else tables.destination_indices[root + node_index]


@device_kernel
def accumulate_device_histograms(
    block: DeviceBlock, tables: DeviceRoutingTables, config: SplitConfig, accumulator: DeviceLevelAccumulator
) -> None:
    """Add each tree's in-bag rows of the block to their destinations in `accumulator`."""
    view = block.view
    n_trees = len(tables.bootstrap_keys)
    n_targets = get_target_count(config)
    packed_samples = cuda.local.array(1, np.int64)  # `add_squared_targets_atomic` takes an array
    for pair_index in range(cuda.grid(1), len(block.labels) * n_trees, cuda.gridsize(1)):
        # Adjacent threads take different trees, so their atomic additions seldom contend for one address.
        row, tree_index = divmod(pair_index, n_trees)
        sample_count = draw_sample_count(
            block.sampler, tables.bootstrap_keys[tree_index], block.first_row, block.sampling_rates, row
        )
        destination = _find_destination(tables, tree_index, view, row) if sample_count > 0 else NO_ROUTING_NODE
        if destination == NO_ROUTING_NODE:
            continue
        packed_samples[0] = pack_sample(sample_count, block.labels[row], row)
        for slot in range(tables.slot_starts[destination], tables.slot_starts[destination + 1]):
            bin_index = get_dense_bin_index(view, row, signed(tables.features[slot]))
            histogram_uint32 = accumulator.statistics_uint32[slot]
            add_sample_atomic(histogram_uint32, bin_index * config.n_statistics, packed_samples[0], view, n_targets)
            cuda.atomic.add(accumulator.row_counts, (slot, bin_index), 1)
        if is_variance_required(config):
            add_squared_targets_atomic(packed_samples, view, config, accumulator.squared_sums[destination])
        for column in range(n_targets):
            target = view.targets[unsigned(row * n_targets + column)]
            # These reads are not atomic, but a stale value only causes a redundant atomic operation.
            if target < accumulator.target_minima[destination, column]:
                cuda.atomic.min(accumulator.target_minima, (destination, column), target)
            if target > accumulator.target_maxima[destination, column]:
                cuda.atomic.max(accumulator.target_maxima, (destination, column), target)
