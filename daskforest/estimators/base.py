"""The base classes of the estimators, which implement `fit`, `predict`, `score` and `save` for any learner.

A public estimator has two bases. One belongs to its learner, and defines `_learner`. The other is `Classifier` or
`Regressor`, and defines `_task`. scikit-learn reads the parameters from the signature of `__init__`, so each estimator
lists all of them there. Parameters are stored unchanged, and validated in `fit`.
"""

from __future__ import annotations

import inspect
import warnings
from collections.abc import Iterable, Mapping
from typing import Any, ClassVar, Self

import numpy as np
import pandas as pd
from sklearn.base import ClassifierMixin, RegressorMixin
from sklearn.exceptions import DataConversionWarning
from sklearn.utils import Tags, check_random_state

from daskforest.api.models import open_model, save_model
from daskforest.api.registry import get_learner
from daskforest.api.training import TrainingConfig, TrainingResult, train_model
from daskforest.core.dtypes import Array
from daskforest.core.params import (
    MAX_SEED,
    BinningParams,
    LearnerParams,
    TaskType,
    is_integer_value,
    validate_parameter,
)
from daskforest.core.paths import LocationLike, resolve_location
from daskforest.engine.evaluate import evaluate_model
from daskforest.engine.queries import DECISION_QUERY, OUTPUT_QUERY
from daskforest.estimators.aliases import (
    CategoricalFeatures,
    Prediction,
    RandomStateLike,
    TableLike,
    TargetLike,
    WeightsLike,
)
from daskforest.estimators.docstring_entries import FIT_PARAMETERS, SAVE_PARAMETERS, TABLE_PARAMETERS
from daskforest.estimators.docstrings import complete_docstring
from daskforest.estimators.explain_mixin import ExplainMixin
from daskforest.estimators.pickling import PicklingMixin
from daskforest.metrics.labels import resolve_positive_index
from daskforest.model.base import Model
from daskforest.model.stored_ensemble import StoredTreeEnsemble
from daskforest.model.tree_ensemble import TreeEnsemble
from daskforest.readers.dask_collections import is_dask_collection
from daskforest.readers.files import is_path_like
from daskforest.readers.selection import ColumnRequest
from daskforest.readers.source_factory import Inputs


