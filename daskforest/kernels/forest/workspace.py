"""The buffers with which one thread grows subtrees. The caller allocates them, so the planner can count them.

A *sample* is a row of the bootstrap sample, packed into an int64, and a node is a range `start:stop` of samples.
`subtree` describes the *region* and the *compact* buffer, which hold copies of a node's rows.
"""

from typing import Generic, NamedTuple, TypeVar

import numpy as np

from daskforest.core.dtypes import Array, DenseOrSparseView
from daskforest.kernels.common.split_search import SplitSearchBuffers
from daskforest.kernels.forest.histogram import HistogramBuffers

# A node on the stack that is not yet a split or a leaf.
PENDING_NODE_DTYPE = np.dtype(
    [
        ("start", np.int64),
        ("stop", np.int64),
        ("depth", np.int64),
        ("key", np.int64),  # of the hash RNG
        ("parent", np.int64),  # for a right child, the index of the split whose `n_left` it determines; otherwise -1
    ]
)

# The progress of growth. It is stored in an array so that the kernel can return for larger buffers and then resume.
GROWTH_CURSOR_DTYPE = np.dtype(
    [
        ("n_pending", np.int64),  # the number of nodes on the stack
        ("n_splits", np.int64),  # this and the next three: the used length of each array of the output tree
        ("n_leaves", np.int64),
        ("n_mixtures", np.int64),
        ("n_bitset_words", np.int64),
        ("region_stop", np.int64),  # the rows of a node that starts before this sample index are in the region
        ("compact_stop", np.int64),  # likewise, for the compact buffer
    ]
)

# `SortingNetworkBuffers` for a dense table, and `SparseSearchBuffers` for a sparse one.
SearchBuffers = TypeVar("SearchBuffers")


class SubtreeWorkspace(NamedTuple, Generic[SearchBuffers]):
    """The state and scratch space of `subtree.grow_subtree`."""

    # int64[2, n_samples]: a node at depth d is in buffer d % 2, and is partitioned into the other buffer
    packed_samples: Array
    cursor: Array  # GROWTH_CURSOR_DTYPE[1]
    stack: Array  # PENDING_NODE_DTYPE[stack_size]
    stack_statistics: Array  # int64[stack_size, n_statistics]
    region_by_row: DenseOrSparseView
    region_by_column: DenseOrSparseView
    region_rows: int  # the capacity of the region, or 0 if there is none
    compact_view: DenseOrSparseView
    compact_rows: int  # the capacity of the compact buffer
    # int64[2**permutation_bits]: the feature is constant in the pending nodes that start before this sample index
    constant_until: Array
    permutation_batch: Array  # uint32[PERMUTATION_BATCH_SIZE]
    candidate_features: Array  # uint32[2**permutation_bits + 1]: the queue of features drawn for the current node
    histograms: HistogramBuffers  # FEATURE_GROUP_SIZE slots, all zero between nodes
    packed_histograms: Array  # from `allocate_packed_histograms`
    bin_flags: Array  # uint8[max_n_bins + BIN_FLAG_VECTOR_WIDTH], all zero between features
    split_buffers: SplitSearchBuffers
    search_buffers: SearchBuffers
