"""Read Dask arrays and dataframes by staging them.

A collection is computed once, and each partition is written as chunks (see `staged`). This determines unknown partition
lengths, aligns X, y and sample_weight however each is partitioned, and avoids recomputing an expensive or
non-deterministic graph in every pass of binning. If the workers share no scratch directory, each keeps the chunks
that it wrote in memory.
"""

from bisect import bisect_right
from collections.abc import Mapping, Sequence
from copy import copy
from itertools import accumulate, islice
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import scipy.sparse

from daskforest.core.errors import DataError
from daskforest.core.paths import Location
from daskforest.readers.columns import is_text
from daskforest.readers.in_memory import MatrixTable, create_companion_table, create_feature_table
from daskforest.readers.staged import MATRIX_CHUNK_BYTES, ColumnWriter, StagedChunk, StagedTable, write_matrix
from daskforest.readers.table import RowRange, Table
from daskforest.runtime.runner import Runner
from daskforest.runtime.tasks import TaskSpec, create_task, mark_as_shard

_VALUES_PER_BATCH = 2**18
_MIN_BATCH_ROWS = 256
_MAX_VALUE_BYTES = 8


class _StagedPartition(NamedTuple):
    """The chunks of one partition, and the `Table` attributes that describe its columns."""

    chunks: list[StagedChunk]
    names: Sequence[str] | None
    types: Sequence[pa.DataType]
    n_columns: int
    has_string_names: bool

    def strip_content(self) -> "_StagedPartition":
        """Return only the metadata, which is small enough to send to the coordinator."""
        return self._replace(chunks=[chunk._replace(content=b"") for chunk in self.chunks])


class _DistributedStagedTable(StagedTable):
    """A table whose chunks are in the workers' memory.

    The coordinator's instance has only the chunks' metadata. A task reads a copy to which the partitions that it
    needs are attached.
    """

    is_distributed = True

    def set_partitions(self, partition_tasks: Sequence[TaskSpec], partitions: Sequence[_StagedPartition]) -> None:
        """Record the task that holds each partition, and which chunks belong to it."""
        self._partition_tasks = partition_tasks
        self._attached_chunks: dict[int, StagedChunk] = {}
        self._chunk_offsets = list(accumulate((len(partition.chunks) for partition in partitions), initial=0))

    def __getstate__(self) -> dict[str, object]:
        """Omit the tasks, which only the coordinator uses."""
        return self.__dict__ | {"_partition_tasks": ()}

    def get_partition_tasks(self, row_range: RowRange) -> dict[int, TaskSpec]:
        partition_indices = {
            bisect_right(self._chunk_offsets, chunk_index) - 1 for chunk_index in self.find_chunks(row_range)
        }
        return {index: self._partition_tasks[index] for index in sorted(partition_indices)}

    def attach_partition(self, partition_index: int, partition: object) -> Table:
        assert isinstance(partition, _StagedPartition)
        start, stop = self._chunk_offsets[partition_index : partition_index + 2]
        if partition.strip_content().chunks != self._chunks[start:stop]:
            raise DataError(
                f"partition {partition_index} was lost with its worker, and had other rows when it was computed "
                "again; the Dask collection must be deterministic"
            )
        attached_table = copy(self)
        attached_table._attached_chunks = self._attached_chunks | dict(enumerate(partition.chunks, start))
        return attached_table

    def _get_chunk(self, chunk_index: int) -> StagedChunk:
        return self._attached_chunks[chunk_index]


def is_dask_collection(data: object) -> bool:
    """Return whether `data` is a partitioned Dask collection, without importing Dask."""
    return hasattr(data, "__dask_graph__") and hasattr(data, "to_delayed")


def merge_column_chunks(array: Any) -> Any:
    """Rechunk a Dask array so that each block holds whole rows."""
    if any(n_blocks > 1 for n_blocks in array.numblocks[1:]):
        return array.rechunk(dict.fromkeys(range(1, array.ndim), -1))
    return array


