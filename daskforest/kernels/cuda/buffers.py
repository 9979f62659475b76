"""The data structures with which a GPU grows many trees at once, one level at a time.

- A *packed sample* is one in-bag row in an int64: its row index, class and sample count (see `core.dtypes`).
- *Statistics* are a node's or a bin's integer sums: the weight of each class, or the weight and each target's sum.
- A *pool* is an array shared by all the trees. Threads reserve entries in it by incrementing a counter atomically.
- A node's *size class* is the bit length of its row count. It determines how many threads process the node.
- An *accumulator* is the int64 array in which one thread block sums one node. It holds the node's statistics,
  followed by one *slot* for each feature that is being evaluated.
- A slot holds the feature's histogram (`max_n_bins * n_statistics` values), then the row count of each bin if
  `min_samples_leaf > 1`, and then the *bin flags*: a bitset of the bins that are occupied.

This module does not require the `cuda` extra, because the memory planner imports it.
"""

from typing import Any, NamedTuple, TypeAlias

import numpy as np

from daskforest.core.dtypes import Array, DenseView, SplitConfig
from daskforest.core.jit import inlined
from daskforest.kernels.common.categorical import count_bitset_words
from daskforest.kernels.common.hashing import PERMUTATION_BATCH_SIZE
from daskforest.kernels.common.node import SQUARED_SUM_DIGITS

DEVICE_NODE_DTYPE = np.dtype(
    [
        ("start", np.int64),  # the node's rows are `packed_samples[start:stop]`
        ("stop", np.int64),
        ("key", np.int64),  # of the hash-based random number generator
        ("left_child", np.int64),  # NO_CHILD for a leaf; the right child is at `left_child + 1`
        ("pool_start", np.int64),  # of a leaf's entries in `mixtures`, or of a split's bitset in `category_sets`
        ("tree_index", np.int32),
        ("depth", np.int32),
        ("feature", np.int32),
        ("rule", np.int32),
        ("pool_length", np.int32),  # the number of entries from `pool_start`; 0 if the node has none
    ],
    align=True,
)
NO_CHILD = -1
DeviceNode: TypeAlias = Any  # Numba's record type for DEVICE_NODE_DTYPE, whose fields are attributes

# Indices into `NodePools.counters`. The first three count the used entries of a pool. The N_SIZE_CLASSES counters
# from FIRST_SIZE_CLASS_COUNTER count the next level's nodes by size class.
NODE_COUNTER, MIXTURE_COUNTER, BITSET_WORD_COUNTER, FIRST_SIZE_CLASS_COUNTER = range(4)
N_SIZE_CLASSES = 32

MAX_HISTOGRAM_SLOTS = 32  # the most features whose histograms a block builds in one pass over a node's rows


class NodePools(NamedTuple):
    """The nodes grown so far, of all trees. They are ordered by level, and arbitrarily within a level."""

    nodes: Array  # DEVICE_NODE_DTYPE[capacity]; the roots come first
    leaves: Array  # int64[capacity, 2], indexed by node; the columns are those of `Tree.leaves`
    mixtures: Array  # int64[capacity, 2], as `Tree.mixtures`
    category_sets: Array  # uint32[capacity], as `Tree.category_sets`
    tree_weights: Array  # int64[n_trees]
    counters: Array  # int64[FIRST_SIZE_CLASS_COUNTER + N_SIZE_CLASSES]


class LevelBuffers(NamedTuple):
    """The rows and the node queue of the level that is being grown."""

    view: DenseView  # row-major
    packed_samples: Array
    next_packed_samples: Array  # receives each split node's samples, partitioned, in the same range
    node_queue: Array  # int64: the indices of the level's nodes, by descending size class
    queue_cursors: Array  # int64, by launch: the first position in `node_queue` that none of its blocks has claimed


