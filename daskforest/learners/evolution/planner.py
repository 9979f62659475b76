"""The evolution planner: a pure function from a table's shape, the parameters and the resources to a plan.

*In memory*, the table is one `EvolutionShard` in every process that evaluates trees. *Out of core*, a shard pool holds
it (see `engine.shard_pool`). A shard is *padded*: each class takes a whole number of mask words.
"""

import math
from dataclasses import dataclass

from daskforest.core.arithmetic import divide_rounding_up
from daskforest.engine.memory_budget import (
    TRANSFER_COPIES,
    add_allocator_overhead,
    choose_table_placement,
    compute_usable_bytes,
    require_plan,
)
from daskforest.engine.plan import ShardedTreePlan, ShardPlan
from daskforest.ingestion.block_size import compute_block_rows
from daskforest.ingestion.table_shape import LEAF_BYTES, TableShape, compute_max_leaves_at_depth
from daskforest.kernels.evolution.breeding import compute_max_offspring_nodes, compute_node_width
from daskforest.kernels.evolution.routing import ROWS_PER_WORD, WORDS_PER_TILE
from daskforest.learners.evolution.operator_context import compute_operator_sample_size
from daskforest.learners.evolution.params import EvolutionParams
from daskforest.runtime.resources import Resources

MIN_DISTRIBUTED_ROWS = 500_000  # on a smaller table, a generation takes less time than scheduling a cluster's tasks

_VALUE_BYTES = 8  # an int64 or a float64
_TILE_MASK_BYTES = _VALUE_BYTES * WORDS_PER_TILE
_VALID_MASK_BYTES_PER_ROW = 1
_MIXTURE_BYTES = 2 * _VALUE_BYTES
_HISTORY_BYTES_PER_GENERATION = 400  # as Python objects and as JSON text

# The operators' sample.
_SAMPLE_COPIES = 2  # as it is drawn, and as a shard
_THREAD_SAMPLE_COPIES = 5  # while a thread draws and merges its own sample
_OPERATOR_BYTES_PER_ROW = 3 * _VALUE_BYTES  # in each thread's OperatorWorkspace: an index, a weight and a projection
_OPERATOR_BYTES_PER_BIN = 2 * _VALUE_BYTES

# The population.
_POPULATION_COPIES = 4  # the parents, the offspring, their concatenation, and a copy that is sent or checkpointed
_BREEDING_BUFFERS = 2  # for one offspring, and for a subtree
_ROUTING_BYTES_PER_NODE = 2 * _TILE_MASK_BYTES + 4 * _VALUE_BYTES  # a RoutingWorkspace
_EXTRA_CATEGORY_BINS = 2  # a categorical feature can have this many more bins than categories

# The table.
_READING_COPIES = 3  # of rows that are being read: as read, as a shard, and the previous ones, which are not freed yet
_SORTING_BYTES_PER_ROW = 50  # its position by class and its weight, or its leaf in the final pass
_BINNING_COPIES = 2  # the blocks and their concatenation
_MIN_SHARD_ROWS = 2**9

# Costs, in units of routing one row through one offspring.
_BREEDING_COST_PER_SAMPLE_ROW = 25
_THREAD_SYNCHRONIZATION_COST = 3 * 10**6


@dataclass(frozen=True, kw_only=True)
class EvolutionPlan(ShardedTreePlan):
    """The plan of an evolution run. `local_rows` is also the batch size of the final pass."""

    in_memory_description = "the population evolves"


def plan_evolution(
    shape: TableShape,
    params: EvolutionParams,
    resources: Resources,
    free_disk_bytes: float,
    keeps_model_in_memory: bool,
) -> EvolutionPlan:
    """Plan an evolution run, or raise ResourceError. The model is one small tree, which always fits in memory."""

    def try_plan(trial_resources: Resources) -> EvolutionPlan | None:
        return _EvolutionPlanner(shape, params, trial_resources).create_plan()

    description = f"evolving a tree on {shape.n_rows:,} rows of {shape.n_features:,} features"
    remedies = ["lower max_leaf_nodes or population_size"]
    if shape.n_raw_features:
        remedies.append("set tree_type to univariate")
    return require_plan(try_plan, resources, free_disk_bytes, description, remedies)


