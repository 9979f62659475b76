"""Metrics as functions of the weighted means of values that each row contributes.

Permutation importance changes the predictions of only some rows, and corrects the means by the differences of their
values. It therefore needs the two steps separately, instead of an accumulator. A *variant* is one of several
predictions for the same row.
"""

import math
from typing import NamedTuple

import numpy as np

from daskforest.core.dtypes import Array
from daskforest.core.errors import DataError
from daskforest.metrics.histograms import ProbabilityBinning
from daskforest.metrics.registry import RankingMetric, RowSumMetric, scale_differences


class RowSumScorer(NamedTuple):
    """A row's values are the metric's terms, followed for R² by the target's deviations and their squares."""

    metric: RowSumMetric
    target_centers: Array  # any typical target values; subtracting them avoids cancellation in the variance
    scale_bits: int

    def compute_row_values(self, outputs: Array, targets: Array) -> Array:
        """Return float64[n_rows, n_variants, n_values], given `outputs[n_rows, n_variants, n_outputs]`."""
        n_rows, n_variants, n_outputs = outputs.shape
        targets = targets.repeat(n_variants, axis=0)
        values = self.metric.compute_terms(targets, outputs.reshape(-1, n_outputs), self.scale_bits)
        if self.metric.is_normalized_by_variance:
            deviations = scale_differences(targets - self.target_centers, self.scale_bits)
            values = np.concatenate([values, deviations, np.square(deviations)], axis=-1)
        return values.reshape(n_rows, n_variants, values.shape[-1])

    def compute_values(self, means: Array) -> Array:
        """Return the metric from `means[..., n_values]`. Raise DataError if it is undefined."""
        if not self.metric.is_normalized_by_variance:
            return self.metric.compute_value(means, self.scale_bits)
        mean_terms, mean_deviations, mean_squares = np.split(means, 3, axis=-1)
        variances = mean_squares - mean_deviations**2
        if not (variances > 0).all():
            raise DataError(f"{self.metric.name} is undefined, as the target is constant on these rows; score by rmse")
        return self.metric.compute_value(mean_terms / variances, self.scale_bits)


class RankingScorer(NamedTuple):
    """A row's values are the indices of the histogram bins that it adds to. The means are the flattened histograms."""

    metric: RankingMetric
    binning: ProbabilityBinning

    @property
    def n_bins(self) -> int:
        return math.prod(self.binning.shape)

    def compute_row_values(self, outputs: Array, targets: Array) -> Array:
        """Return int64[n_rows, n_variants, n_ranked_classes], given `outputs[n_rows, n_variants, n_classes]`."""
        return self.binning.compute_flat_indices(targets[:, None], outputs)

    def compute_values(self, means: Array) -> Array:
        """Return the metric from `means[..., n_bins]`. Raise DataError if it is undefined."""
        # A bin from which rows were subtracted can round to slightly below 0.
        histograms = means.reshape(*means.shape[:-1], *self.binning.shape).clip(0)
        with np.errstate(invalid="ignore"):
            areas = self.metric.compute_area(histograms[..., 0, :], histograms[..., 1, :])
        has_both_outcomes = histograms.any(axis=-1).all(axis=-1)
        if not has_both_outcomes.any(axis=-1).all():
            raise DataError(
                f"{self.metric.name} is undefined, as the scored rows are all of one class; use scoring log_loss"
            )
        return areas.mean(axis=-1, where=has_both_outcomes)
