"""Connect evolution shards to `engine.shard_pool`, for a table that does not fit in memory.

A request is a generation's packed trees, and its result is the class counts of their stale leaves. A shard is built
once and never changes. A spilled shard is column-major in its file, so only the columns that some split tests are read.
"""

from collections.abc import Iterator
from functools import partial

import numpy as np

from daskforest.core.dtypes import Array
from daskforest.engine.context import TreeContext
from daskforest.engine.plan import ShardedTreePlan
from daskforest.engine.scan import TableScan
from daskforest.engine.shard_pool import BlockSlice, ShardEntry, ShardHandler, ShardPool
from daskforest.kernels.evolution.routing import EvolutionShard
from daskforest.learners.evolution.population import compute_leaf_class_counts
from daskforest.learners.evolution.shard_layout import build_shard_from_block


def create_evolution_pool(scan: TableScan, plan: ShardedTreePlan) -> ShardPool[EvolutionShard, Array, Array]:
    """Return a pool of the table's shards, with one cache for each thread."""
    create_handler = partial(EvolutionShardHandler, scan.context)
    return ShardPool(scan, plan, create_handler, add_class_counts, scan.runner.local_resources.n_threads)


def add_class_counts(total: Array, counts: Array) -> Array:
    """Return the sum, which overwrites `total` unless that is read-only."""
    total = np.require(total, requirements="W")
    total += counts
    return total


class EvolutionShardHandler(ShardHandler[EvolutionShard, Array, Array]):
    """Count the classes in stale leaves for the shards of one thread."""

    can_span_blocks = False

    def __init__(self, context: TreeContext) -> None:
        self._context = context

    def build_shard(self, entry: ShardEntry[EvolutionShard], slices: Iterator[BlockSlice]) -> EvolutionShard:
        [block_slice] = slices
        shard = build_shard_from_block(self._context, block_slice.to_block())
        n_padded_rows = shard.bin_indices.shape[1]
        return EvolutionShard(*entry.store_arrays(shard, n_padded_rows))

    def reload_shard(self, entry: ShardEntry[EvolutionShard], slices: Iterator[BlockSlice]) -> EvolutionShard:
        return EvolutionShard(*entry.map_arrays())

    def compute_result(
        self, request: Array, shards: Iterator[tuple[ShardEntry[EvolutionShard], EvolutionShard]]
    ) -> Array:
        return compute_leaf_class_counts(request, (shard for _, shard in shards), self._context.metadata.n_outputs)

    def make_writable(self, request: Array) -> Array:
        return np.require(request, requirements="W")