def stage_collections(
    arguments: Mapping[str, object], runner: Runner, scratch_directory: Location | None
) -> dict[str, Table]:
    """Stage each of X, y and sample_weight in `arguments`, and return their tables by argument name.

    An argument that is not a Dask collection becomes one partition. If `scratch_directory` is None, the chunks stay
    in the workers' memory.
    """
    tasks_by_name = {name: _create_staging_tasks(data, name, scratch_directory) for name, data in arguments.items()}
    tasks = [task for argument_tasks in tasks_by_name.values() for task in argument_tasks]
    is_distributed = scratch_directory is None
    if is_distributed:
        tasks = [create_task(_StagedPartition.strip_content, task) for task in tasks]
    results = iter(runner.run_tasks(tasks, "Computing partitions"))
    tables = {}
    for name, argument_tasks in tasks_by_name.items():
        partitions = list(islice(results, len(argument_tasks)))
        tables[name] = _concatenate_partitions(partitions, name, argument_tasks if is_distributed else None)
    return tables


def _create_staging_tasks(data: Any, argument_name: str, scratch_directory: Location | None) -> list[TaskSpec]:
    constants = {"argument_name": argument_name, "scratch_directory": scratch_directory}
    if not is_dask_collection(data):
        return [mark_as_shard(create_task(_stage_partition, data=data, **constants), is_scattered=True)]
    if hasattr(data, "numblocks"):
        data = merge_column_chunks(data)
    # Optimizing the graphs of X and y separately would rename the tasks that they share, which would then run twice.
    partitions = data.to_delayed(optimize_graph=False)
    if isinstance(partitions, np.ndarray):
        partitions = partitions.ravel()
    return [mark_as_shard(create_task(_stage_partition, partition, **constants)) for partition in partitions]


def _stage_partition(data: object, argument_name: str, scratch_directory: Location | None) -> _StagedPartition:
    table = create_feature_table(data) if argument_name == "X" else create_companion_table(data, argument_name)
    all_rows = (0, table.n_rows)
    if scipy.sparse.issparse(data):
        chunks = [write_matrix(scipy.sparse.csr_array(data), scratch_directory)] if table.n_rows else []
    elif isinstance(table, MatrixTable):
        chunk_rows = max(1, MATRIX_CHUNK_BYTES // (_MAX_VALUE_BYTES * max(table.n_columns, 1)))
        chunks = [write_matrix(matrix, scratch_directory) for matrix in table.read((), all_rows, chunk_rows)]
    else:
        batch_rows = max(_MIN_BATCH_ROWS, _VALUES_PER_BATCH // max(table.n_columns, 1))
        writer = ColumnWriter(scratch_directory)
        try:
            for columns in table.read(range(table.n_columns), all_rows, batch_rows):
                writer.write(dict(enumerate(columns)))
        finally:
            writer.close()
        chunks = writer.chunks
    return _StagedPartition(chunks, table.names, table.types, table.n_columns, table.has_string_names)


def _rank_type(dtype: pa.DataType) -> tuple[bool, bool, bool]:
    """Rank null and float types lowest, because a column with no values in a partition has one of those types."""
    return is_text(dtype), not pa.types.is_null(dtype), not pa.types.is_floating(dtype)


def _concatenate_partitions(
    partitions: list[_StagedPartition], argument_name: str, partition_tasks: list[TaskSpec] | None
) -> Table:
    """Return one table of all partitions. `partition_tasks` is None if their chunks are files."""
    nonempty_partitions = [partition for partition in partitions if partition.chunks] or partitions
    first = nonempty_partitions[0]
    for partition in nonempty_partitions:
        if partition.names != first.names or partition.n_columns != first.n_columns:
            raise DataError(f"the partitions of {argument_name} do not all have the same columns")
    types_by_column = zip(*(partition.types for partition in nonempty_partitions), strict=True)
    types = [max(dtypes, key=_rank_type) for dtypes in types_by_column]
    chunks = [chunk for partition in nonempty_partitions for chunk in partition.chunks]
    input_paths = [None] * len(chunks)
    if partition_tasks is None:
        table = StagedTable(chunks, input_paths, first.names, types, first.n_columns)
    else:
        table = _DistributedStagedTable(chunks, input_paths, first.names, types, first.n_columns)
        table.set_partitions(partition_tasks, partitions)
    table.has_string_names = first.has_string_names
    return table
