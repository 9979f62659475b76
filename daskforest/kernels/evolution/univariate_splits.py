"""Create splits on one feature: the best for a split sample (see `split_sample`), or a random one.

A *dipole* is a pair of rows that should go to different sides. A row is *positive* if it should go left, and
*negative* if it should go right. A `histogram` is float64[n_bins, 2]: the positive and negative weight in each bin.
"""

from typing import NamedTuple

import numpy as np

from daskforest.core.dtypes import BITSET_WORD_BITS, CATEGORICAL, MISSING_BIN, MISSING_RIGHT, PAYLOAD_SHIFT, Array
from daskforest.core.jit import inlined, noinline, signed, unsigned
from daskforest.kernels.common.categorical import count_bitset_words
from daskforest.kernels.evolution.genome import FEATURE, PAYLOAD, PAYLOAD_LENGTH, RULE, draw_integer, set_split
from daskforest.kernels.evolution.split_sample import EvolutionFeatureInfo

# A feature with more categories can separate rows by chance, so it must pass a significance test.
MAX_LOW_CARDINALITY = 16

_SIGNIFICANCE_STANDARD_DEVIATIONS = 5.0
_POSITIVE, _NEGATIVE = range(2)  # the columns of a histogram


class SplitProposalScore(NamedTuple):
    """The quality of a proposed split."""

    score: float  # higher is better; negative if there is no valid split
    is_flipped: bool  # the split sends the negative rows left, so the node's children must be swapped


@inlined
def create_invalid_score() -> SplitProposalScore:
    """Return the score that means that no split was proposed."""
    return SplitProposalScore(-1.0, False)


@inlined
def _score_split(
    left_positive: float, left_negative: float, total_positive: float, total_negative: float, use_gini: bool
) -> SplitProposalScore:
    """Score a split from the weights on its left side, by Gini impurity or else by accuracy."""
    right_positive = total_positive - left_positive
    right_negative = total_negative - left_negative
    left_margin = left_positive - left_negative
    right_margin = right_positive - right_negative
    left_weight = left_positive + left_negative
    right_weight = right_positive + right_negative
    if left_weight <= 0 or right_weight <= 0:
        return create_invalid_score()
    if use_gini:
        score = left_margin * left_margin / left_weight + right_margin * right_margin / right_weight
        return SplitProposalScore(score, False)
    return SplitProposalScore(abs(left_margin - right_margin), left_margin < right_margin)


@inlined
def accumulate_signed_weight(histogram: Array, bin_index: int, signed_weight: float) -> None:
    """Add a row's absolute weight to the histogram column of its sign."""
    histogram[unsigned(bin_index), unsigned(signed_weight < 0)] += abs(signed_weight)


@inlined
def _sum_histogram(histogram: Array) -> tuple[float, float]:
    total_positive = total_negative = 0.0
    for bin_index in range(len(histogram)):
        total_positive += histogram[bin_index, _POSITIVE]
        total_negative += histogram[bin_index, _NEGATIVE]
    return total_positive, total_negative


@noinline
def find_best_threshold(histogram: Array, use_gini: bool) -> tuple[SplitProposalScore, int]:
    """Return the score and rule of the best numeric split. Its threshold is midway between two occupied bins."""
    total_positive, total_negative = _sum_histogram(histogram)
    best = create_invalid_score()
    rule = 0
    lower_positive = lower_negative = 0.0  # the weights in the non-missing bins below `bin_index`
    previous_bin = 0  # the last occupied one of those; while it is 0, only missing values can go left
    has_missing = histogram[MISSING_BIN, _POSITIVE] + histogram[MISSING_BIN, _NEGATIVE] > 0
    for bin_index in range(1, len(histogram)):
        if histogram[bin_index, _POSITIVE] + histogram[bin_index, _NEGATIVE] == 0:
            continue
        for missing_right in range(2 if has_missing and previous_bin > 0 else 1):
            left_positive = lower_positive + (0.0 if missing_right else histogram[MISSING_BIN, _POSITIVE])
            left_negative = lower_negative + (0.0 if missing_right else histogram[MISSING_BIN, _NEGATIVE])
            candidate = _score_split(left_positive, left_negative, total_positive, total_negative, use_gini)
            if candidate.score > best.score:
                best = candidate
                threshold = (previous_bin + bin_index - 1) // 2 if previous_bin > 0 else MISSING_BIN
                rule = (threshold << PAYLOAD_SHIFT) | (MISSING_RIGHT if missing_right else 0)
        lower_positive += histogram[bin_index, _POSITIVE]
        lower_negative += histogram[bin_index, _NEGATIVE]
        previous_bin = bin_index
    return best, rule


@inlined
def _is_significant(histogram: Array, n_rows: int) -> bool:
    """Return whether the categories are few, or explain more of the variance than chance by a chi-squared test."""
    total_positive, total_negative = _sum_histogram(histogram)
    between_squares = 0.0  # the sum of squares between the categories
    n_categories = 0
    for bin_index in range(len(histogram)):
        weight = histogram[bin_index, _POSITIVE] + histogram[bin_index, _NEGATIVE]
        if weight:
            expected_positive = weight * (total_positive / (total_positive + total_negative))
            residual = histogram[bin_index, _POSITIVE] - expected_positive
            between_squares += residual * residual / weight
            n_categories += 1
    chi_squared = n_rows * between_squares * (total_positive + total_negative) / (total_positive * total_negative)
    if n_categories <= MAX_LOW_CARDINALITY:
        return True
    return chi_squared > n_categories + _SIGNIFICANCE_STANDARD_DEVIATIONS * np.sqrt(2.0 * n_categories)


