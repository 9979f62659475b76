"""Scoring a model: on a table with known targets, or out of bag on its training table.

A row's *out-of-bag* prediction uses only the trees whose bootstrap sample omits the row. Bootstrap samples are not
stored; they are drawn again from each tree's key. A row is *always in bag* if every tree's sample contains it.
"""

import logging
import math
from collections.abc import Iterator
from itertools import chain
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from daskforest.core.dtypes import ROW_MASK, Array
from daskforest.core.errors import DataError
from daskforest.engine.context import KernelRows, TreeContext
from daskforest.engine.overlap import OverlapCounter, TrainingOverlap, hash_features, hash_rows
from daskforest.engine.predict import PredictionBatch, broadcast_model, predict_source
from daskforest.engine.queries import Query
from daskforest.engine.scan import BlockRange, TableScan
from daskforest.engine.tree_learner import TreeTrainer
from daskforest.engine.weighting import is_out_of_bag_biased, sum_always_in_bag_rates
from daskforest.ingestion import read_planner
from daskforest.ingestion.table_shape import TableShape
from daskforest.metrics.labels import check_labels, count_labels, find_class_indices
from daskforest.metrics.registry import RANKING_METRICS
from daskforest.metrics.scores import Scores, create_score_accumulator
from daskforest.model.base import Model
from daskforest.model.metadata import ModelMetadata
from daskforest.model.stored_ensemble import StoredTreeEnsemble
from daskforest.model.tree_ensemble import TreeEnsemble
from daskforest.readers.columns import is_text, to_numeric_array
from daskforest.readers.source import Source
from daskforest.runtime.runner import Runner
from daskforest.runtime.tasks import TaskSpec
from daskforest.store.blocks import BinnedMatrix, Block, InMemoryTable, concatenate_blocks

logger = logging.getLogger(__name__)

_MAX_TASK_ROWS = 2**17  # unless the trees are streamed from a store, which each task then reads in full
_MIN_TASK_BYTES = 2**20
_ROTATED_VALUE_BYTES = 4
_BYTES_PER_OUTPUT = 16  # for each row of a task, and likewise for each node statistic
_BUDGET_BYTES_PER_KEPT_VALUE = 64  # so that kept predictions take at most an eighth of the budget
_MIN_OUT_OF_BAG_RATE = 3.0  # one bootstrap sample in twenty omits a row of this rate


class EvaluationResult(NamedTuple):
    """A model's scores on a table, and how much of that table was in its training data."""

    scores: Scores
    overlap: TrainingOverlap


class _OutputsAndHashQuery(Query):
    """Returns [n_rows, n_outputs + 1]: the predictions, and then `hash_features` of the row."""

    def __call__(self, model: Model, X_binned: BinnedMatrix, /) -> Array:
        return np.column_stack([model.predict_encoded(X_binned), hash_features(X_binned, model.metadata.schema)])

    def count_values_per_row(self, model: Model, /) -> int:
        return 2 * model.metadata.n_outputs + 1


def evaluate_model(model: Model, source: Source, runner: Runner, positive_class: object = None) -> EvaluationResult:
    """Score every row with the whole model, and compare the rows with its training data."""
    metadata = model.metadata
    accumulator = create_score_accumulator(metadata, positive_class)
    overlap_counter = OverlapCounter(model, source.n_rows)
    label_counts = np.zeros((2, len(metadata.classes) + 1))
    has_weight = False

    def add_batch(batch: PredictionBatch) -> None:
        nonlocal has_weight, label_counts
        targets = encode_true_targets(batch.targets, metadata)
        row_hashes = hash_rows(batch.outputs[:, -1], targets, batch.weights)
        overlap_counter.update(row_hashes, accumulator.n_rows + np.arange(len(targets)))
        accumulator.update(targets, batch.outputs[:, :-1], 1.0 if batch.weights is None else batch.weights)
        label_counts += count_labels(targets, batch.weights, len(metadata.classes))
        has_weight = has_weight or batch.weights is None or bool(batch.weights.any())

    predict_source(model, source, runner.reserve_memory(accumulator.n_bytes), add_batch, _OutputsAndHashQuery())
    if not has_weight:
        raise DataError("the table has no rows to evaluate")
    check_labels(label_counts, metadata, source, runner)
    return EvaluationResult(accumulator.compute(), overlap_counter.compute())


def encode_true_targets(target_columns: list[pa.Array], metadata: ModelMetadata) -> Array:
    """Return float64[n_rows, n_targets] for a regression, and otherwise class indices with -1 for an unknown label."""
    n_expected = metadata.n_outputs if metadata.params.is_regression else 1
    if len(target_columns) != n_expected:
        raise DataError(f"the model predicts {n_expected} target(s), but {len(target_columns)} are given")
    if not metadata.params.is_regression:
        return find_class_indices(target_columns[0], metadata.classes)
    if any(is_text(column.type) for column in target_columns):
        raise DataError("the model predicts numbers, but the target column holds text")
    return np.column_stack([to_numeric_array(column) for column in target_columns]).astype(np.float64)


