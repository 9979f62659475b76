"""One pass over a binned table that counts the rows in each bin and samples distinct rows.

Coarser bins and rotations are both derived from the result. The sample is the rows with the lowest hashes of their bin
indices, so it has no duplicates and does not depend on how the table is divided among tasks.
"""

from typing import NamedTuple

import numpy as np

from daskforest.core.dtypes import Array
from daskforest.core.schema import Schema
from daskforest.engine.scan import BlockRange, TableScan
from daskforest.kernels.ingest.rebinning import count_bin_indices, hash_rows
from daskforest.model.rotation import to_dense_binned
from daskforest.store.blocks import BinnedMatrix

_MAX_DENSE_VALUES = 2**20  # of a sparse block that are converted to dense form at a time


class BinCounts(NamedTuple):
    """The result of the pass. Rows of weight 0 are excluded, because they must not influence any bin."""

    counts: Array  # int64: the bins of feature f start at `compute_bin_offsets(schema)[f]`
    sample_rows: Array  # dense bin indices [n_sampled_rows, n_features]
    sample_hashes: Array  # int64[n_sampled_rows], ascending

    def merge_sample_rows(self, rows: Array, hashes: Array, sample_size: int) -> "BinCounts":
        """Return a copy whose sample is the `sample_size` lowest distinct hashes of this sample and of `rows`."""
        if len(self.sample_hashes) == sample_size:
            candidates = np.flatnonzero(hashes < self.sample_hashes[-1])
            rows = rows[candidates]
            hashes = hashes[candidates]
        distinct_hashes, first_indices = np.unique(np.append(self.sample_hashes, hashes), return_index=True)
        sample_rows = np.concatenate([self.sample_rows, rows])[first_indices[:sample_size]]
        return BinCounts(self.counts, sample_rows, distinct_hashes[:sample_size])


def compute_bin_offsets(schema: Schema) -> Array:
    """Return int64[n_features + 1]: where each feature's bins start in an array over the bins of all features.

    The last feature gets `max_n_bins` entries. A store validates bin indices only against that bound, so this keeps
    every offset plus bin index inside the array.
    """
    return np.cumsum([0, *schema.n_bins[:-1], schema.max_n_bins], dtype=np.int64)


def compute_bin_counts(scan: TableScan, hashed_features: Array, sample_size: int) -> BinCounts:
    """Count all bins, and sample rows that differ in `hashed_features`. If that is empty, so is the sample."""
    n_tasks = scan.runner.count_live_threads()
    tasks = scan.create_tasks(_count_bins, n_tasks, hashed_features=hashed_features, sample_size=sample_size)
    results: list[BinCounts] = scan.runner.run_tasks(tasks, "Counting bins")
    merged = results[0]
    for result in results[1:]:
        merged = merged._replace(counts=merged.counts + result.counts)
        merged = merged.merge_sample_rows(result.sample_rows, result.sample_hashes, sample_size)
    return merged


def _count_bins(block_range: BlockRange, hashed_features: Array, sample_size: int) -> BinCounts:
    schema = block_range.context.schema
    bin_offsets = compute_bin_offsets(schema)
    batch_rows = 1 + _MAX_DENSE_VALUES // schema.n_features
    result = BinCounts(
        counts=np.zeros(bin_offsets[-1], np.int64),
        sample_rows=np.empty((0, schema.n_features), schema.bin_dtype),
        sample_hashes=np.empty(0, np.int64),
    )
    for _, block in block_range.read_blocks():
        X_binned = block.X_binned[np.flatnonzero(block.weights)] if len(block.weights) else block.X_binned
        _add_bin_counts(X_binned, schema, bin_offsets, result.counts)
        if not len(hashed_features):
            continue
        for start in range(0, X_binned.shape[0], batch_rows):
            rows = to_dense_binned(X_binned[start : start + batch_rows], schema.zero_bin_indices)
            hashes = np.empty(len(rows), np.int64)
            hash_rows(rows, hashed_features, hashes)
            result = result.merge_sample_rows(rows, hashes, sample_size)
    return result


def _add_bin_counts(X_binned: BinnedMatrix, schema: Schema, bin_offsets: Array, counts: Array) -> None:
    if isinstance(X_binned, np.ndarray):
        count_bin_indices(X_binned, bin_offsets, counts)
        return
    np.add.at(counts, bin_offsets[X_binned.indices] + X_binned.data, 1)
    # A row with no entry for a feature is in that feature's bin for zero.
    entry_counts = np.bincount(X_binned.indices, minlength=schema.n_features)
    counts[bin_offsets[:-1] + schema.zero_bin_indices] += X_binned.shape[0] - entry_counts
