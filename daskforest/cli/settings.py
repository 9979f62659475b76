"""Converting the input format options to `FileOptions`, and the execution options to a `Runner`.

`training_config` converts the options that only the training commands have.
"""

import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict
from typing import Any

from daskforest.cli.console import show_progress
from daskforest.cli.options import ExecutionOptions, InputFormatOptions
from daskforest.core.errors import ParameterError, ResourceError
from daskforest.core.params import validate_parameter
from daskforest.core.paths import resolve_location
from daskforest.readers.file_options import FileOptions
from daskforest.runtime.cluster import connect_to_cluster, start_local_cluster
from daskforest.runtime.gpu import is_cuda_device, list_visible_gpus
from daskforest.runtime.memory import PROCESS_OVERHEAD_BYTES, format_bytes, parse_memory_size
from daskforest.runtime.resources import Resources, compute_default_budget, resolve_n_jobs
from daskforest.runtime.runner import Runner, attach_cluster, configure_device

# Where a command runs: as its options say, or on the runner that the steps of a job share.
Execution = ExecutionOptions | Runner

_MIN_BUDGET_BYTES = 10 * 10**6
# The first run on a machine compiles the kernels, and Numba retains this much memory afterwards.
_COMPILER_BYTES = 130 * 10**6
# A limit up to this size reserves nothing for the compiler, as it could not spare that on every run. Of each byte
# above it, half is reserved, up to `_COMPILER_BYTES`.
_TIGHT_LIMIT_BYTES = 440 * 10**6


def check_positive_integer(option: str, value: int | None) -> None:
    """Raise ParameterError unless `value` is positive, or None for an option that was omitted."""
    validate_parameter(option, value, value is None or value > 0, "a positive integer")


def parse_value(text: str) -> Any:
    """Return the number, JSON value, or True, False or None in any letter case that `text` denotes, or else `text`."""
    for parse in (int, float, json.loads):
        with suppress(ValueError):
            return parse(text)
    with suppress(ValueError):
        return json.loads(text.lower().replace("none", "null"))
    return text


def build_file_options(format_options: InputFormatOptions) -> FileOptions:
    """Validate and convert the options. A tab delimiter may be written as "tab", or as a backslash and a "t"."""
    values = asdict(format_options)
    if format_options.delimiter in ("\\t", "tab"):
        values["delimiter"] = "\t"
    values["na"] = tuple(format_options.na or ())
    return FileOptions(**values)


@contextmanager
def open_cli_runner(execution: Execution) -> Iterator[Runner]:
    """Yield a runner that shows its progress. A cluster that it starts or connects to is closed afterwards."""
    if isinstance(execution, Runner):
        yield execution
        return
    resources = _compute_resources(execution)
    device = execution.device or "cpu"
    gpus = list_visible_gpus() if is_cuda_device(device, "--device") and execution.workers else ()
    with show_progress() as progress_callback:
        work_dir = resolve_location(execution.work_dir) if execution.work_dir else None
        runner = Runner(resources, resources, work_dir=work_dir, progress_callback=progress_callback)
        if execution.scheduler:
            cluster = connect_to_cluster(execution.scheduler)
        elif execution.workers:
            cluster = start_local_cluster(execution.workers, resources.n_threads, gpus)
        else:
            yield configure_device(runner, device)
            return
        with cluster as client:
            yield configure_device(attach_cluster(runner, client), device)


def _compute_resources(options: ExecutionOptions) -> Resources:
    """Return the resources of this process. By default, it shares the machine equally with any local workers."""
    check_positive_integer("--threads", options.threads)
    check_positive_integer("--workers", options.workers)
    if options.workers and options.scheduler:
        raise ParameterError("pass --workers or --scheduler, not both")
    n_workers = options.workers or 0
    n_threads = options.threads or max(1, resolve_n_jobs(None) // max(n_workers, 1))
    limit_bytes = parse_memory_size("--memory", options.memory)
    if limit_bytes is None:
        limit_bytes = (compute_default_budget() + PROCESS_OVERHEAD_BYTES) // (n_workers + 1)
    min_limit_bytes = PROCESS_OVERHEAD_BYTES + _MIN_BUDGET_BYTES
    if limit_bytes < min_limit_bytes:
        raise ResourceError(
            f"{format_bytes(limit_bytes)} of memory is too little: the libraries take "
            f"{format_bytes(PROCESS_OVERHEAD_BYTES)} in each process, so --memory must be at least "
            f"{format_bytes(min_limit_bytes)}"
        )
    compiler_bytes = min(_COMPILER_BYTES, max(limit_bytes - _TIGHT_LIMIT_BYTES, 0) // 2)
    reserved_bytes = PROCESS_OVERHEAD_BYTES + compiler_bytes
    return Resources(
        n_threads=n_threads,
        budget_bytes=limit_bytes - reserved_bytes,
        reserved_bytes=reserved_bytes,
        max_extra_reserved_bytes=_COMPILER_BYTES - compiler_bytes,
        limit_name="--memory",
    )
