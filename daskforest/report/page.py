"""Assemble the report: one self-contained HTML file, with no scripts and no external resources.

Each `_build_..._variables` function returns the variables of one part of templates/report.html.
"""

from collections import Counter

import numpy as np
from markupsafe import Markup

from daskforest.api.models import get_model_learner
from daskforest.core.dtypes import Array
from daskforest.core.paths import LocationLike
from daskforest.core.schema import Schema
from daskforest.core.version import VERSION
from daskforest.explain.context import ExplanationContext
from daskforest.explain.importance import PermutationImportances
from daskforest.metrics.scores import ClassificationScoreAccumulator
from daskforest.model.metadata import TreeMetadata
from daskforest.model.tree_ensemble import TreeEnsemble
from daskforest.report import charts
from daskforest.report.analysis import ReportAnalysis, compute_report_analysis
from daskforest.report.rendering import JsonObject, format_truncated_text, render_template
from daskforest.report.rules import format_rules
from daskforest.report.summary import format_model_title, get_model_properties
from daskforest.report.tree_preview import build_tree_preview
from daskforest.store.destinations import open_output_file

_MAX_IMPORTANCE_BARS = 20
_MAX_CONFUSION_CLASSES = 25
_MAX_PLOTTED_TARGETS = 3
_MAX_LISTED_CANDIDATES = 10

_METRIC_TITLES = {
    "accuracy": "Accuracy",
    "roc_auc": "ROC AUC",
    "pr_auc": "Average precision",
    "log_loss": "Log loss",
    "r2": "R²",
    "rmse": "RMSE",
    "mae": "MAE",
}
_LOSS_METRICS = ("rmse", "log_loss")  # the permutation metrics for which lower is better

# The keys that templates/resources.html needs. A pickled model's history omits those that vary between runs.
_RESOURCE_HISTORY_KEYS = frozenset({"phases", "in_memory", "threads", "limit_bytes"})


def write_report(
    model: TreeEnsemble, context: ExplanationContext | None, path: LocationLike, positive_class: object = None
) -> None:
    """Write the report to `path`, atomically. Unless None, `positive_class` overrides the model's.

    `context` is the table to evaluate. Without one, the report has only the sections that need no data.
    """
    metadata = model.metadata
    evaluation = None
    if context is not None:
        context.log_overlap()
        evaluation = _build_evaluation_variables(context, compute_report_analysis(context, positive_class))
    impurity_chart = None
    tree_preview = None
    if not metadata.params.has_rotations:  # rotated splits do not correspond to columns
        columns = np.arange(metadata.schema.n_columns)
        axis_label = "Fraction of the impurity decrease"
        impurity_chart = _plot_importances(metadata.schema, columns, model.feature_importances, None, axis_label)
        tree_preview = build_tree_preview(model)
    parameters = {name: value for name, value in metadata.params.parameters.items() if value is not None}
    html = render_template(
        "report.html",
        version=VERSION,
        title=format_model_title(model),
        properties=get_model_properties(model, positive_class) | {"Depth": f"{model.max_depth:,}"},
        parameters=parameters | {"seed": metadata.seed},
        evaluation=evaluation,
        impurity_chart=impurity_chart,
        tree_preview=tree_preview,
        is_additive=metadata.params.is_additive,
        rules=format_rules(model) if get_model_learner(model).capabilities.rules else None,
        **_build_history_variables(model.artifacts.history or {}),
    )
    with open_output_file(path) as file:
        file.write(html.encode())


def _build_history_variables(history: JsonObject) -> dict[str, object]:
    """Every key of `history` is optional."""
    return {
        "resource_history": history if history.keys() >= _RESOURCE_HISTORY_KEYS else None,
        "loss_chart": charts.plot_loss_by_iteration(history["losses"]) if history.get("losses") else None,
        "fitness_chart": charts.plot_fitness_by_generation(history["fitness"]) if history.get("fitness") else None,
        "search": _build_search_variables(history["search"]) if history.get("search") else None,
    }


def _build_search_variables(search_history: JsonObject) -> dict[str, object]:
    candidates = search_history["candidates"]
    scored_candidates = [candidate for candidate in candidates if candidate["score"] is not None]
    scored_candidates.sort(key=lambda candidate: candidate["rank"])
    return {
        "metric": search_history["metric"],
        "n_candidates": len(candidates),
        "n_trees": search_history["trees_grown"],
        "score_chart": charts.plot_score_histories(search_history),
        "parameter_names": list(dict.fromkeys(name for candidate in candidates for name in candidate["params"])),
        "best_candidates": scored_candidates[:_MAX_LISTED_CANDIDATES],
        "prune_counts": Counter(candidate["drop_reason"] for candidate in candidates if candidate["drop_reason"]),
    }


