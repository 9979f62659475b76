"""How tasks and models are distributed over a cluster, and that training leaks no memory, files or tasks."""

import gc
import pickle
import time
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context

import dask.array as da
import numpy as np
import psutil
import pytest
from distributed import get_task_stream

from daskforest import ingest, load
from daskforest.runtime.cluster import start_local_cluster
from daskforest.runtime.memory import release_freed_memory
from tests.tables import assert_same_trees, create_forest, make_mixed_table, make_noisy_table

X, Y = make_mixed_table()

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def four_worker_client():
    with start_local_cluster(4, 1) as client:
        yield client


def count_workers_used(task_stream, task_name):
    return len({event["worker"] for event in task_stream.data if str(event["key"]).startswith(task_name)})


def test_single_partition_trains_requested_trees_on_every_worker(four_worker_client):
    features, y = make_noisy_table(20_000)
    with four_worker_client.as_current(), get_task_stream(four_worker_client) as task_stream:
        model = create_forest("regression", n_estimators=7).fit(da.from_array(features, -1), da.from_array(y, -1))
    assert len(model.estimators_) == 7
    assert count_workers_used(task_stream, "grow_trees") == 4
    assert_same_trees(model, create_forest("regression", n_estimators=7).fit(features, y))


def test_all_workers_train_one_tree_when_they_outnumber_trees(four_worker_client):
    features, y = make_noisy_table(300_000)
    with four_worker_client.as_current(), get_task_stream(four_worker_client) as task_stream:
        model = create_forest("regression", n_estimators=1, max_depth=12).fit(features, y)
    assert count_workers_used(task_stream, "build_partial_histograms") == 4
    assert count_workers_used(task_stream, "grow_subtrees") == 4
    assert_same_trees(model, create_forest("regression", n_estimators=1, max_depth=12).fit(features, y))


def test_four_concurrent_fits_use_one_cluster_and_one_work_dir(client, tmp_path, request):
    def fit_forest(seed, **execution_options):
        target = ["regression", "multiclass"][seed % 2]
        model = create_forest(target, random_state=seed, **execution_options)
        return model.fit(X[100 * seed :], Y[target][100 * seed :])

    expected_models = [fit_forest(seed) for seed in range(4)]
    request.getfixturevalue("force_level_passes")
    with client.as_current(), ThreadPoolExecutor(4) as pool:
        futures = [pool.submit(copy_context().run, fit_forest, seed, work_dir=tmp_path) for seed in range(4)]
        for expected, future in zip(expected_models, futures, strict=True):
            assert_same_trees(expected, future.result())
    assert list(tmp_path.iterdir()) == []


def count_bytes_sent_by_workers(client):
    return sum(client.run(lambda dask_worker: dask_worker.transfer_outgoing_bytes_total).values())


def measure_graph_bytes(collection):
    return len(pickle.dumps(dict(collection.dask)))


def test_100_mb_model_is_sent_to_each_worker_once_for_500_partitions(client):
    features, y = make_noisy_table(100_000)
    large_model = create_forest("regression", n_estimators=60, max_features=1).fit(features, y)
    small_model = create_forest("regression", n_estimators=1, max_features=1).fit(features, y)
    model_bytes = large_model.forest_.__sizeof__()
    assert model_bytes > 10**8

    rows = da.from_array(features[:5000], (10, -1))
    sent_bytes_before = count_bytes_sent_by_workers(client)
    with client.as_current():
        predictions = large_model.predict(rows)
        large_graph_bytes = measure_graph_bytes(predictions)
        small_graph_bytes = measure_graph_bytes(small_model.predict(rows))
        np.testing.assert_array_equal(predictions.compute(scheduler=client), large_model.predict(features[:5000]))
    assert large_graph_bytes == pytest.approx(small_graph_bytes, rel=0.01)
    sent_bytes = count_bytes_sent_by_workers(client) - sent_bytes_before
    assert round(sent_bytes / model_bytes) == 1  # from the first worker to the second


def test_model_is_usable_after_its_cluster_closes(tmp_path):
    with start_local_cluster(1, 1) as client, client.as_current():
        model = create_forest("multiclass").fit(X, Y["multiclass"])
    model.save(tmp_path / "model")
    expected = create_forest("multiclass").fit(X, Y["multiclass"]).predict_proba(X)
    for model_copy in (model, pickle.loads(pickle.dumps(model)), load(tmp_path / "model")):
        np.testing.assert_array_equal(model_copy.predict_proba(X), expected)


def measure_process_usage():
    """Return the resident bytes, the number of open files and the number of daskforest objects of this process."""
    gc.collect()
    release_freed_memory()
    process = psutil.Process()
    n_objects = sum(str(type(instance).__module__).startswith("daskforest") for instance in gc.get_objects())
    return process.memory_info().rss, len(process.open_files()), n_objects


def measure_idle_cluster_usage(client):
    """Wait until the scheduler has no tasks. Return a row per measurement, and a column per process, this one first."""
    for _ in range(100):
        gc.collect()  # a wait that times out inside Dask leaves its frames, and their futures, in a reference cycle
        keys = client.run_on_scheduler(lambda dask_scheduler: list(dask_scheduler.tasks))
        if not keys:
            break
        time.sleep(0.05)
    assert keys == []
    return np.array([measure_process_usage(), *client.run(measure_process_usage).values()]).T


def test_fifty_fit_and_predict_cycles_leak_nothing(tmp_path):
    features, y = make_noisy_table(60_000, 30)
    store = ingest(X, Y["binary"], store=tmp_path / "store")
    work_dir = tmp_path / "work"
    rows = da.from_array(features, (20_000, -1))

    def fit_and_predict(index):
        if index % 2:
            create_forest("binary", work_dir=work_dir).fit(store).predict(X)
        else:
            training_rows = rows if index % 4 else features
            model = create_forest("regression", max_features=2, work_dir=work_dir).fit(training_rows, y)
            model.predict(rows).compute(scheduler=client)

    with start_local_cluster(2, 1) as client, client.as_current():
        for index in range(8):  # libraries and kernels load on first use
            fit_and_predict(index)
        bytes_before, n_files_before, n_objects_before = measure_idle_cluster_usage(client)
        for index in range(50):
            fit_and_predict(index)
        bytes_after, n_files_after, n_objects_after = measure_idle_cluster_usage(client)
    assert n_files_after.tolist() == n_files_before.tolist()
    assert (n_objects_after - n_objects_before).max() < 25  # Dask's event loops keep a reference to their last message
    # A cycle transfers 5 to 10 MB. Only workers are checked, because other tests have fragmented this process's heap.
    assert (bytes_after - bytes_before)[1:].max() < 25 * 10**6
    assert list(work_dir.iterdir()) == []
