"""Compute each row's loss, and its gradient and hessian in fixed point.

`scores` is float64[n_outputs, n_rows]. A row's *score* is the sum of its leaf values over all trees, in the model's
fixed-point unit and without the baseline. Softmax has one output for each class, followed by two *normalizers*: the
row's maximum logit and its sum of exponentials, both from the start of the boosting round.

A row's *gradient pair* is two int64 values: the gradient, and `hessian << ROW_COUNT_BITS | 1`. One vector addition
therefore accumulates the gradient, the hessian and the row count.
"""

import math
from typing import NamedTuple

import numpy as np

from daskforest.core.dtypes import Array
from daskforest.core.jit import inlined, kernel, signed, unsigned
from daskforest.kernels.common.categorical import to_sortable_bits
from daskforest.kernels.common.criteria import compute_log2_from_frexp
from daskforest.kernels.common.intrinsics import bits_to_float
from daskforest.kernels.common.simd import float_to_bits

SQUARED_ERROR_LOSS, ABSOLUTE_ERROR_LOSS, LOGISTIC_LOSS, SOFTMAX_LOSS = range(4)

# The bits of a gradient pair that hold a shard's row count and its hessian sum.
ROW_COUNT_BITS = 20
HESSIAN_BITS = 43
MAX_SHARD_ROWS = 2 ** (ROW_COUNT_BITS - 1)
RADIX_DIGIT_BITS = 8  # the bits of a median residual that one pass of radix selection determines

_MAX_GRADIENT = 2.0**62
_MANTISSA_BITS = 52
_MANTISSA_MASK = (1 << _MANTISSA_BITS) - 1
_EXPONENT_BIAS = 1023
_FREXP_BIAS = _EXPONENT_BIAS - 1  # the biased exponent of a fraction in [0.5, 1)
_LN2 = 0.6931471805599453
_LN2_HIGH, _LN2_LOW = 0.6931471803691238, 1.9082149292705877e-10  # ln 2 as a sum, for an exact range reduction
_ROUNDING_OFFSET = 1.5 * 2.0**52  # adding it rounds a float to an integer, which is then in the low mantissa bits
_MIN_EXP_ARGUMENT = -700.0  # keeps the result a normal float
_EXP_COEFFICIENTS = tuple(1 / math.factorial(power) for power in range(12))


class BoostingLossConfig(NamedTuple):
    """A loss function and the scales of its fixed-point values."""

    loss_type: int
    baseline: Array  # float64[n_outputs]: the initial prediction, in score units
    score_unit: float  # converts a score to a logit
    gradient_scale: float  # converts a weighted gradient to fixed point
    hessian_scale: float  # converts a weighted hessian to fixed point


class BoostingTargets(NamedTuple):
    """The targets and sample weights of a shard's rows."""

    targets: Array  # float64[n_rows]: the regression target in score units, or the class index
    weights: Array  # float64[n_rows] with integer values; empty if all are 1


@inlined
def _evaluate_exp_cubic(x: float, first_term: int) -> float:
    """Evaluate a cubic with four Taylor coefficients of exp.

    This is Estrin's scheme: the processor overlaps short dependency chains, unlike the long one of Horner's rule.
    """
    low_terms = _EXP_COEFFICIENTS[first_term] + x * _EXP_COEFFICIENTS[first_term + 1]
    return low_terms + x * x * (_EXP_COEFFICIENTS[first_term + 2] + x * _EXP_COEFFICIENTS[first_term + 3])


@inlined
def _compute_exp(x: float) -> float:
    """Return exp(x) for x <= 0. Unlike the C library's, it rounds equally on all platforms and is vectorizable."""
    x = max(x, _MIN_EXP_ARGUMENT)
    offset_exponent = x * (1 / _LN2) + _ROUNDING_OFFSET
    exponent = offset_exponent - _ROUNDING_OFFSET
    remainder = x - exponent * _LN2_HIGH - exponent * _LN2_LOW
    fourth_power = (remainder * remainder) * (remainder * remainder)
    series = _evaluate_exp_cubic(remainder, 0) + fourth_power * (
        _evaluate_exp_cubic(remainder, 4) + fourth_power * _evaluate_exp_cubic(remainder, 8)
    )
    power_of_two = bits_to_float((float_to_bits(offset_exponent) + _EXPONENT_BIAS) << _MANTISSA_BITS)
    return series * power_of_two


@inlined
def _compute_log(x: float) -> float:
    """Return ln(x) for a positive normal float."""
    bits = float_to_bits(x)
    fraction = bits_to_float((bits & _MANTISSA_MASK) | (_FREXP_BIAS << _MANTISSA_BITS))
    exponent = (bits >> _MANTISSA_BITS) - _FREXP_BIAS
    return _LN2 * compute_log2_from_frexp(fraction, exponent)


@kernel
def compute_logarithms(values: Array, out: Array) -> None:
    """Write the natural logarithms of the positive `values` to `out`, with equal rounding on all platforms."""
    for index in range(len(values)):
        out[index] = _compute_log(values[index])


@inlined
def _get_weight(target_data: BoostingTargets, row: int) -> float:
    return target_data.weights[row] if len(target_data.weights) else 1.0


@inlined
def _write_pair(
    loss: BoostingLossConfig, target_data: BoostingTargets, row: int, gradient: float, hessian: float, out: Array
) -> None:
    """Weight the row's gradient and hessian, and write them to `out` as a gradient pair."""
    weight = _get_weight(target_data, row)
    scaled_gradient = min(max(gradient * weight * loss.gradient_scale, -_MAX_GRADIENT), _MAX_GRADIENT)
    out[unsigned(2 * row)] = signed(np.rint(scaled_gradient))
    out[unsigned(2 * row + 1)] = (signed(np.ceil(hessian * weight * loss.hessian_scale)) << ROW_COUNT_BITS) | 1


