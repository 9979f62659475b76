"""A range of consecutive rows with their scores, and the request that the coordinator sends to it.

A request contains everything that its result depends on. A shard may therefore have seen all earlier requests or none,
and any request may be repeated. `kernels.boosting.losses` defines scores and gradient pairs, and
`kernels.boosting.row_partition` defines split records and row roles.
"""

from copy import copy, deepcopy
from enum import Enum, auto
from typing import NamedTuple

import numpy as np

from daskforest.core.dtypes import Array, Tree, create_row_major_view
from daskforest.engine.context import create_row_and_column_views
from daskforest.kernels.boosting import losses, row_partition
from daskforest.kernels.boosting.growth import GrowerState, grow_on_single_shard
from daskforest.kernels.boosting.histogram import GradientAccumulator, build_gradient_histograms
from daskforest.kernels.boosting.losses import SOFTMAX_LOSS, BoostingLossConfig
from daskforest.kernels.boosting.row_partition import ROLE_ZERO_WEIGHT, BoostingRowPartition
from daskforest.kernels.boosting.split_search import BoostingSplitWorkspace
from daskforest.learners.boosting.feature_bundling import bundle_features
from daskforest.learners.boosting.objective import BoostingObjective
from daskforest.metrics.exact_sums import compute_exact_sums
from daskforest.model.encoder import create_binned_view
from daskforest.model.tree_ensemble import accumulate_tree_leaf_values
from daskforest.store.blocks import Block

# The types of exact sum that a request can ask for. Each has two values: for training rows and for holdout rows.
LOSS_SUM, WEIGHT_SUM, SQUARED_GRADIENT_SUM = range(3)

_NO_TARGETS = np.empty(0, np.int64)
_N_SOFTMAX_NORMALIZERS = 2


class SplitSequence(NamedTuple):
    """The splits of a growing tree in the order of expansion. The finished tree may omit speculative ones."""

    split_records: Array = np.empty((0, 3), np.int64)
    category_sets: Array = np.empty(0, np.uint32)


class FinishedPartition(NamedTuple):
    """How a finished tree partitions the rows. It lets a shard update its scores without traversing the tree."""

    split_sequence: SplitSequence
    leaf_nodes: Array  # int64[n_leaves]: the node index of each leaf


class RadixPrefixes(NamedTuple):
    """The progress of the radix selection of each node's median residual."""

    n_bits: int
    prefixes: Array  # int64[n_nodes]: the leading `n_bits` bits of each median


class GradientHistogramRequest(NamedTuple):
    """A request for the histograms of some nodes of the growing tree, and for exact sums over all rows."""

    loss_config: BoostingLossConfig
    n_trees: int = 0  # finished trees, which is also the index of the growing tree
    recent_trees: tuple[Tree, ...] = ()  # the last of the finished trees
    last_tree_partition: FinishedPartition | None = None
    subsample_params: tuple[int, int] = (0, row_partition.NO_SUBSAMPLING_THRESHOLD)  # key and threshold
    split_sequence: SplitSequence = SplitSequence()  # of the growing tree
    node_indices: Array = np.zeros(1, np.int64)  # the default is the root
    sum_types: tuple[int, ...] = ()
    radix_prefixes: RadixPrefixes | None = None  # if set, radix histograms are built instead of gradient histograms
    is_baseline_pass: bool = False  # whether the growing tree is only the single leaf that determines the baseline


class ScoreBuffer(NamedTuple):
    """The state of a shard that cannot be read from the table, and is therefore spilled."""

    scores: Array  # float64[n_outputs, n_rows], followed by the normalizers for softmax
    row_roles: Array  # uint8[n_rows]

    @classmethod
    def from_row_roles(cls, row_roles: Array, n_outputs: int, has_softmax: bool) -> "ScoreBuffer":
        """Allocate the scores of a model without trees."""
        return cls(np.zeros((_count_score_arrays(n_outputs, has_softmax), len(row_roles))), row_roles)

    @staticmethod
    def compute_row_bytes(n_outputs: int, has_softmax: bool) -> int:
        """Return the size for each row. The role counts as 8 bytes, which covers alignment in a spill file."""
        return 8 * (_count_score_arrays(n_outputs, has_softmax) + 1)


def _count_score_arrays(n_outputs: int, has_softmax: bool) -> int:
    return n_outputs + _N_SOFTMAX_NORMALIZERS if has_softmax else n_outputs


class _PartitionState(Enum):
    """Which tree a shard's gradient pairs and row partition belong to."""

    INVALID = auto()  # none: the shard is new, or its scores have changed
    BASELINE = auto()  # the single leaf of the baseline pass
    GROWING = auto()  # tree number `n_trees`


