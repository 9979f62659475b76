"""The distribution of sample counts in bootstrap samples."""

import numpy as np
import pytest

from daskforest.core.dtypes import COUNT_SHIFT, ROW_MASK
from daskforest.kernels.common.bootstrap import create_bootstrap_sampler, draw_bootstrap_sample
from tests.reference import forest as reference

KEY = 5
NO_RATES = np.empty(0)


def draw_packed_samples(sampler, n_rows, first_global_row=0, rates=NO_RATES):
    labels = np.zeros(n_rows, np.uint16)
    packed_samples = np.empty(n_rows + 1, np.int64)
    n_samples = draw_bootstrap_sample(sampler, KEY, first_global_row, labels, rates, packed_samples)
    return packed_samples[:n_samples]


def draw_counts(n_draws, n_rows, first_global_row=0, rates=NO_RATES):
    packed_samples = draw_packed_samples(create_bootstrap_sampler(n_draws, n_rows), n_rows, first_global_row, rates)
    counts = np.zeros(n_rows, int)
    counts[packed_samples & ROW_MASK] = packed_samples.view(np.uint64) >> COUNT_SHIFT
    return counts


@pytest.mark.parametrize("rate", [0.05, 1, 7])
@pytest.mark.parametrize("first_global_row", [0, 2**33])
def test_sample_counts_match_the_reference_implementation(rate, first_global_row):
    expected = [reference.draw_poisson_count(KEY, first_global_row + row, rate) for row in range(2000)]
    assert draw_counts(int(2000 * rate), 2000, first_global_row).tolist() == expected


@pytest.mark.parametrize("rate", [0.1, 1, 1000])
def test_sample_counts_have_the_poisson_mean_and_variance(rate):
    counts = draw_counts(int(rate * 200_000), 200_000)
    assert counts.mean() == pytest.approx(rate, rel=0.02)
    assert counts.var() == pytest.approx(rate, rel=0.03)


@pytest.mark.parametrize("rate", [0, 1e-3, 0.7, 9, 63])
def test_weighted_sample_counts_match_the_reference_implementation(rate):
    expected = [reference.draw_poisson_count(KEY, row, rate) if rate else 0 for row in range(2000)]
    assert draw_counts(1, 2000, rates=np.full(2000, float(rate))).tolist() == expected


@pytest.mark.parametrize("rate", [65, 5e6])
def test_high_rates_do_not_saturate(rate):
    counts = draw_counts(1, 50_000, rates=np.full(50_000, float(rate)))
    assert counts.mean() == pytest.approx(rate, rel=0.002)
    assert counts.var() == pytest.approx(rate, rel=0.03)


def test_a_masked_sampler_matches_a_weighted_sampler():
    rates = np.tile([0.0, 0.0, 1.5], 3000)
    weighted_samples = draw_packed_samples(create_bootstrap_sampler(4500, 9000), 9000, rates=rates)
    masked_samples = draw_packed_samples(create_bootstrap_sampler(4500, 3000, is_masked=True), 9000, rates=rates)
    np.testing.assert_array_equal(weighted_samples, masked_samples)


def test_without_bootstrap_every_sample_count_is_one():
    assert (draw_counts(None, 5000) == 1).all()
