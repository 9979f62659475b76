"""The in-memory form in which every reader delivers a range of rows.

A *column* index is the position of a column among the input columns of the table, not counting targets and weights.
"""

from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from daskforest.core.dtypes import Array

# A NumPy array or a `scipy.sparse.csr_array`. It is not a union, because mypy cannot narrow one by `Batch.is_sparse`.
DenseOrSparseMatrix = Any


class CategoricalColumn(NamedTuple):
    """A dictionary-encoded column: row i has the category `names[indices[i]]`.

    A null name denotes a missing value. Names need not be unique.
    """

    names: pa.Array  # large_string
    indices: Array  # one integer per row


class Batch(NamedTuple):
    """Rows of a table, with their raw values before binning."""

    # float32 or float64 [n_rows, n_columns], dense or in canonical CSR form. NaN denotes a missing value. The entries
    # of a categorical column are undefined.
    numeric_values: DenseOrSparseMatrix
    categorical_columns: dict[int, CategoricalColumn]  # by column
    # By column, for integers that float64 cannot represent: the exact values minus those in `numeric_values`.
    integer_residuals: dict[int, Array]
    targets: list[pa.Array]  # one array per target
    weights: Array | None
    passthrough_columns: list[pa.Array]  # columns that are copied to the output of a prediction

    @property
    def n_rows(self) -> int:
        return self.numeric_values.shape[0]

    @property
    def is_sparse(self) -> bool:
        return not isinstance(self.numeric_values, np.ndarray)

    def get_exact_values(self, column: int) -> Array:
        """Return a column of a dense batch as complex numbers `value + 1j * residual`.

        NumPy orders complex numbers by the real and then by the imaginary part, so they sort as the exact values do.
        """
        return self.numeric_values[:, column].astype(np.float64) + 1j * self.integer_residuals.get(column, 0)

    def take(self, rows: Array) -> "Batch":
        """Return a batch of the rows at the integer indices `rows`, as `numpy.take` and Arrow's `take` do."""
        return Batch(
            numeric_values=self.numeric_values[rows],
            categorical_columns={
                column: CategoricalColumn(names, indices[rows])
                for column, (names, indices) in self.categorical_columns.items()
            },
            integer_residuals={column: residuals[rows] for column, residuals in self.integer_residuals.items()},
            targets=[target.take(rows) for target in self.targets],
            weights=None if self.weights is None else self.weights[rows],
            passthrough_columns=[column.take(rows) for column in self.passthrough_columns],
        )
