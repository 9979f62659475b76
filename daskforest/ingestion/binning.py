"""Bin a profiled source into local memory, a store or the workers' memory. This is the second pass of ingestion.

Each task reads one row range in batches, encodes every batch as a block, and passes the blocks to a *sink*: a function
that copies or writes them to their destination. The same pass accumulates the `TargetSums` that complete the schema.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial, reduce
from typing import TypeVar

import numpy as np

from daskforest.core.batch import Batch
from daskforest.core.errors import DataError, ResourceError
from daskforest.core.filesystem import get_free_disk_bytes
from daskforest.core.params import BinningParams, TaskType
from daskforest.core.paths import LocationLike, resolve_location
from daskforest.core.schema import Schema, TargetSchema
from daskforest.ingestion.block_size import compute_block_rows
from daskforest.ingestion.distributed_table import DistributedTable, TablePartition
from daskforest.ingestion.profiling import profile_columns
from daskforest.ingestion.read_planner import create_read_plan
from daskforest.ingestion.table_shape import TableShape
from daskforest.ingestion.target_profile import TargetSums
from daskforest.ingestion.warm_start import extend_schema
from daskforest.model.encoder import BinEncoder
from daskforest.readers.selection import ColumnRequest
from daskforest.readers.source import RowRange, Source
from daskforest.readers.source_factory import Inputs, open_source
from daskforest.readers.tasks import create_row_range_tasks
from daskforest.runtime.gpu import reject_unsupported_on_gpu
from daskforest.runtime.memory import format_bytes, release_freed_memory
from daskforest.runtime.runner import Runner
from daskforest.runtime.tasks import TaskSpec, create_task, mark_as_shard
from daskforest.store import blocks
from daskforest.store.binned import BinnedStore, StoreWriter
from daskforest.store.blocks import Block, InMemoryTable, RawBlock, extract_raw_values
from daskforest.store.container import check_replaceable, open_staged_write

SinkResultT = TypeVar("SinkResultT")

# Takes the first row of a row range and its blocks, and must consume all of them.
BlockSink = Callable[[int, Iterable[Block]], SinkResultT]

_RAW_VALUE_BYTES = 8


class ProfiledSource:
    """A source whose schema is known, so that its rows can be binned. The constructor runs the profiling pass.

    `schema` lacks the sums over the targets and weights. The table that each `to_...` method returns has the complete
    schema. With `keeps_raw`, that table consists of `RawBlock`s.
    """

    def __init__(self, source: Source, binning: BinningParams, task_type: TaskType | None, runner: Runner) -> None:
        # scikit-learn's estimator checks match the wording of these two messages.
        if not source.has_target:
            raise DataError("training requires y to be passed, but the target y is None and no target column is named")
        if source.n_rows == 0:
            raise DataError("the table has no rows: found 0 sample(s) while a minimum of 1 is required")
        reject_unsupported_on_gpu(runner.resources.gpu_bytes and source.table.n_entries is not None, "sparse tables")
        self.source = source
        self.n_rows = source.n_rows
        self.n_entries = source.table.n_entries  # None for a dense table
        self.runner = runner if source.is_readable_by_workers else runner.local_runner
        if source.table.parsing_bytes:
            release_freed_memory()
        read_plan = create_read_plan(
            source.n_rows, source.values_per_row, binning.n_bins, source.table.reader_bytes, self.runner.resources
        )
        self.schema, self.read_plan = profile_columns(source, binning, task_type, read_plan, self.runner)
        release_freed_memory()

    def extend_previous_bins(self, previous_schema: Schema) -> None:
        """Use the bins of a previous fit, extended to these rows, so that old and new trees have one schema."""
        previous_target = previous_schema.target
        target = replace(self.schema.target, classes=previous_target.classes, centers=previous_target.centers)
        expected_type = _describe_target_type(previous_target)
        actual_type = _describe_target_type(self.schema.target)
        if actual_type != expected_type:
            raise DataError(
                f"warm_start needs the same kind of target as the previous fit: expected {expected_type}, "
                f"got {actual_type}"
            )
        self.schema = replace(extend_schema(previous_schema, self.schema), target=target, weights=self.schema.weights)

    def to_memory(self, keeps_raw: bool = False) -> InMemoryTable:
        """Bin the rows into this process's memory, on local threads."""
        local_runner = self.runner.local_runner
        if self.n_entries is None:
            full_block = blocks.allocate_block(self.schema, self.n_rows, keeps_raw)
            schema, _ = self._bin_rows(partial(blocks.copy_blocks_into, full_block), 1, local_runner, keeps_raw)
            return InMemoryTable(schema, full_block)
        # The number of entries in each row range is unknown, so a sparse table cannot be allocated in advance.
        schema, blocks_by_range = self._bin_rows(_collect_blocks, 1, local_runner)
        all_blocks = [block for range_blocks in blocks_by_range for block in range_blocks]
        return InMemoryTable(schema, blocks.concatenate_blocks(all_blocks))

    def to_store(
        self, path: LocationLike, block_rows: int, keeps_raw: bool = False, durable: bool = True
    ) -> BinnedStore:
        """Bin the rows into a new store. `durable=False` is for temporary stores, which need not survive a crash."""
        is_sparse = self.n_entries is not None
        with open_staged_write(path, "store", durable) as staged_write:
            self.runner.require_accessible_paths(staged_write.directory)
            writer = StoreWriter(staged_write, self.schema, self.n_rows, block_rows, is_sparse, keeps_raw)
            schema, entry_ranges = self._bin_rows(writer.write_blocks, block_rows, self.runner, keeps_raw)
            writer.finalize_store(schema, entry_ranges)
        return BinnedStore(path)

    def to_workers(
        self, block_rows: int, n_partitions: int, runner: Runner, keeps_raw: bool = False
    ) -> DistributedTable:
        """Bin the rows into the workers' memory. Rows that only this process can read are binned here and sent."""
        max_rows = 2 * self.n_rows // n_partitions + block_rows
        row_ranges = self.source.split_row_ranges(n_partitions, block_rows, max_rows=max_rows)
        partition_tasks = self._create_partition_tasks(row_ranges, block_rows, runner, keeps_raw)
        block_ranges = [range(start // block_rows, math.ceil(stop / block_rows)) for start, stop in row_ranges]
        sum_tasks = [create_task(_get_target_sums, task) for task in partition_tasks]
        target_sums = runner.run_tasks(sum_tasks, "Binning", [len(block_range) for block_range in block_ranges])
        schema = reduce(TargetSums.merge, target_sums).complete_schema(self.schema)
        partitions = list(zip(partition_tasks, block_ranges, strict=True))
        return DistributedTable(schema, self.n_rows, block_rows, self.n_entries, partitions, runner)

    def _create_partition_tasks(
        self, row_ranges: Sequence[RowRange], block_rows: int, runner: Runner, keeps_raw: bool
    ) -> list[TaskSpec]:
        """Return one task per row range, whose result is a `TablePartition` that stays on a worker."""
        encoder = BinEncoder(self.schema)
        constants = {"batch_rows": self.read_plan.batch_rows, "block_rows": block_rows, "keeps_raw": keeps_raw}
        if self.source.is_readable_by_workers:
            encoder_task = runner.broadcast_value(encoder)
            tasks = create_row_range_tasks(_build_partition, self.source, row_ranges, runner, encoder_task, **constants)
            return [mark_as_shard(task) for task in tasks]
        tasks = [
            create_task(_build_partition, source=self.source, encoder=encoder, row_range=row_range, **constants)
            for row_range in row_ranges
        ]
        return [mark_as_shard(task, is_scattered=True) for task in tasks]

    def _bin_rows(
        self, sink: BlockSink[SinkResultT], alignment_rows: int, runner: Runner, keeps_raw: bool = False
    ) -> tuple[Schema, list[SinkResultT]]:
        """Pass all rows to `sink`, in row ranges that start at multiples of `alignment_rows`.

        Return the complete schema, and the sink's result for each row range.
        """
        row_ranges = self.source.split_row_ranges(self.read_plan.n_row_ranges, alignment_rows)
        encoder_task = runner.broadcast_value(BinEncoder(self.schema))
        constants = {"batch_rows": self.read_plan.batch_rows, "sink": sink, "keeps_raw": keeps_raw}
        tasks = create_row_range_tasks(_bin_row_range, self.source, row_ranges, runner, encoder_task, **constants)
        row_counts = [stop - start for start, stop in row_ranges]
        target_sums, sink_results = zip(*runner.run_tasks(tasks, "Binning", row_counts), strict=True)
        release_freed_memory()
        return reduce(TargetSums.merge, target_sums).complete_schema(self.schema), list(sink_results)


def _describe_target_type(target: TargetSchema) -> str:
    return "text labels" if target.centers is None else f"{target.n_targets} numeric target(s)"


def _collect_blocks(_first_row: int, range_blocks: Iterable[Block]) -> list[Block]:
    return list(range_blocks)


def _encode_batch(batch: Batch, encoder: BinEncoder, target_sums: TargetSums, keeps_raw: bool) -> Block:
    """Bin one batch, and add its targets and weights to `target_sums`."""
    weights = np.empty(0) if batch.weights is None else batch.weights
    block = Block(encoder.encode(batch), target_sums.encode_targets(batch), weights)
    if keeps_raw:
        return blocks.cast_to_block(RawBlock(*block, extract_raw_values(encoder.schema, batch.numeric_values)))
    return block


def _bin_row_range(
    source: Source,
    encoder: BinEncoder,
    row_range: RowRange,
    batch_rows: int,
    sink: BlockSink[SinkResultT],
    keeps_raw: bool = False,
) -> tuple[TargetSums, SinkResultT]:
    """Bin one row range into `sink`. Return the range's target sums and the sink's result."""
    start, stop = row_range
    target_sums = TargetSums(encoder.schema)

    def iter_blocks() -> Iterator[Block]:
        n_rows_read = 0
        for batch in source.read(row_range, batch_rows):
            yield _encode_batch(batch, encoder, target_sums, keeps_raw)
            n_rows_read += batch.n_rows
        if n_rows_read != stop - start:
            raise DataError(
                f"the table changed while it was being read: expected {stop - start:,} rows from row {start:,}, "
                f"got {n_rows_read:,}"
            )

    sink_result = sink(start, iter_blocks())
    return target_sums, sink_result


def _build_partition(
    source: Source, encoder: BinEncoder, row_range: RowRange, batch_rows: int, block_rows: int, keeps_raw: bool
) -> TablePartition:
    """Bin one row range into blocks of `block_rows` rows in memory."""

    def collect_rechunked_blocks(_first_row: int, batch_blocks: Iterable[Block]) -> list[Block]:
        return list(blocks.rechunk_blocks(batch_blocks, block_rows))

    target_sums, range_blocks = _bin_row_range(
        source, encoder, row_range, batch_rows, collect_rechunked_blocks, keeps_raw
    )
    return TablePartition(row_range[0] // block_rows, range_blocks, target_sums)


def _get_target_sums(partition: TablePartition) -> TargetSums:
    return partition.target_sums


def write_table_to_store(table: InMemoryTable, path: LocationLike, block_rows: int) -> None:
    """Write a table that is already binned to a temporary store, which need not survive a crash."""
    is_sparse = table.n_entries is not None
    keeps_raw = isinstance(table.full_block, RawBlock)
    with open_staged_write(path, "store", durable=False) as staged_write:
        writer = StoreWriter(staged_write, table.schema, table.n_rows, block_rows, is_sparse, keeps_raw)
        entry_ranges = writer.write_blocks(0, [table.full_block])
        writer.finalize_store(table.schema, [entry_ranges])


@contextmanager
def open_profiled_source(
    inputs: Inputs, request: ColumnRequest, binning: BinningParams, task_type: TaskType | None, runner: Runner
) -> Iterator[ProfiledSource]:
    """Open and profile the inputs. They can be binned until the context exits."""
    request = replace(request, is_regression=task_type == "regression")
    with open_source(inputs, request, runner) as source:
        yield ProfiledSource(source, binning, task_type, runner)


def ingest_to_store(
    inputs: Inputs,
    path: LocationLike,
    request: ColumnRequest,
    binning: BinningParams,
    task_type: TaskType | None,
    runner: Runner,
    keeps_raw: bool = False,
) -> BinnedStore:
    """Profile the inputs and bin them into a store at `path`, after checking that it has enough disk space."""
    check_replaceable(path, "store")
    with open_profiled_source(inputs, request, binning, task_type, runner) as source:
        shape = TableShape.from_schema(source.schema, source.n_rows, source.n_entries, None)
        if keeps_raw:
            if source.n_entries is not None:
                raise DataError(
                    "keep_raw needs a dense table, but the input is sparse; raw values are required by local experts, "
                    "and by an evolved tree unless its tree_type is univariate"
                )
            shape = shape._replace(bin_index_bytes=shape.bin_index_bytes + _RAW_VALUE_BYTES)
        required_bytes = shape.n_rows * shape.row_bytes
        free_bytes = get_free_disk_bytes(resolve_location(path))
        if required_bytes > free_bytes:
            raise ResourceError(
                f"the store will take over {format_bytes(required_bytes)}, "
                f"but {path} has {format_bytes(free_bytes)} free"
            )
        return source.to_store(path, compute_block_rows(shape, runner.resources), keeps_raw)
