"""The positive class, unknown labels and training data, in `evaluate` and the other commands that score."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn import metrics

from daskforest import ResourceError, load

LEARNER_OPTIONS = {
    "forest": ["--trees", 20],
    "extra": ["--trees", 5],
    "tree": [],
    "rotation": ["--trees", 5],
    "boosting": ["--trees", 5, "--set", "early_stopping=true"],
    "experts": [],
    "evolved": ["--set", "n_generations=5"],
}
QUICK_LEARNERS = ("forest", "boosting", "experts")
LEARNERS = [pytest.param(name, marks=() if name in QUICK_LEARNERS else pytest.mark.slow) for name in LEARNER_OPTIONS]


def make_churn_table(seed, labels=("stayed", "churned"), row_count=1200):
    """Return a table in which about 15% of the rows have the second of `labels`."""
    rng = np.random.default_rng(seed)
    table = pd.DataFrame(rng.normal(size=(row_count, 3)), columns=["a", "b", "c"])
    is_rare = table.a + rng.normal(size=row_count) > 1.5
    return table.assign(y=np.array(labels)[is_rare.astype(int)])


@pytest.fixture
def train_model(run):
    """Write train.csv and test.csv, train the model m, and return the command's output."""

    def train_model(*options, labels=("stayed", "churned"), learner="forest"):
        make_churn_table(0, labels).to_csv("train.csv", index=False)
        make_churn_table(1, labels).to_csv("test.csv", index=False)
        arguments = ["--target", "y", "--model", "m", "--learner", learner, *LEARNER_OPTIONS[learner], *options]
        status, output, log = run("train", "train.csv", *arguments)
        assert status == 0, log
        return output

    return train_model


@pytest.fixture
def run_json(run):
    def run_json(*arguments):
        status, output, log = run(*arguments, "--json")
        assert status == 0, log
        return json.loads(output)

    return run_json


def compute_average_precision(label):
    model = load("m")
    table = pd.read_csv("test.csv")
    probabilities = model.predict_proba(table)[:, model.classes_.tolist().index(label)]
    return metrics.average_precision_score(table.y == label, probabilities)


@pytest.mark.parametrize(
    ("labels", "expected"),
    [
        (("stayed", "churned"), "churned"),
        (("no", "yes"), "yes"),
        (("yes", "no"), "no"),
        ((2, 1), 1),
        ((1, -1), -1),
        ((1, 0), 1),
        ((1.0, 0.0), 1),
        ((True, False), True),
    ],
)
def test_positive_class_is_the_rarer_unless_labels_are_indicators(train_model, run_json, labels, expected):
    train_model(labels=labels)
    scores = run_json("evaluate", "m", "test.csv")
    assert scores["positive_class"] == run_json("info", "m")["positive_class"] == load("m").positive_class_ == expected
    assert scores["pr_auc"] == pytest.approx(compute_average_precision(expected), abs=1e-6)


def test_positive_class_comes_from_training_and_not_from_the_scored_rows(train_model, run_json):
    train_model()
    make_churn_table(2, ("churned", "stayed")).to_csv("inverted.csv", index=False)
    assert run_json("evaluate", "m", "inverted.csv")["positive_class"] == "churned"


@pytest.mark.parametrize("learner", LEARNERS)
def test_model_stores_positive_class_and_evaluate_overrides_it(train_model, run_json, learner):
    train_model("--positive-class", "stayed", learner=learner)
    assert run_json("info", "m")["format_version"] == 6
    assert load("m").positive_class == "stayed"
    for options, expected in (([], "stayed"), (["--positive-class", "churned"], "churned")):
        scores = run_json("evaluate", "m", "test.csv", *options)
        assert scores["positive_class"] == expected
        assert scores["pr_auc"] == pytest.approx(compute_average_precision(expected), abs=1e-3)


@pytest.mark.slow
def test_text_outputs_name_the_positive_class(train_model, run):
    outputs = [
        train_model("--oob"),
        run("evaluate", "m", "test.csv")[1],
        run("explain", "m", "test.csv")[1],
        run("tune", "train.csv", "--target", "y", "--trees", 5, "--grid", "max_depth=2,3")[1],
    ]
    for output in outputs:
        assert ["positive_class", "churned"] in map(str.split, output.splitlines())
    assert run("report", "m", "test.csv", "--output", "report.html")[0] == 0
    page = Path("report.html").read_text("utf-8")
    assert "the positive class, churned" in page
    assert "Mean probability of churned" in page


