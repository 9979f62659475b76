"""The search of one numeric feature's histogram by one warp.

The warp replaces the occupied bins by their prefix sums, and then each lane scores different split positions. The
split at *position* i sends the first i + 1 bins of the scan order to the left. A *packed score* is an integer that
encodes a score and a position, so that the maximum of packed scores applies the tie-breaking rule.

`histogram` is int64[n_bins * n_statistics]. `row_counts` is int64[n_bins], and is used only if `min_samples_leaf > 1`.
"""

from daskforest.core.dtypes import ENTROPY, MISSING_BIN, SQUARED_ERROR, Array, SplitConfig
from daskforest.core.jit import inlined, signed, unsigned
from daskforest.kernels.common import criteria
from daskforest.kernels.common.node import NodeSummary, get_bin_weight_and_sum
from daskforest.kernels.common.split_search import (
    SplitCandidate,
    SplitSearchBuffers,
    compute_split_score,
    create_null_split,
    select_best_split,
)
from daskforest.kernels.cuda.warps import (
    WARP_SIZE,
    compute_warp_prefix_sum,
    get_lane_index,
    reduce_warp_max,
    shuffle_from_lane,
    synchronize_warp,
)


@inlined
def find_split_in_warp(
    feature: int,
    n_occupied: int,
    histogram: Array,
    row_counts: Array,
    node: NodeSummary,
    config: SplitConfig,
    buffers: SplitSearchBuffers,
) -> SplitCandidate:
    """Return the feature's best split in every lane. It is the one that `split_search.update_best_split` finds.

    `buffers.occupied_bins[:n_occupied]` lists the occupied bins in ascending order. Their entries in `histogram` and
    `row_counts` are overwritten by inclusive prefix sums.
    """
    for column in range(config.n_statistics):
        _compute_prefix_sums(buffers.occupied_bins[:n_occupied], histogram[column:], config.n_statistics)
    if config.min_samples_leaf > 1:
        _compute_prefix_sums(buffers.occupied_bins[:n_occupied], row_counts, 1)
    return select_best_split(
        _scan_positions, create_null_split(), feature, False, n_occupied, histogram, row_counts, node, config, buffers
    )


@inlined
def _compute_prefix_sums(bins: Array, values: Array, stride: int) -> None:
    """Replace the elements `values[bins * stride]` by their inclusive prefix sums, WARP_SIZE bins at a time."""
    carry = signed(0)
    position = get_lane_index()
    while position - get_lane_index() < len(bins):  # lanes past the end must still join the shuffles
        index = unsigned(signed(bins[unsigned(min(position, len(bins) - 1))]) * stride)
        prefix_sum = carry + compute_warp_prefix_sum(values[index] if position < len(bins) else 0)
        if position < len(bins):
            values[index] = prefix_sum
        carry = shuffle_from_lane(prefix_sum, WARP_SIZE - 1)
        position += WARP_SIZE


@inlined
def _scan_positions(
    ordered_bins: Array,
    start: int,
    stop: int,
    histogram: Array,
    row_counts: Array,
    node: NodeSummary,
    config: SplitConfig,
    buffers: SplitSearchBuffers,
) -> int:
    """Return the best packed score among the positions in `range(start, stop)` that leave both children large enough.

    This is the scan function for `select_best_split`. It writes `buffers.left_weights` at those positions.
    """
    synchronize_warp()
    best_packed_score = signed(criteria.NO_SPLIT_SCORE)
    position = start + get_lane_index()
    # The prefix sums include the missing bin, so it is subtracted if missing values go right (1, otherwise 0).
    # If the node has no missing values, this is also 1, and the bin is empty.
    missing_right = signed(ordered_bins[0] != MISSING_BIN)
    while position < stop:
        bin_index = signed(ordered_bins[unsigned(position)])
        left_weight, score = _score_split(histogram, bin_index, missing_right, node, config)
        is_allowed = min(left_weight, node.weight - left_weight) >= node.min_child_weight
        if config.min_samples_leaf > 1:
            n_left_rows = _get_left_sum(row_counts, bin_index, 0, missing_right)
            is_allowed &= min(n_left_rows, node.n_rows - n_left_rows) >= config.min_samples_leaf
        if is_allowed:
            best_packed_score = max(best_packed_score, criteria.pack_score(score, position))
        buffers.left_weights[unsigned(position)] = left_weight
        position += WARP_SIZE
    synchronize_warp()
    return reduce_warp_max(best_packed_score)


@inlined
def _get_left_sum(prefix_sums: Array, bin_start: int, column: int, missing_right: int) -> int:
    """Return one statistic of the left child. The missing bin is at the start of `prefix_sums`."""
    return prefix_sums[unsigned(bin_start + column)] - missing_right * prefix_sums[unsigned(column)]


@inlined
def _score_split(
    histogram: Array, bin_index: int, missing_right: int, node: NodeSummary, config: SplitConfig
) -> tuple[int, float]:
    """Return the left child's weight and the score of the split after `bin_index`. `histogram` holds prefix sums."""
    if criteria.has_contrast_score(config):
        left_weight, left_sum = get_bin_weight_and_sum(histogram, bin_index, node, config)
        missing_weight, missing_sum = get_bin_weight_and_sum(histogram, MISSING_BIN, node, config)
        left_weight = left_weight - missing_right * missing_weight
        left_sum = left_sum - missing_right * missing_sum
        return left_weight, compute_split_score(left_weight, left_sum, node.weight, node.target_sum)

    bin_start = bin_index * config.n_statistics
    left_weight = signed(0)
    term_sum = 0.0
    cross_term_sum = 0.0
    if config.criterion == SQUARED_ERROR:  # several targets: add their scores, each centered on the node's mean
        left_weight = _get_left_sum(histogram, bin_start, 0, missing_right)
        for column in range(1, config.n_statistics):
            mean = node.statistics[column] // node.weight
            left_sum = _get_left_sum(histogram, bin_start, column, missing_right) - mean * left_weight
            node_sum = node.statistics[column] - mean * node.weight
            term_sum += compute_split_score(left_weight, left_sum, node.weight, node_sum)
        return left_weight, term_sum

    for i in range(len(node.classes)):
        left_class_weight = _get_left_sum(histogram, bin_start, signed(node.classes[i]), missing_right)
        class_weight = node.statistics[node.classes[i]]
        left_weight += left_class_weight
        if config.criterion == ENTROPY:
            left_term = criteria.compute_x_log2_x(left_class_weight)
            term_sum += left_term + criteria.compute_x_log2_x(class_weight - left_class_weight)
        else:
            term_sum += float(left_class_weight) * float(left_class_weight)
            cross_term_sum += float(left_class_weight) * float(class_weight)
    if config.criterion == ENTROPY:
        return left_weight, criteria.compute_entropy_score(left_weight, term_sum, node.weight, node.class_term_sum)
    return left_weight, criteria.compute_gini_score(
        float(left_weight), term_sum, cross_term_sum, float(node.weight), node.class_term_sum
    )
