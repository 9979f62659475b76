"""Training with the work directory, the checkpoint and the job file on an object store."""

import json
import signal
import subprocess
import sys
from collections import Counter
from dataclasses import replace

import dask
import numpy as np
import pandas as pd
import pytest
import scipy.sparse

from daskforest import ingest, load
from daskforest.engine.checkpoint import CHECKPOINT_SUFFIX
from daskforest.learners.forest.learner import RandomForestLearner
from daskforest.learners.forest.planner import plan_forest
from daskforest.runtime.cluster import start_local_cluster
from tests.integration.urls.server import DISCONNECT, SECRET, strip_scheme
from tests.tables import assert_same_trees, create_forest

# The command line, which saves a checkpoint after the first tree and then receives SIGKILL.
KILLED_PROGRAM = """
import os, signal
from daskforest.cli.main import main
from daskforest.engine import checkpoint
from daskforest.engine.model_sink import CheckpointSink

original_add_tree = CheckpointSink.add_tree

def add_tree_and_kill_process(self, fragments):
    original_add_tree(self, fragments)
    os.kill(os.getpid(), signal.SIGKILL)

checkpoint.MIN_CHECKPOINT_SECONDS = 0
CheckpointSink.add_tree = add_tree_and_kill_process
main()
"""

JOB_TEMPLATE = """
where: {work_dir: work}
steps:
  - ingest: {data: data/*.parquet, target: label, store: out/store.zarr}
  - train: {data: out/store.zarr, model: out/model.zarr, trees: 3, seed: 0}
  - evaluate: {model: out/model.zarr, data: %s}
  - predict: {model: out/model.zarr, data: data, output: out/scored.csv}
"""


@pytest.fixture(scope="module")
def s3_cluster(s3):
    """The Client of workers that start with the server's endpoint in their environment."""
    with start_local_cluster(2, 1) as client:
        yield client


def force_out_of_core(monkeypatch):
    """Make even a small table use a store, level passes and segments."""

    def plan_out_of_core(*arguments):
        return replace(
            plan_forest(*arguments),
            in_memory=False,
            storage_location="store",
            block_rows=200,
            local_rows=200,
            trees_per_batch=3,
            trees_per_routing_pass=3,
            slots_per_pass=5000,
            segment_bytes=20_000,
        )

    monkeypatch.setattr(RandomForestLearner, "plan_for_shape", staticmethod(plan_out_of_core))


@pytest.mark.parametrize("is_sparse", [False, True])
@pytest.mark.parametrize("executor", ["threads", pytest.param("cluster", marks=pytest.mark.slow)])
def test_an_out_of_core_fit_uses_a_remote_work_directory(
    is_sparse, executor, url, server, s3, features, table, monkeypatch, request
):
    X = scipy.sparse.random_array((600, 40), density=0.2, rng=0).tocsr() if is_sparse else features
    expected = create_forest("binary", max_depth=5).fit(X, table.label)
    force_out_of_core(monkeypatch)
    scheduler = request.getfixturevalue("s3_cluster") if executor == "cluster" else None
    with dask.config.set(scheduler=scheduler):
        model = create_forest("binary", max_depth=5, work_dir=url, n_jobs=2).fit(X, table.label)
    assert_same_trees(expected, model)
    segment_methods = {method for method, path in server.requests if path.endswith(".0")}
    assert segment_methods >= {"PUT", "GET"}
    request_counts = Counter(method for method, _ in server.requests)
    assert request_counts["LIST"] + request_counts["HEAD"] <= 15 < request_counts["PUT"]  # no lookup per chunk
    assert s3.find(url) == []


@pytest.mark.slow
def test_workers_ingest_train_and_predict_through_the_bucket(s3_cluster, url, s3, features, table, model, monkeypatch):
    for index, rows in enumerate((table[:300], table[300:])):
        s3.pipe_file(f"{url}/data/{index}.csv", rows.to_csv(index=False).encode())
    expected = model.predict_proba(features)
    force_out_of_core(monkeypatch)
    with dask.config.set(scheduler=s3_cluster):
        store = ingest(f"{url}/data", target="label", store=f"{url}/store.zarr", work_dir=f"{url}/work")
        fitted_model = create_forest("binary", work_dir=f"{url}/work").fit(store, save_to=f"{url}/model.zarr")
        np.testing.assert_array_equal(fitted_model.predict_proba(f"{url}/data"), expected)
    assert [path.rpartition("/")[2] for path in s3.ls(url)] == ["data", "model.zarr", "store.zarr"]


@pytest.mark.slow
def test_a_killed_run_resumes_from_a_remote_checkpoint(run, url, s3, saved_urls, model):
    model_url = f"{url}/model.zarr"
    command = ["train", saved_urls.table, "--target", "label", "--model", model_url, "--trees", "3", "--seed", "0"]
    command += ["--work-dir", f"{url}/work"]
    killed_process = subprocess.run([sys.executable, "-c", KILLED_PROGRAM, *command], capture_output=True, text=True)
    assert killed_process.returncode == -signal.SIGKILL, killed_process.stderr
    assert SECRET.encode() not in s3.cat_file(model_url + CHECKPOINT_SUFFIX)

    status, _, log = run(*command)
    assert status == 0, log
    assert "Resuming with the table" in log
    assert "Resuming after 1 finished" in log
    assert SECRET not in killed_process.stderr + log
    assert_same_trees(load(model_url), model)
    assert s3.ls(url) == [strip_scheme(model_url)]
    assert len(s3.ls(model_url)) == 2  # the manifest and one generation


@pytest.mark.slow
def test_a_job_skips_completed_steps(run, url, server, s3, saved_urls, table, model):
    def run_job(expected_status=0):
        """Return the status of each step."""
        status, _, log = run("run", f"{url}/job.yaml")
        assert status == expected_status, log
        return [step["status"] for step in json.loads(s3.cat_file(f"{url}/job.run.json"))["steps"]]

    s3.pipe_file(f"{url}/job.yaml", (JOB_TEMPLATE % saved_urls.table).encode())
    s3.pipe_file(f"{url}/data/rows.parquet", table.to_parquet())
    server.inject_fault(DISCONNECT, lambda request: request.method == "POST" and request.path.endswith("scored.csv"))
    assert run_job(expected_status=1) == ["done", "done", "done", "failed"]
    server.clear_fault()
    assert run_job() == ["skipped", "skipped", "skipped", "done"]
    assert run_job() == ["skipped"] * 4
    s3.pipe_file(f"{url}/out/scored.csv", b"altered")
    assert run_job() == ["skipped", "skipped", "skipped", "done"]
    assert_same_trees(load(f"{url}/out/model.zarr"), model)
    assert not s3.exists(f"{url}/work")


@pytest.mark.slow
def test_a_small_fit_makes_few_requests(run, url, server, s3, table):
    n_files = 10
    rows_per_file = len(table) // n_files
    wide_table = pd.concat([table, pd.DataFrame(np.eye(len(table), 50)).add_prefix("extra_")], axis=1)
    for start in range(0, len(table), rows_per_file):
        s3.pipe_file(f"{url}/data/{start}.parquet", wide_table[start : start + rows_per_file].to_parquet())
    server.requests.clear()
    status, _, log = run("train", f"{url}/data/*.parquet", "--target", "label", "--model", f"{url}/model", "--trees", 1)
    assert status == 0, log
    request_counts = Counter(request.method for request in server.requests if "/data/" in request.path)
    assert request_counts["LIST"] < n_files  # not one per file
    assert request_counts["GET"] < 6 * n_files  # not one per column
