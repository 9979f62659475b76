"""Check that a GPU and the CPU fit the same forest, and compare their times with scikit-learn on all cores.

python pipelines/benchmarks/gpu.py
python pipelines/benchmarks/gpu.py --rows 1000000 --max-depth 0 --peer-trees 100

Times include the transfers from and to host memory. Each is the median of `--repeats` runs, after a run on a small
table that compiles the kernels. The test table has as many rows as the training table, up to a million.
The exit status is 1 if the trees or the predictions differ.
"""

import argparse
import sys
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import joblib
import numpy as np
from commands import time_call
from sklearn import ensemble
from sklearn.base import BaseEstimator
from tables import N_FEATURES, ROWS_PER_FILE, TARGET, TEST_SEED, sensors

import daskforest
from daskforest.runtime.gpu import find_gpu

MAX_TEST_ROWS = 1_000_000
WARMUP_ROWS = 5000


class DeviceMeasurement(NamedTuple):
    """The timings and the results of one model."""

    fit_seconds: float
    predict_seconds: float
    model: BaseEstimator
    probabilities: np.ndarray


def generate_arrays(n_rows: int, first_seed: int = 0) -> tuple[np.ndarray, np.ndarray]:
    """Return X and y of the sensor table, generated in parallel."""
    X = np.empty((n_rows, N_FEATURES), np.float32)
    y = np.empty(n_rows, np.int8)

    def fill_rows(start: int) -> None:
        stop = min(start + ROWS_PER_FILE, n_rows)
        frame = sensors(stop - start, first_seed + start // ROWS_PER_FILE).to_pandas()
        y[start:stop] = frame.pop(TARGET)
        X[start:stop] = frame

    with ThreadPoolExecutor() as pool:
        list(pool.map(fill_rows, range(0, n_rows, ROWS_PER_FILE)))
    return X, y


def compare_devices(n_rows: int, n_trees: int, max_depth: int | None, n_repeats: int, n_peer_trees: int) -> bool:
    """Print the timings, and return whether the GPU and the CPU produce identical trees and predictions."""
    X, y = generate_arrays(n_rows)
    X_test, y_test = generate_arrays(min(n_rows, MAX_TEST_ROWS), TEST_SEED)
    params = {"max_depth": max_depth, "random_state": 0, "n_jobs": -1}
    print(
        f"{n_rows:,} x {N_FEATURES}, {n_trees} trees, depth {max_depth}; {find_gpu().name}, {joblib.cpu_count()} CPUs"
    )
    print(f"{'':16}{'fit':>10}{'predict':>12}{'accuracy':>10}")

    def measure_model(name: str, model: BaseEstimator, n_repeats: int, time_factor: float = 1.0) -> DeviceMeasurement:
        fit_seconds, _ = time_call(model.fit, X, y, n_repeats=n_repeats)
        predict_seconds, probabilities = time_call(model.predict_proba, X_test, n_repeats=n_repeats)
        fit_seconds *= time_factor
        predict_seconds *= time_factor
        accuracy = np.mean(probabilities.argmax(axis=1) == y_test)
        print(f"{name:16}{fit_seconds:8.2f} s{predict_seconds:10.3f} s{accuracy:10.4f}", flush=True)
        return DeviceMeasurement(fit_seconds, predict_seconds, model, probabilities)

    measurements = {}
    for device in ("cuda", "cpu"):
        model = daskforest.RandomForestClassifier(n_trees, device=device, **params)
        model.fit(X[:WARMUP_ROWS], y[:WARMUP_ROWS]).predict(X[:WARMUP_ROWS])
        measurements[device] = measure_model(device, model, n_repeats)
    if n_peer_trees:
        peer = ensemble.RandomForestClassifier(n_peer_trees, **params)
        measurements["scikit-learn"] = measure_model("scikit-learn", peer, 1, n_trees / n_peer_trees)
        print(f"scikit-learn grew {n_peer_trees} trees, once, and its times are scaled to {n_trees}")

    gpu = measurements.pop("cuda")
    for name, measurement in measurements.items():
        fit_speedup = measurement.fit_seconds / gpu.fit_seconds
        predict_speedup = measurement.predict_seconds / gpu.predict_seconds
        print(f"cuda against {name}: fit {fit_speedup:.1f}x, predict {predict_speedup:.1f}x")
    cpu = measurements["cpu"]
    has_same_trees = gpu.model.forest_.fingerprint() == cpu.model.forest_.fingerprint()
    is_identical = has_same_trees and np.array_equal(gpu.probabilities, cpu.probabilities)
    print(f"Trees and predictions are {'the same, bit for bit' if is_identical else 'DIFFERENT'}")
    return is_identical


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--rows", type=int, default=10_000_000)
    parser.add_argument("--trees", type=int, default=100)
    parser.add_argument("--max-depth", type=int, default=16, help="0 for no limit")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--peer-trees", type=int, default=joblib.cpu_count(), help="default: one for each CPU")
    arguments = parser.parse_args()
    is_identical = compare_devices(
        arguments.rows, arguments.trees, arguments.max_depth or None, arguments.repeats, arguments.peer_trees
    )
    sys.exit(0 if is_identical else 1)
