"""Descriptions of function calls, and their conversion to Dask graphs.

A `TaskSpec` becomes a Dask task with a new key each time that it is submitted. Unlike a `Delayed`, it can therefore be
submitted again after a cluster has lost its inputs.

The *coordinator* is the process that submits the tasks. A *persisted* task is computed once on a cluster, and its
result stays on a worker for later graphs. Any other task is computed again in each graph that needs it.
"""

import uuid
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar

import dask
from dask.delayed import Delayed

from daskforest.core.errors import ResourceError
from daskforest.core.version import VERSION
from daskforest.runtime.memory import reuse_freed_buffers

if TYPE_CHECKING:
    from distributed import Future

Result = TypeVar("Result")

# Ends the key of every task that this process builds, which distinguishes them from other tasks on a shared cluster.
TASK_KEY_SUFFIX = uuid.uuid4().hex[:12]


@dataclass(eq=False)
class TaskSpec:
    """A call of `function`, with the results of `dependencies` as its positional arguments. Compared by identity."""

    function: Callable[..., Any]
    dependencies: Sequence["TaskSpec | Delayed"]  # a Delayed is a partition of a user's Dask collection
    name: str  # the prefix of the Dask key, which the dashboard shows
    is_persisted: bool = False  # the cluster keeps the result for the lifetime of this object
    is_scattered: bool = False  # the coordinator computes it from data that only it has, and sends it to a worker
    is_shard: bool = False  # one of many large results, so dependent tasks should run on the worker that holds it
    future: "Future | None" = None  # set when a persisted task is submitted


def create_task(function: Callable[..., Any], *dependencies: TaskSpec | Delayed, **constants: object) -> TaskSpec:
    """Describe the call `function(*results_of_dependencies, **constants)`.

    The constants are bound to the function, because Dask would traverse and rebuild them if they were arguments.
    """
    return TaskSpec(partial(function, **constants), dependencies, function.__name__.strip("_"))


def mark_as_shard(task: TaskSpec, is_scattered: bool = False) -> TaskSpec:
    """Return a persisted copy of `task`, whose dependent tasks run on the worker that holds its result."""
    return replace(task, is_persisted=True, is_shard=True, is_scattered=is_scattered)


def create_constant_task(value: object) -> TaskSpec:
    """Return a task whose result is `value`."""
    return create_task(_return_constant, value=value)


def _return_constant(value: Result) -> Result:
    return value


def chain_ordered_consumers(
    tasks: Sequence[TaskSpec], consume: Callable[[Any], object], max_pending_tasks: int
) -> list[TaskSpec]:
    """Return `[task 0, consumer 0, task 1, consumer 1, ...]`, where consumer i passes result i to `consume`.

    Consumer i depends on consumer i - 1, so results are consumed in order, and the last consumer depends on the whole
    chain. Task i depends on consumer i - `max_pending_tasks`, which bounds the number of results in memory.
    """
    chain: list[TaskSpec] = []
    consumers: list[TaskSpec] = []
    for index, task in enumerate(tasks):
        if index >= max_pending_tasks:
            barrier = consumers[index - max_pending_tasks]
            task = create_task(_call_after_barrier, barrier, *task.dependencies, call=task.function)
        consumer = create_task(_consume_result, task, *consumers[-1:], consume=consume)
        consumers.append(consumer)
        chain += [task, consumer]
    return chain


def _call_after_barrier(_barrier: None, *arguments: object, call: Callable[..., Result]) -> Result:
    return call(*arguments)


def _consume_result(result: object, _previous_consumer: None = None, *, consume: Callable[[Any], object]) -> None:
    consume(result)


def find_persisted_dependencies(tasks: Sequence[TaskSpec]) -> list[TaskSpec]:
    """Return the persisted tasks that `tasks` depend on, directly or through tasks that are not persisted."""
    persisted: dict[TaskSpec, None] = {}  # an ordered set
    for task in tasks:
        for dependency in task.dependencies:
            if not isinstance(dependency, TaskSpec):
                continue
            if dependency.is_persisted:
                persisted[dependency] = None
            else:
                persisted |= dict.fromkeys(find_persisted_dependencies([dependency]))
    return list(persisted)


def prefers_data_locality(task: TaskSpec) -> bool:
    """Return whether `task` reads a shard or a partition of a Dask collection, and so should run where that is."""
    for dependency in task.dependencies:
        if not isinstance(dependency, TaskSpec) or dependency.is_shard:
            return True
        if not dependency.is_persisted and prefers_data_locality(dependency):
            return True
    return False


def build_delayed_graph(tasks: Sequence[TaskSpec], is_on_cluster: bool = False) -> list[Delayed]:
    """Return a Delayed with a new key for each task. A dependency that several tasks share is built once.

    If `is_on_cluster`, each persisted dependency is represented by its future, which must already be set.
    """
    nodes: dict[TaskSpec, Any] = {}  # a Delayed or a Future for each task
    if is_on_cluster:
        nodes = {task: task.future for task in find_persisted_dependencies(tasks)}
    stack = list(tasks)  # not recursive, because a chain of consumers can be deeper than the recursion limit
    while stack:
        task = stack[-1]
        unbuilt = [
            dependency
            for dependency in task.dependencies
            if isinstance(dependency, TaskSpec) and dependency not in nodes
        ]
        if unbuilt:
            stack += unbuilt
            continue
        stack.pop()
        if task in nodes:
            continue
        function = partial(_call_on_worker, VERSION, task.function) if is_on_cluster else task.function
        arguments = [
            nodes[dependency] if isinstance(dependency, TaskSpec) else dependency for dependency in task.dependencies
        ]
        key = f"{task.name}-{uuid.uuid4().hex}-{TASK_KEY_SUFFIX}"
        nodes[task] = dask.delayed(function, pure=False)(*arguments, dask_key_name=key)
    return [nodes[task] for task in tasks]


def _call_on_worker(coordinator_version: str, function: Callable[..., Result], *arguments: object) -> Result:
    """Call `function` after checking the worker's version. Every task checks, because workers can join at any time."""
    if coordinator_version != VERSION:
        raise ResourceError(f"a worker runs daskforest {VERSION}, but this is {coordinator_version}")
    with reuse_freed_buffers:
        return function(*arguments)
