"""Gradient-boosted trees, with the parameters of scikit-learn's HistGradientBoosting estimators."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import islice

import numpy as np
from sklearn.utils import Tags

from daskforest.core.dtypes import Array
from daskforest.core.errors import ParameterError
from daskforest.core.params import LearnerParams, validate_parameter
from daskforest.core.paths import LocationLike
from daskforest.engine.queries import BIN_INDEX_QUERY, LEAF_INDEX_QUERY, MARGIN_QUERY
from daskforest.estimators.aliases import (
    CategoricalFeatures,
    ClassWeight,
    Prediction,
    RandomStateLike,
    TableLike,
)
from daskforest.estimators.base import BaseTreeModel, Classifier, Regressor
from daskforest.estimators.docstring_entries import (
    BOOSTING_ATTRIBUTES,
    BOOSTING_PARAMETERS,
    CLASSIFIER_ATTRIBUTES,
    REGRESSOR_ATTRIBUTES,
    TABLE_PARAMETERS,
)
from daskforest.estimators.docstrings import complete_docstring
from daskforest.model.base import Model
from daskforest.model.tree_params import TreeParams
from daskforest.readers.dask_collections import is_dask_collection


class BaseBoosting(BaseTreeModel):
    """Adds warm starts, the loss history and *staged* predictions, which are those after each iteration."""

    _learner = "boosting"

    interaction_cst: None
    warm_start: bool

    def _check_estimator_params(self, params: LearnerParams) -> None:
        super()._check_estimator_params(params)
        is_valid = self.interaction_cst is None
        validate_parameter("interaction_cst", self.interaction_cst, is_valid, "None, because it is not supported")

    def _get_warm_start_model(self, params: LearnerParams) -> Model | None:
        if not self.warm_start or not hasattr(self, "forest_"):
            return None
        assert isinstance(params, TreeParams)
        if params.n_estimators < self.n_iter_:
            raise ParameterError(
                f"with warm_start=True, max_iter must be at least the {self.n_iter_} iterations of the fitted model, "
                f"not {params.n_estimators}"
            )
        return self.forest_

    @complete_docstring(TABLE_PARAMETERS)
    def apply(self, X: TableLike) -> Prediction:
        """Find the leaf that each row reaches in each tree.

        Returns
        -------
        ndarray of shape (n_rows, n_iter_ * n_trees_per_iteration_)
            The preorder index of the leaf among the nodes of its tree. The result is lazy if `X` is a Dask collection.
        """
        return self._predict(X, LEAF_INDEX_QUERY)

    def _iter_staged_raw_predictions(self, X: TableLike) -> Iterator[Array]:
        """Return the sums of leaf values after each iteration. This is no generator, so it validates `X` at once."""
        if is_dask_collection(X):
            raise ParameterError(
                "staged predictions are not lazy, so X must not be a Dask collection; pass X.compute()"
            )
        X_binned = self._predict(X, BIN_INDEX_QUERY, "cpu")
        sums_after_each_tree = self.forest_.iter_staged_raw_predictions(X_binned)
        return islice(sums_after_each_tree, self.n_trees_per_iteration_ - 1, None, self.n_trees_per_iteration_)

    def _iter_staged_outputs(self, X: TableLike) -> Iterator[Array]:
        """Return the class probabilities or target values, [n_rows, n_outputs], after each iteration."""
        staged_sums = self._iter_staged_raw_predictions(X)
        return (self.forest_.metadata.convert_raw_predictions(sums, 1) for sums in staged_sums)

    @complete_docstring(TABLE_PARAMETERS)
    def staged_predict(self, X: TableLike) -> Iterator[Array]:
        """Predict with the model as it was after each iteration. `X` must not be a Dask collection.

        Returns
        -------
        iterator of ndarray of shape (n_rows,)
            The result of `predict` for each of the `n_iter_` iterations.
        """
        staged_outputs = self._iter_staged_outputs(X)
        return map(self.forest_.decode_outputs, staged_outputs)

    @property
    def n_trees_per_iteration_(self) -> int:
        """The number of classes if there are more than two, and otherwise 1."""
        return self.forest_.metadata.trees_per_round

    @property
    def n_iter_(self) -> int:
        """The number of iterations in the model."""
        return len(self.forest_) // self.n_trees_per_iteration_

    def _get_negated_losses(self, subset_name: str) -> Array:
        history = self.forest_.artifacts.history or {}
        return -np.array(history.get("losses", {}).get(subset_name, []), float)

    @property
    def train_score_(self) -> Array:
        """The negated training loss before the first iteration and after each. It is empty without early stopping."""
        return self._get_negated_losses("training")

    @property
    def validation_score_(self) -> Array:
        """Like `train_score_`, for the held-out rows."""
        return self._get_negated_losses("validation")

    @property
    def do_early_stopping_(self) -> bool:
        """Whether early stopping was enabled."""
        return len(self.train_score_) > 0

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = False
        return tags


@complete_docstring(BOOSTING_PARAMETERS, CLASSIFIER_ATTRIBUTES | BOOSTING_ATTRIBUTES)
class GradientBoostingClassifier(BaseBoosting, Classifier):
    """A histogram-based gradient boosting classifier.

    Each iteration fits small trees to the gradients and hessians of the loss, and adds them to the model. A seed gives
    the same model in memory, out of core and on a Dask cluster.

    Parameters
    ----------
    loss : str
        The loss to minimize. Only "log_loss" is supported.

    Examples
    --------
    >>> from sklearn.datasets import load_iris
    >>> from daskforest import GradientBoostingClassifier
    >>> X, y = load_iris(return_X_y=True)
    >>> model = GradientBoostingClassifier(max_iter=20, random_state=0).fit(X, y)
    >>> model.predict(X[[0, 50, 100]]).tolist()
    [0, 1, 2]
    """

    def __init__(
        self,
        loss: str = "log_loss",
        *,
        learning_rate: float = 0.1,
        max_iter: int = 100,
        max_leaf_nodes: int | None = 31,
        max_depth: int | None = None,
        min_samples_leaf: float = 20,
        l2_regularization: float = 0.0,
        max_features: str | float | None = 1.0,
        subsample: float = 1.0,
        max_bins: int | None = None,
        binning: str | None = None,
        categorical_features: CategoricalFeatures = None,
        monotonic_cst: None = None,
        interaction_cst: None = None,
        warm_start: bool = False,
        early_stopping: str | bool = "auto",
        scoring: str = "loss",
        validation_fraction: float | None = 0.1,
        n_iter_no_change: int = 10,
        tol: float = 1e-7,
        verbose: int = 0,
        random_state: RandomStateLike = None,
        class_weight: ClassWeight = None,
        positive_class: object = None,
        n_jobs: int | None = None,
        memory_limit: str | int | None = None,
        work_dir: LocationLike | None = None,
        device: str = "cpu",
    ) -> None:
        self._store_params(locals())

    @complete_docstring(TABLE_PARAMETERS)
    def decision_function(self, X: TableLike) -> Prediction:
        """Compute the scores from which the class probabilities are derived.

        Returns
        -------
        ndarray of shape (n_rows,) or (n_rows, n_classes_)
            With two classes, the log-odds of `classes_[1]`. With more, the inputs of the softmax. The result is lazy if
            `X` is a Dask collection.
        """
        return self._predict(X, MARGIN_QUERY)

    @complete_docstring(TABLE_PARAMETERS)
    def staged_decision_function(self, X: TableLike) -> Iterator[Array]:
        """Compute the scores of the model as it was after each iteration. `X` must not be a Dask collection.

        Returns
        -------
        iterator of ndarray of shape (n_rows,) or (n_rows, n_classes_)
            The result of `decision_function` for each of the `n_iter_` iterations.
        """
        staged_sums = self._iter_staged_raw_predictions(X)
        metadata = self.forest_.metadata
        return (MARGIN_QUERY.squeeze_margins(metadata.compute_margins(sums)) for sums in staged_sums)

    @complete_docstring(TABLE_PARAMETERS)
    def staged_predict_proba(self, X: TableLike) -> Iterator[Array]:
        """Predict probabilities with the model as it was after each iteration. `X` must not be a Dask collection.

        Returns
        -------
        iterator of ndarray of shape (n_rows, n_classes_)
            The result of `predict_proba` for each of the `n_iter_` iterations.
        """
        return self._iter_staged_outputs(X)


@complete_docstring(BOOSTING_PARAMETERS, REGRESSOR_ATTRIBUTES | BOOSTING_ATTRIBUTES)
class GradientBoostingRegressor(BaseBoosting, Regressor):
    """A histogram-based gradient boosting regressor, for one target.

    Each iteration fits a small tree to the gradients of the loss, and adds it to the model. A seed gives the same model
    in memory, out of core and on a Dask cluster.

    Parameters
    ----------
    loss : str
        The loss to minimize: "squared_error" to predict the mean, or "absolute_error" to predict the median.

    Examples
    --------
    >>> from sklearn.datasets import make_friedman1
    >>> from daskforest import GradientBoostingRegressor
    >>> X, y = make_friedman1(1000, random_state=0)
    >>> model = GradientBoostingRegressor(max_iter=20, random_state=0).fit(X, y)
    >>> model.predict(X[:3]).shape
    (3,)
    """

    def __init__(
        self,
        loss: str = "squared_error",
        *,
        learning_rate: float = 0.1,
        max_iter: int = 100,
        max_leaf_nodes: int | None = 31,
        max_depth: int | None = None,
        min_samples_leaf: float = 20,
        l2_regularization: float = 0.0,
        max_features: str | float | None = 1.0,
        subsample: float = 1.0,
        max_bins: int | None = None,
        binning: str | None = None,
        categorical_features: CategoricalFeatures = None,
        monotonic_cst: None = None,
        interaction_cst: None = None,
        warm_start: bool = False,
        early_stopping: str | bool = "auto",
        scoring: str = "loss",
        validation_fraction: float | None = 0.1,
        n_iter_no_change: int = 10,
        tol: float = 1e-7,
        verbose: int = 0,
        random_state: RandomStateLike = None,
        n_jobs: int | None = None,
        memory_limit: str | int | None = None,
        work_dir: LocationLike | None = None,
        device: str = "cpu",
    ) -> None:
        self._store_params(locals())
