"""Growth of many trees or subtrees at once on a GPU.

The rows are uploaded once, and all trees grow together, one level at a time. After each level the host reads only the
pool counters, from which it sizes the next level. Finally the GPU converts the pools to preorder, and the host
downloads and prunes the trees. `kernels.cuda.buffers` defines pools, packed samples and size classes.
"""

import threading
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from daskforest.core.dtypes import ROW_MASK, Array, DenseView, SplitConfig, Tree, allocate_tree
from daskforest.engine.context import SubtreeRoot, TreeContext, TreeSeeds
from daskforest.kernels.common.bootstrap import get_sample_count
from daskforest.kernels.common.categorical import count_bitset_words
from daskforest.kernels.cuda.assembly import compute_subtree_extents, write_preorder_level
from daskforest.kernels.cuda.buffers import (
    BITSET_WORD_COUNTER,
    DEVICE_NODE_DTYPE,
    FIRST_SIZE_CLASS_COUNTER,
    MIXTURE_COUNTER,
    N_SIZE_CLASSES,
    NODE_COUNTER,
    NodePools,
)
from daskforest.kernels.cuda.compilation import MAX_THREADS_PER_BLOCK
from daskforest.kernels.cuda.initialization import BOOTSTRAP_SHARED_BYTES, copy_strided_rows, draw_bootstrap_samples
from daskforest.kernels.cuda.stream import CudaStream, map_arrays, release_gpu_memory
from daskforest.kernels.forest.histogram import get_target_count
from daskforest.kernels.predict.traversal import get_tree_view
from daskforest.learners.forest.buckets import view_binned_matrix
from daskforest.learners.forest.cuda.launcher import LevelLauncher
from daskforest.learners.forest.cuda.planner import compute_padded_row_bytes, compute_workspace_bytes
from daskforest.model.pruning import prune_subtree, prune_tree
from daskforest.model.trees import compute_tree_offsets
from daskforest.store.blocks import Block

_POOL_GROWTH_FACTOR = 1.25

# The planner assigns the process's entire GPU budget to each task that grows whole trees, so they run one at a time.
_whole_tree_lock = threading.Lock()


class _GrowthInputs(NamedTuple):
    """The rows and root nodes from which a batch of trees grows."""

    view: DenseView  # on the GPU
    packed_samples: Array  # on the GPU; each root has one range of them
    roots: Array  # DEVICE_NODE_DTYPE[n_trees], on the host
    tree_weights: Array  # int64[n_trees], on the host


def grow_trees_on_gpu(
    block: Block, context: TreeContext, tree_seeds: Sequence[TreeSeeds], budget_bytes: int
) -> list[Tree]:
    """Grow and prune one tree for each element of `tree_seeds`. `block` holds the whole table."""
    with _whole_tree_lock:
        stream = CudaStream()
        inputs = _prepare_tree_inputs(block, context, tree_seeds, stream)
        trees = _grow_levels(inputs, context.split_config, budget_bytes, stream)
        del inputs  # unreference the device arrays, so that their memory is released
        release_gpu_memory()
    return [prune_tree(tree, context.metadata) for tree in trees]


def grow_subtrees_on_gpu(
    context: TreeContext, roots: Sequence[SubtreeRoot], buckets: list[Array], budget_bytes: int
) -> list[Tree]:
    """Grow and prune one subtree for each root. `buckets[i]` holds the records of the in-bag rows of `roots[i]`.

    `buckets` is emptied, so that its host memory can be freed during growth.
    """
    stream = CudaStream()
    inputs = _prepare_subtree_inputs(context, roots, buckets, stream)
    trees = _grow_levels(inputs, context.split_config, budget_bytes, stream)
    del inputs  # unreference the device arrays, so that their memory is released
    release_gpu_memory()
    return [prune_subtree(tree, context.metadata, root.tree_weight) for tree, root in zip(trees, roots, strict=True)]


def _upload_rows(X_binned: Array, targets: Array, n_features: int, stream: CudaStream) -> DenseView:
    """Upload the first `n_features` columns of row-major `X_binned`, with each row padded for aligned reads."""
    n_rows, source_stride = X_binned.shape
    padded_stride = compute_padded_row_bytes(n_features * X_binned.itemsize) // X_binned.itemsize
    bin_indices = stream.upload_arrays(X_binned.reshape(-1))
    if padded_stride != source_stride:
        unpadded = bin_indices
        bin_indices = stream.allocate_array(n_rows * padded_stride, X_binned.dtype)
        arguments = (unpadded, source_stride, n_rows, n_features, bin_indices, padded_stride)
        stream.launch_grid_stride_kernel(copy_strided_rows, n_rows * n_features, *arguments)
    return DenseView(bin_indices, padded_stride, 1, stream.upload_arrays(targets))


