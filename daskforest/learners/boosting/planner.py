"""The boosting planner: a pure function from a table's shape, the parameters and the resources to a plan.

Memory is allocated in this order: the model and other fixed costs, histogram slots, the binned table, and the shards
that threads are reading. The remainder holds resident shards (see `engine.shard_pool`).

A *slot* holds the histograms of one node. A *round* has one tree for each output, and a row's *scores* are its raw
predictions so far. Threads normally divide the rows; *class threads* instead each grow one class's tree of a round.
"""

from dataclasses import dataclass

from daskforest.core.arithmetic import divide_rounding_up
from daskforest.core.errors import DataError
from daskforest.engine.memory_budget import (
    ALLOCATOR_OVERHEAD_FRACTION,
    TRANSFER_COPIES,
    add_allocator_overhead,
    choose_table_placement,
    compute_usable_bytes,
    estimate_writer_bytes,
    require_plan,
)
from daskforest.engine.plan import ShardedTreePlan, ShardPlan
from daskforest.ingestion.block_size import compute_block_rows
from daskforest.ingestion.table_shape import LEAF_BYTES, TableShape
from daskforest.kernels.boosting.histogram import N_HISTOGRAM_STATISTICS
from daskforest.kernels.boosting.losses import MAX_SHARD_ROWS, RADIX_DIGIT_BITS
from daskforest.learners.boosting.grower import SLOTS_PER_HISTOGRAM_JOB
from daskforest.learners.boosting.params import BoostingParams
from daskforest.learners.boosting.shard import ScoreBuffer
from daskforest.runtime.resources import Resources

MIN_DISTRIBUTED_VALUES = 2**27  # the coordinator boosts a smaller table faster than a cluster can schedule its passes

_VALUES_PER_THREAD = 2**22  # on a smaller table, one thread is fastest, as it grows a tree without leaving its kernel
_MIN_CLASS_THREAD_VALUES = 2**18  # on a smaller table, most of a tree's time is spent holding the GIL
_MAX_ITER_REMEDY_THRESHOLD = 1000  # above this, an error suggests lowering max_iter

_MODEL_COPIES = 4  # the trainer's, the sink's, and two while either is concatenated or sent
_TREE_OBJECT_BYTES = 600  # the Python objects of a finished tree
_GROWER_BYTES_PER_LEAF = 1500
_ACCUMULATOR_BYTES = 2**19  # one thread's GradientAccumulator
_RADIX_HISTOGRAM_BYTES = 8 * 2**RADIX_DIGIT_BITS  # for each leaf, while its median is selected
_COORDINATOR_HISTOGRAM_COPIES = 3  # the coordinator's histograms for each one that it requests

_MIN_SLOTS = 2
_MAX_SLOTS = 64
_SLOT_MEMORY_DIVISOR = 3  # slots may use 1/3 of the available memory

_N_LAYOUTS = 2  # row-major and column-major
_ROW_STATE_BYTES = 32  # a row's target, its gradient pair, and its two entries in the row partition
_CLASS_THREAD_BYTES_PER_ROW = 48  # gradient pairs, the row partition, and temporary sums and leaf values
_SHARD_COPIES = 3  # of a shard that is being read: its blocks, the shard, and the previous one, which is not freed yet
_SCORE_COPIES = 2  # of the scores of that shard and of the previous one
_MAX_SHARDS_PER_BLOCK = 32


@dataclass(frozen=True, kw_only=True)
class BoostingPlan(ShardedTreePlan):
    """The plan of a boosting run. `slots_per_pass` counts nodes, and `tree_bytes` covers all trees of a round."""

    in_memory_description = "rows and scores stay"


def plan_boosting(
    shape: TableShape, params: BoostingParams, resources: Resources, free_disk_bytes: float, keeps_model_in_memory: bool
) -> BoostingPlan:
    """Plan a boosting run. Raise DataError for several targets, and ResourceError if the run cannot fit."""
    n_targets = shape.count_regression_targets(params)
    if n_targets > 1:
        raise DataError(f"boosting predicts one target, but the table has {n_targets}; train a model for each target")

    def try_plan(trial_resources: Resources) -> BoostingPlan | None:
        return _BoostingPlanner(shape, params, trial_resources).create_plan(keeps_model_in_memory)

    description = f"boosting on {shape.n_rows:,} rows of {shape.n_features:,} features"
    remedies = ["lower max_iter"] if params.max_iter > _MAX_ITER_REMEDY_THRESHOLD else []
    return require_plan(try_plan, resources, free_disk_bytes, description, remedies)


