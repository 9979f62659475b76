"""The rows on which candidates are scored: a holdout, the out-of-bag rows, or a separate table.

Both classes of `ValidationSet` have these attributes:

- `n_rows`, and `max_weight`, an upper bound of the rows' weights.
- `class_weights`: the total weight of each class, or None if the proportions are those of the training table.
- `holdout` and `is_out_of_bag`, which tell the three kinds apart.
- `is_local` if only this process can read the rows, and `is_distributed` if only the workers can.
- `row_bytes` for each row of a batch, and `reader_bytes` for each task.
"""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from daskforest.core.dtypes import Array
from daskforest.core.errors import DataError
from daskforest.engine.context import TreeContext
from daskforest.engine.evaluate import OutOfBagSelector, encode_true_targets
from daskforest.engine.feature_transform import FeatureTransform
from daskforest.engine.holdout import Holdout
from daskforest.engine.scan import BlockRange, TableScan
from daskforest.ingestion import read_planner
from daskforest.ingestion.table_shape import TableShape
from daskforest.metrics.labels import check_labels, count_labels
from daskforest.model.encoder import BinEncoder
from daskforest.model.metadata import TreeMetadata
from daskforest.readers.source import RowRange, Source
from daskforest.readers.tasks import create_row_range_tasks
from daskforest.runtime.runner import Runner
from daskforest.runtime.tasks import TaskSpec
from daskforest.store.blocks import BinnedMatrix, BinnedTable, Block, InMemoryTable, rechunk_blocks

_TASKS_PER_THREAD = 2
_MIN_TASK_ROWS = 2**13
_BLOCK_COPIES = 2  # while a block is read and coarsened
_BINNED_VALUE_BYTES = 4  # of a separate table
_RAW_VALUE_BYTES = 16  # of a separate table, while it is read and binned


class ValidationBatch(NamedTuple):
    """Consecutive validation rows."""

    first_row: int  # among the validation rows
    X_binned: BinnedMatrix
    targets: Array
    weights: Array
    out_of_bag: OutOfBagSelector | None = None  # if each tree predicts only the rows outside its bootstrap sample


# Takes a task's batches and the result of `argument_task`. What it returns is the task's result.
BatchScorer = Callable[[Iterable[ValidationBatch], Any], object]


class TrainingTableValidation:
    """Rows of the training table: those of `holdout`, or if that is None, each tree's out-of-bag rows."""

    class_weights = None
    is_distributed = False

    def __init__(self, table: BinnedTable, holdout: Holdout | None) -> None:
        self._table = table
        self.holdout = holdout
        self.is_out_of_bag = holdout is None
        self.is_local = isinstance(table, InMemoryTable)
        self.n_rows = int(holdout.block_offsets[-1]) if holdout else table.n_rows
        self.max_weight = table.schema.weights.max_weight if table.schema.weights and holdout else 1.0
        self.row_bytes = TableShape.from_schema(table.schema, table.n_rows, table.n_entries, None).row_bytes
        self.reader_bytes = _BLOCK_COPIES * self.row_bytes * min(table.block_rows, table.n_rows)

    def create_tasks(
        self,
        score_batches: BatchScorer,
        argument_task: TaskSpec,
        context: TreeContext,
        transform: FeatureTransform,
        batch_rows: int,
        runner: Runner,
    ) -> list[TaskSpec]:
        """Return tasks that each call `score_batches` on one row range."""
        scan = TableScan(self._table, context.with_bin_transform(transform.coarsener), runner)
        return scan.create_tasks(
            _score_blocks,
            _TASKS_PER_THREAD * runner.count_live_threads(),
            runner.broadcast_value(self.holdout),
            argument_task,
            score_batches=score_batches,
            batch_rows=batch_rows,
        )


