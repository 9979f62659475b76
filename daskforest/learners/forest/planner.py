"""The forest planner: a pure function from a table's shape, the parameters and the resources to a plan.

*In memory*, every process holds the whole table and each task grows whole trees. *Out of core*, *level passes* over
the table grow the top levels of a *batch* of trees. A *routing pass* then shuffles the rows of each unfinished node
into a *bucket*, which is one byte range in each of several *segments*, and one thread finishes each node from its
bucket.

A *slot* is the histogram of one (node, feature) pair. `local_rows` is the row count of the largest node that one thread
finishes in memory. A *record* is one row of a bucket.
"""

from bisect import bisect_right
from typing import NamedTuple

from daskforest.core.arithmetic import divide_rounding_up
from daskforest.core.dtypes import MAX_LOCAL_ROWS
from daskforest.engine.memory_budget import (
    TRANSFER_COPIES,
    add_allocator_overhead,
    choose_table_placement,
    compute_usable_bytes,
    estimate_writer_bytes,
    require_plan,
)
from daskforest.engine.plan import TreePlan
from daskforest.ingestion.block_size import compute_block_rows
from daskforest.ingestion.table_shape import TableShape
from daskforest.kernels.forest.histogram import FEATURE_GROUP_SIZE
from daskforest.learners.forest.cuda.planner import GpuMemoryPlanner
from daskforest.model.tree_params import TreeParams
from daskforest.runtime.gpu import reject_unsupported_on_gpu
from daskforest.runtime.resources import MAX_PENDING_TASKS_PER_THREAD, Resources

COMPACT_BUFFER_BYTES = 3 * 2**19  # a node that fits this is copied into one buffer, about the size of an L2 cache
MERGE_FAN_IN = 4  # histograms that one task merges
LOCAL_RANGE_BYTES = 2**17  # the smallest read that amortizes the latency of a disk
REMOTE_RANGE_BYTES = 2**23  # and of an object store
PRUNING_MEMORY_FACTOR = 8  # the memory needed to prune a tree, relative to its size

# The region buffer, into which a mid-sized node is copied so that its rows are contiguous.
_MIN_REGION_TABLE_ROWS = 2 * 10**6
_MAX_REGION_ROW_BYTES = 128  # copying longer rows costs more than it saves
_MAX_REGION_BYTES = 2**24
_MIN_REGIONS_PER_TABLE = 20

# The workspace of one thread that grows trees.
_N_LAYOUTS = 2  # row-major and column-major
_COMPACT_ROW_OVERHEAD_BYTES = 16
_DENSE_BYTES_PER_FEATURE = 32
_SPARSE_BYTES_PER_FEATURE = 12
_DENSE_BYTES_PER_SAMPLE = 16
_SPARSE_BYTES_PER_SAMPLE = 64
_MAX_SPARSE_ENTRIES = 2**31  # their offsets are int32

# In memory.
_VALUES_PER_TASK = 5 * 10**6  # values read at each tree level, which makes a task of about 0.1 seconds
_CLUSTER_TASK_FACTOR = 4  # tasks on a cluster are larger, because they cost more to start
_CPU_PENDING_TREES_DIVISOR = 4  # pending trees may use 1/4 of the unused memory
_GPU_PENDING_TREES_DIVISOR = 3  # or 1/3 with a GPU
_MODEL_COPIES = 2  # while the trees are concatenated

# Out of core.
_MODEL_MEMORY_FRACTION = 0.15  # of the available memory, for finished trees
_BUCKET_SPACE_FRACTION = 0.5  # of the free scratch space, for buckets
_BLOCK_COPIES = 3  # the block, its transpose and the previous block, which is not freed yet
_ROUTING_BYTES_PER_ROW = 32
_SPARSE_BLOCK_BYTES_PER_FEATURE = 32  # the offsets of each column's entries
_HISTOGRAM_COPIES = 3  # a task's histograms and the merged ones
_RECORD_COPIES = 2  # of a block's records for one tree, while they are sorted
_SORTING_MEMORY_DIVISOR = 2  # sorted blocks may use 1/2 of a thread's remaining memory
_SEGMENT_MEMORY_DIVISOR = 3  # and a segment 1/3
_MAX_SEGMENT_BYTES = 2**30  # one read or write system call is limited to 2 GiB
_BUCKET_SIZE_PERCENT = 105  # a margin on the memory for a bucket's rows
_MIN_LOCAL_ROWS = 1024
_MIN_DISTRIBUTED_TREE_ROWS = 2**16  # on a smaller table, several workers do not speed up one tree
_MIN_CLUSTER_LOCAL_ROWS = 2**14  # nodes are not made smaller than this only to balance the load
_MIN_SUBTREES_PER_THREAD = 2  # on a cluster
_BUCKETS_PER_LOCAL_ROWS = 2  # a bucket has half of `local_rows` on average
_BUCKETS_PER_THREAD = 8  # in a routing pass: with fewer, threads idle at its end; with more, the page cache overflows
_MIN_TREES_PER_ROUTING_PASS = 2  # if they fit
_TREES_PER_BATCH = 32  # enough to make reading the table a small fraction of a level pass
_PARTITIONS_PER_THREAD_BUDGET = 4  # a partition of a distributed table is at most 1/4 of a thread's memory


