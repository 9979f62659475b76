"""The boosting loop: the baseline, warm starts, checkpoints and early stopping."""

import logging
import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from daskforest.core.dtypes import SPLIT_DTYPE, Array, Tree
from daskforest.engine.context import TreeContext
from daskforest.engine.feature_transform import FeatureTransform
from daskforest.engine.holdout import MIN_HOLDOUT_FRACTION, Holdout
from daskforest.engine.learner import TrainingContext, TreeSink
from daskforest.engine.plan import TreePlan
from daskforest.engine.scan import TableScan
from daskforest.engine.tree_learner import TreeTrainer
from daskforest.learners.boosting.booster import Booster
from daskforest.learners.boosting.objective import BoostingObjective
from daskforest.learners.boosting.params import BoostingParams
from daskforest.learners.boosting.planner import BoostingPlan
from daskforest.learners.boosting.shard import LOSS_SUM, WEIGHT_SUM
from daskforest.learners.boosting.shard_handler import BoostingShardPool, create_boosting_pool
from daskforest.metrics.exact_sums import divide_or_nan
from daskforest.model.artifacts import TrainingArtifacts
from daskforest.model.metadata import TreeMetadata
from daskforest.model.tree_ensemble import TreeEnsemble
from daskforest.model.trees import concatenate_trees, reduce_leaf_precision
from daskforest.runtime.memory import release_freed_memory
from daskforest.store.blocks import InMemoryTable

logger = logging.getLogger(__name__)


