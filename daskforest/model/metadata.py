"""The metadata of a model: what it was trained from, which features its trees read, and what their leaves mean.

A tree ensemble predicts in three stages:

1. A *raw prediction* is the sum of a row's leaf values over the trees. Target values are still in fixed point.
2. A *margin* is that sum (boosting) or its mean (forests), converted from fixed point and with the offsets added.
3. An *output* is the margin itself or, for a boosted classifier, the probability that the link function gives.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from itertools import groupby

import numpy as np

from daskforest.core.dtypes import (
    CRITERIA,
    LEAF_CLASS_FRACTIONS,
    LEAF_TARGET_MEANS,
    SQUARED_ERROR,
    Array,
    DenseOrSparseView,
    Tree,
    create_row_major_view,
)
from daskforest.core.params import BinningParams, LearnerParams
from daskforest.core.schema import Schema
from daskforest.kernels.common.tree_analysis import SUBTREE_INFO_DTYPE, compute_subtree_info, has_valid_indices
from daskforest.model.encoder import create_binned_view
from daskforest.model.oblique_splits import ObliqueSplits
from daskforest.model.rotation import Rotations
from daskforest.model.tree_params import TreeParams
from daskforest.model.trees import build_stump, compute_impurity_decreases, is_split_only_fragment, list_leaf_entries
from daskforest.store.blocks import BinnedMatrix

_NO_TARGETS = np.empty(0, np.int64)

# Upper bounds on the memory for transforming one row.
_OBLIQUE_BYTES_PER_COLUMN = 2 * 8  # the selected raw value and its float64 copy
_TRANSFORM_BYTES_PER_FEATURE = 2 * 2  # two copies of a uint16 bin index


@dataclass(frozen=True, eq=False)
class ModelMetadata:
    """What a model of any learner was trained from."""

    schema: Schema
    params: LearnerParams
    seed: int
    n_rows: int
    # As the user specified it, so that a loaded estimator refits in the same way. The bins themselves are in `schema`.
    binning: BinningParams = field(default=BinningParams(), kw_only=True)

    @property
    def classes(self) -> Array:
        """The class labels; empty for regression."""
        classes = self.schema.target.classes
        return np.empty(0) if self.params.is_regression or classes is None else classes

    @property
    def n_outputs(self) -> int:
        """The number of classes, or of targets."""
        return len(self.classes) or self.schema.target.n_targets

    @property
    def has_scalar_output(self) -> bool:
        """Whether a prediction is a single number."""
        return self.params.is_regression and self.n_outputs == 1

    @property
    def output_names(self) -> list[str]:
        """The class labels or target names as strings. Unnamed targets are numbered."""
        if self.params.is_regression:
            return [str(name) for name in self.schema.target.names or range(self.n_outputs)]
        return [str(label) for label in self.classes]

    @property
    def transform_row_bytes(self) -> int:
        """The memory per row that prediction needs in addition to the encoded row."""
        return 0


@dataclass(frozen=True, eq=False)
class TreeMetadata(ModelMetadata):
    """How to interpret the trees of a `TreeEnsemble`. All but `oblique_splits` is known before the first tree."""

    params: TreeParams
    scale_bits: int  # a fixed-point target is (value - center) * 2**scale_bits
    weight_bits: int  # a fixed-point weight is the row's weight * 2**weight_bits
    rotations: Rotations | None = None
    baseline: tuple[float, ...] = ()  # boosting's initial margins, minus the target's center if it has one
    oblique_splits: ObliqueSplits | None = None

    @cached_property
    def tree_schema(self) -> Schema:
        """The features and bins that splits refer to. Rotations and oblique splits make it differ from `schema`."""
        if self.rotations is not None:
            return self.rotations.build_tree_schema(self.schema)
        if self.oblique_splits is not None:
            return self.oblique_splits.build_tree_schema(self.schema)
        return self.schema

    def aggregate_by_feature(self, values: Array) -> Array:
        """Convert values per feature of `tree_schema` to values per feature of `schema`. Rotations are unsupported."""
        if self.oblique_splits is None:
            return values
        return self.oblique_splits.distribute_to_features(values, self.schema)

    def iter_tree_views(self, X_binned: BinnedMatrix, tree_indices: range) -> Iterator[tuple[range, DenseOrSparseView]]:
        """Yield each range of trees that share a rotation, with a view of the rows in that rotation's features."""
        if self.rotations is None:
            yield tree_indices, create_binned_view(X_binned, _NO_TARGETS, self.schema)
            return
        for rotation_index, group in groupby(tree_indices, self.params.get_rotation_index):
            X_rotated = self.rotations.rotate_and_bin(
                X_binned, rotation_index, self.schema.zero_bin_indices, self.tree_schema.bin_dtype
            )
            group_indices = list(group)
            yield range(group_indices[0], group_indices[-1] + 1), create_row_major_view(X_rotated, _NO_TARGETS)

    @property
    def n_raw_outputs(self) -> int:
        """The number of raw predictions per row. A boosted binary classifier has only one."""
        return self.trees_per_round if self.params.is_additive else self.n_outputs

    @property
    def trees_per_round(self) -> int:
        """The number of trees in a boosting round; 1 for any other model."""
        return self.params.count_trees_per_round(self.n_outputs)

    @property
    def leaf_format(self) -> tuple[int, bool]:
        """A leaf's number of outputs, and whether it holds sums and not class weights. A boosted leaf holds one sum."""
        return (1, True) if self.params.is_additive else (self.n_outputs, self.params.is_regression)

    def get_leaf_value_mode(self, tree_index: int) -> int:
        """Return LEAF_CLASS_FRACTIONS, LEAF_TARGET_MEANS or the index of the only raw output that the tree adds to."""
        n_outputs, holds_sums = self.leaf_format
        if not holds_sums:
            return LEAF_CLASS_FRACTIONS
        if n_outputs > 1:
            return LEAF_TARGET_MEANS
        return tree_index % self.n_raw_outputs

    @property
    def n_statistics(self) -> int:
        """The number of a node's statistics: a weight per class, or the weight and a sum per target."""
        return self.n_outputs + 1 if self.params.is_regression else self.n_outputs

    @property
    def rotation_bytes(self) -> int:
        """The size of the arrays of `rotations`."""
        return 0 if self.rotations is None else self.rotations.n_bytes

    @property
    def transform_row_bytes(self) -> int:
        """The memory for rotating one row, or for evaluating its oblique splits."""
        if self.oblique_splits is not None:
            raw_value_bytes = _OBLIQUE_BYTES_PER_COLUMN * len(self.oblique_splits.used_columns)
            return raw_value_bytes + _TRANSFORM_BYTES_PER_FEATURE * self.tree_schema.n_features
        if self.params.has_rotations:
            return _TRANSFORM_BYTES_PER_FEATURE * self.schema.n_features
        return 0

    def get_leaf_entries(self, fragment: Tree, tree_index: int) -> tuple[Array, Array, Array]:
        """Return `list_leaf_entries` for a fragment of that tree, with indices of the model's raw outputs."""
        leaf_indices, output_indices, statistics = list_leaf_entries(fragment, *self.leaf_format)
        first_output_index = max(self.get_leaf_value_mode(tree_index), 0)
        return leaf_indices, output_indices + first_output_index, statistics

    def compute_impurity_decreases(self, tree: Tree, topology: Array) -> Array:
        """Return float64[n_splits], by the model's criterion. Boosted trees use the squared error of leaf values."""
        if self.params.is_additive:
            return compute_impurity_decreases(tree, topology, SQUARED_ERROR, 2)  # a weight and one sum
        return compute_impurity_decreases(tree, topology, CRITERIA[self.params.criterion], self.n_statistics)

    def is_valid_tree(self, tree: Tree) -> bool:
        """Return whether the kernels, which check no bounds, can safely read a tree or a split-only fragment."""
        if is_split_only_fragment(tree) and len(tree.splits) == 1:
            return has_valid_indices(build_stump(tree), self.tree_schema.n_bins, 1, True)
        is_binary_tree = compute_subtree_info(tree.splits, np.empty(len(tree.splits), SUBTREE_INFO_DTYPE))
        return is_binary_tree and has_valid_indices(tree, self.tree_schema.n_bins, *self.leaf_format)

    @cached_property
    def output_offsets(self) -> Array:
        """float64[n_raw_outputs]: the target's center plus the baseline, which every margin includes."""
        centers = self.schema.target.centers if self.params.is_regression else None
        return np.zeros(self.n_raw_outputs) + (centers or 0.0) + (self.baseline or 0.0)

    def compute_margins(self, aggregates: Array) -> Array:
        """Convert a result of `aggregate_raw_predictions` to class fractions, target values or boosting's scores."""
        _, holds_sums = self.leaf_format
        if not holds_sums:
            return aggregates
        return np.ldexp(aggregates, -self.scale_bits) + self.output_offsets

    def aggregate_raw_predictions(self, raw_predictions: Array, n_trees: Array | int) -> Array:
        """Return the mean over the contributing trees or, for an additive model, the unchanged sums."""
        return raw_predictions if self.params.is_additive else raw_predictions / n_trees

    def convert_raw_predictions(self, raw_predictions: Array, n_trees: Array | int) -> Array:
        """Convert raw predictions [..., n_raw_outputs] to probabilities or target values [..., n_outputs]."""
        margins = self.compute_margins(self.aggregate_raw_predictions(raw_predictions, n_trees))
        if self.params.is_regression or not self.params.is_additive:
            return margins
        from scipy.special import expit, softmax  # slow to import, and only boosted classifiers need it

        return expit(margins * [-1.0, 1.0]) if self.n_outputs == 2 else softmax(margins, axis=-1)
