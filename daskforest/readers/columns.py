"""Convert one column from any reader's types to numbers, categories or target labels.

Every input format uses these conversions, which makes the trained model independent of the format.
"""

from typing import TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from daskforest.core.batch import CategoricalColumn
from daskforest.core.dtypes import Array
from daskforest.core.schema import ColumnType

Column: TypeAlias = Array | pa.Array  # a NumPy column always holds numbers or booleans

# Strings that denote a missing value in every column and format. The empty string must stay first.
MISSING_TEXT = pa.array(
    ["", "NA", "N/A", "n/a", "NaN", "nan", "NULL", "null", "#N/A", "<NA>", "NaT", "\\N"], pa.large_string()
)
# Strings that denote a missing value among numbers and times, in any letter case. In other text they may be categories.
MISSING_MARKERS = pa.array(
    sorted({*(text.lower() for text in MISSING_TEXT.to_pylist()), "-nan", "+nan", "none", "?", "-", "--", "."})
)
_MISSING_TEXT_EXCEPT_NA = MISSING_TEXT.filter(pc.not_equal(MISSING_TEXT, "NA"))

_TICKS_PER_SECOND = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}
_MAX_EXACT_FLOAT64_INTEGER = 2**53
_FULL_WIDTH_CHARACTER = "[\uff01-\uff5e]"
# Captures an integer without its zero fraction (group 1), or a timestamp without midnight or a zero fraction (group 2).
_REDUNDANT_ZEROS = r"^(?:(-?\d+)\.0+|(\d{4}-\d\d-\d\d(?: \d\d:\d\d:\d\d)??)(?: 00:00:00)?(?:\.0+)?)$"


def is_text(dtype: pa.DataType) -> bool:
    """Return whether `dtype` is one of Arrow's string types. A dictionary of strings is not."""
    return pa.types.is_string(dtype) or pa.types.is_large_string(dtype) or pa.types.is_string_view(dtype)


def has_text_values(dtype: pa.DataType) -> bool:
    """Return whether `dtype` is a string type or a dictionary of strings."""
    return is_text(dtype.value_type if pa.types.is_dictionary(dtype) else dtype)


def get_column_type(dtype: pa.DataType) -> ColumnType | None:
    """Return the column type for `dtype`, or None for a type that cannot be a feature, such as a list."""
    if is_text(dtype) or pa.types.is_dictionary(dtype):
        return ColumnType.CATEGORY
    if pa.types.is_boolean(dtype):
        return ColumnType.BOOLEAN
    if pa.types.is_temporal(dtype) and not pa.types.is_interval(dtype):
        return ColumnType.TIME
    if pa.types.is_integer(dtype) or pa.types.is_floating(dtype) or pa.types.is_decimal(dtype):
        return ColumnType.NUMBER
    return ColumnType.NUMBER if pa.types.is_null(dtype) else None


def find_index_positions(schema: pa.Schema) -> list[int]:
    """Return the positions of a saved pandas index, which as a feature would leak the row order."""
    index_names = (schema.pandas_metadata or {}).get("index_columns", ())
    return [position for position, name in enumerate(schema.names) if name in index_names]


def to_arrow_array(column: Column) -> pa.Array:
    """Convert a NumPy column to Arrow, with null for NaN. Return an Arrow column unchanged."""
    return pa.array(column, from_pandas=True) if isinstance(column, np.ndarray) else column


def _decode_dictionary(column: pa.Array) -> pa.Array:
    if not pa.types.is_dictionary(column.type):
        return column
    values = column.dictionary
    if is_text(values.type):
        values = values.cast(pa.large_string())
    return values.take(column.indices)


def replace_with_null(column: pa.Array, mask: pa.Array) -> pa.Array:
    """Return `column` with null wherever `mask` is true or null."""
    return pc.if_else(mask, pa.scalar(None, column.type), column)


def encode_text(column: Column) -> pa.DictionaryArray:
    """Return a column as a dictionary of large strings. A batch of a text column may have any type, such as null."""
    array = to_arrow_array(column)
    if not pa.types.is_dictionary(array.type):
        array = array.cast(pa.large_string()).dictionary_encode()
    return pa.DictionaryArray.from_arrays(array.indices, array.dictionary.cast(pa.large_string()), safe=False)


def clean_text(text: pa.Array) -> pa.Array:
    """Trim the text of numbers or times, and replace MISSING_MARKERS with nulls."""
    text = pc.utf8_trim_whitespace(text)
    if pc.string_is_ascii(text).false_count:  # East Asian keyboards type full-width digits and signs
        has_full_width = pc.match_substring_regex(text, _FULL_WIDTH_CHARACTER)
        if has_full_width.true_count:
            text = pc.if_else(has_full_width, pc.utf8_normalize(text, "NFKC"), text)
    return replace_with_null(text, pc.is_in(pc.ascii_lower(text), MISSING_MARKERS))


