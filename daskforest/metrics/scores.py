"""Accumulators for all the metrics of a task, in floating point. Their results are the output of `evaluate`."""

from typing import Any, Self

import numpy as np

from daskforest.core.dtypes import Array
from daskforest.metrics.accumulator import MetricAccumulator
from daskforest.metrics.histograms import ProbabilityBinning, count_fine_steps, get_ranked_classes
from daskforest.metrics.labels import resolve_positive_index
from daskforest.metrics.registry import RANKING_METRICS, ROC_AUC, divide_or_zero, list_row_sum_metrics
from daskforest.model.metadata import ModelMetadata

Scores = dict[str, Any]  # JSON values by name; an undefined metric is None

_MAX_CURVE_POINTS = 400
_N_CALIBRATION_BINS = 10
_CONFUSION_MATRIX_COPIES = 3  # the sums, and two more forms while the result is built

_CLASSIFICATION_METRICS = list_row_sum_metrics("classification")
_REGRESSION_METRICS = list_row_sum_metrics("regression")


class ClassificationScoreAccumulator(MetricAccumulator[Scores]):
    """Computes the classification metrics, the confusion matrix, and the ROC and calibration curves."""

    def __init__(self, classes: Array, positive_index: int | None = None) -> None:
        """`positive_index` is the index of the positive class. With two classes it defaults to 1."""
        n_classes = len(classes)
        self.positive_index = 1 if positive_index is None and n_classes == 2 else positive_index
        self.n_rows = 0
        self._classes = classes
        self._total_weight = 0.0
        self._term_sums = np.zeros((len(_CLASSIFICATION_METRICS), 1))
        self._confusion = np.zeros((n_classes + 1, n_classes))  # [true, predicted]; the last row is for unknown labels
        self._ranked_classes: list[int] = get_ranked_classes(n_classes, self.positive_index).tolist()
        self._n_steps = count_fine_steps(len(self._ranked_classes))
        self._histograms = np.zeros((len(self._ranked_classes), 2, self._n_steps + 1))
        self._calibration_sums = np.zeros((3, _N_CALIBRATION_BINS))  # of weights, probabilities and outcomes
        self.n_bytes = self._histograms.nbytes + _CONFUSION_MATRIX_COPIES * self._confusion.nbytes

    def update(self, targets: Array, outputs: Array, weights: Array | float = 1.0) -> None:
        weights = np.broadcast_to(weights, len(targets))
        self.n_rows += len(targets)
        self._total_weight += float(weights.sum())
        for metric, term_sums in zip(_CLASSIFICATION_METRICS, self._term_sums, strict=True):
            term_sums += (metric.compute_terms(targets, outputs) * weights[:, None]).sum(axis=0)
        np.add.at(self._confusion, (targets, outputs.argmax(axis=1)), weights)
        # One class at a time, so that the temporary arrays do not grow with the number of classes.
        for class_index, histogram in zip(self._ranked_classes, self._histograms, strict=True):
            binning = ProbabilityBinning(np.array([class_index]), self._n_steps)
            np.add.at(histogram.reshape(-1), binning.compute_flat_indices(targets, outputs)[:, 0], weights)
            self._update_calibration(outputs[:, class_index], targets == class_index, weights)

    def _update_calibration(self, probabilities: Array, is_positive: Array, weights: Array) -> None:
        bin_indices = (probabilities * _N_CALIBRATION_BINS).astype(np.int64).clip(0, _N_CALIBRATION_BINS - 1)
        terms = (weights, probabilities * weights, is_positive * weights)
        self._calibration_sums += [np.bincount(bin_indices, term, _N_CALIBRATION_BINS) for term in terms]

    def merge(self, other: Self) -> None:
        self.n_rows += other.n_rows
        self._total_weight += other._total_weight
        self._term_sums += other._term_sums
        self._confusion += other._confusion
        self._histograms += other._histograms
        self._calibration_sums += other._calibration_sums

    def compute(self) -> Scores:
        scores: Scores = {"rows": self.n_rows}
        for row_sum_metric, term_sums in zip(_CLASSIFICATION_METRICS, self._term_sums, strict=True):
            scores[row_sum_metric.name] = float(row_sum_metric.compute_value(term_sums / self._total_weight))
        scores["positive_class"] = None if self.positive_index is None else self._classes.tolist()[self.positive_index]
        for ranking_metric in RANKING_METRICS:
            scores[ranking_metric.name] = ranking_metric.compute_mean_area(map(_remove_empty_bins, self._histograms))
        count_type = float if (self._confusion % 1).any() else int
        scores["unknown_class_share"] = float(self._confusion[-1].sum() / self._confusion.sum())
        scores["per_class"] = self._compute_class_scores(count_type)
        scores["confusion_matrix"] = self._confusion[:-1].astype(count_type).tolist()
        return scores

    def _compute_class_scores(self, count_type: type) -> dict[str, dict[str, float]]:
        true_positives = self._confusion[:-1].diagonal()
        support = self._confusion[:-1].sum(axis=1)
        precision = divide_or_zero(true_positives, self._confusion.sum(axis=0))
        recall = divide_or_zero(true_positives, support)
        f1 = divide_or_zero(2 * precision * recall, precision + recall)
        columns = {"precision": precision, "recall": recall, "f1": f1, "support": support.astype(count_type).tolist()}
        return {
            str(label): {name: column[class_index] for name, column in columns.items()}
            for class_index, label in enumerate(self._classes.tolist())
        }

    def compute_roc_curve(self, class_index: int) -> tuple[Array, Array, float] | None:
        """Return a ranked class's false positive rates, true positive rates and area.

        Return None unless both outcomes occurred. The points are evenly spaced along the curve.
        """
        histogram = _remove_empty_bins(self._histograms[self._ranked_classes.index(class_index)])
        if not histogram.any(axis=1).all():
            return None
        rates = np.insert(histogram.cumsum(axis=1), 0, 0, axis=1) / histogram.sum(axis=1, keepdims=True)
        path_lengths = rates.sum(axis=0)
        points = np.unique(path_lengths.searchsorted(np.linspace(0, path_lengths[-1], _MAX_CURVE_POINTS)))
        return rates[0, points], rates[1, points], float(ROC_AUC.compute_area(*histogram))

    def compute_calibration_curve(self) -> tuple[Array, Array, Array]:
        """Return the mean probability, positive rate and fraction of the weight of each non-empty calibration bin."""
        weights, probability_sums, positive_weights = self._calibration_sums[:, self._calibration_sums[0] > 0]
        return probability_sums / weights, positive_weights / weights, weights / weights.sum()


