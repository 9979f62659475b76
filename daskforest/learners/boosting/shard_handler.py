"""Connect boosting shards to `engine.shard_pool`.

A spilled shard keeps only its `ScoreBuffer` in the spill file, and reads its rows from the table for every request. A
tree accesses the scores of one output, so only those pages of the file are read and written. The `version` of a
shard's entry is the number of trees that its scores include.

A *shard* is a range of rows that one thread processes, and a row's *scores* are its raw predictions so far. A *radix
histogram* counts one digit of the residuals, to select a leaf's median (see `kernels.boosting.losses`).
"""

from collections.abc import Iterator, Sequence
from copy import deepcopy
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np

from daskforest.core.dtypes import Array
from daskforest.engine.holdout import Holdout
from daskforest.engine.plan import ShardedTreePlan
from daskforest.engine.scan import TableScan
from daskforest.engine.shard_pool import BlockSlice, ShardEntry, ShardHandler, ShardPool
from daskforest.kernels.boosting.histogram import (
    N_HISTOGRAM_STATISTICS,
    GradientAccumulator,
    create_gradient_accumulator,
)
from daskforest.kernels.boosting.losses import RADIX_DIGIT_BITS, SOFTMAX_LOSS
from daskforest.kernels.boosting.row_partition import ROLE_HOLDOUT, ROLE_TRAINING, ROLE_ZERO_WEIGHT
from daskforest.learners.boosting.objective import BoostingObjective
from daskforest.learners.boosting.shard import BoostingShard, GradientHistogramRequest, ScoreBuffer
from daskforest.store.blocks import Block, concatenate_blocks


class GradientHistogramResult(NamedTuple):
    """The result of a `GradientHistogramRequest` for a subset of the rows."""

    histograms: Array  # int64[n_nodes, 3, n_total_bins], or int64[n_nodes, n_digit_values] for radix histograms
    sums: Array  # Python integers, [n_sum_types, 2]: for the training rows and for the holdout rows


BoostingShardPool = ShardPool[BoostingShard, GradientHistogramRequest, GradientHistogramResult]


def create_boosting_pool(
    scan: TableScan, objective: BoostingObjective, holdout: Holdout | None, plan: ShardedTreePlan
) -> BoostingShardPool:
    """Return a pool of the table's shards, whose scores include no trees yet."""
    create_handler = partial(BoostingShardHandler, objective, holdout)
    return ShardPool(scan, plan, create_handler, _add_results, plan.shard_plan.n_threads)


def _add_results(first: GradientHistogramResult, second: GradientHistogramResult) -> GradientHistogramResult:
    return GradientHistogramResult(first.histograms + second.histograms, first.sums + second.sums)


class BoostingShardHandler(ShardHandler[BoostingShard, GradientHistogramRequest, GradientHistogramResult]):
    """Build gradient histograms for the shards of one thread."""

    can_span_blocks = True

    def __init__(self, objective: BoostingObjective, holdout: Holdout | None) -> None:
        self._objective = objective
        self._holdout = holdout

    @cached_property
    def _accumulator(self) -> GradientAccumulator:
        schema = self._objective.metadata.schema
        bin_offsets = self._objective.split_config.bin_offsets
        return create_gradient_accumulator(bin_offsets, schema.max_n_bins, schema.bin_dtype)

    def build_shard(self, entry: ShardEntry[BoostingShard], slices: Iterator[BlockSlice]) -> BoostingShard:
        objective = self._objective
        block, row_roles = self._read_rows_and_roles(slices)
        has_softmax = objective.loss_type == SOFTMAX_LOSS
        score_buffer = ScoreBuffer.from_row_roles(row_roles, objective.metadata.n_raw_outputs, has_softmax)
        score_buffer = ScoreBuffer(*entry.store_arrays(score_buffer, block.n_rows))
        return self._create_shard(entry, block, score_buffer)

    def reload_shard(self, entry: ShardEntry[BoostingShard], slices: Iterator[BlockSlice]) -> BoostingShard:
        block = concatenate_blocks([block_slice.to_block() for block_slice in slices]).make_writable()
        return self._create_shard(entry, block, ScoreBuffer(*entry.map_arrays()))

    def can_handle(self, request: GradientHistogramRequest, entries: Sequence[ShardEntry[BoostingShard]]) -> bool:
        """Return False if `request` lacks trees that a shard needs, or is older than a shard's scores."""
        return all(0 <= request.n_trees - entry.version <= len(request.recent_trees) for entry in entries)

    def compute_result(
        self, request: GradientHistogramRequest, shards: Iterator[tuple[ShardEntry[BoostingShard], BoostingShard]]
    ) -> GradientHistogramResult:
        n_nodes = len(request.node_indices)
        histograms: Array
        if request.radix_prefixes is None:
            n_total_bins = self._objective.split_config.bin_offsets[-1]
            histograms = np.empty((n_nodes, N_HISTOGRAM_STATISTICS, n_total_bins), np.int64)
        else:
            histograms = np.empty((n_nodes, 2**RADIX_DIGIT_BITS), np.int64)
        sums = np.zeros((len(request.sum_types), 2), object)
        for shard_index, (entry, shard) in enumerate(shards):
            shard.synchronize_state(request)
            entry.version = request.n_trees
            shard.build_histograms(request, add_to_out=shard_index > 0, out=histograms)
            for sum_index, sum_type in enumerate(request.sum_types):
                sums[sum_index] += shard.compute_exact_sums(sum_type, request.loss_config)
        return GradientHistogramResult(histograms, sums)

    def make_writable(self, request: GradientHistogramRequest) -> GradientHistogramRequest:
        return deepcopy(request)

    def _read_rows_and_roles(self, slices: Iterator[BlockSlice]) -> tuple[Block, Array]:
        """Return a shard's rows as one block, and their roles, uint8[n_rows]."""
        blocks = []
        holdout_masks = []
        for block_slice in slices:
            blocks.append(block_slice.to_block())
            if self._holdout is not None:
                block_mask = self._holdout.compute_mask(block_slice.block_first_row, block_slice.block)
                holdout_masks.append(block_mask[block_slice.start : block_slice.stop])
        block = concatenate_blocks(blocks).make_writable()

        row_roles = np.full(block.n_rows, ROLE_TRAINING, np.uint8)
        if holdout_masks:
            row_roles[np.concatenate(holdout_masks)] = ROLE_HOLDOUT
        weights = self._objective.context.weighting.compute_sampling_rates(block)
        if len(weights):
            row_roles[weights == 0] = ROLE_ZERO_WEIGHT
        return block, row_roles

    def _create_shard(self, entry: ShardEntry[BoostingShard], block: Block, score_buffer: ScoreBuffer) -> BoostingShard:
        return BoostingShard(
            self._objective,
            entry.rows.start,
            block,
            score_buffer,
            n_trees=entry.version,
            is_resident=not entry.is_spilled,
            accumulator=self._accumulator,
        )