class BaseModel(PicklingMixin, ExplainMixin):
    """The base class of every estimator that trains one learner."""

    _task: ClassVar[TaskType]

    random_state: RandomStateLike
    max_bins: int | None
    binning: str | None
    categorical_features: CategoricalFeatures

    @property
    def _learner(self) -> str:
        """The learner's name in the registry. Most subclasses override it with a class attribute."""
        raise NotImplementedError

    def _store_params(self, arguments: Mapping[str, object]) -> None:
        """Store each constructor parameter as an attribute. `arguments` is `locals()` of `__init__`."""
        for name in self._get_param_names():
            setattr(self, name, arguments[name])

    @classmethod
    def _from_model(cls, model: Model, **overrides: object) -> Self:
        """Return a fitted estimator with the parameters that `model` was trained with, except for `overrides`."""
        metadata = model.metadata
        values = metadata.params.parameters | vars(metadata.binning) | {"random_state": metadata.seed} | overrides
        estimator = cls(**{name: values[name] for name in cls._get_param_names() if name in values})
        estimator.forest_ = model
        return estimator

    def _select_params(self, names: Iterable[str]) -> dict[str, Any]:
        """Return the values of those `names` that are constructor parameters."""
        values = self.get_params(deep=False)
        return {name: values[name] for name in names if name in values}

    def _get_learner_values(self) -> dict[str, Any]:
        """Return the `values` argument of `Learner.create_params`."""
        return self._select_params(get_learner(self._learner).params_type.get_parameter_names())

    # In the next three methods, the learner's parameters have their plain names. For most estimators, those are
    # constructor parameters. The estimators in generic.py keep them in one dict, and override these methods.

    def _list_flat_param_names(self) -> list[str]:
        return list(self._get_param_names())

    def _get_nondefault_flat_params(self) -> dict[str, Any]:
        """Return the parameters that differ from their defaults. They are compared by `repr`, as some are arrays."""
        parameters = inspect.signature(type(self)).parameters
        values = self.get_params(deep=False)
        return {name: value for name, value in values.items() if repr(value) != repr(parameters[name].default)}

    def _set_flat_params(self, values: Mapping[str, Any]) -> None:
        self.set_params(**values)

    def _resolve_seed(self) -> int:
        """Return `random_state` if it is an integer, and otherwise draw a seed from it."""
        random_state = self.random_state
        if random_state is None or isinstance(random_state, np.random.RandomState):
            return int(check_random_state(random_state).randint(MAX_SEED + 1, dtype=np.int64))
        is_valid = is_integer_value(random_state, 0, MAX_SEED)
        validate_parameter("random_state", random_state, is_valid, "None, a RandomState or an integer in [0, 2**32)")
        return int(random_state)

    def _check_estimator_params(self, params: LearnerParams) -> None:
        """Validate the constructor parameters that the learner does not receive, given those that it does."""

    def _get_warm_start_model(self, params: LearnerParams) -> Model | None:
        """Return the model that `fit` extends, or None to train a new one."""
        return None

    def _needs_out_of_bag_scores(self) -> bool:
        return False

    def _set_fitted_attributes(self, result: TrainingResult) -> None:
        self.forest_ = result.model

    @complete_docstring(FIT_PARAMETERS)
    def fit(
        self,
        X: TableLike,
        y: TargetLike | None = None,
        sample_weight: WeightsLike | None = None,
        *,
        save_to: LocationLike | None = None,
    ) -> Self:
        """Train the model, on the active Dask Client if there is one.

        Returns
        -------
        self
            The fitted estimator.
        """
        values = self._get_learner_values()
        params = get_learner(self._learner).create_params(self._task, values)
        self._check_estimator_params(params)
        binning = BinningParams(self.max_bins, self.binning, self.categorical_features)
        warm_start_model = self._get_warm_start_model(params)
        config = TrainingConfig(
            learner=self._learner,
            values=values,
            task=self._task,
            binning=binning,
            seed=self._resolve_seed() if warm_start_model is None else warm_start_model.metadata.seed,
            is_seed_drawn=self.random_state is None and warm_start_model is None,
            warm_start_model=warm_start_model,
            out_of_bag=self._needs_out_of_bag_scores(),
        )
        warn_if_column_vector(y)
        request = ColumnRequest(categorical=binning.categorical_features)
        result = train_model(Inputs(X, y, sample_weight), request, config, self._create_runner(), save_to)
        self._set_fitted_attributes(result)
        return self

    @complete_docstring(TABLE_PARAMETERS)
    def predict(self, X: TableLike) -> Prediction:
        """Predict the class label or the target values of each row.

        Returns
        -------
        ndarray of shape (n_rows,) or (n_rows, n_outputs_)
            The second axis exists only for several targets. The result is lazy if `X` is a Dask collection.
        """
        return self._predict(X, DECISION_QUERY)

    def _compute_streamed_score(
        self, X: TableLike, y: TargetLike | None, sample_weight: WeightsLike | None, metric_name: str
    ) -> float:
        """Compute a metric batch by batch, within the memory limit. Return NaN if it is undefined for this table."""
        runner = self._create_runner()
        with self._open_source(X, y, sample_weight, runner) as source:
            score = evaluate_model(self.forest_, source, runner, self.positive_class).scores[metric_name]
        return np.nan if score is None else score

    @complete_docstring(SAVE_PARAMETERS)
    def save(self, path: LocationLike) -> None:
        """Save the fitted model, so that `daskforest.load` and the command line can read it.

        Returns
        -------
        None
        """
        self._check_is_fitted()
        save_model(path, self.forest_)
        if isinstance(self.forest_, StoredTreeEnsemble) and self.forest_.path == resolve_location(path):
            self.forest_ = open_model(path)  # saving has replaced the files from which the trees were being read

    @property
    def n_features_in_(self) -> int:
        """The number of feature columns in training."""
        return self.forest_.metadata.schema.n_columns

    @property
    def n_outputs_(self) -> int:
        """The number of target columns."""
        return self.forest_.metadata.schema.target.n_targets

    @property
    def feature_names_in_(self) -> Array:
        """The names of the feature columns in training."""
        names = self.forest_.metadata.schema.column_names
        if names is None:
            raise AttributeError("feature_names_in_ is defined only if the training table has column names")
        return np.array(names, object)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        tags.input_tags.string = True
        tags.input_tags.sparse = True
        tags.target_tags.multi_output = self._task == "regression"
        return tags


