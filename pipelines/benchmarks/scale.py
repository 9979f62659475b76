"""Measure out-of-core and distributed training. Run this on an idle machine, after the kernels are compiled.

memory   --rows with --memory, versus no memory limit and versus a tenth of the rows (100M rows need 25 GB of disk)
workers  one worker, two workers, two threads, and two workers of which one is killed
boosting --rows with --memory, with no memory limit, and on two workers with and without a worker failure
spark    two workers versus Spark MLlib on two threads; needs pyspark and Java
"""

import argparse
import json
import subprocess
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import psutil
from commands import TrainingMeasurement, measure_training, run_json_command
from tables import TARGET, TEST_SEED, ensure_sensor_files

TWO_WORKERS = ["--workers", 2, "--threads", 1]


def print_fingerprint_check(*runs: TrainingMeasurement) -> None:
    """Print whether all runs produced the same model."""
    print("Same model:", len({run.fingerprint for run in runs}) == 1)


def measure_and_print(
    label: str, *options: object, on_start: Callable[[psutil.Process], None] | None = None
) -> TrainingMeasurement:
    """Call `measure_training`, and print its result after `label`."""
    run = measure_training(*options, on_start=on_start)
    print(f"{label}: {run}", flush=True)
    return run


def kill_busiest_worker(delay_seconds: float, coordinator: psutil.Process) -> None:
    """After a delay, kill the child process of `coordinator` that has used the most CPU time."""
    time.sleep(delay_seconds)
    max(coordinator.children(), key=lambda child: child.cpu_times().user).kill()


def benchmark_memory(arguments: argparse.Namespace) -> None:
    """Measure how a forest's training time depends on the memory limit and on the number of rows."""
    n_rows = arguments.rows or 10**8
    model_path = arguments.directory / "model.zarr"
    options = ["--target", TARGET, "--trees", 10, "--max-depth", 16, "--threads", 2, "--work-dir", arguments.directory]

    def measure_run(n_rows: int, memory_limit: str) -> TrainingMeasurement:
        files = ensure_sensor_files(arguments.directory, n_rows)
        label = f"{n_rows:,} rows, --memory {memory_limit}"
        return measure_and_print(label, model_path, *files, *options, "--memory", memory_limit)

    small_run = measure_run(n_rows // 10, arguments.memory)
    limited_run = measure_run(n_rows, arguments.memory)
    unlimited_run = measure_run(n_rows, "1TB")
    print(f"Growth takes {limited_run.growth_seconds / unlimited_run.growth_seconds:.2f}x its time with ample memory")
    print(
        f"Ten times the rows take {limited_run.seconds / small_run.seconds:.1f}x the time, "
        f"and {limited_run.growth_seconds / small_run.growth_seconds:.1f}x for growth alone"
    )
    print_fingerprint_check(limited_run, unlimited_run)


def benchmark_workers(arguments: argparse.Namespace) -> None:
    """Measure a forest's training time on workers and threads, and after a worker failure."""
    files = ensure_sensor_files(arguments.directory, arguments.rows or 10**7)
    options = [arguments.directory / "model.zarr", *files, "--target", TARGET, "--trees", arguments.trees]
    options += ["--max-depth", 16, "--memory", arguments.memory, "--work-dir", arguments.directory]
    one_worker_run = measure_and_print("One worker", *options, "--workers", 1, "--threads", 1)
    two_worker_run = measure_and_print("Two workers", *options, *TWO_WORKERS)
    two_thread_run = measure_and_print("Two threads", *options, "--threads", 2)
    kill_worker = partial(kill_busiest_worker, two_worker_run.seconds / 2)
    failure_run = measure_and_print("One of two killed", *options, *TWO_WORKERS, on_start=kill_worker)
    print(f"Two workers are {one_worker_run.seconds / two_worker_run.seconds:.2f}x as fast as one")
    print(f"They take {two_worker_run.seconds / two_thread_run.seconds:.2f}x the time of two threads")
    print_fingerprint_check(one_worker_run, two_worker_run, two_thread_run, failure_run)


def benchmark_boosting(arguments: argparse.Namespace) -> None:
    """Measure boosting with and without a memory limit, on workers, and after a worker failure."""
    files = ensure_sensor_files(arguments.directory, arguments.rows or 45 * 10**6)
    options = [arguments.directory / "model.zarr", *files, "--target", TARGET, "--learner", "boosting"]
    options += ["--trees", arguments.trees, "--work-dir", arguments.directory]
    limited_run = measure_and_print(
        f"--memory {arguments.memory}", *options, "--memory", arguments.memory, "--threads", 2
    )
    unlimited_run = measure_and_print("Ample memory", *options, "--threads", 2)
    two_worker_run = measure_and_print("Two workers", *options, *TWO_WORKERS)
    kill_worker = partial(kill_busiest_worker, two_worker_run.seconds - two_worker_run.growth_seconds / 2)
    failure_run = measure_and_print("One of two killed", *options, *TWO_WORKERS, on_start=kill_worker)
    print_fingerprint_check(limited_run, unlimited_run, two_worker_run, failure_run)


def benchmark_spark(arguments: argparse.Namespace) -> None:
    """Compare training time and accuracy with Spark MLlib."""
    if arguments.tables:
        train_path, test_path = arguments.tables
    else:
        train_path = ensure_sensor_files(arguments.directory, arguments.rows or 10**6)[0]
        test_path = ensure_sensor_files(arguments.directory, 10**5, TEST_SEED)[0]
    model_path = arguments.directory / "model.zarr"
    run = measure_training(model_path, train_path, "--target", TARGET, "--trees", 100, "--max-depth", 10, *TWO_WORKERS)
    accuracy = run_json_command("evaluate", model_path, test_path)["accuracy"]
    print(f"Two workers: {run}, accuracy {accuracy:.4f}", flush=True)

    command = [arguments.spark_python, Path(__file__).with_name("spark_forest.py"), train_path, test_path, TARGET]
    spark_output = subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout
    spark_run = json.loads(spark_output.splitlines()[-1])
    print(f"Spark {spark_run['version']}: fit {spark_run['seconds']:.1f} s, accuracy {spark_run['accuracy']:.4f}")
    speedup = spark_run["seconds"] / run.seconds
    print(f"daskforest is {speedup:.1f}x as fast, with its start-up counted and Spark's not")


if __name__ == "__main__":
    experiments = {
        "memory": benchmark_memory,
        "workers": benchmark_workers,
        "boosting": benchmark_boosting,
        "spark": benchmark_spark,
    }
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("experiment", choices=experiments)
    parser.add_argument("directory", type=Path, help="for generated tables, which later runs reuse, and scratch space")
    parser.add_argument("--rows", type=int)
    parser.add_argument("--memory", default="1GB")
    parser.add_argument("--trees", type=int, default=50, help="for workers and boosting")
    parser.add_argument("--tables", nargs=2, type=Path, metavar=("TRAIN", "TEST"), help="for spark: Parquet files")
    parser.add_argument("--spark-python", default=sys.executable, help="an interpreter that has pyspark")
    arguments = parser.parse_args()
    arguments.directory.mkdir(parents=True, exist_ok=True)
    experiments[arguments.experiment](arguments)
