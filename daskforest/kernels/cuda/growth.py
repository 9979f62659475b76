"""Growth of one level of many trees.

Each thread block repeatedly claims a node from the level's queue and makes it a leaf or a split. For a split, it also
partitions the node's rows and appends the two children to the node pool, where they form the next level. `buffers`
defines the pools, packed samples, size classes, accumulators and slots, and `core.dtypes` defines `mixtures`.
"""

import numpy as np
from numba import cuda, types

from daskforest.core.dtypes import CATEGORICAL, Array, DenseView, SplitConfig, Tree
from daskforest.core.jit import inlined, signed, unsigned
from daskforest.kernels.common import split_search
from daskforest.kernels.common.bootstrap import get_sample_label, get_sample_row
from daskforest.kernels.common.categorical import count_bitset_words
from daskforest.kernels.common.hashing import LEFT_CHILD_SALT, RIGHT_CHILD_SALT, mix_key
from daskforest.kernels.common.node import NodeSummary, can_split, has_equal_targets, is_variance_required
from daskforest.kernels.common.partitioning import get_dense_bin_index, is_routed_left
from daskforest.kernels.common.split_search import SplitCandidate, SplitSearchBuffers
from daskforest.kernels.cuda.block_search import (
    CudaWorkspace,
    NodeHeader,
    find_split_in_block,
    get_slot_buffers,
    summarize_device_node,
)
from daskforest.kernels.cuda.buffers import (
    BITSET_WORD_COUNTER,
    FIRST_SIZE_CLASS_COUNTER,
    MIXTURE_COUNTER,
    NO_CHILD,
    NODE_COUNTER,
    SHARED_STATE_LENGTH,
    DeviceNode,
    LaunchConfig,
    LevelBuffers,
    NodePools,
    map_shared_state,
)
from daskforest.kernels.cuda.compilation import device_function, device_kernel, wrap_cpu_helper
from daskforest.kernels.cuda.histogram import add_node_statistics, add_squared_targets_atomic
from daskforest.kernels.forest.histogram import get_target_count
from daskforest.kernels.forest.subtree import count_mixture_entries, write_leaf

_has_sufficient_gain = wrap_cpu_helper(split_search.has_sufficient_gain)


@device_function
def get_size_class(node: DeviceNode) -> int:
    """Return the bit length of the node's row count."""
    return 32 - cuda.clz(np.uint32(node.stop - node.start))


@device_kernel
def sort_nodes_by_size(nodes: Array, level_start: int, level_stop: int, cursors: Array, node_queue: Array) -> None:
    """Write the indices from `level_start` to `level_stop` to `node_queue`, grouped by their nodes' size class.

    `cursors[size_class]` is where that class starts in `node_queue`. It is advanced for each node.
    """
    for node_index in range(level_start + cuda.grid(1), level_stop, cuda.gridsize(1)):
        node_queue[cuda.atomic.add(cursors, get_size_class(nodes[node_index]), 1)] = node_index


@device_kernel
def grow_level(
    level: LevelBuffers, pools: NodePools, config: SplitConfig, launch: LaunchConfig, split_buffers: SplitSearchBuffers
) -> None:
    """Make each node in this launch's range of the queue a leaf or a split.

    The kernel does not check the pools' capacity, which must suffice for the worst case. Dynamic shared memory must
    hold the SharedState and, if `launch.is_in_shared_memory`, one accumulator after it.
    """
    shared_int64 = cuda.shared.array(0, types.int64)
    shared_uint32 = cuda.shared.array(0, types.uint32)
    thread_index = signed(cuda.threadIdx.x)
    block_index = signed(cuda.blockIdx.x)
    shared_state = map_shared_state(shared_int64, shared_uint32)
    shared_accumulator = shared_int64[SHARED_STATE_LENGTH:]
    shared_accumulator_uint32 = shared_uint32[2 * SHARED_STATE_LENGTH :]
    accumulator, accumulator_uint32 = (
        (shared_accumulator, shared_accumulator_uint32)
        if launch.is_in_shared_memory
        else (launch.accumulators[block_index], launch.accumulators_uint32[block_index])
    )
    first_buffer_index = launch.first_buffer_index + block_index * (launch.n_slots + 1)
    workspace = CudaWorkspace(
        launch,
        accumulator,
        accumulator_uint32,
        shared_accumulator_uint32,
        shared_state,
        split_buffers,
        first_buffer_index,
    )
    # The slots are zeroed only once here, because the split search zeroes each slot that it has used.
    _fill_with_zeros(accumulator[: config.n_statistics + launch.n_slots * launch.slot_length])
    while True:
        if thread_index == 0:
            shared_state.queue_index[0] = cuda.atomic.add(level.queue_cursors, launch.launch_index, 1)
        _fill_with_zeros(accumulator[: config.n_statistics])
        _fill_with_zeros(shared_state.squared_sums)
        _fill_with_zeros(shared_state.child_row_counts)
        cuda.syncthreads()
        if shared_state.queue_index[0] >= launch.queue_stop:
            return
        _grow_node(level.node_queue[shared_state.queue_index[0]], level, pools, config, workspace)
        cuda.syncthreads()


@device_function
def _fill_with_zeros(array: Array) -> None:
    """Zero the array with all threads of the block."""
    for i in range(cuda.threadIdx.x, len(array), cuda.blockDim.x):
        array[i] = 0


@device_function
def _is_true_in_any_thread(condition: bool) -> bool:
    """Synchronize the block, and return whether any of its threads passed a true `condition`."""
    return cuda.syncthreads_or(np.int32(condition)) != 0


