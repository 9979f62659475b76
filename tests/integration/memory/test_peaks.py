"""The peak resident size of real processes, compared with the memory limit and with the plan's estimate."""

import json
import re
import sys

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.csv
import pytest
import scipy.sparse
from dask.utils import parse_bytes
from sklearn.datasets import dump_svmlight_file

from daskforest import load
from tests.processes import measure_peak_memory
from tests.tables import assert_same_trees, create_forest, make_noisy_table

MEGABYTE = 10**6
DENSE_TABLE_SHAPES = {"tall": (1_500_000, 28), "wide": (20_000, 4096), "many classes": (100_000, 20)}

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(sys.platform != "linux", reason="the sizes are Linux's"),
    pytest.mark.usefixtures("run"),  # it changes to a temporary directory
]


def run_within_limit(limit_megabytes, *arguments):
    """Run a command on two threads in a new process, and assert its peak. Return its standard output and log."""
    peak_bytes, output, log = measure_peak_memory(*arguments, "--memory", f"{limit_megabytes}MB", "--threads", 2)
    assert peak_bytes <= limit_megabytes * MEGABYTE, arguments
    return output, log


def train_within_plan(run, arguments, model_path="model"):
    """Train in a new process, and assert that its peak is at most the plan's estimate. Return that estimate."""
    status, output, log = run("plan", *arguments, "--json")
    assert status == 0, log
    plan = json.loads(output)
    peak_bytes, _, _ = measure_peak_memory("train", *arguments, "--model", model_path)
    assert peak_bytes <= plan["memory_bytes"], plan
    return plan["memory_bytes"]


def write_parquet(path, features, y, row_group_size=50_000):
    frame = pd.DataFrame(features, copy=False).add_prefix("x")
    frame.assign(y=y).to_parquet(path, row_group_size=row_group_size, use_dictionary=False, compression=None)


