"""Predict a whole table in bounded memory, and deliver the results in row order.

Each task reads one row range of the source, batch by batch. Work is measured in *traversals*: one row passing through
one tree.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from daskforest.core.arithmetic import divide_rounding_up
from daskforest.core.dtypes import Array
from daskforest.engine.queries import OUTPUT_QUERY, Query
from daskforest.ingestion import read_planner
from daskforest.model.base import Model
from daskforest.model.cuda import get_gpu_ensemble
from daskforest.model.stored_ensemble import StoredTreeEnsemble
from daskforest.readers.columns import is_text
from daskforest.readers.source import Source
from daskforest.readers.table import RowRange
from daskforest.readers.tasks import create_row_range_tasks
from daskforest.runtime.gpu import reject_unsupported_on_gpu
from daskforest.runtime.resources import Resources
from daskforest.runtime.runner import Runner
from daskforest.runtime.tasks import TaskSpec
from daskforest.store.blocks import concatenate_binned

_MIN_PARALLEL_TRAVERSALS = 50_000  # below this, starting threads costs more time than it saves
_MAX_TASK_TRAVERSALS = 2**30  # so that a slow query still reports progress
_MIN_TASK_ROWS = 2**8  # the lowest number of rows to which _MAX_TASK_TRAVERSALS can reduce a task

# Memory for each row.
_VALUE_BYTES = 8
_PASSTHROUGH_VALUE_BYTES = 32
_TARGET_AND_WEIGHT_BYTES = 32
_ENCODED_VALUE_BYTES = 2


class PredictionBatch(NamedTuple):
    """The query's result for consecutive rows, with the other columns that the source read for them."""

    outputs: Array
    targets: list[pa.Array]
    weights: Array | None
    passthrough_columns: list[pa.Array]


def broadcast_model(model: Model, runner: Runner) -> TaskSpec:
    """Return a dependency whose result is `model`. Workers read the trees of a stored model from its path."""
    if isinstance(model, StoredTreeEnsemble):
        runner.require_accessible_paths(model.path)
        return runner.broadcast_value(model.to_reference())
    return runner.scatter_result(lambda: model)


def predict_source(
    model: Model,
    source: Source,
    runner: Runner,
    consume: Callable[[PredictionBatch], object],
    query: Query = OUTPUT_QUERY,
) -> None:
    """Pass the query's results to `consume`, batch by batch. The results of only a few tasks are held at a time."""
    if runner.resources.gpu_bytes:
        reject_unsupported_on_gpu(source.table.n_entries is not None, "sparse tables")
        model = get_gpu_ensemble(model, runner.resources.gpu_bytes)
    if not source.is_readable_by_workers:
        runner = runner.local_runner
    resources = runner.resources
    if task_bytes := query.estimate_task_bytes(model):
        resources = read_planner.reserve_task_memory(task_bytes, resources, query.stage_name.lower())
    batch_rows = _compute_batch_rows(model, source, query, resources)

    n_traversals = source.n_rows * query.estimate_traversals_per_row(model)
    needs_workers = source.table.is_distributed or resources.gpu_bytes > runner.local_resources.gpu_bytes
    if n_traversals < _MIN_PARALLEL_TRAVERSALS and not needs_workers:
        if source.n_rows:
            for batch in _predict_row_range(source, model, (0, source.n_rows), batch_rows, query):
                consume(batch)
        return

    row_ranges = _plan_row_ranges(model, source, query, resources, batch_rows)
    model_task = broadcast_model(model, runner)
    stage = runner.start_stage(query.stage_name, source.n_rows)

    def consume_batches(batches: list[PredictionBatch]) -> None:
        for batch in batches:
            consume(batch)
            stage.advance(len(batch.outputs))

    tasks = create_row_range_tasks(
        _predict_row_range, source, row_ranges, runner, model_task, batch_rows=batch_rows, query=query
    )
    runner.stream_results(tasks, consume_batches)


def _estimate_passthrough_row_bytes(source: Source) -> int:
    row_bytes = _PASSTHROUGH_VALUE_BYTES * len(source.passthrough_names)
    if any(map(is_text, source.passthrough_types)):  # a text value can be as long as a whole row of the table
        row_bytes += source.table.row_bytes
    return row_bytes


def _compute_batch_rows(model: Model, source: Source, query: Query, resources: Resources) -> int:
    """Return the number of rows to read and predict at a time."""
    other_row_bytes = _estimate_passthrough_row_bytes(source) + model.metadata.transform_row_bytes
    values_per_row = source.values_per_row + query.count_values_per_row(model) + other_row_bytes // _VALUE_BYTES
    return max(read_planner.compute_batch_rows(values_per_row, resources), query.min_batch_rows)


def _plan_row_ranges(
    model: Model, source: Source, query: Query, resources: Resources, batch_rows: int
) -> list[RowRange]:
    """Return a row range for each task, such that the results fit in memory and all threads get equal work."""
    is_model_stored = isinstance(model, StoredTreeEnsemble)
    row_bytes = _VALUE_BYTES * query.count_values_per_row(model) + _TARGET_AND_WEIGHT_BYTES
    row_bytes += _estimate_passthrough_row_bytes(source)
    if is_model_stored:  # the task encodes all of its rows before it predicts any
        row_bytes += _ENCODED_VALUE_BYTES * source.values_per_row + model.metadata.transform_row_bytes
    reader_bytes = source.table.reader_bytes
    memory_limited_rows = read_planner.compute_prediction_task_rows(row_bytes, is_model_stored, reader_bytes, resources)
    time_limited_rows = max(_MAX_TASK_TRAVERSALS // query.estimate_traversals_per_row(model), _MIN_TASK_ROWS)
    task_rows = min(max(batch_rows, memory_limited_rows), time_limited_rows)
    tasks_per_thread = divide_rounding_up(source.n_rows, task_rows * resources.n_total_threads)
    return source.split_row_ranges(resources.n_total_threads * tasks_per_thread, max_rows=task_rows)


def _predict_row_range(
    source: Source, model: Model, row_range: RowRange, batch_rows: int, query: Query
) -> list[PredictionBatch]:
    # In these batches, `outputs` holds the encoded rows until the query's result replaces them.
    encoded_batches = (
        PredictionBatch(model.encoder.encode(batch), batch.targets, batch.weights, batch.passthrough_columns)
        for batch in source.read(row_range, batch_rows)
    )
    if not isinstance(model, StoredTreeEnsemble):
        return [batch._replace(outputs=query(model, batch.outputs)) for batch in encoded_batches]
    # Each call reads a stored model again, so all batches are predicted in one call.
    batches = list(encoded_batches)
    all_outputs = query(model, concatenate_binned([batch.outputs for batch in batches]))
    batch_stops = np.cumsum([batch.outputs.shape[0] for batch in batches])
    batch_outputs = np.split(all_outputs, batch_stops[:-1])
    return [batch._replace(outputs=outputs) for batch, outputs in zip(batches, batch_outputs, strict=True)]
