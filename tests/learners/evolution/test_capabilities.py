"""Rules, persistence, explanations, export, the report and the command line, on evolved trees."""

import json
import pickle
from dataclasses import replace
from pathlib import Path

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import accuracy_score

from daskforest import ForestSearch, ParameterError, StoreError, load
from tests.reference.evolution import apply_rules
from tests.tables import create_evolved_tree, make_mixed_table

X, Y = make_mixed_table()
y = Y["multiclass"]


@pytest.fixture(scope="module")
def model():
    return create_evolved_tree(alpha=0.001, n_generations=60).fit(X, y)


@pytest.mark.parametrize("tree_type", ["mixed", "univariate", "oblique"])
def test_exactly_one_rule_holds_for_a_row_and_it_gives_the_prediction(tree_type):
    model = create_evolved_tree(tree_type=tree_type, alpha=0.0005).fit(X, y + 5 * X.flag)
    rng = np.random.default_rng(0)
    X_test = make_mixed_table(300, seed=1)[0].astype({"flag": object})
    X_test = X_test.assign(city=X_test.city.mask(rng.random(300) < 0.2, "nowhere"), smooth=X_test.smooth * 3)
    X_test = X_test.mask(rng.random(X_test.shape) < 0.15)
    assert apply_rules(model.rules(exact=True), X_test) == model.predict(X_test)[:, None].tolist()
    assert apply_rules(model.rules(), X[:300]) == model.predict(X[:300])[:, None].tolist()


def fit_rules(values, labels, name="x"):
    """Return the rules of a tree on one column, without their statistics."""
    model = create_evolved_tree().fit(pd.DataFrame({name: values}), labels)
    return [line.partition("  [")[0] for line in model.rules().split("\n")]


def test_conditions_use_the_names_and_types_of_the_columns():
    assert sorted(fit_rules([1, 2, 3, 4, np.nan] * 9, [*"abbcc"] * 9)) == [
        "if (x > 3.5 or missing) then class = 'c'",
        "if 1.5 < x <= 3.5 then class = 'b'",
        "if x <= 1.5 then class = 'a'",
    ]
    days = pd.to_datetime(["2026-01-01", "2026-01-03"] * 9)
    assert "if `signed up` <= 2026-01-02 UTC then class = 0" in fit_rules(days, [0, 1] * 9, "signed up")
    assert "if `a\\x1b``` is true then class = 1" in fit_rules([False, True] * 9, [0, 1] * 9, "a\x1b`")
    assert "if `or` = 'it\\'s \\n\"' then class = 1" in fit_rules(["a", "b", "it's \n\""] * 9, [0, 0, 1] * 9, "or")
    assert f"if x <= {2**60 + 1} then class = 0" in fit_rules(2**60 + np.array([1, 2] * 9), [0, 1] * 9)
    assert "if x is missing then class = 1" in fit_rules([1, 2, np.nan] * 9, [0, 0, 1] * 9)


def test_a_model_can_be_saved_pickled_and_applied_lazily(model, tmp_path):
    model.save(tmp_path / "m")
    for restored in (load(tmp_path / "m"), pickle.loads(pickle.dumps(model))):
        assert (restored.rules(), restored.fitness_, restored.alpha) == (model.rules(), model.fitness_, 0.001)
        np.testing.assert_array_equal(restored.predict_proba(X), model.predict_proba(X))
    np.testing.assert_array_equal(model.predict(dd.from_pandas(X, 2)).compute(), model.predict(X))
    leaves = model.apply(X)
    np.testing.assert_array_equal(np.bincount(leaves)[leaves], model.tree_.weighted_n_node_samples[leaves])


@pytest.mark.parametrize(("field", "value"), [("columns", 99), ("columns", 3), ("term_offsets", 1)])
def test_invalid_oblique_splits_are_rejected_on_load(model, tmp_path, field, value):
    corrupted = pickle.loads(pickle.dumps(model))
    metadata = corrupted.forest_.metadata
    invalid_array = np.full_like(getattr(metadata.oblique_splits, field), value)
    oblique_splits = replace(metadata.oblique_splits, **{field: invalid_array})
    corrupted.forest_.metadata = replace(metadata, oblique_splits=oblique_splits)
    corrupted.save(tmp_path / "m")
    with pytest.raises(StoreError, match=r"planes|oblique splits"):
        load(tmp_path / "m")


