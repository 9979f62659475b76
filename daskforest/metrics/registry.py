"""The definition of every metric: its name, task, direction and formula.

There are two kinds:

- A `RowSumMetric` sums a *term* for each row and target by weight, divides the sum by a *normalizer*, and transforms
  that ratio. The normalizer is the total weight, or for R² the target's weighted sum of squared deviations.
- A `RankingMetric` is an area under a curve, computed from the histograms that `metrics.histograms` describes.

Regression errors are measured in units of `2**scale_bits`. That changes no significant digit, and keeps the squares of
very large or very small targets within the range of float64.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable

import numpy as np

from daskforest.core.dtypes import Array
from daskforest.core.params import TaskType
from daskforest.kernels.common.validation import compute_log_losses, mark_correct_predictions

_MIN_PROBABILITY = np.finfo(float).eps
_MAX_RELATIVE_TOLERANCE_LOG_LOSS = 0.1  # below this loss, a tolerance shrinks in proportion
_MAX_NORMAL_EXPONENT = 1022  # of a power of two whose reciprocal is also a normal float64


def divide_or_zero(numerators: Array, denominators: Array) -> Array:
    """Divide elementwise, with 0 wherever the denominator is not positive."""
    return np.divide(numerators, denominators, out=np.zeros(np.shape(numerators)), where=denominators > 0)


def scale_differences(differences: Array, scale_bits: int) -> Array:
    """Return `differences` in units of `2**scale_bits`."""
    if abs(scale_bits) > _MAX_NORMAL_EXPONENT:
        return np.ldexp(differences, -scale_bits)
    return differences * 2.0**-scale_bits  # equal to ldexp, and faster


class _BaseMetric:
    name: str  # the value of `scoring`, and the key in the output of `evaluate`
    task: TaskType = "classification"
    sklearn_name: str | None = None  # scikit-learn's name for the scorer, if it differs
    is_loss = False  # whether lower values are better
    is_selectable = True  # whether the `scoring` parameters accept it

    @property
    def sign(self) -> int:
        """The factor that converts between a value of the metric and a *score*, for which higher is better."""
        return -1 if self.is_loss else 1

    def compute_tolerance_unit(self, min_magnitude: float) -> float:
        """Return the factor for a search's `tolerance`, given the smallest absolute score of its candidates."""
        return 1.0


class RowSumMetric(_BaseMetric, ABC):
    """A function of a weighted sum over the rows. With several targets, it is the mean of their values."""

    is_normalized_by_variance = False

    @abstractmethod
    def compute_terms(self, targets: Array, outputs: Array, scale_bits: int = 0) -> Array:
        """Return the unweighted terms: float64[n_rows, n_targets], where a classification has one target."""

    def compute_value(self, ratios: Array, scale_bits: int = 0) -> Array:
        """Return the metric from `ratios[..., n_targets]`: the sums of the terms, divided by their normalizers."""
        return ratios.mean(axis=-1)


class RankingMetric(_BaseMetric, ABC):
    """An area under a curve. With more than two classes, it is the mean of the one-vs-rest areas."""

    @abstractmethod
    def compute_area(self, negatives: Array, positives: Array) -> Array:
        """Return the area, given total weights by descending probability along the last axis."""

    def compute_mean_area(self, histograms: Iterable[Array]) -> float | None:
        """Average the areas of one histogram [2, n_bins] for each class, or return None if none has both outcomes."""
        areas = [self.compute_area(*histogram) for histogram in histograms if histogram.any(axis=1).all()]
        return float(np.mean(areas)) if areas else None


class _Accuracy(RowSumMetric):
    name = "accuracy"

    def compute_terms(self, targets: Array, outputs: Array, scale_bits: int = 0) -> Array:
        is_correct = np.empty(len(outputs))
        mark_correct_predictions(targets, outputs, is_correct)
        return is_correct[:, None]


