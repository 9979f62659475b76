"""The gradient boosting learner."""

from collections.abc import Mapping
from types import MappingProxyType
from typing import Any

from daskforest.core.params import TaskType, is_integer_value, validate_parameter
from daskforest.engine.learner import Capabilities
from daskforest.engine.tree_learner import TreeLearner
from daskforest.learners.boosting.params import TASK_LOSSES, BoostingParams
from daskforest.learners.boosting.planner import plan_boosting
from daskforest.learners.boosting.trainer import BoostingTrainer


class BoostingLearner(TreeLearner[BoostingParams]):
    """Histogram-based gradient boosting, with the parameters and defaults of scikit-learn's."""

    name = "boosting"
    title = "Boosted trees"
    plural_name = "boosted trees"
    params_type = BoostingParams
    trainer_type = BoostingTrainer
    parameter_defaults = MappingProxyType(
        {"bootstrap": False, "max_features": 1.0, "max_leaf_nodes": 31, "min_samples_leaf": 20}
    )
    capabilities = Capabilities(sparse=True, warm_start=True, search=True, explain=True, export=True)
    plan_for_shape = staticmethod(plan_boosting)

    def to_fields(self, task: TaskType, values: Mapping[str, Any]) -> Mapping[str, Any]:
        """Fill in the task's default loss, and store `max_iter` as `n_estimators`."""
        fields = {"loss": TASK_LOSSES[task][0], **values}
        if "max_iter" in fields:
            n_rounds = fields.pop("max_iter")
            validate_parameter("max_iter", n_rounds, is_integer_value(n_rounds, 1), "a positive integer")
            fields["n_estimators"] = n_rounds
        return fields

    def get_default_grid(self, task: TaskType, n_columns: int) -> dict[str, list[Any]]:
        return {
            "max_iter": [100, 300, 1000],
            "learning_rate": [0.03, 0.1],
            "max_leaf_nodes": [7, 31, 127],
            "max_features": [0.5, 1.0],
        }


BOOSTING = BoostingLearner()
