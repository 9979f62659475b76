"""Accumulators for one metric in exact integer arithmetic, with jackknife replicates.

Integer sums do not depend on how the rows are divided among tasks, so a search makes the same decisions everywhere.
Each row belongs to one of N_FOLDS *folds*, and the sums are kept by fold. A *jackknife replicate* is the score without
one fold. The variation among the replicates estimates the sampling error of the score.

A *score* is the metric's value times its `sign`, so higher is always better.
"""

import math
from abc import abstractmethod
from collections.abc import Iterable
from copy import copy
from itertools import chain
from typing import NamedTuple, Self

import numpy as np
import scipy.sparse

from daskforest.core.dtypes import Array
from daskforest.metrics.accumulator import MetricAccumulator
from daskforest.metrics.exact_sums import compute_exact_sums, divide_or_nan
from daskforest.metrics.histograms import ProbabilityBinning, count_fine_steps, get_ranked_classes
from daskforest.metrics.registry import Metric, RankingMetric, RowSumMetric, scale_differences
from daskforest.model.metadata import ModelMetadata

N_FOLDS = 10

_FIBONACCI_HASH_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)
_WEIGHT_BITS = 24  # of the largest weight, once it is converted to an integer for the histograms
_MAX_COARSE_STEPS = 512  # over all ranked classes
_MIN_COARSE_STEPS = 16  # for one ranked class
_VARIANCE_NOISE_BITS = 48  # a variance this far below the mean square is the rounding error of a constant target

_EXACT_SUM_BYTES = 400
_TERM_BYTES = 16  # a term and its weighted copy
_COARSE_BIN_BYTES = 16  # for both outcomes
_FINE_ENTRY_BYTES = 8
_BINNING_BYTES = 80  # of temporary arrays, for one row and ranked class

_divide_exact_sums = np.vectorize(divide_or_nan, [float])


class ValidationScore(NamedTuple):
    """A model's score, with what is needed to estimate its error. An undefined score is NaN."""

    score: float
    # [1 + n_submodels, 1 + N_FOLDS]: of the model and then each submodel; on all rows and then without each fold.
    jackknife_scores: Array


def assign_folds(first_row: int, n_rows: int) -> Array:
    """Return the fold of each of `n_rows` consecutive rows. It is a hash of the row's index."""
    row_indices = np.arange(first_row, first_row + n_rows, dtype=np.uint64)
    hashes = row_indices * _FIBONACCI_HASH_MULTIPLIER >> 32
    return (hashes * N_FOLDS >> 32).astype(np.int64)


def _compute_jackknife_sums(fold_sums: Array) -> Array:
    """Convert sums [N_FOLDS, ...] to [1 + N_FOLDS, ...]: the total, and then the total without each fold."""
    total = fold_sums.sum(axis=0, keepdims=True)
    return np.concatenate([total, total - fold_sums])


class FoldAccumulator(MetricAccumulator[ValidationScore]):
    """Scores a model, and optionally *submodels* such as subsets of its trees, on the same rows."""

    metric: Metric

    def __init__(self) -> None:
        # Each is 0 until there are rows. They are replaced and never changed in place, so copies are independent.
        self._model_sums: Array | int = 0  # [1 + n_submodels, N_FOLDS, ...]
        self._shared_sums: Array | scipy.sparse.csr_array | int = 0  # what is summed only once for all of them

    def copy(self) -> Self:
        """Return an independent accumulator with the same configuration and rows."""
        return copy(self)

    def update(
        self,
        targets: Array,
        outputs: Array,
        weights: Array | float = 1.0,
        fold_indices: Array | None = None,
        submodel_outputs: Iterable[Array] = (),
    ) -> None:
        """Add a batch of rows. `fold_indices` defaults to `assign_folds(0, n_rows)`.

        Every batch must have equally many `submodel_outputs`. They are consumed one at a time.
        """
        weights = np.broadcast_to(weights, len(targets))
        if fold_indices is None:
            fold_indices = assign_folds(0, len(targets))
        model_sums = [
            self._compute_model_sums(targets, model_outputs, weights, fold_indices)
            for model_outputs in chain([outputs], submodel_outputs)
        ]
        self._model_sums = self._model_sums + np.array(model_sums)
        self._shared_sums = self._shared_sums + self._compute_shared_sums(targets, outputs, weights, fold_indices)

    def merge(self, other: Self) -> None:
        self._model_sums = self._model_sums + other._model_sums
        self._shared_sums = self._shared_sums + other._shared_sums

    def _iter_jackknife_sums(self) -> Iterable[Array]:
        assert not isinstance(self._model_sums, int), "no batch was added"
        return map(_compute_jackknife_sums, self._model_sums)

    @abstractmethod
    def _compute_model_sums(self, targets: Array, outputs: Array, weights: Array, fold_indices: Array) -> Array:
        """Return one model's sums [N_FOLDS, ...] for a batch."""

    @abstractmethod
    def _compute_shared_sums(
        self, targets: Array, outputs: Array, weights: Array, fold_indices: Array
    ) -> Array | scipy.sparse.csr_array:
        """Return a batch's sums that are not repeated for the submodels."""

    @abstractmethod
    def estimate_bytes(self, n_rows: int, n_models: int) -> int:
        """Return the size of the sums after `n_rows` rows. `n_models` includes the submodels."""

    @property
    @abstractmethod
    def row_bytes(self) -> int:
        """The temporary memory that `update` needs for each row."""


