"""Launches of the kernel that grows one level of a batch of trees.

One thread block processes one node at a time, and larger nodes get larger blocks. A *tier* is a range of node sizes
with one block size, and each level has one launch for each tier that has nodes. `kernels.cuda.buffers` defines size
classes, accumulators and slots.
"""

from itertools import pairwise
from typing import NamedTuple

import numpy as np

from daskforest.core.dtypes import Array, DenseView, SplitConfig
from daskforest.kernels.common.split_search import SplitSearchBuffers, allocate_split_buffers
from daskforest.kernels.cuda.buffers import (
    MAX_HISTOGRAM_SLOTS,
    SHARED_STATE_LENGTH,
    LaunchConfig,
    LevelBuffers,
    NodePools,
    compute_slot_layout,
)
from daskforest.kernels.cuda.compilation import MAX_THREADS_PER_BLOCK
from daskforest.kernels.cuda.growth import grow_level, sort_nodes_by_size
from daskforest.kernels.cuda.stream import CudaStream, count_multiprocessors, map_arrays

_INT64_BYTES = 8


class LaunchTier(NamedTuple):
    """The block size for the nodes from `min_size_class` up to the previous tier's."""

    min_size_class: int  # a size class is the bit length of a node's row count
    n_threads: int  # per block
    max_shared_bytes: int  # for a block's accumulator; with the SharedState it must fit the 48 KiB that every GPU has


# Tuned on Hopper GPUs. Smaller accumulators leave more of a multiprocessor's memory to its L1 cache.
LAUNCH_TIERS = (
    LaunchTier(min_size_class=18, n_threads=1024, max_shared_bytes=47_000),
    LaunchTier(min_size_class=13, n_threads=512, max_shared_bytes=24_000),
    LaunchTier(min_size_class=8, n_threads=160, max_shared_bytes=24_000),
    LaunchTier(min_size_class=0, n_threads=32, max_shared_bytes=0),
)


class _TierLaunch(NamedTuple):
    """The launch parameters of one tier that are the same at every level."""

    tier: LaunchTier
    launch_config: LaunchConfig
    max_blocks: int
    shared_bytes: int
    stream: CudaStream


