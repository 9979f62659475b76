"""Submission of tasks to a cluster whose workers can die, join and leave.

Dask recomputes the results of a dead worker by itself. This module handles the failures that Dask does not:

- A *lost* task was cancelled because data that the coordinator scattered is gone, or failed because its worker died.
  The data is scattered again, and the task is resubmitted.
- A *stranded* task waits for a preferred worker although others are running (see
  `dask_internals.find_stranded_keys`). It is resubmitted too.
- With no workers, Dask would wait indefinitely. Here the wait ends in an error after a timeout.

To resubmit is to submit a task under a new key and drop the old future. This uses only the Client's public methods,
and cannot affect a task that daskforest did not submit.
"""

import logging
import math
import time
from collections import Counter, deque
from collections.abc import Callable, Generator, Iterable, Sequence
from concurrent.futures import CancelledError
from itertools import islice
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import dask
from dask.typing import Key

from daskforest.core.errors import ResourceError
from daskforest.runtime.dask_internals import find_stranded_keys, is_client_connected
from daskforest.runtime.tasks import (
    TASK_KEY_SUFFIX,
    TaskSpec,
    build_delayed_graph,
    find_persisted_dependencies,
    prefers_data_locality,
)

if TYPE_CHECKING:
    from distributed import Client, Future

Result = TypeVar("Result")

logger = logging.getLogger(__name__)

WORKER_TIMEOUT_CONFIG_KEY = "daskforest.worker-wait"
DEFAULT_WORKER_TIMEOUT_SECONDS = 300

_POLL_INTERVAL_SECONDS = 0.5
_FETCH_TIMEOUT_SECONDS = 300
_MAX_CONSECUTIVE_ATTEMPTS = 5

# Assigning tasks takes time in proportion to the cluster's size, so a stream submits them in batches: only when at
# least this fraction of its window of pending tasks is free.
_MIN_FREE_WINDOW_FRACTION = 1 / 8


class _PendingTask(NamedTuple):
    """A submitted task whose result has not been yielded yet."""

    task: TaskSpec
    future: "Future"


