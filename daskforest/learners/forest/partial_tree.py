"""The top levels of a tree that is grown out of core, which the coordinator keeps as Python objects.

Level passes split the nodes that have too many rows for one task. A node that they leave as neither a split nor a leaf
is a *local node*: a task later grows its whole subtree in memory. The finished tree is emitted in preorder as
*fragments*, each of which is a single split, a single leaf or a local node's subtree.

`engine.context` defines variants: parameter sets that are trained together. `core.dtypes` describes the arrays of a
`Tree` and the encoding of a split's `rule`.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from daskforest.core.dtypes import CATEGORICAL, PAYLOAD_SHIFT, SPLIT_DTYPE, Array, SplitConfig, Tree, allocate_tree
from daskforest.engine.context import TreeSeeds
from daskforest.kernels.common.split_search import allocate_split_buffers
from daskforest.kernels.forest.level_pass import NO_ROUTING_NODE, ROUTING_NODE_DTYPE, RoutingTable, write_single_leaf


class SplitInfo(NamedTuple):
    """A split, and the statistics of its left child. The first three fields are those of `SplitCandidate`."""

    packed_score: int
    feature: int
    rule: int
    category_bitset: Array  # uint32; empty unless the rule is categorical
    left_statistics: Array  # int64[n_statistics]
    n_left_rows: int


@dataclass(eq=False)
class PartialTreeNode:
    """A split if it has `children`, a leaf if it has `leaf`, and otherwise a local node or one that awaits a pass.

    The search for its split can take several level passes, each of which evaluates some of its candidate features.
    """

    partial_tree: "PartialTree"
    parent: "PartialTreeNode | None"
    key: int  # of the hash RNG
    depth: int
    is_constant: Array  # bool[n_features]: the features known to be constant in the node; empty for a sparse table
    n_rows: int  # distinct in-bag rows; for a root, an estimate until a level pass counts them
    nonconstant_fraction: float = 1.0  # of the features in the node's latest request or, before any, in its parent's
    permutation_index: int = 0  # the position of the next candidate in the node's feature permutation
    n_evaluated_features: int = 0
    best_split: SplitInfo | None = None  # among the features evaluated so far
    children: "tuple[PartialTreeNode, PartialTreeNode] | None" = None
    leaf: Tree | None = field(default=None, repr=False)  # a fragment with one leaf
    n_splits: int = 0  # in the node's subtree, including the node; set once the subtree is complete

    def convert_to_leaf(self, node_statistics: Array, config: SplitConfig) -> None:
        """Set `leaf` to the leaf that local growth would write for these statistics."""
        leaf = allocate_tree(0, 1, config.n_statistics, 0)
        n_mixtures = write_single_leaf(node_statistics, config, allocate_split_buffers(config), leaf)
        self.leaf = leaf._replace(mixtures=leaf.mixtures[:n_mixtures])


class PartialTree:
    """The root of the linked nodes, and the values that all of them share."""

    def __init__(self, seeds: TreeSeeds, n_tracked_features: int, n_rows: int) -> None:
        """`n_tracked_features` is the length of each node's `is_constant`, and `n_rows` is the root's estimate."""
        self.bootstrap_key = seeds.bootstrap_key
        self.variant_index = seeds.variant_index
        self.root = PartialTreeNode(self, None, seeds.root_key, 0, np.zeros(n_tracked_features, bool), n_rows)
        self.tree_weight: int | None = None  # the root's weight, once a level pass has counted it

    def _iter_preorder(self, included_nodes: set[PartialTreeNode] | None = None) -> Iterator[PartialTreeNode]:
        stack = [self.root]
        while stack:
            node = stack.pop()
            yield node
            for child in reversed(node.children or ()):
                if included_nodes is None or child in included_nodes:
                    stack.append(child)

    def build_routing_table(self, destinations: Sequence[PartialTreeNode]) -> RoutingTable:
        """Return a routing table with only `destinations` and their ancestors."""
        path_nodes: set[PartialTreeNode] = set()
        for destination in destinations:
            ancestor: PartialTreeNode | None = destination
            while ancestor is not None and ancestor not in path_nodes:
                path_nodes.add(ancestor)
                ancestor = ancestor.parent
        node_indices = {node: index for index, node in enumerate(self._iter_preorder(path_nodes))}
        routing_nodes = np.full(len(node_indices), NO_ROUTING_NODE, ROUTING_NODE_DTYPE)
        bitsets = [np.empty(0, np.uint32)]
        n_bitset_words = 0
        for node, index in node_indices.items():
            split = node.best_split
            if node.children is None or split is None:
                continue
            rule = split.rule
            if rule & CATEGORICAL:  # its payload becomes the offset of its bit set
                rule += n_bitset_words << PAYLOAD_SHIFT
            left_index, right_index = (node_indices.get(child, NO_ROUTING_NODE) for child in node.children)
            routing_nodes[index] = (split.feature, rule, left_index, right_index)
            bitsets.append(split.category_bitset)
            n_bitset_words += len(split.category_bitset)
        destination_indices = np.array([node_indices[node] for node in destinations])
        return RoutingTable(self.bootstrap_key, routing_nodes, np.concatenate(bitsets), destination_indices)

    def list_local_nodes(self) -> list[PartialTreeNode]:
        """Return the local nodes in preorder. It is valid once all level passes are complete."""
        return [node for node in self._iter_preorder() if node.children is None and node.leaf is None]

    def iter_fragments(self, pop_subtree: Callable[[], Tree]) -> Iterator[Tree]:
        """Yield the fragments of the tree that local growth from the root would produce.

        Every local node must have its `n_splits`, and `pop_subtree` must return their subtrees in preorder.
        """
        nodes = list(self._iter_preorder())
        for node in reversed(nodes):
            if node.children is not None:
                node.n_splits = 1 + sum(child.n_splits for child in node.children)
        for node in nodes:
            if node.children is not None and node.best_split is not None:
                split = node.best_split
                n_left_splits = node.children[0].n_splits
                splits = np.array([(split.feature, n_left_splits, split.rule)], SPLIT_DTYPE)
                yield allocate_tree(0, 0, 0, 0)._replace(splits=splits, category_sets=split.category_bitset)
            elif node.leaf is not None:
                yield node.leaf
            else:
                yield pop_subtree()


def build_routing_tables(nodes: Sequence[PartialTreeNode]) -> list[RoutingTable]:
    """Return a routing table for each tree. `nodes` must be grouped by tree, so the destinations keep their order."""
    nodes_by_tree: dict[PartialTree, list[PartialTreeNode]] = {}
    for node in nodes:
        nodes_by_tree.setdefault(node.partial_tree, []).append(node)
    return [tree.build_routing_table(destinations) for tree, destinations in nodes_by_tree.items()]
