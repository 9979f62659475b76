"""Format values for display, and render the Jinja templates. A template escapes every value that is not `Markup`."""

import math
from typing import Any, TypeAlias

import jinja2
import numpy as np

from daskforest.core.dtypes import Array
from daskforest.core.schema import ColumnType, Schema
from daskforest.core.text import escape_unprintable
from daskforest.runtime.memory import format_bytes

JsonObject: TypeAlias = dict[str, Any]  # a model's training history or scores, whose keys are in docs/

_MAX_DURATION_SECONDS = 1e8  # about three years
_MIN_GROUPED_MAGNITUDE = 1e4  # from here, a number has thousands separators
_MIN_SCIENTIFIC_MAGNITUDE = 1e15
_MIN_COLUMN_VALUE_DIGITS = 7


def format_truncated_text(value: object, max_characters: int = 60) -> str:
    """Convert a name or a label to text, escape its unprintable characters, and truncate it with an ellipsis."""
    text = escape_unprintable(str(value))
    return text if len(text) <= max_characters else text[: max_characters - 1] + "…"


def format_number(value: float | None) -> str:
    """Format an integer or a large number in full, any other with four significant digits, and None or NaN as n/a."""
    if value is None or math.isnan(value):
        return "n/a"
    if abs(value) < _MIN_SCIENTIFIC_MAGNITUDE and (abs(value) >= _MIN_GROUPED_MAGNITUDE or value == int(value)):
        return f"{value:,.0f}"
    return f"{value:.4g}"


def format_percent(fraction: float) -> str:
    """Format `fraction` with one decimal, without rounding a positive value to 0."""
    if fraction == 0 or fraction >= 0.0005:
        return f"{fraction:.1%}"
    return "<0.1%"


def get_bin_edges(schema: Schema, feature: int) -> Array:
    """Return a view of the bin edges of one feature."""
    return schema.bin_edges[schema.edge_offsets[feature] : schema.edge_offsets[feature + 1]]


def is_date_column(schema: Schema, column: int) -> bool:
    """Guess by magnitude, because the schema does not distinguish dates from durations and times of day."""
    feature = schema.get_feature_index(column)
    if schema.column_types[column] != ColumnType.TIME or feature is None:
        return False
    return bool((np.abs(get_bin_edges(schema, feature)) > _MAX_DURATION_SECONDS).any())


def format_column_value(value: float, schema: Schema, column: int) -> str:
    """Format a value or a threshold of `column`, with enough digits to distinguish it from nearby values."""
    if is_date_column(schema, column):
        return str(np.datetime64(int(value // 1), "s")).replace("T", " ").removesuffix(" 00:00:00")
    if _MIN_GROUPED_MAGNITUDE <= abs(value) < _MIN_SCIENTIFIC_MAGNITUDE:
        n_digits = max(_MIN_COLUMN_VALUE_DIGITS, len(f"{value:.0f}") + 1)  # at least one decimal
        text = f"{value:,.{n_digits}g}"
    else:
        text = f"{value:.{_MIN_COLUMN_VALUE_DIGITS}g}"
    return f"{text} s" if schema.column_types[column] == ColumnType.TIME else text


_ENVIRONMENT = jinja2.Environment(
    loader=jinja2.PackageLoader("daskforest.report"),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_ENVIRONMENT.filters |= {
    "format_text": format_truncated_text,
    "format_number": format_number,
    "format_percent": format_percent,
    "format_bytes": format_bytes,
}


def render_template(template_name: str, **variables: object) -> str:
    """Render a file of templates/. A variable that it uses and that is not passed raises an error."""
    return _ENVIRONMENT.get_template(template_name).render(**variables)
