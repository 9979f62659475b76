"""Compare daskforest with other libraries' random forests, and report time, peak memory, model size and score.

pip install scikit-learn-intelex snapml xgboost lightgbm matplotlib
python pipelines/benchmarks/peers.py --chart peers.svg
python pipelines/benchmarks/peers.py 1000000x28x2x10 300000x20x0 my-tables/ --libraries daskforest oneDAL

A generated table is ROWSxCOLUMNSxCLASSES[xDEPTH], with 0 classes for regression. A directory contains Parquet files,
each with its label in the column `target`; a label of floats is a regression. A fifth of the rows is held out. Each
library runs in a separate process, on all CPUs. It needs Linux or macOS.
"""

import argparse
import json
import pickle
import resource
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
from commands import time_call
from libraries import LIBRARIES, create_forest
from sklearn.base import BaseEstimator
from sklearn.metrics import accuracy_score, r2_score
from tables import TARGET, Features, encode_categories, generate_table

TABLES = ["300000x28x2x10", "100000x28x2", "40000x64x10", "40000x20x0", "20000x1000x2x10", "5000x20x2"]
INPUT_FORMATS = ["float32", "float64", "fortran", "pandas"]
_WARMUP_ROWS = 3000
_CHART_TICKS = [1, 2, 5, 10, 20, 50, 100]


class LibraryMeasurement(NamedTuple):
    """The results of one library on one table. The field names are the column headers of the output."""

    fit_s: float
    predict_s: float
    one_row_ms: float
    peak_mb: float  # the resident memory of the process, including the table, up to the end of the fit
    model_mb: float  # saved for daskforest, and pickled for the others
    score: float  # accuracy or R²


