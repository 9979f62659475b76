"""Execution of tasks, either on local threads with no setup or on the workers of a Dask Client.

A `Runner` combines the location where tasks run with the resources that a planner may use there. The *coordinator* is
the process that holds the runner. A *scratch directory* holds one job's temporary files, and is a subdirectory of the
user's `work_dir` or of the system's temporary directory.
"""

import pickle
import tempfile
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from dataclasses import dataclass, field, replace
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any

from dask.delayed import Delayed
from dask.highlevelgraph import HighLevelGraph
from dask.typing import Key

from daskforest.core.errors import ResourceError
from daskforest.core.filesystem import make_directory, remove_path, write_file
from daskforest.core.paths import Location, LocationLike, resolve_location
from daskforest.runtime import cluster
from daskforest.runtime.dask_internals import run_threaded_graph
from daskforest.runtime.gpu import CUDA_HOST_OVERHEAD_BYTES, compute_gpu_budget, find_gpu, is_cuda_device
from daskforest.runtime.memory import format_bytes
from daskforest.runtime.resources import MAX_PENDING_TASKS_PER_THREAD, Resources, resolve_memory_budget, resolve_n_jobs
from daskforest.runtime.submission import TaskSubmitter
from daskforest.runtime.tasks import (
    TaskSpec,
    build_delayed_graph,
    chain_ordered_consumers,
    create_constant_task,
    create_task,
)

if TYPE_CHECKING:
    from distributed import Client

# Receives the name of a stage, its completed units of work and its total units.
ProgressCallback = Callable[[str, int, int], None]
# Calls functions in parallel, and returns their results in order.
ParallelCaller = Callable[[Sequence[Callable[[], Any]]], Sequence[Any]]

SCRATCH_NAME_PATTERN = "daskforest-[0-9a-f]{16}"  # matches the results of `generate_scratch_name`

_MAX_TASKS_PER_GRAPH = 256  # Dask's overhead grows faster than linearly with the size of a graph
_MAX_INLINE_BYTES = 2**22  # a larger value is scattered, and not embedded in the graph
_THREAD_NAME_PREFIX = "daskforest"


def _ignore_progress(_name: str, _completed_units: int, _total_units: int) -> None:
    pass


@dataclass
class ProgressStage:
    """A named step of a job whose progress is reported. It can comprise several graphs."""

    name: str
    total_units: int
    progress_callback: ProgressCallback
    completed_units: int = 0

    def advance(self, units: int) -> None:
        """Record `units` more units of work as completed, and report the progress."""
        self.completed_units += units
        self.progress_callback(self.name, self.completed_units, self.total_units)


