"""scikit-learn's estimator checks, its parameter defaults, and its meta-estimators."""

import numpy as np
import pytest
from sklearn import ensemble, tree
from sklearn.model_selection import GridSearchCV, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks

import daskforest
from daskforest import DecisionTreeClassifier, ParameterError

# The estimators that have a class of the same name in scikit-learn.
DROP_IN_NAMES = [
    f"{prefix}{suffix}"
    for prefix in ("RandomForest", "ExtraTrees", "DecisionTree")
    for suffix in ("Classifier", "Regressor")
]
ROTATION_NAMES = ["RandomRotationClassifier", "RandomRotationRegressor"]
BOOSTING_NAMES = ["GradientBoostingClassifier", "GradientBoostingRegressor"]
QUICK_NAMES = ["RandomForestClassifier", "DecisionTreeRegressor"]
SLOW_NAMES = [
    name
    for name in [*DROP_IN_NAMES, *ROTATION_NAMES, *BOOSTING_NAMES, "EvolvedTreeClassifier"]
    if name not in QUICK_NAMES
]


def create_small_estimator(name):
    estimator_class = getattr(daskforest, name)
    if name.startswith("DecisionTree"):
        return estimator_class()
    if name.startswith("GradientBoosting"):
        return estimator_class(max_iter=15, min_samples_leaf=1)
    if name.startswith("EvolvedTree"):
        return estimator_class(n_generations=10, population_size=16)
    return estimator_class(n_estimators=5)


def get_expected_failures(estimator):
    """Return the reason for each check that must fail. scikit-learn's random forests fail the same two."""
    dense_check = "check_sample_weight_equivalence_on_dense_data"
    sparse_check = "check_sample_weight_equivalence_on_sparse_data"
    name = type(estimator).__name__
    if name.startswith("EvolvedTree"):
        return {dense_check: "repeating rows changes which dipoles are drawn"}
    if name.startswith("Random"):
        return dict.fromkeys([dense_check, sparse_check], "repeating rows changes the bootstrap sample")
    return {}


def parametrize_estimator_checks(estimators):
    return parametrize_with_checks(estimators, expected_failed_checks=get_expected_failures, xfail_strict=True)


@parametrize_estimator_checks([create_small_estimator(name) for name in QUICK_NAMES])
def test_estimator_checks(estimator, check):
    check(estimator)


@pytest.mark.slow
@parametrize_estimator_checks(
    [
        *map(create_small_estimator, SLOW_NAMES),
        daskforest.LearnerClassifier("tree"),
        daskforest.LearnerRegressor("tree"),
    ]
)
def test_estimator_checks_of_the_other_estimators(estimator, check):
    check(estimator)


@pytest.mark.parametrize("name", DROP_IN_NAMES)
def test_parameters_have_the_names_and_defaults_of_sklearn(name):
    sklearn_module = tree if name.startswith("DecisionTree") else ensemble
    expected = getattr(sklearn_module, name)().get_params()
    assert expected.items() <= getattr(daskforest, name)().get_params().items()


@pytest.mark.parametrize("name", BOOSTING_NAMES)
def test_boosting_has_the_names_and_defaults_of_hist_gradient_boosting(name):
    expected = getattr(ensemble, f"Hist{name}")().get_params()
    actual = getattr(daskforest, name)().get_params()
    differing_names = {key for key in expected if key not in actual or actual[key] != expected[key]}
    assert differing_names <= {"max_bins", "categorical_features", "quantile"}


@pytest.mark.parametrize("name", DROP_IN_NAMES)
def test_pipelines_grid_search_and_cross_validation(name):
    X = np.random.default_rng(0).normal(size=(400, 3))
    y = np.digitize(X[:, 0], [-0.7, 0, 0.7])
    pipeline = make_pipeline(StandardScaler(), create_small_estimator(name).set_params(random_state=0))
    assert cross_val_score(pipeline, X, y, cv=3).min() > 0.7
    depth_parameter = f"{name.lower()}__max_depth"
    assert GridSearchCV(pipeline, {depth_parameter: [1, 8]}, cv=2).fit(X, y).best_params_ == {depth_parameter: 8}


def test_a_tree_works_in_adaboost():
    X = np.random.default_rng(0).normal(size=(500, 2))
    y = X.sum(axis=1) > 0
    model = ensemble.AdaBoostClassifier(DecisionTreeClassifier(max_depth=1), random_state=0)
    assert model.fit(X, y).score(X, y) > 0.95


@pytest.mark.parametrize(
    ("name", "value"), [("monotonic_cst", [1]), ("criterion", "poisson"), ("criterion", "absolute_error")]
)
def test_an_unsupported_value_raises_with_the_parameter_name(name, value):
    with pytest.raises(ParameterError, match=name):
        daskforest.RandomForestRegressor(**{name: value}).fit([[0], [1]], [0, 1])
