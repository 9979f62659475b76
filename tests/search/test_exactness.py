"""A candidate in a search has the trees and the score of a separate fit with the same parameters."""

import numpy as np
import pytest
import scipy.sparse
from sklearn import metrics
from sklearn.base import clone

from daskforest import DecisionTreeClassifier, ForestSearch, ingest, load
from daskforest.model import storage, stored_ensemble
from daskforest.model.trees import join_fragments
from daskforest.model.truncation import iter_truncated_fragments
from tests.tables import TARGETS, assert_same_trees, create_booster, create_forest, list_trees, make_mixed_table


def make_table(n_rows, **parameters):
    features, targets = make_mixed_table(n_rows, **parameters)
    return features, targets | {"multi_target": np.column_stack([targets["regression"], targets["multiclass"]])}


X, Y = make_table(900)
X_VAL, Y_VAL = make_table(400, seed=1)
GRID = {"n_estimators": [3, 9], "max_depth": [2, 5, None], "max_bins": [6, 48], "max_features": [1, 1.0]}


def create_model(target, learner="forest", **parameters):
    return create_forest("regression" if target == "multi_target" else target, learner, **parameters)


def fit_candidates_separately(search, *training_data):
    return [clone(search.estimator).set_params(**params).fit(*training_data) for params in search.cv_results_["params"]]


def compute_reference_score(scoring, model, y, weights):
    """Return scikit-learn's score of `model` on X_VAL, with a loss negated."""
    if scoring == "accuracy":
        return metrics.accuracy_score(y, model.predict(X_VAL), sample_weight=weights)
    if scoring == "rmse":
        return -metrics.root_mean_squared_error(y, model.predict(X_VAL), sample_weight=weights)
    if scoring == "r2":
        return metrics.r2_score(y, model.predict(X_VAL), sample_weight=weights)
    probabilities = model.predict_proba(X_VAL)
    if scoring == "neg_log_loss":
        return -metrics.log_loss(y, probabilities, sample_weight=weights)
    if len(model.classes_) == 2:
        return metrics.roc_auc_score(y, probabilities[:, 1], sample_weight=weights)
    return metrics.roc_auc_score(y, probabilities, sample_weight=weights, multi_class="ovr")


@pytest.mark.parametrize("learner", ["forest", "extra", "rotation"])
def test_every_candidate_has_exactly_the_score_of_a_separate_fit_on_the_store(learner, tmp_path):
    store = ingest(X, Y["multiclass"], store=tmp_path / "store", max_bins=48)
    y_val = Y_VAL["multiclass"]
    search = ForestSearch(create_model("multiclass", learner), GRID, prune=False).fit(store, X_val=X_VAL, y_val=y_val)
    models = fit_candidates_separately(search, store)
    assert search.cv_results_["mean_test_score"].tolist() == [model.score(X_VAL, y_val) for model in models]
    assert len(set(search.cv_results_["mean_test_score"])) > 12
    assert search.n_trees_grown_ == 2 * 2 * 9  # the deepest and largest forest for each max_bins and max_features
    best_model = clone(search.estimator).set_params(**search.best_params_).fit(store)
    assert search.best_estimator_.forest_.fingerprint() == best_model.forest_.fingerprint()


@pytest.mark.parametrize(
    ("target", "scoring"),
    [
        ("multiclass", "accuracy"),
        ("multiclass", "neg_log_loss"),
        ("binary", "roc_auc"),
        ("multiclass", "roc_auc"),
        ("multi_target", "rmse"),
        ("regression", "r2"),
        ("multi_target", "r2"),
    ],
)
def test_scores_match_scikit_learn_and_do_not_depend_on_pruning(target, scoring, tmp_path):
    store = ingest(X, Y[target], store=tmp_path / "store")
    y_val = Y_VAL[target]
    weights = np.random.default_rng(0).random(len(X_VAL))
    validation_data = {"X_val": X_VAL, "y_val": y_val, "sample_weight_val": weights}
    grid = {"n_estimators": [20], "max_depth": [3, 6], "max_bins": [16, None]}

    search = ForestSearch(create_model(target), grid, scoring=scoring, prune=False).fit(store, **validation_data)

    models = fit_candidates_separately(search, store)
    expected = [compute_reference_score(scoring, model, y_val, weights) for model in models]
    tolerance = 1e-4 if scoring == "roc_auc" else 1e-12  # for roc_auc, probabilities are rounded to about 1e-6
    assert search.cv_results_["mean_test_score"] == pytest.approx(expected, rel=tolerance)
    assert search.score(X_VAL, y_val, weights) == pytest.approx(search.best_score_, rel=1e-6)
    assert clone(search).set_params(prune=True).fit(store, **validation_data).best_score_ == search.best_score_
    for params, score in zip(search.cv_results_["params"], search.cv_results_["mean_test_score"], strict=True):
        single_search = ForestSearch(create_model(target, **params), {}, scoring=scoring)
        assert single_search.fit(store, **validation_data).best_score_ == score


@pytest.mark.parametrize("parameters", [{}, {"class_weight": "balanced"}, {"learner": "rotation"}], ids=str)
def test_out_of_bag_scores_equal_oob_score(parameters, tmp_path):
    store = ingest(X, Y["multiclass"], store=tmp_path / "store", max_bins=48)
    estimator = create_model("multiclass", oob_score=True, max_features=3, **parameters)
    grid = {"n_estimators": [3, 40], "max_depth": [3, None], "max_bins": [6, 48]}
    search = ForestSearch(estimator, grid, validation="oob", prune=False).fit(store)
    expected = [model.oob_score_ for model in fit_candidates_separately(search, store)]
    assert search.cv_results_["mean_test_score"].tolist() == expected
    assert search.best_estimator_.oob_score_ == search.best_score_
    assert ForestSearch(estimator, grid, validation="oob").fit(store).best_score_ == search.best_score_


