"""A tree ensemble that stays in its store, and reads one fragment at a time because it may not fit in memory.

A subtree of up to about MAX_FRAGMENT_BYTES is one fragment, and each split above such subtrees is a split-only
fragment. Every fragment is validated as it is read.
"""

from collections.abc import Callable, Iterator
from typing import Self

import numpy as np

from daskforest.core.arithmetic import divide_rounding_up
from daskforest.core.dtypes import (
    BITSET_WORD_BITS,
    CATEGORICAL,
    PAYLOAD_SHIFT,
    SPLIT_DTYPE,
    Array,
    DenseOrSparseView,
    Tree,
    allocate_tree,
)
from daskforest.core.paths import Location
from daskforest.kernels.common.tree_analysis import SUBTREE_INFO_DTYPE, compute_subtree_info
from daskforest.model.artifacts import EMPTY_ARTIFACTS, TrainingArtifacts
from daskforest.model.codec import TREE_ARRAY_NAMES
from daskforest.model.metadata import TreeMetadata
from daskforest.model.tree_ensemble import SubtreePosition, TreeEnsemble, accumulate_tree_leaf_values
from daskforest.model.trees import TREE_ARRAY_ITEM_BYTES, is_split_only_fragment, shift_fragment_offsets
from daskforest.store.container import ArrayCursor, ContainerReader

MAX_FRAGMENT_BYTES = 2**21
STREAMING_OVERHEAD_BYTES = 20 * 10**6  # the memory for reading: a chunk of each array, and a few copies of a fragment

_SPLITS, _LEAVES, _MIXTURES, _CATEGORY_SETS = range(len(TREE_ARRAY_NAMES))


class StoredTreeEnsemble(TreeEnsemble):
    """An ensemble whose trees are read through `reader`. `tree_offsets` may select a range of the stored trees."""

    def __init__(
        self,
        metadata: TreeMetadata,
        reader: ContainerReader,
        tree_offsets: Array,
        artifacts: TrainingArtifacts = EMPTY_ARTIFACTS,
        is_reference: bool = False,
    ) -> None:
        self.metadata = metadata
        self.reader = reader
        self.tree_offsets = tree_offsets
        self.artifacts = artifacts
        self._is_reference = is_reference

    def __reduce__(self) -> tuple[object, ...]:
        """Include the trees, because a pickle may outlive the store, unless this is a result of `to_reference`."""
        if self._is_reference:
            return StoredTreeEnsemble, (self.metadata, self.reader, self.tree_offsets, self.artifacts, True)
        return self.load_trees().__reduce__()

    def __deepcopy__(self, _memo: object) -> Self:
        return self  # it is immutable, and the default implementation would load the trees

    def __sizeof__(self) -> int:
        return self.tree_offsets.nbytes + self.metadata.rotation_bytes + self.artifacts.n_bytes

    def to_reference(self) -> "StoredTreeEnsemble":
        """Return a copy to send to tasks, whose pickle has the store's path instead of the trees."""
        return StoredTreeEnsemble(self.metadata, self.reader, self.tree_offsets, self.artifacts, is_reference=True)

    @property
    def path(self) -> Location:
        """The location of the store."""
        return self.reader.path

    @property
    def loaded_bytes(self) -> int:
        """The size of the result of `load_trees`."""
        array_lengths = self.tree_offsets[-1] - self.tree_offsets[0]
        return int(array_lengths @ TREE_ARRAY_ITEM_BYTES) + self.__sizeof__()

    @property
    def trees(self) -> Tree:  # type: ignore[override]
        """All trees, which are read from the store again on each access."""
        return self.load_trees().trees

    def load_trees(self) -> TreeEnsemble:
        """Read and validate all trees, and return an ensemble in memory."""
        row_ranges = zip(TREE_ARRAY_NAMES, self.tree_offsets[0].tolist(), self.tree_offsets[-1].tolist(), strict=True)
        split_words, *other_arrays = [self.reader.read_array(name, start, stop) for name, start, stop in row_ranges]
        trees = Tree(_to_split_records(split_words), *other_arrays)
        ensemble = TreeEnsemble(self.metadata, trees, self.tree_offsets - self.tree_offsets[0], self.artifacts)
        with self.reader.translate_read_errors("its trees"):
            for tree_index in range(len(ensemble)):
                _validate_fragment(next(ensemble.iter_fragments(tree_index)), self.metadata)
        return ensemble

    def iter_loaded_batches(self) -> Iterator[tuple[slice, TreeEnsemble]]:
        """Load and yield one tree at a time."""
        for tree_index in range(len(self)):
            yield slice(tree_index, tree_index + 1), self._select_tree(tree_index, self.metadata).load_trees()

    def verify_trees(self) -> None:
        """Read every fragment, and raise StoreError if one is damaged."""
        for _ in self.traverse_fragments(range(len(self))):
            pass

    def accumulate_leaf_values(
        self, tree_indices: range, view: DenseOrSparseView, row_indices: Array, raw_predictions: Array
    ) -> None:
        """Do the same as `TreeEnsemble.accumulate_leaf_values`, reading only the fragments that rows reach."""
        for position, fragment, fragment_rows in self.traverse_fragments(tree_indices, view, row_indices):
            if not is_split_only_fragment(fragment):
                leaf_value_mode = self.metadata.get_leaf_value_mode(position.tree_index)
                accumulate_tree_leaf_values(fragment, leaf_value_mode, view, fragment_rows, raw_predictions)

    def _select_tree(self, tree_index: int, metadata: TreeMetadata) -> "StoredTreeEnsemble":
        return StoredTreeEnsemble(metadata, self.reader, self.tree_offsets[tree_index : tree_index + 2])

    def _iter_array_chunks(self, name: str) -> Iterator[Array]:
        cursor = ArrayCursor(self.reader, name)
        chunk_rows = self.reader.open_array(name).chunk_rows
        first_row, stop_row = self.tree_offsets[[0, -1], TREE_ARRAY_NAMES.index(name)].tolist()
        for start in range(first_row, stop_row, chunk_rows):
            yield cursor.read_rows(start, min(start + chunk_rows, stop_row))

    def _create_fragment_reader(self) -> Callable[[SubtreePosition], Tree]:
        return _FragmentReader(self).read_fragment


