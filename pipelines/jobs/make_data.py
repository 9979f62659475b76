"""Generate the tables that the example job files read: visits to a shop, and whether each ended in a click."""

import argparse
import math
from pathlib import Path

import numpy as np
import pandas as pd

N_TRAINING_FILES = 8


def generate_visits(n_rows: int, file_index: int) -> pd.DataFrame:
    """Return the rows of one file. `file_index` sets the random seed and the range of visit IDs."""
    rng = np.random.default_rng(file_index)
    frame = pd.DataFrame({"visit": np.arange(n_rows) + file_index * n_rows})
    frame["device"] = rng.choice(["phone", "tablet", "desktop"], n_rows)
    frame[["hour", "price", "scroll", "dwell"]] = rng.random((n_rows, 4))
    interest = frame.dwell - frame.price + 0.3 * (frame.device == "tablet")
    return frame.assign(clicked=interest + rng.normal(scale=0.1, size=n_rows) > 0)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", nargs="?", type=Path, default=Path(__file__).parent / "data")
    parser.add_argument("--rows", type=int, default=400_000, help="rows to train on")
    arguments = parser.parse_args()
    rows_per_file = math.ceil(arguments.rows / N_TRAINING_FILES)
    (arguments.directory / "train").mkdir(parents=True, exist_ok=True)
    for file_index in range(N_TRAINING_FILES):
        generate_visits(rows_per_file, file_index).to_parquet(arguments.directory / f"train/part-{file_index}.parquet")
    generate_visits(rows_per_file, N_TRAINING_FILES).to_parquet(arguments.directory / "test.parquet")
