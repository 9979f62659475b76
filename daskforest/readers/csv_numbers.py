"""Convert a CSV column of plain numbers while its file is parsed, so that it is never staged as text.

A *plain* number has no unit and no zero padding. This is only a fast path: any other column is staged as text, and goes
through the same type inference as text in every other format.
"""

from typing import NamedTuple

import numpy as np
import pyarrow as pa

from daskforest.readers.columns import clean_text
from daskforest.readers.text_numbers import cast_plain_numbers, parse_unitless_numbers
from daskforest.readers.text_times import POSIX_CENTURY_START, parse_formatted_times

_PROBE_ROWS = 16  # the values of a batch that are tested against `date_format`


class NumberSyntax(NamedTuple):
    """What is known about the numbers of a file before it is parsed."""

    decimal_mark: str | None
    allows_floats: bool  # whether the point in 1.234 is certain to be a decimal mark
    date_format: str | None  # digits that match it are a date


class ColumnConverter:
    """Convert one column of one file, batch by batch, until a value is not a plain number."""

    def __init__(self, syntax: NumberSyntax, is_text: bool) -> None:
        self._syntax = syntax
        self._needs_cleaning = False  # set once a direct cast has failed, so that later batches skip it
        self.is_text = is_text
        self.dtypes: set[pa.DataType] = set()  # of the batches that were converted

    def convert(self, text: pa.Array) -> pa.Array:
        """Return a batch as numbers, as nulls if it has no values, or else as a dictionary of its text."""
        if text.null_count == len(text):
            return pa.nulls(len(text))
        numbers = None if self.is_text else self._parse_numbers(text)
        if numbers is None:
            self.is_text = True
            return text.dictionary_encode()
        if numbers.null_count == len(numbers):
            numbers = pa.nulls(len(numbers))
        self.dtypes.add(numbers.type)
        return numbers

    def _parse_numbers(self, text: pa.Array) -> pa.Array | None:
        decimal_mark, allows_floats, date_format = self._syntax
        if date_format is not None:
            probe = clean_text(text.drop_null()[:_PROBE_ROWS])
            if not np.isnan(parse_formatted_times(probe, date_format, POSIX_CENTURY_START).seconds).all():
                return None
        allows_integers = pa.float64() not in self.dtypes
        if not self._needs_cleaning:
            numbers = cast_plain_numbers(text, allows_integers, allows_floats)
            if numbers is not None:
                return numbers
        self._needs_cleaning = True
        text = clean_text(text)
        numbers = cast_plain_numbers(text, allows_integers, allows_floats)
        return parse_unitless_numbers(text, decimal_mark) if numbers is None and decimal_mark is not None else numbers


def find_common_type(converters: list[ColumnConverter]) -> pa.DataType | None:
    """Return a column's type in all files, or None if some batches became numbers and others stayed text."""
    dtypes = set().union(*(converter.dtypes for converter in converters))
    if any(converter.is_text for converter in converters):
        return None if dtypes else pa.string()
    dtypes.discard(pa.null())
    if pa.float64() in dtypes or not dtypes:
        return pa.float64()
    return min(dtypes, key=str)  # int64 before uint64
