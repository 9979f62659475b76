"""Views: tables that wrap another table and parse its text, or filter its rows, while it is read."""

from collections.abc import Iterator, Mapping, Sequence
from copy import copy

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from daskforest.core.arithmetic import divide_rounding_up
from daskforest.core.dtypes import Array
from daskforest.core.errors import DataError
from daskforest.core.letter_case import replace_aliases
from daskforest.core.parsing import ColumnFormat, parse_numeric_na_values
from daskforest.readers.columns import Column, encode_text, has_text_values, replace_with_null, to_arrow_array
from daskforest.readers.table import Matrix, RawBatch, RowRange, Table, count_rows
from daskforest.readers.text_parsing import get_parsed_type, parse_column
from daskforest.runtime.tasks import TaskSpec

_RANK_BLOCK_BYTES = 512  # RowMask stores the cumulative count of set bits at each multiple of this offset


class TableView(Table):
    """A table that delegates to the wrapped table. Subclasses implement `read` and override what they change."""

    def __init__(self, table: Table) -> None:
        self._table = table
        for name in Table.__annotations__:  # every data attribute that `Table` declares
            setattr(self, name, getattr(table, name))

    def get_partition_tasks(self, row_range: RowRange) -> dict[int, TaskSpec]:
        return self._table.get_partition_tasks(row_range)

    def attach_partition(self, partition_index: int, partition: object) -> Table:
        attached_view = copy(self)
        attached_view._table = self._table.attach_partition(partition_index, partition)
        return attached_view

    def get_verbatim_position(self, position: int) -> int:
        return self._table.get_verbatim_position(position)

    def get_verbatim_type(self, position: int) -> pa.DataType:
        return self._table.get_verbatim_type(position)

    def describe_row(self, row: int) -> str:
        return self._table.describe_row(row)


class ParsedTable(TableView):
    """A view that parses text columns, merges variants of labels, and replaces `na_values` with nulls."""

    def __init__(
        self,
        table: Table,
        na_values: Sequence[str],
        formats: Mapping[int, ColumnFormat],
        label_aliases: Mapping[int, Mapping[str, str]],
    ) -> None:
        """`formats` and `label_aliases` are keyed by position. An alias maps a variant to its canonical label."""
        super().__init__(table)
        self._na_values = list(na_values)
        self._missing_numbers = parse_numeric_na_values(na_values)
        self._formats = formats
        self._label_aliases = label_aliases
        self.types = [
            get_parsed_type(formats[position]) if position in formats else dtype
            for position, dtype in enumerate(table.types)
        ]

    def get_verbatim_position(self, position: int) -> int:
        """Return the bitwise complement of the wrapped table's position: `read` does not parse a negative one."""
        return ~self._table.get_verbatim_position(position)

    def read(self, positions: Sequence[int], row_range: RowRange, batch_rows: int) -> Iterator[RawBatch]:
        """Yield the wrapped table's rows, with each requested column converted."""
        wrapped_positions = [~position if position < 0 else position for position in positions]
        for raw_batch in self._table.read(wrapped_positions, row_range, batch_rows):
            if isinstance(raw_batch, list):
                yield [
                    column if position < 0 else self._convert_column(position, column)
                    for position, column in zip(positions, raw_batch, strict=True)
                ]
            else:
                yield self._mask_matrix(raw_batch)

    def _convert_column(self, position: int, column: Column) -> Column:
        is_text_column = not isinstance(column, np.ndarray) and has_text_values(column.type)
        if is_text_column and (self._na_values or position in self._label_aliases):
            column = self._normalize_text(column, self._label_aliases.get(position, {}))
        column_format = self._formats.get(position)
        if column_format is not None:
            try:
                column = parse_column(column, column_format)
            except pa.ArrowInvalid as error:
                raise DataError(f"the table changed while it was being read: {error}") from error
        if self._missing_numbers and (column_format is None or column_format.value_type == "number"):
            column = self._mask_column(to_arrow_array(column))
        return column

    def _mask_column(self, column: pa.Array) -> pa.Array:
        """Replace the numbers among `na_values` with nulls."""
        if not pa.types.is_integer(column.type) and not pa.types.is_floating(column.type):
            return column
        dtype = pa.float32() if pa.types.is_float32(column.type) else pa.float64()
        is_missing = pc.is_in(column.cast(dtype, safe=False), pa.array(self._missing_numbers, dtype))
        return replace_with_null(column, is_missing)

    def _normalize_text(self, column: pa.Array, aliases: Mapping[str, str]) -> pa.Array:
        encoded = encode_text(column)
        names = pc.utf8_trim_whitespace(encoded.dictionary)
        names = replace_with_null(
            replace_aliases(names, aliases), pc.is_in(names, pa.array(self._na_values, names.type))
        )
        return pa.DictionaryArray.from_arrays(encoded.indices, names)

    def _mask_matrix(self, matrix: Matrix) -> Matrix:
        """Replace the numbers among `na_values` with NaN, without modifying `matrix`."""
        if not self._missing_numbers:
            return matrix
        missing_numbers = np.array(self._missing_numbers, np.float32 if matrix.dtype == np.float32 else np.float64)
        if isinstance(matrix, np.ndarray):
            is_missing = np.isin(matrix, missing_numbers)
            return np.where(is_missing, np.nan, matrix) if is_missing.any() else matrix
        if 0 in missing_numbers:
            raise DataError("--na 0 cannot apply to a sparse table, which stores no zeros")
        masked_matrix = matrix.astype(missing_numbers.dtype)
        masked_matrix.data[np.isin(masked_matrix.data, missing_numbers)] = np.nan
        return masked_matrix


