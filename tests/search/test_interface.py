"""ForestSearch, the tune command and the tune step, through their public interfaces."""

import json
import pickle
import runpy
from copy import copy
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn.ensemble import RandomForestClassifier as SklearnForest
from sklearn.model_selection import ParameterGrid
from sklearn.utils.estimator_checks import parametrize_with_checks

from daskforest import DataError, ForestSearch, ParameterError, ResourceError, ingest, load
from daskforest.engine.holdout import select_holdout_rows
from tests.tables import assert_same_trees, create_forest, make_mixed_table

X, Y = make_mixed_table(600)
TUNE_COMMAND = ["tune", "t.parquet", "--target", "y"]


@parametrize_with_checks(
    [
        ForestSearch(create_forest(target), {"max_depth": [2, 6]}, validation="oob")
        for target in ("binary", "regression")
    ],
    expected_failed_checks=lambda _: {
        f"check_sample_weight_equivalence_on_{layout}_data": "the bootstrap differs" for layout in ("dense", "sparse")
    },
)
def test_estimator_checks(estimator, check):
    check(estimator)


def test_cv_results_have_the_format_of_scikit_learn():
    grid = [{"max_depth": np.array([2, 4], np.int8), "max_features": ("sqrt", 0.5)}, {"min_samples_leaf": range(1, 3)}]
    search = pickle.loads(pickle.dumps(ForestSearch(create_forest("binary"), grid).fit(X, Y["binary"])))
    results = pd.DataFrame(search.cv_results_)
    assert results.params.tolist() == list(ParameterGrid(grid))
    assert search.cv_results_["param_max_depth"].mask.tolist() == [False] * 4 + [True] * 2
    assert results.rank_test_score.tolist() == results.mean_test_score.rank(method="min", ascending=False).tolist()
    assert search.best_params_ == results.params[search.best_index_]
    assert search.best_score_ == results.mean_test_score[search.best_index_]
    assert search.best_params_.items() <= search.best_estimator_.get_params().items()
    np.testing.assert_array_equal(search.predict_proba(X), search.best_estimator_.predict_proba(X))
    search.set_params(refit=False).fit(X, Y["binary"])
    assert not any(hasattr(search, name) for name in ("best_estimator_", "predict"))


def test_default_grid_contains_the_defaults_and_omits_explicit_parameters():
    search = ForestSearch(create_forest("binary", n_estimators=10)).fit(X, Y["binary"])
    assert {"max_depth": None, "max_features": "sqrt", "min_samples_leaf": 1} in search.cv_results_["params"]
    assert len(search.best_estimator_) == 10


@pytest.mark.parametrize("fraction", [0.2, 1 / 3, 0.9])
def test_holdout_is_stratified_on_a_sorted_table_and_never_takes_a_whole_class(fraction):
    class_sizes = np.array([5000, 300, 21, 2, 1])
    y = np.repeat(np.arange(len(class_sizes)), class_sizes)
    masks = [select_holdout_rows(y, np.zeros(len(class_sizes), np.int64), fraction, seed) for seed in range(20)]
    counts = np.array([np.bincount(y[mask], minlength=len(class_sizes)) for mask in masks])
    assert (np.abs(counts - fraction * (class_sizes - 1)) <= 1).all()
    assert (counts < class_sizes).all()
    assert np.mean(masks, axis=0)[1:5000].std() < 0.15  # the probability does not depend on the row's index


def test_class_that_occurs_only_in_the_validation_data_counts_as_incorrect():
    y_val = np.where(np.arange(len(X)) % 2, Y["binary"], "maybe")
    search = ForestSearch(create_forest("binary"), {}).fit(X, Y["binary"], X_val=X, y_val=y_val)
    assert search.best_score_ == search.best_estimator_.score(X, y_val) <= 0.5
    with pytest.raises(ParameterError, match="has no holdout"):
        search.held_out(Y["binary"])


