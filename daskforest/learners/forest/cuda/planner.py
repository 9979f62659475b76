"""Estimates of the GPU memory that forest training needs.

A task's budget covers three things: the rows, the trees that are growing, and the *workspace*, which holds the thread
blocks' histograms and split search buffers. A growing tree's nodes are in *pools* (see `kernels.cuda.buffers`), which
are sized for the worst case: a tree that is fitted to pure noise.

This module does not require the `cuda` extra, because the coordinator may have no GPU.
"""

from bisect import bisect_right
from typing import NoReturn

from daskforest.core.arithmetic import divide_rounding_up
from daskforest.core.errors import ResourceError
from daskforest.ingestion.table_shape import TableShape
from daskforest.kernels.cuda.buffers import DEVICE_NODE_DTYPE
from daskforest.model.tree_params import TreeParams
from daskforest.runtime.gpu import GPU_MEMORY_CONFIG_KEY
from daskforest.runtime.memory import format_bytes

_SECTOR_BYTES = 32  # the smallest unit in which a GPU reads global memory
_MAX_PADDED_ROW_BYTES = 2 * _SECTOR_BYTES

_WORKSPACE_BUDGET_DIVISOR = 8
_MAX_WORKSPACE_BYTES = 2**31
# The smallest workspace has one block with one histogram in each of `launcher.LAUNCH_TIERS`.
_N_LAUNCH_TIERS = 4
_SPLIT_BUFFER_BYTES_PER_BIN = 128
_TIER_OVERHEAD_BYTES = 2**16

_SAMPLING_RATE_BYTES = 8  # per row of a weighted table
_PACKED_SAMPLE_BYTES = 2 * 8  # per row and tree: partitioning alternates between two int64 arrays
_LEAF_ENTRY_BYTES = 16  # per node, because the leaf pool is indexed by node
_MIXTURE_ENTRY_BYTES = 16
_CATEGORIES_PER_BITSET_BYTE = 16  # per split, on average: 8 bits per byte, if half of the splits are categorical
_EXTENT_BYTES = 32  # per node, during the conversion to preorder
_POOL_COPIES = 3  # a pool exists twice while it is enlarged, and has capacity for a level that may not be grown


def compute_padded_row_bytes(row_bytes: int) -> int:
    """Return a row's size on the GPU. A short row is padded to a power of two, so it touches the fewest sectors."""
    if row_bytes > _MAX_PADDED_ROW_BYTES:
        return row_bytes
    return 1 << (row_bytes - 1).bit_length()


def compute_workspace_bytes(budget_bytes: int) -> int:
    """Return how much of a task's budget is assigned to the workspace."""
    return min(budget_bytes // _WORKSPACE_BUDGET_DIVISOR, _MAX_WORKSPACE_BYTES)


class GpuMemoryPlanner:
    """Size the work of one task that has exclusive use of `budget_bytes` of GPU memory."""

    def __init__(self, shape: TableShape, params: TreeParams, budget_bytes: int) -> None:
        self._shape = shape
        self._params = params
        self.budget_bytes = budget_bytes
        min_tier_bytes = shape.histogram_bytes + _SPLIT_BUFFER_BYTES_PER_BIN * shape.max_n_bins + _TIER_OVERHEAD_BYTES
        workspace_bytes = max(compute_workspace_bytes(budget_bytes), _N_LAUNCH_TIERS * min_tier_bytes)
        self._reserved_bytes = workspace_bytes + shape.schema_bytes
        self._available_bytes = budget_bytes - self._reserved_bytes

    @property
    def max_concurrent_trees(self) -> int:
        """The number of trees that can grow at once with the whole table on the GPU; 0 if not even one fits."""
        n_rows = self._shape.n_rows
        tree_bytes = self._estimate_tree_bytes(n_rows, self._shape.estimate_in_bag_rows(self._params))
        return max(0, (self._available_bytes - self._estimate_table_bytes(n_rows)) // tree_bytes)

    def compute_max_local_rows(self, row_limit: int, min_rows: int) -> int:
        """Return the largest total of bucket rows, below `row_limit`, whose subtrees one task can grow.

        Raise ResourceError if the budget limits the result to less than `min_rows`.
        """
        n_rows = bisect_right(range(1, row_limit), self._available_bytes, key=self._estimate_bucket_bytes)
        if n_rows < min(min_rows, row_limit - 1):
            self._raise_insufficient_memory(self._estimate_bucket_bytes(min_rows))
        return n_rows

    def compute_max_histograms(self, block_rows: int) -> int:
        """Return how many histograms of a level pass fit beside one block. Raise ResourceError if none does."""
        block_bytes = self._estimate_table_bytes(block_rows)
        required_bytes = block_bytes + self._shape.histogram_bytes
        if required_bytes > self._available_bytes:
            self._raise_insufficient_memory(required_bytes)
        return (self._available_bytes - block_bytes) // self._shape.histogram_bytes

    def _estimate_table_bytes(self, n_rows: int) -> int:
        """Return the size of the rows as they are uploaded, plus that of their padded copy."""
        shape = self._shape
        row_bytes = shape.compute_record_bytes(self._params) + compute_padded_row_bytes(shape.row_bytes)
        if shape.is_weighted:
            row_bytes += _SAMPLING_RATE_BYTES
        return n_rows * row_bytes

    def _estimate_tree_bytes(self, n_rows: int, n_in_bag_rows: int) -> int:
        """Return the peak size of one tree: its packed samples, its pool entries and its conversion to preorder."""
        shape = self._shape
        n_leaves = shape.compute_max_leaves(self._params, n_in_bag_rows)
        n_nodes = 2 * n_leaves
        n_mixtures = n_leaves * shape.n_statistics
        if not self._params.is_regression:  # each class in a leaf takes at least one row
            n_mixtures = min(n_mixtures, n_in_bag_rows)

        node_bytes = n_nodes * (DEVICE_NODE_DTYPE.itemsize + _LEAF_ENTRY_BYTES)
        bitset_bytes = n_leaves * shape.max_n_categories // _CATEGORIES_PER_BITSET_BYTE
        pool_bytes = node_bytes + n_mixtures * _MIXTURE_ENTRY_BYTES + bitset_bytes
        output_bytes = shape.estimate_tree_bytes(self._params, n_in_bag_rows, is_worst_case=True)
        return n_rows * _PACKED_SAMPLE_BYTES + _POOL_COPIES * pool_bytes + n_nodes * _EXTENT_BYTES + output_bytes

    def _estimate_bucket_bytes(self, n_rows: int) -> int:
        """Return the peak size of a task that grows subtrees from buckets with `n_rows` rows in total."""
        # The buckets can cover this many trees: some completely, and one partially at each end.
        n_trees = n_rows // self._shape.estimate_in_bag_rows(self._params) + 2
        rows_per_tree = divide_rounding_up(n_rows, n_trees)
        return self._estimate_table_bytes(n_rows) + n_trees * self._estimate_tree_bytes(rows_per_tree, rows_per_tree)

    def _raise_insufficient_memory(self, required_bytes: int) -> NoReturn:
        raise ResourceError(
            f"each thread requires more than {format_bytes(required_bytes + self._reserved_bytes)} of the GPU's "
            f"memory, but its budget is {format_bytes(self.budget_bytes)}; use fewer threads, free GPU memory, or "
            f"raise the Dask setting {GPU_MEMORY_CONFIG_KEY}"
        )
