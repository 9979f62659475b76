"""The run record: a JSON file with the status, cost and results of a job. docs/jobs.md lists its keys.

An *attempt* is one `daskforest run`. The record lists all attempts, and the latest result of each step, which a later
attempt uses to skip that step.
"""

import json
import re
import time
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any

from daskforest.core.errors import DaskforestError, ParameterError
from daskforest.core.filesystem import make_directory, path_exists, read_file, write_file
from daskforest.core.paths import Location
from daskforest.core.version import VERSION
from daskforest.runtime.cluster import get_worker_peak_bytes
from daskforest.runtime.memory import get_peak_resident_bytes
from daskforest.runtime.runner import Runner

RecordEntry = dict[str, Any]  # a JSON object

_FORMAT_NAME = "daskforest run record 1"
_URL_SECRET_PATTERN = re.compile(
    r"(?<=://)[^/\s]*(:\S*)?@"  # the user and password after a scheme
    r"|\b[\w.%+-]+:[^/\s]+@"  # user:password@ without a scheme
    r"|\?[\w.-]+=\S*"  # a query string, which can hold a signature
)


class RunRecord:
    """Adds one attempt to the record at `path`. Every change of state is saved atomically."""

    def __init__(self, path: Location, job_path: Location, step_settings: list[tuple[str, RecordEntry]]) -> None:
        """`step_settings` holds the name and the non-default keys of each step."""
        previous_record = _read_record(path)
        self._path = path
        self._job_path = job_path
        self._attempts: list[RecordEntry] = previous_record["attempts"]
        for attempt in self._attempts:
            if attempt["status"] == "running":  # its process ended without closing the record
                attempt["status"] = "killed"
        self._attempt: RecordEntry = {"status": "running", "version": VERSION, "started": _format_current_time()}
        self._attempts.append(self._attempt)
        self._start_time = time.monotonic()
        self._step_start_time = self._start_time
        self._runner: Runner | None = None
        self._worker_peak_bytes: dict[str, int] = {}
        # All results are copied now, so that an attempt which fails early does not lose those of later steps.
        self._steps: list[RecordEntry] = []
        for name, settings in step_settings:
            result = _find_step_result(previous_record, name, settings)
            self._steps.append({"step": name, "status": "pending", "settings": settings, "result": result})
        make_directory(path.parent, parents=True)
        self._save()

    def record_resources(self, runner: Runner) -> None:
        """Record the resources of `runner`, and track the peak memory of its workers from now on."""
        resources = runner.resources
        self._runner = runner
        self._attempt["resources"] = {
            "workers": resources.n_workers,
            "threads": resources.n_threads,
            "memory_limit_bytes": resources.reserved_bytes + resources.budget_bytes,
        }

    def get_step_result(self, step_index: int) -> RecordEntry:
        """Return the step's latest result, which is empty if the step has never finished with these settings."""
        return self._steps[step_index]["result"] or {}

    def skip_step(self, step_index: int) -> None:
        self._steps[step_index]["status"] = "skipped"
        self._save()

    def start_step(self, step_index: int) -> None:
        """Mark the step as running, and discard its previous result."""
        self._steps[step_index] |= {"status": "running", "result": None}
        self._step_start_time = time.monotonic()
        self._save()

    def finish_step(self, step_index: int, signatures: RecordEntry, metrics: RecordEntry | None) -> None:
        """Mark the step as done. `signatures` identify its inputs and outputs; see `executor`."""
        duration_seconds = round(time.monotonic() - self._step_start_time, 3)
        self._update_worker_peaks()
        result = {
            "attempt": len(self._attempts),
            "finished": _format_current_time(),
            "seconds": duration_seconds,
            "metrics": metrics,
            "peak_memory": self._get_peak_memory(),
            "stamps": signatures,
        }
        self._steps[step_index] |= {"status": "done", "result": result}
        self._save()

    def close(self, error: BaseException | None = None) -> None:
        """End the attempt. `error` is the exception that stopped it; credentials are removed from its message."""
        if error is None:
            status = "done"
        elif isinstance(error, Exception):
            status = "failed"
            message = str(error) if isinstance(error, DaskforestError) else f"{type(error).__name__}: {error}"
            self._attempt["error"] = _remove_url_secrets(message)
        else:
            status = "interrupted"
        self._attempt["status"] = status
        for step in self._steps:
            if step["status"] == "running":
                step["status"] = status
        self._save()  # before querying the workers, because the cluster may be what failed
        if self._runner is not None and self._runner.client is not None:
            self._update_worker_peaks()
            self._save()

    def _update_worker_peaks(self) -> None:
        if self._runner is not None:
            for address, peak_bytes in get_worker_peak_bytes(self._runner.client).items():
                self._worker_peak_bytes[_remove_url_secrets(address)] = peak_bytes

    def _get_peak_memory(self) -> RecordEntry:
        return {"coordinator_bytes": get_peak_resident_bytes(), "worker_bytes": dict(self._worker_peak_bytes)}

    def _save(self) -> None:
        self._attempt["seconds"] = round(time.monotonic() - self._start_time, 3)
        self._attempt["peak_memory"] = self._get_peak_memory()
        record = {
            "format": _FORMAT_NAME,
            "job": str(self._job_path),
            "status": self._attempt["status"],
            "attempts": self._attempts,
            "steps": self._steps,
        }
        write_file(self._path, json.dumps(record, indent=2).encode(), b"\n", durable=True)


def _read_record(path: Location) -> RecordEntry:
    """Return an empty record if `path` does not exist. Raise for any other file, so that it is not overwritten."""
    if not path_exists(path):
        return {"attempts": [], "steps": []}
    with suppress(ValueError, LookupError, TypeError, RecursionError):
        record = json.loads(read_file(path))
        attempts, steps = list(record["attempts"]), list(record["steps"])
        if record["format"] == _FORMAT_NAME and all(isinstance(entry["status"], str) for entry in attempts + steps):
            return {"attempts": attempts, "steps": steps}
    raise ParameterError(f"{path} is not a daskforest run record; remove it, or name another file as `record`")


def _find_step_result(record: RecordEntry, step_name: str, settings: RecordEntry) -> RecordEntry | None:
    """Match steps by their settings and not their index, so that adding or moving a step does not repeat others."""
    for step in record["steps"]:
        is_same_step = step.get("step") == step_name and step.get("settings") == settings
        if is_same_step and isinstance(step.get("result"), dict):
            return step["result"]
    return None


def _format_current_time() -> str:
    return datetime.now(UTC).isoformat(timespec="seconds")


def _remove_url_secrets(text: str) -> str:
    return _URL_SECRET_PATTERN.sub("", text)
