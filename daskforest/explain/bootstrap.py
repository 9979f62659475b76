"""Reproduce a forest's bootstrap samples, to recognize its training table and to find each tree's out-of-bag rows.

A row's *sample count* in a tree is a hash of the tree's bootstrap key and the row's index, so it can be drawn again.
A tree's *checksum* is the sum over its leaves of the leaf's weight times a hash of the leaf's index. A leaf's weight
is the sum of the sample counts of the training rows that reach it. So the checksum can also be computed from rows, and
the two agree if those rows are the training table, in its order and with its weights.
"""

import numpy as np

from daskforest.core.dtypes import Array
from daskforest.engine.context import TreeContext
from daskforest.engine.evaluate import compute_max_out_of_bag_rate
from daskforest.engine.weighting import sum_always_in_bag_rates
from daskforest.explain.rows import EncodedRows
from daskforest.model.tree_ensemble import TreeEnsemble
from daskforest.store.blocks import Block

_N_CHECKSUM_TREES = 4


class BootstrapReplay:
    """Draws the sample counts that each tree of a forest would give to the rows of a table."""

    def __init__(self, tree_context: TreeContext, bootstrap_keys: list[int]) -> None:
        self._tree_context = tree_context
        self._bootstrap_keys = bootstrap_keys  # by tree

    @classmethod
    def from_model(cls, model: TreeEnsemble, has_weights: bool) -> "BootstrapReplay | None":
        """Return None if the samples cannot be reproduced. `has_weights` is whether the table has sample weights.

        That is so if training used unequal weights and the table has none, or if the keys depend on the training rows.
        """
        metadata = model.metadata
        weights = metadata.schema.weights
        if weights is not None and weights.min_weight != weights.max_weight and not has_weights:
            return None
        tree_context = TreeContext(metadata.schema, metadata.n_rows, metadata.params, metadata.seed)
        if tree_context.needs_rows_for_seeds:
            return None
        keys = [tree_context.derive_tree_seeds(tree_index, None).bootstrap_key for tree_index in range(len(model))]
        return cls(tree_context, keys)

    def compute_oob_mask(self, rows: EncodedRows) -> Array:
        """Return bool[n_trees, n_rows]: whether the row is out of bag for the tree."""
        rates = self._compute_sampling_rates(rows)
        tree_indices = range(len(self._bootstrap_keys))
        return np.array([self._draw_sample_counts(tree_index, rows, rates) == 0 for tree_index in tree_indices])

    def compute_oob_exclusion_rates(self, rows: EncodedRows) -> Array:
        """Return two sums of sampling rates: of the rows that are almost never out of bag, and of all rows."""
        max_rate = compute_max_out_of_bag_rate(len(self._bootstrap_keys))
        return sum_always_in_bag_rates(self._compute_sampling_rates(rows), max_rate)

    def compute_row_checksums(self, model: TreeEnsemble, rows: EncodedRows) -> Array:
        """Return the terms of `rows` in the checksums. The training table's sum is `compute_model_checksums(model)`."""
        rates = self._compute_sampling_rates(rows)
        checksums = np.zeros((_N_CHECKSUM_TREES, 1), np.int64)
        for checksum, tree_index in zip(checksums, _select_checksum_trees(model), strict=True):
            sample_counts = self._draw_sample_counts(tree_index, rows, rates)
            assignments = model.iter_leaf_assignments(rows.X_binned, range(tree_index, tree_index + 1))
            for position, _, subtree_rows, leaf_indices in assignments:
                checksum += sample_counts[subtree_rows] @ _hash_leaf_indices(position.first_leaf + leaf_indices)
        return checksums

    def _compute_sampling_rates(self, rows: EncodedRows) -> Array:
        class_indices = rows.targets.clip(0)  # an unknown label is negative; a regression ignores these values
        return self._tree_context.weighting.compute_sampling_rates(Block(None, class_indices, rows.weights))

    def _draw_sample_counts(self, tree_index: int, rows: EncodedRows, rates: Array) -> Array:
        key = self._bootstrap_keys[tree_index]
        return self._tree_context.weighting.draw_sample_counts(key, rows.row_indices, rates)


def compute_model_checksums(model: TreeEnsemble) -> Array:
    """Return the checksums of a few trees, computed from the weights of their leaves."""
    checksums = np.zeros((_N_CHECKSUM_TREES, 1), np.int64)
    for checksum, tree_index in zip(checksums, _select_checksum_trees(model), strict=True):
        for position, fragment, _ in model.traverse_fragments(range(tree_index, tree_index + 1)):
            leaf_weights = fragment.leaves[:, 0]
            checksum += leaf_weights @ _hash_leaf_indices(position.first_leaf + np.arange(len(leaf_weights)))
    return checksums


def _select_checksum_trees(model: TreeEnsemble) -> list[int]:
    """Return evenly spaced tree indices, because a warm start may have trained the later trees on other rows."""
    return np.linspace(0, len(model) - 1, _N_CHECKSUM_TREES).astype(int).tolist()


def _hash_leaf_indices(leaf_indices: Array) -> Array:
    """Overflow is harmless here and in the checksums, which are compared modulo 2**64."""
    return (leaf_indices + 1) ** 5
