"""`train_model`, which the estimators, the command line and job files all call to train any learner."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from daskforest.api.pipeline import TrainingPipeline, open_pipeline
from daskforest.api.registry import get_learner
from daskforest.core.params import BinningParams, LearnerParams, TaskType
from daskforest.core.paths import LocationLike
from daskforest.core.schema import Schema
from daskforest.engine.evaluate import OutOfBagResult, score_out_of_bag
from daskforest.engine.learner import AnyLearner, Trainer, TrainingContext
from daskforest.engine.plan import Plan
from daskforest.engine.tree_learner import TreeTrainer
from daskforest.ingestion.training_data import TrainingData
from daskforest.model.base import Model
from daskforest.model.storage import load_if_fits
from daskforest.model.tree_ensemble import TreeEnsemble
from daskforest.readers.selection import ColumnRequest
from daskforest.readers.source_factory import Inputs
from daskforest.runtime.runner import Runner


@dataclass(frozen=True)
class TrainingConfig:
    """What to train. Where to run is the `Runner`'s concern, and does not affect the model."""

    learner: str
    values: Mapping[str, Any] = field(default_factory=dict)  # the learner's parameters that the user set
    task: TaskType | None = None  # None infers it from the target
    binning: BinningParams = field(default_factory=BinningParams)
    seed: int = 0
    is_seed_drawn: bool = False  # True if the user gave no seed, so that a resumed run keeps its first one
    warm_start_model: Model | None = None
    out_of_bag: bool = False  # whether to compute out-of-bag scores
    loads_model: bool = True  # whether to load trees that were streamed to a store, if they fit the memory limit


class TrainingResult(NamedTuple):
    model: Model
    out_of_bag: OutOfBagResult | None


class TrainingObserver:
    """Is notified as a run proceeds. The command line overrides these methods to log."""

    def report_data(self, schema: Schema, n_rows: int, task: TaskType) -> None:
        pass

    def report_plan(self, plan: Plan) -> None:
        pass

    def report_binned(self) -> None:
        pass


_SILENT_OBSERVER = TrainingObserver()


def check_config(config: TrainingConfig) -> LearnerParams:
    """Raise ParameterError for whatever can be rejected before any data is read.

    Return the parameters, whose task is only a guess if `config.task` is None.
    """
    learner = get_learner(config.learner)
    params: LearnerParams = learner.create_params(config.task or learner.infer_task(config.values), config.values)
    if config.out_of_bag:
        learner.require_capability(learner.capabilities.out_of_bag, "out-of-bag scores, which need bootstrap sampling")
    if config.warm_start_model is not None:
        learner.require_capability(learner.capabilities.warm_start, "warm_start")
    return params


def train_model(
    inputs: Inputs,
    request: ColumnRequest,
    config: TrainingConfig,
    runner: Runner,
    save_to: LocationLike | None = None,
    observer: TrainingObserver = _SILENT_OBSERVER,
) -> TrainingResult:
    """Train on the columns of `inputs` that `request` selects.

    With `save_to`, the model is saved there, and the same call resumes a run that was killed.
    """
    check_config(config)
    with open_pipeline(runner, save_to) as pipeline:
        if config.is_seed_drawn:
            config = replace(config, seed=pipeline.choose_seed(config.seed))
        with _open_data(pipeline, inputs, request, config) as data:
            return train_on_data(pipeline, data, config, observer)


def plan_training(
    inputs: Inputs,
    request: ColumnRequest,
    config: TrainingConfig,
    runner: Runner,
    observer: TrainingObserver = _SILENT_OBSERVER,
) -> Plan:
    """Return the plan that `train_model` would follow with `save_to`. It profiles the table, and writes nothing."""
    check_config(config)
    learner = get_learner(config.learner)
    with open_pipeline(runner) as pipeline, _open_data(pipeline, inputs, request, config) as data:
        params = _create_params(learner, data, config, observer)
        return pipeline.create_plan(learner, data, params, config.binning, keeps_model_in_memory=False)


def train_on_data(
    pipeline: TrainingPipeline,
    data: TrainingData,
    config: TrainingConfig,
    observer: TrainingObserver = _SILENT_OBSERVER,
) -> TrainingResult:
    """Plan, bin and train, for `data` that `pipeline` has opened."""
    learner = get_learner(config.learner)
    params = _create_params(learner, data, config, observer)
    plan = pipeline.create_plan(learner, data, params, config.binning, pipeline.keeps_model_in_memory)
    observer.report_plan(plan)
    is_binned_first = plan.storage_location is not None
    with pipeline.open_binned_table(data, plan) if is_binned_first else nullcontext(data) as table:
        if is_binned_first:
            observer.report_binned()
        context = TrainingContext(
            data=table,
            params=params,
            seed=config.seed,
            runner=pipeline.runner,
            binning=config.binning,
            warm_start_model=config.warm_start_model,
            history=pipeline.history,
            result_cache=pipeline.get_result_cache(),
        )
        return finish_training(pipeline, learner.create_trainer(context, plan), context, plan, config)


def finish_training(
    pipeline: TrainingPipeline, trainer: Trainer, context: TrainingContext[Any], plan: Plan, config: TrainingConfig
) -> TrainingResult:
    """Run `trainer`, and compute the out-of-bag scores while the binned table still exists."""
    model = pipeline.run_trainer(get_learner(config.learner), trainer, context, plan)
    if config.loads_model:
        model = load_if_fits(model, context.runner.local_resources.budget_bytes - plan.table_bytes)
    if not config.out_of_bag:
        return TrainingResult(model, None)
    assert isinstance(model, TreeEnsemble)
    assert isinstance(trainer, TreeTrainer)
    scored_model = load_if_fits(model, context.runner.resources.budget_bytes - plan.table_bytes)
    return TrainingResult(model, score_out_of_bag(scored_model, trainer))


@contextmanager
def _open_data(
    pipeline: TrainingPipeline, inputs: Inputs, request: ColumnRequest, config: TrainingConfig
) -> Iterator[TrainingData]:
    learner = get_learner(config.learner)
    if config.warm_start_model is not None:
        request = replace(request, schema=config.warm_start_model.metadata.schema)
    binning = learner.get_table_binning(config.binning)
    with pipeline.open_data(inputs, request, binning, config.task, learner.needs_raw_values(config.values)) as data:
        yield data


def _create_params(
    learner: AnyLearner, data: TrainingData, config: TrainingConfig, observer: TrainingObserver
) -> LearnerParams:
    task = config.task or data.schema.target.infer_task()
    observer.report_data(data.schema, data.n_rows, task)
    params: LearnerParams = learner.create_params(task, config.values)
    return params
