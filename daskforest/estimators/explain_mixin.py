"""The estimators' explanations, reports, exports and notebook summaries.

Every estimator has these methods. They raise ParameterError if its learner lacks the capability, and the properties
raise AttributeError. All of them run on the CPU, regardless of `device`.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Literal

import numpy as np
from sklearn.utils import Bunch

from daskforest.api.models import get_model_learner
from daskforest.core.dtypes import Array
from daskforest.core.errors import ParameterError
from daskforest.core.paths import LocationLike
from daskforest.estimators.aliases import Prediction, TableLike, TargetLike, WeightsLike
from daskforest.estimators.docstring_entries import TABLE_PARAMETERS
from daskforest.estimators.docstrings import complete_docstring
from daskforest.estimators.prediction_mixin import PredictionMixin
from daskforest.explain import dependence, importance, shap
from daskforest.explain.context import ExplanationContext
from daskforest.explain.replacement import resolve_column_indices
from daskforest.export.formats import export_model
from daskforest.metrics.labels import resolve_positive_index
from daskforest.model.tree_ensemble import TreeEnsemble
from daskforest.readers.files import find_files, is_path_like
from daskforest.report import check_report_extension, import_report_writer
from daskforest.report.summary import render_model_summary
from daskforest.runtime.runner import create_local_runner
from daskforest.store.destinations import check_destination


class ExplainMixin(PredictionMixin):
    """Adds the methods that require the learner's capability `explain` or `export`."""

    positive_class: object

    def _require_tree_ensemble(
        self, feature: str, capability: Literal["explain", "export"] = "explain"
    ) -> TreeEnsemble:
        """Return the fitted model. Raise ParameterError, which names `feature`, if its learner lacks `capability`."""
        self._check_is_fitted()
        model = self.forest_
        if not isinstance(model, TreeEnsemble):
            feature += ", because the model is not one forest"
        learner = get_model_learner(model)
        learner.require_capability(getattr(learner.capabilities, capability), feature)
        assert isinstance(model, TreeEnsemble), f"the capability {capability!r} requires a TreeEnsemble"
        return model

    def _require_tree_ensemble_for_property(self, name: str) -> TreeEnsemble:
        """Like `_require_tree_ensemble`, but raise AttributeError, so that `hasattr` returns False."""
        try:
            return self._require_tree_ensemble(name)
        except ParameterError as error:
            raise AttributeError(str(error)) from None

    @contextmanager
    def _open_explanation_context(
        self,
        ensemble: TreeEnsemble,
        X: TableLike,
        y: TargetLike | None,
        sample_weight: WeightsLike | None,
        oob: bool | None,
        needs_target: bool = True,
    ) -> Iterator[ExplanationContext]:
        runner = self._create_runner("cpu")
        with self._open_source(X, y, sample_weight, runner, needs_target) as source:
            yield ExplanationContext(ensemble, source, runner, oob)

    @property
    def feature_importances_(self) -> Array:
        """The total split gain of each column, normalized to sum to 1."""
        ensemble = self._require_tree_ensemble_for_property("feature_importances_")
        if ensemble.metadata.params.has_rotations:
            raise AttributeError(
                "feature_importances_ is not defined for rotated trees, which split on linear combinations of columns"
            )
        return ensemble.feature_importances.copy()

    @property
    def expected_value_(self) -> float | Array:
        """The mean prediction on the training rows, which is the base value of `shap_values`."""
        ensemble = self._require_tree_ensemble_for_property("expected_value_")
        metadata = ensemble.metadata
        has_scalar_margin = metadata.params.is_additive and metadata.n_raw_outputs == 1
        if metadata.has_scalar_output or has_scalar_margin:  # `shap_values` has no output axis in the same cases
            return float(ensemble.expected_value[0])
        return ensemble.expected_value.copy()

    @complete_docstring(TABLE_PARAMETERS)
    def permutation_importance(
        self,
        X: TableLike,
        y: TargetLike | None = None,
        sample_weight: WeightsLike | None = None,
        *,
        oob: bool | None = None,
        scoring: str | None = None,
        n_repeats: int = 5,
        columns: Sequence[str | int] | None = None,
        max_rows: int | None = None,
        random_state: int = 0,
        positive_class: object = None,
    ) -> Bunch:
        """Measure how much the score decreases when each column is shuffled.

        The table is streamed, on the active Dask Client if there is one. For a model that does not support
        explanations, use `sklearn.inspection.permutation_importance`.

        Parameters
        ----------
        oob : bool or None
            Whether each row is scored only by the trees that were not trained on it. None does so if `X` is the
            training table of a forest with bootstrap sampling.
        scoring : str or None
            "accuracy", "log_loss", "roc_auc" or "pr_auc" for a classifier, and "r2" or "rmse" for a regressor. None
            is "r2" or "accuracy", except with a rare class, where it is "roc_auc" or "log_loss".
        n_repeats : int
            The number of shuffles per column, up to 100.
        columns : list of str or int, or None
            The names or indices of the columns to shuffle. None selects all.
        max_rows : int or None
            The maximum number of rows to score. They are sampled evenly from the whole table, and stratified if a
            class is rare. None scores all rows.
        random_state : int
            The seed of the shuffles.
        positive_class : class label or None
            The class that "roc_auc" and "pr_auc" refer to. None uses the estimator's.

        Returns
        -------
        Bunch
            `importances` of shape (n_columns, n_repeats), `importances_mean` and `importances_std`, as in
            scikit-learn. It also has `feature_names`, the `score` without shuffling, the `scoring` and
            `positive_class` that were used, and whether the rows were scored `out_of_bag`.
        """
        ensemble = self._require_tree_ensemble("explanations")
        if positive_class is None:
            positive_class = self.positive_class
        options = importance.PermutationOptions(scoring, n_repeats, columns, max_rows, random_state, positive_class)
        options.validate(ensemble.metadata)
        with self._open_explanation_context(ensemble, X, y, sample_weight, oob) as context:
            importance.require_unbiased_scores(context)
            context.log_overlap()
            result = importance.compute_permutation_importance(context, options)
        feature_names = [ensemble.metadata.schema.get_column_name(column) for column in result.columns]
        return Bunch(
            importances_mean=result.score_decreases.mean(axis=1),
            importances_std=result.score_decreases.std(axis=1),
            importances=result.score_decreases,
            feature_names=np.array(feature_names, object),
            score=result.baseline_score,
            scoring=result.scoring,
            positive_class=result.positive_class,
            out_of_bag=result.is_out_of_bag,
        )

    @complete_docstring(TABLE_PARAMETERS)
    def partial_dependence(
        self,
        X: TableLike,
        column: str | int,
        *,
        sample_weight: WeightsLike | None = None,
        grid_resolution: int = dependence.DEFAULT_GRID_RESOLUTION,
        max_rows: int | None = None,
    ) -> Bunch:
        """Compute the mean prediction when one column is set to the same value in every row, for a grid of values.

        The table is streamed, on the active Dask Client if there is one. For a model that does not support
        explanations, use `sklearn.inspection.partial_dependence`.

        Parameters
        ----------
        column : str or int
            The name or index of the column.
        grid_resolution : int
            The maximum number of grid values. A numeric column with more distinct values gets equal steps from its
            5th to its 95th percentile, and a categorical one its most frequent categories. A missing value is
            appended if the column has any.
        max_rows : int or None
            The maximum number of rows to average over. None uses all rows.

        Returns
        -------
        Bunch
            `grid_values` of shape (n_values,), and `average` of shape (n_classes or n_targets, n_values).
        """
        ensemble = self._require_tree_ensemble("explanations")
        resolve_column_indices(ensemble.metadata.schema, [column])  # raises before the table is read
        dependence.check_grid_resolution(grid_resolution)
        with self._open_explanation_context(ensemble, X, None, sample_weight, oob=False, needs_target=False) as context:
            (curve,) = dependence.compute_partial_dependence(context, [column], grid_resolution, max_rows)
        return Bunch(grid_values=curve.grid_values, average=curve.averages.T)

    @complete_docstring(TABLE_PARAMETERS)
    def shap_values(self, X: TableLike) -> Prediction:
        """Compute exact, path-dependent TreeSHAP values.

        The sum of a row's values and `expected_value_` is its prediction or its class probabilities. For a boosted
        classifier, it is `decision_function`. Trees with rotations or oblique splits are not supported.

        Returns
        -------
        ndarray of shape (n_rows, n_features_in_) or (n_rows, n_features_in_, n_outputs)
            The last axis is omitted if the explained output is one number. The result is lazy if `X` is a Dask
            collection.
        """
        return self._predict(X, shap.ShapQuery(self._require_tree_ensemble("explanations")), "cpu")

    @complete_docstring(TABLE_PARAMETERS)
    def report(
        self,
        path: LocationLike,
        X: TableLike | None = None,
        y: TargetLike | None = None,
        sample_weight: WeightsLike | None = None,
        *,
        positive_class: object = None,
    ) -> None:
        """Write a self-contained HTML report on the model. This requires `daskforest[report]`.

        Parameters
        ----------
        path : path or URL
            The HTML file to write.
        X : table of shape (n_rows, n_features) or None
            The table on which scores, importances and partial dependence are computed. With None, the report
            describes only the model.
        positive_class : class label or None
            The class that binary scores refer to. None uses the estimator's.

        Returns
        -------
        None
        """
        ensemble = self._require_tree_ensemble("reports")
        write_report = import_report_writer()
        check_destination(path, find_files(X) if is_path_like(X) else (), "the path")
        check_report_extension(path, "the path")
        if positive_class is None:
            positive_class = self.positive_class
        resolve_positive_index(ensemble.metadata, positive_class)  # raises before the table is read
        with (
            nullcontext() if X is None else self._open_explanation_context(ensemble, X, y, sample_weight, oob=None)
        ) as context:
            write_report(ensemble, context, path, positive_class)

    @complete_docstring()
    def export(self, path: LocationLike, format: str | None = None) -> None:
        """Write the model in a format that other runtimes can serve.

        Parameters
        ----------
        path : path or URL
            The file to write.
        format : str or None
            "onnx", "treelite" or "pmml". None infers the format from the extension of `path`.

        Returns
        -------
        None
        """
        ensemble = self._require_tree_ensemble("exports", capability="export")
        check_destination(path, (), "the path")
        export_model(ensemble, path, format, create_local_runner(1, self.memory_limit).local_resources)

    def _repr_mimebundle_(self, **options: object) -> dict[str, str]:
        """In a notebook, show a summary of the fitted model above scikit-learn's diagram."""
        bundle = dict(super()._repr_mimebundle_(**options))
        if "text/html" in bundle:
            bundle["text/html"] = self._render_summary() + bundle["text/html"]
        return bundle

    @property
    def _repr_html_(self) -> Callable[[], str]:
        render_diagram = super()._repr_html_  # raises AttributeError if scikit-learn is configured to display text
        return lambda: self._render_summary() + render_diagram()

    def _render_summary(self) -> str:
        """Return HTML, which is empty if the estimator is not fitted or its learner has no reports."""
        try:
            ensemble = self._require_tree_ensemble_for_property("summaries")
        except AttributeError:  # includes NotFittedError
            return ""
        return render_model_summary(ensemble, getattr(self, "oob_score_", None), self.positive_class)
