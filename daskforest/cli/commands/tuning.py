"""The tune command.

A *grid axis* is one `--grid NAME=VALUES`. A *candidate row* is an element of `SearchResults.to_rows()`: the parameters,
score and rank of one candidate.
"""

import json
import logging
import time
from contextlib import suppress
from dataclasses import asdict
from typing import Any

import pyarrow as pa

from daskforest.api.pipeline import open_pipeline
from daskforest.cli.commands.training import log_table
from daskforest.cli.console import print_fields, print_json, print_table
from daskforest.cli.options import InputFormatOptions, LearnerOptions, TableOptions, TuneOptions
from daskforest.cli.output import STANDARD_OUTPUT, check_output_path, check_table_extension, write_small_table
from daskforest.cli.settings import Execution, build_file_options, open_cli_runner, parse_value
from daskforest.cli.training_config import build_column_request, parse_task, parse_training_config
from daskforest.core.errors import ParameterError
from daskforest.core.params import validate_parameter
from daskforest.core.paths import Location, resolve_location
from daskforest.ingestion.training_data import TrainingData
from daskforest.readers.file_options import FileOptions
from daskforest.readers.files import find_files
from daskforest.readers.source_factory import Inputs
from daskforest.search.grid import SearchGrid, get_searchable_learner
from daskforest.search.metrics import check_scoring
from daskforest.search.results import SearchResults, format_parameter_value
from daskforest.search.tuning import DEFAULT_TOLERANCE, SearchConfig, run_search
from daskforest.store.container import check_replaceable, read_content_type

logger = logging.getLogger(__name__)

CandidateRow = dict[str, Any]

_MAX_PRINTED_CANDIDATES = 10
# The columns of --results that follow the parameters, with their Arrow types.
_RESULT_COLUMN_TYPES = {
    "rank": "int64",
    "score": "double",
    "dropped_at": "int64",
    "drop_reason": "string",
    "last_score": "double",
}


def run_tune(
    data_paths: list[str],
    model_path: str | None,
    results_path: str | None,
    table_options: TableOptions,
    learner_options: LearnerOptions,
    tune_options: TuneOptions,
    format_options: InputFormatOptions,
    execution: Execution,
    *,
    as_json: bool = False,
) -> dict[str, Any]:
    """Search, and return a summary of the best candidate. With `model_path`, refit that candidate and save it."""
    start_time = time.monotonic()
    config = parse_search_config(
        table_options, learner_options, tune_options, format_options, refit=model_path is not None
    )
    input_files = list(find_files(tune_options.validation_data)) if tune_options.validation_data else []
    is_store = any(map(read_content_type, data_paths))
    if not is_store:
        input_files += find_files(data_paths)
    if model_path is not None:
        check_replaceable(model_path, "model")
    if results_path is not None:
        _check_results_path(results_path, model_path, input_files)
    if is_store and tune_options.validation_data:  # the format options are then for the validation data only
        inputs = Inputs(data_paths, options=FileOptions())
    else:
        inputs = Inputs(data_paths, options=build_file_options(format_options))
    task = parse_task(table_options)

    def log_data(data: TrainingData) -> None:
        log_table(data.schema, data.n_rows, task)

    with open_cli_runner(execution) as runner, open_pipeline(runner, model_path) as pipeline:
        request = build_column_request(data_paths, table_options)
        results = run_search(pipeline, config, inputs, request, task, learner_options.seed, log_data).results
        rows = results.to_rows()
        if results_path is not None:
            _write_candidates(results_path, rows)
        outcome = "Done" if model_path is None else f"Saved the best model to {model_path}"
        logger.info("%s after %.1f s", outcome, time.monotonic() - start_time)

    summary = _summarize_search(results, rows)
    if as_json:
        print_json(summary | {"results": rows})
    else:
        _print_best_candidates(summary, rows)
    return summary