class _EvolutionPlanner:
    """Plan for one budget."""

    def __init__(self, shape: TableShape, params: EvolutionParams, resources: Resources) -> None:
        assert params.max_leaf_nodes is not None
        self._shape = shape
        self._params = params
        self._resources = resources
        self._max_leaves = params.max_leaf_nodes
        self._sample_rows = compute_operator_sample_size(shape.n_rows, shape.n_features)

        raw_row_bytes = _VALUE_BYTES * shape.n_raw_features
        dense_row_bytes = shape.n_features * shape.bin_index_bytes
        self._row_bytes = dense_row_bytes + raw_row_bytes + shape.weight_bytes + _VALID_MASK_BYTES_PER_ROW  # in a shard
        self._store_bytes = shape.compute_store_bytes(params) + shape.n_rows * raw_row_bytes

        # Blocks are sized for whole stored rows, including their raw values.
        stored_row_bytes = divide_rounding_up(self._store_bytes, shape.n_rows)
        stored_shape = shape._replace(n_features=stored_row_bytes, bin_index_bytes=1, n_entries=None)
        self._block_rows = min(compute_block_rows(stored_shape, resources), shape.n_rows)
        block_bytes = _READING_COPIES * self._block_rows * stored_row_bytes
        thread_sample_bytes = _THREAD_SAMPLE_COPIES * self._sample_rows * self._row_bytes
        self._scan_bytes = resources.n_threads * (block_bytes + thread_sample_bytes)

        # The memory for one row of every thread's shard, while the shards are built.
        self._building_row_bytes = resources.n_threads * (_READING_COPIES * self._row_bytes + _SORTING_BYTES_PER_ROW)

    def create_plan(self) -> EvolutionPlan | None:
        """Return the plan, or None if the budget is too small."""
        shape, resources = self._shape, self._resources
        fixed_bytes = self._estimate_fixed_bytes()
        population_bytes = self._estimate_population_bytes()
        available_bytes = compute_usable_bytes(resources) - fixed_bytes  # before and after the generations
        table_budget_bytes = available_bytes - population_bytes  # during the generations
        building_budget_bytes = min((available_bytes - self._scan_bytes) // 2, table_budget_bytes)
        shard_rows = min(self._block_rows, building_budget_bytes // self._building_row_bytes)
        if shard_rows < min(self._block_rows, _MIN_SHARD_ROWS):
            return None

        padded_rows = self._count_padded_rows(shape.n_rows)
        table_peak_bytes = self._estimate_in_memory_bytes(shard_rows)
        in_memory = table_peak_bytes <= table_budget_bytes
        can_bin_locally = shape.reading_bytes + _BINNING_COPIES * self._store_bytes <= available_bytes
        placement = choose_table_placement(shape, self._store_bytes, resources, in_memory and can_bin_locally)
        max_resident_rows = padded_rows
        spill_bytes = 0
        if not in_memory:
            streaming_bytes = placement.resident_bytes + self._estimate_streaming_bytes(shard_rows)
            # Every shard has its own padding, so shards can have more rows in total than the table as one shard.
            max_resident_rows = min((table_budget_bytes - streaming_bytes) // self._row_bytes, 2 * padded_rows)
            if max_resident_rows < 0:
                return None
            table_peak_bytes = streaming_bytes + max_resident_rows * self._row_bytes
            n_shards = divide_rounding_up(shape.n_rows, shard_rows)
            spill_bytes = n_shards * self._count_padded_rows(shard_rows) * self._row_bytes

        needs_workers = shape.n_rows >= MIN_DISTRIBUTED_ROWS or not in_memory or placement.location == "workers"
        is_distributed = resources.n_workers > 0 and needs_workers
        peak_bytes = fixed_bytes + max(population_bytes + table_peak_bytes, shape.reading_bytes, shape.parsing_bytes)
        bitset_bytes = shape.max_n_categories // 8
        tree_bytes = self._max_leaves * (LEAF_BYTES + _MIXTURE_BYTES * shape.n_statistics + bitset_bytes)
        return EvolutionPlan(
            in_memory=in_memory,
            storage_location=placement.location,
            block_rows=self._block_rows,
            n_partitions=resources.n_total_threads,
            keeps_raw=shape.n_raw_features > 0,
            local_rows=shard_rows,
            slots_per_pass=0,
            trees_per_batch=1,
            table_bytes=min(max_resident_rows, padded_rows) * self._row_bytes,
            model_budget_bytes=available_bytes,
            tree_bytes=tree_bytes,
            model_bytes=tree_bytes,
            memory_bytes=add_allocator_overhead(peak_bytes, resources),
            scratch_bytes=placement.scratch_bytes + spill_bytes,
            shard_plan=ShardPlan(is_distributed, self._count_threads(in_memory), max_resident_rows, self._row_bytes),
        )

    def _count_padded_rows(self, n_rows: int) -> int:
        """Return an upper bound on the length of a shard of `n_rows` rows."""
        return n_rows + ROWS_PER_WORD * min(self._shape.n_statistics, n_rows)

    def _count_threads(self, in_memory: bool) -> int:
        """Return the thread count that minimizes `work / n_threads + n_threads * synchronization cost`."""
        offspring_cost = _BREEDING_COST_PER_SAMPLE_ROW * self._sample_rows
        if in_memory:  # out of core, the shard pool's threads route the rows
            offspring_cost += self._shape.n_rows
        best_n_threads = math.isqrt(self._params.population_size * offspring_cost // _THREAD_SYNCHRONIZATION_COST)
        return max(1, min(self._resources.n_threads, best_n_threads))

    def _estimate_fixed_bytes(self) -> int:
        """Return the memory for the schema, the operators' sample and the fitness history."""
        shape = self._shape
        widened_row_bytes = self._row_bytes + shape.n_features  # the sample's bin indices are always uint16
        workspace_row_bytes = self._resources.n_threads * _OPERATOR_BYTES_PER_ROW
        sample_row_bytes = _SAMPLE_COPIES * widened_row_bytes + workspace_row_bytes + _VALUE_BYTES  # and a weight
        sample_bytes = self._count_padded_rows(self._sample_rows) * sample_row_bytes
        history_bytes = _HISTORY_BYTES_PER_GENERATION * self._params.n_generations
        return TRANSFER_COPIES * shape.schema_bytes + sample_bytes + history_bytes

    def _estimate_population_bytes(self) -> int:
        """Return the memory for breeding and evaluating a population in which every tree has the maximum size."""
        shape, params, n_threads = self._shape, self._params, self._resources.n_threads
        max_leaves = min(self._max_leaves, 2 * shape.n_rows, compute_max_leaves_at_depth(params.effective_max_depth))
        max_nodes = 2 * max_leaves
        max_terms = min(params.max_terms, shape.n_raw_features)
        node_bytes = _VALUE_BYTES * compute_node_width(max_terms, shape.max_n_categories + _EXTRA_CATEGORY_BINS)
        # Every thread has class counts for all nodes, and their sum is one more copy.
        counting_bytes = (n_threads + 1) * (_ROUTING_BYTES_PER_NODE + _VALUE_BYTES * shape.n_statistics)
        trees_bytes = params.population_size * max_nodes * (_POPULATION_COPIES * node_bytes + counting_bytes)
        workspace_bytes = compute_max_offspring_nodes(max_nodes) * (_BREEDING_BUFFERS * node_bytes + _TILE_MASK_BYTES)
        workspace_bytes += _OPERATOR_BYTES_PER_BIN * shape.max_n_bins
        return trees_bytes + n_threads * workspace_bytes

    def _estimate_in_memory_bytes(self, shard_rows: int) -> int:
        """Return the peak memory for the table if it is one shard."""
        shape, resources = self._shape, self._resources
        n_shard_copies = 1
        if resources.n_workers:  # a copy in transit
            n_shard_copies += 1
        if shape.is_sparse or shape.source_row_bytes:  # the dense or coarser copy that the shard is built from
            n_shard_copies += 1
        shard_bytes = n_shard_copies * self._count_padded_rows(shape.n_rows) * self._row_bytes
        n_store_copies = 1 if resources.has_shared_scratch else 2  # also the partitions of the distributed table
        sorting_bytes = shape.n_rows * _SORTING_BYTES_PER_ROW
        final_pass_bytes = self._scan_bytes + shard_rows * self._building_row_bytes
        return shard_bytes + n_store_copies * self._store_bytes + max(sorting_bytes, final_pass_bytes)

    def _estimate_streaming_bytes(self, shard_rows: int) -> int:
        """Return the memory that all threads need to read blocks and build shards of `shard_rows` rows."""
        shard_bytes = self._count_padded_rows(shard_rows) * self._row_bytes
        building_bytes = self._resources.n_threads * _READING_COPIES * shard_bytes
        return self._scan_bytes + building_bytes + shard_rows * _SORTING_BYTES_PER_ROW
