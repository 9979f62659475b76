"""Grow a batch of trees out of core, sharing each scan of the table among all of them.

First, level passes split every node with more than `plan.local_rows` rows; see `level_pass`. A node is *pending* while
it waits for a pass, and it can need several to evaluate all of its candidate features. Then routing passes gather the
rows of each remaining *local node*, and tasks grow those subtrees in memory; see `buckets`.

`engine.context` defines variants: parameter sets that are trained together.
"""

import logging
import math
from collections import deque
from collections.abc import Callable, Sequence

import numpy as np

from daskforest.core.dtypes import Array, SplitConfig, Tree
from daskforest.core.errors import ResourceError
from daskforest.engine.context import TreeSeeds, get_node_weight
from daskforest.engine.plan import TreePlan
from daskforest.engine.scan import TableScan
from daskforest.ingestion.table_shape import estimate_in_bag_rows
from daskforest.kernels.common.criteria import has_higher_score
from daskforest.kernels.common.hashing import LEFT_CHILD_SALT, PERMUTATION_BATCH_SIZE, RIGHT_CHILD_SALT, derive_key
from daskforest.kernels.common.node import can_split, count_candidate_features
from daskforest.kernels.forest.level_pass import draw_candidate_features
from daskforest.learners.forest.buckets import grow_subtrees_from_buckets
from daskforest.learners.forest.level_pass import HistogramRequest, SplitSearchResult, run_level_pass
from daskforest.learners.forest.partial_tree import PartialTree, PartialTreeNode, build_routing_tables
from daskforest.learners.forest.planner import PRUNING_MEMORY_FACTOR
from daskforest.learners.forest.subtree_queue import SubtreeQueue
from daskforest.model.pruning import prune_tree
from daskforest.model.trees import TreeFragments, join_fragments
from daskforest.runtime.memory import format_bytes, release_freed_memory

logger = logging.getLogger(__name__)

# Once constant features have occurred, a request has this margin over the expected number of features that it needs.
_REQUEST_MARGIN_FACTOR = 1.25
_REQUEST_MARGIN_FEATURES = 2
_MIN_NONCONSTANT_COUNT = 0.25  # replaces a count of 0, so that the next request is larger but finite


