"""Choosing a node's split from histograms, for both level passes and local subtrees.

The highest score wins. A tie goes to the feature that was drawn first, then to missing values on the left, then to the
lowest threshold. A threshold lies midway between two occupied bins. Categories and missing values that do not occur in
the node go to the child with the higher weight.

A bin is *occupied* if the node has rows in it. A *scan* evaluates the splits of one feature along `ordered_bins`, an
ordering of its occupied bins: the split at *position* i sends `ordered_bins[: i + 1]` left. `bin_row_counts` has the
number of rows in each bin, and is read only if `min_samples_leaf` is above 1. `node.py` defines the layout of a
`histogram`, and `criteria.py` defines *packed scores*.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from daskforest.core.dtypes import (
    CATEGORICAL,
    ENTROPY,
    MISSING_BIN,
    MISSING_RIGHT,
    PAYLOAD_SHIFT,
    SQUARED_ERROR,
    Array,
    SplitConfig,
)
from daskforest.core.jit import inlined, signed, unsigned
from daskforest.kernels.common import categorical, criteria
from daskforest.kernels.common.categorical import count_bitset_words
from daskforest.kernels.common.criteria import (
    NO_SPLIT_SCORE,
    compute_x_log2_x,
    has_higher_score,
    pack_score,
    unpack_split_position,
)
from daskforest.kernels.common.hashing import RANDOM_SPLIT_SALT, draw_uniform_bits, mix_key
from daskforest.kernels.common.intrinsics import select_branchless
from daskforest.kernels.common.node import SQUARED_SUM_DIGITS, NodeSummary, get_bin_weight_and_sum
from daskforest.kernels.common.simd import (
    EXACT_FLOAT_LIMIT,
    Vector,
    create_lane_indices,
    load_vector,
    reduce_max,
    small_to_float64,
    store_vector,
    to_float64,
    where,
)
from daskforest.kernels.common.sorting import RadixSortBuffers, allocate_sort_buffers

_N_LANES = 8
# Covers every node that `forest/small_node_search.py` handles, because that module draws random thresholds by bin.
_MAX_ROWS_DRAWN_BY_BIN = 512


class SplitCandidate(NamedTuple):
    """The best split of a node so far."""

    packed_score: int  # NO_SPLIT_SCORE if there is no split yet
    feature: int
    rule: int  # a categorical rule has no payload yet: its bitset is `SplitSearchBuffers.best_category_set`


class SplitSearchBuffers(NamedTuple):
    """One thread's scratch arrays. The first five describe the current feature and are indexed by split position."""

    occupied_bins: Array  # uint32
    left_weights: Array  # int64
    left_sums: Array  # int64: the left child's contribution to `NodeSummary.target_sum`, or to the current class
    left_terms: Array  # float64: the criterion's sum over the classes or targets, if there is no contrast score
    left_cross_terms: Array  # float64: the `cross_sum` of `compute_gini_score`
    sort_buffers: RadixSortBuffers  # for ordering categories
    classes: Array  # uint32: the storage of `NodeSummary.classes`
    squared_sums: Array  # int64[SQUARED_SUM_DIGITS]
    best_category_set: Array  # uint32


def allocate_split_buffers(config: SplitConfig) -> SplitSearchBuffers:
    """Return buffers that fit the feature with the most bins, padded for vector loads."""
    padded_length = config.max_n_bins + _N_LANES
    return SplitSearchBuffers(
        occupied_bins=np.zeros(padded_length, np.uint32),
        left_weights=np.ones(padded_length, np.int64),
        left_sums=np.zeros(padded_length, np.int64),
        left_terms=np.zeros(padded_length),
        left_cross_terms=np.zeros(padded_length),
        sort_buffers=allocate_sort_buffers(config.max_n_bins),
        classes=np.empty(config.n_statistics + 1, np.uint32),
        squared_sums=np.zeros(SQUARED_SUM_DIGITS, np.int64),
        best_category_set=np.empty(count_bitset_words(config.max_n_bins), np.uint32),
    )