class LaunchConfig(NamedTuple):
    """The parameters of one launch of `grow_level`, which processes the nodes of one range of size classes."""

    launch_index: int  # into `LevelBuffers.queue_cursors`
    queue_stop: int  # the end of this launch's range of `LevelBuffers.node_queue`
    n_slots: int
    slot_length: int  # in int64 elements
    bin_flags_start: int  # in int64 elements from the start of a slot
    first_buffer_index: int  # of this launch's split search buffers; each block has `n_slots + 1`
    is_in_shared_memory: bool  # whether the accumulators are in shared memory instead of `accumulators`
    accumulators: Array  # int64[n_blocks, accumulator_length], in global memory
    accumulators_uint32: Array  # the same memory, viewed as uint32


class SharedState(NamedTuple):
    """The variables through which a block's threads communicate.

    They are views of the first SHARED_STATE_LENGTH int64 elements of dynamic shared memory. Static shared arrays would
    be simpler, but the simulator's threads race to create those, and may each get a separate array.
    """

    queue_index: Array  # int64[1]: the position in `LevelBuffers.node_queue` of the block's current node
    n_candidate_features: Array  # int64[1]: the number of valid entries in `features`
    squared_sums: Array  # int64[SQUARED_SUM_DIGITS]: the node's sum of squared targets
    packed_scores: Array  # int64[MAX_HISTOGRAM_SLOTS]: the score of each slot's best split
    split_rules: Array  # uint32[MAX_HISTOGRAM_SLOTS]: the rule of each slot's best split
    features: Array  # uint32[MAX_HISTOGRAM_SLOTS]: the feature in each slot
    permutation_batch: Array  # uint32[PERMUTATION_BATCH_SIZE]: temporary storage for drawing features
    child_row_counts: Array  # uint32[2]: the rows partitioned to the left and to the right so far


# Offsets of the SharedState fields in int64 elements.
_SQUARED_SUMS_START = 2
_SCORES_START = _SQUARED_SUMS_START + SQUARED_SUM_DIGITS
_SCORES_STOP = _SCORES_START + MAX_HISTOGRAM_SLOTS
# Offsets of the remaining fields in uint32 elements.
_RULES_START = 2 * _SCORES_STOP
_FEATURES_START = _RULES_START + MAX_HISTOGRAM_SLOTS
_PERMUTATION_START = _FEATURES_START + MAX_HISTOGRAM_SLOTS
_CHILD_ROW_COUNTS_START = _PERMUTATION_START + PERMUTATION_BATCH_SIZE

SHARED_STATE_LENGTH = (_CHILD_ROW_COUNTS_START + 2) // 2  # in int64 elements


@inlined
def map_shared_state(shared_int64: Array, shared_uint32: Array) -> SharedState:
    """Slice the SharedState fields out of a block's shared memory, which both arguments view."""
    return SharedState(
        shared_int64[:1],
        shared_int64[1:_SQUARED_SUMS_START],
        shared_int64[_SQUARED_SUMS_START:_SCORES_START],
        shared_int64[_SCORES_START:_SCORES_STOP],
        shared_uint32[_RULES_START:_FEATURES_START],
        shared_uint32[_FEATURES_START:_PERMUTATION_START],
        shared_uint32[_PERMUTATION_START:_CHILD_ROW_COUNTS_START],
        shared_uint32[_CHILD_ROW_COUNTS_START : 2 * SHARED_STATE_LENGTH],
    )


def compute_slot_layout(config: SplitConfig) -> tuple[int, int]:
    """Return `(slot_length, bin_flags_start)`, both in int64 elements.

    The length is odd, so that consecutive slots start in different shared memory banks.
    """
    bin_flags_start = config.max_n_bins * config.n_statistics
    if config.min_samples_leaf > 1:
        bin_flags_start += config.max_n_bins  # the row counts
    bin_flags_length = (count_bitset_words(config.max_n_bins) + 1) // 2
    slot_length = (bin_flags_start + bin_flags_length) | 1
    return slot_length, bin_flags_start
