"""The dimensions of a binned table, and the size estimates that planners derive from them.

The *statistics* of a node or histogram bin are its weight in each class or, for regression, its weight and the sum of
each target. A *record* is one row in the form in which a forest shuffles it into a bucket. A *mixture* is one entry of
a leaf that has several classes or targets.
"""

import math
from typing import NamedTuple

from daskforest.core.dtypes import SPLIT_DTYPE
from daskforest.core.schema import Schema
from daskforest.model.tree_params import TreeParams

LEAF_BYTES = SPLIT_DTYPE.itemsize + 16  # a leaf's two int64 values, and one split for each leaf

_VALUE_BYTES = 8  # an int64 or a float64
_MIXTURE_BYTES = 2 * _VALUE_BYTES
_SCHEMA_BYTES_PER_FEATURE = 64
_SCHEMA_BYTES_PER_COLUMN = 3
_SPARSE_INDEX_BYTES = 6  # for each entry: an int32 column index, and half a copy of it
_CLASS_INDEX_BYTES = 2
_LABEL_BYTES = 2 * _CLASS_INDEX_BYTES  # as stored, and as passed to kernels
_CONVERTED_VALUE_BYTES = 3 * _VALUE_BYTES  # a target or weight: as stored, during conversion, and as passed to kernels
_PACKED_SAMPLE_BYTES = 8
_MAX_DEPTH_EXPONENT = 62  # bounds 2**depth if the depth is unlimited

# Empirical ratios for unpruned trees on noisy data.
_BINARY_ROWS_PER_LEAF = 4
_MULTICLASS_ROWS_PER_LEAF = 2
_WORST_CASE_LEAF_FACTOR = 2
_ROWS_PER_FULL_BITSET = 20  # at most one split for this many rows has a bitset for the largest categorical feature
_WORST_CASE_BITSET_FACTOR = 4
_MIN_BITSET_BYTES = 8