@inlined
def create_null_split() -> SplitCandidate:
    """Return the initial candidate of a search, which any valid split replaces."""
    return SplitCandidate(signed(NO_SPLIT_SCORE), signed(0), signed(0))


@inlined
def has_sufficient_gain(split: SplitCandidate, node: NodeSummary, tree_weight: int, config: SplitConfig) -> bool:
    """Return whether `split` is a valid split that reaches `config.min_impurity_decrease`."""
    if split.packed_score == NO_SPLIT_SCORE or config.min_impurity_decrease == 0.0:
        return split.packed_score != NO_SPLIT_SCORE
    decrease = criteria.compute_impurity_decrease(criteria.unpack_score(split.packed_score), node.weight, config)
    return decrease >= config.min_impurity_decrease * tree_weight


@inlined
def compute_midpoint_bin(left_bin: int, right_bin: int) -> int:
    """Return the threshold that separates two consecutive occupied bins."""
    return select_branchless(left_bin == MISSING_BIN, MISSING_BIN, (left_bin + right_bin) >> 1)


@inlined
def encode_numeric_rule(threshold: int, is_missing_left: bool) -> int:
    """Return the rule that sends the numeric bins up to and including `threshold` left."""
    return threshold << PAYLOAD_SHIFT | select_branchless(is_missing_left, 0, MISSING_RIGHT)


@inlined
def draw_split_bits(node: NodeSummary, feature: int) -> int:
    """Return the 63 bits that determine a feature's random split. The lowest selects the side for missing values."""
    return draw_uniform_bits(mix_key(node.key, RANDOM_SPLIT_SALT), feature)


@inlined
def draw_random_threshold(random_bits: int, low: int, high: int) -> int:
    """Return a uniform integer in [low, high), from bits 1 to 32 of `random_bits`."""
    return low + ((((random_bits >> 1) & 0xFFFF_FFFF) * (high - low)) >> 32)


@inlined
def compute_split_scores(left_weights: Vector, left_sums: Vector, node: NodeSummary, config: SplitConfig) -> Vector:
    """Return the contrast scores of several splits, from int64 vectors of their left children's weights and sums."""
    left_weight, right_weight = _compute_child_values(left_weights, node.weight, node.weight < EXACT_FLOAT_LIMIT)
    has_small_sums = node.weight < EXACT_FLOAT_LIMIT and config.criterion != SQUARED_ERROR
    left_sum, right_sum = _compute_child_values(left_sums, node.target_sum, has_small_sums)
    return criteria.compute_contrast_score(left_weight, left_sum, right_weight, right_sum)


@inlined
def compute_split_score(left_weight: int, left_sum: int, node_weight: int, node_sum: int) -> float:
    """Return the contrast score of one split, with the same rounding as `compute_split_scores`."""
    right_weight = node_weight - left_weight
    right_sum = node_sum - left_sum
    return criteria.compute_contrast_score(float(left_weight), float(left_sum), float(right_weight), float(right_sum))


@inlined
def _compute_child_values(left_values: Vector, node_value: int, is_small: bool) -> tuple[Vector, Vector]:
    """Return `left_values` and `node_value - left_values` as floats.

    `is_small` guarantees values in [0, EXACT_FLOAT_LIMIT), for which the faster conversion gives the same result.
    """
    if is_small:
        return small_to_float64(left_values), float(node_value) - small_to_float64(left_values)
    return to_float64(left_values), to_float64(node_value - left_values)