class _BoostingPlanner:
    """Plan once for one budget. Each `_reserve_*` method subtracts its memory from `_available_bytes`."""

    def __init__(self, shape: TableShape, params: BoostingParams, resources: Resources) -> None:
        self._shape = shape
        self._params = params
        self._resources = resources
        self._n_values = shape.n_entries or shape.n_rows * shape.n_features
        self._block_rows = compute_block_rows(shape, resources)
        self._first_block_rows = min(self._block_rows, shape.n_rows)
        self._histogram_bytes = 8 * N_HISTOGRAM_STATISTICS * shape.n_total_bins

        n_outputs = shape.count_regression_targets(params) if params.is_regression else shape.n_statistics
        self._trees_per_round = params.count_trees_per_round(n_outputs)
        self._n_leaves = min(shape.compute_max_leaves(params, shape.n_rows), params.max_leaf_nodes or shape.n_rows)
        bitset_bytes = shape.max_n_categories // 8
        self._round_bytes = self._trees_per_round * self._n_leaves * (LEAF_BYTES + bitset_bytes)
        self._model_bytes = params.max_iter * (self._trees_per_round * _TREE_OBJECT_BYTES + self._round_bytes)

        # The next three sizes are per row.
        has_softmax = not params.is_regression and n_outputs != 2
        self._score_bytes = ScoreBuffer.compute_row_bytes(self._trees_per_round, has_softmax)
        self._row_bytes = _N_LAYOUTS * shape.row_bytes + _ROW_STATE_BYTES + shape.weight_bytes + self._score_bytes
        # One of the copies is the source blocks, which have no scores.
        self._reading_row_bytes = _SHARD_COPIES * (self._row_bytes + shape.source_row_bytes) - self._score_bytes

        self._fixed_bytes = self._estimate_fixed_bytes()
        self._available_bytes = compute_usable_bytes(resources) - self._fixed_bytes

    def create_plan(self, keeps_model_in_memory: bool) -> BoostingPlan | None:
        """Return the plan, or None if the budget is too small."""
        shape, resources = self._shape, self._resources
        n_slots = self._reserve_histogram_slots()

        store_bytes = shape.compute_store_bytes(self._params)
        reading_row_bytes = resources.n_threads * self._reading_row_bytes  # for one row of every thread's shard
        local_bytes = store_bytes + shape.n_rows * self._row_bytes + self._first_block_rows * reading_row_bytes
        fits_locally = local_bytes <= self._available_bytes
        is_distributed = resources.n_workers > 0 and (self._n_values >= MIN_DISTRIBUTED_VALUES or not fits_locally)
        can_bin_locally = shape.estimate_binning_bytes(self._params) <= self._available_bytes
        placement = choose_table_placement(
            shape, store_bytes, resources, fits_locally and can_bin_locally and not is_distributed
        )
        self._available_bytes -= placement.resident_bytes

        shard_rows = self._first_block_rows
        if self._available_bytes < shard_rows * reading_row_bytes:
            # A block is always read whole, but smaller shards need less memory for their scores.
            score_row_bytes = resources.n_threads * _SCORE_COPIES * self._score_bytes
            self._available_bytes -= shard_rows * (reading_row_bytes - score_row_bytes)
            reading_row_bytes = score_row_bytes
            shard_rows = self._available_bytes // reading_row_bytes
            if shard_rows < self._first_block_rows / _MAX_SHARDS_PER_BLOCK:
                return None

        process_rows = self._count_process_rows(is_distributed)
        n_threads = min(resources.n_threads, 1 + self._n_values // _VALUES_PER_THREAD)
        max_shard_rows = (self._available_bytes - process_rows * self._row_bytes) // reading_row_bytes
        in_memory = self._first_block_rows <= shard_rows <= max_shard_rows
        n_class_threads = 1
        if in_memory:
            shard_rows = min(max_shard_rows, divide_rounding_up(process_rows, n_threads))
        if in_memory and not is_distributed:
            n_class_threads = self._reserve_class_threads(n_threads, n_slots)
        if n_class_threads > 1:  # the table is a single shard, which one thread reads
            n_threads = 1
            shard_rows = shape.n_rows
            reading_row_bytes = self._reading_row_bytes
        shard_rows = min(shard_rows, MAX_SHARD_ROWS)
        self._available_bytes -= shard_rows * reading_row_bytes

        max_resident_rows = min(self._available_bytes // self._row_bytes, shape.n_rows)
        spilled_score_bytes = 0 if in_memory else shape.n_rows * self._score_bytes
        return BoostingPlan(
            in_memory=in_memory,
            storage_location=placement.location,
            block_rows=self._block_rows,
            n_partitions=resources.n_total_threads,
            local_rows=shard_rows,
            slots_per_pass=n_slots,
            trees_per_batch=1,
            table_bytes=placement.resident_bytes + min(max_resident_rows, process_rows) * self._row_bytes,
            model_budget_bytes=self._model_bytes if keeps_model_in_memory else 0,
            tree_bytes=self._round_bytes,
            model_bytes=self._params.max_iter * self._round_bytes,
            memory_bytes=self._estimate_memory_bytes(process_rows, placement.resident_bytes),
            scratch_bytes=placement.scratch_bytes + spilled_score_bytes,
            shard_plan=ShardPlan(is_distributed, n_threads, max_resident_rows, self._row_bytes, n_class_threads),
        )

    def _estimate_fixed_bytes(self) -> int:
        """Return the memory that depends on neither the row count nor the number of slots."""
        n_threads = self._resources.n_threads
        leaf_bytes = _GROWER_BYTES_PER_LEAF
        if self._params.loss == "absolute_error":
            leaf_bytes += _RADIX_HISTOGRAM_BYTES * (n_threads + _COORDINATOR_HISTOGRAM_COPIES)
        schema_bytes = TRANSFER_COPIES * self._shape.schema_bytes
        model_bytes = estimate_writer_bytes(self._model_bytes) + _MODEL_COPIES * self._model_bytes
        return schema_bytes + model_bytes + self._n_leaves * leaf_bytes + n_threads * _ACCUMULATOR_BYTES

    def _reserve_histogram_slots(self) -> int:
        """Return the number of nodes whose histograms one pass builds. Every thread builds all of them."""
        thread_copies = TRANSFER_COPIES if self._resources.n_workers else 1
        slot_bytes = self._histogram_bytes * (self._resources.n_threads * thread_copies + _COORDINATOR_HISTOGRAM_COPIES)
        max_slots_in_budget = self._available_bytes // _SLOT_MEMORY_DIVISOR // slot_bytes
        n_slots = max(_MIN_SLOTS, min(self._n_leaves, _MAX_SLOTS, max_slots_in_budget))
        self._available_bytes -= (n_slots + 1) * slot_bytes  # one more for the accumulators' sums
        return n_slots

    def _reserve_class_threads(self, n_row_threads: int, n_slots: int) -> int:
        """Return the number of threads that each grow one class's tree, or 1 if threads should divide the rows.

        At equal thread counts, class threads are faster than row threads: they do not synchronize within a tree.
        """
        shape = self._shape
        n_threads = min(self._resources.n_threads, self._trees_per_round)
        n_histograms = SLOTS_PER_HISTOGRAM_JOB * n_slots + 2  # also the root's histogram and the accumulator's sums
        class_thread_bytes = n_threads * (
            _CLASS_THREAD_BYTES_PER_ROW * shape.n_rows + n_histograms * self._histogram_bytes
        )
        shard_bytes = shape.n_rows * (self._row_bytes + self._reading_row_bytes)
        fits_one_shard = shape.n_rows <= MAX_SHARD_ROWS and shard_bytes + class_thread_bytes <= self._available_bytes
        has_enough_work = self._n_values + self._n_leaves * shape.n_total_bins >= _MIN_CLASS_THREAD_VALUES
        if not fits_one_shard or not has_enough_work or n_threads < max(n_row_threads, 2):
            return 1
        self._available_bytes -= class_thread_bytes
        return n_threads

    def _count_process_rows(self, is_distributed: bool) -> int:
        """Return the maximum number of rows in one process. Each thread of a worker can get one extra block."""
        n_rows, resources = self._shape.n_rows, self._resources
        if not is_distributed:
            return n_rows
        return min(n_rows, divide_rounding_up(n_rows, resources.n_workers) + resources.n_threads * self._block_rows)

    def _estimate_memory_bytes(self, process_rows: int, resident_table_bytes: int) -> int:
        """Return the peak over parsing, binning and training. All reservations must have been made."""
        reserved_bytes = self._resources.budget_bytes * (1 - ALLOCATOR_OVERHEAD_FRACTION) - self._available_bytes
        training_bytes = reserved_bytes + process_rows * self._row_bytes
        binning_bytes = self._fixed_bytes + self._shape.reading_bytes + resident_table_bytes
        return add_allocator_overhead(max(training_bytes, binning_bytes, self._shape.parsing_bytes), self._resources)
