"""Parse a text column as numbers, booleans or times, once its `ColumnFormat` is known.

Arrow's cast is tried first. If it fails, only the distinct values are parsed, by digit pattern (see `text_patterns`).
"""

from contextlib import suppress

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from daskforest.core.parsing import ColumnFormat
from daskforest.readers.columns import (
    Column,
    clean_text,
    encode_text,
    replace_with_null,
    to_arrow_array,
    to_numeric_array,
)
from daskforest.readers.text_numbers import NumberMatches, cast_plain_numbers
from daskforest.readers.text_patterns import PatternIndex
from daskforest.readers.text_times import POSIX_CENTURY_START, TimeMatches, parse_formatted_times

_TIME_DTYPES = {"zoned": pa.timestamp("us", "UTC"), "unzoned": pa.timestamp("us"), "duration": pa.duration("us")}


def get_parsed_type(column_format: ColumnFormat) -> pa.DataType:
    """Return the logical type of a column in `column_format`. `parse_column` represents times as seconds."""
    if column_format.time_type is not None:
        return _TIME_DTYPES[column_format.time_type]
    if column_format.value_type == "boolean":
        return pa.bool_()
    return pa.int64() if column_format.is_integer else pa.float64()


def parse_column(column: Column, column_format: ColumnFormat) -> pa.Array:
    """Return numbers, booleans, or times as float64 seconds. Raise ArrowInvalid for a value in another format."""
    if column_format.is_empty:
        return pa.nulls(len(column), pa.float64())
    array = to_arrow_array(column)
    if pa.types.is_string(array.type) or pa.types.is_large_string(array.type):
        values = _cast_directly(array, column_format)
        if values is not None:
            return values
    encoded = encode_text(array)
    is_unused = np.ones(len(encoded.dictionary), bool)  # a dictionary may hold values of rows that were not profiled
    is_unused[encoded.indices.drop_null().to_numpy()] = False
    text = replace_with_null(encoded.dictionary, pa.array(is_unused)) if is_unused.any() else encoded.dictionary
    values = _cast_directly(text, column_format)
    if values is None:
        text = clean_text(text)
        values = _cast_directly(text, column_format)
    if values is None:
        values = _parse_patterns(text, column_format)
        if values.null_count > text.null_count:
            unreadable = text.filter(pc.and_(values.is_null(), text.is_valid()))[0].as_py()
            raise pa.ArrowInvalid(f"{unreadable!r} is not a {column_format.value_type}")
    return values.take(encoded.indices)


def _cast_directly(text: pa.Array, column_format: ColumnFormat) -> pa.Array | None:
    """Return Arrow's cast if all values are plain numbers, booleans or ISO 8601 dates, and otherwise None."""
    if column_format.value_type == "number":
        allows_floats = not column_format.is_integer and column_format.decimal_mark != ","
        return cast_plain_numbers(text, column_format.is_integer, allows_floats)
    if column_format.date_format is None and column_format.time_type != "duration":
        with suppress(pa.ArrowInvalid):
            text.drop_null()[:1].cast(get_parsed_type(column_format))  # Arrow is slow to fail on a whole array
            values = text.cast(get_parsed_type(column_format))
            if column_format.value_type == "boolean":
                return values
            return pa.array(to_numeric_array(values), from_pandas=True)
    return None


def _parse_patterns(text: pa.Array, column_format: ColumnFormat) -> pa.Array:
    if column_format.value_type == "boolean":
        return text.cast(pa.bool_())
    if len(text) == 0:
        return pa.array([], pa.float64())
    index = PatternIndex(text)
    if column_format.value_type == "number":
        return NumberMatches(index).parse(column_format.decimal_mark or ".", column_format.is_integer)
    century_start = column_format.century_start or POSIX_CENTURY_START
    seconds = TimeMatches(index).parse(column_format.field_order or "DMY", century_start).seconds
    if column_format.date_format is not None:
        formatted = parse_formatted_times(text, column_format.date_format, century_start).seconds
        seconds = np.where(np.isnan(formatted), seconds, formatted)
    return pa.array(seconds, from_pandas=True)
