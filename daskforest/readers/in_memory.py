"""Tables that the current process holds: NumPy, Zarr and SciPy arrays, and pandas, Arrow and Polars frames.

Columns are converted one batch at a time, so the user's data is not copied as a whole.
"""

from collections.abc import Iterator, Sequence
from numbers import Real
from typing import Any, TypeAlias

import numpy as np
import pandas as pd
import pyarrow as pa
import scipy.sparse

from daskforest.core.dtypes import Array
from daskforest.core.errors import DataError, DataTypeError
from daskforest.readers.columns import MISSING_MARKERS, Column, find_index_positions
from daskforest.readers.parquet_types import convert_column, get_logical_type
from daskforest.readers.selection import format_column_label
from daskforest.readers.table import Matrix, RowRange, Table, iterate_row_slices

# The storage of one whole column. A Zarr array is accepted wherever a NumPy array is.
_ColumnStorage: TypeAlias = Array | pd.api.extensions.ExtensionArray | pa.ChunkedArray

MAX_COLUMNS = 2**28

_NUMERIC_DTYPE_KINDS = "biuf"
_ZARR_CHUNK_COPIES = 3  # held in memory while a chunk is decoded


class MatrixTable(Table):
    """A dense or CSR matrix of numbers. It is sliced lazily, so it may be a Zarr array or a memory map."""

    def __init__(self, matrix: Matrix) -> None:
        self._matrix = matrix
        self.names = None
        self.n_rows, self.n_columns = matrix.shape
        self.types = [pa.bool_() if matrix.dtype.kind == "b" else pa.float64()]
        self.n_entries = getattr(matrix, "nnz", None)
        if chunk_shape := getattr(matrix, "chunks", None):
            self.chunk_starts = range(0, self.n_rows, chunk_shape[0])
            self.reader_bytes = _ZARR_CHUNK_COPIES * chunk_shape[0] * self.n_columns * matrix.dtype.itemsize

    def read(self, positions: Sequence[int], row_range: RowRange, batch_rows: int) -> Iterator[Matrix]:
        """Yield slices of the matrix with all its columns. `positions` is ignored."""
        chunk_rows = getattr(self._matrix, "chunks", (1,))[0]
        for loaded_rows in iterate_row_slices(row_range, max(batch_rows, chunk_rows)):  # Zarr decodes whole chunks
            submatrix = self._matrix[loaded_rows]
            if self.n_entries is None:
                for rows in iterate_row_slices((0, len(submatrix)), batch_rows):
                    yield np.asarray(submatrix)[rows]
            else:
                yield submatrix


