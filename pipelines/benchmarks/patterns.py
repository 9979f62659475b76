"""Generate tables whose smallest perfect tree is known, based on Czajkowski, Jurczuk and Kretowski (2015)."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pandas as pd


class Pattern(NamedTuple):
    """A noise-free classification problem."""

    n_features: int  # each is uniform from 0 to 1
    compute_labels: Callable[[np.ndarray], np.ndarray]
    fewest_leaves: int  # of a tree that classifies all rows correctly

    def table(self, n_rows: int, seed: int) -> tuple[pd.DataFrame, np.ndarray]:
        """Return random features and their class labels."""
        X = np.random.default_rng(seed).random((n_rows, self.n_features))
        return pd.DataFrame(X).add_prefix("x"), self.compute_labels(X).astype(int)


def _compute_cross_labels(X: np.ndarray) -> np.ndarray:
    """Return a separate class for each corner of a 3 x 3 grid, and class 0 for the other cells."""
    column, row = (3 * X).astype(int).T
    return np.where((column == 1) | (row == 1), 0, 1 + column // 2 + row)


_STRIPE_NORMAL = np.array([1.0, -0.8, 0.6, 1.2, -1.0, 0.7, -0.5, 0.9, 1.1, -0.6])

PATTERNS = {
    "chessboard": Pattern(2, lambda X: (3 * X).astype(int).sum(axis=1) % 2, 9),
    "cross": Pattern(2, _compute_cross_labels, 7),
    "diamond": Pattern(2, lambda X: np.abs(X - 0.5).sum(axis=1) < 0.5, 5),
    "stripes": Pattern(10, lambda X: np.digitize((X - 0.5) @ _STRIPE_NORMAL, [-0.7, -0.2, 0.2, 0.7]) % 2, 5),
    "stripes in noise": Pattern(10, lambda X: (4 * (X[:, 2] + X[:, 7])).astype(int) % 2, 8),
}
