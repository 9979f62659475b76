"""Run a parameter search: open the data, bin it, run the rounds, and refit the best candidate.

The table is binned once for each distinct `binning` and `categorical_features` in the grid, which is usually once.

`search.grid` defines candidates, groups, families and cohorts. A *round* grows more trees, scores the groups and
prunes some of them.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from daskforest.api.pipeline import TrainingPipeline, check_training_data
from daskforest.api.training import TrainingConfig, TrainingResult, finish_training, train_on_data
from daskforest.core.errors import DataError
from daskforest.core.params import BinningParams, TaskType, is_finite_number, validate_parameter
from daskforest.engine.context import TreeContext
from daskforest.engine.evaluate import supports_out_of_bag
from daskforest.engine.feature_transform import FeatureTransformFactory
from daskforest.engine.holdout import MIN_HOLDOUT_FRACTION, Holdout
from daskforest.engine.learner import TrainingContext
from daskforest.engine.plan import TreePlan
from daskforest.engine.scan import TableScan
from daskforest.ingestion.training_data import TrainingData
from daskforest.metrics.labels import choose_default_metric
from daskforest.metrics.registry import RankingMetric, get_metric
from daskforest.readers.selection import ColumnRequest
from daskforest.readers.source_factory import Inputs, open_source
from daskforest.runtime.gpu import reject_unsupported_on_gpu
from daskforest.runtime.runner import Runner
from daskforest.search.candidate_trainer import CandidateModel, CandidateTrainer, plan_candidate_training
from daskforest.search.evaluation import require_accumulator_bytes
from daskforest.search.grid import (
    CandidateGroup,
    SearchCandidate,
    SearchGrid,
    get_binning_key,
    group_candidates,
    split_into_cohorts,
    split_into_families,
)
from daskforest.search.metrics import check_scoring
from daskforest.search.results import SearchResults
from daskforest.search.round_scheduler import RoundScheduler
from daskforest.search.validation import ExternalTableValidation, TrainingTableValidation, ValidationSet
from daskforest.store.blocks import BinnedTable, InMemoryTable

DEFAULT_HOLDOUT_FRACTION = 0.2
DEFAULT_TOLERANCE = 0.002

_TREE_BUDGET_FRACTION = 0.2  # of the memory budget, for the candidates' trees


@dataclass(frozen=True)
class SearchConfig:
    """What to search and how to validate. docs/search.md describes the settings."""

    grid: SearchGrid
    scoring: str | None = None
    validation: float | str | None = None  # the fraction of rows to hold out, or "oob"
    validation_data: Inputs | None = None
    validation_weight: str | None = None  # a column of `validation_data`
    tolerance: float = DEFAULT_TOLERANCE
    prune: bool = True
    refit: bool = True
    out_of_bag: bool = False  # whether to score the refitted model out of bag
    loads_model: bool = True  # as in TrainingConfig

    def __post_init__(self) -> None:
        validation = self.validation
        if validation is not None:
            if isinstance(validation, str):
                is_valid = validation == "oob"
            else:
                max_fraction = 1 - MIN_HOLDOUT_FRACTION
                is_valid = is_finite_number(validation) and MIN_HOLDOUT_FRACTION <= validation <= max_fraction
            validate_parameter("validation", validation, is_valid, "oob, or a holdout fraction between 0 and 1")
            has_no_data = self.validation_data is None
            validate_parameter("validation", validation, has_no_data, "omitted when validation data is given")
        is_valid = is_finite_number(self.tolerance) and self.tolerance >= 0
        validate_parameter("tolerance", self.tolerance, is_valid, "a non-negative number")
        for name, value in (("prune", self.prune), ("refit", self.refit)):
            validate_parameter(name, value, isinstance(value, bool | np.bool_), "True or False")
        check_scoring(self.scoring, None)

    @property
    def holdout_fraction(self) -> float | None:
        """None if the search validates out of bag or on `validation_data`."""
        if self.validation == "oob" or self.validation_data is not None:
            return None
        return float(self.validation or DEFAULT_HOLDOUT_FRACTION)


class SearchOutput(NamedTuple):
    """The result of `run_search`."""

    results: SearchResults
    refit_result: TrainingResult | None = None  # None unless `refit` is set


def run_search(
    pipeline: TrainingPipeline,
    config: SearchConfig,
    inputs: Inputs,
    request: ColumnRequest,
    task: TaskType | None,
    seed: int,
    report_data: Callable[[TrainingData], object] | None = None,
) -> SearchOutput:
    """Score the candidates, and refit the best one. `report_data` is called once, when the table is profiled."""
    reject_unsupported_on_gpu(pipeline.runner.resources.gpu_bytes, "searches")
    binnings = {get_binning_key(binning): binning for binning in config.grid.list_table_binnings()}
    last_key = list(binnings)[-1]

    def open_data(binning: BinningParams) -> AbstractContextManager[TrainingData]:
        return pipeline.open_data(inputs, replace(request, categorical=binning.categorical_features), binning, task)

    results: SearchResults | None = None
    for key, binning in binnings.items():
        with open_data(binning) as data:
            if results is None:
                if report_data is not None:
                    report_data(data)
                results = _create_results(config, data, task or data.schema.target.infer_task(), seed, pipeline.runner)
            candidates = {
                index: candidate
                for index, candidate in enumerate(results.candidates)
                if get_binning_key(candidate.binning) == key
            }
            search = _TableSearch(pipeline, config, results, seed)
            with search.run_candidates(data, group_candidates(candidates)) as refit_best:
                if key == last_key and results.best_index in candidates:
                    return SearchOutput(results, refit_best() if config.refit else None)

    # The best candidate belongs to an earlier binning, whose table no longer exists.
    assert results is not None
    if not config.refit:
        return SearchOutput(results)
    best = results.candidates[results.best_index]
    pipeline.history.search_history = results.to_history()
    with open_data(binnings[get_binning_key(best.binning)]) as data:
        return SearchOutput(results, train_on_data(pipeline, data, _create_refit_config(config, best)))


def _create_refit_config(config: SearchConfig, candidate: SearchCandidate) -> TrainingConfig:
    return TrainingConfig(
        learner=candidate.learner_params.learner,
        values=candidate.learner_values,
        task=candidate.learner_params.task,
        binning=candidate.binning,
        seed=candidate.seed,
        out_of_bag=config.out_of_bag,
        loads_model=config.loads_model,
    )


def _create_results(
    config: SearchConfig, data: TrainingData, task: TaskType, seed: int, runner: Runner
) -> SearchResults:
    """Create the candidates, and check everything that can be checked before the table is binned."""
    if data.n_rows == 1 and config.validation_data is None:
        raise DataError("the table has 1 sample, which leaves none to validate on")
    check_scoring(config.scoring, task)
    learner = config.grid.learner
    candidates = config.grid.create_candidates(task, data.schema.n_columns, seed)
    check_training_data(learner, data, candidates[0].learner_params, runner)
    if config.validation == "oob":
        expected = f"a holdout fraction, as {learner.name} does not use bootstrap sampling"
        validate_parameter("validation", "oob", learner.capabilities.out_of_bag, expected)
        has_bootstrap = all(candidate.learner_params.bootstrap for candidate in candidates)
        validate_parameter("bootstrap", False, has_bootstrap, "True to validate out of bag")
    return SearchResults(candidates)


def _create_scan(table: BinnedTable, context: TreeContext, runner: Runner) -> TableScan:
    return TableScan(table, context, runner.local_runner if isinstance(table, InMemoryTable) else runner)


def _check_out_of_bag_weights(table: BinnedTable, groups: list[CandidateGroup], runner: Runner) -> None:
    """Raise DataError if a candidate's weights put some rows in almost every bootstrap sample.

    Those rows get a constant prediction, which would inflate an area under a curve.
    """
    for cohort in split_into_cohorts(groups):
        candidate = cohort[0].first_candidate
        params = candidate.learner_params
        scan = _create_scan(table, TreeContext(table.schema, table.n_rows, params, candidate.seed), runner)
        if not supports_out_of_bag(scan, max(group.max_pending_size for group in cohort)):
            raise DataError(
                f"cannot validate out of bag: with class_weight={params.class_weight!r} and these sample weights, "
                "high-weight rows are in almost every bootstrap sample; set validation to a fraction such as 0.2"
            )


class _TableSearch:
    """The part of a search that uses one binned table."""

    def __init__(self, pipeline: TrainingPipeline, config: SearchConfig, results: SearchResults, seed: int) -> None:
        self._pipeline = pipeline
        self._config = config
        self._results = results
        self._seed = seed
        self._tree_budget_bytes = int(_TREE_BUDGET_FRACTION * pipeline.runner.resources.budget_bytes)
        n_tree_copies = 2 if pipeline.runner.client else 1  # sending trees to the workers copies them
        self._runner = pipeline.runner.reserve_memory(n_tree_copies * self._tree_budget_bytes)

    @contextmanager
    def run_candidates(
        self, data: TrainingData, groups: list[CandidateGroup]
    ) -> Iterator[Callable[[], TrainingResult]]:
        """Bin `data` and run the rounds. While the table exists, yield a function that refits the best candidate.

        That function may be called only if the best candidate is in `groups`.
        """
        plan = self._plan_training(data, groups)
        params = groups[0].first_candidate.learner_params
        with self._pipeline.open_binned_table(data, plan) as table:
            context = TreeContext(table.schema, table.n_rows, params, self._seed)
            with self._open_validation_set(table, context) as validation:
                # The plan counts at least two layouts of an in-memory table, and scoring needs only one.
                resident_table_bytes = plan.table_bytes // 2 if isinstance(table, InMemoryTable) else 0
                scoring_runner = self._runner.reserve_memory(resident_table_bytes)
                self._select_metric(table, groups, context, validation, scoring_runner)
                trainer = CandidateTrainer(
                    table,
                    FeatureTransformFactory(table, params, self._runner),
                    validation.holdout,
                    self._pipeline.get_result_cache(table),
                    self._tree_budget_bytes,
                    self._runner,
                )
                tolerance = self._config.tolerance if self._config.prune else None
                scheduler = RoundScheduler(table, trainer, validation, self._results, tolerance, scoring_runner)
                scheduler.run_rounds(groups)
                self._results.n_trees_grown += trainer.n_trees_grown
                self._pipeline.history.end_phase("searching")
                yield lambda: self._refit_best(table, trainer, scheduler)

    def _plan_training(self, data: TrainingData, groups: list[CandidateGroup]) -> TreePlan:
        """Plan for the deepest group of each family, since only those are grown."""
        models = []
        for family in split_into_families(groups):
            deepest = max(family, key=lambda group: (group.depth_limit, group.max_pending_size))
            params = replace(deepest.first_candidate.learner_params, n_estimators=deepest.max_pending_size)
            models.append(CandidateModel(params, deepest.first_candidate.binning.max_bins))
        n_trees = sum(model.params.n_estimators for model in models)
        return plan_candidate_training(data, models, n_trees, self._config.holdout_fraction is not None, self._runner)

    @contextmanager
    def _open_validation_set(self, table: BinnedTable, context: TreeContext) -> Iterator[ValidationSet]:
        inputs = self._config.validation_data
        if inputs is None:
            yield TrainingTableValidation(table, self._create_holdout(table, context))
            return
        target_names = table.schema.target.names if inputs.y is None else None
        request = ColumnRequest(target_names or (), self._config.validation_weight, schema=table.schema)
        with ExitStack() as stack:
            try:
                source = stack.enter_context(open_source(inputs, request, self._runner))
                validation = ExternalTableValidation(source, context.metadata, self._runner)
            except DataError as error:
                raise DataError(f"in the validation data: {error}") from error
            yield validation

    def _create_holdout(self, table: BinnedTable, context: TreeContext) -> Holdout | None:
        fraction = self._config.holdout_fraction
        if fraction is None:
            return None
        return Holdout(_create_scan(table, context, self._runner), fraction, self._seed, "raise validation, or use oob")

    def _select_metric(
        self,
        table: BinnedTable,
        groups: list[CandidateGroup],
        context: TreeContext,
        validation: ValidationSet,
        scoring_runner: Runner,
    ) -> None:
        """Set the metric of the results. If it cannot be computed, raise before any tree is grown."""
        if self._config.scoring:
            metric = get_metric(self._config.scoring)
        else:
            metric = choose_default_metric(context.metadata, validation.class_weights)
        self._results.select_metric(metric, context.metadata)
        if validation.is_out_of_bag and isinstance(metric, RankingMetric):
            _check_out_of_bag_weights(table, groups, self._runner)
        accumulator = self._results.create_accumulator(context.metadata, validation.max_weight)
        require_accumulator_bytes(accumulator, validation.n_rows, self._config.prune, scoring_runner.resources)

    def _refit_best(
        self, table: BinnedTable, candidate_trainer: CandidateTrainer, scheduler: RoundScheduler
    ) -> TrainingResult:
        """Train the best candidate on all rows. If the search has its trees, they are reused as a warm start."""
        pipeline = self._pipeline
        learner = self._config.grid.learner
        best = self._results.candidates[self._results.best_index]
        params = best.learner_params
        ensemble = scheduler.take_best_ensemble()
        transform = candidate_trainer.get_feature_transform(best, params)
        pipeline.history.search_history = self._results.to_history()
        runner = pipeline.runner.reserve_memory(0 if ensemble is None else ensemble.__sizeof__())
        plan = learner.create_plan(table, params, best.binning, runner, pipeline.keeps_model_in_memory)
        context = TrainingContext(table, params, best.seed, runner, best.binning, ensemble, pipeline.history)
        tree_context = TreeContext(transform.tree_schema, table.n_rows, params, best.seed)
        trainer = learner.trainer_type(context, plan, transform, tree_context)
        trainer.is_warm_start_on_same_rows = True
        return finish_training(pipeline, trainer, context, plan, _create_refit_config(self._config, best))
