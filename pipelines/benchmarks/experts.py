"""Compare one global model with local experts, partitioned by input or by output, with and without stacking.

python pipelines/benchmarks/experts.py --rows 1000000
python pipelines/benchmarks/experts.py diamonds.parquet --learners linear tree

With no table, it generates one. A table has a numeric column `target`, and is split 80/20. Each model trains from a
Parquet file on two worker processes. Bytes are Linux's counts: those that all the processes read from files or write
to them, and those that cross the loopback interface, which nothing else should be using.
"""

import argparse
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd
import psutil
from distributed import Client
from sklearn.base import BaseEstimator, clone

from daskforest import DecisionTreeRegressor, GradientBoostingRegressor, LocalExpertsRegressor

N_CLUSTERS = 40
N_COLUMNS = 10
TREE_LEARNERS = {"tree": DecisionTreeRegressor(min_samples_leaf=20), "boosting": GradientBoostingRegressor()}


def generate_clustered_table(n_rows: int) -> pd.DataFrame:
    """Return rows in slightly overlapping clusters. Each has a separate linear target, with noise of variance 1."""
    rng = np.random.default_rng(0)
    centers, slopes = rng.normal(size=(2, N_CLUSTERS, N_COLUMNS))
    intercepts = rng.normal(scale=3, size=N_CLUSTERS)
    clusters = rng.integers(N_CLUSTERS, size=n_rows)
    offsets = rng.normal(size=(n_rows, N_COLUMNS))
    frame = pd.DataFrame(3 * centers[clusters] + offsets).add_prefix("x")
    target = intercepts[clusters] + (offsets * slopes[clusters]).sum(axis=1) + rng.normal(size=n_rows)
    return frame.assign(target=target)


def create_models(learner: str, n_rows: int) -> dict[str, BaseEstimator]:
    """Return one global model and four kinds of local experts, by name."""
    if learner in TREE_LEARNERS:
        expert = TREE_LEARNERS[learner]
        models = {"global": clone(expert)}
    else:
        expert = learner
        models = {"global": LocalExpertsRegressor(region_rows=n_rows)}  # one region is a global linear model
    for partition in ("input", "output"):
        models[partition] = LocalExpertsRegressor(expert, partition=partition, gate="region")
        models[f"{partition}, stacked"] = LocalExpertsRegressor(expert, partition=partition, gate="stack")
    return models


def read_counters() -> np.ndarray:
    """Return the time in seconds, the file I/O bytes of this process tree, and the bytes sent over loopback."""
    main_process = psutil.Process()
    io_counters = [process.io_counters() for process in (main_process, *main_process.children(recursive=True))]
    file_bytes = sum(counters.read_chars + counters.write_chars for counters in io_counters)
    network_bytes = psutil.net_io_counters(pernic=True)["lo"].bytes_sent
    return np.array([time.perf_counter(), file_bytes, network_bytes])


def compare_models(table_name: str, frame: pd.DataFrame, learners: list[str], directory: Path) -> None:
    """Print the test error and the cost of each model. The training file is written to `directory`."""
    frame = frame.sample(frac=1, random_state=0)
    y = frame.pop("target").to_numpy()
    n_train_rows = len(frame) * 4 // 5
    y_train, y_test = y[:n_train_rows], y[n_train_rows:]
    train_path = directory / "training.parquet"
    frame[:n_train_rows].to_parquet(train_path, index=False, row_group_size=n_train_rows // 16)
    for learner in learners:
        for model_name, model in create_models(learner, n_train_rows).items():
            model.set_params(random_state=0).fit(train_path, y_train)  # imports libraries and compiles kernels
            start_counters = read_counters()
            model.fit(train_path, y_train)
            seconds, file_bytes, network_bytes = read_counters() - start_counters
            rmse = np.sqrt(np.mean((model.predict(frame[n_train_rows:]) - y_test) ** 2))
            n_regions = getattr(model, "n_regions_", 1)
            metrics = f"{n_regions:8}{rmse:10.4g}{seconds:9.2f}{file_bytes / 1e6:11.1f}{network_bytes / 1e6:13.1f}"
            print(f"{table_name:20}{learner:10}{model_name:16}{metrics}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("tables", nargs="*", type=Path)
    parser.add_argument("--rows", type=int, default=1_000_000, help="of the generated table")
    parser.add_argument("--learners", nargs="+", choices=["linear", *TREE_LEARNERS], default=["linear", *TREE_LEARNERS])
    arguments = parser.parse_args()
    print(f"{'table':20}{'learner':10}{'model':16} regions      RMSE  fit (s) files (MB) network (MB)")
    with (
        tempfile.TemporaryDirectory() as temporary_directory,
        Client(n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address="127.0.0.1:0"),
    ):
        for table in arguments.tables:
            compare_models(table.stem, pd.read_parquet(table), arguments.learners, Path(temporary_directory))
        if not arguments.tables:
            compare_models(
                "generated", generate_clustered_table(arguments.rows), arguments.learners, Path(temporary_directory)
            )