@dataclass(frozen=True)
class Runner:
    """Run tasks on the workers of `client` or, if that is None, on the threads of this process."""

    resources: Resources  # of each worker if there is a client, and otherwise of this process
    local_resources: Resources  # of this process
    client: "Client | None" = None
    work_dir: Location | None = None
    progress_callback: ProgressCallback = field(default=_ignore_progress)

    @property
    def local_runner(self) -> "Runner":
        """A runner that uses the threads of this process, for data that the workers cannot access."""
        return replace(self, resources=self.local_resources, client=None)

    @property
    def cpu_runner(self) -> "Runner":
        """A runner that uses no GPU."""
        return replace(
            self,
            resources=replace(self.resources, gpu_bytes=0),
            local_resources=replace(self.local_resources, gpu_bytes=0),
        )

    @property
    def scratch_root(self) -> Location:
        """The parent directory of the scratch directories."""
        return self.work_dir or Path(tempfile.gettempdir())

    def reserve_memory(self, n_bytes: int) -> "Runner":
        """Return a runner whose budget is smaller by `n_bytes` in every process. The budget can become negative."""
        return replace(
            self,
            resources=self.resources.reserve_memory(n_bytes),
            local_resources=self.local_resources.reserve_memory(n_bytes),
        )

    def plan_block_size(self, n_copies: int, min_bytes: int, max_bytes: int) -> tuple["Runner", int]:
        """Return a runner and a block size in bytes, for tasks that each hold `n_copies` blocks in memory.

        To fit the budget, the block size is reduced first, down to `min_bytes`, and then the number of local threads.
        """
        budget_bytes = self.resources.budget_bytes
        block_bytes = budget_bytes // (self.resources.n_threads * n_copies)
        block_bytes = max(min(block_bytes, max_bytes), min_bytes)
        max_concurrent_tasks = budget_bytes // (n_copies * block_bytes)
        n_threads = max(1, min(max_concurrent_tasks, self.local_resources.n_threads))
        return replace(self, local_resources=replace(self.local_resources, n_threads=n_threads)), block_bytes

    def count_live_threads(self) -> int:
        """Return the current number of threads, at least 1. A cluster may have been resized since it was attached."""
        if self.client is None:
            return self.local_resources.n_threads
        return sum(self.client.nthreads().values()) or 1

    def start_stage(self, name: str, total_units: int) -> ProgressStage:
        """Report that a stage has started, and return the object that reports its further progress."""
        stage = ProgressStage(name, total_units, self.progress_callback)
        stage.advance(0)
        return stage

    def run_tasks(self, tasks: Sequence[TaskSpec], name: str | None = None, units: Sequence[int] = ()) -> list[Any]:
        """Compute `tasks`, and return their results in order.

        If `name` is given, progress is reported as a stage of that name. Each task advances the stage by its entry in
        `units`, or by 1 if `units` is empty.
        """
        if not tasks:
            return []
        units = units or [1] * len(tasks)
        stage = self.start_stage(name, sum(units)) if name else ProgressStage("", 0, _ignore_progress)
        if self.client is None:
            nodes = build_delayed_graph(tasks)
            units_by_key = {node.key: task_units for node, task_units in zip(nodes, units, strict=True)}

            def report_progress(key: Key) -> None:
                if key in units_by_key:  # dependencies do not count
                    stage.advance(units_by_key[key])

            return self._compute_locally(nodes, on_task_done=report_progress)

        results = []
        with closing(TaskSubmitter(self.client).iter_results(tasks)) as stream:
            for result, task_units in zip(stream, units, strict=True):
                results.append(result)
                stage.advance(task_units)
        return results

    def stream_results(self, tasks: Iterable[TaskSpec], consume: Callable[[Any], object]) -> None:
        """Compute `tasks`, and pass each result to `consume`, in order and in this process.

        At most MAX_PENDING_TASKS_PER_THREAD results for each thread exist at any time. Calls of `consume` never
        overlap, but without a client they run on the pool's threads.
        """
        if self.client is not None:
            with closing(TaskSubmitter(self.client).iter_results(tasks, MAX_PENDING_TASKS_PER_THREAD)) as stream:
                for result in stream:
                    consume(result)
                    del result  # free it before the next result is fetched
            return

        max_pending_tasks = MAX_PENDING_TASKS_PER_THREAD * self.local_resources.n_threads
        remaining_tasks = iter(tasks)
        while batch := list(islice(remaining_tasks, _MAX_TASKS_PER_GRAPH)):
            chain = build_delayed_graph(chain_ordered_consumers(batch, consume, max_pending_tasks))
            # By default the newest ready task starts first, and then every consumer would wait for the oldest one.
            start_order = {node.key: index for index, node in enumerate(chain)}
            self._compute_locally(chain[-1:], start_order=start_order)

    def _compute_locally(
        self,
        nodes: Sequence[Delayed],
        on_task_done: Callable[[Key], None] | None = None,
        start_order: Mapping[Key, int] | None = None,
    ) -> list[Any]:
        # `dask.compute` would take a millisecond longer, which is measurable in a small fit or prediction.
        graph = HighLevelGraph.merge(*(node.__dask_graph__() for node in nodes)).to_dict()
        # Leaving the block waits for running tasks, so that none writes to a directory that an error handler removed.
        with ThreadPoolExecutor(self.local_resources.n_threads, _THREAD_NAME_PREFIX) as pool:
            return run_threaded_graph(graph, [node.key for node in nodes], pool, on_task_done, start_order)

    @contextmanager
    def open_thread_pool(self) -> Iterator[ParallelCaller]:
        """Yield a function that makes calls in parallel on the threads of this process.

        The threads are reused, which suits many short rounds of calls. `run_tasks` starts new threads every time.
        """

        def call_in_parallel(calls: Sequence[Callable[[], Any]]) -> Sequence[Any]:
            if len(calls) < 2:
                return [call() for call in calls]
            graph: dict[Key, object] = {f"call-{index}": (call,) for index, call in enumerate(calls)}
            return run_threaded_graph(graph, list(graph), pool)

        with ThreadPoolExecutor(self.local_resources.n_threads, _THREAD_NAME_PREFIX) as pool:
            yield call_in_parallel

    def persist_task(self, task: TaskSpec) -> TaskSpec:
        """Return a dependency that is computed once for several graphs, and again only if a cluster loses it.

        Without a client it is computed now, and otherwise when a submitted task first needs it.
        """
        if self.client is None:
            return create_constant_task(self.run_tasks([task])[0])
        return replace(task, is_persisted=True)

    def scatter_result(self, function: Callable[..., object], **constants: object) -> TaskSpec:
        """Return a dependency on `function(**constants)`, a large value that only this process can compute.

        On a cluster the value is sent to a worker, and is computed and sent again if that worker dies.
        """
        if self.client is None:
            return create_constant_task(function(**constants))
        return replace(create_task(function, **constants), is_persisted=True, is_scattered=True)

    def broadcast_value(self, value: object) -> TaskSpec:
        """Return a dependency on `value`, of which each worker holds at most one copy."""
        task = create_constant_task(value)
        if self.client is None:
            return task
        is_large = len(pickle.dumps(value)) > _MAX_INLINE_BYTES
        return replace(task, is_persisted=True, is_scattered=is_large)

    def describe_inaccessible_path(self, *paths: Location) -> str | None:
        """Return a message that names a worker and one of `paths` that it cannot access, or None if there is none."""
        if self.client is None:
            return None
        return cluster.describe_inaccessible_path(self.client, paths)

    def require_accessible_paths(self, *paths: Location) -> None:
        """Raise ResourceError unless every worker can access all `paths`."""
        if self.client is not None:
            cluster.require_accessible_paths(self.client, paths)

    def create_scratch_directory(self, name: str | None = None) -> Location:
        """Create a directory in `scratch_root` that only this user can access. The caller must remove it."""
        directory = self.scratch_root / (name or generate_scratch_name())
        try:
            make_directory(directory, parents=True, mode=0o700)
            write_file(directory / "in-use")  # on an object store, an empty directory does not exist
        except OSError as error:
            raise ResourceError(f"cannot use the work directory (work_dir, --work-dir): {error}") from error
        return directory

    @contextmanager
    def open_scratch_directory(self) -> Iterator[Location]:
        """Yield a new scratch directory, and remove it on exit."""
        directory = self.create_scratch_directory()
        try:
            yield directory
        finally:
            remove_path(directory)