@pytest.mark.parametrize("is_weighted", [False, True])
def test_holdout_equals_a_weight_of_zero_and_the_refit_uses_every_row(is_weighted):
    # Each column has few distinct values, so the bin edges do not depend on the weights.
    features = X.drop(columns=["smooth", "with_missing"]).assign(smooth=X.smooth.round())
    y = Y["multiclass"]
    sample_weight = np.random.default_rng(0).integers(3, size=len(y)) if is_weighted else None
    search = ForestSearch(create_model("multiclass"), {"max_depth": [2, 6], "class_weight": [None, "balanced"]})
    is_held_out = search.fit(features, y, sample_weight).held_out(y, sample_weight)

    weights = np.ones(len(y)) if sample_weight is None else sample_weight
    for params, score in zip(search.cv_results_["params"], search.cv_results_["mean_test_score"], strict=True):
        model = create_model("multiclass", max_samples=int((~is_held_out).sum()), **params)
        model.fit(features, y, weights * ~is_held_out)
        assert model.score(features[is_held_out], y[is_held_out], weights[is_held_out]) == score
    expected = create_model("multiclass", **search.best_params_).fit(features, y, sample_weight)
    assert_same_trees(search.best_estimator_, expected)


@pytest.mark.parametrize("is_reversed", [False, True])  # so that the best candidate's table is binned first or last
def test_parameters_that_share_no_trees_match_separate_fits(is_reversed):
    grids = [
        {"criterion": ["gini", "entropy"], "min_samples_leaf": [1, 9], "max_depth": [3, 7]},
        {"max_leaf_nodes": [4, 30], "max_depth": [3, None]},
        {"ccp_alpha": [0.01], "max_depth": [2, 4], "n_estimators": [2, 5]},
        {"bootstrap": [True, False], "random_state": [1, 2]},
        {"binning": ["random", "quantile"], "categorical_features": [None, ["count"]]},
    ]
    search = ForestSearch(create_model("binary"), grids[::-1] if is_reversed else grids)
    search.fit(X, Y["binary"], X_val=X_VAL, y_val=Y_VAL["binary"])
    models = fit_candidates_separately(search, X, Y["binary"])
    assert search.cv_results_["mean_test_score"].tolist() == [model.score(X_VAL, Y_VAL["binary"]) for model in models]
    assert_same_trees(search.best_estimator_, models[search.best_index_])


def test_additive_model_is_refitted_on_a_table_that_was_not_binned_last():
    grids = [{"binning": ["quantile"], "max_iter": [8]}, {"binning": ["random"], "max_iter": [1]}]
    search = ForestSearch(create_booster("regression"), grids).fit(X, Y["regression"])
    assert search.best_index_ == 0
    expected = create_booster("regression", **search.best_params_).fit(X, Y["regression"])
    assert search.best_estimator_.forest_.fingerprint() == expected.forest_.fingerprint()


@pytest.mark.parametrize(
    ("estimator", "grid"),
    [
        (DecisionTreeClassifier(random_state=0), {"max_depth": [1, 3, None], "splitter": ["best", "random"]}),
        (
            create_model("binary", "rotation"),
            {"n_rotations": [1, 2, None], "n_estimators": [2, 5], "max_depth": [2, 4]},
        ),
    ],
)
def test_single_trees_and_shared_rotations_match_separate_fits(estimator, grid, tmp_path):
    store = ingest(X, Y["binary"], store=tmp_path / "store")
    search = ForestSearch(estimator, grid).fit(store, X_val=X_VAL, y_val=Y_VAL["binary"])
    expected = [model.score(X_VAL, Y_VAL["binary"]) for model in fit_candidates_separately(search, store)]
    assert search.cv_results_["mean_test_score"].tolist() == expected


def test_sparse_and_dense_tables_have_the_same_scores():
    values = np.nan_to_num(X.select_dtypes("number").to_numpy()) * X[["flag"]].to_numpy(float)
    dense_search = ForestSearch(create_model("regression"), GRID).fit(values, Y["regression"])
    sparse_search = ForestSearch(create_model("regression"), GRID).fit(scipy.sparse.csr_array(values), Y["regression"])
    np.testing.assert_array_equal(
        sparse_search.cv_results_["last_test_score"], dense_search.cv_results_["last_test_score"]
    )


@pytest.mark.parametrize("target", [*TARGETS, "multi_target"])
@pytest.mark.parametrize("is_streamed", [False, True])
def test_truncated_tree_equals_the_tree_grown_to_that_depth(target, is_streamed, tmp_path, monkeypatch):
    monkeypatch.setattr(storage, "MAX_LOADED_BUDGET_FRACTION", 0 if is_streamed else 1)
    monkeypatch.setattr(stored_ensemble, "MAX_FRAGMENT_BYTES", 500)
    estimator = create_model(target, n_estimators=1, min_samples_leaf=2)
    clone(estimator).fit(X, Y[target]).save(tmp_path / "model")
    deep_ensemble = load(tmp_path / "model").forest_
    for depth in (1, 3, 6, 100):
        [expected_tree] = list_trees(clone(estimator).set_params(max_depth=depth).fit(X, Y[target]))
        truncated_tree = join_fragments(iter_truncated_fragments(deep_ensemble, 0, depth))
        for actual, expected in zip(truncated_tree, expected_tree, strict=True):
            np.testing.assert_array_equal(actual, expected)
