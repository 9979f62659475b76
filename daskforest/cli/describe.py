"""Descriptions of schemas, models and resources, for logs and text output."""

from collections.abc import Callable, Mapping, Sequence, Sized
from functools import partial
from numbers import Real
from typing import TypeVar

from daskforest.core.dtypes import Array
from daskforest.core.params import TaskType
from daskforest.core.schema import ColumnType, Schema
from daskforest.runtime.memory import format_bytes
from daskforest.runtime.runner import Runner

ItemT = TypeVar("ItemT")

_MAX_LISTED_ITEMS = 12
_COLUMN_TYPE_NAMES = {
    ColumnType.NUMBER: "numeric",
    ColumnType.CATEGORY: "categorical",
    ColumnType.BOOLEAN: "boolean",
    ColumnType.TIME: "date or time",
}


def describe_task(schema: Schema, task: TaskType) -> str:
    """Return text such as "classification of 'y' into 2 classes: no, yes"."""
    target = schema.target
    target_names = "y" if target.names is None else ", ".join(map(repr, target.names))
    if task == "regression" or target.classes is None:
        return f"regression on {target_names}"
    labels = _format_list(target.classes.tolist(), str)
    return f"classification of {target_names} into {len(target.classes):,} classes: {labels}"


def describe_columns(schema: Schema) -> dict[str, str]:
    """Return a line for each kind of column that the table has, by a title such as "numeric columns"."""
    lines = {}
    feature_types = schema.column_types[schema.feature_columns]
    for column_type, type_name in _COLUMN_TYPE_NAMES.items():
        column_indices = schema.feature_columns[feature_types == column_type]
        if len(column_indices):
            names = _format_list(column_indices, partial(_describe_column, schema))
            lines[f"{type_name} columns"] = f"{len(column_indices):,}: {names}"
    n_constant_columns = schema.n_columns - schema.n_features
    if n_constant_columns:
        lines["constant columns"] = f"{n_constant_columns:,}, which the model cannot use"
    if schema.pooled_columns:
        names = _format_list(schema.pooled_columns, schema.get_column_name)
        lines["pooled columns"] = f"{names} (their rarest categories share one bin)"
    return lines


def describe_workers(runner: Runner) -> str:
    """Return text such as "4 threads and a GPU" or "2 worker(s) of 4 threads"."""
    resources = runner.resources
    description = f"{resources.n_threads} threads" if resources.n_threads > 1 else "1 thread"
    if resources.gpu_bytes > 0:
        description += " and a GPU"
    if runner.client is None:
        return description
    return f"{resources.n_workers} worker(s) of {description}"


def format_tree_count(ensemble: Sized) -> str:
    noun = "trees" if len(ensemble) > 1 else "tree"
    return f"{len(ensemble):,} {noun}"


def format_fields_for_display(fields: Mapping[str, object]) -> dict[str, object]:
    """Convert JSON fields for text output: {"disk_bytes": 2000, "max_bins": 9} to {"disk": "2 kB", "max bins": 9}."""
    displayed_fields = {}
    for name, value in fields.items():
        if name.endswith("_bytes") and isinstance(value, Real):
            value = format_bytes(float(value))
        displayed_fields[name.removesuffix("_bytes").replace("_", " ")] = value
    return displayed_fields


def _describe_column(schema: Schema, column_index: int) -> str:
    name = schema.get_column_name(column_index)
    categories = schema.categories.get(column_index)
    return name if categories is None else f"{name} ({len(categories):,} categories)"


def _format_list(items: Sequence[ItemT] | Array, format_item: Callable[[ItemT], str]) -> str:
    text = ", ".join(map(format_item, items[:_MAX_LISTED_ITEMS]))
    if len(items) > _MAX_LISTED_ITEMS:
        text += f" and {len(items) - _MAX_LISTED_ITEMS:,} more"
    return text
