"""Time ForestSearch on the grid of the ReForeSt paper, against fitting its 300 combinations one by one.

python pipelines/benchmarks/search.py covertype.parquet
python pipelines/benchmarks/search.py protein.parquet --regression --halving

A table has its label in the column `target`, and is split 60/20/20 into training, validation and test rows.
"""

import argparse
import itertools
import math
from collections import Counter
from functools import partial
from typing import NamedTuple

import numpy as np
import pandas as pd
from commands import time_call
from sklearn import ensemble
from sklearn.experimental import enable_halving_search_cv  # noqa: F401
from sklearn.model_selection import HalvingGridSearchCV, ParameterGrid, ShuffleSplit

import daskforest

Grid = dict[str, list[int]]


class LabeledRows(NamedTuple):
    """The training, validation or test rows."""

    X: pd.DataFrame
    y: np.ndarray


def load_splits(path: str, seed: int) -> list[LabeledRows]:
    """Shuffle a table, and return its training, validation and test rows."""
    table = pd.read_parquet(path).sample(frac=1, random_state=seed)
    train_stop = len(table) * 3 // 5
    validation_stop = len(table) * 4 // 5
    frames = table[:train_stop], table[train_stop:validation_stop], table[validation_stop:]
    return [LabeledRows(frame.drop(columns="target"), frame["target"].to_numpy()) for frame in frames]


def create_reforest_grid(n_features: int) -> Grid:
    """Return the parameter grid of the ReForeSt paper."""
    return {
        "n_estimators": [50, 100, 200],
        "max_depth": [6, 8, 10, 12, 14],
        "max_bins": [16, 24, 32, 40, 48],
        "max_features": [math.ceil(n_features**power) for power in (0.4, 0.5, 0.6, 0.7)],
    }


def sample_combinations(grid: Grid) -> list[dict[str, int]]:
    """Return 30 combinations: each pair of n_estimators and max_depth, with a low and with a high max_features."""
    combinations = []
    max_bins_values = itertools.cycle(grid["max_bins"])
    for index, pair in enumerate(ParameterGrid({name: grid[name] for name in ("n_estimators", "max_depth")})):
        for max_features in (grid["max_features"][index % 2], grid["max_features"][-1 - index % 2]):
            combinations.append(pair | {"max_bins": next(max_bins_values), "max_features": max_features})
    return combinations


def estimate_separate_fits(
    forest_class: type, grid: Grid, train: LabeledRows, validation: LabeledRows, seed: int
) -> tuple[float, float]:
    """Print and return the seconds to fit and to score every combination separately, extrapolated from a sample."""
    combinations = sample_combinations(grid)
    extrapolation_factor = len(ParameterGrid(grid)) / len(combinations)
    fit_seconds = score_seconds = 0.0
    for params in combinations:
        model = forest_class(random_state=seed, **params)
        fit_seconds += extrapolation_factor * time_call(model.fit, *train)[0]
        score_seconds += extrapolation_factor * time_call(model.score, *validation)[0]
    print(
        f"one by one: {fit_seconds:.1f} s to fit and {score_seconds:.1f} s to score, "
        f"estimated from {len(combinations)} fits"
    )
    return fit_seconds, score_seconds


def benchmark_halving(class_name: str, grid: Grid, splits: list[LabeledRows], seed: int) -> None:
    """Print the time and test score of scikit-learn's HalvingGridSearchCV."""
    train, validation, test = splits
    # scikit-learn's forests have no max_bins, which leaves 60 combinations.
    grid = {name: values for name, values in grid.items() if name != "max_bins"}
    forest = getattr(ensemble, class_name)(n_jobs=-1, random_state=seed)
    search = HalvingGridSearchCV(forest, grid, cv=ShuffleSplit(1, test_size=0.25, random_state=seed), random_state=seed)
    seconds, _ = time_call(search.fit, pd.concat([train.X, validation.X]), np.append(train.y, validation.y))
    print(
        f"HalvingGridSearchCV: {seconds - search.refit_time_:.1f} s, and {search.refit_time_:.1f} s to refit, "
        f"test score {search.score(*test):.4f}, {search.best_params_}"
    )


def benchmark_search(path: str, is_regression: bool, seed: int, with_halving: bool) -> None:
    """Print the time, speedup and test score of ForestSearch, without and with pruning."""
    splits = load_splits(path, seed)
    train, validation, test = splits
    grid = create_reforest_grid(train.X.shape[1])
    class_name = "RandomForestRegressor" if is_regression else "RandomForestClassifier"
    forest_class = getattr(daskforest, class_name)
    validation_params = {"X_val": validation.X, "y_val": validation.y}
    warmup_grid = {"n_estimators": [12], "max_depth": [1, 2], "max_bins": [16, 48]}
    daskforest.ForestSearch(forest_class(), warmup_grid).fit(*train, **validation_params)

    fit_seconds, score_seconds = estimate_separate_fits(forest_class, grid, train, validation, seed)
    scoring = "r2" if is_regression else "accuracy"  # the metric of `model.score`
    for prune in (False, True):
        search = daskforest.ForestSearch(forest_class(random_state=seed), grid, scoring=scoring, prune=prune)
        seconds, _ = time_call(partial(search.fit, **validation_params), *train)
        print(
            f"{'pruned' if prune else 'unpruned'}: {seconds:.1f} s, {(fit_seconds + score_seconds) / seconds:.1f}x "
            f"({fit_seconds / seconds:.1f}x the fits alone), {search.n_trees_grown_} trees, "
            f"test score {search.score(*test):.4f}, {search.best_params_}"
        )
    print("dropped:", dict(Counter(filter(None, search.cv_results_["drop_reason"]))))
    if with_halving:
        benchmark_halving(class_name, grid, splits, seed)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("table")
    parser.add_argument("--regression", action="store_true")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--halving", action="store_true", help="also time scikit-learn's HalvingGridSearchCV")
    arguments = parser.parse_args()
    benchmark_search(arguments.table, arguments.regression, arguments.seed, arguments.halving)
