"""Streaming results on local threads."""

import threading

from daskforest.runtime.resources import MAX_PENDING_TASKS_PER_THREAD
from daskforest.runtime.runner import create_local_runner
from daskforest.runtime.tasks import create_task


def test_stream_starts_tasks_in_order():
    started = []
    consumed = []

    def record_start(index):
        started.append(index)
        return index

    tasks = (create_task(record_start, index=index) for index in range(20))
    create_local_runner(1, None).stream_results(tasks, consumed.append)
    assert started == consumed == list(range(20))


def test_slow_task_blocks_stream_only_when_window_is_full():
    n_threads = 2
    window_size = MAX_PENDING_TASKS_PER_THREAD * n_threads
    window_full = threading.Event()
    started = []

    def run_task(index):
        started.append(index)
        if index == window_size - 1:
            window_full.set()
        if index == 0:
            return window_full.wait(30), sorted(started)
        return None

    results = []
    tasks = (create_task(run_task, index=index) for index in range(12))
    create_local_runner(n_threads, None).stream_results(tasks, results.append)
    assert results[0] == (True, list(range(window_size)))
