"""The outcome for each candidate, and its forms for `cv_results_`, the command line and the saved model."""

import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from daskforest.core.dtypes import Array
from daskforest.core.errors import DataError
from daskforest.core.json_values import to_json_value
from daskforest.metrics.folds import FoldAccumulator, create_fold_accumulator
from daskforest.metrics.labels import resolve_positive_index
from daskforest.metrics.registry import Metric
from daskforest.model.metadata import TreeMetadata
from daskforest.search.grid import SearchCandidate


@dataclass
class TrialResult:
    """The outcome for one candidate."""

    score: float = math.nan  # at the candidate's size; NaN until then, and if it is pruned
    score_history: dict[int, float] = field(default_factory=dict)  # by the size of each round
    drop_reason: str = ""  # empty unless it is pruned

    @property
    def last_n_trees(self) -> int:
        return max(self.score_history, default=0)

    @property
    def last_score(self) -> float:
        return self.score_history.get(self.last_n_trees, math.nan)


def format_parameter_value(value: object) -> str:
    """Format a parameter's value in the syntax of the command line."""
    if isinstance(value, Mapping):
        value = {str(key): item for key, item in value.items()}
    value = to_json_value(value)
    return json.dumps(value) if isinstance(value, dict | list) else str(value)


class SearchResults:
    """The candidates and their trials, both in the order of the grid."""

    # These are set by `select_metric`.
    metric: Metric
    positive_class: object
    _positive_index: int | None

    def __init__(self, candidates: Sequence[SearchCandidate]) -> None:
        self.candidates = candidates
        self.trials = [TrialResult() for _ in candidates]
        self.n_trees_grown = 0
        self.current_best_index: int | None = None

    def select_metric(self, metric: Metric, metadata: TreeMetadata) -> None:
        """Set the metric and the positive class. `metadata` must have the class weights of the whole table."""
        self.metric = metric
        self._positive_index = resolve_positive_index(metadata)
        self.positive_class = None if self._positive_index is None else metadata.classes.tolist()[self._positive_index]

    def create_accumulator(self, metadata: TreeMetadata, max_weight: float) -> FoldAccumulator:
        """Return an empty accumulator for the selected metric and validation weights of at most `max_weight`."""
        return create_fold_accumulator(self.metric, metadata, max_weight, self._positive_index)

    def record_score(self, index: int, score: float) -> None:
        """Set a candidate's final score. In a tie, the candidate with the lower index is the best."""
        self.trials[index].score = score
        if math.isnan(score):
            return
        best_index = self.current_best_index
        if best_index is None or (score, -index) > (self.trials[best_index].score, -best_index):
            self.current_best_index = index

    @property
    def best_index(self) -> int:
        """Raises DataError if no candidate has a score."""
        if self.current_best_index is None:
            raise DataError(f"{self.metric.name} is undefined on the validation rows; each target must vary among them")
        return self.current_best_index

    def compute_ranks(self) -> Array:
        """Return int32 ranks from 1. Equal scores have the same rank, and all pruned candidates have the last."""
        losses = np.array([-trial.score for trial in self.trials])
        return 1 + np.searchsorted(np.sort(losses), losses).astype(np.int32)

    def _to_metric_value(self, score: float) -> float | None:
        return None if math.isnan(score) else self.metric.sign * score

    def to_rows(self) -> list[dict[str, Any]]:
        """Return a record for each candidate. As in `evaluate`, a loss is not negated."""
        return [
            {
                "params": candidate.grid_params,
                "rank": rank,
                "score": self._to_metric_value(trial.score),
                "dropped_at": trial.last_n_trees if trial.drop_reason else None,
                "drop_reason": trial.drop_reason or None,
                "last_score": self._to_metric_value(trial.last_score),
            }
            for candidate, trial, rank in zip(self.candidates, self.trials, self.compute_ranks().tolist(), strict=True)
        ]

    def to_history(self) -> dict[str, Any]:
        """Return the record that the best model stores. Parameter values are text, as JSON cannot represent all."""
        rows = self.to_rows()
        for row, trial in zip(rows, self.trials, strict=True):
            row["params"] = {name: format_parameter_value(value) for name, value in row["params"].items()}
            row["trail"] = [
                (n_trees, self._to_metric_value(score))
                for n_trees, score in trial.score_history.items()
                if math.isfinite(score)
            ]
        return {
            "metric": self.metric.name,
            "positive_class": self.positive_class,
            "best": self.best_index,
            "trees_grown": self.n_trees_grown,
            "candidates": rows,
        }

    def to_cv_results(self) -> dict[str, Any]:
        """Return scikit-learn's `cv_results_` for one split, with additional columns about pruning."""
        combinations = [candidate.grid_params for candidate in self.candidates]
        scores = np.array([trial.score for trial in self.trials])
        columns: dict[str, Any] = {}
        for name in sorted({name for combination in combinations for name in combination}):
            column = np.ma.masked_all(len(combinations), object)
            for index, combination in enumerate(combinations):
                if name in combination:
                    column[index] = combination[name]
            columns[f"param_{name}"] = column
        return columns | {
            "params": combinations,
            "split0_test_score": scores,
            "mean_test_score": scores.copy(),
            "std_test_score": np.where(np.isfinite(scores), 0.0, np.nan),
            "rank_test_score": self.compute_ranks(),
            "dropped_at": np.array([trial.last_n_trees if trial.drop_reason else 0 for trial in self.trials]),
            "drop_reason": np.array([trial.drop_reason for trial in self.trials], object),
            "last_test_score": np.array([trial.last_score for trial in self.trials]),
        }
