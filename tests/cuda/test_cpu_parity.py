"""The cuda device produces the same trees and predictions as the CPU, bit for bit."""

import subprocess
import sys
from pathlib import Path

import dask
import dask.array as da
import numpy as np
import pandas as pd
import pytest

import daskforest
from daskforest.runtime.gpu import GPU_MEMORY_CONFIG_KEY
from tests.tables import TARGETS, assert_same_trees, create_forest, make_noisy_table

PARAMETER_CASES = {
    "entropy": ("multiclass", {"criterion": "entropy", "class_weight": "balanced"}),
    "random splits": ("binary", {"learner": "extra", "max_depth": 9}),
    "random splits in regression": ("regression", {"learner": "extra", "min_samples_leaf": 4}),
    "leaf size limits": ("binary", {"min_samples_leaf": 3, "min_weight_fraction_leaf": 0.05, "max_features": None}),
    "stopping criteria": ("regression", {"min_impurity_decrease": 0.01, "min_samples_split": 9, "max_samples": 0.8}),
    "pruning": ("multiclass", {"max_leaf_nodes": 6, "ccp_alpha": 0.001}),
    "many bins": ("binary", {"max_bins": 4000, "max_depth": 12}),
}


def fit_and_compare_devices(X, y, target, sample_weight=None, **parameters):
    """Fit a forest on each device, assert that trees and predictions are equal, and return both models."""
    parameters.setdefault("n_estimators", 2)
    cpu_model = create_forest(target, **parameters, device="cpu").fit(X, y, sample_weight)
    gpu_model = create_forest(target, **parameters, device="cuda").fit(X, y, sample_weight)
    assert_same_trees(cpu_model, gpu_model)
    assert cpu_model.forest_.n_leaves > 2 * len(cpu_model.forest_)
    method = "predict" if target == "regression" else "predict_proba"
    np.testing.assert_array_equal(getattr(gpu_model, method)(X), getattr(cpu_model, method)(X))
    return cpu_model, gpu_model


@pytest.mark.parametrize("target", TARGETS)
def test_categories_and_missing_values(table, target):
    X, targets = table
    cpu_model, gpu_model = fit_and_compare_devices(X, targets[target], target)
    X_unseen = X.assign(city="unseen_city", smooth=np.nan, with_missing=np.inf)
    np.testing.assert_array_equal(gpu_model.apply(X_unseen), cpu_model.apply(X_unseen))


@pytest.mark.slow
@pytest.mark.parametrize(("target", "parameters"), PARAMETER_CASES.values(), ids=PARAMETER_CASES)
def test_parameters(table, target, parameters):
    X, targets = table
    fit_and_compare_devices(X, targets[target], target, **parameters)


@pytest.mark.slow
@pytest.mark.parametrize(("bootstrap", "max_weight"), [(True, 1), (True, 300.5), (False, 300.5)])
def test_weights_and_several_targets(table, bootstrap, max_weight):
    X, targets = table
    weights = np.random.default_rng(0).choice([0, 1, 1, max_weight], len(X))
    y = np.column_stack([targets["regression"] * 1e6, -targets["multiclass"]])
    fit_and_compare_devices(X, y, "regression", weights, bootstrap=bootstrap, max_depth=3 if len(X) < 100 else 12)


@pytest.mark.slow
def test_histograms_too_large_for_shared_memory(table):
    n_rows = len(table[0])
    X, y = make_noisy_table(n_rows, 40)
    X = np.asfortranarray(X, np.float64)
    X[:, 3:] = X[:, 3:] > 2  # constant in most nodes
    labels = np.argsort(np.argsort(y)) % 50
    fit_and_compare_devices(X, labels, "multiclass", max_depth=10)


