"""Hold one growing tree on the coordinator, and request the histograms that each pass needs.

`kernels.boosting.growth` defines passes, slots and histogram jobs. *Partial histograms* are a list of arrays,
int64[n_nodes, 3, n_total_bins], whose sum is the histograms over all rows.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from daskforest.core.arithmetic import divide_rounding_up
from daskforest.core.dtypes import BITSET_WORD_BITS, CATEGORICAL, PAYLOAD_SHIFT, SPLIT_DTYPE, Array, Tree, allocate_tree
from daskforest.kernels.boosting.growth import (
    GROWER_NODE_DTYPE,
    GROWER_PROGRESS_DTYPE,
    GrowerState,
    find_pending_splits,
    initialize_root,
    plan_histogram_pass,
    write_preorder_splits,
)
from daskforest.kernels.boosting.histogram import HESSIAN_SUMS, N_HISTOGRAM_STATISTICS
from daskforest.kernels.boosting.split_search import create_boosting_split_workspace
from daskforest.kernels.common.categorical import count_bitset_words
from daskforest.learners.boosting.objective import BoostingObjective
from daskforest.learners.boosting.shard import BoostingShard, SplitSequence
from daskforest.runtime.runner import ParallelCaller

# Receives the splits so far, node indices and the total row count of those nodes. Returns their partial histograms.
HistogramProvider = Callable[[SplitSequence, Array, int], Sequence[Array]]

SLOTS_PER_HISTOGRAM_JOB = 2  # a job's node and its sibling

_MIN_BINS_PER_THREAD = 2**17  # searching fewer bins does not repay waking a thread
_INITIAL_NODE_CAPACITY = 128
_JOB_NODES, _JOB_SLOTS = 0, 1  # rows of `GrowerState.histogram_jobs`


class GrownTree(NamedTuple):
    """A tree whose splits are final, and whose leaf values are still to be computed."""

    tree: Tree  # its `leaves` are empty
    leaf_nodes: Array  # int64[n_leaves]: the node index of each leaf
    leaf_statistics: Array  # GROWER_NODE_DTYPE[n_leaves]


class BoostingTreeGrower:
    """Grow trees one after another: `initialize_root`, then one of the `grow_*` methods, then `finalize_tree`."""

    def __init__(self, objective: BoostingObjective, max_jobs: int, lookahead_fraction: float, n_threads: int) -> None:
        """A pass builds at most `max_jobs` histograms, and expands up to `lookahead_fraction` of the later splits."""
        schema = objective.metadata.schema
        self._config = objective.split_config
        self._lookahead_fraction = lookahead_fraction
        self._workspaces = [create_boosting_split_workspace(schema.max_n_bins) for _ in range(n_threads)]
        n_bins = np.where(self._config.is_categorical, schema.n_bins, 0)
        self._bitset_lengths = divide_rounding_up(n_bins, BITSET_WORD_BITS)  # by feature

        max_bitset_length = count_bitset_words(schema.max_n_bins) if schema.categories else 0
        n_slots = SLOTS_PER_HISTOGRAM_JOB * max_jobs
        self._state = GrowerState(
            progress=np.zeros(1, GROWER_PROGRESS_DTYPE),
            nodes=np.zeros(_INITIAL_NODE_CAPACITY, GROWER_NODE_DTYPE),
            category_sets=np.zeros(_INITIAL_NODE_CAPACITY * max_bitset_length, np.uint32),
            split_records=np.zeros((_INITIAL_NODE_CAPACITY // 2, 3), np.int64),
            heaps=np.zeros((2, _INITIAL_NODE_CAPACITY), np.int64),
            histogram_slots=np.empty((n_slots, N_HISTOGRAM_STATISTICS, self._config.bin_offsets[-1]), np.int64),
            slot_nodes=np.empty(n_slots, np.int64),
            histogram_jobs=np.empty((3, max_jobs), np.int64),
        )

    def initialize_root(self, partial_histograms: Sequence[Array], key: int, squared_gradient_sum: float) -> None:
        """Begin a tree from the histograms of its root. `squared_gradient_sum` scales the penalty on categories."""
        histogram = self._state.histogram_slots[0]
        _sum_histograms(partial_histograms, 0, histogram)
        noise_gain = 0.0
        if squared_gradient_sum:
            hessian_sum = int(histogram[HESSIAN_SUMS, : self._config.bin_offsets[1]].sum())  # over the first feature
            noise_gain = squared_gradient_sum / max(hessian_sum, 1)
        initialize_root(self._state, key, noise_gain, self._config, self._workspaces[0])

    def grow_on_single_shard(self, shard: BoostingShard) -> None:
        """Grow the tree inside one kernel, on a shard that is the whole table."""
        while shard.grow_tree(self._state, self._workspaces[0]):
            self._double_capacity()

    def grow_in_passes(self, build_histograms: HistogramProvider, call_all: ParallelCaller) -> None:
        """Grow the tree with one call of `build_histograms` for each pass."""
        while plan_histogram_pass(self._state, self._lookahead_fraction, self._config):
            state = self._state
            n_jobs = int(state.progress["n_histogram_jobs"][0])
            if n_jobs:
                nodes = state.histogram_jobs[_JOB_NODES, :n_jobs].copy()
                n_rows = int(state.nodes["n_rows"][nodes].sum())
                histograms = build_histograms(self.get_split_sequence(), nodes, n_rows)
                n_bins = histograms[0].size // N_HISTOGRAM_STATISTICS
                n_threads = min(len(self._workspaces), n_jobs, 1 + n_bins // _MIN_BINS_PER_THREAD)
                call_all([partial(self._find_splits, histograms, thread, n_threads) for thread in range(n_threads)])
            max_splits_after_next_pass = state.progress["n_split_records"][0] + len(state.slot_nodes)
            if 2 * max_splits_after_next_pass > len(state.nodes):
                self._double_capacity()

    def get_split_sequence(self) -> SplitSequence:
        """Return a copy of the splits that have been expanded so far."""
        state = self._state
        n_splits = int(state.progress["n_split_records"][0])
        bitset_length = len(state.category_sets) // len(state.nodes)
        category_sets = state.category_sets[: 2 * n_splits * bitset_length]
        return SplitSequence(state.split_records[:n_splits].copy(), category_sets.copy())

    def finalize_tree(self) -> GrownTree:
        """Convert the committed splits to the model's layout."""
        state = self._state
        n_splits = self._config.max_leaves - 1 - int(state.progress["n_remaining_splits"][0])
        splits = np.empty(n_splits, SPLIT_DTYPE)
        split_nodes = np.empty(n_splits, np.int64)
        leaf_nodes = np.empty(n_splits + 1, np.int64)
        write_preorder_splits(state, splits, split_nodes, leaf_nodes)
        tree = allocate_tree(0, 0, 0, 0)._replace(splits=splits)
        if len(state.category_sets):
            # The grower pads all bitsets to one length. The model concatenates them without padding.
            lengths = self._bitset_lengths[splits["feature"]]
            offsets = lengths.cumsum() - lengths
            is_categorical = lengths > 0
            splits["rule"][is_categorical] = offsets[is_categorical] << PAYLOAD_SHIFT | CATEGORICAL
            bitsets = state.category_sets.reshape(len(state.nodes), -1)[split_nodes]
            tree = tree._replace(category_sets=bitsets[np.arange(bitsets.shape[1]) < lengths[:, None]])
        return GrownTree(tree, leaf_nodes, state.nodes[leaf_nodes])

    def _find_splits(self, partial_histograms: Sequence[Array], thread: int, n_threads: int) -> None:
        """Sum the histograms of every `n_threads`-th job into its slot, and find the splits of those jobs."""
        state = self._state
        for job in range(thread, len(partial_histograms[0]), n_threads):
            _sum_histograms(partial_histograms, job, state.histogram_slots[state.histogram_jobs[_JOB_SLOTS, job]])
        find_pending_splits(state, thread, n_threads, self._config, self._workspaces[thread])

    def _double_capacity(self) -> None:
        state = self._state
        self._state = state._replace(
            nodes=np.concatenate([state.nodes] * 2),
            category_sets=np.concatenate([state.category_sets] * 2),
            split_records=np.concatenate([state.split_records] * 2),
            heaps=np.hstack([state.heaps] * 2),
        )


def _sum_histograms(partial_histograms: Sequence[Array], job: int, out: Array) -> None:
    """Write the complete histogram of one job to `out`."""
    if len(partial_histograms) == 1:
        out[:] = partial_histograms[0][job]
        return
    np.add(partial_histograms[0][job], partial_histograms[1][job], out=out)
    for histograms in partial_histograms[2:]:
        out += histograms[job]
