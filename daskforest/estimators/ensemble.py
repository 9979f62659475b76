"""The base classes of the estimators that average many trees: forests, extra trees and rotation ensembles."""

from __future__ import annotations

import warnings
from collections.abc import Iterator, Sequence

import numpy as np

from daskforest.api.training import TrainingResult
from daskforest.core.errors import ParameterError, ResourceError
from daskforest.core.params import LearnerParams, validate_parameter
from daskforest.engine.evaluate import OutOfBagResult
from daskforest.engine.queries import LEAF_INDEX_QUERY
from daskforest.estimators.aliases import OutOfBagScore, Prediction, TableLike
from daskforest.estimators.base import BaseTreeModel, Regressor
from daskforest.estimators.docstring_entries import TABLE_PARAMETERS
from daskforest.estimators.docstrings import complete_docstring
from daskforest.estimators.trees import BaseTree, DecisionTreeClassifier, DecisionTreeRegressor
from daskforest.explain.quantiles import QuantileQuery
from daskforest.model.base import Model
from daskforest.model.tree_params import TreeParams


class BaseEnsemble(BaseTreeModel):
    """Adds out-of-bag scores."""

    oob_score: OutOfBagScore

    @complete_docstring(TABLE_PARAMETERS)
    def apply(self, X: TableLike) -> Prediction:
        """Find the leaf that each row reaches in each tree.

        Returns
        -------
        ndarray of shape (n_rows, n_estimators)
            The preorder index of the leaf among the nodes of its tree. The result is lazy if `X` is a Dask collection.
        """
        return self._predict(X, LEAF_INDEX_QUERY)

    def _check_estimator_params(self, params: LearnerParams) -> None:
        super()._check_estimator_params(params)
        assert isinstance(params, TreeParams)
        oob_score = self.oob_score
        is_valid = callable(oob_score) or isinstance(oob_score, bool | np.bool_)
        validate_parameter("oob_score", oob_score, is_valid, "True, False or a function of (y_true, y_pred)")
        validate_parameter("oob_score", oob_score, params.bootstrap or not oob_score, "False when bootstrap is False")

    def _needs_out_of_bag_scores(self) -> bool:
        return bool(self.oob_score)

    def _set_fitted_attributes(self, result: TrainingResult) -> None:
        for name in ("oob_score_", "oob_prediction_", "oob_decision_function_"):
            if hasattr(self, name):  # from the previous fit
                delattr(self, name)
        if result.out_of_bag is not None:
            self._set_out_of_bag_attributes(result.model, result.out_of_bag)
        super()._set_fitted_attributes(result)

    def _set_out_of_bag_attributes(self, model: Model, out_of_bag: OutOfBagResult) -> None:
        is_regression = self._task == "regression"
        scores, targets, outputs = out_of_bag
        score = scores["r2" if is_regression else "accuracy"]
        if targets is not None and outputs is not None:
            if is_regression:
                self.oob_prediction_ = model.decode_outputs(outputs)
            else:
                self.oob_decision_function_ = outputs
            if callable(self.oob_score):
                is_scored = ~np.isnan(outputs[:, 0])
                targets = targets[is_scored]
                y_true = model.decode_outputs(targets) if is_regression else model.metadata.classes[targets]
                score = self.oob_score(y_true, model.decode_outputs(outputs[is_scored]))
        elif callable(self.oob_score):
            raise ResourceError("a callable oob_score needs all out-of-bag predictions in memory; raise memory_limit")
        self.oob_score_ = np.nan if score is None else score


class EnsembleRegressor(Regressor):
    """Adds quantile predictions."""

    @complete_docstring(TABLE_PARAMETERS)
    def predict_quantiles(self, X: TableLike, quantiles: float | Sequence[float] = (0.05, 0.5, 0.95)) -> Prediction:
        """Predict quantiles of the target's conditional distribution.

        A quantile is the prediction plus that quantile of the out-of-bag errors of similar training rows, so the model
        must have been trained with `bootstrap=True`.

        Parameters
        ----------
        quantiles : float or list of float
            The probabilities, between 0 and 1.

        Returns
        -------
        ndarray of shape (n_rows, n_quantiles) or (n_rows, n_outputs_, n_quantiles)
            The middle axis exists only for several targets, and the last is omitted if `quantiles` is a scalar. The
            result is lazy if `X` is a Dask collection.
        """
        return self._predict(X, QuantileQuery(self._require_tree_ensemble("quantiles"), quantiles), "cpu")


class BaseForest(BaseEnsemble):
    """An ensemble whose trees split on the table's columns. It adds warm starts, and is a sequence of its trees."""

    warm_start: bool

    def _get_warm_start_model(self, params: LearnerParams) -> Model | None:
        if not self.warm_start or not hasattr(self, "forest_"):
            return None
        assert isinstance(params, TreeParams)
        n_trees = len(self.forest_)
        if params.n_estimators < n_trees:
            raise ParameterError(
                f"with warm_start=True, n_estimators must be at least the {n_trees} trees of the fitted model, "
                f"not {params.n_estimators}"
            )
        if params.n_estimators == n_trees:
            warnings.warn("Warm-start fitting without increasing n_estimators does not fit new trees.", stacklevel=3)
        return self.forest_

    @property
    def estimators_(self) -> list[BaseTree]:
        """Each tree as a fitted estimator that shares the forest's arrays. Modifying the list has no effect."""
        estimator_class = DecisionTreeRegressor if self._task == "regression" else DecisionTreeClassifier
        tree_models = map(self.forest_.get_single_tree_model, range(len(self.forest_)))
        return [estimator_class._from_model(tree_model, device=self.device) for tree_model in tree_models]

    def __len__(self) -> int:
        return len(self.forest_)

    def __bool__(self) -> bool:
        return True  # the default would call `__len__`, which raises for an unfitted forest

    def __getitem__(self, index: int | slice) -> BaseTree | list[BaseTree]:
        return self.estimators_[index]

    def __iter__(self) -> Iterator[BaseTree]:
        return iter(self.estimators_)