def test_accumulator_beyond_the_memory_limit_is_rejected():
    search = ForestSearch(create_forest("binary", max_depth=2, memory_limit="60MB"), {}, scoring="roc_auc")
    with pytest.raises(ResourceError, match=r"scoring by roc_auc .* raise memory_limit"):
        search.fit(X, np.arange(len(X)) // 2)


@pytest.mark.parametrize(
    ("search_parameters", "fit_arguments", "message"),
    [
        ({"param_grid": {"max_dept": [1]}}, {}, "did you mean max_depth"),
        ({"param_grid": {"n_jobs": [1]}}, {}, "cannot be searched"),
        ({"param_grid": {"n_rotations": [1]}}, {}, "cannot be searched"),
        ({"param_grid": {"max_depth": 3}}, {}, "a list of one value or more"),
        ({"param_grid": {"criterion": "gini"}}, {}, "a list of one value or more"),
        ({"param_grid": {"max_depth": [0]}}, {}, "max_depth must be"),
        ({"param_grid": {"max_depth": range(1, 10**9)}}, {}, "limit is 10,000"),
        ({"param_grid": {"max_bins": [None, 1000]}}, {}, "write 255 instead"),
        ({"param_grid": {"bootstrap": [False]}, "validation": "oob"}, {}, "bootstrap must be True"),
        ({"scoring": "r2"}, {}, "scoring must be one of accuracy"),
        ({"validation": 5}, {}, "validation must be"),
        ({"validation": 0.3}, {"X_val": X, "y_val": Y["binary"]}, "omitted when validation data"),
        ({"validation": 1e-6}, {}, "gets none of the 600"),
        ({"tolerance": -1}, {}, "tolerance must be"),
        ({"estimator": SklearnForest()}, {}, "a daskforest estimator"),
        ({}, {"X_val": X}, "validation data: there is no target"),
        ({}, {"y_val": Y["binary"]}, "need X_val"),
        ({}, {"X_val": X, "y_val": Y["multiclass"]}, "known class"),
        ({}, {"X_val": X.drop(columns="city"), "y_val": Y["binary"]}, "no feature column 'city'"),
        ({"scoring": "roc_auc"}, {"X_val": X, "y_val": ["no"] * len(X)}, "roc_auc is undefined"),
    ],
)
def test_invalid_arguments_raise_specific_errors(search_parameters, fit_arguments, message):
    search = ForestSearch(**{"estimator": create_forest("binary"), "param_grid": {}} | search_parameters)
    with pytest.raises((ParameterError, DataError), match=message):
        search.fit(X, Y["binary"], **fit_arguments)


@pytest.fixture
def parquet_table(run):
    X.assign(y=Y["regression"]).to_parquet("t.parquet")


@pytest.mark.usefixtures("parquet_table")
def test_command_matches_the_python_interface(run):
    options = ["--grid", "max_depth=1, 4,None", "--grid", "max_features=sqrt,1.0", "--trees", 20, "--scoring", "rmse"]
    status, stdout, _ = run(*TUNE_COMMAND, *options, "--model", "m", "--results", "r.csv", "--json")
    model = create_forest("regression", n_estimators=20)
    search = ForestSearch(model, {"max_depth": [1, 4, None], "max_features": ["sqrt", 1.0]}, scoring="rmse")
    search.fit(X, Y["regression"])
    summary = json.loads(stdout)
    results = pd.read_csv("r.csv")
    assert (status, summary["best_params"], summary["rmse"]) == (0, search.best_params_, -search.best_score_)
    assert summary["dropped"] == results.dropped_at.notna().sum() > 0
    assert results.last_score.tolist() == pytest.approx(-search.cv_results_["last_test_score"])
    assert_same_trees(load("m"), search.best_estimator_)
    assert sorted(path.name for path in Path().iterdir()) == ["m", "r.csv", "t.parquet"]


@pytest.mark.usefixtures("parquet_table")
def test_command_needs_no_options(run):
    X[:150].assign(y=Y["binary"][:150]).to_parquet("t.parquet")
    status, stdout, log = run(*TUNE_COMMAND)
    assert (status, stdout.split()[0]) == (0, "best_params")
    assert "After 8 trees" in log


@pytest.mark.usefixtures("parquet_table")
@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--grid", "max_depth"], "NAME=VALUE"),
        (["--grid", "depth=1,2"], "did you mean max_depth"),
        (["--grid", "n_estimators=5,9", "--trees", "3"], "given twice"),
        (["--validation", "20%"], "validation must be"),
        (["--results", "t.parquet"], "--results t.parquet is also an input"),
        (["--results", "m", "--model", "m"], "apart from the model"),
        (["--validation-data", "absent.csv"], "absent.csv"),
    ],
)
def test_command_rejects_invalid_options_before_reading_data(options, message, run):
    status, stdout, log = run(*TUNE_COMMAND, *options)
    assert (status, stdout, len(log.splitlines())) == (1, "", 1)
    assert message in log


