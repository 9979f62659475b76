"""Default scores that stay informative when one class is rare, in searches, importances and reports."""

import pickle

import numpy as np
import pandas as pd
import pytest
from sklearn import metrics
from sklearn.base import clone

from daskforest import DataError, EvolvedTreeClassifier, ForestSearch, ParameterError
from daskforest.explain import importance
from daskforest.explain.context import ExplanationContext
from daskforest.kernels.common.hashing import derive_key
from daskforest.report import analysis
from tests.tables import create_booster, create_forest

DEPTH_GRID = {"max_depth": [1, 2, 4, 6]}


def make_rare_table(row_count, seed, rare_fraction=0.01, signal=1.2):
    """Return 6 features and labels that depend on the first two. The rare class, fraud, sorts first."""
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(row_count, 6))
    risk = signal * (X[:, 0] + X[:, 1]) + rng.logistic(size=row_count)
    return X, np.where(risk > np.quantile(risk, 1 - rare_fraction), "fraud", "valid")


@pytest.mark.parametrize("validation", [None, "oob"])
def test_default_search_distinguishes_candidates(validation):
    X, y = make_rare_table(10_000, 0)
    search = ForestSearch(create_forest("binary", n_estimators=20), DEPTH_GRID, validation=validation, prune=False)
    assert len(set(search.fit(X, y).cv_results_["mean_test_score"])) == 4
    assert (search.scoring_, search.positive_class_) == ("roc_auc", "fraud")
    X_test, y_test = make_rare_table(5000, 1)
    expected = metrics.roc_auc_score(y_test == "fraud", search.predict_proba(X_test)[:, 0])
    assert search.score(X_test, y_test) == pytest.approx(expected, abs=1e-4)
    assert expected > 0.7


@pytest.mark.parametrize(
    ("class_counts", "expected"),
    [
        ([500, 500], "accuracy"),
        ([750, 250], "accuracy"),
        ([900, 100], "roc_auc"),
        ([997, 3], "log_loss"),
        ([495, 495, 10], "log_loss"),
        ([400, 300, 300], "accuracy"),
    ],
)
def test_default_scoring_follows_the_class_balance(class_counts, expected):
    X = np.random.default_rng(0).random((1000, 2))
    y = np.repeat(np.arange(len(class_counts)), class_counts)
    search = ForestSearch(create_forest("binary"), {"max_depth": [2]}).fit(X, y)
    assert search.scoring_ == search.best_estimator_.permutation_importance(X[::2], y[::2]).scoring == expected


def test_rare_class_in_the_scored_rows_alone_changes_the_default():
    X_test, y_test = make_rare_table(2000, 1)
    search = ForestSearch(create_forest("binary"), DEPTH_GRID)
    search.fit(*make_rare_table(1000, 0, rare_fraction=0.45), X_val=X_test, y_val=y_test)
    assert search.scoring_ == search.best_estimator_.permutation_importance(X_test, y_test).scoring == "roc_auc"


@pytest.mark.parametrize("create_model", [create_forest, create_booster])
@pytest.mark.parametrize(("positive_class", "index"), [(None, 0), ("valid", 1)])
def test_search_by_average_precision(create_model, positive_class, index):
    X_test, y_test = make_rare_table(3000, 1, rare_fraction=0.05)
    search = ForestSearch(create_model("binary"), DEPTH_GRID, scoring="pr_auc", positive_class=positive_class)
    search.fit(*make_rare_table(3000, 0, rare_fraction=0.05), X_val=X_test, y_val=y_test)
    assert search.best_estimator_.positive_class_ == search.positive_class_ == search.classes_[index]
    is_positive = y_test == search.positive_class_
    probabilities = search.predict_proba(X_test)[:, index]
    assert search.best_score_ == pytest.approx(metrics.average_precision_score(is_positive, probabilities), abs=1e-4)


@pytest.mark.parametrize("model", [create_forest("binary", n_estimators=50), create_booster("binary", max_iter=30)])
@pytest.mark.parametrize("max_rows", [None, 1000])
def test_default_importances_rank_informative_features_first(model, max_rows):
    model = clone(model).fit(*make_rare_table(8000, 0))
    result = model.permutation_importance(*make_rare_table(10_000, 1), max_rows=max_rows)
    assert (result.scoring, result.positive_class) == ("roc_auc", "fraud")
    assert result.importances_mean[:2].min() > 0.05 > result.importances_mean[2:].max()


