"""Infer the type and format of a text column from its `TextProfile`. This is the only type inference for text.

A column is read as numbers, booleans or times if its values conform to that type. An *outlier* is a value that does
not. A column with outliers is either categorical or, if it evidently holds quantities, an error that names the first
outlier. The property names that are passed to `profile.count` are defined in `text_profile`.
"""

import re
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import NamedTuple

from daskforest.core.errors import DataError
from daskforest.core.parsing import DECIMAL_MARKS, FIELD_ORDERS, ColumnFormat, ValueType
from daskforest.readers.file_options import FileOptions
from daskforest.readers.text_numbers import is_currency
from daskforest.readers.text_profile import (
    MAX_CATEGORY_VALUES,
    MAX_OTHER_UNITS,
    MAX_OUTLIER_VALUES,
    Occurrence,
    TextProfile,
)
from daskforest.readers.text_times import TIME_TYPES, get_format_field_order

TIME_TYPE_DESCRIPTIONS = {
    "zoned": "times with a time zone",
    "unzoned": "dates or times with no time zone",
    "duration": "durations or times of day",
}

_TYPED_FRACTION = 0.9  # a column with this fraction of numbers or times is never a category by default
_MIN_CATEGORY_FRACTION = 0.05  # text in a smaller fraction of the rows is an error among numbers, not a category
_MAX_PADDED_FRACTION = 0.01  # of zero-padded values; above it, a column with outliers holds identifiers
_MIN_YEAR_COUNT_RATIO = 4  # another field order must give this many times as many distinct years to support YMD
_ORDER_FORMATS = {"DMY": "%d/%m/%Y", "MDY": "%m/%d/%Y", "YMD": "%Y/%m/%d"}
# Two-digit years below 36 are in the 2000s and those from 69 in the 1900s. The others need the rest of the column.
_FIRST_UNCERTAIN_YEAR = 36
_FIRST_CERTAIN_YEAR = 69
_MIN_CENTURY_DISTANCE = 20  # in years, from the last year in the 2000s to the first uncertain year
_MID_CENTURY = 50


class DecimalContext(NamedTuple):
    """The whole table's evidence for how to read values such as 1,234, which fit both decimal marks."""

    observed_marks: frozenset[str] = frozenset()  # those that other values require
    ambiguous_characters: str = ""  # with no other evidence, such a value is an error if it has one of these

    @property
    def certain_mark(self) -> str | None:
        """The decimal mark that the evidence proves, or None.

        A comma is certain only in a file that is delimited by semicolons. Elsewhere, a value such as 1,2 may be a list.
        """
        if self.observed_marks == {"."} or (self.observed_marks == {","} and "." in self.ambiguous_characters):
            return min(self.observed_marks)
        return None


