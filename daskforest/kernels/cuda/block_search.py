"""The search for one node's best split by one thread block.

The block evaluates candidate features in batches, with one feature in each slot of its accumulator. All threads build
the batch's histograms together, and then one warp searches each histogram. `buffers` describes the accumulator.
"""

from typing import NamedTuple

from numba import cuda

from daskforest.core.dtypes import CATEGORICAL, Array, DenseView, SplitConfig
from daskforest.core.jit import inlined, signed, unsigned
from daskforest.kernels.common import split_search
from daskforest.kernels.common.categorical import count_bitset_words
from daskforest.kernels.common.criteria import has_higher_score
from daskforest.kernels.common.node import NodeSummary, count_candidate_features, summarize_node
from daskforest.kernels.common.sorting import RadixSortBuffers
from daskforest.kernels.common.split_search import SplitCandidate, SplitSearchBuffers
from daskforest.kernels.cuda import warp_search
from daskforest.kernels.cuda.buffers import LaunchConfig, SharedState
from daskforest.kernels.cuda.compilation import device_function, wrap_cpu_helper
from daskforest.kernels.cuda.histogram import build_block_histograms, pop_flagged_bins_in_warp
from daskforest.kernels.cuda.warps import WARP_SIZE, get_lane_index, synchronize_warp
from daskforest.kernels.forest.histogram import clear_histogram
from daskforest.kernels.forest.level_pass import draw_candidate_features

_CONSTANT_FEATURE_SCORE = -2  # stored instead of a packed score if the node's rows are all in one bin

_update_best_split = wrap_cpu_helper(split_search.update_best_split)
_find_split_in_warp = wrap_cpu_helper(warp_search.find_split_in_warp)


class CudaWorkspace(NamedTuple):
    """The working memory of one thread block."""

    launch_config: LaunchConfig
    accumulator: Array  # int64, in shared or global memory
    accumulator_uint32: Array  # the same memory, viewed as uint32
    shared_accumulator_uint32: Array  # always in shared memory; usable only if `launch_config.is_in_shared_memory`
    shared_state: SharedState
    split_buffers: SplitSearchBuffers  # of all blocks: every array has an additional leading axis
    first_buffer_index: int  # on that axis; the block has one entry for each slot, and then one for the node


class NodeHeader(NamedTuple):
    """The properties of a node that are known before its statistics are summed."""

    key: int
    n_rows: int
    tree_weight: int


@inlined
def get_slot_buffers(workspace: CudaWorkspace, slot: int) -> SplitSearchBuffers:
    """Return the split search buffers of one slot, or those of the node itself if `slot == n_slots`."""
    buffers = workspace.split_buffers
    sort_keys, sort_counts = buffers.sort_buffers
    index = unsigned(workspace.first_buffer_index + slot)
    return SplitSearchBuffers(
        buffers.occupied_bins[index],
        buffers.left_weights[index],
        buffers.left_sums[index],
        buffers.left_terms[index],
        buffers.left_cross_terms[index],
        RadixSortBuffers(sort_keys[index], sort_counts[index]),
        buffers.classes[index],
        workspace.shared_state.squared_sums,
        buffers.best_category_set[index],
    )


@inlined
def summarize_device_node(
    header: NodeHeader, config: SplitConfig, workspace: CudaWorkspace, buffers: SplitSearchBuffers
) -> NodeSummary:
    """Summarize the node whose statistics are in the block's accumulator. `buffers.classes` is overwritten."""
    key, n_rows, tree_weight = header
    statistics = workspace.accumulator[: config.n_statistics]
    return summarize_node(key, n_rows, statistics, buffers.squared_sums, tree_weight, config, buffers.classes)


