"""Scan a binned table in parallel, and route each block's in-bag rows to the nodes of partly grown trees.

A scan divides the table's blocks into consecutive ranges, and creates a task for each. The tasks are the same whether
the blocks are in this process, in a store or on the workers.
"""

from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple, Protocol, TypeVar

import numpy as np

from daskforest.core.arithmetic import divide_rounding_up
from daskforest.core.dtypes import Array
from daskforest.engine.context import KernelRows, TreeContext
from daskforest.ingestion.distributed_table import DistributedTable
from daskforest.kernels.forest.level_pass import SAMPLE_RANGE_DTYPE, RoutingTable, route_block
from daskforest.runtime.runner import Runner
from daskforest.runtime.tasks import TaskSpec, create_task
from daskforest.store.blocks import BinnedTable, Block, count_blocks

ResultT = TypeVar("ResultT")


class BlockProvider(Protocol):
    """A whole `BinnedTable`, or one worker's `TablePartition` of it."""

    def read_block(self, index: int, /) -> Block:
        """Return the block with this index in the whole table."""


class BlockRange(NamedTuple):
    """The consecutive blocks that one task reads. It is the first argument of the task's function."""

    context: TreeContext
    table: BlockProvider
    block_indices: range
    block_rows: int
    is_sparse: bool  # after the context's bin transform

    def read_blocks(self) -> Iterator[tuple[int, Block]]:
        """Yield the index of each block's first row in the table, and the block after `context.prepare_block`."""
        for block_index in self.block_indices:
            first_row = block_index * self.block_rows
            yield first_row, self.context.prepare_block(first_row, self.table.read_block(block_index))

    def read_kernel_rows(self) -> Iterator[tuple[int, Block, KernelRows]]:
        """Yield the items of `read_blocks`, and each block's `KernelRows`, which are valid only until the next block.

        The column buffer is reused, because mapping new memory takes longer than filling it.
        """
        column_buffer = None
        for first_row, block in self.read_blocks():
            rows = self.context.build_kernel_rows(block, column_buffer)
            column_buffer = rows.by_column.bin_indices
            yield first_row, block, rows


class TableScan:
    """Creates the tasks that read a table. It broadcasts the context once, for all of its passes."""

    def __init__(self, table: BinnedTable, context: TreeContext, runner: Runner) -> None:
        self.table = table
        self.context = context
        self.runner = runner
        self.context_task = runner.broadcast_value(context)
        self.is_sparse = table.n_entries is not None and not context.metadata.params.has_rotations
        # For each partition, a task whose result is its `BlockProvider`, and the indices of its blocks.
        if isinstance(table, DistributedTable) and runner.client is not None:
            self.partitions = table.partitions
        else:
            self.partitions = [(runner.broadcast_value(table), range(count_blocks(table)))]

    def create_tasks(
        self, function: Callable[..., object], n_tasks: int, /, *dependencies: TaskSpec, **constants: object
    ) -> list[TaskSpec]:
        """Return about `n_tasks` tasks that cover the table in row order, and are named after `function`.

        Each calls `function(block_range, *results_of_dependencies, **constants)`.
        """
        tasks_per_partition = divide_rounding_up(n_tasks, len(self.partitions))
        tasks = []
        for partition_task, partition_blocks in self.partitions:
            for block_indices in _split_range(partition_blocks, tasks_per_partition):
                task = create_task(
                    _call_on_block_range,
                    self.context_task,
                    partition_task,
                    *dependencies,
                    scan_function=function,
                    block_range_fields=(block_indices, self.table.block_rows, self.is_sparse),
                    **constants,
                )
                task.name = function.__name__.strip("_")
                tasks.append(task)
        return tasks


def _split_range(indices: range, max_ranges: int) -> list[range]:
    """Divide `indices` into at most `max_ranges` non-empty ranges of nearly equal length."""
    n_ranges = min(max_ranges, len(indices))
    boundaries = [index * len(indices) // n_ranges for index in range(n_ranges + 1)]
    return [indices[start:stop] for start, stop in pairwise(boundaries)]


def _call_on_block_range(
    context: TreeContext,
    table: BlockProvider,
    /,
    *dependency_results: object,
    scan_function: Callable[..., ResultT],
    block_range_fields: tuple[range, int, bool],
    **constants: object,
) -> ResultT:
    return scan_function(BlockRange(context, table, *block_range_fields), *dependency_results, **constants)


class RoutedSamples(NamedTuple):
    """The in-bag rows of one block for one tree, grouped by destination node. See `kernels.forest.level_pass`."""

    packed_samples: Array  # int64[2, n_rows + 1]: overwritten for the next tree
    sample_ranges: Array  # SAMPLE_RANGE_DTYPE: where each destination's samples are in `packed_samples`
    first_node_index: int  # the total number of destinations of the earlier trees


def route_rows(
    context: TreeContext, first_row: int, rows: KernelRows, routing_tables: Sequence[RoutingTable]
) -> Iterator[RoutedSamples]:
    """For each tree, draw the bootstrap sample of the block that starts at `first_row`, and partition it by node."""
    sample_buffers = np.empty((2, len(rows.labels) + 1), np.int64)
    first_node_index = 0
    for routing_table in routing_tables:
        sample_ranges = np.empty(len(routing_table.nodes), SAMPLE_RANGE_DTYPE)
        n_samples = context.draw_bootstrap_sample(routing_table.bootstrap_key, first_row, rows, sample_buffers[0])
        route_block(sample_buffers, n_samples, rows.by_column, routing_table, sample_ranges)
        yield RoutedSamples(sample_buffers, sample_ranges[routing_table.destination_nodes], first_node_index)
        first_node_index += len(routing_table.destination_nodes)
