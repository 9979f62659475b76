"""Find a small node's best split by sorting its rows, for eight features at once.

A histogram has a cost for each bin and each class, however few the rows, and its short loops defeat branch prediction.
Here each vector lane holds one feature, and a sorting network orders all lanes without a branch. The formulas of
`common.split_search` then score the same integer statistics, so the split is the one that histograms would give.
Category subsets, entropy, several targets and large sample counts are left to the histograms.

A *sort key* is one row in one lane, as a uint32. From the high bits to the low, it holds the bin index (16 bits), the
sample count (7 bits) and a *tag* (9 bits): the class label or, for regression, the row's index in the node.
Split *position* p sends the first p + 1 sorted rows to the left. A *packed score* is a score and a position in one
integer, so that the maximum is the best split. A lane *mask* is an integer with one bit for each lane.
"""

from functools import cache
from typing import NamedTuple

import numpy as np

from daskforest.core.dtypes import ENTROPY, MISSING_BIN, SQUARED_ERROR, Array, DenseView, SplitConfig
from daskforest.core.jit import inlined, signed, unsigned
from daskforest.kernels.common import criteria, split_search
from daskforest.kernels.common.bootstrap import get_sample_count, get_sample_label, get_sample_row
from daskforest.kernels.common.criteria import (
    NO_SPLIT_SCORE,
    POSITION_MASK,
    has_higher_score,
    pack_score,
    unpack_split_position,
)
from daskforest.kernels.common.node import NodeSummary
from daskforest.kernels.common.simd import (
    Vector,
    create_lane_indices,
    gather_vector,
    load_vector,
    pack_mask_bits,
    reduce_max,
    small_to_float64,
    store_vector,
    where,
    widen_vector,
)
from daskforest.kernels.common.split_search import SplitCandidate
from daskforest.kernels.forest.histogram import get_target_count

N_FEATURE_LANES = 8

_BIN_SHIFT = 16
_COUNT_SHIFT = 9
_COUNT_MASK = 127
_TAG_MASK = 511
_MAX_BIN_INDEX = 0xFFFF
_COUNT_AND_TAG_MASK = (1 << _BIN_SHIFT) - 1
_PADDING_KEY = 0xFFFF_FFFF  # sorts after every row

# A *packed class weight* holds a class's weight in the node above its weight in the sorted rows so far.
_NODE_WEIGHT_SHIFT = 16  # _MAX_ROWS counts add up to less than 2**16
_PREFIX_WEIGHT_MASK = (1 << _NODE_WEIGHT_SHIFT) - 1

# The largest nodes that are sorted. The fewer statistics a histogram has, the sooner it becomes faster.
_MAX_ROWS = _TAG_MASK + 1
_MAX_TWO_STATISTIC_ROWS = 64
_EXTRA_ROWS_PER_CLASS = 24

_SIZES_PER_OCTAVE = 4  # of the sorting networks; a node is padded to the next size


class SortingNetworkBuffers(NamedTuple):
    """Scratch space and the precomputed networks. The arrays that are marked flat are stored in one dimension."""

    tags: Array  # uint32[_MAX_ROWS]: each row's sort key, without the bin index
    weighted_targets: Array  # int64[_MAX_ROWS], for regression: each row's term of `NodeSummary.target_sum`
    keys: Array  # uint32[_MAX_ROWS, N_FEATURE_LANES], flat
    features: Array  # int64[N_FEATURE_LANES]
    bin_ranges: Array  # uint32[2, N_FEATURE_LANES], flat: each lane's lowest and highest bin index
    thresholds: Array  # uint32[N_FEATURE_LANES], for random splits
    packed_scores: Array  # int64[N_FEATURE_LANES]: each lane's best
    left_weights: Array  # int64[_MAX_ROWS, N_FEATURE_LANES], flat: by split position
    packed_class_weights: Array  # uint32[_TAG_MASK + 1, N_FEATURE_LANES], flat: by class label
    # uint32[_MAX_ROWS, N_FEATURE_LANES], flat: the packed weight of each sorted row's class, before that row is added
    prefix_class_weights: Array
    networks: Array  # uint16[n_comparators, 2]: the offsets in `keys` to compare and exchange
    network_ranges: Array  # int64[_MAX_ROWS + 1, 3], by number of rows: (start, stop) in `networks`, and padded size


