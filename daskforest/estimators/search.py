"""`ForestSearch`, the scikit-learn interface of the parameter search in `search/`."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from copy import deepcopy
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator, MetaEstimatorMixin, clone, is_classifier
from sklearn.utils import Tags, get_tags
from sklearn.utils.metaestimators import available_if
from sklearn.utils.validation import check_is_fitted

from daskforest.api.pipeline import open_pipeline
from daskforest.core.dtypes import Array
from daskforest.core.errors import ParameterError
from daskforest.core.params import validate_parameter
from daskforest.core.paths import LocationLike
from daskforest.engine.holdout import compute_strata, select_holdout_rows
from daskforest.estimators.aliases import Prediction, TableLike, TargetLike, WeightsLike
from daskforest.estimators.base import BaseModel, warn_if_column_vector
from daskforest.estimators.docstring_entries import FIT_PARAMETERS, SAVE_PARAMETERS, TABLE_PARAMETERS
from daskforest.estimators.docstrings import complete_docstring
from daskforest.estimators.pickling import PicklingMixin
from daskforest.metrics.registry import get_metric
from daskforest.readers.selection import ColumnRequest
from daskforest.readers.source_factory import Inputs
from daskforest.search.grid import SearchGrid, get_searchable_learner, get_searchable_parameters
from daskforest.search.metrics import check_scoring
from daskforest.search.tuning import DEFAULT_TOLERANCE, SearchConfig, run_search

_ParameterGrid = Mapping[str, Sequence[Any]]


def _create_availability_check(method_name: str) -> Callable[[ForestSearch], bool]:
    """Return the condition for `available_if` of a method that delegates to `best_estimator_`."""

    def is_available(search: ForestSearch) -> bool:
        if not search.refit:
            raise AttributeError(f"{method_name} requires refit=True")
        return hasattr(search.estimator, method_name)

    return is_available


@complete_docstring()
class ForestSearch(PicklingMixin, MetaEstimatorMixin, BaseEstimator):
    """A grid search that shares trees among candidates, and prunes candidates that are unlikely to win.

    Smaller and shallower forests are derived from the largest and deepest one, so no tree is grown twice. The search
    uses one validation split, and the estimator's seed and execution parameters.

    Parameters
    ----------
    estimator : daskforest estimator
        A forest, a rotation ensemble, a decision tree or a boosting estimator. It is cloned, and not modified.
    param_grid : dict of str to list, list of such dicts, or None
        The values to try for each parameter, with at most 10,000 combinations. None uses the learner's default grid,
        without the parameters that `estimator` sets to other values than their defaults.
    scoring : str or None
        "accuracy", "log_loss", "roc_auc" or "pr_auc" for a classifier, and "r2" or "rmse" for a regressor.
        scikit-learn's names for them are accepted too. Losses are negated, so higher is always better. None is "r2" or
        "accuracy", except with a rare class, where it is "roc_auc" or "log_loss".
    validation : float, str or None
        The fraction of rows to hold out, stratified by class, or "oob" to validate on out-of-bag rows. None holds out
        0.2, unless `fit` receives `X_val`.
    tolerance : float
        The smallest difference in score that pruning treats as relevant. For RMSE it is relative to the best score,
        and for a log loss below 0.1 it is scaled down in proportion.
    prune : bool
        Whether to drop candidates early. If False, every candidate is scored with all of its trees.
    refit : bool
        Whether to keep the best model as `best_estimator_`. After a holdout, it is retrained on all rows.
    positive_class : class label or None
        The class that "roc_auc" and "pr_auc" refer to. None uses the estimator's.

    Attributes
    ----------
    best_estimator_ : daskforest estimator
        The fitted estimator with the best parameters. It is defined only with `refit=True`.
    best_params_ : dict
        The grid values of the best candidate. In a tie, the earlier candidate is the best.
    best_score_ : float
        The validation score of the best candidate.
    best_index_ : int
        The index of the best candidate in `cv_results_`.
    cv_results_ : dict of str to ndarray
        A table with one row per candidate, with scikit-learn's columns for one split and no timings. "dropped_at",
        "drop_reason" and "last_test_score" describe the candidates that were pruned.
    scoring_ : str
        The name of the metric that was used.
    positive_class_ : class label or None
        The class that the metric refers to.
    seed_ : int
        The seed that was used.
    n_splits_ : int
        Always 1.
    n_trees_grown_ : int
        The total number of trees that the search grew.
    classes_ : ndarray of shape (n_classes,)
        The class labels of `best_estimator_`, if it is a classifier.
    n_features_in_ : int
        The number of feature columns of `best_estimator_`.
    feature_names_in_ : ndarray of shape (n_features_in_,)
        The names of those columns, if the training table had column names.

    Examples
    --------
    >>> from sklearn.datasets import load_iris
    >>> from daskforest import ForestSearch, RandomForestClassifier
    >>> X, y = load_iris(return_X_y=True)
    >>> grid = {"n_estimators": [10, 30], "max_depth": [2, None]}
    >>> search = ForestSearch(RandomForestClassifier(random_state=0), grid).fit(X, y)
    >>> sorted(search.best_params_)
    ['max_depth', 'n_estimators']
    >>> search.predict(X[:2]).tolist()
    [0, 0]
    """

    def __init__(
        self,
        estimator: BaseModel,
        param_grid: _ParameterGrid | Sequence[_ParameterGrid] | None = None,
        *,
        scoring: str | None = None,
        validation: float | str | None = None,
        tolerance: float = DEFAULT_TOLERANCE,
        prune: bool = True,
        refit: bool = True,
        positive_class: object = None,
    ) -> None:
        self.estimator = estimator
        self.param_grid = param_grid
        self.scoring = scoring
        self.validation = validation
        self.tolerance = tolerance
        self.prune = prune
        self.refit = refit
        self.positive_class = positive_class

    @complete_docstring(FIT_PARAMETERS)
    def fit(
        self,
        X: TableLike,
        y: TargetLike | None = None,
        sample_weight: WeightsLike | None = None,
        *,
        X_val: TableLike | None = None,
        y_val: TargetLike | None = None,
        sample_weight_val: WeightsLike | None = None,
        save_to: LocationLike | None = None,
    ) -> Self:
        """Run the search, on the active Dask Client if there is one.

        Parameters
        ----------
        X_val : table or None
            A table to validate on instead of a holdout. Use it if rows are grouped or ordered in time.
        y_val : array-like or None
            The target of `X_val`.
        sample_weight_val : array-like or None
            The row weights of `X_val`.
        save_to : path, URL or None
            Where to save the best model, which requires `refit=True`. Progress is then checkpointed, and repeating the
            call resumes a search that was killed.

        Returns
        -------
        self
            The fitted search.
        """
        estimator = self._clone_estimator()
        validate_parameter("refit", self.refit, bool(self.refit) or save_to is None, "True with save_to")
        if X_val is None and (y_val is not None or sample_weight_val is not None):
            raise ParameterError("y_val and sample_weight_val need X_val")
        validation_data = None if X_val is None else Inputs(X_val, y_val, sample_weight_val)
        config = self._create_config(estimator, validation_data)
        warn_if_column_vector(y)
        with open_pipeline(estimator._create_runner(), save_to) as pipeline:
            seed = estimator._resolve_seed()
            if estimator.random_state is None:
                seed = pipeline.choose_seed(seed)
            inputs = Inputs(X, y, sample_weight)
            results, refit_result = run_search(pipeline, config, inputs, ColumnRequest(), estimator._task, seed)

        best_candidate = results.candidates[results.best_index]
        if refit_result is not None:
            estimator._set_flat_params(deepcopy(best_candidate.grid_params) | {"random_state": best_candidate.seed})
            estimator._set_fitted_attributes(refit_result)
            self.best_estimator_ = estimator
        elif hasattr(self, "best_estimator_"):  # from the previous fit
            del self.best_estimator_
        self.best_index_ = results.best_index
        self.best_params_ = best_candidate.grid_params
        self.best_score_ = results.trials[results.best_index].score
        self.cv_results_ = results.to_cv_results()
        self.scoring_ = results.metric.name
        self.positive_class_ = results.positive_class
        self.seed_ = seed
        self.n_splits_ = 1
        self.n_trees_grown_ = results.n_trees_grown
        self._holdout_fraction = config.holdout_fraction
        return self

    def _clone_estimator(self) -> BaseModel:
        """Return an unfitted copy of `estimator` with the search's `positive_class`. Raise if it is not searchable."""
        validate_parameter("estimator", self.estimator, isinstance(self.estimator, BaseModel), "a daskforest estimator")
        get_searchable_learner(self.estimator._learner)
        estimator: BaseModel = clone(self.estimator)
        if self.positive_class is not None:
            validate_parameter("positive_class", self.positive_class, is_classifier(estimator), "None for a regressor")
            estimator.set_params(positive_class=self.positive_class)
        return estimator

    def _create_config(self, estimator: BaseModel, validation_data: Inputs | None) -> SearchConfig:
        """Return the configuration, after validating the metric and every candidate."""
        config = SearchConfig(
            grid=self._create_grid(estimator),
            scoring=self.scoring,
            validation=self.validation,
            validation_data=validation_data,
            tolerance=self.tolerance,
            prune=self.prune,
            refit=self.refit,
            out_of_bag=estimator._needs_out_of_bag_scores(),
        )
        check_scoring(self.scoring, estimator._task)
        # The table has not been read yet. These checks depend on neither the column count nor the seed.
        placeholder_n_columns = 1
        placeholder_seed = 0
        for candidate in config.grid.create_candidates(estimator._task, placeholder_n_columns, placeholder_seed):
            estimator._check_estimator_params(candidate.learner_params)
        return config

    def _create_grid(self, estimator: BaseModel) -> SearchGrid:
        estimator_names = estimator._list_flat_param_names()
        searchable_names = [name for name in get_searchable_parameters(estimator._learner) if name in estimator_names]
        nondefault_values = estimator._get_nondefault_flat_params()
        nondefault_values.pop("random_state", None)  # `run_search` receives the seed separately
        fixed_values = {name: nondefault_values[name] for name in searchable_names if name in nondefault_values}
        return SearchGrid(self.param_grid, fixed_values, estimator._learner, searchable_names)

    @complete_docstring()
    def held_out(self, y: ArrayLike, sample_weight: ArrayLike | None = None) -> Array:
        """Recompute which rows of the training table were in the holdout.

        Parameters
        ----------
        y : array-like of shape (n_rows,)
            The target that was passed to `fit`.
        sample_weight : array-like of shape (n_rows,) or None
            The weights that were passed to `fit`.

        Returns
        -------
        ndarray of bool, of shape (n_rows,)
            True for each row that was held out.
        """
        check_is_fitted(self)
        if self._holdout_fraction is None:
            raise ParameterError("this search validated out of bag or on X_val, so it has no holdout")
        y = np.asarray(y)
        weights = np.asarray(() if sample_weight is None else sample_weight)
        class_indices = np.unique(y.ravel(), return_inverse=True)[1] if is_classifier(self) else None
        strata = compute_strata(class_indices, weights, len(y))
        preceding_row_counts = np.zeros(len(y), np.int64)  # by stratum; the whole table is one block
        return select_holdout_rows(strata, preceding_row_counts, self._holdout_fraction, self.seed_)

    def _get_best_estimator(self) -> BaseModel:
        check_is_fitted(self, "best_estimator_")
        return self.best_estimator_

    @available_if(_create_availability_check("predict"))
    @complete_docstring(TABLE_PARAMETERS)
    def predict(self, X: TableLike) -> Prediction:
        """Predict the class label or the target values of each row with `best_estimator_`.

        Returns
        -------
        ndarray of shape (n_rows,) or (n_rows, n_targets)
            The result of `best_estimator_.predict`.
        """
        return self._get_best_estimator().predict(X)

    @available_if(_create_availability_check("predict_proba"))
    @complete_docstring(TABLE_PARAMETERS)
    def predict_proba(self, X: TableLike) -> Prediction:
        """Predict the probability of each class with `best_estimator_`.

        Returns
        -------
        ndarray of shape (n_rows, n_classes)
            The result of `best_estimator_.predict_proba`.
        """
        return self._get_best_estimator().predict_proba(X)

    @available_if(_create_availability_check("predict_log_proba"))
    @complete_docstring(TABLE_PARAMETERS)
    def predict_log_proba(self, X: TableLike) -> Prediction:
        """Predict the natural logarithm of the probability of each class with `best_estimator_`.

        Returns
        -------
        ndarray of shape (n_rows, n_classes)
            The result of `best_estimator_.predict_log_proba`.
        """
        return self._get_best_estimator().predict_log_proba(X)

    @available_if(_create_availability_check("score"))
    @complete_docstring(TABLE_PARAMETERS)
    def score(self, X: TableLike, y: TargetLike | None = None, sample_weight: WeightsLike | None = None) -> float:
        """Score `best_estimator_` on a table with the metric of the search.

        Returns
        -------
        float
            The score. A loss is negated, so higher is always better.
        """
        estimator = self._get_best_estimator()
        metric = get_metric(self.scoring or self.scoring_)
        score = float(estimator._compute_streamed_score(X, y, sample_weight, metric.name))
        return -score if metric.is_loss else score

    @available_if(_create_availability_check("save"))
    @complete_docstring(SAVE_PARAMETERS)
    def save(self, path: LocationLike) -> None:
        """Save `best_estimator_`, so that `daskforest.load` and the command line can read it.

        Returns
        -------
        None
        """
        self._get_best_estimator().save(path)

    @property
    def classes_(self) -> Array:
        """The class labels of `best_estimator_`."""
        return self._get_best_estimator().classes_

    @property
    def n_features_in_(self) -> int:
        """The number of feature columns of `best_estimator_`."""
        return self._get_best_estimator().n_features_in_

    @property
    def feature_names_in_(self) -> Array:
        """The names of the feature columns of `best_estimator_`."""
        return self._get_best_estimator().feature_names_in_

    def __sklearn_tags__(self) -> Tags:
        return deepcopy(get_tags(self.estimator))
