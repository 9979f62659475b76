"""An exported model interprets column names, types, category spellings and missing values as daskforest does."""

import numpy as np
import pandas as pd
import pytest

from daskforest import DecisionTreeRegressor, FileOptions, ingest
from tests.export.runtimes import RUNTIMES_BY_SUFFIX, assert_runtimes_agree, parametrize_formats
from tests.tables import create_forest


@parametrize_formats
@pytest.mark.parametrize("columns", [["size"], ["size", "town", "region"]])
def test_merged_spellings_and_missing_value_markers(tmp_path, suffix, columns):
    rng = np.random.default_rng(0)
    X = pd.DataFrame(
        {
            "size": rng.choice([1, 2, 3, -999.0], 200),
            "town": rng.choice(["Oslo", "oSLO", "Rome", "unknown"], 200),
            "region": pd.Categorical(rng.choice(["NA", "EU", None], 200)),
        }
    )[columns]
    store = ingest(X, rng.normal(size=200), store=tmp_path / "store", options=FileOptions(na=["-999", "unknown"]))
    model = DecisionTreeRegressor().fit(store)
    path = tmp_path / f"model.{suffix}"
    model.export(path)
    score_rows = RUNTIMES_BY_SUFFIX[suffix][0]
    _, outputs = score_rows(path, X)
    np.testing.assert_allclose(np.ravel(outputs), model.predict(X), atol=1e-9)


@parametrize_formats
def test_pandas_columns_of_every_type(tmp_path, suffix):
    rng = np.random.default_rng(0)
    dates = pd.Series(pd.date_range("2020-01-01", periods=3))
    values_by_column = {
        "flag": [False, True],
        "date": dates,
        "date_with_zone": dates.dt.tz_localize("Asia/Tokyo"),
        "duration": dates - dates[0],
        "text": ["a", "NA", "b"],
        "boolean_category": pd.Categorical([False, True]),
        "integer_category": pd.Categorical([1.0, np.nan, 20000000003.0]),
        "float32_category": pd.Categorical(np.float32([0.1, 0.25])),
        "small_float_category": pd.Categorical([1e-5, 1e-9, 1.5]),
        "date_category": pd.Categorical(dates),
    }
    X = pd.DataFrame()
    y = np.zeros(400, int)
    for name, values in values_by_column.items():
        value_indices = rng.integers(len(values), size=400)
        X[name] = pd.Series(values).iloc[value_indices].reset_index(drop=True)
        y += value_indices
    assert_runtimes_agree(create_forest("regression").fit(X, y), tmp_path / f"model.{suffix}", X)


@parametrize_formats
def test_categories_match_in_the_letter_cases_and_unicode_forms_that_prediction_accepts(tmp_path, suffix):
    rng = np.random.default_rng(0)
    city_indices = rng.integers(4, size=300)
    grade_indices = rng.integers(3, size=300)
    X = pd.DataFrame(
        {
            "city": np.take(["Oslo", "São Paulo", "lima", "Null"], city_indices),
            "grade": np.take(list("aAb"), grade_indices),
        }
    )
    model = create_forest("regression").fit(X, city_indices + 10 * grade_indices)
    spellings = ["OSLO", "oslo", "Lima", "SÃO PAULO", "Sa\u0303o Paulo", "NULL"]
    X_test = pd.DataFrame({"city": np.repeat(spellings, 4), "grade": list("aAbB") * len(spellings)})
    assert_runtimes_agree(model, tmp_path / f"model.{suffix}", X_test)


@parametrize_formats
def test_special_characters_and_names_that_collide_with_outputs(tmp_path, suffix):
    rng = np.random.default_rng(0)
    categories = ['say "hi"', "<b>&amp;", "back\\slash", "two\nlines", "日本", "a b"]
    X = pd.DataFrame(
        {
            "prediction": rng.random(300),
            **{name: rng.choice(categories, 300) for name in ["label", "X", "<y a='1'>", "y", "position(X)"]},
        }
    )
    model = create_forest("binary").fit(X, (X.label > "b") ^ (X.prediction > 0.5))
    assert_runtimes_agree(model, tmp_path / f"model.{suffix}", X)
