"""Permutation importance: how much an ensemble's score decreases when one column is shuffled.

Each repeat draws one permutation of the context's sample, which is the whole of a small table. Every scored row takes
the shuffled column's value from a row of that sample.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from daskforest.core.dtypes import Array
from daskforest.core.errors import DataError
from daskforest.core.params import check_seed, is_integer_value, is_one_of, validate_parameter
from daskforest.explain.context import ExplanationContext
from daskforest.explain.replacement import (
    HistogramStatistic,
    ReplacementValues,
    RowStatistic,
    evaluate_replacements,
    resolve_column_indices,
)
from daskforest.kernels.common.hashing import derive_key, fill_uniform
from daskforest.metrics.histograms import ProbabilityBinning, get_ranked_classes
from daskforest.metrics.labels import choose_default_metric, has_rare_class, resolve_positive_index
from daskforest.metrics.registry import Metric, RowSumMetric, get_metric, list_selectable_metrics
from daskforest.metrics.row_values import RankingScorer, RowSumScorer
from daskforest.model.metadata import TreeMetadata

MAX_REPEATS = 100

_MAX_HISTOGRAM_BINS = 2**19  # over all columns, repeats and ranked classes
_MIN_RANKING_STEPS = 32
_MAX_RANKING_STEPS = 4096


class PermutationOptions(NamedTuple):
    """The user's options, which `validate` checks."""

    scoring: str | None = None
    n_repeats: int = 5
    columns: Sequence[str | int] | None = None  # names or positions; None means all
    max_rows: int | None = None
    seed: int = 0
    positive_class: object = None  # overrides the model's

    def validate(self, metadata: TreeMetadata | None) -> None:
        """Raise ParameterError for an invalid option. Without `metadata`, skip the checks that need the model."""
        task = None if metadata is None else metadata.params.task
        names = [metric.name for metric in list_selectable_metrics(task)]
        validate_parameter("scoring", self.scoring, is_one_of(self.scoring, (None, *names)), " or ".join(names))
        if metadata is not None:
            resolve_positive_index(metadata, self.positive_class)
            if self.columns is not None:
                resolve_column_indices(metadata.schema, self.columns)
        is_valid = is_integer_value(self.n_repeats, 1, MAX_REPEATS)
        expected = f"a whole number from 1 to {MAX_REPEATS:,}"
        validate_parameter("the number of repeats", self.n_repeats, is_valid, expected)
        check_seed("the seed", self.seed)


class PermutationImportances(NamedTuple):
    """The result of `compute_permutation_importance`."""

    columns: Array
    score_decreases: Array  # [n_columns, n_repeats]; positive if the metric gets worse, also for a loss
    scoring: str
    baseline_score: float  # the metric without shuffling; a loss is not negated
    n_rows: int
    is_out_of_bag: bool
    positive_class: object  # None unless there are two classes


def compute_permutation_importance(context: ExplanationContext, options: PermutationOptions) -> PermutationImportances:
    """Score the context's table with each column shuffled in turn. `options` must have been validated."""
    metadata = context.model.metadata
    sample = context.sample
    if options.scoring:
        metric = get_metric(options.scoring)
    else:
        metric = choose_default_metric(metadata, context.label_counts[1, :-1])
    positive_index = resolve_positive_index(metadata, options.positive_class)
    if options.columns is None:
        columns = np.arange(metadata.schema.n_columns)
    else:
        columns = np.array(resolve_column_indices(metadata.schema, options.columns), int)

    keys = [derive_key(options.seed, repeat) for repeat in range(options.n_repeats)]
    permutations = np.column_stack([_draw_permutation(sample.n_rows, key).astype(np.int32) for key in keys])
    scorer, statistic = _create_scorer(context, metric, positive_index, options.n_repeats * len(columns))
    replacements = ReplacementValues(sample.X_binned, sample.get_raw_column)
    max_rows, class_fractions = _plan_sampling(context, options.max_rows)
    result = evaluate_replacements(
        context, "Shuffling", columns, replacements, permutations, statistic, max_rows, class_fractions
    )

    baseline_value = scorer.compute_values(result.baseline_means)
    shuffled_values = scorer.compute_values(result.baseline_means + result.mean_changes)
    return PermutationImportances(
        columns=columns,
        score_decreases=metric.sign * baseline_value - metric.sign * shuffled_values,  # no change is 0.0, not -0.0
        scoring=metric.name,
        baseline_score=float(baseline_value),
        n_rows=result.n_rows,
        is_out_of_bag=context.bootstrap_replay is not None,
        positive_class=None if positive_index is None else metadata.classes.tolist()[positive_index],
    )


def require_unbiased_scores(context: ExplanationContext) -> None:
    """Raise DataError for training data that cannot be scored out of bag because of its weights."""
    if context.has_skewed_weights:
        raise DataError(
            "cannot compute out-of-bag scores for the training data: with its sample_weight or class_weight, "
            "high-weight rows are in almost every bootstrap sample; use held-out rows"
        )


def _create_scorer(
    context: ExplanationContext, metric: Metric, positive_index: int | None, n_shuffles: int
) -> tuple[RowSumScorer | RankingScorer, RowStatistic]:
    """Return the scorer for `metric`, and the statistic that sums the scorer's row values."""
    metadata = context.model.metadata
    if isinstance(metric, RowSumMetric):
        scorer = RowSumScorer(metric, context.sample.targets[0], metadata.schema.target.deviation_bits)
        return scorer, RowStatistic(scorer.compute_row_values)
    ranked_classes = get_ranked_classes(len(metadata.classes), positive_index)
    n_histograms = max(2 * len(ranked_classes) * n_shuffles, 1)
    n_steps = int(np.clip(_MAX_HISTOGRAM_BINS // n_histograms, _MIN_RANKING_STEPS, _MAX_RANKING_STEPS))
    ranking_scorer = RankingScorer(metric, ProbabilityBinning(ranked_classes, n_steps))
    return ranking_scorer, HistogramStatistic(ranking_scorer.compute_row_values, ranking_scorer.n_bins)


def _plan_sampling(context: ExplanationContext, max_rows: int | None) -> tuple[int | None, Array | None]:
    """Return `max_rows` and `class_fractions` for `evaluate_replacements`.

    A uniform sample would have few rows of a rare class, so the rows are then divided equally among the classes.
    """
    row_counts = context.label_counts[0]
    if not is_integer_value(max_rows, 1) or not has_rare_class(row_counts[:-1]):
        return max_rows, None
    sorted_counts = np.sort(row_counts)
    remaining_rows = max_rows - (sorted_counts.cumsum() - sorted_counts)  # after all rows of the rarer classes
    rows_per_class = (remaining_rows / np.arange(len(row_counts), 0, -1)).max()
    return None, np.minimum(rows_per_class / row_counts.clip(1), 1.0)


def _draw_permutation(n_rows: int, key: int) -> Array:
    """Return a random permutation of the row indices. Unlike NumPy's generators, it is the same in every version."""
    sort_keys = np.empty(n_rows)
    fill_uniform(key, sort_keys)
    return sort_keys.argsort(kind="stable")
