"""The estimators for local experts.

The table is partitioned into *regions*. Each region has a model, its *expert*, which is selected among the
*candidates*. The *gate* combines the predictions of the experts.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.utils import Tags

from daskforest.api.registry import get_learner
from daskforest.core.dtypes import Array
from daskforest.core.params import TaskType, validate_parameter
from daskforest.core.paths import LocationLike
from daskforest.estimators.aliases import (
    CategoricalFeatures,
    Prediction,
    RandomStateLike,
    TableLike,
)
from daskforest.estimators.base import BaseModel, Classifier, Regressor
from daskforest.estimators.docstring_entries import (
    CLASSIFIER_ATTRIBUTES,
    EXPERTS_ATTRIBUTES,
    EXPERTS_PARAMETERS,
    REGRESSOR_ATTRIBUTES,
    TABLE_PARAMETERS,
)
from daskforest.estimators.docstrings import complete_docstring
from daskforest.learners.experts.mixture import REGION_QUERY, ExpertMixture

_Candidate: TypeAlias = str | Mapping[str, Any] | BaseEstimator


class BaseExperts(BaseModel):
    """Defines the constructor, which is the same for both tasks."""

    _learner = "experts"

    forest_: ExpertMixture

    device = "cpu"  # local experts have no such constructor parameter

    def __init__(
        self,
        experts: _Candidate | Sequence[_Candidate] = "linear",
        *,
        partition: str = "input",
        gate: str = "region",
        region_rows: int | None = None,
        guidance_rows: int | None = None,
        reduction: str | None = None,
        n_dimensions: int | None = None,
        collinearity: float | None = None,
        n_folds: int | None = None,
        n_neighbors: int | None = None,
        stack_fraction: float | None = None,
        positive_class: object = None,
        max_bins: int | None = None,
        binning: str | None = None,
        categorical_features: CategoricalFeatures = None,
        random_state: RandomStateLike = None,
        verbose: int = 0,
        n_jobs: int | None = None,
        memory_limit: str | int | None = None,
        work_dir: LocationLike | None = None,
    ) -> None:
        self._store_params(locals())

    def _get_learner_values(self) -> dict[str, Any]:
        values = super()._get_learner_values()
        experts = values["experts"]
        if isinstance(experts, list | tuple):
            values["experts"] = [_convert_candidate(candidate, self._task) for candidate in experts]
        else:
            values["experts"] = _convert_candidate(experts, self._task)
        return values

    @complete_docstring(TABLE_PARAMETERS)
    def apply(self, X: TableLike) -> Prediction:
        """Find the region of each row.

        Returns
        -------
        ndarray of shape (n_rows,)
            The region index, from 0 to `n_regions_ - 1`. The result is lazy if `X` is a Dask collection.
        """
        return self._predict(X, REGION_QUERY)

    @property
    def n_regions_(self) -> int:
        """The number of regions."""
        return len(self.forest_.regions)

    @property
    def regions_(self) -> dict[str, Array]:
        """A table with one row per expert, and the columns "region", "rows", "expert" and "cv_loss"."""
        mixture = self.forest_
        return {
            "region": np.repeat(np.arange(self.n_regions_), np.diff(mixture.expert_starts)),
            "rows": np.array([expert.n_rows for expert in mixture.experts]),
            "expert": np.array(mixture.expert_names, object),
            "cv_loss": np.array([expert.cv_losses[expert.candidate_index] for expert in mixture.experts]),
        }

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = False
        return tags


@complete_docstring(EXPERTS_PARAMETERS, CLASSIFIER_ATTRIBUTES | EXPERTS_ATTRIBUTES)
class LocalExpertsClassifier(BaseExperts, Classifier):
    """A classifier that partitions the table into regions, and fits a separate model to each.

    The experts are independent, so any scikit-learn classifier can be trained on a table that is larger than memory.
    The table must be dense, and a store must have `keep_raw=True`. Explanations, reports and exports are not supported;
    `sklearn.inspection` works.

    Examples
    --------
    >>> from sklearn.datasets import load_iris
    >>> from daskforest import LocalExpertsClassifier
    >>> X, y = load_iris(return_X_y=True)
    >>> model = LocalExpertsClassifier(region_rows=75, random_state=0).fit(X, y)
    >>> model.predict(X[[0, 50, 100]]).tolist()
    [0, 1, 2]
    """


@complete_docstring(EXPERTS_PARAMETERS, REGRESSOR_ATTRIBUTES | EXPERTS_ATTRIBUTES)
class LocalExpertsRegressor(BaseExperts, Regressor):
    """A regressor that partitions the table into regions, and fits a separate model to each.

    The experts are independent, so any scikit-learn regressor can be trained on a table that is larger than memory.
    The table must be dense, and a store must have `keep_raw=True`. Explanations, reports and exports are not supported;
    `sklearn.inspection` works.

    Parameters
    ----------
    positive_class : None
        Must be None, because it applies only to classification.

    Examples
    --------
    >>> from sklearn.datasets import make_friedman1
    >>> from daskforest import LocalExpertsRegressor
    >>> X, y = make_friedman1(1000, random_state=0)
    >>> model = LocalExpertsRegressor(["linear", "tree"], random_state=0).fit(X, y)
    >>> model.predict(X[:3]).shape
    (3,)
    """


def _convert_candidate(candidate: _Candidate, task: TaskType) -> _Candidate:
    """Convert a daskforest estimator to a dict of its learner and parameters. Return any other candidate unchanged.

    Its trees are then trained on the table's bins and saved as arrays, unlike those of a third-party estimator. The
    experts learner validates the dict.
    """
    if not isinstance(candidate, BaseModel):
        return candidate
    validate_parameter("an expert", type(candidate).__name__, candidate._task == task, f"an estimator for {task}")
    learner_parameter_names = get_learner(candidate._learner).params_type.get_parameter_names()
    values = candidate._get_nondefault_flat_params()
    for name, value in values.items():
        expected = "left at its default, because the local experts estimator controls it"
        validate_parameter(f"{name} of an expert", value, name in learner_parameter_names, expected)
    return {"learner": candidate._learner, **values}
