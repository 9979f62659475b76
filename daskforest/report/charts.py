"""The report's charts, as inline SVG in which labels remain text.

Each `plot_` function is written to draw on the `Axes` in its first parameter. `_render_as_svg` supplies that argument,
so callers omit it and receive an <svg> element.
"""

import io
import warnings
from collections.abc import Callable, Sequence
from functools import wraps
from typing import Concatenate, ParamSpec

import matplotlib.style
import numpy as np
from markupsafe import Markup
from matplotlib import dates, ticker
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from daskforest.core.arithmetic import divide_rounding_up
from daskforest.core.dtypes import Array
from daskforest.core.schema import ColumnType
from daskforest.explain.dependence import DependenceCurve
from daskforest.metrics.scores import ClassificationScoreAccumulator
from daskforest.model.metadata import ModelMetadata
from daskforest.report.rendering import JsonObject, format_number, format_truncated_text, is_date_column

ChartParams = ParamSpec("ChartParams")

_GREEN = "#2f7d5b"
_ORANGE = "#d9822b"
_BLUE = "#3b6fb6"
_GRAY = "#9aa3a0"
_COLORS = [_GREEN, _ORANGE, _BLUE, "#c2453d", "#8a63b8", "#8c6a4f", "#d36ba6", "#5c6663", "#a8a832", "#2fa7b8"]

MAX_PLOTTED_OUTPUTS = len(_COLORS)

_STYLE = {
    "svg.fonttype": "none",
    "svg.hashsalt": "daskforest",  # makes element ids reproducible
    "text.parse_math": False,  # otherwise a name with dollar signs would be parsed as a formula
    "font.size": 8.5,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": _GRAY,
    "axes.prop_cycle": f"cycler(color={_COLORS})",
    "axes.formatter.limits": (-4, 7),
    "legend.frameon": False,
    "legend.fontsize": 7.5,
}
_FIGURE_INCHES = (4.3, 3.0)
_EMPTY_SVG_METADATA = dict.fromkeys(["Creator", "Date", "Format", "Type"])

# Matplotlib cannot lay out an axis of numbers, or of dates, beyond these magnitudes.
_MAX_AXIS_VALUE = 1e300
_MAX_AXIS_SECONDS = 5e10

_MAX_LABEL_CHARACTERS = 24
_MAX_LEGEND_CHARACTERS = 14
_MAX_SCATTER_POINTS = 3000
_MIN_RESIDUAL_GROUP_ROWS = 50
_MAX_RESIDUAL_GROUPS = 20


def _render_as_svg(draw: Callable[Concatenate[Axes, ChartParams], None]) -> Callable[ChartParams, Markup]:
    """Convert a function that draws on axes to one that returns an <svg> element. Matplotlib escapes its text."""

    @wraps(draw)
    def render_chart(*args: ChartParams.args, **kwargs: ChartParams.kwargs) -> Markup:
        buffer = io.StringIO()
        with matplotlib.style.context(["default", _STYLE]), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Glyph .* missing")  # the browser draws the text, with its own fonts
            figure = Figure(_FIGURE_INCHES, layout="constrained")
            draw(figure.subplots(), *args, **kwargs)
            figure.savefig(buffer, format="svg", dpi=200, metadata=_EMPTY_SVG_METADATA)
        document = buffer.getvalue()
        return Markup(document[document.index("<svg") :])  # without the XML prolog

    return render_chart


def _format_label(text: object) -> str:
    return format_truncated_text(text, _MAX_LABEL_CHARACTERS)


@_render_as_svg
def plot_roc_curves(
    axes: Axes, scores: ClassificationScoreAccumulator, metadata: ModelMetadata, class_indices: Sequence[int]
) -> None:
    """Plot each class against the rest. A class whose curve is undefined is omitted."""
    lines = []
    labels = []
    for class_index in class_indices:
        curve = scores.compute_roc_curve(class_index)
        if curve is not None:
            false_positive_rates, true_positive_rates, area = curve
            lines += axes.plot(false_positive_rates, true_positive_rates, linewidth=1.4)
            labels.append(f"{_format_label(metadata.classes[class_index])} ({area:.3f})")
    axes.plot([0, 1], [0, 1], ":", color=_GRAY)
    axes.set(xlabel="False positive rate", ylabel="True positive rate")
    axes.legend(lines, labels, loc="lower right", title="Class (AUC)")


@_render_as_svg
def plot_calibration_curve(axes: Axes, scores: ClassificationScoreAccumulator) -> None:
    """Plot observed frequency against predicted probability. A marker's area shows its bin's fraction of the rows."""
    probabilities, frequencies, weight_fractions = scores.compute_calibration_curve()
    axes.plot([0, 1], [0, 1], ":", color=_GRAY)
    axes.plot(probabilities, frequencies, color=_GREEN, linewidth=1.2)
    axes.scatter(probabilities, frequencies, s=8 + 160 * weight_fractions, c=_GREEN)
    axes.set(xlabel="Predicted probability", ylabel="Observed frequency")


