"""A script that replays the transaction log of a local Delta table, and writes the pickled snapshot to standard output.

It runs in a process of its own because `deltalake` keeps about 90 MB resident, which would count against the memory
limit until the job ends. It imports nothing from daskforest, so that it starts quickly.
"""

import json
import pickle
import sys
from pathlib import Path
from urllib.parse import unquote, urljoin

import pyarrow as pa

_SUPPORTED_READER_FEATURES = {
    "columnMapping",
    "deletionVectors",
    "timestampNtz",
    "typeWidening",
    "typeWidening-preview",
    "v2Checkpoint",
    "vacuumProtocolCheck",
    "variantType",
    "variantType-preview",
}
_REWRITE_OPERATIONS = {"DELETE", "UPDATE", "MERGE", "OPTIMIZE"}
_BEFORE_FIRST_COMMIT = -1  # the version of a file whose commit has been cleaned up


def read_write_versions(table_directory: Path) -> dict[str, int]:
    """Return the version that first wrote each file's rows, by the file's decoded path.

    A file that only rewrites others takes the earliest version among the files that it replaces in its partition.
    """
    versions: dict[str, int] = {}
    for commit_path in sorted(table_directory.glob(f"_delta_log/{'[0-9]' * 20}.json")):
        actions = [json.loads(line) for line in commit_path.read_bytes().splitlines() if line.strip()]
        is_rewrite = any(action.get("commitInfo", {}).get("operation") in _REWRITE_OPERATIONS for action in actions)
        commit_version = int(commit_path.stem)
        replaced_versions: dict[str, int] = {}
        for action_type in ("remove", "add"):
            for file in (action[action_type] for action in actions if action.get(action_type)):
                partition = json.dumps(file.get("partitionValues") or {}, sort_keys=True)
                partition_version = replaced_versions.get(partition, commit_version)
                default_version = partition_version if action_type == "add" else _BEFORE_FIRST_COMMIT
                file_version = versions.setdefault(unquote(file["path"]), default_version)
                if action_type == "remove" and is_rewrite:
                    replaced_versions[partition] = min(file_version, partition_version)
    return versions


def _sort_files(files: pa.Table, versions: dict[str, int]) -> pa.Table:
    """Sort add actions by version, partition values and file name, in which writers number the files of a commit."""
    paths = [unquote(path) for path in files["path"].to_pylist()]
    file_versions = [versions.get(path, _BEFORE_FIRST_COMMIT) for path in paths]
    times = files["modification_time"].to_pylist()
    keys = [
        file_versions,
        *(files["partition"].flatten() if "partition" in files.column_names else ()),
        [time if version == _BEFORE_FIRST_COMMIT else 0 for time, version in zip(times, file_versions, strict=True)],
        [path.rpartition("/")[2] for path in paths],
    ]
    key_table = pa.table({str(index): key for index, key in enumerate(keys)})
    ordered = key_table.append_column("index", pa.array(range(len(paths))))
    return files.take(ordered.sort_by([(name, "ascending") for name in ordered.column_names])["index"])


def read_snapshot(table_directory: Path) -> dict[str, object]:
    """Return the fields of `delta.Snapshot`."""
    from deltalake import DeltaTable

    table = DeltaTable(table_directory)
    if unsupported := set(table.protocol().reader_features or ()) - _SUPPORTED_READER_FEATURES:
        raise ValueError(f"it uses the reader feature {min(unsupported)}, which is not supported")
    versions = read_write_versions(table_directory)
    files = pa.table(table.get_add_actions())
    files = _sort_files(files, versions) if len(files) else files
    paths = files["path"].to_pylist()
    path_by_uri = {unquote(urljoin(table.table_uri, path)): unquote(path) for path in paths}
    live_row_masks = {
        path_by_uri[unquote(uri.as_py())]: pa.concat_arrays([mask.values])  # a copy, as a slice pickles its parent
        for batch in pa.RecordBatchReader.from_stream(table.deletion_vectors())
        for uri, mask in zip(batch["filepath"], batch["selection_vector"], strict=True)
    }
    partitions = files["partition"].combine_chunks() if "partition" in files.column_names else None
    return {
        "version": f"{table.metadata().id}@{table.version()}",
        "schema": pa.schema(table.schema().to_arrow()),
        "column_mapping_mode": table.metadata().configuration.get("delta.columnMapping.mode", "none"),
        "live_paths": [unquote(path) for path in paths],
        "logged_paths": list(versions),
        "partitions": partitions,
        "live_row_masks": live_row_masks,
    }


if __name__ == "__main__":
    try:
        pickle.dump(read_snapshot(Path(sys.argv[1])), sys.stdout.buffer)
    except Exception as error:  # deltalake raises many types, and colors their messages over several lines
        sys.exit(" ".join(str(error).split()) or type(error).__name__)
