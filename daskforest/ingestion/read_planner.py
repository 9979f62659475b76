"""Plan how raw rows are read for ingestion or prediction: the batch size and the number of tasks.

All functions are pure. They raise `ResourceError`, with a sufficient memory limit, if no plan fits the budget. The
*profile* of a row range is the summary of its columns that `profiling.py` collects.
"""

from dataclasses import replace
from functools import partial
from typing import NamedTuple

from daskforest.core.dtypes import MAX_LOCAL_ROWS
from daskforest.ingestion.extremes import EXTREMES_GROUP_COUNT
from daskforest.model.stored_ensemble import STREAMING_OVERHEAD_BYTES
from daskforest.runtime.resources import MAX_PENDING_TASKS_PER_THREAD, Resources, count_row_ranges, plan_within_budget

_VALUE_BYTES = 8  # float64

# The sample that determines the bin edges
TARGET_SAMPLE_VALUES = 2**21
_MAX_SAMPLE_ROWS = 2**19
_MAX_SAMPLE_ROWS_PER_BIN = 256
_MIN_SAMPLE_ROWS_PER_BIN = 16
_MIN_WIDE_SAMPLE_ROWS_PER_BIN = 32
_WIDE_TABLE_COLUMNS = 4096  # a wider table is usually sparse, so its sample has few entries in each column

# Batches
_MIN_BATCH_BYTES = 2**20
_MAX_BATCH_BYTES = 2**25
_MAX_BATCH_ROWS = 2**16
_BATCHES_PER_THREAD_BUDGET = 32
_BATCH_COPIES = 3

# Profiles
_DISTINCT_SET_BYTES_PER_BIN = 32  # a column's hash set has up to four 8-byte slots per bin
_EXTREMES_BYTES_PER_COLUMN = 3 * _VALUE_BYTES * EXTREMES_GROUP_COUNT  # minima, maxima and one temporary array
_SPARSE_PAIR_BYTES = 150  # per distinct (column, value) pair, including temporary arrays
_SPARSE_COLUMN_BYTES = 4
_CATEGORY_COUNT_COPIES = 2

# Tasks
_MAX_SINGLE_TASK_VALUES = 2**16  # a table with at most this many values is read by one task
_VALUES_PER_EXTRA_TASK = 2**26  # each thread gets one more task per this many values in the table
_MAX_PREDICTION_TASK_ROWS = 2**20
_PREDICTION_BUFFERS_PER_THREAD = MAX_PENDING_TASKS_PER_THREAD + 2  # the pending results, and two being processed


class ReadPlan(NamedTuple):
    """How a raw table is read for profiling and binning."""

    batch_rows: int
    n_row_ranges: int  # the number of tasks
    memory_bytes: int  # the estimated peak, without the binned table