class ColumnTable(Table):
    """Separate 1-D columns, each with its own type: the columns of a frame, targets or weights."""

    def __init__(
        self, columns: Sequence[_ColumnStorage], names: Sequence[str] | None, descriptions: Sequence[str], n_rows: int
    ) -> None:
        """`descriptions` holds the phrase that identifies each column in an error message."""
        self._columns = columns
        self._descriptions = descriptions
        self.names = names
        self.n_rows = n_rows
        self.n_columns = len(columns)
        self._mixed_positions: set[int] = set()  # object columns of both numbers and strings, which are read as text
        self.types = [self._infer_type(position) for position in range(len(columns))]

    def _infer_type(self, position: int) -> pa.DataType:
        column = self._columns[position]
        if isinstance(column, pa.ChunkedArray):
            return get_logical_type(pa.field("", column.type))
        if _has_numeric_dtype(column):
            return {"b": pa.bool_(), "f": pa.float64()}.get(column.dtype.kind, pa.int64())
        if column.dtype != object:
            return self._read_as_arrow(position, slice(0, 1), None).type
        return self._infer_object_type(position, np.asarray(column))

    def _infer_object_type(self, position: int, values: Array) -> pa.DataType:
        """Infer the type of an object column, and add it to `_mixed_positions` if it mixes numbers and strings."""
        pandas_type = pd.api.types.infer_dtype(values)
        if pandas_type == "bytes":  # they are decoded only if the column is read
            return pa.string()
        if pandas_type in ("floating", "mixed-integer-float", "integer-na", "decimal"):
            return pa.float64()
        if pandas_type in ("mixed-integer", "mixed"):
            value_types = set(map(type, values[pd.notna(values)]))
            if all(issubclass(value_type, Real) for value_type in value_types):
                return pa.float64()
            if all(issubclass(value_type, Real | str) for value_type in value_types) and _has_numeric_text(values):
                self._mixed_positions.add(position)
            if pandas_type == "mixed-integer" or position in self._mixed_positions:
                return pa.string()
        first_valid_row = 0 if pandas_type == "empty" else int(pd.notna(values).argmax())
        return self._read_as_arrow(position, slice(first_valid_row, first_valid_row + 1), None).type

    def _read_as_arrow(self, position: int, rows: slice, dtype: pa.DataType | None) -> pa.Array:
        """Convert rows of a column to `dtype`, or to the type that Arrow infers if `dtype` is None."""
        values: _ColumnStorage = self._columns[position][rows]
        try:
            if isinstance(values, pd.arrays.SparseArray):
                values = values.to_dense()
            if position in self._mixed_positions:
                strings = np.frompyfunc(str, 1, 1)(values)
                values = np.where(pd.isna(values), np.array(None), strings)
            array = values if isinstance(values, pa.ChunkedArray) else pa.array(values, from_pandas=True)
            if isinstance(array, pa.ChunkedArray):
                array = array.combine_chunks()
            array = self._convert_to_logical_type(array, position)
            if dtype is None or array.type == dtype or pa.types.is_decimal(array.type):
                return array
            return array.cast(dtype, safe=not pa.types.is_floating(dtype))
        except (pa.ArrowException, OverflowError) as error:
            raise DataTypeError(
                f"{self._descriptions[position]} mixes types; the argument must be all strings or all numbers: {error}"
            ) from error

    def _convert_to_logical_type(self, array: pa.Array, position: int) -> pa.Array:
        try:
            return convert_column(array, pa.field("", array.type))
        except pa.ArrowInvalid as error:
            raise DataError(f"{self._descriptions[position]} holds bytes that are not UTF-8 text; drop it") from error

    def read(self, positions: Sequence[int], row_range: RowRange, batch_rows: int) -> Iterator[list[Column]]:
        """Yield columns with a numeric NumPy dtype as NumPy arrays, and all others as Arrow arrays."""
        for rows in iterate_row_slices(row_range, batch_rows):
            yield [self._read_column(position, rows) for position in positions]

    def _read_column(self, position: int, rows: slice) -> Column:
        column = self._columns[position]
        if _has_numeric_dtype(column):
            return np.asarray(column[rows], column.dtype.newbyteorder("="))
        return self._read_as_arrow(position, rows, self.types[position])


def _has_numeric_dtype(array: object) -> bool:
    dtype = getattr(array, "dtype", None)
    return isinstance(dtype, np.dtype) and dtype.kind in _NUMERIC_DTYPE_KINDS


def _has_numeric_text(values: Array) -> bool:
    """Return whether a string among `values` has a digit or denotes a missing value.

    `pd.read_csv` converts a large file in chunks, so one blank cell gives a column of both floats and numeric strings.
    """
    missing_markers = set(MISSING_MARKERS.to_pylist())
    strings = (value for value in values if isinstance(value, str))
    return any(text.strip().lower() in missing_markers or any(map(str.isdigit, text)) for text in strings)


def _get_library_name(data: object) -> str:
    """Return the package that defines the type of `data`, which identifies the type without importing the package."""
    return type(data).__module__.partition(".")[0]


def _create_frame_table(data: Any, argument_name: str) -> ColumnTable | None:
    """Return the table of a pandas, Arrow or Polars frame or series, or None for any other object."""
    if isinstance(data, pd.Series | pd.Index | pd.api.extensions.ExtensionArray):
        return ColumnTable([_extract_values(pd.Series(data, copy=False))], None, [argument_name], len(data))
    if isinstance(data, pd.DataFrame):
        return _create_pandas_table(data)
    if _get_library_name(data) not in ("pyarrow", "polars"):
        return None
    if type(data).__name__ == "LazyFrame":
        raise DataError(f"{argument_name} is a Polars LazyFrame; collect it, or write it to Parquet and pass the path")
    if not hasattr(data, "columns"):
        column = pa.chunked_array([data] if isinstance(data, pa.Array) else data)
        return ColumnTable([column], None, [argument_name], len(data))
    try:
        arrow_table = pa.table(data)
    except pa.ArrowException as error:
        raise DataError(f"{argument_name} has a column of a type that cannot be read: {error}") from error
    descriptions = [f"column {name!r}" for name in arrow_table.column_names]
    table = ColumnTable(arrow_table.columns, arrow_table.column_names, descriptions, len(arrow_table))
    table.index_positions = find_index_positions(arrow_table.schema)
    return table