def compute_region_buffer_rows(n_rows: int, row_bytes: int) -> int:
    """Return the size of the largest node that is copied into the region buffer, or 0 to use no such buffer."""
    if n_rows < _MIN_REGION_TABLE_ROWS or row_bytes > _MAX_REGION_ROW_BYTES:
        return 0
    return min(n_rows // _MIN_REGIONS_PER_TABLE, _MAX_REGION_BYTES // row_bytes)


def plan_forest(
    shape: TableShape,
    params: TreeParams,
    resources: Resources,
    free_disk_bytes: float,
    keeps_model_in_memory: bool = False,
) -> TreePlan:
    """Plan a forest, in memory if the table fits. Raise ResourceError if no strategy fits the resources."""

    def try_plan(trial_resources: Resources) -> TreePlan | None:
        planner = _ForestPlanner(shape, params, trial_resources, keeps_model_in_memory)
        # Only out of core can several workers grow one tree.
        has_idle_workers = params.n_estimators < resources.n_workers and shape.n_rows >= _MIN_DISTRIBUTED_TREE_ROWS
        if has_idle_workers and not resources.gpu_bytes:
            return planner.plan_out_of_core(free_disk_bytes) or planner.plan_in_memory()
        return planner.plan_in_memory() or planner.plan_out_of_core(free_disk_bytes)

    reject_unsupported_on_gpu(resources.gpu_bytes and shape.is_sparse, "sparse tables")
    description = f"training on {shape.n_rows:,} rows of {shape.n_features:,} features"
    remedies = ["lower n_rotations"] if params.effective_n_rotations > 1 else []
    return require_plan(try_plan, resources, free_disk_bytes, description, remedies)


class _TreeTaskSize(NamedTuple):
    """The size of the tasks that grow whole trees."""

    trees_per_task: int
    memory_bytes: int  # of all concurrent tasks in one process, with their pending results


class _ForestPlanner:
    """Plan a forest for one budget. `plan_in_memory` and `plan_out_of_core` return None if they do not fit."""

    def __init__(
        self, shape: TableShape, params: TreeParams, resources: Resources, keeps_model_in_memory: bool
    ) -> None:
        self._shape = shape
        self._params = params
        self._resources = resources
        self._keeps_model_in_memory = keeps_model_in_memory
        self._in_bag_rows = shape.estimate_in_bag_rows(params)
        self._block_rows = compute_block_rows(shape, resources)
        self._target_bytes = shape.compute_target_bytes(params)
        self._record_bytes = shape.compute_record_bytes(params)
        self._store_bytes = shape.compute_store_bytes(params)
        self._tree_bytes = shape.estimate_tree_bytes(params)
        self._max_tree_bytes = shape.estimate_tree_bytes(params, is_worst_case=True)
        self._max_model_bytes = params.n_estimators * self._max_tree_bytes
        self._pruning_copies = PRUNING_MEMORY_FACTOR if params.has_pruning else 0

        schema_copies = TRANSFER_COPIES if resources.n_workers else 1
        schema_bytes = schema_copies * (shape.schema_bytes + shape.rotation_bytes)
        self._fixed_bytes = schema_bytes + estimate_writer_bytes(self._max_model_bytes)
        self._available_bytes = compute_usable_bytes(resources) - self._fixed_bytes

        # Row indices and sparse entry offsets have a fixed width. Half of their range is left as a margin for a
        # bootstrap sample that is larger than expected.
        max_sparse_rows = _MAX_SPARSE_ENTRIES * shape.n_rows // (shape.n_entries or 1)
        self._max_local_rows = min(MAX_LOCAL_ROWS, max_sparse_rows) // 2

    def plan_in_memory(self) -> TreePlan | None:
        """Plan to grow each tree from its root in one task."""
        shape, params, resources = self._shape, self._params, self._resources
        table_bytes = self._estimate_resident_table_bytes()
        compute_task_size = self._compute_gpu_task_size if resources.gpu_bytes else self._compute_cpu_task_size
        task_size = compute_task_size(self._available_bytes - table_bytes)
        if task_size is None or shape.n_rows > self._max_local_rows:
            return None

        model_budget_bytes = 0
        if self._keeps_model_in_memory:
            model_budget_bytes = (self._available_bytes - table_bytes - task_size.memory_bytes) // _MODEL_COPIES
        model_bytes = _MODEL_COPIES * min(model_budget_bytes, self._max_model_bytes)
        peak_bytes = max(table_bytes + task_size.memory_bytes + model_bytes, shape.reading_bytes, shape.parsing_bytes)

        binning_bytes = shape.estimate_binning_bytes(params)
        placement = choose_table_placement(shape, self._store_bytes, resources, binning_bytes <= self._available_bytes)
        if placement.location == "memory":
            peak_bytes = max(peak_bytes, binning_bytes)
        return TreePlan(
            in_memory=True,
            storage_location=placement.location,
            block_rows=self._block_rows,
            n_partitions=resources.n_total_threads,
            local_rows=shape.n_rows,
            slots_per_pass=0,
            trees_per_batch=params.n_estimators,
            trees_per_task=task_size.trees_per_task,
            table_bytes=table_bytes,
            model_budget_bytes=model_budget_bytes,
            tree_bytes=self._tree_bytes,
            model_bytes=params.n_estimators * self._tree_bytes,
            memory_bytes=add_allocator_overhead(self._fixed_bytes + peak_bytes, resources),
            scratch_bytes=placement.scratch_bytes,
            task_gpu_bytes=resources.gpu_bytes,
        )

    def plan_out_of_core(self, free_disk_bytes: float) -> TreePlan | None:
        """Plan level passes, followed by local subtrees."""
        shape, params, resources = self._shape, self._params, self._resources
        model_budget_bytes = 0
        if self._keeps_model_in_memory or params.has_pruning:
            model_budget_bytes = min(
                int(_MODEL_MEMORY_FRACTION * self._available_bytes), PRUNING_MEMORY_FACTOR * self._max_model_bytes
            )
        process_bytes = self._available_bytes - model_budget_bytes
        scratch_capacity_bytes = free_disk_bytes
        if not resources.has_shared_scratch:  # half of each worker's memory replaces the work directory
            process_bytes //= 2
            scratch_capacity_bytes = process_bytes * resources.n_workers
        thread_bytes = process_bytes // resources.n_threads
        pass_bytes = thread_bytes - self._estimate_block_bytes()  # for histograms, or for sorted records

        histogram_copies = _HISTOGRAM_COPIES
        if resources.n_workers:  # histograms also arrive from other workers to be merged
            histogram_copies += MERGE_FAN_IN
        slots_per_pass = pass_bytes // (histogram_copies * shape.histogram_bytes)
        sorted_block_bytes = _RECORD_COPIES * self._block_rows * self._record_bytes  # for each tree
        max_sorted_trees = pass_bytes // _SORTING_MEMORY_DIVISOR // sorted_block_bytes
        local_rows = self._compute_local_rows(thread_bytes)
        min_local_rows = min(_MIN_LOCAL_ROWS, self._in_bag_rows)
        if slots_per_pass < 1 or max_sorted_trees < 1 or local_rows < min_local_rows:
            return None

        task_gpu_bytes = divide_rounding_up(resources.gpu_bytes, resources.n_threads)
        if task_gpu_bytes:
            gpu_planner = GpuMemoryPlanner(shape, params, task_gpu_bytes)
            local_rows = gpu_planner.compute_max_local_rows(local_rows + 1, min_local_rows)
            slots_per_pass = min(slots_per_pass, gpu_planner.compute_max_histograms(self._block_rows))
        if resources.n_workers:  # even a few trees must give every thread some subtrees
            n_subtrees = _MIN_SUBTREES_PER_THREAD * resources.n_total_threads
            balanced_rows = params.n_estimators * self._in_bag_rows // n_subtrees
            local_rows = min(local_rows, max(balanced_rows, _MIN_CLUSTER_LOCAL_ROWS))

        new_table_bytes = 0 if shape.block_rows else self._store_bytes
        tree_bucket_bytes = self._in_bag_rows * self._record_bytes  # all buckets of one tree
        max_stored_trees = _BUCKET_SPACE_FRACTION * (scratch_capacity_bytes - new_table_bytes) / tree_bucket_bytes
        if max_stored_trees < 1 and not resources.has_shared_scratch:
            return None
        segment_bytes = min(pass_bytes // _SEGMENT_MEMORY_DIVISOR, _MAX_SEGMENT_BYTES)
        preferred_trees = self._estimate_trees_per_routing_pass(local_rows, segment_bytes, tree_bucket_bytes)
        n_routed_trees = max(1, int(min(max_stored_trees, max_sorted_trees, params.n_estimators, preferred_trees)))
        scratch_bytes = new_table_bytes + n_routed_trees * tree_bucket_bytes
        min_partitions = _PARTITIONS_PER_THREAD_BUDGET * new_table_bytes // thread_bytes
        return TreePlan(
            in_memory=False,
            storage_location=choose_table_placement(
                shape, self._store_bytes, resources, fits_coordinator=False
            ).location,
            block_rows=self._block_rows,
            n_partitions=max(resources.n_total_threads, min_partitions),
            local_rows=local_rows,
            slots_per_pass=slots_per_pass,
            trees_per_batch=self._compute_trees_per_batch(n_routed_trees),
            trees_per_routing_pass=n_routed_trees,
            segment_bytes=segment_bytes,
            table_bytes=0,
            model_budget_bytes=model_budget_bytes,
            tree_bytes=self._tree_bytes,
            model_bytes=params.n_estimators * self._tree_bytes,
            memory_bytes=resources.budget_bytes,
            scratch_bytes=scratch_bytes if resources.has_shared_scratch else 0,
            task_gpu_bytes=task_gpu_bytes,
        )

    def _estimate_grower_bytes(self, n_rows: int, n_samples: int, trees_per_task: int = 1) -> int:
        """Return the memory that one thread needs to grow trees on `n_samples` of `n_rows` rows in memory.

        It includes the thread's pending trees, which are finished but not yet consumed.
        """
        shape = self._shape
        region_row_bytes = _N_LAYOUTS * shape.row_bytes + self._target_bytes
        region_bytes = compute_region_buffer_rows(n_rows, shape.row_bytes) * region_row_bytes
        compact_bytes = 2 * min(COMPACT_BUFFER_BYTES, n_rows * (shape.row_bytes + _COMPACT_ROW_OVERHEAD_BYTES))
        histogram_bytes = (FEATURE_GROUP_SIZE + 1) * shape.histogram_bytes
        if shape.is_sparse:
            index_bytes = _SPARSE_BYTES_PER_FEATURE * shape.n_features + _SPARSE_BYTES_PER_SAMPLE * n_samples
        else:
            index_bytes = _DENSE_BYTES_PER_FEATURE * shape.n_features + _DENSE_BYTES_PER_SAMPLE * n_samples
        tree_copies = 1 + MAX_PENDING_TASKS_PER_THREAD * trees_per_task + self._pruning_copies
        tree_bytes = tree_copies * shape.estimate_tree_bytes(self._params, n_samples, is_worst_case=True)
        return region_bytes + compact_bytes + histogram_bytes + index_bytes + tree_bytes

    def _estimate_resident_table_bytes(self) -> int:
        """Return the memory for all copies of the table in a process that grows whole trees."""
        shape, params, resources = self._shape, self._params, self._resources
        n_copies = 1 if resources.gpu_bytes else _N_LAYOUTS  # a GPU needs no column-major copy on the host
        if resources.n_workers:  # a copy in transit
            n_copies += 1
        if not resources.has_shared_scratch:  # the partitions of the distributed table
            n_copies += 1
        n_rotated_tables = 1
        if params.effective_n_rotations > 1:  # each thread rotates the table for its own trees
            n_rotated_tables = min(resources.n_threads, params.n_estimators)
        row_bytes = n_rotated_tables * (n_copies * shape.row_bytes + self._target_bytes)
        source_row_bytes = max(n_copies - 1, 1) * shape.source_row_bytes
        return shape.n_rows * (row_bytes + source_row_bytes)

    def _compute_cpu_task_size(self, available_bytes: int) -> _TreeTaskSize | None:
        """Group small trees into tasks of a useful duration. Return None if one tree per task does not fit."""
        shape, params = self._shape, self._params
        n_threads = min(self._resources.n_threads, params.n_estimators)
        unused_bytes = available_bytes - n_threads * self._estimate_grower_bytes(shape.n_rows, self._in_bag_rows)
        if unused_bytes < 0:
            return None

        values_per_tree = shape.n_entries or self._in_bag_rows * params.resolve_max_features(shape.n_features)
        values_per_task = _VALUES_PER_TASK
        if self._resources.n_workers:
            values_per_task *= _CLUSTER_TASK_FACTOR
        preferred_trees = values_per_task // max(values_per_tree, 1)
        if params.has_rotations:  # one task rotates the table once for all trees that share a rotation
            preferred_trees = max(
                preferred_trees, divide_rounding_up(params.n_estimators, params.effective_n_rotations)
            )

        pending_tree_bytes = n_threads * MAX_PENDING_TASKS_PER_THREAD * self._max_tree_bytes
        max_trees = unused_bytes // _CPU_PENDING_TREES_DIVISOR // pending_tree_bytes
        trees_per_thread = divide_rounding_up(params.n_estimators, n_threads)
        trees_per_task = max(1, min(trees_per_thread, preferred_trees, max_trees))
        grower_bytes = self._estimate_grower_bytes(shape.n_rows, self._in_bag_rows, trees_per_task)
        return _TreeTaskSize(trees_per_task, n_threads * grower_bytes)

    def _compute_gpu_task_size(self, available_bytes: int) -> _TreeTaskSize | None:
        """Give each task as many trees as fit, to keep the GPU busy. The host holds only the pending trees."""
        params, resources = self._params, self._resources

        def estimate_host_bytes(trees_per_task: int) -> int:
            n_pending = min(resources.n_threads * MAX_PENDING_TASKS_PER_THREAD * trees_per_task, params.n_estimators)
            return self._max_tree_bytes * (n_pending + self._pruning_copies)

        gpu_planner = GpuMemoryPlanner(self._shape, params, resources.gpu_bytes)
        max_trees = min(gpu_planner.max_concurrent_trees, params.n_estimators)
        pending_budget_bytes = available_bytes // _GPU_PENDING_TREES_DIVISOR
        trees_per_task = max(1, bisect_right(range(1, max_trees + 1), pending_budget_bytes, key=estimate_host_bytes))
        host_bytes = estimate_host_bytes(trees_per_task)
        if max_trees < 1 or host_bytes > available_bytes:
            return None
        return _TreeTaskSize(trees_per_task, host_bytes)

    def _estimate_block_bytes(self) -> int:
        """Return the memory that one thread needs to read a block and route its rows."""
        shape = self._shape
        row_bytes = _BLOCK_COPIES * (shape.row_bytes + self._target_bytes)
        block_bytes = self._block_rows * (row_bytes + _ROUTING_BYTES_PER_ROW + shape.source_row_bytes)
        if shape.is_sparse:
            block_bytes += _SPARSE_BLOCK_BYTES_PER_FEATURE * shape.n_features
        return block_bytes

    def _compute_local_rows(self, thread_bytes: int) -> int:
        """Return the size of the largest node that one thread can finish within `thread_bytes`."""
        shape = self._shape
        record_copies = 1 if self._resources.has_shared_scratch else 2  # one more arrives from other workers
        view_copies = 2 if shape.is_sparse else 1  # sparse entries are unpacked, and then transposed
        row_bytes = record_copies * self._record_bytes + view_copies * shape.row_bytes + self._target_bytes
        row_bytes = row_bytes * _BUCKET_SIZE_PERCENT // 100

        def estimate_node_bytes(n_rows: int) -> int:
            return n_rows * row_bytes + self._estimate_grower_bytes(n_rows, n_rows)

        return bisect_right(range(1, self._max_local_rows), thread_bytes, key=estimate_node_bytes)

    def _estimate_trees_per_routing_pass(self, local_rows: int, segment_bytes: int, tree_bucket_bytes: int) -> float:
        """Return the most efficient number of trees in a routing pass, without regard to memory or scratch space."""
        n_threads = self._resources.n_total_threads
        buckets_per_tree = 1.0
        if self._in_bag_rows > local_rows:
            buckets_per_tree = _BUCKETS_PER_LOCAL_ROWS * self._in_bag_rows / local_rows
        n_trees = _BUCKETS_PER_THREAD * n_threads / buckets_per_tree
        if self._resources.has_shared_scratch:
            # A bucket has one range in every segment. Once each thread fills several segments, more trees only make
            # the ranges shorter, which is acceptable down to LOCAL_RANGE_BYTES.
            trees_per_segment_byte = max(n_threads / tree_bucket_bytes, 1 / (buckets_per_tree * LOCAL_RANGE_BYTES))
            n_trees = min(n_trees, segment_bytes * trees_per_segment_byte)
        return max(_MIN_TREES_PER_ROUTING_PASS, n_trees)

    def _compute_trees_per_batch(self, trees_per_routing_pass: int) -> int:
        """Divide the forest into batches of similar size that consist of whole routing passes."""
        n_trees = self._params.n_estimators
        n_batches = max(1, round(n_trees / _TREES_PER_BATCH))
        routing_passes_per_batch = divide_rounding_up(n_trees, n_batches * trees_per_routing_pass)
        return min(n_trees, routing_passes_per_batch * trees_per_routing_pass)