class _LogLoss(RowSumMetric):
    name = "log_loss"
    sklearn_name = "neg_log_loss"
    is_loss = True

    def compute_terms(self, targets: Array, outputs: Array, scale_bits: int = 0) -> Array:
        losses = np.empty(len(outputs))
        compute_log_losses(targets, outputs, _MIN_PROBABILITY, losses)
        return losses[:, None]

    def compute_tolerance_unit(self, min_magnitude: float) -> float:
        """With a rare class, the whole loss can be smaller than an absolute tolerance."""
        return min(1.0, min_magnitude / _MAX_RELATIVE_TOLERANCE_LOG_LOSS)


class _RocAuc(RankingMetric):
    name = "roc_auc"
    sklearn_name = "roc_auc_ovr"

    def compute_area(self, negatives: Array, positives: Array) -> Array:
        true_positives = positives.cumsum(axis=-1)
        ordered_pairs = (negatives * (true_positives - positives / 2)).sum(axis=-1)  # a tie counts as half
        return ordered_pairs / (true_positives[..., -1] * negatives.sum(axis=-1))


class _AveragePrecision(RankingMetric):
    name = "pr_auc"
    sklearn_name = "average_precision"

    def compute_area(self, negatives: Array, positives: Array) -> Array:
        true_positives = positives.cumsum(axis=-1)
        precisions = divide_or_zero(true_positives, true_positives + negatives.cumsum(axis=-1))
        return (positives * precisions).sum(axis=-1) / true_positives[..., -1]


class _SquaredErrorMetric(RowSumMetric):
    task = "regression"

    def compute_terms(self, targets: Array, outputs: Array, scale_bits: int = 0) -> Array:
        return np.square(scale_differences(outputs - targets, scale_bits))


class _R2(_SquaredErrorMetric):
    name = "r2"
    is_normalized_by_variance = True

    def compute_value(self, ratios: Array, scale_bits: int = 0) -> Array:
        return (1 - ratios).mean(axis=-1)


class _RootMeanSquaredError(_SquaredErrorMetric):
    name = "rmse"
    sklearn_name = "neg_root_mean_squared_error"
    is_loss = True

    def compute_value(self, ratios: Array, scale_bits: int = 0) -> Array:
        # A sum from which terms were subtracted can round to slightly below 0.
        return np.ldexp(np.sqrt(ratios.clip(0)).mean(axis=-1), scale_bits)

    def compute_tolerance_unit(self, min_magnitude: float) -> float:
        """The value has the target's unit, so the tolerance is relative."""
        return min_magnitude


class _MeanAbsoluteError(RowSumMetric):
    name = "mae"
    task = "regression"
    is_loss = True
    is_selectable = False

    def compute_terms(self, targets: Array, outputs: Array, scale_bits: int = 0) -> Array:
        return np.abs(scale_differences(outputs - targets, scale_bits))

    def compute_value(self, ratios: Array, scale_bits: int = 0) -> Array:
        return np.ldexp(ratios.mean(axis=-1), scale_bits)


Metric = RowSumMetric | RankingMetric

ACCURACY = _Accuracy()
LOG_LOSS = _LogLoss()
ROC_AUC = _RocAuc()
R2 = _R2()

# In the order in which `evaluate` prints them.
METRICS: tuple[Metric, ...] = (
    ACCURACY,
    LOG_LOSS,
    ROC_AUC,
    _AveragePrecision(),
    R2,
    _RootMeanSquaredError(),
    _MeanAbsoluteError(),
)
RANKING_METRICS = tuple(metric for metric in METRICS if isinstance(metric, RankingMetric))


def get_metric(name: str) -> Metric:
    """Return the metric with this `name` or `sklearn_name`, or raise KeyError."""
    for metric in METRICS:
        if name in (metric.name, metric.sklearn_name):
            return metric
    raise KeyError(name)


def list_selectable_metrics(task: TaskType | None) -> list[Metric]:
    """Return the metrics that `scoring` accepts for `task`, or for any task if that is None."""
    return [metric for metric in METRICS if metric.is_selectable and task in (None, metric.task)]


def list_row_sum_metrics(task: TaskType) -> list[RowSumMetric]:
    """Return the metrics of `task` that are not areas under curves."""
    return [metric for metric in METRICS if isinstance(metric, RowSumMetric) and metric.task == task]
