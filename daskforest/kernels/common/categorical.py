"""Categorical splits: order a node's categories so that the prefixes are the subsets worth evaluating.

With many categories and few rows, some subset fits the noise. Two measures counter that: each category's mean target
is shrunk toward the node's mean, and a split's score is reduced by the score that noise alone would achieve.

`categories` lists the bin indices that occur in the node. `criteria.py` defines *packed scores*, and `node.py` the
layout of a `histogram`.
"""

from daskforest.core.dtypes import BITSET_WORD_BITS, ENTROPY, SQUARED_ERROR, Array, SplitConfig
from daskforest.core.jit import inlined, signed, unsigned
from daskforest.kernels.common.criteria import (
    compute_impurity_decrease,
    pack_score,
    unpack_score,
    unpack_split_position,
)
from daskforest.kernels.common.hashing import SORT_STATISTIC_SALT, draw_uniform_bits
from daskforest.kernels.common.node import NodeSummary
from daskforest.kernels.common.simd import float_to_bits
from daskforest.kernels.common.sorting import RadixSortBuffers, sort_keys

PRIOR_ROWS = 10.0  # each category is treated as having this many more rows at the node's mean

# On noise, the best split explains on average 2 / pi of the variance among the category means. The rest is a margin.
_NOISE_FRACTION = 0.9
_MIN_RETAINED_SCORE_FRACTION = 2.0**-10  # positive, so that a penalized split is still made if there is no other
_ENTROPY_NOISE_VARIANCE = 0.7213475204444817  # 1 / (2 ln 2), by Wilks's theorem
_MIN_LARGE_BITSET_ROWS = 20
_MAX_SMALL_BITSET_BINS = 64


@inlined
def count_bitset_words(n_bins: int) -> int:
    """Return the length of a uint32 array with one bit for each of `n_bins` bin indices."""
    return (n_bins + BITSET_WORD_BITS - 1) // BITSET_WORD_BITS


@inlined
def can_split_by_subset(feature: int, node: NodeSummary, config: SplitConfig) -> bool:
    """Return whether `feature` is split by a subset of its categories instead of by a threshold.

    In a node with too little weight to order the categories, a large bitset is no better than a threshold.
    """
    has_low_weight = node.weight < _MIN_LARGE_BITSET_ROWS * config.row_weight
    has_large_bitset = config.n_bins[unsigned(feature)] > _MAX_SMALL_BITSET_BINS
    return config.is_categorical[unsigned(feature)] and not (has_large_bitset and has_low_weight)


@inlined
def order_categories_by_target(
    categories: Array,
    histogram: Array,
    random_bits: int,
    node: NodeSummary,
    config: SplitConfig,
    buffers: RadixSortBuffers,
) -> None:
    """Sort the ascending `categories` in place by their shrunk mean target or, if `config.is_random`, randomly."""
    statistic = _select_sort_statistic(node, config)
    is_regression = config.criterion == SQUARED_ERROR
    # The integer part of the mean is subtracted exactly, so that a large offset of the targets costs no precision.
    center = node.statistics[statistic] // node.weight if is_regression else 0
    node_mean = (node.statistics[statistic] - center * node.weight) / node.weight
    for i in range(len(categories)):
        offset = signed(categories[i]) * config.n_statistics
        weight = histogram[offset] if is_regression else 0
        for j in range(len(node.classes)):
            weight += histogram[offset + node.classes[j]]
        residual_sum = (histogram[offset + statistic] - center * weight) - node_mean * weight
        shrunk_mean = residual_sum / (weight + PRIOR_ROWS * config.row_weight)
        buffers.keys[0, i] = (
            draw_uniform_bits(random_bits, signed(categories[i])) if config.is_random else to_sortable_bits(shrunk_mean)
        )
    sort_categories(categories, buffers)


@inlined
def to_sortable_bits(value: float) -> int:
    """Map a float64 to 64 bits whose order as unsigned integers is the order of the floats."""
    bits = float_to_bits(value + 0.0)  # the addition turns -0.0 into 0.0
    return bits ^ (bits >> 63 | -(1 << 63))


@inlined
def sort_categories(categories: Array, buffers: RadixSortBuffers) -> None:
    """Sort the ascending `categories` in place by the high 32 bits of `buffers.keys[0]`, read as unsigned."""
    for i in range(len(categories)):
        buffers.keys[0, i] = signed(unsigned(buffers.keys[0, i]) >> unsigned(32)) << 16 | categories[i]
    sort_keys(len(categories), 16, 48, buffers)
    for i in range(len(categories)):
        categories[i] = buffers.keys[0, i] & 0xFFFF


@inlined
def _select_sort_statistic(node: NodeSummary, config: SplitConfig) -> int:
    """Return the index of the statistic to order by. Of several, it is a random target, or a class drawn by weight."""
    if config.n_statistics == 2:
        return 1
    random_bits = draw_uniform_bits(node.key, SORT_STATISTIC_SALT)
    if config.criterion == SQUARED_ERROR:
        return 1 + random_bits % (config.n_statistics - 1)
    label = 0
    remaining_weight = signed((random_bits >> 10) / 2.0**53 * node.weight)
    while remaining_weight >= node.statistics[label] and label < node.classes[len(node.classes) - 1]:
        remaining_weight -= node.statistics[label]
        label += 1
    return label


@inlined
def apply_cardinality_penalty(packed_score: int, n_categories: int, node: NodeSummary, config: SplitConfig) -> int:
    """Return `packed_score` less the score that the best subset of `n_categories` would achieve on noise."""
    if n_categories == 2 or config.is_random:  # no subset was selected by its score
        return packed_score
    class_fraction = node.statistics[_select_sort_statistic(node, config)] / node.weight
    variance = node.variance if config.criterion == SQUARED_ERROR else 2.0 * class_fraction * (1.0 - class_fraction)
    if config.criterion == ENTROPY:
        variance = _ENTROPY_NOISE_VARIANCE
    noise_decrease = _NOISE_FRACTION * (n_categories - 1) * config.row_weight * variance
    noise_score = noise_decrease / compute_impurity_decrease(1.0, node.weight, config)
    score = max(unpack_score(packed_score) - noise_score, _MIN_RETAINED_SCORE_FRACTION * unpack_score(packed_score))
    return pack_score(score, unpack_split_position(packed_score))


@inlined
def write_category_bitset(categories: Array, position: int, is_left_heavier: bool, out: Array) -> None:
    """Write to uint32 `out` the bitset of the categories that go left, which include `categories[: position + 1]`.

    A bin index that is not in `categories` goes to the child with the higher weight.
    """
    for i in range(len(out)):
        out[i] = 0xFFFF_FFFF if is_left_heavier else 0
    lighter_categories = categories[position + 1 :] if is_left_heavier else categories[: position + 1]
    for i in range(len(lighter_categories)):
        out[lighter_categories[i] // BITSET_WORD_BITS] ^= 1 << (lighter_categories[i] % BITSET_WORD_BITS)