class TaskSubmitter:
    """Submit one sequence of tasks through a Client, and resubmit those that are lost or stranded."""

    def __init__(self, client: "Client") -> None:
        self._client = client
        self._threads_by_worker: dict[str, int] = client.nthreads()
        self._last_refresh_time = time.monotonic()
        self._no_workers_since: float | None = None
        self._assigned_workers: dict[Future, str] = {}  # the preferred worker of each unfinished task that has one
        self._pending: deque[_PendingTask] = deque()
        self._stranded_keys: set[Key] = set()  # as of the last poll

    def wait_for_worker(self) -> None:
        """Block until the cluster has a worker. Raise ResourceError if none joins before the timeout."""
        if self._threads_by_worker:
            return
        probe = self._client.submit(int, pure=False)  # an adaptive cluster starts workers only for waiting tasks
        while not _wait_until_done(probe):
            self._refresh_workers()
        if _is_lost(probe):
            probe.result()  # raises the cause
        self._threads_by_worker = self._client.nthreads()

    def iter_results(
        self, tasks: Iterable[TaskSpec], max_pending_per_thread: int | None = None
    ) -> Generator[Any, None, None]:
        """Yield the results of `tasks` in order. Closing the generator cancels the remaining tasks.

        At most `max_pending_per_thread` tasks for each thread of the cluster are submitted and not yet yielded. With
        None, all tasks are submitted at once.
        """
        unsubmitted = iter(tasks)
        try:
            while True:
                self._refresh_workers()
                batch = list(islice(unsubmitted, self._compute_batch_size(max_pending_per_thread)))
                # No local variable may refer to the futures, or workers would keep results that were already yielded.
                self._pending.extend(map(_PendingTask, batch, self._call_with_retries(self._submit_tasks, batch)))
                if not self._pending:
                    return
                yield self._call_with_retries(self._pop_first_result)
        finally:
            # Dropping the futures cancels their tasks, even while a traceback refers to this object.
            self._pending.clear()
            self._assigned_workers.clear()

    def _compute_batch_size(self, max_pending_per_thread: int | None) -> int | None:
        """Return how many tasks to submit now, or None for all of them."""
        if max_pending_per_thread is None:
            return None
        window_size = max_pending_per_thread * (sum(self._threads_by_worker.values()) or 1)
        n_free_slots = window_size - len(self._pending)
        return n_free_slots if n_free_slots >= _MIN_FREE_WINDOW_FRACTION * window_size else 0

    def _call_with_retries(self, function: Callable[..., Result], *arguments: object) -> Result:
        """Call `function`, and call it again if it fails because a worker died."""
        from distributed import KilledWorker
        from distributed.comm import CommClosedError

        n_attempts = 0
        while True:
            n_attempts += 1
            try:
                return function(*arguments)
            except (CancelledError, KilledWorker, CommClosedError, ConnectionError) as error:
                if not is_client_connected(self._client):
                    raise ResourceError("the connection to the Dask scheduler was lost") from error
                if n_attempts == _MAX_CONSECUTIVE_ATTEMPTS:
                    raise ResourceError(
                        f"a task failed {n_attempts} times in a row; check whether the workers run out of memory "
                        f"({error})"
                    ) from error
                logger.info("A worker was lost; resubmitting its tasks")
                time.sleep(_POLL_INTERVAL_SECONDS)  # the scheduler has yet to report which other results were lost
                self._refresh_workers()

    def _pop_first_result(self) -> Any:
        """Wait for the oldest pending task, remove it from the queue and return its result."""
        if _is_lost(self._pending[0].future):
            self._resubmit_pending_tasks()
        while True:
            future = self._pending[0].future
            if _wait_until_done(future):
                try:
                    result = future.result(_FETCH_TIMEOUT_SECONDS)
                    break
                except TimeoutError:  # the worker can die before the result is fetched, and it may be the last one
                    if future.status == "error" and isinstance(future.exception(), TimeoutError):
                        raise  # the task itself raised it
            self._refresh_workers()
            self._stranded_keys = find_stranded_keys(self._client, TASK_KEY_SUFFIX)
            if any(pending.future.key in self._stranded_keys for pending in self._pending):
                logger.info("Tasks are waiting for an unavailable worker; resubmitting them")
                self._resubmit_pending_tasks()
        self._pending.popleft()
        self._assigned_workers.pop(future, None)
        return result

    def _needs_resubmission(self, future: "Future") -> bool:
        return _is_lost(future) or future.key in self._stranded_keys

    def _resubmit_pending_tasks(self) -> None:
        """Replace the future of each pending task that is lost or stranded."""
        tasks = []
        for task, future in self._pending:
            if self._needs_resubmission(future):
                tasks.append(task)
                self._assigned_workers.pop(future, None)
        new_futures = dict(zip(tasks, self._submit_tasks(tasks), strict=True))
        self._pending = deque(_PendingTask(task, new_futures.get(task, future)) for task, future in self._pending)

    def _refresh_workers(self) -> None:
        """Update the list of workers, at most once per poll interval, and enforce the timeout for an empty cluster."""
        now = time.monotonic()
        if now - self._last_refresh_time >= _POLL_INTERVAL_SECONDS:
            self._threads_by_worker = self._client.nthreads()
            self._last_refresh_time = now
        timeout_seconds = float(dask.config.get(WORKER_TIMEOUT_CONFIG_KEY, DEFAULT_WORKER_TIMEOUT_SECONDS))
        if self._threads_by_worker:
            self._no_workers_since = None
        elif self._no_workers_since is None:
            self._no_workers_since = now
            logger.warning("The cluster has no workers; waiting up to %g s for one", timeout_seconds)
        elif now - self._no_workers_since > timeout_seconds:
            raise ResourceError(
                f"no worker joined the cluster within {timeout_seconds:g} s "
                f"(Dask's setting {WORKER_TIMEOUT_CONFIG_KEY})"
            )

    def _submit_tasks(self, tasks: Sequence[TaskSpec]) -> list["Future"]:
        """Submit `tasks`, after any of their persisted dependencies that has no usable future."""
        self._submit_persisted_tasks(find_persisted_dependencies(tasks))
        futures, assigned_workers = self._submit_graph(tasks)
        self._assigned_workers |= assigned_workers
        return futures

    def _has_usable_future(self, task: TaskSpec) -> bool:
        """Return whether the cluster holds, or will compute, the result of a persisted task."""
        if task.future is None or self._needs_resubmission(task.future):
            return False
        # Dask recomputes a result whose status is "lost", unless it was scattered.
        return not (task.is_scattered and task.future.status == "lost")

    def _submit_persisted_tasks(self, tasks: Sequence[TaskSpec]) -> None:
        """Set a new future on each of the persisted `tasks` that has no usable one."""
        missing = [task for task in tasks if not self._has_usable_future(task)]
        if not missing:
            return
        # Some missing tasks can be dependencies of others, so each is checked again after this call.
        self._submit_persisted_tasks(find_persisted_dependencies(missing))

        to_compute = [task for task in missing if not task.is_scattered and not self._has_usable_future(task)]
        futures, _ = self._submit_graph(to_compute)
        for task, future in zip(to_compute, futures, strict=True):
            task.future = future

        to_scatter = (task for task in missing if task.is_scattered and not self._has_usable_future(task))
        for index, task in enumerate(to_scatter):
            self.wait_for_worker()
            addresses = list(self._client.nthreads())
            workers = [addresses[index % len(addresses)]] if addresses else None  # round robin
            (task.future,) = self._client.scatter([task.function()], workers=workers, hash=False)

    def _submit_graph(self, tasks: Sequence[TaskSpec]) -> tuple[list["Future"], dict["Future", str]]:
        """Submit tasks whose persisted dependencies have futures. Return their futures and their assigned workers.

        Tasks that need no data locality are assigned to the workers evenly. Dask would run all of them on the first
        worker that holds an input which they share. An assignment is only a preference: a task moves if its worker
        dies or another one is idle.
        """
        graph = build_delayed_graph(tasks, is_on_cluster=True)
        if not self._threads_by_worker:
            return self._client.compute(graph, optimize_graph=False), {}
        if any(map(prefers_data_locality, tasks)):
            options = {}
            if all(map(_has_only_persisted_dependencies, tasks)):
                # Dask treats many tasks with few inputs as root tasks, and ignores where their inputs are, unless they
                # have worker restrictions. Listing all workers restricts nothing.
                options = {"workers": list(self._threads_by_worker), "allow_other_workers": True}
            return self._client.compute(graph, optimize_graph=False, **options), {}

        assigned_workers: dict[Future, str] = {}
        for worker, n_tasks in self._count_tasks_per_worker(len(tasks)).items():
            start = len(assigned_workers)
            futures = self._client.compute(
                graph[start : start + n_tasks], optimize_graph=False, workers=[worker], allow_other_workers=True
            )
            assigned_workers |= dict.fromkeys(futures, worker)
        return list(assigned_workers), assigned_workers

    def _count_tasks_per_worker(self, n_new_tasks: int) -> Counter[str]:
        """Return how many new tasks each worker should get, to balance the unfinished tasks per thread."""
        self._assigned_workers = {
            future: worker for future, worker in self._assigned_workers.items() if not future.done()
        }
        n_unfinished = Counter(self._assigned_workers.values())
        max_tasks_per_thread = math.ceil((n_new_tasks + n_unfinished.total()) / sum(self._threads_by_worker.values()))
        # A slot is a free position in a worker's queue. Those with the fewest tasks per thread before them fill first.
        slots = sorted(
            (queue_index / n_threads, worker)
            for worker, n_threads in self._threads_by_worker.items()
            for queue_index in range(n_unfinished[worker], max_tasks_per_thread * n_threads)
        )
        return Counter(worker for _, worker in slots[:n_new_tasks])


def _has_only_persisted_dependencies(task: TaskSpec) -> bool:
    return all(isinstance(dependency, TaskSpec) and dependency.is_persisted for dependency in task.dependencies)


def _wait_until_done(future: "Future") -> bool:
    """Wait for at most one poll interval, without fetching the result. Return whether the task finished or failed."""
    try:
        future.exception(_POLL_INTERVAL_SECONDS)
    except TimeoutError:
        return False
    return True


def _is_lost(future: "Future") -> bool:
    """Return whether a task was cancelled or failed because of the cluster, and not because of its function."""
    from distributed import KilledWorker

    if future.status == "error":
        return isinstance(future.exception(), KilledWorker | ConnectionError)
    return future.status == "cancelled"
