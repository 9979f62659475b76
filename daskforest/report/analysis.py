"""Compute the results that a report shows for a table. Scores use every row, and everything else uses a sample."""

from typing import NamedTuple

import numpy as np

from daskforest.core.dtypes import MISSING_BIN, Array
from daskforest.core.schema import ColumnType, Schema
from daskforest.explain.context import ExplainedModel, ExplanationContext
from daskforest.explain.dependence import DEFAULT_GRID_RESOLUTION, DependenceCurve, compute_partial_dependence
from daskforest.explain.importance import PermutationImportances, PermutationOptions, compute_permutation_importance
from daskforest.explain.quantiles import QuantileQuery
from daskforest.explain.rows import EncodedRows
from daskforest.explain.scoring import predict_rows, score_all_rows
from daskforest.metrics.scores import ClassificationScoreAccumulator, RegressionScoreAccumulator
from daskforest.model.tree_ensemble import TreeEnsemble
from daskforest.report.rendering import format_column_value, format_truncated_text

_MAX_PLOTTED_ROWS = 10_000
_MAX_PLOTTED_VALUES = 2**18  # rows times outputs
_MAX_PERMUTED_COLUMNS = 200
_MAX_DEPENDENCE_ROWS = 2000
_MAX_DEPENDENCE_CURVES = 6
_MAX_ERROR_CURVE_POINTS = 100
_MAX_SUMMARIZED_COLUMNS = 60
_MAX_LISTED_CATEGORIES = 3
_MAX_CATEGORY_CHARACTERS = 24
_INTERVAL_QUANTILES = (0.05, 0.95)


class ColumnSummary(NamedTuple):
    """One row of the report's table of columns."""

    name: str
    type_name: str
    missing_fraction: float
    value_summary: str


class ReportAnalysis(NamedTuple):
    """The results for one table. They are out of bag if the table is the training data and that is possible."""

    scores: ClassificationScoreAccumulator | RegressionScoreAccumulator
    importances: PermutationImportances
    dependence_curves: list[DependenceCurve]  # of the most important columns, in descending order
    column_summaries: list[ColumnSummary]
    errors_by_tree_count: Array  # [n_points, 2]: a number of trees, and their error rate or RMSE
    targets: Array  # of the plotted rows
    predictions: Array  # of the plotted rows
    interval_coverage: float | None  # the fraction of the targets that lie between the predicted _INTERVAL_QUANTILES


