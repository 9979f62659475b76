"""Evaluates a `Query` for each row of a table.

The result is a lazy collection if the table is a Dask collection, and otherwise a NumPy array.
"""

import math
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
import pandas as pd

from daskforest.core.batch import Batch
from daskforest.core.dtypes import Array
from daskforest.core.paths import LocationLike
from daskforest.engine.predict import PredictionBatch, predict_source
from daskforest.engine.queries import Query
from daskforest.estimators.aliases import DaskCollection, Prediction, TableLike
from daskforest.model.base import Model
from daskforest.model.stored_ensemble import StoredTreeEnsemble
from daskforest.readers.dask_collections import is_dask_collection, merge_column_chunks
from daskforest.readers.selection import ColumnRequest, select_columns
from daskforest.readers.source_factory import Inputs, open_source
from daskforest.runtime.cluster import create_delayed_constant
from daskforest.runtime.dask_internals import get_dataframe_meta
from daskforest.runtime.gpu import is_cuda_device
from daskforest.runtime.runner import configure_device, create_local_runner

_MAX_DIRECT_ROWS = 32
_DIRECT_DTYPES = (np.dtype(np.float32), np.dtype(np.float64))

# The arguments of `map_blocks` that turn a two-dimensional block into a result with this many dimensions.
_AXIS_OPTIONS_BY_NDIM: dict[int, dict[str, int]] = {1: {"drop_axis": 1}, 2: {}, 3: {"new_axis": 2}}


class PredictionSettings(NamedTuple):
    """An estimator's execution parameters, not yet validated. The defaults are those of one Dask task."""

    device: str = "cpu"
    n_jobs: int | None = 1
    memory_limit: str | int | None = None
    work_dir: LocationLike | None = None


def dispatch_prediction(
    model: Model, X: TableLike, query: Query, settings: PredictionSettings, estimator_name: str
) -> Prediction:
    """Return the result of `query` for each row of `X`. `estimator_name` is for error messages."""
    if not is_cuda_device(settings.device) and _can_predict_directly(model, X, query):
        return query(model, model.encoder.encode(Batch(X, {}, {}, [], None, [])))
    request = ColumnRequest(schema=model.metadata.schema, model_name=estimator_name)
    if not is_dask_collection(X):
        return _predict_locally(model, X, request, query, settings)
    if hasattr(X, "numblocks"):
        return _predict_dask_array(model, X, request, query, settings.device)
    return _predict_dask_dataframe(model, X, request, query, settings.device)


def _can_predict_directly(model: Model, X: TableLike, query: Query) -> bool:
    """Return whether `X` is a small float array that the encoder accepts without conversion.

    For such an array, creating a reader and a plan would take longer than the prediction.
    """
    if type(X) is not np.ndarray or X.dtype not in _DIRECT_DTYPES or not X.flags.aligned:
        return False
    schema = model.metadata.schema
    if schema.categories or schema.na_numbers or X.shape[1:] != (schema.n_columns,):
        return False
    return 0 < len(X) <= _MAX_DIRECT_ROWS and not query.estimate_task_bytes(model)


def _predict_locally(
    model: Model, X: TableLike, request: ColumnRequest, query: Query, settings: PredictionSettings
) -> Array:
    """Predict on the threads of this process, even if a Dask Client is active."""
    runner = create_local_runner(settings.n_jobs, settings.memory_limit, settings.work_dir)
    runner = configure_device(runner, settings.device)
    empty_result = query.create_empty_result(model)
    n_written_rows = 0

    def write_batch(batch: PredictionBatch) -> None:
        nonlocal n_written_rows
        result[n_written_rows : n_written_rows + len(batch.outputs)] = batch.outputs
        n_written_rows += len(batch.outputs)

    with open_source(Inputs(X), request, runner) as source:
        result = np.empty((source.n_rows, *empty_result.shape[1:]), empty_result.dtype)
        predict_source(model, source, runner, write_batch, query)
    return result


def _predict_dask_array(
    model: Model, X: DaskCollection, request: ColumnRequest, query: Query, device: str
) -> DaskCollection:
    X = merge_column_chunks(X)
    n_columns = X.shape[-1] if X.ndim == 2 else 0
    select_columns(None, n_columns, request)  # raises for a wrong column count now, instead of in `compute`
    empty_result = query.create_empty_result(model)
    return X.map_blocks(
        _create_partition_function(request, query, device),
        _create_model_dependency(model),
        meta=empty_result,
        dtype=empty_result.dtype,
        chunks=(X.chunks[0], *((size,) for size in empty_result.shape[1:])),
        **_AXIS_OPTIONS_BY_NDIM[empty_result.ndim],
    )


def _predict_dask_dataframe(
    model: Model, X: DaskCollection, request: ColumnRequest, query: Query, device: str
) -> DaskCollection:
    empty_frame = get_dataframe_meta(X)
    # Predicting zero rows raises for a missing column now, instead of in `compute`.
    _predict_locally(model, empty_frame, request, query, PredictionSettings())
    return X.map_partitions(
        _create_partition_function(request, query, device),
        _create_model_dependency(model),
        meta=_convert_to_pandas(model, query.create_empty_result(model), empty_frame.index, query),
        enforce_metadata=False,
    )


def _create_model_dependency(model: Model) -> DaskCollection:
    """Return the model as one key of the task graph, on which the task of every partition depends."""
    if isinstance(model, StoredTreeEnsemble):
        return create_delayed_constant(model.to_reference(), model.path)
    return create_delayed_constant(model)


def _create_partition_function(request: ColumnRequest, query: Query, device: str) -> partial[Array]:
    # The schema can be large, and the model already contains it, so it is not repeated in the task graph.
    return partial(_predict_partition, request=replace(request, schema=None), query=query, device=device)


def _predict_partition(
    X: Array | pd.DataFrame, model: Model, request: ColumnRequest, query: Query, device: str
) -> Array | pd.Series | pd.DataFrame:
    request = replace(request, schema=model.metadata.schema)
    result = _predict_locally(model, X, request, query, PredictionSettings(device))
    return _convert_to_pandas(model, result, X.index, query) if isinstance(X, pd.DataFrame) else result


def _convert_to_pandas(model: Model, result: Array, index: pd.Index, query: Query) -> pd.Series | pd.DataFrame:
    """Return a one-dimensional `result` as a Series, and any other as a DataFrame with its trailing axes flattened."""
    if result.ndim == 1:
        return pd.Series(result, index, name=query.series_name, dtype="str" if result.dtype == object else None)
    labels = query.get_output_labels(model)
    n_columns = math.prod(result.shape[1:])
    return pd.DataFrame(result.reshape(len(result), n_columns), index, labels and list(labels))