def load_table(
    table: str, input_format: str, seed: int, supports_categories: bool
) -> tuple[Features, np.ndarray, int | None]:
    """Return X, y and max_depth for a Parquet path or for a specification ROWSxCOLUMNSxCLASSES[xDEPTH]."""
    as_frame = input_format == "pandas"
    max_depth = None
    if table.endswith(".parquet"):
        X = pd.read_parquet(table).sample(frac=1, random_state=seed)
        y = X.pop(TARGET).to_numpy()
        X = X.astype(dict.fromkeys(X.select_dtypes(exclude=["number", "bool"]), "category"))
        if y.dtype.kind != "f":
            _, y = np.unique(y, return_inverse=True)
    else:
        n_train_rows, n_columns, n_classes, *optional_depth = map(int, table.split("x"))
        X, y = generate_table(n_train_rows * 5 // 4, n_columns, n_classes, seed, as_frame)
        if optional_depth:
            max_depth = optional_depth[0]
    if isinstance(X, pd.DataFrame) and not (as_frame and supports_categories):
        X = encode_categories(X)
    if not as_frame:
        X = np.asarray(X, np.float64 if input_format == "float64" else np.float32, order="C")
    return X, y, max_depth


def measure_saved_bytes(model: BaseEstimator) -> int:
    """Return the size of the model on disk."""
    with tempfile.TemporaryDirectory() as directory:
        model_path = Path(directory, "model")
        if type(model).__module__.startswith("daskforest"):
            model.save(model_path)
        else:
            with model_path.open("wb") as file:
                pickle.dump(model, file)
        return sum(path.stat().st_size for path in Path(directory).rglob("*") if path.is_file())


def get_peak_resident_bytes() -> int:
    """Return this process's peak memory. `ru_maxrss` is in bytes on macOS, and in KiB on Linux."""
    max_rss = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return max_rss if sys.platform == "darwin" else 1024 * max_rss


def measure_library(library: str, table: str, input_format: str, n_trees: int, seed: int) -> LibraryMeasurement:
    """Measure one library on one table in this process."""
    X, y, max_depth = load_table(table, input_format, seed, supports_categories=library == "daskforest")
    is_regression = y.dtype.kind == "f"
    n_train_rows = len(y) * 4 // 5
    X_train, X_test = X[:n_train_rows], X[n_train_rows:]
    y_train, y_test = y[:n_train_rows], y[n_train_rows:]
    if input_format == "fortran":
        X_train, X_test = np.asfortranarray(X_train), np.asfortranarray(X_test)
    del X  # so that the peak does not include both memory orders

    warmup_rows = slice(min(_WARMUP_ROWS, n_train_rows))
    model = create_forest(library, is_regression, 2, max_depth, X_train[warmup_rows].shape)
    model.fit(X_train[warmup_rows], y_train[warmup_rows]).predict(X_test[warmup_rows])

    model = create_forest(library, is_regression, n_trees, max_depth, X_train.shape)
    fit_seconds, _ = time_call(model.fit, X_train, y_train, n_repeats=3, max_seconds=2)
    peak_bytes = get_peak_resident_bytes()
    predict_seconds, predictions = time_call(model.predict, X_test, n_repeats=5, max_seconds=1)
    one_row_seconds, _ = time_call(model.predict, X_test[:1], n_repeats=50, max_seconds=0.5)
    score = r2_score(y_test, predictions) if is_regression else accuracy_score(y_test, predictions)
    return LibraryMeasurement(
        fit_seconds, predict_seconds, 1e3 * one_row_seconds, peak_bytes / 1e6, measure_saved_bytes(model) / 1e6, score
    )


def compare_libraries(table: str, arguments: argparse.Namespace) -> dict[str, LibraryMeasurement]:
    """Measure each library in a subprocess, print the results, and return those that succeeded."""
    results = {}
    for library in arguments.libraries:
        measure_arguments = json.dumps([library, table, arguments.form, arguments.trees, arguments.seed])
        command = [sys.executable, __file__, "--measure", measure_arguments]
        try:
            process = subprocess.run(command, capture_output=True, text=True, timeout=arguments.timeout, check=True)
            results[library] = LibraryMeasurement(*json.loads(process.stdout.splitlines()[-1]))
            line = "".join(f"{value:12.4g}" for value in results[library])
        except subprocess.TimeoutExpired:
            line = f"  no result within {arguments.timeout:g} s"
        except subprocess.CalledProcessError as error:  # the library is not installed, or rejects the table
            line = "  " + (error.stderr.strip() or "killed").splitlines()[-1]
        print(f"{Path(table).stem:20}{library:14}{line}", flush=True)
    peer_results = [result for library, result in results.items() if library != "daskforest"]
    if "daskforest" in results and peer_results:
        cost_ratios = np.min(peer_results, axis=0)[:-1] / results["daskforest"][:-1]  # all fields except the score
        print(f"{'':20}{'best / ours':14}" + "".join(f"{ratio:11.1f}x" for ratio in cost_ratios), flush=True)
    return results


def write_chart(results_by_table: dict[str, dict[str, LibraryMeasurement]], path: str) -> None:
    """Plot each library's fit and prediction time relative to daskforest's."""
    import matplotlib as mpl
    from matplotlib.figure import Figure

    y_positions = range(len(results_by_table))
    figure = Figure((9, 1.4 + 0.4 * len(results_by_table)), layout="constrained")
    panels = figure.subplots(1, 2, sharey=True)
    for panel, field, title in zip(panels, ("fit_s", "predict_s"), ("Fit", "Batch prediction"), strict=True):
        for library, marker in zip(LIBRARIES[1:], "osD^v", strict=True):
            time_ratios = [
                getattr(results.get(library), field, np.nan) / getattr(results.get("daskforest"), field, np.nan)
                for results in results_by_table.values()
            ]
            panel.plot(time_ratios, y_positions, marker, label=library, alpha=0.8)
        panel.axvline(1, color="black")
        panel.set(xscale="log", title=title, xlabel="time, as a multiple of daskforest's")
        panel.set_xticks(_CHART_TICKS, [f"{tick}x" for tick in _CHART_TICKS])
        panel.grid(alpha=0.3)
    panels[0].set_yticks(y_positions, [Path(table).stem for table in results_by_table])
    panels[0].invert_yaxis()
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=5, frameon=False)
    with mpl.rc_context({"svg.fonttype": "none"}):
        figure.savefig(path, metadata={"Date": None} if path.endswith(".svg") else None)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("tables", nargs="*", default=TABLES)
    parser.add_argument("--libraries", nargs="+", choices=LIBRARIES, default=LIBRARIES)
    parser.add_argument("--trees", type=int, default=100)
    parser.add_argument(
        "--form", choices=INPUT_FORMATS, default=INPUT_FORMATS[0], help="pandas adds categories and missing values"
    )
    parser.add_argument("--seed", type=int, default=0, help="of the generated table, or of the split")
    parser.add_argument("--timeout", type=float, default=600, help="seconds for one library on one table")
    parser.add_argument("--chart", metavar="FILE")
    parser.add_argument("--measure", type=json.loads, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.measure:
        print(json.dumps(measure_library(*arguments.measure)))
        sys.exit()
    tables = [str(path) for name in arguments.tables for path in sorted(Path(name).glob("*.parquet")) or [name]]
    print(" " * 34 + "".join(f"{name:>12}" for name in LibraryMeasurement._fields))
    results_by_table = {table: compare_libraries(table, arguments) for table in tables}
    if arguments.chart:
        write_chart(results_by_table, arguments.chart)
