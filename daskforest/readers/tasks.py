"""Create the tasks that read row ranges of a `Source`."""

from collections.abc import Callable, Sequence
from copy import copy

from daskforest.readers.source import Source
from daskforest.readers.table import RowRange
from daskforest.runtime.runner import Runner
from daskforest.runtime.tasks import TaskSpec, create_task


def create_row_range_tasks(
    function: Callable[..., object],
    source: Source,
    row_ranges: Sequence[RowRange],
    runner: Runner,
    *dependencies: TaskSpec,
    **constants: object,
) -> list[TaskSpec]:
    """Return one task per row range, which calls `function(source, *dependencies, row_range=row_range, **constants)`.

    If the source's rows are held by workers, each task also depends on the partitions that overlap its row range.
    """
    broadcast_source = runner.broadcast_value(source)
    tasks = []
    for row_range in row_ranges:
        partition_tasks = {
            (table_name, partition_index): task
            for table_name, table in source.tables.items()
            for partition_index, task in table.get_partition_tasks(row_range).items()
        }
        source_task = broadcast_source
        if partition_tasks:
            source_task = create_task(
                _attach_partitions, broadcast_source, *partition_tasks.values(), keys=list(partition_tasks)
            )
        tasks.append(create_task(function, source_task, *dependencies, row_range=row_range, **constants))
    return tasks


def _attach_partitions(source: Source, *partitions: object, keys: list[tuple[str, int]]) -> Source:
    """Return a copy of `source` that can read `partitions`. `keys` holds the table name and index of each."""
    attached_source = copy(source)
    attached_source.tables = dict(source.tables)
    for (table_name, partition_index), partition in zip(keys, partitions, strict=True):
        table = attached_source.tables[table_name]
        attached_source.tables[table_name] = table.attach_partition(partition_index, partition)
    return attached_source
