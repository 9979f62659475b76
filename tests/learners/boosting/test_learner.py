"""The models that boosting learns, compared with a reference implementation and with scikit-learn."""

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from sklearn import ensemble, metrics

from daskforest import DataError, GradientBoostingRegressor, ParameterError
from tests.reference.boosting import compute_fitted_scores
from tests.tables import (
    TARGETS,
    assert_same_trees,
    create_booster,
    list_trees,
    make_coarse_table,
    make_mixed_table,
    make_noisy_table,
)

X, Y = make_mixed_table()


def predict_scores(model, rows):
    return getattr(model, "decision_function", model.predict)(rows).reshape(len(rows), -1)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(
    ("parameters", "n_features", "is_weighted"),
    [
        ({"max_leaf_nodes": 9, "min_samples_leaf": 15}, 5, True),
        ({"max_leaf_nodes": None, "max_depth": 3, "l2_regularization": 4.0, "learning_rate": 0.7}, 35, True),
        ({"max_leaf_nodes": 2}, 3, False),
    ],
)
def test_scores_match_the_reference_implementation(target, parameters, n_features, is_weighted):
    X_binned, features, y = make_coarse_table(target, n_features=n_features)
    weights = np.random.default_rng(1).integers(1, 40, len(y)) / 8 if is_weighted else np.ones(len(y))
    model = create_booster(target, max_iter=3, **parameters).fit(features, y, weights)
    np.testing.assert_allclose(
        predict_scores(model, features), compute_fitted_scores(X_binned, y, weights, model.get_params()), atol=1e-4
    )


@pytest.mark.parametrize("target", TARGETS)
def test_predictions_match_scikit_learn(target):
    _, features, y = make_coarse_table(target, 3000)
    parameters = {"max_iter": 8, "max_leaf_nodes": 8, "min_samples_leaf": 40}
    model = create_booster(target, **parameters).fit(features, y)
    reference_model = getattr(ensemble, f"Hist{type(model).__name__}")(**parameters).fit(features, y)
    np.testing.assert_allclose(predict_scores(model, features), predict_scores(reference_model, features), atol=1e-4)


@pytest.mark.parametrize("category_count", [3, 31, 40])
def test_an_unseen_category_is_routed_like_a_missing_value(category_count):
    categories = np.random.default_rng(0).integers(category_count + 1, size=4000)
    names = np.array([None, *(f"city {index}" for index in range(category_count))], object)
    table = pd.DataFrame({"city": names[categories]})
    model = GradientBoostingRegressor(max_iter=30, random_state=0).fit(table, 10.0 * (categories == 0))
    missing, unseen, known = model.predict(pd.DataFrame({"city": [None, "elsewhere", "city 1"]}))
    assert unseen == missing
    assert missing > 9 > 1 > known


def test_absolute_error_predicts_the_median_and_ignores_an_outlier():
    rng = np.random.default_rng(0)
    groups, y = rng.integers(3, size=(2001, 1)), rng.exponential(size=2001)
    y += 10 * groups[:, 0]
    y[0] = 1e12
    model = GradientBoostingRegressor("absolute_error", max_iter=4, learning_rate=1.0).fit(groups, y)
    np.testing.assert_allclose(model.predict([[0], [1], [2]]), pd.Series(y).groupby(groups[:, 0]).median(), atol=0.01)


@pytest.mark.parametrize(("scale", "offset"), [(1, 1e9), (1e-150, 0), (1e150, 0)])
def test_the_units_of_the_target_do_not_matter(scale, offset):
    parameters = {"early_stopping": True, "n_iter_no_change": 2}
    expected = create_booster("regression", **parameters).fit(X, Y["regression"])
    rescaled = create_booster("regression", **parameters).fit(X, Y["regression"] * scale + offset)
    np.testing.assert_allclose((rescaled.predict(X) - offset) / scale, expected.predict(X), atol=1e-5)


