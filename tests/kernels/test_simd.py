"""SIMD vector operations."""

import numba
import numpy as np

from daskforest.kernels.common import simd


def test_to_float64_matches_numpy_for_any_int64():
    @numba.njit
    def convert_integers(integers, out):
        for start in range(0, len(integers), 8):
            simd.store_vector(out, start, simd.to_float64(simd.load_vector(integers, start, 8)))

    integers = np.random.default_rng(0).integers(-(2**63), 2**63, 4096) >> (np.arange(4096) % 64)
    integers[:4] = -(2**63), 2**63 - 1, 2**53 + 1, -(2**53) - 3
    floats = np.empty(len(integers))
    convert_integers(integers, floats)
    np.testing.assert_array_equal(floats, integers.astype(float))
