"""Reduce the number of bins of a table that is already binned, without reading its raw values again.

The table's bins are the *fine* bins, and the result's are the *coarse* bins. A numeric feature merges adjacent bins. A
categorical feature keeps its most frequent categories, and pools the others into its last bin.
"""

from dataclasses import replace

import numpy as np
import scipy.sparse

from daskforest.core.dtypes import Array
from daskforest.core.params import BinningParams
from daskforest.core.schema import Schema
from daskforest.engine.bin_counts import compute_bin_offsets
from daskforest.ingestion.bin_edges import estimate_bin_values, select_boundaries
from daskforest.kernels.ingest.rebinning import remap_bin_indices
from daskforest.store.blocks import BinnedMatrix


class BinCoarsener:
    """A function from fine bin indices to those of the coarse `schema`.

    The coarse edges are a subset of the fine edges. So binning a raw value with `schema` gives the same index as
    binning it with the fine schema and then coarsening.
    """

    def __init__(self, fine_schema: Schema, bin_counts: Array, max_bins: int) -> None:
        """`bin_counts` is `BinCounts.counts` of the table."""
        bin_offsets = compute_bin_offsets(fine_schema)
        coarse_indices = np.arange(bin_offsets[-1]) - np.repeat(bin_offsets[:-1], np.diff(bin_offsets))  # identity
        is_edge_kept = np.ones(len(fine_schema.bin_edges), bool)
        categories = dict(fine_schema.categories)
        pooled_columns = set(fine_schema.pooled_columns)
        for feature in np.flatnonzero(fine_schema.n_bins - 1 > max_bins).tolist():
            # These are all of the feature's bins except the first, which is for missing values.
            bins = slice(bin_offsets[feature] + 1, bin_offsets[feature] + fine_schema.n_bins[feature])
            column = int(fine_schema.feature_columns[feature])
            if column in categories:
                kept_categories = _select_categories(bin_counts[bins], max_bins)
                categories[column] = tuple(categories[column][index] for index in kept_categories)
                pooled_columns.add(column)
                coarse_indices[bins] = len(kept_categories) + 1
                coarse_indices[bins][kept_categories] = np.arange(1, len(kept_categories) + 1)
            else:
                edges = slice(fine_schema.edge_offsets[feature], fine_schema.edge_offsets[feature + 1])
                kept_edges = _select_edges(fine_schema.bin_edges[edges], bin_counts[bins], max_bins)
                is_edge_kept[edges] = False
                is_edge_kept[edges][kept_edges] = True
                coarse_indices[bins] = np.cumsum([1, *is_edge_kept[edges]])
        edge_residuals = fine_schema.edge_residuals
        self.schema = replace(
            fine_schema,
            bin_edges=fine_schema.bin_edges[is_edge_kept],
            edge_offsets=np.searchsorted(np.flatnonzero(is_edge_kept), fine_schema.edge_offsets).astype(np.int64),
            edge_residuals=edge_residuals[is_edge_kept] if len(edge_residuals) else edge_residuals,
            categories=categories,
            pooled_columns=tuple(sorted(pooled_columns)),
            max_bins=max_bins,
        )
        self._bin_offsets = bin_offsets
        # Clipping affects only the padding after the last feature's bins.
        self._coarse_indices = coarse_indices.clip(max=self.schema.max_n_bins - 1).astype(self.schema.bin_dtype)

    def __call__(self, X_binned: BinnedMatrix) -> BinnedMatrix:
        """Return a new matrix of coarse bin indices, dense or sparse like `X_binned`."""
        if isinstance(X_binned, np.ndarray):
            X_coarse = np.empty(X_binned.shape, self.schema.bin_dtype)
            remap_bin_indices(X_binned, self._bin_offsets, self._coarse_indices, X_coarse)
            return X_coarse
        features = X_binned.indices
        bin_indices = self._coarse_indices[self._bin_offsets[features] + X_binned.data]
        # An entry whose bin was merged with the bin for zero is no longer stored.
        kept_entries = np.flatnonzero(bin_indices != self.schema.zero_bin_indices[features])
        row_offsets = np.searchsorted(kept_entries, X_binned.indptr).astype(X_binned.indptr.dtype)
        return scipy.sparse.csr_array((bin_indices[kept_entries], features[kept_entries], row_offsets), X_binned.shape)


def _select_categories(bin_counts: Array, max_bins: int) -> Array:
    """Return the ascending indices of the most frequent categories. The last of `bin_counts` is the pooled bin."""
    by_frequency = np.argsort(-bin_counts[:-1], kind="stable")
    return np.sort(by_frequency[: BinningParams(max_bins).max_categories])


def _select_edges(edges: Array, bin_counts: Array, max_bins: int) -> Array:
    """Return the indices of the fine edges to keep, by the rule that selects edges between raw values."""
    occupied_bins = np.flatnonzero(bin_counts)
    bin_values = estimate_bin_values(edges)[occupied_bins]
    cumulative_counts = np.cumsum([0, *bin_counts[occupied_bins]], dtype=np.float64)
    boundaries = select_boundaries(bin_values, cumulative_counts, max_bins)
    # If empty bins lie between two occupied bins, keep the middle one of the edges between them.
    return (occupied_bins[boundaries - 1] + occupied_bins[boundaries] - 1) // 2
