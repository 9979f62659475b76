"""A fitted tree ensemble, which is all that prediction, explanation and export read.

The trees are concatenated in one `Tree` of four flat arrays. `tree_offsets`, int64[n_trees + 1, 4], has the start of
each tree in each array. model/trees.py defines fragments, and model/metadata.py raw predictions and margins.
"""

import hashlib
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cached_property
from itertools import chain
from typing import NamedTuple

import numpy as np

from daskforest.core.dtypes import Array, DenseOrSparseView, Tree, allocate_tree
from daskforest.kernels.predict.traversal import (
    accumulate_leaf_values,
    allocate_traversal_buffers,
    get_tree_view,
    write_leaf_indices,
)
from daskforest.kernels.predict.vectorized import predict_vectorized, prepare_vectorized_prediction
from daskforest.model.artifacts import EMPTY_ARTIFACTS, TrainingArtifacts
from daskforest.model.base import Model
from daskforest.model.codec import TREE_ARRAY_NAMES, encode_oblique_splits, encode_rotations
from daskforest.model.encoder import BinEncoder
from daskforest.model.metadata import TreeMetadata
from daskforest.model.oblique_splits import ObliqueSplitEncoder
from daskforest.model.trees import (
    TREE_ARRAY_ITEM_BYTES,
    build_stump,
    compute_node_indices,
    compute_topology,
    compute_tree_offsets,
    count_tree_bytes,
    is_split_only_fragment,
    join_fragments,
    merge_leaves,
)
from daskforest.store.blocks import BinnedMatrix

_NO_ROWS = np.empty(0, np.int64)


class SubtreePosition(NamedTuple):
    """The location of a subtree in an ensemble. `first_split` and `first_leaf` are relative to its tree."""

    tree_index: int
    n_splits: int
    first_split: int = 0
    first_leaf: int = 0
    depth: int = 0

    def get_child_positions(self, n_left: int) -> tuple["SubtreePosition", "SubtreePosition"]:
        """Return the left and right subtrees, for a root split with `n_left` splits on its left."""
        tree_index, n_splits, first_split, first_leaf, depth = self
        n_right = n_splits - 1 - n_left
        left = SubtreePosition(tree_index, n_left, first_split + 1, first_leaf, depth + 1)
        right = SubtreePosition(tree_index, n_right, first_split + 1 + n_left, first_leaf + 1 + n_left, depth + 1)
        return left, right