def test_dependence_and_importance_account_for_oblique_splits(model):
    assert model.oblique_weights_[:, 0].any()
    curve = model.partial_dependence(X, "smooth", grid_resolution=5)
    expected = [model.predict_proba(X.assign(smooth=value)).mean(axis=0) for value in curve.grid_values]
    np.testing.assert_allclose(curve.average.T, expected, atol=1e-12)
    importances = model.permutation_importance(X, y, n_repeats=10, columns=["smooth", "constant"])
    shuffled = [X.assign(smooth=np.random.default_rng(seed).permutation(X.smooth)) for seed in range(10)]
    accuracy_drop = model.score(X, y) - np.mean([accuracy_score(y, model.predict(table)) for table in shuffled])
    assert importances.importances_mean == pytest.approx([accuracy_drop, 0], abs=0.02)
    assert model.feature_importances_.sum() == pytest.approx(1)


def test_shap_and_export_require_a_univariate_tree(model, tmp_path):
    univariate = create_evolved_tree(tree_type="univariate").fit(X, y)
    np.testing.assert_allclose(
        univariate.shap_values(X).sum(axis=1) + univariate.expected_value_, univariate.predict_proba(X), atol=1e-9
    )
    univariate.export(tmp_path / "m.pmml")
    assert "<TreeModel" in (tmp_path / "m.pmml").read_text()
    for call in (lambda: model.shap_values(X), lambda: model.export(tmp_path / "m.onnx")):
        with pytest.raises(ParameterError, match="oblique"):
            call()
    with pytest.raises(ParameterError, match="GridSearchCV"):
        ForestSearch(create_evolved_tree(), {"alpha": [0.1, 0.2]}).fit(X, y)


def test_the_report_shows_the_whole_tree_and_its_fitness(tmp_path):
    features = X.rename(columns={"smooth": "<script>"})
    model = create_evolved_tree(alpha=0.001).fit(features, y)
    model.report(tmp_path / "r.html", features, y)
    page = (tmp_path / "r.html").read_text()
    assert page.count('<div class="node">') == model.tree_.node_count
    assert page.count(" then class = ") == model.get_n_leaves()
    assert "Generation" in page
    assert "&lt;script&gt;" in page
    assert "<script>" not in page


def test_the_command_line_and_a_job_file(run):
    X.assign(y=y, amount=Y["regression"]).to_csv("t.csv", index=False)
    Path("job.yaml").write_text(
        "steps:\n"
        "- ingest: {data: [t.csv], target: [y], drop: [amount], store: s}\n"
        "- train: {data: [s], model: m, learner: evolved, set: {n_generations: 20, population_size: 16}}\n"
    )
    assert run("run", "job.yaml")[0] == 0
    assert load("m").forest_.fingerprint() == create_evolved_tree().fit(X, y).forest_.fingerprint()
    assert load("m").rules() in run("info", "m")[1]
    assert json.loads(run("info", "m", "--json")[1])["rules"] == load("m").rules(exact=True).split("\n")
    assert json.loads(run("evaluate", "m", "t.csv", "--json")[1])["accuracy"] == load("m").score(X, y)
    assert "the population evolves" in run("plan", "s", "--learner", "evolved")[1]
    train_command = ["train", "t.csv", "--model", "m", "--learner", "evolved", "--target"]
    for options, expected_message in (
        (["amount"], "predicts classes"),
        (["y", "--trees", 5], "n_estimators"),
        (["y", "--oob"], "--oob requires bootstrap sampling"),
    ):
        status, _, error = run(*train_command, *options)
        assert status
        assert expected_message in error


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
def test_no_projection_of_short_decimals_equals_its_threshold(dtype):
    """Otherwise rounding would decide the side, and evaluating a rule manually could give another class."""
    for seed in range(20):
        features = np.random.default_rng(seed).random((500, 2)).round(1)
        model = create_evolved_tree(random_state=seed).fit(features.astype(dtype), features.sum(axis=1) > 0.75)
        tree = model.tree_
        projections = features @ model.oblique_weights_.T
        is_oblique = tree.feature >= 2
        assert np.abs(projections[:, tree.feature[is_oblique] - 2] - tree.threshold[is_oblique]).min() > 1e-5


def test_rules_report_weight_fractions_for_a_weighted_fit():
    features, y = [[0], [1], [2], [3]], [0, 0, 0, 1]
    assert "[75.0% of rows" in create_evolved_tree().fit(features, y).rules()
    assert "[50.0% of weight" in create_evolved_tree(class_weight="balanced").fit(features, y).rules()
    assert "[25.0% of weight" in create_evolved_tree().fit(features, y, [1, 1, 1, 9]).rules()
