"""Read CSV files by staging them: each file is parsed once into typed Arrow chunks in the scratch directory.

A *field index* counts the cells of one file's rows. A *position* counts the columns of the whole table: the fields of
the first file, followed by the columns that `name=value` directories hold. Other files may order their fields
differently. Columns of plain numbers are converted during staging, and all others are staged as text.
"""

import logging
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from daskforest.core.errors import DataError
from daskforest.core.filesystem import list_directory, remove_path
from daskforest.core.paths import Location
from daskforest.core.schema import ColumnType, ParseOptions, Schema
from daskforest.readers.csv_cells import BLOCK_COPIES, compute_block_size_limits, read_cells
from daskforest.readers.csv_dialect import Dialect, find_late_escapes, read_dialect
from daskforest.readers.csv_numbers import ColumnConverter, NumberSyntax, find_common_type
from daskforest.readers.file_options import FileOptions
from daskforest.readers.files import FileEntry
from daskforest.readers.partitions import read_partition_columns
from daskforest.readers.selection import ColumnRequest, ColumnSelection, Header, select_columns
from daskforest.readers.staged import ColumnWriter, StagedChunk, StagedTable
from daskforest.readers.text_inference import DecimalContext
from daskforest.runtime.memory import HeapTrimmer
from daskforest.runtime.runner import Runner
from daskforest.runtime.tasks import create_task

logger = logging.getLogger(__name__)

_INDEX_COLUMN_NAMES = ("", "Unnamed: 0")  # a saved pandas index, as written and after a second round trip


class CsvTable(StagedTable):
    """Staged CSV files. A passthrough column is also staged as unparsed text, at `n_columns + position`."""

    def get_verbatim_position(self, position: int) -> int:
        """Return the position of the column's unparsed copy."""
        return self.n_columns + position

    def get_verbatim_type(self, position: int) -> pa.DataType:
        """Return the type of every unparsed column."""
        return pa.string()


class _CsvFilePlan(NamedTuple):
    """How to read one file."""

    path: Location
    dialect: Dialect
    number_syntax: NumberSyntax
    field_indices: dict[int, int]  # by position, for the columns that the file holds
    partition_values: dict[int, pa.Scalar]  # by position, for the columns that its directories hold


class _CsvStagingConfig(NamedTuple):
    """The settings that all files of a table share."""

    is_text: dict[int, bool]  # by position, for each input, target and weight: whether to skip number conversion
    passthrough_positions: list[int]
    n_columns: int
    na_values: Sequence[str]
    keeps_empty_rows: bool  # at prediction, a row of empty cells must get an output row too
    block_bytes: int
    scratch_directory: Location


class _StagedCsvFile(NamedTuple):
    chunks: list[StagedChunk]
    converters: dict[int, ColumnConverter]  # by position
    may_have_escapes: bool  # whether a cell has both a backslash and a quote


def open_csv(
    files: Mapping[Location, FileEntry],
    request: ColumnRequest,
    options: FileOptions,
    runner: Runner,
    scratch_directory: Location,
) -> tuple[CsvTable, ColumnSelection]:
    """Infer the dialect of each file, resolve `request`, and stage the selected columns."""
    schema = request.schema
    if options.header is None and schema is not None and schema.text_formats.headerless_column_count:
        options = replace(options, header=False)
    dialects = {path: read_dialect(path, request.known_name, options, schema is not None) for path in files}
    partition_columns = read_partition_columns(files, request.required_names)
    field_names = next(iter(dialects.values())).names
    if options.header is False:
        field_names = _name_headerless_columns(dialects, schema, partition_columns)
    header = Header(field_names)
    names = [*field_names, *(name for name in partition_columns if name not in header)]
    index_positions = [position for position, name in enumerate(names) if name in _INDEX_COLUMN_NAMES]
    selection = select_columns(names, len(names), request, index_positions)
    if index_positions and schema is None:
        logger.info("Excluding %d column(s) with no name, such as a saved row index", len(index_positions))

    trained_options = ParseOptions() if schema is None else schema.parse_options
    decimal_marks = frozenset(mark for dialect in dialects.values() for mark in dialect.decimal_marks)
    if trained_options.has_decimal_commas and not decimal_marks:
        decimal_marks = frozenset(",")
    na_values = tuple(dict.fromkeys([*trained_options.na_values, *options.na]))
    parse_options = ParseOptions(na_values, has_decimal_commas="," in decimal_marks)

    used_positions = {*selection.columns, *selection.targets, *selection.weights, *selection.passthrough}
    field_positions = used_positions.intersection(range(len(field_names)))
    plans = []
    for path, dialect in dialects.items():
        number_syntax = _infer_number_syntax(dialect, options, parse_options)
        field_indices = _find_field_indices(path, dialects, field_positions, is_training=schema is None)
        partition_values = {
            position: partition_columns[names[position]][path].cast(pa.string())
            for position in used_positions - field_positions
        }
        plans.append(_CsvFilePlan(path, dialect, number_syntax, field_indices, partition_values))

    table = _stage_table(plans, names, selection, schema, na_values, runner, scratch_directory)
    table.parse_options = parse_options
    table.decimal_marks = decimal_marks
    table.ambiguous_characters = max((dialect.ambiguous_characters for dialect in dialects.values()), key=len)
    table.headerless_column_count = len(field_names) if options.header is False else None
    return table, selection