class OutOfBagResult(NamedTuple):
    """Out-of-bag scores. The arrays have a row for each training row, and are None if they were too large to keep."""

    scores: Scores
    targets: Array | None
    outputs: Array | None  # NaN for a row that is not scored


class _OutOfBagBatch(NamedTuple):
    targets: Array
    outputs: Array
    n_always_in_bag: int


def score_out_of_bag(ensemble: TreeEnsemble, trainer: TreeTrainer) -> OutOfBagResult:
    """Score `ensemble` on the binned table from which `trainer` grew it."""
    table = trainer.table
    accumulator = create_score_accumulator(ensemble.metadata)
    runner = _create_out_of_bag_runner(ensemble, trainer, accumulator.n_bytes)
    n_values = table.n_rows * (ensemble.metadata.n_outputs + 1)
    keeps_predictions = _BUDGET_BYTES_PER_KEPT_VALUE * n_values < runner.local_resources.budget_bytes
    kept_batches: list[_OutOfBagBatch] = []
    n_always_in_bag = 0
    stage = runner.start_stage("Scoring out of bag", table.n_rows)

    def add_batch(batch: _OutOfBagBatch) -> None:
        nonlocal n_always_in_bag
        is_scored = ~np.isnan(batch.outputs[:, 0])
        accumulator.update(batch.targets[is_scored], batch.outputs[is_scored])
        if keeps_predictions:
            kept_batches.append(batch)
        n_always_in_bag += batch.n_always_in_bag
        stage.advance(len(batch.targets))

    # The scan only coarsens the bins, since the ensemble applies its rotations itself.
    scan = TableScan(table, trainer.tree_context.with_bin_transform(trainer.feature_transform.coarsener), runner)
    runner.stream_results(_create_out_of_bag_tasks(ensemble, trainer, scan), add_batch)
    if not accumulator.n_rows:
        raise DataError("every tree drew every row, so there is no out-of-bag score; grow more trees")

    scores = accumulator.compute()
    if n_always_in_bag:
        treatment = "are excluded from" if scan.context.weighting.is_uniform else "get a constant prediction in"
        logger.warning("%d row(s) were drawn by every tree, and %s the out-of-bag score", n_always_in_bag, treatment)
        if not ensemble.metadata.params.is_regression and not supports_out_of_bag(scan, len(ensemble)):
            # The constant predictions would rank above those of all other rows.
            scores |= {metric.name: None for metric in RANKING_METRICS}
    if not kept_batches:
        return OutOfBagResult(scores, None, None)
    targets = np.concatenate([batch.targets for batch in kept_batches])
    return OutOfBagResult(scores, targets, np.concatenate([batch.outputs for batch in kept_batches]))


def _create_out_of_bag_runner(ensemble: TreeEnsemble, trainer: TreeTrainer, accumulator_bytes: int) -> Runner:
    """Return a runner that can access both the table and the trees, with their memory reserved."""
    runner = trainer.runner
    reserved_bytes = accumulator_bytes + ensemble.__sizeof__()
    if isinstance(trainer.table, InMemoryTable):
        return runner.local_runner.reserve_memory(reserved_bytes + trainer.plan.table_bytes)
    if isinstance(ensemble, StoredTreeEnsemble) and runner.describe_inaccessible_path(ensemble.path):
        runner = runner.local_runner
    return runner.reserve_memory(reserved_bytes)