def allocate_network_buffers() -> SortingNetworkBuffers:
    """Return buffers for one thread. The networks are shared between threads, and are never written."""
    n_keys = _MAX_ROWS * N_FEATURE_LANES
    networks, network_ranges = _build_sorting_networks()
    return SortingNetworkBuffers(
        tags=np.empty(_MAX_ROWS, np.uint32),
        weighted_targets=np.zeros(_MAX_ROWS, np.int64),
        keys=np.zeros(n_keys, np.uint32),
        features=np.empty(N_FEATURE_LANES, np.int64),
        bin_ranges=np.empty(2 * N_FEATURE_LANES, np.uint32),
        thresholds=np.zeros(N_FEATURE_LANES, np.uint32),
        packed_scores=np.empty(N_FEATURE_LANES, np.int64),
        left_weights=np.empty(n_keys, np.int64),
        packed_class_weights=np.zeros(n_keys, np.uint32),
        prefix_class_weights=np.empty(n_keys, np.uint32),
        networks=networks,
        network_ranges=network_ranges,
    )


@cache
def _build_sorting_networks() -> tuple[Array, Array]:
    """Return the `networks` and `network_ranges` of SortingNetworkBuffers."""
    octaves = 2 ** np.arange(_MAX_ROWS.bit_length() - 1)
    multipliers = np.linspace(1, 2, _SIZES_PER_OCTAVE + 1)
    sizes = np.unique(np.ceil(np.outer(octaves, multipliers)).clip(min=2)).astype(np.int64)
    networks = [_build_merge_exchange_network(int(size)) for size in sizes]
    lengths = np.array([len(network) for network in networks])
    stops = np.cumsum(lengths)
    ranges = np.column_stack([stops - lengths, stops, sizes])
    key_offsets = (np.concatenate(networks) * N_FEATURE_LANES).astype(np.uint16)
    return key_offsets, ranges[np.searchsorted(sizes, range(_MAX_ROWS + 1))]


def _build_merge_exchange_network(size: int) -> Array:
    """Return the index pairs [n_comparators, 2] of Batcher's merge exchange sort (Knuth, Algorithm 5.2.2M)."""
    strides = [1 << bit for bit in reversed(range((size - 1).bit_length()))]
    comparators = []
    for stride in strides:
        rounds = [(stride, 0)] + [(larger - stride, stride) for larger in strides if larger > stride]
        for distance, stride_bit in rounds:
            lower_indices = np.flatnonzero((np.arange(size - distance) & stride) == stride_bit)
            comparators.append(np.column_stack([lower_indices, lower_indices + distance]))
    return np.concatenate(comparators)


@inlined
def prepare_sort_keys(
    samples: Array, view: DenseView, node: NodeSummary, config: SplitConfig, buffers: SortingNetworkBuffers
) -> bool:
    """Write the node's `tags` and `weighted_targets` to `buffers`. Return False if the node needs histograms."""
    if config.n_statistics == 2:
        max_rows = _MAX_TWO_STATISTIC_ROWS
    else:
        max_rows = min(_MAX_ROWS, _MAX_TWO_STATISTIC_ROWS + _EXTRA_ROWS_PER_CLASS * (len(node.classes) - 1))
    if (
        node.n_rows > max_rows
        or config.criterion == ENTROPY
        or get_target_count(config) > 1
        or node.min_child_weight > 1
    ):
        return False
    count_bits = 0
    for i in range(len(samples)):
        count = get_sample_count(samples[i])
        tag = get_sample_label(samples[i])
        if config.criterion == SQUARED_ERROR:
            buffers.weighted_targets[i] = count * (view.targets[get_sample_row(samples[i])] - node.target_mean)
            tag = i
        buffers.tags[i] = count << _COUNT_SHIFT | tag
        count_bits |= count
    # Every count and every label must fit its field of the sort key. The classes are in ascending order.
    return count_bits <= _COUNT_MASK and (len(node.classes) == 0 or node.classes[len(node.classes) - 1] <= _TAG_MASK)