class RowMask:
    """A bit vector with rank and select queries. A row's bit is set if the row is kept."""

    def __init__(self, packed_bits: Array) -> None:
        """`packed_bits` is from np.packbits."""
        self._bits = packed_bits
        block_offsets = np.arange(0, len(packed_bits), _RANK_BLOCK_BYTES)
        block_counts = np.add.reduceat(np.bitwise_count(packed_bits), block_offsets, dtype=np.int64)
        self._counts_before = np.concatenate([[0], block_counts.cumsum()])
        self.kept_count = int(self._counts_before[-1])
        self.n_bytes = packed_bits.nbytes

    def unpack(self, start: int, stop: int) -> Array:
        """Return the bits of the rows from `start` to `stop` as a boolean array."""
        bits = np.unpackbits(self._bits[start // 8 : divide_rounding_up(stop, 8)])
        return bits[start % 8 :][: stop - start].view(bool)

    def count_kept_before(self, row: int) -> int:
        """Return the number of kept rows whose index is less than `row`."""
        block = row // (8 * _RANK_BLOCK_BYTES)
        return int(self._counts_before[block] + self.unpack(block * 8 * _RANK_BLOCK_BYTES, row).sum())

    def find_row(self, kept_index: int) -> int:
        """Return the row of the whole table that has this index among the kept rows."""
        block = int(np.searchsorted(self._counts_before, kept_index, side="right")) - 1
        start = block * 8 * _RANK_BLOCK_BYTES
        kept_rows = np.flatnonzero(self.unpack(start, start + 8 * _RANK_BLOCK_BYTES))
        return start + int(kept_rows[kept_index - self._counts_before[block]])


class FilteredTable(TableView):
    """A view of the rows that a mask keeps, numbered consecutively from 0."""

    def __init__(self, table: Table, mask: RowMask) -> None:
        super().__init__(table)
        self._mask = mask
        self.n_rows = mask.kept_count
        self.chunk_starts = [mask.count_kept_before(row) for row in table.chunk_starts]
        self.reader_bytes = table.reader_bytes + mask.n_bytes

    def _translate_row_range(self, row_range: RowRange) -> RowRange:
        """Return the shortest range of the wrapped table that contains the non-empty `row_range`."""
        start, stop = row_range
        return self._mask.find_row(start), self._mask.find_row(stop - 1) + 1

    def get_partition_tasks(self, row_range: RowRange) -> dict[int, TaskSpec]:
        return self._table.get_partition_tasks(self._translate_row_range(row_range))

    def describe_row(self, row: int) -> str:
        return self._table.describe_row(self._mask.find_row(row))

    def read(self, positions: Sequence[int], row_range: RowRange, batch_rows: int) -> Iterator[RawBatch]:
        """Yield the kept rows of each batch of the wrapped table, except for batches that have none."""
        if row_range[0] == row_range[1]:
            return
        wrapped_range = self._translate_row_range(row_range)
        batch_start = wrapped_range[0]
        for raw_batch in self._table.read(positions, wrapped_range, batch_rows):
            n_rows = count_rows(raw_batch)
            kept_rows = np.flatnonzero(self._mask.unpack(batch_start, batch_start + n_rows))
            batch_start += n_rows
            if len(kept_rows) == n_rows:
                yield raw_batch
            elif len(kept_rows) == 0:
                continue
            elif isinstance(raw_batch, list):
                yield [_take_rows(column, kept_rows) for column in raw_batch]
            else:
                yield raw_batch[kept_rows]


def _take_rows(column: Column, rows: Array) -> Column:
    if not isinstance(column, np.ndarray) and has_text_values(column.type):
        column = encode_text(column)  # Arrow cannot take from string views
    return column.take(rows)