def parse_search_config(
    table_options: TableOptions,
    learner_options: LearnerOptions,
    tune_options: TuneOptions,
    format_options: InputFormatOptions,
    *,
    refit: bool,
) -> SearchConfig:
    """Convert the options. Raise ParameterError for whatever can be rejected without reading data."""
    config = parse_training_config(table_options, learner_options)
    learner = get_searchable_learner(config.learner)
    binning_values = {name: value for name, value in asdict(config.binning).items() if value is not None}
    fixed_values = {**config.values, **binning_values}
    axes: dict[str, list[Any]] = {}
    for name, values in map(_parse_grid_axis, tune_options.grid or ()):
        if name in axes or name in fixed_values:
            raise ParameterError(f"{name} is given twice; list all its values in one --grid")
        axes[name] = values
    if tune_options.validation_weight and not tune_options.validation_data:
        raise ParameterError("--validation-weight requires --validation-data")
    grid = SearchGrid(axes or None, fixed_values, learner.name)
    check_scoring(tune_options.scoring, config.task)

    # Creating the candidates validates their parameters. The task and the column count are not known yet.
    first_values = fixed_values | {name: values[0] for name, values in axes.items()}
    grid.create_candidates(config.task or learner.infer_task(first_values), 1, learner_options.seed)

    validation_data = None
    if tune_options.validation_data:
        validation_data = Inputs(tune_options.validation_data, options=build_file_options(format_options))
    return SearchConfig(
        grid,
        tune_options.scoring,
        tune_options.validation and parse_value(tune_options.validation),
        validation_data,
        tune_options.validation_weight,
        DEFAULT_TOLERANCE if tune_options.tolerance is None else tune_options.tolerance,
        tune_options.prune,
        refit,
        loads_model=False,
    )


def _parse_grid_axis(axis: str) -> tuple[str, list[Any]]:
    """Parse NAME=A,B or NAME=[A, B]. Values that contain commas need the second form, as valid JSON."""
    name, separator, text = map(str.strip, axis.partition("="))
    validate_parameter("--grid", axis, bool(separator and text), "NAME=VALUE,VALUE...")
    values: list[Any] = text.removeprefix("[").removesuffix("]").split(",")
    if text.startswith("["):
        with suppress(ValueError):
            values = json.loads(text)
    return name, [parse_value(value.strip()) if isinstance(value, str) else value for value in values]


def _check_results_path(results_path: str, model_path: str | None, input_files: list[Location]) -> None:
    is_file = results_path != STANDARD_OUTPUT
    validate_parameter("--results", results_path, is_file, "a file; --json prints every candidate")
    check_table_extension(results_path, "--results")
    check_output_path(results_path, input_files, "--results")
    if model_path is not None:
        location = resolve_location(results_path)
        is_outside_model = resolve_location(model_path) not in (location, *location.parents)
        validate_parameter("--results", results_path, is_outside_model, "apart from the model")


def _summarize_search(results: SearchResults, rows: list[CandidateRow]) -> dict[str, Any]:
    best_row = rows[results.best_index]
    metric_name = results.metric.name
    summary = {"best_params": best_row["params"], "scoring": metric_name}
    if results.positive_class is not None:
        summary["positive_class"] = results.positive_class
    summary[metric_name] = best_row["score"]
    summary["candidates"] = len(rows)
    summary["dropped"] = sum(row["dropped_at"] is not None for row in rows)
    return summary


def _print_best_candidates(summary: dict[str, Any], rows: list[CandidateRow]) -> None:
    best_params = summary["best_params"]
    settings = " ".join(f"{name}={format_parameter_value(value)}" for name, value in best_params.items())
    print_fields(summary | {"best_params": settings})
    ranked_rows = sorted((row for row in rows if row["score"] is not None), key=lambda row: row["rank"])
    table = [["rank", summary["scoring"], *best_params]]
    for row in ranked_rows[:_MAX_PRINTED_CANDIDATES]:
        table.append([str(row["rank"]), f"{row['score']:.6g}", *map(format_parameter_value, row["params"].values())])
    print_table(table)


def _write_candidates(results_path: str, rows: list[CandidateRow]) -> None:
    """Write the parameters as text, because one column can mix values such as sqrt, 4 and None."""
    columns = {}
    for name in rows[0]["params"]:
        columns[name] = pa.array([format_parameter_value(row["params"][name]) for row in rows])
    for name, arrow_type in _RESULT_COLUMN_TYPES.items():
        columns[name] = pa.array([row[name] for row in rows], arrow_type)
    write_small_table(results_path, pa.record_batch(columns), disable_escaping=False)
