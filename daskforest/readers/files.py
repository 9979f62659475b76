"""Expand paths, globs and directories to the ordered list of a table's data files.

A directory is searched recursively. Hidden files are skipped, and a file counts as a data file if its extension or its
Parquet signature says so. Inside a Delta table only the *live* files count: those of its latest version (see
`lakehouse`).
"""

import glob
import logging
import os
import re
from collections.abc import Collection, Sequence
from contextlib import suppress
from itertools import dropwhile
from pathlib import Path
from typing import Any, NamedTuple

from upath import UPath

from daskforest.core.errors import DataError
from daskforest.core.filesystem import get_file_type, list_file_sizes, map_paths, open_decompressed, open_input
from daskforest.core.paths import Location, is_local, resolve_location, translate_io_errors
from daskforest.readers.delta import LOG_DIRECTORY, DeltaFile
from daskforest.readers.lakehouse import (
    find_enclosing_tables,
    find_listed_tables,
    is_beneath,
    select_files_in_table,
    select_live_files,
)
from daskforest.store.container import read_content_type

logger = logging.getLogger(__name__)

_DATA_FILE_NAME = re.compile(r".*\.(parquet|parq|pq|(csv|tsv|svm|libsvm|svmlight)(\.(gz|bz2|zst|lz4))?)", re.IGNORECASE)
# Warehouses write Parquet under names such as 000000_0 or part-0.snappy. Backups and partial copies must not match.
_UNTYPED_NAME = re.compile(r"[^.]*(\.(c?[0-9]+|parquet|snappy|gzip|gz|zstd|zst|lz4|brotli|br))*", re.IGNORECASE)
_UNSUPPORTED_COMPRESSION = re.compile(
    r"(.*\.(csv|tsv|svm|libsvm|svmlight))\.(xz|zip|7z|lzma|snappy|deflate)", re.IGNORECASE
)
_TEXT_NAME = re.compile(r"([^.]*|.*\.(txt|dat|data|tab|psv))(\.(gz|bz2|zst|lz4))?", re.IGNORECASE)
_FIRST_LINE_BYTES = 2**12


class FileEntry(NamedTuple):
    """What the search learned about a data file. Its `repr` is part of a checkpoint's input digest."""

    root: Location  # the directory where the search started; `name=value` directories beneath it are columns
    is_parquet: bool = False  # True if already established; otherwise call the function `is_parquet`
    delta: DeltaFile | None = None


def is_path_like(data: object) -> bool:
    """Return whether `data` is a path, a glob or a URL, or a non-empty list or tuple of those."""
    items = data if isinstance(data, list | tuple) and data else [data]
    return all(isinstance(item, str | os.PathLike | UPath) for item in items)


def find_files(data: Any) -> dict[Location, FileEntry]:
    """Return the data files that the path-like `data` names, in the order of their rows.

    The items of a list keep their order. Within a directory or a glob, names sort with their numbers by value: 2
    before 10. A Delta table contributes only its live files, in the table's own order.
    """
    files: dict[Location, FileEntry] = {}
    table_formats: dict[Location, str] = {}  # "Delta", "Iceberg" or "Hudi", by the table's root directory
    selected_paths: list[Location] = []
    for argument in data if isinstance(data, list | tuple) else [data]:
        path = resolve_location(argument, follow_symlinks=False)
        file_type = get_file_type(path)
        original_path = Path(str(argument)) if is_local(path) else path
        root, matches = _expand_path(path, file_type, original_path)
        argument_files, argument_formats = _search_matches(matches, root)
        if not argument_files and not argument_formats and not _is_table_metadata(path):
            if content_type := read_content_type(argument):
                raise DataError(f"{argument} is a daskforest {content_type}, where a table is needed")
            if file_type is None:
                raise DataError(f"no such file: {argument}")
            raise DataError(f"no CSV, Parquet or LIBSVM files in {argument}")
        if duplicate_files := files.keys() & argument_files:
            raise DataError(f"{min(duplicate_files)} is named more than once")
        files |= argument_files
        table_formats |= argument_formats
        selected_paths += matches
    table_formats = find_enclosing_tables(selected_paths) | table_formats
    for root in sorted(table_formats, key=_get_natural_sort_key):
        files = _replace_with_live_files(files, root, table_formats[root], selected_paths)
    if not files:
        raise DataError(f"no CSV, Parquet or LIBSVM files in {data}")
    return files


