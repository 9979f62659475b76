"""Arrow tables, Polars frames and unusual pandas dtypes give the same model as a plain pandas frame."""

import datetime

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

from daskforest import DataError, DecisionTreeClassifier, ingest
from tests.tables import TARGETS, assert_same_trees, create_forest, make_mixed_table

X, Y = make_mixed_table()


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("library", ["arrow", "polars", "polars categories"])
def test_arrow_and_polars_give_the_same_model_as_pandas(target, library):
    table = pa.concat_tables([pa.table(X[:700]), pa.table(X[700:].reset_index(drop=True))])
    frame = table if library == "arrow" else pl.from_arrow(table)
    y = pa.array(Y[target]) if library == "arrow" else pl.Series(Y[target])
    if library == "polars categories":
        frame = frame.with_columns(pl.col("city", "colour").cast(pl.Categorical))
    model = create_forest(target).fit(frame, y)
    assert_same_trees(model, create_forest(target).fit(X, Y[target]))
    np.testing.assert_array_equal(model.predict(frame), model.predict(X))


@pytest.mark.parametrize("form", ["numpy", "unsigned", "nullable", "csv", "parquet"])
@pytest.mark.parametrize("n_values", [200, 2000])
def test_large_64_bit_integers_stay_distinct(form, n_values, tmp_path):
    values = np.concatenate([np.arange(5), 2**62 + np.arange(n_values)])
    y = np.arange(len(values)) > n_values // 3
    frame = pd.DataFrame({"x": pd.array([*values, None], "Int64"), "y": [*y, False]})
    frame.to_csv(tmp_path / "csv", index=False)
    frame.to_parquet(tmp_path / "parquet")
    data = {
        "numpy": values[:, None],
        "unsigned": values[:, None].astype(np.uint64) + np.uint64(2**63),
        "nullable": frame,
    }.get(form, tmp_path / form)
    target_argument = {"y": y} if isinstance(data, np.ndarray) else {"target": "y"}
    store = ingest(data, **target_argument, store=tmp_path / "s")
    predictions = DecisionTreeClassifier().fit(store).predict(data)[: len(y)]
    max_errors = 0 if n_values < 250 else 4  # with more values than bins, neighbors share a bin
    assert (predictions != y).sum() <= max_errors


def test_pandas_index_of_an_arrow_table_is_excluded():
    shuffled = X.sample(frac=1, random_state=0)
    assert_same_trees(
        *(create_forest("binary").fit(data, shuffled.index > 700) for data in (shuffled, pa.table(shuffled)))
    )


def test_prediction_parses_text_and_rejects_integers_for_times(caplog):
    frame = pd.DataFrame(
        {"day": pd.date_range("2020", periods=40), "flag": np.arange(40) % 2 == 0, "code": ["007", "010"] * 20}
    )
    model = DecisionTreeClassifier().fit(frame, range(40))
    assert model.predict(frame.astype(str)).tolist() == list(range(40))
    with pytest.raises(DataError, match="'day' holds int64, but was a time"):
        model.predict(frame.astype({"day": "int64"}))
    assert model.predict(frame.astype({"code": int})).tolist() == list(range(40))
    model.predict(frame.assign(code=8))
    assert "No value of 'code' is a category seen in training" in caplog.text


def test_object_columns_are_not_truncated_to_the_type_of_their_first_value():
    days = [datetime.date(2020, 1, 1), *(datetime.datetime(2020, 1, 1, hour) for hour in (5, 9))]
    assert DecisionTreeClassifier().fit(pd.DataFrame({"x": days}), range(3)).get_n_leaves() == 3
    assert DecisionTreeClassifier().fit(pd.DataFrame({"x": [2, 2.5, 2.75]}, dtype=object), range(3)).get_n_leaves() == 3


def test_intervals_are_categories():
    binned = pd.DataFrame({"band": pd.cut(X.smooth, 3)})
    assert DecisionTreeClassifier().fit(binned, binned.band.cat.codes).score(binned, binned.band.cat.codes) == 1


def test_category_matches_in_any_letter_case_unless_ambiguous():
    def fit_and_predict(categories, queries):
        frame = pd.DataFrame({"city": np.repeat(categories, [10, 20, 40])})
        return DecisionTreeClassifier().fit(frame, frame.city).predict(pd.DataFrame({"city": queries})).tolist()

    assert fit_and_predict(["Oslo", "Århus", "Rome"], ["OSLO", "århus", "Bern"]) == ["Oslo", "Århus", "Rome"]
    assert fit_and_predict(["aB", "Ab", "c"], ["aB", "Ab", "ab"]) == ["aB", "Ab", "c"]