class _RowSumFoldAccumulator(FoldAccumulator):
    """The model sums are exact sums of the metric's terms, and the shared sums determine the normalizer."""

    metric: RowSumMetric

    def __init__(self, metric: RowSumMetric, metadata: ModelMetadata) -> None:
        super().__init__()
        target = metadata.schema.target
        self.metric = metric
        self._n_targets = target.n_targets
        self._centers = target.centers
        self._scale_bits = target.deviation_bits

    @staticmethod
    def _sum_by_fold(values: Array, weights: Array, fold_indices: Array) -> Array:
        """Return the exact weighted sums [N_FOLDS, n_columns] of `values[n_rows, n_columns]`."""
        return np.stack([compute_exact_sums(column * weights, fold_indices, N_FOLDS) for column in values.T], axis=-1)

    def _compute_model_sums(self, targets: Array, outputs: Array, weights: Array, fold_indices: Array) -> Array:
        terms = self.metric.compute_terms(targets, outputs, self._scale_bits)
        return self._sum_by_fold(terms, weights, fold_indices)

    def _compute_shared_sums(self, targets: Array, outputs: Array, weights: Array, fold_indices: Array) -> Array:
        """Return [N_FOLDS, 1] of weights, or the targets' moments of order 0 to 2 as [N_FOLDS, n_targets, 3]."""
        if not self.metric.is_normalized_by_variance:
            return self._sum_by_fold(np.ones((len(targets), 1)), weights, fold_indices)
        deviations = scale_differences(targets - self._centers, self._scale_bits)
        powers = (np.ones_like(deviations), deviations, np.square(deviations))
        return np.stack([self._sum_by_fold(power, weights, fold_indices) for power in powers], axis=-1)

    def compute(self) -> ValidationScore:
        assert isinstance(self._shared_sums, np.ndarray), "no batch was added"
        shared_sums = _compute_jackknife_sums(self._shared_sums)
        ratios = [self._normalize_sums(term_sums, shared_sums) for term_sums in self._iter_jackknife_sums()]
        scores = self.metric.sign * self.metric.compute_value(np.array(ratios), self._scale_bits)
        return ValidationScore(float(scores[0, 0]), scores)

    def _normalize_sums(self, term_sums: Array, shared_sums: Array) -> Array:
        if not self.metric.is_normalized_by_variance:
            return _divide_exact_sums(term_sums, shared_sums)
        # Both sides of the ratio are multiplied by the weight, so that they remain integers.
        weight, deviation_sum, square_sum = np.moveaxis(shared_sums, -1, 0)
        normalizer = square_sum * weight - deviation_sum * deviation_sum
        has_variance = normalizer << _VARIANCE_NOISE_BITS > square_sum * weight
        return _divide_exact_sums(term_sums * weight, np.where(has_variance, normalizer, 0))

    def estimate_bytes(self, n_rows: int, n_models: int) -> int:
        return _EXACT_SUM_BYTES * n_models * N_FOLDS * self._n_targets

    @property
    def row_bytes(self) -> int:
        return _TERM_BYTES * (1 + self._n_targets)