@inlined
def _fit_categorical_split(histogram: Array, feature: int, use_gini: bool, out: Array) -> SplitProposalScore:
    """Send the mostly positive categories left: relative to the sample if `use_gini`, and otherwise absolutely.

    Tied categories, including those absent from the split sample, go to the side with the larger total weight.
    """
    total_positive, total_negative = _sum_histogram(histogram)
    left_positive = left_negative = 0.0
    _set_empty_categorical_split(out, feature, len(histogram))
    for bin_index in range(len(histogram)):
        positive, negative = histogram[bin_index, _POSITIVE], histogram[bin_index, _NEGATIVE]
        margin = positive * total_negative - negative * total_positive if use_gini else positive - negative
        if margin > 0 or (margin == 0 and total_positive > total_negative):
            _toggle_category(out, bin_index)
            left_positive += positive
            left_negative += negative
    return _score_split(left_positive, left_negative, total_positive, total_negative, use_gini)


@inlined
def _set_empty_categorical_split(node: Array, feature: int, n_bins: int) -> None:
    set_split(node, feature, CATEGORICAL)
    node[PAYLOAD_LENGTH] = count_bitset_words(n_bins)
    node[PAYLOAD : PAYLOAD + node[PAYLOAD_LENGTH]] = 0


@inlined
def _toggle_category(node: Array, bin_index: int) -> None:
    node[PAYLOAD + bin_index // BITSET_WORD_BITS] ^= 1 << (bin_index % BITSET_WORD_BITS)


@noinline
def fit_univariate_split(
    feature: int,
    bin_indices: Array,
    feature_info: EvolutionFeatureInfo,
    rows: Array,
    signed_weights: Array,
    use_gini: bool,
    histogram: Array,
    out: Array,
) -> SplitProposalScore:
    """Write the feature's best split for `rows` to the node `out`, and return its score.

    `bin_indices` is [n_features, n_sample_rows]. `histogram` is overwritten.
    """
    histogram = histogram[: feature_info.n_bins[feature]]
    feature_bins = bin_indices[feature]
    histogram[:] = 0.0
    for index in range(len(rows)):
        accumulate_signed_weight(histogram, signed(feature_bins[unsigned(rows[index])]), signed_weights[index])
    if feature_info.is_categorical[feature]:
        if not _is_significant(histogram, len(rows)):
            return create_invalid_score()
        return _fit_categorical_split(histogram, feature, use_gini, out)
    proposal, rule = find_best_threshold(histogram, use_gini)
    set_split(out, feature, rule)
    return proposal


@inlined
def draw_dipole_split(
    feature: int, positive_bin: int, negative_bin: int, feature_info: EvolutionFeatureInfo, rng_state: Array, out: Array
) -> SplitProposalScore:
    """Write a random split that separates the two different bins of a dipole to the node `out`."""
    n_bins = feature_info.n_bins[feature]
    if not feature_info.is_categorical[feature]:
        low_bin, high_bin = min(positive_bin, negative_bin), max(positive_bin, negative_bin)
        threshold = low_bin + draw_integer(rng_state, high_bin - low_bin)
        missing_right = draw_integer(rng_state, 2)
        if low_bin == MISSING_BIN:
            missing_right = 0
        set_split(out, feature, (threshold << PAYLOAD_SHIFT) | missing_right)
        return SplitProposalScore(0.0, positive_bin > negative_bin)
    _set_empty_categorical_split(out, feature, n_bins)
    for bin_index in range(n_bins):
        if bin_index == positive_bin or (
            bin_index != negative_bin and n_bins <= MAX_LOW_CARDINALITY and draw_integer(rng_state, 2)
        ):
            _toggle_category(out, bin_index)
    return SplitProposalScore(0.0, False)


@inlined
def perturb_univariate_split(node: Array, feature_info: EvolutionFeatureInfo, rng_state: Array) -> None:
    """Move the node's threshold by a few bins, or send one category or the missing values to the other side."""
    n_bins = feature_info.n_bins[node[FEATURE]]
    threshold = node[RULE] >> PAYLOAD_SHIFT
    if node[RULE] & CATEGORICAL:
        _toggle_category(node, draw_integer(rng_state, n_bins) if n_bins <= MAX_LOW_CARDINALITY else MISSING_BIN)
    elif threshold and draw_integer(rng_state, 8):
        max_distance = 1 + (n_bins >> (4 + draw_integer(rng_state, 8)))  # 1/16 to 1/2048 of the bins
        distance = 1 + draw_integer(rng_state, max_distance)
        sign = 2 * draw_integer(rng_state, 2) - 1
        threshold = min(max(threshold + distance * sign, 1), n_bins - 1)
        node[RULE] = (threshold << PAYLOAD_SHIFT) | (node[RULE] & MISSING_RIGHT)
    elif threshold:
        node[RULE] ^= MISSING_RIGHT
