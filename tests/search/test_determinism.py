"""A search gives the same result in memory, out of core, on a cluster and after an interruption."""

import logging
from functools import cache

import numpy as np
import pytest
from distributed import get_task_stream

from daskforest import ForestSearch, load
from daskforest.engine import checkpoint
from daskforest.engine.model_sink import CheckpointSink
from daskforest.learners.forest import tree_batch
from daskforest.model import stored_ensemble
from daskforest.search import evaluation, tuning
from daskforest.search.round_scheduler import RoundScheduler
from tests.tables import create_forest, list_task_names, make_mixed_table

X, Y = make_mixed_table(900)
X_VAL, Y_VAL = make_mixed_table(500, seed=1)
GRID = {"n_estimators": [12], "max_depth": [1, 5], "max_bins": [8, 64], "min_samples_leaf": [1, 30]}
CASES = {  # the target, the learner and the parameters of the search
    "holdout": ("multiclass", "forest", {"scoring": "log_loss"}),
    "validation_data": ("binary", "forest", {"scoring": "roc_auc"}),
    "oob": ("regression", "forest", {"validation": "oob"}),
    "rotation": ("regression", "rotation", {"scoring": "rmse"}),
}
GROWTH_TASK_NAMES = {"grow_trees", "grow_rotated_trees", "select_buckets"}


def fit_search(case, save_to=None, **estimator_parameters):
    target, learner, search_parameters = CASES[case]
    validation_data = {"X_val": X_VAL, "y_val": Y_VAL[target]} if case == "validation_data" else {}
    search = ForestSearch(create_forest(target, learner, **estimator_parameters), GRID, **search_parameters)
    return search.fit(X, Y[target], save_to=save_to, **validation_data)


get_reference_search = cache(fit_search)


def assert_same_search(expected, actual):
    for name in ("last_test_score", "mean_test_score", "dropped_at", "drop_reason"):
        np.testing.assert_array_equal(actual.cv_results_[name], expected.cv_results_[name], name)
    assert actual.best_estimator_.forest_.fingerprint() == expected.best_estimator_.forest_.fingerprint()


def raise_interrupt(*_):
    raise KeyboardInterrupt


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("is_out_of_core", [False, True])
def test_result_is_the_same_with_other_threads_and_batches(case, is_out_of_core, request, monkeypatch):
    expected = get_reference_search(case)
    monkeypatch.setattr(evaluation, "_MAX_BATCH_ROWS", 70)
    if is_out_of_core:
        request.getfixturevalue("force_level_passes")
    assert_same_search(expected, fit_search(case, n_jobs=2 if is_out_of_core else 1))


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("has_shared_disk", [True, False])
def test_result_is_the_same_on_a_cluster(case, has_shared_disk, client, request, monkeypatch):
    expected = get_reference_search(case)
    monkeypatch.setattr(evaluation, "_MAX_BATCH_ROWS", 70)
    if not has_shared_disk:
        if case == "holdout":
            request.getfixturevalue("force_level_passes")
        request.getfixturevalue("private_temp_directory")
    with client.as_current(), get_task_stream(client) as stream:
        assert_same_search(expected, fit_search(case, n_jobs=2))
    assert GROWTH_TASK_NAMES & list_task_names(stream)


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("is_out_of_core", [False, True])
def test_client_that_is_not_current_grows_no_trees(case, is_out_of_core, client, request):
    if is_out_of_core:
        request.getfixturevalue("force_level_passes")
    with get_task_stream(client) as stream:
        fit_search(case, n_jobs=2 if is_out_of_core else 1)
    assert not GROWTH_TASK_NAMES & list_task_names(stream)


@pytest.mark.usefixtures("force_level_passes")
def test_families_share_level_passes(monkeypatch):
    variants_by_pass = []
    run_level_pass = tree_batch.run_level_pass

    def record_variants(scan, routing_tables, requests, *args):
        variants_by_pass.append({request.variant_index for request in requests})
        return run_level_pass(scan, routing_tables, requests, *args)

    monkeypatch.setattr(tree_batch, "run_level_pass", record_variants)
    fit_search("holdout")
    assert variants_by_pass[0] == {0, 1}


@pytest.mark.parametrize("case", ["validation_data", "rotation"])
def test_trees_beyond_the_memory_budget_are_scored_from_the_work_directory(case, monkeypatch, tmp_path, caplog):
    expected = get_reference_search(case)
    monkeypatch.setattr(tuning, "_TREE_BUDGET_FRACTION", 0)
    monkeypatch.setattr(stored_ensemble, "MAX_FRAGMENT_BYTES", 700)
    with caplog.at_level(logging.INFO):
        assert_same_search(expected, fit_search(case, work_dir=tmp_path))
    assert "The model exceeds the memory limit" in caplog.text
    assert list(tmp_path.iterdir()) == []


def test_search_over_seeds_that_is_interrupted_in_the_refit_grows_no_candidate_again(monkeypatch, tmp_path):
    monkeypatch.setattr(checkpoint, "MIN_CHECKPOINT_SECONDS", 0)
    search = ForestSearch(create_forest("binary", random_state=None, work_dir=tmp_path), {"random_state": [1, 2]})
    with monkeypatch.context() as patch:
        patch.setattr(CheckpointSink, "add_tree", raise_interrupt)
        with pytest.raises(KeyboardInterrupt):
            search.fit(X, Y["binary"], save_to=tmp_path / "model")
    assert search.fit(X, Y["binary"], save_to=tmp_path / "model").n_trees_grown_ == 0


@pytest.mark.parametrize("is_damaged", [False, True])
def test_interrupted_search_resumes_with_its_seed_and_trees(is_damaged, monkeypatch, tmp_path):
    monkeypatch.setattr(checkpoint, "MIN_CHECKPOINT_SECONDS", 0)
    parameters = {"save_to": tmp_path / "model", "work_dir": tmp_path / "work", "random_state": None}
    with monkeypatch.context() as patch:
        patch.setattr(RoundScheduler, "_prune_groups", raise_interrupt)
        with pytest.raises(KeyboardInterrupt):
            fit_search("holdout", **parameters)
    if is_damaged:
        next((tmp_path / "work").rglob("splits/c/0/0")).write_bytes(b"invalid")

    resumed = fit_search("holdout", **parameters)

    uninterrupted = fit_search("holdout", random_state=resumed.seed_)
    assert_same_search(uninterrupted, resumed)
    assert resumed.n_trees_grown_ == uninterrupted.n_trees_grown_ - (16 if is_damaged else 32)
    assert load(tmp_path / "model").forest_.fingerprint() == uninterrupted.best_estimator_.forest_.fingerprint()
    assert sorted(path.name for path in tmp_path.iterdir()) == ["model", "work"]
    assert list((tmp_path / "work").iterdir()) == []
