"""Choose the number of rows in a block, the unit in which a binned table is stored and read."""

from daskforest.ingestion.table_shape import TableShape
from daskforest.runtime.resources import Resources, count_row_ranges

_MIN_BLOCK_BYTES = 2**18
_MAX_BLOCK_BYTES = 2**22
_MAX_BLOCK_ROWS = 130_000  # not a power of two, at which all columns would map to one CPU cache set
_MIN_CLUSTER_BLOCK_ROWS = 1024
_BLOCKS_PER_THREAD_BUDGET = 32
_MIN_BLOCKS_PER_THREAD_BUDGET = 16
_TARGET_BYTES_PER_ROW = 8


def compute_block_rows(shape: TableShape, resources: Resources) -> int:
    """Return the block size of a table that is already stored, or choose one for the memory budget."""
    if shape.block_rows:
        return shape.block_rows
    thread_budget_bytes = resources.budget_bytes // resources.n_threads
    block_bytes = min(max(thread_budget_bytes // _BLOCKS_PER_THREAD_BUDGET, _MIN_BLOCK_BYTES), _MAX_BLOCK_BYTES)
    block_rows = min(block_bytes // (shape.row_bytes + _TARGET_BYTES_PER_ROW), _MAX_BLOCK_ROWS, shape.n_rows)
    if resources.n_workers:
        # A small table gets smaller blocks, so that every thread of the cluster has one.
        rows_per_range = shape.n_rows // count_row_ranges(resources.n_total_threads)
        block_rows = min(block_rows, max(_MIN_CLUSTER_BLOCK_ROWS, rows_per_range))
    return max(1, int(block_rows))


def is_block_size_within_budget(shape: TableShape, block_rows: int, resources: Resources) -> bool:
    """Return whether blocks that were sized for another memory limit are small enough for `resources`."""
    thread_budget_bytes = resources.budget_bytes // resources.n_threads
    max_block_bytes = max(thread_budget_bytes // _MIN_BLOCKS_PER_THREAD_BUDGET, _MIN_BLOCK_BYTES)
    return block_rows * (shape.row_bytes + _TARGET_BYTES_PER_ROW) <= max_block_bytes