@inlined
def update_best_split(
    best_split: SplitCandidate,
    feature: int,
    n_occupied: int,
    histogram: Array,
    bin_row_counts: Array,
    node: NodeSummary,
    config: SplitConfig,
    buffers: SplitSearchBuffers,
) -> SplitCandidate:
    """Return the better of `best_split` and the best split on `feature`.

    `buffers.occupied_bins[:n_occupied]` must list the occupied bins in ascending order. A subset split reorders them.
    """
    is_subset = categorical.can_split_by_subset(feature, node, config)
    if is_subset:
        random_bits = draw_split_bits(node, feature) if config.is_random else 0
        categorical.order_categories_by_target(
            buffers.occupied_bins[:n_occupied], histogram, random_bits, node, config, buffers.sort_buffers
        )
    return select_best_split(
        _scan_splits, best_split, feature, is_subset, n_occupied, histogram, bin_row_counts, node, config, buffers
    )


@inlined
def select_best_split(
    scan_splits: Callable[..., int],
    best_split: SplitCandidate,
    feature: int,
    is_subset: bool,
    n_occupied: int,
    histogram: Array,
    bin_row_counts: Array,
    node: NodeSummary,
    config: SplitConfig,
    buffers: SplitSearchBuffers,
) -> SplitCandidate:
    """Return the better of `best_split` and the best split on `feature`, whose occupied bins are already ordered.

    `scan_splits` has the signature of `_scan_splits`. The CUDA kernels pass a version that a warp executes.
    """
    occupied_bins = buffers.occupied_bins
    random_bits = draw_split_bits(node, feature) if config.is_random else 0
    has_missing = occupied_bins[0] == MISSING_BIN and not is_subset
    # Missing values go left in the scan at offset 0. The scan at offset 1 has their bin last, so they go right.
    occupied_bins[unsigned(n_occupied)] = MISSING_BIN
    for offset in range(2 if has_missing else 1):
        ordered_bins = occupied_bins[offset : offset + n_occupied]
        start = 0
        stop = n_occupied - 1 - offset
        threshold = 0
        if config.is_random:
            if has_missing and offset != random_bits & 1:
                continue
            start, threshold = _draw_random_split(ordered_bins, random_bits, feature, is_subset, node, config)
            stop = start + 1
        packed_score = scan_splits(ordered_bins, start, stop, histogram, bin_row_counts, node, config, buffers)
        if is_subset and packed_score != NO_SPLIT_SCORE:
            packed_score = categorical.apply_cardinality_penalty(packed_score, n_occupied, node, config)
        if has_higher_score(packed_score, best_split.packed_score):
            position = unpack_split_position(packed_score)
            is_left_heavier = 2 * buffers.left_weights[position] >= node.weight
            is_missing_left = offset == 0 if has_missing else is_left_heavier
            if is_subset:
                bitset = buffers.best_category_set[: count_bitset_words(config.n_bins[feature])]
                categorical.write_category_bitset(ordered_bins, position, is_left_heavier, bitset)
                best_split = SplitCandidate(packed_score, feature, signed(CATEGORICAL))
            else:
                if not config.is_random:
                    threshold = compute_midpoint_bin(signed(ordered_bins[position]), signed(ordered_bins[position + 1]))
                best_split = SplitCandidate(packed_score, feature, encode_numeric_rule(threshold, is_missing_left))
    return best_split


@inlined
def _draw_random_split(
    ordered_bins: Array, random_bits: int, feature: int, is_subset: bool, node: NodeSummary, config: SplitConfig
) -> tuple[int, int]:
    """Return the position and threshold of a random split, which may separate just the missing values."""
    last = len(ordered_bins) - 1
    if is_subset:
        return draw_random_threshold(random_bits, 0, last), 0
    # The missing bin counts as adjacent to the first or the last numeric bin.
    low = signed(ordered_bins[1]) - 1 if ordered_bins[0] == MISSING_BIN else signed(ordered_bins[0])
    high = signed(ordered_bins[last - 1]) + 1 if ordered_bins[last] == MISSING_BIN else signed(ordered_bins[last])
    threshold = draw_random_threshold(random_bits, low, high)
    position = 0
    first_numeric_bin = signed(ordered_bins[1 if ordered_bins[0] == MISSING_BIN else 0])
    last_numeric_bin = signed(ordered_bins[last - 1 if ordered_bins[last] == MISSING_BIN else last])
    values_start = config.bin_value_starts[unsigned(feature)]
    has_bin_values = values_start < config.bin_value_starts[unsigned(feature + 1)]
    if has_bin_values and node.n_rows > _MAX_ROWS_DRAWN_BY_BIN and first_numeric_bin <= threshold < last_numeric_bin:
        bin_values = config.bin_values[values_start:]
        threshold = _draw_threshold_by_value(random_bits, bin_values, first_numeric_bin, last_numeric_bin)
    while position + 1 < last and ordered_bins[position + 1] <= threshold:
        position += 1
    return position, threshold


