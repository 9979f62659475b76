"""The explain command.

Permutation importance and partial dependence produce a summary and a small table, which are printed or written. SHAP
values have one row per input row, so they are streamed to a file.
"""

import logging
import math
from dataclasses import asdict
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from daskforest.cli.console import print_fields, print_json, print_table
from daskforest.cli.options import ExplainOptions, InputFormatOptions, TargetOptions
from daskforest.cli.output import STANDARD_OUTPUT, check_output_path, check_table_extension, write_small_table
from daskforest.cli.row_results import RowResults, check_output_memory, reserve_writer_memory, write_row_results
from daskforest.cli.saved_model import open_explainable_model, open_model_input, reject_cuda_option
from daskforest.cli.settings import Execution, build_file_options, check_positive_integer
from daskforest.core.dtypes import Array
from daskforest.core.errors import ParameterError
from daskforest.core.params import validate_parameter
from daskforest.explain.context import ExplanationContext
from daskforest.explain.dependence import DEFAULT_GRID_RESOLUTION, check_grid_resolution, compute_partial_dependence
from daskforest.explain.importance import PermutationOptions, compute_permutation_importance, require_unbiased_scores
from daskforest.explain.replacement import resolve_column_indices
from daskforest.explain.shap import ShapQuery
from daskforest.ingestion.read_planner import reserve_task_memory
from daskforest.metrics.labels import resolve_positive_index
from daskforest.model.tree_ensemble import TreeEnsemble
from daskforest.readers.files import find_files
from daskforest.readers.source_factory import Inputs
from daskforest.runtime.runner import Runner

logger = logging.getLogger(__name__)

# The fields of `ExplainOptions` and `TargetOptions` that each method accepts.
_OPTIONS_BY_METHOD = {
    "permutation": ("column", "rows", "scoring", "repeats", "seed", "oob", "target", "weight", "positive_class"),
    "dependence": ("column", "rows", "points", "weight"),
    "shap": ("keep", "positive_class"),
}
_MAX_PRINTED_COLUMNS = 14  # for partial dependence: the column, the grid value and 12 outputs
_JSON_CELL_BYTES = 400  # of one table cell, as a Python object and as text


class _ExplanationTable(NamedTuple):
    summary: dict[str, object]
    table: pa.RecordBatch


def check_explain_options(
    options: ExplainOptions, target_options: TargetOptions, output_path: str | None, *, as_json: bool = False
) -> None:
    """Raise ParameterError for whatever can be rejected without reading the model or the data."""
    method = options.method
    validate_parameter("--method", method, method in _OPTIONS_BY_METHOD, " or ".join(_OPTIONS_BY_METHOD))
    for name, value in (asdict(options) | asdict(target_options)).items():
        if value is not None and name not in ("method", *_OPTIONS_BY_METHOD[method]):
            raise ParameterError(f"--{name.replace('_', '-')} does not apply to --method {method}")
    check_positive_integer("--rows", options.rows)
    _build_permutation_options(options, target_options).validate(None)
    check_grid_resolution(_get_grid_resolution(options))
    if method == "shap" and (output_path is None or as_json):
        raise ParameterError("--method shap writes one row per input row; pass --output, and omit --json")
    validate_parameter("--output", output_path, output_path != STANDARD_OUTPUT or not as_json, "a file with --json")
    if output_path is not None:
        check_table_extension(output_path)