def _build_evaluation_variables(context: ExplanationContext, analysis: ReportAnalysis) -> dict[str, object]:
    metadata = context.model.metadata
    metrics = analysis.scores.compute()
    if isinstance(analysis.scores, ClassificationScoreAccumulator):
        positive_index = analysis.scores.positive_index
        if positive_index is None:
            plotted_outputs = _select_frequent_classes(metrics, charts.MAX_PLOTTED_OUTPUTS)
        else:
            plotted_outputs = [positive_index]
        task_variables = _build_classification_variables(analysis.scores, metrics, metadata, plotted_outputs)
    else:
        plotted_outputs = list(range(min(metadata.n_outputs, _MAX_PLOTTED_TARGETS)))
        task_variables = _build_regression_variables(analysis, metadata, plotted_outputs)

    dependence_charts = []
    for curve_index, curve in enumerate(analysis.dependence_curves):
        chart = charts.plot_partial_dependence(curve, metadata, plotted_outputs, has_legend=curve_index == 0)
        dependence_charts.append((metadata.schema.get_column_name(curve.column), chart))
    error_chart = None
    if len(analysis.errors_by_tree_count) > 1:
        error_name = "RMSE" if metadata.params.is_regression else "Error rate"
        error_chart = charts.plot_error_by_tree_count(analysis.errors_by_tree_count, error_name)
    return task_variables | {
        "is_regression": metadata.params.is_regression,
        "n_rows": context.source.n_rows,
        "n_columns": metadata.schema.n_columns,
        "n_sampled_rows": context.sample.n_rows,
        "n_plotted_rows": len(analysis.targets),
        "n_permuted_rows": analysis.importances.n_rows,
        "n_permuted_columns": len(analysis.importances.columns),
        "is_out_of_bag": context.bootstrap_replay is not None,
        "overlap_warning": context.format_warning(),
        "metrics": metrics,
        "scores_by_title": {title: metrics[name] for name, title in _METRIC_TITLES.items() if name in metrics},
        "interval_coverage": analysis.interval_coverage,
        "column_summaries": analysis.column_summaries,
        "permutation_chart": _plot_permutation_importances(metadata.schema, analysis.importances),
        "dependence_charts": dependence_charts,
        "error_chart": error_chart,
    }


def _build_classification_variables(
    scores: ClassificationScoreAccumulator, metrics: JsonObject, metadata: TreeMetadata, plotted_classes: list[int]
) -> dict[str, object]:
    has_roc_curve = metrics["roc_auc"] is not None
    return {
        "n_classes": len(metrics["per_class"]),
        "roc_chart": charts.plot_roc_curves(scores, metadata, plotted_classes) if has_roc_curve else None,
        "calibration_chart": charts.plot_calibration_curve(scores),
        "confusion_rows": _build_confusion_rows(metrics, _select_frequent_classes(metrics, _MAX_CONFUSION_CLASSES)),
    }


def _select_frequent_classes(metrics: JsonObject, max_classes: int) -> list[int]:
    """Return the ascending indices of the classes with the highest support."""
    supports = np.array([class_metrics["support"] for class_metrics in metrics["per_class"].values()])
    return sorted(np.argsort(-supports, kind="stable")[:max_classes].tolist())


def _build_confusion_rows(metrics: JsonObject, class_indices: list[int]) -> list[JsonObject]:
    """Return each class's metrics, its `name`, and its `cells` of the matrix as (count, fraction of the class)."""
    classes = list(metrics["per_class"].items())
    rows = []
    for class_index in class_indices:
        name, class_metrics = classes[class_index]
        counts = [metrics["confusion_matrix"][class_index][predicted_index] for predicted_index in class_indices]
        cells = [(count, count / (class_metrics["support"] or 1)) for count in counts]
        rows.append(class_metrics | {"name": name, "cells": cells})
    return rows


def _build_regression_variables(
    analysis: ReportAnalysis, metadata: TreeMetadata, target_indices: list[int]
) -> dict[str, object]:
    if not len(analysis.targets):  # no sampled row is out of bag
        return {"target_charts": []}
    target_charts = []
    for target_index in target_indices:
        targets = analysis.targets[:, target_index]
        predictions = analysis.predictions[:, target_index]
        axis_label = "Actual"
        if not metadata.has_scalar_output:
            axis_label += f" {format_truncated_text(metadata.output_names[target_index])}"
        scatter_chart = charts.plot_actual_vs_predicted(targets, predictions, axis_label)
        target_charts.append((scatter_chart, charts.plot_residuals(targets, predictions)))
    return {"target_charts": target_charts}


def _plot_permutation_importances(schema: Schema, importances: PermutationImportances) -> Markup:
    direction = "Increase" if importances.scoring in _LOSS_METRICS else "Decrease"
    axis_label = f"{direction} in {_METRIC_TITLES[importances.scoring]}"
    decreases = importances.score_decreases
    return _plot_importances(schema, importances.columns, decreases.mean(axis=1), decreases.std(axis=1), axis_label)


def _plot_importances(
    schema: Schema, columns: Array, importances: Array, standard_deviations: Array | None, axis_label: str
) -> Markup:
    """Plot the most important of `columns`, in descending order."""
    top_indices = np.argsort(-importances, kind="stable")[:_MAX_IMPORTANCE_BARS]
    names = [schema.get_column_name(column) for column in columns[top_indices]]
    errors = None if standard_deviations is None else standard_deviations[top_indices]
    return charts.plot_bar_chart(names, importances[top_indices], errors, axis_label)
