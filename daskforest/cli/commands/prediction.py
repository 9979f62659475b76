"""The predict command."""

import logging

from daskforest.cli.options import InputFormatOptions, PredictOptions
from daskforest.cli.output import check_output_path, check_table_extension
from daskforest.cli.row_results import RowResults, write_row_results
from daskforest.cli.saved_model import open_explainable_model, open_saved_model
from daskforest.cli.settings import Execution, build_file_options, parse_value
from daskforest.core.dtypes import Array
from daskforest.core.errors import ParameterError
from daskforest.engine.queries import OUTPUT_QUERY
from daskforest.model.base import Model
from daskforest.model.tree_ensemble import TreeEnsemble
from daskforest.readers.files import find_files
from daskforest.readers.source_factory import Inputs
from daskforest.runtime.runner import Runner

logger = logging.getLogger(__name__)


def run_predict(
    model_path: str,
    data_paths: list[str],
    output_path: str,
    options: PredictOptions,
    format_options: InputFormatOptions,
    execution: Execution,
) -> None:
    """Write the columns of --keep, the prediction, and then any probabilities or quantiles."""
    quantiles = parse_quantiles(options.quantiles)
    inputs = Inputs(data_paths, options=build_file_options(format_options))
    check_output_path(output_path, find_files(data_paths))
    check_table_extension(output_path)
    trusted_types = options.trust or ()

    def write_predictions(model: Model, results: RowResults, runner: Runner) -> None:
        kept_columns = options.keep or []
        n_rows = write_row_results(
            model, results, inputs, output_path, runner, kept_columns=kept_columns, disable_escaping=options.exact
        )
        logger.info("Wrote %s predictions to %s", f"{n_rows:,}", output_path)

    if quantiles:
        with open_explainable_model(model_path, execution, "quantiles", trusted_types) as (ensemble, runner):
            predictions = _create_prediction_results(ensemble, options.proba)
            write_predictions(ensemble, _add_quantiles(predictions, ensemble, quantiles), runner)
    else:
        with open_saved_model(model_path, execution, trusted_types) as (model, runner):
            write_predictions(model, _create_prediction_results(model, options.proba), runner)


def parse_quantiles(arguments: list[str] | None) -> list[float]:
    """Return the distinct quantiles, in order, from the comma-separated values of each --quantiles."""
    values = [parse_value(text.strip()) for argument in arguments or () for text in argument.split(",")]
    if not values:
        return []
    from daskforest.explain.quantiles import check_quantiles  # imported only with --quantiles

    return list(dict.fromkeys(check_quantiles(values, "--quantiles").tolist()))


def _create_prediction_results(model: Model, include_probabilities: bool) -> RowResults:
    if include_probabilities and model.metadata.params.is_regression:
        raise ParameterError("--proba requires a classifier, but this model is a regressor")
    column_names = [f"prediction{suffix}" for suffix in _list_target_suffixes(model)]
    if include_probabilities:
        column_names += [f"proba_{label}" for label in model.metadata.classes]

    def to_columns(outputs: Array) -> list[Array]:
        columns = list(model.decode_outputs(outputs).reshape(len(outputs), -1).T)
        if include_probabilities:
            columns.extend(outputs.T)
        return columns

    return RowResults(OUTPUT_QUERY, column_names, to_columns)


def _add_quantiles(predictions: RowResults, ensemble: TreeEnsemble, quantiles: list[float]) -> RowResults:
    from daskforest.explain.quantiles import PredictionAndQuantileQuery

    suffixes = _list_target_suffixes(ensemble)
    quantile_names = [f"quantile{suffix}_{quantile:.15g}" for suffix in suffixes for quantile in quantiles]

    def to_columns(values: Array) -> list[Array]:
        """`values` is [n_rows, n_targets, 1 + n_quantiles]: the prediction, and then its quantiles."""
        quantile_columns = values[..., 1:].reshape(len(values), -1).T
        return [*predictions.to_columns(values[..., 0]), *quantile_columns]

    query = PredictionAndQuantileQuery(ensemble, quantiles)
    return RowResults(query, predictions.column_names + quantile_names, to_columns)


def _list_target_suffixes(model: Model) -> list[str]:
    """Return the suffix of each target's column names. A single target has an empty one."""
    if model.metadata.schema.target.n_targets > 1:
        return [f"_{name}" for name in model.metadata.output_names]
    return [""]