def to_numeric_array(column: Column) -> Array:
    """Convert a column to numbers, with NaN for missing values. Times become seconds, from 1970 in UTC for dates."""
    if isinstance(column, np.ndarray):
        return column
    if pa.types.is_integer(column.type) or pa.types.is_floating(column.type):
        return column.to_numpy(zero_copy_only=False)
    array = _decode_dictionary(column)
    if pa.types.is_date(array.type):
        array = array.cast(pa.timestamp("s"), safe=False)
    if get_column_type(array.type) == ColumnType.TIME:
        return _convert_to_seconds(array)
    if pa.types.is_decimal(array.type):
        array = array.cast(pa.string())  # a direct cast to float64 rounds differently from parsing the digits
    return array.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)


def _convert_to_seconds(times: pa.Array) -> Array:
    ticks = times.view(pa.int64() if times.type.bit_width == 64 else pa.int32()).cast(pa.int64())
    ticks_per_second = _TICKS_PER_SECOND[times.type.unit]
    # Converting the whole seconds separately gives the same float for the same instant in every unit.
    seconds, subsecond_ticks = np.divmod(ticks.fill_null(0).to_numpy(), ticks_per_second)
    is_valid = ticks.is_valid().to_numpy(zero_copy_only=False)
    return np.where(is_valid, seconds + subsecond_ticks / ticks_per_second, np.nan)


def compute_integer_residuals(column: Column) -> Array | None:
    """Return `value - float64(value)` for each 64-bit integer, or None if the column needs no such correction."""
    if not isinstance(column, np.ndarray):
        if pa.types.is_integer(column.type) and column.type.bit_width == 64:
            return compute_integer_residuals(column.fill_null(0).to_numpy())
        return None
    if column.dtype.kind not in "iu" or column.itemsize < 8:
        return None
    max_magnitude = max(int(column.max(initial=0)), -int(column.min(initial=0)))
    if max_magnitude <= _MAX_EXACT_FLOAT64_INTEGER:
        return None
    # Both 32-bit halves are exact in float64, and so are the subtraction and the addition.
    high_half = (column >> 32).astype(np.float64) * 2.0**32
    return (high_half - column.astype(np.float64)) + (column & 0xFFFF_FFFF)


def to_category_names(values: pa.Array) -> pa.Array:
    """Format values as normalized category names, so that 3, 3.0 and " 3" are one category."""
    values = _decode_dictionary(values)
    if pa.types.is_floating(values.type):  # Arrow would format large whole floats with an exponent
        is_integer = pc.and_(pc.equal(values.cast(pa.float64()), pc.floor(values)), pc.less(pc.abs(values), 2.0**63))
        integers = replace_with_null(values, pc.invert(is_integer)).cast(pa.int64())
        values = pc.coalesce(integers.cast(pa.string()), values.cast(pa.string()))
    names = pc.utf8_normalize(pc.utf8_trim_whitespace(values.cast(pa.large_string())), "NFC")
    names = pc.replace_substring(names, "\xa0", " ")
    names = pc.replace_substring_regex(names, _REDUNDANT_ZEROS, r"\1\2")
    lowercase_names = pc.utf8_lower(names)
    is_boolean = pc.is_in(lowercase_names, pa.array(["true", "false"], names.type))
    return pc.if_else(is_boolean, lowercase_names, names)


def to_categorical_column(column: Column, has_na_category: bool = False) -> CategoricalColumn:
    """Dictionary-encode a column, with normalized category names and a null name for missing values.

    With `has_na_category`, the text "NA" is a category, such as North America, and not a missing value.
    """
    array = to_arrow_array(column)
    if pa.types.is_null(array.type) or pa.types.is_string_view(array.type):
        array = array.cast(pa.large_string())
    if not pa.types.is_dictionary(array.type):
        array = array.dictionary_encode()
    names = to_category_names(array.dictionary)
    is_missing = pc.is_in(names, _MISSING_TEXT_EXCEPT_NA if has_na_category else MISSING_TEXT)
    names = pa.concat_arrays([replace_with_null(names, is_missing), pa.nulls(1, names.type)])
    null_index = len(names) - 1
    return CategoricalColumn(names, array.indices.cast(pa.int32()).fill_null(null_index).to_numpy())


def to_label_array(column: Column) -> pa.Array:
    """Convert target values to text, booleans or numbers, with null where a number is missing or infinite."""
    labels = _decode_dictionary(to_arrow_array(column))
    if is_text(labels.type):
        return labels.cast(pa.large_string())
    if pa.types.is_decimal(labels.type) or pa.types.is_float16(labels.type) or pa.types.is_null(labels.type):
        labels = pa.array(to_numeric_array(labels), pa.float64())
    if pa.types.is_floating(labels.type):
        labels = pc.add(labels, pa.scalar(0, labels.type))  # turns -0.0 into 0.0
        return replace_with_null(labels, pc.invert(pc.is_finite(labels)))
    return labels