class LevelLauncher:
    """Allocate the thread blocks' working memory once, and launch `grow_level` for each level.

    `n_samples` is the number of in-bag rows of all trees together. The tiers divide `budget_bytes` equally, but each
    gets at least one block with one slot.
    """

    def __init__(self, config: SplitConfig, n_samples: int, budget_bytes: int, stream: CudaStream) -> None:
        self._config = config
        self._n_samples = n_samples
        self._tier_budget_bytes = budget_bytes // len(LAUNCH_TIERS)
        self._stream = stream
        self._device_config = stream.upload_arrays(config)

        buffer_template = allocate_split_buffers(config)
        buffer_bytes = _count_buffer_bytes(buffer_template)
        self._launches: list[_TierLaunch] = []
        n_buffers = 0
        for launch_index, tier in enumerate(LAUNCH_TIERS):
            launch = self._prepare_launch(launch_index, tier, n_buffers, buffer_bytes)
            self._launches.append(launch)
            n_buffers += launch.max_blocks * (launch.launch_config.n_slots + 1)
        self._split_buffers = map_arrays(
            lambda array: stream.allocate_array((n_buffers, *array.shape), array.dtype), buffer_template
        )

    def _prepare_launch(
        self, launch_index: int, tier: LaunchTier, first_buffer_index: int, buffer_bytes: int
    ) -> _TierLaunch:
        """Choose the tier's numbers of slots and blocks, and allocate its accumulators if they are in global memory."""
        config = self._config
        n_multiprocessors = count_multiprocessors()
        slot_length, bin_flags_start = compute_slot_layout(config)

        max_shared_slots = (tier.max_shared_bytes // _INT64_BYTES - config.n_statistics) // slot_length
        is_in_shared_memory = max_shared_slots > 0
        if is_in_shared_memory:
            max_slots = max_shared_slots
        else:  # the budget should allow one block on each multiprocessor
            max_slots = self._tier_budget_bytes // n_multiprocessors // (_INT64_BYTES * slot_length + buffer_bytes)
        # Slots beyond `max_features` save passes over nodes in which many features are constant.
        n_useful_slots = min(len(config.n_bins), MAX_HISTOGRAM_SLOTS, 2 * config.max_features)
        n_slots = max(1, min(n_useful_slots, max_slots))

        accumulator_length = config.n_statistics + n_slots * slot_length
        shared_bytes = _INT64_BYTES * SHARED_STATE_LENGTH
        global_bytes_per_block = (n_slots + 1) * buffer_bytes
        if is_in_shared_memory:
            shared_bytes += _INT64_BYTES * accumulator_length
        else:
            global_bytes_per_block += _INT64_BYTES * accumulator_length

        max_resident_blocks = n_multiprocessors * (MAX_THREADS_PER_BLOCK // tier.n_threads)
        max_nodes = (2 * self._n_samples) >> tier.min_size_class  # each has 2 ** (min_size_class - 1) rows or more
        max_blocks = max(1, min(max_resident_blocks, max_nodes, self._tier_budget_bytes // global_bytes_per_block))

        accumulators_shape = (1, 1) if is_in_shared_memory else (max_blocks, accumulator_length)
        accumulators = self._stream.allocate_array(accumulators_shape, np.int64)
        launch_config = LaunchConfig(
            launch_index=launch_index,
            queue_stop=0,  # set for each level
            n_slots=n_slots,
            slot_length=slot_length,
            bin_flags_start=bin_flags_start,
            first_buffer_index=first_buffer_index,
            is_in_shared_memory=is_in_shared_memory,
            accumulators=accumulators,
            accumulators_uint32=accumulators.view(np.uint32),
        )
        return _TierLaunch(tier, launch_config, max_blocks, shared_bytes, CudaStream())

    def launch_level(
        self,
        view: DenseView,
        packed_samples: Array,
        next_packed_samples: Array,
        pools: NodePools,
        level_nodes: range,
        size_class_counts: Array,
    ) -> None:
        """Grow the nodes of `pools` whose indices are `level_nodes`, and wait until they are finished.

        `size_class_counts` is a host array that counts them by size class. Each tier has a separate stream, so small
        nodes occupy the multiprocessors that large nodes have released.
        """
        n_nodes = len(level_nodes)
        tier_bounds = [0, *(int(size_class_counts[tier.min_size_class :].sum()) for tier in LAUNCH_TIERS)]
        node_queue = self._stream.allocate_array(n_nodes, np.int64)
        queue_cursors = self._stream.upload_arrays(np.array(tier_bounds))
        size_class_starts = self._stream.upload_arrays(n_nodes - size_class_counts.cumsum())  # largest class first
        self._stream.launch_grid_stride_kernel(
            sort_nodes_by_size, n_nodes, pools.nodes, level_nodes.start, level_nodes.stop, size_class_starts, node_queue
        )
        self._stream.synchronize()

        level = LevelBuffers(view, packed_samples, next_packed_samples, node_queue, queue_cursors)
        for launch, (queue_start, queue_stop) in zip(self._launches, pairwise(tier_bounds), strict=True):
            if queue_start < queue_stop:
                n_blocks = min(launch.max_blocks, queue_stop - queue_start)
                launch_config = launch.launch_config._replace(queue_stop=queue_stop)
                arguments = (level, pools, self._device_config, launch_config, self._split_buffers)
                launch.stream.launch_kernel(
                    grow_level, n_blocks, launch.tier.n_threads, *arguments, shared_bytes=launch.shared_bytes
                )
        for launch in self._launches:
            launch.stream.synchronize()


def _count_buffer_bytes(buffers: SplitSearchBuffers) -> int:
    array_bytes = sum(member.nbytes for member in buffers if isinstance(member, np.ndarray))
    return array_bytes + sum(array.nbytes for array in buffers.sort_buffers)
