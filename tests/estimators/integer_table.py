"""A table whose columns have 100 distinct values each, so that binning loses no threshold."""

import numpy as np

N_ROWS = 4000

_rng = np.random.default_rng(0)
X_INTEGER = _rng.integers(100, size=(N_ROWS, 4)).astype(float)
Y_NUMERIC = np.sin(X_INTEGER[:, 0] / 20) + X_INTEGER[:, 1] / 50 + _rng.normal(scale=0.5, size=N_ROWS)
Y_MULTI_TARGET = np.column_stack(
    [Y_NUMERIC, 100 + (X_INTEGER[:, 2] > 30) + _rng.normal(size=N_ROWS), X_INTEGER[:, 3] / 40]
)
WEIGHTS = _rng.uniform(0.5, 2, N_ROWS)
