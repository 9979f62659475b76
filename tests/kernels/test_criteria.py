"""The arithmetic behind split scores."""

import numpy as np
import pytest

from daskforest.kernels.common.criteria import compute_x_log2_x


@pytest.mark.parametrize("x", [1, 2, 3, 1000, 2047, 2048, 10**6 + 1, 2**40 + 12345])
def test_the_portable_logarithm_is_accurate(x):
    assert compute_x_log2_x(x) == pytest.approx(x * np.log2(x), rel=1e-14)
