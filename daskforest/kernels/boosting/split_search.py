"""Find a node's best split from its gradient histogram (see `histogram`).

The *occupied* bins of a feature are those with rows in the node. They are scanned in ascending order or, for a
categorical feature, in the order of their smoothed mean gradients. Split *position* i sends the first i + 1 left.

A *packed score* is one integer that orders splits by score and then by lower position (see `common.criteria`). Among
equal scores the lowest feature wins, then missing values on the left, then the lowest threshold.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from daskforest.core.dtypes import BITSET_WORD_BITS, CATEGORICAL, MISSING_BIN, Array
from daskforest.core.jit import inlined, signed, unsigned
from daskforest.kernels.boosting.histogram import GRADIENT_SUMS, HESSIAN_SUMS, N_HISTOGRAM_STATISTICS, ROW_COUNTS
from daskforest.kernels.common.categorical import (
    PRIOR_ROWS,
    count_bitset_words,
    sort_categories,
    to_sortable_bits,
    write_category_bitset,
)
from daskforest.kernels.common.criteria import (
    NO_SPLIT_SCORE,
    compute_contrast_score,
    has_higher_score,
    pack_score,
    unpack_score,
    unpack_split_position,
)
from daskforest.kernels.common.hashing import FEATURE_ORDER_SALT, draw_uniform_bits, mix_key
from daskforest.kernels.common.simd import Vector, create_lane_indices, load_vector, reduce_max, to_float64, where
from daskforest.kernels.common.sorting import RadixSortBuffers, allocate_sort_buffers
from daskforest.kernels.common.split_search import compute_midpoint_bin, encode_numeric_rule

_N_LANES = 8
# On pure noise, the best categorical split explains on average 2 / pi of the variance among the category means.
_NOISE_VARIANCE_FRACTION = 0.64
_MIN_RELATIVE_GAIN = 2.0**-60  # relative to the node's score; a smaller gain is rounding error


class BoostingSplitConfig(NamedTuple):
    """The histogram layout and the constraints on a tree. Hessian values are in fixed point."""

    bin_offsets: Array  # int64[n_features + 1]: the position of each feature's first bin in a histogram
    is_categorical: Array  # bool[n_features]
    n_candidate_features: int  # sampled for each node
    min_leaf_rows: int
    min_leaf_hessian: int
    l2_regularization: float  # in hessian units
    max_depth: int
    max_leaves: int
    is_best_first: bool  # False if the number of leaves is unlimited


class GradientStatistics(NamedTuple):
    """Fixed-point sums over a set of rows."""

    gradient: int
    hessian: int
    n_rows: int


class BoostingSplitWorkspace(NamedTuple):
    """One thread's buffers for searching a feature."""

    all_bin_indices: Array  # uint32[max_n_bins]: 0, 1, 2, ...
    occupied_bin_indices: Array  # uint32: the feature's occupied bins, in scan order
    cumulative_statistics: Array  # int64[3, n]: the histogram's running sums up to and including each of those bins
    sort_workspace: RadixSortBuffers


def create_boosting_split_workspace(max_n_bins: int) -> BoostingSplitWorkspace:
    """Allocate a workspace for features of up to `max_n_bins` bins, padded so that vector loads stay in bounds."""
    padded_size = max_n_bins + _N_LANES
    return BoostingSplitWorkspace(
        all_bin_indices=np.arange(max_n_bins, dtype=np.uint32),
        occupied_bin_indices=np.zeros(padded_size, np.uint32),
        cumulative_statistics=np.ones((N_HISTOGRAM_STATISTICS, padded_size), np.int64),
        sort_workspace=allocate_sort_buffers(max_n_bins),
    )


class BoostingSplitInfo(NamedTuple):
    """A candidate split of a node."""

    packed_score: int  # NO_SPLIT_SCORE if there is no split
    feature: int
    rule: int  # a categorical rule has no payload: its bitset is in the `best_bitset` passed to the search
    left_statistics: GradientStatistics


