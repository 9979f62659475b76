"""Which candidates a search prunes, and which it must keep."""

from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from daskforest import ForestSearch
from daskforest.search import pruning
from tests.tables import create_forest, make_noisy_table


def count_reasons(search):
    """Count the candidates by `drop_reason`, which is empty for those that were not pruned."""
    return Counter(search.cv_results_["drop_reason"])


def test_trailing_candidates_are_pruned_early_and_the_best_is_kept():
    X, y = make_noisy_table(6000)
    grid = {"n_estimators": [40], "max_depth": [1, 2, 9], "max_features": [1, 6]}
    pruned = ForestSearch(create_forest("regression"), grid).fit(X, y)
    unpruned = ForestSearch(create_forest("regression"), grid, prune=False).fit(X, y)
    assert (pruned.best_params_, pruned.best_score_) == (unpruned.best_params_, unpruned.best_score_)
    assert pruned.n_trees_grown_ < unpruned.n_trees_grown_ == 80
    assert count_reasons(unpruned) == {"": 6}
    results = pruned.cv_results_
    assert results["drop_reason"][:4].tolist() == [pruning.REASON_TRAILS_BEST] * 4
    assert results["dropped_at"][:4].tolist() == [8] * 4
    assert np.isnan(results["mean_test_score"][:4]).all()
    assert (results["last_test_score"][:4] < pruned.best_score_).all()
    assert results["rank_test_score"][pruned.best_index_] == 1
    assert len(set(results["rank_test_score"][:4])) == 1


def test_family_that_trails_only_at_small_depths_can_be_the_best():
    """Two bins find the weak feature in one split. Fine bins need depth, but then fit the checkerboard pattern."""
    rng = np.random.default_rng(2)
    X = rng.random((8000, 3))
    y = (np.floor(4 * X[:, :2]).sum(axis=1) % 2).astype(int)
    X[:, 2] = np.where(rng.random(len(y)) < 0.62, y, 1 - y)
    families = [{"max_features": [1], "max_bins": [64]}, {"max_features": [3], "max_bins": [2]}]
    model = create_forest("binary", n_estimators=24)
    grid = [family | {"max_depth": [1, 2, 20]} for family in families]
    unpruned = ForestSearch(model, grid, scoring="log_loss", prune=False).fit(X, y)
    fine_scores, coarse_scores = unpruned.cv_results_["mean_test_score"].reshape(2, 3)
    assert fine_scores[0] < coarse_scores[0] - 0.01
    assert np.ptp([fine_scores[1], *coarse_scores[:2]]) < 0.002  # depth 2 shows no gain
    search = ForestSearch(model, grid, scoring="log_loss").fit(X, y)
    assert search.best_params_ == unpruned.best_params_ == {"max_depth": 20, "max_features": 1, "max_bins": 64}


@pytest.mark.parametrize(("scoring", "validation"), [("accuracy", 0.2), ("roc_auc", 0.2), ("r2", 0.2), ("r2", "oob")])
def test_candidates_that_differ_only_in_the_seed_are_kept(scoring, validation):
    X, y = make_noisy_table(500)
    if scoring != "r2":
        y = y > 0
    model = create_forest("regression" if scoring == "r2" else "binary", n_estimators=40, max_depth=4)
    grid = {"random_state": range(12)}
    search = ForestSearch(model, grid, scoring=scoring, validation=validation).fit(X, y)
    assert np.ptp(search.cv_results_["last_test_score"]) > 5 * search.tolerance
    assert count_reasons(search)[pruning.REASON_TRAILS_BEST] <= 1


@pytest.mark.slow
def test_deep_trees_that_trail_only_at_small_sizes_are_kept():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(6000, 6))
    y = np.sin(2 * X).sum(axis=1) + rng.normal(size=len(X))
    grid = {"n_estimators": [8, 150], "min_samples_leaf": [1, 4]}
    model = create_forest("regression", max_features=1)
    unpruned = ForestSearch(model, grid, prune=False).fit(X, y)
    assert unpruned.cv_results_["mean_test_score"][0] < unpruned.cv_results_["mean_test_score"][2] - 0.01
    pruned = ForestSearch(model, grid).fit(X, y)
    assert pruned.best_params_ == unpruned.best_params_ == {"min_samples_leaf": 1, "n_estimators": 150}


def test_search_stops_when_depth_and_size_give_no_gain():
    X = np.random.default_rng(0).integers(4, size=(3000, 2))
    grid = {"n_estimators": [20, 500], "max_depth": [1, 6, 12, None]}
    search = ForestSearch(create_forest("binary", max_features=None), grid).fit(X, X.sum(axis=1) > 3)
    assert search.best_params_ == {"max_depth": 6, "n_estimators": 20}
    assert search.n_trees_grown_ == 20
    assert count_reasons(search) == {
        pruning.REASON_TRAILS_BEST: 2,
        "": 1,
        pruning.REASON_NO_GAIN_FROM_TREES: 1,
        pruning.REASON_NO_GAIN_FROM_DEPTH: 4,
    }


def test_large_tolerance_prunes_nothing_and_is_relative_for_rmse():
    X, y = make_noisy_table(3000)
    model = create_forest("regression", n_estimators=20)
    grid = {"max_depth": [8], "max_bins": [2, 64]}
    for scale in (1e-170, 1e160):
        search = ForestSearch(model, grid, scoring="rmse")
        assert count_reasons(search.fit(X, y * scale))[pruning.REASON_TRAILS_BEST] == 1
        assert count_reasons(search.set_params(tolerance=0.5).fit(X, y * scale)) == {"": 2}


@given(st.sets(st.integers(1, 5000), min_size=1, max_size=6))
def test_rounds_include_every_size_and_grow_by_a_bounded_factor(sizes):
    rounds = pruning.plan_rounds(sizes, 8)
    assert rounds == sorted({*rounds, *sizes})
    assert rounds[-1] == max(sizes)
    assert all(later <= 2.8 * max(earlier, 4) for earlier, later in zip([0, *rounds], rounds, strict=False))
    assert pruning.plan_rounds(sizes, None) == sorted(sizes)
