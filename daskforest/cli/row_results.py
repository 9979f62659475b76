"""Streaming one output row per input row, such as predictions or SHAP values, to a file within the memory limit."""

from collections import Counter
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from daskforest.cli.output import has_parquet_extension, open_table_writer
from daskforest.core.dtypes import Array
from daskforest.core.errors import ParameterError
from daskforest.engine.predict import PredictionBatch, predict_source
from daskforest.engine.queries import Query
from daskforest.model.base import Model
from daskforest.readers.selection import ColumnRequest
from daskforest.readers.source import Source
from daskforest.readers.source_factory import Inputs, open_source
from daskforest.runtime.memory import HeapTrimmer
from daskforest.runtime.resources import plan_within_budget
from daskforest.runtime.runner import Runner

# The memory that a writer holds per column.
_CSV_COLUMN_BYTES = 2**12
_PARQUET_COLUMN_BYTES = 2**15

# A Parquet row group has at least this size, in total and per column, unless it would exceed 1/5 of the budget.
_MIN_ROW_GROUP_BYTES = 2**23
_MIN_COLUMN_CHUNK_BYTES = 2**18
_ROW_GROUP_BUDGET_DIVISOR = 5
_ROW_GROUP_COPIES = 3  # reserved for buffering and encoding a row group
_HEAP_GROWTH_BUDGET_DIVISOR = 8  # freed memory may accumulate to 1/8 of the budget, or to one row group


class RowResults(NamedTuple):
    """What to compute for each row, and how to convert it to output columns."""

    query: Query[Any]
    column_names: list[str]
    to_columns: Callable[[Array], list[Array]]  # from the query's result for a batch, one array per column name


def check_output_memory(n_bytes: int, runner: Runner, operation: str) -> None:
    """Raise ResourceError, which names `operation`, if `n_bytes` exceeds half of this process's budget."""
    plan_within_budget(
        lambda resources: 2 * n_bytes <= resources.budget_bytes or None, runner.local_resources, operation
    )


def reserve_writer_memory(n_columns: int, output_path: str, runner: Runner) -> Runner:
    """Return `runner` without the memory that a writer holds for `n_columns`. Raise ResourceError if it is too much."""
    column_bytes = _PARQUET_COLUMN_BYTES if has_parquet_extension(output_path) else _CSV_COLUMN_BYTES
    writer_bytes = n_columns * column_bytes
    check_output_memory(writer_bytes, runner, f"writing {n_columns:,} columns")
    return runner.reserve_memory(writer_bytes)


def write_row_results(
    model: Model,
    results: RowResults,
    inputs: Inputs,
    output_path: str,
    runner: Runner,
    *,
    kept_columns: list[str],
    disable_escaping: bool,
) -> int:
    """Write the input's `kept_columns` followed by `results`, in the order of the input. Return the row count."""
    request = ColumnRequest(keep=kept_columns, schema=model.metadata.schema)
    with open_source(inputs, request, runner) as source:
        schema = _build_output_schema(model, results, source)
        column_names = schema.names
        budget_bytes = runner.local_resources.budget_bytes
        preferred_group_bytes = max(_MIN_ROW_GROUP_BYTES, len(column_names) * _MIN_COLUMN_CHUNK_BYTES)
        row_group_bytes = min(preferred_group_bytes, budget_bytes // _ROW_GROUP_BUDGET_DIVISOR)
        trim_heap = HeapTrimmer(max(row_group_bytes, budget_bytes // _HEAP_GROWTH_BUDGET_DIVISOR))
        with open_table_writer(output_path, schema, disable_escaping, row_group_bytes) as write_batch:

            def convert_batch(batch: PredictionBatch) -> pa.RecordBatch:
                columns = [*batch.passthrough_columns, *map(pa.array, results.to_columns(batch.outputs))]
                return pa.record_batch(columns, column_names).cast(schema)

            def consume_batch(batch: PredictionBatch) -> None:
                write_batch(convert_batch(batch))
                trim_heap()

            prediction_runner = runner.reserve_memory(_ROW_GROUP_COPIES * row_group_bytes)
            predict_source(model, source, prediction_runner, consume_batch, results.query)
        return source.n_rows


def _build_output_schema(model: Model, results: RowResults, source: Source) -> pa.Schema:
    """Infer the result types from one row of zeros, so that a table without rows has the same schema as any other."""
    column_names = [*source.passthrough_names, *results.column_names]
    [(most_frequent_name, count)] = Counter(column_names).most_common(1)
    if count > 1:
        is_kept_column = most_frequent_name in source.passthrough_names
        cause = "--keep" if is_kept_column else "the names of the model's columns and classes"
        raise ParameterError(f"{cause} would give the output two columns named {most_frequent_name!r}")
    row_shape = results.query.create_empty_result(model).shape[1:]
    result_types = [pa.array(column).type for column in results.to_columns(np.zeros((1, *row_shape)))]
    return pa.schema(zip(column_names, [*source.passthrough_types, *result_types], strict=True))
