"""Convert raw values to bin indices. Training and prediction both use this, so a value always takes the same path.

A categorical column with n categories has the bin indices 1 to n for them, and n + 1 for any other value. A *pooled*
column had more categories than bins, so its rare categories use n + 1 too.
"""

import logging
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import scipy.sparse

from daskforest.core.batch import Batch
from daskforest.core.dtypes import (
    MISSING_BIN,
    SPARSE_PADDING,
    Array,
    DenseOrSparseView,
    SparseView,
    create_row_major_view,
)
from daskforest.core.errors import DataError
from daskforest.core.letter_case import replace_aliases
from daskforest.core.schema import Schema
from daskforest.kernels.ingest.binning import (
    EdgeSearchTrees,
    bin_dense_values,
    bin_sparse_values,
    build_edge_search_trees,
)
from daskforest.store.blocks import BinnedMatrix

logger = logging.getLogger(__name__)

_MIN_UNSEEN_ROWS_FOR_WARNING = 20


class BinEncoder:
    """Bins batches of raw rows by the edges and categories of `schema`."""

    def __init__(self, schema: Schema) -> None:
        self.schema = schema
        self._categories = {column: pa.array(names, pa.large_string()) for column, names in schema.categories.items()}
        self._search_trees_by_dtype: dict[np.dtype, EdgeSearchTrees] = {}
        # An edge with a residual is an integer that float64 cannot represent, so its column needs exact comparisons.
        exact_features = np.searchsorted(schema.edge_offsets, np.flatnonzero(schema.edge_residuals), side="right") - 1
        self._exact_columns = set(schema.feature_columns[exact_features].tolist())

    def encode(self, batch: Batch) -> BinnedMatrix:
        """Return the bin indices [n_rows, n_features], in CSR form if the batch is sparse."""
        if batch.is_sparse:
            return self._encode_sparse_values(batch.numeric_values)
        schema = self.schema
        X_binned = np.empty((batch.n_rows, schema.n_features), schema.bin_dtype)
        self._bin_numeric_values(batch.numeric_values, X_binned)
        for column in self._exact_columns.union(batch.integer_residuals):
            feature = schema.get_feature_index(column)
            if feature is not None:
                X_binned[:, feature] = self._bin_exact_values(batch.get_exact_values(column), feature)
        for column in self._categories:
            X_binned[:, schema.get_feature_index(column)] = self._bin_categories(batch, column)
        return X_binned

    def _bin_numeric_values(self, values: Array, out: Array) -> None:
        schema = self.schema
        search_trees = self._search_trees_by_dtype.get(values.dtype)
        if search_trees is None:
            search_trees = build_edge_search_trees(schema.bin_edges, schema.edge_offsets, values.dtype)
            self._search_trees_by_dtype[values.dtype] = search_trees
        bin_dense_values(values, schema.feature_columns, search_trees, out)

    def _bin_exact_values(self, values: Array, feature: int) -> Array:
        """Bin complex numbers that hold a rounded value and its residual. NumPy orders them lexicographically."""
        schema = self.schema
        edge_range = slice(*schema.edge_offsets[feature : feature + 2])
        residuals = schema.edge_residuals[edge_range] if len(schema.edge_residuals) else 0
        edges = schema.bin_edges[edge_range] + 1j * residuals
        return np.where(np.isnan(values), MISSING_BIN, 1 + np.searchsorted(edges, values))

    def _bin_categories(self, batch: Batch, column: int) -> Array:
        """Return the bin indices of a categorical column, and log a warning if no value is a known category."""
        n_categories = len(self._categories[column])
        names, name_indices = batch.categorical_columns[column]
        bin_index_by_name = self.find_category_indices(column, names).fill_null(n_categories).to_numpy() + 1
        bin_index_by_name[names.is_null().to_numpy(zero_copy_only=False)] = MISSING_BIN
        bin_indices = bin_index_by_name[name_indices]
        n_unseen = np.count_nonzero(bin_indices > n_categories)
        if (
            n_unseen >= _MIN_UNSEEN_ROWS_FOR_WARNING
            and n_unseen == np.count_nonzero(bin_indices)
            and column not in self.schema.pooled_columns
        ):
            logger.warning(
                "No value of %r is a category seen in training; check the column's spelling and format",
                self.schema.get_column_name(column),
            )
        return bin_indices

    def find_category_indices(self, column: int, names: pa.Array) -> pa.Array:
        """Return each name's index in the column's categories, or null.

        A name without an exact match is tried in lower case and then with leading zeros, where that is unambiguous.
        """
        aliases = self.schema.text_formats.category_aliases.get(column)
        if aliases:
            names = replace_aliases(names, aliases)
        indices = pc.index_in(names, self._categories[column])
        if indices.null_count > names.null_count and column in self._lowercase_categories:
            indices = pc.coalesce(indices, pc.index_in(pc.utf8_lower(names), self._lowercase_categories[column]))
        if indices.null_count > names.null_count and column in self._zero_padded_widths:  # pandas reads 02134 as 2134
            padded_names = pc.ascii_lpad(names, self._zero_padded_widths[column], "0")
            padded_names = pc.if_else(pc.ascii_is_decimal(names), padded_names, names)
            indices = pc.coalesce(indices, pc.index_in(padded_names, self._categories[column]))
        return indices

    @cached_property
    def _lowercase_categories(self) -> dict[int, pa.Array]:
        """The categories in lower case, for the columns in which no two differ only by case.

        That is unknown for a pooled column, unless profiling merged its case variants into aliases.
        """
        excluded_columns = set(self.schema.pooled_columns) - self.schema.text_formats.category_aliases.keys()
        lowercase_categories = {}
        for column, names in self._categories.items():
            if column in excluded_columns:
                continue
            lowercase_names = pc.utf8_lower(names)
            if len(lowercase_names.unique()) == len(lowercase_names):
                lowercase_categories[column] = lowercase_names
        return lowercase_categories

    @cached_property
    def _zero_padded_widths(self) -> dict[int, int]:
        """The digit count of each column whose numeric categories are zero-padded to one width, as ZIP codes are."""
        width_by_column = {}
        for column, names in self.schema.categories.items():
            numeric_names = [name for name in names if name.isascii() and name.isdigit()]
            widths = {len(name) for name in numeric_names}
            if len(widths) == 1 and max(widths) > 1 and min(numeric_names).startswith("0"):
                width_by_column[column] = max(widths)
        return width_by_column

    @cached_property
    def _one_based_feature_indices(self) -> Array:
        """int32[n_columns]: each column's feature index plus 1, or 0 if it is not a feature."""
        feature_indices = np.zeros(self.schema.n_columns, np.int32)
        feature_indices[self.schema.feature_columns] = np.arange(1, self.schema.n_features + 1, dtype=np.int32)
        return feature_indices

    def _encode_sparse_values(self, matrix: scipy.sparse.csr_array) -> scipy.sparse.csr_array:
        """Bin the stored entries, and drop those that are not of a feature or that fall in the bin of zero."""
        schema = self.schema
        if schema.categories:
            raise DataError("a sparse table cannot hold categories; pass X as a dense array or a frame")
        features = self._one_based_feature_indices[matrix.indices] - 1
        entry_indices = np.flatnonzero(features >= 0)
        features = features[entry_indices]
        bin_indices = np.empty(len(entry_indices), schema.bin_dtype)
        bin_sparse_values(features, matrix.data[entry_indices], schema.bin_edges, schema.edge_offsets, bin_indices)
        is_stored = bin_indices != schema.zero_bin_indices[features]
        row_offsets = np.searchsorted(entry_indices[is_stored], matrix.indptr).astype(np.int32)
        shape = (matrix.shape[0], schema.n_features)
        return scipy.sparse.csr_array((bin_indices[is_stored], features[is_stored], row_offsets), shape)


def create_binned_view(
    X_binned: BinnedMatrix, targets: Array, schema: Schema, with_columns: bool = False
) -> DenseOrSparseView:
    """Return a row-major view for the kernels. With `with_columns`, a sparse view also has its entries in CSC form."""
    if isinstance(X_binned, np.ndarray):
        return create_row_major_view(X_binned, targets)
    features = np.zeros(X_binned.nnz + SPARSE_PADDING, np.uint32)
    features[: X_binned.nnz] = X_binned.indices
    row_fields = (X_binned.indptr.astype(np.int64), features, X_binned.data, schema.zero_bin_indices, targets)
    if not with_columns:
        return SparseView(*row_fields, np.empty(0, np.int64), np.empty(0, np.uint32), X_binned.data[:0])
    csc_matrix = X_binned.tocsc()
    column_rows = csc_matrix.indices.astype(np.int32, copy=False).view(np.uint32)
    return SparseView(*row_fields, csc_matrix.indptr.astype(np.int64), column_rows, csc_matrix.data)