def compute_report_analysis(context: ExplanationContext, positive_class: object) -> ReportAnalysis:
    """Score the context's table and explain the model on it. Unless None, `positive_class` overrides the model's."""
    model = context.model
    metadata = model.metadata
    explained_model = ExplainedModel(model, context.bootstrap_replay)
    scores = score_all_rows(context, positive_class)
    rows = context.get_subsample(min(_MAX_PLOTTED_ROWS, _MAX_PLOTTED_VALUES // metadata.n_outputs))
    targets, predictions, _ = predict_rows(explained_model, rows)

    has_constant_target = metadata.params.is_regression and (targets == targets[:1]).all(axis=0).any()
    options = PermutationOptions(
        scoring="rmse" if has_constant_target else None,  # the default, R², would be undefined
        columns=_select_permuted_columns(model),
        max_rows=rows.n_rows,
        positive_class=positive_class,
    )
    importances = compute_permutation_importance(context, options)
    ranked_columns = importances.columns[np.argsort(-importances.score_decreases.mean(axis=1), kind="stable")]

    dependence_columns = ranked_columns[np.isin(ranked_columns, model.used_columns)][:_MAX_DEPENDENCE_CURVES]
    dependence_curves = compute_partial_dependence(
        context, dependence_columns.tolist(), DEFAULT_GRID_RESOLUTION, min(_MAX_DEPENDENCE_ROWS, rows.n_rows)
    )
    if metadata.schema.n_columns > _MAX_SUMMARIZED_COLUMNS:
        summarized_columns = ranked_columns[:_MAX_SUMMARIZED_COLUMNS].tolist()
    else:
        summarized_columns = sorted(ranked_columns.tolist())
    return ReportAnalysis(
        scores=scores,
        importances=importances,
        dependence_curves=dependence_curves,
        column_summaries=[_summarize_column(metadata.schema, context.sample, column) for column in summarized_columns],
        errors_by_tree_count=_compute_errors_by_tree_count(explained_model, rows),
        targets=targets,
        predictions=predictions,
        interval_coverage=_compute_interval_coverage(context, rows),
    )


def _select_permuted_columns(model: TreeEnsemble) -> list[int] | None:
    """Return None for all columns or, for a very wide table, those with the highest impurity importance."""
    if model.metadata.schema.n_columns <= _MAX_PERMUTED_COLUMNS:
        return None
    if model.metadata.params.has_rotations:  # rotated trees have no impurity importances
        return model.used_columns[:_MAX_PERMUTED_COLUMNS].tolist()
    return np.argsort(-model.feature_importances, kind="stable")[:_MAX_PERMUTED_COLUMNS].tolist()


def _compute_errors_by_tree_count(explained_model: ExplainedModel, rows: EncodedRows) -> Array:
    """Return the error of the first n trees, for geometrically spaced n that are complete boosting rounds."""
    model = explained_model.model
    metadata = model.metadata
    n_rounds = len(model) // metadata.trees_per_round
    plotted_rounds = np.geomspace(1, n_rounds, _MAX_ERROR_CURVE_POINTS).round().astype(int)
    plotted_tree_counts = set((metadata.trees_per_round * plotted_rounds).tolist())

    tree_mask = explained_model.compute_tree_mask(rows)
    tree_counts_by_row = np.zeros(rows.n_rows)
    points = []
    for tree_index, raw_predictions in enumerate(model.iter_staged_raw_predictions(rows.X_binned, tree_mask)):
        tree_counts_by_row += tree_mask[tree_index]
        n_trees = tree_index + 1
        if n_trees not in plotted_tree_counts or not tree_counts_by_row.any():
            continue
        scored_rows = np.flatnonzero(tree_counts_by_row)
        outputs = metadata.convert_raw_predictions(raw_predictions[scored_rows], tree_counts_by_row[scored_rows, None])
        targets = rows.targets[scored_rows]
        weights = rows.weights[scored_rows]
        if metadata.params.is_regression:
            error = np.sqrt(np.average(np.square(outputs - targets), axis=0, weights=weights)).mean()
        else:
            error = np.average(outputs.argmax(axis=1) != targets, axis=0, weights=weights)
        points.append((n_trees, error))
    return np.array(points).reshape(-1, 2)


def _compute_interval_coverage(context: ExplanationContext, rows: EncodedRows) -> float | None:
    """Return None if the model has no quantiles, or if training rows would make the coverage optimistic."""
    model = context.model
    if model.artifacts.residuals is None or context.overlap.fraction:
        return None
    query = QuantileQuery(model, _INTERVAL_QUANTILES)
    bounds = query.compute_quantiles(model, rows.X_binned, model.predict_encoded(rows.X_binned))
    is_covered = (bounds[..., 0] <= rows.targets) & (rows.targets <= bounds[..., 1])
    return float(np.average(is_covered.mean(axis=1), weights=rows.weights))


def _summarize_column(schema: Schema, sample: EncodedRows, column: int) -> ColumnSummary:
    if column in schema.categories:
        return _summarize_categorical_column(schema, sample, column)
    column_type = ColumnType(schema.column_types[column])
    values = sample.get_raw_column(column)
    present_values = values[~np.isnan(values)]
    if not len(present_values):
        value_summary = ""
    elif column_type == ColumnType.BOOLEAN:
        value_summary = f"true {present_values.mean():.0%}"
    else:
        quantiles = np.quantile(present_values, [0, 0.5, 1], method="lower")
        minimum, median, maximum = (format_column_value(value, schema, column) for value in quantiles)
        value_summary = f"{minimum} to {maximum}, median {median}"
    missing_fraction = 1 - len(present_values) / len(values)
    return ColumnSummary(schema.get_column_name(column), column_type.name.lower(), missing_fraction, value_summary)


def _summarize_categorical_column(schema: Schema, sample: EncodedRows, column: int) -> ColumnSummary:
    categories = schema.categories[column]
    bin_indices = sample.X_binned[:, schema.get_feature_index(column)]
    bin_fractions = np.bincount(bin_indices, minlength=len(categories) + 2) / sample.n_rows
    category_fractions = bin_fractions[1:-1]
    other_fraction = bin_fractions[-1]
    descriptions = [
        f"{format_truncated_text(categories[index], _MAX_CATEGORY_CHARACTERS)} ({category_fractions[index]:.0%})"
        for index in np.argsort(-category_fractions, kind="stable")[:_MAX_LISTED_CATEGORIES]
        if category_fractions[index]
    ]
    if other_fraction:
        descriptions.append(f"rare or unseen ({other_fraction:.1%})")
    value_summary = f"{len(categories):,} categories: {', '.join(descriptions)}"
    return ColumnSummary(schema.get_column_name(column), "category", bin_fractions[MISSING_BIN], value_summary)