def run_explain(
    model_path: str,
    data_paths: list[str],
    output_path: str | None,
    options: ExplainOptions,
    target_options: TargetOptions,
    format_options: InputFormatOptions,
    execution: Execution,
    *,
    disable_escaping: bool,
    as_json: bool = False,
) -> None:
    """Compute the explanation. It is printed as text unless there is an `output_path` or `as_json` is set.

    With `disable_escaping` (--exact), CSV output keeps text that a spreadsheet would run as a formula unchanged.
    """
    check_explain_options(options, target_options, output_path, as_json=as_json)
    inputs = Inputs(data_paths, options=build_file_options(format_options))
    check_output_path(output_path or STANDARD_OUTPUT, find_files(data_paths))
    reject_cuda_option(execution, "explanations")
    with open_explainable_model(model_path, execution, "explanations") as (ensemble, runner):
        if options.method == "shap":
            assert output_path is not None
            positive_index = resolve_positive_index(ensemble.metadata, target_options.positive_class)
            _write_shap_values(
                ensemble, inputs, output_path, options.keep or [], disable_escaping, positive_index, runner
            )
            return
        compute_table = _compute_importance_table if options.method == "permutation" else _compute_dependence_table
        summary, table = compute_table(ensemble, data_paths, options, target_options, format_options, runner)
        if as_json:
            check_output_memory(_JSON_CELL_BYTES * len(table) * table.num_columns, runner, "printing JSON")
        if output_path is not None:
            summary_text = ", ".join(f"{name} {_format_cell(value)}" for name, value in summary.items())
            logger.info("Writing %s: %s", output_path, summary_text)
            reserve_writer_memory(table.num_columns, output_path, runner)  # raises if the writer does not fit
            write_small_table(output_path, table, disable_escaping)
    if as_json:
        print_json(summary | {"results": table.to_pylist()})
    elif output_path is None:
        print_fields(summary)
        column_names = table.schema.names[:_MAX_PRINTED_COLUMNS]
        rows = [[_format_cell(row[name]) for name in column_names] for row in table.select(column_names).to_pylist()]
        print_table([column_names, *rows])


def _format_cell(value: object) -> str:
    if value is None:
        return "(missing)"
    return f"{value:.6g}" if isinstance(value, float) else str(value)


def _build_permutation_options(options: ExplainOptions, target_options: TargetOptions) -> PermutationOptions:
    defaults = PermutationOptions()
    return PermutationOptions(
        scoring=options.scoring,
        n_repeats=defaults.n_repeats if options.repeats is None else options.repeats,
        columns=options.column,
        max_rows=options.rows,
        seed=defaults.seed if options.seed is None else options.seed,
        positive_class=target_options.positive_class,
    )


def _get_grid_resolution(options: ExplainOptions) -> int:
    return DEFAULT_GRID_RESOLUTION if options.points is None else options.points


def _compute_importance_table(
    ensemble: TreeEnsemble,
    data_paths: list[str],
    options: ExplainOptions,
    target_options: TargetOptions,
    format_options: InputFormatOptions,
    runner: Runner,
) -> _ExplanationTable:
    """Return one row per column, in order of decreasing importance."""
    permutation_options = _build_permutation_options(options, target_options)
    permutation_options.validate(ensemble.metadata)
    with open_model_input(
        ensemble, data_paths, target_options, format_options, runner, uses_training_weights=True
    ) as source:
        context = ExplanationContext(ensemble, source, runner, options.oob)
        require_unbiased_scores(context)
        context.log_overlap()
        result = compute_permutation_importance(context, permutation_options)

    summary: dict[str, object] = {"rows": result.n_rows, "out_of_bag": result.is_out_of_bag, "scoring": result.scoring}
    if result.positive_class is not None:
        summary["positive_class"] = result.positive_class
    summary[result.scoring] = result.baseline_score
    ranking = np.argsort(-result.score_decreases.mean(axis=1), kind="stable")
    score_decreases = result.score_decreases[ranking]  # [n_columns, n_repeats]
    columns = {
        "column": [ensemble.metadata.schema.get_column_name(index) for index in result.columns[ranking]],
        "importance": score_decreases.mean(axis=1),
        "std": score_decreases.std(axis=1),
    }
    return _ExplanationTable(summary, pa.record_batch(columns))


