"""Detect Delta, Iceberg and Hudi tables, whose directories also hold rows that were deleted or never committed.

A table's *root* is its top directory, and its *live* files are the data files of its latest version. Only Delta tables
can be read. The other two formats are detected in order to reject them.
"""

import logging
import re
from collections.abc import Collection, Sequence
from contextlib import suppress
from pathlib import Path

from daskforest.core.errors import DataError, ResourceError
from daskforest.core.filesystem import HTTP_PROTOCOLS, list_directory, map_paths, read_file
from daskforest.core.paths import Location, is_local
from daskforest.readers.delta import LOG_DIRECTORY, DeltaFile, list_live_files, list_logged_files

logger = logging.getLogger(__name__)

_DELTA_LOG_ENTRY_POINTS = ("_last_checkpoint", f"{0:020}.json")  # every log has at least one
_HUDI_DIRECTORY = ".hoodie"
_ICEBERG_DIRECTORY = "metadata"
_ICEBERG_DATA_DIRECTORY = "data"
_ICEBERG_METADATA_NAME = re.compile(r".*\.metadata\.json(\.gz)?")


def find_listed_tables(directory: Location, file_names: Collection[str]) -> dict[Location, str]:
    """Return the format of each table by its root, from the paths of all files beneath `directory`."""
    formats = {}
    for parts in (name.split("/") for name in sorted(file_names)):
        for marker, table_format in ((LOG_DIRECTORY, "Delta"), (_HUDI_DIRECTORY, "Hudi")):
            if marker in parts[:-1]:
                formats[tuple(parts[: parts.index(marker)])] = table_format
        if parts[-2:-1] == [_ICEBERG_DIRECTORY] and _ICEBERG_METADATA_NAME.fullmatch(parts[-1]):
            formats.setdefault(tuple(parts[:-2]), "Iceberg")  # a Delta table may publish Iceberg metadata too
    return {directory.joinpath(*parts): table_format for parts, table_format in formats.items()}


def find_enclosing_tables(paths: Collection[Location]) -> dict[Location, str]:
    """Return the format of each table that holds one of `paths`, by its root."""
    searchable = [path for path in paths if getattr(path, "protocol", None) not in HTTP_PROTOCOLS]
    directories = {path.parent for path in searchable} | {_resolve_links(path).parent for path in searchable}
    ancestors = list({ancestor for directory in directories for ancestor in (directory, *directory.parents)})
    iceberg_candidates = {path.parent for path in (*searchable, *ancestors) if path.name == _ICEBERG_DATA_DIRECTORY}
    formats = map_paths(lambda path: _detect_format(path, is_local(path) or path in iceberg_candidates), ancestors)
    return {root: table_format for root, table_format in zip(ancestors, formats, strict=True) if table_format}


def _detect_format(directory: Location, may_be_iceberg: bool) -> str | None:
    """At a URL, each test costs a request. Only the test for Iceberg needs permission to list."""
    if any(_is_readable(directory / LOG_DIRECTORY / name) for name in _DELTA_LOG_ENTRY_POINTS):
        return "Delta"
    if _is_readable(directory / _HUDI_DIRECTORY / "hoodie.properties"):
        return "Hudi"
    with suppress(OSError, ResourceError):
        metadata_paths = list_directory(directory / _ICEBERG_DIRECTORY) if may_be_iceberg else []
        if any(_ICEBERG_METADATA_NAME.fullmatch(path.name) for path in metadata_paths):
            return "Iceberg"
    return None


def _is_readable(path: Location) -> bool:
    with suppress(OSError, ResourceError):  # access may be limited to a subdirectory or a prefix
        read_file(path)
        return True
    return False


def _resolve_links(path: Location) -> Location:
    return path.resolve() if isinstance(path, Path) else path


def is_beneath(path: Location, directories: Collection[Location]) -> bool:
    """Return whether `path` is one of `directories` or a descendant of one."""
    return path in directories or any(parent in directories for parent in path.parents)


def select_files_in_table(root: Location, files: Sequence[Location]) -> list[Location]:
    """Return those of `files` that are beneath `root`, directly or through a symbolic link."""
    roots = {root, _resolve_links(root)}
    return [file for file in files if is_beneath(file, roots) or is_beneath(_resolve_links(file), roots)]


def select_live_files(
    root: Location, table_format: str, selected_paths: Collection[Location], listed_files: Sequence[Location]
) -> dict[Location, DeltaFile]:
    """Return the live files of the table at `root` that are among or beneath `selected_paths`.

    `listed_files` are the table's files that those paths match in storage. The result is empty only if the log mentions
    none of them, so that they are ordinary files in the table's directory.
    """
    if table_format != "Delta":
        raise DataError(
            f"{root} is an Apache {table_format} table, which is not supported, and whose data files may hold deleted "
            "rows; export its current snapshot to Parquet or Delta, or pass it to fit as an Arrow table"
        )
    selection = {*selected_paths, *map(_resolve_links, selected_paths)}
    live_files = list_live_files(root)
    if is_beneath(root, selection):
        if not live_files:
            raise DataError(f"the Delta table {root} has no rows")
        return live_files
    live_files = {
        path: file
        for path, file in live_files.items()
        if is_beneath(path, selection) or is_beneath(_resolve_links(path), selection)
    }
    skipped_files = set(map(_resolve_links, listed_files)) - set(map(_resolve_links, live_files))
    if not live_files:
        removed_files = skipped_files & set(map(_resolve_links, list_logged_files(root)))
        if removed_files:
            raise DataError(
                f"{min(removed_files)} was removed from the Delta table {root}, and no live file is selected; "
                "pass the table's directory"
            )
    elif skipped_files:
        logger.info("Skipping %d file(s) that are not live in the Delta table %s", len(skipped_files), root)
    return live_files
