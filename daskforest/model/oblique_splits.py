"""The oblique splits of an evolved tree, which compare a weighted sum of raw values with a threshold.

A *term* is one column and its weight. Each oblique split becomes an additional feature after the table's, with its
threshold as the only bin edge, so the tree itself has only ordinary splits.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from daskforest.core.batch import Batch, DenseOrSparseMatrix
from daskforest.core.dtypes import Array
from daskforest.core.schema import ColumnType, Schema
from daskforest.kernels.predict.oblique_splits import evaluate_oblique_splits
from daskforest.model.array_checks import check_array_layout, check_offsets
from daskforest.model.encoder import BinEncoder
from daskforest.model.rotation import to_dense_binned


@dataclass(frozen=True, eq=False)
class ObliqueSplits:
    """All oblique splits of a model. The terms of each are added in order, in float64."""

    term_offsets: Array  # int64[n_splits + 1]: the index of each split's first term
    columns: Array  # int64[n_terms]: input columns
    weights: Array  # float64[n_terms]
    thresholds: Array  # float64[n_splits]

    def __len__(self) -> int:
        return len(self.thresholds)

    def get_terms(self, split_index: int) -> tuple[Array, Array]:
        """Return one split's columns and their weights."""
        term_range = slice(*self.term_offsets[split_index : split_index + 2])
        return self.columns[term_range], self.weights[term_range]

    @cached_property
    def used_columns(self) -> Array:
        """The distinct columns of all terms, ascending."""
        return np.unique(self.columns)

    def validate_arrays(self, schema: Schema) -> None:
        """Raise ValueError if the kernel could index out of bounds with these arrays."""
        n_terms = len(self.columns)
        check_array_layout("plane_starts", self.term_offsets, np.int64, (len(self) + 1,))
        check_array_layout("plane_columns", self.columns, np.int64, (n_terms,))
        check_array_layout("plane_weights", self.weights, np.float64, (n_terms,))
        check_array_layout("plane_thresholds", self.thresholds, np.float64, (len(self),))
        check_offsets("plane_starts", self.term_offsets, min_increment=1)
        if self.term_offsets[-1] != n_terms:
            raise ValueError(f"array 'plane_starts' ends at {self.term_offsets[-1]}; expected {n_terms}")
        invalid_columns = np.setdiff1d(self.columns, schema.feature_columns[find_oblique_candidate_features(schema)])
        if len(invalid_columns):
            raise ValueError(f"array 'plane_columns' has column {invalid_columns[0]}; expected a numeric feature")

    def select_used_columns(self, numeric_values: DenseOrSparseMatrix) -> Array:
        """Return the `used_columns` of a batch's numeric values, as dense, C-contiguous float64."""
        used_values = numeric_values[:, self.used_columns]
        if not isinstance(used_values, np.ndarray):
            used_values = used_values.toarray()
        return np.ascontiguousarray(used_values, np.float64)

    def compute_bin_indices(self, used_values: Array, dtype: np.dtype) -> Array:
        """Return the bin indices [n_rows, n_splits] for a result of `select_used_columns`."""
        out = np.empty((len(used_values), len(self)), dtype)
        value_indices = self.used_columns.searchsorted(self.columns)
        evaluate_oblique_splits(used_values, self.term_offsets, value_indices, self.weights, self.thresholds, out)
        return out

    def format_formula(self, split_index: int, get_column_name: Callable[[int], str]) -> str:
        """Return a split's sum as text, such as "a - 0.5 * b". Weights are not rounded, so the formula is exact."""
        formula = ""
        for column, weight in zip(*self.get_terms(split_index), strict=True):
            sign = "-" if weight < 0 else "+"
            factor = "" if abs(weight) == 1 else f"{format_exact_number(abs(weight))} * "
            formula += f" {sign} {factor}{get_column_name(column)}"
        return formula.removeprefix(" + ").strip()

    def build_tree_schema(self, schema: Schema) -> Schema:
        """Return `schema` with an additional column for each oblique split, named by its formula."""
        split_indices = np.arange(len(self))
        column_names = [schema.get_column_name(column) for column in range(schema.n_columns)]
        formulas = [self.format_formula(index, schema.get_column_name) for index in range(len(self))]
        n_added_residuals = len(self) if len(schema.edge_residuals) else 0  # an empty array stands for all zeros
        return replace(
            schema,
            column_names=(*column_names, *formulas),
            column_types=np.append(schema.column_types, np.full(len(self), ColumnType.NUMBER, np.uint8)),
            feature_columns=np.append(schema.feature_columns, schema.n_columns + split_indices),
            bin_edges=np.append(schema.bin_edges, self.thresholds),
            edge_offsets=np.append(schema.edge_offsets, len(schema.bin_edges) + 1 + split_indices),
            edge_residuals=np.pad(schema.edge_residuals, (0, n_added_residuals)),
        )

    def distribute_to_features(self, values: Array, schema: Schema) -> Array:
        """Convert values per tree feature to values per feature of `schema`. A split's terms get equal fractions."""
        feature_values = values[: schema.n_features].astype(np.float64)
        term_counts = np.diff(self.term_offsets)
        term_values = (values[schema.n_features :] / term_counts).repeat(term_counts)
        np.add.at(feature_values, schema.feature_columns.searchsorted(self.columns), term_values)
        return feature_values


class ObliqueSplitEncoder(BinEncoder):
    """Encodes rows in the features of `ObliqueSplits.build_tree_schema`."""

    def __init__(self, schema: Schema, oblique_splits: ObliqueSplits) -> None:
        super().__init__(schema)
        self._oblique_splits = oblique_splits

    def encode(self, batch: Batch) -> Array:
        """Return dense bin indices [n_rows, n_features + n_oblique_splits]."""
        X_binned = to_dense_binned(super().encode(batch), self.schema.zero_bin_indices)
        oblique_bin_indices = self._oblique_splits.compute_bin_indices(
            self._oblique_splits.select_used_columns(batch.numeric_values), X_binned.dtype
        )
        return np.hstack([X_binned, oblique_bin_indices])


def find_oblique_candidate_features(schema: Schema) -> Array:
    """Return the features that a term may use: plain numbers, since a sum of dates or booleans is not interpretable."""
    return np.flatnonzero(schema.column_types[schema.feature_columns] == ColumnType.NUMBER)


def format_exact_number(value: float) -> str:
    """Return the shortest text that parses to the same float64, without a trailing ".0"."""
    return repr(float(value)).removesuffix(".0")