def _create_out_of_bag_tasks(ensemble: TreeEnsemble, trainer: TreeTrainer, scan: TableScan) -> Iterator[TaskSpec]:
    """Return tasks that each compute an `_OutOfBagBatch`, in the order of the rows."""
    table = scan.table
    resources = scan.runner.resources
    is_streamed = isinstance(ensemble, StoredTreeEnsemble)
    shape = TableShape.from_schema(table.schema, table.n_rows, table.n_entries, None)
    row_bytes = shape.row_bytes + _BYTES_PER_OUTPUT * (shape.n_statistics + ensemble.metadata.n_outputs)
    if trainer.metadata.params.has_rotations:
        row_bytes += _ROTATED_VALUE_BYTES * shape.n_features
    fitting_rows = read_planner.compute_prediction_task_rows(row_bytes, is_streamed, 0, resources)
    fitting_rows = max(fitting_rows, _MIN_TASK_BYTES // row_bytes + 1)
    task_rows = fitting_rows if is_streamed else min(fitting_rows, _MAX_TASK_ROWS)
    n_row_ranges = max(resources.n_total_threads, math.ceil(table.n_rows / task_rows))
    n_slices = math.ceil(min(table.block_rows, table.n_rows) / fitting_rows)  # with many classes, a block is too large

    bootstrap_keys = [
        trainer.tree_context.derive_tree_seeds(tree, table).bootstrap_key for tree in range(len(ensemble))
    ]
    ensemble_task = broadcast_model(ensemble, scan.runner)
    tasks_by_slice = [
        scan.create_tasks(
            _predict_out_of_bag,
            n_row_ranges,
            ensemble_task,
            bootstrap_keys=bootstrap_keys,
            slice_index=slice_index,
            n_slices=n_slices,
        )
        for slice_index in range(n_slices)
    ]
    return chain.from_iterable(zip(*tasks_by_slice, strict=True))


def _predict_out_of_bag(
    block_range: BlockRange, ensemble: TreeEnsemble, bootstrap_keys: list[int], slice_index: int, n_slices: int
) -> _OutOfBagBatch:
    """Predict one of `n_slices` equal slices of `block_range` out of bag."""
    block = concatenate_blocks([block for _, block in block_range.read_blocks()])
    start = slice_index * block.n_rows // n_slices
    stop = (slice_index + 1) * block.n_rows // n_slices
    block = block.slice_rows(start, stop)
    first_row = block_range.block_indices[0] * block_range.block_rows + start

    selector = OutOfBagSelector(block_range.context, first_row, block)
    leaf_value_sums = np.zeros((block.n_rows, ensemble.metadata.n_outputs))
    for trees, view in ensemble.metadata.iter_tree_views(block.X_binned, range(len(ensemble))):
        for tree in trees:
            rows = selector.select_out_of_bag_rows(bootstrap_keys[tree])
            ensemble.accumulate_leaf_values(range(tree, tree + 1), view, rows, leaf_value_sums)
    return _OutOfBagBatch(
        block_range.context.get_true_targets(block),
        selector.compute_predictions(leaf_value_sums, selector.tree_counts),
        int(np.count_nonzero(selector.has_weight & (selector.tree_counts == 0))),
    )


def compute_max_out_of_bag_rate(n_trees: int) -> float:
    """Return the Poisson rate above which a row is expected in every bootstrap sample."""
    return max(math.log(n_trees), _MIN_OUT_OF_BAG_RATE)


def supports_out_of_bag(scan: TableScan, n_trees: int) -> bool:
    """Return False if high-weight rows are in almost every bootstrap sample, which biases out-of-bag scores."""
    if scan.context.weighting.is_uniform:
        return True
    max_rate = compute_max_out_of_bag_rate(n_trees)
    tasks = scan.create_tasks(_sum_in_bag_rates, scan.runner.count_live_threads(), max_rate=max_rate)
    return not is_out_of_bag_biased(np.sum(scan.runner.run_tasks(tasks), axis=0))


def _sum_in_bag_rates(block_range: BlockRange, max_rate: float) -> Array:
    weighting = block_range.context.weighting
    block_sums = [
        sum_always_in_bag_rates(weighting.compute_sampling_rates(block), max_rate)
        for _, block in block_range.read_blocks()
    ]
    return np.sum(block_sums, axis=0)


class OutOfBagSelector:
    """Finds the rows of a block that each tree's bootstrap sample omits. Rows with no weight are never selected."""

    def __init__(self, context: TreeContext, first_row: int, block: Block) -> None:
        """`first_row` is the index of the block's first row in the training table."""
        sampling_rates = context.weighting.compute_sampling_rates(block)  # empty if all rows have the same
        self._context = context
        self._first_row = first_row
        self._rows = KernelRows(None, None, context.get_class_indices(block), sampling_rates)
        self._packed_samples = np.empty(block.n_rows + 1, np.int64)
        self.tree_counts = np.zeros(block.n_rows)  # how often each row has been selected
        self.has_weight = sampling_rates > 0 if len(sampling_rates) else np.ones(block.n_rows, bool)

    def select_out_of_bag_rows(self, bootstrap_key: int) -> Array:
        """Return the indices of one tree's out-of-bag rows, and increment their `tree_counts`."""
        n_in_bag = self._context.draw_bootstrap_sample(bootstrap_key, self._first_row, self._rows, self._packed_samples)
        is_out_of_bag = self.has_weight.copy()
        is_out_of_bag[self._packed_samples[:n_in_bag] & ROW_MASK] = False
        self.tree_counts += is_out_of_bag
        return np.flatnonzero(is_out_of_bag)

    def compute_predictions(self, leaf_value_sums: Array, tree_counts: Array) -> Array:
        """Return each row's prediction from the sums over its `tree_counts` trees, or NaN if it is not to be scored.

        With non-uniform weights, a row that is always in bag gets the class frequencies or the target's center. Such
        rows have high weights, and may be all of a rare class, so omitting them would bias the score upward.
        """
        context = self._context
        divisors = np.where(tree_counts, tree_counts, np.nan)[:, None]
        outputs = context.metadata.convert_raw_predictions(leaf_value_sums, divisors)
        if not context.weighting.is_uniform:
            target = context.schema.target
            class_frequencies = np.divide(target.class_weights, sum(target.class_weights))
            outputs[self.has_weight & (tree_counts == 0)] = target.centers if context.n_targets else class_frequencies
        return outputs
