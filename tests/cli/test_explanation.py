"""The commands that need a tree ensemble: explain, report, export and predict --quantiles."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from daskforest import load
from tests.export.runtimes import score_onnx
from tests.tables import TARGETS, make_mixed_table


@pytest.fixture
def train_model(run):
    """Write train.csv and test.parquet, train the model m, and return it with the test rows."""

    def train_model(target, options=("--drop", "w")):
        X_train, training_targets = make_mixed_table(600)
        X_test, test_targets = make_mixed_table(300, 1)
        X_train.iloc[:, :6].assign(y=training_targets[target], w=np.arange(600) % 4).to_csv("train.csv", index=False)
        X_test.iloc[:, :6].assign(y=test_targets[target], id=np.arange(300)).to_parquet("test.parquet")
        status, _, log = run("train", "train.csv", "--target", "y", "--model", "m", "--trees", 8, *options)
        assert status == 0, log
        return load("m"), pd.read_parquet("test.parquet")

    return train_model


def test_importances_are_printed_and_written_in_decreasing_order(run, train_model):
    model, test_table = train_model("binary")
    expected = model.permutation_importance(test_table, scoring="log_loss", n_repeats=3, random_state=4)
    options = ["--scoring", "log_loss", "--repeats", 3, "--seed", 4]
    printed = json.loads(run("explain", "m", "test.parquet", *options, "--json", "--output", "i.csv")[1])
    written = pd.read_csv("i.csv", index_col="column")
    assert (printed["rows"], printed["out_of_bag"], printed["log_loss"]) == (300, False, expected.score)
    assert [row["column"] for row in printed["results"]] == list(written.index)
    assert written.importance.is_monotonic_decreasing
    np.testing.assert_allclose(written.importance[expected.feature_names], expected.importances_mean)
    text_output = run("explain", "m", "test.parquet", "--column", "city")[1]
    assert text_output.split()[-6:-2] == ["column", "importance", "std", "city"]


def test_weighted_training_file_is_detected(run, train_model):
    train_model("regression", ["--weight", "w"])
    assert json.loads(run("explain", "m", "train.csv", "--json")[1])["out_of_bag"]
    assert not json.loads(run("explain", "m", "train.csv", "--json", "--no-oob")[1])["out_of_bag"]
    assert run("explain", "m", "test.parquet")[0] == 0  # it has no weight column


def test_partial_dependence_needs_no_target(run, train_model):
    model, test_table = train_model("multiclass")
    test_table.drop(columns="y").to_csv("new.csv", index=False)
    assert run("explain", "m", "new.csv", "--method", "dependence", "--points", 5, "--output", "d.parquet")[0] == 0
    curves = dict(list(pd.read_parquet("d.parquet").groupby("column")))
    assert curves["colour"].value.fillna("?").tolist() == ["blue", "green", "red", "?"]
    column_with_missing = test_table.columns[1]
    expected = model.partial_dependence(test_table, column_with_missing, grid_resolution=5)
    np.testing.assert_allclose(curves[column_with_missing].value.astype(float), expected.grid_values)
    np.testing.assert_allclose(curves[column_with_missing].filter(like="proba_").T, expected.average)


@pytest.mark.parametrize("target", TARGETS)
def test_shap_columns_sum_to_the_prediction(run, train_model, target):
    model, test_table = train_model(target)
    assert run("explain", "m", "test.parquet", "--method", "shap", "--keep", "id", "--output", "s.csv")[0] == 0
    shap_table = pd.read_csv("s.csv", index_col="id")
    if target == "regression":
        expected = model.predict(test_table)
    elif target == "binary":
        expected = model.predict_proba(test_table)[:, 1]
    else:
        shap_table = shap_table.filter(regex="_3$")
        expected = model.predict_proba(test_table)[:, 3]
    expected_names = ["base", *(f"shap_{name}" for name in model.feature_names_in_)]
    assert [name.removesuffix("_3") for name in shap_table] == expected_names
    np.testing.assert_allclose(shap_table.sum(axis=1), expected, atol=1e-12)


def test_quantile_columns_follow_the_prediction(run, train_model):
    model, test_table = train_model("regression")
    options = ["--quantiles", "0.05, 0.5", "--quantiles", 1]
    assert run("predict", "m", "test.parquet", "--output", "q.parquet", *options)[0] == 0
    written = pd.read_parquet("q.parquet")
    assert list(written) == ["prediction", "quantile_0.05", "quantile_0.5", "quantile_1"]
    expected = np.column_stack([model.predict(test_table), model.predict_quantiles(test_table, [0.05, 0.5, 1])])
    np.testing.assert_array_equal(written, expected)


@pytest.mark.slow
def test_job_on_a_cluster_matches_local_results(run, train_model, client):
    model, test_table = train_model("regression")
    Path("job.yaml").write_text("""
        steps:
          - predict: {model: m, data: test.parquet, output: out/q.csv, quantiles: [0.1, 0.9]}
          - explain: {model: m, data: train.csv, output: out/i.csv, oob: true}
          - explain: {model: m, data: test.parquet, output: out/s.csv, method: shap}
          - report: {model: m, data: test.parquet, output: out/report.html}
          - export: {model: m, output: out/model.bin, format: onnx}
        """)
    assert run("run", "job.yaml", "--scheduler", client.scheduler.address)[0] == 0
    np.testing.assert_allclose(pd.read_csv("out/q.csv").iloc[:, 1:], model.predict_quantiles(test_table, [0.1, 0.9]))
    np.testing.assert_allclose(pd.read_csv("out/s.csv").iloc[:, 1:], model.shap_values(test_table))
    expected_importances = np.sort(model.permutation_importance("train.csv").importances_mean)[::-1]
    np.testing.assert_allclose(pd.read_csv("out/i.csv").importance, expected_importances)
    np.testing.assert_allclose(score_onnx("out/model.bin", test_table)[1][:, 0], model.predict(test_table))
    assert run("report", "m", "test.parquet", "--output", "report.html")[0] == 0
    for report_path in ("report.html", "out/report.html"):
        assert Path(report_path).read_text("utf-8").count("<svg") == 11
    assert run("run", "job.yaml")[2].count("already done") == 5


@pytest.mark.parametrize(
    ("command", "expected_message"),
    [
        ("explain m test.parquet --method lime", "permutation or dependence or shap"),
        ("explain m test.parquet --method shap", "pass --output"),
        ("explain m test.parquet --method shap --output o --rows 5", "--rows does not apply"),
        ("explain m test.parquet --column smoth", "did you mean 'smooth'"),
        ("explain m test.parquet --oob", "600 training rows"),
        ("explain m test.parquet --device cuda", "use the cpu device"),
        ("explain m test.parquet --output test.parquet", "also an input"),
        ("predict m test.parquet --output o --quantiles 5,95", "--quantiles must be one or more numbers from 0 to 1"),
        ("predict m test.parquet --output o --quantiles 0.5", "need a regression"),
        ("predict m test.parquet --output o.xlsx", "unsupported extension"),
        ("explain m test.parquet --output o.xlsx", "unsupported extension"),
        ("tune train.csv --target y --results o.xlsx", "unsupported extension"),
        ("report m test.parquet --output o.pdf", "use .html"),
        ("report m --output o --target y", "need a table"),
        ("report m test.parquet --output m/o", "inside the daskforest model"),
        ("export m --output o", "specify its format"),
        ("export m --output o --format pickle", "onnx or pmml or treelite"),
        ("export test.parquet --output o.onnx", "not a daskforest model"),
    ],
)
def test_invalid_command_prints_one_line(run, train_model, command, expected_message):
    train_model("binary")
    status, output, log = run(*command.split())
    assert (status, output, log.count("\n")) == (1, "", 1)
    assert expected_message in log
    assert not list(Path().glob("*o*"))
