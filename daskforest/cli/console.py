"""Terminal output. Results go to standard output, and logs and progress go to standard error."""

import json
import logging
import sys
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import typer
from rich.console import Console
from rich.progress import BarColumn, Progress, TaskID, TaskProgressColumn, TextColumn, TimeElapsedColumn

from daskforest.core.text import escape_unprintable
from daskforest.engine.overlap import TrainingOverlap
from daskforest.runtime.runner import ProgressCallback

logger = logging.getLogger("daskforest")

Scores = dict[str, Any]  # the JSON output of `daskforest evaluate`, or a subset of its keys

_PROGRESS_LOG_INTERVAL_SECONDS = 5
_MAX_CONFUSION_COLUMNS = 12  # of the confusion matrix as text; --json has all of them
_PER_CLASS_METRICS = ("precision", "recall", "f1")
_SEPARATELY_PRINTED_SCORES = ("per_class", "confusion_matrix", "training_data", "training_overlap", "out_of_bag")


def print_json(fields: Mapping[str, object]) -> None:
    typer.echo(json.dumps(fields, indent=2))


def print_fields(fields: Mapping[str, object]) -> None:
    """Print one line per field, with the values aligned."""
    name_width = max(map(len, fields))
    for name, value in fields.items():
        typer.echo(f"{name:{name_width}}  {escape_unprintable(_format_field_value(value))}")


def _format_field_value(value: object) -> str:
    if isinstance(value, float):
        return f"{value:.6g}"
    if type(value) is int:  # not a bool
        return f"{value:,}"
    return str(value)


def print_table(rows: list[list[str]]) -> None:
    """Print a blank line, and then `rows` in right-aligned columns."""
    rows = [list(map(escape_unprintable, row)) for row in rows]
    column_widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ["  ".join(map(str.rjust, row, column_widths)) for row in rows]
    typer.echo("\n" + "\n".join(lines))


def print_scores(scores: Scores) -> None:
    """Print scores as text: any out-of-bag scores, any warning about training data, the metrics, and the classes."""
    if scores.get("out_of_bag") is not None:
        typer.echo("Out-of-bag scores, which estimate those on new rows:")
        print_scores(scores["out_of_bag"])
        typer.echo()
    overlap = TrainingOverlap(scores.get("training_data", False), scores.get("training_overlap", 0.0))
    warning = overlap.format_warning()
    if warning is not None:
        typer.echo(f"{warning}:")
    metrics = {name: value for name, value in scores.items() if name not in _SEPARATELY_PRINTED_SCORES}
    if metrics.get("positive_class") is None:
        metrics.pop("positive_class", None)
    print_fields(metrics)
    if "per_class" in scores:
        _print_class_scores(scores["per_class"], scores["confusion_matrix"])


def _print_class_scores(scores_by_label: dict[str, dict[str, float]], confusion_matrix: list[list[float]]) -> None:
    """Print one line per class, with its scores and its row of the confusion matrix."""
    confusion_titles = [f"as {label}" for label in list(scores_by_label)[:_MAX_CONFUSION_COLUMNS]]
    rows = [["class", *_PER_CLASS_METRICS, "support", *confusion_titles]]
    for (label, class_scores), confusion_row in zip(scores_by_label.items(), confusion_matrix, strict=True):
        metric_cells = [f"{class_scores[name]:.4f}" for name in _PER_CLASS_METRICS]
        counts = [class_scores["support"], *confusion_row[:_MAX_CONFUSION_COLUMNS]]
        rows.append([label, *metric_cells, *(f"{count:,.10g}" for count in counts)])
    print_table(rows)


class _StderrHandler(logging.Handler):
    """Looks up `sys.stderr` for every record, because progress bars replace it while they are shown."""

    def emit(self, record: logging.LogRecord) -> None:
        prefix = "warning: " if record.levelno >= logging.WARNING else ""
        sys.stderr.write(f"{prefix}{escape_unprintable(record.getMessage())}\n")


class _ProgressBars:
    """A `ProgressCallback` that shows one bar per unfinished stage."""

    def __init__(self, progress: Progress) -> None:
        self._progress = progress
        self._bar_ids: dict[str, TaskID] = {}

    def __call__(self, stage_name: str, n_completed: int, n_total: int) -> None:
        if stage_name not in self._bar_ids:
            # Without a total, the bar pulses until there is progress to show.
            self._bar_ids[stage_name] = self._progress.add_task(stage_name, total=None)
        if n_completed:
            self._progress.update(self._bar_ids[stage_name], completed=n_completed, total=n_total)
        if n_completed >= n_total:
            self._progress.remove_task(self._bar_ids.pop(stage_name))


class _ProgressLogger:
    """A `ProgressCallback` that logs a percentage, at most once per `_PROGRESS_LOG_INTERVAL_SECONDS`."""

    def __init__(self) -> None:
        self._last_log_time = time.monotonic()

    def __call__(self, stage_name: str, n_completed: int, n_total: int) -> None:
        if n_completed and time.monotonic() - self._last_log_time >= _PROGRESS_LOG_INTERVAL_SECONDS:
            self._last_log_time = time.monotonic()
            logger.info("%s: %d%%", stage_name, 100 * n_completed // n_total)


@contextmanager
def show_progress() -> Iterator[ProgressCallback]:
    """Print the library's log, and yield a callback that shows progress: as bars on a terminal, otherwise as lines."""
    handler = _StderrHandler()
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    try:
        if sys.stderr.isatty():
            columns = (TextColumn("{task.description}"), BarColumn(), TaskProgressColumn(), TimeElapsedColumn())
            with Progress(*columns, console=Console(stderr=True), transient=True, redirect_stdout=False) as progress:
                yield _ProgressBars(progress)
        else:
            yield _ProgressLogger()
    finally:
        logger.removeHandler(handler)
