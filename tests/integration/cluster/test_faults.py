"""The model does not change when worker processes are killed, join or leave."""

import logging
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import dask
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from distributed import get_task_stream

from daskforest import ForestSearch, ResourceError, ingest, load
from daskforest.estimators import prediction_mixin
from daskforest.ingestion import binning
from daskforest.learners.boosting import planner as boosting_planner
from daskforest.learners.evolution.learner import EvolutionLearner
from daskforest.learners.evolution.planner import plan_evolution
from daskforest.runtime import submission
from tests.processes import kill_workers_at, start_process_cluster, start_restarting_cluster
from tests.tables import assert_same_trees, create_booster, create_evolved_tree, create_forest, make_mixed_table

X, Y = make_mixed_table()
y = Y["regression"]

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def restarting_cluster():
    with start_restarting_cluster(2) as client:
        yield client


@pytest.fixture
def marker_directory(tmp_path_factory):
    return tmp_path_factory.mktemp("kills")


@pytest.fixture(scope="module")
def expected_forest():
    return create_forest("regression", n_estimators=12, oob_score=True).fit(X, y)


@pytest.mark.usefixtures("force_level_passes")
def test_a_worker_is_killed_in_each_phase_with_a_shared_disk(
    restarting_cluster, marker_directory, expected_forest, run
):
    for index in range(3):
        X.assign(y=y)[500 * index : 500 * (index + 1)].to_csv(f"{index}.csv", index=False)
    pd.concat([X] * 3).to_parquet("new.parquet", row_group_size=1000)
    task_names = ["stage", "profile_row_range", "bin_row_range"]
    task_names += ["build_partial_histograms", "select_splits", "write_segments", "grow_subtrees"]
    task_names += ["predict_out_of_bag", "predict_row_range"]
    cluster_options = ["--scheduler", restarting_cluster.scheduler.address]
    with kill_workers_at(restarting_cluster, marker_directory, *task_names):
        training_options = ["--target", "y", "--model", "model", "--trees", 12, "--oob"]
        status, scores, log = run("train", "*.csv", *training_options, *cluster_options)
        assert status == 0, log
        status, _, log = run("predict", "model", "new.parquet", "--output", "predictions.parquet", *cluster_options)
        assert status == 0, log
    assert_same_trees(expected_forest, load("model"))
    assert f"{expected_forest.oob_score_:.6g}" in scores
    predictions = pd.read_parquet("predictions.parquet").prediction
    np.testing.assert_array_equal(predictions, np.tile(expected_forest.predict(X), 3))


def test_a_worker_is_killed_during_boosting(restarting_cluster, marker_directory, tmp_path, monkeypatch):
    monkeypatch.setattr(boosting_planner, "MIN_DISTRIBUTED_VALUES", 0)
    for module in (binning, boosting_planner):
        monkeypatch.setattr(module, "compute_block_rows", lambda *_: 400)
    store = ingest(X, Y["multiclass"], store=tmp_path / "store")
    parameters = {"max_iter": 2, "max_leaf_nodes": 5, "subsample": 0.7, "early_stopping": True}
    expected = create_booster("multiclass", **parameters).fit(store)
    with kill_workers_at(restarting_cluster, marker_directory, "handle_remote_request", n_skipped_tasks=11):
        model = create_booster("multiclass", **parameters).fit(store)
    assert_same_trees(expected, model)
    assert model.validation_score_.tolist() == expected.validation_score_.tolist()


@pytest.mark.parametrize(("task_name", "in_memory"), [("create_offspring", True), ("handle_remote_request", False)])
def test_a_worker_is_killed_during_evolution(task_name, in_memory, restarting_cluster, marker_directory, monkeypatch):
    def plan_distributed_evolution(*arguments):
        plan = plan_evolution(*arguments)
        shard_plan = plan.shard_plan._replace(is_distributed=True)
        return replace(plan, shard_plan=shard_plan, in_memory=in_memory, storage_location="store", block_rows=400)

    expected = create_evolved_tree(n_generations=6).fit(X, Y["multiclass"])
    monkeypatch.setattr(EvolutionLearner, "plan_for_shape", staticmethod(plan_distributed_evolution))
    with kill_workers_at(restarting_cluster, marker_directory, task_name, n_skipped_tasks=3):
        model = create_evolved_tree(n_generations=6).fit(X, Y["multiclass"])
    assert model.rules(exact=True) == expected.rules(exact=True)


