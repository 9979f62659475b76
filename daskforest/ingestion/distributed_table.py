"""A binned table in the workers' memory, for a cluster without shared storage.

The table consists of *partitions*. Each is a range of consecutive blocks, and the persisted result of one Dask task.
"""

from collections.abc import Sequence
from typing import NamedTuple

from daskforest.core.schema import Schema
from daskforest.ingestion.target_profile import TargetSums
from daskforest.runtime.runner import Runner
from daskforest.runtime.tasks import TaskSpec, create_task
from daskforest.store.blocks import Block


class TablePartition(NamedTuple):
    """Consecutive blocks on one worker. It is a tuple so that Dask can measure the size of its arrays."""

    first_block_index: int
    blocks: list[Block]
    target_sums: TargetSums

    def read_block(self, index: int) -> Block:
        """Return a writable block by its index in the whole table."""
        return self.blocks[index - self.first_block_index].make_writable()


class DistributedTable(NamedTuple):
    """The coordinator's handle to the partitions. It implements `BinnedTable`."""

    schema: Schema
    n_rows: int
    block_rows: int
    n_entries: int | None  # None for a dense table
    partitions: Sequence[tuple[TaskSpec, range]]  # the task that returns a TablePartition, and its block indices
    runner: Runner

    def read_block(self, index: int) -> Block:
        """Fetch one block from the worker that has it."""
        partition_task = next(task for task, block_indices in self.partitions if index in block_indices)
        read_task = create_task(TablePartition.read_block, partition_task, index=index)
        block: Block = self.runner.run_tasks([read_task])[0]
        return block