@device_function
def _grow_node(
    node_index: int, level: LevelBuffers, pools: NodePools, config: SplitConfig, workspace: CudaWorkspace
) -> None:
    """Make one node a leaf or a split, with all threads of the block."""
    node = pools.nodes[node_index]
    thread_index = signed(cuda.threadIdx.x)
    # A literal feature stride of 1 lets the compiler remove a multiplication from every access.
    view = DenseView(level.view.bin_indices, level.view.row_stride, 1, level.view.targets)
    samples = level.packed_samples[node.start : node.stop]
    thread_samples = samples[thread_index :: cuda.blockDim.x]
    header = NodeHeader(node.key, len(samples), pools.tree_weights[node.tree_index])
    add_node_statistics(thread_samples, view, config, workspace.accumulator_uint32)
    if is_variance_required(config):
        add_squared_targets_atomic(thread_samples, view, config, workspace.shared_state.squared_sums)

    split = split_search.create_null_split()
    buffers = get_slot_buffers(workspace, workspace.launch_config.n_slots)
    is_split = False
    if _is_true_in_any_thread(
        can_split(len(samples), node.depth, config) and not _is_pure(thread_samples, samples[0], view, config)
    ):
        split = find_split_in_block(samples, view, header, config, workspace)
    if thread_index == 0:
        summary = summarize_device_node(header, config, workspace, buffers)
        is_split = _has_sufficient_gain(split, summary, header.tree_weight, config)
        if is_split:
            _store_split(node, split, buffers.best_category_set, config, pools)
        else:
            _store_leaf(node_index, summary, config, pools)
    if _is_true_in_any_thread(is_split):
        child_row_counts = workspace.shared_state.child_row_counts
        partitioned_samples = level.next_packed_samples[node.start : node.stop]
        _partition_in_block(samples, view, split, buffers.best_category_set, child_row_counts, partitioned_samples)
        cuda.syncthreads()
        for side in range(thread_index, 2, cuda.blockDim.x):
            _initialize_child(node, side, node.start + signed(child_row_counts[0]), pools)


@inlined
def _is_pure(packed_samples: Array, reference_sample: int, view: DenseView, config: SplitConfig) -> bool:
    """Return whether all `packed_samples` have the class, or the targets, of `reference_sample`."""
    if get_target_count(config):
        reference_row = get_sample_row(reference_sample)
        return has_equal_targets(packed_samples, reference_row, view.targets, get_target_count(config))
    i = 0
    while i < len(packed_samples) and get_sample_label(packed_samples[i]) == get_sample_label(reference_sample):
        i += 1
    return i == len(packed_samples)


@device_function
def _store_split(
    node: DeviceNode, split: SplitCandidate, category_set: Array, config: SplitConfig, pools: NodePools
) -> None:
    """Record the split in `node`, reserve its two children, and copy a categorical split's bitset to the pool."""
    left_child = cuda.atomic.add(pools.counters, NODE_COUNTER, 2)
    node.feature = split.feature
    node.rule = split.rule
    node.left_child = left_child
    node.pool_length = count_bitset_words(config.n_bins[split.feature]) if split.rule & CATEGORICAL else 0
    if node.pool_length:
        node.pool_start = cuda.atomic.add(pools.counters, BITSET_WORD_COUNTER, signed(node.pool_length))
        for i in range(node.pool_length):
            pools.category_sets[node.pool_start + i] = category_set[i]


@device_function
def _store_leaf(node_index: int, summary: NodeSummary, config: SplitConfig, pools: NodePools) -> None:
    """Mark the node as a leaf, and write its value to `pools.leaves` and, if necessary, `pools.mixtures`."""
    node = pools.nodes[node_index]
    n_mixtures = count_mixture_entries(summary, config)
    node.left_child = NO_CHILD
    node.pool_length = n_mixtures
    node.pool_start = cuda.atomic.add(pools.counters, MIXTURE_COUNTER, n_mixtures) if n_mixtures else 0
    # `write_leaf` accesses only `leaves` and `mixtures`; the other two arrays are placeholders.
    tree = Tree(pools.nodes, pools.leaves, pools.mixtures, pools.nodes)
    write_leaf(summary, config, node_index, node.pool_start, tree)


@device_function
def _partition_in_block(
    packed_samples: Array,
    view: DenseView,
    split: SplitCandidate,
    category_set: Array,
    child_row_counts: Array,
    out: Array,
) -> None:
    """Write the left child's samples to the start of `out` and the right child's to its end, with all threads.

    `child_row_counts` must be zero on entry. The order within a child depends on thread timing, which cannot affect
    the tree, because all sums are integers.
    """
    i = signed(cuda.threadIdx.x)
    while i < len(packed_samples):
        sample = packed_samples[unsigned(i)]
        i += cuda.blockDim.x
        bin_index = get_dense_bin_index(view, get_sample_row(sample), split.feature)
        if is_routed_left(bin_index, split.rule, category_set):
            out[unsigned(cuda.atomic.add(child_row_counts, 0, 1))] = sample
        else:
            out[unsigned(len(out) - 1 - signed(cuda.atomic.add(child_row_counts, 1, 1)))] = sample


@device_function
def _initialize_child(parent: DeviceNode, side: int, right_start: int, pools: NodePools) -> None:
    """Initialize the left (`side` 0) or right (`side` 1) child, and count it in its size class.

    `right_start` is the index of the right child's first packed sample.
    """
    child = pools.nodes[parent.left_child + side]
    child.start, child.stop = (right_start, parent.stop) if side else (parent.start, right_start)
    key = mix_key(parent.key, RIGHT_CHILD_SALT if side else LEFT_CHILD_SALT)
    tree_index = parent.tree_index
    depth = parent.depth + 1
    child.key = key
    child.tree_index = tree_index
    child.depth = depth
    cuda.atomic.add(pools.counters, FIRST_SIZE_CLASS_COUNTER + get_size_class(child), 1)
