"""Random forests on edge cases of labels, values and parameters."""

import pickle

import numpy as np
import pandas as pd
import pytest
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.model_selection import GridSearchCV

from daskforest import (
    DataError,
    DecisionTreeClassifier,
    ParameterError,
    RandomForestClassifier,
    RandomForestRegressor,
    ResourceError,
)
from tests.tables import assert_same_trees, create_forest, make_mixed_table

X, Y = make_mixed_table()


def create_deterministic_tree(estimator_class):
    return estimator_class(1, bootstrap=False, max_features=None, random_state=0)


def test_a_bootstrap_sample_is_never_empty():
    model = RandomForestClassifier(300, max_samples=1, random_state=0).fit([[0], [1], [2]], ["a", "b", "b"])
    assert model.forest_.trees.leaves[:, 0].min() > 0
    np.testing.assert_allclose(model.predict_proba([[0], [5]]).sum(axis=1), 1)


@pytest.mark.parametrize(
    "labels", [[True, False], [-1, 7], [2.0, 5.0], ["b", "a"], [2**62 + 1, 2**62], pd.Categorical(["x", "y"])], ids=str
)
def test_predicted_labels_keep_their_values_and_types(labels):
    model = create_deterministic_tree(RandomForestClassifier).fit([[0], [1]], labels)
    predicted = model.predict([[0], [1]]).tolist()
    assert [(label, type(label)) for label in predicted] == [(label, type(label)) for label in list(labels)]
    assert model.classes_.tolist() == sorted(labels)


def test_negative_zero_is_the_class_zero():
    assert RandomForestClassifier(1).fit([[0], [1], [2]], [0.0, -0.0, 1.0]).classes_.tolist() == [0, 1]


def test_a_constant_target_is_predicted():
    assert RandomForestClassifier(2).fit(X, ["only"] * len(X)).predict_proba(X[:2]).tolist() == [[1.0], [1.0]]
    model = RandomForestRegressor(2).fit(X, np.full(len(X), 0.1))
    assert model.predict(X[:1]).tolist() == [0.1]
    assert not model.feature_importances_.any()


def test_a_split_can_separate_missing_from_present_values():
    column = np.where(np.arange(600) % 3 == 0, np.nan, np.arange(600))[:, None]
    model = RandomForestClassifier(5, random_state=0).fit(column, np.isnan(column[:, 0]))
    assert model.predict([[np.nan], [-1e9], [1e9]]).tolist() == [True, False, False]


def test_unseen_values_go_to_the_child_with_more_weight():
    frame = pd.DataFrame({"number": [0.0] * 30 + [1.0] * 70, "text": ["a"] * 70 + ["b"] * 30})
    for name, unseen in (("number", np.nan), ("text", "c"), ("text", None)):
        y = frame[name] == frame[name].mode()[0]
        assert (
            create_deterministic_tree(RandomForestClassifier)
            .fit(frame[[name]], y)
            .predict(pd.DataFrame({name: [unseen]}))[0]
        )


@pytest.mark.parametrize("estimator_class", [RandomForestClassifier, RandomForestRegressor])
def test_a_split_with_zero_gain_is_made(estimator_class):
    corners = [[0, 0], [0, 1], [1, 0], [1, 1]]
    parity = [0, 1, 1, 0]
    assert create_deterministic_tree(estimator_class).fit(corners, parity).predict(corners).tolist() == parity


def test_float64_is_not_cast_to_float32():
    column = 1 + np.arange(4)[:, None] * np.finfo(float).eps
    assert create_deterministic_tree(RandomForestClassifier).fit(column, range(4)).predict(column).tolist() == [
        0,
        1,
        2,
        3,
    ]


@pytest.mark.parametrize(("offset", "scale", "outlier"), [(1e9, 1, 0), (0, 1, 1e12), (0, 1e-200, 0), (0, 1e200, 0)])
def test_offsets_outliers_and_scale_preserve_the_precision_of_the_target(offset, scale, outlier):
    column = np.arange(200.0)[:, None]
    y = offset + scale * np.sin(column[:, 0])
    y[0] += outlier
    errors = create_deterministic_tree(RandomForestRegressor).fit(column, y).predict(column) - y
    assert np.abs(errors[1:]).max() < 1e-5 * scale


def test_an_outlier_beyond_the_fixed_point_range_raises():
    y = np.append(np.random.default_rng(0).normal(size=99), 9.97e36)
    with pytest.raises(DataError, match="outliers"):
        RandomForestRegressor(1).fit(np.arange(100)[:, None], y)