@inlined
def load_feature_lanes(
    samples: Array, view: DenseView, group: Array, buffers: SortingNetworkBuffers
) -> tuple[int, int]:
    """Write the sort keys of up to N_FEATURE_LANES features, after `prepare_sort_keys` has accepted the node.

    Return the mask of the features that vary in the node, and the mask of those among them that have missing values.
    """
    for lane in range(N_FEATURE_LANES):
        buffers.features[lane] = group[unsigned(min(lane, len(group) - 1))]
    feature_offsets = load_vector(buffers.features, 0, N_FEATURE_LANES) * view.feature_stride
    max_bins = create_lane_indices(np.uint32, N_FEATURE_LANES) & 0
    min_bins = max_bins | _MAX_BIN_INDEX
    for i in range(len(samples)):
        row_offset = get_sample_row(samples[i]) * view.row_stride
        bins = widen_vector(gather_vector(view.bin_indices, row_offset, feature_offsets), np.uint32)
        store_vector(buffers.keys, i * N_FEATURE_LANES, bins << _BIN_SHIFT | buffers.tags[i])
        min_bins = where(bins < min_bins, bins, min_bins)
        max_bins = where(bins > max_bins, bins, max_bins)
    store_vector(buffers.bin_ranges, 0, min_bins)
    store_vector(buffers.bin_ranges, N_FEATURE_LANES, max_bins)
    varying_mask = signed(pack_mask_bits(min_bins < max_bins)) & ((1 << len(group)) - 1)
    missing_mask = signed(pack_mask_bits(min_bins < MISSING_BIN + 1)) & varying_mask
    return varying_mask, missing_mask


@inlined
def update_best_split_by_sorting(
    best: SplitCandidate,
    candidate_mask: int,
    missing_mask: int,
    node: NodeSummary,
    config: SplitConfig,
    buffers: SortingNetworkBuffers,
) -> SplitCandidate:
    """Return the best of `best` and the splits of the lanes in `candidate_mask`.

    `best` wins a tie, and after it the lowest lane. The first pass sends missing values left. The lanes in
    `missing_mask` get a second pass with a `bin_offset` of 1 subtracted, which wraps the missing bin to the top.
    """
    n_random_lanes = N_FEATURE_LANES if config.is_random else 0
    for lane in range(n_random_lanes):
        min_bin = signed(buffers.bin_ranges[lane])
        max_bin = signed(buffers.bin_ranges[N_FEATURE_LANES + lane])
        random_bits = split_search.draw_split_bits(node, buffers.features[lane])
        buffers.thresholds[lane] = split_search.draw_random_threshold(random_bits, min_bin, max_bin)

    best_lane = -1
    for bin_offset in range(2 if missing_mask else 1):
        n_shifted_rows = node.n_rows * bin_offset  # none in the first pass
        for row in range(n_shifted_rows):
            keys = load_vector(buffers.keys, row * N_FEATURE_LANES, N_FEATURE_LANES)
            store_vector(buffers.keys, row * N_FEATURE_LANES, keys - (1 << _BIN_SHIFT))
        _sort_lanes(node.n_rows, buffers)
        if config.n_statistics == 2:
            _score_two_statistic_splits(node, config, buffers)
        else:
            _score_multiclass_splits(node, config, buffers)

        lanes = create_lane_indices(np.int64, N_FEATURE_LANES)
        active_mask = missing_mask if bin_offset else candidate_mask
        is_active = (active_mask >> lanes & 1) != 0
        packed_scores = where(is_active, load_vector(buffers.packed_scores, 0, N_FEATURE_LANES), NO_SPLIT_SCORE)
        # With the lane packed instead of the position, the maximum identifies the lowest lane with the best score.
        lane = unpack_split_position(reduce_max((packed_scores | POSITION_MASK) - lanes))
        packed_score = buffers.packed_scores[unsigned(lane)] if active_mask >> lane & 1 else NO_SPLIT_SCORE
        if has_higher_score(packed_score, best.packed_score) or (
            lane < best_lane and not has_higher_score(best.packed_score, packed_score)
        ):
            has_missing = (missing_mask >> lane & 1) != 0
            best = _create_split(packed_score, lane, bin_offset, has_missing, node, config, buffers)
            best_lane = lane
    return best