def _stage_table(
    plans: list[_CsvFilePlan],
    names: list[str],
    selection: ColumnSelection,
    schema: Schema | None,
    na_values: Sequence[str],
    runner: Runner,
    scratch_directory: Location,
) -> CsvTable:
    """Stage all files. If a column that began with numbers turns out to hold text, stage them again with it as text."""
    row_bytes = max(plan.dialect.row_bytes for plan in plans)
    min_block_bytes, max_block_bytes = compute_block_size_limits(row_bytes)
    runner, block_bytes = runner.plan_block_size(BLOCK_COPIES, min_block_bytes, max_block_bytes)
    converted_positions = [*selection.columns, *selection.targets, *selection.weights]
    text_positions = _find_text_positions(selection, schema)
    while True:
        config = _CsvStagingConfig(
            is_text={position: position in text_positions for position in converted_positions},
            passthrough_positions=selection.passthrough,
            n_columns=len(names),
            na_values=na_values,
            keeps_empty_rows=schema is not None and not selection.targets,
            block_bytes=block_bytes,
            scratch_directory=scratch_directory,
        )
        staged_files = runner.run_tasks(
            [create_task(_stage, plan=plan, config=config) for plan in plans], "Reading CSV"
        )
        common_types = {
            position: find_common_type([file.converters[position] for file in staged_files])
            for position in converted_positions
        }
        mixed_positions = {position for position, dtype in common_types.items() if dtype is None}
        if not mixed_positions:
            break
        text_positions |= mixed_positions
        for chunk_path in list_directory(scratch_directory):
            remove_path(chunk_path)
    input_paths = {chunk: plan.path for plan, file in zip(plans, staged_files, strict=True) for chunk in file.chunks}
    types = [common_types.get(position, pa.null()) for position in range(len(names))]
    table = CsvTable(list(input_paths), list(input_paths.values()), names, types, len(names))
    table.row_bytes = row_bytes
    table.parsing_bytes = min(len(plans), runner.resources.n_threads) * BLOCK_COPIES * block_bytes
    return table


def _name_headerless_columns(
    dialects: Mapping[Location, Dialect], schema: Schema | None, partition_names: Collection[str]
) -> list[str]:
    """Return the names of the fields of files that have no header.

    In training the fields are numbered. At prediction, the number of fields tells whether a file has all columns of
    the training files, all except the targets, or only the model's inputs.
    """
    first_path, first_dialect = next(iter(dialects.items()))
    n_fields = len(first_dialect.names)
    for path, dialect in dialects.items():
        if dialect.names != first_dialect.names:
            raise DataError(f"{path} has {len(dialect.names)} columns, but {first_path} has {n_fields}")
    if schema is None or not schema.input_names:
        return first_dialect.names
    trained_names = [str(position) for position in range(schema.text_formats.headerless_column_count or 0)]
    non_target_names = [name for name in trained_names if name not in (schema.target.names or ())]
    input_names = [name for name in schema.input_names if name not in partition_names]
    names_by_count = {len(names): names for names in (input_names, non_target_names, trained_names) if names}
    if n_fields not in names_by_count:
        raise DataError(
            f"{first_path} is read with no header and has {n_fields} columns, but the model expects "
            f"{' or '.join(map(str, names_by_count))}; pass --header if its first row holds names"
        )
    return names_by_count[n_fields]


