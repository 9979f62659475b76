"""Scan a table as `RawBlock`s, which hold bin indices and raw values, from a profiled source or from a store.

The *guidance sample* is the sample of rows to which the feature encoder and the regions are fitted.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import reduce
from itertools import pairwise
from typing import NamedTuple, TypeVar

import numpy as np

from daskforest.core.dtypes import Array
from daskforest.core.errors import DataError
from daskforest.core.params import TaskType
from daskforest.core.schema import Schema
from daskforest.engine.overlap import NO_HASH, hash_features, hash_rows, select_hashed_rows
from daskforest.ingestion.binning import ProfiledSource
from daskforest.ingestion.profiling import sample_row_indices
from daskforest.ingestion.target_profile import TargetSums
from daskforest.ingestion.training_data import TrainingData
from daskforest.learners.experts.mixture import RawBlockEncoder
from daskforest.readers.source import Source
from daskforest.readers.table import RowRange
from daskforest.readers.tasks import create_row_range_tasks
from daskforest.runtime.resources import count_row_ranges
from daskforest.runtime.runner import Runner
from daskforest.runtime.tasks import TaskSpec, create_task
from daskforest.store.binned import BinnedStore
from daskforest.store.blocks import RawBlock, concatenate_blocks, count_blocks

Result = TypeVar("Result")


class GuidanceSample(NamedTuple):
    """The results of the first scan."""

    schema: Schema  # with the target's statistics, and without classes if the task is regression
    rows: RawBlock
    row_hashes: Array  # for `TrainingArtifacts`


class RawRangeReader:
    """Reads one row range. Reading a source also accumulates `target_sums`, over all rows of the range."""

    def __init__(
        self,
        table: Source | BinnedStore,
        encoder: RawBlockEncoder,
        row_range: RowRange,
        batch_rows: int,
        task_type: TaskType,
    ) -> None:
        self.row_range = row_range
        self.schema = encoder.schema
        self.target_sums = TargetSums(encoder.schema)
        self._table = table
        self._encoder = encoder
        self._batch_rows = batch_rows
        self._task_type = task_type

    def read_blocks(self, selected_rows: Array | None = None) -> Iterator[tuple[Array, RawBlock]]:
        """Yield the table row indices and the rows of each block. Rows of weight 0 are omitted.

        `selected_rows` restricts the result to those table row indices, which must be ascending.
        """
        if isinstance(self._table, BinnedStore):
            blocks = self._read_store(self._table, selected_rows)
        else:
            blocks = self._read_source(self._table, selected_rows)
        classes = self.schema.target.classes
        for table_rows, block in blocks:
            if self._task_type == "regression" and classes is not None:  # integer targets were encoded as classes
                block = block._replace(target=classes.astype(np.float64)[block.target, None])
            if not block.weights.all():
                table_rows = table_rows[block.weights > 0]
                block = block.take(np.flatnonzero(block.weights))
            yield table_rows, block

    def _read_store(self, store: BinnedStore, selected_rows: Array | None) -> Iterator[tuple[Array, RawBlock]]:
        for first_row in range(*self.row_range, store.block_rows):
            block = store.read_raw_block(first_row // store.block_rows)
            table_rows = _select_table_rows(first_row, block.n_rows, selected_rows)
            yield table_rows, block if selected_rows is None else block.take(table_rows - first_row)

    def _read_source(self, source: Source, selected_rows: Array | None) -> Iterator[tuple[Array, RawBlock]]:
        start, stop = self.row_range
        first_row = start
        for batch in source.read(self.row_range, self._batch_rows):
            n_rows = batch.n_rows
            table_rows = _select_table_rows(first_row, n_rows, selected_rows)
            target = self.target_sums.encode_targets(batch)
            if selected_rows is not None:
                batch = batch.take(table_rows - first_row)
                target = target[table_rows - first_row]
            weights = np.empty(0) if batch.weights is None else batch.weights
            yield table_rows, self._encoder.encode(batch)._replace(target=target, weights=weights)
            first_row += n_rows
        if first_row != stop:
            raise DataError(
                f"the table changed while it was being read: found {first_row - start:,} rows from row {start:,}, "
                f"expected {stop - start:,}"
            )


def _select_table_rows(first_row: int, n_rows: int, selected_rows: Array | None) -> Array:
    """Return the table row indices of a block, restricted to `selected_rows` unless that is None."""
    if selected_rows is None:
        return np.arange(first_row, first_row + n_rows)
    start, stop = np.searchsorted(selected_rows, [first_row, first_row + n_rows])
    return selected_rows[start:stop]


class RawTableScan:
    """Creates the tasks that read a table. They must run on `runner`, which is local if workers cannot read it."""

    def __init__(self, data: TrainingData, task_type: TaskType, runner: Runner) -> None:
        self._data = data
        self._task_type = task_type
        self.runner = runner
        if isinstance(data, BinnedStore):
            runner.require_accessible_paths(data.path)
        elif not data.source.is_readable_by_workers:
            self.runner = runner.local_runner

    def compute_row_ranges(self, max_rows: int | None = None) -> list[RowRange]:
        """Divide the table into row ranges of up to about `max_rows`. Those of a store consist of whole blocks."""
        data = self._data
        if isinstance(data, ProfiledSource):
            return data.source.split_row_ranges(data.read_plan.n_row_ranges, max_rows=max_rows)
        n_blocks = count_blocks(data)
        n_ranges = count_row_ranges(self.runner.resources.n_total_threads)
        if max_rows:
            n_ranges = max(n_ranges, data.n_rows // max_rows)
        n_ranges = min(n_ranges, n_blocks)
        block_offsets = [range_index * n_blocks // n_ranges for range_index in range(n_ranges + 1)]
        return list(pairwise(min(offset * data.block_rows, data.n_rows) for offset in block_offsets))

    def create_tasks(
        self,
        function: Callable[..., object],
        row_ranges: Sequence[RowRange],
        *broadcast_values: object,
        **constants: object,
    ) -> list[TaskSpec]:
        """Return, for each row range, a task that calls `function(range_reader, *broadcast_values, **constants)`.

        A worker holds only one copy of each of `broadcast_values`.
        """
        data = self._data
        runner = self.runner
        constants |= {"process": function, "task_type": self._task_type}
        dependencies = [runner.broadcast_value(value) for value in (RawBlockEncoder(data.schema), *broadcast_values)]
        if isinstance(data, ProfiledSource):
            constants["batch_rows"] = data.read_plan.batch_rows
            tasks = create_row_range_tasks(
                _process_row_range, data.source, row_ranges, runner, *dependencies, **constants
            )
        else:
            constants["batch_rows"] = data.block_rows
            store_task = runner.broadcast_value(data)
            tasks = [
                create_task(_process_row_range, store_task, *dependencies, row_range=row_range, **constants)
                for row_range in row_ranges
            ]
        return [replace(task, name=function.__name__.strip("_")) for task in tasks]

    def collect_guidance_sample(self, n_sampled_rows: int) -> GuidanceSample:
        """Scan the table once. The sample has fewer than `n_sampled_rows` if some of the drawn rows have weight 0."""
        data = self._data
        row_ranges = self.compute_row_ranges()
        tasks = self.create_tasks(_sample_row_range, row_ranges, n_rows=data.n_rows, n_sampled_rows=n_sampled_rows)
        results = self.runner.run_tasks(tasks, "Sampling", [stop - start for start, stop in row_ranges])
        blocks, target_sums, row_hashes = zip(*results, strict=True)
        schema = data.schema
        if isinstance(data, ProfiledSource):
            schema = reduce(TargetSums.merge, target_sums).complete_schema(schema)
        schema.target.check_task(self._task_type)
        if self._task_type == "regression":  # integer targets may have been read as classes
            schema = replace(schema, target=replace(schema.target, classes=None, class_weights=()))
        rows = RawBlock(*map(np.array, concatenate_blocks(blocks)))  # a writable copy
        return GuidanceSample(schema, rows, np.concatenate(row_hashes))


def _process_row_range(
    table: Source | BinnedStore,
    encoder: RawBlockEncoder,
    *broadcast_values: object,
    process: Callable[..., Result],
    row_range: RowRange,
    batch_rows: int,
    task_type: TaskType,
    **constants: object,
) -> Result:
    reader = RawRangeReader(table, encoder, row_range, batch_rows, task_type)
    return process(reader, *broadcast_values, **constants)


def _sample_row_range(reader: RawRangeReader, n_rows: int, n_sampled_rows: int) -> tuple[RawBlock, TargetSums, Array]:
    """Return the guidance rows, the target sums and the row hashes of one row range of a table with `n_rows`."""
    guidance_rows = sample_row_indices(n_rows, n_sampled_rows)
    hashed_rows = select_hashed_rows(n_rows)
    start, stop = hashed_rows.searchsorted(reader.row_range)
    hashed_rows = hashed_rows[start:stop]
    rows_by_block, blocks = zip(*reader.read_blocks(np.union1d(guidance_rows, hashed_rows)), strict=True)
    table_rows = np.concatenate(rows_by_block)
    block = concatenate_blocks(blocks)

    hashed_block = block.take(np.flatnonzero(np.isin(table_rows, hashed_rows)))
    feature_hashes = hash_features(hashed_block, reader.schema)
    row_hashes = np.full(len(hashed_rows), NO_HASH, np.uint32)  # the reader omits rows of weight 0
    row_hashes[np.isin(hashed_rows, table_rows)] = hash_rows(feature_hashes, hashed_block.target, None)
    return block.take(np.flatnonzero(np.isin(table_rows, guidance_rows))), reader.target_sums, row_hashes
