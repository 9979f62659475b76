"""The rotations of a random rotation ensemble, which convert a row's bin indices to those that its trees read.

Each rotated feature's bin index is replaced by a representative value. That vector is multiplied by a rotation matrix
and binned again. A tree's features are, in order: the rotated features, the *passthrough* features, which are not
rotated, and a *missing indicator* for each rotated feature that had missing values in training.
"""

from dataclasses import dataclass, replace

import numpy as np

from daskforest.core.arithmetic import divide_rounding_up
from daskforest.core.dtypes import MAX_BINS, Array
from daskforest.core.schema import ColumnType, Schema
from daskforest.kernels.ingest.binning import bin_dense_values, build_edge_search_trees
from daskforest.kernels.ingest.rotation import ROTATION_TILE_ROWS, copy_passthrough_features, rotate_rows
from daskforest.model.array_checks import check_array_layout, check_index_range
from daskforest.store.blocks import BinnedMatrix

MAX_ROTATED_FEATURES = 2048

_VALUES_PER_BATCH = 2**16  # so that rotated values stay in the CPU cache until they are binned
_MIN_TILES_PER_BATCH = 4


@dataclass(frozen=True, eq=False)
class Rotations:
    """The matrices and bin edges of all rotations of a model."""

    features: Array  # int64[n_rotated], ascending: the features that are rotated
    missing_indicator_features: Array  # int64: those of `features` that had missing values in training
    bin_values: Array  # float32[n_rotated, max_n_bins]: the scaled value that represents each bin
    matrices: Array  # float32[n_rotations, n_rotated, n_rotated]
    edges: Array  # float32[n_rotations, n_rotated, n_edges]: ascending, and padded with infinity

    def __len__(self) -> int:
        return len(self.matrices)

    @property
    def n_bytes(self) -> int:
        """The total size of the arrays."""
        arrays = (self.features, self.missing_indicator_features, self.bin_values, self.matrices, self.edges)
        return sum(array.nbytes for array in arrays)

    def slice_rotations(self, start: int, stop: int) -> "Rotations":
        """Return the rotations from `start` to `stop`, without copying."""
        return replace(self, matrices=self.matrices[start:stop], edges=self.edges[start:stop])

    def validate_arrays(self, schema: Schema) -> None:
        """Raise ValueError if a kernel could index out of bounds with these arrays."""
        n_rotated = len(self.features)
        n_indicators = len(self.missing_indicator_features)
        n_edges = self.edges.shape[-1]
        check_array_layout("rotation_features", self.features, np.int64, (n_rotated,))
        check_array_layout("rotation_gappy", self.missing_indicator_features, np.int64, (n_indicators,))
        check_array_layout("rotation_values", self.bin_values, np.float32, (n_rotated, schema.max_n_bins))
        check_array_layout("rotation_matrices", self.matrices, np.float32, (len(self), n_rotated, n_rotated))
        check_array_layout("rotation_edges", self.edges, np.float32, (len(self), n_rotated, n_edges))
        check_index_range("rotation_features", self.features, schema.n_features)
        check_index_range("rotation_gappy", self.missing_indicator_features, schema.n_features)
        min_increment = np.diff(self.features).min(initial=1)
        if min_increment < 1:
            raise ValueError(f"array 'rotation_features' has an increment of {min_increment}; expected at least 1")
        if not 0 < n_edges < MAX_BINS:
            raise ValueError(f"array 'rotation_edges' has {n_edges} edges per feature; expected 1 to {MAX_BINS - 1}")

    def _find_passthrough_features(self, n_features: int) -> Array:
        is_passthrough = np.ones(n_features, bool)
        is_passthrough[self.features] = False
        return np.flatnonzero(is_passthrough)

    def build_tree_schema(self, schema: Schema) -> Schema:
        """Return the schema of the trees' features. All rotations share it, so its edge values are placeholders."""
        n_rotated = len(self.features)
        passthrough_features = self._find_passthrough_features(schema.n_features)
        passthrough_columns = schema.feature_columns[passthrough_features]
        edge_counts = [
            [self.edges.shape[-1]] * n_rotated,
            np.diff(schema.edge_offsets)[passthrough_features],
            [1] * len(self.missing_indicator_features),
        ]
        edge_offsets = np.concatenate([[0], *edge_counts]).cumsum().astype(np.int64)
        column_types = np.full(len(edge_offsets) - 1, ColumnType.NUMBER, np.uint8)
        column_types[n_rotated : n_rotated + len(passthrough_columns)] = schema.column_types[passthrough_columns]
        categories = {
            tree_column: schema.categories[column]
            for tree_column, column in enumerate(passthrough_columns.tolist(), n_rotated)
            if column in schema.categories
        }
        return replace(
            schema,
            column_names=None,
            column_types=column_types,
            feature_columns=np.arange(len(column_types)),
            bin_edges=np.zeros(edge_offsets[-1]),
            edge_offsets=edge_offsets,
            edge_residuals=np.empty(0),
            density=1.0,
            categories=categories,
            pooled_columns=(),
        )

    def rotate_features(self, X_binned: Array, matrix: Array) -> Array:
        """Return the rotated values, float32[n_rotated, n_rows], of dense bin indices."""
        n_rotated = len(self.features)
        # With an odd number of tiles, the rows of `out` do not all map to the same set of the CPU cache.
        n_tiles = divide_rounding_up(len(X_binned), ROTATION_TILE_ROWS) | 1
        out = np.empty((n_rotated, n_tiles * ROTATION_TILE_ROWS), np.float32)
        tile_buffer = np.zeros(n_rotated * ROTATION_TILE_ROWS, np.float32)
        rotate_rows(X_binned, self.features, self.bin_values, matrix, tile_buffer, out)
        return out[:, : len(X_binned)]

    def rotate_and_bin(
        self, X_binned: BinnedMatrix, rotation_index: int, zero_bin_indices: Array, bin_dtype: np.dtype
    ) -> Array:
        """Return the dense bin indices [n_rows, n_tree_features] that the trees of one rotation read."""
        n_rows, n_features = X_binned.shape
        _, n_rotated, n_edges = self.edges.shape
        edge_offsets = np.arange(n_rotated + 1) * n_edges
        search_trees = build_edge_search_trees(self.edges[rotation_index].reshape(-1), edge_offsets, np.float32)
        matrix = self.matrices[rotation_index]
        rotated_columns = np.arange(n_rotated)
        passthrough_features = self._find_passthrough_features(n_features)
        tiles_per_batch = max(_VALUES_PER_BATCH // n_features // ROTATION_TILE_ROWS, _MIN_TILES_PER_BATCH)
        batch_rows = tiles_per_batch * ROTATION_TILE_ROWS
        out = np.empty((n_rows, n_features + len(self.missing_indicator_features)), bin_dtype)
        for start in range(0, n_rows, batch_rows):
            batch = to_dense_binned(X_binned[start : start + batch_rows], zero_bin_indices)
            batch_out = out[start : start + batch_rows]
            bin_dense_values(self.rotate_features(batch, matrix).T, rotated_columns, search_trees, batch_out)
            copy_passthrough_features(batch, passthrough_features, self.missing_indicator_features, batch_out)
        return out


def to_dense_binned(X_binned: BinnedMatrix, zero_bin_indices: Array) -> Array:
    """Return a dense matrix unchanged, or expand a sparse one, whose absent entries are in the bin of zero."""
    if isinstance(X_binned, np.ndarray):
        return X_binned
    dense_matrix = np.tile(zero_bin_indices, (X_binned.shape[0], 1))
    entries = X_binned.tocoo()
    dense_matrix[entries.coords] = entries.data
    return dense_matrix
