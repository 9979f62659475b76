"""Drawing random rotation matrices, and applying them to binned rows.

Every sum runs in one fixed order, without BLAS, so that all machines compute the same bits.
"""

import numpy as np

from daskforest.core.dtypes import MISSING_BIN, Array
from daskforest.core.jit import inlined, kernel, unsigned
from daskforest.kernels.common.criteria import compute_natural_log
from daskforest.kernels.common.hashing import draw_uniform_bits, mix_key
from daskforest.kernels.common.simd import load_vector, store_vector

ROTATION_TILE_ROWS = 32  # rows that are rotated together, one in each SIMD lane


@inlined
def _draw_standard_normal(key: int) -> float:
    """Draw a standard normal variate by Marsaglia's polar method."""
    salt = 0
    while True:
        x = draw_uniform_bits(key, salt) / 2.0**62 - 1.0
        y = draw_uniform_bits(key, salt + 1) / 2.0**62 - 1.0
        squared_radius = x * x + y * y
        if 0.0 < squared_radius < 1.0:
            return x * np.sqrt(-2.0 * compute_natural_log(squared_radius) / squared_radius)
        salt += 2


@kernel
def draw_rotation(key: int, scratch: Array, out: Array) -> None:
    """Fill the zero matrix `out[d, d]` with a uniformly drawn rotation. `scratch` is [2, d], of the same dtype.

    A uniform orthogonal matrix is extended by one dimension with the Householder reflection that maps the new axis to
    a uniform direction (Stewart, 1980). The sign of the first entry offsets the reflections, so the determinant is 1.
    """
    n_dimensions = len(out)
    out[0, 0] = 1.0 if n_dimensions % 2 else -1.0
    for axis in range(1, n_dimensions):
        out[axis, axis] = 1.0
        reflector = scratch[0, : axis + 1]  # the Householder vector
        projection = scratch[1, : axis + 1]  # `reflector @ out`
        squared_norm = 0.0
        for i in range(axis + 1):
            reflector[i] = _draw_standard_normal(mix_key(mix_key(key, axis), i))
            projection[i] = 0.0
            squared_norm += reflector[i] * reflector[i]
        reflector[axis] -= np.sqrt(squared_norm)
        squared_norm = 0.0
        for i in range(axis + 1):
            squared_norm += reflector[i] * reflector[i]
            _add_scaled_vector(projection, reflector[i], out[i])
        for i in range(axis + 1 if squared_norm else 0):
            _add_scaled_vector(out[i, : axis + 1], out.dtype.type(-2.0 * reflector[i] / squared_norm), projection)


@inlined
def _add_scaled_vector(target: Array, factor: float, source: Array) -> None:
    for i in range(len(target)):
        target[i] += factor * source[i]


@kernel
def rotate_rows(X_binned: Array, features: Array, bin_values: Array, matrix: Array, tile: Array, out: Array) -> None:
    """Write to `out[j, row]` the float32 sum over i of `matrix[j, i] * bin_values[i, X_binned[row, features[i]]]`.

    `tile` is scratch space, float32[len(features) * ROTATION_TILE_ROWS]. The second axis of `out` must be padded to a
    multiple of ROTATION_TILE_ROWS.
    """
    n_dimensions = len(features)
    for start in range(0, len(X_binned), ROTATION_TILE_ROWS):
        binned_tile = X_binned[start : start + ROTATION_TILE_ROWS]
        for i in range(n_dimensions):
            feature_values = bin_values[i]
            bin_indices = binned_tile[:, features[i]]
            for row in range(len(binned_tile)):
                tile[unsigned(i * ROTATION_TILE_ROWS + row)] = feature_values[bin_indices[row]]
        for first_output in range(0, n_dimensions, 2):  # two outputs at a time, which halves the number of loads
            second_output = min(first_output + 1, n_dimensions - 1)
            inputs = load_vector(tile, 0, ROTATION_TILE_ROWS)
            first_sums = inputs * matrix[first_output, 0]
            second_sums = inputs * matrix[second_output, 0]
            for i in range(1, n_dimensions):
                inputs = load_vector(tile, i * ROTATION_TILE_ROWS, ROTATION_TILE_ROWS)
                first_sums = first_sums + inputs * matrix[first_output, unsigned(i)]
                second_sums = second_sums + inputs * matrix[second_output, unsigned(i)]
            store_vector(out[first_output], start, first_sums)
            store_vector(out[second_output], start, second_sums)


@kernel
def copy_passthrough_features(
    X_binned: Array, passthrough_features: Array, indicator_features: Array, out: Array
) -> None:
    """Fill the last columns of `out`, which follow the rotated features.

    These are the unchanged `passthrough_features`, and then a missing-value indicator for each of the
    `indicator_features`: bin index 2 if the value is missing, and otherwise 1.
    """
    first_column = out.shape[1] - len(passthrough_features) - len(indicator_features)
    for row in range(len(X_binned)):
        source = X_binned[row]
        target = out[row, first_column:]
        for i in range(len(passthrough_features)):
            target[i] = source[unsigned(passthrough_features[i])]
        for i in range(len(indicator_features)):
            target[len(passthrough_features) + i] = 1 + (source[unsigned(indicator_features[i])] == MISSING_BIN)
