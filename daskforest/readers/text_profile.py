"""Collect the statistics of a text column that type inference needs.

A profile is built batch by batch, and profiles merge to the same result however the rows were split. It counts the rows
that have each of these *properties*:

- "value": not missing. "boolean", "number", "time": valid as that type. "decomposed": not in Unicode's NFC form.
- "requires M", "ambiguous M", "fractional M", for a decimal mark M: a number only with the mark M; a number with either
  mark that contains M; a number that needs a float with the mark M. "no mark": a number with no point or comma.
- "zero padded": such as 007. "other unit": a number followed by a word that is not a known unit.
- "formatted": matches `date_format`. "zoned", "unzoned", "duration": the type of a time.
- "numeric date", "separator S": a date whose meaning depends on the field order, and its separator S.
- "rejects O": a date that is invalid in the field order O. "day differs from month": DMY and MDY give different dates.
- "number or duration": such as 5m. "unreadable timestamp": resembles a date, but matches no supported format.
- The keys of _IDENTIFIER_PATTERNS.
"""

from collections import Counter, defaultdict
from collections.abc import Hashable, Mapping
from typing import NamedTuple, TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from daskforest.core.dtypes import MAX_CLASSES, Array
from daskforest.core.parsing import DECIMAL_MARKS, FIELD_ORDERS, ValueType
from daskforest.readers.columns import Column, clean_text, encode_text
from daskforest.readers.text_numbers import NumberMatches, Unit
from daskforest.readers.text_patterns import PatternIndex
from daskforest.readers.text_times import (
    POSIX_CENTURY_START,
    TIME_TYPES,
    TimeMatches,
    Times,
    get_format_time_type,
    parse_formatted_times,
)

Key = TypeVar("Key", bound=Hashable)

MAX_OUTLIER_VALUES = 3  # more distinct non-conforming values than this suggest a category
MAX_CATEGORY_VALUES = 20  # more distinct numbers or times than this suggest a quantity
MAX_OTHER_UNITS = 8  # this many distinct words after numbers are not units, as in street addresses

_UNITLESS_ZEROS = ["0", "0.0", "0.00", "0,0", "0,00"]  # zero is the same in every unit
_MAX_LABELS = 4 * MAX_CLASSES  # each class may have several variants in letter case
_MAX_LABEL_CHARACTERS = 2**22
_MAX_EXAMPLE_CHARACTERS = 100
_LETTER = r"[A-Za-z\x{c0}-\x{1fff}]"  # Arrow compiles a regex on every call, which takes over 10 ms with \pL
# Dates in formats that are not built in: with an unknown clock or zone, compact, or with a foreign month name.
_TIMESTAMP = (
    rf"^(\d{{1,4}}[-/. ](\d\d?|{_LETTER}{{3,9}})[-/. ]\d{{2,4}}[ T]+\d\d?[:.h]\d\d|\d{{8}}[T ]\d\d:?\d\d"
    rf"|\d\d?(-{_LETTER}{{3,4}}-|\.? (de )?{_LETTER}{{3,10}}\.? (de )?)\d{{4}}$)"
)
# Identifiers that may share a column with plain numbers, by property name.
_IDENTIFIER_PATTERNS = {
    "affixed identifier": r"^([A-Z]{1,3}-?\d{5,}|\d{5,}[A-JN-Z]|\d{5}-\d{4})$",  # C536379, 85123A, a ZIP+4 code
    "version": r"^\d+(\.\d+)*$",
    "IPv4 address": r"^\d+(\.\d+){3}$",
}


class Occurrence(NamedTuple):
    """The values that share a property. Instances order by their first row."""

    first_row: int
    first_value: str
    row_count: int


def _merge_occurrences(into: dict[Key, Occurrence], others: Mapping[Key, Occurrence], limit: int | None = None) -> None:
    """Add `others` to `into`, in place.

    With `limit`, keep only the keys that occur first. Their row counts are exact if fewer than `limit` keys remain.
    """
    for key, other in others.items():
        known = into.get(key)
        if known is not None:
            other = min(known, other)._replace(row_count=known.row_count + other.row_count)
        into[key] = other
    if limit is not None:
        for key in sorted(into, key=into.__getitem__)[limit:]:
            del into[key]