def _search_matches(
    matches: dict[Location, bool], root: Location
) -> tuple[dict[Location, FileEntry], dict[Location, str]]:
    """Return the data files among or beneath `matches`, and the format of each lakehouse table beneath them."""
    files: dict[Location, FileEntry] = {}
    table_formats: dict[Location, str] = {}
    for match in sorted(matches, key=_get_natural_sort_key):
        is_directory = matches[match]
        if is_directory:
            relative_paths = list_file_sizes(match)
            directory_formats = _find_visible_tables(match, relative_paths)
            files |= _list_data_files(match, relative_paths, root, directory_formats)
            table_formats |= directory_formats
        else:
            files[match] = FileEntry(root)
    return files, table_formats


def _is_table_metadata(path: Location) -> bool:
    """Tell whether `path` is a directory that a shell's `table/*` includes besides the data."""
    return path.name in (LOG_DIRECTORY, "_change_data", "metadata")


def _replace_with_live_files(
    files: dict[Location, FileEntry], root: Location, table_format: str, selected_paths: Collection[Location]
) -> dict[Location, FileEntry]:
    """Replace the files that are stored in the table at `root` by the selected ones that its log lists as live."""
    table_files = select_files_in_table(root, [path for path, entry in files.items() if entry.delta is None])
    has_data_files = any(files[path].is_parquet or is_parquet(path) for path in table_files)
    if table_files and not has_data_files and root not in selected_paths:
        return files  # such as a CSV file that was saved in the table's directory
    live_files = select_live_files(root, table_format, selected_paths, table_files)
    if not live_files:
        return files
    entries = list(files.items())
    replaced_files = set(table_files)
    start = list(files).index(table_files[0]) if table_files else len(entries)
    return {
        **dict(entries[:start]),
        **{path: FileEntry(root, True, delta) for path, delta in live_files.items()},
        **{path: entry for path, entry in entries[start:] if path not in replaced_files},
    }


def _expand_path(
    path: Location, file_type: str | None, original_path: Location
) -> tuple[Location, dict[Location, bool]]:
    """Return the root of a path or a glob, and whether each of its matches is a directory."""
    if file_type is None:
        with translate_io_errors(path):
            return _expand_glob(path, original_path)
    is_directory = file_type == "directory"
    return path if is_directory else path.parent, {path: is_directory}


def _expand_glob(path: Location, original_path: Location) -> tuple[Location, dict[Location, bool]]:
    """Return the directory above the first wildcard, and whether each match is a directory.

    `original_path` is `path` before it was made absolute. Only its wildcards count, so a name such as `run[1]` in the
    working directory is literal.
    """
    n_pattern_parts = len(list(dropwhile(lambda name: not glob.has_magic(name), original_path.parts)))
    if n_pattern_parts == 0:
        return path.parent, {}
    root = path.parents[n_pattern_parts - 1]
    matches: dict[Location, bool]
    if isinstance(path, Path):
        pattern = "/".join(path.parts[-n_pattern_parts:])
        matches = {match: match.is_dir() for match in root.glob(pattern)}
    else:  # a detailed listing includes the file types, which would otherwise take one request each
        listing = path.fs.glob(path.path, detail=True)
        matches = {path.with_segments(name): details["type"] == "directory" for name, details in listing.items()}
    return root, {match: is_directory for match, is_directory in matches.items() if not _is_hidden(match, root)}


def _is_hidden(path: Location, root: Location) -> bool:
    """Apply Spark's rule beneath `root`: a leading `.` or `_` hides a name, except for `_name=value`."""
    relative_parts = path.parts[len(root.parts) :]
    return any(name.startswith(".") or (name.startswith("_") and "=" not in name) for name in relative_parts)


