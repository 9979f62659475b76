"""Convert the selected columns of a table to validated batches.

A `Source` combines the table of X with the optional *companion* tables, which hold y and sample_weight when those are
passed separately. In this module a `position` indexes the table's columns, and a `column_index` indexes the model's
input columns. *Passthrough* columns are copied unchanged to the prediction output.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, partial
from itertools import pairwise
from typing import NamedTuple, TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from daskforest.core.arithmetic import divide_rounding_up
from daskforest.core.batch import Batch, CategoricalColumn
from daskforest.core.dtypes import Array
from daskforest.core.errors import DataError
from daskforest.core.parsing import TextFormats
from daskforest.core.schema import ColumnType, Schema, describe_target
from daskforest.readers.columns import (
    MISSING_TEXT,
    Column,
    compute_integer_residuals,
    get_column_type,
    is_text,
    replace_with_null,
    to_arrow_array,
    to_categorical_column,
    to_label_array,
    to_numeric_array,
)
from daskforest.readers.selection import ColumnSelection
from daskforest.readers.table import Matrix, RowRange, Table

_Converted = TypeVar("_Converted")

_WEIGHT_LIMIT = 1e100  # exclusive


class CompanionTables(NamedTuple):
    """The tables of the targets and of the weights, if those are not columns of X."""

    y: Table | None = None
    sample_weight: Table | None = None


class Source:
    """An input table with its columns selected, from which any row range can be read as `Batch` objects.

    `schema` is the model's schema at prediction. In training it is None, and the column types are inferred.

    Attributes:
        tables: The tables by argument name: "X", and any of "y" and "sample_weight".
        names: The names of the input columns, or None if they are not strings.
        kinds: The `ColumnType` of each input column, as uint8.
    """

    def __init__(
        self, table: Table, selection: ColumnSelection, schema: Schema | None, companions: CompanionTables
    ) -> None:
        self.tables = {"X": table}
        for name, companion in companions._asdict().items():
            if companion is not None:
                self.tables[name] = companion
        self._selection = selection
        self.n_rows = table.n_rows
        self.column_names = self._get_names(selection.columns) if table.has_string_names else None
        self.target_names = self._get_names(selection.targets)
        weight_names = self._get_names(selection.weights)
        self.weight_name = weight_names[0] if weight_names else None
        self.passthrough_names = self._get_names(selection.passthrough) or ()
        self.passthrough_types = [table.get_verbatim_type(position) for position in selection.passthrough]
        self.has_target = bool(selection.targets) or companions.y is not None
        self.has_weights = bool(selection.weights) or companions.sample_weight is not None

        # `preparation.build_source` overwrites these three for a table that is read for training.
        self.parse_options = table.parse_options
        self.text_formats = TextFormats()
        self.is_case_sensitive = False

        self.column_types = self._infer_column_types() if schema is None else schema.column_types
        if schema is not None and table.names:
            self._check_time_columns()
        self._categorical_indices = np.flatnonzero(self.column_types == ColumnType.CATEGORY).tolist()
        self._na_category_indices = {
            column_index for column_index in self._categorical_indices if self._has_na_category(column_index, schema)
        }
        if self._categorical_indices and table.n_entries is not None:
            raise DataError("a sparse table cannot hold categories; pass X as a dense array or a frame")
        for name, other_table in self.tables.items():
            if other_table.n_rows != table.n_rows:
                raise DataError(
                    f"X and {name} have inconsistent numbers of samples: {table.n_rows:,} and {other_table.n_rows:,}"
                )

    @property
    def table(self) -> Table:
        """The table of X."""
        return self.tables["X"]

    @property
    def is_readable_by_workers(self) -> bool:
        """Whether other processes can read X and all companion tables."""
        return all(table.is_readable_by_workers for table in self.tables.values())

    @property
    def values_per_row(self) -> int:
        """The average number of values in a row of a batch. For a sparse table, it includes the CSR indices."""
        n_entries = self.table.n_entries
        if n_entries is None:
            return len(self.column_types)
        return 2 + 2 * n_entries // max(self.n_rows, 1)

    def _get_names(self, positions: Sequence[int]) -> tuple[str, ...] | None:
        if not self.table.names or not positions:
            return None
        return tuple(self.table.names[position] for position in positions)

    def _infer_column_types(self) -> Array:
        positions = self._selection.columns
        dtypes = self.table.types
        typed_positions = positions if len(dtypes) > 1 else [0]  # a matrix has one type for all its columns
        inferred_types = [get_column_type(dtypes[position]) for position in typed_positions]
        if None in inferred_types:
            column_index = inferred_types.index(None)
            raise DataError(
                f"{self.describe_column(column_index)} holds {dtypes[positions[column_index]]}, which cannot be a "
                "feature; drop it (--drop)"
            )
        column_types = np.full(len(positions), inferred_types, np.uint8)
        declared_indices = [
            positions.index(position) for position in self._selection.categorical if position in positions
        ]
        column_types[declared_indices] = ColumnType.CATEGORY
        return column_types

    def _has_na_category(self, column_index: int, schema: Schema | None) -> bool:
        """Return whether the text "NA" is a category. It is in a categorical dtype, which has separate nulls."""
        if schema is not None:
            return "NA" in schema.categories.get(column_index, ())
        dtypes = self.table.types
        position = self._selection.columns[column_index]
        return len(dtypes) == self.table.n_columns and pa.types.is_dictionary(dtypes[position])

    def _check_time_columns(self) -> None:
        """Reject integers where training had times, and times where it had numbers: they have no common unit."""
        trained_types = self.column_types.tolist()
        for column_index, (position, trained_type) in enumerate(
            zip(self._selection.columns, trained_types, strict=True)
        ):
            dtype = self.table.types[position]
            is_integer_for_time = trained_type == ColumnType.TIME and pa.types.is_integer(dtype)
            is_time_for_number = trained_type == ColumnType.NUMBER and pa.types.is_temporal(dtype)
            if is_integer_for_time or is_time_for_number:
                type_name = ColumnType(trained_type).name.lower()
                raise DataError(
                    f"{self.describe_column(column_index)} holds {dtype}, but was a {type_name} in training"
                )

    def describe_column(self, column_index: int) -> str:
        """Return the phrase that identifies an input column in an error message."""
        if self.table.names:
            return f"column {self.table.names[self._selection.columns[column_index]]!r}"
        return f"column {column_index!r}"

    def split_row_ranges(self, n_row_ranges: int, multiple: int = 1, max_rows: int | None = None) -> list[RowRange]:
        """Split all rows into about `n_row_ranges` consecutive ranges that start on multiples of `multiple`.

        If the table has enough chunks, each range starts near the start of one. Chunks can be very uneven, so ranges
        longer than 1.5 * `max_rows` are split further.
        """
        starts = np.arange(n_row_ranges) * self.n_rows // n_row_ranges
        chunk_starts = np.asarray(self.table.chunk_starts)
        if len(chunk_starts) >= n_row_ranges:
            starts = chunk_starts[np.searchsorted(chunk_starts, starts, side="right") - 1]
        if max_rows is not None:
            boundaries = [*np.unique(starts), self.n_rows]
            starts = np.concatenate([np.arange(start, stop, 3 * max_rows // 2) for start, stop in pairwise(boundaries)])
        aligned_starts = np.minimum(divide_rounding_up(starts, multiple) * multiple, self.n_rows)
        return list(pairwise(sorted({*aligned_starts.tolist(), self.n_rows})))

    def read(self, row_range: RowRange, batch_rows: int) -> Iterator[Batch]:
        """Yield the rows of `row_range` in order, about `batch_rows` at a time.

        Raise DataError for a missing target, an invalid weight, or a value that does not convert to its column's type.
        """
        selection = self._selection
        n_columns = len(self.column_types)
        passthrough_positions = map(self.table.get_verbatim_position, selection.passthrough)
        extra_positions = [*selection.targets, *selection.weights, *passthrough_positions]
        # `selection.columns` can be a range over millions of sparse columns, so it is expanded only if necessary.
        positions = [*selection.columns, *extra_positions] if extra_positions else selection.columns
        target_reader = self._open_companion("y", row_range, batch_rows)
        weight_reader = self._open_companion("sample_weight", row_range, batch_rows)
        first_row = row_range[0]
        for raw_batch in self.table.read(positions, row_range, batch_rows):
            if isinstance(raw_batch, list):
                batch = self._convert_columns(raw_batch[:n_columns])
            else:
                batch = self._convert_matrix(raw_batch)
            extra_columns = iter(raw_batch[n_columns:] if extra_positions else ())
            if target_reader is None:
                targets = [next(extra_columns) for _ in selection.targets]
            else:
                targets = target_reader.read_rows(batch.n_rows)
            if weight_reader is None:
                weights = [next(extra_columns) for _ in selection.weights]
            else:
                weights = weight_reader.read_rows(batch.n_rows)
            yield batch._replace(
                targets=[self._validate_targets(column, first_row) for column in targets],
                weights=self._validate_weights(weights[0], first_row) if weights else None,
                passthrough_columns=[to_arrow_array(column) for column in extra_columns],
            )
            first_row += batch.n_rows

    def _open_companion(self, name: str, row_range: RowRange, batch_rows: int) -> "_CompanionReader | None":
        return _CompanionReader(self.tables[name], row_range, batch_rows) if name in self.tables else None

    @cached_property
    def _numeric_indices(self) -> list[int]:
        return np.flatnonzero(self.column_types != ColumnType.CATEGORY).tolist()

    def _convert_columns(self, columns: list[Column]) -> Batch:
        numeric_columns = {
            column_index: self._convert_column(to_numeric_array, columns[column_index], column_index)
            for column_index in self._numeric_indices
        }
        common_dtype = np.result_type(np.float32, *{values.dtype for values in numeric_columns.values()})
        dtype = np.float32 if common_dtype == np.float32 else np.float64
        numeric_values = np.empty((len(columns[0]), len(columns)), dtype, order="F")
        numeric_values[:, self._categorical_indices] = 0
        integer_residuals = {}
        for column_index, values in numeric_columns.items():
            numeric_values[:, column_index] = values
            column = columns[column_index]
            is_exact = isinstance(column, np.ndarray) or not column.null_count  # nulls turn integers into floats
            residuals = compute_integer_residuals(values if is_exact else column)
            if residuals is not None:
                integer_residuals[column_index] = residuals
        return Batch(numeric_values, self._convert_categorical_columns(columns), integer_residuals, [], None, [])

    def _convert_matrix(self, matrix: Matrix) -> Batch:
        dtype = np.float32 if matrix.dtype == np.float32 else np.float64
        if not isinstance(matrix, np.ndarray):
            # `sum_duplicates` works in place, and must not modify the user's matrix.
            canonical_matrix = matrix.astype(dtype, copy=not matrix.has_canonical_format)
            canonical_matrix.sum_duplicates()
            return Batch(canonical_matrix, {}, {}, [], None, [])
        if matrix.dtype.kind in "iu" and compute_integer_residuals(matrix.reshape(-1)) is not None:
            return self._convert_columns(list(matrix.T))
        categorical_columns = self._convert_categorical_columns(matrix.T)
        return Batch(np.require(matrix, dtype, "A"), categorical_columns, {}, [], None, [])

    def _convert_categorical_columns(self, columns: Sequence[Column] | Array) -> dict[int, CategoricalColumn]:
        categorical_columns = {}
        for column_index in self._categorical_indices:
            convert = partial(to_categorical_column, has_na_category=column_index in self._na_category_indices)
            categorical_columns[column_index] = self._convert_column(convert, columns[column_index], column_index)
        return categorical_columns

    def _convert_column(self, convert: Callable[[Column], _Converted], column: Column, column_index: int) -> _Converted:
        """Call `convert`, and translate Arrow's error to a DataError that names the column."""
        try:
            return convert(column)
        except (pa.ArrowInvalid, pa.ArrowNotImplementedError) as error:
            type_name = ColumnType(self.column_types[column_index]).name.lower()
            raise DataError(f"{self.describe_column(column_index)} cannot be read as a {type_name}: {error}") from error

    def read_target_validity(self, row_range: RowRange, batch_rows: int) -> Iterator[Array]:
        """Yield, for each batch, a boolean mask of the rows in which no target is missing."""
        table = self.tables.get("y", self.table)
        positions = range(table.n_columns) if "y" in self.tables else self._selection.targets
        for columns in table.read(positions, row_range, batch_rows):
            masks = [self._convert_targets(column).is_valid().to_numpy(zero_copy_only=False) for column in columns]
            yield np.logical_and.reduce(masks)

    def _convert_targets(self, column: Column) -> pa.Array:
        """Return the values of a target column, with null where a value is missing."""
        labels = to_label_array(column)
        if get_column_type(labels.type) in (None, ColumnType.TIME):
            raise DataError(
                f"{describe_target(self.target_names)} holds {labels.type}; it must hold numbers, booleans or text"
            )
        if is_text(labels.type) and self._selection.targets:  # text that is passed as y is not normalized
            labels = pc.utf8_trim_whitespace(labels)
            # The first entry of MISSING_TEXT is the empty string, which is never a label.
            missing_text = MISSING_TEXT[:1] if self._selection.has_literal_labels else MISSING_TEXT
            labels = replace_with_null(labels, pc.is_in(labels, missing_text))
        return labels

    def _validate_targets(self, column: Column, first_row: int) -> pa.Array:
        labels = self._convert_targets(column)
        if labels.null_count:
            row = first_row + labels.is_null().index(True).as_py()
            raise DataError(
                f"{describe_target(self.target_names)} is missing (NaN) or infinite in {self.table.describe_row(row)}; "
                "to skip such rows, pass --skip-missing-target, or call ingest with "
                "options=FileOptions(skip_missing_target=True)"
            )
        return labels

    def _validate_weights(self, column: Column, first_row: int) -> Array:
        description = f"the weight {self.weight_name!r}" if self.weight_name else "sample_weight"
        try:
            weights = to_numeric_array(column).astype(np.float64)
        except pa.ArrowException as error:
            raise DataError(f"{description} must hold numbers: {error}") from error
        invalid_rows = np.flatnonzero(~((weights >= 0) & (weights < _WEIGHT_LIMIT)))
        if len(invalid_rows):
            raise DataError(
                f"{description} must be a number from 0 to below {_WEIGHT_LIMIT:g}, but is "
                f"{weights[invalid_rows[0]]} in {self.table.describe_row(first_row + invalid_rows[0])}"
            )
        return weights


class _CompanionReader:
    """Buffer a companion table so that it can be read in the batch sizes of X, whose chunks may differ."""

    def __init__(self, table: Table, row_range: RowRange, batch_rows: int) -> None:
        self._raw_batches = table.read(range(table.n_columns), row_range, batch_rows)
        self._buffer = pa.table({})

    def read_rows(self, n_rows: int) -> list[pa.Array]:
        """Return the next `n_rows` rows of each column."""
        while len(self._buffer) < n_rows:
            columns = [to_label_array(column) for column in next(self._raw_batches)]
            new_rows = pa.table(columns, names=[str(position) for position in range(len(columns))])
            if len(self._buffer):
                self._buffer = pa.concat_tables([self._buffer, new_rows], promote_options="permissive")
            else:
                self._buffer = new_rows
        rows = self._buffer[:n_rows]
        self._buffer = self._buffer[n_rows:]
        return [column.combine_chunks() for column in rows.columns]