class ExternalTableValidation:
    """A separate table, which is read and binned again for each cohort."""

    holdout = None
    is_out_of_bag = False

    def __init__(self, source: Source, metadata: TreeMetadata, runner: Runner) -> None:
        """Read all rows once, so that invalid data raises DataError before any tree is grown."""
        if not source.has_target:
            raise DataError("there is no target")
        self._source = source
        self.n_rows = source.n_rows
        self.is_local = not source.is_readable_by_workers
        self.is_distributed = source.table.is_distributed
        if self.is_local:
            runner = runner.local_runner
        self._read_rows = read_planner.compute_batch_rows(source.values_per_row, runner.resources)
        self.row_bytes = _BINNED_VALUE_BYTES * source.values_per_row
        raw_batch_bytes = _RAW_VALUE_BYTES * source.values_per_row * min(self._read_rows, self.n_rows)
        self.reader_bytes = source.table.reader_bytes + raw_batch_bytes

        row_ranges = self._split_row_ranges(runner) if self.n_rows else []
        tasks = create_row_range_tasks(
            _summarize_targets, source, row_ranges, runner, runner.broadcast_value(metadata), read_rows=self._read_rows
        )
        summaries = runner.run_tasks(tasks, "Checking the validation rows")
        self.max_weight: float = max((max_weight for max_weight, _ in summaries), default=0.0)
        if not self.max_weight:
            raise DataError("no row has a positive weight")
        label_counts = np.sum([counts for _, counts in summaries], axis=0)
        check_labels(label_counts, metadata, source, runner)
        self.class_weights: Array = label_counts[1, :-1]

    def _split_row_ranges(self, runner: Runner) -> list[RowRange]:
        n_tasks = min(_TASKS_PER_THREAD * runner.count_live_threads(), 1 + self.n_rows // _MIN_TASK_ROWS)
        return self._source.split_row_ranges(n_tasks)

    def create_tasks(
        self,
        score_batches: BatchScorer,
        argument_task: TaskSpec,
        context: TreeContext,
        transform: FeatureTransform,
        batch_rows: int,
        runner: Runner,
    ) -> list[TaskSpec]:
        """Return tasks that each call `score_batches` on one row range."""
        encoding_task = runner.broadcast_value((BinEncoder(transform.schema), context.metadata))
        return create_row_range_tasks(
            _score_row_range,
            self._source,
            self._split_row_ranges(runner),
            runner,
            encoding_task,
            argument_task,
            score_batches=score_batches,
            read_rows=self._read_rows,
            batch_rows=batch_rows,
        )


ValidationSet = TrainingTableValidation | ExternalTableValidation


def _iter_rechunked(blocks: Iterable[Block], first_row: int, batch_rows: int) -> Iterator[tuple[int, Block]]:
    """Yield blocks of `batch_rows` rows, each with the index of its first row."""
    for block in rechunk_blocks(blocks, batch_rows):
        yield first_row, block
        first_row += block.n_rows


def _get_weights(block: Block) -> Array:
    return block.weights if len(block.weights) else np.ones(block.n_rows)


def _score_blocks(
    block_range: BlockRange, holdout: Holdout | None, argument: object, score_batches: BatchScorer, batch_rows: int
) -> object:
    if holdout is None:
        return score_batches(_iter_out_of_bag_batches(block_range, batch_rows), argument)
    return score_batches(_iter_holdout_batches(block_range, holdout, batch_rows), argument)


def _iter_out_of_bag_batches(block_range: BlockRange, batch_rows: int) -> Iterator[ValidationBatch]:
    context = block_range.context
    blocks = (block for _, block in block_range.read_blocks())
    start_row = block_range.block_indices[0] * block_range.block_rows
    for first_row, block in _iter_rechunked(blocks, start_row, batch_rows):
        # As in `oob_score_`, weights apply only to the bootstrap samples.
        weights = np.ones(block.n_rows)
        targets = context.get_true_targets(block)
        yield ValidationBatch(first_row, block.X_binned, targets, weights, OutOfBagSelector(context, first_row, block))


def _iter_holdout_batches(block_range: BlockRange, holdout: Holdout, batch_rows: int) -> Iterator[ValidationBatch]:
    blocks = (
        block.take(np.flatnonzero(holdout.compute_mask(first_row, block)))
        for first_row, block in block_range.read_blocks()
    )
    start_row = int(holdout.block_offsets[block_range.block_indices[0]])
    for first_row, block in _iter_rechunked(blocks, start_row, batch_rows):
        targets = block_range.context.get_true_targets(block)
        yield ValidationBatch(first_row, block.X_binned, targets, _get_weights(block))


def _score_row_range(
    source: Source,
    encoding: tuple[BinEncoder, TreeMetadata],
    argument: object,
    row_range: RowRange,
    score_batches: BatchScorer,
    read_rows: int,
    batch_rows: int,
) -> object:
    encoder, metadata = encoding
    blocks = (
        Block(
            encoder.encode(batch),
            encode_true_targets(batch.targets, metadata),
            np.empty(0) if batch.weights is None else batch.weights,
        )
        for batch in source.read(row_range, read_rows)
    )
    batches = (
        ValidationBatch(first_row, block.X_binned, block.target, _get_weights(block))
        for first_row, block in _iter_rechunked(blocks, row_range[0], batch_rows)
    )
    return score_batches(batches, argument)


def _summarize_targets(
    source: Source, metadata: TreeMetadata, row_range: RowRange, read_rows: int
) -> tuple[float, Array]:
    """Return the maximum weight in `row_range`, and its `count_labels`."""
    n_classes = len(metadata.classes)
    max_weight = 0.0
    label_counts = np.zeros((2, n_classes + 1))
    for batch in source.read(row_range, read_rows):
        label_counts += count_labels(encode_true_targets(batch.targets, metadata), batch.weights, n_classes)
        batch_max_weight = 1.0 if batch.weights is None else float(batch.weights.max(initial=0))
        max_weight = max(max_weight, batch_max_weight)
    return max_weight, label_counts
