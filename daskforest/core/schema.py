"""The description of a whole table: its columns, their bins, its target and its sample weights.

The input table has *columns*. Those that are not constant are its *features*, and learners see only those. Each value
of a feature is replaced by a *bin index*:

- A missing value has the index 0.
- A number has the index 1 + the count of the feature's bin edges below it, so a value on an edge is in the lower bin.
- A category has the index 1 + its position in `Schema.categories`. The index after the last is for all other
  categories.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from enum import IntEnum
from functools import cached_property

import numpy as np

from daskforest.core.dtypes import MAX_CLASSES, Array
from daskforest.core.errors import DataError
from daskforest.core.params import TaskType
from daskforest.core.parsing import TextFormats, parse_numeric_na_values

MAX_INFERRED_CLASSES = 32  # an integer target with more distinct values is inferred to be a regression target

_MAX_UINT8_BINS = 256


class ColumnType(IntEnum):
    """The type of a column. All but categories are binned as numbers: booleans as 0 and 1, and times as seconds."""

    NUMBER = 0
    CATEGORY = 1
    BOOLEAN = 2
    TIME = 3


def describe_target(names: tuple[str, ...] | None) -> str:
    """Return a phrase that identifies the target columns in a message."""
    if names is None:
        return "the target y"
    return f"the target {', '.join(map(repr, names))}"


@dataclass(frozen=True, eq=False)
class TargetSchema:
    """A summary of the target columns, for both classification and regression.

    Regression converts targets to fixed point. `centers` and `deviation_bits` determine the offset and the scale.
    """

    names: tuple[str, ...] | None  # None if the target was passed as an unnamed `y`
    classes: Array | None  # sorted; None if the values are fractional or too many, or there are several targets
    centers: tuple[float, ...] | None  # approximately the median of each target; None for text
    deviation_bits: int = 0  # for each target, the sum of |value - center| is at most 2**deviation_bits
    exceeds_dynamic_range: bool = False  # outliers are so large that fixed point cannot distinguish the other values
    class_weights: tuple[float, ...] = ()  # the row count of each class, or the sum of its sample weights

    @property
    def n_targets(self) -> int:
        return len(self.centers) if self.centers else 1

    def infer_task(self) -> TaskType:
        """Return "classification" for a target of text or of few integers, and otherwise "regression"."""
        has_few_classes = self.classes is not None and len(self.classes) <= MAX_INFERRED_CLASSES
        is_text = self.centers is None
        return "classification" if has_few_classes or is_text else "regression"

    def check_task(self, task: TaskType) -> None:
        """Raise DataError if the target cannot be used for `task`."""
        description = describe_target(self.names)
        if task == "regression" and self.centers is None:
            raise DataError(f"regression needs numbers, but {description} holds text")
        if task == "regression" and self.exceeds_dynamic_range:
            raise DataError(
                f"{description} spans too many orders of magnitude, so its other values would lose all precision "
                "beside its outliers; remove the outliers, rescale the target, or take its logarithm"
            )
        if task == "classification" and self.n_targets > 1:
            raise DataError(
                f"multi-output classification is not supported, and {description} has {self.n_targets} columns"
            )
        if task == "classification" and self.classes is None:
            raise DataError(  # scikit-learn's estimator checks require the first three words
                f"Unknown label type: {description} is continuous or has more than {MAX_CLASSES:,} values, "
                "so it cannot be classified"
            )


@dataclass(frozen=True)
class WeightSummary:
    """A summary of the sample weights."""

    name: str | None  # of the weight column, if it has one
    min_weight: float
    max_weight: float
    is_integer: bool  # all weights are integers
    total_weight: float = 0.0


@dataclass(frozen=True)
class ParseOptions:
    """The options with which the training files were parsed. Files for prediction are parsed with them too."""

    na_values: tuple[str, ...] = ()  # the user's missing-value markers, in addition to the built-in ones
    has_decimal_commas: bool = False
    first_index: int | None = None  # the index of the first column in LIBSVM files


@dataclass(frozen=True, eq=False)
class Schema:
    """All that is needed to convert the rows of a table to bin indices, in training and in prediction."""

    column_names: tuple[str, ...] | None  # by column; None if the columns have only positions
    column_types: Array  # uint8[n_columns], of ColumnType
    feature_columns: Array  # int64[n_features], ascending: the column of each feature
    bin_edges: Array  # float64: the edges of all features, concatenated
    edge_offsets: Array  # int64[n_features + 1]: where each feature's edges start in `bin_edges`
    edge_residuals: Array  # what to add to each edge to make it an exact 64-bit integer; empty if all are 0
    density: float  # the fraction of the sampled feature values that are not zero
    categories: Mapping[int, tuple[str, ...]]  # by column
    pooled_columns: tuple[int, ...]  # columns in which some training categories were merged into the last bin
    max_bins: int
    binning: str  # the name of the method that chose the bin edges
    target: TargetSchema
    weights: WeightSummary | None = None
    parse_options: ParseOptions = field(default_factory=ParseOptions)
    text_formats: TextFormats = field(default_factory=TextFormats)

    @property
    def n_columns(self) -> int:
        return len(self.column_types)

    @property
    def n_features(self) -> int:
        return len(self.feature_columns)

    @property
    def input_names(self) -> tuple[str, ...] | None:
        """The names by which a table's columns are matched, including names that were integers or tuples."""
        return self.column_names or self.text_formats.column_labels

    @property
    def na_strings(self) -> tuple[str, ...]:
        """The user's missing-value markers that apply to input of every format, and not only to CSV files."""
        return self.parse_options.na_values if self.text_formats.applies_na_everywhere else ()

    @property
    def na_numbers(self) -> list[float]:
        """The values of those `na_strings` that are numbers."""
        return parse_numeric_na_values(self.na_strings)

    @cached_property
    def n_bins(self) -> Array:
        """int64[n_features]: the number of bins of each feature, including the bin for missing values."""
        n_bins = np.diff(self.edge_offsets) + 2  # n edges delimit n + 1 bins
        for column, categories in self.categories.items():
            n_bins[self.get_feature_index(column)] = len(categories) + 2  # one bin is for all other categories
        return n_bins

    @cached_property
    def max_n_bins(self) -> int:
        """The highest number of bins of any feature."""
        return int(self.n_bins.max())

    @property
    def bin_dtype(self) -> np.dtype:
        """The smallest dtype that holds every bin index."""
        return np.dtype(np.uint8 if self.max_n_bins <= _MAX_UINT8_BINS else np.uint16)

    @cached_property
    def zero_bin_indices(self) -> Array:
        """bin_dtype[n_features]: the bin index of the number 0 in each feature."""
        negative_edge_indices = np.flatnonzero(self.bin_edges < 0)
        n_negative_edges = np.diff(np.searchsorted(negative_edge_indices, self.edge_offsets))
        return (1 + n_negative_edges).astype(self.bin_dtype)

    def get_feature_index(self, column: int) -> int | None:
        """Return the index of the feature that `column` became, or None if the column is constant."""
        feature = int(np.searchsorted(self.feature_columns, column))
        if feature < self.n_features and self.feature_columns[feature] == column:
            return feature
        return None

    def get_column_name(self, column: int) -> str:
        """Return the name of `column`. Unnamed columns are called x0, x1 and so on, as in scikit-learn."""
        return self.column_names[column] if self.column_names else f"x{column}"

    def has_same_bins(self, other: "Schema") -> bool:
        """Return whether both schemas encode features and targets alike, so that their trees can be combined."""
        return (
            self.column_names == other.column_names
            and self.categories == other.categories
            and self.target.centers == other.target.centers
            and np.array_equal(self.feature_columns, other.feature_columns)
            and np.array_equal(self.bin_edges, other.bin_edges)
            and np.array_equal(self.target.classes, other.target.classes)  # type: ignore[arg-type]
        )

    def __getstate__(self) -> dict[str, object]:
        """Omit the cached properties, so that a pickle is small and does not depend on which of them were read."""
        return {schema_field.name: getattr(self, schema_field.name) for schema_field in fields(self)}