class _FragmentReader:
    """Reads the fragments of one traversal. Its cursors cache a chunk of each array, so threads must not share it."""

    def __init__(self, ensemble: StoredTreeEnsemble) -> None:
        self._reader = ensemble.reader
        self._metadata = ensemble.metadata
        self._tree_offsets = ensemble.tree_offsets
        self._cursors = [ArrayCursor(ensemble.reader, name) for name in TREE_ARRAY_NAMES]

    def read_fragment(self, position: SubtreePosition) -> Tree:
        """Return the subtree at `position`, or only its root split if its estimated size is too large."""
        tree_index = position.tree_index
        array_lengths = self._tree_offsets[tree_index + 1] - self._tree_offsets[tree_index]
        with self._reader.translate_read_errors("its trees"):
            bytes_per_leaf = int(array_lengths @ TREE_ARRAY_ITEM_BYTES) // array_lengths[_LEAVES]
            if position.n_splits * bytes_per_leaf <= MAX_FRAGMENT_BYTES:
                fragment = self._read_subtree_nodes(position)
            else:
                fragment = self._read_root_split(position)
            first_mixture = 0
            if array_lengths[_MIXTURES]:
                fragment, first_mixture = self._attach_mixtures(fragment, tree_index, array_lengths[_MIXTURES])
            first_word = 0
            if array_lengths[_CATEGORY_SETS]:
                fragment, first_word = self._attach_bitsets(fragment, tree_index)
            fragment = shift_fragment_offsets(fragment, -first_mixture, -first_word)
            _validate_fragment(fragment, self._metadata)
            return fragment

    def _read_rows(self, array_index: int, tree_index: int, start: int, stop: int) -> Array:
        """Read a range of one array. `start` and `stop` are relative to the tree."""
        tree_start, tree_stop = self._tree_offsets[tree_index : tree_index + 2, array_index].tolist()
        if not 0 <= start <= stop <= tree_stop - tree_start:
            raise ValueError(
                f"a tree refers to rows {start} to {stop} of array {TREE_ARRAY_NAMES[array_index]!r}; "
                f"expected a range within 0 to {tree_stop - tree_start}"
            )
        return self._cursors[array_index].read_rows(tree_start + start, tree_start + stop)

    def _read_subtree_nodes(self, position: SubtreePosition) -> Tree:
        tree_index, n_splits, first_split, first_leaf, _ = position
        splits = _to_split_records(self._read_rows(_SPLITS, tree_index, first_split, first_split + n_splits))
        leaves = self._read_rows(_LEAVES, tree_index, first_leaf, first_leaf + n_splits + 1)
        return allocate_tree(0, 0, 0, 0)._replace(splits=splits, leaves=leaves)

    def _read_root_split(self, position: SubtreePosition) -> Tree:
        tree_index, n_splits, first_split, _, _ = position
        splits = _to_split_records(self._read_rows(_SPLITS, tree_index, first_split, first_split + 1))
        if splits["n_left"][0] >= n_splits:
            raise ValueError(f"array 'splits' has n_left {splits['n_left'][0]}; expected less than {n_splits}")
        return allocate_tree(0, 0, 0, 0)._replace(splits=splits)

    def _attach_mixtures(self, fragment: Tree, tree_index: int, n_tree_mixtures: int) -> tuple[Tree, int]:
        """Return the fragment with the mixtures of its leaves, and the offset of the first one in the tree."""
        mixed_leaves = np.flatnonzero(fragment.leaves[:, 1] < 0)
        if not len(mixed_leaves):
            return fragment, 0
        first_offset, last_offset = (~fragment.leaves[mixed_leaves[[0, -1]], 1]).tolist()
        stop = min(last_offset + self._metadata.n_outputs, n_tree_mixtures)
        mixtures = self._read_rows(_MIXTURES, tree_index, first_offset, stop)
        if not self._metadata.params.is_regression:
            # The last leaf's entries end where their class weights add up to the leaf's weight.
            last_start = last_offset - first_offset
            cumulative_weights = mixtures[last_start:, 1].cumsum()
            n_last_entries = 1 + cumulative_weights.searchsorted(fragment.leaves[mixed_leaves[-1], 0])
            mixtures = mixtures[: last_start + n_last_entries]
        return fragment._replace(mixtures=mixtures), first_offset

    def _attach_bitsets(self, fragment: Tree, tree_index: int) -> tuple[Tree, int]:
        """Return the fragment with the bitsets of its splits, and the offset of the first one in the tree."""
        categorical_splits = fragment.splits[fragment.splits["rule"] & CATEGORICAL != 0]
        if not len(categorical_splits):
            return fragment, 0
        first_offset, last_offset = (categorical_splits["rule"][[0, -1]] >> PAYLOAD_SHIFT).tolist()
        n_last_words = divide_rounding_up(
            self._metadata.tree_schema.n_bins[categorical_splits["feature"][-1]], BITSET_WORD_BITS
        )
        category_sets = self._read_rows(_CATEGORY_SETS, tree_index, first_offset, last_offset + n_last_words)
        return fragment._replace(category_sets=category_sets), first_offset


