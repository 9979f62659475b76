"""List the live files of a Delta table, with the metadata that its transaction log holds for each.

A *live* file is a data file of the table's latest version. The log is replayed by `delta_log`, in a subprocess.
"""

import pickle
import re
import subprocess
import sys
import tempfile
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

import pyarrow as pa

from daskforest.core.errors import DataError
from daskforest.core.extras import require_extra
from daskforest.core.filesystem import download_file, get_file_signature, list_file_sizes, map_paths
from daskforest.core.paths import Location, resolve_location

LOG_DIRECTORY = "_delta_log"

_MAX_CACHED_SNAPSHOTS = 4
_SCRIPT_PATH = Path(__file__).with_name("delta_log.py")
_COMMIT_NAME = re.compile(r"[0-9]{20}\.json")
_CHECKPOINT_NAME = re.compile(r"([0-9]{20})\.checkpoint\..*")
_DELETION_VECTOR_PATH = re.compile(r"(.*/)?deletion_vector_[-0-9a-f]+\.bin")
_ABSOLUTE_PATH = re.compile(r"/|\w+:/")  # as in a shallow clone
_ANSI_ESCAPE = re.compile(r"\x1b\[[0-9;]*m")


class Snapshot(NamedTuple):
    """One version of a table. Paths are relative to its root, or absolute."""

    version: str  # the table's ID and its version number
    schema: pa.Schema
    column_mapping_mode: str  # "none", "name" or "id"
    live_paths: list[str]  # in the order of their rows
    logged_paths: list[str]  # every file that the retained commits add or remove
    partitions: pa.StructArray | None  # the partition values of each of `live_paths`
    live_row_masks: dict[str, pa.BooleanArray]  # for the files that have a deletion vector


@dataclass(frozen=True)
class DeltaFile:
    """A live data file. Its `repr` is part of a checkpoint's input digest, and changes with every commit."""

    version: str
    schema: pa.Schema = field(repr=False)
    column_mapping_mode: str
    partition_values: dict[str, pa.Scalar] = field(repr=False)
    live_row_mask: pa.BooleanArray | None = field(repr=False)

    def get_stored_names(self, file_schema: pa.Schema) -> list[str | None]:
        """Return the name in the file of each column of the table, or None where the file does not store it."""
        if self.column_mapping_mode == "id":
            names = {_get_metadata(column, "PARQUET:field_id"): column.name for column in file_schema}
            keys = [_get_metadata(column, "delta.columnMapping.id") for column in self.schema]
        elif self.column_mapping_mode == "name":
            names = {name: name for name in file_schema.names}
            keys = [_get_metadata(column, "delta.columnMapping.physicalName") for column in self.schema]
        else:  # Delta's column names are case-insensitive
            names = {name.lower(): name for name in file_schema.names}
            keys = [name.lower() for name in self.schema.names]
        if self.column_mapping_mode == "id" and "" in names:
            raise ValueError("the Delta table maps columns by ID, but the file has no field IDs")
        return [
            None if name in self.partition_values else names.get(key)
            for name, key in zip(self.schema.names, keys, strict=True)
        ]


def _get_metadata(column: pa.Field, key: str) -> str:
    return str((column.metadata or {}).get(key.encode(), b"").decode())


def list_live_files(root: Location) -> dict[Location, DeltaFile]:
    """Return the data files of the latest version, in the order of their rows."""
    snapshot = _load_snapshot(root)
    return {
        _resolve_path(root, path): DeltaFile(
            snapshot.version,
            snapshot.schema,
            snapshot.column_mapping_mode,
            {} if snapshot.partitions is None else dict(snapshot.partitions[index].items()),
            snapshot.live_row_masks.get(path),
        )
        for index, path in enumerate(snapshot.live_paths)
    }


def list_logged_files(root: Location) -> list[Location]:
    """Return the data files that the log mentions, whether live or removed."""
    return [_resolve_path(root, path) for path in _load_snapshot(root).logged_paths]


def _resolve_path(root: Location, path: str) -> Location:
    if _ABSOLUTE_PATH.match(path):
        return resolve_location(re.sub("^file:(//)?", "", path), follow_symlinks=False)  # the path is already decoded
    return root / path


def _load_snapshot(root: Location) -> Snapshot:
    require_extra("deltalake", "delta", f"reading the Delta table {root}")
    root = root.resolve() if isinstance(root, Path) else root
    log_names = tuple(sorted(list_file_sizes(root / LOG_DIRECTORY)))
    commit_names = list(filter(_COMMIT_NAME.fullmatch, log_names))
    last_commit_signature = get_file_signature(root / LOG_DIRECTORY / commit_names[-1]) if commit_names else ""
    return _read_snapshot(root, log_names, last_commit_signature)


@lru_cache(_MAX_CACHED_SNAPSHOTS)  # a command lists its inputs several times
def _read_snapshot(root: Location, log_names: tuple[str, ...], last_commit_signature: str) -> Snapshot:
    """Replay the log. `last_commit_signature` serves only as a cache key."""
    if isinstance(root, Path):
        return _run_script(root, root)
    # deltalake has drivers and credentials of its own. With a local copy, every fsspec URL and setting works.
    with tempfile.TemporaryDirectory(prefix="daskforest-delta-") as directory:
        names = [f"{LOG_DIRECTORY}/{name}" for name in _select_log_files(log_names)]
        names += filter(_DELETION_VECTOR_PATH.fullmatch, list_file_sizes(root))
        copies = {root / name: Path(directory, name) for name in names}
        map_paths(lambda path: download_file(path, copies[path]), list(copies))
        return _run_script(Path(directory), root)


def _select_log_files(log_names: tuple[str, ...]) -> list[str]:
    """Return the commits, the sidecars, and the last two checkpoints, since the last may be incomplete."""
    versions = sorted({match[1] for match in map(_CHECKPOINT_NAME.fullmatch, log_names) if match})
    prefixes = ("_sidecars/", *(f"{version}.checkpoint." for version in versions[-2:]))
    return [name for name in log_names if _COMMIT_NAME.fullmatch(name) or name.startswith(prefixes)]


def _run_script(directory: Path, root: Location) -> Snapshot:
    # -P keeps the script's directory off sys.path, where this package's csv.py would hide the standard library's.
    process = subprocess.run([sys.executable, "-P", _SCRIPT_PATH, directory], capture_output=True, check=False)
    if process.returncode:
        error_lines = _ANSI_ESCAPE.sub("", process.stderr.decode(errors="replace")).strip().splitlines()
        cause = error_lines[-1] if error_lines else f"deltalake exited with status {process.returncode}"
        raise DataError(f"cannot read the Delta table {root}: {cause}")
    return Snapshot(**pickle.loads(process.stdout))
