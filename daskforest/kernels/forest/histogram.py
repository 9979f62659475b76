"""Build, list and clear histograms: a node's statistics for each bin of one feature.

*Statistics* are `n_statistics` sums: the weight of each class or, for regression, the weight followed by the weighted
sum of each fixed-point target. They are integers, so partial histograms add up exactly in any order. A *slot* of the
buffers holds the histogram of one (node, feature) pair. A *sample* is a row index, a class label and a count, packed
into an int64. A bin is *occupied* if it holds a sample of the node.
"""

from typing import NamedTuple

import numpy as np

from daskforest.core.dtypes import SQUARED_ERROR, Array, DenseOrSparseView, DenseView, SplitConfig
from daskforest.core.jit import inlined, signed, unsigned
from daskforest.kernels.common.bootstrap import get_sample_count, get_sample_label, get_sample_row
from daskforest.kernels.common.intrinsics import count_trailing_zeros
from daskforest.kernels.common.partitioning import get_bin_index
from daskforest.kernels.common.simd import create_lane_indices, load_vector, pack_mask_bits, store_vector, where

FEATURE_GROUP_SIZE = 5  # features for each pass over the samples: more would not fit the registers
BIN_FLAG_VECTOR_WIDTH = 64  # bin flags for each vector load


class HistogramBuffers(NamedTuple):
    """The histograms of several slots."""

    statistics: Array  # int64[n_slots, max_n_bins * n_statistics], bin by bin
    row_counts: Array  # int64[n_slots, max_n_bins]: distinct rows, counted only on request


def allocate_histograms(n_slots: int, config: SplitConfig) -> HistogramBuffers:
    """Return zeroed histograms that are large enough for any feature."""
    return HistogramBuffers(
        statistics=np.zeros((n_slots, config.max_n_bins * config.n_statistics), np.int64),
        row_counts=np.zeros((n_slots, config.max_n_bins), np.int64),
    )


@inlined
def get_target_count(config: SplitConfig) -> int:
    """Return the number of regression targets, which is 0 for classification."""
    return config.n_statistics - 1 if config.criterion == SQUARED_ERROR else 0


@inlined
def add_sample(
    statistics: Array, offset: int, sample: int, sign: int, view: DenseOrSparseView, config: SplitConfig
) -> None:
    """Add a sample to the statistics that begin at `statistics[offset]`, or subtract it if `sign` is -1."""
    count = sign * get_sample_count(sample)
    n_targets = get_target_count(config)
    # For regression the label is 0, which is the index of the weight.
    statistics[unsigned(offset + get_sample_label(sample))] += count
    for target in range(n_targets):
        target_index = unsigned(get_sample_row(sample) * n_targets + target)
        statistics[unsigned(offset + 1 + target)] += count * view.targets[target_index]


@inlined
def compute_node_statistics(samples: Array, view: DenseOrSparseView, config: SplitConfig, out: Array) -> None:
    """Overwrite int64 `out[n_statistics]` with the statistics of the samples."""
    if config.n_statistics == 2:  # two classes or one target: the sums stay in registers
        weight = 0
        weighted_sum = 0  # of the target, or of the label, which gives the weight of class 1
        for i in range(len(samples)):
            sample = samples[i]
            weight += get_sample_count(sample)
            weighted_sum += get_sample_count(sample) * (
                view.targets[get_sample_row(sample)] if get_target_count(config) else get_sample_label(sample)
            )
        out[0] = weight if get_target_count(config) else weight - weighted_sum
        out[1] = weighted_sum
        return
    for i in range(len(out)):
        out[i] = 0
    for i in range(len(samples)):
        add_sample(out, 0, samples[i], 1, view, config)


@inlined
def build_histograms(
    samples: Array,
    view: DenseView,
    features: Array,
    config: SplitConfig,
    out: HistogramBuffers,
    first_slot: int,
    with_row_counts: bool,
) -> None:
    """Add the samples to the histograms of `features`, which take consecutive slots of `out` from `first_slot` on.

    `with_row_counts` must be a constant. If it is true, the same passes do the work of `count_histogram_rows`.
    """
    for group_start in range(0, len(features), FEATURE_GROUP_SIZE):
        group = features[group_start : group_start + FEATURE_GROUP_SIZE]
        slot = first_slot + group_start
        # Each call passes different constants, and so compiles to a specialized loop.
        if get_target_count(config) > 1:
            _accumulate_multi_target(samples, view, group, config, out, slot)
            n_counted_features = len(group) if with_row_counts else 0
            count_histogram_rows(samples, view, group[:n_counted_features], out, slot)
        elif config.criterion == SQUARED_ERROR:
            _accumulate_group(samples, view, group, out, slot, 2, True, with_row_counts)
        elif config.n_statistics == 2:
            _accumulate_group(samples, view, group, out, slot, 2, False, with_row_counts)
        else:
            _accumulate_group(samples, view, group, out, slot, config.n_statistics, False, with_row_counts)


@inlined
def _accumulate_multi_target(
    samples: Array, view: DenseView, group: Array, config: SplitConfig, out: HistogramBuffers, first_slot: int
) -> None:
    """Add the samples to the histograms of the features in `group`, in one pass for each feature."""
    for index in range(len(group)):
        for i in range(len(samples)):
            bin_index = get_bin_index(view, get_sample_row(samples[i]), signed(group[index]))
            add_sample(out.statistics[first_slot + index], bin_index * config.n_statistics, samples[i], 1, view, config)


@inlined
def to_feature_tuple(group: Array) -> tuple[int, ...]:
    """Return FEATURE_GROUP_SIZE features as a tuple, which stays in registers. The last is repeated as padding."""
    last = len(group) - 1
    return (
        signed(group[0]),
        signed(group[min(1, last)]),
        signed(group[min(2, last)]),
        signed(group[min(3, last)]),
        signed(group[last]),
    )