class _DistinctValues(NamedTuple):
    """The distinct values of a batch, in the order of their first rows."""

    text: pa.Array
    row_counts: Array
    first_rows: Array

    @classmethod
    def from_column(cls, column: Column, first_row: int) -> "_DistinctValues":
        """Find the distinct non-null values of a batch that starts at `first_row`."""
        encoded = encode_text(column)
        value_count = len(encoded.dictionary)
        indices = encoded.indices.cast(pa.int32()).fill_null(value_count).to_numpy()
        row_counts = np.bincount(indices, minlength=value_count + 1)  # the last entry counts nulls
        first_rows = np.full(value_count + 1, len(indices))
        np.minimum.at(first_rows, indices, np.arange(len(indices)))
        used = np.flatnonzero(row_counts[:-1])
        used = used[np.argsort(first_rows[used], kind="stable")]
        return cls(encoded.dictionary.take(used), row_counts[used], first_row + first_rows[used])

    def filter_valid(self, text: pa.Array) -> "_DistinctValues":
        """Replace the values by `text`, without its nulls."""
        is_valid = _to_mask(text.is_valid())
        return _DistinctValues(text.drop_null(), self.row_counts[is_valid], self.first_rows[is_valid])

    def summarize(self, mask: Array) -> Occurrence:
        """Return the first row, the first value and the total row count of the values in `mask`."""
        first = int(mask.argmax())
        example = self.text[first].as_py()[:_MAX_EXAMPLE_CHARACTERS]
        return Occurrence(int(self.first_rows[first]), example, int(self.row_counts[mask].sum()))

    def list_first(self, mask: Array, limit: int) -> dict[str, Occurrence]:
        """Return the first `limit` distinct values in `mask`."""
        occurrences: dict[str, Occurrence] = {}
        for index in np.flatnonzero(mask):
            value = self.text[index].as_py()[:_MAX_EXAMPLE_CHARACTERS]
            occurrences.setdefault(value, Occurrence(int(self.first_rows[index]), value, 0))
            if len(occurrences) == limit:
                break
        return occurrences


def _to_mask(condition: pa.Array) -> Array:
    return condition.to_numpy(zero_copy_only=False)


