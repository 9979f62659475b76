"""The four learners that grow trees independently and average them. They share a planner and a trainer."""

import math
from collections.abc import Mapping
from dataclasses import replace
from types import MappingProxyType
from typing import Any

from daskforest.core.params import DEFAULT_MAX_BINS, BinningParams, TaskType
from daskforest.engine.learner import Capabilities
from daskforest.engine.tree_learner import TreeLearner
from daskforest.learners.forest.params import ForestParams
from daskforest.learners.forest.planner import plan_forest
from daskforest.learners.forest.trainer import ForestTrainer


class RandomForestLearner(TreeLearner[ForestParams]):
    """Grows each tree on a bootstrap sample, with the best split among a random subset of the features."""

    name = "forest"
    title = "Random forest"
    plural_name = "random forests"
    params_type = ForestParams
    trainer_type = ForestTrainer
    parameter_defaults: Mapping[str, Any] = MappingProxyType({})
    capabilities = Capabilities(
        cuda=True, sparse=True, out_of_bag=True, warm_start=True, search=True, explain=True, export=True
    )
    plan_for_shape = staticmethod(plan_forest)

    def get_default_grid(self, task: TaskType, n_columns: int) -> dict[str, list[Any]]:
        return {
            "n_estimators": [100, 200, 400],
            "max_depth": [8, 12, 16, 24, None],
            "max_features": self._list_max_features_values(task, n_columns),
            "min_samples_leaf": [1, 5],
        }

    def _list_max_features_values(self, task: TaskType, n_columns: int) -> list[float | str]:
        """Return values that resolve to distinct feature counts, in ascending order of those."""
        # The default is first, because of the values that resolve to the same count, the first is kept.
        values: list[float | str]
        if task == "regression":
            values = [1.0, "sqrt", 0.33, 0.66]
        else:
            sqrt_columns = math.isqrt(n_columns)
            values = ["sqrt", max(sqrt_columns // 2, 1), 2 * sqrt_columns, 4 * sqrt_columns]
        values_by_count: dict[int, float | str] = {}
        for value in values:
            feature_count = self.create_params(task, {"max_features": value}).resolve_max_features(n_columns)
            values_by_count.setdefault(feature_count, feature_count if isinstance(value, int) else value)
        return [values_by_count[feature_count] for feature_count in sorted(values_by_count)]


class ExtraTreesLearner(RandomForestLearner):
    """Grows each tree on all rows, with one random threshold for each candidate feature."""

    name = "extra"
    title = "Extra trees"
    plural_name = "extra trees"
    parameter_defaults = MappingProxyType({"bootstrap": False, "splitter": "random"})


class DecisionTreeLearner(RandomForestLearner):
    """Grows one tree on all rows and all features."""

    name = "tree"
    title = "Decision tree"
    plural_name = "decision trees"
    parameter_defaults = MappingProxyType({"bootstrap": False, "n_estimators": 1, "max_features": None})

    def get_default_grid(self, task: TaskType, n_columns: int) -> dict[str, list[Any]]:
        return {"max_depth": [2, 3, 4, 6, 8, 12, 16, None], "min_samples_leaf": [1, 5, 20, 50]}


class RotationLearner(RandomForestLearner):
    """Grows a random forest in which each group of trees reads a different random rotation of the numeric features."""

    name = "rotation"
    title = "Rotation ensemble"
    plural_name = "rotations"
    capabilities = replace(RandomForestLearner.capabilities, cuda=False)

    def get_table_binning(self, binning: BinningParams) -> BinningParams:
        """Return at least the default number of bins. A lower `max_bins` applies only to the rotated features."""
        return replace(binning, max_bins=None) if binning.n_bins <= DEFAULT_MAX_BINS else binning


RANDOM_FOREST = RandomForestLearner()
EXTRA_TREES = ExtraTreesLearner()
DECISION_TREE = DecisionTreeLearner()
ROTATION_ENSEMBLE = RotationLearner()