class _RankingFoldAccumulator(FoldAccumulator):
    """The model sums are coarse histograms, since there is one for each model and fold.

    The shared sums are the whole model's histograms over all folds, with the bins of `evaluate`. They give the score.
    They are a sparse matrix [2 * n_ranked_classes, n_steps + 1], as most of their bins are empty.
    """

    metric: RankingMetric

    def __init__(self, metric: RankingMetric, ranked_classes: Array, max_weight: float) -> None:
        super().__init__()
        self.metric = metric
        self._n_ranked_classes = len(ranked_classes)
        self._weight_exponent = _WEIGHT_BITS - math.frexp(max_weight)[1]
        n_coarse_steps = max(_MAX_COARSE_STEPS // len(ranked_classes), _MIN_COARSE_STEPS)
        self._coarse_binning = ProbabilityBinning(ranked_classes, n_coarse_steps)
        self._fine_binning = ProbabilityBinning(ranked_classes, count_fine_steps(len(ranked_classes)))

    def _quantize_weights(self, weights: Array) -> Array:
        """Return an integer weight for each row and ranked class. A positive weight stays positive."""
        return np.ceil(np.ldexp(weights, self._weight_exponent)).astype(np.int64).repeat(self._n_ranked_classes)

    def _compute_model_sums(self, targets: Array, outputs: Array, weights: Array, fold_indices: Array) -> Array:
        histograms = np.zeros((N_FOLDS, *self._coarse_binning.shape), np.int64)
        flat_indices = self._coarse_binning.compute_flat_indices(targets, outputs)
        flat_indices += fold_indices[:, None] * histograms[0].size
        np.add.at(histograms.reshape(-1), flat_indices.ravel(), self._quantize_weights(weights))
        return histograms

    def _compute_shared_sums(
        self, targets: Array, outputs: Array, weights: Array, fold_indices: Array
    ) -> scipy.sparse.csr_array:
        n_bins = self._fine_binning.n_steps + 1
        coordinates = np.divmod(self._fine_binning.compute_flat_indices(targets, outputs).ravel(), n_bins)
        shape = (2 * self._n_ranked_classes, n_bins)
        return scipy.sparse.csr_array((self._quantize_weights(weights), coordinates), shape)

    def compute(self) -> ValidationScore:
        scores = np.array([self._compute_coarse_scores(histograms) for histograms in self._iter_jackknife_sums()])
        if math.isnan(scores[0, 0]):
            return ValidationScore(math.nan, scores)
        score = self.metric.compute_mean_area(map(self._get_fine_histogram, range(self._n_ranked_classes)))
        return ValidationScore(math.nan if score is None else score, scores)

    def _compute_coarse_scores(self, histograms: Array) -> Array:
        with np.errstate(invalid="ignore"):
            areas = self.metric.compute_area(histograms[..., 0, :].astype(float), histograms[..., 1, :].astype(float))
            return np.nansum(areas, axis=-1) / np.count_nonzero(~np.isnan(areas), axis=-1)

    def _get_fine_histogram(self, ranked_index: int) -> Array:
        """Return float64[2, n_occupied_bins] for one ranked class."""
        assert isinstance(self._shared_sums, scipy.sparse.csr_array)
        histogram = self._shared_sums[2 * ranked_index : 2 * ranked_index + 2]
        return histogram[:, np.unique(histogram.indices)].toarray().astype(float)

    def estimate_bytes(self, n_rows: int, n_models: int) -> int:
        coarse_bytes = _COARSE_BIN_BYTES * n_models * N_FOLDS * self._coarse_binning.n_steps
        fine_bytes = _FINE_ENTRY_BYTES * min(n_rows, 2 * self._fine_binning.n_steps)
        return self._n_ranked_classes * (coarse_bytes + fine_bytes)

    @property
    def row_bytes(self) -> int:
        return _BINNING_BYTES * self._n_ranked_classes


def create_fold_accumulator(
    metric: Metric, metadata: ModelMetadata, max_weight: float, positive_index: int | None
) -> FoldAccumulator:
    """Return an empty accumulator for rows whose weights are at most `max_weight`."""
    if isinstance(metric, RankingMetric):
        return _RankingFoldAccumulator(metric, get_ranked_classes(metadata.n_outputs, positive_index), max_weight)
    return _RowSumFoldAccumulator(metric, metadata)