def test_values_on_bin_edges_are_routed_identically(table):
    n_rows = len(table[0])
    X, y = make_noisy_table(n_rows, 3)
    cpu_model, gpu_model = fit_and_compare_devices(X, y, "regression", max_depth=3)
    edges = np.repeat(cpu_model.forest_.metadata.schema.bin_edges[:, None], 3, axis=1)
    for X_test in (edges, edges.astype(np.float32), np.nextafter(edges, np.inf)[::2], edges[:1]):
        np.testing.assert_array_equal(gpu_model.predict(X_test), cpu_model.predict(X_test))
    np.testing.assert_array_equal(gpu_model.predict(da.from_array(X, len(X) // 2)).compute(), cpu_model.predict(X))


@pytest.mark.slow
def test_trees_grow_in_batches_when_gpu_memory_is_limited(table, monkeypatch):
    from daskforest.learners.forest.cuda import grower

    X, targets = table
    batch_sizes = []
    original_grow_trees = grower.grow_trees_on_gpu

    def record_batch_size(block, context, tree_seeds, budget_bytes):
        batch_sizes.append(len(tree_seeds))
        return original_grow_trees(block, context, tree_seeds, budget_bytes)

    monkeypatch.setattr(grower, "grow_trees_on_gpu", record_batch_size)
    monkeypatch.setattr("daskforest.learners.forest.cuda.planner.GpuMemoryPlanner.max_concurrent_trees", 2)
    fit_and_compare_devices(X, targets["binary"], "binary", n_estimators=5, max_depth=3)
    assert sorted(batch_sizes) == [1, 2, 2]


@pytest.mark.slow
@pytest.mark.parametrize("target", ["multiclass", "regression"])
def test_out_of_core_training(table, target, monkeypatch, caplog):
    from daskforest.learners.forest.cuda.planner import GpuMemoryPlanner

    X, targets = table
    monkeypatch.setattr(GpuMemoryPlanner, "max_concurrent_trees", 0)
    monkeypatch.setattr(GpuMemoryPlanner, "compute_max_local_rows", lambda *_: len(X) // 5)
    monkeypatch.setattr("daskforest.learners.forest.planner.compute_block_rows", lambda *_: len(X) // 3)
    # Any use of the CPU kernels now raises.
    monkeypatch.setattr("daskforest.learners.forest.level_pass.accumulate_block_histograms", None)
    monkeypatch.setattr("daskforest.learners.forest.buckets.SubtreeGrower", None)
    with caplog.at_level("INFO"):
        fit_and_compare_devices(X, targets[target], target, min_samples_leaf=2, n_jobs=2)
    assert "level pass(es)" in caplog.text


@pytest.mark.slow
def test_gpu_memory_limit_selects_out_of_core_plan(run):
    X, y = make_noisy_table(400_000)
    pd.DataFrame(X).assign(y=y).rename(columns=str).to_parquet("table.parquet")
    command = ("plan", "table.parquet", "--target", "y", "--device", "cuda", "--threads", 1)
    assert "in memory" in run(*command)[1]
    with dask.config.set({GPU_MEMORY_CONFIG_KEY: "30MB"}):
        assert "out of core" in run(*command)[1]
    with dask.config.set({GPU_MEMORY_CONFIG_KEY: "1MB"}):
        exit_status, _, stderr = run(*command)
    assert exit_status == 1
    assert "of the GPU's memory" in stderr


@pytest.mark.slow
def test_cluster_workers_train_on_gpu(table, client):
    X, targets = table
    expected = create_forest("binary", max_depth=4).fit(X, targets["binary"])
    with dask.config.set(scheduler=client.get):
        assert_same_trees(create_forest("binary", max_depth=4, device="cuda").fit(X, targets["binary"]), expected)
    assert all(client.run(lambda: "daskforest.learners.forest.cuda.grower" in sys.modules).values())


@pytest.mark.slow
def test_benchmark_script_compares_devices():
    script = Path(__file__).parents[2] / "pipelines/benchmarks/gpu.py"
    command = [sys.executable, script, "--rows", "40", "--trees", "2", "--max-depth", "2", "--repeats", "1"]
    assert "are the same, bit for bit" in subprocess.check_output(command, text=True)


@pytest.mark.slow
def test_command_line_trains_and_predicts_on_gpu(table, run):
    X, targets = table
    X.assign(y=targets["binary"]).to_parquet("table.parquet")
    for device in ("cpu", "cuda"):
        training_options = ("--target", "y", "--trees", 2, "--max-depth", 4, "--model", device)
        assert run("train", "table.parquet", *training_options, "--device", device)[0] == 0
        assert (
            run("predict", device, "table.parquet", "--proba", "--output", f"{device}.csv", "--device", device)[0] == 0
        )
    assert_same_trees(daskforest.load("cpu"), daskforest.load("cuda"))
    pd.testing.assert_frame_equal(pd.read_csv("cpu.csv"), pd.read_csv("cuda.csv"), check_exact=True)