def _create_root_nodes(sample_starts: Array, row_counts: Array, keys: list[int], depths: list[int] | int) -> Array:
    roots = np.zeros(len(keys), DEVICE_NODE_DTYPE)
    roots["start"] = sample_starts
    roots["stop"] = sample_starts + row_counts
    roots["key"] = keys
    roots["depth"] = depths
    roots["tree_index"] = np.arange(len(keys))
    return roots


def _prepare_tree_inputs(
    block: Block, context: TreeContext, tree_seeds: Sequence[TreeSeeds], stream: CudaStream
) -> _GrowthInputs:
    """Upload the table, and draw each tree's bootstrap sample on the GPU."""
    n_trees = len(tree_seeds)
    packed_samples = stream.allocate_array(n_trees * block.n_rows, np.int64)
    sizes_and_weights = stream.allocate_array((n_trees, 2), np.int64)
    bootstrap_keys = np.array([seeds.bootstrap_key for seeds in tree_seeds], np.int64)
    labels = context.get_class_indices(block)
    sampling_rates = context.weighting.compute_sampling_rates(block)
    stream.launch_kernel(
        draw_bootstrap_samples,
        n_trees,
        MAX_THREADS_PER_BLOCK,
        stream.upload_arrays(context.weighting.sampler),
        stream.upload_arrays(bootstrap_keys),
        stream.upload_arrays(labels),
        stream.upload_arrays(sampling_rates),
        packed_samples,
        sizes_and_weights,
        shared_bytes=BOOTSTRAP_SHARED_BYTES,
    )
    view = _upload_rows(block.X_binned, context.compute_fixed_point_targets(block), context.schema.n_features, stream)
    row_counts, tree_weights = stream.download_array(sizes_and_weights).T
    root_keys = [seeds.root_key for seeds in tree_seeds]
    roots = _create_root_nodes(np.arange(n_trees) * block.n_rows, row_counts, root_keys, 0)
    return _GrowthInputs(view, packed_samples, roots, tree_weights)


def _prepare_subtree_inputs(
    context: TreeContext, roots: Sequence[SubtreeRoot], buckets: list[Array], stream: CudaStream
) -> _GrowthInputs:
    """Concatenate the buckets into one table, upload it, and empty `buckets`."""
    row_counts = np.array([len(bucket) for bucket in buckets])
    bucket_starts = row_counts.cumsum() - row_counts
    # NumPy concatenates bytes faster than structured records.
    records = np.concatenate([bucket.view(np.uint8) for bucket in buckets]).view(buckets[0].dtype)
    buckets.clear()
    # Replace each sample's row index by its index in the concatenated table.
    packed_samples = (records["packed_sample"] & ~ROW_MASK) | np.arange(len(records), dtype=np.uint32)
    bucket_weights = np.add.reduceat(get_sample_count(packed_samples), bucket_starts)
    # A root without a `tree_weight` is the root of its whole tree.
    tree_weights = [root.tree_weight or weight for root, weight in zip(roots, bucket_weights, strict=True)]
    return _GrowthInputs(
        _upload_rows(view_binned_matrix(records), records["targets"].flatten(), context.schema.n_features, stream),
        stream.upload_arrays(packed_samples),
        _create_root_nodes(bucket_starts, row_counts, [root.key for root in roots], [root.depth for root in roots]),
        np.array(tree_weights),
    )


def _grow_levels(inputs: _GrowthInputs, config: SplitConfig, budget_bytes: int, stream: CudaStream) -> list[Tree]:
    """Grow levels until one has no nodes, and return the unpruned trees."""
    view, packed_samples, roots, tree_weights = inputs
    row_counts = roots["stop"] - roots["start"]
    _, size_classes = np.frexp(row_counts)  # the binary exponent is the bit length
    counters = np.zeros(FIRST_SIZE_CLASS_COUNTER + N_SIZE_CLASSES, np.int64)
    counters[NODE_COUNTER] = len(roots)
    counters[FIRST_SIZE_CLASS_COUNTER:] = np.bincount(size_classes, minlength=N_SIZE_CLASSES)
    _, leaves, mixtures, category_sets = allocate_tree(0, 0, 0, 0)
    pools = stream.upload_arrays(NodePools(roots, leaves, mixtures, category_sets, tree_weights, counters))
    n_samples = int(row_counts.sum())
    next_packed_samples = stream.allocate_array(len(packed_samples), np.int64)
    launcher = LevelLauncher(config, n_samples, compute_workspace_bytes(budget_bytes), stream)

    level_starts = [0]
    while counters[NODE_COUNTER] > level_starts[-1]:
        level_nodes = range(level_starts[-1], int(counters[NODE_COUNTER]))
        previous_capacities = [len(pool) for pool in pools]
        pools = _reserve_level_capacity(pools, counters, len(level_nodes), n_samples, config, stream)
        if [len(pool) for pool in pools] != previous_capacities:
            release_gpu_memory()
        size_class_counts = counters[FIRST_SIZE_CLASS_COUNTER:].copy()
        counters[FIRST_SIZE_CLASS_COUNTER:] = 0
        stream.copy_array(counters, pools.counters)
        launcher.launch_level(view, packed_samples, next_packed_samples, pools, level_nodes, size_class_counts)
        stream.download_array(pools.counters, counters)
        packed_samples, next_packed_samples = next_packed_samples, packed_samples
        level_starts.append(level_nodes.stop)
    return _assemble_trees(pools, level_starts, stream)