class BaseTreeModel(BaseModel):
    """The base class of the estimators whose model is a `TreeEnsemble`."""

    forest_: TreeEnsemble

    monotonic_cst: None = None  # not every subclass has this constructor parameter

    def _check_estimator_params(self, params: LearnerParams) -> None:
        is_valid = self.monotonic_cst is None
        validate_parameter("monotonic_cst", self.monotonic_cst, is_valid, "None, because it is not supported")


class Classifier(ClassifierMixin, BaseModel):
    """Adds class probabilities and accuracy."""

    _task = "classification"

    @property
    def classes_(self) -> Array:
        """The class labels, sorted."""
        return self.forest_.metadata.classes

    @property
    def n_classes_(self) -> int:
        """The number of classes."""
        return len(self.classes_)

    @property
    def positive_class_(self) -> object:
        """The class that binary scores refer to, or None unless there are two classes."""
        index = resolve_positive_index(self.forest_.metadata, self.positive_class)
        return None if index is None else self.classes_[index]

    @complete_docstring(TABLE_PARAMETERS)
    def predict_proba(self, X: TableLike) -> Prediction:
        """Predict the probability of each class. A forest averages the class fractions of the row's leaves.

        Returns
        -------
        ndarray of shape (n_rows, n_classes_)
            The columns are in the order of `classes_`. The result is lazy if `X` is a Dask collection.
        """
        return self._predict(X, OUTPUT_QUERY)

    @complete_docstring(TABLE_PARAMETERS)
    def predict_log_proba(self, X: TableLike) -> Prediction:
        """Predict the natural logarithm of the probability of each class.

        Returns
        -------
        ndarray of shape (n_rows, n_classes_)
            The logarithm of `predict_proba`, which is -inf for a probability of 0.
        """
        with np.errstate(divide="ignore"):
            return np.log(self.predict_proba(X))

    @complete_docstring(TABLE_PARAMETERS)
    def score(self, X: TableLike, y: TargetLike | None = None, sample_weight: WeightsLike | None = None) -> float:
        """Compute the accuracy on a table. Files and Dask collections are streamed.

        Returns
        -------
        float
            The weighted fraction of rows that are classified correctly.
        """
        if _needs_streamed_score(X, y, sample_weight):
            return self._compute_streamed_score(X, y, sample_weight, "accuracy")
        return super().score(X, y, sample_weight)


class Regressor(RegressorMixin, BaseModel):
    """Adds R²."""

    _task = "regression"

    positive_class: object = None  # read by the methods that regressors share with classifiers

    @complete_docstring(TABLE_PARAMETERS)
    def score(self, X: TableLike, y: TargetLike | None = None, sample_weight: WeightsLike | None = None) -> float:
        """Compute the coefficient of determination on a table. Files and Dask collections are streamed.

        Returns
        -------
        float
            R², which is 1 for exact predictions and 0 for predicting the mean.
        """
        if _needs_streamed_score(X, y, sample_weight):
            return self._compute_streamed_score(X, y, sample_weight, "r2")
        return super().score(X, y, sample_weight)


def warn_if_column_vector(y: TargetLike | None) -> None:
    """Warn, as scikit-learn does, if `y` has the shape (n_rows, 1). The warning points at the caller of `fit`."""
    if getattr(y, "shape", ())[1:] == (1,):
        message = "A column-vector y was passed when a 1d array was expected; it is treated as one target."
        warnings.warn(message, DataConversionWarning, stacklevel=3)


def _needs_streamed_score(X: TableLike, y: TargetLike | None, sample_weight: WeightsLike | None) -> bool:
    """Return whether the data may not fit in memory, or has labels that scikit-learn's metrics reject."""
    categories = getattr(getattr(y, "dtype", None), "categories", None)
    has_interval_labels = isinstance(categories, pd.IntervalIndex)  # a result of `pd.cut`
    return has_interval_labels or is_path_like(X) or any(map(is_dask_collection, (X, y, sample_weight)))
