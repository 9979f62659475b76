"""Writing a table of results as CSV, TSV or Parquet.

A file is replaced atomically. In CSV and TSV, text that a spreadsheet would run as a formula is escaped with a leading
apostrophe, unless `disable_escaping` is set.
"""

import logging
import sys
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet as pq

from daskforest.core.filesystem import COMPRESSION_BY_SUFFIX
from daskforest.core.paths import Location
from daskforest.readers.columns import is_text
from daskforest.store.destinations import check_destination, check_extension, open_output_file

logger = logging.getLogger(__name__)

STANDARD_OUTPUT = "-"  # as an output path

BatchWriter = Callable[[pa.RecordBatch], object]

_PARQUET_EXTENSIONS = (".parquet", ".parq", ".pq")
_CSV_EXTENSIONS = tuple(f".csv{compression}" for compression in ("", *COMPRESSION_BY_SUFFIX))
_TSV_EXTENSIONS = tuple(f".tsv{compression}" for compression in ("", *COMPRESSION_BY_SUFFIX))

_ARRAY_OVERHEAD_BYTES = 400  # of an Arrow array, in addition to its buffers
_FORMULA_PATTERN = r"^(\s*[-=+@]|[\t\r])"
_SIGNED_NUMBER_PATTERN = r"^ *[-+]([\d.,]+([eE][-+]?\d+)?)? *$"  # also matches a sign alone; neither is a formula


def check_output_path(output_path: str, inputs: Collection[Location], option: str = "--output") -> None:
    """Raise if `output_path` cannot be written, or if writing it would damage one of `inputs`, a model or a store."""
    if output_path != STANDARD_OUTPUT:
        check_destination(output_path, inputs, option)


def check_table_extension(output_path: str, option: str = "--output") -> None:
    """Raise ParameterError, which names `option`, if the file extension is not that of a supported table format."""
    expected = f".csv, .tsv or .parquet; a .csv or .tsv may be followed by {', '.join(COMPRESSION_BY_SUFFIX)}"
    check_extension(output_path, (*_CSV_EXTENSIONS, *_TSV_EXTENSIONS, *_PARQUET_EXTENSIONS), expected, option)


def has_parquet_extension(output_path: str) -> bool:
    return output_path.lower().endswith(_PARQUET_EXTENSIONS)


@contextmanager
def open_table_writer(
    output_path: str, schema: pa.Schema, disable_escaping: bool, row_group_bytes: int
) -> Iterator[BatchWriter]:
    """Yield a function that appends a batch, in the format that the extension selects. The default is CSV."""
    check_table_extension(output_path)
    with _open_output_stream(output_path) as stream:
        if has_parquet_extension(output_path):
            writer = _open_parquet_writer(stream, schema, row_group_bytes)
        else:
            delimiter = "\t" if output_path.lower().endswith(_TSV_EXTENSIONS) else ","
            writer = _open_csv_writer(stream, schema, delimiter, disable_escaping)
        with writer as write_batch:
            yield write_batch


def write_small_table(output_path: str, table: pa.RecordBatch, disable_escaping: bool) -> None:
    """Write a table that is already in memory. In Parquet, it is one row group."""
    with open_table_writer(
        output_path, table.schema, disable_escaping, table.get_total_buffer_size() + 1
    ) as write_batch:
        write_batch(table)


@contextmanager
def _open_output_stream(output_path: str) -> Iterator[BinaryIO]:
    if output_path == STANDARD_OUTPUT:
        yield sys.stdout.buffer
        return
    compression = COMPRESSION_BY_SUFFIX.get(Path(output_path).suffix.lower())
    with open_output_file(output_path) as file, pa.output_stream(file, compression) as stream:
        yield stream


@contextmanager
def _open_parquet_writer(stream: BinaryIO, schema: pa.Schema, row_group_bytes: int) -> Iterator[BatchWriter]:
    """Buffer batches into large row groups, because the writer retains about 2 kB per column and row group."""
    buffered_batches: list[pa.RecordBatch] = []
    buffered_bytes = 0

    def write_batch(batch: pa.RecordBatch) -> None:
        nonlocal buffered_bytes
        if buffered_bytes >= row_group_bytes:
            writer.write_table(pa.Table.from_batches(buffered_batches))
            buffered_batches.clear()
            buffered_bytes = 0
        buffered_batches.append(batch)
        buffered_bytes += batch.get_total_buffer_size() + _ARRAY_OVERHEAD_BYTES * len(schema)

    with pq.ParquetWriter(stream, schema) as writer:
        yield write_batch
        writer.write_table(pa.Table.from_batches(buffered_batches, schema))


@contextmanager
def _open_csv_writer(
    stream: BinaryIO, schema: pa.Schema, delimiter: str, disable_escaping: bool
) -> Iterator[BatchWriter]:
    n_escaped_values = 0

    def escape_formulas(column: pa.Array) -> pa.Array:
        nonlocal n_escaped_values
        is_binary = column.type in (pa.binary(), pa.large_binary())
        if disable_escaping or not (is_text(column.type) or is_binary):
            return column
        has_formula_prefix = pc.match_substring_regex(column, _FORMULA_PATTERN)
        is_formula = pc.and_not(has_formula_prefix, pc.match_substring_regex(column, _SIGNED_NUMBER_PATTERN))
        n_escaped_values += is_formula.true_count
        return pc.if_else(is_formula, pc.binary_replace_slice(column, 0, 0, "'"), column)

    def write_batch(batch: pa.RecordBatch) -> None:
        writer.write_batch(pa.record_batch([escape_formulas(column) for column in batch.columns], column_names))

    column_names = escape_formulas(pa.array(schema.names)).to_pylist()
    escaped_schema = pa.schema(zip(column_names, schema.types, strict=True))
    write_options = pyarrow.csv.WriteOptions(delimiter=delimiter)
    with pyarrow.csv.CSVWriter(stream, escaped_schema, write_options=write_options) as writer:
        yield write_batch
    if n_escaped_values:
        logger.warning(
            "Prefixed %d value(s) with ', as a spreadsheet would run them as formulas; --exact disables this",
            n_escaped_values,
        )
