"""The commands that read a training table: train, plan and ingest."""

import logging
import time

import typer

from daskforest.api.models import get_model_learner
from daskforest.api.training import TrainingObserver, plan_training, train_model
from daskforest.cli import describe
from daskforest.cli.console import Scores, print_fields, print_json, print_scores
from daskforest.cli.options import InputFormatOptions, LearnerOptions, TableOptions
from daskforest.cli.settings import Execution, build_file_options, open_cli_runner
from daskforest.cli.training_config import build_column_request, parse_settings, parse_task, parse_training_config
from daskforest.core.params import TaskType
from daskforest.core.schema import Schema
from daskforest.engine.plan import Plan
from daskforest.ingestion.binning import ingest_to_store
from daskforest.model.tree_ensemble import TreeEnsemble
from daskforest.readers.source_factory import Inputs
from daskforest.report.rules import format_rules
from daskforest.runtime.runner import Runner
from daskforest.store.container import check_replaceable

logger = logging.getLogger(__name__)


def run_train(
    data_paths: list[str],
    model_path: str,
    table_options: TableOptions,
    learner_options: LearnerOptions,
    format_options: InputFormatOptions,
    execution: Execution,
    *,
    out_of_bag: bool = False,
) -> Scores | None:
    """Train and save a model. With `out_of_bag`, print the out-of-bag scores and return them."""
    start_time = time.monotonic()
    check_replaceable(model_path, "model")
    config = parse_training_config(table_options, learner_options, out_of_bag)
    inputs = Inputs(data_paths, options=build_file_options(format_options))
    request = build_column_request(data_paths, table_options)
    with open_cli_runner(execution) as runner:
        observer = _LoggingObserver(config.task, runner, start_time)
        model, out_of_bag_result = train_model(inputs, request, config, runner, model_path, observer)
        scores = None if out_of_bag_result is None else out_of_bag_result.scores
        if scores is not None:
            print_scores(scores)
        model_description = "the model"
        if isinstance(model, TreeEnsemble):
            model_description = describe.format_tree_count(model)
            if get_model_learner(model).capabilities.rules:
                typer.echo("\n".join(format_rules(model)))
        logger.info("Saved %s to %s after %.1f s", model_description, model_path, time.monotonic() - start_time)
    return scores


def run_plan(
    data_paths: list[str],
    table_options: TableOptions,
    learner_options: LearnerOptions,
    format_options: InputFormatOptions,
    execution: Execution,
    *,
    as_json: bool,
) -> None:
    """Profile the table, and print the plan that `run_train` would follow."""
    config = parse_training_config(table_options, learner_options)
    inputs = Inputs(data_paths, options=build_file_options(format_options))
    request = build_column_request(data_paths, table_options)
    with open_cli_runner(execution) as runner:
        plan = plan_training(inputs, request, config, runner, _LoggingObserver(config.task, runner, time.monotonic()))
        fields = plan.summarize(runner.resources, include_unused=as_json)
        overview = {"strategy": plan.describe_strategy(), "runs on": describe.describe_workers(runner)}
    if as_json:
        print_json(fields)
    else:
        print_fields(overview | describe.format_fields_for_display(fields))


def run_ingest(
    data_paths: list[str],
    store_path: str,
    table_options: TableOptions,
    format_options: InputFormatOptions,
    execution: Execution,
    *,
    keep_raw: bool,
) -> None:
    """Bin the table into a store. With `keep_raw`, the store also holds the raw numeric values."""
    task = parse_task(table_options)
    binning, _ = parse_settings(table_options)
    request = build_column_request(data_paths, table_options)
    inputs = Inputs(data_paths, options=build_file_options(format_options))
    with open_cli_runner(execution) as runner:
        store = ingest_to_store(inputs, store_path, request, binning, task, runner, keep_raw)
        log_table(store.schema, store.n_rows, task)
        logger.info("Saved the store to %s", store_path)


def log_table(schema: Schema, n_rows: int, requested_task: TaskType | None) -> None:
    """Log the size, the task and the column types, so that the user can check what was inferred."""
    logger.info("Table: %s rows, %s features", f"{n_rows:,}", f"{schema.n_columns:,}")
    task_description = describe.describe_task(schema, requested_task or schema.target.infer_task())
    if requested_task is None:
        task_description += " (inferred; --task overrides)"
    logger.info("Task: %s", task_description)
    for title, line in describe.describe_columns(schema).items():
        logger.info("%s: %s", title.capitalize(), line)


class _LoggingObserver(TrainingObserver):
    def __init__(self, requested_task: TaskType | None, runner: Runner, start_time: float) -> None:
        self._requested_task = requested_task
        self._runner = runner
        self._start_time = start_time

    def report_data(self, schema: Schema, n_rows: int, task: TaskType) -> None:
        log_table(schema, n_rows, self._requested_task)

    def report_plan(self, plan: Plan) -> None:
        logger.info("Plan: %s, on %s", plan.describe_strategy(), describe.describe_workers(self._runner))

    def report_binned(self) -> None:
        logger.info("Binned after %.1f s", time.monotonic() - self._start_time)
