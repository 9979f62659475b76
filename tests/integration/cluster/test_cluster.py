"""Training, ingestion and prediction on a real cluster of two worker processes."""

import numpy as np
import pandas as pd
import psutil
import pytest
from distributed import get_task_stream

from daskforest import ResourceError, ingest, load
from daskforest.runtime import cluster
from daskforest.runtime.runner import attach_cluster, create_local_runner
from tests.tables import TARGETS, assert_same_trees, create_forest, list_task_names, make_mixed_table

X, Y = make_mixed_table()

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("target", TARGETS)
def test_an_active_client_grows_the_same_trees_on_both_workers(target, client):
    expected = create_forest(target, n_estimators=8).fit(X, Y[target])
    with client.as_current(), get_task_stream(client) as task_stream:
        model = create_forest(target, n_estimators=8).fit(X, Y[target])
    assert_same_trees(expected, model)
    assert len({event["worker"] for event in task_stream.data if event["key"].startswith("grow_trees")}) == 2


def test_workers_ingest_files(client, tmp_path):
    frame = X.assign(y=Y["binary"])
    for index in range(3):
        frame[500 * index : 500 * (index + 1)].to_csv(tmp_path / f"{index}.csv", index=False)
    with client.as_current(), get_task_stream(client) as task_stream:
        store = ingest(f"{tmp_path}/*.csv", target="y", store=tmp_path / "store")
        model = create_forest("binary").fit(store)
    assert_same_trees(model, create_forest("binary").fit(X, Y["binary"]))
    assert {"stage", "profile_row_range", "bin_row_range"} <= list_task_names(task_stream)


def test_predicting_rows_in_memory_submits_no_task(client):
    model = create_forest("binary", n_estimators=50).fit(X, Y["binary"])
    with client.as_current(), get_task_stream(client) as task_stream:
        model.predict(X)
    assert task_stream.data == []


def test_a_fit_inside_a_task_does_not_wait_for_other_tasks(client):
    futures = client.map(lambda model: model.fit(X, Y["binary"]), [create_forest("binary")] * 2, pure=False)
    assert_same_trees(futures[0].result(timeout=200), futures[1].result(timeout=200))


@pytest.mark.parametrize("option", ["--workers", "--scheduler"])
def test_the_command_line_uses_a_cluster(option, client, run):
    cluster_options = [option, 2 if option == "--workers" else client.scheduler.address]
    X.assign(y=Y["regression"]).to_parquet("table.parquet", row_group_size=400)
    expected = create_forest("regression", n_estimators=40).fit(X, Y["regression"])

    status, _, log = run("train", "table.parquet", "--target", "y", "--model", "model", "--trees", 40, *cluster_options)
    assert status == 0, log
    assert "on 2 worker(s)" in log
    assert_same_trees(expected, load("model"))

    status, _, log = run("predict", "model", "table.parquet", "--output", "predictions.parquet", *cluster_options)
    assert status == 0, log
    np.testing.assert_array_equal(pd.read_parquet("predictions.parquet").prediction, expected.predict(X))


@pytest.mark.usefixtures("client")
def test_a_local_cluster_listens_on_loopback_only():
    processes = [psutil.Process(), *psutil.Process().children(recursive=True)]
    connections = [connection for process in processes for connection in process.net_connections()]
    assert {connection.laddr.ip for connection in connections if connection.status == "LISTEN"} == {"127.0.0.1"}


def test_workers_with_another_version_are_rejected(client, monkeypatch):
    monkeypatch.setattr(cluster, "VERSION", "99")
    with client.as_current(), pytest.raises(ResourceError, match=r"runs daskforest .*, but this is 99"):
        create_forest("binary").fit(X, Y["binary"])


def test_the_error_names_the_path_that_workers_cannot_access(client, tmp_path):
    runner = attach_cluster(create_local_runner(1, None), client)
    with pytest.raises(ResourceError, match=r"cannot access .*missing.*--work-dir"):
        runner.require_accessible_paths(tmp_path, tmp_path / "missing")
