"""Select an export format, check that the model can be represented exactly, and write the file."""

from types import ModuleType

import numpy as np

from daskforest.core.errors import ParameterError
from daskforest.core.extras import import_extra
from daskforest.core.params import validate_parameter
from daskforest.core.paths import LocationLike, resolve_location
from daskforest.model.tree_ensemble import TreeEnsemble
from daskforest.runtime.resources import Resources
from daskforest.store.destinations import open_output_file

# The name of a format is also the name of its module in this package.
FORMAT_BY_SUFFIX = {".onnx": "onnx", ".tl": "treelite", ".treelite": "treelite", ".pmml": "pmml", ".xml": "pmml"}
_FORMAT_NAMES = sorted(set(FORMAT_BY_SUFFIX.values()))


def get_format_writer(path: LocationLike, format_name: str | None) -> ModuleType:
    """Import the module that writes `format_name` or, if that is None, the format of the extension of `path`.

    The module has a function `write_model(model, file, resources)`. Raise ParameterError if the format is unknown, or
    if its library is not installed.
    """
    suffix = resolve_location(path, follow_symlinks=False).suffix.lower()
    module_name = FORMAT_BY_SUFFIX.get(suffix) if format_name is None else str(format_name).lower()
    expected = " or ".join(_FORMAT_NAMES)
    if module_name is None:
        raise ParameterError(f"{path} does not end in {', '.join(FORMAT_BY_SUFFIX)}; specify its format: {expected}")
    validate_parameter("format", format_name, module_name in _FORMAT_NAMES, expected)
    return import_extra(f"daskforest.export.{module_name}", "export", f"exporting to {module_name}")


def export_model(model: TreeEnsemble, path: LocationLike, format_name: str | None, resources: Resources) -> None:
    """Write `model` to `path`. A file is replaced atomically, so after an error it is unchanged."""
    writer = get_format_writer(path, format_name)
    _check_exportable(model)
    with open_output_file(path) as file:
        writer.write_model(model, file, resources)


def _check_exportable(model: TreeEnsemble) -> None:
    """Raise ParameterError if `model` has splits that no format can evaluate exactly."""
    if model.metadata.params.has_rotations:
        raise ParameterError(
            "a rotation ensemble cannot be exported: its splits depend on the order of float32 additions, "
            "which ONNX, Treelite and PMML do not guarantee"
        )
    if model.metadata.oblique_splits:
        raise ParameterError(
            "a tree with oblique splits cannot be exported; use its rules, or train it with tree_type='univariate'"
        )
    schema = model.metadata.schema
    inexact_edge_indices = np.flatnonzero(schema.edge_residuals)  # edges that float64 cannot represent
    inexact_features = np.searchsorted(schema.edge_offsets, inexact_edge_indices, side="right") - 1
    inexact_columns = np.intersect1d(schema.feature_columns[inexact_features], model.used_columns)
    if len(inexact_columns):
        raise ParameterError(
            f"the model cannot be exported: it splits {schema.get_column_name(inexact_columns[0])!r} between integers "
            "beyond 2**53, and ONNX, Treelite and PMML compare float64 values; drop or rescale that column"
        )
