"""Detect training rows in a table that is being scored.

A model stores `row_hashes`: 32-bit hashes of the bin indices and target of evenly sampled training rows, in row order.
Scoring hashes every row of its table and looks the hashes up among those *stored* hashes.
"""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from daskforest.core.dtypes import Array
from daskforest.core.schema import Schema
from daskforest.engine.context import TreeContext
from daskforest.engine.scan import BlockRange, TableScan
from daskforest.ingestion.profiling import sample_row_indices
from daskforest.model.base import Model
from daskforest.runtime.runner import Runner
from daskforest.store.blocks import BinnedMatrix, BinnedTable, Block, InMemoryTable, RawBlock

NO_HASH = 0  # the hash of a row of weight 0; all other hashes are odd

_MAX_HASHED_ROWS = 2048
_MAX_RETAINED_HASHES = 2**15  # the expected number of the scored table's hashes that are kept to count its duplicates
_SIGNIFICANCE_LEVEL = 1e-6


def _mix_bits(values: Array) -> Array:
    """Apply the SplitMix64 output function to a uint64 array."""
    values = (values + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15)
    values = (values ^ (values >> 30)) * np.uint64(0xBF58476D1CE4E5B9)
    values = (values ^ (values >> 27)) * np.uint64(0x94D049BB133111EB)
    return values ^ (values >> 31)


def hash_features(encoded_rows: BinnedMatrix | RawBlock, schema: Schema) -> Array:
    """Return uint32[n_rows] for the output of a model's encoder.

    The hash is of a weighted sum of each bin index minus that of the bin for zero. Omitted entries add nothing to that
    sum, so the dense and sparse forms of a row have the same hash.
    """
    X_binned = encoded_rows.X_binned if isinstance(encoded_rows, RawBlock) else encoded_rows
    if isinstance(X_binned, np.ndarray):
        multipliers = _mix_bits(np.arange(schema.n_features, dtype=np.uint64))
        zero_row_sum = schema.zero_bin_indices @ multipliers
        row_sums = np.einsum("ij,j->i", X_binned[:, : schema.n_features], multipliers) - zero_row_sum
    else:
        differences = X_binned.data.astype(np.uint64) - schema.zero_bin_indices[X_binned.indices]
        terms = differences * _mix_bits(X_binned.indices.astype(np.uint64))
        row_sums = np.diff(np.insert(terms.cumsum(), 0, 0)[X_binned.indptr])
    return (_mix_bits(row_sums) >> 32).astype(np.uint32)


def hash_rows(feature_hashes: Array, true_targets: Array, weights: Array | None) -> Array:
    """Return uint32[n_rows], from `hash_features` and either class indices or target values [n_rows, n_targets]."""
    hashes: Array = feature_hashes.astype(np.uint64)
    with np.errstate(over="ignore"):  # as float32, a target keeps its hash when a file format stores it as float32
        targets = true_targets.astype(np.float32)
    for target in np.atleast_2d(targets.T):
        hashes = _mix_bits(hashes << 32 | target.view(np.uint32)) >> 32
    hashes = hashes.astype(np.uint32) | 1
    if weights is None or not len(weights):
        return hashes
    return np.where(weights > 0, hashes, NO_HASH)


def select_hashed_rows(n_rows: int) -> Array:
    """Return the ascending indices of the training rows whose hashes a model stores."""
    return sample_row_indices(n_rows, min(n_rows, _MAX_HASHED_ROWS))


def hash_training_rows(table: BinnedTable, context: TreeContext, schema: Schema, runner: Runner) -> Array:
    """Return the `row_hashes` of a training table. `context.prepare_block` must give the bin indices of `schema`."""
    row_indices = select_hashed_rows(table.n_rows)
    if isinstance(table, InMemoryTable):
        return _hash_block(context.prepare_block(0, table.full_block.take(row_indices)), context, schema)
    scan = TableScan(table, context, runner)
    tasks = scan.create_tasks(
        _hash_sampled_rows, runner.count_live_threads(), runner.broadcast_value(schema), row_indices=row_indices
    )
    return np.concatenate(runner.run_tasks(tasks))


def _hash_block(block: Block, context: TreeContext, schema: Schema) -> Array:
    return hash_rows(hash_features(block.X_binned, schema), context.get_true_targets(block), block.weights)


def _hash_sampled_rows(block_range: BlockRange, schema: Schema, row_indices: Array) -> Array:
    hashes = []
    for first_row, block in block_range.read_blocks():
        start, stop = row_indices.searchsorted([first_row, first_row + block.n_rows])
        sample = block.take(row_indices[start:stop] - first_row)
        hashes.append(_hash_block(sample, block_range.context, schema))
    return np.concatenate(hashes)


class TrainingOverlap(NamedTuple):
    """How a table relates to a model's training data."""

    is_training_data: bool | None  # it has the training rows, in their order; None if that cannot be determined
    fraction: float  # the estimated fraction of its rows that are training rows; 0 without significant evidence

    def format_warning(self) -> str | None:
        """Return a warning that the scores are optimistic, or None if there is no evidence of overlap."""
        if self.is_training_data is None:
            return "The table has as many rows as the training data; if it is that data, the scores are optimistic"
        if self.is_training_data:
            return "This is the training data, so scores from the whole model are optimistic; use held-out rows"
        if self.fraction:
            return (
                f"About {self.fraction:.0%} of the rows are training data, so scores are optimistic; use held-out rows"
            )
        return None