def test_columns_are_matched_by_name_and_categories_by_value():
    model = create_forest("binary").fit(X, Y["binary"])
    shuffled = X[X.columns[::-1]].assign(extra=1, city=pd.Categorical(X.city, sorted(set(X.city), reverse=True)))
    np.testing.assert_array_equal(model.predict_proba(shuffled), model.predict_proba(X))
    assert model.feature_names_in_.tolist() == X.columns.tolist()
    with pytest.raises(DataError, match="no feature column 'with_missing'"):
        model.predict(X.drop(columns="with_missing"))
    with pytest.raises(DataError, match="no feature column 'with_missing'"):
        model.predict(X.rename(columns={"with_missing": 0}))
    with pytest.raises(DataError, match="'smooth' holds numbers, but row 0"):
        model.predict(X.assign(smooth="text"))


def test_a_prediction_does_not_depend_on_the_batch():
    model = create_forest("regression", n_estimators=40).fit(X, Y["regression"])
    batch_predictions = model.predict(X)
    assert [model.predict(X[row : row + 1])[0] for row in (0, 1499)] == [batch_predictions[0], batch_predictions[1499]]
    assert model.predict(X[:0]).shape == (0,)


def test_clone_pickle_and_grid_search():
    model = create_forest("binary", max_depth=np.int64(4)).fit(X, Y["binary"])
    assert_same_trees(model, clone(model).fit(X, Y["binary"]))
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(model)).predict_proba(X), model.predict_proba(X))
    search = GridSearchCV(create_forest("regression"), {"max_depth": [1, 6]}, cv=2).fit(X, Y["regression"])
    assert search.best_params_ == {"max_depth": 6}
    with pytest.raises(NotFittedError):
        clone(model).predict(X)


def test_the_seed_determines_the_model():
    def compute_fingerprint(seed):
        return create_forest("binary", random_state=seed).fit(X, Y["binary"]).forest_.fingerprint()

    assert len({compute_fingerprint(seed) for seed in (0, 0, 1, None, None)}) == 4
    assert compute_fingerprint(np.random.RandomState(3)) == compute_fingerprint(np.random.RandomState(3))


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *[("n_estimators", value) for value in (0, 2.5, True)],
        *[("max_features", value) for value in (0, 1.5, "auto", [1])],
        *[("memory_limit", value) for value in ("lots", 2, "", "GB")],
        ("criterion", "squared_error"),
        ("max_depth", 0),
        ("min_samples_split", 1),
        ("min_samples_leaf", 1.0),
        ("min_impurity_decrease", float("nan")),
        ("bootstrap", "no"),
        ("max_samples", 1e9),
        ("random_state", -1),
        ("n_jobs", 0),
        ("max_bins", 65_536),
        ("binning", "uniform"),
        ("categorical_features", "city"),
    ],
)
def test_an_invalid_parameter_raises_with_its_name(name, value):
    with pytest.raises(ParameterError, match=f"^{name} must be"):
        RandomForestClassifier(**{name: value}).fit(X, Y["binary"])


@pytest.mark.parametrize(
    ("features", "y", "message"),
    [
        ([[1], [2]], [1, np.nan], r"missing \(NaN\) or infinite in row 1"),
        ([[1], [2]], [np.inf, 1], "infinite in row 0"),
        ([[1], [2]], ["a", None], "missing"),
        ([[1], [2]], [0.5, 1.5], "Unknown label type"),
        ([[1], [2]], [1], "inconsistent numbers of samples: 2 and 1"),
        ([[1], [2]], None, "requires y"),
        ([[1], [2]], [[1, 2], [3, 4]], "multi-output classification is not supported"),
        ([1, 2], [1, 2], "Reshape your data"),
        ([[1], [2, 3]], [1, 2], "not a rectangular"),
        (np.empty((0, 2)), [], "no rows"),
        (np.empty((2, 0)), [1, 2], "no feature columns"),
        (pd.DataFrame([[1, 2]], columns=["a", "a"]), [1], "more than one column named 'a'"),
        (pd.DataFrame({"a": [[1], [2]]}), [1, 2], "'a' holds list"),
        (pd.DataFrame({"a": [1, "x"]}), [1, 2], "'a' mixes types"),
    ],
)
def test_invalid_data_raises_with_the_cause(features, y, message):
    with pytest.raises(DataError, match=message):
        RandomForestClassifier(1).fit(features, y)


def test_insufficient_memory_raises_with_the_required_size():
    with pytest.raises(ResourceError, match=r"needs at least .* MB of memory, but has 1.0 MB; raise memory_limit"):
        RandomForestClassifier(memory_limit="1MB").fit(X, Y["binary"])


def test_interval_labels_can_be_scored():
    labels = pd.cut(X.smooth, 3)
    assert DecisionTreeClassifier(random_state=0).fit(X, labels).score(X, labels) == 1
