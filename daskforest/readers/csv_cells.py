"""Split one CSV file into text cells with Arrow's streaming reader, and detect malformed rows.

A *block* is the number of bytes that Arrow parses at a time. It must hold at least one whole row.
"""

from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing
from functools import partial
from itertools import islice

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from daskforest.core.errors import DataError
from daskforest.core.filesystem import open_decompressed, read_with_arrow
from daskforest.core.paths import Location
from daskforest.readers.csv_dialect import Dialect

# The memory that parsing needs, as a multiple of the block size. Arrow reads 32 blocks ahead, and up to
# _MAX_BLOCKS_PER_BATCH are parsed, concatenated and converted at once.
BLOCK_COPIES = 96

_MAX_BLOCKS_PER_BATCH = 8
_MIN_BLOCK_BYTES = 2**19
_MAX_BLOCK_BYTES = 2**23
_MIN_BLOCK_ROWS = 8
_TARGET_BATCH_ROWS = 1024  # with fewer rows, the fixed cost of each call on a column dominates
_MAX_EXCERPT_CHARACTERS = 60  # in an error message


def compute_block_size_limits(row_bytes: int) -> tuple[int, int]:
    """Return the smallest and the largest useful block size, in bytes, for rows of up to `row_bytes`."""

    def clip_size(block_bytes: int) -> int:
        return min(max(block_bytes, _MIN_BLOCK_BYTES), _MAX_BLOCK_BYTES)

    return clip_size(_MIN_BLOCK_ROWS * row_bytes), clip_size(_TARGET_BATCH_ROWS * row_bytes)


