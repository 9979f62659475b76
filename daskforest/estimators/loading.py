"""`load`, which reads a saved model and returns it as a fitted estimator."""

from __future__ import annotations

from collections.abc import Sequence
from pkgutil import resolve_name
from typing import Any

from daskforest.api.models import load_model
from daskforest.core.params import LearnerParams, validate_parameter
from daskforest.core.paths import LocationLike
from daskforest.estimators.base import BaseModel
from daskforest.estimators.docstrings import complete_docstring
from daskforest.runtime.resources import resolve_memory_budget

# By learner name: the module of its estimators, and their class name without "Classifier" or "Regressor". Only the
# module that a model needs is imported.
_ESTIMATOR_PREFIXES = {
    "forest": "forests:RandomForest",
    "extra": "forests:ExtraTrees",
    "tree": "trees:DecisionTree",
    "rotation": "rotations:RandomRotation",
    "boosting": "boosting:GradientBoosting",
    "evolved": "evolved:EvolvedTree",
    "experts": "experts:LocalExperts",
}
_GENERIC_ESTIMATOR_PREFIX = "generic:Learner"


# The result is annotated as Any because its class, and hence its methods, depend on the file.
@complete_docstring()
def load(path: LocationLike, memory_limit: str | int | None = None, trusted: Sequence[str] = ()) -> Any:
    """Load a saved model as a fitted estimator. No code from the model's files is run.

    Parameters
    ----------
    path : path or URL
        The directory that `save`, `fit(save_to=...)` or the command line wrote.
    memory_limit : str, int or None
        The `memory_limit` of the estimator, in bytes or as text such as "2GB". Trees that would take more than half of
        it stay at `path` and are read during prediction, so `path` must then outlive the estimator. None allows 75% of
        the memory of the machine or container.
    trusted : list of str
        The fully qualified names of additional types that may be deserialized, for local experts that contain
        third-party estimators.

    Returns
    -------
    estimator
        An instance of the class for the model's learner and task, with the parameters of training. A registered
        learner without a dedicated class gives a `LearnerClassifier` or a `LearnerRegressor`.

    Raises
    ------
    StoreError
        If the model is invalid or corrupt, or if its learner is not registered.

    Examples
    --------
    >>> import tempfile
    >>> from daskforest import DecisionTreeClassifier, load
    >>> with tempfile.TemporaryDirectory() as directory:
    ...     DecisionTreeClassifier().fit([[0], [1]], ["a", "b"]).save(f"{directory}/model.zarr")
    ...     model = load(f"{directory}/model.zarr")
    >>> model.predict([[1]]).tolist()
    ['b']
    """
    is_valid = isinstance(trusted, list | tuple) and all(isinstance(name, str) for name in trusted)
    validate_parameter("trusted", trusted, is_valid, "a list of fully qualified type names")
    model = load_model(path, resolve_memory_budget(memory_limit), trusted)
    return _import_estimator_class(model.metadata.params)._from_model(model, memory_limit=memory_limit)


def _import_estimator_class(params: LearnerParams) -> type[BaseModel]:
    prefix = _ESTIMATOR_PREFIXES.get(params.learner, _GENERIC_ESTIMATOR_PREFIX)
    suffix = "Regressor" if params.is_regression else "Classifier"
    return resolve_name(f"daskforest.estimators.{prefix}{suffix}")
