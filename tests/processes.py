"""Helpers for tests that start real processes: clusters, killing their workers, and measuring peak memory."""

import logging
import os
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

from distributed import Client, LocalCluster, WorkerPlugin

REPOSITORY_ROOT = Path(__file__).parents[1]
COMMAND_LINE_PROGRAM = "from daskforest.cli.main import main; main()"
ANY_TASK = "any task"  # a task name for `kill_workers_at` that matches every task

# Makes the last line of standard error hold the peak resident size, and whether any kernel was compiled.
_PEAK_REPORT_PROGRAM = """
import atexit, sys
from daskforest.runtime.memory import get_peak_resident_bytes

def report_peak():
    jit = sys.modules.get("daskforest.core.jit")
    print(get_peak_resident_bytes(), jit._announce_compilation.cache_info().misses if jit else 0, file=sys.stderr)

atexit.register(report_peak)
"""


def measure_peak_memory(*arguments, program=COMMAND_LINE_PROGRAM):
    """Return the peak in bytes, standard output and standard error of a run that compiled no kernel."""
    command = [sys.executable, "-c", _PEAK_REPORT_PROGRAM + program, *map(str, arguments)]
    for _ in range(2):
        process = subprocess.run(command, capture_output=True, text=True)
        assert process.returncode == 0, process.stderr
        peak_bytes, has_compiled = map(int, process.stderr.splitlines()[-1].split())
        if not has_compiled:
            break
    return peak_bytes, process.stdout, process.stderr


@contextmanager
def start_process_cluster(n_workers):
    """Yield a Client, which is not the default one, of single-threaded worker processes on the loopback interface."""
    options = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "scheduler_kwargs": {"dashboard": False}}
    with (
        LocalCluster(n_workers=n_workers, threads_per_worker=1, silence_logs=logging.CRITICAL, **options) as cluster,
        Client(cluster, set_as_default=False) as client,
    ):
        yield client


@contextmanager
def start_restarting_cluster(n_workers):
    """Yield a Client whose workers are replaced when they die. Dask's nanny gives up on one that dies early."""
    is_finished = threading.Event()

    def supervise_worker():
        while not is_finished.is_set():
            process = subprocess.Popen(command, cwd=REPOSITORY_ROOT, stderr=subprocess.DEVNULL)
            while process.poll() is None and not is_finished.wait(0.05):
                pass
            process.kill()
            process.wait()

    with start_process_cluster(0) as client, ThreadPoolExecutor(n_workers) as pool:
        command = [sys.executable, "-m", "distributed.cli.dask_worker", client.scheduler.address, "--no-nanny"]
        command += ["--nthreads", "1", "--host", "127.0.0.1", "--dashboard-address", "127.0.0.1:0", "--no-dashboard"]
        for _ in range(n_workers):
            pool.submit(supervise_worker)
        try:
            yield client
        finally:
            is_finished.set()


class WorkerKiller(WorkerPlugin):
    """Sends SIGKILL to the first worker that starts a task of each name, after `n_skipped_tasks` matching tasks.

    A worker creates an entry with the task's name in `marker_directory` before it dies, so only one dies for a name.
    """

    name = "worker-killer"

    def __init__(self, task_names, n_skipped_tasks, marker_directory):
        self.task_names = task_names
        self.n_skipped_tasks = n_skipped_tasks
        self.marker_directory = marker_directory
        self.n_started_tasks = 0  # each worker has a copy of the plugin, and counts separately

    def transition(self, key, start, finish, **_):
        task_name = ANY_TASK if ANY_TASK in self.task_names else str(key).split("-")[0]
        if finish != "executing" or task_name not in self.task_names:
            return
        self.n_started_tasks += 1
        if self.n_started_tasks > self.n_skipped_tasks:
            with suppress(FileExistsError):
                (self.marker_directory / task_name).mkdir()
                os.kill(os.getpid(), signal.SIGKILL)


@contextmanager
def kill_workers_at(client, marker_directory, *task_names, n_skipped_tasks=0):
    """Make `client` current, and kill one worker for each task name. Assert at exit that every kill happened.

    `client` must come from `start_restarting_cluster(2)`, and `marker_directory` must be empty. A task's name is that
    of its function, without leading underscores.
    """
    client.wait_for_workers(2, timeout=60)
    client.register_plugin(WorkerKiller(task_names, n_skipped_tasks, marker_directory))
    try:
        with client.as_current():
            yield
    finally:
        client.wait_for_workers(2, timeout=60)
        client.unregister_worker_plugin(WorkerKiller.name)
    missed_names = set(task_names) - {path.name for path in marker_directory.iterdir()}
    assert not missed_names, f"no worker was killed at the tasks {sorted(missed_names)}"
