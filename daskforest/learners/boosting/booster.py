"""Grow boosted trees on the rows of a shard pool, and compute their leaf values.

A *round* has one tree for each output. An *iteration* grows one tree or, if each class has its own thread, all trees
of a round.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import TypeVar

import numpy as np

from daskforest.core.dtypes import Array, Tree
from daskforest.engine.plan import ShardedTreePlan
from daskforest.kernels.boosting.histogram import N_HISTOGRAM_STATISTICS
from daskforest.kernels.boosting.losses import ABSOLUTE_ERROR_LOSS, RADIX_DIGIT_BITS
from daskforest.kernels.boosting.row_partition import NO_SUBSAMPLING_THRESHOLD
from daskforest.learners.boosting.grower import BoostingTreeGrower, GrownTree
from daskforest.learners.boosting.objective import BoostingObjective
from daskforest.learners.boosting.shard import (
    SQUARED_GRADIENT_SUM,
    BoostingShard,
    FinishedPartition,
    GradientHistogramRequest,
    RadixPrefixes,
    SplitSequence,
)
from daskforest.learners.boosting.shard_handler import BoostingShardPool, GradientHistogramResult
from daskforest.metrics.exact_sums import exact_sum_to_float
from daskforest.runtime.runner import ParallelCaller, Runner

ResultT = TypeVar("ResultT")

_MEDIAN_BITS = 3 * RADIX_DIGIT_BITS  # of a float64: the sign, the exponent and 12 bits of the mantissa
_MIN_PARALLEL_VALUES = 2**20  # one thread accumulates fewer values faster than other threads can be woken
_LOCAL_LOOKAHEAD_FRACTION = 0.5  # in local memory a pass has little fixed cost, so less speculation is optimal


class Booster:
    """Each iteration is `begin_iteration` and then `grow_trees`, whose result the caller appends to `trees`."""

    def __init__(
        self,
        pool: BoostingShardPool,
        objective: BoostingObjective,
        plan: ShardedTreePlan,
        runner: Runner,
        call_all: ParallelCaller,
        trees: list[Tree],
        baseline: tuple[float, ...] | float,
    ) -> None:
        self._pool = pool
        self._objective = objective
        self._call_all = call_all
        self._trees = trees
        self._in_memory = plan.in_memory
        self._request = GradientHistogramRequest(objective.create_loss_config(baseline))
        # The squared gradients scale the penalty on categorical splits.
        self._needs_squared_gradients = bool(objective.metadata.schema.categories)

        lookahead_fraction = _LOCAL_LOOKAHEAD_FRACTION if plan.in_memory and runner.client is None else 1.0
        self._growers = [
            BoostingTreeGrower(objective, plan.slots_per_pass, lookahead_fraction, runner.local_resources.n_threads)
            for _ in range(plan.shard_plan.n_class_threads)
        ]
        self._shard_clones: list[BoostingShard] = []  # one for each class thread

    def compute_regression_baseline(self) -> float:
        """Return the weighted mean or median of the training targets in score units, as the value of a single leaf."""
        request = self._request._replace(is_baseline_pass=True)
        results = self._broadcast_request(request, self._call_all)
        grower = self._growers[0]
        grower.initialize_root([result.histograms for result in results], key=0, squared_gradient_sum=0.0)
        return float(self._compute_leaf_values(request, grower.finalize_tree(), l2_regularization=0.0).item())

    def begin_iteration(self, sum_types: Sequence[int]) -> dict[int, Array]:
        """Add the finished trees to the scores, and return each requested sum for the training and holdout rows."""
        objective = self._objective
        tree_index = len(self._trees)
        round_index = tree_index // objective.metadata.trees_per_round
        subsample_key = objective.context.derive_tree_seeds(round_index, None).bootstrap_key
        subsample_threshold = min(int(float(objective.params.subsample) * 2.0**63), NO_SUBSAMPLING_THRESHOLD)
        self._request = self._request._replace(
            n_trees=tree_index, subsample_params=(subsample_key, subsample_threshold)
        )

        if self._needs_squared_gradients:
            sum_types = [*sum_types, SQUARED_GRADIENT_SUM]
        request = self._request._replace(sum_types=tuple(sum_types))
        if self._uses_class_threads:  # each thread builds the histogram of its own root
            request = request._replace(node_indices=np.empty(0, np.int64))
        results = self._broadcast_request(request, self._call_all)
        sums = dict(zip(sum_types, np.sum([result.sums for result in results], axis=0), strict=True))
        if not self._uses_class_threads:
            root_histograms = [result.histograms for result in results]
            self._initialize_root(self._growers[0], tree_index, root_histograms, sums.get(SQUARED_GRADIENT_SUM))
        return sums

    def grow_trees(self) -> tuple[Tree, ...]:
        """Return the next tree or, with class threads, all trees of the round."""
        request = self._request._replace(last_tree_partition=None)
        if self._uses_class_threads:
            self._request = request._replace(recent_trees=self._grow_round(request))
        else:
            tree, partition = self._grow_tree(request)
            self._request = request._replace(recent_trees=(tree,), last_tree_partition=partition)
        return self._request.recent_trees

    @property
    def _uses_class_threads(self) -> bool:
        """A run that resumes in the middle of a round finishes that round one tree at a time."""
        return len(self._growers) > 1 and len(self._trees) % self._objective.metadata.trees_per_round == 0

    def _broadcast_request(
        self, request: GradientHistogramRequest, call_all: ParallelCaller
    ) -> list[GradientHistogramResult]:
        return self._pool.broadcast_request(request, call_all, self._include_all_trees)

    def _include_all_trees(self, request: GradientHistogramRequest) -> GradientHistogramRequest:
        """Return the request for a new shard, which has to compute its scores from the first tree on."""
        return request._replace(recent_trees=tuple(self._trees[: request.n_trees]))

    def _initialize_root(
        self,
        grower: BoostingTreeGrower,
        tree_index: int,
        partial_histograms: list[Array],
        squared_gradient_sums: Array | None,
    ) -> None:
        squared_gradient_sum = 0.0
        if squared_gradient_sums is not None:  # the first sum covers all training rows, and not only the subsample
            squared_gradient_sum = exact_sum_to_float(squared_gradient_sums[0]) * float(
                self._objective.params.subsample
            )
        root_key = self._objective.context.derive_tree_seeds(tree_index, None).root_key
        grower.initialize_root(partial_histograms, root_key, squared_gradient_sum)

    def _grow_tree(self, request: GradientHistogramRequest) -> tuple[Tree, FinishedPartition]:
        grower = self._growers[0]
        shard = self._pool.single_shard
        if shard is None:
            grower.grow_in_passes(partial(self._build_histograms, request), self._call_all)
        else:
            grower.grow_on_single_shard(shard)
        split_sequence = grower.get_split_sequence()
        tree, leaf_nodes = self._finalize_tree(grower, request._replace(split_sequence=split_sequence))
        return tree, FinishedPartition(split_sequence, leaf_nodes)

    def _grow_round(self, request: GradientHistogramRequest) -> tuple[Tree, ...]:
        """Grow the trees of all classes concurrently, on a table that is a single shard."""
        shard = self._pool.single_shard
        assert shard is not None
        if not self._shard_clones:
            self._shard_clones = [shard.clone_for_thread() for _ in self._growers]
        n_threads = len(self._growers)
        tree_indices = range(request.n_trees, request.n_trees + self._objective.metadata.trees_per_round)
        trees = {}

        def grow_thread_trees(thread: int) -> None:
            grower, clone = self._growers[thread], self._shard_clones[thread]
            n_total_bins = self._objective.split_config.bin_offsets[-1]
            root_histogram = np.empty((1, N_HISTOGRAM_STATISTICS, n_total_bins), np.int64)
            for tree_index in tree_indices[thread::n_threads]:
                clone.begin_tree(request._replace(n_trees=tree_index))
                clone.build_histograms(request, add_to_out=False, out=root_histogram)
                squared_gradient_sums = None
                if self._needs_squared_gradients:
                    squared_gradient_sums = clone.compute_exact_sums(SQUARED_GRADIENT_SUM, request.loss_config)
                self._initialize_root(grower, tree_index, [root_histogram], squared_gradient_sums)
                grower.grow_on_single_shard(clone)
                tree, leaf_nodes = self._finalize_tree(grower, request)
                clone.add_grown_tree(tree, tree_index, leaf_nodes)
                trees[tree_index] = tree

        self._call_all([partial(grow_thread_trees, thread) for thread in range(n_threads)])
        shard.n_trees = tree_indices.stop  # the clones have updated the scores, which they share with the shard
        return tuple(trees[tree_index] for tree_index in tree_indices)

    def _build_histograms(
        self, request: GradientHistogramRequest, split_sequence: SplitSequence, node_indices: Array, n_rows: int
    ) -> list[Array]:
        n_values = n_rows * self._objective.metadata.schema.n_features
        call_all = _call_sequentially if self._in_memory and n_values < _MIN_PARALLEL_VALUES else self._call_all
        request = request._replace(split_sequence=split_sequence, node_indices=node_indices)
        return [result.histograms for result in self._broadcast_request(request, call_all)]

    def _finalize_tree(self, grower: BoostingTreeGrower, request: GradientHistogramRequest) -> tuple[Tree, Array]:
        """Return the tree with its leaves, and the node index of each leaf."""
        grown = grower.finalize_tree()
        leaf_values = self._compute_leaf_values(request, grown, self._objective.split_config.l2_regularization)
        leaves = self._objective.encode_leaves(leaf_values, grown.leaf_statistics["n_rows"])
        return grown.tree._replace(leaves=leaves), grown.leaf_nodes

    def _compute_leaf_values(
        self, request: GradientHistogramRequest, grown: GrownTree, l2_regularization: float
    ) -> Array:
        if self._objective.loss_type == ABSOLUTE_ERROR_LOSS:
            return self._compute_median_residuals(request._replace(node_indices=grown.leaf_nodes))
        gradients = grown.leaf_statistics["gradient"].astype(float)
        hessians = grown.leaf_statistics["hessian"].astype(float)
        return self._objective.compute_newton_leaf_values(gradients, hessians, l2_regularization)

    def _compute_median_residuals(self, request: GradientHistogramRequest) -> Array:
        """Return each node's weighted median residual to `_MEDIAN_BITS` bits, by one radix selection pass per digit."""
        n_nodes = len(request.node_indices)
        prefixes: Array = np.zeros(n_nodes, np.int64)
        lower_weights: Array = np.zeros((n_nodes, 1), np.int64)  # of the rows that are below the node's prefix
        half_weights: Array = np.zeros((n_nodes, 1), np.int64)
        for n_bits in range(0, _MEDIAN_BITS, RADIX_DIGIT_BITS):
            radix_request = request._replace(radix_prefixes=RadixPrefixes(n_bits, prefixes))
            results = self._broadcast_request(radix_request, self._call_all)
            digit_weights = np.sum([result.histograms for result in results], axis=0)
            cumulative_weights = lower_weights + digit_weights.cumsum(axis=1)
            if n_bits == 0:
                half_weights = (cumulative_weights[:, -1:] + 1) // 2
            digits = (cumulative_weights < half_weights).sum(axis=1, keepdims=True)
            prefixes = prefixes << RADIX_DIGIT_BITS | digits[:, 0]
            lower_weights = np.take_along_axis(cumulative_weights - digit_weights, digits, axis=1)
        return np.where(half_weights[:, 0] > 0, _decode_sortable_bits(prefixes), 0.0)


def _decode_sortable_bits(prefixes: Array) -> Array:
    """Convert leading sortable bits to float64. They invert the sign bit of a positive float, and all of a negative."""
    sign_bit = 1 << (_MEDIAN_BITS - 1)
    all_bits = (1 << _MEDIAN_BITS) - 1
    float_bits = np.where(prefixes & sign_bit, prefixes ^ sign_bit, prefixes ^ all_bits)
    return (float_bits << (64 - _MEDIAN_BITS)).view(np.float64)


def _call_sequentially(calls: Sequence[Callable[[], ResultT]]) -> list[ResultT]:
    return [call() for call in calls]
