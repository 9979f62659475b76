"""Merge the schemas of Parquet files, which may differ in column order, letter case and added columns.

A *position* is the index of a column in the merged schema. Its *stored name* is its name in one particular file.
"""

import re
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

import pyarrow as pa

from daskforest.core.errors import DataError
from daskforest.core.paths import Location
from daskforest.readers.columns import find_index_positions, get_column_type
from daskforest.readers.delta import DeltaFile
from daskforest.readers.files import FileEntry
from daskforest.readers.parquet_types import get_logical_type, is_binary
from daskforest.readers.partitions import read_partition_columns
from daskforest.readers.selection import Header, normalize_name

# What pandas and Dask call an unnamed index. Delta keeps the column, but not the metadata that marks it as an index.
_INDEX_NAME = re.compile(r"__index_level_[0-9]+__|__null_dask_index__")


def _is_compatible(first: pa.DataType, second: pa.DataType) -> bool:
    """Return whether one column can hold both types. Times with and without a time zone have no common origin."""
    return get_column_type(first) == get_column_type(second) and bool(getattr(first, "tz", None)) == bool(
        getattr(second, "tz", None)
    )


class _FileMapping(NamedTuple):
    """The result of merging one file, which a following file with the same schemas reuses."""

    file_schema: pa.Schema
    table_schema: pa.Schema | None  # of the Delta table, if the file belongs to one
    positions: list[int]
    stored_names: dict[int, str]


class MergedSchema:
    """The union of the files' columns in order of first appearance, followed by the `name=value` columns.

    Conflicts are raised by `check_columns`, since they matter only in the columns that are read.
    """

    def __init__(
        self,
        file_schemas: Mapping[Location, pa.Schema],
        files: Mapping[Location, FileEntry],
        required_names: Collection[str],
    ) -> None:
        self.names: list[str] = []
        self.types: list[pa.DataType] = []
        self.index_positions: list[int] = []
        self.binary_positions: set[int] = set()
        self.converted_positions: set[int] = set()  # the columns that need `convert_column` in any file
        # By file and column position. A column that is in neither mapping is null in that file.
        self.stored_names: dict[Location, dict[int, str]] = {}
        self.partition_values: dict[Location, dict[int, pa.Scalar]] = defaultdict(dict)
        self._type_conflicts: dict[int, str] = {}
        self._file_by_positions: dict[frozenset[int], Location] = {}  # the first file with each set of columns
        self._previous_file: _FileMapping | None = None
        for path, file_schema in file_schemas.items():
            self._add_file(path, file_schema, files[path].delta)
        plain_files = {path: files[path] for path in file_schemas if files[path].delta is None}
        self._add_partition_columns(read_partition_columns(plain_files, required_names))

    def _add_file(self, path: Location, file_schema: pa.Schema, delta: DeltaFile | None) -> None:
        previous = self._previous_file
        table_schema = delta.schema if delta else None
        if (
            previous
            and previous.table_schema is table_schema
            and previous.file_schema.equals(file_schema, check_metadata=True)
        ):
            positions = previous.positions
            stored_names = previous.stored_names  # shared, which saves memory with many wide files
        else:
            schema = file_schema if table_schema is None else table_schema
            positions = self._add_columns(path, schema)
            try:
                names = delta.get_stored_names(file_schema) if delta else file_schema.names
            except ValueError as error:
                raise DataError(f"cannot read {path}: {error}") from error
            stored_names = {position: name for position, name in zip(positions, names, strict=True) if name is not None}
            converted_names = {field.name for field in file_schema if get_logical_type(field) != field.type}
            self.converted_positions |= {position for position, name in stored_names.items() if name in converted_names}
            self._previous_file = _FileMapping(file_schema, table_schema, positions, stored_names)
        self.stored_names[path] = stored_names
        if delta:
            for name, value in delta.partition_values.items():
                self.partition_values[path][positions[delta.schema.get_field_index(name)]] = value

    def _add_columns(self, path: Location, schema: pa.Schema) -> list[int]:
        """Merge the columns of `schema`, and return their positions."""
        known_count = len(self.names)
        positions = self._match_names(schema.names, path)
        saved_indices = set(find_index_positions(schema))
        for index, (position, field) in enumerate(zip(positions, schema, strict=True)):
            self._merge_type(position, get_logical_type(field), path)
            if is_binary(field.type):
                self.binary_positions.add(position)
            if position >= known_count and (index in saved_indices or _INDEX_NAME.fullmatch(field.name)):
                self.index_positions.append(position)
        self._file_by_positions.setdefault(frozenset(positions), path)
        return positions

    def _match_names(self, names: Sequence[str], path: Location) -> list[int]:
        """Return the position of each name: exactly if possible, then ignoring case, or else as a new column."""
        if names == self.names[: len(names)]:
            return list(range(len(names)))
        exact_positions = {name: position for position, name in enumerate(self.names)}
        unmatched_positions = {
            normalize_name(name): exact_positions[name] for name in sorted(exact_positions.keys() - names)
        }
        header = Header(names, str(path))
        positions = []
        for name in names:
            if name in exact_positions:
                header.find(name)  # raises for a duplicate name
                positions.append(exact_positions[name])
            elif normalize_name(name) in unmatched_positions:
                positions.append(unmatched_positions.pop(normalize_name(name)))
            else:
                positions.append(len(self.names))
                self.names.append(name)
                self.types.append(pa.null())
        return positions

    def _merge_type(self, position: int, dtype: pa.DataType, path: Location) -> None:
        known_type = self.types[position]
        if pa.types.is_null(known_type):
            self.types[position] = dtype
        elif not pa.types.is_null(dtype) and not _is_compatible(dtype, known_type):
            message = f"column {self.names[position]!r} holds {dtype} in {path}, but {known_type} in earlier files"
            self._type_conflicts.setdefault(position, message)

    def _add_partition_columns(self, columns: Mapping[str, Mapping[Location, pa.Scalar]]) -> None:
        """A column that a file stores takes precedence over its directory's name."""
        for name, values in columns.items():
            [position] = self._match_names([name], next(iter(values)))
            for path, value in values.items():
                if position not in self.stored_names[path]:
                    self._merge_type(position, value.type, path)
                    self.partition_values[path][position] = value

    def check_columns(self, positions: Collection[int]) -> None:
        """Raise DataError for a column that has conflicting types, or that some files lack.

        Only a table format can say that an absent column is null: in plain Parquet, it may have been renamed.
        """
        if conflicts := self._type_conflicts.keys() & positions:
            raise DataError(self._type_conflicts[min(conflicts)])
        for file_positions, path in self._file_by_positions.items():
            if absent_positions := set(positions) - file_positions - self.partition_values[path].keys():
                raise DataError(
                    f"{path} has no column {self.names[min(absent_positions)]!r}, but other files do; "
                    "drop it (--drop), or pass only the files that have it"
                )