def test_categories_are_split_by_sets_and_an_id_column_is_not_overfitted():
    rng = np.random.default_rng(0)
    shops, effects = rng.integers(60, size=6000), rng.integers(2, size=60)
    frame = pd.DataFrame({"shop": shops, "id": rng.integers(1000, size=6000)}).astype("category")
    y = effects[shops] + rng.normal(scale=0.3, size=6000)
    stump = GradientBoostingRegressor(max_iter=1, max_leaf_nodes=2, learning_rate=1.0).fit(frame, y)
    np.testing.assert_allclose(stump.predict(frame), effects[shops], atol=0.03)
    model = GradientBoostingRegressor(max_iter=60).fit(frame[:4000], y[:4000])
    assert metrics.root_mean_squared_error(effects[shops][4000:], model.predict(frame[4000:])) < 0.07


@pytest.mark.parametrize("category_counts", [(70, 5), (5, 300)])
def test_each_leaf_holds_the_rows_that_prediction_sends_to_it(category_counts):
    rng = np.random.default_rng(0)
    categories = rng.integers(category_counts, size=(5000, 2))
    y = sum(rng.normal(size=300)[column] for column in categories.T)
    frame = pd.DataFrame(categories).astype(str)
    model = create_booster("regression", max_leaf_nodes=100, min_samples_leaf=5).fit(frame, y)
    for tree, nodes in zip(list_trees(model), model.apply(frame).T, strict=True):
        assert np.unique(nodes, return_counts=True)[1].tolist() == tree.leaves[:, 0].tolist()


def test_sparse_and_dense_tables_give_the_same_model():
    rows = scipy.sparse.random_array((600, 30), density=0.2, format="csr", rng=0)
    y = rows[:, :5].sum(axis=1)
    expected = create_booster("regression", subsample=0.8).fit(rows.toarray(), y)
    assert_same_trees(expected, create_booster("regression", subsample=0.8).fit(rows, y))


def test_subsampling_draws_rows_and_features_by_the_seed():
    features, y = make_noisy_table(4000)
    model = create_booster("regression", subsample=0.25).fit(features, y)
    sizes = [tree.leaves[:, 0].sum() for tree in list_trees(model)]
    assert len(set(sizes)) > 1
    np.testing.assert_allclose(sizes, 1000, rtol=0.1)
    stumps = create_booster("regression", max_iter=30, max_leaf_nodes=2, learning_rate=1e-3)
    for max_features, expected_column_count in ((1.0, 1), (1, 6)):
        stumps.set_params(max_features=max_features).fit(features, features[:, 0])
        assert len(stumps.forest_.used_columns) == expected_column_count
    assert not np.array_equal(
        model.predict(features), model.set_params(random_state=1).fit(features, y).predict(features)
    )


@pytest.mark.parametrize("target", TARGETS)
def test_early_stopping_ends_when_the_holdout_loss_stops_improving(target):
    model = create_booster(target, max_iter=200, learning_rate=0.5, early_stopping=True, n_iter_no_change=3)
    scores = model.fit(X, Y[target]).validation_score_
    has_converged = [scores[end - 2 : end + 1].max() <= scores[end - 3] + model.tol for end in range(3, len(scores))]
    assert len(scores) == model.n_iter_ + 1 < 50
    assert has_converged == [False] * (len(has_converged) - 1) + [True]
    assert list_trees(model)[0].leaves[:, 0].sum() == pytest.approx(0.9 * len(X), abs=5)


@pytest.mark.parametrize("target", TARGETS)
def test_stages_and_recorded_losses_match_shorter_fits(target):
    y = Y[target]
    model = create_booster(target, early_stopping=True, validation_fraction=None)
    stages = list(getattr(model.fit(X, y), "staged_predict_proba", model.staged_predict)(X))
    shorter = create_booster(target, max_iter=2).fit(X, y)
    np.testing.assert_array_equal(stages[1], getattr(shorter, "predict_proba", shorter.predict)(X))
    if target == "regression":
        losses = [metrics.mean_squared_error(y, predictions) / 2 for predictions in stages]
    else:
        losses = [metrics.log_loss(y, probabilities) for probabilities in stages]
    np.testing.assert_allclose(-model.train_score_[1:], losses, rtol=1e-9)


