"""Compare the scores and times of boosted trees with LightGBM and XGBoost at matching settings.

python pipelines/benchmarks/boosting.py generated:1000000x28 classes/*.parquet --splits 5
python pipelines/benchmarks/boosting.py quantities/*.parquet --regression

A table has its label in the column `target`, and is split 80/20. All three get its categories as categories.
The settings are scikit-learn's defaults without early stopping: 100 rounds of 31 leaves, at a learning rate of 0.1.
"""

import argparse
import os
from pathlib import Path

import lightgbm
import numpy as np
import xgboost
from commands import time_call
from sklearn.base import BaseEstimator
from tables import Features, generate_table, load_train_test_split

import daskforest


def create_models(is_regression: bool, n_rounds: int, l2: float) -> dict[str, BaseEstimator]:
    """Return each library's model. XGBoost has no min_samples_leaf, and keeps its minimum hessian sum of 1."""
    suffix = "Regressor" if is_regression else "Classifier"
    common_params = {"learning_rate": 0.1, "n_jobs": len(os.sched_getaffinity(0)), "random_state": 0}
    peer_params = common_params | {"n_estimators": n_rounds, "reg_lambda": l2}
    return {
        "daskforest": getattr(daskforest, f"GradientBoosting{suffix}")(
            max_iter=n_rounds, l2_regularization=l2, early_stopping=False, **common_params
        ),
        "LightGBM": getattr(lightgbm, f"LGBM{suffix}")(verbose=-1, **peer_params),
        "XGBoost": getattr(xgboost, f"XGB{suffix}")(
            grow_policy="lossguide", max_leaves=31, max_depth=0, enable_categorical=True, **peer_params
        ),
    }


def load_table(table: str, is_regression: bool, seed: int) -> tuple[Features, np.ndarray, Features, np.ndarray]:
    """Return X_train, y_train, X_test and y_test for a Parquet path or for generated:ROWSxCOLUMNS."""
    if table.startswith("generated:"):
        n_rows, n_columns = map(int, table.removeprefix("generated:").split("x"))
        X, y = generate_table(n_rows * 5 // 4, n_columns, 0 if is_regression else 2, seed, as_frame=False)
        return X[:n_rows], y[:n_rows], X[n_rows:], y[n_rows:]
    X_train, y_train, X_test, y_test = load_train_test_split(table, seed=seed)
    if not is_regression:  # XGBoost accepts only class indices
        classes = np.unique(y_train)
        y_train = classes.searchsorted(y_train)
        y_test = np.where(np.isin(y_test, classes), classes.searchsorted(y_test), -1)
    return X_train, y_train, X_test, y_test


def compare_libraries(table: str, arguments: argparse.Namespace) -> None:
    """Print each library's mean score and minimum fit time, and daskforest's speedups over the fastest peer."""
    models = create_models(arguments.regression, arguments.rounds, arguments.l2)
    min_seconds = {library: np.full(2, np.inf) for library in models}  # to fit and to predict
    score_sums = dict.fromkeys(models, 0.0)
    for seed in range(arguments.splits):
        X_train, y_train, X_test, y_test = load_table(table, arguments.regression, seed)
        if seed == 0:
            warmup_model = create_models(arguments.regression, 5, arguments.l2)["daskforest"]
            warmup_model.fit(X_train, y_train).predict(X_test)  # loads the kernels
        for library, model in models.items():
            fit_seconds, _ = time_call(model.fit, X_train, y_train)
            predict_seconds, _ = time_call(model.predict, X_test)
            min_seconds[library] = np.minimum(min_seconds[library], [fit_seconds, predict_seconds])
            score_sums[library] += model.score(X_test, y_test)
    daskforest_seconds, *peer_seconds = min_seconds.values()
    fit_speedup, predict_speedup = np.min(peer_seconds, axis=0) / daskforest_seconds
    label = f"{Path(table).stem}, {len(X_train):,} x {X_train.shape[1]}"
    scores = " | ".join(f"{score_sum / arguments.splits:.4f}" for score_sum in score_sums.values())
    fit_times = " | ".join(f"{fit_seconds:.2f}" for fit_seconds, _ in min_seconds.values())
    print(f"| {label} | {scores} | {fit_times} | {fit_speedup:.1f}x | {predict_speedup:.1f}x |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("tables", nargs="+")
    parser.add_argument("--regression", action="store_true")
    parser.add_argument("--rounds", type=int, default=100)
    parser.add_argument("--l2", type=float, default=0.0)
    parser.add_argument(
        "--splits", type=int, default=1, help="the number of splits; reports the mean score and minimum time"
    )
    arguments = parser.parse_args()
    print("| Table | scores of daskforest, LightGBM and XGBoost | their seconds | fit | predict |")
    for table in arguments.tables:
        compare_libraries(table, arguments)