@pytest.mark.usefixtures("parquet_table")
def test_job_tunes_on_a_store_and_skips_the_step_when_rerun(run):
    X.assign(y=Y["regression"]).to_csv("v.csv", index=False, sep=";")
    Path("job.yaml").write_text("""
steps:
  - ingest: {data: t.parquet, target: y, store: out/s}
  - tune:
      data: out/s
      validation_data: v.csv
      grid: {max_depth: [2, null], max_bins: [8, 64], max_features: 0.5}
      trees: 5
      prune: false
      model: out/m
      results: out/r.parquet
  - evaluate: {model: out/m, data: v.csv}
""")
    assert run("run", "job.yaml")[0] == 0
    steps = json.loads(Path("job.run.json").read_text())["steps"]
    _, tuned, evaluated = (step["result"]["metrics"] for step in steps)
    assert tuned["best_params"] == {"max_bins": 64, "max_depth": None, "max_features": 0.5}
    assert tuned["r2"] == pytest.approx(evaluated["r2"], rel=1e-12)
    assert len(pd.read_parquet("out/r.parquet")) == 4
    assert run("run", "job.yaml")[2].count("already done") == 3
    Path("job.yaml").write_text("steps: [tune: {data: t.parquet, target: y, grid: {max_depth: [0]}}]")
    assert "max_depth must be" in run("run", "job.yaml")[2]


@pytest.mark.slow
@pytest.mark.parametrize("script", ["search.py", "rotations.py"])
def test_example_scripts_run(script, monkeypatch, capsys):
    monkeypatch.setattr("sys.argv", [script, "--rows", "600"])
    runpy.run_path(str(Path(__file__).parents[2] / "pipelines" / script), run_name="__main__")
    assert "accuracy" in capsys.readouterr().out


def test_coarsened_bins_of_a_store_also_apply_to_raw_rows(tmp_path):
    features = X.assign(mostly_zero=np.where(X.smooth > 0.5, np.exp(X.smooth), 0), id=2**60 + np.arange(len(X)))
    store = ingest(features, Y["regression"], store=tmp_path / "s", max_bins=500)
    model = create_forest("regression", n_estimators=1, bootstrap=False, max_bins=8).fit(store)
    schema = model.forest_.metadata.schema
    assert schema.max_n_bins == 9
    assert len(schema.categories[X.columns.get_loc("city")]) == 7
    assert set(schema.bin_edges) <= set(store.schema.bin_edges)
    edges = np.split(schema.bin_edges, schema.edge_offsets[1:])
    assert np.abs(np.bincount(np.searchsorted(edges[0], X.smooth)) - len(X) / 8).max() <= 3
    assert 0 < edges[schema.n_features - 2][0] < np.exp(0.51)
    leaves = model.apply(features)[:, 0]
    tree = model[0].tree_
    np.testing.assert_array_equal(np.bincount(leaves)[leaves], tree.weighted_n_node_samples[leaves])
    with pytest.raises(ParameterError, match="ingest it again to use 501"):
        model.set_params(max_bins=501).fit(store)
    warm_start_model = create_forest("regression", n_estimators=1, max_bins=8, warm_start=True).fit(store)
    with pytest.raises(ParameterError, match="which had max_bins=8"):
        copy(warm_start_model).set_params(n_estimators=2, max_bins=4).fit(store)
    expected = create_forest("regression", max_bins=8).fit(store)
    assert_same_trees(warm_start_model.set_params(n_estimators=3).fit(store), expected)
