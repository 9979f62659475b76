"""Time a function call, or measure a daskforest command in a separate process. The latter requires Linux."""

import json
import math
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple, TypeVar

import psutil

ResultT = TypeVar("ResultT")

COMMAND = [sys.executable, "-m", "daskforest"]


class TrainingMeasurement(NamedTuple):
    """The resource usage and the result of one `daskforest train` process."""

    seconds: float  # from start to exit
    growth_seconds: float  # from the end of binning until the model is saved
    peak_bytes: int  # the resident memory of the largest process
    read_bytes: int  # counted in system calls, so reads from the page cache are included
    written_bytes: int
    strategy: str
    fingerprint: str
    log: str

    def __str__(self) -> str:
        return (
            f"{self.strategy}, {self.seconds:.1f} s ({self.growth_seconds:.1f} s growing), "
            f"peak {self.peak_bytes / 1e6:.0f} MB, read {self.read_bytes / 1e9:.1f} GB, "
            f"wrote {self.written_bytes / 1e9:.1f} GB, model {self.fingerprint[:10]}"
        )


def time_call(
    function: Callable[..., ResultT], *arguments: object, n_repeats: int = 1, max_seconds: float = math.inf
) -> tuple[float, ResultT]:
    """Return the median seconds of `function(*arguments)` and its last result. No call starts after `max_seconds`."""
    durations: list[float] = []
    while len(durations) < n_repeats and sum(durations) < max_seconds:
        start_time = time.perf_counter()
        result = function(*arguments)
        durations.append(time.perf_counter() - start_time)
    return statistics.median(durations), result


def run_json_command(*arguments: object) -> dict:
    """Run a daskforest command with --json, and return its parsed output."""
    process = subprocess.run([*COMMAND, *map(str, arguments), "--json"], capture_output=True, check=True)
    return json.loads(process.stdout)


def measure_training(
    model_path: Path, *arguments: object, on_start: Callable[[psutil.Process], None] | None = None
) -> TrainingMeasurement:
    """Run `daskforest train`, and exit with its log if it fails. `on_start` receives the running process."""
    with tempfile.TemporaryFile("w+") as log_file:
        start_time = time.perf_counter()
        process = psutil.Popen([*COMMAND, "train", "--model", model_path, *map(str, arguments)], stderr=log_file)
        if on_start:
            on_start(process)
        os.waitid(os.P_PID, process.pid, os.WEXITED | os.WNOWAIT)  # its I/O counters exist until it is reaped
        seconds = time.perf_counter() - start_time
        io_counters = process.io_counters()
        _, status, usage = os.wait4(process.pid, 0)
        log_file.seek(0)
        log = log_file.read()
    if status:
        sys.exit(log)
    binned_after_seconds, saved_after_seconds = map(float, re.findall(r"after ([\d.]+) s", log))
    return TrainingMeasurement(
        seconds=seconds,
        growth_seconds=saved_after_seconds - binned_after_seconds,
        peak_bytes=1024 * usage.ru_maxrss,
        read_bytes=io_counters.read_chars,
        written_bytes=io_counters.write_chars,
        strategy=re.findall(r"Plan: (.*?):", log)[0],
        fingerprint=run_json_command("info", model_path)["fingerprint"],
        log=log,
    )