@inlined
def _accumulate_group(
    samples: Array,
    view: DenseView,
    group: Array,
    out: HistogramBuffers,
    first_slot: int,
    n_statistics: int,
    is_regression: bool,
    with_row_counts: bool,
) -> None:
    """Call `_accumulate_samples` with the group's size as a constant, so that its loop over features is unrolled."""
    last = len(group) - 1
    features = to_feature_tuple(group)
    if last == 4:
        _accumulate_samples(samples, view, features, 5, out, first_slot, n_statistics, is_regression, with_row_counts)
    elif last == 3:
        _accumulate_samples(samples, view, features, 4, out, first_slot, n_statistics, is_regression, with_row_counts)
    elif last == 2:
        _accumulate_samples(samples, view, features, 3, out, first_slot, n_statistics, is_regression, with_row_counts)
    elif last == 1:
        _accumulate_samples(samples, view, features, 2, out, first_slot, n_statistics, is_regression, with_row_counts)
    else:
        _accumulate_samples(samples, view, features, 1, out, first_slot, n_statistics, is_regression, with_row_counts)


@inlined
def _accumulate_samples(
    samples: Array,
    view: DenseView,
    features: tuple[int, ...],
    n_features: int,
    out: HistogramBuffers,
    first_slot: int,
    n_statistics: int,
    is_regression: bool,
    with_row_counts: bool,
) -> None:
    """Add the samples to the histograms of the first `n_features` features in one pass, for at most one target."""
    for i in range(len(samples)):
        sample = samples[i]
        row = get_sample_row(sample)
        count = get_sample_count(sample)
        # For regression, one vector addition updates both the weight and the target's sum.
        is_weight_lane = create_lane_indices(np.int64, 2) < 1
        increment = where(is_weight_lane, count, count * view.targets[row] if is_regression else 0)
        for index in range(n_features):
            bin_index = get_bin_index(view, row, features[index])
            statistics = out.statistics[unsigned(first_slot + index)]
            if is_regression:
                store_vector(statistics, bin_index * 2, load_vector(statistics, bin_index * 2, 2) + increment)
            else:
                statistics[unsigned(bin_index * n_statistics + get_sample_label(sample))] += count
            if with_row_counts:
                out.row_counts[unsigned(first_slot + index), unsigned(bin_index)] += 1


@inlined
def count_histogram_rows(
    samples: Array, view: DenseView, features: Array, out: HistogramBuffers, first_slot: int
) -> None:
    """Add 1 to `out.row_counts` for each sample and feature, in the slots from `first_slot` on.

    `min_samples_leaf` and the planner count distinct rows, however often the bootstrap drew each of them.
    """
    for index in range(len(features)):
        row_counts = out.row_counts[first_slot + index]
        feature = signed(features[index])
        for i in range(len(samples)):
            row_counts[unsigned(get_bin_index(view, get_sample_row(samples[i]), feature))] += 1


@inlined
def list_occupied_bins(statistics: Array, n_statistics: int, out: Array) -> int:
    """Write the bins of one histogram that have a non-zero statistic to `out`, ascending. Return their number."""
    n_occupied = 0
    for bin_index in range(len(statistics) // n_statistics):
        offset = bin_index * n_statistics
        combined_bits = statistics[offset] | statistics[offset + n_statistics - 1]
        for column in range(1, n_statistics - 1):
            combined_bits |= statistics[unsigned(offset + column)]
        out[unsigned(n_occupied)] = bin_index  # the next bin overwrites an empty one, which avoids a branch
        n_occupied += combined_bits != 0
    return n_occupied


@inlined
def list_bins_from_samples(
    samples: Array, view: DenseView, feature: int, n_bins: int, bin_flags: Array, out: Array
) -> int:
    """Compute the result of `list_occupied_bins` from the samples, which is faster if they are few.

    `bin_flags` is uint8[n_bins + BIN_FLAG_VECTOR_WIDTH], all zero before and after.
    """
    for i in range(len(samples)):
        bin_flags[unsigned(get_bin_index(view, get_sample_row(samples[i]), feature))] = 1
    return pop_flagged_bins(bin_flags, n_bins, out)


@inlined
def pop_flagged_bins(bin_flags: Array, n_bins: int, out: Array) -> int:
    """Write the flagged bins to `out`, ascending, and clear their flags. Return their number."""
    n_flagged = 0
    for first_bin in range(0, n_bins, BIN_FLAG_VECTOR_WIDTH):
        flags = load_vector(bin_flags, first_bin, BIN_FLAG_VECTOR_WIDTH)
        store_vector(bin_flags, first_bin, flags & 0)
        mask = pack_mask_bits(flags != 0)
        while mask:
            out[unsigned(n_flagged)] = first_bin + count_trailing_zeros(mask)
            n_flagged += 1
            mask &= mask - unsigned(1)  # clear the lowest set bit
    return n_flagged


@inlined
def clear_histogram(statistics: Array, row_counts: Array, occupied_bins: Array, config: SplitConfig) -> None:
    """Zero one histogram of an in-memory node, where `row_counts` is in use only if `min_samples_leaf` exceeds 1."""
    if 4 * len(occupied_bins) * config.n_statistics > len(statistics):  # over a quarter: a contiguous fill is faster
        for i in range(len(statistics)):
            statistics[i] = 0
    else:
        for i in range(len(occupied_bins)):
            for column in range(config.n_statistics):
                statistics[unsigned(occupied_bins[i] * config.n_statistics + column)] = 0
    n_counted_bins = len(occupied_bins) if config.min_samples_leaf > 1 else 0
    for i in range(n_counted_bins):
        row_counts[occupied_bins[i]] = 0
