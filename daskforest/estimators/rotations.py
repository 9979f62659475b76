"""Random rotation ensembles: forests whose trees split on randomly rotated numeric features."""

from __future__ import annotations

from daskforest.core.paths import LocationLike
from daskforest.estimators.aliases import (
    CategoricalFeatures,
    ClassWeight,
    OutOfBagScore,
    RandomStateLike,
)
from daskforest.estimators.base import Classifier
from daskforest.estimators.docstring_entries import (
    OOB_CLASSIFIER_ATTRIBUTES,
    OOB_REGRESSOR_ATTRIBUTES,
    ROTATION_ATTRIBUTES,
    ROTATION_PARAMETERS,
)
from daskforest.estimators.docstrings import complete_docstring
from daskforest.estimators.ensemble import BaseEnsemble, EnsembleRegressor


@complete_docstring(ROTATION_PARAMETERS, OOB_CLASSIFIER_ATTRIBUTES | ROTATION_ATTRIBUTES)
class RandomRotationClassifier(BaseEnsemble, Classifier):
    """A random forest classifier whose trees split on randomly rotated features.

    The numeric columns are standardized and then rotated, which helps if class boundaries are not parallel to the
    axes. Categorical and binary columns are not rotated. At most 2,048 columns may be non-constant. There is no
    `feature_importances_`; use `permutation_importance`.

    Examples
    --------
    >>> from sklearn.datasets import load_iris
    >>> from daskforest import RandomRotationClassifier
    >>> X, y = load_iris(return_X_y=True)
    >>> model = RandomRotationClassifier(n_estimators=20, n_rotations=5, random_state=0).fit(X, y)
    >>> model.predict(X[[0, 50, 100]]).tolist()
    [0, 1, 2]
    """

    _learner = "rotation"

    def __init__(
        self,
        n_estimators: int = 100,
        *,
        n_rotations: int | None = None,
        criterion: str = "gini",
        max_depth: int | None = None,
        min_samples_split: float = 2,
        min_samples_leaf: float = 1,
        min_weight_fraction_leaf: float = 0.0,
        max_features: str | float | None = "sqrt",
        max_leaf_nodes: int | None = None,
        min_impurity_decrease: float = 0.0,
        bootstrap: bool = True,
        oob_score: OutOfBagScore = False,
        verbose: int = 0,
        max_samples: float | None = None,
        n_jobs: int | None = None,
        random_state: RandomStateLike = None,
        class_weight: ClassWeight = None,
        positive_class: object = None,
        ccp_alpha: float = 0.0,
        max_bins: int | None = None,
        binning: str | None = None,
        categorical_features: CategoricalFeatures = None,
        memory_limit: str | int | None = None,
        work_dir: LocationLike | None = None,
        device: str = "cpu",
    ) -> None:
        self._store_params(locals())


@complete_docstring(ROTATION_PARAMETERS, OOB_REGRESSOR_ATTRIBUTES | ROTATION_ATTRIBUTES)
class RandomRotationRegressor(BaseEnsemble, EnsembleRegressor):
    """A random forest regressor whose trees split on randomly rotated features.

    The numeric columns are standardized and then rotated, which helps if the target depends on linear combinations of
    them. Categorical and binary columns are not rotated. At most 2,048 columns may be non-constant. There is no
    `feature_importances_`; use `permutation_importance`.

    Examples
    --------
    >>> from sklearn.datasets import make_friedman1
    >>> from daskforest import RandomRotationRegressor
    >>> X, y = make_friedman1(1000, random_state=0)
    >>> model = RandomRotationRegressor(n_estimators=20, n_rotations=5, random_state=0).fit(X, y)
    >>> model.predict(X[:3]).shape
    (3,)
    """

    _learner = "rotation"

    def __init__(
        self,
        n_estimators: int = 100,
        *,
        n_rotations: int | None = None,
        criterion: str = "squared_error",
        max_depth: int | None = None,
        min_samples_split: float = 2,
        min_samples_leaf: float = 1,
        min_weight_fraction_leaf: float = 0.0,
        max_features: str | float | None = 1.0,
        max_leaf_nodes: int | None = None,
        min_impurity_decrease: float = 0.0,
        bootstrap: bool = True,
        oob_score: OutOfBagScore = False,
        verbose: int = 0,
        max_samples: float | None = None,
        n_jobs: int | None = None,
        random_state: RandomStateLike = None,
        ccp_alpha: float = 0.0,
        max_bins: int | None = None,
        binning: str | None = None,
        categorical_features: CategoricalFeatures = None,
        memory_limit: str | int | None = None,
        work_dir: LocationLike | None = None,
        device: str = "cpu",
    ) -> None:
        self._store_params(locals())
