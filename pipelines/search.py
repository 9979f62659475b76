"""Bin a table once, search 120 combinations of parameters on it, and save the best model.

python pipelines/search.py
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd

from daskforest import ForestSearch, RandomForestClassifier, ingest, load

GRID = {
    "n_estimators": [50, 200],
    "max_depth": [4, 8, 12, 16, None],
    "max_bins": [16, 64],
    "max_features": [1, 2, 4],
    "min_samples_leaf": [1, 10],
}


def generate_loans(n_rows: int, seed: int) -> pd.DataFrame:
    """Return synthetic loans, with the binary target `defaulted`."""
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame({"purpose": rng.choice(["car", "home", "study"], n_rows)})
    frame[["income", "amount", "age", "term", "savings"]] = rng.lognormal(size=(n_rows, 5))
    risk = np.log(frame.amount / frame.income) - np.log1p(frame.savings) * (frame.purpose == "home")
    return frame.assign(defaulted=risk + rng.logistic(scale=0.5, size=n_rows) > 0.5)


def run_example(directory: Path, n_rows: int) -> None:
    """Write the store and the best model under `directory`, and print the search results."""
    store = ingest(generate_loans(n_rows, 0), target="defaulted", store=directory / "loans.zarr", max_bins=64)
    search = ForestSearch(RandomForestClassifier(random_state=0), GRID, scoring="neg_log_loss")
    search.fit(store, save_to=directory / "best.zarr")  # repeating this call resumes an interrupted search

    results = pd.DataFrame(search.cv_results_).sort_values("rank_test_score")
    print(results.filter(regex="param_|mean_test_score").head(5).to_string(index=False))
    print(results.value_counts(["dropped_at", "drop_reason"], sort=False).to_string())
    test_frame = generate_loans(10_000, 1)
    accuracy = load(directory / "best.zarr").score(test_frame, test_frame.defaulted)
    print(f"{search.n_trees_grown_} trees grown; accuracy {accuracy:.3f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--rows", type=int, default=100_000)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary_directory:
        run_example(Path(temporary_directory), arguments.rows)