@kernel
def compute_gradient_pairs(
    loss: BoostingLossConfig, target_data: BoostingTargets, scores: Array, output: int, out: Array
) -> None:
    """Write each row's gradient pair for `output` to `out`, int64[2 * n_rows]. Softmax reads the normalizers."""
    output_scores = scores[output]
    baseline = loss.baseline[output]
    targets = target_data.targets
    if loss.loss_type == SQUARED_ERROR_LOSS:
        for row in range(len(output_scores)):
            _write_pair(loss, target_data, row, output_scores[row] + baseline - targets[row], 1.0, out)
    elif loss.loss_type == ABSOLUTE_ERROR_LOSS:
        for row in range(len(output_scores)):
            error = output_scores[row] + baseline - targets[row]
            error_sign = 1.0 * (error > 0) - (error < 0)
            _write_pair(loss, target_data, row, error_sign, 1.0, out)
    elif loss.loss_type == LOGISTIC_LOSS:
        for row in range(len(output_scores)):
            logit = (output_scores[row] + baseline) * loss.score_unit
            odds = _compute_exp(-abs(logit))  # of the less probable class
            max_probability = 1.0 / (1.0 + odds)
            probability = max_probability if logit > 0 else odds * max_probability
            gradient = probability - targets[row]
            _write_pair(loss, target_data, row, gradient, odds * max_probability * max_probability, out)
    else:
        max_logits, exp_sums = scores[len(scores) - 2], scores[len(scores) - 1]
        for row in range(len(output_scores)):
            logit = (output_scores[row] + baseline) * loss.score_unit
            probability = _compute_exp(logit - max_logits[row]) / exp_sums[row]
            gradient = probability - (targets[row] == output)
            _write_pair(loss, target_data, row, gradient, probability * (1.0 - probability), out)


@kernel
def compute_softmax_normalizers(loss: BoostingLossConfig, scores: Array) -> None:
    """Overwrite `scores[-2]` with each row's maximum logit, and `scores[-1]` with its sum of exp(logit - maximum)."""
    max_logits, exp_sums = scores[len(scores) - 2], scores[len(scores) - 1]
    for row in range(len(exp_sums)):
        max_logits[row] = -np.inf
        exp_sums[row] = 0.0
    for output in range(len(loss.baseline)):
        output_scores = scores[output]
        baseline = loss.baseline[output]
        for row in range(len(output_scores)):
            max_logits[row] = max(max_logits[row], (output_scores[row] + baseline) * loss.score_unit)
    for output in range(len(loss.baseline)):
        output_scores = scores[output]
        baseline = loss.baseline[output]
        for row in range(len(output_scores)):
            exp_sums[row] += _compute_exp((output_scores[row] + baseline) * loss.score_unit - max_logits[row])


@kernel
def compute_weighted_losses(loss: BoostingLossConfig, target_data: BoostingTargets, scores: Array, out: Array) -> None:
    """Write each row's weight times its loss to `out`, float64[n_rows].

    Regression losses are computed in score units. Softmax reads the normalizers.
    """
    output_scores = scores[0]
    baseline = loss.baseline[0]
    targets = target_data.targets
    if loss.loss_type == LOGISTIC_LOSS:
        for row in range(len(out)):
            wrong_class_logit = (output_scores[row] + baseline) * loss.score_unit * (1.0 - 2.0 * targets[row])
            out[row] = _get_weight(target_data, row) * (
                max(wrong_class_logit, 0.0) + _compute_log(1.0 + _compute_exp(-abs(wrong_class_logit)))
            )
    elif loss.loss_type == SOFTMAX_LOSS:
        max_logits, exp_sums = scores[len(scores) - 2], scores[len(scores) - 1]
        for row in range(len(out)):
            out[row] = max_logits[row] + _compute_log(exp_sums[row])
        for row in range(len(out)):
            label = unsigned(targets[row])
            weight = _get_weight(target_data, row)
            out[row] = weight * (out[row] - (scores[label, row] + loss.baseline[label]) * loss.score_unit)
    else:
        for row in range(len(out)):
            error = abs(output_scores[row] + baseline - targets[row])
            weight = _get_weight(target_data, row)
            out[row] = weight * (error if loss.loss_type == ABSOLUTE_ERROR_LOSS else 0.5 * error * error)


@kernel
def build_residual_radix_histogram(
    loss: BoostingLossConfig,
    target_data: BoostingTargets,
    scores: Array,
    rows: Array,
    n_prefix_bits: int,
    prefix: int,
    out: Array,
) -> None:
    """Run one pass of the radix selection that finds the weighted median residual of `rows`.

    Residuals are compared by their sortable bits. Each row whose leading `n_prefix_bits` equal `prefix` adds its
    weight to `out`, int64[2**RADIX_DIGIT_BITS], at the index of its next digit.
    """
    shift = unsigned(64 - n_prefix_bits - RADIX_DIGIT_BITS)
    for index in range(len(rows)):
        row = rows[index]
        residual = target_data.targets[row] - (scores[0, row] + loss.baseline[0])
        leading_bits = signed(unsigned(to_sortable_bits(residual)) >> shift)
        digit = leading_bits & (len(out) - 1)
        has_prefix = (leading_bits >> RADIX_DIGIT_BITS) == prefix
        out[digit] += signed(_get_weight(target_data, row)) * has_prefix  # a product avoids an unpredictable branch