@dataclass(frozen=True)
class ColumnInference:
    """The inference rules, applied to one column: call `infer_type`, and then `infer_format`."""

    profile: TextProfile
    description: str  # for messages, such as "column 'price'"
    categorical_name: str | None  # what to pass to --categorical; None if the column must not be a category
    trained_format: ColumnFormat | None  # how the column was read in training
    options: FileOptions
    describe_row: Callable[[int], str]

    def infer_type(self) -> ValueType | None:
        """Return None for a category. Raise DataError for numbers or times among which some values are neither."""
        profile = self.profile
        value_count = profile.count("value")
        if value_count == 0 or self._is_ignored():
            return "number"
        if profile.count("boolean") == value_count:
            return "boolean"
        time_count = self.count_times() + profile.count("unreadable timestamp")
        is_time = time_count > profile.count("number") or time_count >= _TYPED_FRACTION * value_count
        if time_count == profile.count("number") == 0:
            is_time = self._is_trained_as_time
        return self._resolve_time_column(time_count) if is_time else self._resolve_number_column()

    @property
    def _is_trained_as_time(self) -> bool:
        return self.trained_format is not None and self.trained_format.value_type == "time"

    def count_times(self) -> int:
        """Return the number of rows that hold times.

        `5m` is a duration only together with a value such as `2h 5m`, or in a column that held times in training.
        """
        time_count = self.profile.count("time")
        return time_count if self._is_trained_as_time or time_count > self.profile.count("number or duration") else 0

    def _is_ignored(self) -> bool:
        """A column that had no values in training, and so no type, may hold any text at prediction."""
        was_empty = self.trained_format is not None and self.trained_format.is_empty
        return was_empty and self.profile.count("number") < self.profile.count("value")

    def has_few_distinct_values(self, value_type: ValueType) -> bool:
        """Tell whether the values of a type are few and repeated, so that a category would lose nothing."""
        distinct_count = len(self.profile.conforming[value_type])
        return distinct_count <= MAX_CATEGORY_VALUES and 2 * distinct_count <= self.profile.count(value_type)

    def _is_category(self, value_type: ValueType, typed_count: int, outlier_value_count: int) -> bool:
        """Return whether a column in which only `typed_count` rows conform to `value_type` is categorical."""
        if self.categorical_name is None:
            return False
        profile = self.profile
        typed_fraction = typed_count / profile.count("value")
        is_category_like = self.has_few_distinct_values(value_type) and not profile.count("requires .")
        if is_category_like and typed_fraction <= 1 - _MIN_CATEGORY_FRACTION:
            return True
        is_varied = len(profile.conforming[value_type]) > MAX_CATEGORY_VALUES
        if outlier_value_count <= MAX_OUTLIER_VALUES:
            return not is_varied and typed_fraction <= 0.5
        # Identifiers may be mostly whole numbers, but are seldom dates, fractions or quantities with a unit.
        is_measured = (
            value_type == "time" or self.list_required_marks() or any(unit.name for unit in profile.known_units)
        )
        return typed_fraction < (0.5 if is_varied and is_measured else _TYPED_FRACTION)

    def _resolve_time_column(self, time_count: int) -> ValueType | None:
        """Return "time", or None for a categorical column. Raise DataError for outliers or mixed time types."""
        profile = self.profile
        if outliers := profile.outliers["time"]:
            if self._is_category("time", time_count, len(outliers)):
                return None
            outlier = min(outliers.values())
            remedy = f"--na {outlier.first_value!r} if it means missing"
            if profile.count("unreadable timestamp"):
                outlier = profile.properties["unreadable timestamp"]
                remedy = "--date-format"
            raise self._build_error("dates or times", outlier, remedy)
        present = sorted((name for name in TIME_TYPES if profile.count(name)), key=profile.count, reverse=True)
        if len(present) > 1:
            content = TIME_TYPE_DESCRIPTIONS[present[0]]
            raise self._build_error(content, profile.properties[present[1]], None, "write all values alike")
        return "time"

    def _resolve_number_column(self) -> ValueType | None:
        """Return "number", or None for a categorical column. Raise DataError for outliers or mixed units."""
        units = self._count_units()
        main_unit = max(units, key=lambda name: units[name].row_count, default="")
        if self.categorical_name is not None and self._has_categorical_numbers(units, main_unit):
            return None
        if outliers := self.profile.outliers["number"]:
            first_outlier = min(outliers.values())
            raise self._build_error("numbers", first_outlier, f"--na {first_outlier.first_value!r} if it means missing")
        trained_unit = None if self.trained_format is None else self.trained_format.unit
        if trained_unit:
            main_unit = trained_unit
            units.pop("", None)  # a plain number is in the unit of training
        unexpected_units = [occurrence for name, occurrence in units.items() if name != main_unit]
        if unexpected_units:
            content = f"numbers in {main_unit!r}" if main_unit else "numbers with no unit"
            if trained_unit:
                content += " in training"
            raise self._build_error(content, min(unexpected_units), None, "convert the values to one unit")
        return "number"

    def _has_categorical_numbers(self, units: dict[str, Occurrence], main_unit: str) -> bool:
        """Return whether a column that is not mostly times holds categories. `main_unit` is the most frequent unit."""
        profile = self.profile
        outlier_value_count = len(profile.outliers["number"])
        has_mixed_units = len(units) > 1
        max_padded_count = 0.0
        if outlier_value_count or has_mixed_units:
            max_padded_count = _MAX_PADDED_FRACTION * profile.count("value")
        if not self.list_required_marks() and profile.count("zero padded") > max_padded_count:
            return True  # identifiers such as 007
        if self._has_identifiers():
            return True
        other_units = {unit.name for unit in profile.other_units} - {unit.name for unit in profile.known_units}
        if not outlier_value_count and not (other_units and has_mixed_units):
            return False
        is_unit_list_complete = len(profile.other_units) < MAX_OTHER_UNITS
        if main_unit in other_units and is_unit_list_complete:
            has_identifier_suffixes = has_mixed_units and all(unit.is_attached for unit in profile.other_units)
            is_measured = self.list_required_marks() and not self.has_few_distinct_values("number")  # such as 12.5°N
            if has_identifier_suffixes and not is_measured:
                return True  # identifiers such as 12A and 12B
            typed_count = units[main_unit].row_count
        else:
            typed_count = profile.count("number") - profile.count("other unit")
        return self._is_category("number", typed_count, outlier_value_count + len(other_units - {main_unit}))

    def _has_identifiers(self) -> bool:
        """Recognize identifiers that are partly or wholly valid as numbers."""
        profile = self.profile
        value_count = profile.count("value")
        outlier_value_count = len(profile.outliers["number"])
        has_few_distinct_values = self.has_few_distinct_values("number")
        if outlier_value_count and profile.count("IPv4 address") == value_count:
            return True
        if has_few_distinct_values and outlier_value_count and profile.count("version") == value_count:
            return True
        if has_few_distinct_values and profile.count("version") == value_count:
            values = profile.conforming["number"]
            return any(re.fullmatch(r"\d+\.[1-9]", value) and f"{value}0" in values for value in values)  # 3.1 and 3.10
        if has_few_distinct_values and profile.count("other unit") == value_count:  # such as 5A or 2XL
            return not self.list_required_marks() and all(
                unit.is_attached and unit.name.isascii() and len(unit.name) <= 2 for unit in profile.other_units
            )
        plain_count = sum(occurrence.row_count for unit, occurrence in profile.known_units.items() if not unit.name)
        return (
            outlier_value_count + len(profile.other_units) > MAX_OUTLIER_VALUES
            and 2 * profile.count("affixed identifier") > value_count - plain_count
            and profile.count("no mark") == profile.count("number")
        )

    def _count_units(self) -> dict[str, Occurrence]:
        """Return the units by name, in the order of their first rows."""
        occurrences = self.profile.known_units | self.profile.other_units
        row_counts = Counter[str]()
        first_occurrences: dict[str, Occurrence] = {}
        for unit in sorted(occurrences, key=occurrences.__getitem__):
            first_occurrences.setdefault(unit.name, occurrences[unit])
            if unit.is_known or len(self.profile.other_units) < MAX_OTHER_UNITS:  # otherwise the count is not exact
                row_counts[unit.name] += occurrences[unit].row_count
        return {name: first._replace(row_count=row_counts[name]) for name, first in first_occurrences.items()}

    def _build_error(self, content: str, outlier: Occurrence, option: str | None, advice: str = "") -> DataError:
        """Return an error that names the first `outlier`, and suggests the command-line `option` or else `advice`."""
        remedies = [f"pass {option}" if option else advice]
        if self.categorical_name is not None:
            remedies.append(f"pass --categorical {self.categorical_name} (categorical_features) if it holds categories")
        return DataError(
            f"{self.description} holds {content}, but {self._describe_occurrence(outlier)}; {', or '.join(remedies)}"
        )

    def _describe_occurrence(self, occurrence: Occurrence) -> str:
        return f"{self.describe_row(occurrence.first_row)} has {occurrence.first_value!r}"

    def list_required_marks(self) -> set[str]:
        """Return each decimal mark without which some value is not a number, such as the comma for 1,5."""
        return {mark for mark in DECIMAL_MARKS if self.profile.count(f"requires {mark}")}

    def infer_format(self, value_type: ValueType, decimal_context: DecimalContext) -> ColumnFormat:
        """Return how to parse the column as `value_type`. Raise DataError if its values are ambiguous or conflict."""
        if self.profile.count("value") == 0 or self._is_ignored():
            return ColumnFormat("number", is_empty=True)
        if value_type == "boolean":
            return ColumnFormat("boolean")
        if value_type == "time":
            return self._infer_time_format()
        unit = max(self._count_units(), default="") or None
        mark = self._infer_decimal_mark(decimal_context, unit)
        is_integer = not self.profile.count(f"fractional {mark or '.'}")
        return ColumnFormat("number", unit, mark, is_integer)

    def _infer_decimal_mark(self, context: DecimalContext, unit: str | None) -> str | None:
        profile = self.profile
        required_marks = self.list_required_marks()
        if required_marks:
            mark = self.options.decimal or max(
                sorted(required_marks), key=lambda mark: profile.count(f"requires {mark}")
            )
            if conflicting_marks := required_marks - {mark}:
                outlier = profile.properties[f"requires {min(conflicting_marks)}"]
                advice = "write all values with one decimal mark, and check any --decimal"
                raise self._build_error(f"numbers with the decimal mark {mark!r}", outlier, None, advice)
            return mark
        ambiguous_marks = [mark for mark in DECIMAL_MARKS if profile.count(f"ambiguous {mark}")]
        if not ambiguous_marks:
            return self.options.decimal
        trained_mark = None if self.trained_format is None else self.trained_format.decimal_mark
        if known_mark := self.options.decimal or context.certain_mark or trained_mark:
            return known_mark
        # `1.416 km` beside `17 km` is as likely to have a thousands mark, and so is `1.416 €` alone.
        may_be_grouped = ambiguous_marks == ["."] and unit and (profile.count("no mark") > 0 or is_currency(unit))
        if context.observed_marks or may_be_grouped or set(ambiguous_marks) & set(context.ambiguous_characters):
            example = min(profile.properties[f"ambiguous {mark}"] for mark in ambiguous_marks)
            raise DataError(
                f"{example.first_value!r} in {self.description}, {self.describe_row(example.first_row)}, could hold "
                "a decimal mark or a thousands mark; set --decimal"
            )
        return "."

    def _infer_time_format(self) -> ColumnFormat:
        profile = self.profile
        field_order = self._infer_field_order()
        short_years = profile.short_years[field_order or "DMY"] | profile.short_years["format"]
        return ColumnFormat(
            "time",
            time_type=next(name for name in TIME_TYPES if profile.count(name)),
            date_format=profile.date_format if profile.count("formatted") else None,
            field_order=field_order,
            century_start=self._infer_century_start(short_years),
        )

    def _infer_field_order(self) -> str | None:
        """Return the order of day, month and year, or None if it makes no difference to any value."""
        profile = self.profile
        valid_orders = [order for order in FIELD_ORDERS if not profile.count(f"rejects {order}")]
        format_order = get_format_field_order(self.options.date_format or "")
        expected = format_order if profile.count("formatted") or format_order in valid_orders else None
        if self.options.date_format is None and self.trained_format is not None:
            expected = self.trained_format.field_order
        if expected is None and not profile.count("numeric date"):
            return None
        if expected is None and not valid_orders:
            expected = min(FIELD_ORDERS, key=lambda order: profile.count(f"rejects {order}"))
        if expected is not None:
            if expected not in valid_orders:
                content = f"dates in the order {_ORDER_FORMATS[expected]}"
                if (
                    self.options.date_format is None
                    and self.trained_format is not None
                    and self.trained_format.field_order
                ):
                    content += " in training"
                advice = "write all dates in one order, and pass that as --date-format"
                raise self._build_error(content, profile.properties[f"rejects {expected}"], None, advice)
            return expected
        return self._choose_field_order(valid_orders)

    def _choose_field_order(self, valid_orders: list[str]) -> str | None:
        profile = self.profile
        # Except with hyphens, a leading two-digit year is rare. It is considered only if the other
        # order gives many more distinct years.
        year_count = len(profile.short_years[valid_orders[0]])
        are_years_scattered = year_count >= _MIN_YEAR_COUNT_RATIO * len(profile.short_years["YMD"])
        if len(valid_orders) > 1 and not profile.count("separator -") and not are_years_scattered:
            valid_orders = [order for order in valid_orders if order != "YMD"]
        if valid_orders == ["DMY", "MDY"]:
            if profile.count("separator .") == profile.count("numeric date"):
                return "DMY"
            if not profile.count("day differs from month"):
                return None
        if len(valid_orders) > 1:
            example = profile.properties.get("day differs from month", profile.properties["numeric date"])
            formats = [_build_date_format(order, example.first_value) for order in valid_orders]
            raise DataError(
                f"in {self.description}, {self._describe_occurrence(example)}, and the dates could be "
                f"{' or '.join(formats)}; set --date-format, or convert the column to dates"
            )
        return valid_orders[0]

    def _infer_century_start(self, short_years: dict[int, Occurrence]) -> int | None:
        """Return the first of the 100 years that two-digit years denote, or None if no year is uncertain."""
        if self.options.century_start:
            return self.options.century_start
        if self.trained_format is not None and self.trained_format.century_start:
            return self.trained_format.century_start
        uncertain = [year for year in short_years if _FIRST_UNCERTAIN_YEAR <= year < _FIRST_CERTAIN_YEAR]
        if not uncertain:
            return None
        first_uncertain = min(uncertain)
        distance = first_uncertain - max((year for year in short_years if year < first_uncertain), default=-100)
        if distance >= _MIN_CENTURY_DISTANCE and max(short_years) >= _MID_CENTURY:
            return 1900 + _FIRST_UNCERTAIN_YEAR
        raise DataError(
            f"in {self.description}, {self._describe_occurrence(short_years[first_uncertain])}, whose century is "
            "ambiguous; set --century-start to the earliest possible year, such as 1930, or write four-digit years"
        )


def _build_date_format(field_order: str, example: str) -> str:
    """Return a strptime format for the date in `example`, a numeric date."""
    date = example.split()[0]
    separator = next((character for character in date if character in "-/."), "/")
    date_format = _ORDER_FORMATS[field_order].replace("/", separator)
    return date_format if max(map(len, date.split(separator))) > 2 else date_format.replace("%Y", "%y")


def infer_formats(columns: Iterable[tuple[ColumnInference, ValueType]], context: DecimalContext) -> list[ColumnFormat]:
    """Infer the format of each typed column of a table. All its numbers share the evidence for the decimal mark."""
    columns = list(columns)
    required = [column.list_required_marks() for column, value_type in columns if value_type == "number"]
    context = context._replace(observed_marks=context.observed_marks.union(*required))
    return [column.infer_format(value_type, context) for column, value_type in columns]
