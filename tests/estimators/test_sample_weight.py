"""The effects of `sample_weight` and `class_weight`."""

import numpy as np
import pytest
from sklearn.base import clone, is_classifier
from sklearn.svm import SVR

import daskforest
from daskforest import DataError, RandomForestClassifier, load
from tests.tables import TARGETS, assert_same_trees, create_forest, make_mixed_table

X, Y = make_mixed_table()
X_SMALL, Y_SMALL = make_mixed_table(1200)
X_TEST, Y_TEST = make_mixed_table(1200, seed=1)
WEIGHTS = np.random.default_rng(0).integers(1, 4, len(X_SMALL))
ESTIMATORS = {
    "forest": daskforest.RandomForestRegressor(10, max_samples=0.5),
    "balanced": daskforest.RandomForestClassifier(10, max_samples=0.5, class_weight="balanced"),
    "tree": daskforest.DecisionTreeRegressor(max_depth=5),
    "extra": daskforest.ExtraTreesRegressor(10),
    "rotation": daskforest.RandomRotationRegressor(10, max_samples=0.5),
    "boosting": daskforest.GradientBoostingRegressor(max_iter=30, l2_regularization=1.0),
    "evolved": daskforest.EvolvedTreeClassifier(population_size=32, n_generations=40),
    "experts": daskforest.LocalExpertsRegressor(),
    "external_experts": daskforest.LocalExpertsRegressor(SVR()),
}


@pytest.mark.parametrize("target", TARGETS)
def test_integer_weights_are_equivalent_to_repeated_rows(target):
    features = X.round(1)
    y = Y[target].round(1) if target == "regression" else Y[target]
    weights = np.random.default_rng(0).integers(4, size=len(X))
    repeated_features = features.loc[features.index.repeat(weights)]
    weighted_model = create_forest(target, bootstrap=False).fit(features, y, weights)
    repeated_model = create_forest(target, bootstrap=False).fit(repeated_features, y.repeat(weights))
    np.testing.assert_array_equal(weighted_model.forest_.trees.splits, repeated_model.forest_.trees.splits)
    assert weighted_model.predict(X).tolist() == pytest.approx(repeated_model.predict(X).tolist())


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("bootstrap", [True, False])
def test_rows_with_zero_weight_have_no_effect(target, bootstrap):
    weights = np.random.default_rng(0).random(len(X))
    weights[::3] = 0
    corrupted_features = X.copy()
    corrupted_features.loc[::3, ["smooth", "constant", "city"]] = 1e9, 2.0, "unknown city"
    corrupted_y = Y[target].copy()
    corrupted_y[::3] = 1e30 if target == "regression" else corrupted_y[1]
    expected = create_forest(target, bootstrap=bootstrap).fit(X, Y[target], weights)
    actual = create_forest(target, bootstrap=bootstrap).fit(corrupted_features, corrupted_y, weights)
    assert_same_trees(expected, actual)


def test_equal_weights_give_the_unweighted_forest():
    weighted_model = create_forest("binary").fit(X, Y["binary"], np.full(len(X), 0.3))
    assert_same_trees(create_forest("binary").fit(X, Y["binary"]), weighted_model)


@pytest.mark.parametrize("weight", [1 / len(X_SMALL), 5000])
def test_equal_weights_give_the_unweighted_forest_with_max_samples(weight):
    model = create_forest("regression", max_samples=0.5)
    weighted_model = clone(model).fit(X_SMALL, Y_SMALL["regression"], np.full(len(X_SMALL), weight))
    assert_same_trees(weighted_model, model.fit(X_SMALL, Y_SMALL["regression"]))


def test_weights_scale_the_sampling_probability():
    y = np.arange(100) < 10
    model = RandomForestClassifier(200, random_state=0).fit(np.zeros((100, 1)), y, np.where(y, 9.0, 1.0))
    assert model.predict_proba([[0]])[0, 1] == pytest.approx(0.5, abs=0.02)


def test_a_weighted_bootstrap_sample_is_never_empty():
    model = RandomForestClassifier(100, max_samples=1, random_state=0).fit([[0], [1], [2]], [0, 1, 1], [0.2, 0, 0.9])
    assert model.forest_.trees.leaves[:, 0].min() > 0


@pytest.mark.parametrize("class_weight", ["balanced", "balanced_subsample", {1: 10_000}])
@pytest.mark.parametrize("bootstrap", [True, False])
def test_class_weight_increases_the_recall_of_a_rare_class(class_weight, bootstrap, tmp_path):
    rng = np.random.default_rng(0)
    y = np.arange(200_000) < 20
    features = rng.normal(size=(len(y), 2)) + 1.5 * y[:, None]
    rare_class_rows = rng.normal(size=(500, 2)) + 1.5
    unweighted_model = RandomForestClassifier(5, max_depth=3, bootstrap=bootstrap, random_state=0).fit(features, y)
    weighted_model = clone(unweighted_model).set_params(class_weight=class_weight).fit(features, y.astype(int))
    assert unweighted_model.predict(rare_class_rows).mean() < 0.1
    assert weighted_model.predict(rare_class_rows).mean() > 0.5
    weighted_model.save(tmp_path)
    assert load(tmp_path).class_weight == class_weight


@pytest.mark.parametrize("name", ESTIMATORS)
def test_the_scale_of_the_weights_does_not_affect_the_score(name):
    model = clone(ESTIMATORS[name]).set_params(random_state=0)
    target = "binary" if is_classifier(model) else "regression"

    def fit_and_score(weights):
        return model.fit(X_SMALL, Y_SMALL[target], weights).score(X_TEST, Y_TEST[target])

    expected = fit_and_score(WEIGHTS / WEIGHTS.mean())
    for scale in (1 / WEIGHTS.sum(), 5000, 1e-200, 1e90):
        assert fit_and_score(WEIGHTS * scale) > expected - 0.02, scale


@pytest.mark.parametrize(
    ("weights", "message"),
    [
        ([1, -1], "is -1.0 in row 1"),
        ([np.nan, 1], "is nan in row 0"),
        ([0, 0], "weight is zero"),
        ([1], "inconsistent"),
    ],
)
def test_invalid_weights_raise(weights, message):
    with pytest.raises(DataError, match=message):
        RandomForestClassifier(1).fit([[0], [1]], [0, 1], weights)


def test_a_weight_that_makes_all_other_rows_negligible_raises():
    with pytest.raises(DataError, match=r"sample_weight is 1e\+08 in one row"):
        create_forest("binary").fit(X_SMALL, Y_SMALL["binary"], np.append(1e8, WEIGHTS[1:]))
