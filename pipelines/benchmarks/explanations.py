"""Time SHAP values and permutation importance against the shap package and scikit-learn, on separate forests.

python pipelines/benchmarks/explanations.py speed classes/*.parquet --trees 100
python pipelines/benchmarks/explanations.py speed quantities/*.parquet --regression
python pipelines/benchmarks/explanations.py coverage quantities/*.parquet

A table has its label in the column `target`, and is split 80/20. Both libraries get its categories as numbers.
"""

import argparse
from functools import partial
from pathlib import Path

import numpy as np
import shap
from commands import time_call
from sklearn import ensemble, inspection
from tables import Features, encode_categories, load_train_test_split

import daskforest

COVERAGE_TABLE_SHAPES = [(2000, 1), (20_000, 2), (20_000, 10), (300_000, 5)]


def compare_speed(path: str, arguments: argparse.Namespace) -> None:
    """Print daskforest's times for SHAP values and permutation importance, and its speedups."""
    train_frame, y_train, test_frame, y_test = load_train_test_split(path, arguments.rows)
    X_train = encode_categories(train_frame).to_numpy(np.float32)
    X_test = encode_categories(test_frame).to_numpy(np.float32)
    class_name = "RandomForestRegressor" if arguments.regression else "RandomForestClassifier"
    params = {"n_estimators": arguments.trees, "max_depth": arguments.max_depth, "random_state": 0, "n_jobs": -1}
    model = getattr(daskforest, class_name)(**params).fit(X_train, y_train)
    peer = getattr(ensemble, class_name)(**params).fit(X_train, y_train)
    model.shap_values(X_test[:1])  # loads the kernels
    model.permutation_importance(X_test[:200], y_test[:200])
    n_peer_leaves = sum(tree.get_n_leaves() for tree in peer)
    label = f"{Path(path).stem}, {len(X_train):,} x {X_train.shape[1]}"
    print(f"{label}: {model.forest_.n_leaves:,} leaves, and scikit-learn {n_peer_leaves:,}")

    X_shap = X_test[: arguments.shap_rows]
    peer_seconds, _ = time_call(partial(shap.TreeExplainer(peer).shap_values, check_additivity=False), X_shap)
    seconds, _ = time_call(model.shap_values, X_shap)
    one_thread_seconds, _ = time_call(model.set_params(n_jobs=1).shap_values, X_shap)
    speedups = f"{peer_seconds / seconds:.0f}x; on one thread {peer_seconds / one_thread_seconds:.0f}x"
    print(f"  SHAP, {len(X_shap)} rows: {seconds:.3f} s, {speedups}")

    # scikit-learn can parallelize over columns with processes, or over trees with threads. The faster one is used.
    peer_durations = []
    for n_column_jobs, n_tree_jobs in ((-1, 1), (1, -1)):
        peer.set_params(n_jobs=n_tree_jobs)
        compute_importance = partial(inspection.permutation_importance, n_jobs=n_column_jobs)
        peer_durations.append(time_call(compute_importance, peer, X_test, y_test)[0])
    scoring = "r2" if arguments.regression else "accuracy"  # scikit-learn's default
    model.set_params(n_jobs=-1)
    seconds, _ = time_call(partial(model.permutation_importance, scoring=scoring), X_test, y_test)
    speedup = min(peer_durations) / seconds
    print(f"  Permutation importance, {len(X_test):,} rows: {seconds:.3f} s, {speedup:.0f}x", flush=True)


def generate_heteroscedastic_table(n_rows: int, n_columns: int, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """Return X and y. The standard deviation of the noise increases thirtyfold along the first column."""
    rng = np.random.default_rng(seed)
    X = rng.uniform(0, 10, (n_rows, n_columns))
    return X, X[:, 0] * np.sin(X[:, 0]) + (0.1 + 0.3 * X[:, 0]) * rng.normal(size=n_rows)


def measure_coverage(
    name: str, X_train: Features, y_train: np.ndarray, X_test: Features, y_test: np.ndarray, n_trees: int
) -> None:
    """Print the fraction of test targets inside the 90% prediction interval, for three parameter settings."""
    results = []
    for params in ({}, {"min_samples_leaf": 20}, {"max_depth": 6}):
        model = daskforest.RandomForestRegressor(n_trees, random_state=0, **params).fit(X_train, y_train)
        lower_bounds, upper_bounds = model.predict_quantiles(X_test, [0.05, 0.95]).T
        coverage = np.mean((lower_bounds <= y_test) & (y_test <= upper_bounds))
        results.append(f"{coverage:.1%} with {params or 'defaults'}")
    print(f"{name}, {len(y_train):,} x {X_train.shape[1]}: {', '.join(results)}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("experiment", choices=["speed", "coverage"])
    parser.add_argument("tables", nargs="*")
    parser.add_argument("--regression", action="store_true")
    parser.add_argument("--trees", type=int, default=100)
    parser.add_argument("--max-depth", type=int)
    parser.add_argument("--rows", type=int, help="the maximum number of rows per table")
    parser.add_argument("--shap-rows", type=int, default=64)
    arguments = parser.parse_args()
    if arguments.experiment == "coverage":
        for n_rows, n_columns in COVERAGE_TABLE_SHAPES:
            X_train, y_train = generate_heteroscedastic_table(n_rows, n_columns, seed=0)
            X_test, y_test = generate_heteroscedastic_table(20_000, n_columns, seed=1)
            measure_coverage("generated", X_train, y_train, X_test, y_test, arguments.trees)
    for path in arguments.tables:
        if arguments.experiment == "speed":
            compare_speed(path, arguments)
        else:
            measure_coverage(Path(path).stem, *load_train_test_split(path, arguments.rows), arguments.trees)
