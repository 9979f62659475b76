"""Label, prune and score packed trees (see `genome`), given the class counts of their stale leaves.

Fitness is weighted accuracy minus a complexity penalty. A split is pruned if one of its sides is empty, or if it is
stale and a leaf in its position would be at least as fit.

Nodes are processed from last to first, so children precede their parent. The retained nodes are compacted in place
toward the end of the array.
"""

from typing import NamedTuple

from daskforest.core.dtypes import Array
from daskforest.core.jit import inlined, kernel
from daskforest.kernels.evolution.genome import (
    CORRECT_WEIGHT,
    FEATURE,
    IS_STALE,
    LABEL,
    N_EXTRA_TERMS,
    OBLIQUE,
    PAYLOAD_LENGTH,
    SUBTREE_SIZE,
    WEIGHT,
    get_right_child,
    is_leaf,
    make_leaf,
    move_nodes,
)


class ComplexityPenalty(NamedTuple):
    """The constants of the fitness function."""

    total_weight: float  # of all training rows, in fixed point
    alpha: float  # the accuracy that one leaf costs
    term_cost: float  # the cost of one extra oblique term, in leaves


@inlined
def _compute_fitness(correct_weight: int, n_nodes: int, n_extra_terms: int, penalty: ComplexityPenalty) -> float:
    n_leaves = (n_nodes + 1) // 2
    return correct_weight / penalty.total_weight - penalty.alpha * (n_leaves + penalty.term_cost * n_extra_terms)


@inlined
def _assign_majority_label(node: Array, class_counts: Array) -> None:
    """Set the node's label and weights as for a leaf. The first class wins a tie, as it does in prediction."""
    label = 0
    weight = 0
    for class_index in range(len(class_counts)):
        label = class_index if class_counts[class_index] > class_counts[label] else label
        weight += class_counts[class_index]
    node[LABEL] = label
    node[WEIGHT] = weight
    node[CORRECT_WEIGHT] = class_counts[label]


@inlined
def _evaluate_node(trees: Array, counts: Array, node_index: int, start: int, penalty: ComplexityPenalty) -> int:
    """Evaluate a node and prepend it to the compacted nodes in `trees[start:]`; return their new start.

    If the node has a split, its two evaluated subtrees are the first in `trees[start:]`.
    """
    node = trees[node_index]
    is_stale = trees[node_index, IS_STALE]
    node[IS_STALE] = 0
    if not is_leaf(node):
        left = start
        right = get_right_child(trees, left - 1)
        stop = right + trees[right, SUBTREE_SIZE]
        if is_stale:
            for label in range(counts.shape[1]):
                counts[node_index, label] = counts[left, label] + counts[right, label]
        if not trees[left, WEIGHT]:  # the right subtree replaces the node
            return right
        if not trees[right, WEIGHT]:  # the left subtree replaces the node, and overwrites the empty right leaf
            move_nodes(trees, left, trees, left + 1, right - left)
            return _copy_counts(counts, node_index, left + 1)

        correct_weight = trees[left, CORRECT_WEIGHT] + trees[right, CORRECT_WEIGHT]
        n_extra_terms = trees[left, N_EXTRA_TERMS] + trees[right, N_EXTRA_TERMS]
        if node[FEATURE] == OBLIQUE:
            n_extra_terms += node[PAYLOAD_LENGTH] // 2 - 1
        node[SUBTREE_SIZE] = stop - left + 1
        node[N_EXTRA_TERMS] = n_extra_terms
        is_pruned = False
        if is_stale:
            _assign_majority_label(node, counts[node_index])
            leaf_fitness = _compute_fitness(node[CORRECT_WEIGHT], 1, 0, penalty)
            is_pruned = leaf_fitness >= _compute_fitness(correct_weight, node[SUBTREE_SIZE], n_extra_terms, penalty)
        if is_pruned:
            make_leaf(node)
            start = stop
        else:
            node[CORRECT_WEIGHT] = correct_weight
    elif is_stale:
        _assign_majority_label(node, counts[node_index])
    move_nodes(trees, node_index, trees, start - 1, 1)
    return _copy_counts(counts, node_index, start - 1) if is_stale else start - 1


@inlined
def _copy_counts(counts: Array, source_index: int, target_index: int) -> int:
    """Copy the class counts of a node that has moved, and return `target_index`."""
    for label in range(counts.shape[1]):
        counts[target_index, label] = counts[source_index, label]
    return target_index


@kernel
def evaluate_fitness(
    packed_trees: Array, counts: Array, penalty: ComplexityPenalty, tree_sizes: Array, fitness: Array
) -> int:
    """Prune the trees in place, write `tree_sizes` and `fitness`, and return the row at which the trees now start.

    `counts` is int64[n_nodes, n_classes], with the class weights of the stale leaves. It is overwritten.
    """
    start = len(packed_trees)
    for node_index in range(len(packed_trees) - 1, -1, -1):
        start = _evaluate_node(packed_trees, counts, node_index, start, penalty)
    root_index = start
    for tree_index in range(len(fitness)):
        root = packed_trees[root_index]
        fitness[tree_index] = _compute_fitness(root[CORRECT_WEIGHT], root[SUBTREE_SIZE], root[N_EXTRA_TERMS], penalty)
        tree_sizes[tree_index] = root[SUBTREE_SIZE]
        root_index += tree_sizes[tree_index]
    return start