@inlined
def _draw_threshold_by_value(random_bits: int, bin_values: Array, low: int, high: int) -> int:
    """Return a bin index in [low, high), with a probability proportional to the distance to the next bin's value.

    A wide empty interval is only one edge among many, so a uniform draw by bin would rarely split there.
    """
    value = bin_values[low - 1] + (bin_values[high - 1] - bin_values[low - 1]) * ((random_bits >> 33) / 2.0**30)
    while high - low > 1:
        middle = (low + high) >> 1
        if bin_values[middle - 1] <= value:
            low = middle
        else:
            high = middle
    return low


@inlined
def _scan_splits(
    ordered_bins: Array,
    start: int,
    stop: int,
    histogram: Array,
    bin_row_counts: Array,
    node: NodeSummary,
    config: SplitConfig,
    buffers: SplitSearchBuffers,
) -> int:
    """Return the best packed score of the positions in [start, stop) whose children have enough rows and weight."""
    if criteria.has_contrast_score(config):
        _accumulate_weights_and_sums(ordered_bins[:stop], histogram, node, config, buffers)
    elif config.criterion == SQUARED_ERROR:
        _accumulate_target_scores(ordered_bins[:stop], histogram, node, config, buffers)
    else:
        _accumulate_class_terms(ordered_bins[:stop], histogram, node, config, buffers)
    n_left_rows = 0
    for position in range(stop if config.min_samples_leaf > 1 or node.min_child_weight > 1 else 0):
        # Without row counts, `n_left_rows` stays at 1, which passes both comparisons with `min_samples_leaf`.
        n_left_rows += bin_row_counts[ordered_bins[position]] if config.min_samples_leaf > 1 else position == 0
        if n_left_rows < config.min_samples_leaf or buffers.left_weights[position] < node.min_child_weight:
            start = max(start, position + 1)
        if (
            node.n_rows - n_left_rows < config.min_samples_leaf
            or node.weight - buffers.left_weights[position] < node.min_child_weight
        ):
            stop = min(stop, position)
    return _find_best_score(start, stop, node, config, buffers)


@inlined
def _find_best_score(start: int, stop: int, node: NodeSummary, config: SplitConfig, buffers: SplitSearchBuffers) -> int:
    """Return the best packed score of the positions in [start, stop), from the accumulated `buffers`."""
    if config.criterion == ENTROPY:
        best_score = NO_SPLIT_SCORE
        for position in range(start, stop):
            score = criteria.compute_entropy_score(
                buffers.left_weights[position], buffers.left_terms[position], node.weight, node.class_term_sum
            )
            best_score = max(best_score, pack_score(score, position))
        return best_score
    best_scores = create_lane_indices(np.int64, _N_LANES) | NO_SPLIT_SCORE  # NO_SPLIT_SCORE in every lane
    for first in range(start, stop, _N_LANES):
        positions = create_lane_indices(np.int64, _N_LANES) + first
        left_weights = load_vector(buffers.left_weights, first, _N_LANES)
        if config.n_statistics == 2:
            scores = compute_split_scores(left_weights, load_vector(buffers.left_sums, first, _N_LANES), node, config)
        elif config.criterion == SQUARED_ERROR:
            scores = load_vector(buffers.left_terms, first, _N_LANES)
        else:
            left_squares = load_vector(buffers.left_terms, first, _N_LANES)
            cross_sums = load_vector(buffers.left_cross_terms, first, _N_LANES)
            scores = criteria.compute_gini_score(
                to_float64(left_weights), left_squares, cross_sums, float(node.weight), node.class_term_sum
            )
        packed_scores = pack_score(scores, positions)
        best_scores = where((positions < stop) & (packed_scores > best_scores), packed_scores, best_scores)
    return reduce_max(best_scores)


