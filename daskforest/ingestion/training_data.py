"""Open the input of a fit as `TrainingData`: either a store that is already binned, or a profiled source."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from daskforest.core.errors import ParameterError
from daskforest.core.filesystem import get_file_signature
from daskforest.core.json_values import to_json_value
from daskforest.core.params import BinningParams, TaskType
from daskforest.core.schema import ColumnType, Schema, describe_target
from daskforest.core.version import VERSION
from daskforest.ingestion.binning import ProfiledSource, open_profiled_source
from daskforest.readers.file_options import FileOptions
from daskforest.readers.files import find_files, is_path_like
from daskforest.readers.selection import ColumnRequest, select_columns
from daskforest.readers.source_factory import Inputs
from daskforest.runtime.runner import Runner
from daskforest.store.binned import BinnedStore
from daskforest.store.container import compute_json_digest, read_content_type

TrainingData = ProfiledSource | BinnedStore


@contextmanager
def open_training_data(
    inputs: Inputs, request: ColumnRequest, binning: BinningParams, task_type: TaskType | None, runner: Runner
) -> Iterator[TrainingData]:
    """Yield the store that `inputs.X` refers to, or else the profiled inputs.

    For a warm start, `request.schema` is the schema of the previous fit, whose bins a profiled source extends.
    """
    store = _try_open_store(inputs.X)
    if store is not None:
        _check_store_inputs(store.schema, inputs, request)
        _check_store_binning(store.schema, request, binning)
        yield store
        return
    with open_profiled_source(inputs, request, binning, task_type, runner) as source:
        if request.schema is not None:
            source.extend_previous_bins(request.schema)
        yield source


def compute_input_digest(
    inputs: Inputs, request: ColumnRequest, binning: BinningParams, task_type: TaskType | None
) -> str | None:
    """Return a digest that changes whenever the binned table would, without reading any rows.

    Return None if the table depends on data in memory, or on the schema of a previous fit.
    """
    store = _try_open_store(inputs.X)
    if store is not None:
        return store.generation
    has_other_inputs = inputs.y is not None or inputs.sample_weight is not None or request.schema is not None
    if not is_path_like(inputs.X) or has_other_inputs:
        return None
    file_signatures = [(get_file_signature(path), str(root)) for path, root in find_files(inputs.X).items()]
    dependencies = [VERSION, file_signatures, vars(request), vars(inputs.options), vars(binning), task_type]
    return compute_json_digest(to_json_value(dependencies))


def _try_open_store(X: Any) -> BinnedStore | None:
    """Return the store if the user's `X` is one or is its path, and None for any other input."""
    if isinstance(X, BinnedStore):
        return X
    if not is_path_like(X):
        return None
    paths = list(X) if isinstance(X, list | tuple) else [X]
    store_paths = [path for path in paths if read_content_type(path)]
    if not store_paths:
        return None
    if len(paths) > 1:
        raise ParameterError(f"{store_paths[0]} is not a table file, and cannot be joined with other data")
    return BinnedStore(store_paths[0])


def _check_store_inputs(schema: Schema, inputs: Inputs, request: ColumnRequest) -> None:
    """Reject targets, weights and reader options that differ from those that the store was ingested with."""
    if inputs.y is not None or tuple(request.targets) not in ((), schema.target.names):
        raise ParameterError(f"the store already contains {describe_target(schema.target.names)}; omit y and --target")
    stored_weight_name = None if schema.weights is None else schema.weights.name
    if inputs.sample_weight is not None or request.weight not in (None, stored_weight_name):
        raise ParameterError(
            "the weights of a store cannot be changed; pass sample_weight or --weight to ingest instead"
        )
    if request.drop or inputs.options != FileOptions():
        raise ParameterError("a store is already read and binned; pass --drop and file options to ingest instead")


def _check_store_binning(schema: Schema, request: ColumnRequest, binning: BinningParams) -> None:
    """Reject binning parameters that would require ingesting the store again."""
    # A lower max_bins is accepted, because bins can be merged as blocks are read.
    if binning.max_bins is not None and binning.max_bins > schema.max_bins:
        raise ParameterError(
            f"the store was binned with max_bins={schema.max_bins!r}; ingest it again to use {binning.max_bins!r}"
        )
    if binning.binning not in (None, schema.binning):
        raise ParameterError(
            f"the store was binned with binning={schema.binning!r}; ingest it again to use {binning.binning!r}"
        )
    max_bins = binning.max_bins or schema.max_bins
    if request.schema is not None and max_bins != request.schema.max_bins:
        raise ParameterError(
            f"warm_start needs the bins of the earlier fit, which had max_bins={request.schema.max_bins}; "
            f"got max_bins={max_bins}"
        )
    categorical_request = ColumnRequest(categorical=binning.categorical_features)
    for column in select_columns(schema.column_names, schema.n_columns, categorical_request).categorical:
        if schema.column_types[column] != ColumnType.CATEGORY:
            raise ParameterError(
                f"the store holds {schema.get_column_name(column)!r} as numbers, but categorical_features includes "
                "it; ingest the table again with that column as a category"
            )
