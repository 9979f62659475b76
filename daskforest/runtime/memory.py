"""Parsing and formatting memory sizes, measuring the memory of this process, and tuning glibc's allocator."""

import ctypes
import math
import os
import sys
import threading
from contextlib import suppress
from functools import cache
from pathlib import Path

import psutil
import pyarrow as pa
from dask.utils import parse_bytes

from daskforest.core.errors import ParameterError

# The resident size of Python, the libraries and the compiled kernels, before any data is loaded. It is a constant and
# not a measurement, so that plans are reproducible.
PROCESS_OVERHEAD_BYTES = 350 * 10**6
MIN_LIMIT_BYTES = 10**6  # a lower limit most likely lacks its unit

# Parameter numbers of glibc's `mallopt`, from malloc.h.
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3

_DEFAULT_MMAP_THRESHOLD_BYTES = 2**17  # glibc's default
_TASK_MMAP_THRESHOLD_BYTES = 2**23
_TASK_TRIM_THRESHOLD_BYTES = 2**25


def parse_memory_size(name: str, limit: str | float | None) -> int | None:
    """Convert a size such as "2GB" to bytes, and return None for None. `name` is the parameter to name in an error."""
    if limit is None:
        return None
    try:
        n_bytes = parse_bytes(limit)
    except (ValueError, AttributeError, OverflowError):
        n_bytes = 0
    # `parse_bytes` accepts a unit without a number, such as "GB".
    if n_bytes < MIN_LIMIT_BYTES or not str(limit).strip()[0].isdigit():
        raise ParameterError(f"{name} must be a size such as '2GB' or '500MB', not {limit!r}")
    return n_bytes


def format_bytes(n_bytes: float) -> str:
    """Format a size in decimal units. It is rounded up, so that a required size can be passed back as a limit."""
    for unit, unit_bytes in (("TB", 1e12), ("GB", 1e9), ("MB", 1e6)):
        if n_bytes >= unit_bytes:
            n_decimals = 1 if n_bytes < 100 * unit_bytes else 0
            rounded = math.ceil(n_bytes * 10**n_decimals / unit_bytes) / 10**n_decimals
            return f"{rounded:.{n_decimals}f} {unit}"
    return f"{math.ceil(n_bytes / 1e3)} kB"


@cache
def _get_process(pid: int) -> psutil.Process:
    return psutil.Process(pid)


def get_resident_bytes() -> int:
    """Return the current resident set size of this process."""
    return _get_process(os.getpid()).memory_info().rss


def get_peak_resident_bytes() -> int:
    """Return the highest resident set size that this process has had."""
    if sys.platform == "linux":  # ru_maxrss would start from the size of the parent process
        status = Path("/proc/self/status").read_text()
        peak_kibibytes = int(status.partition("VmHWM:")[2].split()[0])
        return 1024 * peak_kibibytes
    if sys.platform == "win32":
        return psutil.Process().memory_info().peak_wset
    import resource

    unit_bytes = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit_bytes


@cache
def get_system_memory_bytes(root: Path = Path("/")) -> int:
    """Return the machine's memory or, if lower, the lowest limit on this process's cgroup and its ancestors.

    Dask reads only the root cgroup, and so misses the limits that batch schedulers and systemd set. `root` is the
    directory that contains `proc` and `sys`.
    """
    limits = [psutil.virtual_memory().total]
    with suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, cgroup_name = line.split(":", 2)
            if not controllers:  # cgroup v2
                file_names = ["memory.max", "memory.high"]
            elif "memory" in controllers.split(","):  # cgroup v1
                file_names = ["memory.limit_in_bytes"]
            else:
                continue
            mount_point = root / "sys/fs/cgroup" / controllers
            cgroup = Path(cgroup_name.lstrip("/"))
            for directory in (cgroup, *cgroup.parents):
                for file_name in file_names:
                    with suppress(OSError, ValueError):  # the file does not exist, or contains "max"
                        limits.append(int((mount_point / directory / file_name).read_text()))
    return min(limits)


def _call_glibc(function_name: str, *arguments: int) -> None:
    """Call a function of glibc. Do nothing on a platform that lacks it."""
    if sys.platform != "linux":
        return
    function = getattr(ctypes.CDLL(None), function_name, None)
    if function is not None:
        function(*arguments)


def release_freed_memory() -> None:
    """Return freed memory to the operating system, so that one phase's buffers do not add to the next one's peak."""
    pa.default_memory_pool().release_unused()
    _call_glibc("malloc_trim", 0)


class HeapTrimmer:
    """A callable that releases freed memory if the process has grown by more than `slack_bytes`.

    Call it once per batch in a loop that allocates Arrow buffers, which glibc reuses poorly.
    """

    def __init__(self, slack_bytes: int) -> None:
        self._slack_bytes = slack_bytes
        self._baseline_bytes = math.inf  # the lowest resident size since the last release

    def __call__(self) -> None:
        resident_bytes = get_resident_bytes()
        self._baseline_bytes = min(self._baseline_bytes, resident_bytes)
        if resident_bytes > self._baseline_bytes + self._slack_bytes:
            release_freed_memory()
            self._baseline_bytes = get_resident_bytes()


class _BufferReuse:
    """A context manager that lets glibc reuse freed buffers while any daskforest task runs on this worker.

    Dask starts workers with MALLOC_TRIM_THRESHOLD_ set. glibc then maps every large buffer anew, which doubles the
    time of a scan. The thresholds are raised while at least one thread is inside the context, and restored afterwards.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._n_running_tasks = 0

    def __enter__(self) -> None:
        self._update_thresholds(task_count_change=1)

    def __exit__(self, *_exception_info: object) -> None:
        self._update_thresholds(task_count_change=-1)

    def _update_thresholds(self, task_count_change: int) -> None:
        configured_threshold = os.environ.get("MALLOC_TRIM_THRESHOLD_", "")
        if not configured_threshold.isdigit():
            return
        with self._lock:
            self._n_running_tasks += task_count_change
            if self._n_running_tasks:
                _call_glibc("mallopt", _M_TRIM_THRESHOLD, _TASK_TRIM_THRESHOLD_BYTES)
                _call_glibc("mallopt", _M_MMAP_THRESHOLD, _TASK_MMAP_THRESHOLD_BYTES)
            else:
                _call_glibc("mallopt", _M_TRIM_THRESHOLD, int(configured_threshold))
                _call_glibc("mallopt", _M_MMAP_THRESHOLD, _DEFAULT_MMAP_THRESHOLD_BYTES)


reuse_freed_buffers = _BufferReuse()
