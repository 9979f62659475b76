"""The commands that train: train, ingest, plan and demo. Their results must equal those of the Python API."""

import json

import numpy as np
import pandas as pd
import pytest
from sklearn import metrics

from daskforest import load
from tests.cli.training_table import TRAIN_COMMAND, X, Y, write_training_table
from tests.tables import TARGETS, assert_same_trees, create_forest

READERS_BY_OUTPUT_PATH = {"p.csv": pd.read_csv, "p.csv.gz": pd.read_csv, "p.parquet": pd.read_parquet}


@pytest.mark.parametrize("target", TARGETS)
def test_train_predict_and_evaluate_match_the_python_api(target, run):
    write_training_table(target)
    options = ["--seed", 4, "--max-depth", 7, "--set", "max_features=0.5", "--set", "bootstrap=False"]
    status, output, log = run(*TRAIN_COMMAND, *options)
    assert (status, output) == (0, "")
    assert f"Task: {'regression on' if target == 'regression' else 'classification of'} 'y'" in log
    assert "Categorical columns: 2: colour (3 categories), city (40 categories)" in log
    assert "\x1b" not in log
    model = create_forest(target, random_state=4, max_depth=7, max_features=0.5, bootstrap=False).fit(X, Y[target])
    assert_same_trees(model, load("m"))

    for output_path, read_table in READERS_BY_OUTPUT_PATH.items():
        assert run("predict", "m", "t.csv", "--output", output_path)[0] == 0
        assert read_table(output_path).prediction.tolist() == pytest.approx(model.predict(X).tolist())

    scores = json.loads(run("evaluate", "m", "t.csv", "--json")[1])
    assert scores["r2" if target == "regression" else "accuracy"] == pytest.approx(model.score(X, Y[target]))
    if target == "regression":
        assert scores["rmse"] == pytest.approx(metrics.root_mean_squared_error(Y[target], model.predict(X)))
        assert scores["mae"] == pytest.approx(metrics.mean_absolute_error(Y[target], model.predict(X)))


def test_weighted_extra_trees_and_out_of_bag_scores_match_the_python_api(run):
    weights = np.arange(len(X)) % 4
    write_training_table(features=X.assign(w=weights))
    options = ["--learner", "extra", "--weight", "w", "--set", "bootstrap=true", "--set", 'class_weight={"no": 2}']
    status, output, _ = run(*TRAIN_COMMAND, *options, "--oob")
    assert status == 0
    model = create_forest("binary", "extra", bootstrap=True, oob_score=True, class_weight={"no": 2})
    model.fit(X, Y["binary"], weights)
    assert_same_trees(model, load("m"))
    printed_accuracy = float(output.splitlines()[1].split()[1])
    assert printed_accuracy == pytest.approx(model.oob_score_, abs=1e-5)
    scores = json.loads(run("evaluate", "m", "t.csv", "--weight", "w", "--json")[1])
    assert scores["accuracy"] == pytest.approx(model.score(X, Y["binary"], weights))


def test_ingest_plan_and_info(run):
    write_training_table("multiclass")
    assert run("ingest", "t.csv", "--target", "y", "--store", "s", "--set", "max_bins=16")[0] == 0
    store_info = json.loads(run("info", "s", "--json")[1])
    assert (store_info["rows"], store_info["max_bins"], store_info["columns"]["flag"]) == (1500, 16, "boolean")
    plan = json.loads(run("plan", "s", "--memory", "1GB", "--json")[1])
    assert plan["in_memory"]
    assert plan["memory_bytes"] < plan["limit_bytes"] == 10**9
    assert "in memory" in run("plan", "t.csv", "--target", "y")[1]

    run("train", "s", "--model", "m", "--trees", 3, "--task", "regression")
    expected = create_forest("regression", max_bins=16).fit(X, Y["multiclass"]).forest_
    assert json.loads(run("info", "m", "--json")[1])["fingerprint"] == expected.fingerprint()
    assert "regression on 'y'" in run("info", "m")[1]


def test_demo_reaches_high_accuracy(run):
    status, output, _ = run("demo", "--rows", 20_000)
    assert status == 0
    scores = dict(line.split() for line in output.splitlines()[:2])
    assert float(scores["accuracy"]) > 0.85
