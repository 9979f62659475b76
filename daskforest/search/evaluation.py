"""Scoring the groups of a cohort in one pass over the validation rows.

To estimate how much a score depends on the random choice of trees, an ensemble is divided into four *quarters* of
consecutive trees, and each pair of quarters is scored as a *half ensemble*. A *stage* is all the trees up to the end of
a quarter. Leaf values are summed by stage, so that the last stage adds them in the same order as `predict`.

`search.grid` defines candidates, groups, families and cohorts.
"""

from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from itertools import chain, pairwise
from typing import NamedTuple

import numpy as np

from daskforest.core.dtypes import MAX_LOCAL_ROWS, Array
from daskforest.engine.context import TreeContext
from daskforest.engine.feature_transform import FeatureTransform
from daskforest.metrics.folds import FoldAccumulator, ValidationScore, assign_folds
from daskforest.model.metadata import TreeMetadata
from daskforest.model.stored_ensemble import STREAMING_OVERHEAD_BYTES, StoredTreeEnsemble
from daskforest.model.tree_ensemble import TreeEnsemble
from daskforest.runtime.resources import Resources, plan_within_budget
from daskforest.runtime.runner import Runner
from daskforest.runtime.tasks import TaskSpec
from daskforest.search.grid import TreeReference
from daskforest.search.validation import ValidationBatch, ValidationSet

N_QUARTERS = 4
# The three ways to halve an ensemble. Each half at an even index is followed by its complement.
HALF_ENSEMBLE_QUARTERS = ((0, 1), (2, 3), (0, 2), (1, 3), (0, 3), (1, 2))

_MAX_BATCH_ROWS = 2**14  # so that a batch stays in the CPU cache
_MIN_BATCH_BYTES = 2**21
_MIN_STREAMED_BATCH_BYTES = 2**24
_MAX_TASK_BYTES = 2**32
_BATCH_BUDGET_FRACTION = 0.75  # of a task's memory beyond its fixed costs
_ACCUMULATOR_BUDGET_DIVISOR = 4  # the accumulators of one pass get a quarter of the budget
_ACCUMULATOR_COPIES = 5  # a batch's sums, the task's before and after adding them, a queued result, and the total

# For each row of a batch:
_OUTPUT_BYTES = 8
_TEMPORARY_OUTPUT_COPIES = 4
_INDEX_BYTES = 64  # of row indices, folds, targets and weights
_OUT_OF_BAG_INDEX_BYTES = 128  # the same, with the selector's arrays and the tree counts
_FEATURE_COPIES = 2
_ROTATED_VALUE_BYTES = 4


class EvaluationRequest(NamedTuple):
    """The ensembles to score, which belong to one cohort and have equally many trees."""

    trees_by_group: list[Sequence[TreeReference]]
    metadata: TreeMetadata  # including any rotations
    bootstrap_keys: list[int]  # one for each tree; the values are used only out of bag
    empty_accumulator: FoldAccumulator
    include_half_ensembles: bool

    @property
    def n_stages(self) -> int:
        return N_QUARTERS if self.include_half_ensembles else 1


def require_accumulator_bytes(
    accumulator: FoldAccumulator, n_rows: int, include_half_ensembles: bool, resources: Resources
) -> int:
    """Return the memory that a thread needs for one group's sums. Raise ResourceError if it is over half the budget."""
    n_models = 1 + len(HALF_ENSEMBLE_QUARTERS) if include_half_ensembles else 1
    n_bytes = _ACCUMULATOR_COPIES * accumulator.estimate_bytes(n_rows, n_models)

    def get_bytes_if_within_budget(trial_resources: Resources) -> int | None:
        return n_bytes if 2 * n_bytes <= trial_resources.budget_bytes else None

    return plan_within_budget(get_bytes_if_within_budget, resources, f"scoring by {accumulator.metric.name}")