@pytest.mark.parametrize("learner", ["forest", "boosting"])
def test_shap_file_is_for_the_positive_class(train_model, run, learner):
    train_model(learner=learner)
    for index, options in enumerate(([], ["--positive-class", "stayed"])):
        log = run("explain", "m", "test.csv", "--method", "shap", "--output", "shap.csv", *options)[2]
        assert f"positive class {load('m').classes_[index]!r}" in log
        shap_sums = pd.read_csv("shap.csv").sum(axis=1)
        probabilities = 1 / (1 + np.exp(-shap_sums)) if learner == "boosting" else shap_sums
        np.testing.assert_allclose(probabilities, load("m").predict_proba("test.csv")[:, index], atol=1e-9)


def test_job_steps_take_and_record_the_positive_class(train_model, run):
    train_model(labels=("no", "yes"))
    Path("job.yaml").write_text("""
        steps:
          - train: {data: train.csv, target: y, model: out/m, trees: 5, oob: true, positive_class: no}
          - tune: {data: train.csv, target: y, trees: 5, grid: {max_depth: [2, 3]}, positive_class: no}
          - evaluate: {model: out/m, data: test.csv}
          - evaluate: {model: out/m, data: test.csv, positive_class: yes}
        """)
    assert run("run", "job.yaml")[0] == 0
    steps = json.loads(Path("job.run.json").read_text())["steps"]
    assert [step["result"]["metrics"]["positive_class"] for step in steps] == ["no", "no", "no", "yes"]


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("evaluate m test.csv --positive-class left", "must be one of 'churned', 'stayed', not 'left'"),
        ("report m --output out --positive-class left", "not 'left'"),
        ("train train.csv --target y --model out --positive-class left", "not 'left'"),
        ("train train.csv --target y --model out --positive-class left --learner experts", "not 'left'"),
        ("tune train.csv --target y --model out --positive-class left", "not 'left'"),
        ("train train.csv --target a --model out --positive-class 1", "requires two classes, but this is a regression"),
        ("tune train.csv --target y --grid positive_class=churned,stayed", "cannot be searched"),
        ("explain m test.csv --method dependence --positive-class stayed", "--positive-class does not apply"),
    ],
)
def test_invalid_positive_class_is_an_error(train_model, run, command, message):
    train_model()
    status, output, log = run(*command.split())
    assert (status, output) == (1, "")
    assert message in log.splitlines()[-1]
    assert not list(Path().glob("out*"))


@pytest.mark.parametrize("labels", [(0, 1), ("no", "y"), ("n", "yes")])
@pytest.mark.parametrize(
    "command",
    [
        "evaluate m other.csv",
        "explain m other.csv",
        "report m other.csv --output report.html",
        "tune train.csv --target y --validation-data other.csv",
    ],
)
def test_labels_in_another_encoding_are_an_error(train_model, run, command, labels):
    train_model(labels=("no", "yes"))
    table = make_churn_table(1, labels)
    table.to_csv("other.csv", index=False)
    row = int(np.flatnonzero(~table.y.isin(["no", "yes"]))[0])
    status, output, log = run(*command.split())
    assert (status, output) == (1, "")
    assert "the model's classes ('no', 'yes')" in log
    assert f"such as {str(table.y[row])!r} in row {row + 1};" in log


def test_a_few_rows_of_a_new_class_count_as_misclassified(train_model, run):
    train_model()
    table = make_churn_table(1)
    table.loc[:11, "y"] = "paused"
    table.to_csv("other.csv", index=False)
    status, output, log = run("evaluate", "m", "other.csv", "--json")
    assert (status, json.loads(output)["unknown_class_share"]) == (0, 0.01)
    assert "1% of the rows have a label that is not a class" in log