def _find_visible_tables(directory: Location, relative_paths: Collection[str]) -> dict[Location, str]:
    table_formats = find_listed_tables(directory, relative_paths)
    return {root: table_format for root, table_format in table_formats.items() if not _is_hidden(root, directory)}


def _list_data_files(
    directory: Location, relative_paths: Collection[str], root: Location, table_roots: Collection[Location]
) -> dict[Location, FileEntry]:
    """Return the data files among `relative_paths`, the recursive listing of `directory`."""
    if directory.name == LOG_DIRECTORY:  # its checkpoints are Parquet files
        return {}
    files = [directory / name for name in relative_paths if not _is_hidden(directory / name, directory)]
    data_files = {file: FileEntry(root) for file in files if _DATA_FILE_NAME.fullmatch(file.name)}
    other_files = [file for file in files if file not in data_files and not is_beneath(file, table_roots)]
    untyped_files = [file for file in other_files if _UNTYPED_NAME.fullmatch(file.name)]
    for file, has_signature in zip(untyped_files, map_paths(_has_parquet_signature, untyped_files), strict=True):
        if has_signature:
            data_files[file] = FileEntry(root, is_parquet=True)
    skipped_files = sorted(set(other_files) - data_files.keys())
    _check_skipped_files(skipped_files, data_files)
    if data_files and skipped_files:
        logger.warning(
            "Skipping %d file(s) in %s that are not named as tables, such as %s",
            len(skipped_files),
            directory,
            skipped_files[0].name,
        )
    return {file: data_files[file] for file in sorted(data_files, key=_get_natural_sort_key)}


def _check_skipped_files(skipped_files: Sequence[Location], data_files: Collection[Location]) -> None:
    """Raise DataError if a file that was skipped for its name evidently holds more rows of the same table."""
    for file in skipped_files:
        match = _UNSUPPORTED_COMPRESSION.fullmatch(file.name)
        if match and file.with_name(match[1]) not in data_files:  # an archive may be stored next to its extracted file
            raise DataError(f"{file} has an unsupported compression; decompress it, or use .gz, .bz2, .zst or .lz4")
    text_files = [file for file in skipped_files if _TEXT_NAME.fullmatch(file.name)]
    if data_files and text_files:
        header, *first_lines = map_paths(_read_first_line, [min(data_files), *text_files])
        if header and header in first_lines:
            raise DataError(
                f"{text_files[first_lines.index(header)]} has the header of {min(data_files).name}, but is not named "
                "as a table; rename it, or pass a glob such as 'DIRECTORY/*' or 'DIRECTORY/*.csv'"
            )


def _read_first_line(path: Location) -> bytes:
    """Return the first line, or no bytes for an unreadable file such as a pipe or a broken link."""
    if is_local(path) and not path.is_file():
        return b""
    with suppress(OSError), open_decompressed(path, _FIRST_LINE_BYTES) as file:
        return bytes(file.read(_FIRST_LINE_BYTES)).partition(b"\n")[0].strip()
    return b""


def _get_natural_sort_key(path: Location) -> list[int | str]:
    tokens = re.split(r"([0-9]+)", str(path))  # the digit runs have odd indices
    return [int(token) if index % 2 else token for index, token in enumerate(tokens)]


def is_parquet(path: Location) -> bool:
    """Return whether a file has Parquet's extension or signature. Raise DataError if it is not a regular file."""
    if is_local(path) and not path.is_file():
        raise DataError(f"{path} is not a regular file; a table is read more than once, so it cannot be a pipe")
    return path.suffix.lower() == ".parquet" or _has_parquet_signature(path)


def _has_parquet_signature(path: Location) -> bool:
    if is_local(path) and not path.is_file():  # opening a pipe would block
        return False
    try:
        with open_input(path, readahead_bytes=0) as file:
            return bool(file.read(4) == b"PAR1")
    except OSError as error:
        raise DataError(f"cannot read {path}: {error.strerror or error}") from error
