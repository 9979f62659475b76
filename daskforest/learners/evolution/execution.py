"""Run the generations on threads, on workers or out of core.

Every strategy gives the same trees, because class counts are integers and each offspring has its own random key.

On a small table, threads divide the offspring. On a large one they divide the rows: they then finish at the same time,
each reads only its own rows, and a split that many trees share is evaluated once. A thread runs all generations in one
task and synchronizes at barriers, because scheduling a round of tasks can take as long as a generation.

*Breeding* creates the *offspring*, the trees of the next generation, by mutation and crossover of selected parents.
"""

import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial, reduce
from typing import NamedTuple

import numpy as np

from daskforest.core.dtypes import Array
from daskforest.engine.context import make_writable
from daskforest.engine.plan import ShardedTreePlan
from daskforest.engine.scan import TableScan
from daskforest.kernels.evolution.routing import EvolutionShard
from daskforest.learners.evolution.population import (
    OffspringFactory,
    Population,
    SelectionPool,
    compute_leaf_class_counts,
)
from daskforest.learners.evolution.shard_handler import add_class_counts, create_evolution_pool
from daskforest.learners.evolution.state import EvolutionState
from daskforest.runtime.runner import ParallelCaller, Runner
from daskforest.runtime.tasks import TaskSpec, create_task

_MIN_ROW_PARALLEL_ROWS = 2**19  # from this table size on, threads divide the rows


class _ThreadSchedule(NamedTuple):
    """How threads cooperate on one generation."""

    run_generation: Callable[[int], None]  # receives the thread's index
    barriers: list[threading.Barrier]  # all that `run_generation` waits at


def evolve_on_threads(
    state: EvolutionState, factory: OffspringFactory, table: EvolutionShard, n_threads: int, call_all: ParallelCaller
) -> None:
    """Run the remaining generations on a table in this process. `call_all` must have at least `n_threads` threads."""
    if table.bin_indices.shape[1] < _MIN_ROW_PARALLEL_ROWS:
        schedule = _schedule_by_offspring(state, factory, table, n_threads)
    else:
        schedule = _schedule_by_rows(state, factory, table, n_threads)

    def run_thread(thread: int) -> None:
        with suppress(threading.BrokenBarrierError):  # the error to report is the one that broke the barrier
            while state.should_continue:
                schedule.run_generation(thread)

    try:
        call_all([partial(run_thread, thread) for thread in range(n_threads)])
    finally:
        for barrier in schedule.barriers:  # after an error in one thread, the others would otherwise wait forever
            barrier.abort()


def _schedule_by_offspring(
    state: EvolutionState, factory: OffspringFactory, table: EvolutionShard, n_threads: int
) -> _ThreadSchedule:
    subpopulations = [factory.empty_population] * n_threads
    evaluated_barrier = threading.Barrier(n_threads, action=lambda: state.add_generation(subpopulations))

    def run_generation(thread: int) -> None:
        offspring_indices = _get_offspring_range(state, thread, n_threads)
        subpopulations[thread] = factory.breed_and_evaluate_offspring(table, state.selection_pool, offspring_indices)
        evaluated_barrier.wait()

    return _ThreadSchedule(run_generation, [evaluated_barrier])


def _schedule_by_rows(
    state: EvolutionState, factory: OffspringFactory, table: EvolutionShard, n_threads: int
) -> _ThreadSchedule:
    shards = [table._replace(tiles=table.tiles[thread::n_threads].copy()) for thread in range(n_threads)]
    trees_by_thread: list[Array] = [np.empty(0)] * n_threads
    counts_by_thread: list[Array] = [np.empty(0)] * n_threads

    def finish_generation() -> None:
        counts = reduce(np.add, counts_by_thread)
        state.add_generation([factory.evaluate_offspring(np.concatenate(trees_by_thread), counts, state.n_offspring)])

    bred_barrier = threading.Barrier(n_threads)
    counted_barrier = threading.Barrier(n_threads, action=finish_generation)

    def run_generation(thread: int) -> None:
        offspring_indices = _get_offspring_range(state, thread, n_threads)
        trees_by_thread[thread] = factory.breed_offspring(state.selection_pool, offspring_indices)
        bred_barrier.wait()
        counts_by_thread[thread] = compute_leaf_class_counts(
            np.concatenate(trees_by_thread), [shards[thread]], factory.n_classes
        )
        counted_barrier.wait()

    return _ThreadSchedule(run_generation, [bred_barrier, counted_barrier])


def evolve_on_workers(state: EvolutionState, factory: OffspringFactory, table: TaskSpec, runner: Runner) -> None:
    """Run the remaining generations on workers that each hold the whole `table` and create some of the offspring."""
    factory_task = runner.broadcast_value(factory)
    while state.should_continue:
        tasks = [
            create_task(_create_offspring, factory_task, table, parents=state.selection_pool, indices=indices)
            for indices in _split_offspring(state, runner.resources.n_total_threads)
        ]
        state.add_generation(runner.run_tasks(tasks))


def _create_offspring(
    factory: OffspringFactory, table: EvolutionShard, parents: SelectionPool, indices: range
) -> Population:
    factory = make_writable(factory)
    offspring = factory.breed_and_evaluate_offspring(make_writable(table), make_writable(parents), indices)
    # A view would keep the whole breeding buffer alive on the worker.
    return offspring._replace(packed_trees=offspring.packed_trees.copy())


def evolve_out_of_core(
    state: EvolutionState, factory: OffspringFactory, scan: TableScan, plan: ShardedTreePlan, call_all: ParallelCaller
) -> None:
    """Run the remaining generations. This process breeds, and a shard pool counts the classes for all offspring."""
    pool = create_evolution_pool(scan, plan)
    n_threads = min(plan.shard_plan.n_threads, scan.runner.local_resources.n_threads)
    while state.should_continue:
        breeding_calls = [
            partial(factory.breed_offspring, state.selection_pool, indices)
            for indices in _split_offspring(state, n_threads)
        ]
        packed_trees = np.concatenate(call_all(breeding_calls))
        counts = reduce(add_class_counts, pool.broadcast_request(packed_trees, call_all))
        counts = np.require(counts, requirements="W")  # a single worker's result can be read-only
        state.add_generation([factory.evaluate_offspring(packed_trees, counts, state.n_offspring)])


def _get_offspring_range(state: EvolutionState, thread: int, n_threads: int) -> range:
    return range(thread * state.n_offspring // n_threads, (thread + 1) * state.n_offspring // n_threads)


def _split_offspring(state: EvolutionState, n_threads: int) -> list[range]:
    """Divide the offspring indices into at most `n_threads` non-empty ranges."""
    ranges = [_get_offspring_range(state, thread, n_threads) for thread in range(n_threads)]
    return [indices for indices in ranges if indices]
