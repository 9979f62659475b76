"""Random forests on tables of any size, with the same model in memory, out of core and on a cluster."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from daskforest.core.errors import DaskforestError, DataError, ParameterError, ResourceError, StoreError
from daskforest.core.removed_modules import install_migration_hint
from daskforest.core.version import VERSION as __version__

if TYPE_CHECKING:
    from daskforest.estimators.boosting import GradientBoostingClassifier, GradientBoostingRegressor
    from daskforest.estimators.evolved import EvolvedTreeClassifier
    from daskforest.estimators.experts import LocalExpertsClassifier, LocalExpertsRegressor
    from daskforest.estimators.forests import (
        ExtraTreesClassifier,
        ExtraTreesRegressor,
        RandomForestClassifier,
        RandomForestRegressor,
    )
    from daskforest.estimators.generic import LearnerClassifier, LearnerRegressor
    from daskforest.estimators.ingest import ingest
    from daskforest.estimators.loading import load
    from daskforest.estimators.rotations import RandomRotationClassifier, RandomRotationRegressor
    from daskforest.estimators.search import ForestSearch
    from daskforest.estimators.trees import DecisionTreeClassifier, DecisionTreeRegressor
    from daskforest.readers.file_options import FileOptions
    from daskforest.store.binned import BinnedStore

# These load on first use, so that the command line and workers do not import scikit-learn.
_MODULE_BY_NAME = {
    "BinnedStore": "store.binned",
    "DecisionTreeClassifier": "estimators.trees",
    "DecisionTreeRegressor": "estimators.trees",
    "EvolvedTreeClassifier": "estimators.evolved",
    "ExtraTreesClassifier": "estimators.forests",
    "ExtraTreesRegressor": "estimators.forests",
    "FileOptions": "readers.file_options",
    "ForestSearch": "estimators.search",
    "GradientBoostingClassifier": "estimators.boosting",
    "GradientBoostingRegressor": "estimators.boosting",
    "LearnerClassifier": "estimators.generic",
    "LearnerRegressor": "estimators.generic",
    "LocalExpertsClassifier": "estimators.experts",
    "LocalExpertsRegressor": "estimators.experts",
    "RandomForestClassifier": "estimators.forests",
    "RandomForestRegressor": "estimators.forests",
    "RandomRotationClassifier": "estimators.rotations",
    "RandomRotationRegressor": "estimators.rotations",
    "ingest": "estimators.ingest",
    "load": "estimators.loading",
}

__all__ = [
    "BinnedStore",
    "DaskforestError",
    "DataError",
    "DecisionTreeClassifier",
    "DecisionTreeRegressor",
    "EvolvedTreeClassifier",
    "ExtraTreesClassifier",
    "ExtraTreesRegressor",
    "FileOptions",
    "ForestSearch",
    "GradientBoostingClassifier",
    "GradientBoostingRegressor",
    "LearnerClassifier",
    "LearnerRegressor",
    "LocalExpertsClassifier",
    "LocalExpertsRegressor",
    "ParameterError",
    "RandomForestClassifier",
    "RandomForestRegressor",
    "RandomRotationClassifier",
    "RandomRotationRegressor",
    "ResourceError",
    "StoreError",
    "__version__",
    "ingest",
    "load",
]

install_migration_hint()


def __getattr__(name: str) -> Any:
    if name not in _MODULE_BY_NAME:
        raise AttributeError(f"module 'daskforest' has no attribute {name!r}")
    return getattr(import_module(f"daskforest.{_MODULE_BY_NAME[name]}"), name)


def __dir__() -> list[str]:
    return __all__