def generate_scratch_name() -> str:
    """Return a random name for a scratch directory."""
    return f"daskforest-{uuid.uuid4().hex[:16]}"


def create_local_runner(
    n_jobs: int | None, memory_limit: str | float | None, work_dir: LocationLike | None = None
) -> Runner:
    """Return a runner for a call from Python. `memory_limit` bounds what the call adds to the process's memory."""
    resources = Resources(resolve_n_jobs(n_jobs), resolve_memory_budget(memory_limit))
    return Runner(resources, resources, work_dir=None if work_dir is None else resolve_location(work_dir))


def create_default_runner(
    n_jobs: int | None, memory_limit: str | float | None, work_dir: LocationLike | None
) -> Runner:
    """Return a runner that uses the active Client if there is one, and otherwise local threads."""
    runner = create_local_runner(n_jobs, memory_limit, work_dir)
    client = cluster.get_active_client()
    return runner if client is None else attach_cluster(runner, client)


def configure_device(runner: Runner, device: object) -> Runner:
    """Validate `device` and, if it is "cuda", return a runner with a GPU memory budget.

    On a cluster, every worker needs a GPU and the coordinator does not.
    """
    if not is_cuda_device(device):
        return runner
    gpus = [find_gpu()] if runner.client is None else list(cluster.run_on_workers(runner.client, find_gpu).values())
    runner = runner.reserve_memory(CUDA_HOST_OVERHEAD_BYTES)
    if runner.resources.budget_bytes <= 0:
        raise ResourceError(
            f"CUDA's libraries take {format_bytes(CUDA_HOST_OVERHEAD_BYTES)} of the host's memory in each process; "
            f"raise {runner.resources.limit_name}"
        )
    resources = replace(runner.resources, gpu_bytes=compute_gpu_budget(gpus))
    if runner.client is None:
        return replace(runner, resources=resources, local_resources=resources)
    return replace(runner, resources=resources)


def attach_cluster(runner: Runner, client: "Client") -> Runner:
    """Return a runner that uses the workers of `client`.

    Its resources are a worst case: the highest thread count of any worker, and the smallest budget of any worker or of
    this process. Raise ResourceError if `work_dir` is set and a worker cannot access it.
    """
    workers = cluster.get_worker_info(client)
    runner = replace(runner, client=client)
    with runner.open_scratch_directory() as probe_directory:
        if runner.work_dir is None:
            has_shared_scratch = runner.describe_inaccessible_path(probe_directory) is None
        else:
            runner.require_accessible_paths(probe_directory)
            has_shared_scratch = True

    resources = replace(
        runner.local_resources,
        n_threads=max(worker.n_threads for worker in workers),
        n_workers=len(workers),
        has_shared_scratch=has_shared_scratch,
    )
    worker_budget_bytes = min(worker.available_bytes for worker in workers)
    if worker_budget_bytes < resources.budget_bytes:
        resources = replace(resources, budget_bytes=worker_budget_bytes, limit_name="the memory of each worker")
    return replace(runner, resources=resources)