def compute_edge_sample_size(n_rows: int, n_features: int, n_bins: int) -> int:
    """Return the number of rows that determine the bin edges. It depends on the table, never on the machine."""
    is_wide = n_features > _WIDE_TABLE_COLUMNS
    min_rows = n_bins * (_MIN_WIDE_SAMPLE_ROWS_PER_BIN if is_wide else _MIN_SAMPLE_ROWS_PER_BIN)
    target_rows = min(TARGET_SAMPLE_VALUES // n_features, _MAX_SAMPLE_ROWS_PER_BIN * n_bins)
    return min(n_rows, max(min_rows, target_rows), _MAX_SAMPLE_ROWS)


def compute_batch_rows(n_features: int, resources: Resources) -> int:
    """Return the number of rows in a batch, such that it takes a small fraction of one thread's memory budget."""
    thread_budget_bytes = resources.budget_bytes // resources.n_threads
    batch_bytes = min(max(thread_budget_bytes // _BATCHES_PER_THREAD_BUDGET, _MIN_BATCH_BYTES), _MAX_BATCH_BYTES)
    return max(1, min(batch_bytes // (_VALUE_BYTES * n_features), _MAX_BATCH_ROWS))


def create_read_plan(n_rows: int, n_features: int, n_bins: int, reader_bytes: int, resources: Resources) -> ReadPlan:
    """Plan the ingestion of a table. `reader_bytes` is the memory that one thread's reader needs besides batches."""
    try_plan = partial(_try_read_plan, n_rows, n_features, n_bins, reader_bytes)
    return plan_within_budget(try_plan, resources, f"reading {n_rows:,} rows of {n_features:,} features")


def _try_read_plan(
    n_rows: int, n_features: int, n_bins: int, reader_bytes: int, resources: Resources
) -> ReadPlan | None:
    """Return a plan, or None if the budget is too small for even one task."""
    n_sampled_rows = compute_edge_sample_size(n_rows, n_features, n_bins)
    sample_bytes = _VALUE_BYTES * n_features * n_sampled_rows
    if resources.n_workers:
        sample_bytes *= 2  # the sample is copied in transfer
    profile_bytes = _DISTINCT_SET_BYTES_PER_BIN * n_bins * n_features
    if n_sampled_rows < n_rows:
        profile_bytes += _EXTREMES_BYTES_PER_COLUMN * n_features
    batch_rows = compute_batch_rows(n_features, resources)
    batch_bytes = _VALUE_BYTES * n_features * min(batch_rows, n_rows)
    running_task_bytes = reader_bytes + _BATCH_COPIES * batch_bytes + profile_bytes

    available_bytes = resources.budget_bytes - sample_bytes
    max_running_tasks = min(resources.n_threads, available_bytes // running_task_bytes)
    if max_running_tasks < 1:
        return None
    n_values = n_rows * n_features
    if n_values <= _MAX_SINGLE_TASK_VALUES:
        n_tasks = 1
    elif max_running_tasks < resources.n_threads:
        n_tasks = max_running_tasks  # only the lack of tasks keeps the remaining threads idle
    else:
        tasks_per_thread = 1 + n_values // _VALUES_PER_EXTRA_TASK
        preferred_tasks = min(count_row_ranges(resources.n_total_threads), resources.n_total_threads * tasks_per_thread)
        # The profile of a finished task stays in memory until all tasks finish.
        max_finished_tasks = (available_bytes - max_running_tasks * running_task_bytes) // profile_bytes
        n_tasks = min(preferred_tasks, max_running_tasks + max_finished_tasks)

    n_running_tasks = min(max_running_tasks, n_tasks)
    memory_bytes = sample_bytes + n_running_tasks * running_task_bytes + (n_tasks - n_running_tasks) * profile_bytes
    return ReadPlan(batch_rows, n_tasks, memory_bytes)


def add_profile_memory(
    read_plan: ReadPlan, n_pairs: int, category_bytes: int, n_columns: int, resources: Resources
) -> ReadPlan:
    """Return `read_plan` with the memory that is known only once rows are read.

    That is the memory of `n_pairs` distinct (column, value) pairs of a sparse table, or of the category counts.
    """
    sparse_bytes = _SPARSE_PAIR_BYTES * n_pairs + _SPARSE_COLUMN_BYTES * n_columns
    required_bytes = max(sparse_bytes, read_plan.memory_bytes + _CATEGORY_COUNT_COPIES * category_bytes)

    def try_plan(candidate: Resources) -> ReadPlan | None:
        return read_plan._replace(memory_bytes=required_bytes) if required_bytes <= candidate.budget_bytes else None

    operation = f"finding bins for {n_pairs:,} or more distinct sparse values" if n_pairs else "counting categories"
    return plan_within_budget(try_plan, resources, operation)


def count_extremes_row_ranges(read_plan: ReadPlan, n_columns: int) -> int:
    """Return how many tasks can collect the extremes of `n_columns` sparse columns in half of the planned memory."""
    max_tasks = read_plan.memory_bytes // 2 // (_EXTREMES_BYTES_PER_COLUMN * n_columns)
    return max(1, min(read_plan.n_row_ranges, max_tasks))


def reserve_task_memory(task_bytes: int, resources: Resources, operation: str) -> Resources:
    """Return `resources` with the budget that remains for rows after each thread reserves `task_bytes`.

    `operation` names the work in the error message.
    """

    def try_reserve(candidate: Resources) -> Resources | None:
        remaining_bytes = candidate.budget_bytes - candidate.n_threads * task_bytes
        if remaining_bytes < candidate.n_threads * _MIN_BATCH_BYTES:
            return None
        return replace(candidate, budget_bytes=remaining_bytes)

    return plan_within_budget(try_reserve, resources, operation)


def compute_prediction_task_rows(row_bytes: int, is_streamed: bool, reader_bytes: int, resources: Resources) -> int:
    """Return the number of rows that one task predicts, using two thirds of a thread's memory budget.

    A model that is streamed from its store is read once per task, so its tasks may be larger.
    """
    available_bytes = resources.budget_bytes // resources.n_threads * 2 // 3 - reader_bytes
    max_rows = _MAX_PREDICTION_TASK_ROWS
    if is_streamed:
        available_bytes -= STREAMING_OVERHEAD_BYTES
        max_rows = MAX_LOCAL_ROWS
    return max(1, min(available_bytes // (_PREDICTION_BUFFERS_PER_THREAD * row_bytes), max_rows))