def _compute_dependence_table(
    ensemble: TreeEnsemble,
    data_paths: list[str],
    options: ExplainOptions,
    target_options: TargetOptions,
    format_options: InputFormatOptions,
    runner: Runner,
) -> _ExplanationTable:
    """Return one row per column and grid value. The values are text, because they mix numbers and categories."""
    metadata = ensemble.metadata
    resolve_column_indices(metadata.schema, options.column or ())  # raises before the table is parsed
    with open_model_input(ensemble, data_paths, target_options, format_options, runner, has_target=False) as source:
        context = ExplanationContext(ensemble, source, runner)
        curves = compute_partial_dependence(context, options.column, _get_grid_resolution(options), options.rows)

    column_names = [metadata.schema.get_column_name(curve.column) for curve in curves for _ in curve.grid_values]
    grid_values = [_format_grid_value(value) for curve in curves for value in curve.grid_values.tolist()]
    averages = np.concatenate([np.empty((0, metadata.n_outputs)), *(curve.averages for curve in curves)])
    prefix = "prediction" if metadata.params.is_regression else "proba"
    output_names = [prefix] if metadata.has_scalar_output else [f"{prefix}_{name}" for name in metadata.output_names]
    table = pa.record_batch(
        [pa.array(column_names, pa.string()), pa.array(grid_values, pa.string()), *averages.T],
        ["column", "value", *output_names],
    )
    n_rows = min(options.rows or source.n_rows, source.n_rows)
    return _ExplanationTable({"rows": n_rows}, table)


def _format_grid_value(value: float | str | None) -> str | None:
    """Return None for a missing value."""
    if isinstance(value, float):
        return None if math.isnan(value) else f"{value:.12g}"
    return value


def _write_shap_values(
    ensemble: TreeEnsemble,
    inputs: Inputs,
    output_path: str,
    kept_columns: list[str],
    disable_escaping: bool,
    positive_index: int | None,
    runner: Runner,
) -> None:
    """Write a base value and one SHAP value per input column, for each output of the model.

    With two classes, only the positive class is written: the SHAP values of the other class are their negatives.
    """
    metadata = ensemble.metadata
    n_columns = metadata.schema.n_columns
    query = ShapQuery(ensemble)
    written_outputs = slice(None)
    is_negated = False
    if positive_index is not None:
        logger.info("SHAP values are for the positive class %r", metadata.classes.tolist()[positive_index])
        if metadata.params.is_additive:  # the only raw output is the log-odds of the second class
            is_negated = positive_index == 0
        else:
            written_outputs = slice(positive_index, positive_index + 1)
    base_values = ensemble.expected_value[written_outputs]
    if is_negated:
        base_values = -base_values
    suffixes = [""] if len(base_values) == 1 else [f"_{name}" for name in metadata.output_names]

    # Both calls raise ResourceError if the budget is too small. They precede the allocation of the column names.
    runner = reserve_writer_memory(n_columns * len(suffixes), output_path, runner)
    reserve_task_memory(query.estimate_task_bytes(ensemble), runner.resources, "explaining")
    prefixes = ["base", *(f"shap_{metadata.schema.get_column_name(index)}" for index in range(n_columns))]
    column_names = [prefix + suffix for prefix in prefixes for suffix in suffixes]

    def to_columns(batch_values: Array) -> list[Array]:
        n_rows = len(batch_values)
        shap_values = batch_values.reshape(n_rows, n_columns, metadata.n_raw_outputs)[..., written_outputs]
        if is_negated:
            shap_values = -shap_values
        shap_columns = np.ascontiguousarray(shap_values.transpose(1, 2, 0)).reshape(n_columns * len(suffixes), -1)
        return [*(np.full(n_rows, base_value) for base_value in base_values), *shap_columns]

    results = RowResults(query, column_names, to_columns)
    n_rows = write_row_results(
        ensemble, results, inputs, output_path, runner, kept_columns=kept_columns, disable_escaping=disable_escaping
    )
    logger.info("Wrote %s rows to %s", f"{n_rows:,}", output_path)
