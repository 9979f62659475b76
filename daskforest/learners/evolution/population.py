"""A generation of trees, and the breeding and evaluation of offspring. None of these types holds the table's rows."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from daskforest.core.dtypes import Array
from daskforest.kernels.evolution.breeding import compute_max_offspring_nodes, compute_node_width, generate_offspring
from daskforest.kernels.evolution.fitness import ComplexityPenalty, evaluate_fitness
from daskforest.kernels.evolution.proposals import OperatorContext
from daskforest.kernels.evolution.routing import EvolutionShard, accumulate_stale_leaf_counts, create_routing_workspace
from daskforest.kernels.evolution.split_sample import create_operator_workspace


class Population(NamedTuple):
    """Evaluated trees."""

    packed_trees: Array  # int64[n_nodes, node_width]; see `kernels.evolution.genome`
    tree_sizes: Array  # int64[n_trees], in nodes
    fitness: Array  # float64[n_trees]

    @classmethod
    def from_subpopulations(cls, subpopulations: Sequence["Population"]) -> "Population":
        """Concatenate the trees in order."""
        return cls(*map(np.concatenate, zip(*subpopulations, strict=True)))

    @property
    def best_individual(self) -> "Population":
        """The fittest tree, as a population of one. The first wins a tie."""
        index = int(self.fitness.argmax())
        first_node = int(self.tree_sizes[:index].sum())
        tree = self.packed_trees[first_node : first_node + self.tree_sizes[index]]
        return Population(tree, self.tree_sizes[index : index + 1], self.fitness[index : index + 1])


class SelectionPool(NamedTuple):
    """The ranked parents and the random key. Together with the `OperatorContext`, they determine a generation."""

    parents: Array  # packed trees
    ranked_offsets: Array  # the first node of each tree in `parents`, fittest first
    max_parent_nodes: int
    key: int

    @classmethod
    def from_population(cls, population: Population, key: int) -> "SelectionPool":
        """Rank the trees. Those with equal fitness keep their order."""
        offsets = population.tree_sizes.cumsum() - population.tree_sizes
        ranking = np.argsort(-population.fitness, kind="stable")
        return cls(population.packed_trees, offsets[ranking], int(population.tree_sizes.max(initial=0)), key)


class OffspringFactory(NamedTuple):
    """The inputs of breeding and evaluation that are the same in every generation."""

    operator_context: OperatorContext
    complexity_penalty: ComplexityPenalty
    n_classes: int

    @property
    def node_width(self) -> int:
        """The number of int64 columns of a packed tree."""
        return compute_node_width(self.operator_context.max_terms, self.operator_context.max_category_bins)

    @property
    def empty_population(self) -> Population:
        return Population(np.empty((0, self.node_width), np.int64), np.empty(0, np.int64), np.empty(0))

    def breed_offspring(self, pool: SelectionPool, indices: range) -> Array:
        """Return the offspring with these `indices` in their generation, as packed trees that have stale nodes."""
        context, node_width = self.operator_context, self.node_width
        max_nodes = compute_max_offspring_nodes(pool.max_parent_nodes)
        workspace = create_operator_workspace(
            context.sample, context.feature_info, context.max_terms, max_nodes, node_width
        )
        # Only the offspring that is being bred can exceed `context.max_nodes`.
        out = np.empty((len(indices) * min(max_nodes, context.max_nodes) + max_nodes, node_width), np.int64)
        n_nodes = generate_offspring(
            pool.parents, pool.ranked_offsets, pool.key, indices.start, indices.stop, context, workspace, out
        )
        return out[:n_nodes]

    def evaluate_offspring(self, packed_trees: Array, class_counts: Array, n_trees: int) -> Population:
        """Prune and score the trees, given the result of `compute_leaf_class_counts`. Both arrays are overwritten."""
        tree_sizes = np.empty(n_trees, np.int64)
        fitness = np.empty(n_trees)
        first_node = evaluate_fitness(packed_trees, class_counts, self.complexity_penalty, tree_sizes, fitness)
        return Population(packed_trees[first_node:], tree_sizes, fitness)

    def breed_and_evaluate_offspring(self, table: EvolutionShard, pool: SelectionPool, indices: range) -> Population:
        """Breed the offspring with these `indices`, and evaluate them on `table`, which must have all rows."""
        packed_trees = self.breed_offspring(pool, indices)
        class_counts = compute_leaf_class_counts(packed_trees, [table], self.n_classes)
        return self.evaluate_offspring(packed_trees, class_counts, len(indices))


def compute_leaf_class_counts(packed_trees: Array, shards: Iterable[EvolutionShard], n_classes: int) -> Array:
    """Return int64[n_nodes, n_classes]: the weight of each class in the stale leaves, and 0 for other nodes."""
    class_counts = np.zeros((len(packed_trees), n_classes), np.int64)
    workspace = create_routing_workspace(len(packed_trees))
    for shard in shards:
        accumulate_stale_leaf_counts(packed_trees, shard, workspace, class_counts)
    return class_counts