@device_function
def find_split_in_block(
    packed_samples: Array, view: DenseView, header: NodeHeader, config: SplitConfig, workspace: CudaWorkspace
) -> SplitCandidate:
    """Return the node's best split in every thread of the block. It is the one that `forest.dense_search` finds.

    The bitset of a categorical split is written to `best_category_set` in the node's buffers.
    """
    thread_index = signed(cuda.threadIdx.x)
    launch = workspace.launch_config
    shared = workspace.shared_state
    n_remaining = count_candidate_features(header.n_rows, config)  # constant features do not count
    best = split_search.create_null_split()
    permutation_index = signed(0)
    has_constant_features = False
    while n_remaining > 0:
        if thread_index == 0:
            # After a constant feature, fill every slot: the additional candidates save passes over the rows.
            batch_size = launch.n_slots if has_constant_features else min(n_remaining, launch.n_slots)
            batch = shared.features[:batch_size]
            empty_mask = config.is_categorical[:0]  # no feature is known to be constant
            shared.n_candidate_features[0], permutation_index = draw_candidate_features(
                header.key, len(config.n_bins), permutation_index, empty_mask, shared.permutation_batch, batch
            )
        cuda.syncthreads()
        features = shared.features[: shared.n_candidate_features[0]]
        if len(features) == 0:
            break
        # With separate calls, the compiler knows the address space and can use the faster shared memory atomics.
        if launch.is_in_shared_memory:
            build_block_histograms(packed_samples, view, features, config, launch, workspace.shared_accumulator_uint32)
        else:
            build_block_histograms(packed_samples, view, features, config, launch, workspace.accumulator_uint32)
        cuda.syncthreads()
        for slot in range(thread_index // WARP_SIZE, len(features), cuda.blockDim.x // WARP_SIZE):
            _search_slot(slot, signed(features[slot]), header, config, workspace)
        cuda.syncthreads()

        best_slot = -1
        for slot in range(len(features)):
            if shared.packed_scores[slot] == _CONSTANT_FEATURE_SCORE:
                has_constant_features = True
            elif n_remaining > 0:
                n_remaining -= 1
                if has_higher_score(shared.packed_scores[slot], best.packed_score):
                    best = SplitCandidate(
                        shared.packed_scores[slot], signed(features[slot]), signed(shared.split_rules[slot])
                    )
                    best_slot = slot
        if best_slot >= 0 and best.rule & CATEGORICAL:
            slot_bitset = get_slot_buffers(workspace, best_slot).best_category_set
            node_bitset = get_slot_buffers(workspace, launch.n_slots).best_category_set
            for i in range(thread_index, count_bitset_words(config.n_bins[best.feature]), cuda.blockDim.x):
                node_bitset[i] = slot_bitset[i]
        cuda.syncthreads()
    return best


@device_function
def _search_slot(slot: int, feature: int, header: NodeHeader, config: SplitConfig, workspace: CudaWorkspace) -> None:
    """With one warp, write the score and rule of the slot's best split to the shared state, and zero the slot."""
    launch = workspace.launch_config
    buffers = get_slot_buffers(workspace, slot)
    n_bins = config.n_bins[unsigned(feature)]
    slot_start = config.n_statistics + slot * launch.slot_length
    histogram = workspace.accumulator[slot_start : slot_start + n_bins * config.n_statistics]
    row_counts_start = slot_start + config.max_n_bins * config.n_statistics
    row_counts = workspace.accumulator[row_counts_start : slot_start + launch.bin_flags_start]
    bin_flags = workspace.accumulator_uint32[2 * (slot_start + launch.bin_flags_start) :]
    n_occupied = pop_flagged_bins_in_warp(bin_flags, n_bins, buffers.occupied_bins)

    split = SplitCandidate(signed(_CONSTANT_FEATURE_SCORE), feature, signed(0))
    if n_occupied > 1:
        node = summarize_device_node(header, config, workspace, buffers)
        synchronize_warp()
        if not config.is_categorical[unsigned(feature)]:
            split = _find_split_in_warp(feature, n_occupied, histogram, row_counts, node, config, buffers)
        elif get_lane_index() == 0:  # categories must be sorted first, so one lane runs the CPU's search
            null_split = split_search.create_null_split()
            split = _update_best_split(null_split, feature, n_occupied, histogram, row_counts, node, config, buffers)
    if get_lane_index() == 0:
        workspace.shared_state.packed_scores[slot] = split.packed_score
        workspace.shared_state.split_rules[slot] = split.rule
    synchronize_warp()
    lane_bins = buffers.occupied_bins[get_lane_index() : n_occupied : WARP_SIZE]
    clear_histogram(histogram, row_counts, lane_bins, config)
