"""Find the outermost values of each column in all rows, which a sample would miss.

Row i belongs to group `i % EXTREMES_GROUP_COUNT`, and a column's *extremes* are its minimum and maximum in each group.
Its few largest values almost always lie in different groups, so the group maxima contain them, and become gradually
sparser toward the ranks that the sample covers. The reduction is an elementwise minimum and maximum, which does not
depend on the order of the rows or on how they are partitioned.

A column's *tails* are its outermost extremes, with the estimated number of rows that each represents. `sample_stride`
is the number of table rows per sampled row.
"""

from collections.abc import Sequence
from functools import reduce
from typing import NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from daskforest.core.dtypes import Array
from daskforest.kernels.ingest.edges import EXTREMES_GROUP_COUNT, StackedTails


class GroupExtremes(NamedTuple):
    """Two arrays of shape [n_columns, EXTREMES_GROUP_COUNT], which are NaN for a group without values."""

    minima: Array
    maxima: Array

    @classmethod
    def allocate_empty(cls, n_columns: int, dtype: DTypeLike, is_row_major: bool = False) -> "GroupExtremes":
        """Return the extremes of no rows. `is_row_major` is the memory order of the rows that will be added."""
        shape = (n_columns, EXTREMES_GROUP_COUNT)
        minima = np.full(shape, np.nan, dtype, "F" if is_row_major else "C")
        return cls(minima, minima.copy("K"))

    def add_rows(self, values: Array, first_row: int) -> None:
        """Update the extremes in place with dense `values[n_rows, n_columns]`, which start at table row `first_row`."""
        # A cycle is one row of every group, starting at group 0. Complete cycles are reduced in one call.
        first_group = first_row % EXTREMES_GROUP_COUNT
        leading_rows, aligned_rows = np.split(values, [-first_row % EXTREMES_GROUP_COUNT])
        n_cycle_rows = len(aligned_rows) - len(aligned_rows) % EXTREMES_GROUP_COUNT
        cycle_rows, trailing_rows = np.split(aligned_rows, [n_cycle_rows])
        for operation, extremes in ((np.fmin, self.minima.T), (np.fmax, self.maxima.T)):
            leading_extremes = extremes[first_group : first_group + len(leading_rows)]
            operation(leading_extremes, leading_rows, out=leading_extremes)
            trailing_extremes = extremes[: len(trailing_rows)]
            operation(trailing_extremes, trailing_rows, out=trailing_extremes)
            if n_cycle_rows:
                cycles = cycle_rows.reshape(-1, *extremes.shape)
                operation(extremes, operation.reduce(cycles), out=extremes)

    def select_columns(self, columns: Array) -> "GroupExtremes":
        """Return a copy with only the given column indices."""
        return GroupExtremes(self.minima[columns], self.maxima[columns])


def merge_extremes(range_extremes: Sequence[GroupExtremes]) -> GroupExtremes:
    """Combine the extremes of several row ranges."""
    minima = reduce(np.fmin, (extremes.minima for extremes in range_extremes))
    maxima = reduce(np.fmax, (extremes.maxima for extremes in range_extremes))
    return GroupExtremes(minima, maxima)


class ColumnTails(NamedTuple):
    """One column's lowest and highest values, both ascending, and the number of rows that each represents."""

    lower: Array
    lower_weights: Array
    upper: Array
    upper_weights: Array


def stack_tails(extremes: GroupExtremes, sample_stride: float) -> StackedTails:
    """Return the tails of all columns. They extend inward while one value represents at most `sample_stride` rows."""
    # Once j groups have their maximum, the next largest row is in a new group with probability
    # 1 - j / EXTREMES_GROUP_COUNT. The reciprocal is the expected number of rows until the next group maximum.
    weights = EXTREMES_GROUP_COUNT / np.arange(EXTREMES_GROUP_COUNT, 0, -1)
    weights = weights[weights <= sample_stride]
    # NaN sorts last, and adding 0.0 turns -0.0 into 0.0.
    minima, maxima = (np.sort(array).astype(np.float64, order="C") + 0.0 for array in extremes)
    nonempty_group_counts = (~np.isnan(minima)).sum(axis=1)
    tail_lengths = np.minimum(nonempty_group_counts, len(weights))
    upper_indices = (nonempty_group_counts - tail_lengths)[:, None] + np.arange(len(weights))
    upper = np.ascontiguousarray(np.take_along_axis(maxima, upper_indices, axis=1))
    return StackedTails(minima, upper, tail_lengths, weights, weights[::-1].copy())


def get_tails(tails: StackedTails, index: int) -> ColumnTails:
    """Return views of the tails of the column at `index`."""
    length = tails.counts[index]
    weights = tails.weights[:length]
    return ColumnTails(tails.lower[index, :length], weights, tails.upper[index, :length], weights[::-1])


def extract_tails(extremes: GroupExtremes, sample_stride: float) -> list[ColumnTails]:
    """Return the result of `stack_tails` as one `ColumnTails` per column."""
    tails = stack_tails(extremes, sample_stride)
    return [get_tails(tails, index) for index in range(len(tails.counts))]
