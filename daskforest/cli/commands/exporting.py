"""The export command."""

import logging

from daskforest.cli.describe import format_tree_count
from daskforest.cli.output import STANDARD_OUTPUT, check_output_path
from daskforest.cli.saved_model import open_exportable_model
from daskforest.cli.settings import Execution
from daskforest.core.params import validate_parameter
from daskforest.export.formats import export_model, get_format_writer

logger = logging.getLogger(__name__)


def run_export(model_path: str, output_path: str, format_name: str | None, execution: Execution) -> None:
    """Convert a saved model. If `format_name` is None, the extension of `output_path` selects the format."""
    validate_parameter("--output", output_path, output_path != STANDARD_OUTPUT, "a file")
    get_format_writer(output_path, format_name)  # raises before the model is read
    check_output_path(output_path, ())
    with open_exportable_model(model_path, execution) as (ensemble, runner):
        export_model(ensemble, output_path, format_name, runner.local_resources)
        logger.info("Wrote %s to %s", format_tree_count(ensemble), output_path)
