"""Tasks whose preferred worker is gone are resubmitted, and other clients' tasks are not modified."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace

import dask
import pytest
from distributed import Client

from daskforest.runtime import submission
from daskforest.runtime.submission import TaskSubmitter
from daskforest.runtime.tasks import TASK_KEY_SUFFIX, create_constant_task, create_task, mark_as_shard
from tests.runtime.clusters import (
    TIMEOUT_SECONDS,
    get_task_states,
    scale_cluster,
    start_in_process_cluster,
    submit_to_removed_worker,
    wait_until,
)

CALL_STARTED = threading.Event()
CALL_RELEASED = threading.Event()


def increment(value):
    return value + 1


def block_until_released(value=0):
    CALL_STARTED.set()
    assert CALL_RELEASED.wait(TIMEOUT_SECONDS)
    return value


@pytest.fixture
def client(monkeypatch):
    monkeypatch.setattr(submission, "_POLL_INTERVAL_SECONDS", 0.05)
    CALL_STARTED.clear()
    CALL_RELEASED.clear()
    with start_in_process_cluster(1) as client:
        yield client
        CALL_RELEASED.set()


@contextmanager
def run_in_background(client, tasks):
    """Yield a concurrent future of the results. On exit, closing the client ends a wait that would never return."""
    with ThreadPoolExecutor(1) as pool:
        try:
            yield pool.submit(lambda: list(TaskSubmitter(client).iter_results(tasks)))
        finally:
            client.close()


def strand_running_task(client):
    """Remove the only worker while it runs `block_until_released`, and wait until that task is unrunnable."""
    assert CALL_STARTED.wait(TIMEOUT_SECONDS)
    (address,) = client.nthreads()
    client.sync(client.cluster.scheduler.remove_worker, address, stimulus_id="test")
    CALL_RELEASED.set()
    scale_cluster(client, 0)
    wait_until(lambda: "no-worker" in get_task_states(client).values())
    return address


def count_transitions(client, key):
    return client.run_on_scheduler(lambda dask_scheduler: len(dask_scheduler.story(key)))


@pytest.mark.parametrize("stranded_task", ["output", "intermediate", "persisted", "shard"])
def test_stranded_task_is_resubmitted(stranded_task, client):
    blocking = create_task(block_until_released, value=1)
    persisted = replace(blocking, is_persisted=True)
    task = {
        "output": create_task(block_until_released, value=2),
        "intermediate": create_task(increment, blocking),
        "persisted": create_task(increment, replace(create_task(int, persisted), is_persisted=True)),
        "shard": create_task(increment, mark_as_shard(blocking)),
    }[stranded_task]
    with run_in_background(client, [task, create_constant_task(7)]) as results:
        strand_running_task(client)
        scale_cluster(client, 1)
        assert results.result(TIMEOUT_SECONDS) == [2, 7]


def test_stranded_task_of_another_client_is_not_modified(client):
    with (
        Client(client.cluster, set_as_default=False) as other_client,
        run_in_background(client, [create_task(block_until_released, value=2)]) as results,
    ):
        address = strand_running_task(client)
        other_future = submit_to_removed_worker(other_client, address, "other-task")
        n_transitions = count_transitions(other_client, "other-task")
        scale_cluster(client, 1)
        assert results.result(TIMEOUT_SECONDS) == [2]
        assert get_task_states(other_client)["other-task"] == "no-worker"
        assert count_transitions(other_client, "other-task") == n_transitions
        assert other_future.status == "pending"


def test_task_that_waits_for_stranded_task_of_user_is_not_resubmitted(client):
    (address,) = client.nthreads()
    scale_cluster(client, 0)
    user_future = submit_to_removed_worker(client, address, "user-task")
    scale_cluster(client, 1)
    with run_in_background(client, [create_task(increment, dask.delayed(int)(user_future))]):
        wait_until(lambda: any(key.endswith(TASK_KEY_SUFFIX) for key in get_task_states(client)))
        states = get_task_states(client)
        time.sleep(0.5)  # ten polls
        assert get_task_states(client) == states
        assert states["user-task"] == "no-worker"


def test_timeout_error_of_task_is_propagated(client):
    def raise_timeout():
        raise TimeoutError("raised by the task")

    with pytest.raises(TimeoutError, match="raised by the task"):
        list(TaskSubmitter(client).iter_results([create_task(raise_timeout)]))
