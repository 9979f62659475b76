"""The host side of a level pass on a GPU: it uploads the table one block at a time, and downloads the histograms.

`kernels.cuda.level_pass` defines destinations and routing nodes.
"""

import numpy as np

from daskforest.core.dtypes import Array, create_row_major_view
from daskforest.engine.scan import BlockRange
from daskforest.kernels.cuda.level_pass import (
    DeviceBlock,
    DeviceLevelAccumulator,
    DeviceRoutingTables,
    accumulate_device_histograms,
)
from daskforest.kernels.cuda.stream import CudaStream, release_gpu_memory
from daskforest.kernels.forest.level_pass import NO_ROUTING_NODE, LevelAccumulator, RoutingTable


def accumulate_histograms_on_gpu(
    block_range: BlockRange,
    routing_tables: list[RoutingTable],
    features: Array,
    slot_starts: Array,
    accumulator: LevelAccumulator,
) -> None:
    """Add the in-bag rows of `block_range` to `accumulator`, in place.

    There is one routing table for each tree, and destinations are numbered consecutively across them. Destination i
    has a histogram for each of `features[slot_starts[i]:slot_starts[i + 1]]`.
    """
    context = block_range.context
    stream = CudaStream()
    host_accumulator = DeviceLevelAccumulator(
        accumulator.histograms.statistics.view(np.uint32),
        accumulator.histograms.row_counts,
        accumulator.target_minima,
        accumulator.target_maxima,
        accumulator.squared_sums,
    )
    host_tables = _concatenate_routing_tables(routing_tables, features, slot_starts)
    device_tables = stream.upload_arrays(host_tables)
    device_config = stream.upload_arrays(context.split_config)
    device_accumulator = stream.upload_arrays(host_accumulator)
    device_sampler = stream.upload_arrays(context.weighting.sampler)
    for first_row, block in block_range.read_blocks():
        view = create_row_major_view(block.X_binned, context.compute_fixed_point_targets(block))
        sampling_rates = context.weighting.compute_sampling_rates(block)
        device_block = DeviceBlock(
            stream.upload_arrays(view),
            stream.upload_arrays(context.get_class_indices(block)),
            stream.upload_arrays(sampling_rates),
            first_row,
            device_sampler,
        )
        n_pairs = block.n_rows * len(routing_tables)
        stream.launch_grid_stride_kernel(
            accumulate_device_histograms, n_pairs, device_block, device_tables, device_config, device_accumulator
        )
    for device_array, host_array in zip(device_accumulator, host_accumulator, strict=True):
        stream.download_array(device_array, host_array)
    release_gpu_memory()


def _concatenate_routing_tables(tables: list[RoutingTable], features: Array, slot_starts: Array) -> DeviceRoutingTables:
    """Return the kernel's form of the routing tables, still in host memory."""
    table_sizes = [(len(table.nodes), len(table.category_sets)) for table in tables]
    tree_offsets = np.cumsum([(0, 0), *table_sizes], axis=0)
    node_offsets = tree_offsets[:, 0]
    destination_nodes = np.concatenate(
        [table.destination_nodes + offset for table, offset in zip(tables, node_offsets[:-1], strict=True)]
    )
    destination_indices = np.full(node_offsets[-1], NO_ROUTING_NODE)
    destination_indices[destination_nodes] = np.arange(len(destination_nodes))
    return DeviceRoutingTables(
        bootstrap_keys=np.array([table.bootstrap_key for table in tables]),
        tree_offsets=tree_offsets,
        routing_nodes=np.concatenate([table.nodes for table in tables]),
        category_sets=np.concatenate([table.category_sets for table in tables]),
        destination_indices=destination_indices,
        features=features,
        slot_starts=slot_starts,
    )
