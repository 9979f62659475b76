"""Single decision trees."""

from __future__ import annotations

from daskforest.core.paths import LocationLike
from daskforest.engine.queries import LEAF_INDEX_QUERY
from daskforest.estimators.aliases import (
    CategoricalFeatures,
    ClassWeight,
    Prediction,
    RandomStateLike,
    TableLike,
)
from daskforest.estimators.base import BaseTreeModel, Classifier, Regressor
from daskforest.estimators.docstring_entries import (
    CLASSIFIER_ATTRIBUTES,
    REGRESSOR_ATTRIBUTES,
    TABLE_PARAMETERS,
    TREE_ATTRIBUTES,
    TREE_PARAMETERS,
)
from daskforest.estimators.docstrings import complete_docstring
from daskforest.model.nodes import NodeArrays, build_node_arrays


class BaseTree(BaseTreeModel):
    """The base class of the estimators whose model is one tree."""

    _learner = "tree"

    verbose = 0  # decision trees have no such constructor parameter, as in scikit-learn

    @complete_docstring(TABLE_PARAMETERS)
    def apply(self, X: TableLike) -> Prediction:
        """Find the leaf that each row reaches.

        Returns
        -------
        ndarray of shape (n_rows,)
            The index of the leaf in the arrays of `tree_`. The result is lazy if `X` is a Dask collection.
        """
        return self._predict(X, LEAF_INDEX_QUERY)

    @property
    def tree_(self) -> NodeArrays:
        """The tree as arrays indexed by node, with scikit-learn's names. They are rebuilt on each access."""
        return build_node_arrays(self.forest_.trees, self.forest_.metadata)

    def get_depth(self) -> int:
        """Return the depth of the tree.

        Returns
        -------
        int
            The number of splits on the longest path from the root to a leaf.
        """
        self._check_is_fitted()
        return self.forest_.max_depth

    def get_n_leaves(self) -> int:
        """Return the size of the tree.

        Returns
        -------
        int
            The number of leaves.
        """
        self._check_is_fitted()
        return self.forest_.n_leaves


@complete_docstring(TREE_PARAMETERS, CLASSIFIER_ATTRIBUTES | TREE_ATTRIBUTES)
class DecisionTreeClassifier(BaseTree, Classifier):
    """A decision tree classifier.

    The tree is grown greedily on binned columns, so the table may be larger than memory. A row's class probabilities
    are the weighted class fractions of its leaf.

    Examples
    --------
    >>> from sklearn.datasets import load_iris
    >>> from daskforest import DecisionTreeClassifier
    >>> X, y = load_iris(return_X_y=True)
    >>> model = DecisionTreeClassifier(max_depth=3, random_state=0).fit(X, y)
    >>> model.predict(X[[0, 50, 100]]).tolist()
    [0, 1, 2]
    """

    def __init__(
        self,
        *,
        criterion: str = "gini",
        splitter: str = "best",
        max_depth: int | None = None,
        min_samples_split: float = 2,
        min_samples_leaf: float = 1,
        min_weight_fraction_leaf: float = 0.0,
        max_features: str | float | None = None,
        max_leaf_nodes: int | None = None,
        min_impurity_decrease: float = 0.0,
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


@complete_docstring(TREE_PARAMETERS, REGRESSOR_ATTRIBUTES | TREE_ATTRIBUTES)
class DecisionTreeRegressor(BaseTree, Regressor):
    """A decision tree regressor, for one target or several.

    The tree is grown greedily on binned columns, so the table may be larger than memory. A row's prediction is the
    weighted mean target of its leaf.

    Examples
    --------
    >>> from sklearn.datasets import make_friedman1
    >>> from daskforest import DecisionTreeRegressor
    >>> X, y = make_friedman1(1000, random_state=0)
    >>> model = DecisionTreeRegressor(max_depth=3, random_state=0).fit(X, y)
    >>> model.predict(X[:3]).shape
    (3,)
    """

    def __init__(
        self,
        *,
        criterion: str = "squared_error",
        splitter: str = "best",
        max_depth: int | None = None,
        min_samples_split: float = 2,
        min_samples_leaf: float = 1,
        min_weight_fraction_leaf: float = 0.0,
        max_features: str | float | None = None,
        max_leaf_nodes: int | None = None,
        min_impurity_decrease: float = 0.0,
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