def _create_pandas_table(frame: pd.DataFrame) -> ColumnTable:
    names = [format_column_label(label) for label in frame]
    has_string_names = any(isinstance(label, str) for label in frame)
    has_usable_names = has_string_names or len(set(names)) == len(names)
    columns = [_extract_values(series) for _, series in frame.items()]
    descriptions = [f"column {label!r}" for label in frame]
    table = ColumnTable(columns, names if has_usable_names else None, descriptions, len(frame))
    table.has_string_names = has_string_names
    return table


def _extract_values(series: pd.Series) -> _ColumnStorage:
    """Return the array of a series. Periods become their start times, and intervals (as from `pd.cut`) categories."""
    object_type = pd.api.types.infer_dtype(series) if series.dtype == object else None
    if object_type in ("date", "datetime"):  # if the first value is a date, Arrow would truncate the others to dates
        times = pd.to_datetime(series, utc=True)
        has_time_zone = getattr(series.iloc[times.notna().argmax()], "tzinfo", None) is not None
        return times.array if has_time_zone else times.dt.tz_localize(None).array
    if object_type == "period" or isinstance(series.dtype, pd.PeriodDtype):
        return pd.PeriodIndex(series).start_time.array
    if object_type == "interval" or isinstance(series.dtype, pd.IntervalDtype):
        series = series.astype("category")
    if isinstance(getattr(series.dtype, "categories", None), pd.IntervalIndex | pd.PeriodIndex):
        return series.array.rename_categories(str)
    return series.to_numpy() if isinstance(series.dtype, np.dtype) else series.array


def _convert_to_array(data: Any, argument_name: str) -> Array | scipy.sparse.sparray:
    """Convert an array-like to a NumPy array. Return Zarr and sparse arrays unchanged."""
    if _get_library_name(data) == "zarr":
        return data
    if isinstance(data, np.ma.MaskedArray):
        missing_value = np.nan if _has_numeric_dtype(data) else None
        return np.where(np.ma.getmaskarray(data), missing_value, data.data)  # type: ignore[arg-type]
    try:
        array = data if scipy.sparse.issparse(data) else np.asarray(data)
    except ValueError as error:
        raise DataError(f"{argument_name} is not a rectangular array: {error}") from error
    if array.dtype.kind == "c":
        raise DataError(f"Complex data not supported: {argument_name} has dtype {array.dtype}")
    if array.dtype.kind == "U" and not isinstance(data, np.ndarray):
        return np.asarray(data, object)  # in a list of both strings and numbers, NumPy made strings of the numbers
    return array


def _create_column_table(array: Array, argument_name: str) -> ColumnTable:
    """Split a 1-D or 2-D array into columns, so that the type of each is inferred separately."""
    if array.ndim == 1:
        columns = [array]
        descriptions = [argument_name]
    else:
        columns = list(np.asarray(array).T)
        descriptions = [f"column {position} of {argument_name}" for position in range(len(columns))]
    if array.dtype == object:
        columns = [_extract_values(pd.Series(column, dtype=object, copy=False)) for column in columns]
    return ColumnTable(columns, None, descriptions, array.shape[0])


def create_feature_table(X: object) -> Table:
    """Wrap a frame or a 2-D array-like as a table. Sparse matrices are converted to CSR."""
    is_series = getattr(X, "ndim", None) == 1
    frame_table = None if is_series else _create_frame_table(X, "X")
    if frame_table is not None:
        return frame_table
    matrix = _convert_to_array(X, "X")
    if matrix.ndim != 2:
        raise DataError(f"Expected a 2D array for X, got {matrix.ndim}D. Reshape your data to (rows, features)")
    if matrix.shape[1] > MAX_COLUMNS:
        raise DataError(f"X has {matrix.shape[1]:,} columns; the limit is {MAX_COLUMNS:,}")
    if scipy.sparse.issparse(matrix):
        return MatrixTable(scipy.sparse.csr_array(matrix))
    return MatrixTable(matrix) if _has_numeric_dtype(matrix) else _create_column_table(matrix, "X")


def create_companion_table(data: object, argument_name: str) -> Table:
    """Wrap y or sample_weight, as `argument_name` says, as a table of one or more dense columns."""
    frame_table = _create_frame_table(data, argument_name)
    if frame_table is not None:
        return frame_table
    array = _convert_to_array(data, argument_name)
    if scipy.sparse.issparse(array) or array.ndim not in (1, 2) or 0 in array.shape[1:]:
        raise DataError(
            f"{argument_name} should be a dense 1d array, with a value for each row; it has shape {array.shape}"
        )
    return _create_column_table(array, argument_name)
