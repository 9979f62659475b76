"""Split scores. Each depends only on integer statistics, through one fixed sequence of IEEE operations.

A higher score is better, and `compute_impurity_decrease` converts it to scikit-learn's units. The Gini and
squared-error formulas accept both scalars and SIMD vectors.

A *packed score* is an int64 with the leading bits of a score, followed by 16 bits that hold the complement of the
split's *position* in the scan over the bins. So an integer maximum finds the best split and prefers the earlier
position, without branches and in any order. Scores whose relative difference is below 2**-36 can tie.
"""

import math

import numpy as np

from daskforest.core.dtypes import ENTROPY, GINI, SplitConfig
from daskforest.core.jit import inlined
from daskforest.kernels.common.intrinsics import bits_to_float
from daskforest.kernels.common.simd import float_to_bits

POSITION_MASK = 0xFFFF
NO_SPLIT_SCORE = -1  # below every packed score

_ROUNDING_OFFSET = 0x8000  # rounds to nearest, so that a round score ties with one that is a rounding error below it
_MAGNITUDE_MASK = 2**63 - 1  # clears the sign: only a rounding error can make a score negative
_SQRT_HALF = 0.7071067811865476
_TWO_OVER_LN_2 = 2.8853900817779268
_LN_2 = 0.6931471805599453


@inlined
def pack_score(score: float, position: int) -> int:
    """Return the packed score of a split. `position` is at most POSITION_MASK."""
    return (((float_to_bits(score) & _MAGNITUDE_MASK) + _ROUNDING_OFFSET) | POSITION_MASK) - position


@inlined
def unpack_split_position(packed_score: int) -> int:
    """Return the `position` that was passed to `pack_score`."""
    return POSITION_MASK - (packed_score & POSITION_MASK)


@inlined
def has_higher_score(packed_score: int, other_packed_score: int) -> bool:
    """Compare two packed scores without their positions, so that the split evaluated first wins a tie."""
    return (packed_score | POSITION_MASK) > (other_packed_score | POSITION_MASK)


@inlined
def unpack_score(packed_score: int) -> float:
    """Return the highest score that rounds to `packed_score`."""
    return bits_to_float((packed_score | POSITION_MASK) - _ROUNDING_OFFSET)


@inlined
def compute_contrast_score(left_weight: float, left_sum: float, right_weight: float, right_sum: float) -> float:
    """Score a split for squared error, or for Gini on two classes with the second class's weights as the sums."""
    contrast = left_sum * right_weight - right_sum * left_weight
    return contrast * contrast / (left_weight * right_weight)


@inlined
def compute_gini_score(
    left_weight: float, left_squares: float, cross_sum: float, node_weight: float, node_squares: float
) -> float:
    """Score a split for Gini on any number of classes.

    With a class's weight `l` in the left child and `n` in the node, `left_squares`, `cross_sum` and `node_squares`
    are the sums over the classes of `l * l`, `l * n` and `n * n`.
    """
    numerator = (
        node_weight * (node_weight * left_squares - 2.0 * left_weight * cross_sum)
        + left_weight * left_weight * node_squares
    )
    return numerator / (left_weight * (node_weight - left_weight))


@inlined
def compute_entropy_score(left_weight: int, child_terms: float, node_weight: int, node_terms: float) -> float:
    """Score a split for entropy.

    `child_terms` is the sum of `compute_x_log2_x` over the class weights of both children, and `node_terms` is that
    sum over the node's class weights.
    """
    child_entropy = compute_x_log2_x(left_weight) + compute_x_log2_x(node_weight - left_weight) - child_terms
    return abs(compute_x_log2_x(node_weight) - node_terms - child_entropy)


@inlined
def has_contrast_score(config: SplitConfig) -> bool:
    """Return whether `compute_contrast_score` applies: to a single target, or to Gini on two classes."""
    return config.n_statistics == 2 and config.criterion != ENTROPY


@inlined
def compute_impurity_decrease(score: float, node_weight: int, config: SplitConfig) -> float:
    """Convert a score to the node's weight times its impurity, less the same product for both children."""
    if config.criterion == ENTROPY:
        return score
    if config.criterion == GINI:
        return score / node_weight * (2.0 if config.n_statistics == 2 else 1.0)
    return score / node_weight / (config.n_statistics - 1)  # the mean over the targets


@inlined
def _compute_log2(x: float) -> float:
    mantissa, exponent = math.frexp(x)
    return compute_log2_from_frexp(mantissa, exponent)


@inlined
def compute_log2_from_frexp(mantissa: float, exponent: int) -> float:
    """Return `log2(mantissa * 2**exponent)` for a `mantissa` in [0.5, 1).

    The platform's logarithm differs between machines in the last bit. This series of atanh does not.
    """
    if mantissa < _SQRT_HALF:
        mantissa = mantissa * 2.0
        exponent = exponent - 1
    ratio = (mantissa - 1.0) / (mantissa + 1.0)
    series = 0.0
    for denominator in range(21, 0, -2):
        series = series * (ratio * ratio) + 1.0 / denominator
    return exponent + _TWO_OVER_LN_2 * ratio * series


@inlined
def compute_natural_log(x: float) -> float:
    """Return the natural logarithm of a positive `x`, with the same bits on every machine."""
    return _compute_log2(x) * _LN_2


_X_LOG2_X_TABLE = np.array([0.0] + [x * _compute_log2(x) for x in range(1, 2048)])


@inlined
def compute_x_log2_x(x: int) -> float:
    """Return `x * log2(x)` for a non-negative integer, and 0 for 0."""
    return _X_LOG2_X_TABLE[x] if x < len(_X_LOG2_X_TABLE) else x * _compute_log2(float(x))
