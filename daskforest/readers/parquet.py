"""Read Parquet files one page at a time. Columns are matched across files by name (see `parquet_schema`).

The chunks of a `ParquetTable` are the row groups of its files. In a Delta table, a *deletion vector* marks rows of a
file as deleted, and the remaining rows are *live*.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import accumulate, chain, groupby
from typing import NamedTuple, cast

import pyarrow as pa
import pyarrow.parquet as pq

from daskforest.core.errors import DataError
from daskforest.core.filesystem import TRANSFER_BUFFER_BYTES, open_input
from daskforest.core.paths import Location, is_local
from daskforest.readers.columns import is_text
from daskforest.readers.files import FileEntry
from daskforest.readers.parquet_schema import MergedSchema
from daskforest.readers.parquet_types import convert_column, get_logical_type
from daskforest.readers.selection import ColumnRequest, ColumnSelection, select_columns
from daskforest.readers.table import ChunkedTable, RowRange
from daskforest.runtime.runner import Runner
from daskforest.runtime.tasks import create_task

_LOCAL_BUFFER_BYTES = 2**22  # divided among the columns, as is _REMOTE_BUFFER_BYTES
_REMOTE_BUFFER_BYTES = 2**25
_COLUMN_BUFFER_PADDING_BYTES = 1024
_MIN_FOOTERS_PER_TASK = 32
_COLUMN_PAGE_BYTES = 3 * 2**20  # a page, its compressed form and a dictionary, at their usual maximum sizes
_COLUMN_READER_BYTES = 2**14
_MAX_DICTIONARY_PAGE_BYTES = 2**16  # a text column with a larger dictionary page is read as plain strings
_MAX_HASH_TABLE_BYTES = 2**21  # Arrow's hash table of such a dictionary
_HASH_TABLE_BYTES_PER_ROW = 200
_FOOTER_ENTRY_BYTES = 1200  # the parsed metadata of one column in one row group
_PLANNED_VALUE_BYTES = 8  # what the caller's `batch_rows` assumes for each value
_MERGED_VALUE_BYTES = _PLANNED_VALUE_BYTES // 2  # merging copies the values
_INT96_UNIT = "us"  # Arrow's default, nanoseconds, overflows outside the years 1677 to 2262


@contextmanager
def _translate_parquet_errors(path: Location) -> Iterator[None]:
    try:
        yield
    except (pa.ArrowException, OSError) as error:
        raise DataError(f"cannot read {path} as Parquet: {error}") from error


def _get_buffer_bytes(path: Location) -> int:
    return _LOCAL_BUFFER_BYTES if is_local(path) else _REMOTE_BUFFER_BYTES


class _FooterSummary(NamedTuple):
    schema: pa.Schema
    group_rows: list[int]  # by row group
    group_bytes: list[int]  # by row group, uncompressed
    reader_bytes: int


def _read_footers(paths: Sequence[Location]) -> list[_FooterSummary]:
    footers = []
    for path in paths:
        with _translate_parquet_errors(path), open_input(path, readahead_bytes=0) as stream:
            file = pq.ParquetFile(stream, coerce_int96_timestamp_unit=_INT96_UNIT)
            groups = [file.metadata.row_group(index) for index in range(file.num_row_groups)]
            group_rows = [group.num_rows for group in groups]
            group_bytes = [group.total_byte_size for group in groups]
            reader_bytes = _estimate_reader_bytes(file, path, group_rows, group_bytes)
            footers.append(_FooterSummary(file.schema_arrow, group_rows, group_bytes, reader_bytes))
    return footers


def _estimate_reader_bytes(file: pq.ParquetFile, path: Location, group_rows: list[int], group_bytes: list[int]) -> int:
    """Estimate the memory that Arrow holds while it reads the largest row group of `file`."""
    n_columns = file.metadata.num_columns
    n_text_columns = sum(is_text(get_logical_type(field)) for field in file.schema_arrow)
    max_group_bytes = max(group_bytes, default=0)
    page_bytes = min(2 * max_group_bytes, n_columns * _COLUMN_PAGE_BYTES)
    buffer_bytes = min(max_group_bytes, _get_buffer_bytes(path))
    metadata_bytes = n_columns * (_COLUMN_READER_BYTES + len(group_rows) * _FOOTER_ENTRY_BYTES)
    hash_table_bytes = min(_MAX_HASH_TABLE_BYTES, _HASH_TABLE_BYTES_PER_ROW * max(group_rows, default=0))
    return page_bytes + buffer_bytes + metadata_bytes + n_text_columns * hash_table_bytes


def _read_all_footers(paths: Sequence[Location], runner: Runner) -> dict[Location, _FooterSummary]:
    """Read the footers in parallel tasks, or in this thread if there are few."""
    paths_per_task = max(_MIN_FOOTERS_PER_TASK, len(paths) // runner.resources.n_total_threads + 1)
    if len(paths) <= paths_per_task:
        return dict(zip(paths, _read_footers(paths), strict=True))
    tasks = [
        create_task(_read_footers, paths=paths[start : start + paths_per_task])
        for start in range(0, len(paths), paths_per_task)
    ]
    return dict(zip(paths, chain.from_iterable(runner.run_tasks(tasks)), strict=True))


class _RowGroup(NamedTuple):
    path: Location
    group_index: int
    size_bytes: int
    row_count: int  # of live rows
    live_row_mask: pa.BooleanArray | None  # None if no deletion vector applies


def _list_row_groups(path: Location, footer: _FooterSummary, entry: FileEntry) -> Iterator[_RowGroup]:
    file_mask = entry.delta.live_row_mask if entry.delta else None
    *starts, file_row_count = accumulate(footer.group_rows, initial=0)
    if file_mask is not None:  # a deletion vector may end at its last deleted row
        file_mask = pa.concat_arrays([file_mask, pa.repeat(True, max(file_row_count - len(file_mask), 0))])
    for index, (start, row_count) in enumerate(zip(starts, footer.group_rows, strict=True)):
        mask = None if file_mask is None else file_mask[start : start + row_count]
        live_row_count = row_count if mask is None else mask.true_count
        yield _RowGroup(path, index, footer.group_bytes[index], live_row_count, mask)


def open_parquet(
    files: Mapping[Location, FileEntry], request: ColumnRequest, runner: Runner
) -> tuple["ParquetTable", ColumnSelection]:
    """Read the footers, resolve `request`, and check that all files agree on the selected columns."""
    table = ParquetTable(files, runner, request.required_names)
    selection = select_columns(table.names, table.n_columns, request, table.index_positions)
    table.schema.check_columns({*selection.columns, *selection.targets, *selection.weights, *selection.passthrough})
    return table, selection


class ParquetTable(ChunkedTable):
    """The rows of one or more Parquet files, which workers read directly, without staging."""

    def __init__(
        self, files: Mapping[Location, FileEntry], runner: Runner, required_names: Collection[str] = ()
    ) -> None:
        """`required_names` are as in `read_partition_columns`."""
        paths = list(files)
        footers = _read_all_footers(paths, runner)
        self._row_groups = [group for path in paths for group in _list_row_groups(path, footers[path], files[path])]
        self._delta_paths = {path for path in paths if files[path].delta}
        self.reader_bytes = max(footer.reader_bytes for footer in footers.values())
        super().__init__([group.path for group in self._row_groups], [group.row_count for group in self._row_groups])
        stored_row_count = sum(sum(footer.group_rows) for footer in footers.values())
        self.row_bytes = sum(group.size_bytes for group in self._row_groups) // max(stored_row_count, 1)
        nonempty_paths = [path for path in paths if sum(footers[path].group_rows)] or paths
        self.schema = MergedSchema({path: footers[path].schema for path in nonempty_paths}, files, required_names)
        self.names = self.schema.names
        self.types = self.schema.types
        self.index_positions = self.schema.index_positions
        self.n_columns = len(self.names)

    def get_verbatim_position(self, position: int) -> int:
        """Return `position + n_columns` for a binary column, which `read` then does not decode as text."""
        return position + self.n_columns if position in self.schema.binary_positions else position

    def get_verbatim_type(self, position: int) -> pa.DataType:
        """Return the binary type for a binary column, and otherwise the column's value type."""
        return pa.binary() if position in self.schema.binary_positions else super().get_verbatim_type(position)

    def read(self, positions: Sequence[int], row_range: RowRange, batch_rows: int) -> Iterator[list[pa.Array]]:
        """Merge the batches of small files, since each batch has a fixed cost in type inference and binning."""
        max_bytes = batch_rows * len(positions) * _MERGED_VALUE_BYTES
        pending_batches: list[list[pa.Array]] = []
        pending_types: list[pa.DataType] = []
        pending_rows = pending_bytes = 0
        for columns in cast(Iterator[list[pa.Array]], super().read(positions, row_range, batch_rows)):
            types = [column.type for column in columns]
            batch_bytes = sum(column.get_total_buffer_size() for column in columns)
            is_full = pending_rows + len(columns[0]) > batch_rows or pending_bytes + batch_bytes > max_bytes
            if pending_batches and (is_full or types != pending_types):
                yield _concatenate_batches(pending_batches)
                pending_batches = []
                pending_rows = pending_bytes = 0
            if 2 * batch_bytes > max_bytes and not pending_batches:
                yield columns
                continue
            pending_batches.append(columns)
            pending_types = types
            pending_rows += len(columns[0])
            pending_bytes += batch_bytes
        if pending_batches:
            yield _concatenate_batches(pending_batches)

    def _read_chunks(
        self, chunk_indices: range, positions: Sequence[int], batch_rows: int
    ) -> Iterator[Iterator[list[pa.Array]]]:
        for _, file_chunk_indices in groupby(chunk_indices, lambda index: self._row_groups[index].path):
            metadata_cache: dict[Location, pq.FileMetaData] = {}  # a footer describes all row groups of its file
            for chunk_index in file_chunk_indices:
                yield self._read_row_group(self._row_groups[chunk_index], metadata_cache, positions, batch_rows)

    def _read_row_group(
        self,
        row_group: _RowGroup,
        metadata_cache: dict[Location, pq.FileMetaData],
        positions: Sequence[int],
        batch_rows: int,
    ) -> Iterator[list[pa.Array]]:
        path, group_index, size_bytes, row_count, live_row_mask = row_group
        if not row_count:
            return
        stored_names = self.schema.stored_names[path]
        unique_positions = dict.fromkeys(position % self.n_columns for position in positions)
        stored_positions = [position for position in unique_positions if position in stored_names]
        column_names = [stored_names[position] for position in stored_positions]
        text_names = {stored_names[position] for position in stored_positions if is_text(self.types[position])}
        # At a URL, a small row group takes one request, and a large one at least one request for each column.
        readahead_bytes = size_bytes if size_bytes <= TRANSFER_BUFFER_BYTES else 0
        with _translate_parquet_errors(path), open_input(path, readahead_bytes) as stream:
            if path not in metadata_cache:
                metadata_cache[path] = pq.read_metadata(stream)
            metadata = metadata_cache[path]
            dictionary_names, text_row_bytes = _plan_text_columns(metadata.row_group(group_index), text_names)
            file = pq.ParquetFile(
                stream,
                metadata=metadata,
                read_dictionary=dictionary_names,
                buffer_size=_get_buffer_bytes(path) // self.n_columns + _COLUMN_BUFFER_PADDING_BYTES,
                pre_buffer=False,
                page_checksum_verification=True,
                coerce_int96_timestamp_unit=_INT96_UNIT,
            )
            # Long strings make a row larger than planned, so a batch gets proportionally fewer rows.
            planned_row_bytes = _PLANNED_VALUE_BYTES * max(len(stored_positions), 1)
            batch_rows = max(1, batch_rows // (1 + text_row_bytes // planned_row_bytes))
            start = 0
            for batch in file.iter_batches(batch_rows, [group_index], column_names, use_threads=False):
                columns = self._convert_batch(batch, path, positions)
                if live_row_mask is not None:
                    columns = [_filter_rows(column, live_row_mask[start : start + len(batch)]) for column in columns]
                start += len(batch)
                yield columns

    def _convert_batch(self, batch: pa.RecordBatch, path: Location, positions: Sequence[int]) -> list[pa.Array]:
        """Return the columns at `positions`, including partition columns and columns that the file lacks."""
        stored_names = self.schema.stored_names[path]
        partition_values = self.schema.partition_values.get(path, {})
        stored_columns = dict(zip(batch.schema.names, batch.columns, strict=True))
        columns = []
        for requested_position in positions:
            is_verbatim = requested_position >= self.n_columns
            position = requested_position % self.n_columns
            dtype = self.types[position]
            if position in partition_values:
                column = pa.repeat(partition_values[position], len(batch))
            elif position not in stored_names:
                column = pa.nulls(len(batch), dtype)
            else:
                column = stored_columns[stored_names[position]]
                if not is_verbatim and position in self.schema.converted_positions:
                    column = self._convert_column(column, batch.schema.field(stored_names[position]), position, path)
                if path in self._delta_paths and pa.types.is_timestamp(dtype):  # Spark's INT96 has no time zone
                    column = column.cast(dtype, safe=False)
            columns.append(column)
        return columns

    def _convert_column(self, column: pa.Array, field: pa.Field, position: int, path: Location) -> pa.Array:
        try:
            return convert_column(column, field)
        except ValueError as error:
            raise DataError(
                f"column {self.schema.names[position]!r} of {path} cannot be read as {get_logical_type(field)} "
                f"({error}); drop it (--drop)"
            ) from error


def _concatenate_batches(batches: Sequence[list[pa.Array]]) -> list[pa.Array]:
    if len(batches) == 1:
        return batches[0]
    columns = []
    for arrays in zip(*batches, strict=True):
        dtype = arrays[0].type
        if pa.types.is_dictionary(dtype):  # the merged dictionary may outgrow a narrow index type
            dtype = pa.dictionary(pa.int32(), dtype.value_type)
        columns.append(pa.concat_arrays([array.cast(dtype) for array in arrays]))
    return columns


def _filter_rows(column: pa.Array, mask: pa.BooleanArray) -> pa.Array:
    """Filter a column. View types are cast first, because Arrow has no filter kernel for them."""
    view_types = {pa.string_view(): pa.large_string(), pa.binary_view(): pa.large_binary()}
    return column.cast(view_types.get(column.type, column.type)).filter(mask)


def _plan_text_columns(group: pq.RowGroupMetaData, text_names: set[str]) -> tuple[list[str], int]:
    """Return the text columns to read as dictionaries, and the average bytes per row of the other text columns.

    Arrow keeps a hash table of a dictionary's values until the row group ends, so only small dictionaries qualify.
    """
    if not text_names:
        return [], 0
    dictionary_names = []
    plain_text_bytes = 0
    for column in map(group.column, range(group.num_columns)):
        if column.path_in_schema not in text_names:
            continue
        has_small_dictionary = (
            column.has_dictionary_page
            and column.data_page_offset - column.dictionary_page_offset <= _MAX_DICTIONARY_PAGE_BYTES
        )
        if has_small_dictionary:
            dictionary_names.append(column.path_in_schema)
        else:
            plain_text_bytes += column.total_uncompressed_size
    return dictionary_names, plain_text_bytes // max(group.num_rows, 1)