class BoostingShard:
    """Consecutive rows, their scores after `n_trees` trees, and their partition by the growing tree."""

    def __init__(
        self,
        objective: BoostingObjective,
        first_row: int,
        block: Block,
        score_buffer: ScoreBuffer,
        n_trees: int,
        is_resident: bool,
        accumulator: GradientAccumulator,
    ) -> None:
        """Only a resident shard serves enough requests to repay a column-major copy and feature bundles."""
        self.n_trees = n_trees
        self._objective = objective
        self._first_row = first_row
        self._scores, self._row_roles = score_buffer
        self._targets = objective.encode_targets(block)
        self._accumulator = accumulator

        schema = objective.metadata.schema
        row_view = create_binned_view(block.X_binned, _NO_TARGETS, schema)
        self._histogram_view = self._prediction_view = self._partition_view = row_view
        if is_resident and isinstance(block.X_binned, np.ndarray):
            _, self._partition_view = create_row_and_column_views(block.X_binned, _NO_TARGETS, schema)
            bundles = bundle_features(self._partition_view.bin_indices.reshape(-1, block.n_rows), accumulator)
            if bundles is not None:  # the bundled rows replace the row-major view
                self._histogram_view = create_row_major_view(bundles.X_bundled, _NO_TARGETS)
                self._prediction_view = self._partition_view
                self._accumulator = bundles.accumulator

        row_indices, partition_buffer = np.empty((2, block.n_rows), np.uint32)
        gradient_pairs = np.empty(2 * block.n_rows, np.int64)
        node_row_ranges = np.zeros((1, 2), np.int64)
        self._partition = BoostingRowPartition(gradient_pairs, row_indices, partition_buffer, node_row_ranges)
        self._state = _PartitionState.INVALID
        self._n_applied_splits = 0

    def clone_for_thread(self) -> "BoostingShard":
        """Return a shard that shares the rows and scores, to grow the tree of another class on another thread."""
        clone = copy(self)
        clone._partition = deepcopy(self._partition)
        clone._accumulator = deepcopy(self._accumulator)
        return clone

    def synchronize_state(self, request: GradientHistogramRequest) -> None:
        """Bring the scores and the row partition to the state that `request` describes."""
        if self._state is not _get_requested_state(request):
            self._state = _PartitionState.INVALID
        if self.n_trees < request.n_trees:
            self._add_missing_trees(request)
        is_root_request = len(request.split_sequence.split_records) == 0
        if self._state is _PartitionState.INVALID or is_root_request:
            if request.n_trees % len(request.loss_config.baseline) == 0:
                self._update_softmax_normalizers(request.loss_config)
            self.begin_tree(request)
        self._apply_splits(request.split_sequence)

    def begin_tree(self, request: GradientHistogramRequest) -> None:
        """Compute the gradient pairs for tree number `request.n_trees`, and put its row subsample in the root."""
        partition = self._partition
        output = request.n_trees % len(request.loss_config.baseline)
        losses.compute_gradient_pairs(
            request.loss_config, self._targets, self._scores, output, partition.gradient_pairs
        )
        key, threshold = request.subsample_params
        n_sampled_rows = row_partition.subsample_rows(
            self._row_roles, key, threshold, self._first_row, partition.row_indices
        )
        partition.node_row_ranges[0, 1] = n_sampled_rows
        self._state = _get_requested_state(request)
        self._n_applied_splits = 0

    def grow_tree(self, grower_state: GrowerState, workspace: BoostingSplitWorkspace) -> bool:
        """Grow the begun tree on a shard that is the whole table. Return True if `grower_state` must be enlarged."""
        self._reserve_nodes(len(grower_state.nodes))
        is_full = grow_on_single_shard(
            grower_state,
            self._histogram_view,
            self._partition_view,
            self._partition,
            self._accumulator,
            self._objective.split_config,
            workspace,
        )
        self._n_applied_splits = int(grower_state.progress["n_split_records"][0])
        return is_full

    def add_grown_tree(self, tree: Tree, tree_index: int, leaf_nodes: Array) -> None:
        """Add the leaf values of `tree`, whose splits must all have been applied to the row partition.

        Only the rows outside its subsample have to traverse the tree.
        """
        row_indices, node_row_ranges = self._partition.row_indices, self._partition.node_row_ranges
        scores = self._get_output_scores(tree_index)
        row_partition.add_leaf_values_to_scores(tree.leaves, leaf_nodes, row_indices, node_row_ranges, scores)
        unsampled_rows = row_indices[node_row_ranges[0, 1] :]  # in descending order
        if len(unsampled_rows):
            self._add_predictions(tree, tree_index, unsampled_rows[::-1].astype(np.int64))

    def build_histograms(self, request: GradientHistogramRequest, add_to_out: bool, out: Array) -> None:
        """Write the histogram of each of `request.node_indices` to `out`, or add it if `add_to_out`."""
        partition = self._partition
        if request.radix_prefixes is None:
            build_gradient_histograms(
                self._histogram_view, partition, request.node_indices, self._accumulator, add_to_out, out
            )
            return
        if not add_to_out:
            out[:] = 0
        n_bits, prefixes = request.radix_prefixes
        row_ranges = partition.node_row_ranges[request.node_indices].tolist()
        for (start, stop), prefix, histogram in zip(row_ranges, prefixes.tolist(), out, strict=True):
            rows = partition.row_indices[start:stop]
            losses.build_residual_radix_histogram(
                request.loss_config, self._targets, self._scores, rows, n_bits, prefix, histogram
            )

    def compute_exact_sums(self, sum_type: int, loss_config: BoostingLossConfig) -> Array:
        """Return the sum over the training rows and the sum over the holdout rows, as Python integers."""
        n_rows = len(self._row_roles)
        if sum_type == LOSS_SUM:
            values = np.empty(n_rows)
            losses.compute_weighted_losses(loss_config, self._targets, self._scores, values)
        elif sum_type == WEIGHT_SUM:
            values = self._targets.weights if len(self._targets.weights) else np.ones(n_rows)
        else:
            values = np.square(self._partition.gradient_pairs[::2], dtype=np.float64)
        sums_by_role = compute_exact_sums(values, self._row_roles, ROLE_ZERO_WEIGHT + 1)
        return sums_by_role[:ROLE_ZERO_WEIGHT]

    def _add_missing_trees(self, request: GradientHistogramRequest) -> None:
        """Add the trees from number `n_trees` on to the scores."""
        round_start = request.n_trees - request.n_trees % len(request.loss_config.baseline)
        missing_trees = request.recent_trees[self.n_trees - request.n_trees :]
        for tree_index, tree in enumerate(missing_trees, self.n_trees):
            has_begun_tree = self._state is not _PartitionState.INVALID
            if tree_index == round_start and not has_begun_tree:
                # All trees of the current round use the normalizers from its start.
                self._update_softmax_normalizers(request.loss_config)
            is_last_tree = tree_index + 1 == request.n_trees
            if has_begun_tree and is_last_tree and request.last_tree_partition is not None:
                self._apply_splits(request.last_tree_partition.split_sequence)
                self.add_grown_tree(tree, tree_index, request.last_tree_partition.leaf_nodes)
            else:
                self._add_predictions(tree, tree_index, np.arange(len(self._row_roles)))
            self._state = _PartitionState.INVALID
        self.n_trees = request.n_trees

    def _get_output_scores(self, tree_index: int) -> Array:
        return self._scores[tree_index % self._objective.metadata.n_raw_outputs]

    def _add_predictions(self, tree: Tree, tree_index: int, rows: Array) -> None:
        scores = self._get_output_scores(tree_index).reshape(-1, 1)
        accumulate_tree_leaf_values(tree, 0, self._prediction_view, rows, scores)

    def _update_softmax_normalizers(self, loss_config: BoostingLossConfig) -> None:
        if loss_config.loss_type == SOFTMAX_LOSS:
            losses.compute_softmax_normalizers(loss_config, self._scores)

    def _reserve_nodes(self, n_nodes: int) -> None:
        """Enlarge the row partition, if necessary, so that it can hold `n_nodes` nodes."""
        row_ranges = self._partition.node_row_ranges
        if n_nodes > len(row_ranges):
            self._partition = self._partition._replace(node_row_ranges=np.resize(row_ranges, (2 * n_nodes, 2)))

    def _apply_splits(self, sequence: SplitSequence) -> None:
        """Apply the splits of `sequence` that the row partition does not reflect yet."""
        assert self._state is not _PartitionState.INVALID
        n_splits = len(sequence.split_records)
        if self._n_applied_splits < n_splits:
            self._reserve_nodes(2 * n_splits + 1)
            row_partition.apply_split_records(
                self._partition_view,
                sequence.split_records,
                self._n_applied_splits,
                sequence.category_sets,
                self._partition,
            )
            self._n_applied_splits = n_splits


def _get_requested_state(request: GradientHistogramRequest) -> _PartitionState:
    return _PartitionState.BASELINE if request.is_baseline_pass else _PartitionState.GROWING
