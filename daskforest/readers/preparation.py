"""Build a `Source` from tables of any format: infer the types of text columns, and skip rows with no target.

One parallel pass collects a `TextProfile` of each text column. `text_inference` derives a `ColumnFormat` from it, and
the table is wrapped in views that parse the text while it is read. Training records the formats in the model's schema,
and prediction checks the new table against them.
"""

import logging
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from typing import Literal, NamedTuple, TypeVar

import numpy as np
import pyarrow as pa

from daskforest.core.arithmetic import divide_rounding_up
from daskforest.core.dtypes import Array
from daskforest.core.errors import DataError, ParameterError
from daskforest.core.letter_case import describe_aliases, find_aliases, match_case_variants
from daskforest.core.parsing import ColumnFormat, TextFormats, ValueType
from daskforest.core.schema import ColumnType, Schema
from daskforest.readers.columns import MISSING_TEXT, has_text_values, is_text
from daskforest.readers.file_options import FileOptions
from daskforest.readers.selection import ColumnRequest, ColumnSelection
from daskforest.readers.source import CompanionTables, Source
from daskforest.readers.table import RowRange, Table
from daskforest.readers.tasks import create_row_range_tasks
from daskforest.readers.text_inference import TIME_TYPE_DESCRIPTIONS, ColumnInference, DecimalContext, infer_formats
from daskforest.readers.text_numbers import MAGNITUDE_UNITS
from daskforest.readers.text_profile import TextProfile
from daskforest.readers.text_times import POSIX_CENTURY_START, get_time_type
from daskforest.readers.views import FilteredTable, ParsedTable, RowMask
from daskforest.runtime.resources import count_row_ranges
from daskforest.runtime.runner import Runner

logger = logging.getLogger(__name__)

_Result = TypeVar("_Result")
Tables = dict[str, Table]  # "X", and any of "y" and "sample_weight"

_MIN_BATCH_ROWS = 64
_MAX_BATCH_ROWS = 2**16
_MIN_BATCH_BYTES = 2**22
_MAX_BATCH_BYTES = 2**28
_BATCHES_PER_THREAD_BUDGET = 8  # the ratio of a thread's memory budget to the size of a batch
_VALUE_BYTES = 32  # the assumed size of one text value
_ROW_ALIGNMENT = 8  # row ranges start on whole bytes of a packed mask, so that their masks can be concatenated
_PARSING_BYTES = 2**24  # the temporary arrays for one batch of one column
_PROFILE_BYTES = 2**13  # of one column
_MAX_INLINE_VALUES = 2**15  # fewer values are profiled without tasks
_MISSING_LABELS = frozenset(MISSING_TEXT.to_pylist())


class _TextColumn(NamedTuple):
    """A column of text that has to be profiled."""

    table_name: str
    position: int
    role: Literal["feature", "target", "weight"]
    role_index: int  # among the model's columns, or among its targets
    needs_parsing: bool  # False for labels that stay text, whose variants in letter case are only merged
    trained_format: ColumnFormat | None  # at prediction, the format that training inferred


