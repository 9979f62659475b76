"""Convert a model's trees to the form that all export formats start from: explicit children, and raw values.

Splits and leaves are numbered separately, each in preorder. A *node reference* is a split's index, or the bitwise
complement `~index` of a leaf's, which is negative.
"""

from typing import NamedTuple

import numpy as np

from daskforest.core.dtypes import Array
from daskforest.model.nodes import SplitConditions, build_split_conditions
from daskforest.model.tree_ensemble import TreeEnsemble
from daskforest.model.trees import compute_topology
from daskforest.runtime.resources import Resources, plan_within_budget

_TREE_COPIES = 30  # all intermediate forms of one tree, including Python lists
_TREE_COPIES_PER_OUTPUT = 4  # the forms in which leaf values are dense


class ExportTree(NamedTuple):
    """One tree, with thresholds in the units of the input and leaf values in floating point.

    The leaf values are stored like a CSR matrix [n_leaves, n_raw_outputs]. They are the non-zero class fractions, the
    target means minus the targets' centers, or the score increments of a boosted tree.
    """

    split_conditions: SplitConditions
    children: Array  # int64[2, n_splits]: the node references of the left and right children
    leaf_ranges: Array  # int64[2, n_splits]: the start and stop of the leaf indices below each split
    leaf_weights: Array  # float64[n_leaves]
    leaf_value_offsets: Array  # int64[n_leaves + 1]: where each leaf's entries start in the next two arrays
    output_indices: Array
    leaf_values: Array

    @classmethod
    def from_model(cls, model: TreeEnsemble, tree_index: int) -> "ExportTree":
        """Convert one tree of `model`. A stored model reads only that tree."""
        metadata = model.metadata
        tree = model.get_tree(tree_index)
        topology = compute_topology(tree)
        first_leaves = topology["first_leaf"]
        n_subtree_splits = topology["size"]
        n_left_splits = tree.splits["n_left"].astype(np.int64)
        n_right_splits = n_subtree_splits - 1 - n_left_splits
        next_splits = np.arange(len(tree.splits)) + 1
        last_leaves = first_leaves + n_subtree_splits
        left_children = np.where(n_left_splits > 0, next_splits, ~first_leaves)
        right_children = np.where(n_right_splits > 0, next_splits + n_left_splits, ~last_leaves)

        fixed_point_weights = tree.leaves[:, 0]
        entry_leaves, entry_outputs, entry_sums = metadata.get_leaf_entries(tree, tree_index)
        entry_values = np.ldexp(entry_sums / fixed_point_weights[entry_leaves], -metadata.scale_bits)
        sort_indices = entry_leaves.argsort(kind="stable")
        return cls(
            split_conditions=build_split_conditions(tree, metadata.schema),
            children=np.array([left_children, right_children]),
            leaf_ranges=np.array([first_leaves, last_leaves + 1]),
            leaf_weights=np.ldexp(fixed_point_weights, -metadata.weight_bits),
            leaf_value_offsets=entry_leaves[sort_indices].searchsorted(np.arange(len(tree.leaves) + 1)),
            output_indices=entry_outputs[sort_indices],
            leaf_values=entry_values[sort_indices],
        )

    @property
    def n_splits(self) -> int:
        return len(self.split_conditions.columns)

    @property
    def n_leaves(self) -> int:
        return len(self.leaf_weights)

    def to_dense_leaf_values(self, n_outputs: int) -> Array:
        """Return float64[n_leaves, n_outputs]. With `n_outputs` 1, the column is the tree's only raw output."""
        values = np.zeros((self.n_leaves, n_outputs))
        entry_leaves = np.repeat(np.arange(self.n_leaves), np.diff(self.leaf_value_offsets))
        values[entry_leaves, self.output_indices % n_outputs] = self.leaf_values
        return values

    def sum_over_subtrees(self, values_by_leaf: Array) -> Array:
        """Return, for each split, the sum of `values_by_leaf` over the leaves below it."""
        prefix_sums = np.append(0, values_by_leaf.cumsum())
        starts, stops = self.leaf_ranges
        return prefix_sums[stops] - prefix_sums[starts]


def check_export_memory(model: TreeEnsemble, library_bytes: int, resources: Resources, format_name: str) -> None:
    """Raise ResourceError unless the conversion of one tree fits beside `library_bytes`, held by a format's library."""
    n_tree_copies = _TREE_COPIES + _TREE_COPIES_PER_OUTPUT * model.metadata.n_outputs
    required_bytes = library_bytes + n_tree_copies * model.max_tree_bytes

    def try_plan(candidate_resources: Resources) -> int | None:
        return required_bytes if required_bytes <= candidate_resources.budget_bytes else None

    plan_within_budget(try_plan, resources, f"exporting to {format_name}")