def _to_split_records(split_words: Array) -> Array:
    """View the stored uint32[n_splits, 3] as SPLIT_DTYPE[n_splits]."""
    return split_words.reshape(-1).view(SPLIT_DTYPE)


def _validate_fragment(fragment: Tree, metadata: TreeMetadata) -> None:
    if not metadata.is_valid_tree(fragment):
        raise ValueError(_describe_invalid_fragment(fragment, metadata))


def _describe_invalid_fragment(fragment: Tree, metadata: TreeMetadata) -> str:
    """Return the reason why `is_valid_tree` rejected the fragment."""
    splits = fragment.splits
    n_bins = metadata.tree_schema.n_bins
    topology = np.empty(len(splits), SUBTREE_INFO_DTYPE)
    if not is_split_only_fragment(fragment) and not compute_subtree_info(splits, topology):
        return f"array 'splits' has an n_left that exceeds its subtree; expected a tree of {len(splits)} splits"
    if (splits["feature"] >= len(n_bins)).any():
        return f"array 'splits' has feature {splits['feature'].max()}; expected 0 to {len(n_bins) - 1}"
    categorical_splits = splits[splits["rule"] & CATEGORICAL != 0]
    word_counts = divide_rounding_up(n_bins[categorical_splits["feature"]], BITSET_WORD_BITS)
    n_words = ((categorical_splits["rule"] >> PAYLOAD_SHIFT) + word_counts).max(initial=0)
    if n_words > len(fragment.category_sets):
        return (
            f"array 'splits' refers to {n_words} words of array 'category_sets'; "
            f"expected at most {len(fragment.category_sets)}"
        )
    if (fragment.leaves[:, 0] <= 0).any():
        return f"array 'leaves' has weight {fragment.leaves[:, 0].min()}; expected at least 1"
    n_outputs, _ = metadata.leaf_format
    return (
        "array 'leaves' or 'mixtures' has an invalid entry; expected class or target indices from 0 to "
        f"{n_outputs - 1}, and {len(fragment.mixtures)} mixture entries that match the leaves' offsets and weights"
    )
