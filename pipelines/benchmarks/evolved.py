"""Measure evolved trees: on patterns whose best tree is known, against CART, and on threads and workers.

python pipelines/benchmarks/evolved.py patterns
python pipelines/benchmarks/evolved.py cart classes/*.parquet
python pipelines/benchmarks/evolved.py scale --rows 1000000

A table has its label in the column `target`, and is split 80/20.
"""

import argparse
import statistics
from pathlib import Path

import numpy as np
import pandas as pd
from commands import time_call
from distributed import Client
from patterns import PATTERNS
from sklearn.tree import DecisionTreeClassifier
from tables import TEST_SEED, load_train_test_split

from daskforest import EvolvedTreeClassifier


def compile_kernels() -> None:
    """Fit a small model, so that later timings exclude compiling and loading the kernels."""
    EvolvedTreeClassifier(n_generations=1).fit(*PATTERNS["diamond"].table(1000, 0))


def benchmark_patterns(n_rows: int, n_seeds: int) -> None:
    """Print, for each pattern, the size of the optimal tree and the results of several seeds."""
    print("pattern | fewest leaves | leaves, by seed | held-out accuracy | median seconds")
    for name, pattern in PATTERNS.items():
        models = [EvolvedTreeClassifier(random_state=seed) for seed in range(n_seeds)]
        durations = [time_call(model.fit, *pattern.table(n_rows, seed))[0] for seed, model in enumerate(models)]
        X_test, y_test = pattern.table(n_rows, TEST_SEED)
        scores = [model.score(X_test, y_test) for model in models]
        leaf_counts = ", ".join(str(model.get_n_leaves()) for model in models)
        metrics = f"{min(scores):.2%} to {max(scores):.2%} | {statistics.median(durations):.1f}"
        print(f"| {name} | {pattern.fewest_leaves} | {leaf_counts} | {metrics} |", flush=True)


def compare_with_cart(path: str, tree_type: str, alpha: float | None, seed: int) -> list[float]:
    """Return the evolved tree's leaf count and accuracy, CART's accuracy, and the evolved tree's fit seconds.

    CART gets one-hot encoded categories, and may use as many leaves as the evolved tree has.
    """
    X_train, y_train, X_test, y_test = load_train_test_split(path, seed=seed)
    model = EvolvedTreeClassifier(tree_type=tree_type, alpha=alpha, random_state=seed)
    seconds, _ = time_call(model.fit, X_train, y_train)
    n_leaves = model.get_n_leaves()
    if n_leaves > 1:
        X_encoded = pd.get_dummies(pd.concat([X_train, X_test])).to_numpy(np.float32, na_value=np.nan)
        cart = DecisionTreeClassifier(max_leaf_nodes=n_leaves, random_state=seed)
        cart_score = cart.fit(X_encoded[: len(X_train)], y_train).score(X_encoded[len(X_train) :], y_test)
    else:
        majority_class = pd.Series(y_train).mode()[0]
        cart_score = np.mean(y_test == majority_class)
    return [n_leaves, model.score(X_test, y_test), cart_score, seconds]


def benchmark_cart(paths: list[str], alpha: float | None, n_seeds: int) -> None:
    """Print the comparison with CART for each table, averaged over seeds."""
    print("table | for univariate and for mixed trees: leaves | accuracy | CART's | seconds")
    table_means = []
    for path in paths:
        results = [
            [compare_with_cart(path, tree_type, alpha, seed) for tree_type in ("univariate", "mixed")]
            for seed in range(n_seeds)
        ]
        table_means.append(np.mean(results, axis=0))
        print_row(Path(path).stem, table_means[-1])
    print_row("mean", np.mean(table_means, axis=0))


def print_row(name: str, results: np.ndarray) -> None:
    """Print one result of `compare_with_cart` per tree type, as a Markdown table row."""
    print(f"| {name} |", *("{:.1f} | {:.4f} | {:.4f} | {:.1f} |".format(*result) for result in results), flush=True)


def benchmark_scaling(pattern_name: str, n_rows: int, n_repeats: int) -> None:
    """Print the fit time on one and two threads, and on one and two workers."""
    pattern = PATTERNS[pattern_name]
    X, y = pattern.table(n_rows, 0)

    def time_fit(n_jobs: int = -1) -> tuple[float, EvolvedTreeClassifier]:
        return time_call(EvolvedTreeClassifier(random_state=0, n_jobs=n_jobs).fit, X, y)

    def print_fits(label: str, fits: list[tuple[float, EvolvedTreeClassifier]]) -> None:
        durations = [seconds for seconds, _ in fits]
        _, model = fits[-1]
        score = model.score(*pattern.table(100_000, TEST_SEED))
        print(
            f"{label}: {statistics.median(durations):.2f} s ({min(durations):.2f} to {max(durations):.2f}),",
            f"{model.get_n_leaves()} leaves, {score:.2%}, {model.forest_.fingerprint()[:10]}",
        )

    # The thread counts alternate, so that a temporary slowdown of the machine affects both.
    alternating_fits = [time_fit(n_jobs) for _ in range(n_repeats) for n_jobs in (1, 2)]
    print_fits("1 thread", alternating_fits[0::2])
    print_fits("2 threads", alternating_fits[1::2])
    for n_workers in (1, 2):
        with Client(n_workers=n_workers, threads_per_worker=1, dashboard_address=None) as client:
            client.run(compile_kernels)
            print_fits(f"{n_workers} worker(s)", [time_fit() for _ in range(n_repeats)])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("experiment", choices=["patterns", "cart", "scale"])
    parser.add_argument("tables", nargs="*")
    parser.add_argument("--rows", type=int, default=100_000)
    parser.add_argument("--pattern", choices=PATTERNS, default="chessboard")
    parser.add_argument("--alpha", type=float)
    parser.add_argument("--runs", type=int, default=5, help="the number of seeds or, for scale, of repeats")
    arguments = parser.parse_args()
    compile_kernels()
    if arguments.experiment == "patterns":
        benchmark_patterns(arguments.rows, arguments.runs)
    elif arguments.experiment == "cart":
        benchmark_cart(arguments.tables, arguments.alpha, arguments.runs)
    else:
        benchmark_scaling(arguments.pattern, arguments.rows, arguments.runs)
