"""Local growth: grow whole trees or subtrees on one thread, from rows that are in this process's memory.

The subtree kernel allocates nothing. When its node stack or its output arrays are full, it returns, and this module
enlarges them and calls it again. `kernels.forest.workspace` describes the buffers.

`engine.context` defines variants: parameter sets that are trained together.
"""

from collections.abc import Sequence

import numpy as np
import scipy.sparse

from daskforest.core.dtypes import (
    Array,
    DenseOrSparseView,
    DenseView,
    SparseView,
    SplitConfig,
    Tree,
    allocate_tree,
    create_row_major_view,
)
from daskforest.engine.context import KernelRows, TreeContext, TreeSeeds, get_node_weight
from daskforest.kernels.common.hashing import PERMUTATION_BATCH_SIZE, compute_permutation_bits
from daskforest.kernels.common.split_search import allocate_split_buffers
from daskforest.kernels.forest.histogram import BIN_FLAG_VECTOR_WIDTH, FEATURE_GROUP_SIZE, allocate_histograms
from daskforest.kernels.forest.packed_histogram import allocate_packed_histograms
from daskforest.kernels.forest.small_node_search import SortingNetworkBuffers, allocate_network_buffers
from daskforest.kernels.forest.sparse_search import SparseSearchBuffers, allocate_sparse_buffers
from daskforest.kernels.forest.subtree import grow_subtree, initialize_subtree
from daskforest.kernels.forest.workspace import GROWTH_CURSOR_DTYPE, PENDING_NODE_DTYPE, SubtreeWorkspace
from daskforest.learners.forest.planner import COMPACT_BUFFER_BYTES, compute_region_buffer_rows
from daskforest.model.encoder import create_binned_view
from daskforest.model.pruning import prune_tree

_INITIAL_STACK_SIZE = 64
_INITIAL_OUTPUT_SIZE = 2**12  # of each array of the output tree
_CAPACITY_GROWTH_FACTOR = 4
_SAMPLE_BUFFER_ROW_BYTES = 16  # an int64 in each of the two sample buffers

# The positions in the cursor of the used length of each array of a `Tree`.
_OUTPUT_LENGTH_FIELDS = [
    list(GROWTH_CURSOR_DTYPE.fields or ()).index(name)
    for name in ("n_splits", "n_leaves", "n_mixtures", "n_bitset_words")
]


class SubtreeGrower:
    """Holds the buffers of the subtree kernel, which it reuses for each tree. It is not thread-safe."""

    def __init__(self, context: TreeContext, max_rows: int, max_entries: int | None) -> None:
        """`max_entries` is the number of stored entries of sparse rows, or None for dense rows."""
        self._workspace = _allocate_workspace(context, max_rows, max_entries)
        self._output = allocate_tree(*[_INITIAL_OUTPUT_SIZE] * len(Tree._fields))

    def get_sample_buffer(self, depth: int) -> Array:
        """Return the buffer to which the caller must write the packed samples of a node at `depth`."""
        return self._workspace.packed_samples[depth % 2]

    def grow_subtree(
        self,
        by_row: DenseOrSparseView,
        by_column: DenseOrSparseView,
        n_samples: int,
        depth: int,
        key: int,
        tree_weight: int | None,
        config: SplitConfig,
    ) -> Tree:
        """Grow the node whose samples are `get_sample_buffer(depth)[:n_samples]`, and return newly allocated arrays.

        `tree_weight` is the weight of the whole tree, or None if the node is its root.
        """
        initialize_subtree(n_samples, depth, key, by_row, config, self._workspace)
        tree_weight = tree_weight or get_node_weight(self._workspace.stack_statistics[0], config)
        while not grow_subtree(by_row, by_column, config, tree_weight, self._workspace, self._output):
            self._enlarge_full_buffers()
        output = self._output
        n_splits, n_leaves, n_mixtures, n_bitset_words = self._get_output_lengths()
        return Tree(
            _copy_prefix(output.splits, n_splits, n_splits),
            output.leaves[:n_leaves].copy(),
            output.mixtures[:n_mixtures].copy(),
            output.category_sets[:n_bitset_words].copy(),
        )

    def _get_output_lengths(self) -> list[int]:
        return self._workspace.cursor.view(np.int64)[_OUTPUT_LENGTH_FIELDS].tolist()

    def _enlarge_full_buffers(self) -> None:
        """Ensure that the stack and the output have capacity for one more node."""
        workspace = self._workspace
        n_pending = int(workspace.cursor[0]["n_pending"])
        self._workspace = workspace._replace(
            stack=_ensure_capacity(workspace.stack, n_pending, 1),
            stack_statistics=_ensure_capacity(workspace.stack_statistics, n_pending, 1),
        )
        output = self._output
        n_splits, n_leaves, n_mixtures, n_bitset_words = self._get_output_lengths()
        n_statistics = workspace.stack_statistics.shape[1]
        words_per_bitset = len(workspace.split_buffers.best_category_set)
        self._output = Tree(
            _ensure_capacity(output.splits, n_splits, 1),
            _ensure_capacity(output.leaves, n_leaves, 1),
            _ensure_capacity(output.mixtures, n_mixtures, n_statistics),
            _ensure_capacity(output.category_sets, n_bitset_words, words_per_bitset),
        )


