"""Read partition columns: the values that Hive-style `name=value` directories assign to all rows of a file."""

import re
from collections.abc import Collection, Mapping
from urllib.parse import unquote

import pyarrow as pa

from daskforest.core.paths import Location
from daskforest.readers.files import FileEntry
from daskforest.readers.selection import normalize_name

_NULL_VALUE = "__HIVE_DEFAULT_PARTITION__"
_INTEGER = re.compile(r"0|-?[1-9][0-9]{0,17}")


def read_partition_columns(
    files: Mapping[Location, FileEntry], required_names: Collection[str] = ()
) -> dict[str, dict[Location, pa.Scalar]]:
    """Return each partition column's value for each file. A column is int64, or else text for type inference.

    A directory at or above a file's root counts only if its name is in `required_names`. Thus a model that was trained
    on a whole table can predict one partition.
    """
    normalized_names = set(map(normalize_name, required_names))
    values_by_file = [_parse_directories(path, entry.root, normalized_names) for path, entry in files.items()]
    columns = {}
    for name in dict.fromkeys(name for values in values_by_file for name in values):
        column = pa.array([values.get(name) for values in values_by_file], pa.string())
        if all(map(_INTEGER.fullmatch, column.drop_null().to_pylist())):
            column = column.cast(pa.int64())
        columns[name] = dict(zip(files, column, strict=True))
    return columns


def _parse_directories(path: Location, root: Location, required_names: set[str]) -> dict[str, str | None]:
    """Return the partition values in the path of one file, by column name. None is a missing value."""
    values = {}
    for depth, directory_name in enumerate(path.parts[:-1]):
        name, separator, value = map(unquote, directory_name.partition("="))
        if name and separator and (depth >= len(root.parts) or normalize_name(name) in required_names):
            values[name] = None if value in ("", _NULL_VALUE) else value
    return values