class OverlapCounter:
    """Accumulates the matches between a table's row hashes and a model's `row_hashes`, in bounded memory."""

    def __init__(self, model: Model, n_rows: int) -> None:
        """`n_rows` is the size of the scored table. A model without `row_hashes` matches nothing."""
        row_hashes = model.artifacts.row_hashes
        self._stored_hashes = np.empty(0, np.uint32) if row_hashes is None else row_hashes
        self._n_training_rows = model.metadata.n_rows
        self._is_same_size = n_rows == self._n_training_rows
        self._stored_row_indices = sample_row_indices(self._n_training_rows, len(self._stored_hashes))
        # Each distinct stored hash, and its number of occurrences among the stored hashes and in the table.
        self._distinct_hashes, self._stored_counts = np.unique(
            self._stored_hashes[self._stored_hashes != NO_HASH], return_counts=True
        )
        self._match_counts = np.zeros(len(self._distinct_hashes), np.int64)
        # The table's hashes in the lowest part of the hash range are retained, with their numbers of occurrences.
        self._retained_fraction = min(1.0, _MAX_RETAINED_HASHES / max(n_rows, 1))
        self._retained_hashes: Array = np.empty(0, np.uint32)
        self._retained_counts: Array = np.empty(0)
        self._n_aligned_rows = 0  # stored hashes that the table has at the same row index
        self._n_hashed_rows = 0

    def update(self, hashes: Array, row_indices: Array) -> None:
        """Add rows of the table, given their `hash_rows` and their ascending indices."""
        has_hash = hashes != NO_HASH
        row_indices = row_indices[has_hash]
        hashes = hashes[has_hash]
        if not len(self._distinct_hashes) or not len(hashes):
            return
        self._n_hashed_rows += len(hashes)
        nearest = row_indices.searchsorted(self._stored_row_indices).clip(max=len(hashes) - 1)
        is_aligned = (row_indices[nearest] == self._stored_row_indices) & (hashes[nearest] == self._stored_hashes)
        self._n_aligned_rows += int(is_aligned.sum())
        hashes = np.sort(hashes)
        match_starts = hashes.searchsorted(self._distinct_hashes, "left")
        match_stops = hashes.searchsorted(self._distinct_hashes, "right")
        self._match_counts += match_stops - match_starts
        retained_hashes = hashes[hashes < self._retained_fraction * 2**32]
        self._retain_hashes(retained_hashes, np.ones(len(retained_hashes)))

    def _retain_hashes(self, hashes: Array, counts: Array) -> None:
        self._retained_hashes, inverse = np.unique(np.append(self._retained_hashes, hashes), return_inverse=True)
        self._retained_counts = np.bincount(inverse, np.append(self._retained_counts, counts))

    def merge(self, counters: Iterable["OverlapCounter"]) -> None:
        """Add the counts of other row ranges of the same table."""
        for counter in counters:
            self._n_hashed_rows += counter._n_hashed_rows
            self._n_aligned_rows += counter._n_aligned_rows
            self._match_counts += counter._match_counts
            self._retain_hashes(counter._retained_hashes, counter._retained_counts)

    def compute(self) -> TrainingOverlap:
        """Compare the matches with those that two independent samples of one distribution would have by chance.

        A match is a hash that occurs once in the stored sample and once in the table. By chance, a pair of rows from
        the two matches no more often than a pair within either, so the duplicates within them give the baseline.
        """
        if self._is_same_size and not len(self._stored_hashes):
            return TrainingOverlap(None, 0.0)
        n_stored = int(self._stored_counts.sum())
        if self._is_same_size and n_stored > 0 and self._n_aligned_rows == n_stored:
            return TrainingOverlap(True, 1.0)
        n_matches = int(np.count_nonzero((self._stored_counts == 1) & (self._match_counts == 1)))
        if not n_matches:
            return TrainingOverlap(False, 0.0)
        from scipy.special import bdtrc  # the binomial survival function; the module is slow to import

        n_duplicates = int(np.count_nonzero(self._stored_counts == 2) + np.count_nonzero(self._retained_counts == 2))
        n_cross_pairs = n_stored * self._n_hashed_rows
        n_inner_pairs = (n_stored**2 + self._retained_fraction * self._n_hashed_rows**2) / 2
        p_value = bdtrc(n_matches - 1, n_matches + n_duplicates, n_cross_pairs / (n_cross_pairs + n_inner_pairs))
        if p_value > _SIGNIFICANCE_LEVEL:
            return TrainingOverlap(False, 0.0)
        n_excess_matches = n_matches - n_duplicates * n_cross_pairs / n_inner_pairs
        n_shared_rows = n_excess_matches / len(self._stored_hashes) * self._n_training_rows
        return TrainingOverlap(False, round(min(1.0, n_shared_rows / self._n_hashed_rows), 2))
