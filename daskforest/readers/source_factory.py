"""Open any supported input as a `Source`, by dispatching to the reader of its format."""

import logging
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

from daskforest.core.errors import DataError
from daskforest.core.paths import Location
from daskforest.readers.csv import open_csv
from daskforest.readers.dask_collections import is_dask_collection, stage_collections
from daskforest.readers.file_options import FileOptions
from daskforest.readers.files import FileEntry, find_files, is_parquet, is_path_like
from daskforest.readers.in_memory import create_companion_table, create_feature_table
from daskforest.readers.libsvm import is_libsvm, open_libsvm
from daskforest.readers.parquet import open_parquet
from daskforest.readers.partitions import read_partition_columns
from daskforest.readers.preparation import build_source
from daskforest.readers.selection import ColumnRequest, ColumnSelection, select_columns
from daskforest.readers.source import Source
from daskforest.readers.table import Table
from daskforest.runtime.runner import Runner
from daskforest.store.binned import BinnedStore

logger = logging.getLogger(__name__)


class Inputs(NamedTuple):
    """The user's unvalidated arguments. X is one or more paths, an array, a frame or a Dask collection."""

    X: Any
    y: Any = None
    sample_weight: Any = None
    options: FileOptions = FileOptions()


@contextmanager
def open_source(inputs: Inputs, request: ColumnRequest, runner: Runner) -> Iterator[Source]:
    """Open the columns of `inputs` that `request` names. Files staged in scratch space are deleted on exit."""
    if inputs.y is not None and request.targets:
        raise DataError(f"pass either y or a target column, not both; the target column is {request.targets[0]!r}")
    if inputs.sample_weight is not None and request.weight:
        raise DataError(f"pass either sample_weight or a weight column, not both; the column is {request.weight!r}")
    if isinstance(inputs.X, BinnedStore):
        raise DataError(f"{inputs.X.path} is a daskforest store, which only training reads; pass the original table")
    arguments = {"X": inputs.X, "y": inputs.y, "sample_weight": inputs.sample_weight}
    arguments = {name: data for name, data in arguments.items() if data is not None}
    if isinstance(inputs.sample_weight, int | float) and inputs.sample_weight > 0:
        del arguments["sample_weight"]  # a constant weight has no effect
    with ExitStack() as exit_stack:
        tables = _stage_dask_arguments(arguments, runner, exit_stack)
        for name, data in arguments.items():
            if name != "X" and name not in tables:
                tables[name] = create_companion_table(data, name)
        if "sample_weight" in tables and tables["sample_weight"].n_columns != 1:
            n_columns = tables["sample_weight"].n_columns
            raise DataError(f"sample_weight must be one value for each row, but has {n_columns} columns")
        if is_path_like(inputs.X):
            table, selection, label_table = _open_files(inputs, request, runner, exit_stack)
            if label_table is not None:
                tables.setdefault("y", label_table)
        else:
            _reject_csv_options(inputs.options)
            table = tables.get("X") or create_feature_table(inputs.X)
            selection = select_columns(table.names, table.n_columns, request, table.index_positions)
        yield build_source(tables | {"X": table}, selection, request, inputs.options, runner)


def _reject_csv_options(options: FileOptions) -> None:
    if any(value is not None for value in (options.delimiter, options.encoding, options.header, options.escape_char)):
        raise DataError("--delimiter, --encoding, --header, --no-header and --escape-char apply to CSV files only")


def _stage_dask_arguments(arguments: dict[str, Any], runner: Runner, exit_stack: ExitStack) -> dict[str, Table]:
    """Compute the Dask collections among `arguments`, and return the tables that were staged, by argument name.

    Without shared scratch space, y and sample_weight must be where X is. If X is a collection, all arguments are
    staged on the workers. Otherwise each collection is replaced in `arguments` by its computed value.
    """
    collections = {name: data for name, data in arguments.items() if is_dask_collection(data)}
    if collections and runner.resources.has_shared_scratch:
        scratch_directory = exit_stack.enter_context(runner.open_scratch_directory())
        return stage_collections(collections, runner, scratch_directory)
    if "X" in collections:
        return stage_collections(arguments, runner, None)
    for name, collection in collections.items():
        arguments[name] = collection.compute(scheduler=runner.client)
    return {}


def _detect_file_format(path: Location, entry: FileEntry) -> str:
    if entry.is_parquet or is_parquet(path):
        return "Parquet"
    return "LIBSVM" if is_libsvm(path) else "CSV"


def _detect_common_format(files: Mapping[Location, FileEntry]) -> str:
    path_by_format = {_detect_file_format(path, entry): path for path, entry in files.items()}
    if len(path_by_format) > 1:
        examples = " and ".join(f"{path} is {file_format}" for file_format, path in path_by_format.items())
        raise DataError(f"the files must share one format, but {examples}")
    return next(iter(path_by_format))


def _open_files(
    inputs: Inputs, request: ColumnRequest, runner: Runner, exit_stack: ExitStack
) -> tuple[Table, ColumnSelection, Table | None]:
    """Return the table of X, its selected columns, and the table of labels if the format is LIBSVM."""
    files = find_files(inputs.X)
    path_by_directory = {path.parent: path for path in files}
    runner.require_accessible_paths(*path_by_directory.values())
    file_format = _detect_common_format(files)
    if file_format != "CSV":
        _reject_csv_options(inputs.options)
    if file_format == "LIBSVM" and read_partition_columns(files):
        logger.warning("name=value directories are not read as columns, as LIBSVM files have no named columns")
    if file_format == "Parquet":
        parquet_table, selection = open_parquet(files, request, runner)
        if parquet_table.index_positions and request.schema is None:
            logger.info("Excluding the saved pandas index")
        return parquet_table, selection, None

    scratch_directory = exit_stack.enter_context(runner.open_scratch_directory())
    runner.require_accessible_paths(scratch_directory)
    if file_format == "CSV":
        csv_table, selection = open_csv(files, request, inputs.options, runner, scratch_directory)
        return csv_table, selection, None

    has_named_target = bool(set(request.targets) - {"target", "label"})
    if has_named_target or (request.weight and request.is_weight_required) or request.drop or request.keep:
        raise DataError("LIBSVM files have no named columns, and their target is the label that starts each line")
    feature_table, label_table = open_libsvm(
        list(files), request.schema, inputs.options.first_index, runner, scratch_directory
    )
    unnamed_request = ColumnRequest(categorical=request.categorical, schema=request.schema)
    return feature_table, select_columns(None, feature_table.n_columns, unnamed_request), label_table
