"""Histograms of predicted probabilities, from which the areas under curves are computed.

A *ranked class* is a class whose one-vs-rest curve is computed. The histograms have the shape
[n_ranked_classes, 2, n_steps + 1], and hold total row weights. The second axis is the *outcome*: 0 for the rows of
other classes (negatives), and 1 for those of the ranked class (positives). The last axis is by descending probability
of the ranked class. Rows in one bin count as tied.
"""

from typing import NamedTuple

import numpy as np

from daskforest.core.dtypes import Array

_MAX_FINE_STEPS = 2**20  # over all ranked classes
_MIN_FINE_STEPS = 2**9  # for one ranked class


def get_ranked_classes(n_classes: int, positive_index: int | None) -> Array:
    """Return the indices of the ranked classes: the positive class if there is one, and otherwise all."""
    return np.arange(n_classes) if positive_index is None else np.array([positive_index])


def count_fine_steps(n_ranked_classes: int) -> int:
    """Return `n_steps` for the scores that are reported to the user."""
    return max(_MAX_FINE_STEPS // n_ranked_classes, _MIN_FINE_STEPS)


def _bin_probabilities(probabilities: Array, n_steps: int) -> Array:
    """Return bin indices from 0 to `n_steps` that ascend with the probability.

    Bins narrow with the fourth power toward 0 and 1, where a boosted model's probabilities differ by far less than
    1 / `n_steps`. Unlike a logarithm, a square root rounds the same way on every platform.
    """
    probabilities = probabilities.clip(0, 1)
    transformed = np.sqrt(np.sqrt(probabilities)) - np.sqrt(np.sqrt(1 - probabilities))
    return np.rint((transformed + 1) * (n_steps / 2)).astype(np.int64)


class ProbabilityBinning(NamedTuple):
    """The layout of a set of histograms."""

    ranked_classes: Array
    n_steps: int

    @property
    def shape(self) -> tuple[int, int, int]:
        return len(self.ranked_classes), 2, self.n_steps + 1

    def compute_flat_indices(self, targets: Array, probabilities: Array) -> Array:
        """Return int64[..., n_ranked_classes]: the indices of each row's bins in the flattened histograms.

        `probabilities` is [..., n_classes], and `targets` must broadcast to its leading axes.
        """
        is_positive = targets[..., None] == self.ranked_classes
        histogram_indices = 2 * np.arange(len(self.ranked_classes)) + is_positive
        ascending_bins = _bin_probabilities(probabilities[..., self.ranked_classes], self.n_steps)
        return histogram_indices * (self.n_steps + 1) + self.n_steps - ascending_bins