@inlined
def create_empty_split(node: GradientStatistics) -> BoostingSplitInfo:
    """Return the placeholder that any valid split improves on."""
    return BoostingSplitInfo(signed(NO_SPLIT_SCORE), signed(0), signed(0), node)


@inlined
def find_split(
    histogram: Array,
    node: GradientStatistics,
    key: int,
    noise_gain: float,
    config: BoostingSplitConfig,
    workspace: BoostingSplitWorkspace,
    best_bitset: Array,
) -> BoostingSplitInfo:
    """Return the best split among the node's candidate features, which `key` samples from the non-constant ones.

    `noise_gain` is the expected gain of one degree of freedom on pure noise, and scales the penalty of categorical
    splits. If the result is categorical, `best_bitset` holds the bins that go left.
    """
    best = create_empty_split(node)
    bin_offsets = config.bin_offsets
    n_features = len(bin_offsets) - 1
    needed_count = config.n_candidate_features
    is_sampling = needed_count < n_features
    varying_count = 0
    if is_sampling:
        for feature in range(n_features):
            row_counts = histogram[ROW_COUNTS, bin_offsets[feature] : bin_offsets[feature + 1]]
            varying_count += _is_feature_varying(row_counts, node.n_rows)
    for feature in range(n_features):
        if is_sampling:
            row_counts = histogram[ROW_COUNTS, bin_offsets[feature] : bin_offsets[feature + 1]]
            if not _is_feature_varying(row_counts, node.n_rows):
                continue
            varying_count -= 1
            if not is_feature_sampled(key, feature, needed_count, varying_count + 1):
                continue
            needed_count -= 1
        best = improve_split(best, feature, histogram, node, noise_gain, config, workspace, best_bitset)[0]
    return best


@inlined
def is_feature_sampled(key: int, feature: int, needed_count: int, varying_count: int) -> bool:
    """Run one step of selection sampling, which still needs `needed_count` of `varying_count` remaining features."""
    return draw_uniform_bits(mix_key(key, FEATURE_ORDER_SALT), feature) % varying_count < needed_count


@inlined
def compute_gain(split: BoostingSplitInfo, node: GradientStatistics, config: BoostingSplitConfig) -> float:
    """Convert the split's score to the decrease in loss. A node is split only if that is positive."""
    if split.packed_score == NO_SPLIT_SCORE:
        return 0.0
    l2 = config.l2_regularization
    node_score = float(node.gradient) * float(node.gradient) / (node.hessian + l2)
    gain = (unpack_score(split.packed_score) - node_score * l2) / (node.hessian + 2 * l2)
    return gain - _MIN_RELATIVE_GAIN * (node_score + 1.0)


@inlined
def improve_split(
    best: BoostingSplitInfo,
    feature: int,
    histogram: Array,
    node: GradientStatistics,
    noise_gain: float,
    config: BoostingSplitConfig,
    workspace: BoostingSplitWorkspace,
    best_bitset: Array,
) -> tuple[BoostingSplitInfo, bool]:
    """Return the better of `best` and the feature's best split, and whether the feature varies in the node."""
    start, stop = config.bin_offsets[feature], config.bin_offsets[feature + 1]
    n_bins = stop - start
    occupied_bins = workspace.occupied_bin_indices
    cumulative = workspace.cumulative_statistics
    n_occupied = _accumulate_bins(histogram, start, workspace.all_bin_indices[:n_bins], occupied_bins, cumulative)
    if n_occupied < 2:
        return best, False
    if not config.is_categorical[feature]:
        return improve_numeric_split(_find_best_score, best, feature, n_occupied, node, config, workspace), True

    categories = occupied_bins[:n_occupied]
    _sort_categories_by_gradient(histogram, start, node, categories, workspace.sort_workspace)
    _accumulate_bins(histogram, start, categories, occupied_bins, cumulative)
    excluded = GradientStatistics(0, 0, 0)
    packed_score = _find_best_score(cumulative, 0, n_occupied - 1, excluded, node, config)
    if n_occupied > 2 and packed_score != NO_SPLIT_SCORE:
        expected_noise_gain = _NOISE_VARIANCE_FRACTION * (n_occupied - 1) * noise_gain
        penalty = expected_noise_gain * (node.hessian + 2 * config.l2_regularization)
        packed_score = pack_score(max(unpack_score(packed_score) - penalty, 0.0), unpack_split_position(packed_score))
    if not has_higher_score(packed_score, best.packed_score):
        return best, True

    position = unpack_split_position(packed_score)
    left = _get_left_statistics(cumulative, position, excluded)
    bitset = best_bitset[: count_bitset_words(n_bins)]
    write_category_bitset(categories, position, 2 * left.n_rows >= node.n_rows, bitset)
    if histogram[ROW_COUNTS, stop - 1] == 0:  # the last bin stands for unseen categories
        _route_like_missing(n_bins - 1, bitset)
    return BoostingSplitInfo(packed_score, feature, signed(CATEGORICAL), left), True