class TreeBatch:
    """The partial trees that share level passes, and the queue of their pending nodes."""

    def __init__(self, scan: TableScan, plan: TreePlan, tree_seeds: Sequence[TreeSeeds], first_tree_index: int) -> None:
        """`first_tree_index` numbers the trees in log and progress messages."""
        self._scan = scan
        self._plan = plan
        self._n_features = scan.context.schema.n_features
        n_tracked_features = 0 if scan.is_sparse else self._n_features
        n_root_rows = estimate_in_bag_rows(scan.table.n_rows, scan.context.metadata.params)
        self._trees = [PartialTree(seeds, n_tracked_features, n_root_rows) for seeds in tree_seeds]
        self._tree_indices = {tree: index for index, tree in enumerate(self._trees, first_tree_index)}
        self._pending_nodes = [tree.root for tree in self._trees] if n_root_rows > plan.local_rows else []

    def grow_trees(self, add_tree: Callable[[TreeFragments], None]) -> None:
        """Pass each tree to `add_tree` as soon as it and all earlier trees are finished."""
        n_level_passes = 0
        while self._pending_nodes:
            self._run_level_pass()
            n_level_passes += 1
        release_freed_memory()
        trees_per_pass = self._plan.trees_per_routing_pass
        routing_pass_starts = range(0, len(self._trees), trees_per_pass)
        logger.info(
            "%s: %d level pass(es), then %d routing pass(es) into %d bucket(s)",
            self._format_tree_range(self._trees),
            n_level_passes,
            len(routing_pass_starts),
            sum(len(tree.list_local_nodes()) for tree in self._trees),
        )
        for start in routing_pass_starts:
            with SubtreeQueue(self._scan.runner.scratch_root) as subtree_queue:
                self._finish_trees(self._trees[start : start + trees_per_pass], subtree_queue, add_tree)

    def _format_tree_range(self, trees: Sequence[PartialTree]) -> str:
        first_index = self._tree_indices[trees[0]]
        return f"Trees {first_index + 1}-{first_index + len(trees)}"

    def _finish_trees(
        self, trees: Sequence[PartialTree], subtree_queue: SubtreeQueue, add_tree: Callable[[TreeFragments], None]
    ) -> None:
        """Grow the local nodes of `trees` with one routing pass. Their subtrees arrive in order."""
        remaining_trees = deque(trees)
        remaining_nodes = deque(node for tree in trees for node in tree.list_local_nodes())

        def add_finished_trees() -> None:
            while remaining_trees:
                if remaining_nodes and remaining_nodes[0].partial_tree is remaining_trees[0]:
                    return
                tree = remaining_trees.popleft()
                fragments = tree.iter_fragments(subtree_queue.pop_subtree)
                add_tree(self._prune_if_requested(tree, fragments, subtree_queue.n_bytes))

        def receive_subtree(subtree: Tree) -> None:
            node = remaining_nodes.popleft()
            node.n_splits = len(subtree.splits)
            subtree_queue.push_subtree(subtree)
            add_finished_trees()

        add_finished_trees()  # the first trees can have no local nodes
        if remaining_nodes:
            stage_name = self._format_tree_range(trees)
            grow_subtrees_from_buckets(self._scan, list(remaining_nodes), self._plan, stage_name, receive_subtree)

    def _prune_if_requested(self, tree: PartialTree, fragments: TreeFragments, tree_bytes: int) -> TreeFragments:
        """Apply `max_leaf_nodes` and `ccp_alpha`, which need the whole tree in memory."""
        metadata = self._scan.context.variants[tree.variant_index].metadata
        if not metadata.params.has_pruning:
            return fragments
        if PRUNING_MEMORY_FACTOR * tree_bytes > self._plan.model_budget_bytes:
            raise ResourceError(
                f"a tree of {format_bytes(tree_bytes)} is too large to prune in memory; lower max_leaf_nodes, "
                f"raise ccp_alpha, set max_depth, or raise {self._scan.runner.local_resources.limit_name}"
            )
        return [prune_tree(join_fragments(fragments), metadata)]

    def _run_level_pass(self) -> None:
        """Run one pass for the oldest pending nodes, as many as fit `plan.slots_per_pass`."""
        requests: dict[PartialTreeNode, HistogramRequest] = {}
        n_free_slots = self._plan.slots_per_pass
        for node in self._pending_nodes:
            if n_free_slots <= 0:
                break
            requests[node] = self._create_request(node, n_free_slots)
            n_free_slots -= len(requests[node].features)
        self._pending_nodes = self._pending_nodes[len(requests) :]
        nodes = sorted(requests, key=lambda node: self._tree_indices[node.partial_tree])
        stage_name = f"{self._format_tree_range(self._trees)}: level {min(node.depth for node in nodes) + 1}"
        results = run_level_pass(
            self._scan, build_routing_tables(nodes), [requests[node] for node in nodes], self._plan, stage_name
        )
        for node, result in zip(nodes, results, strict=True):
            self._record_result(node, len(requests[node].features), result)
            self._advance_node(node, result)

    def _get_split_config(self, node: PartialTreeNode) -> SplitConfig:
        return self._scan.context.variants[node.partial_tree.variant_index].split_config

    def _count_required_features(self, node: PartialTreeNode) -> int:
        """Return how many more non-constant features the node must evaluate."""
        config = self._get_split_config(node)
        if node.partial_tree.tree_weight is None:  # `n_rows` is only an estimate, so use the upper bound
            return config.max_features - node.n_evaluated_features
        return count_candidate_features(node.n_rows, config) - node.n_evaluated_features

    def _create_request(self, node: PartialTreeNode, max_slots: int) -> HistogramRequest:
        """Draw the node's next candidate features, with extra ones if some are likely to be constant."""
        n_required = self._count_required_features(node)
        n_requested = n_required
        if node.nonconstant_fraction != 1:
            n_requested = math.ceil(_REQUEST_MARGIN_FACTOR * n_required / node.nonconstant_fraction)
            n_requested += _REQUEST_MARGIN_FEATURES
        features = np.empty(min(n_requested, max_slots, self._n_features), np.uint32)
        n_drawn, node.permutation_index = self._draw_features(node, features)
        tree = node.partial_tree
        return HistogramRequest(node.key, features[:n_drawn], n_required, tree.tree_weight, tree.variant_index)

    def _draw_features(self, node: PartialTreeNode, out: Array) -> tuple[int, int]:
        """Write the node's next candidates to `out`. Return their number and the next `permutation_index`."""
        permutation_batch = np.empty(PERMUTATION_BATCH_SIZE, np.uint32)
        return draw_candidate_features(
            node.key, self._n_features, node.permutation_index, node.is_constant, permutation_batch, out
        )

    def _needs_another_pass(self, node: PartialTreeNode) -> bool:
        if self._count_required_features(node) <= 0:
            return False
        n_drawn, _ = self._draw_features(node, np.empty(1, np.uint32))
        return n_drawn > 0

    def _record_result(self, node: PartialTreeNode, n_requested_features: int, result: SplitSearchResult) -> None:
        """Update the node's counts, constant features and best split."""
        tree = node.partial_tree
        if tree.tree_weight is None:  # the first result of a tree is for its root
            tree.tree_weight = get_node_weight(result.node_statistics, self._get_split_config(node))
        node.n_rows = result.n_rows
        node.n_evaluated_features += result.n_evaluated_features
        n_nonconstant = n_requested_features - len(result.constant_features)
        node.nonconstant_fraction = max(n_nonconstant, _MIN_NONCONSTANT_COUNT) / n_requested_features
        if len(node.is_constant):
            node.is_constant[result.constant_features] = True
        split = result.best_split
        if split is None:
            return
        if node.best_split is None or has_higher_score(split.packed_score, node.best_split.packed_score):
            node.best_split = split

    def _advance_node(self, node: PartialTreeNode, result: SplitSearchResult) -> None:
        """Make the node a leaf or a split, or queue it for another pass."""
        config = self._get_split_config(node)
        split = node.best_split
        if result.is_pure or not can_split(node.n_rows, node.depth, config):
            node.convert_to_leaf(result.node_statistics, config)
        elif self._needs_another_pass(node):
            self._pending_nodes.append(node)
        elif split is None:
            node.convert_to_leaf(result.node_statistics, config)
        else:
            right_statistics = result.node_statistics - split.left_statistics
            node.children = (
                self._create_child(node, LEFT_CHILD_SALT, split.left_statistics, split.n_left_rows),
                self._create_child(node, RIGHT_CHILD_SALT, right_statistics, node.n_rows - split.n_left_rows),
            )

    def _create_child(self, parent: PartialTreeNode, salt: int, statistics: Array, n_rows: int) -> PartialTreeNode:
        """Return a leaf, a pending node or a local node."""
        child = PartialTreeNode(
            partial_tree=parent.partial_tree,
            parent=parent,
            key=derive_key(parent.key, salt),
            depth=parent.depth + 1,
            is_constant=parent.is_constant.copy(),
            n_rows=n_rows,
            nonconstant_fraction=parent.nonconstant_fraction,
        )
        config = self._get_split_config(child)
        has_one_class = not self._scan.context.n_targets and np.count_nonzero(statistics) == 1
        if has_one_class or not can_split(n_rows, child.depth, config):
            child.convert_to_leaf(statistics, config)
        elif n_rows > self._plan.local_rows:
            self._pending_nodes.append(child)
        return child
