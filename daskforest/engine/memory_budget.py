"""The terms and checks that the planners of all learners share.

The *usable* bytes are the budget (see `runtime.resources`) without a margin for the memory allocator. A planner divides
the usable bytes, and `add_allocator_overhead` converts its estimated peak back to a plan's `memory_bytes`.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

from daskforest.core.errors import ResourceError
from daskforest.engine.plan import Plan, StorageLocation
from daskforest.ingestion.table_shape import TableShape
from daskforest.runtime.memory import format_bytes
from daskforest.runtime.resources import Resources, plan_within_budget

PlanT = TypeVar("PlanT", bound=Plan)

ALLOCATOR_OVERHEAD_FRACTION = 0.1  # of the budget, for freed memory that the allocator keeps
MODEL_WRITER_BYTES = 2**24  # one chunk of each of a model's arrays, and their copies in a checkpoint
TRANSFER_COPIES = 3  # of a value that is sent to another process: the value, its serialized form and the received copy

_WRITER_MODEL_COPIES = 2  # of a model that is smaller than one chunk: the writer's and the checkpoint's


class TablePlacement(NamedTuple):
    """Where the binned table is kept during training, and what that costs."""

    location: StorageLocation
    resident_bytes: int  # in the memory of each process
    scratch_bytes: int


def choose_table_placement(
    shape: TableShape, table_bytes: int, resources: Resources, fits_coordinator: bool
) -> TablePlacement:
    """Choose the location of a binned table of `table_bytes`.

    A table that is already in a store stays there. Any other goes to the coordinator's memory if the coordinator bins
    it and `fits_coordinator`, else to a scratch store if all workers can read one, and else to the workers' memory.
    """
    if shape.block_rows:
        return TablePlacement("store", resident_bytes=0, scratch_bytes=0)
    if fits_coordinator and shape.is_binned_locally:
        return TablePlacement("memory", resident_bytes=table_bytes, scratch_bytes=0)
    if resources.has_shared_scratch:
        return TablePlacement("store", resident_bytes=0, scratch_bytes=table_bytes)
    n_surviving_workers = max(resources.n_workers - 1, 1)  # the table must still fit after one worker is lost
    return TablePlacement("workers", resident_bytes=table_bytes // n_surviving_workers, scratch_bytes=0)


def compute_usable_bytes(resources: Resources) -> int:
    """Return the budget without the allocator's margin."""
    return int((1 - ALLOCATOR_OVERHEAD_FRACTION) * resources.budget_bytes)


def add_allocator_overhead(peak_bytes: float, resources: Resources) -> int:
    """Return the budget of which `peak_bytes` are usable, but at most the actual budget."""
    return min(math.ceil(peak_bytes / (1 - ALLOCATOR_OVERHEAD_FRACTION)), resources.budget_bytes)


def estimate_writer_bytes(model_bytes: int) -> int:
    """Return the memory needed to stream a model of `model_bytes` to a store."""
    return min(MODEL_WRITER_BYTES, _WRITER_MODEL_COPIES * model_bytes)


def require_scratch_space(plan: PlanT, free_disk_bytes: float) -> PlanT:
    """Return `plan`, or raise ResourceError if its `scratch_bytes` exceed `free_disk_bytes`."""
    if plan.scratch_bytes > free_disk_bytes:
        raise ResourceError(
            f"training needs {format_bytes(plan.scratch_bytes)} of scratch space, but the work directory has "
            f"{format_bytes(free_disk_bytes)} free; choose another (work_dir, --work-dir)"
        )
    return plan


def require_plan(
    attempt: Callable[[Resources], PlanT | None],
    resources: Resources,
    free_disk_bytes: float,
    description: str,
    remedies: Sequence[str] = (),
) -> PlanT:
    """Return the plan of `attempt`, which returns None for a budget that is too small.

    Otherwise raise ResourceError, naming the run by `description`, a memory limit that would work and the `remedies`.
    """
    if not resources.has_shared_scratch:
        remedies = [*remedies, "give a work directory that all workers share"]
    plan = plan_within_budget(attempt, resources, description, "".join(f", or {remedy}" for remedy in remedies))
    return require_scratch_space(plan, free_disk_bytes)