@inlined
def _route_like_missing(unseen_bin: int, bitset: Array) -> None:
    """Send the categories that training did not see to the side of the missing values, as scikit-learn does."""
    word_index, bit = unseen_bin // BITSET_WORD_BITS, unseen_bin % BITSET_WORD_BITS
    missing_goes_left = (bitset[MISSING_BIN // BITSET_WORD_BITS] >> (MISSING_BIN % BITSET_WORD_BITS)) & 1
    bitset[word_index] = (bitset[word_index] & ~(1 << bit)) | (missing_goes_left << bit)


@inlined
def improve_numeric_split(
    find_best_score: Callable[..., int],
    best: BoostingSplitInfo,
    feature: int,
    n_occupied: int,
    node: GradientStatistics,
    config: BoostingSplitConfig,
    workspace: BoostingSplitWorkspace,
) -> BoostingSplitInfo:
    """Return the better of `best` and the best threshold for the cumulative statistics in `workspace`.

    `find_best_score` has the signature of `_find_best_score`, so that a GPU can pass one that uses a whole warp.
    """
    occupied_bins = workspace.occupied_bin_indices
    cumulative = workspace.cumulative_statistics
    has_missing = occupied_bins[0] == MISSING_BIN
    # The missing bin is first, so it goes left. A second scan excludes it from the left side.
    for n_excluded_bins in range(2 if has_missing else 1):
        excluded = GradientStatistics(
            n_excluded_bins * cumulative[GRADIENT_SUMS, 0],
            n_excluded_bins * cumulative[HESSIAN_SUMS, 0],
            n_excluded_bins * cumulative[ROW_COUNTS, 0],
        )
        packed_score = find_best_score(cumulative, n_excluded_bins, n_occupied - 1, excluded, node, config)
        if has_higher_score(packed_score, best.packed_score):
            position = unpack_split_position(packed_score)
            left = _get_left_statistics(cumulative, position, excluded)
            threshold = compute_midpoint_bin(signed(occupied_bins[position]), signed(occupied_bins[position + 1]))
            # If the node has no missing values, they follow the larger child at prediction time.
            missing_goes_left = not n_excluded_bins if has_missing else 2 * left.n_rows >= node.n_rows
            best = BoostingSplitInfo(packed_score, feature, encode_numeric_rule(threshold, missing_goes_left), left)
    return best


@inlined
def _get_left_statistics(cumulative: Array, position: int, excluded: GradientStatistics) -> GradientStatistics:
    return GradientStatistics(
        cumulative[GRADIENT_SUMS, position] - excluded.gradient,
        cumulative[HESSIAN_SUMS, position] - excluded.hessian,
        cumulative[ROW_COUNTS, position] - excluded.n_rows,
    )


@inlined
def _is_feature_varying(row_counts: Array, n_rows: int) -> bool:
    """Return whether the node's `n_rows` rows occupy more than one of the feature's bins."""
    for bin_index in range(len(row_counts)):
        if row_counts[bin_index]:
            return row_counts[bin_index] != n_rows
    return False


@inlined
def _sort_categories_by_gradient(
    histogram: Array, bin_offset: int, node: GradientStatistics, categories: Array, sort_workspace: RadixSortBuffers
) -> None:
    """Sort `categories` in place by gradient / hessian, shrunk toward the node's ratio by PRIOR_ROWS average rows."""
    node_ratio = node.gradient / max(node.hessian, 1)
    prior_hessian = PRIOR_ROWS * max(node.hessian, 1) / node.n_rows
    for index in range(len(categories)):
        gradient = histogram[GRADIENT_SUMS, bin_offset + categories[index]]
        hessian = histogram[HESSIAN_SUMS, bin_offset + categories[index]]
        sort_workspace.keys[0, index] = to_sortable_bits((gradient - node_ratio * hessian) / (hessian + prior_hessian))
    sort_categories(categories, sort_workspace)


@inlined
def _accumulate_bins(
    histogram: Array, bin_offset: int, bin_indices: Array, occupied_bins: Array, cumulative: Array
) -> int:
    """Write the occupied `bin_indices` to `occupied_bins` and their running sums to `cumulative`; return the count."""
    gradients = histogram[GRADIENT_SUMS, bin_offset:]
    hessians = histogram[HESSIAN_SUMS, bin_offset:]
    row_counts = histogram[ROW_COUNTS, bin_offset:]
    gradient = hessian = n_rows = n_occupied = 0
    for index in range(len(bin_indices)):  # without a branch: the next bin overwrites the entry of an empty one
        bin_index = bin_indices[index]
        position = unsigned(n_occupied)
        row_count = row_counts[bin_index]
        gradient += gradients[bin_index]
        hessian += hessians[bin_index]
        n_rows += row_count
        occupied_bins[position] = bin_index
        cumulative[GRADIENT_SUMS, position] = gradient
        cumulative[HESSIAN_SUMS, position] = hessian
        cumulative[ROW_COUNTS, position] = n_rows
        n_occupied += row_count != 0
    return n_occupied


@inlined
def _find_best_score(
    cumulative: Array,
    start: int,
    stop: int,
    excluded: GradientStatistics,
    node: GradientStatistics,
    config: BoostingSplitConfig,
) -> int:
    """Return the highest packed score of the positions in `range(start, stop)`, with `excluded` moved to the right."""
    best_scores = create_lane_indices(np.int64, _N_LANES) | NO_SPLIT_SCORE
    for first_position in range(start, stop, _N_LANES):
        positions = create_lane_indices(np.int64, _N_LANES) + first_position
        gradients = load_vector(cumulative[GRADIENT_SUMS], first_position, _N_LANES) - excluded.gradient
        hessians = load_vector(cumulative[HESSIAN_SUMS], first_position, _N_LANES) - excluded.hessian
        row_counts = load_vector(cumulative[ROW_COUNTS], first_position, _N_LANES) - excluded.n_rows
        packed_scores, is_allowed = score_splits(gradients, hessians, row_counts, positions, node, config)
        is_better = (positions < stop) & is_allowed & (packed_scores > best_scores)
        best_scores = where(is_better, packed_scores, best_scores)
    return reduce_max(best_scores)


@inlined
def score_splits(
    gradients: Vector,
    hessians: Vector,
    row_counts: Vector,
    positions: Vector,
    node: GradientStatistics,
    config: BoostingSplitConfig,
) -> tuple[Vector, Vector]:
    """Return the packed scores of the splits with these left-side sums, and whether each meets the leaf minimums.

    Scalar arguments give scalar results. Within a node, the contrast score orders splits as their gains do, and it
    avoids the cancellation of large terms in the gain formula.
    """
    right_hessians = node.hessian - hessians
    left_weights = to_float64(hessians) + config.l2_regularization
    right_weights = to_float64(right_hessians) + config.l2_regularization
    scores = compute_contrast_score(
        left_weights, to_float64(gradients), right_weights, to_float64(node.gradient - gradients)
    )
    has_min_rows = (row_counts >= config.min_leaf_rows) & (node.n_rows - row_counts >= config.min_leaf_rows)
    has_min_hessian = (hessians >= config.min_leaf_hessian) & (right_hessians >= config.min_leaf_hessian)
    return pack_score(scores, positions), has_min_rows & has_min_hessian
