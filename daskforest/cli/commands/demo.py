"""The demo command: generate a table, train on it under a memory limit that forces out-of-core mode, and evaluate."""

import logging
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from daskforest.cli.commands.evaluation import run_evaluate
from daskforest.cli.commands.training import run_train
from daskforest.cli.options import ExecutionOptions, InputFormatOptions, LearnerOptions, TableOptions, TargetOptions
from daskforest.cli.settings import check_positive_integer, open_cli_runner
from daskforest.core.filesystem import make_directory, open_atomic_write
from daskforest.core.paths import Location
from daskforest.runtime.gpu import CUDA_HOST_OVERHEAD_BYTES
from daskforest.runtime.memory import format_bytes, release_freed_memory
from daskforest.runtime.resources import resolve_n_jobs

logger = logging.getLogger(__name__)

_MEMORY_LIMIT_BYTES = 450 * 10**6
_MAX_THREADS = 4  # more would not fit the memory limit
_ROWS_PER_FILE = 100_000
_N_SENSORS = 18
_RISK_BY_SITE = {"coast": 0.8, "desert": -0.6, "forest": 0.0, "mountain": -1.0, "valley": 0.5}


def run_demo(n_rows: int, options: ExecutionOptions) -> None:
    """Train on `n_rows` generated rows, and print the scores on a test set. All files are removed afterwards."""
    check_positive_integer("--rows", n_rows)
    options = _apply_default_limits(options)
    with open_cli_runner(ExecutionOptions(work_dir=options.work_dir)) as runner:
        scratch_directory = runner.open_scratch_directory()
        logger.info("Generating %s rows, to train on within %s of memory", f"{n_rows:,}", options.memory)
    with scratch_directory as directory:
        _write_table(directory / "test", _ROWS_PER_FILE, first_file_index=0)
        _write_table(directory / "train", n_rows, first_file_index=1)
        release_freed_memory()
        model_path = str(directory / "model.zarr")
        table_options = TableOptions(target=["failed"])
        learner_options = LearnerOptions(trees=30, max_depth=14)
        run_train([str(directory / "train")], model_path, table_options, learner_options, InputFormatOptions(), options)
        run_evaluate(model_path, [str(directory / "test")], TargetOptions(), InputFormatOptions(), options)


def _apply_default_limits(options: ExecutionOptions) -> ExecutionOptions:
    if not options.threads:
        n_threads = None if options.workers else min(resolve_n_jobs(None), _MAX_THREADS)
        options = replace(options, threads=n_threads)
    if not options.memory:
        limit_bytes = _MEMORY_LIMIT_BYTES
        if options.device == "cuda":
            limit_bytes += CUDA_HOST_OVERHEAD_BYTES
        options = replace(options, memory=format_bytes(limit_bytes))
    return options


def _write_table(directory: Location, n_rows: int, first_file_index: int) -> None:
    """Write Parquet files. A file's index is its random seed, so files with different indices are independent."""
    make_directory(directory)
    for file_index, first_row in enumerate(range(0, n_rows, _ROWS_PER_FILE), first_file_index):
        table = _generate_rows(min(_ROWS_PER_FILE, n_rows - first_row), seed=file_index)
        with open_atomic_write(directory / f"part-{file_index}.parquet") as file:
            pq.write_table(table, file, use_dictionary=["site"], compression="none")


def _generate_rows(n_rows: int, seed: int) -> pa.Table:
    """Return machines' sensor readings, and whether each machine failed.

    Failure depends on the site and the first three sensors; the others are noise. The first is missing in 10% of rows.
    """
    rng = np.random.default_rng(seed)
    readings = rng.standard_normal((_N_SENSORS, n_rows), np.float32)
    site_indices = rng.integers(len(_RISK_BY_SITE), size=n_rows, dtype=np.int8)
    is_missing = rng.random(n_rows) < 0.1
    sensor_risk = np.where(is_missing, 1.0, readings[0]) + np.abs(readings[1]) - 0.8 + np.sin(2 * readings[2])
    site_risk = np.array(list(_RISK_BY_SITE.values()))[site_indices]
    risk = sensor_risk + site_risk + 0.3 * rng.standard_normal(n_rows)
    sensor_columns = {f"sensor_{index}": pa.array(values) for index, values in enumerate(readings)}
    sensor_columns["sensor_0"] = pa.array(readings[0], mask=is_missing)
    sites = pa.DictionaryArray.from_arrays(site_indices, list(_RISK_BY_SITE))
    return pa.table({"site": sites, **sensor_columns, "failed": risk > 0})
