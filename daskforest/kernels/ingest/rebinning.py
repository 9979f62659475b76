"""Passes over a binned table: counting its bin indices, mapping them to coarser bins, and hashing its rows.

`X_binned` has the shape [n_rows, n_features]. `counts` and `replacements` are flat arrays with one entry for each bin
of each feature, at `feature_offsets[feature] + bin_index`.
"""

from daskforest.core.dtypes import Array
from daskforest.core.jit import kernel, signed, unsigned
from daskforest.kernels.common.hashing import mix_key


@kernel
def count_bin_indices(X_binned: Array, feature_offsets: Array, counts: Array) -> None:
    """Add the number of rows in each bin to `counts`."""
    for row in range(len(X_binned)):
        for feature in range(X_binned.shape[1]):
            counts[unsigned(feature_offsets[feature] + signed(X_binned[row, feature]))] += 1


@kernel
def remap_bin_indices(X_binned: Array, feature_offsets: Array, replacements: Array, out: Array) -> None:
    """Write the replacement of each bin index to `out`, which has the shape of `X_binned`."""
    for row in range(len(X_binned)):
        for feature in range(X_binned.shape[1]):
            out[row, feature] = replacements[unsigned(feature_offsets[feature] + signed(X_binned[row, feature]))]


@kernel
def hash_rows(X_binned: Array, features: Array, out: Array) -> None:
    """Write a hash of each row's bin indices in `features` to int64 `out`."""
    for row in range(len(X_binned)):
        key = 0
        for i in range(len(features)):
            key = (key + signed(X_binned[row, unsigned(features[i])])) * 0x2545F4914F6CDD1D
        out[row] = mix_key(key, 0)
