"""Without sampling, and with few enough distinct values to be binned exactly, a tree must equal scikit-learn's.

The leaves are large in order to avoid ties, which the two libraries break in different random orders.
"""

import numpy as np
import pytest
from sklearn import ensemble, tree
from sklearn.datasets import make_classification, make_friedman1

import daskforest
from tests.estimators.integer_table import WEIGHTS, X_INTEGER, Y_MULTI_TARGET, Y_NUMERIC

NODE_ARRAY_NAMES = ("children_left", "children_right", "feature", "threshold", "weighted_n_node_samples", "value")


@pytest.mark.parametrize(
    ("criterion", "n_classes"), [("gini", 2), ("gini", 4), ("entropy", 2), ("log_loss", 4), ("squared_error", 0)]
)
@pytest.mark.parametrize(
    "limits",
    [{"max_depth": 3}, {"min_samples_leaf": 150}, {"min_samples_split": 0.2}, {"min_impurity_decrease": 0.004}],
    ids=str,
)
def test_a_forest_of_one_tree_matches_with_missing_values(criterion, n_classes, limits):
    rng = np.random.default_rng(0)
    X = rng.integers(100, size=(6000, 5)).astype(float)
    y = np.sin(X[:, 0] / 20) + X[:, 1] / 50 + (X[:, 2] > 70) + rng.normal(scale=0.5, size=len(X))
    if n_classes:
        y = np.digitize(y, np.quantile(y, np.arange(1, n_classes) / n_classes))
    X[rng.random(len(X)) < 0.1, 1] = np.nan
    suffix = "Classifier" if n_classes else "Regressor"
    model = getattr(daskforest, f"RandomForest{suffix}")(1, bootstrap=False, max_features=None)
    reference = getattr(tree, f"DecisionTree{suffix}")(random_state=0)
    for estimator in (model, reference):
        estimator.set_params(criterion=criterion, **limits).fit(X, y)
    method = "predict_proba" if n_classes else "predict"
    np.testing.assert_allclose(getattr(model, method)(X), getattr(reference, method)(X), atol=1e-9)
    np.testing.assert_allclose(model.feature_importances_, reference.feature_importances_, atol=1e-9)


@pytest.mark.parametrize(
    "y",
    [Y_NUMERIC > 1, np.digitize(Y_NUMERIC, [0.5, 1.5]), Y_NUMERIC, Y_MULTI_TARGET],
    ids=["binary", "multiclass", "regression", "multi_target"],
)
@pytest.mark.parametrize(
    "limits",
    [
        {"max_depth": 3},
        {"max_leaf_nodes": 11},
        {"ccp_alpha": 0.003},
        {"min_weight_fraction_leaf": 0.05},
        {"min_impurity_decrease": 0.004},
    ],
    ids=str,
)
@pytest.mark.parametrize("weights", [None, WEIGHTS], ids=["unweighted", "weighted"])
def test_a_decision_tree_matches(y, limits, weights):
    is_regression = y.dtype == float
    name = "DecisionTreeRegressor" if is_regression else "DecisionTreeClassifier"
    model = getattr(daskforest, name)(random_state=0, **limits).fit(X_INTEGER, y, weights)
    reference = getattr(tree, name)(random_state=0, **limits).fit(X_INTEGER, y, weights)
    method = "predict" if is_regression else "predict_proba"
    np.testing.assert_allclose(getattr(model, method)(X_INTEGER), getattr(reference, method)(X_INTEGER), atol=1e-5)
    np.testing.assert_allclose(model.feature_importances_, reference.feature_importances_, atol=1e-5)
    assert (model.get_depth(), model.get_n_leaves()) == (reference.get_depth(), reference.get_n_leaves())
    if "max_leaf_nodes" not in limits:  # with it, scikit-learn numbers the nodes in a different order
        np.testing.assert_array_equal(model.apply(X_INTEGER), reference.apply(X_INTEGER))
        for array_name in NODE_ARRAY_NAMES:
            expected = getattr(reference.tree_, array_name)
            np.testing.assert_allclose(getattr(model.tree_, array_name), expected, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("name", ["RandomForestClassifier", "RandomForestRegressor"])
def test_a_default_forest_is_equally_accurate(name):
    if name == "RandomForestClassifier":
        X, y = make_classification(6000, n_informative=8, n_classes=3, random_state=0)
    else:
        X, y = make_friedman1(6000, noise=1, random_state=0)
    model = getattr(daskforest, name)(40, random_state=0).fit(X[:2000], y[:2000])
    reference = getattr(ensemble, name)(40, random_state=0).fit(X[:2000], y[:2000])
    assert model.score(X[2000:], y[2000:]) > reference.score(X[2000:], y[2000:]) - 0.015
    np.testing.assert_allclose(model.feature_importances_, reference.feature_importances_, atol=0.02)