def read_cells(
    path: Location,
    dialect: Dialect,
    field_indices: list[int],
    na_values: Sequence[str],
    keeps_empty_rows: bool,
    block_bytes: int,
) -> Iterator[pa.RecordBatch]:
    """Yield the fields at `field_indices` as string columns, each named by its field index.

    Empty cells and `na_values` are null. A row of only nulls is dropped unless `keeps_empty_rows` is set. Raise
    DataError for a row with the wrong number of fields, an unclosed quote, or invalid encoding.
    """
    if not dialect.row_bytes:
        return
    invalid_rows: list[pyarrow.csv.InvalidRow] = []  # the row at which Arrow stopped, if any
    last_cell = None

    def handle_invalid_row(row: pyarrow.csv.InvalidRow) -> str:
        invalid_rows.clear()
        if not row.text.strip(dialect.delimiter + " \t"):
            return "skip"
        invalid_rows.append(row)
        return "error"

    blocks_per_batch = max(_TARGET_BATCH_ROWS * dialect.row_bytes // block_bytes, 1)
    blocks_per_batch = min(blocks_per_batch, _MAX_BLOCK_BYTES // block_bytes, _MAX_BLOCKS_PER_BATCH)
    try:
        reader = _open_reader(path, dialect, na_values, keeps_empty_rows, block_bytes, handle_invalid_row)
        with closing(reader):
            while blocks := list(islice(reader, blocks_per_batch)):
                batch = pa.concat_batches(blocks) if len(blocks) > 1 else blocks[0]
                del blocks  # releases their memory while the caller converts the batch
                if not keeps_empty_rows:
                    batch = _drop_empty_rows(batch)
                if len(batch):
                    _check_multiline_cells(batch, path, dialect.delimiter)
                    last_cell = batch.columns[-1][-1].as_py()
                    yield batch.select(field_indices)
        # Arrow accepts the end of the file as a closing quote, so only the raw text shows that the quote is missing.
        if last_cell and "\n" in last_cell.strip() and _has_trailing_text(path, last_cell, dialect.encoding):
            raise _create_unclosed_quote_error(path, last_cell)
    except (pa.ArrowException, UnicodeError, OSError) as error:
        if invalid_rows:
            raise DataError(_describe_invalid_row(path, dialect, invalid_rows[0])) from error
        raise DataError(_describe_read_error(path, dialect, error, block_bytes)) from error


def _open_reader(
    path: Location,
    dialect: Dialect,
    na_values: Sequence[str],
    keeps_empty_rows: bool,
    block_bytes: int,
    handle_invalid_row: Callable[[pyarrow.csv.InvalidRow], str],
) -> Generator[pa.RecordBatch, None, None]:
    """Return a generator of one batch of strings for each block of the file."""
    names = [str(field_index) for field_index in range(len(dialect.names))]
    null_values = ["", *na_values]
    if dialect.has_escaped_nulls:
        null_values.append("N")  # what remains of \N after unescaping
    read_options = pyarrow.csv.ReadOptions(
        use_threads=False,  # with threads, Arrow cannot report row numbers
        block_size=block_bytes,
        skip_rows=dialect.header_lines,
        column_names=names,
        encoding=dialect.encoding,
    )
    parse_options = pyarrow.csv.ParseOptions(
        delimiter=dialect.delimiter,
        escape_char=dialect.escape_char or False,
        newlines_in_values=True,
        ignore_empty_lines=not keeps_empty_rows or len(names) > 1,  # with one column, an empty line is an empty cell
        invalid_row_handler=handle_invalid_row,
    )
    convert_options = pyarrow.csv.ConvertOptions(
        column_types=dict.fromkeys(names, pa.string()),
        null_values=null_values,
        strings_can_be_null=True,
        quoted_strings_can_be_null=not dialect.has_escaped_nulls,
    )
    return read_with_arrow(path, pyarrow.csv.open_csv, read_options, parse_options, convert_options)


def _drop_empty_rows(batch: pa.RecordBatch) -> pa.RecordBatch:
    if not all(column.null_count for column in batch.columns):
        return batch
    has_value = batch.columns[0].is_valid()
    for column in batch.columns[1:]:
        has_value = pc.or_(has_value, column.is_valid())
    return batch.filter(has_value)


def _check_multiline_cells(batch: pa.RecordBatch, path: Location, delimiter: str) -> None:
    """Reject a cell whose lines look like rows: an unclosed quote merges all rows up to the next quote into it."""
    delimiters_per_row = batch.num_columns - 1
    if delimiters_per_row < 1:
        return
    for column in batch.columns:
        characters = column.buffers()[2]
        if characters is None or b"\n" not in characters.to_pybytes():
            continue
        for cell in column.filter(pc.match_substring(column, "\n")).to_pylist():
            later_lines = cell.splitlines()[1:]
            n_whole_rows = sum(line.count(delimiter) == delimiters_per_row for line in later_lines)
            is_mostly_rows = 2 * n_whole_rows > len(later_lines) and (n_whole_rows > 1 or cell.endswith("\n"))
            has_unpaired_quote = cell.count('"') % 2 == 1
            has_row_delimiters = cell.count(delimiter) == len(later_lines) * delimiters_per_row
            if is_mostly_rows or (has_unpaired_quote and has_row_delimiters):
                raise _create_unclosed_quote_error(path, cell)


def _has_trailing_text(path: Location, text: str, encoding: str) -> bool:
    """Return whether the decompressed file ends with `text`."""
    with open_decompressed(path) as file:
        last_blocks = deque(iter(partial(file.read, _MIN_BLOCK_BYTES), b""), maxlen=2)
    return b"".join(last_blocks).decode(encoding, "ignore").endswith(text)


def _create_unclosed_quote_error(path: Location, cell: str) -> DataError:
    return DataError(f"{path} has a quote that is never closed, before {cell[:_MAX_EXCERPT_CHARACTERS]!r}")


def _describe_invalid_row(path: Location, dialect: Dialect, row: pyarrow.csv.InvalidRow) -> str:
    message = (
        f"row {row.number} of {path} has {row.actual_columns} fields, but the header has {row.expected_columns} "
        f"(separated by {dialect.delimiter!r}): {row.text[:_MAX_EXCERPT_CHARACTERS]!r}"
    )
    if dialect.escape_char is None and '\\"' in row.text:
        message += "; if its backslashes escape quotes, pass --escape-char '\\'"
    return message


def _describe_read_error(path: Location, dialect: Dialect, error: Exception, block_bytes: int) -> str:
    if isinstance(error, UnicodeError) or "UTF8" in str(error):
        return f"{path} has bytes that are invalid in the encoding {dialect.encoding}; set --encoding"
    if "straddling" in str(error):  # Arrow's term for a row that is longer than a block
        return f"{path} has a quote that is never closed, or a row longer than {block_bytes // 1024:,} KiB"
    return f"cannot read {path}: {error}"
