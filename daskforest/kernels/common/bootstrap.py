"""Bootstrap sampling, and the packing of sampled rows into integers.

A row's *sample count* is a Poisson variate that is computed from the bootstrap sample's key and the row's *global*
index, which is its index in the whole table. So a bootstrap sample can be drawn again and is never stored.

`rates` is float64[n_rows], or empty for unweighted rows. A row's rate is its expected sample count or, without a
bootstrap, the count itself. `core/dtypes.py` defines *packed samples*.
"""

import math
from decimal import Decimal, localcontext
from typing import NamedTuple

import numpy as np

from daskforest.core.dtypes import COUNT_SHIFT, LABEL_MASK, LABEL_SHIFT, ROW_MASK, Array
from daskforest.core.jit import inlined, kernel, signed, unsigned
from daskforest.kernels.common.hashing import draw_uniform_bits

_MAX_RANDOM_BITS = 2**63 - 1  # the highest result of `draw_uniform_bits`
_GUIDE_BITS = 10
_GUIDE_SHIFT = 63 - _GUIDE_BITS
_MAX_EXACT_RATE = 64.0
_BATCH_ROWS = 256


class BootstrapSampler(NamedTuple):
    """The distribution of the sample counts.

    Unweighted rows share one tabulated inverse distribution function: a row's count is the number of `cdf_thresholds`
    below its 63 random bits. Weighted rows are drawn from their individual rates.
    """

    is_random: bool  # False without a bootstrap
    is_masked: bool  # every weight is 0 or 1, so rows are drawn as if unweighted and `rates` only masks them
    cdf_thresholds: Array  # int64, ascending, ending in _MAX_RANDOM_BITS
    guide_table: Array  # uint16: the lowest count for each value of the top _GUIDE_BITS random bits


def create_bootstrap_sampler(n_draws: int | None, n_rows: int, is_masked: bool = False) -> BootstrapSampler:
    """Tabulate the counts for `n_draws` expected draws from `n_rows` rows. If `n_draws` is None, every count is 1."""
    thresholds = [-1] if n_draws is None else _compute_poisson_thresholds(n_draws, n_rows)
    cdf_thresholds = np.array([*thresholds, _MAX_RANDOM_BITS], np.int64)
    interval_starts = np.arange(1 << _GUIDE_BITS, dtype=np.int64) << _GUIDE_SHIFT
    guide_table = np.searchsorted(cdf_thresholds, interval_starts).astype(np.uint16)
    return BootstrapSampler(n_draws is not None, is_masked, cdf_thresholds, guide_table)


def _compute_poisson_thresholds(n_draws: int, n_rows: int) -> list[int]:
    """Return the Poisson distribution function for the rate `n_draws / n_rows`, scaled to 63 bits."""
    with localcontext(prec=50):  # decimal arithmetic is identical on every platform, unlike `math.exp`
        rate = Decimal(n_draws) / n_rows
        probability = (-rate).exp()
        cumulative_probability = probability
        thresholds: list[int] = []
        while (threshold := int(cumulative_probability * 2**63) - 1) < _MAX_RANDOM_BITS - 1:
            thresholds.append(threshold)
            probability *= rate / len(thresholds)
            cumulative_probability += probability
    return thresholds


@inlined
def pack_sample(count: int, label: int, row: int) -> int:
    """Pack a row's sample count, class label and index into an int64. None is checked for overflow."""
    return count << COUNT_SHIFT | signed(label) << LABEL_SHIFT | row


@inlined
def get_sample_row(packed_sample: int) -> int:
    """Return the row's index in the block or view that the sample belongs to."""
    return packed_sample & ROW_MASK


@inlined
def get_sample_label(packed_sample: int) -> int:
    """Return the row's class index, which is 0 for regression."""
    return (packed_sample >> LABEL_SHIFT) & LABEL_MASK


@inlined
def get_sample_count(packed_sample: int) -> int:
    """Return the row's sample count. The shift is unsigned because the count includes the sign bit."""
    return signed(unsigned(packed_sample) >> unsigned(COUNT_SHIFT))


@inlined
def _look_up_count(sampler: BootstrapSampler, random_bits: int) -> int:
    count = signed(sampler.guide_table[unsigned(random_bits >> _GUIDE_SHIFT)])
    while random_bits > sampler.cdf_thresholds[unsigned(count)]:
        count += 1
    return count


