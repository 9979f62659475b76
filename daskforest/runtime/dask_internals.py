"""Every use of a private or undocumented API of Dask and distributed.

Each function states why the public API is not sufficient. tests/runtime/test_dask_internals.py fails if a release
changes what a function relies on; run it before raising the upper version bounds in pyproject.toml.

Nothing here modifies the state of a scheduler or a worker. distributed is imported on use, because local runs do not
need it.
"""

from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import dask.base
import dask.system
import dask.threaded
from dask.typing import Key

if TYPE_CHECKING:
    import pandas as pd
    from dask.dataframe import DataFrame, Series
    from distributed import Client, Scheduler, Worker

Result = TypeVar("Result")


class ClientTlsSettings(NamedTuple):
    """The parts of Dask's `distributed.comm` configuration that decide which addresses a Client can connect to."""

    has_certificate: bool
    requires_encryption: bool


def get_cpu_count() -> int:
    """Return the number of CPUs that the affinity mask and the cgroup quota allow.

    `dask.system.CPU_COUNT` is undocumented. It is Dask's default thread count, and `os.cpu_count` ignores both limits.
    """
    return dask.system.CPU_COUNT


def get_dataframe_meta(collection: "DataFrame | Series") -> "pd.DataFrame | pd.Series":
    """Return an empty pandas object with the columns, dtypes and index type of a Dask dataframe.

    Dask stores it in the private attribute `_meta`. The public `head(0)` would compute a partition.
    """
    return collection._meta


def run_threaded_graph(
    graph: Mapping[Key, Any],
    keys: Sequence[Key],
    pool: ThreadPoolExecutor,
    on_task_done: Callable[[Key], None] | None = None,
    start_order: Mapping[Key, int] | None = None,
) -> list[Any]:
    """Compute `keys` of a low-level graph on the threads of `pool`, and return their results.

    `on_task_done` receives the key of each finished task. If `start_order` is given, then of all ready tasks the one
    with the lowest value starts first, and tasks without a value start before those.

    This relies on two undocumented details of Dask's local scheduler:

    - The `callbacks` keyword takes tuples of (start, start_state, pretask, posttask, finish). The public `Callback`
      context manager is global to the process, so concurrent fits would receive each other's events.
    - The next task is popped from the end of the list `state["ready"]`, so the newest ready task starts first. There
      is no public way to set priorities.
    """

    def handle_task_done(key: Key, _result: object, _graph: object, state: dict[str, Any], _thread_id: int) -> None:
        if on_task_done is not None:
            on_task_done(key)
        if start_order is not None:
            state["ready"].sort(key=lambda ready_key: -start_order.get(ready_key, -1))

    callbacks = []
    if on_task_done is not None or start_order is not None:
        callbacks.append((None, None, None, handle_task_done, None))
    return list(dask.threaded.get(graph, list(keys), pool=pool, chunksize=1, callbacks=callbacks))


def get_configured_client() -> "Client | None":
    """Return the Client that `dask.compute` would use now, or None if it would use a local scheduler.

    The undocumented `get_scheduler` returns the bound method `Client.get`. The public `Client.current` ignores
    `dask.config.set(scheduler=...)`, with which users select a Client or opt out of the default one.
    """
    return getattr(dask.base.get_scheduler(), "__self__", None)


def is_client_connected(client: "Client") -> bool:
    """Return whether `client` is connected to its scheduler.

    `Client.status` is undocumented. A public call would block until its timeout if the scheduler is unreachable.
    """
    return client.status == "running"


def load_client_tls_settings() -> ClientTlsSettings:
    """Load the TLS settings as a new Client would. Raise OSError if a configured certificate cannot be read.

    The keys of the result of `Security.get_connection_args` are undocumented. The only public check is to connect.
    """
    from distributed import Security

    arguments = Security().get_connection_args("client")
    return ClientTlsSettings(arguments["ssl_context"] is not None, bool(arguments["require_encryption"]))


def run_on_workers_with_timeout(
    client: "Client", function: Callable[[], Result], timeout_seconds: float
) -> dict[str, Result]:
    """Call `function` on each worker, and return the results by address. Workers on which it fails are omitted.

    `Client.run` has no documented timeout. It raises TimeoutError after the undocumented `callback_timeout`.
    """
    return dict(client.run(function, on_error="ignore", callback_timeout=timeout_seconds))


def get_worker_memory_limit(worker: "Worker") -> int | None:
    """Return the memory limit of a worker in bytes, or None if it has no limit.

    `Worker.memory_manager` is internal state. `Client.scheduler_info` reports the limit only under an undocumented key.
    """
    return worker.memory_manager.memory_limit or None


def get_worker_thread_count(worker: "Worker") -> int:
    """Return the number of threads on which a worker runs tasks.

    `Worker.state` is internal state. A separate call to `Client.nthreads` could describe a different set of workers
    from the call that measures their memory.
    """
    return worker.state.nthreads


def find_stranded_keys(client: "Client", key_suffix: str) -> set[Key]:
    """Return the keys of the stranded tasks whose keys end in `key_suffix`, and of the tasks that wait for them.

    A task is *stranded* if it was submitted with `workers=..., allow_other_workers=True` and became ready while no
    worker was running, and another worker is running now. The scheduler leaves such a task in the state "no-worker"
    until a preferred worker starts running, which a dead one never does:
    `Scheduler.bulk_schedule_unrunnable_after_adding_worker` ignores `allow_other_workers`.

    No public API distinguishes that state from waiting for a dependency, so this reads the scheduler's task states.
    """
    return set(client.run_on_scheduler(_list_stranded_keys, key_suffix))


def _list_stranded_keys(key_suffix: str, dask_scheduler: "Scheduler") -> list[Key]:
    if not dask_scheduler.running:
        return []
    stack = [
        task for task in dask_scheduler.unrunnable if task.loose_restrictions and str(task.key).endswith(key_suffix)
    ]
    keys = set()
    while stack:
        task = stack.pop()
        if task.key not in keys:
            keys.add(task.key)
            stack.extend(dependent for dependent in task.dependents if dependent.state == "waiting")
    return list(keys)
