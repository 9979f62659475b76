"""A stratified holdout set for validation. The table is not copied: in training, the holdout rows have weight 0.

A row's *stratum* is its class, and regression has a single stratum. Whether a row is held out depends only on the seed
and on the number of earlier rows in its stratum, so it does not depend on the block size.
"""

from dataclasses import replace
from fractions import Fraction

import numpy as np

from daskforest.core.dtypes import Array
from daskforest.core.errors import DataError
from daskforest.core.schema import Schema, WeightSummary
from daskforest.engine.scan import BlockRange, TableScan
from daskforest.kernels.common.hashing import derive_key
from daskforest.kernels.common.validation import mark_holdout_rows
from daskforest.metrics.exact_sums import compute_exact_sums, exact_sum_to_float
from daskforest.model.tree_params import TreeParams
from daskforest.store.blocks import Block

MIN_HOLDOUT_FRACTION = 1e-6

_HOLDOUT_SALT = 2  # of the seed
_NO_STRATUM = -1


def compute_strata(labels: Array | None, weights: Array, n_rows: int) -> Array:
    """Return int64[n_rows]: each row's class index, or 0 if `labels` is None, or -1 if the row has weight 0.

    `weights` is empty for unweighted rows.
    """
    strata = np.zeros(n_rows, np.int64) if labels is None else labels.astype(np.int64)
    return np.where(weights > 0, strata, _NO_STRATUM) if len(weights) else strata


def select_holdout_rows(strata: Array, earlier_row_counts: Array, fraction: float, seed: int) -> Array:
    """Return a boolean mask of the holdout rows, given the number of earlier rows in each stratum."""
    ratio = Fraction(float(fraction)).limit_denominator(round(1 / MIN_HOLDOUT_FRACTION))
    key = derive_key(seed, _HOLDOUT_SALT)
    is_holdout = np.empty(len(strata), bool)
    mark_holdout_rows(key, ratio.numerator, ratio.denominator, strata, earlier_row_counts.copy(), is_holdout)
    return is_holdout


class Holdout:
    """The holdout rows of one table. It stores counts for each block, from which any block's mask can be computed."""

    def __init__(self, scan: TableScan, fraction: float, seed: int, remedy: str) -> None:
        """Scan the table twice. If no row is held out, raise DataError with a message that ends in `remedy`."""
        metadata = scan.context.metadata
        runner = scan.runner
        self._fraction = fraction
        self._seed = seed
        self._block_rows = scan.table.block_rows
        self._is_regression = metadata.params.is_regression
        self._n_strata = max(len(metadata.classes), 1)
        self.cache_key = [float(fraction), seed]  # JSON values that identify the holdout of a given table

        tasks = scan.create_tasks(_count_stratum_rows, runner.count_live_threads(), runner.broadcast_value(self))
        row_counts = np.concatenate(runner.run_tasks(tasks))
        self._earlier_row_counts = row_counts.cumsum(axis=0) - row_counts  # int64[n_blocks, n_strata]

        tasks = scan.create_tasks(_count_holdout_rows, runner.count_live_threads(), runner.broadcast_value(self))
        holdout_counts, weight_sums = zip(*runner.run_tasks(tasks, "Choosing the holdout"), strict=True)
        # int64[n_blocks + 1]: the number of holdout rows before each block
        self.block_offsets = np.cumsum([0, *np.concatenate(holdout_counts)])
        self._training_weight_sums = np.sum(weight_sums, axis=0)  # an exact sum for each stratum
        n_holdout_rows = int(self.block_offsets[-1])
        self._n_training_rows = metadata.n_rows - n_holdout_rows
        if not n_holdout_rows:
            raise DataError(f"a holdout of {fraction:g} gets none of the {metadata.n_rows:,} sample(s); {remedy}")

    def _compute_block_strata(self, block: Block) -> Array:
        return compute_strata(None if self._is_regression else block.target, block.weights, block.n_rows)

    def compute_mask(self, first_row: int, block: Block) -> Array:
        """Return a boolean mask of the holdout rows. `first_row` must be the start of one of the table's blocks."""
        earlier_row_counts = self._earlier_row_counts[first_row // self._block_rows]
        return select_holdout_rows(self._compute_block_strata(block), earlier_row_counts, self._fraction, self._seed)

    def compute_training_weights(self, first_row: int, block: Block) -> Array:
        """Return the block's weights with 0 for the holdout rows. It is a `compute_block_weights` for `TreeContext`."""
        weights = block.weights if len(block.weights) else 1.0
        return ~self.compute_mask(first_row, block) * weights

    def build_training_schema(self, schema: Schema) -> Schema:
        """Return `schema` with the weight summary and class weight sums of `compute_training_weights`."""
        total_weight = exact_sum_to_float(self._training_weight_sums.sum())
        weights = schema.weights or WeightSummary(None, 1.0, 1.0, True)
        weights = replace(weights, min_weight=0.0, total_weight=total_weight)
        class_weights = tuple(schema.target.class_weights)
        if not self._is_regression:
            class_weights = tuple(map(exact_sum_to_float, self._training_weight_sums))
        return replace(schema, weights=weights, target=replace(schema.target, class_weights=class_weights))

    def build_training_params(self, params: TreeParams) -> TreeParams:
        """Return `params` with the number of training rows as the default size of a bootstrap sample."""
        if not params.bootstrap:
            return params
        return replace(params, max_samples=params.max_samples or self._n_training_rows)


def _count_stratum_rows(block_range: BlockRange, holdout: Holdout) -> Array:
    """Return int64[n_blocks, n_strata]."""
    row_counts = []
    for _, block in block_range.read_blocks():
        shifted_strata = holdout._compute_block_strata(block) + 1  # so that _NO_STRATUM is counted at index 0
        row_counts.append(np.bincount(shifted_strata, minlength=holdout._n_strata + 1)[1:])
    return np.array(row_counts)


def _count_holdout_rows(block_range: BlockRange, holdout: Holdout) -> tuple[list[int], Array]:
    """Return the number of holdout rows in each block, and the exact sum of the training weights of each stratum."""
    holdout_counts = []
    weight_sums = np.zeros(holdout._n_strata, object)
    for first_row, block in block_range.read_blocks():
        holdout_counts.append(int(holdout.compute_mask(first_row, block).sum()))
        weights = holdout.compute_training_weights(first_row, block)
        strata = holdout._compute_block_strata(block).clip(0)  # a row with no stratum has weight 0, so it adds nothing
        weight_sums += compute_exact_sums(weights, strata, holdout._n_strata)
    return holdout_counts, weight_sums