@pytest.mark.parametrize(("training_labels", "test_labels"), [(("no", "yes"), ("NO", "Yes")), ((False, True), (0, 1))])
def test_equivalent_labels_give_the_same_scores(train_model, run_json, training_labels, test_labels):
    train_model(labels=training_labels)
    make_churn_table(1, test_labels).to_csv("other.csv", index=False)
    assert run_json("evaluate", "m", "other.csv") == run_json("evaluate", "m", "test.csv")


@pytest.mark.parametrize("learner", LEARNERS)
def test_evaluate_detects_training_rows(train_model, run, run_json, learner):
    train_model(learner=learner)
    training = make_churn_table(0)
    held_out = make_churn_table(1)
    scores = run_json("evaluate", "m", "train.csv")
    assert scores["training_data"]
    assert (scores["out_of_bag"] is not None) == (learner in ("forest", "rotation"))
    assert "This is the training data" in run("evaluate", "m", "train.csv")[1]
    for table, expected in (
        (held_out, 0),
        (training.sample(frac=1, random_state=0), 1),
        (training[:400], 1),
        (pd.concat([training, held_out]), 0.5),
    ):
        table.to_parquet("other.parquet", index=False)
        scores = run_json("evaluate", "m", "other.parquet")
        assert (scores["training_data"], scores["out_of_bag"]) == (False, None)
        assert scores["training_overlap"] == pytest.approx(expected, abs=0.02)
    assert "of the rows are training data" in run("evaluate", "m", "other.parquet")[1]
    assert "training" not in "".join(run("evaluate", "m", "test.csv")[1:])


@pytest.mark.parametrize("target", ["y", "a"])
@pytest.mark.parametrize("weight_options", [[], ["--weight", "w"]])
def test_out_of_bag_scores_equal_those_of_train(run, target, weight_options):
    make_churn_table(0).assign(w=np.arange(1200) % 3).to_csv("train.csv", index=False)
    expected = run("train", "train.csv", "--target", target, "--model", "m", "--trees", 60, "--oob", *weight_options)[1]
    assert run("evaluate", "m", "train.csv")[1].startswith(
        f"Out-of-bag scores, which estimate those on new rows:\n{expected}"
    )


@pytest.mark.slow
def test_skewed_weights_give_no_out_of_bag_scores(train_model, run, run_json):
    weight_options = ["--set", 'class_weight={"churned": 100}']
    assert ["roc_auc", "None"] in map(str.split, train_model("--oob", *weight_options).splitlines())
    scores = run_json("evaluate", "m", "train.csv")
    assert (scores["training_data"], scores["out_of_bag"]) == (True, None)
    assert run("report", "m", "train.csv", "--output", "report.html")[0] == 0
    assert "This is the training data, and its high-weight rows" in Path("report.html").read_text("utf-8")
    status, _, log = run("tune", "train.csv", "--target", "y", "--validation", "oob", *weight_options)
    assert (status, "cannot validate out of bag" in log) == (1, True)


def test_report_detects_the_training_data_of_boosting(train_model, run):
    train_model(learner="boosting")
    assert run("report", "m", "train.csv", "--output", "report.html")[0] == 0
    assert "This is the training data, and boosting has no out-of-bag" in Path("report.html").read_text("utf-8")


@pytest.mark.parametrize("learner", ["forest", "boosting"])
def test_evaluate_a_model_without_row_hashes(train_model, run, learner):
    train_model(learner=learner)
    model = load("m")
    model.forest_.artifacts = model.forest_.artifacts._replace(row_hashes=None)
    model.save("m")
    expected = "Out-of-bag scores" if learner == "forest" else "as many rows as the training data"
    assert expected in run("evaluate", "m", "train.csv")[1]


def test_evaluate_keeps_its_scores_if_out_of_bag_scoring_fails(train_model, run, monkeypatch):
    def fail_scoring(*_arguments):
        raise ResourceError("too little memory")

    train_model()
    monkeypatch.setattr("daskforest.cli.commands.evaluation.score_all_rows", fail_scoring)
    status, output, log = run("evaluate", "m", "train.csv", "--json")
    assert (status, json.loads(output)["training_data"], json.loads(output)["out_of_bag"]) == (0, True, None)
    assert "There are no out-of-bag scores: too little memory" in log