@inlined
def _create_split(
    packed_score: int,
    lane: int,
    bin_offset: int,
    has_missing: bool,
    node: NodeSummary,
    config: SplitConfig,
    buffers: SortingNetworkBuffers,
) -> SplitCandidate:
    """Return a sorted lane's split. If the node has no missing values, they are assigned to the heavier child."""
    key_index = unsigned(unpack_split_position(packed_score) * N_FEATURE_LANES + lane)
    left_bin = buffers.keys[key_index] >> _BIN_SHIFT
    right_bin = buffers.keys[key_index + unsigned(N_FEATURE_LANES)] >> _BIN_SHIFT
    is_missing_left = bin_offset == 0 if has_missing else 2 * buffers.left_weights[key_index] >= node.weight
    midpoint = split_search.compute_midpoint_bin(signed(left_bin) + bin_offset, signed(right_bin) + bin_offset)
    threshold = signed(buffers.thresholds[lane]) if config.is_random else midpoint
    rule = split_search.encode_numeric_rule(threshold, is_missing_left)
    return SplitCandidate(packed_score, buffers.features[lane], rule)


@inlined
def _sort_lanes(n_rows: int, buffers: SortingNetworkBuffers) -> None:
    """Sort the first `n_rows` keys of each lane in place, after padding them to the size of a network."""
    keys = buffers.keys
    network_range = buffers.network_ranges[unsigned(n_rows)]
    padded_size = network_range[2]
    for row in range(n_rows, padded_size):
        store_vector(keys, row * N_FEATURE_LANES, create_lane_indices(np.uint32, N_FEATURE_LANES) | _PADDING_KEY)
    network = buffers.networks[network_range[0] : network_range[1]]
    for i in range(len(network)):
        lower_offset = signed(network[i, 0])
        upper_offset = signed(network[i, 1])
        first = load_vector(keys, lower_offset, N_FEATURE_LANES)
        second = load_vector(keys, upper_offset, N_FEATURE_LANES)
        store_vector(keys, lower_offset, where(first < second, first, second))
        store_vector(keys, upper_offset, where(first < second, second, first))


@inlined
def _score_two_statistic_splits(node: NodeSummary, config: SplitConfig, buffers: SortingNetworkBuffers) -> None:
    """Write `left_weights` and `packed_scores` from the sorted keys, for two classes or one regression target."""
    left_weight = left_sum = create_lane_indices(np.int64, N_FEATURE_LANES) & 0
    best = left_sum | NO_SPLIT_SCORE
    for position in range(node.n_rows - config.min_samples_leaf):
        keys = widen_vector(load_vector(buffers.keys, position * N_FEATURE_LANES, N_FEATURE_LANES), np.int64)
        weight = keys >> _COUNT_SHIFT & _COUNT_MASK
        tag = keys & _TAG_MASK
        left_weight += weight
        left_sum += (
            gather_vector(buffers.weighted_targets, 0, tag)
            if config.criterion == SQUARED_ERROR
            else where(tag > 0, weight, 0)
        )
        store_vector(buffers.left_weights, position * N_FEATURE_LANES, left_weight)
        scores = split_search.compute_split_scores(left_weight, left_sum, node, config)
        best = _update_best_scores(best, scores, position, config, buffers)
    store_vector(buffers.packed_scores, 0, best)


