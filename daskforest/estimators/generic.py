"""Estimators that take the learner's name as a parameter, so that a registered learner needs no dedicated class."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, Self

from sklearn.utils import Tags

from daskforest.api.registry import get_learner, list_learner_names
from daskforest.core.params import is_one_of, validate_parameter
from daskforest.core.paths import LocationLike
from daskforest.estimators.aliases import (
    CategoricalFeatures,
    RandomStateLike,
)
from daskforest.estimators.base import BaseModel, Classifier, Regressor
from daskforest.estimators.docstring_entries import (
    CLASSIFIER_ATTRIBUTES,
    GENERIC_PARAMETERS,
    REGRESSOR_ATTRIBUTES,
)
from daskforest.estimators.docstrings import complete_docstring
from daskforest.model.base import Model


class BaseGenericModel(BaseModel):
    """Keeps the learner's parameters in the dict `learner_params`, except for a classifier's `positive_class`."""

    learner: str
    learner_params: dict[str, Any] | None

    @property
    def _learner(self) -> str:
        return self.learner

    @classmethod
    def _from_model(cls, model: Model, **overrides: object) -> Self:
        params = model.metadata.params
        learner_params = {name: value for name, value in params.parameters.items() if name != "positive_class"}
        estimator = cls(params.learner, learner_params)
        # `learner_params` is not searched for constructor parameters, because a learner may reuse their names.
        estimator.set_params(**vars(model.metadata.binning), random_state=model.metadata.seed, **overrides)
        if not params.is_regression:
            estimator.positive_class = params.positive_class
        estimator.forest_ = model
        return estimator

    def _get_learner_values(self) -> dict[str, Any]:
        values = {} if self.learner_params is None else self.learner_params
        is_valid = isinstance(values, Mapping) and all(isinstance(name, str) for name in values)
        validate_parameter("learner_params", values, is_valid, "None or a dict from parameter name to value")
        if self.positive_class is None:
            return dict(values)
        return {**values, "positive_class": self.positive_class}

    def _list_flat_param_names(self) -> list[str]:
        return [*super()._list_flat_param_names(), *get_learner(self.learner).params_type.get_parameter_names()]

    def _get_nondefault_flat_params(self) -> dict[str, Any]:
        learner_values = self._get_learner_values()
        get_learner(self.learner).check_parameter_names(learner_values)
        values = super()._get_nondefault_flat_params()
        del values["learner"]
        values.pop("learner_params", None)
        return values | learner_values

    def _set_flat_params(self, values: Mapping[str, Any]) -> None:
        constructor_names = self._get_param_names()
        self.set_params(**{name: value for name, value in values.items() if name in constructor_names})
        learner_values = {name: value for name, value in values.items() if name not in constructor_names}
        self.learner_params = {**(self.learner_params or {}), **learner_values}

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        is_registered = is_one_of(self.learner, list_learner_names())  # `fit` raises for an unknown name
        tags.input_tags.sparse = is_registered and get_learner(self.learner).capabilities.sparse
        tags.target_tags.multi_output = False  # no capability declares it
        return tags


@complete_docstring(GENERIC_PARAMETERS, CLASSIFIER_ATTRIBUTES)
class LearnerClassifier(BaseGenericModel, Classifier):
    """A classifier that trains any registered learner, selected by name.

    `load` returns this class for a learner that has no estimator class. Explanations, reports, exports and
    `ForestSearch` work if the learner's `capabilities` include them.

    Examples
    --------
    >>> from sklearn.datasets import load_iris
    >>> from daskforest import LearnerClassifier
    >>> X, y = load_iris(return_X_y=True)
    >>> model = LearnerClassifier("forest", {"n_estimators": 20}, random_state=0).fit(X, y)
    >>> model.predict(X[[0, 50, 100]]).tolist()
    [0, 1, 2]
    """

    def __init__(
        self,
        learner: str,
        learner_params: dict[str, Any] | None = None,
        *,
        positive_class: object = None,
        max_bins: int | None = None,
        binning: str | None = None,
        categorical_features: CategoricalFeatures = None,
        random_state: RandomStateLike = None,
        verbose: int = 0,
        n_jobs: int | None = None,
        memory_limit: str | int | None = None,
        work_dir: LocationLike | None = None,
        device: str = "cpu",
    ) -> None:
        self._store_params(locals())


@complete_docstring(GENERIC_PARAMETERS, REGRESSOR_ATTRIBUTES)
class LearnerRegressor(BaseGenericModel, Regressor):
    """A regressor that trains any registered learner, selected by name.

    `load` returns this class for a learner that has no estimator class. Explanations, reports, exports and
    `ForestSearch` work if the learner's `capabilities` include them.

    Examples
    --------
    >>> from sklearn.datasets import make_friedman1
    >>> from daskforest import LearnerRegressor
    >>> X, y = make_friedman1(1000, random_state=0)
    >>> model = LearnerRegressor("forest", {"n_estimators": 20}, random_state=0).fit(X, y)
    >>> model.predict(X[:3]).shape
    (3,)
    """

    def __init__(
        self,
        learner: str,
        learner_params: dict[str, Any] | None = None,
        *,
        max_bins: int | None = None,
        binning: str | None = None,
        categorical_features: CategoricalFeatures = None,
        random_state: RandomStateLike = None,
        verbose: int = 0,
        n_jobs: int | None = None,
        memory_limit: str | int | None = None,
        work_dir: LocationLike | None = None,
        device: str = "cpu",
    ) -> None:
        self._store_params(locals())