def _remove_empty_bins(histogram: Array) -> Array:
    return histogram[:, histogram.any(axis=0)]


class RegressionScoreAccumulator(MetricAccumulator[Scores]):
    """Computes the regression metrics."""

    n_bytes = 0  # negligible

    def __init__(self, n_targets: int) -> None:
        self.n_rows = 0
        self._total_weight = 0.0
        self._term_sums = np.zeros((len(_REGRESSION_METRICS), n_targets))
        self._target_means = np.zeros(n_targets)
        self._squared_deviations = np.zeros(n_targets)  # weighted sums, about `_target_means`

    def update(self, targets: Array, outputs: Array, weights: Array | float = 1.0) -> None:
        self.n_rows += len(targets)
        weights = np.broadcast_to(weights, len(targets))[:, None]
        batch_weight = float(weights.sum())
        if not batch_weight:
            return
        for metric, term_sums in zip(_REGRESSION_METRICS, self._term_sums, strict=True):
            term_sums += (weights * metric.compute_terms(targets, outputs)).sum(axis=0)
        means = targets[0] + (weights * (targets - targets[0])).sum(axis=0) / batch_weight
        self._merge_moments(batch_weight, means, (weights * (targets - means) ** 2).sum(axis=0))

    def merge(self, other: Self) -> None:
        self.n_rows += other.n_rows
        if other._total_weight:
            self._term_sums += other._term_sums
            self._merge_moments(other._total_weight, other._target_means, other._squared_deviations)

    def _merge_moments(self, weight: float, means: Array, squared_deviations: Array) -> None:
        """Combine means and deviations, which unlike a sum of squares stay accurate if the mean is large."""
        weight_fraction = weight / (self._total_weight + weight)
        mean_differences = means - self._target_means
        self._squared_deviations += squared_deviations + mean_differences**2 * self._total_weight * weight_fraction
        self._target_means += mean_differences * weight_fraction
        self._total_weight += weight

    def compute(self) -> Scores:
        scores: Scores = {"rows": self.n_rows}
        for metric, term_sums in zip(_REGRESSION_METRICS, self._term_sums, strict=True):
            if not metric.is_normalized_by_variance:
                scores[metric.name] = float(metric.compute_value(term_sums / self._total_weight))
            elif self._squared_deviations.all():
                scores[metric.name] = float(metric.compute_value(term_sums / self._squared_deviations))
            else:
                scores[metric.name] = None
        return scores


ScoreAccumulator = ClassificationScoreAccumulator | RegressionScoreAccumulator


def create_score_accumulator(metadata: ModelMetadata, positive_class: object = None) -> ScoreAccumulator:
    """Return an empty accumulator for the model's task. `positive_class` overrides the model's."""
    positive_index = resolve_positive_index(metadata, positive_class)
    if metadata.params.is_regression:
        return RegressionScoreAccumulator(metadata.n_outputs)
    return ClassificationScoreAccumulator(metadata.classes, positive_index)
