"""Serialize external estimators with skops, which uses no pickle and instantiates only the types that are trusted."""

import hashlib
import sys
import uuid
from collections.abc import Sequence
from pathlib import Path
from types import ModuleType
from typing import Protocol

import numpy as np

from daskforest.core.dtypes import Array
from daskforest.core.errors import ParameterError, StoreError
from daskforest.core.extras import import_extra

# skops does not trust these types, because scikit-learn does not check the indices in them. They contain no code.
_SKLEARN_TREE_TYPES = [
    "sklearn.tree._tree.Tree",
    "sklearn.ensemble._hist_gradient_boosting.predictor.TreePredictor",
    "sklearn.neighbors._kd_tree.KDTree",
    "sklearn.neighbors._ball_tree.BallTree",
    "sklearn.metrics._dist_metrics.EuclideanDistance64",
]


class ExternalEstimator(Protocol):
    """The methods of a scikit-learn estimator that local experts call. `predict_proba` is used if it exists."""

    def fit(self, X: Array, y: Array, sample_weight: Array | None = ...) -> object: ...

    def predict(self, X: Array) -> Array: ...

    def get_params(self) -> dict[str, object]: ...

    def set_params(self, **params: object) -> object: ...


def _import_skops() -> ModuleType:
    return import_extra("skops.io", "skops", "saving or loading a scikit-learn estimator as an expert")


def serialize_estimator(estimator: ExternalEstimator) -> Array:
    """Return the skops archive of `estimator` as a uint8 array, or raise ParameterError."""
    skops = _import_skops()
    try:
        return np.frombuffer(skops.dumps(estimator), np.uint8)
    except Exception as error:
        raise ParameterError(f"skops cannot save this {type(estimator).__name__}: {error}") from error


def deserialize_estimator(content: Array, trusted: Sequence[str]) -> ExternalEstimator:
    """Load a result of `serialize_estimator`.

    Raise StoreError if it has a type that neither skops nor `trusted` lists, and ValueError if it is damaged.
    """
    skops = _import_skops()
    data = content.tobytes()
    try:
        untrusted_types = sorted(set(skops.get_untrusted_types(data=data)) - set(trusted))
        if not untrusted_types:
            estimator = skops.loads(data, list(trusted))
    except Exception as error:
        raise ValueError(f"skops cannot read an estimator: {error}") from error
    if untrusted_types:
        raise StoreError(
            f"the model contains types that are not trusted: {', '.join(untrusted_types)}. If you trust its source "
            "and these types, list them in load(trusted=...) or pass each as --trust"
        )
    if not hasattr(estimator, "fit"):
        raise ValueError(f"a skops archive contains a {type(estimator).__name__}, expected an estimator")
    return estimator


def find_untrusted_types(candidates: Sequence[ExternalEstimator]) -> list[str]:
    """Return the qualified names of the types and functions in `candidates` that skops does not trust by default.

    Raise ParameterError if a candidate could not be saved and loaded again.
    """
    names: list[str] = []
    for candidate in candidates:
        names += _import_skops().get_untrusted_types(data=serialize_estimator(candidate).tobytes())
    if any("<" in name for name in names):  # such as "<lambda>", which cannot be imported
        raise ParameterError("an expert that contains a lambda cannot be saved; use a module-level function")
    return names


def get_checkpoint_trusted_types(candidates: Sequence[ExternalEstimator]) -> list[str]:
    """Return the types to trust in a run's checkpoint: those in the user's `candidates`, and scikit-learn's trees."""
    return find_untrusted_types(candidates) + _SKLEARN_TREE_TYPES


def hash_estimator_modules(candidates: Sequence[ExternalEstimator]) -> list[str]:
    """Return a digest of each non-standard module that `candidates` refer to, to detect changes to their code.

    A module without a file, such as an interactive `__main__`, gets a random digest, and so always counts as changed.
    """
    module_names = {name.rpartition(".")[0] for name in find_untrusted_types(candidates)} - sys.stdlib_module_names
    digests = []
    for module_name in sorted(module_names):
        path = Path(getattr(sys.modules.get(module_name), "__file__", None) or "")
        digests.append(hashlib.sha256(path.read_bytes()).hexdigest() if path.is_file() else uuid.uuid4().hex)
    return digests