def _find_text_positions(selection: ColumnSelection, schema: Schema | None) -> set[int]:
    """Return the columns to stage as text even if they hold numbers: categories, and those with a trained format."""
    positions = set(selection.categorical)
    if schema is not None:
        time_indices = np.flatnonzero(schema.column_types == ColumnType.TIME).tolist()
        for column_index in (*schema.text_formats.column_formats, *time_indices):
            positions.add(selection.columns[column_index])
        if schema.text_formats.target_formats:
            positions.update(selection.targets)
    return positions


def _infer_number_syntax(dialect: Dialect, options: FileOptions, parse_options: ParseOptions) -> NumberSyntax:
    decimal_mark = options.decimal or DecimalContext(dialect.decimal_marks, dialect.ambiguous_characters).certain_mark
    if decimal_mark is None:
        allows_floats = not parse_options.has_decimal_commas and "." not in dialect.ambiguous_characters
    else:
        allows_floats = decimal_mark == "."
    return NumberSyntax(decimal_mark, allows_floats, options.date_format)


def _find_field_indices(
    path: Location, dialects: Mapping[Location, Dialect], positions: set[int], is_training: bool
) -> dict[int, int]:
    """Map each of `positions` to its field index in the file at `path`. In training, reject additional fields."""
    first_path, first_dialect = next(iter(dialects.items()))
    names = dialects[path].names
    if names == first_dialect.names:
        return {position: position for position in positions}
    if is_training:
        first_header = Header(first_dialect.names, f"unlike {path}, {first_path}")
        for name in filter(None, names):
            first_header.find(name)  # raises for a column that the first file lacks
    header = Header(names, str(path))
    return {position: header.find(first_dialect.names[position]) for position in positions}


def _stage(plan: _CsvFilePlan, config: _CsvStagingConfig) -> _StagedCsvFile:
    """Stage one file. Stage it again with backslash escapes if it uses them only after the rows that were sampled."""
    if plan.dialect.escape_char is not None:
        return _stage_rows(plan, config)
    try:
        staged_file = _stage_rows(plan, config)
    except DataError:
        escaped_dialect = find_late_escapes(plan.path, plan.dialect)
        if escaped_dialect is None:
            raise
    else:
        escaped_dialect = find_late_escapes(plan.path, plan.dialect) if staged_file.may_have_escapes else None
        if escaped_dialect is None:
            return staged_file
    return _stage_rows(plan._replace(dialect=escaped_dialect), config)


def _stage_rows(plan: _CsvFilePlan, config: _CsvStagingConfig) -> _StagedCsvFile:
    converters = {
        position: ColumnConverter(plan.number_syntax, is_text) for position, is_text in config.is_text.items()
    }
    writer = ColumnWriter(config.scratch_directory)
    trim_heap = HeapTrimmer(BLOCK_COPIES // 4 * config.block_bytes)
    field_indices = sorted(set(plan.field_indices.values()))
    may_have_escapes = False
    try:
        for batch in read_cells(
            plan.path, plan.dialect, field_indices, config.na_values, config.keeps_empty_rows, config.block_bytes
        ):
            cells = {position: batch[str(field_index)] for position, field_index in plan.field_indices.items()}
            cells |= {position: pa.repeat(value, len(batch)) for position, value in plan.partition_values.items()}
            columns = {config.n_columns + position: cells[position] for position in config.passthrough_positions}
            columns |= {position: converter.convert(cells[position]) for position, converter in converters.items()}
            may_have_escapes = may_have_escapes or any(map(_has_backslash_and_quote, columns.values()))
            writer.write(columns)
            trim_heap()
    finally:
        writer.close()
    return _StagedCsvFile(writer.chunks, converters, may_have_escapes)


def _has_backslash_and_quote(column: pa.Array) -> bool:
    """Detect unprocessed escapes: without an escape character, the field `"5\\" wide"` is read as `5\\ wide"`."""
    text = column.dictionary if pa.types.is_dictionary(column.type) else column
    if not pa.types.is_string(text.type):
        return False
    cells_with_backslash = text.filter(pc.match_substring(text, "\\"))
    return pc.match_substring(cells_with_backslash, '"').true_count > 0
