"""Starting or connecting to a dask.distributed cluster, and inspecting its workers.

distributed is imported on use, because local runs do not need it.
"""

import logging
import signal
import sys
import warnings
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, NamedTuple, TypeVar

import dask
from dask.delayed import Delayed

from daskforest.core.errors import ParameterError, ResourceError
from daskforest.core.filesystem import path_exists
from daskforest.core.paths import Location
from daskforest.core.version import VERSION
from daskforest.runtime import dask_internals
from daskforest.runtime.gpu import set_visible_gpu
from daskforest.runtime.memory import (
    PROCESS_OVERHEAD_BYTES,
    get_peak_resident_bytes,
    get_resident_bytes,
    get_system_memory_bytes,
)
from daskforest.runtime.submission import TaskSubmitter
from daskforest.runtime.tasks import build_delayed_graph, create_constant_task

if TYPE_CHECKING:
    from distributed import Client, Worker

Result = TypeVar("Result")

CONNECT_TIMEOUT_SECONDS = 10
SPILL_FRACTION = 0.7  # of a worker's memory limit; above it, the worker spills results to disk

_PEAK_MEMORY_TIMEOUT_SECONDS = 10

_LOCAL_CLUSTER_CONFIG = {
    # By default the scheduler, which is in this process, keeps its last 1,000 messages, of up to 1 MB each.
    "distributed.admin.low-level-log-length": 0,
    # These three only feed the dashboard, and take CPU time from the workers.
    "distributed.worker.profile.enabled": False,
    "distributed.admin.system-monitor.gil.enabled": False,
    "distributed.admin.tick.interval": "500ms",
}


class WorkerInfo(NamedTuple):
    """What a worker reports about itself before a job is planned."""

    version: str  # of daskforest
    n_threads: int
    available_bytes: int  # how much more it can allocate before it spills


@contextmanager
def start_local_cluster(n_workers: int, threads_per_worker: int, gpus: Sequence[str] = ()) -> Iterator["Client"]:
    """Start worker processes that listen on loopback only, and yield a Client that is not the default one.

    `gpus` holds values for CUDA_VISIBLE_DEVICES, which are assigned to the workers round robin.
    """
    from distributed import Client, LocalCluster, WorkerPlugin

    class GpuAssignmentPlugin(WorkerPlugin):  # unlike `Client.run`, a plugin also applies to a restarted worker
        def setup(self, worker: "Worker") -> None:
            set_visible_gpu(gpus[int(worker.name) % len(gpus)])

    with (
        dask.config.set(_LOCAL_CLUSTER_CONFIG),
        LocalCluster(
            n_workers=n_workers,
            threads_per_worker=threads_per_worker,
            host="127.0.0.1",
            dashboard_address="127.0.0.1:0",  # the default listens on every interface
            scheduler_kwargs={"dashboard": False},
            memory_limit=0,  # the planner enforces the limit; Dask would pause workers at 80% of it
            silence_logs=logging.CRITICAL,
        ) as local_cluster,
        # The scheduler is in this process, so data that passed through it would be in memory twice.
        Client(local_cluster, set_as_default=False, direct_to_workers=True) as client,
    ):
        client.run(_ignore_interrupts)
        if gpus:
            client.register_plugin(GpuAssignmentPlugin())
        yield client