def evaluate_candidate_groups(
    request: EvaluationRequest,
    context: TreeContext,
    transform: FeatureTransform,
    validation: ValidationSet,
    runner: Runner,
) -> Iterator[ValidationScore]:
    """Yield the score of each group of `request`. `context` describes the whole table, with no rows held out."""
    # Tasks receive a stored ensemble as a reference, which is pickled as the path of its store.
    references: dict[TreeEnsemble, TreeEnsemble] = {
        ensemble: ensemble.to_reference()
        for ensemble, _ in chain.from_iterable(request.trees_by_group)
        if isinstance(ensemble, StoredTreeEnsemble)
    }
    is_streamed = bool(references)
    runner = _select_runner(references, validation, runner)
    trees_by_group: list[Sequence[TreeReference]] = [
        [(references.get(ensemble, ensemble), index) for ensemble, index in trees] for trees in request.trees_by_group
    ]
    resources = runner.resources
    accumulator_bytes = require_accumulator_bytes(
        request.empty_accumulator, validation.n_rows, request.include_half_ensembles, resources
    )
    if is_streamed:
        groups_per_pass = 1  # every batch reads the trees again, so the memory is better spent on large batches
    else:
        group_bytes = _ACCUMULATOR_BUDGET_DIVISOR * resources.n_threads * accumulator_bytes
        groups_per_pass = max(1, resources.budget_bytes // group_bytes)
    for start in range(0, len(trees_by_group), groups_per_pass):
        pass_request = request._replace(trees_by_group=trees_by_group[start : start + groups_per_pass])
        pass_runner, batch_rows = _plan_pass(
            pass_request, transform, validation, accumulator_bytes, is_streamed, runner
        )
        for accumulator in _run_pass(pass_request, context, transform, validation, batch_rows, pass_runner):
            yield accumulator.compute()


def _select_runner(ensembles: Iterable[TreeEnsemble], validation: ValidationSet, runner: Runner) -> Runner:
    """Return a runner that can access both the validation rows and the stores of `ensembles`."""
    if validation.is_local:
        return runner.local_runner
    paths = [ensemble.path for ensemble in ensembles if isinstance(ensemble, StoredTreeEnsemble)]
    if not paths:
        return runner
    if not validation.is_distributed and runner.describe_inaccessible_path(*paths):
        return runner.local_runner
    runner.require_accessible_paths(*paths)
    return runner


def _plan_pass(
    request: EvaluationRequest,
    transform: FeatureTransform,
    validation: ValidationSet,
    accumulator_bytes: int,
    is_streamed: bool,
    runner: Runner,
) -> tuple[Runner, int]:
    """Return a runner with only as many threads as fit the budget, and the number of rows in a batch."""
    n_groups = len(request.trees_by_group)
    n_output_copies = n_groups * request.n_stages + _TEMPORARY_OUTPUT_COPIES
    row_bytes = _OUTPUT_BYTES * request.metadata.n_outputs * n_output_copies
    row_bytes += _OUT_OF_BAG_INDEX_BYTES if validation.is_out_of_bag else _INDEX_BYTES
    row_bytes += _FEATURE_COPIES * validation.row_bytes + request.empty_accumulator.row_bytes
    if request.metadata.params.has_rotations:
        row_bytes += _ROTATED_VALUE_BYTES * transform.tree_schema.n_features

    fixed_bytes = n_groups * accumulator_bytes + validation.reader_bytes
    if is_streamed:
        fixed_bytes += STREAMING_OVERHEAD_BYTES
    min_batch_bytes = _MIN_STREAMED_BATCH_BYTES if is_streamed else _MIN_BATCH_BYTES
    runner, task_bytes = runner.plan_block_size(1, fixed_bytes + min_batch_bytes, _MAX_TASK_BYTES)
    fitting_rows = int(_BATCH_BUDGET_FRACTION * (task_bytes - fixed_bytes)) // row_bytes
    max_rows = MAX_LOCAL_ROWS if is_streamed else _MAX_BATCH_ROWS
    return runner, max(1, min(fitting_rows, max_rows))


def _run_pass(
    request: EvaluationRequest,
    context: TreeContext,
    transform: FeatureTransform,
    validation: ValidationSet,
    batch_rows: int,
    runner: Runner,
) -> list[FoldAccumulator]:
    """Read the validation rows, and return an accumulator for each group."""
    n_groups = len(request.trees_by_group)
    request_task = runner.scatter_result(lambda: request)
    accumulators = [request.empty_accumulator.copy() for _ in range(n_groups)]

    def create_tasks(group_indices: range) -> list[TaskSpec]:
        score_batches = partial(_score_batches, group_indices=group_indices)
        return validation.create_tasks(score_batches, request_task, context, transform, batch_rows, runner)

    def merge_result(task_accumulators: dict[int, FoldAccumulator]) -> None:
        for group_index, accumulator in task_accumulators.items():
            accumulators[group_index].merge(accumulator)

    tasks = create_tasks(range(n_groups))
    # With too few row ranges for all threads, the groups are divided among tasks too.
    n_subsets = min(n_groups, runner.count_live_threads() // len(tasks))
    if n_subsets > 1:
        tasks = [task for start in range(n_subsets) for task in create_tasks(range(start, n_groups, n_subsets))]
    runner.stream_results(tasks, merge_result)
    return accumulators


def _score_batches(
    batches: Iterable[ValidationBatch], request: EvaluationRequest, group_indices: range
) -> dict[int, FoldAccumulator]:
    accumulators = {group_index: request.empty_accumulator.copy() for group_index in group_indices}
    for batch in batches:
        leaf_value_sums, tree_counts = _sum_leaf_values(batch, request, group_indices)
        fold_indices = assign_folds(batch.first_row, len(batch.targets))
        for accumulator, stage_sums in zip(accumulators.values(), leaf_value_sums, strict=True):
            outputs = _compute_outputs(stage_sums[-1], tree_counts[-1], batch, request.metadata)
            weights = batch.weights * ~np.isnan(outputs[:, 0])  # a row that no tree predicts is not scored
            if batch.out_of_bag:
                np.nan_to_num(outputs, copy=False)
            half_outputs: Iterable[Array] = ()
            if request.include_half_ensembles:
                half_outputs = _iter_half_outputs(stage_sums, tree_counts, outputs, batch, request.metadata)
            accumulator.update(batch.targets, outputs, weights, fold_indices, half_outputs)
    return accumulators


def _sum_leaf_values(batch: ValidationBatch, request: EvaluationRequest, group_indices: range) -> tuple[Array, Array]:
    """Return the sums of leaf values [n_groups, n_stages, n_rows, n_raw_outputs], and the numbers of trees in them.

    The tree counts are [n_stages, n_rows] out of bag, and otherwise [n_stages, 1].
    """
    selector = batch.out_of_bag
    n_trees = len(request.bootstrap_keys)
    n_rows = len(batch.targets)
    n_stages = request.n_stages
    stage_ends = [stage * n_trees // n_stages for stage in range(1, n_stages + 1)]
    sums = np.zeros((len(group_indices), n_stages, n_rows, request.metadata.n_raw_outputs))
    tree_counts = np.zeros((n_stages, n_rows if selector else 1))
    rows = np.arange(n_rows)
    stage = 0
    for trees, view in request.metadata.iter_tree_views(batch.X_binned, range(n_trees)):
        # Out of bag, each tree has different rows. Otherwise, one call takes all the view's trees of a stage.
        starts = trees if selector else [trees.start, *(end for end in stage_ends if end in trees[1:])]
        for start, stop in pairwise([*starts, trees.stop]):
            if selector:
                rows = selector.select_out_of_bag_rows(request.bootstrap_keys[start])
            for group_index, group_sums in zip(group_indices, sums[:, stage], strict=True):
                for ensemble, tree_range in _merge_consecutive_trees(request.trees_by_group[group_index][start:stop]):
                    ensemble.accumulate_leaf_values(tree_range, view, rows, group_sums)
            if stop == stage_ends[stage]:
                tree_counts[stage] = selector.tree_counts if selector else stop
                stage += 1
                if stage < n_stages:
                    sums[:, stage] = sums[:, stage - 1]
    return sums, tree_counts


def _merge_consecutive_trees(trees: Sequence[TreeReference]) -> list[tuple[TreeEnsemble, range]]:
    """Replace each run of consecutive trees of one ensemble by a range."""
    runs: list[tuple[TreeEnsemble, range]] = []
    for ensemble, index in trees:
        if runs and runs[-1][0] is ensemble and runs[-1][1].stop == index:
            runs[-1] = (ensemble, range(runs[-1][1].start, index + 1))
        else:
            runs.append((ensemble, range(index, index + 1)))
    return runs


def _compute_outputs(sums: Array, tree_counts: Array, batch: ValidationBatch, metadata: TreeMetadata) -> Array:
    if batch.out_of_bag:
        return batch.out_of_bag.compute_predictions(sums, tree_counts)
    return metadata.convert_raw_predictions(sums, tree_counts[0])


def _iter_half_outputs(
    stage_sums: Array, stage_tree_counts: Array, full_outputs: Array, batch: ValidationBatch, metadata: TreeMetadata
) -> Iterator[Array]:
    """Yield the predictions of each half ensemble. `stage_sums` is overwritten with the sums by quarter."""
    tree_counts = np.diff(stage_tree_counts, axis=0, prepend=0)
    for stage in reversed(range(1, N_QUARTERS)):
        stage_sums[stage] -= stage_sums[stage - 1]
    for first, second in HALF_ENSEMBLE_QUARTERS:
        half_tree_counts = tree_counts[first] + tree_counts[second]
        outputs = _compute_outputs(stage_sums[first] + stage_sums[second], half_tree_counts, batch, metadata)
        if batch.out_of_bag:  # a row that is in bag for all trees of the half gets the whole ensemble's prediction
            outputs = np.where(np.isnan(outputs), full_outputs, outputs)
        yield outputs
