"""A cluster inside the test process, on which tests can add and remove workers at exact moments."""

import logging
import time
from contextlib import contextmanager

from distributed import Client, LocalCluster

TIMEOUT_SECONDS = 60


@contextmanager
def start_in_process_cluster(n_workers, threads_per_worker=1, memory_limit=0):
    """Yield a Client that is not the default one."""
    with (
        LocalCluster(
            n_workers=n_workers,
            threads_per_worker=threads_per_worker,
            memory_limit=memory_limit,
            processes=False,
            protocol="tcp://",
            host="127.0.0.1",
            dashboard_address="127.0.0.1:0",
            scheduler_kwargs={"dashboard": False},
            silence_logs=logging.CRITICAL,
        ) as cluster,
        Client(cluster, set_as_default=False) as client,
    ):
        yield client


def wait_until(condition):
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not condition():
        assert time.monotonic() < deadline, f"the condition is still false after {TIMEOUT_SECONDS} s"
        time.sleep(0.02)


def scale_cluster(client, n_workers):
    client.cluster.scale(n_workers)
    wait_until(lambda: len(client.nthreads()) == len(client.cluster.workers) == n_workers)


def get_task_states(client):
    """Return the scheduler's state of every task, by key."""
    return client.run_on_scheduler(
        lambda dask_scheduler: {key: task.state for key, task in dask_scheduler.tasks.items()}
    )


def submit_to_removed_worker(client, address, key):
    """Submit a task that prefers the worker `address`, and wait until the empty cluster has marked it unrunnable."""
    future = client.submit(int, key=key, workers=[address], allow_other_workers=True)
    wait_until(lambda: get_task_states(client).get(key) == "no-worker")
    return future