class BoostingTrainer(TreeTrainer):
    """Add rounds of trees until `max_iter` is reached or the loss stops improving."""

    plan: BoostingPlan

    def __init__(
        self,
        context: TrainingContext[BoostingParams],
        plan: TreePlan,
        feature_transform: FeatureTransform,
        tree_context: TreeContext,
    ) -> None:
        assert isinstance(plan, BoostingPlan)
        super().__init__(context, plan, feature_transform, tree_context)
        warm_start_metadata = None if self.warm_start_model is None else self.warm_start_model.metadata
        self._objective = BoostingObjective(tree_context, warm_start_metadata)
        self._params = self._objective.params
        self._stops_early = self._params.is_early_stopping_enabled(self.table.n_rows)

        is_local = isinstance(self.table, InMemoryTable) or not plan.shard_plan.is_distributed
        scan_runner = self.runner.local_runner if is_local else self.runner
        self._scan = TableScan(self.table, tree_context.with_bin_transform(feature_transform.coarsener), scan_runner)

        self._trees: list[Tree] = []
        # One entry before the first round and after each: the training loss, and the holdout loss if there is one.
        self._loss_history: list[list[float]] = []
        self._warm_start_losses: list[float] = []  # the last entry of the warm start model's history
        if self.warm_start_model is not None:
            self._load_warm_start(self.warm_start_model)

    @cached_property
    def metadata(self) -> TreeMetadata:
        baseline = (
            self._compute_baseline() if self.warm_start_model is None else self.warm_start_model.metadata.baseline
        )
        return self.feature_transform.build_model_metadata(replace(self._objective.metadata, baseline=baseline))

    def grow_trees(self, sink: TreeSink) -> None:
        self._add_rounds(sink)
        self._trees = []
        del self._pool
        release_freed_memory()

    def build_artifacts(self, history: dict[str, Any]) -> TrainingArtifacts:
        loss_curves = map(list, zip(*self._loss_history, strict=False))
        losses = dict(zip(("training", "validation"), loss_curves, strict=False))
        return TrainingArtifacts(None, history | {"losses": losses})

    def get_state(self) -> dict[str, Array]:
        """Include the trees although the sink has them, because new shards compute their scores from all trees."""
        trees, tree_offsets = concatenate_trees(self._trees.copy())
        return {
            "boosted_splits": trees.splits.view(np.uint32),
            "boosted_leaves": trees.leaves,
            "boosted_mixtures": trees.mixtures,
            "boosted_category_sets": trees.category_sets,
            "boosted_starts": tree_offsets,
            "boosted_losses": np.array(self._loss_history),
        }

    def restore_state(self, state: Mapping[str, Array]) -> None:
        concatenated_trees = Tree(
            splits=state["boosted_splits"].view(SPLIT_DTYPE),
            leaves=state["boosted_leaves"],
            mixtures=state["boosted_mixtures"],
            category_sets=state["boosted_category_sets"],
        )
        ensemble = TreeEnsemble(self.metadata, concatenated_trees, state["boosted_starts"])
        trees = [ensemble.get_tree(tree_index) for tree_index in range(len(ensemble))]
        for tree_index, tree in enumerate(trees):
            if not self.metadata.is_valid_tree(tree):
                raise ValueError(f"tree {tree_index} has an invalid structure")
        self._loss_history = state["boosted_losses"].tolist()
        self._trees = trees

    def _load_warm_start(self, model: TreeEnsemble) -> None:
        n_dropped_bits = model.metadata.scale_bits - self._objective.metadata.scale_bits
        self._trees = [reduce_leaf_precision(model.get_tree(index), n_dropped_bits) for index in range(len(model))]
        loss_curves = (model.artifacts.history or {}).get("losses", {})
        if self._stops_early and loss_curves:
            *self._loss_history, self._warm_start_losses = map(list, zip(*loss_curves.values(), strict=True))

    @cached_property
    def _pool(self) -> BoostingShardPool:
        holdout = None
        fraction = self._params.resolve_validation_fraction(self.table.n_rows)
        if fraction:
            fraction = min(max(fraction, MIN_HOLDOUT_FRACTION), 1 - MIN_HOLDOUT_FRACTION)
            holdout = Holdout(self._scan, fraction, self.tree_context.metadata.seed, "raise validation_fraction")
        return create_boosting_pool(self._scan, self._objective, holdout, self.plan)

    @contextmanager
    def _open_booster(self, baseline: tuple[float, ...] | float) -> Iterator[Booster]:
        runner = self._scan.runner
        with runner.open_thread_pool() as call_all:
            yield Booster(self._pool, self._objective, self.plan, runner, call_all, self._trees, baseline)

    def _compute_baseline(self) -> tuple[float, ...]:
        if not self._params.is_regression:
            return self._objective.compute_class_baseline()
        with self._open_booster(0.0) as booster:
            return (math.ldexp(booster.compute_regression_baseline(), -self._objective.metadata.scale_bits),)

    def _add_rounds(self, sink: TreeSink) -> None:
        trees = self._trees
        trees_per_round = self.metadata.trees_per_round
        max_trees = self._params.max_iter * trees_per_round
        for tree in trees[len(sink) :]:
            sink.add_tree([tree])
        stage = self.runner.start_stage("Growing trees", max_trees)
        stage.advance(len(trees))

        weight_sums = None
        with self._open_booster(self.metadata.baseline) as booster:
            # With early stopping, one more iteration begins after the last round, to record the final losses.
            while len(trees) < max_trees or self._stops_early:
                is_evaluated = self._stops_early and len(trees) % trees_per_round == 0
                sum_types = [LOSS_SUM] if is_evaluated else []
                if is_evaluated and weight_sums is None:
                    sum_types.append(WEIGHT_SUM)
                sums = booster.begin_iteration(sum_types)
                if is_evaluated:
                    weight_sums = sums[WEIGHT_SUM] if weight_sums is None else weight_sums
                    self._record_losses(sums[LOSS_SUM], weight_sums)
                    if self._has_converged() or len(trees) == max_trees:
                        break
                for tree in booster.grow_trees():
                    trees.append(tree)
                    sink.add_tree([tree])
                    stage.advance(1)
        if len(trees) < max_trees:
            logger.info(
                "Stopping after %d rounds: the loss did not improve in the last %d (n_iter_no_change)",
                len(trees) // trees_per_round,
                self._params.n_iter_no_change,
            )
            stage.advance(max_trees - len(trees))

    def _record_losses(self, loss_sums: Array, weight_sums: Array) -> None:
        """Append the mean losses to the history. The arguments are exact sums for the training and holdout rows."""
        losses = [
            self._objective.unscale_loss(divide_or_nan(loss_sum, weight_sum))
            for loss_sum, weight_sum in zip(loss_sums, weight_sums, strict=True)
            if weight_sum
        ]
        if self.warm_start_model is not None and len(self._trees) == len(self.warm_start_model):
            expected = self._warm_start_losses
            is_continuation = len(losses) == len(expected) and all(map(math.isclose, losses, expected))
            if not is_continuation:  # the history is of other rows or another loss function, and is not comparable
                self._loss_history = []
        self._loss_history.append(losses)

    def _has_converged(self) -> bool:
        """Apply scikit-learn's stopping rule to the holdout loss or, without a holdout, to the training loss."""
        n_rounds = self._params.n_iter_no_change
        if len(self._loss_history) <= n_rounds:
            return False
        reference_loss, *recent_losses = (losses[-1] for losses in self._loss_history[-n_rounds - 1 :])
        tolerance = self._params.resolve_tol(initial_loss=self._loss_history[0][-1])
        return min(recent_losses) >= reference_loss - tolerance
