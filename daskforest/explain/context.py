"""Run computations that aggregate a model's predictions over a table.

An `ExplanationContext` pairs a model with a table. Its constructor makes a first pass, which samples the table, counts
its labels and detects whether it is the training data. `run_task` then makes one pass for each `ExplanationTask`. A
pass divides the table into row ranges, one per Dask task, and each of those into *tiles*: batches of `EncodedRows`
that are small enough for one thread's memory budget.
"""

import logging
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from daskforest.core.arithmetic import divide_rounding_up
from daskforest.core.dtypes import Array
from daskforest.core.errors import DataError
from daskforest.core.params import is_integer_value, validate_parameter
from daskforest.engine.overlap import OverlapCounter, TrainingOverlap, hash_features, hash_rows
from daskforest.engine.predict import broadcast_model
from daskforest.engine.weighting import is_out_of_bag_biased
from daskforest.explain.bootstrap import BootstrapReplay, compute_model_checksums
from daskforest.explain.rows import EncodedRows, get_indices_in_range, iter_tiles, read_encoded_rows
from daskforest.ingestion import read_planner
from daskforest.ingestion.profiling import sample_row_indices
from daskforest.metrics.labels import check_labels, count_labels
from daskforest.model.stored_ensemble import STREAMING_OVERHEAD_BYTES, StoredTreeEnsemble
from daskforest.model.tree_ensemble import TreeEnsemble
from daskforest.readers.source import Source
from daskforest.readers.table import RowRange
from daskforest.readers.tasks import create_row_range_tasks
from daskforest.runtime.resources import Resources, count_row_ranges, plan_within_budget
from daskforest.runtime.runner import Runner
from daskforest.runtime.tasks import TaskSpec, create_task

logger = logging.getLogger(__name__)

_TARGET_SAMPLE_VALUES = 2**20  # rows times columns
_MIN_SAMPLE_ROWS = 2**9
_MAX_SAMPLE_ROWS = 2**15
_MAX_DRAWN_ROWS = 2**20  # including rows of weight 0, which are then dropped from the sample
_SAMPLE_COPIES = 3  # the batches, their concatenation, and the copy that is sent to a worker
_SAMPLE_VALUE_BYTES = 10  # a float64 and a bin index
_SAMPLE_ROW_BYTES = 32  # the target, the weight and the row index
_PROFILING_ROW_BYTES = 64  # hashes, sampling rates and sample counts

_MAX_TILE_ROWS = 2**13  # these two limits apply only to a model in memory
_MAX_TILE_BYTES = 2**26
_TILE_TREE_BYTES = 2  # per row and tree: the tree mask, and a copy while it is built
_TILE_VALUE_BYTES = 2 * _SAMPLE_VALUE_BYTES  # a tile is copied when its batches are concatenated
_TILE_ROW_BYTES = 2 * _SAMPLE_ROW_BYTES

_MIN_TASK_ROWS = 2**7
_MAX_TASK_ROWS = 2**18


class ExplainedModel(NamedTuple):
    """A model, and the rule for which of its trees predict each row."""

    model: TreeEnsemble
    bootstrap_replay: BootstrapReplay | None  # if set, a tree predicts only its out-of-bag rows

    def compute_tree_mask(self, rows: EncodedRows) -> Array:
        """Return bool[n_trees, n_rows]: whether the tree predicts the row."""
        if self.bootstrap_replay is None:
            return np.ones((len(self.model), rows.n_rows), bool)
        return self.bootstrap_replay.compute_oob_mask(rows)


class ExplanationTask(NamedTuple):
    """The computation of one pass, and the memory that it needs.

    For each row range, a worker calls `function(explained_model, tiles, shared_argument)`.
    """

    name: str  # for the progress bar and for error messages
    function: Callable[[ExplainedModel, Iterator[EncodedRows], Any], object]
    shared_argument: object
    row_bytes: int  # per row of a tile
    task_bytes: int = 0  # per call of `function`
    result_bytes: int = 0  # per row of a row range, if the result grows with the rows


@dataclass
class _TableProfile:
    """The result of the first pass for some of the rows. Each sum is 0 until an array is added to it."""

    sample_batches: list[EncodedRows] = field(default_factory=list)
    overlap_counters: list[OverlapCounter] = field(default_factory=list)
    n_weighted_rows: int = 0  # the rows with a positive weight
    label_counts: Array | int = 0  # see `count_labels`
    checksums: Array | int = 0  # see `BootstrapReplay`, for these two
    oob_exclusion_rates: Array | int = 0

    def merge(self, other: "_TableProfile") -> None:
        self.sample_batches += other.sample_batches
        self.overlap_counters += other.overlap_counters
        self.n_weighted_rows += other.n_weighted_rows
        self.label_counts += other.label_counts
        self.checksums += other.checksums
        self.oob_exclusion_rates += other.oob_exclusion_rates