@_render_as_svg
def plot_actual_vs_predicted(axes: Axes, targets: Array, predictions: Array, y_label: str) -> None:
    """Plot one regression target against its predictions, with the identity line."""
    _draw_scatter(axes, predictions, targets)
    limits = [predictions.min(), predictions.max()]
    axes.plot(limits, limits, ":", color="black", linewidth=1)
    axes.set(xlabel="Predicted", ylabel=_format_label(y_label))


@_render_as_svg
def plot_residuals(axes: Axes, targets: Array, predictions: Array) -> None:
    """Plot residuals against predictions, with the 5%, 50% and 95% quantiles of groups of similar predictions."""
    residuals = targets - predictions
    _draw_scatter(axes, predictions, residuals)
    n_groups = np.clip(len(targets) // _MIN_RESIDUAL_GROUP_ROWS, 1, _MAX_RESIDUAL_GROUPS)
    groups = np.array_split(predictions.argsort(), n_groups)
    group_centers = [np.median(predictions[rows]) for rows in groups]
    for quantile, line_style in ((0.05, "--"), (0.5, "-"), (0.95, "--")):
        group_quantiles = [np.quantile(residuals[rows], quantile) for rows in groups]
        axes.plot(group_centers, group_quantiles, line_style, color=_ORANGE, linewidth=1.2)
    axes.axhline(0, linestyle=":", color="black", linewidth=1)
    axes.set(xlabel="Predicted", ylabel="Residual (actual - predicted)")


def _draw_scatter(axes: Axes, x_values: Array, y_values: Array) -> None:
    """Draw evenly spaced points as a raster image, which keeps the file small."""
    stride = divide_rounding_up(len(x_values), _MAX_SCATTER_POINTS)
    axes.scatter(x_values[::stride], y_values[::stride], s=5, c=_GREEN, alpha=0.3, linewidths=0, rasterized=True)


@_render_as_svg
def plot_bar_chart(axes: Axes, names: Sequence[str], values: Array, errors: Array | None, x_label: str) -> None:
    """Plot horizontal bars from top to bottom, with optional error bars."""
    n_bars = len(names)
    assert isinstance(axes.figure, Figure)
    axes.figure.set_size_inches(6.2, 0.7 + 0.19 * max(n_bars, 4))
    axes.barh(range(n_bars), values, height=0.7, xerr=errors, color=_GREEN, error_kw={"linewidth": 0.8})
    axes.set_yticks(range(n_bars), [_format_label(name) for name in names])
    axes.set(xlabel=x_label, ylim=(max(n_bars, 1) - 0.4, -0.6))


@_render_as_svg
def plot_partial_dependence(
    axes: Axes, curve: DependenceCurve, metadata: ModelMetadata, output_indices: Sequence[int], has_legend: bool
) -> None:
    """Plot one series for each of `output_indices`: lines for a numeric column, and points for categories."""
    averages = curve.averages[:, output_indices]
    quantity = "prediction" if metadata.params.is_regression else "probability"
    if len(output_indices) > 1:
        averages = averages - averages.mean(axis=0)  # otherwise the offsets between the series would flatten them all
        axis_label = f"Change in mean {quantity}"
    elif metadata.params.is_regression:
        axis_label = f"Mean {quantity}"
    else:
        axis_label = f"Mean {quantity} of {_format_label(metadata.classes[output_indices[0]])}"

    column_type = metadata.schema.column_types[curve.column]
    if column_type == ColumnType.CATEGORY:
        lines = _draw_categorical_dependence(axes, curve.grid_values.tolist(), averages, axis_label)
    elif column_type == ColumnType.BOOLEAN:
        categories = [None if np.isnan(value) else str(bool(value)).lower() for value in curve.grid_values]
        lines = _draw_categorical_dependence(axes, categories, averages, axis_label)
    else:
        has_dates = is_date_column(metadata.schema, curve.column)
        lines = _draw_numeric_dependence(axes, curve.grid_values, averages, axis_label, has_dates)

    if has_legend and len(output_indices) > 1:
        labels = [format_truncated_text(metadata.output_names[i], _MAX_LEGEND_CHARACTERS) for i in output_indices]
        has_short_labels = max(map(len, labels)) < 6
        axes.figure.legend(lines, labels, loc="outside upper center", ncols=5 if has_short_labels else 3)


def _draw_categorical_dependence(
    axes: Axes, categories: Sequence[str | None], averages: Array, axis_label: str
) -> list[Line2D]:
    """Draw a row for each category, sorted by the first series. None is the missing value."""
    sort_indices = np.argsort(averages[:, 0], kind="stable")
    labels = ["(missing)" if category is None else _format_label(category) for category in categories]
    lines = axes.plot(averages[sort_indices], range(len(labels)), "o", markersize=4)
    axes.set_yticks(range(len(labels)), [labels[index] for index in sort_indices], size=7.5)
    axes.locator_params("x", nbins=5)
    axes.grid(axis="y", color="#eceeed")
    axes.set_xlabel(axis_label)
    return lines


def _draw_numeric_dependence(
    axes: Axes, grid_values: Array, averages: Array, axis_label: str, has_dates: bool
) -> list[Line2D]:
    """Draw a line for each series. Its average for the missing value is a diamond to the right of the axes."""
    is_missing = np.isnan(grid_values)
    present_values = grid_values[~is_missing]
    has_date_axis = has_dates and (np.abs(present_values) < _MAX_AXIS_SECONDS).all()
    if has_date_axis:
        x_values = present_values.astype("datetime64[s]")
    else:
        x_values = present_values.clip(-_MAX_AXIS_VALUE, _MAX_AXIS_VALUE)
    lines = axes.plot(x_values, averages[~is_missing], marker="o", markersize=2.5, linewidth=1.4)
    for missing_averages in averages[is_missing]:
        for line, average in zip(lines, missing_averages, strict=True):
            transform = axes.get_yaxis_transform()  # x is a fraction of the axes' width
            axes.plot(1.04, average, "D", color=line.get_color(), markersize=4, transform=transform, clip_on=False)
            axes.update_datalim([(0, average)], updatex=False)
    if has_date_axis:
        axes.xaxis.set_major_formatter(dates.ConciseDateFormatter(axes.xaxis.get_major_locator()))
    axes.set_ylabel(axis_label)
    return lines


@_render_as_svg
def plot_error_by_tree_count(axes: Axes, points: Array, y_label: str) -> None:
    """Plot `points[n, 2]`, each of which is a number of trees and an error."""
    tree_counts, errors = points.T
    axes.plot(tree_counts, errors, linewidth=1.6, marker="o", markersize=2)
    _format_tree_count_axes(axes, y_label)


@_render_as_svg
def plot_loss_by_iteration(axes: Axes, losses: dict[str, list[float]]) -> None:
    """Plot the training loss of boosting, and the validation loss if there is one."""
    for name, values in losses.items():
        axes.plot(np.minimum(values, _MAX_AXIS_VALUE), linewidth=1.6, label=name.capitalize())
    axes.set(xlabel="Iterations", ylabel="Loss")
    axes.legend()


@_render_as_svg
def plot_fitness_by_generation(axes: Axes, fitness: dict[str, list[float]]) -> None:
    """Plot the best and the mean fitness of each generation."""
    axes.plot(fitness["best"], linewidth=1.8, label="Best", zorder=3)
    axes.plot(fitness["mean"], linewidth=0.7, label="Mean", zorder=2)
    axes.set(xlabel="Generation", ylabel="Fitness")
    axes.legend(loc="lower right")


@_render_as_svg
def plot_score_histories(axes: Axes, search_history: JsonObject) -> None:
    """Plot each candidate's score by number of trees. Candidates that differ only in that number share a line."""
    candidates = search_history["candidates"]
    pruned_candidates = [candidate for candidate in candidates if candidate["drop_reason"]]
    completed_candidates = [candidate for candidate in candidates if not candidate["drop_reason"]]
    _draw_score_histories(axes, pruned_candidates, "Pruned", _GRAY, marker="x", line_width=0.6)
    _draw_score_histories(axes, completed_candidates, "Completed", _BLUE, marker="o", line_width=0.6)
    _draw_score_histories(axes, [candidates[search_history["best"]]], "Best", _ORANGE, marker="o", line_width=2)
    _format_tree_count_axes(axes, search_history["metric"])
    axes.legend()


def _draw_score_histories(
    axes: Axes, candidates: list[JsonObject], label: str, color: str, marker: str, line_width: float
) -> None:
    """Draw a line for each candidate, with a marker at its end. The key `trail` holds (trees, score) pairs."""
    histories = [np.array(candidate["trail"]) for candidate in candidates if candidate["trail"]]
    if not histories:
        return
    # One path with NaN separators is much smaller than a path for each candidate.
    points = np.concatenate([np.vstack([history, [np.nan, np.nan]]) for history in histories])
    axes.plot(*points.T, color=color, linewidth=line_width, alpha=0.8)
    final_points = np.array([history[-1] for history in histories])
    axes.plot(*final_points.T, marker, color=color, markersize=4, label=label)


def _format_tree_count_axes(axes: Axes, y_label: str) -> None:
    axes.set(xscale="log", xlabel="Trees", ylabel=y_label)
    axes.xaxis.set_major_locator(ticker.LogLocator(subs=(1, 2, 5)))
    axes.xaxis.set_major_formatter(lambda value, _position: format_number(value))
    axes.xaxis.set_minor_formatter(ticker.NullFormatter())