@inlined
def _accumulate_weights_and_sums(
    ordered_bins: Array, histogram: Array, node: NodeSummary, config: SplitConfig, buffers: SplitSearchBuffers
) -> None:
    """Fill `left_weights` and `left_sums` for a contrast score."""
    left_weight = left_sum = 0
    for position in range(len(ordered_bins)):
        bin_weight, bin_sum = get_bin_weight_and_sum(histogram, signed(ordered_bins[position]), node, config)
        left_weight += bin_weight
        left_sum += bin_sum
        buffers.left_weights[position] = left_weight
        buffers.left_sums[position] = left_sum


@inlined
def _accumulate_target_scores(
    ordered_bins: Array, histogram: Array, node: NodeSummary, config: SplitConfig, buffers: SplitSearchBuffers
) -> None:
    """Fill `left_weights`, and fill `left_terms` with each split's score summed over several targets."""
    for statistic in range(1, config.n_statistics):
        mean = node.statistics[statistic] // node.weight
        left_weight = left_sum = 0
        node_sum = node.statistics[statistic] - mean * node.weight
        for position in range(len(ordered_bins)):
            offset = ordered_bins[position] * config.n_statistics
            left_weight += histogram[unsigned(offset)]
            left_sum += histogram[unsigned(offset + statistic)] - mean * histogram[unsigned(offset)]
            score = compute_split_score(left_weight, left_sum, node.weight, node_sum)
            buffers.left_weights[position] = left_weight
            buffers.left_terms[position] = score if statistic == 1 else buffers.left_terms[position] + score


@inlined
def _accumulate_class_terms(
    ordered_bins: Array, histogram: Array, node: NodeSummary, config: SplitConfig, buffers: SplitSearchBuffers
) -> None:
    """Fill `left_weights` and `left_terms` for entropy, and also `left_cross_terms` for Gini, one class at a time."""
    for position in range(len(ordered_bins) + _N_LANES):  # stale padding could hold denormal numbers, which are slow
        buffers.left_weights[position] = 0
        buffers.left_sums[position] = 0
        buffers.left_terms[position] = 0.0
        buffers.left_cross_terms[position] = 0.0
    for i in range(len(node.classes)):
        label = signed(node.classes[i])
        left_sum = 0
        class_weight = node.statistics[unsigned(label)]
        for position in range(len(ordered_bins)):
            left_sum += histogram[unsigned(ordered_bins[position] * config.n_statistics + label)]
            buffers.left_sums[position] = left_sum
        for position in range(len(ordered_bins) if config.criterion == ENTROPY else 0):
            left_sum = buffers.left_sums[position]
            buffers.left_terms[position] += compute_x_log2_x(left_sum) + compute_x_log2_x(class_weight - left_sum)
        for first in range(0, len(ordered_bins), _N_LANES):
            left_sums = load_vector(buffers.left_sums, first, _N_LANES)
            store_vector(buffers.left_weights, first, load_vector(buffers.left_weights, first, _N_LANES) + left_sums)
            if config.criterion != ENTROPY:
                float_sums = small_to_float64(left_sums) if class_weight < EXACT_FLOAT_LIMIT else to_float64(left_sums)
                left_squares = load_vector(buffers.left_terms, first, _N_LANES) + float_sums * float_sums
                store_vector(buffers.left_terms, first, left_squares)
                cross_sums = load_vector(buffers.left_cross_terms, first, _N_LANES) + float_sums * float(class_weight)
                store_vector(buffers.left_cross_terms, first, cross_sums)
