"""The threads and the memory that a job may use.

The *limit* is the size that the user sets with `memory_limit` or `--memory`. The *reserved* memory is the portion of
the limit that is already in use or set aside, and the *budget* is the remainder, which a planner may allocate.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TypeVar

from daskforest.core.errors import ResourceError
from daskforest.core.params import is_integer_value, validate_parameter
from daskforest.runtime.dask_internals import get_cpu_count
from daskforest.runtime.memory import format_bytes, get_resident_bytes, get_system_memory_bytes, parse_memory_size

Result = TypeVar("Result")

DEFAULT_MEMORY_FRACTION = 0.75  # of the system memory that this process does not use yet
# A task is pending from its start until its result is consumed. This limit applies to `Runner.stream_results`.
MAX_PENDING_TASKS_PER_THREAD = 2

_ROW_RANGES_PER_THREAD = 4
_MAX_OVERSUBSCRIBED_ROW_RANGES = 64

# The search for a sufficient budget starts from at least 1 MiB, grows by 1/16 at a time, and adds a margin of 1 MiB.
_MIN_SEARCH_BUDGET_BYTES = 2**20
_SEARCH_GROWTH_DIVISOR = 16
_SEARCH_MARGIN_BYTES = 2**20


@dataclass(frozen=True)
class Resources:
    """The resources that a planner may use. Thread counts and sizes are per process that runs tasks."""

    n_threads: int
    budget_bytes: int  # how much the process may add to its resident size
    n_workers: int = 0  # 0 without a cluster
    reserved_bytes: int = 0
    # Raising the limit can also raise `reserved_bytes`: by at most this much, and by at most half of the increase.
    max_extra_reserved_bytes: int = 0
    limit_name: str = "memory_limit"  # the setting that an error names if the budget is too small
    has_shared_scratch: bool = True  # if False, temporary data stays in the workers' memory and not in `work_dir`
    gpu_bytes: int = 0  # the GPU memory budget, or 0 to use no GPU

    @property
    def n_total_threads(self) -> int:
        """The number of threads in all processes that run tasks."""
        return self.n_threads * max(self.n_workers, 1)

    def reserve_memory(self, n_bytes: int) -> "Resources":
        """Return a copy in which `n_bytes` have moved from the budget to the reserved memory."""
        return replace(self, budget_bytes=self.budget_bytes - n_bytes, reserved_bytes=self.reserved_bytes + n_bytes)

    def compute_memory_limit(self, budget_bytes: int) -> int:
        """Return a limit that results in a budget of at least `budget_bytes`."""
        increase_bytes = max(budget_bytes - self.budget_bytes, 0)
        extra_reserved_bytes = min(self.max_extra_reserved_bytes, increase_bytes)
        return self.reserved_bytes + extra_reserved_bytes + budget_bytes


def resolve_n_jobs(n_jobs: int | None) -> int:
    """Convert `n_jobs` to a thread count as scikit-learn does, except that None means every available CPU."""
    if n_jobs is None:
        return get_cpu_count()
    validate_parameter("n_jobs", n_jobs, is_integer_value(n_jobs) and n_jobs != 0, "None or a nonzero integer")
    if n_jobs > 0:
        return int(n_jobs)
    return int(max(1, get_cpu_count() + 1 + n_jobs))


def compute_default_budget() -> int:
    """Return the budget in bytes that applies if the user sets no limit."""
    return int(DEFAULT_MEMORY_FRACTION * (get_system_memory_bytes() - get_resident_bytes()))


def resolve_memory_budget(memory_limit: str | float | None) -> int:
    """Convert the `memory_limit` parameter to a budget in bytes."""
    return parse_memory_size("memory_limit", memory_limit) or compute_default_budget()


def count_row_ranges(n_threads: int) -> int:
    """Return into how many row ranges, one per task, to divide a scan that runs on `n_threads` threads.

    Several ranges per thread balance the load. A large cluster gets only one per thread, because the scheduler's
    overhead per task matters more there.
    """
    return max(n_threads, min(_ROW_RANGES_PER_THREAD * n_threads, _MAX_OVERSUBSCRIBED_ROW_RANGES))


def plan_within_budget(
    try_plan: Callable[[Resources], Result | None], resources: Resources, description: str, other_remedy: str = ""
) -> Result:
    """Return `try_plan(resources)` or, if that is None, raise ResourceError with a limit that would be sufficient.

    `try_plan` returns None if the budget is too small, and must succeed for some larger budget. The error message
    starts with `description`, such as "reading 1,000 rows". `other_remedy` is appended to it verbatim.
    """
    plan = try_plan(resources)
    if plan is not None:
        return plan
    required_budget_bytes = max(resources.budget_bytes, _MIN_SEARCH_BUDGET_BYTES)
    while try_plan(replace(resources, budget_bytes=required_budget_bytes)) is None:
        required_budget_bytes += required_budget_bytes // _SEARCH_GROWTH_DIVISOR
    required_limit_bytes = resources.compute_memory_limit(required_budget_bytes + _SEARCH_MARGIN_BYTES)
    current_limit_bytes = max(resources.compute_memory_limit(resources.budget_bytes), 0)
    raise ResourceError(
        f"{description} on {resources.n_threads} thread(s) needs at least {format_bytes(required_limit_bytes)} "
        f"of memory, but has {format_bytes(current_limit_bytes)}; raise {resources.limit_name}{other_remedy}"
    )