@pytest.mark.parametrize(
    ("scoring", "compute_score"), [("roc_auc", metrics.roc_auc_score), ("pr_auc", metrics.average_precision_score)]
)
@pytest.mark.parametrize("class_count", [2, 3])
@pytest.mark.parametrize("learner", ["forest", "rotation"])
def test_ranking_importances_match_scikit_learn(scoring, compute_score, class_count, learner):
    X, y = make_rare_table(1000, 0, rare_fraction=0.1)
    X_test, y_test = make_rare_table(1000, 1, rare_fraction=0.1)
    if class_count == 3:
        y = np.where(X[:, 2] > 1, "other", y)
        y_test = np.where(X_test[:, 2] > 1, "other", y_test)
    model = create_forest("binary", learner, n_estimators=10).fit(X, y)
    weights = 0.3 + np.arange(1000) % 3
    ranked = slice(1 if class_count == 2 else None)

    def score_rows(rows):
        is_true_class = y_test[:, None] == model.classes_
        return compute_score(is_true_class[:, ranked], model.predict_proba(rows)[:, ranked], sample_weight=weights)

    result = model.permutation_importance(X_test, y_test, weights, scoring=scoring, n_repeats=1)
    assert result.score == pytest.approx(score_rows(X_test))
    for column in range(6):
        shuffled = X_test.copy()
        shuffled[:, column] = X_test[importance._draw_permutation(1000, derive_key(0, 0)), column]
        assert result.importances[column, 0] == pytest.approx(result.score - score_rows(shuffled), abs=1e-9)


def test_importances_on_rows_of_one_class():
    X, y = make_rare_table(3000, 0)
    model = create_forest("binary").fit(X, y)
    is_valid = y == "valid"
    assert model.permutation_importance(X[is_valid], y[is_valid]).scoring == "log_loss"
    with pytest.raises(DataError, match="roc_auc is undefined"):
        model.permutation_importance(X[is_valid], y[is_valid], scoring="roc_auc")


def test_report_importances_use_every_row_of_a_very_rare_class():
    model = create_forest("binary", n_estimators=30, max_depth=6).fit(*make_rare_table(30_000, 0, 0.001, signal=3))
    X_test, y_test = make_rare_table(100_000, 1, 0.001, signal=3)
    with model._open_source(X_test, y_test, None, model._create_runner()) as source:
        context = ExplanationContext(model.forest_, source, model._create_runner(), None)
        result = analysis.compute_report_analysis(context, None)
    assert result.importances.n_rows == pytest.approx(10_000, rel=0.02)
    assert result.importances.baseline_score == pytest.approx(result.scores.compute()["roc_auc"], abs=0.002)
    assert sorted(curve.column for curve in result.dependence_curves[:2]) == [0, 1]


def test_positive_class_parameter_does_not_change_the_trees():
    X, y = make_rare_table(500, 0, rare_fraction=0.2)
    default = create_forest("binary").fit(X, y)
    explicit = create_forest("binary", positive_class="valid").fit(X, y)
    assert default.forest_.fingerprint() == explicit.forest_.fingerprint()
    assert (default.positive_class_, pickle.loads(pickle.dumps(explicit)).positive_class_) == ("fraud", "valid")
    assert default.permutation_importance(X, y, positive_class="valid").positive_class == "valid"
    for label, labels, message in (
        ("x", y, "must be one of"),
        ([1], y, "a class label"),
        (1, np.arange(500) % 3, "two"),
    ):
        with pytest.raises(ParameterError, match=message):
            create_forest("binary", positive_class=label).fit(X, labels)


def test_evolved_tree_finds_a_separable_rare_class_and_ignores_a_random_one():
    rng = np.random.default_rng(0)
    X = pd.DataFrame(rng.integers(250, size=(5000, 3)), columns=["a", "b", "c"])
    model = EvolvedTreeClassifier(n_generations=20, random_state=0)
    assert model.fit(X, X.a == 249).score(X, X.a == 249) == 1
    assert model.fit(X, rng.random(5000) < 0.004).get_n_leaves() == 1
    assert model.set_params(alpha=0.005).fit(X, X.a == 249).get_n_leaves() == 1
