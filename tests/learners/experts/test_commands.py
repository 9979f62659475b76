"""Local experts on the command line and in job files."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from daskforest import load
from tests.learners.experts.regional_table import LABELS, X, Y, assert_same_experts, create_classifier, create_regressor

TRAINING_ARGUMENTS = ["t.csv", "--target", "y", "--learner", "experts"]
JOB_YAML = """
steps:
  - ingest: {data: t.csv, target: y, store: store}
  - train: {data: store, model: m, learner: experts, set: {region_rows: 150, experts: [linear], linear.alpha: 2}}
  - evaluate: {model: m, data: t.csv}
"""


@pytest.fixture(autouse=True)
def training_csv(run):
    X.assign(y=Y).to_csv("t.csv", index=False)


def test_train_predict_evaluate_info_and_plan_agree_with_python(run):
    X.assign(y=LABELS).to_csv("t.csv", index=False)
    settings = ["experts=linear,boosting", "boosting.learning_rate=0.5", "n_folds=2", "region_rows=300", "gate=average"]
    options = [*TRAINING_ARGUMENTS, "--trees", 2, *(f"--set={setting}" for setting in settings)]
    assert run("train", *options, "--model", "m")[:2] == (0, "")
    boosting = {"learner": "boosting", "learning_rate": 0.5, "max_iter": 2}
    model = create_classifier(["linear", boosting], n_folds=2, region_rows=300, gate="average").fit(X, LABELS)
    assert_same_experts(model, load("m"))
    assert run("predict", "m", "t.csv", "--proba", "--output", "p.parquet")[0] == 0
    np.testing.assert_array_equal(pd.read_parquet("p.parquet").iloc[:, 1:], model.predict_proba(X))
    assert json.loads(run("evaluate", "m", "t.csv", "--json")[1])["accuracy"] == pytest.approx(model.score(X, LABELS))
    info = json.loads(run("info", "m", "--json")[1])
    plan = json.loads(run("plan", *options, "--json")[1])
    assert info["regions"] == plan["regions"] == model.n_regions_
    assert info["fingerprint"] == model.forest_.fingerprint()


def test_a_job_passes_numeric_parameters_to_its_candidates(run):
    step = "{data: t.csv, target: y, model: j, learner: experts, set: {experts: [{learner: linear, alpha: 2}]}}"
    Path("job.yaml").write_text(f"steps:\n  - train: {step}")
    assert run("run", "job.yaml")[0] == 0
    assert load("j").experts == [{"learner": "linear", "alpha": 2}]


def test_a_job_keeps_the_raw_values_that_its_experts_need(run):
    Path("job.yaml").write_text(JOB_YAML + "  - export: {model: m, output: m.onnx}")
    assert "do not support the export step" in run("run", "job.yaml")[2]
    assert not Path("store").exists()
    Path("job.yaml").write_text(JOB_YAML)
    assert run("run", "job.yaml")[0] == 0
    assert_same_experts(load("m"), create_regressor({"learner": "linear", "alpha": 2}).fit(X, Y))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["tune", *TRAINING_ARGUMENTS], "cannot be searched or tuned"),
        (["explain", "m", "t.csv"], "local experts do not support explanations"),
        (["report", "m", "--output", "r.html"], "local experts do not support reports"),
        (["export", "m", "--output", "m.onnx"], "local experts do not support exports"),
        (["predict", "m", "t.csv", "--quantiles", 0.5, "--output", "q.csv"], "local experts do not support quantiles"),
        (["train", *TRAINING_ARGUMENTS, "--model", "n", "--oob"], "out-of-bag"),
        (["train", *TRAINING_ARGUMENTS, "--model", "n", "--trees", 5], "--trees needs forest"),
        (["train", *TRAINING_ARGUMENTS, "--model", "n", "--set", "tree.max_dept=3"], "did you mean tree.max_depth"),
        (["plan", *TRAINING_ARGUMENTS, "--memory", "380MB"], "raise --memory"),
    ],
    ids=str,
)
def test_an_invalid_command_prints_one_error_line(arguments, message, run):
    if "m" in arguments:
        create_regressor().fit(X, Y).save("m")
    status, stdout, stderr = run(*arguments)
    assert status
    assert stdout == ""
    assert stderr.splitlines()[-1].startswith("error: ")
    assert message in stderr.splitlines()[-1]
