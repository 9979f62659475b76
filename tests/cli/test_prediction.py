"""The columns and file contents that predict writes."""

import json

import numpy as np
import pandas as pd
import pytest
from sklearn import metrics

from daskforest import load
from tests.cli.training_table import TRAIN_COMMAND, X, Y, write_training_table


def test_kept_columns_are_copied_verbatim_before_the_probabilities(run):
    write_training_table(features=X.assign(id=[f"{row:05}" for row in range(len(X))]))
    run(*TRAIN_COMMAND, "--drop", "id")
    run("predict", "m", "t.csv", "--output", "p.parquet", "--proba", "--keep", "id", "--keep", "count")
    predictions = pd.read_parquet("p.parquet")
    assert predictions.columns.tolist() == ["id", "count", "prediction", "proba_no", "proba_yes"]
    assert predictions.id[7] == "00007"
    np.testing.assert_array_equal(predictions[["proba_no", "proba_yes"]], load("m").predict_proba(X))


def test_each_target_has_a_prediction_column(run):
    write_training_table("regression", X.assign(z=X["count"] * 2))
    run(*TRAIN_COMMAND, "--target", "z")
    run("predict", "m", "t.csv", "--output", "p.parquet")
    predictions = pd.read_parquet("p.parquet")
    assert predictions.columns.tolist() == ["prediction_y", "prediction_z"]
    expected_r2 = metrics.r2_score(np.column_stack([Y["regression"], X["count"] * 2]), predictions)
    assert json.loads(run("evaluate", "m", "t.csv", "--json")[1])["r2"] == pytest.approx(expected_r2)


def test_empty_input_gives_only_a_header(run):
    write_training_table()
    run(*TRAIN_COMMAND)
    X[:0].to_parquet("empty.parquet")
    assert run("predict", "m", "empty.parquet", "--output", "-", "--keep", "city")[:2] == (0, '"city","prediction"\n')


def test_formulas_are_escaped_in_csv_unless_exact(run):
    cells = ["=1+1", "@cmd", "-2+3", "-1.5", "+", "plain"]
    pd.DataFrame({"=note": cells, "x": 1, "y": "+A1"}).to_csv("t.csv", index=False)
    run(*TRAIN_COMMAND, "--drop", "=note")
    log = run("predict", "m", "t.csv", "--output", "p.csv", "--keep", "=note")[2]
    assert pd.read_csv("p.csv").to_dict("list") == {
        "'=note": ["'=1+1", "'@cmd", "'-2+3", "-1.5", "+", "plain"],
        "prediction": ["'+A1"] * 6,
    }
    assert "--exact" in log
    run("predict", "m", "t.csv", "--output", "p.csv", "--keep", "=note", "--exact")
    assert pd.read_csv("p.csv")["=note"].tolist() == cells
