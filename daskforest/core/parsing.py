"""The text formats that training inferred for a table, such as decimal marks, units and date orders.

A model stores them, so that prediction parses its input as training did.
"""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Literal, get_args

DECIMAL_MARKS = (".", ",")
FIELD_ORDERS = ("DMY", "MDY", "YMD")  # of the day, the month and the year in a date

ValueType = Literal["number", "boolean", "time"]
TimeType = Literal["zoned", "unzoned", "duration"]  # a time of day is a duration since midnight

_NUMBER_PATTERN = re.compile(r"[-+]?[0-9]+(\.[0-9]*)?([eE][-+]?[0-9]+)?")


@dataclass(frozen=True)
class ColumnFormat:
    """The text format of one column. A setting is None if no value in the training data determined it."""

    value_type: ValueType
    unit: str | None = None  # normalized, such as "kg", "$" or "%"
    decimal_mark: str | None = None  # one of DECIMAL_MARKS
    is_integer: bool = False
    is_empty: bool = False  # all values are missing, so `value_type` is arbitrary
    time_type: TimeType | None = None
    date_format: str | None = None  # as for strptime; it is tried before the built-in formats
    field_order: str | None = None  # one of FIELD_ORDERS
    century_start: int | None = None  # the first of the 100 years that two-digit years denote


@dataclass(frozen=True)
class TextFormats:
    """The text formats of a whole table.

    All fields have their defaults for a table of plain numbers and categories, and for a schema that was saved before
    the field existed.
    """

    column_formats: Mapping[int, ColumnFormat] = field(default_factory=dict, hash=False)  # by column
    target_formats: Mapping[int, ColumnFormat] = field(default_factory=dict, hash=False)  # by target
    # By column, the canonical category of each spelling that was merged into it. See `core.letter_case`.
    category_aliases: Mapping[int, Mapping[str, str]] = field(default_factory=dict, hash=False)
    column_labels: tuple[str, ...] | None = None  # column names that are not strings, such as integers, as text
    decimal_mark: str | None = None  # of the whole table, for ambiguous values such as 1,234
    headerless_column_count: int | None = None  # of the training files, if they were CSV files without a header
    applies_na_everywhere: bool = False  # if False, `ParseOptions.na_values` applies to CSV files only

    def is_valid(self, column_count: int) -> bool:
        """Return whether these formats, as loaded from a file, are valid for a table of `column_count` columns."""
        formats = [*self.column_formats.values(), *self.target_formats.values()]
        return (
            all(0 <= column < column_count for column in (*self.column_formats, *self.category_aliases))
            and (self.column_labels is None or len(self.column_labels) == column_count)
            and all(map(_is_valid_column_format, formats))
            and self.decimal_mark in (None, *DECIMAL_MARKS)
        )


def _is_valid_column_format(column_format: ColumnFormat) -> bool:
    return (
        column_format.value_type in get_args(ValueType)
        and column_format.time_type in (None, *get_args(TimeType))
        and column_format.field_order in (None, *FIELD_ORDERS)
        and column_format.decimal_mark in (None, *DECIMAL_MARKS)
    )


def parse_numeric_na_values(na_values: Iterable[str]) -> list[float]:
    """Return the missing-value markers that are numbers. They match by value, so "-999" also matches -999.0."""
    return [float(text) for text in na_values if _NUMBER_PATTERN.fullmatch(text)]
