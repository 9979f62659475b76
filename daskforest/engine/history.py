"""The record of a training run's time and memory use, which the model stores for the report.

A *phase* is a named step of the run, such as "reading" or "binning". docs/formats.md lists the keys of the record.
"""

import time
from typing import Any

from daskforest.core.version import VERSION
from daskforest.engine.plan import Plan
from daskforest.runtime.cluster import get_worker_peak_bytes
from daskforest.runtime.memory import get_peak_resident_bytes
from daskforest.runtime.runner import Runner


class TrainingHistory:
    """Times consecutive phases. The first phase starts when the object is created."""

    def __init__(self) -> None:
        self._phases: dict[str, dict[str, float]] = {}
        self._phase_start_time = time.monotonic()
        self.search_history: dict[str, Any] | None = None  # JSON values, set by the parameter search
        self.n_resumed_trees = 0  # restored from a checkpoint

    def end_phase(self, name: str) -> None:
        """Add the time since the previous call to the phase `name`. A search can end the same phase several times."""
        end_time = time.monotonic()
        earlier_seconds = self._phases[name]["seconds"] if name in self._phases else 0.0
        self._phases[name] = {
            "seconds": earlier_seconds + end_time - self._phase_start_time,
            "peak_bytes": get_peak_resident_bytes(),
        }
        self._phase_start_time = end_time

    def finalize_history(self, plan: Plan, runner: Runner) -> dict[str, Any]:
        """End the phase "growing", and return the record as JSON values. It contains no path or network address."""
        self.end_phase("growing")
        resources = runner.resources
        worker_peak_bytes = get_worker_peak_bytes(runner.client)
        return {
            "version": VERSION,
            "phases": [{"name": name, **measurements} for name, measurements in self._phases.items()],
            "resumed_trees": self.n_resumed_trees,
            "in_memory": plan.in_memory,
            "workers": resources.n_workers,
            "threads": resources.n_threads,
            "device": "cuda" if resources.gpu_bytes else "cpu",
            "limit_bytes": int(resources.reserved_bytes + resources.budget_bytes),
            "table_bytes": int(plan.table_bytes),
            "scratch_bytes": int(plan.scratch_bytes),
            "worker_peak_bytes": max(worker_peak_bytes.values(), default=None),
            "search": self.search_history,
        }
