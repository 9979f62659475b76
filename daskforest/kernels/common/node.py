"""The summary of a node that split search uses, and the conditions under which a node may split.

`core/dtypes.py` defines *statistics* and *packed samples*.
One feature's `histogram` is flat int64[n_bins, n_statistics]: the statistics of the node's rows in each bin.
`targets` is flat int64[n_rows, n_targets], in fixed point.
"""

import math
from typing import NamedTuple

from daskforest.core.dtypes import ENTROPY, SQUARED_ERROR, Array, SplitConfig
from daskforest.core.jit import inlined, signed, unsigned
from daskforest.kernels.common.bootstrap import get_sample_count, get_sample_row
from daskforest.kernels.common.criteria import compute_x_log2_x

# A sum of squared targets needs up to 124 bits. It is stored as int64 digits, the most significant first, in a base
# that is small enough for additions to need no carry.
SQUARED_SUM_DIGITS = 4
_DIGIT_BASE = 2.0**31


class NodeSummary(NamedTuple):
    """The quantities of one node that are the same for all of its candidate splits."""

    key: int  # the source of the node's random numbers
    n_rows: int
    weight: int
    min_child_weight: int
    target_mean: int  # of the first fixed-point target, rounded down; 0 for classification
    target_sum: int  # the sum of that target after subtracting `target_mean`, or the weight of the last class
    class_term_sum: float  # the sum over the class weights x of x * x for Gini, or of x * log2(x) for entropy
    variance: float  # the mean over the targets; 0 unless `is_variance_required`
    statistics: Array
    classes: Array  # the labels that have weight in the node; empty for regression


@inlined
def summarize_node(
    key: int, n_rows: int, statistics: Array, squared_sums: Array, tree_weight: int, config: SplitConfig, classes: Array
) -> NodeSummary:
    """Return the summary of a node, which references `statistics` and `classes` without copying them.

    `squared_sums` comes from `add_squared_targets`. `classes` is uint32[n_statistics + 1] and is overwritten.
    """
    min_child_weight = signed(math.ceil(config.min_weight_fraction * tree_weight))
    if config.criterion == SQUARED_ERROR:
        mean = statistics[1] // statistics[0]
        variance = _compute_variance(statistics, squared_sums) if is_variance_required(config) else 0.0
        centered_sum = statistics[1] - mean * statistics[0]
        return NodeSummary(
            key, n_rows, statistics[0], min_child_weight, mean, centered_sum, 0.0, variance, statistics, classes[:0]
        )
    weight = n_classes = 0
    term_sum = 0.0
    for label in range(len(statistics)):
        class_weight = statistics[label]
        classes[unsigned(n_classes)] = label
        n_classes += class_weight > 0
        weight += class_weight
        term_sum += (
            compute_x_log2_x(class_weight) if config.criterion == ENTROPY else float(class_weight) * float(class_weight)
        )
    last_class_weight = statistics[len(statistics) - 1]
    return NodeSummary(
        key, n_rows, weight, min_child_weight, 0, last_class_weight, term_sum, 0.0, statistics, classes[:n_classes]
    )


@inlined
def is_variance_required(config: SplitConfig) -> bool:
    """Return whether split search reads `NodeSummary.variance`. Only the penalty on categorical splits does."""
    return config.has_categories and config.criterion == SQUARED_ERROR


@inlined
def add_squared_targets(packed_samples: Array, targets: Array, n_targets: int, squared_sums: Array) -> None:
    """Add each sample's count times its mean squared target to int64 `squared_sums[SQUARED_SUM_DIGITS]`.

    The digits are integers, so the order of the samples does not affect the result.
    """
    for i in range(len(packed_samples)):
        remainder = 0.0
        for column in range(n_targets):
            target = float(targets[get_sample_row(packed_samples[i]) * n_targets + column])
            remainder += get_sample_count(packed_samples[i]) * target * target / n_targets
        remainder /= _DIGIT_BASE * _DIGIT_BASE * _DIGIT_BASE
        for digit in range(SQUARED_SUM_DIGITS):
            squared_sums[digit] += signed(remainder)
            remainder = (remainder - signed(remainder)) * _DIGIT_BASE


@inlined
def _compute_variance(statistics: Array, squared_sums: Array) -> float:
    squared_error = 0.0
    for digit in range(SQUARED_SUM_DIGITS):
        squared_error = squared_error * _DIGIT_BASE + squared_sums[digit]
    for column in range(1, len(statistics)):
        squared_error -= float(statistics[column]) * float(statistics[column]) / statistics[0] / (len(statistics) - 1)
    return max(squared_error, 0.0) / statistics[0]


@inlined
def has_equal_targets(packed_samples: Array, row: int, targets: Array, n_targets: int) -> bool:
    """Return whether every sample has the same targets as `row`."""
    for i in range(len(packed_samples)):
        for column in range(n_targets):
            if targets[get_sample_row(packed_samples[i]) * n_targets + column] != targets[row * n_targets + column]:
                return False
    return True


@inlined
def can_split(n_rows: int, depth: int, config: SplitConfig) -> bool:
    """Return whether the limits on depth and on row counts allow a node to split."""
    return depth < config.max_depth and n_rows >= max(config.min_samples_split, 2 * config.min_samples_leaf)


@inlined
def count_candidate_features(n_rows: int, config: SplitConfig) -> int:
    """Return how many non-constant features a node evaluates. With two rows, all of them have the same score."""
    return 1 if n_rows == 2 else min(config.max_features, 1 + signed(config.features_per_row * n_rows))


@inlined
def get_bin_weight_and_sum(histogram: Array, bin_index: int, node: NodeSummary, config: SplitConfig) -> tuple[int, int]:
    """Return a bin's weight and its contribution to `node.target_sum`, from a histogram with two statistics."""
    first_statistic = histogram[unsigned(bin_index * 2)]
    second_statistic = histogram[unsigned(bin_index * 2 + 1)]
    if config.criterion == SQUARED_ERROR:
        # The sum is centered in integers, so a large offset of the targets costs no precision.
        return first_statistic, second_statistic - first_statistic * node.target_mean
    return first_statistic + second_statistic, second_statistic
