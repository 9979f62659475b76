"""The report command."""

import logging

from daskforest.cli.options import InputFormatOptions, TargetOptions
from daskforest.cli.output import STANDARD_OUTPUT, check_output_path
from daskforest.cli.saved_model import open_explainable_model, open_model_input, reject_cuda_option
from daskforest.cli.settings import Execution
from daskforest.core.errors import ParameterError
from daskforest.core.params import validate_parameter
from daskforest.explain.context import ExplanationContext
from daskforest.metrics.labels import resolve_positive_index
from daskforest.readers.files import find_files
from daskforest.report import check_report_extension, import_report_writer

logger = logging.getLogger(__name__)


def check_report_options(
    data_paths: list[str], output_path: str, target_options: TargetOptions, format_options: InputFormatOptions
) -> None:
    """Raise if the options are invalid, or if the optional dependencies of the report are not installed."""
    has_table_options = target_options.target or target_options.weight or format_options != InputFormatOptions()
    if has_table_options and not data_paths:
        raise ParameterError("--target, --weight and the input format options need a table, but DATA is omitted")
    check_report_extension(output_path, "--output")
    import_report_writer()


def run_report(
    model_path: str,
    data_paths: list[str],
    output_path: str,
    target_options: TargetOptions,
    format_options: InputFormatOptions,
    execution: Execution,
) -> None:
    """Write the HTML report. If `data_paths` is empty, it describes the model only."""
    validate_parameter("--output", output_path, output_path != STANDARD_OUTPUT, "a file")
    check_report_options(data_paths, output_path, target_options, format_options)
    check_output_path(output_path, find_files(data_paths) if data_paths else ())
    reject_cuda_option(execution, "reports")
    write_report = import_report_writer()
    positive_class = target_options.positive_class
    with open_explainable_model(model_path, execution, "reports") as (ensemble, runner):
        resolve_positive_index(ensemble.metadata, positive_class)  # raises before the table is parsed
        if data_paths:
            with open_model_input(
                ensemble, data_paths, target_options, format_options, runner, uses_training_weights=True
            ) as source:
                write_report(ensemble, ExplanationContext(ensemble, source, runner, None), output_path, positive_class)
        else:
            write_report(ensemble, None, output_path, positive_class)
        logger.info("Wrote the report to %s", output_path)
