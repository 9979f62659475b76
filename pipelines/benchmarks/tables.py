"""Provide tables for the benchmarks: split from a file, generated in memory, or cached as Parquet files."""

from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

N_FEATURES = 28  # of the sensor table
ROWS_PER_FILE = 1_000_000
ROW_GROUP_ROWS = 125_000
TARGET = "target"
TEST_SEED = 10**6  # larger than the seed of any training file

Features = np.ndarray | pd.DataFrame


def sensors(n_rows: int, seed: int) -> pa.Table:
    """Return float32 features, and a noisy binary target that depends on products and thresholds of 12 of them."""
    rng = np.random.default_rng(seed)
    x = rng.standard_normal((N_FEATURES, n_rows), np.float32)
    signal = x[0] * x[1] + np.abs(x[2] + x[3]) - 1.1 + np.sin(2 * x[4]) + (x[5] > 0.5) * x[6] + x[7:12].sum(axis=0) / 3
    columns = {f"x{index}": values for index, values in enumerate(x)}
    columns[TARGET] = (signal + rng.logistic(scale=0.6, size=n_rows) > 0).astype(np.int8)
    return pa.table(columns)


def generate_table(
    n_rows: int, n_columns: int, n_classes: int, seed: int, as_frame: bool
) -> tuple[Features, np.ndarray]:
    """Return float32 features, and a noisy target that depends on products and hinge functions of the first 16.

    With `n_classes=0` the target is continuous. With `as_frame`, every seventh column has 12 categories, and 10% of
    the values of the next column are missing.
    """
    rng = np.random.default_rng(seed)
    X = rng.standard_normal((n_rows, n_columns), np.float32)
    scores = rng.standard_normal((n_rows, max(n_classes, 1)), np.float32)
    for first_column, second_column, hinge_column in rng.integers(min(n_columns, 16), size=(12, 3)):
        term = np.tanh(X[:, first_column] * X[:, second_column])
        term += np.maximum(X[:, hinge_column], np.float32(rng.normal()))
        scores += (term - term.mean())[:, None] * rng.standard_normal(scores.shape[1], np.float32)
    y = scores.argmax(axis=1) if n_classes else scores[:, 0].astype(np.float64)
    if not as_frame:
        return X, y
    frame = pd.DataFrame(X, columns=[f"x{index}" for index in range(n_columns)])
    for name in frame.columns[::7]:
        frame[name] = pd.qcut(frame[name], 12, labels=[f"category {index}" for index in rng.permutation(12)])
    for name in frame.columns[1::7]:
        frame[name] = frame[name].mask(rng.random(n_rows) < 0.1)
    return frame, y


def load_train_test_split(
    path: str, max_rows: int | None = None, seed: int = 0
) -> tuple[pd.DataFrame, np.ndarray, pd.DataFrame, np.ndarray]:
    """Shuffle a Parquet table and split it 80/20. Return X_train, y_train, X_test and y_test."""
    frame = pd.read_parquet(path).sample(frac=1, random_state=seed)[:max_rows]
    y = frame.pop(TARGET).to_numpy()
    n_train_rows = len(frame) * 4 // 5
    return frame[:n_train_rows], y[:n_train_rows], frame[n_train_rows:], y[n_train_rows:]


def encode_categories(frame: pd.DataFrame) -> pd.DataFrame:
    """Replace the values of each categorical column with their category indices."""
    return frame.assign(**{name: frame[name].cat.codes for name in frame.select_dtypes("category")})


def ensure_sensor_files(directory: Path, n_rows: int, first_seed: int = 0) -> list[Path]:
    """Return Parquet files with `n_rows` rows in total, and write any that are missing.

    Tables of different sizes reuse the same full files.
    """
    paths = []
    directory.mkdir(parents=True, exist_ok=True)
    for seed, start in enumerate(range(0, n_rows, ROWS_PER_FILE), first_seed):
        n_file_rows = min(ROWS_PER_FILE, n_rows - start)
        path = directory / f"sensors-{seed}-{n_file_rows}.parquet"
        if not path.exists():
            temporary_path = path.with_suffix(".partial")
            pq.write_table(sensors(n_file_rows, seed), temporary_path, ROW_GROUP_ROWS, use_dictionary=False)
            temporary_path.replace(path)
        paths.append(path)
    return paths