@inlined
def _score_multiclass_splits(node: NodeSummary, config: SplitConfig, buffers: SortingNetworkBuffers) -> None:
    """Write `left_weights` and `packed_scores` from the sorted keys, for Gini impurity with any number of classes.

    Gini's sums over the classes are updated row by row, at a cost that does not depend on the number of classes.
    """
    zeros = create_lane_indices(np.uint32, N_FEATURE_LANES) & 0  # even the node's squared weight fits a uint32
    for i in range(len(node.classes)):
        label = signed(node.classes[i])
        initial_weights = zeros | node.statistics[unsigned(label)] << _NODE_WEIGHT_SHIFT
        store_vector(buffers.packed_class_weights, label * N_FEATURE_LANES, initial_weights)
    for position in range(node.n_rows):
        for lane in range(N_FEATURE_LANES):
            key_index = position * N_FEATURE_LANES + lane
            key = signed(buffers.keys[key_index])
            class_index = unsigned((key & _TAG_MASK) * N_FEATURE_LANES + lane)
            buffers.prefix_class_weights[key_index] = buffers.packed_class_weights[class_index]
            buffers.packed_class_weights[class_index] += key >> _COUNT_SHIFT & _COUNT_MASK

    left_weight = zeros
    left_squares = zeros  # the sum over the classes of (left weight)²
    cross_products = zeros  # the sum over the classes of (left weight) * (weight in the node)
    best = create_lane_indices(np.int64, N_FEATURE_LANES) | NO_SPLIT_SCORE
    for position in range(node.n_rows - config.min_samples_leaf):
        offset = position * N_FEATURE_LANES
        weight = load_vector(buffers.keys, offset, N_FEATURE_LANES) >> _COUNT_SHIFT & _COUNT_MASK
        class_weights = load_vector(buffers.prefix_class_weights, offset, N_FEATURE_LANES)
        prefix_weight = class_weights & _PREFIX_WEIGHT_MASK
        left_weight += weight
        left_squares += weight * (prefix_weight + prefix_weight + weight)
        cross_products += weight * (class_weights >> _NODE_WEIGHT_SHIFT)
        store_vector(buffers.left_weights, offset, widen_vector(left_weight, np.int64))
        scores = criteria.compute_gini_score(
            _to_floats(left_weight),
            _to_floats(left_squares),
            _to_floats(cross_products),
            float(node.weight),
            node.class_term_sum,
        )
        best = _update_best_scores(best, scores, position, config, buffers)
    store_vector(buffers.packed_scores, 0, best)


@inlined
def _to_floats(sums: Vector) -> Vector:
    return small_to_float64(widen_vector(sums, np.int64))


@inlined
def _update_best_scores(
    best: Vector, scores: Vector, position: int, config: SplitConfig, buffers: SortingNetworkBuffers
) -> Vector:
    """Return each lane's higher packed score, considering `scores` only where `position` is a valid split.

    A valid split lies between two different bins, which for a random split must enclose the lane's threshold.
    """
    keys = load_vector(buffers.keys, position * N_FEATURE_LANES, N_FEATURE_LANES)
    next_keys = load_vector(buffers.keys, (position + 1) * N_FEATURE_LANES, N_FEATURE_LANES)
    is_valid = (keys ^ next_keys) > _COUNT_AND_TAG_MASK
    if config.is_random:
        thresholds = load_vector(buffers.thresholds, 0, N_FEATURE_LANES)
        is_valid = (thresholds >= keys >> _BIN_SHIFT) & (next_keys >> _BIN_SHIFT > thresholds)
    packed_scores = pack_score(scores, position)
    if position + 1 >= config.min_samples_leaf:
        return where(is_valid & (packed_scores > best), packed_scores, best)
    return best