def test_a_worker_is_killed_during_a_search_over_rotations(restarting_cluster, marker_directory, tmp_path):
    def run_search():
        search = ForestSearch(create_forest("regression", "rotation", n_estimators=12), {"max_depth": [1, 5]})
        search.fit(store)
        return search.best_score_, search.best_estimator_.forest_.fingerprint()

    store = ingest(X, y, store=tmp_path / "store")
    expected = run_search()
    task_names = ["count_holdout_rows", "draw_rotation_group", "grow_rotated_trees", "score_blocks"]
    with kill_workers_at(restarting_cluster, marker_directory, *task_names):
        assert run_search() == expected


@pytest.mark.usefixtures("force_level_passes", "private_temp_directory")
@pytest.mark.parametrize(
    ("features", "task_names"),
    [
        (X, ["build_partial_histograms", "build_segments", "grow_subtrees"]),
        (dd.from_pandas(X, npartitions=4), ["profile_row_range", "build_partition", "select_buckets"]),
    ],
    ids=["frame", "dask frame"],
)
def test_a_worker_is_killed_while_it_holds_the_only_copy_of_some_blocks(
    features, task_names, restarting_cluster, marker_directory, expected_forest
):
    with kill_workers_at(restarting_cluster, marker_directory, *task_names):
        model = create_forest("regression", n_estimators=12).fit(features, y)
    assert_same_trees(expected_forest, model)


def test_a_worker_is_killed_while_it_grows_whole_trees_from_scattered_rows(
    restarting_cluster, marker_directory, expected_forest
):
    with kill_workers_at(restarting_cluster, marker_directory, "grow_trees"):
        model = create_forest("regression", n_estimators=12).fit(X, y)
    assert_same_trees(expected_forest, model)


@pytest.mark.usefixtures("force_level_passes")
def test_the_cluster_scales_from_zero_to_three_to_one_worker(expected_forest, tmp_path, monkeypatch, caplog):
    store = ingest(X, y, store=tmp_path / "store")

    def fit_forest():
        with client.as_current():
            return create_forest("regression", n_estimators=12, verbose=1).fit(store)

    class ScaleUpHandler(logging.Handler):
        """Starts workers when the coordinator warns that it has none."""

        def emit(self, record):
            client.cluster.scale(3)

    def scale_down_at_shuffle(stage_name, completed_units, _total_units):
        if "sorting rows" in stage_name and completed_units == 0:
            client.cluster.scale(1)
        elif "level 1" in stage_name:
            client.wait_for_workers(3, timeout=60)

    monkeypatch.setattr(submission.logger, "handlers", [ScaleUpHandler(logging.WARNING)])
    monkeypatch.setattr(prediction_mixin, "_write_progress", scale_down_at_shuffle)
    with start_process_cluster(0) as client, get_task_stream(client) as task_stream, ThreadPoolExecutor(1) as pool:
        assert_same_trees(expected_forest, pool.submit(fit_forest).result(timeout=200))
        assert len(client.nthreads()) == 1
    assert "The cluster has no workers; waiting up to 300 s" in caplog.text
    assert len({event["worker"] for event in task_stream.data}) == 3


def test_an_adaptive_cluster_starts_from_zero_workers(expected_forest):
    with start_process_cluster(0) as client, client.as_current():
        client.cluster.adapt(minimum=0, maximum=2, interval="100ms", wait_count=10)
        model = create_forest("regression", n_estimators=12).fit(X, y)
    assert_same_trees(expected_forest, model)


def test_a_cluster_without_workers_logs_a_warning_and_times_out(caplog):
    with (
        start_process_cluster(0) as client,
        client.as_current(),
        dask.config.set({"daskforest.worker-wait": 1}),
        pytest.raises(ResourceError, match="no worker joined the cluster within 1 s"),
    ):
        create_forest("regression").fit(X, y)
    assert "waiting up to 1 s" in caplog.text
