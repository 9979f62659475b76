"""The by-products of training that a model stores. Predicting labels and targets needs none of them."""

from typing import Any, NamedTuple

import numpy as np

from daskforest.core.dtypes import Array
from daskforest.core.schema import Schema
from daskforest.model.array_checks import check_array_layout, check_index_range, check_offsets
from daskforest.model.noise import MAX_NOISE_FEATURES


class OutOfBagResiduals(NamedTuple):
    """The out-of-bag errors of a sample of the training rows, from which quantiles are predicted.

    For each of the first trees, an *entry* pairs a sampled row that is out of bag with the leaf that it reaches.
    """

    values: Array  # float64[n_sampled, n_targets]: the target minus its out-of-bag prediction
    target_bounds: Array  # float64[2, n_targets]: the minimum and maximum target of the whole table
    tree_offsets: Array  # int64[n_trees + 1]: the index of each tree's first entry
    leaf_indices: Array  # uint32[n_entries], ascending within a tree
    row_indices: Array  # uint16[n_entries]: indices into `values`
    # The noise model of model/noise.py, or three times None if none was fitted.
    noise_features: Array | None = None
    noise_factors: Array | None = None
    noise_scales: Array | None = None  # float64[n_sampled, n_targets]: the noise scale of each row of `values`

    def validate_arrays(self, n_trees: int, n_targets: int, schema: Schema) -> None:
        """Raise ValueError if a kernel could index out of bounds with these arrays."""
        n_offsets = min(len(self.tree_offsets), n_trees + 1)
        check_array_layout("residual_values", self.values, np.float64, (len(self.values), n_targets))
        check_array_layout("residual_bounds", self.target_bounds, np.float64, (2, n_targets))
        check_array_layout("residual_starts", self.tree_offsets, np.int64, (n_offsets,))
        check_offsets("residual_starts", self.tree_offsets)
        n_entries = int(self.tree_offsets[-1])
        if n_entries == 0:
            raise ValueError("array 'residual_starts' ends at 0; expected at least 1 entry")
        check_array_layout("residual_leaves", self.leaf_indices, np.uint32, (n_entries,))
        check_array_layout("residual_rows", self.row_indices, np.uint16, (n_entries,))
        check_index_range("residual_rows", self.row_indices, len(self.values))
        if self.noise_features is None and self.noise_factors is None and self.noise_scales is None:
            return
        terms_shape = (n_targets, MAX_NOISE_FEATURES)
        check_array_layout("residual_noise_features", self.noise_features, np.int64, terms_shape)
        check_array_layout("residual_noise_factors", self.noise_factors, np.float64, (*terms_shape, schema.max_n_bins))
        check_array_layout("residual_noise_scales", self.noise_scales, np.float64, self.values.shape)
        assert self.noise_features is not None
        check_index_range("residual_noise_features", self.noise_features, schema.n_features)


class TrainingArtifacts(NamedTuple):
    """Everything that a model stores besides its predictor and metadata."""

    residuals: OutOfBagResiduals | None = None  # only for regression with bootstrap sampling
    history: dict[str, Any] | None = None  # JSON values; docs/formats.md lists the keys
    row_hashes: Array | None = None  # uint32 hashes of sampled training rows; see engine/overlap.py

    @property
    def n_bytes(self) -> int:
        """The total size of the arrays."""
        arrays = (*(self.residuals or ()), self.row_hashes)
        return sum(array.nbytes for array in arrays if array is not None)


EMPTY_ARTIFACTS = TrainingArtifacts()
