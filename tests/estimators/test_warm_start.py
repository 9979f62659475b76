"""A warm start extends the bins to the new rows, and leaves the predictions of the earlier trees unchanged."""

import numpy as np
import pandas as pd
import pytest
import scipy.sparse

from daskforest import (
    DataError,
    GradientBoostingRegressor,
    ParameterError,
    RandomForestClassifier,
    RandomForestRegressor,
    ingest,
    load,
)
from daskforest.ingestion import warm_start
from tests.estimators.integer_table import X_INTEGER, Y_NUMERIC
from tests.tables import TARGETS, assert_same_trees, create_forest, make_mixed_table


def score_last_tree(model, X, y):
    return model.estimators_[-1].score(X, y)


@pytest.mark.parametrize("target", TARGETS)
def test_a_warm_start_on_the_same_rows_gives_the_forest_of_one_fit(target, tmp_path):
    X, targets = make_mixed_table()
    y = targets[target]
    create_forest(target, n_estimators=2).fit(X, y).save(tmp_path)
    model = load(tmp_path).set_params(warm_start=True, n_estimators=5).fit(X, y)
    assert_same_trees(model, create_forest(target, n_estimators=5).fit(X, y))
    with pytest.raises(ParameterError, match="at least the 5 trees"):
        model.set_params(n_estimators=4).fit(X, y)


def test_a_warm_start_on_other_rows_keeps_the_earlier_trees():
    model = RandomForestRegressor(2, warm_start=True, random_state=0).fit(X_INTEGER[:100], Y_NUMERIC[:100])
    expected = [tree.predict(X_INTEGER) for tree in model.estimators_]
    model.set_params(n_estimators=4).fit(X_INTEGER, 1000 + Y_NUMERIC)
    np.testing.assert_allclose([tree.predict(X_INTEGER) for tree in model.estimators_[:2]], expected, atol=1e-8)
    assert model.estimators_[3].predict(X_INTEGER).mean() == pytest.approx(1000 + Y_NUMERIC.mean(), abs=0.1)


def test_a_new_class_raises():
    model = RandomForestClassifier(1, warm_start=True).fit([[0], [1]], [0, 1])
    with pytest.raises(DataError, match="a class that it did not hold before"):
        model.set_params(n_estimators=2).fit([[0]], [2])


@pytest.mark.parametrize("convert", [np.asarray, scipy.sparse.csr_array])
@pytest.mark.parametrize("range_start", [-20, 4, 20], ids=["below", "between", "above"])
def test_new_trees_split_a_new_range(range_start, convert):
    rng = np.random.default_rng(0)
    first = rng.random((2000, 1)) + 9 * rng.integers(2, size=(2000, 1))
    second, test = range_start + 2 * rng.random((2, 2000, 1))
    model = RandomForestRegressor(2, warm_start=True, random_state=0).fit(convert(first), first[:, 0])
    model.set_params(n_estimators=4).fit(convert(second), second[:, 0])
    assert score_last_tree(model, convert(test), test[:, 0]) > 0.99


def test_boosting_splits_a_new_range():
    first = np.random.default_rng(0).random((2000, 1))
    model = GradientBoostingRegressor(max_iter=10, warm_start=True).fit(first, first[:, 0])
    expected = model.predict(first)
    model.set_params(max_iter=90).fit(first - 5, first[:, 0])
    assert model.score(first - 5, first[:, 0]) > 0.99
    np.testing.assert_allclose(list(model.staged_predict(first))[9], expected)


@pytest.mark.parametrize("column", ["category", "constant", "wide_integer"])
def test_new_trees_split_new_categories_and_newly_varying_columns(column):
    values = np.random.default_rng(0).integers(10, size=1000)
    first = pd.DataFrame({"constant": 1, "category": [f"b{value}" for value in values], "wide_integer": 2**62 + values})
    new_values = {"category": [f"a{value}" for value in values], "constant": values, "wide_integer": 2**62 - values}
    second = first[::-1].assign(**{column: new_values[column]})
    model = RandomForestRegressor(2, warm_start=True, random_state=0).fit(first, values)
    model.set_params(n_estimators=4).fit(second, values % 2)
    assert score_last_tree(model, second, values % 2) > 0.99
    assert model.estimators_[0].score(first, values) > 0.99


@pytest.mark.parametrize("learner", ["forest", "extra"])
@pytest.mark.parametrize("target", ["multiclass", "regression"])
def test_earlier_trees_predict_as_before(target, learner, tmp_path):
    first, first_y = make_mixed_table()
    second, second_y = make_mixed_table(seed=1)
    rng = np.random.default_rng(0)
    first["shop"] = [f"shop {index}" for index in rng.integers(90, size=len(first))]
    second["shop"] = [f"shop {index}" for index in rng.integers(50, 200, len(second))]
    second = second.assign(
        smooth=3 * second.smooth, with_missing=second.with_missing - 2, constant=second.smooth, city=second.shop
    )
    all_rows = pd.concat([first, second])
    model = create_forest(target, learner, warm_start=True).fit(first, first_y[target])
    expected = model.apply(all_rows)
    model.save(tmp_path / "first")
    model.set_params(n_estimators=5).fit(second, second_y[target])
    np.testing.assert_array_equal(model.apply(all_rows)[:, :3], expected)

    resumed = load(tmp_path / "first").set_params(warm_start=True, n_estimators=5)
    resumed.fit(second, second_y[target], save_to=tmp_path / "second")
    assert_same_trees(load(tmp_path / "second"), model)


def test_a_category_in_different_letter_case_is_not_a_new_category():
    first = pd.DataFrame({"city": ["Paris", "Rome"] * 20})
    second = pd.DataFrame({"city": ["PARIS"] * 30 + ["paris"] + ["Oslo"] * 9})
    model = RandomForestRegressor(1, warm_start=True, random_state=0).fit(first, first.city == "Paris")
    model.set_params(n_estimators=2).fit(second, second.city != "Oslo")
    assert model.forest_.metadata.schema.categories == {0: ("Paris", "Rome", "Oslo")}
    assert model.predict(pd.DataFrame({"city": ["Paris", "PARIS", "paris"]})).tolist() == [1, 1, 1]


def test_batches_from_one_distribution_add_few_bins():
    model = RandomForestRegressor(max_depth=2, warm_start=True, random_state=0)
    for index, batch in enumerate(np.random.default_rng(0).normal(size=(12, 3000, 1))):
        model.set_params(n_estimators=index + 1).fit(batch, batch[:, 0])
    assert model.forest_.metadata.schema.max_n_bins < 3 * 255


def test_a_column_with_too_many_bins_raises_with_its_name(monkeypatch):
    monkeypatch.setattr(warm_start, "MAX_BINS", 300)
    X = pd.DataFrame({"day": np.arange(1000)})
    model = RandomForestRegressor(1, warm_start=True).fit(X, X.day)
    with pytest.raises(DataError, match="column 'day' more than 300 bins"):
        model.set_params(n_estimators=2).fit(X + 1000, X.day)


def test_a_store_with_other_bins_raises(tmp_path):
    X = np.arange(1000.0)[:, None]
    model = RandomForestRegressor(1, warm_start=True).fit(X, X[:, 0])
    with pytest.raises(ParameterError, match="pass the table itself"):
        model.set_params(n_estimators=2).fit(ingest(X + 1000, X[:, 0], store=tmp_path / "store"))
