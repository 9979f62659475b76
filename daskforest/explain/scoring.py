"""Scoring the table of an `ExplanationContext`: out of bag if it is the training data, and otherwise with all trees."""

from collections.abc import Iterator

import numpy as np

from daskforest.core.dtypes import Array
from daskforest.core.errors import DataError
from daskforest.explain.context import ExplainedModel, ExplanationContext, ExplanationTask
from daskforest.explain.rows import EncodedRows
from daskforest.metrics.scores import ScoreAccumulator, create_score_accumulator

ScoredRows = tuple[Array, Array, Array]  # targets, outputs and weights

_RESULT_BYTES_PER_OUTPUT = 16  # for each row; the target and the weight together count as one more output


def predict_rows(explained_model: ExplainedModel, rows: EncodedRows) -> ScoredRows:
    """Predict the rows that at least one tree may score, and omit the others."""
    tree_mask = explained_model.compute_tree_mask(rows)
    raw_predictions = explained_model.model.predict_raw(rows.X_binned, tree_mask)
    tree_counts = tree_mask.sum(axis=0)
    scored = np.flatnonzero(tree_counts)
    outputs = explained_model.model.metadata.convert_raw_predictions(raw_predictions[scored], tree_counts[scored, None])
    return rows.targets[scored], outputs, rows.weights[scored]


def _predict_tiles(explained_model: ExplainedModel, tiles: Iterator[EncodedRows], _config: None) -> list[ScoredRows]:
    return [predict_rows(explained_model, rows) for rows in tiles]


def score_all_rows(context: ExplanationContext, positive_class: object, is_weighted: bool = True) -> ScoreAccumulator:
    """Score every row. If `is_weighted` is False, the table's weights only reproduce the bootstrap samples.

    The accumulator's memory stays reserved in `context.runner`, since the caller keeps the accumulator.
    """
    metadata = context.model.metadata
    accumulator = create_score_accumulator(metadata, positive_class)
    context.runner = context.runner.reserve_memory(accumulator.n_bytes)

    def add_tiles(tiles: list[ScoredRows]) -> None:
        for targets, outputs, weights in tiles:
            accumulator.update(targets, outputs, weights if is_weighted else 1.0)

    result_bytes = _RESULT_BYTES_PER_OUTPUT * (metadata.n_outputs + 1)
    task = ExplanationTask("Scoring", _predict_tiles, None, 2 * result_bytes, result_bytes=result_bytes)
    context.run_task(task, None, add_tiles)
    if not accumulator.n_rows:
        raise DataError("every row is in every tree's bootstrap sample, so none can be scored; use held-out rows")
    return accumulator