class ExplanationContext:
    """A model, the table on which it is explained, and the results of a first pass over that table."""

    sample: EncodedRows  # evenly spaced rows with a positive weight; all of them, if the table is small
    label_counts: Array  # see `count_labels`
    overlap: TrainingOverlap
    has_skewed_weights: bool  # the table is the training data, but its high-weight rows are almost never out of bag
    bootstrap_replay: BootstrapReplay | None  # set if rows are scored out of bag

    def __init__(self, model: TreeEnsemble, source: Source, runner: Runner, oob: bool | None = False) -> None:
        """Sample the table, check its labels, and compare it with the training data.

        If `oob` is None, rows are scored out of bag when they are the training data and that is possible. True raises
        DataError for any other table, and False skips the comparison.
        """
        metadata = model.metadata
        validate_parameter("oob", oob, oob is None or isinstance(oob, bool | np.bool_), "None, True or False")
        validate_parameter(
            "oob", oob, metadata.params.bootstrap or not oob, "False for a model without bootstrap sampling"
        )
        self.model = model
        self.source = source
        self.runner = runner if source.is_readable_by_workers else runner.local_runner
        self._broadcast_model = broadcast_model(model, self.runner)

        replay = None
        if oob is not False and source.n_rows == metadata.n_rows:
            replay = BootstrapReplay.from_model(model, source.has_weights)
        profile = self._profile_table(replay)
        self.sample = EncodedRows.concatenate(profile.sample_batches)
        self.label_counts = np.asarray(profile.label_counts)
        if source.has_target:
            check_labels(self.label_counts, metadata, source, self.runner)

        has_same_checksums = replay is not None and np.array_equal(profile.checksums, compute_model_checksums(model))
        if has_same_checksums:  # this also identifies the training data of a model without row hashes
            self.overlap = TrainingOverlap(True, 1.0)
        elif oob is False:
            self.overlap = TrainingOverlap(False, 0.0)
        else:
            overlap_counter = OverlapCounter(model, source.n_rows)
            overlap_counter.merge(profile.overlap_counters)
            self.overlap = overlap_counter.compute()

        has_oob_rows = has_same_checksums and metadata.params.bootstrap
        if oob and not has_oob_rows:
            raise DataError(
                f"out-of-bag scores require the {metadata.n_rows:,} training rows in their order, with their weights"
            )
        self.has_skewed_weights = has_oob_rows and is_out_of_bag_biased(np.asarray(profile.oob_exclusion_rates))
        self.bootstrap_replay = replay if has_oob_rows and not self.has_skewed_weights else None

    def format_warning(self) -> str | None:
        """Return why the scores on this table are optimistic, or None if they are out of bag or held out."""
        if self.bootstrap_replay is not None:
            return None
        if not self.overlap.is_training_data:
            return self.overlap.format_warning()
        params = self.model.metadata.params
        if self.has_skewed_weights:
            cause = "its high-weight rows are in almost every bootstrap sample"
        elif params.bootstrap:
            cause = "its bootstrap samples cannot be reproduced with these weights, so its rows are treated as held out"
        elif params.is_additive:
            cause = "boosting has no out-of-bag scores"
        else:
            cause = "every tree was trained on all of it"
        return f"This is the training data, and {cause}. The scores are optimistic; use a held-out table"

    def log_overlap(self) -> None:
        """Log that the scores are out of bag, or warn if they are optimistic."""
        warning = self.format_warning()
        if warning is not None:
            logger.warning(warning)
        elif self.bootstrap_replay is not None:
            logger.info("This is the training data, so each row is scored by the trees for which it is out of bag")

    def get_subsample(self, max_rows: int) -> EncodedRows:
        """Return at most `max_rows` evenly spaced rows of `sample`."""
        n_rows = min(max_rows, self.sample.n_rows)
        return self.sample.select_rows(sample_row_indices(self.sample.n_rows, n_rows))

    def run_task(self, task: ExplanationTask, max_rows: int | None, consume: Callable[[Any], object]) -> None:
        """Run `task` on the table, or on `max_rows` evenly spaced rows, and pass each result to `consume` in order.

        If `sample` has enough rows, the table is not read again.
        """
        is_valid = max_rows is None or is_integer_value(max_rows, 1)
        validate_parameter("max_rows", max_rows, is_valid, "None or a positive integer")
        n_rows = min(max_rows or self.source.n_rows, self.source.n_rows)
        if n_rows <= self.sample.n_rows:
            self._run_on_sample(task, n_rows, consume)
        elif n_rows < self.source.n_rows:
            self._run_on_source(task, self.bootstrap_replay, sample_row_indices(self.source.n_rows, n_rows), consume)
        else:
            self._run_on_source(task, self.bootstrap_replay, None, consume)

    def _profile_table(self, replay: BootstrapReplay | None) -> _TableProfile:
        """Reserve the sample's memory and make the first pass. Repeat it with more draws if most rows have weight 0."""
        source = self.source
        n_sample_rows = max(_TARGET_SAMPLE_VALUES // source.values_per_row, _MIN_SAMPLE_ROWS)
        n_sample_rows = min(n_sample_rows, _MAX_SAMPLE_ROWS, source.n_rows)
        row_bytes = _SAMPLE_VALUE_BYTES * source.values_per_row + _SAMPLE_ROW_BYTES
        self.runner = self.runner.reserve_memory(_SAMPLE_COPIES * n_sample_rows * row_bytes)

        profile = self._run_profiling_pass(n_sample_rows, replay)
        if 0 < 2 * profile.n_weighted_rows < source.n_rows:
            n_drawn_rows = n_sample_rows * source.n_rows // profile.n_weighted_rows
            profile = self._run_profiling_pass(min(n_drawn_rows, source.n_rows, _MAX_DRAWN_ROWS), replay)
        if not profile.sample_batches:
            raise DataError("the table has no rows, or too few rows with a positive sample weight")
        return profile

    def _run_profiling_pass(self, n_drawn_rows: int, replay: BootstrapReplay | None) -> _TableProfile:
        source = self.source
        sample_indices = sample_row_indices(source.n_rows, n_drawn_rows)
        task = ExplanationTask("Sampling", _profile_tiles, (sample_indices, source.n_rows), _PROFILING_ROW_BYTES)
        profile = _TableProfile()
        if source.has_target or source.has_weights:
            self._run_on_source(task, replay, None, profile.merge)
        else:  # there is nothing to count, so only the sampled rows are encoded
            self._run_on_source(task, replay, sample_indices, profile.merge)
            profile.n_weighted_rows = source.n_rows
        return profile

    def _run_on_sample(self, task: ExplanationTask, n_rows: int, consume: Callable[[Any], object]) -> None:
        rows = self.get_subsample(n_rows)
        tile_rows = self._plan_tile_rows(task)
        n_tasks = self._count_tasks(task, n_rows)
        offsets = [task_index * n_rows // n_tasks for task_index in range(n_tasks + 1)]
        dependencies = self._broadcast_inputs(task, self.bootstrap_replay)
        task_specs = [
            create_task(_explain_rows, *dependencies, rows=rows.select_rows(slice(start, stop)), tile_rows=tile_rows)
            for start, stop in pairwise(offsets)
        ]
        self._stream_results(task.name, task_specs, consume)

    def _run_on_source(
        self,
        task: ExplanationTask,
        replay: BootstrapReplay | None,
        selected_indices: Array | None,
        consume: Callable[[Any], object],
    ) -> None:
        source = self.source
        tile_rows = self._plan_tile_rows(task)
        batch_rows = read_planner.compute_batch_rows(source.values_per_row, self.runner.resources)
        n_tasks = self._count_tasks(task, source.n_rows)
        row_ranges = (
            source.split_row_ranges(n_tasks, max_rows=divide_rounding_up(source.n_rows, n_tasks))
            if source.n_rows
            else []
        )
        task_specs = create_row_range_tasks(
            _explain_row_range,
            source,
            row_ranges,
            self.runner,
            *self._broadcast_inputs(task, replay),
            self.runner.broadcast_value(selected_indices),
            batch_rows=batch_rows,
            tile_rows=tile_rows,
        )
        self._stream_results(task.name, task_specs, consume)

    def _broadcast_inputs(self, task: ExplanationTask, replay: BootstrapReplay | None) -> list[TaskSpec]:
        return [self._broadcast_model, self.runner.broadcast_value(replay), self.runner.broadcast_value(task)]

    def _stream_results(self, stage_name: str, task_specs: list[TaskSpec], consume: Callable[[Any], object]) -> None:
        stage = self.runner.start_stage(stage_name, len(task_specs))

        def consume_and_advance(result: object) -> None:
            consume(result)
            stage.advance(1)

        self.runner.stream_results(task_specs, consume_and_advance)

    def _count_tasks(self, task: ExplanationTask, n_rows: int) -> int:
        """Return the number of row ranges into which to divide `n_rows`."""
        resources = self.runner.resources
        if isinstance(self.model, StoredTreeEnsemble):  # each task reads the whole model at least once
            n_preferred_tasks = resources.n_total_threads
        else:
            n_preferred_tasks = count_row_ranges(resources.n_total_threads)
        max_task_rows = _MAX_TASK_ROWS
        if task.result_bytes:
            # The function assumes two thirds of the budget. Tiles take those, and results the remaining third.
            max_result_rows = read_planner.compute_prediction_task_rows(2 * task.result_bytes, False, 0, resources)
            max_task_rows = min(max_task_rows, max_result_rows)
        n_required_tasks = divide_rounding_up(n_rows, max_task_rows)
        return max(min(n_preferred_tasks, n_rows // _MIN_TASK_ROWS), n_required_tasks)

    def _plan_tile_rows(self, task: ExplanationTask) -> int:
        """Return the rows per tile that fit two thirds of a thread's budget. Raise ResourceError if no row fits."""
        source = self.source
        input_row_bytes = _TILE_VALUE_BYTES * source.values_per_row + _TILE_ROW_BYTES
        row_bytes = task.row_bytes + _TILE_TREE_BYTES * len(self.model) + input_row_bytes

        def try_plan(resources: Resources) -> int | None:
            thread_budget_bytes = resources.budget_bytes // resources.n_threads
            available_bytes = thread_budget_bytes * 2 // 3 - source.table.reader_bytes - task.task_bytes
            if isinstance(self.model, StoredTreeEnsemble):  # it is read once per tile, so the size has no other limit
                available_bytes -= STREAMING_OVERHEAD_BYTES
            else:
                available_bytes = min(available_bytes, max(_MAX_TILE_BYTES, row_bytes), _MAX_TILE_ROWS * row_bytes)
            return available_bytes // row_bytes if available_bytes >= row_bytes else None

        remedy = ", or use fewer columns, repeats or grid points"
        return plan_within_budget(try_plan, self.runner.resources, task.name.lower(), remedy)


def _profile_tiles(
    explained_model: ExplainedModel, tiles: Iterator[EncodedRows], shared_argument: tuple[Array, int]
) -> _TableProfile:
    """`shared_argument` holds the ascending indices of the rows to sample, and the table's row count."""
    model, replay = explained_model
    sample_indices, n_table_rows = shared_argument
    overlap_counter = OverlapCounter(model, n_table_rows)
    profile = _TableProfile(overlap_counters=[overlap_counter])
    for rows in tiles:
        tile_sample_indices = get_indices_in_range(sample_indices, rows.row_indices[0], rows.row_indices[-1] + 1)
        selection = np.flatnonzero(np.isin(rows.row_indices, tile_sample_indices))
        if len(selection):
            profile.sample_batches.append(rows.select_rows(selection))
        profile.n_weighted_rows += rows.n_rows
        profile.label_counts += count_labels(rows.targets, rows.weights, len(model.metadata.classes))
        if replay is not None:
            profile.checksums += replay.compute_row_checksums(model, rows)
            profile.oob_exclusion_rates += replay.compute_oob_exclusion_rates(rows)
        feature_hashes = hash_features(rows.X_binned, model.metadata.schema)
        overlap_counter.update(hash_rows(feature_hashes, rows.targets, None), rows.row_indices)
    return profile


def _explain_rows(
    model: TreeEnsemble, replay: BootstrapReplay | None, task: ExplanationTask, rows: EncodedRows, tile_rows: int
) -> object:
    return task.function(ExplainedModel(model, replay), iter_tiles([rows], tile_rows), task.shared_argument)


def _explain_row_range(
    source: Source,
    model: TreeEnsemble,
    replay: BootstrapReplay | None,
    task: ExplanationTask,
    selected_indices: Array | None,
    row_range: RowRange,
    batch_rows: int,
    tile_rows: int,
) -> object:
    batches = read_encoded_rows(source, model, row_range, batch_rows, selected_indices)
    return task.function(ExplainedModel(model, replay), iter_tiles(batches, tile_rows), task.shared_argument)