def test_the_last_staged_scores_are_the_decision_function():
    model = create_booster("multiclass").fit(X, Y["multiclass"])
    np.testing.assert_array_equal(list(model.staged_decision_function(X))[-1], model.decision_function(X))


def test_class_weights_equal_sample_weights_and_zero_weight_rows_have_no_effect():
    _, features, y = make_coarse_table("binary")
    weighted = create_booster("binary").fit(features, y, 1 + 2 * y)
    by_class = create_booster("binary", class_weight={0: 1, 1: 3}).fit(features, y)
    padded = create_booster("binary").fit(np.vstack([features] * 2), np.append(y, 1 - y), np.append(1 + 2 * y, 0 * y))
    for model in (by_class, padded):
        np.testing.assert_allclose(model.predict_proba(features), weighted.predict_proba(features), atol=1e-6)


def test_an_outlier_of_high_weight_is_not_reported_as_divergence():
    features, y = make_noisy_table(20_000)
    y[0] = 1e6
    weights = np.append(2e4, np.ones(len(y) - 1))
    model = create_booster("regression", learning_rate=1.0, min_samples_leaf=1, early_stopping=False).fit(
        features, y, weights
    )
    assert model.predict(features[:1]).item() == pytest.approx(1e6, 0.01)


def test_a_warm_start_on_another_target_discards_the_loss_history():
    features, y = make_noisy_table(2000)
    model = create_booster("regression", max_iter=50, warm_start=True, early_stopping=True, n_iter_no_change=2)
    n_rounds = model.fit(features, y).n_iter_
    assert model.set_params(max_iter=n_rounds + 10).fit(features, y + 5 * features[:, 2]).n_iter_ == n_rounds + 10
    assert not model.set_params(early_stopping=False).fit(features, y).do_early_stopping_


def test_features_that_are_constant_in_a_node_are_not_sampled():
    flags = np.random.default_rng(0).integers(2, size=(2000, 4))
    model = create_booster("regression", max_features=1).fit(flags, flags @ [1, 2, 4, 8])
    assert [len(tree.leaves) for tree in list_trees(model)] == [16] * 4


def test_one_class_one_row_and_constant_columns():
    model = create_booster("binary", early_stopping=True).fit(X, ["a"] * len(X))
    assert (model.predict_proba(X[:1]).item(), model.decision_function(X[:1]).item()) == (1, 0)
    assert create_booster("regression").fit([[1.0]], [3.0]).predict([[2.0]]).tolist() == [3.0]
    np.testing.assert_allclose(
        create_booster("binary").fit(np.ones((4, 2)), [0, 1, 1, 1]).predict_proba([[0, 0]]), [[0.25, 0.75]]
    )


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("loss", "poisson"),
        ("learning_rate", 0),
        ("subsample", 1.5),
        ("max_iter", 0),
        ("scoring", "r2"),
        ("monotonic_cst", [1]),
        ("interaction_cst", "pairwise"),
    ],
)
def test_invalid_parameters_are_rejected_by_name(name, value):
    with pytest.raises(ParameterError, match=name):
        create_booster("regression", **{name: value}).fit(X, Y["regression"])


def test_several_targets_and_divergence_are_rejected():
    with pytest.raises(DataError, match="one target"):
        create_booster("regression").fit(X, np.column_stack([Y["regression"]] * 2))
    with pytest.raises(DataError, match="lower learning_rate"):
        create_booster("regression", learning_rate=10.0, max_iter=50).fit(X, Y["regression"])
