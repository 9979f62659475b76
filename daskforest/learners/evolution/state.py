"""The progress of an evolution run: the current population, the next generation's inputs, and when to stop."""

import math
from collections.abc import Callable, Sequence

from daskforest.kernels.common.hashing import derive_key
from daskforest.learners.evolution.params import EvolutionParams
from daskforest.learners.evolution.population import Population, SelectionPool

SAMPLE_KEY_INDEX = 0  # derives the key of the operators' sample from the key of the run
_FIRST_GENERATION_KEY_INDEX = 1


class EvolutionState:
    """While `should_continue`, the caller breeds `n_offspring` trees from `selection_pool` for `add_generation`."""

    def __init__(
        self,
        params: EvolutionParams,
        key: int,
        population: Population,
        fitness_history: list[list[float]],
        on_generation: Callable[[], None],
    ) -> None:
        """`fitness_history` has the best and the mean fitness of each generation so far, and is extended in place."""
        self.population = population
        self._params = params
        self._key = key
        self._fitness_history = fitness_history
        self._on_generation = on_generation
        self._prepare_next_generation()

    def add_generation(self, offspring: Sequence[Population]) -> None:
        """Replace the population with its fittest tree followed by `offspring`."""
        self.population = Population.from_subpopulations([*self._elite, *offspring])
        fitness = self.population.fitness.tolist()
        self._fitness_history.append([max(fitness), math.fsum(fitness) / len(fitness)])
        self._on_generation()
        self._prepare_next_generation()

    def _prepare_next_generation(self) -> None:
        generation = len(self._fitness_history)  # generation 0 is the initial population
        self.should_continue = generation <= self._params.n_generations and not self._has_converged()
        self._elite = [self.population.best_individual] if generation else []
        self.n_offspring = self._params.population_size - len(self._elite)
        generation_key = derive_key(self._key, _FIRST_GENERATION_KEY_INDEX + generation)
        self.selection_pool = SelectionPool.from_population(self.population, generation_key)

    def _has_converged(self) -> bool:
        """Return whether the best fitness has not changed in the last `n_iter_no_change` generations."""
        history, n_generations = self._fitness_history, self._params.n_iter_no_change
        if n_generations is None or len(history) <= n_generations:
            return False
        return history[-1][0] == history[-1 - n_generations][0]
