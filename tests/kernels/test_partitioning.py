"""Copying binned rows between memory layouts."""

import numpy as np
import pytest

from daskforest.core.dtypes import DenseView, create_row_major_view
from daskforest.kernels.common.partitioning import transpose_view


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
@pytest.mark.parametrize("shape", [(1, 1), (7, 40), (16, 16), (17, 31), (5000, 28), (33, 300)], ids=str)
def test_transposition_matches_numpy(shape, dtype):
    X_binned = np.random.default_rng(0).integers(np.iinfo(dtype).max, size=shape, dtype=dtype)
    no_targets = np.empty(0, np.int64)
    column_major_view = DenseView(np.zeros(X_binned.size, dtype), 1, len(X_binned), no_targets)
    transpose_view(*shape, create_row_major_view(X_binned, no_targets), column_major_view)
    np.testing.assert_array_equal(column_major_view.bin_indices, X_binned.T.ravel())
