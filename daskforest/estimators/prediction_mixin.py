"""The lowest base class of the estimators: it applies the fitted model to a table, with the execution parameters."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from sklearn.base import BaseEstimator
from sklearn.utils.validation import check_is_fitted

from daskforest.core.errors import DataError
from daskforest.core.paths import LocationLike
from daskforest.engine.queries import Query
from daskforest.estimators.aliases import Prediction, TableLike, TargetLike, WeightsLike
from daskforest.estimators.prediction import PredictionSettings, dispatch_prediction
from daskforest.model.base import Model
from daskforest.readers.selection import ColumnRequest
from daskforest.readers.source import Source
from daskforest.readers.source_factory import Inputs, open_source
from daskforest.runtime.runner import Runner, configure_device, create_default_runner


class PredictionMixin(BaseEstimator):
    """A subclass whose constructor lacks one of the parameters below defines it as a class attribute."""

    forest_: Model  # set by `fit`, for every learner

    n_jobs: int | None
    memory_limit: str | int | None
    work_dir: LocationLike | None
    device: str
    verbose: int

    def _check_is_fitted(self) -> None:
        if not hasattr(self, "forest_"):  # `check_is_fitted` is slow compared with predicting one row
            check_is_fitted(self, "forest_")

    def _create_runner(self, device: str | None = None) -> Runner:
        """Create a runner that uses the active Dask Client, if any. `device` overrides the estimator's."""
        runner = create_default_runner(self.n_jobs, self.memory_limit, self.work_dir)
        runner = configure_device(runner, device or self.device)
        return replace(runner, progress_callback=_write_progress) if self.verbose else runner

    def _predict(self, X: TableLike, query: Query, device: str | None = None) -> Prediction:
        """Return the result of `query` for each row. `device` overrides the estimator's."""
        self._check_is_fitted()
        settings = PredictionSettings(device or self.device, self.n_jobs, self.memory_limit, self.work_dir)
        return dispatch_prediction(self.forest_, X, query, settings, type(self).__name__)

    @contextmanager
    def _open_source(
        self,
        X: TableLike,
        y: TargetLike | None,
        sample_weight: WeightsLike | None,
        runner: Runner,
        needs_target: bool = True,
    ) -> Iterator[Source]:
        """Open a table with the model's schema. If `y` is None, the target is the column of `X` used in training."""
        self._check_is_fitted()
        schema = self.forest_.metadata.schema
        target_names = schema.target.names if needs_target and y is None else None
        request = ColumnRequest(target_names or (), schema=schema, model_name=type(self).__name__)
        with open_source(Inputs(X, y, sample_weight), request, runner) as source:
            if needs_target and not source.has_target:
                raise DataError("y is needed, because the model was trained on a target without a column name")
            yield source


def _write_progress(stage_name: str, n_done: int, n_total: int) -> None:
    sys.stderr.write(f"{stage_name}: {n_done:,} of {n_total:,}\n")
