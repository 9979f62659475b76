"""Random forests and extremely randomized trees."""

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
    FOREST_ATTRIBUTES,
    FOREST_PARAMETERS,
    OOB_CLASSIFIER_ATTRIBUTES,
    OOB_REGRESSOR_ATTRIBUTES,
)
from daskforest.estimators.docstrings import complete_docstring
from daskforest.estimators.ensemble import BaseForest, EnsembleRegressor


@complete_docstring(FOREST_PARAMETERS, OOB_CLASSIFIER_ATTRIBUTES | FOREST_ATTRIBUTES)
class RandomForestClassifier(BaseForest, Classifier):
    """A random forest classifier.

    Each tree is trained on a bootstrap sample of the rows, and chooses each split among a random subset of the
    features. The forest averages the class probabilities of its trees. A seed gives the same model in memory, out of
    core and on a Dask cluster.

    Examples
    --------
    >>> from sklearn.datasets import load_iris
    >>> from daskforest import RandomForestClassifier
    >>> X, y = load_iris(return_X_y=True)
    >>> model = RandomForestClassifier(n_estimators=20, random_state=0).fit(X, y)
    >>> model.predict(X[[0, 50, 100]]).tolist()
    [0, 1, 2]
    """

    _learner = "forest"

    def __init__(
        self,
        n_estimators: int = 100,
        *,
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
        warm_start: bool = False,
        max_samples: float | None = None,
        n_jobs: int | None = None,
        random_state: RandomStateLike = None,
        class_weight: ClassWeight = None,
        positive_class: object = None,
        ccp_alpha: float = 0.0,
        monotonic_cst: None = None,
        max_bins: int | None = None,
        binning: str | None = None,
        categorical_features: CategoricalFeatures = None,
        memory_limit: str | int | None = None,
        work_dir: LocationLike | None = None,
        device: str = "cpu",
    ) -> None:
        self._store_params(locals())


@complete_docstring(FOREST_PARAMETERS, OOB_REGRESSOR_ATTRIBUTES | FOREST_ATTRIBUTES)
class RandomForestRegressor(BaseForest, EnsembleRegressor):
    """A random forest regressor, for one target or several.

    Each tree is trained on a bootstrap sample of the rows, and the forest averages the predictions of its trees. A seed
    gives the same model in memory, out of core and on a Dask cluster.

    Examples
    --------
    >>> from sklearn.datasets import make_friedman1
    >>> from daskforest import RandomForestRegressor
    >>> X, y = make_friedman1(1000, random_state=0)
    >>> model = RandomForestRegressor(n_estimators=20, random_state=0).fit(X, y)
    >>> model.predict(X[:3]).shape
    (3,)
    >>> model.predict_quantiles(X[:3], [0.05, 0.95]).shape
    (3, 2)
    """

    _learner = "forest"

    def __init__(
        self,
        n_estimators: int = 100,
        *,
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
        warm_start: bool = False,
        max_samples: float | None = None,
        n_jobs: int | None = None,
        random_state: RandomStateLike = None,
        ccp_alpha: float = 0.0,
        monotonic_cst: None = None,
        max_bins: int | None = None,
        binning: str | None = None,
        categorical_features: CategoricalFeatures = None,
        memory_limit: str | int | None = None,
        work_dir: LocationLike | None = None,
        device: str = "cpu",
    ) -> None:
        self._store_params(locals())


@complete_docstring(FOREST_PARAMETERS, OOB_CLASSIFIER_ATTRIBUTES | FOREST_ATTRIBUTES)
class ExtraTreesClassifier(BaseForest, Classifier):
    """A classifier that averages extremely randomized trees.

    Unlike a random forest, it draws one random threshold for each candidate feature, and by default trains every tree
    on all rows.

    Examples
    --------
    >>> from sklearn.datasets import load_iris
    >>> from daskforest import ExtraTreesClassifier
    >>> X, y = load_iris(return_X_y=True)
    >>> model = ExtraTreesClassifier(n_estimators=20, random_state=0).fit(X, y)
    >>> model.predict(X[[0, 50, 100]]).tolist()
    [0, 1, 2]
    """

    _learner = "extra"

    def __init__(
        self,
        n_estimators: int = 100,
        *,
        criterion: str = "gini",
        max_depth: int | None = None,
        min_samples_split: float = 2,
        min_samples_leaf: float = 1,
        min_weight_fraction_leaf: float = 0.0,
        max_features: str | float | None = "sqrt",
        max_leaf_nodes: int | None = None,
        min_impurity_decrease: float = 0.0,
        bootstrap: bool = False,
        oob_score: OutOfBagScore = False,
        verbose: int = 0,
        warm_start: bool = False,
        max_samples: float | None = None,
        n_jobs: int | None = None,
        random_state: RandomStateLike = None,
        class_weight: ClassWeight = None,
        positive_class: object = None,
        ccp_alpha: float = 0.0,
        monotonic_cst: None = None,
        max_bins: int | None = None,
        binning: str | None = None,
        categorical_features: CategoricalFeatures = None,
        memory_limit: str | int | None = None,
        work_dir: LocationLike | None = None,
        device: str = "cpu",
    ) -> None:
        self._store_params(locals())


@complete_docstring(FOREST_PARAMETERS, OOB_REGRESSOR_ATTRIBUTES | FOREST_ATTRIBUTES)
class ExtraTreesRegressor(BaseForest, EnsembleRegressor):
    """A regressor that averages extremely randomized trees, for one target or several.

    Unlike a random forest, it draws one random threshold for each candidate feature, and by default trains every tree
    on all rows.

    Examples
    --------
    >>> from sklearn.datasets import make_friedman1
    >>> from daskforest import ExtraTreesRegressor
    >>> X, y = make_friedman1(1000, random_state=0)
    >>> model = ExtraTreesRegressor(n_estimators=20, random_state=0).fit(X, y)
    >>> model.predict(X[:3]).shape
    (3,)
    """

    _learner = "extra"

    def __init__(
        self,
        n_estimators: int = 100,
        *,
        criterion: str = "squared_error",
        max_depth: int | None = None,
        min_samples_split: float = 2,
        min_samples_leaf: float = 1,
        min_weight_fraction_leaf: float = 0.0,
        max_features: str | float | None = 1.0,
        max_leaf_nodes: int | None = None,
        min_impurity_decrease: float = 0.0,
        bootstrap: bool = False,
        oob_score: OutOfBagScore = False,
        verbose: int = 0,
        warm_start: bool = False,
        max_samples: float | None = None,
        n_jobs: int | None = None,
        random_state: RandomStateLike = None,
        ccp_alpha: float = 0.0,
        monotonic_cst: None = None,
        max_bins: int | None = None,
        binning: str | None = None,
        categorical_features: CategoricalFeatures = None,
        memory_limit: str | int | None = None,
        work_dir: LocationLike | None = None,
        device: str = "cpu",
    ) -> None:
        self._store_params(locals())