def _ignore_interrupts() -> None:
    """Ignore Ctrl-C, which reaches the whole process group. The coordinator handles it and closes the workers."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)


def _check_tls_settings(address: str) -> None:
    """Raise ParameterError if Dask's TLS settings do not permit a connection to `address`.

    If a Client raises one of these errors itself, its finalizer blocks for 20 s and prints a traceback.
    """
    try:
        settings = dask_internals.load_client_tls_settings()
    except OSError as error:
        raise ParameterError(
            f"cannot load the certificates of Dask's distributed.comm.tls settings: {error}"
        ) from error
    is_encrypted = address.startswith(("tls://", "wss://"))
    if is_encrypted and not settings.has_certificate:
        raise ParameterError(
            f"the scheduler {address} needs a TLS certificate; set DASK_DISTRIBUTED__COMM__TLS__CA_FILE, "
            "DASK_DISTRIBUTED__COMM__TLS__CLIENT__CERT and DASK_DISTRIBUTED__COMM__TLS__CLIENT__KEY"
        )
    if settings.requires_encryption and not is_encrypted:
        raise ParameterError(
            f"Dask's distributed.comm.require-encryption is set, but {address} is not a tls:// address"
        )


@contextmanager
def connect_to_cluster(address: str) -> Iterator["Client"]:
    """Connect to the scheduler at `address`, and yield a Client that is not the default one."""
    from distributed import Client

    if "@" in address:  # error messages quote the address
        raise ParameterError("a scheduler's address must hold no user name or password")
    _check_tls_settings(address)
    try:
        client = Client(address, timeout=CONNECT_TIMEOUT_SECONDS, set_as_default=False)
    except (OSError, ValueError) as error:
        raise ResourceError(f"cannot reach a Dask scheduler: {error}") from error

    # The Client logs tracebacks if the scheduler dies. daskforest reports that as one error instead.
    client_logger = logging.getLogger("distributed.client")
    previous_log_level = client_logger.level
    client_logger.setLevel(logging.CRITICAL)
    try:
        with client:
            yield client
    finally:
        client_logger.setLevel(previous_log_level)


def get_active_client() -> "Client | None":
    """Return the Client that Dask would use now, if any.

    Return None inside a Dask task, which could deadlock its worker if it waited for other tasks.
    """
    if "distributed" not in sys.modules or _is_inside_task():
        return None
    return dask_internals.get_configured_client()


def _is_inside_task() -> bool:
    from distributed import get_worker

    try:
        get_worker()
    except ValueError:
        return False
    return True


def create_delayed_constant(value: object, required_path: Location | None = None) -> Delayed:
    """Return `value` as one key for a user's lazy graph.

    An active cluster receives the value now, which keeps the graph small. The value is submitted as a task and not
    scattered, so that the scheduler can restore it if its worker dies.

    `required_path` is a path that workers read through `value`, and that may be deleted when `value` is garbage
    collected. If it is given, `value` is kept alive for the lifetime of the Client.
    """
    (delayed_value,) = build_delayed_graph([create_constant_task(value)])
    client = get_active_client()
    if client is None:
        return delayed_value
    if required_path is not None:
        require_accessible_paths(client, [required_path])
        weakref.finalize(client, id, value)  # the finalizer has no effect, but it holds a reference to `value`
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Sending large graph")
        return client.persist(delayed_value)


def run_on_workers(client: "Client", function: Callable[..., Result], *arguments: object) -> dict[str, Result]:
    """Call `function` on every worker, and return the results by address.

    A worker that dies during the call is omitted. The call is repeated until at least one worker returns a result.
    """
    while True:
        TaskSubmitter(client).wait_for_worker()
        results = {}
        for address, result in client.run(function, *arguments, on_error="return").items():
            if isinstance(result, ImportError | AttributeError):  # the worker could not unpickle `function`
                raise ResourceError(f"every worker needs daskforest {VERSION} installed: {result}") from result
            if isinstance(result, OSError):  # the connection to the worker was lost
                continue
            if isinstance(result, Exception):
                raise result
            results[address] = result
        if results:
            return results


def get_worker_info(client: "Client") -> list[WorkerInfo]:
    """Describe each worker. Raise ResourceError if one runs a different version of daskforest."""
    workers = run_on_workers(client, _describe_worker)
    for address, worker in workers.items():
        if worker.version != VERSION:
            raise ResourceError(f"worker {address} runs daskforest {worker.version}, but this is {VERSION}")
    return list(workers.values())


def _describe_worker(dask_worker: "Worker") -> WorkerInfo:
    """Describe the worker that runs this function. `Client.run` passes it to the parameter named `dask_worker`."""
    limit_bytes = dask_internals.get_worker_memory_limit(dask_worker) or get_system_memory_bytes()
    used_bytes = max(get_resident_bytes(), PROCESS_OVERHEAD_BYTES)  # a new worker has yet to load the libraries
    available_bytes = int(SPILL_FRACTION * limit_bytes) - used_bytes
    return WorkerInfo(VERSION, dask_internals.get_worker_thread_count(dask_worker), available_bytes)


def get_worker_peak_bytes(client: "Client | None") -> dict[str, int]:
    """Return the peak resident size of each worker by address. The result is empty if the cluster is unreachable."""
    if client is not None:
        with suppress(Exception):
            return dask_internals.run_on_workers_with_timeout(
                client, get_peak_resident_bytes, _PEAK_MEMORY_TIMEOUT_SECONDS
            )
    return {}


def describe_inaccessible_path(client: "Client", paths: Sequence[Location]) -> str | None:
    """Return a message that names a worker and one of `paths` that it cannot access, or None if there is none."""
    for address, path in run_on_workers(client, _find_inaccessible_path, paths).items():
        if path:
            return f"worker {address} cannot access {path}"
    return None


def require_accessible_paths(client: "Client", paths: Sequence[Location]) -> None:
    """Raise ResourceError unless every worker can access all `paths`."""
    description = describe_inaccessible_path(client, paths)
    if description:
        raise ResourceError(
            f"{description}; files, stores and the work directory (work_dir, --work-dir) must be on a shared disk "
            "or an object store"
        )


def _find_inaccessible_path(paths: Sequence[Location]) -> str | None:
    """Return the first of `paths` that this process cannot access, followed by the error if there was one."""
    for path in paths:
        try:
            if not path_exists(path):
                return str(path)
        except Exception as error:  # a missing driver, missing credentials and network failures have no common type
            return f"{path} ({error})"
    return None
