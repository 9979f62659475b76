"""Bin a directory of Parquet files once, then fit, save and reload forests within a memory limit.

python pipelines/out_of_core.py            # on this process's threads
python pipelines/out_of_core.py --cluster  # on two worker processes; the fingerprints are the same
"""

import argparse
import tempfile
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import pandas as pd
from distributed import Client

from daskforest import RandomForestClassifier, ingest, load

N_FILES = 10


def generate_visits(n_rows: int, seed: int) -> pd.DataFrame:
    """Return synthetic visits to a shop, with the binary target `clicked`."""
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame({"device": rng.choice(["phone", "tablet", "desktop"], n_rows)})
    frame[["hour", "price", "scroll", "dwell"]] = rng.random((n_rows, 4))
    interest = frame.dwell - frame.price + 0.3 * (frame.device == "tablet")
    return frame.assign(clicked=interest + rng.normal(scale=0.1, size=n_rows) > 0)


def run_example(directory: Path, rows_per_file: int) -> None:
    """Write the table, the store and the model under `directory`, and print the test accuracy for two depths."""
    for file_index in range(N_FILES):
        generate_visits(rows_per_file, file_index).to_parquet(directory / f"visits-{file_index}.parquet")
    resource_limits = {"n_jobs": 2, "memory_limit": "40MB"}
    store = ingest(directory / "visits-*.parquet", target="clicked", store=directory / "visits.zarr", **resource_limits)
    test_frame = generate_visits(10_000, seed=N_FILES)
    for depth in (4, 10):
        model = RandomForestClassifier(20, max_depth=depth, random_state=0, **resource_limits).fit(store)
        model.save(directory / "model.zarr")
        accuracy = load(directory / "model.zarr").score(test_frame, test_frame.clicked)
        print(f"depth {depth}: accuracy {accuracy:.3f}, fingerprint {model.forest_.fingerprint()[:12]}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--cluster", action="store_true")
    parser.add_argument("--rows-per-file", type=int, default=200_000)
    arguments = parser.parse_args()
    loopback_options = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    with (
        Client(n_workers=2, threads_per_worker=1, **loopback_options) if arguments.cluster else nullcontext(),
        tempfile.TemporaryDirectory() as temporary_directory,
    ):
        run_example(Path(temporary_directory), arguments.rows_per_file)