@inlined
def _compute_poisson_count(rate: float, random_bits: int) -> int:
    """Invert the Poisson distribution function or, for a high `rate`, use the normal approximation."""
    if rate > _MAX_EXACT_RATE:
        uniform_sum = 0.0  # the sum of 12 uniform variates has mean 6 and variance 1
        for index in range(12):
            uniform_sum += draw_uniform_bits(random_bits, index) / 2.0**63
        return signed(rate + (uniform_sum - 6.0) * math.sqrt(rate) + 0.5)
    # `math.exp` differs between platforms, so exp(-rate) is the Taylor series of exp(-rate / 256), squared 8 times.
    x = rate / 256.0
    probability = 1.0 - x * (1.0 - x * (1 / 2 - x * (1 / 6 - x * (1 / 24 - x * (1 / 120 - x / 720)))))
    for _ in range(8):
        probability *= probability
    count = 0
    remaining = random_bits / 2.0**63 - probability
    while remaining >= 0.0 and (count < rate or probability > 1e-15):
        count += 1
        probability *= rate / count
        remaining -= probability
    return count if rate > 0.0 else 0


@inlined
def draw_sample_count(sampler: BootstrapSampler, key: int, first_global_row: int, rates: Array, row: int) -> int:
    """Return the sample count of the row with the rate `rates[row]` and the global index `first_global_row + row`."""
    random_bits = draw_uniform_bits(key, first_global_row + row)
    if len(rates) == 0:
        return _look_up_count(sampler, random_bits)
    if sampler.is_masked:
        return _look_up_count(sampler, random_bits) * (rates[unsigned(row)] > 0.0)
    if sampler.is_random:
        return _compute_poisson_count(rates[unsigned(row)], random_bits)
    return signed(rates[unsigned(row)])


@kernel
def draw_sample_counts(sampler: BootstrapSampler, key: int, global_rows: Array, rates: Array, out: Array) -> None:
    """Write to `out[i]` the sample count of the row with the global index `global_rows[i]` and the rate `rates[i]`."""
    for index in range(len(global_rows)):
        out[index] = draw_sample_count(sampler, key, global_rows[index] - index, rates, index)


@kernel
def is_bootstrap_sample_empty(sampler: BootstrapSampler, key: int, n_rows: int) -> bool:
    """Return whether all `n_rows` rows of an unweighted table have the sample count 0."""
    row = 0
    while row < n_rows and _look_up_count(sampler, draw_uniform_bits(key, row)) == 0:
        row += 1
    return row == n_rows


@kernel
def draw_bootstrap_sample(
    sampler: BootstrapSampler, key: int, first_global_row: int, labels: Array, rates: Array, packed_samples: Array
) -> int:
    """Write a packed sample for each row with a positive count, in row order, and return their number.

    `labels` is uint16[n_rows], all zero for regression. `packed_samples` needs an entry for every row.
    """
    n_samples = 0
    has_rates = len(rates) > 0 and not sampler.is_masked
    for start in range(0, len(labels), _BATCH_ROWS):
        batch_labels = labels[start : start + _BATCH_ROWS]
        # `batch` holds the rows' counts, then their packed samples, and is finally compacted in place.
        batch = packed_samples[n_samples : n_samples + len(batch_labels)]
        if has_rates or not _draw_low_counts(sampler.cdf_thresholds, key, first_global_row + start, batch):
            for row in range(len(batch_labels)):
                batch[row] = draw_sample_count(sampler, key, first_global_row, rates, start + row)
        for row in range(len(batch_labels) if sampler.is_masked else 0):
            batch[row] *= rates[unsigned(start + row)] > 0.0
        for row in range(len(batch_labels)):
            batch[row] = pack_sample(batch[row], batch_labels[row], start + row)
        for row in range(len(batch_labels)):
            packed_sample = batch[row]
            packed_samples[unsigned(n_samples)] = packed_sample
            n_samples += get_sample_count(packed_sample) > 0
    return n_samples


@inlined
def _draw_low_counts(thresholds: Array, key: int, first_global_row: int, out: Array) -> bool:
    """Write the counts of unweighted rows, in a loop that the compiler vectorizes.

    Only the first 8 thresholds are compared. Return False, leaving `out` invalid, if a count is 8 or more.
    """
    last = len(thresholds) - 1
    lower = (thresholds[0], thresholds[min(1, last)], thresholds[min(2, last)], thresholds[min(3, last)])
    upper = (thresholds[min(4, last)], thresholds[min(5, last)], thresholds[min(6, last)], thresholds[min(7, last)])
    count_bits_union = 0
    for row in range(len(out)):
        random_bits = draw_uniform_bits(key, first_global_row + row)
        count = 0
        for index in range(4):
            count += signed(random_bits > lower[index]) + signed(random_bits > upper[index])
        count_bits_union |= count
        out[row] = count
    return count_bits_union < 8