def _reserve_level_capacity(
    pools: NodePools, counters: Array, n_level_nodes: int, n_samples: int, config: SplitConfig, stream: CudaStream
) -> NodePools:
    """Return pools with capacity for the most entries that a level of `n_level_nodes` nodes can add."""
    n_nodes = int(counters[NODE_COUNTER])
    n_mixtures = int(counters[MIXTURE_COUNTER])
    n_bitset_words = int(counters[BITSET_WORD_COUNTER])
    n_targets = get_target_count(config)
    if n_targets == 0:  # a leaf has one entry for each class in it, and each entry takes at least one sample
        max_new_mixtures = min(n_level_nodes * config.n_statistics, n_samples - n_mixtures)
    elif n_targets == 1:  # the leaf itself holds the value
        max_new_mixtures = 0
    else:
        max_new_mixtures = n_level_nodes * n_targets
    max_categorical_bins = int(config.n_bins[config.is_categorical].max(initial=0))
    max_new_bitset_words = n_level_nodes * count_bitset_words(max_categorical_bins)
    return pools._replace(
        nodes=_reserve_pool_capacity(pools.nodes, n_nodes, 2 * n_level_nodes, stream),
        leaves=_reserve_pool_capacity(pools.leaves, n_nodes - n_level_nodes, n_level_nodes, stream),
        mixtures=_reserve_pool_capacity(pools.mixtures, n_mixtures, max_new_mixtures, stream),
        category_sets=_reserve_pool_capacity(pools.category_sets, n_bitset_words, max_new_bitset_words, stream),
    )


def _reserve_pool_capacity(pool: Array, n_used: int, n_additional: int, stream: CudaStream) -> Array:
    """Return `pool` if it has `n_additional` entries after the first `n_used`, and otherwise a larger copy."""
    if n_used + n_additional <= len(pool):
        return pool
    capacity = max(n_used + n_additional, int(len(pool) * _POOL_GROWTH_FACTOR))
    larger_pool = stream.allocate_array((capacity, *pool.shape[1:]), pool.dtype)
    if n_used:  # copied as uint32, because the simulator cannot copy structured arrays between device arrays
        stream.copy_array(pool[:n_used].view(np.uint32), larger_pool[:n_used].view(np.uint32))
    return larger_pool


def _assemble_trees(pools: NodePools, level_starts: list[int], stream: CudaStream) -> list[Tree]:
    """Convert the pools to trees in preorder (see `kernels.cuda.assembly`), and download them.

    Level i is `pools.nodes[level_starts[i]:level_starts[i + 1]]`. The trees are views of shared host arrays.
    """
    levels = list(pairwise(level_starts))
    n_trees = level_starts[1]
    n_nodes = level_starts[-1]
    extents = stream.allocate_array((n_nodes, len(Tree._fields)), np.int64)
    for start, stop in reversed(levels):
        stream.launch_grid_stride_kernel(compute_subtree_extents, stop - start, pools.nodes, start, stop, extents)

    root_extents = extents[:n_trees]
    tree_offsets = compute_tree_offsets(stream.download_array(root_extents).tolist())
    stream.copy_array(tree_offsets[:-1], root_extents)
    host_trees = allocate_tree(*tree_offsets[-1])
    device_tree_offsets = stream.upload_arrays(tree_offsets)
    device_trees = map_arrays(lambda array: stream.allocate_array(array.shape, array.dtype), host_trees)
    for start, stop in levels:
        stream.launch_grid_stride_kernel(
            write_preorder_level, stop - start, pools, start, stop, extents, device_tree_offsets, device_trees
        )
    for device_array, host_array in zip(device_trees, host_trees, strict=True):
        stream.download_array(device_array, host_array)
    return [get_tree_view(host_trees, tree_offsets, tree_index) for tree_index in range(n_trees)]
