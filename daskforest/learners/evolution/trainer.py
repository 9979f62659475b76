"""The evolution run: sampling, the generations, finalization and checkpoints."""

import logging
from collections.abc import Mapping
from typing import Any

import numpy as np

from daskforest.core.dtypes import Array
from daskforest.engine.context import TreeContext
from daskforest.engine.feature_transform import FeatureTransform
from daskforest.engine.learner import TrainingContext, TreeSink
from daskforest.engine.plan import TreePlan
from daskforest.engine.scan import TableScan
from daskforest.engine.tree_learner import TreeTrainer
from daskforest.kernels.common.hashing import derive_key
from daskforest.kernels.evolution.routing import EvolutionShard
from daskforest.learners.evolution.execution import evolve_on_threads, evolve_on_workers, evolve_out_of_core
from daskforest.learners.evolution.finalization import finalize_evolved_tree
from daskforest.learners.evolution.operator_context import build_operator_context
from daskforest.learners.evolution.params import EvolutionParams
from daskforest.learners.evolution.planner import EvolutionPlan
from daskforest.learners.evolution.population import OffspringFactory, Population
from daskforest.learners.evolution.shard_layout import build_shard_from_block
from daskforest.learners.evolution.state import SAMPLE_KEY_INDEX, EvolutionState
from daskforest.model.artifacts import TrainingArtifacts
from daskforest.runtime.memory import release_freed_memory
from daskforest.runtime.runner import ParallelCaller
from daskforest.store.blocks import Block, InMemoryTable

logger = logging.getLogger(__name__)

_EVOLUTION_SALT = 7  # separates the run's random numbers from other uses of the seed


class EvolutionTrainer(TreeTrainer):
    """Evolve a population, and pass its fittest tree to the sink."""

    plan: EvolutionPlan

    def __init__(
        self,
        context: TrainingContext[EvolutionParams],
        plan: TreePlan,
        feature_transform: FeatureTransform,
        tree_context: TreeContext,
    ) -> None:
        assert isinstance(plan, EvolutionPlan)
        super().__init__(context, plan, feature_transform, tree_context)
        self._params = context.params
        if not plan.shard_plan.is_distributed:
            self.runner = self.runner.local_runner
        scan_runner = self.runner.local_runner if isinstance(self.table, InMemoryTable) else self.runner
        self._scan = TableScan(self.table, tree_context.with_bin_transform(feature_transform.coarsener), scan_runner)
        self._population: Population | None = None  # the latest generation, once one is evaluated or restored
        self._fitness_history: list[list[float]] = []  # the best and the mean fitness of each generation
        self._splits_with_missing: list[int] = []

    def grow_trees(self, sink: TreeSink) -> None:
        metadata = self.tree_context.metadata
        key = derive_key(metadata.seed, _EVOLUTION_SALT)
        operator_context, penalty = build_operator_context(self._scan, self._params, derive_key(key, SAMPLE_KEY_INDEX))
        population = self._evolve_population(OffspringFactory(operator_context, penalty, metadata.n_outputs), key)
        release_freed_memory()

        genome = population.best_individual.packed_trees
        numeric_columns = metadata.schema.feature_columns[operator_context.feature_info.numeric_to_feature_index]
        finalized = finalize_evolved_tree(genome, numeric_columns, self._scan, self.plan.local_rows)
        self.oblique_splits = finalized.oblique_splits
        self._splits_with_missing = finalized.splits_with_missing
        if len(sink) == 0:  # a restored sink can already have the tree
            sink.add_tree([finalized.tree])

    def build_artifacts(self, history: dict[str, Any]) -> TrainingArtifacts:
        best_fitness, mean_fitness = map(list, zip(*self._fitness_history, strict=True))
        fitness = {"best": best_fitness, "mean": mean_fitness}
        return TrainingArtifacts(None, history | {"fitness": fitness, "gappy_splits": self._splits_with_missing})

    def get_state(self) -> dict[str, Array]:
        assert self._population is not None
        return {
            "evolved_pack": self._population.packed_trees,
            "evolved_sizes": self._population.tree_sizes,
            "evolved_fitness": self._population.fitness,
            "evolved_curve": np.array(self._fitness_history),
        }

    def restore_state(self, state: Mapping[str, Array]) -> None:
        population = Population(
            packed_trees=np.array(state["evolved_pack"]),
            tree_sizes=np.array(state["evolved_sizes"]),
            fitness=np.array(state["evolved_fitness"]),
        )
        self._fitness_history = state["evolved_curve"].tolist()
        self._population = population

    def format_progress(self, n_trees: int) -> str:
        return f"{self._n_generations:,} generation(s)"

    @property
    def _n_generations(self) -> int:
        """The number of finished generations, not counting the initial population."""
        return len(self._fitness_history) - 1

    def _evolve_population(self, factory: OffspringFactory, key: int) -> Population:
        stage = self.runner.start_stage("Evolving", self._params.n_generations + 1)
        stage.advance(len(self._fitness_history))

        def record_generation() -> None:
            self._population = state.population
            self.save_checkpoint_if_due()
            stage.advance(1)

        state = EvolutionState(
            self._params, key, self._population or factory.empty_population, self._fitness_history, record_generation
        )
        with self.runner.open_thread_pool() as call_all:
            self._run_generations(state, factory, call_all)
        if stage.completed_units < stage.total_units:
            logger.info(
                "Stopping after %d generations: the best fitness did not improve in the last %d (n_iter_no_change)",
                self._n_generations,
                self._params.n_iter_no_change,
            )
            stage.advance(stage.total_units - stage.completed_units)
        return state.population

    def _run_generations(self, state: EvolutionState, factory: OffspringFactory, call_all: ParallelCaller) -> None:
        runner, context = self.runner, self._scan.context
        if not self.plan.in_memory:
            evolve_out_of_core(state, factory, self._scan, self.plan, call_all)
            return
        table_task = self.load_full_table(_build_table_shard, context, runner.broadcast_value(context))
        if runner.client is not None:
            evolve_on_workers(state, factory, table_task, runner)
            return
        [table] = runner.run_tasks([table_task])
        n_threads = min(self.plan.shard_plan.n_threads, runner.local_resources.n_threads)
        evolve_on_threads(state, factory, table, n_threads, call_all)


def _build_table_shard(context: TreeContext, table: Block) -> EvolutionShard:
    return build_shard_from_block(context, context.prepare_block(0, table))
