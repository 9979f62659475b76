"""Atomic accumulation of rows into node statistics and histograms.

All sums are integers, so they do not depend on the order in which threads add to them. Shared memory has no native
64-bit atomic addition, so int64 arrays are updated through uint32 views, whose names end in `_uint32`. Indices into
such a view are still passed in int64 elements. `buffers` defines packed samples, accumulators, slots and bin flags.
"""

import numpy as np
from numba import cuda

from daskforest.core.dtypes import BITSET_WORD_BITS, Array, DenseView, SplitConfig
from daskforest.core.jit import signed, unsigned
from daskforest.kernels.common.bootstrap import get_sample_count, get_sample_label, get_sample_row
from daskforest.kernels.common.categorical import count_bitset_words
from daskforest.kernels.common.node import SQUARED_SUM_DIGITS, add_squared_targets
from daskforest.kernels.common.partitioning import get_dense_bin_index
from daskforest.kernels.cuda.buffers import LaunchConfig
from daskforest.kernels.cuda.compilation import device_function
from daskforest.kernels.cuda.warps import WARP_SIZE, get_lane_index, synchronize_warp
from daskforest.kernels.forest.histogram import compute_node_statistics, get_target_count

_UINT32_MASK = 0xFFFF_FFFF


@device_function
def add_int64_atomic(array_uint32: Array, index: int, addend: int) -> bool:
    """Add to the int64 element at `index`: first to its low half, and then, with the carry, to its high half.

    Return whether the low half was 0, which includes every case in which the element was 0.
    """
    previous_low = signed(cuda.atomic.add(array_uint32, unsigned(2 * index), np.uint32(addend & _UINT32_MASK)))
    high_addend = (addend >> 32) + ((previous_low + (addend & _UINT32_MASK)) >> 32)
    if high_addend != 0:
        cuda.atomic.add(array_uint32, unsigned(2 * index + 1), np.uint32(high_addend & _UINT32_MASK))
    return previous_low == 0


@device_function
def add_sample_atomic(array_uint32: Array, start: int, packed_sample: int, view: DenseView, n_targets: int) -> bool:
    """Add one sample to the statistics that begin at int64 element `start`. `n_targets` is 0 for classification.

    Return whether the sample may be the first of its class in these statistics. In regression every label is 0.
    """
    sample_count = get_sample_count(packed_sample)
    for column in range(n_targets):
        sum_index = start + 1 + column
        target = view.targets[unsigned(get_sample_row(packed_sample) * n_targets + column)]
        add_int64_atomic(array_uint32, sum_index, sample_count * target)
    return add_int64_atomic(array_uint32, start + get_sample_label(packed_sample), sample_count)


@device_function
def add_node_statistics(packed_samples: Array, view: DenseView, config: SplitConfig, accumulator_uint32: Array) -> None:
    """Add the calling thread's samples to the node statistics at the start of an accumulator."""
    if config.n_statistics > 2:
        for i in range(len(packed_samples)):
            add_sample_atomic(accumulator_uint32, 0, packed_samples[i], view, get_target_count(config))
    elif len(packed_samples):  # two statistics are summed locally first, which saves atomic operations
        thread_statistics = cuda.local.array(2, np.int64)
        compute_node_statistics(packed_samples, view, config, thread_statistics)
        for column in range(2):
            add_int64_atomic(accumulator_uint32, column, thread_statistics[column])


@device_function
def add_squared_targets_atomic(
    packed_samples: Array, view: DenseView, config: SplitConfig, squared_sums: Array
) -> None:
    """Add the weighted squared targets of the calling thread's samples to int64 `squared_sums[SQUARED_SUM_DIGITS]`."""
    thread_sums = cuda.local.array(SQUARED_SUM_DIGITS, np.int64)
    for digit in range(SQUARED_SUM_DIGITS):
        thread_sums[digit] = 0
    add_squared_targets(packed_samples, view.targets, get_target_count(config), thread_sums)
    for digit in range(SQUARED_SUM_DIGITS if len(packed_samples) else 0):
        cuda.atomic.add(squared_sums, digit, thread_sums[digit])


@device_function
def build_block_histograms(
    packed_samples: Array,
    view: DenseView,
    features: Array,
    config: SplitConfig,
    launch: LaunchConfig,
    accumulator_uint32: Array,
) -> None:
    """With all threads of the block, add a node's samples to the accumulator. Slot i receives `features[i]`."""
    n_targets = get_target_count(config)
    needs_row_counts = config.min_samples_leaf > 1
    # Each call with literal arguments compiles to a separate, specialized loop.
    if n_targets > 1 or needs_row_counts:
        _fill_slots(packed_samples, view, features, config, launch, accumulator_uint32, n_targets, needs_row_counts)
    elif n_targets == 1:
        _fill_slots(packed_samples, view, features, config, launch, accumulator_uint32, 1, False)
    else:
        _fill_slots(packed_samples, view, features, config, launch, accumulator_uint32, 0, False)


@device_function
def _fill_slots(
    packed_samples: Array,
    view: DenseView,
    features: Array,
    config: SplitConfig,
    launch: LaunchConfig,
    accumulator_uint32: Array,
    n_targets: int,
    needs_row_counts: bool,
) -> None:
    # These are `while` loops because `range` keeps a second 64-bit counter, and the kernel is at its register limit.
    i = signed(cuda.threadIdx.x)
    while i < len(packed_samples):
        sample = packed_samples[unsigned(i)]
        slot = 0
        while np.int32(slot) < np.int32(len(features)):
            slot_start = config.n_statistics + slot * launch.slot_length
            bin_index = get_dense_bin_index(view, get_sample_row(sample), signed(features[unsigned(slot)]))
            bin_start = slot_start + bin_index * config.n_statistics
            may_be_first_in_bin = add_sample_atomic(accumulator_uint32, bin_start, sample, view, n_targets)
            if may_be_first_in_bin:
                flag_index = unsigned(2 * (slot_start + launch.bin_flags_start) + bin_index // BITSET_WORD_BITS)
                cuda.atomic.or_(accumulator_uint32, flag_index, np.uint32(1 << (bin_index % BITSET_WORD_BITS)))
            if needs_row_counts:
                row_counts_start = slot_start + config.max_n_bins * config.n_statistics
                add_int64_atomic(accumulator_uint32, row_counts_start + bin_index, signed(1))
            slot += 1
        i += cuda.blockDim.x


@device_function
def pop_flagged_bins_in_warp(bin_flags: Array, n_bins: int, out: Array) -> int:
    """With one warp, write the indices of the set bits of uint32 `bin_flags` to `out`, in ascending order.

    Clear the flags, and return the number of indices.
    """
    n_flagged = 0
    n_bitset_words = count_bitset_words(n_bins)
    for word_index in range(n_bitset_words):
        bits = signed(bin_flags[unsigned(word_index)])
        for bit in range(get_lane_index(), BITSET_WORD_BITS, WARP_SIZE):
            if (bits >> bit) & 1:
                bin_index = word_index * BITSET_WORD_BITS + bit
                lower_bits = bits & ((1 << bit) - 1)
                out[unsigned(n_flagged + signed(cuda.popc(np.uint32(lower_bits))))] = bin_index
        n_flagged += signed(cuda.popc(np.uint32(bits)))
    synchronize_warp()
    for word_index in range(get_lane_index(), n_bitset_words, WARP_SIZE):
        bin_flags[unsigned(word_index)] = 0
    return n_flagged