@dataclass(frozen=True)
class _SourceBuilder:
    """The steps of `build_source`, with the arguments that they share."""

    selection: ColumnSelection
    request: ColumnRequest
    options: FileOptions
    runner: Runner
    na_values: tuple[str, ...]

    def create_source(self, tables: Tables) -> Source:
        """Return a source that reads `tables` as they are."""
        companions = CompanionTables(tables.get("y"), tables.get("sample_weight"))
        return Source(tables["X"], self.selection, self.request.schema, companions)

    def wrap_tables(
        self,
        tables: Tables,
        formats: Mapping[_TextColumn, ColumnFormat],
        label_aliases: Mapping[int, Mapping[str, str]],
    ) -> Tables:
        """Wrap each table that needs it in a `ParsedTable`. `na_values` and `label_aliases` apply to X only."""
        wrapped_tables = dict(tables)
        for name, table in tables.items():
            table_formats = {column.position: formats[column] for column in formats if column.table_name == name}
            na_values = self.na_values if name == "X" else ()
            aliases = label_aliases if name == "X" else {}
            if table_formats or na_values or aliases:
                wrapped_tables[name] = ParsedTable(table, na_values, table_formats, aliases)
        return wrapped_tables

    def list_text_columns(self, tables: Tables) -> list[_TextColumn]:
        """Return the features, targets and weights whose text has to be profiled."""
        return [*self._list_features(tables["X"]), *self._list_targets(tables), *self._list_weights(tables)]

    def _list_features(self, table: Table) -> Iterator[_TextColumn]:
        schema = self.request.schema
        if not any(map(has_text_values, set(table.types))):
            return
        for index, position in enumerate(self.selection.columns):
            if schema is None:
                if is_text(table.types[position]) and position not in self.selection.categorical:
                    yield _TextColumn("X", position, "feature", index, True, None)
            elif schema.column_types[index] != ColumnType.CATEGORY and has_text_values(table.types[position]):
                if schema.column_types[index] == ColumnType.TIME:
                    # Release 0.6.0 stored no format for a time, and read two-digit years as strptime does.
                    default_format = ColumnFormat("time", century_start=POSIX_CENTURY_START)
                else:
                    default_format = ColumnFormat("number", decimal_mark=schema.text_formats.decimal_mark)
                trained_format = schema.text_formats.column_formats.get(index, default_format)
                yield _TextColumn("X", position, "feature", index, True, trained_format)

    def _list_targets(self, tables: Tables) -> Iterator[_TextColumn]:
        schema = self.request.schema
        table_name = "y" if "y" in tables else "X"
        table = tables[table_name]
        positions = range(table.n_columns) if table_name == "y" else self.selection.targets
        for index, position in enumerate(positions):
            if not has_text_values(table.types[position]):
                continue
            trained_format = None if schema is None else schema.text_formats.target_formats.get(index)
            if table_name == "y":  # class labels that are passed as y are not normalized
                is_regression = self.request.is_regression or (schema is not None and schema.target.classes is None)
                if is_regression or trained_format is not None:
                    yield _TextColumn("y", position, "target", index, True, trained_format)
                continue
            needs_parsing = position not in self.selection.categorical and (
                is_text(table.types[position]) or schema is not None
            )
            if schema is not None and trained_format is None:
                trained_format = ColumnFormat("number", decimal_mark=schema.text_formats.decimal_mark)
            yield _TextColumn("X", position, "target", index, needs_parsing, trained_format)

    def _list_weights(self, tables: Tables) -> Iterator[_TextColumn]:
        table_name = "sample_weight" if "sample_weight" in tables else "X"
        for position in self.selection.weights if table_name == "X" else [0]:
            if has_text_values(tables[table_name].types[position]):
                yield _TextColumn(table_name, position, "weight", 0, True, None)

    def map_row_ranges(
        self, function: Callable[..., _Result], source: Source, column_count: int, stage: str, **constants: object
    ) -> list[_Result]:
        """Call `function` on row ranges that cover the source, and return the results in row order.

        `column_count` is the number of columns that `function` reads, and `stage` is the label of the progress display.
        """
        runner = self.runner if source.is_readable_by_workers else self.runner.local_runner
        resources = runner.resources
        batch_bytes = resources.budget_bytes // resources.n_threads // _BATCHES_PER_THREAD_BUDGET
        batch_bytes = min(max(batch_bytes, _MIN_BATCH_BYTES), _MAX_BATCH_BYTES)
        batch_rows = min(max(batch_bytes // (_VALUE_BYTES * column_count), _MIN_BATCH_ROWS), _MAX_BATCH_ROWS)
        if source.n_rows * column_count <= _MAX_INLINE_VALUES and not source.table.is_distributed:
            return [function(source, row_range=(0, source.n_rows), batch_rows=batch_rows, **constants)]
        task_bytes = source.table.reader_bytes + batch_bytes + _PARSING_BYTES + _PROFILE_BYTES * column_count
        # If the budget does not cover a task on every thread, fewer row ranges keep the other threads idle.
        max_concurrent_tasks = max(1, resources.budget_bytes // task_bytes) * max(resources.n_workers, 1)
        n_batches = divide_rounding_up(source.n_rows, batch_rows)
        n_row_ranges = min(max_concurrent_tasks, count_row_ranges(resources.n_total_threads), n_batches)
        row_ranges = source.split_row_ranges(n_row_ranges, _ROW_ALIGNMENT)
        tasks = create_row_range_tasks(function, source, row_ranges, runner, batch_rows=batch_rows, **constants)
        return runner.run_tasks(tasks, stage, [stop - start for start, stop in row_ranges])

    def infer_columns(
        self, tables: Tables, columns: Sequence[_TextColumn]
    ) -> tuple[dict[_TextColumn, ColumnFormat], dict[_TextColumn, ColumnInference]]:
        """Return the formats of the columns that are not categorical, and the inference of every column."""
        if not columns:
            return {}, {}
        source = self.create_source(self.wrap_tables(tables, {}, {}))
        constants = {"columns": columns, "date_format": self.options.date_format}
        profiles_by_range = self.map_row_ranges(
            _profile_row_range, source, len(columns), "Inferring types", **constants
        )
        inferences = {}
        value_types: dict[_TextColumn, ValueType] = {}
        for column, profiles in zip(columns, zip(*profiles_by_range, strict=True), strict=True):
            inferences[column] = self._create_inference(tables, column, reduce(TextProfile.merge, profiles))
            value_type = self._infer_type(column, inferences[column]) if column.needs_parsing else None
            if value_type is not None:
                value_types[column] = value_type
        context = DecimalContext(tables["X"].decimal_marks, tables["X"].ambiguous_characters)
        formats = infer_formats([(inferences[column], value_types[column]) for column in value_types], context)
        return dict(zip(value_types, formats, strict=True)), inferences

    def _create_inference(self, tables: Tables, column: _TextColumn, profile: TextProfile) -> ColumnInference:
        table = tables["X"]
        if column.table_name != "X":
            description = column.table_name
        elif table.names:
            description = f"column {table.names[column.position]!r}"
        else:
            description = f"column {column.position}"
        must_be_numeric = column.role == "weight" or (column.role == "target" and self.request.is_regression)
        if must_be_numeric or column.table_name != "X" or self.request.schema is not None:
            categorical_name = None
        elif table.names and table.has_string_names:
            categorical_name = repr(table.names[column.position])
        else:
            categorical_name = str(column.role_index)
        return ColumnInference(
            profile, description, categorical_name, column.trained_format, self.options, table.describe_row
        )

    def _infer_type(self, column: _TextColumn, inference: ColumnInference) -> ValueType | None:
        """Return the type to parse a column as, or None if it holds categories or class labels."""
        profile = inference.profile
        if column.role == "target":
            typed_counts = [profile.count(value_type) for value_type in ("number", "boolean", "time")]
            if not any(typed_counts) and profile.count("value"):
                return None  # the task type later decides whether labels are an error
            has_unit = any(unit.name for unit in (*profile.known_units, *profile.other_units))
            are_labels = (has_unit and inference.has_few_distinct_values("number")) or (
                inference.count_times() > 0 and inference.has_few_distinct_values("time")
            )
            if are_labels and inference.categorical_name is not None:
                return None  # such as "36 months" and "60 months"
        value_type = inference.infer_type()
        if value_type == "time" and column.role != "feature":
            raise DataError(
                f"the {column.role}, {inference.description}, holds times; it must hold numbers, booleans or text"
            )
        return value_type

    def merge_labels(self, inferences: Mapping[_TextColumn, ColumnInference]) -> dict[int, dict[str, str]]:
        """Return, by the position of each target column, the canonical label of each variant in letter case."""
        schema = self.request.schema
        is_case_sensitive = self.options.case_sensitive
        label_aliases = {}
        for column, inference in inferences.items():
            all_counts = inference.profile.label_counts or Counter()
            counts = {label: count for label, count in all_counts.items() if label not in _MISSING_LABELS}
            if schema is None:
                aliases = find_aliases(counts, is_case_sensitive)
            elif schema.target.classes is not None and schema.target.centers is None and not is_case_sensitive:
                aliases = match_case_variants(counts, schema.target.classes.tolist())
            else:
                continue
            if aliases:
                logger.info("Merged labels of %s: %s", inference.description, describe_aliases(aliases))
                label_aliases[column.position] = aliases
        return label_aliases

    def skip_missing_targets(self, tables: Tables) -> Tables:
        """Return views of `tables` without the rows in which a target is missing."""
        targets = [column for column in self.list_text_columns(tables) if column.role == "target"]
        target_formats, _ = self.infer_columns(tables, targets)
        source = self.create_source(self.wrap_tables(tables, target_formats, {}))
        if not source.has_target:
            raise ParameterError("--skip-missing-target does not apply here, as no target is read")
        if source.n_rows == 0:
            return tables
        packed_masks = self.map_row_ranges(_compute_target_mask, source, 1, "Finding missing targets")
        mask = RowMask(np.concatenate(packed_masks))
        if mask.kept_count == 0:
            raise DataError(f"the target is missing in all {source.n_rows:,} rows")
        if mask.kept_count == source.n_rows:
            return tables
        logger.info("Skipping %s row(s) with no target", f"{source.n_rows - mask.kept_count:,}")
        return {name: FilteredTable(table, mask) for name, table in tables.items()}


def _profile_row_range(
    source: Source, row_range: RowRange, batch_rows: int, columns: Sequence[_TextColumn], date_format: str | None
) -> list[TextProfile]:
    """Return the profile of each of `columns` in one row range."""
    profiles = {}
    for column in columns:
        trained_date_format = column.trained_format.date_format if column.trained_format else None
        counts_labels = column.role == "target" and column.table_name == "X"
        profiles[column] = TextProfile(date_format or trained_date_format, counts_labels)
    for table_name, table in source.tables.items():
        table_columns = [column for column in columns if column.table_name == table_name]
        first_row = row_range[0]
        if not table_columns or row_range[0] == row_range[1]:
            continue
        for raw_batch in table.read([column.position for column in table_columns], row_range, batch_rows):
            for column, values in zip(table_columns, raw_batch, strict=True):
                profiles[column].add(values, first_row)
            first_row += len(raw_batch[0])
    return list(profiles.values())


def _compute_target_mask(source: Source, row_range: RowRange, batch_rows: int) -> Array:
    """Return one bit for each row, packed into bytes, which is set if no target of the row is missing."""
    return np.packbits(np.concatenate(list(source.read_target_validity(row_range, batch_rows))))


def build_source(
    tables: Tables, selection: ColumnSelection, request: ColumnRequest, options: FileOptions, runner: Runner
) -> Source:
    """Return a source in which the text that holds numbers, booleans or times is parsed."""
    table = tables["X"]
    schema = request.schema
    trained_na_values = () if schema is None else schema.na_strings
    na_values = tuple(dict.fromkeys([*trained_na_values, *table.parse_options.na_values, *options.na]))
    builder = _SourceBuilder(selection, request, options, runner, na_values)
    if options.skip_missing_target:
        tables = builder.skip_missing_targets(tables)
    formats, inferences = builder.infer_columns(tables, builder.list_text_columns(tables))
    label_inferences = {
        column: inferences[column] for column in inferences if column.role == "target" and column not in formats
    }
    label_aliases = builder.merge_labels(label_inferences)
    source = builder.create_source(builder.wrap_tables(tables, formats, label_aliases))
    if schema is not None:
        _check_time_types(source, selection, schema.text_formats)
        _check_percentages(source, formats, schema)
        _check_magnitudes(formats, inferences)
        return source
    for column, inference in inferences.items():
        _log_inference(inference, formats.get(column), column.role)
    source.parse_options = replace(table.parse_options, na_values=na_values)
    source.text_formats = _collect_text_formats(source, selection, formats, options)
    source.is_case_sensitive = options.case_sensitive
    return source


def _list_time_columns(source: Source, selection: ColumnSelection) -> Iterator[tuple[int, pa.DataType]]:
    if len(source.table.types) == source.table.n_columns:  # a matrix has one type for all its columns
        for column in np.flatnonzero(source.column_types == ColumnType.TIME).tolist():
            yield column, source.table.types[selection.columns[column]]


def _check_time_types(source: Source, selection: ColumnSelection, trained_formats: TextFormats) -> None:
    for column, dtype in _list_time_columns(source, selection):
        expected = trained_formats.column_formats.get(column, ColumnFormat("time")).time_type
        actual = get_time_type(dtype)
        if expected and actual and actual != expected:
            raise DataError(
                f"{source.describe_column(column)} holds {TIME_TYPE_DESCRIPTIONS[actual]}, but held "
                f"{TIME_TYPE_DESCRIPTIONS[expected]} in training; convert it, for example with pandas' tz_localize"
            )


def _check_percentages(source: Source, formats: Mapping[_TextColumn, ColumnFormat], schema: Schema) -> None:
    """Reject percentages where training had fractions: `5%` is read as 5, and not as 0.05."""
    for column, column_format in formats.items():
        is_new_percentage = (
            column_format.unit == "%" and column.trained_format is not None and column.trained_format.unit is None
        )
        if not is_new_percentage or column.role != "feature":
            continue
        feature = schema.get_feature_index(column.role_index)
        if feature is None:
            continue
        edges = schema.bin_edges[schema.edge_offsets[feature] : schema.edge_offsets[feature + 1]]
        if len(edges) and np.abs(edges).max() <= 1:
            raise DataError(
                f"{source.describe_column(column.role_index)} holds percentages, but held plain numbers from -1 to 1 "
                "in training; convert it to numbers on that scale"
            )


def _check_magnitudes(
    formats: Mapping[_TextColumn, ColumnFormat], inferences: Mapping[_TextColumn, ColumnInference]
) -> None:
    """Reject a magnitude suffix where training had plain numbers: `5K` is read as 5, and not as 5000."""
    for column, column_format in formats.items():
        suffix = (column_format.unit or "").rpartition(" ")[2]
        if suffix in MAGNITUDE_UNITS and column.trained_format is not None and column.trained_format.unit is None:
            raise DataError(
                f"{inferences[column].description} holds numbers in {column_format.unit!r}, but held plain numbers in "
                "training; convert it to numbers on that scale"
            )


def _collect_text_formats(
    source: Source, selection: ColumnSelection, formats: Mapping[_TextColumn, ColumnFormat], options: FileOptions
) -> TextFormats:
    """Return the formats to store in the model. Plain numbers in X need none."""
    table = source.table
    formats_by_role: dict[str, dict[int, ColumnFormat]] = {"feature": {}, "target": {}, "weight": {}}
    for column, dtype in _list_time_columns(source, selection):
        formats_by_role["feature"][column] = ColumnFormat("time", time_type=get_time_type(dtype))
    for text_column, column_format in formats.items():
        is_plain = column_format == ColumnFormat(column_format.value_type, is_integer=column_format.is_integer)
        if not is_plain or text_column.table_name == "y":
            formats_by_role[text_column.role][text_column.role_index] = column_format
    column_labels = None
    if table.names and not table.has_string_names:
        column_labels = tuple(table.names[position] for position in selection.columns)
    has_decimal_points = table.decimal_marks == {"."} and table.ambiguous_characters
    return TextFormats(
        column_formats=formats_by_role["feature"],
        target_formats=formats_by_role["target"],
        column_labels=column_labels,
        decimal_mark=options.decimal or ("." if has_decimal_points else None),
        headerless_column_count=table.headerless_column_count,
        applies_na_everywhere=bool(source.parse_options.na_values),
    )


def _log_inference(inference: ColumnInference, column_format: ColumnFormat | None, role: str) -> None:
    if column_format is None:
        decomposed = inference.profile.properties.get("decomposed")
        if role == "feature" and decomposed:
            example = decomposed.first_value
            logger.info(
                "Merged decomposed Unicode in %s, such as %r, into its composed form", inference.description, example
            )
        return
    details = []
    if column_format.unit:
        first = min([*inference.profile.known_units.values(), *inference.profile.other_units.values()])
        details.append(f"numbers in {column_format.unit!r}, such as {first.first_value!r}")
    if column_format.field_order and (column_format.date_format or inference.profile.count("numeric date")):
        details.append(f"dates in the order {column_format.field_order}")
    if column_format.century_start:
        details.append(f"two-digit years from {column_format.century_start} to {column_format.century_start + 99}")
    if details:
        logger.info("Reading %s as %s", inference.description, ", with ".join(details))