class TableShape(NamedTuple):
    """Everything that a planner knows about a table."""

    n_rows: int
    n_features: int
    bin_index_bytes: int
    max_n_bins: int  # of any feature
    n_statistics: int
    n_entries: int | None = None  # None unless the table is sparse
    is_weighted: bool = False
    block_rows: int | None = None  # None unless the table is already binned
    n_columns: int = 0  # including constant columns, which are not features
    max_n_categories: int = 0  # of any categorical feature
    n_total_bins: int = 0  # of all features, plus `max_n_bins` of padding
    reading_bytes: int = 0  # the memory that binning needs in addition to its result
    parsing_bytes: int = 0  # the memory that parsing needed, before binning
    is_binned_locally: bool = True  # whether the coordinator bins the table; otherwise the workers do
    source_row_bytes: int = 0  # of a stored row if trees read a coarser or rotated copy of it, and otherwise 0
    rotation_bytes: int = 0  # the rotation matrices, and the memory needed to draw them
    n_raw_features: int = 0  # features whose raw values are read in addition to their bin indices

    @classmethod
    def from_schema(cls, schema: Schema, n_rows: int, n_entries: int | None, params: TreeParams | None) -> "TableShape":
        """Describe the table as it is stored. Without `params`, the target is counted as in regression."""
        n_statistics = 1 + schema.target.n_targets
        if params is not None and not params.is_regression and schema.target.classes is not None:
            n_statistics = len(schema.target.classes)
        has_class_weights = params is not None and params.class_weight is not None
        return cls(
            n_rows=n_rows,
            n_features=schema.n_features,
            bin_index_bytes=schema.bin_dtype.itemsize,
            max_n_bins=schema.max_n_bins,
            n_statistics=n_statistics,
            n_entries=n_entries,
            is_weighted=schema.weights is not None or has_class_weights,
            n_columns=schema.n_columns,
            max_n_categories=max(map(len, schema.categories.values()), default=0),
            n_total_bins=int(schema.n_bins.sum()) + schema.max_n_bins,
        )

    @property
    def is_sparse(self) -> bool:
        return self.n_entries is not None

    @property
    def row_bytes(self) -> int:
        """The mean size of a row's bin indices in one memory layout."""
        if self.n_entries is None:
            return self.n_features * self.bin_index_bytes
        row_offset_bytes = _VALUE_BYTES
        return row_offset_bytes + math.ceil(self.n_entries * (_SPARSE_INDEX_BYTES + self.bin_index_bytes) / self.n_rows)

    @property
    def histogram_bytes(self) -> int:
        """The size of one feature's histogram in a forest: the statistics and the row count of each bin."""
        return self.max_n_bins * (self.n_statistics + 1) * _VALUE_BYTES

    @property
    def schema_bytes(self) -> int:
        return _SCHEMA_BYTES_PER_FEATURE * self.n_features + _SCHEMA_BYTES_PER_COLUMN * self.n_columns

    @property
    def weight_bytes(self) -> int:
        """The size of a row's stored weight, which is 0 in an unweighted table."""
        return _VALUE_BYTES if self.is_weighted else 0

    def count_regression_targets(self, params: TreeParams) -> int:
        """Return the number of targets, or 0 for classification."""
        return self.n_statistics - 1 if params.is_regression else 0

    def compute_target_bytes(self, params: TreeParams) -> int:
        """Return the memory for a row's targets and weight, both as stored and as passed to kernels."""
        n_values = self.count_regression_targets(params)
        if self.is_weighted:
            n_values += 1
        return _LABEL_BYTES + _CONVERTED_VALUE_BYTES * n_values

    def compute_record_bytes(self, params: TreeParams) -> int:
        """Return the size of a row in a bucket."""
        return self.row_bytes + _PACKED_SAMPLE_BYTES + _VALUE_BYTES * self.count_regression_targets(params)

    def compute_store_bytes(self, params: TreeParams) -> int:
        """Return the uncompressed size of the binned table, without raw values."""
        target_bytes = _CLASS_INDEX_BYTES + _VALUE_BYTES * self.count_regression_targets(params)
        return self.n_rows * ((self.source_row_bytes or self.row_bytes) + target_bytes + self.weight_bytes)

    def estimate_binning_bytes(self, params: TreeParams) -> int:
        """Return the peak memory of binning the table into one process. Sparse blocks are copied to be joined."""
        n_copies = 2 if self.is_sparse else 1
        return self.reading_bytes + n_copies * self.compute_store_bytes(params)

    def estimate_in_bag_rows(self, params: TreeParams) -> int:
        """Return the expected number of distinct rows in a bootstrap sample."""
        return estimate_in_bag_rows(self.n_rows, params)

    def compute_max_leaves(self, params: TreeParams, n_rows: int) -> int:
        """Return the maximum number of leaves that the depth and size limits in `params` allow on `n_rows` rows."""
        min_leaf_rows = max(
            params.resolve_min_samples_leaf(self.n_rows), params.resolve_min_samples_split(self.n_rows) // 2
        )
        return max(1, min(n_rows // min_leaf_rows, compute_max_leaves_at_depth(params.effective_max_depth)))

    def estimate_tree_bytes(self, params: TreeParams, n_rows: int | None = None, is_worst_case: bool = False) -> int:
        """Estimate the size of a tree on noisy data or, if `is_worst_case`, on pure noise.

        `n_rows` is the size of a subtree's root. The default is a whole bootstrap sample.
        """
        n_rows = n_rows or self.estimate_in_bag_rows(params)
        n_pure_leaves = self._estimate_pure_leaves(params, n_rows, is_worst_case)
        n_leaves = max(1, min(n_pure_leaves, self.compute_max_leaves(params, n_rows)))

        n_targets = self.count_regression_targets(params)
        n_mixtures = 0
        if n_targets > 1:
            n_mixtures = n_leaves * n_targets
        elif not params.is_regression and n_leaves < n_pure_leaves:
            n_mixtures = min(n_leaves * self.n_statistics, n_rows)

        bitset_bytes = 0
        if self.max_n_categories:
            n_full_bitsets = min(n_leaves, n_rows // _ROWS_PER_FULL_BITSET)
            bitset_bytes = n_full_bitsets * self.max_n_categories // 8 + n_leaves * _MIN_BITSET_BYTES
        if not is_worst_case:
            bitset_bytes //= _WORST_CASE_BITSET_FACTOR
        return n_leaves * LEAF_BYTES + n_mixtures * _MIXTURE_BYTES + bitset_bytes

    def _estimate_pure_leaves(self, params: TreeParams, n_rows: int, is_worst_case: bool) -> int:
        """Estimate the leaf count of a tree that is split until every leaf is pure."""
        if params.is_regression:
            return n_rows
        rows_per_leaf = _BINARY_ROWS_PER_LEAF if self.n_statistics == 2 else _MULTICLASS_ROWS_PER_LEAF
        leaf_factor = _WORST_CASE_LEAF_FACTOR if is_worst_case else 1
        return leaf_factor * n_rows // rows_per_leaf


def compute_max_leaves_at_depth(max_depth: int) -> int:
    """Return the leaf count of a complete binary tree, capped so that it fits an int64."""
    return int(2 ** min(max_depth, _MAX_DEPTH_EXPONENT))


def estimate_in_bag_rows(n_rows: int, params: TreeParams) -> int:
    """Return the expected number of distinct rows in a bootstrap sample, or `n_rows` without bootstrap sampling."""
    n_draws = params.compute_bootstrap_size(n_rows)
    if n_draws is None:
        return n_rows
    return math.ceil(-n_rows * math.expm1(-n_draws / n_rows))