def grow_trees(
    rows: KernelRows, context: TreeContext, tree_seeds: Sequence[TreeSeeds], grower: SubtreeGrower | None = None
) -> list[Tree]:
    """Grow and prune a tree for each of `tree_seeds`, from the `rows` of the whole table."""
    rows = rows.make_writable()
    if grower is None:
        n_entries = len(rows.by_row.bin_indices) if isinstance(rows.by_row, SparseView) else None
        grower = SubtreeGrower(context, len(rows.labels), n_entries)
    trees = []
    for bootstrap_key, root_key, variant_index in tree_seeds:
        metadata, config = context.variants[variant_index]
        n_samples = context.draw_bootstrap_sample(bootstrap_key, 0, rows, grower.get_sample_buffer(0))
        # The unpruned tree has no variable, so that it is freed before the next one grows.
        trees.append(
            prune_tree(grower.grow_subtree(rows.by_row, rows.by_column, n_samples, 0, root_key, None, config), metadata)
        )
    return trees


def _allocate_workspace(context: TreeContext, max_rows: int, max_entries: int | None) -> SubtreeWorkspace:
    schema = context.schema
    config = context.split_config
    search_buffers: SortingNetworkBuffers | SparseSearchBuffers
    if max_entries is None:
        row_bytes = schema.n_features * schema.bin_dtype.itemsize
        region_rows = compute_region_buffer_rows(max_rows, row_bytes)
        region_by_row = _allocate_dense_view(region_rows, context)
        region_by_column = DenseView(np.empty_like(region_by_row.bin_indices), 1, region_rows, region_by_row.targets)
        compact_rows = min(max_rows, COMPACT_BUFFER_BYTES // (row_bytes + _SAMPLE_BUFFER_ROW_BYTES))
        compact_view = _allocate_dense_view(compact_rows, context)
        permutation_size = 1 << compute_permutation_bits(schema.n_features)
        search_buffers = allocate_network_buffers()
    else:
        # Sparse rows are never copied, but Numba needs views of the same type as the table's.
        empty_matrix = scipy.sparse.csr_array((0, schema.n_features), dtype=schema.bin_dtype)
        empty_view = create_binned_view(empty_matrix, np.empty(0, np.int64), schema)
        region_by_row = region_by_column = compact_view = empty_view
        region_rows = compact_rows = permutation_size = 0
        search_buffers = allocate_sparse_buffers(max_rows, max_entries)
    return SubtreeWorkspace(
        packed_samples=np.empty((2, max_rows + 1), np.int64),
        cursor=np.zeros(1, GROWTH_CURSOR_DTYPE),
        stack=np.empty(_INITIAL_STACK_SIZE, PENDING_NODE_DTYPE),
        stack_statistics=np.empty((_INITIAL_STACK_SIZE, config.n_statistics), np.int64),
        region_by_row=region_by_row,
        region_by_column=region_by_column,
        region_rows=region_rows,
        compact_view=compact_view,
        compact_rows=compact_rows,
        constant_until=np.empty(permutation_size, np.int64),
        permutation_batch=np.empty(PERMUTATION_BATCH_SIZE, np.uint32),
        candidate_features=np.empty(permutation_size + 1, np.uint32),
        histograms=allocate_histograms(FEATURE_GROUP_SIZE, config),
        packed_histograms=allocate_packed_histograms(),
        bin_flags=np.zeros(schema.max_n_bins + BIN_FLAG_VECTOR_WIDTH, np.uint8),
        split_buffers=allocate_split_buffers(config),
        search_buffers=search_buffers,
    )


def _allocate_dense_view(n_rows: int, context: TreeContext) -> DenseView:
    X_binned = np.empty((n_rows, context.schema.n_features), context.schema.bin_dtype)
    return create_row_major_view(X_binned, np.empty(n_rows * context.n_targets, np.int64))


def _ensure_capacity(array: Array, n_used: int, n_additional: int) -> Array:
    """Return `array` if it has `n_additional` unused items, and otherwise a longer array with its used items."""
    if n_used + n_additional <= len(array):
        return array
    return _copy_prefix(array, n_used, _CAPACITY_GROWTH_FACTOR * len(array) + n_additional)


def _copy_prefix(array: Array, n_copied: int, new_length: int) -> Array:
    """Return a new array of `new_length` items that starts with `array[:n_copied]`."""
    new_array = np.empty((new_length, *array.shape[1:]), array.dtype)
    # NumPy copies records field by field, which is slower than copying them as integers.
    new_array[:n_copied].view(np.uint32)[...] = array[:n_copied].view(np.uint32)
    return new_array
