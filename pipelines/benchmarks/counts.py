"""Compare the passes, tasks and bytes of out-of-core training on 1 to 8 workers with docs/scaling.md."""

import argparse
import logging
import math
import re
import subprocess
from pathlib import Path

import numpy as np
import psutil
from commands import COMMAND, measure_training, run_json_command
from distributed import Client, Worker, get_task_stream
from tables import N_FEATURES, TARGET, ensure_sensor_files

N_TREES = 8
MEMORY_LIMIT = "440MB"

# The terms of the cost model
N_CANDIDATE_FEATURES = math.isqrt(N_FEATURES)
HISTOGRAM_BYTES = 256 * 8 * 3  # 256 bins of three int64 values
LEAF_BYTES = 60
STORE_ROW_BYTES = N_FEATURES + 2  # bin indices and the class index
BUCKET_ROW_BYTES = N_FEATURES + 8  # bin indices and the packed sample


def read_worker_counters(dask_worker: Worker) -> tuple[int, int, int]:
    """Return the bytes that this worker has read, written and sent to other workers."""
    io_counters = psutil.Process().io_counters()
    return io_counters.read_chars, io_counters.write_chars, dask_worker.transfer_outgoing_bytes_total


def sum_worker_counters(client: Client) -> np.ndarray:
    """Return the sum of `read_worker_counters` over all workers."""
    return np.sum(list(client.run(read_worker_counters).values()), axis=0)


def measure_counts(client: Client, store_path: Path, n_rows: int) -> dict[str, str]:
    """Train on the cluster, and return each measured quantity with the cost model's estimate in parentheses."""
    model_path = store_path.with_name("model.zarr")
    options = [store_path, "--max-depth", 16, "--memory", MEMORY_LIMIT, "--scheduler", client.scheduler.address]
    options += ["--work-dir", store_path.parent]
    measure_training(model_path, *options, "--trees", 1)  # so that importing libraries is not counted
    local_rows = run_json_command("plan", *options, "--trees", N_TREES)["local_rows"]
    start_counters = sum_worker_counters(client)
    with get_task_stream(client) as task_stream:
        run = measure_training(model_path, *options, "--trees", N_TREES)
    read_bytes, written_bytes, sent_bytes = sum_worker_counters(client) - start_counters
    logged_counts = re.findall(r"(\d+) level.* (\d+) routing.* (\d+) bucket", run.log)[0]
    n_level_passes, n_routing_passes, n_buckets = map(int, logged_counts)

    n_workers = len(client.nthreads())
    n_row_ranges = max(n_workers, min(4 * n_workers, 64))
    n_passes = n_level_passes + n_routing_passes
    n_in_bag_rows = -n_rows * math.expm1(-1)
    n_leaves = run_json_command("info", model_path)["leaves"]
    bucket_bytes = N_TREES * n_in_bag_rows * BUCKET_ROW_BYTES
    histogram_bytes = n_row_ranges * (n_buckets - N_TREES) * N_CANDIDATE_FEATURES * HISTOGRAM_BYTES
    return {
        "Workers": str(n_workers),
        "Level passes": f"{n_level_passes} ({2.5 * math.log2(n_in_bag_rows / local_rows):.0f})",
        "Buckets": f"{n_buckets} ({2 * N_TREES * n_in_bag_rows / local_rows:.0f})",
        "Routing passes": str(n_routing_passes),
        "Tasks": f"{len(task_stream.data)} ({n_passes * (n_row_ranges + 1) + n_buckets})",
        "Read (GB)": f"{read_bytes / 1e9:.2f} ({(n_passes * n_rows * STORE_ROW_BYTES + bucket_bytes) / 1e9:.2f})",
        "Written (GB)": f"{written_bytes / 1e9:.2f} ({bucket_bytes / 1e9:.2f})",
        "Moved (MB)": f"{sent_bytes / 1e6:.0f} ({(histogram_bytes + LEAF_BYTES * n_leaves) / 1e6:.0f})",
        "Coordinator (MB)": f"{run.peak_bytes / 1e6:.0f}",
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path, help="for generated tables, which later runs reuse, and scratch space")
    parser.add_argument("--rows", type=int, default=10**7)
    parser.add_argument("--workers", type=int, nargs="+", default=[1, 2, 4, 8])
    arguments = parser.parse_args()
    store_path = arguments.directory / "store.zarr"
    files = ensure_sensor_files(arguments.directory, arguments.rows)
    subprocess.run(
        [*COMMAND, "ingest", *files, "--target", TARGET, "--store", store_path, "--memory", MEMORY_LIMIT], check=True
    )
    loopback_options = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "silence_logs": logging.ERROR}
    for n_workers in arguments.workers:
        with Client(n_workers=n_workers, threads_per_worker=1, memory_limit=0, **loopback_options) as client:
            counts = measure_counts(client, store_path, arguments.rows)
        if n_workers == arguments.workers[0]:
            print("Measured, with the cost model's estimate in parentheses", " | ".join(counts), sep="\n")
        print(" | ".join(counts.values()), flush=True)
