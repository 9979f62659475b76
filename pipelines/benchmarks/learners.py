"""Fit every learner with its defaults, and compare score, time and size.

python pipelines/benchmarks/learners.py classes/*.parquet
python pipelines/benchmarks/learners.py quantities/*.parquet --regression

A table has its label in the column `target`, and is split 80/20.
"""

import argparse
from pathlib import Path

from commands import time_call
from tables import load_train_test_split

import daskforest

LEARNERS = [
    ("DecisionTree", {}),
    ("RandomForest", {}),
    ("ExtraTrees", {}),
    ("RandomRotation", {}),
    ("GradientBoosting", {}),
    ("GradientBoosting", {"max_iter": 1000, "max_leaf_nodes": 127, "l2_regularization": 1.0}),
    ("LocalExperts", {}),
    ("LocalExperts", {"experts": "boosting"}),
]


def compare_learners(path: str, class_suffix: str) -> None:
    """Print one table row per learner. `class_suffix` is "Classifier" or "Regressor"."""
    X_train, y_train, X_test, y_test = load_train_test_split(path)
    n_rows, n_columns = X_train.shape
    print(f"{Path(path).stem}, {n_rows:,} x {n_columns}: score | fit (s) | predict (µs a row) | size (MB)")
    for class_prefix, params in LEARNERS:
        model = getattr(daskforest, class_prefix + class_suffix)(random_state=0, **params)
        model.fit(X_train, y_train).predict(X_test)  # loads the kernels
        fit_seconds, _ = time_call(model.fit, X_train, y_train)
        predict_seconds, _ = time_call(model.predict, X_test, n_repeats=3)
        model_bytes = model.forest_.__sizeof__()
        costs = f"{fit_seconds:.2f} | {1e6 * predict_seconds / len(X_test):.2f} | {model_bytes / 1e6:.2f}"
        print(f"| {class_prefix} {params or ''} | {model.score(X_test, y_test):.4f} | {costs} |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("tables", nargs="+")
    parser.add_argument("--regression", action="store_true")
    arguments = parser.parse_args()
    for table in arguments.tables:
        compare_learners(table, "Regressor" if arguments.regression else "Classifier")