def write_training_table(table_kind):
    """Write a table to the current directory. Return the command-line arguments that train on it."""
    rng = np.random.default_rng(0)
    if table_kind == "sparse":
        n_rows = 60_000
        entries_per_row = 30
        column_indices = (200_000 ** rng.random((n_rows, entries_per_row))).astype(np.int32)
        row_offsets = np.arange(n_rows + 1, dtype=np.int32) * entries_per_row
        features = scipy.sparse.csr_array((np.ones(column_indices.size), column_indices.ravel(), row_offsets))
        features.sum_duplicates()
        dump_svmlight_file(features, (column_indices < 4).sum(axis=1) % 2, "table.svm")
        return ["table.svm", "--max-depth", 12]
    n_rows, n_features = DENSE_TABLE_SHAPES[table_kind]
    features, y = make_noisy_table(n_rows, n_features)
    labels = rng.integers(1000, size=n_rows) if table_kind == "many classes" else y > 0
    write_parquet("table.parquet", features, labels, row_group_size=max(5000, 2**21 // n_features))
    return ["table.parquet", "--target", "y", "--task", "classification", "--max-depth", 14]


def find_minimum_limit(run, arguments):
    """Return the first limit that has a plan. Each stage that does not fit suggests a limit at which it would."""
    memory_limit = "360MB"
    for _ in range(4):
        status, _, log = run("plan", *arguments, "--memory", memory_limit, "--json")
        if status == 0:
            return memory_limit
        memory_limit = re.search(r"needs at least (.*) of memory.*raise --memory", log)[1]
    pytest.fail(f"three suggested limits were all insufficient: {log}")


@pytest.mark.parametrize("table_kind", ["tall", "wide", "sparse", "many classes"])
def test_the_plan_bounds_the_peak_at_the_minimum_limit_and_at_a_large_limit(table_kind, run):
    arguments = [*write_training_table(table_kind), "--trees", 4, "--threads", 2]
    minimum_limit = find_minimum_limit(run, arguments)
    planned_bytes = train_within_plan(run, [*arguments, "--memory", minimum_limit], "limited")
    assert planned_bytes <= parse_bytes(minimum_limit)
    train_within_plan(run, [*arguments, "--memory", "8GB"], "unlimited")
    assert_same_trees(load("limited"), load("unlimited"))


def test_a_class_only_in_the_last_file_is_learned_from_a_table_several_times_the_budget():
    n_files = 8
    n_rare_rows = 200
    for file_index in range(n_files):
        features, y = make_noisy_table(500_000, 28, seed=file_index)
        labels = (y > 0).astype(int)
        features[:, 5] = features[:, 5] != 0
        if file_index == n_files - 1:
            features[-n_rare_rows:, 5] = 0
            labels[-n_rare_rows:] = 2
        write_parquet(f"{file_index}.parquet", features, labels)
    arguments = ["train", "*.parquet", "--target", "y", "--trees", 2, "--max-depth", 6, "--set", "max_features=1.0"]

    _, log = run_within_limit(410, *arguments, "--model", "limited")  # a budget of 60 MB for 448 MB of rows
    assert "level passes" in log
    assert (load("limited").predict(features[-n_rare_rows:]) == 2).all()

    _, _, log = measure_peak_memory(*arguments, "--memory", "8GB", "--model", "unlimited")
    assert "in memory" in log
    assert_same_trees(load("limited"), load("unlimited"))


def test_the_command_line_trains_and_uses_a_model_larger_than_the_limit():
    features, y = make_noisy_table(400_000)
    write_parquet("table.parquet", features, y)
    write_parquet("new.parquet", features[:20_000], y[:20_000])
    write_parquet("small.parquet", features[:300], y[:300])
    forest_options = ["--trees", 60, "--set", "max_features=1"]
    run_within_limit(400, "train", "table.parquet", "--target", "y", "--model", "model", *forest_options)
    run_within_limit(400, "predict", "model", "new.parquet", "--output", "predictions.parquet")
    info_peak_bytes, _, _ = measure_peak_memory("info", "model")
    assert info_peak_bytes <= 400 * MEGABYTE
    run_within_limit(400, "predict", "model", "small.parquet", "--quantiles", 0.9, "--output", "quantiles.csv")
    run_within_limit(520, "explain", "model", "small.parquet")
    model = load("model")
    assert model.forest_.__sizeof__() > 400 * MEGABYTE
    np.testing.assert_array_equal(pd.read_parquet("predictions.parquet").prediction, model.predict(features[:20_000]))


@pytest.mark.parametrize(
    ("command", "options"),
    [
        ("tune", ["--grid", "max_depth=6,None", "--trees", 12, "--set", "max_features=2"]),
        ("train", ["--learner", "rotation", "--trees", 3, "--max-depth", 12, "--oob"]),
        ("train", ["--learner", "boosting", "--trees", 2]),
        ("train", ["--learner", "evolved", "--set", "n_generations=5", "--set", "max_leaf_nodes=16"]),
    ],
    ids=["search", "rotations", "boosting", "evolution"],
)
def test_the_search_and_other_learners_stay_within_the_limit_out_of_core(command, options, run):
    features, y = make_noisy_table(700_000, 28)
    write_parquet("table.parquet", features, y > 0)
    arguments = [command, "table.parquet", "--target", "y", *options]
    output, log = run_within_limit(430, *arguments, "--model", "limited")
    assert "level pass" in log or "out of core" in log
    _, expected_output, _ = run(*arguments, "--threads", 2, "--model", "unlimited")
    assert output == expected_output
    assert load("limited").forest_.fingerprint() == load("unlimited").forest_.fingerprint()


def test_wide_csv_files_are_parsed_within_the_limit(run):
    features, y = make_noisy_table(4000, 1000)
    table = pa.table([*features.T, y], [*map(str, range(1000)), "y"])
    for path in ("a.csv", "b.csv"):
        pyarrow.csv.write_csv(table, path)
    arguments = ["*.csv", "--target", "y", "--trees", 2, "--max-depth", 3, "--memory", "600MB", "--threads", 2]
    planned_bytes = train_within_plan(run, arguments)
    assert planned_bytes <= 600 * MEGABYTE


def test_many_categories_are_counted_within_the_plan(run):
    rng = np.random.default_rng(0)
    categories = pa.array([f"value {index}" for index in range(50_000)])
    columns = {f"c{index}": categories.take(rng.integers(50_000, size=100_000)) for index in range(12)}
    pa.table(columns).to_pandas().assign(y=rng.random(100_000)).to_parquet("table.parquet")
    train_within_plan(run, ["table.parquet", "--target", "y", "--trees", 2, "--max-depth", 3, "--threads", 2])


def test_many_classes_are_scored_and_written_within_the_limit(run):
    features, y = make_noisy_table(100_000)
    ranks = np.argsort(np.argsort(y))
    write_parquet("table.parquet", features, ranks * 300 // len(y), row_group_size=10_000)
    arguments = ["train", "table.parquet", "--target", "y", "--task", "classification"]
    arguments += ["--trees", 5, "--max-depth", 6, "--oob"]
    scores, _ = run_within_limit(440, *arguments, "--model", "limited")
    _, expected_scores, _ = run(*arguments, "--model", "unlimited")
    assert scores == expected_scores

    run_within_limit(440, "predict", "limited", "table.parquet", "--proba", "--output", "predictions.parquet")
    probabilities = pd.read_parquet("predictions.parquet").iloc[:, 1:]
    np.testing.assert_array_equal(probabilities, load("limited").predict_proba(features))


def test_a_table_larger_than_the_budget_is_explained_within_the_limit(run):
    write_parquet("table.parquet", *make_noisy_table(700_000, 28))
    status, _, log = run("train", "table.parquet", "--target", "y", "--model", "model", "--trees", 3, "--max-depth", 5)
    assert status == 0, log
    for command, *options in (
        ["predict", "--quantiles", "0.05,0.95", "--output", "quantiles.parquet"],
        ["explain", "--oob"],
        ["explain", "--method", "shap", "--output", "shap.parquet"],
        ["report", "--output", "report.html"],
    ):
        run_within_limit(480, command, "model", "table.parquet", *options)


# Prints the resident bytes before the limited run.
ESTIMATOR_PROGRAM = """
import numpy as np
from daskforest import RandomForestRegressor, load
from daskforest.runtime.memory import get_resident_bytes

def fit_save_load_and_predict(X, y, n_trees, memory_limit):
    model = RandomForestRegressor(
        n_trees, max_features=1, random_state=0, n_jobs=2, memory_limit=memory_limit, work_dir="work"
    )
    model.fit(X, y).save("model")
    assert (load("model", memory_limit).predict(X[:20_000]) == model.predict(X[:20_000])).all()

X = np.load("X.npy")
y = np.load("y.npy")
fit_save_load_and_predict(X[:3000], y[:3000], 2, None)  # loads the libraries and kernels, which the limit excludes
print(get_resident_bytes())
fit_save_load_and_predict(X, y, 60, "55MB")
"""


def test_an_estimator_adds_at_most_the_limit_for_a_model_larger_than_the_limit():
    features, y = make_noisy_table(150_000)
    np.save("X.npy", features)
    np.save("y.npy", y)
    peak_bytes, output, _ = measure_peak_memory(program=ESTIMATOR_PROGRAM)
    baseline_bytes = int(output)
    assert peak_bytes - baseline_bytes <= 55 * MEGABYTE
    model = load("model")
    assert model.forest_.__sizeof__() > 2 * 55 * MEGABYTE
    assert_same_trees(model, create_forest("regression", n_estimators=60, max_features=1).fit(features, y))
