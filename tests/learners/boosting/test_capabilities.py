"""Search, explanations and the report, on boosted trees."""

import numpy as np
import pytest
from sklearn import inspection, metrics

from daskforest import ForestSearch, ParameterError, load
from tests.tables import (
    TARGETS,
    assert_same_trees,
    create_booster,
    make_coarse_table,
    make_mixed_table,
    make_noisy_table,
)

X, Y = make_mixed_table()
parametrize_targets = pytest.mark.parametrize("target", TARGETS)


@parametrize_targets
def test_a_search_scores_each_candidate_like_a_separate_fit(target):
    _, X, y = make_coarse_table(target)
    grid = {"max_iter": [2, 5], "max_depth": [1, 3], "learning_rate": [0.4]}
    scoring = "rmse" if target == "regression" else "log_loss"
    search = ForestSearch(create_booster(target), grid, scoring=scoring).fit(X, y)
    is_holdout = search.held_out(y)
    for parameters, score in zip(search.cv_results_["params"], search.cv_results_["mean_test_score"], strict=True):
        model = create_booster(target, **parameters).fit(X, y, ~is_holdout)
        if target == "regression":
            assert -score == pytest.approx(metrics.root_mean_squared_error(y[is_holdout], model.predict(X[is_holdout])))
        else:
            assert -score == pytest.approx(metrics.log_loss(y[is_holdout], model.predict_proba(X[is_holdout])))
    assert search.n_trees_grown_ == 2 * 5 * search.best_estimator_.n_trees_per_iteration_
    assert_same_trees(search.best_estimator_, create_booster(target, **search.best_params_).fit(X, y))


def test_a_search_with_a_validation_set_is_exact_with_early_stopping():
    y = Y["binary"]
    model = create_booster("binary", early_stopping=True, n_iter_no_change=2, learning_rate=1.0)
    search = ForestSearch(model, {"max_iter": [1, 40, 50]}).fit(X[:1000], y[:1000], X_val=X[1000:], y_val=y[1000:])
    expected = [
        model.set_params(max_iter=max_iter).fit(X[:1000], y[:1000]).score(X[1000:], y[1000:])
        for max_iter in (1, 40, 50)
    ]
    assert model.n_iter_ < 40
    np.testing.assert_allclose(search.cv_results_["mean_test_score"], expected)
    with pytest.raises(ParameterError, match="boosting does not use bootstrap sampling"):
        ForestSearch(model, validation="oob").fit(X, y)


def test_the_tune_command_has_a_default_grid(run):
    X.assign(y=Y["binary"]).to_parquet("t.parquet")
    assert run("tune", "t.parquet", "--target", "y", "--learner", "boosting", "--trees", 3, "--model", "m")[0] == 0
    assert len(load("m").forest_.artifacts.history["search"]["candidates"]) == 12


@parametrize_targets
def test_shap_values_add_up_to_the_score(target):
    model = create_booster(target, subsample=0.8).fit(X, Y[target])
    scores = getattr(model, "decision_function", model.predict)(X[:50])
    np.testing.assert_allclose(model.shap_values(X[:50]).sum(axis=1) + model.expected_value_, scores, atol=1e-12)


@parametrize_targets
def test_partial_dependence_and_importance_match_direct_prediction(target):
    features, y = make_noisy_table(600)
    y = {"binary": y > 0, "multiclass": np.digitize(y, [-1, 1]), "regression": y}[target]
    model = create_booster(target, max_iter=15, learning_rate=0.5).fit(features, y)
    curve = model.partial_dependence(features, 0)
    predict = getattr(model, "predict_proba", model.predict)
    expected = [
        predict(np.column_stack([np.full(600, value), features[:, 1:]])).mean(axis=0) for value in curve.grid_values
    ]
    np.testing.assert_allclose(curve.average.T.squeeze(), expected, atol=1e-9)
    expected_importances = inspection.permutation_importance(model, features, y, random_state=0).importances_mean
    np.testing.assert_allclose(
        model.permutation_importance(features, y).importances_mean, expected_importances, atol=0.06
    )


def test_the_report_plots_the_losses(tmp_path):
    model = create_booster("multiclass", early_stopping=True).fit(X, Y["multiclass"])
    model.report(tmp_path / "report.html", X, Y["multiclass"])
    page = (tmp_path / "report.html").read_text("utf-8")
    assert all(
        text in page for text in ("Boosted trees for", ">Validation<", "learning_rate", "This is the training data")
    )
    assert "bootstrap" not in page