class TreeEnsemble(Model):
    """Trees in memory. The methods that use `traverse_fragments` also work for a `StoredTreeEnsemble`."""

    metadata: TreeMetadata

    def __init__(
        self, metadata: TreeMetadata, trees: Tree, tree_offsets: Array, artifacts: TrainingArtifacts = EMPTY_ARTIFACTS
    ) -> None:
        self.metadata = metadata
        self.trees = trees
        self.tree_offsets = tree_offsets
        self.artifacts = artifacts

    def __len__(self) -> int:
        return len(self.tree_offsets) - 1

    def __reduce__(self) -> tuple[object, ...]:
        return TreeEnsemble, (self.metadata, self.trees, self.tree_offsets, self.artifacts)

    def __sizeof__(self) -> int:
        return count_tree_bytes(self.trees) + self.metadata.rotation_bytes + self.artifacts.n_bytes

    @property
    def loaded_bytes(self) -> int:
        """The size of the model with all trees in memory."""
        return self.__sizeof__()

    @property
    def max_tree_bytes(self) -> int:
        """The size of the largest tree."""
        return int((np.diff(self.tree_offsets, axis=0) @ TREE_ARRAY_ITEM_BYTES).max())

    @property
    def n_traversals_per_row(self) -> int:
        """The number of trees."""
        return len(self)

    @property
    def n_leaves(self) -> int:
        """The total over all trees."""
        return int(self.tree_offsets[-1, 1] - self.tree_offsets[0, 1])

    @cached_property
    def encoder(self) -> BinEncoder:
        """The encoder of raw rows. It evaluates oblique splits, but rotations are applied later, per tree."""
        if self.metadata.oblique_splits is None:
            return BinEncoder(self.metadata.schema)
        return ObliqueSplitEncoder(self.metadata.schema, self.metadata.oblique_splits)

    def get_single_tree_model(self, tree_index: int) -> "TreeEnsemble":
        """Return one tree as a separate model, which shares this ensemble's memory or store, and its encoder."""
        metadata = replace(self.metadata, params=self.metadata.params.to_single_tree())
        model = self._select_tree(tree_index, metadata)
        model.encoder = self.encoder
        return model

    def _select_tree(self, tree_index: int, metadata: TreeMetadata) -> "TreeEnsemble":
        tree_offsets = self.tree_offsets[tree_index : tree_index + 2] - self.tree_offsets[tree_index]
        return TreeEnsemble(metadata, get_tree_view(self.trees, self.tree_offsets, tree_index), tree_offsets)

    def _create_fragment_reader(self) -> Callable[[SubtreePosition], Tree]:
        """Return a function that reads the fragment at a position. In memory, each tree is a single fragment."""
        return lambda position: get_tree_view(self.trees, self.tree_offsets, position.tree_index)

    def _iter_array_chunks(self, name: str) -> Iterator[Array]:
        """Yield consecutive row ranges of one of the TREE_ARRAY_NAMES."""
        yield self.trees[TREE_ARRAY_NAMES.index(name)]

    def traverse_fragments(
        self, tree_indices: range, view: DenseOrSparseView = None, row_indices: Array | None = None
    ) -> Iterator[tuple[SubtreePosition, Tree, Array]]:
        """Yield the position, the fragment and the rows that reach it, for each fragment of the trees in preorder.

        With `row_indices` into `view`, skip the subtrees that no row reaches. Without, the yielded rows are empty.
        """
        read_fragment = self._create_fragment_reader()
        for tree_index in tree_indices:
            n_splits = int(self.tree_offsets[tree_index + 1, 0] - self.tree_offsets[tree_index, 0])
            stack = [(SubtreePosition(tree_index, n_splits), _NO_ROWS if row_indices is None else row_indices)]
            while stack:
                position, fragment_rows = stack.pop()
                fragment = read_fragment(position)
                yield position, fragment, fragment_rows
                if not is_split_only_fragment(fragment):
                    continue
                left, right = position.get_child_positions(int(fragment.splits["n_left"][0]))
                if row_indices is None:
                    stack += [(right, _NO_ROWS), (left, _NO_ROWS)]
                    continue
                goes_right = find_leaf_indices(build_stump(fragment), view, fragment_rows) > 0
                for child, child_rows in ((right, fragment_rows[goes_right]), (left, fragment_rows[~goes_right])):
                    if len(child_rows):
                        stack.append((child, child_rows))

    def iter_fragments(self, tree_index: int) -> Iterator[Tree]:
        """Yield the fragments of one tree in preorder."""
        return (fragment for _, fragment, _ in self.traverse_fragments(range(tree_index, tree_index + 1)))

    def get_tree(self, tree_index: int) -> Tree:
        """Return one whole tree. It may be a view of the model's arrays, so do not modify it."""
        return join_fragments(self.iter_fragments(tree_index))

    def iter_loaded_batches(self) -> Iterator[tuple[slice, "TreeEnsemble"]]:
        """Yield consecutive slices of the trees, each with an in-memory ensemble of those trees."""
        yield slice(None), self

    def accumulate_leaf_values(
        self, tree_indices: range, view: DenseOrSparseView, row_indices: Array, raw_predictions: Array
    ) -> None:
        """Add the trees' leaf values for `row_indices` of `view` to `raw_predictions` [n_rows, n_raw_outputs]."""
        offsets = self.tree_offsets[tree_indices.start : tree_indices.stop + 1]
        leaf_value_mode = self.metadata.get_leaf_value_mode(tree_indices.start)
        if leaf_value_mode >= 0:  # the SIMD kernel supports only one value per leaf
            n_bins = self.metadata.tree_schema.n_bins
            workspace = prepare_vectorized_prediction(self.trees, offsets, view, len(row_indices), n_bins)
            if workspace:
                predict_vectorized(self.trees, offsets, view, row_indices, leaf_value_mode, workspace, raw_predictions)
                return
        buffers = allocate_traversal_buffers(view, len(row_indices))
        accumulate_leaf_values(self.trees, offsets, view, row_indices, leaf_value_mode, buffers, raw_predictions)

    def iter_staged_raw_predictions(
        self, X_binned: BinnedMatrix, tree_row_mask: Array | None = None
    ) -> Iterator[Array]:
        """Yield the raw predictions after each tree. It is the same array each time, updated in place.

        `tree_row_mask` is bool[n_trees, n_rows], and selects the rows that each tree predicts.
        """
        raw_predictions = np.zeros((X_binned.shape[0], self.metadata.n_raw_outputs))
        all_rows = np.arange(X_binned.shape[0])
        for tree_indices, view in self.metadata.iter_tree_views(X_binned, range(len(self))):
            for tree_index in tree_indices:
                row_indices = all_rows if tree_row_mask is None else np.flatnonzero(tree_row_mask[tree_index])
                self.accumulate_leaf_values(range(tree_index, tree_index + 1), view, row_indices, raw_predictions)
                yield raw_predictions

    def predict_raw(self, X_binned: BinnedMatrix, tree_row_mask: Array | None = None) -> Array:
        """Return float64[n_rows, n_raw_outputs], the last result of `iter_staged_raw_predictions`."""
        if tree_row_mask is None or tree_row_mask.all():
            return self._sum_leaf_values(X_binned)
        return list(self.iter_staged_raw_predictions(X_binned, tree_row_mask))[-1]

    def _sum_leaf_values(self, X_binned: BinnedMatrix) -> Array:
        n_rows = X_binned.shape[0]
        raw_predictions = np.zeros((n_rows, self.metadata.n_raw_outputs))
        for tree_indices, view in self.metadata.iter_tree_views(X_binned, range(len(self))):
            self.accumulate_leaf_values(tree_indices, view, np.arange(n_rows), raw_predictions)
        return raw_predictions

    def predict_encoded(self, X_binned: BinnedMatrix) -> Array:
        """Return float64[n_rows, n_outputs]: class probabilities, or predicted values."""
        return self.metadata.convert_raw_predictions(self._sum_leaf_values(X_binned), len(self))

    def iter_leaf_assignments(
        self, X_binned: BinnedMatrix, tree_indices: range
    ) -> Iterator[tuple[SubtreePosition, Tree, Array, Array]]:
        """Yield each subtree that rows reach: its position, its fragment, those rows, and their leaf indices in it."""
        for group, view in self.metadata.iter_tree_views(X_binned, tree_indices):
            for position, fragment, row_indices in self.traverse_fragments(group, view, np.arange(X_binned.shape[0])):
                if not is_split_only_fragment(fragment):
                    yield position, fragment, row_indices, find_leaf_indices(fragment, view, row_indices)

    def apply(self, X_binned: BinnedMatrix) -> Array:
        """Return int64[n_rows, n_trees]: each row's leaf, numbered among all of its tree's nodes in preorder."""
        node_indices = np.empty((len(self), X_binned.shape[0]), np.int64)
        for position, fragment, row_indices, leaf_indices in self.iter_leaf_assignments(X_binned, range(len(self))):
            _, leaf_nodes = compute_node_indices(compute_topology(fragment))
            first_node = position.first_split + position.first_leaf
            node_indices[position.tree_index, row_indices] = first_node + leaf_nodes[leaf_indices]
        return node_indices.T

    @cached_property
    def split_counts(self) -> Array:
        """The number of splits on each feature of `metadata.tree_schema`."""
        counts = np.zeros(self.metadata.tree_schema.n_features, np.int64)
        for _, fragment, _ in self.traverse_fragments(range(len(self))):
            np.add.at(counts, fragment.splits["feature"], 1)
        return counts

    @property
    def used_columns(self) -> Array:
        """The input columns that a prediction can depend on, ascending."""
        columns = self.metadata.schema.feature_columns
        if self.metadata.params.has_rotations:
            return columns
        return columns[self.metadata.aggregate_by_feature(self.split_counts) > 0]

    @cached_property
    def max_depth(self) -> int:
        """The largest number of splits on a path from a root to a leaf."""
        return max(
            position.depth + int(compute_topology(fragment)["depth"].max(initial=-1)) + 1
            for position, fragment, _ in self.traverse_fragments(range(len(self)))
            if not is_split_only_fragment(fragment)
        )

    @cached_property
    def expected_value(self) -> Array:
        """float64[n_raw_outputs]: the margins if each tree predicted its weighted mean over its training rows."""
        metadata = self.metadata
        tree_sums = np.zeros((len(self), metadata.n_raw_outputs))
        tree_weights = np.zeros((len(self), 1))
        for position, fragment, _ in self.traverse_fragments(range(len(self))):
            _, output_indices, statistics = metadata.get_leaf_entries(fragment, position.tree_index)
            tree_sums[position.tree_index] += np.bincount(output_indices, statistics, metadata.n_raw_outputs)
            tree_weights[position.tree_index] += fragment.leaves[:, 0].sum()
        raw_prediction = (tree_sums / tree_weights).sum(axis=0)
        return metadata.compute_margins(metadata.aggregate_raw_predictions(raw_prediction, len(self)))

    @cached_property
    def feature_importances(self) -> Array:
        """float64[n_columns]: each column's fraction of the impurity decrease.

        A forest normalizes each tree's decreases before averaging. An additive model sums them over the trees first.
        """
        metadata = self.metadata
        importances = np.zeros(metadata.schema.n_columns)
        for tree_index in range(len(self)):
            decreases = np.zeros(metadata.tree_schema.n_features)
            for subtree in self._iter_fragments_with_leaves(tree_index):
                split_decreases = metadata.compute_impurity_decreases(subtree, compute_topology(subtree))
                np.add.at(decreases, subtree.splits["feature"], split_decreases)
            decreases = metadata.aggregate_by_feature(decreases)
            if not metadata.params.is_additive:
                decreases = decreases / (decreases.sum() or 1.0)
            importances[metadata.schema.feature_columns] += decreases
        return importances / (importances.sum() or 1.0)

    def _iter_fragments_with_leaves(self, tree_index: int) -> Iterator[Tree]:
        """Yield a tree's fragments in postorder. A split-only fragment gets a leaf with each side's statistics."""
        stack: list[list[Tree]] = []  # each incomplete split-only fragment, followed by the leaves that it has so far
        for fragment in self.iter_fragments(tree_index):
            if is_split_only_fragment(fragment):
                stack.append([fragment])
                continue
            yield fragment
            while stack:
                leaves, mixtures = merge_leaves(fragment, np.zeros(1, int), *self.metadata.leaf_format)
                stack[-1].append(allocate_tree(0, 0, 0, 0)._replace(leaves=leaves, mixtures=mixtures))
                if len(stack[-1]) < 3:  # the right leaf is still missing
                    break
                fragment = build_stump(*stack.pop())
                yield fragment

    def fingerprint(self) -> str:
        """Return a SHA-256 digest of the trees, the bin edges, the feature transforms and the baseline."""
        metadata = self.metadata
        metadata_arrays = [metadata.schema.feature_columns, metadata.schema.bin_edges]
        if metadata.rotations is not None:
            metadata_arrays.extend(encode_rotations(metadata.rotations).values())
        if metadata.oblique_splits is not None:
            metadata_arrays.extend(encode_oblique_splits(metadata.oblique_splits).values())
        metadata_arrays.append(np.array(metadata.baseline))
        tree_chunks = chain.from_iterable(map(self._iter_array_chunks, TREE_ARRAY_NAMES))
        digest = hashlib.sha256()
        for array in chain([self.tree_offsets - self.tree_offsets[0]], tree_chunks, metadata_arrays):
            digest.update(array.reshape(-1).view(np.uint8).data)
        return digest.hexdigest()


def accumulate_tree_leaf_values(
    tree: Tree, leaf_value_mode: int, view: DenseOrSparseView, row_indices: Array, raw_predictions: Array
) -> None:
    """Add one tree's leaf values to `raw_predictions`. `TreeMetadata.get_leaf_value_mode` gives `leaf_value_mode`."""
    tree_offsets = compute_tree_offsets([[len(array) for array in tree]])
    buffers = allocate_traversal_buffers(view, len(row_indices))
    accumulate_leaf_values(tree, tree_offsets, view, row_indices, leaf_value_mode, buffers, raw_predictions)


def find_leaf_indices(tree: Tree, view: DenseOrSparseView, row_indices: Array) -> Array:
    """Return int64[len(`row_indices`)]: each row's index in `tree.leaves`."""
    buffers = allocate_traversal_buffers(view, len(row_indices))
    leaf_indices = np.empty(len(row_indices), np.int64)
    write_leaf_indices(tree, view, row_indices, buffers, leaf_indices)
    return leaf_indices
