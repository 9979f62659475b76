"""The interface that every input format implements.

A *position* is the index of a column in a `Table`. A *row range* is a half-open interval `(start, stop)` of row
indices. A *raw batch* is consecutive rows in the format's own types: either a list of columns or a 2-D matrix. A
*chunk* is a run of rows that can be read only from its start, such as a Parquet row group.
"""

from abc import ABC, abstractmethod
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import TypeAlias

import pyarrow as pa
import scipy.sparse

from daskforest.core.dtypes import Array
from daskforest.core.paths import Location
from daskforest.core.schema import ParseOptions
from daskforest.readers.columns import Column
from daskforest.runtime.tasks import TaskSpec

RowRange = tuple[int, int]
Matrix: TypeAlias = Array | scipy.sparse.csr_array
RawBatch: TypeAlias = list[Column] | Matrix


def count_rows(raw_batch: RawBatch) -> int:
    """Return the number of rows in a list of columns or in a matrix."""
    return len(raw_batch[0]) if isinstance(raw_batch, list) else raw_batch.shape[0]


def iterate_row_slices(row_range: RowRange, batch_rows: int) -> Iterator[slice]:
    """Yield consecutive slices of at most `batch_rows` rows that cover `row_range`."""
    start, stop = row_range
    for batch_start in range(start, stop, batch_rows):
        yield slice(batch_start, min(batch_start + batch_rows, stop))


class Table(ABC):
    """Rows in one input format. Subclasses must set the attributes that have no default."""

    names: Sequence[str] | None  # by position; None if the columns have no names
    types: Sequence[pa.DataType]  # by position; a matrix has a single entry for all its columns
    n_rows: int
    n_columns: int
    n_entries: int | None = None  # the number of stored values of a sparse table; None for a dense table
    parse_options: ParseOptions = ParseOptions()
    has_string_names: bool = True  # if False, `names` holds labels such as integers or tuples, formatted as text
    decimal_marks: frozenset[str] = frozenset()  # observed in numbers that the reader has already converted
    ambiguous_characters: str = ""  # see `text_inference.DecimalContext`
    headerless_column_count: int | None = None  # set for CSV files that have no header
    index_positions: Sequence[int] = ()  # columns that hold a saved pandas index
    is_readable_by_workers: bool = False  # if False, only the current process can read the rows
    is_distributed: bool = False  # if True, the rows exist only in the results of `get_partition_tasks`
    chunk_starts: Sequence[int] = ()  # the first row of each chunk; empty if reading can start at any row
    reader_bytes: int = 0  # the memory that one call of `read` needs in addition to its batch
    parsing_bytes: int = 0  # the memory that one process needed to stage the table
    row_bytes: int = 0  # the approximate size of a row in a file, which bounds the size of passthrough text

    @abstractmethod
    def read(self, positions: Sequence[int], row_range: RowRange, batch_rows: int) -> Iterator[RawBatch]:
        """Yield about `batch_rows` rows at a time: the columns at `positions`, or all columns of a matrix."""

    def get_partition_tasks(self, row_range: RowRange) -> dict[int, TaskSpec]:
        """Return, by partition index, the tasks whose results must be attached before `row_range` is read."""
        return {}

    def attach_partition(self, partition_index: int, partition: object) -> "Table":
        """Return a table that can also read `partition`, the result of a task from `get_partition_tasks`."""
        return self

    def get_verbatim_position(self, position: int) -> int:
        """Return the position to pass to `read` to get a column's values exactly as the input stores them."""
        return position

    def get_verbatim_type(self, position: int) -> pa.DataType:
        """Return the value type of the column that `get_verbatim_position(position)` selects."""
        dtype = self.types[position]
        return dtype.value_type if pa.types.is_dictionary(dtype) else dtype

    def describe_row(self, row: int) -> str:
        """Return the phrase that identifies a row in an error message."""
        return f"row {row} (counting from 0)"


class ChunkedTable(Table):
    """A table whose chunks are Parquet row groups or staged files."""

    is_readable_by_workers = True

    def __init__(self, chunk_paths: Sequence[Location | None], chunk_row_counts: Sequence[int]) -> None:
        """`chunk_paths` holds the input file of each chunk, if it has one. Only error messages use it."""
        self._chunk_paths = chunk_paths
        boundaries = list(accumulate(chunk_row_counts, initial=0))
        self.chunk_starts = boundaries[:-1]
        self.n_rows = boundaries[-1]

    @abstractmethod
    def _read_chunks(
        self, chunk_indices: range, positions: Sequence[int], batch_rows: int
    ) -> Iterator[Iterator[RawBatch]]:
        """Yield, for each chunk, an iterator over all its rows."""

    def find_chunks(self, row_range: RowRange) -> range:
        """Return the indices of the chunks that overlap `row_range`."""
        start, stop = row_range
        return range(bisect_right(self.chunk_starts, start) - 1, bisect_right(self.chunk_starts, stop - 1))

    def read(self, positions: Sequence[int], row_range: RowRange, batch_rows: int) -> Iterator[RawBatch]:
        """Read each overlapping chunk from its start, and discard the rows outside `row_range`."""
        start, stop = row_range
        chunk_indices = self.find_chunks(row_range)
        chunk_readers = self._read_chunks(chunk_indices, positions, batch_rows)
        for chunk_index, raw_batches in zip(chunk_indices, chunk_readers, strict=True):
            batch_start = self.chunk_starts[chunk_index]
            for raw_batch in raw_batches:
                n_rows = count_rows(raw_batch)
                rows = slice(max(start - batch_start, 0), min(stop - batch_start, n_rows))
                if n_rows > 0 and rows.stop - rows.start == n_rows:
                    yield raw_batch
                elif rows.start < rows.stop:
                    yield [column[rows] for column in raw_batch] if isinstance(raw_batch, list) else raw_batch[rows]
                batch_start += n_rows
                if batch_start >= stop:
                    return

    def describe_row(self, row: int) -> str:
        """Identify a row by its input file and its one-based number in that file, not counting a header."""
        path = self._chunk_paths[bisect_right(self.chunk_starts, row) - 1]
        if path is None:
            return super().describe_row(row)
        file_start = self.chunk_starts[self._chunk_paths.index(path)]
        return f"data row {row - file_start + 1:,} of {path}"