class TextProfile:
    """Counts and first occurrences of the properties that decide a column's type and format."""

    def __init__(self, date_format: str | None = None, counts_labels: bool = False) -> None:
        self.date_format = date_format
        self.properties: dict[str, Occurrence] = {}
        self.known_units: dict[Unit, Occurrence] = {}  # including the empty unit
        self.other_units: dict[Unit, Occurrence] = {}  # the first few
        # By type: the first few distinct values that are of that type, and that are not.
        self.conforming: dict[ValueType, dict[str, Occurrence]] = defaultdict(dict)
        self.outliers: dict[ValueType, dict[str, Occurrence]] = defaultdict(dict)
        self.short_years: dict[str, dict[int, Occurrence]] = defaultdict(dict)  # by field order, or "format"
        self.label_counts: Counter[str] | None = Counter() if counts_labels else None  # None if there are too many

    def count(self, name: str) -> int:
        """Return the number of rows with a property."""
        return self.properties[name].row_count if name in self.properties else 0

    def merge(self, other: "TextProfile") -> "TextProfile":
        """Add `other` to this profile in place, and return this profile."""
        _merge_occurrences(self.properties, other.properties)
        _merge_occurrences(self.known_units, other.known_units)
        _merge_occurrences(self.other_units, other.other_units, MAX_OTHER_UNITS)
        for value_type, values in other.conforming.items():
            _merge_occurrences(self.conforming[value_type], values, MAX_CATEGORY_VALUES + 1)
        for value_type, values in other.outliers.items():
            _merge_occurrences(self.outliers[value_type], values, MAX_OUTLIER_VALUES + 1)
        for order, years in other.short_years.items():
            _merge_occurrences(self.short_years[order], years)
        self._add_labels(other.label_counts)
        return self

    def _add_labels(self, counts: Counter[str] | None) -> None:
        if self.label_counts is None or counts is None:
            self.label_counts = None
            return
        self.label_counts.update(counts)
        if len(self.label_counts) > _MAX_LABELS or sum(map(len, self.label_counts)) > _MAX_LABEL_CHARACTERS:
            self.label_counts = None

    def add(self, column: Column, first_row: int) -> None:
        """Add the batch that starts at `first_row`. Batches must be added in the order of their rows."""
        values = _DistinctValues.from_column(column, first_row)
        if self.label_counts is not None:
            labels = values.filter_valid(pc.utf8_trim_whitespace(values.text))
            counts = Counter[str]()
            for label, row_count in zip(labels.text.to_pylist(), labels.row_counts.tolist(), strict=True):
                counts[label] += row_count
            self._add_labels(counts)
        values = values.filter_valid(clean_text(values.text))
        if len(values.text) == 0:
            return
        self._record("value", values, np.ones(len(values.text), bool))
        if pc.string_is_ascii(values.text).false_count:
            is_decomposed = pc.not_equal(values.text, pc.utf8_normalize(values.text, "NFC"))
            self._record("decomposed", values, _to_mask(is_decomposed))
        index = PatternIndex(values.text)
        is_boolean = pc.is_in(pc.ascii_lower(index.patterns), pa.array(["true", "false"], index.patterns.type))
        is_number = self._add_numbers(values, NumberMatches(index))
        masks: dict[ValueType, Array] = {
            "boolean": index.broadcast(_to_mask(is_boolean)),
            "number": is_number,
            "time": self._add_times(values, index, is_number),
        }
        for name, regex in _IDENTIFIER_PATTERNS.items():
            self._record(name, values, index.broadcast(_to_mask(pc.match_substring_regex(index.patterns, regex))))
        for value_type, mask in masks.items():
            self._record(value_type, values, mask)
            for examples, example_mask, limit in (
                (self.conforming[value_type], mask, MAX_CATEGORY_VALUES + 1),
                (self.outliers[value_type], ~mask, MAX_OUTLIER_VALUES + 1),
            ):
                if len(examples) < limit:  # batches arrive in the order of their rows
                    _merge_occurrences(examples, values.list_first(example_mask, limit), limit)

    def _record(self, name: str, values: _DistinctValues, mask: Array) -> None:
        if mask.any():
            _merge_occurrences(self.properties, {name: values.summarize(mask)})

    def _add_numbers(self, values: _DistinctValues, numbers: NumberMatches) -> Array:
        """Record the properties of numbers, and return the mask of the values that are numbers."""
        is_number = numbers.is_number
        if not is_number.any():
            return is_number
        fits_both = numbers.fits_mark["."] & numbers.fits_mark[","]
        for mark in DECIMAL_MARKS:
            self._record(f"requires {mark}", values, numbers.fits_mark[mark] & ~fits_both)
            self._record(f"ambiguous {mark}", values, fits_both & numbers.contains_any(mark))
            self._record(f"fractional {mark}", values, numbers.fits_mark[mark] & numbers.is_fractional(mark))
        self._record("no mark", values, is_number & ~numbers.contains_any(".,"))
        self._record("zero padded", values, numbers.is_zero_padded)
        self._add_units(values, numbers)
        return is_number

    def _add_units(self, values: _DistinctValues, numbers: NumberMatches) -> None:
        units, unit_indices = numbers.index_units()
        is_zero = _to_mask(pc.is_in(values.text, pa.array(_UNITLESS_ZEROS, values.text.type)))
        unit_indices = np.where(numbers.is_number & ~is_zero, unit_indices, -1)
        present, first_indices = np.unique(unit_indices, return_index=True)
        in_row_order = [index for index in present[np.argsort(first_indices)].tolist() if index >= 0]
        known = [index for index in in_row_order if units[index].is_known]
        others = [index for index in in_row_order if not units[index].is_known]
        if others:
            self._record("other unit", values, np.isin(unit_indices, others))
        for unit_occurrences, indices, limit in (
            (self.known_units, known, None),
            (self.other_units, others, MAX_OTHER_UNITS),
        ):
            occurrences = {units[index]: values.summarize(unit_indices == index) for index in indices[:limit]}
            _merge_occurrences(unit_occurrences, occurrences, limit)

    def _add_times(self, values: _DistinctValues, index: PatternIndex, is_number: Array) -> Array:
        """Record the properties of times, and return the mask of the values that are times."""
        is_formatted = np.zeros(len(values.text), bool)
        if self.date_format is not None:
            formatted = parse_formatted_times(values.text, self.date_format, POSIX_CENTURY_START)
            is_formatted = ~np.isnan(formatted.seconds)
            self._record("formatted", values, is_formatted)
            self._record(get_format_time_type(self.date_format), values, is_formatted)
            self._add_short_years("format", values, formatted, is_formatted)
        matches = TimeMatches(index)
        is_built_in = np.zeros(len(values.text), bool)
        if matches.has_matches:
            times = {"DMY": matches.parse("DMY", POSIX_CENTURY_START)}
            for order in FIELD_ORDERS[1:]:
                times[order] = matches.parse(order, POSIX_CENTURY_START) if matches.separators else times["DMY"]
            is_valid = {order: ~np.isnan(times[order].seconds) & ~is_formatted for order in FIELD_ORDERS}
            is_built_in = np.logical_or.reduce(list(is_valid.values()))
            for order in FIELD_ORDERS:
                self._record(f"rejects {order}", values, is_built_in & ~is_valid[order])
                self._add_short_years(order, values, times[order], is_valid[order])
            differs = times["DMY"].seconds != times["MDY"].seconds
            self._record("day differs from month", values, is_valid["DMY"] & is_valid["MDY"] & differs)
            self._record("number or duration", values, is_built_in & matches.has_units & is_number)
            for separator in matches.separators:
                self._record("numeric date", values, is_built_in & matches.has_separator(separator))
                self._record(f"separator {separator[0]}", values, is_built_in & matches.has_separator(separator))
            for time_type in TIME_TYPES:
                self._record(time_type, values, is_built_in & matches.has_type(time_type))
        is_time = is_formatted | is_built_in
        if not is_time.all():
            is_timestamp = index.broadcast(_to_mask(pc.match_substring_regex(index.patterns, _TIMESTAMP)))
            self._record("unreadable timestamp", values, is_timestamp & ~is_time)
        return is_time

    def _add_short_years(self, key: str, values: _DistinctValues, times: Times, mask: Array) -> None:
        years = np.where(mask, times.short_years, -1)
        for year in set(np.unique(years[years >= 0]).tolist()) - self.short_years[key].keys():
            self.short_years[key][year] = values.summarize(years == year)._replace(row_count=0)
