"""Compare a plain forest with rotation ensembles, on classes that an oblique boundary divides.

python pipelines/rotations.py
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np

from daskforest import RandomForestClassifier, RandomRotationClassifier, load


def generate_oblique_table(n_rows: int, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """Return ten features with different scales, and whether their standardized sum is positive."""
    features = np.random.default_rng(seed).normal(size=(n_rows, 10))
    return features * np.geomspace(0.01, 100, 10), features.sum(axis=1) > 0


def run_example(directory: Path, n_rows: int) -> None:
    """Fit each model, save it under `directory`, and print the test accuracy of the reloaded model."""
    X_train, y_train = generate_oblique_table(n_rows, seed=0)
    X_test, y_test = generate_oblique_table(20_000, seed=1)
    models = {
        "plain forest": RandomForestClassifier(random_state=0),
        "10 rotations": RandomRotationClassifier(n_rotations=10, random_state=0),
        "a rotation for each tree": RandomRotationClassifier(random_state=0),
    }
    for name, model in models.items():
        model.fit(X_train, y_train).save(directory / "model.zarr")
        print(f"{name}: accuracy {load(directory / 'model.zarr').score(X_test, y_test):.4f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--rows", type=int, default=20_000)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary_directory:
        run_example(Path(temporary_directory), arguments.rows)
