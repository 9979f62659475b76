"""Each test fails if Dask or distributed changes a private or undocumented behaviour that daskforest relies on."""

import asyncio
import os
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import dask
import dask.dataframe as dd
import pandas as pd
import pytest
from dask.callbacks import Callback
from distributed import Client

import daskforest
from daskforest.runtime import dask_internals
from daskforest.runtime.cluster import get_active_client
from daskforest.runtime.tasks import TASK_KEY_SUFFIX, build_delayed_graph, create_constant_task
from tests.runtime.clusters import (
    get_task_states,
    scale_cluster,
    start_in_process_cluster,
    submit_to_removed_worker,
    wait_until,
)

MEMORY_LIMIT_BYTES = 4 * 10**9


@pytest.fixture(scope="module")
def client():
    with start_in_process_cluster(1, threads_per_worker=3, memory_limit=MEMORY_LIMIT_BYTES) as client:
        yield client


def test_cpu_count_is_within_machine_count():
    assert isinstance(dask_internals.get_cpu_count(), int)
    assert 1 <= dask_internals.get_cpu_count() <= os.cpu_count()


def test_dataframe_meta_is_empty_and_computes_nothing():
    frame = pd.DataFrame({"a": [1, 2], "b": [0.5, 1.5]}, pd.to_datetime(["2020-01-01", "2020-01-02"]).rename("day"))
    collection = dd.from_pandas(frame, npartitions=2)
    with dask.config.set(scheduler=lambda *_, **__: pytest.fail("a partition was computed")):
        meta = dask_internals.get_dataframe_meta(collection)
    pd.testing.assert_frame_equal(meta, frame[:0])


def test_threaded_graph_reports_tasks_to_its_callback_only():
    graph = {"first": (int, "3"), "second": (abs, "first")}
    finished_keys = []
    global_keys = []
    with ThreadPoolExecutor(1) as pool, Callback(posttask=lambda key, *_: global_keys.append(key)):
        assert dask_internals.run_threaded_graph(graph, ["second"], pool, finished_keys.append) == [3]
    assert finished_keys == ["first", "second"]
    assert global_keys == []


@pytest.mark.parametrize("expected_keys", ["abcd", "dcba", "cadb"])
def test_threaded_graph_starts_ready_tasks_in_start_order(expected_keys):
    graph = {"root": (int,)} | dict.fromkeys("abcd", (abs, "root"))
    start_order = {key: index for index, key in enumerate(expected_keys)}
    finished_keys = []
    with ThreadPoolExecutor(1) as pool:
        dask_internals.run_threaded_graph(graph, list("abcd"), pool, finished_keys.append, start_order)
    assert finished_keys == ["root", *expected_keys]


def test_configured_client_follows_dask_configuration(client):
    assert dask_internals.get_configured_client() is None
    with dask.config.set(scheduler=client):
        assert dask_internals.get_configured_client() is client
    with client.as_current():
        assert dask_internals.get_configured_client() is client
        with dask.config.set(scheduler="threads"):
            assert dask_internals.get_configured_client() is None
    with Client(client.cluster) as default_client:
        assert dask_internals.get_configured_client() is default_client


def test_no_client_is_active_inside_task(client):
    with client.as_current():
        assert client.submit(lambda: get_active_client() is None).result()
        assert get_active_client() is client


def test_closed_client_is_not_connected(client):
    with Client(client.cluster, set_as_default=False) as other_client:
        assert dask_internals.is_client_connected(other_client)
    assert not dask_internals.is_client_connected(other_client)


def test_tls_settings_follow_dask_configuration(tmp_path):
    assert dask_internals.load_client_tls_settings() == (False, False)
    with dask.config.set({"distributed.comm.require-encryption": True}):
        assert dask_internals.load_client_tls_settings() == (False, True)
    missing_file = str(tmp_path / "missing.pem")
    config = {"distributed.comm.tls.ca-file": missing_file, "distributed.comm.tls.client.cert": missing_file}
    with dask.config.set(config), pytest.raises(FileNotFoundError):
        dask_internals.load_client_tls_settings()


def test_run_on_workers_times_out_and_omits_failures(client):
    async def sleep():
        await asyncio.sleep(2)

    assert dask_internals.run_on_workers_with_timeout(client, lambda: 5, 30) == dict.fromkeys(client.nthreads(), 5)
    assert dask_internals.run_on_workers_with_timeout(client, lambda: 1 / 0, 30) == {}
    with pytest.raises(TimeoutError):
        dask_internals.run_on_workers_with_timeout(client, sleep, 0.1)


def read_worker_limits(dask_worker):
    return dask_internals.get_worker_thread_count(dask_worker), dask_internals.get_worker_memory_limit(dask_worker)


def test_worker_reports_thread_count_and_memory_limit(client):
    assert list(client.run(read_worker_limits).values()) == [(3, MEMORY_LIMIT_BYTES)]
    with start_in_process_cluster(1) as unlimited_client:
        assert list(unlimited_client.run(read_worker_limits).values()) == [(1, None)]


def test_submitting_delayed_adds_no_task_without_key_suffix(client):
    """`find_stranded_keys` would miss a finalizing task that Dask added under a key of its choice."""
    (future,) = client.compute(build_delayed_graph([create_constant_task(1)]), optimize_graph=False)
    assert future.key.endswith(TASK_KEY_SUFFIX)


def test_scheduler_strands_task_whose_preferred_worker_is_gone():
    """If the task runs on the new worker, distributed has fixed the fault and `find_stranded_keys` can be removed."""
    with start_in_process_cluster(1) as client:
        (address,) = client.nthreads()
        scale_cluster(client, 0)
        futures = [submit_to_removed_worker(client, address, key) for key in ("root-matching", "root-other")]
        futures.append(client.submit(abs, futures[0], key="dependent"))
        futures.append(client.submit(int, key="strict-matching", workers=[address]))
        wait_until(lambda: len(get_task_states(client)) == len(futures))
        assert dask_internals.find_stranded_keys(client, "-matching") == set()  # no worker could run them

        scale_cluster(client, 1)
        assert client.submit(int, pure=False).result() == 0  # the new worker is running
        assert dask_internals.find_stranded_keys(client, "-matching") == {"root-matching", "dependent"}
        assert get_task_states(client)["root-matching"] == "no-worker"


def test_no_other_module_uses_dask_internals():
    pattern = re.compile(
        r"\._meta\b|\._expr\b|get_scheduler|run_on_scheduler|dask_scheduler|dask_worker\.|thread_state|callback_timeout"
        r"|dask\.(base|local|system|threaded)\b|distributed\.(scheduler|worker) import"
    )
    package = Path(daskforest.__file__).parent
    modules = [path for path in package.rglob("*.py") if pattern.search(path.read_text(encoding="utf-8"))]
    assert modules == [package / "runtime/dask_internals.py"]
