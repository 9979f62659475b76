"""The same rows, parameters and seed give bit-identical trees, regardless of the plan, threads or cluster."""

from dataclasses import replace

import numpy as np
import pytest

from daskforest.api.pipeline import TrainingPipeline
from daskforest.api.registry import get_learner
from daskforest.core.dtypes import CATEGORICAL
from daskforest.core.params import BinningParams
from daskforest.engine.learner import TrainingContext
from daskforest.ingestion.binning import open_profiled_source
from daskforest.learners.forest import level_pass, local_grower
from daskforest.readers.selection import ColumnRequest
from daskforest.readers.source_factory import Inputs
from daskforest.runtime.runner import attach_cluster, create_local_runner
from tests.tables import TARGETS, assert_same_trees, create_forest, list_trees, make_mixed_table

X, Y = make_mixed_table()

# The plan's `local_rows` for each point at which growth can switch from level passes to local subtrees.
LOCAL_ROWS = {"root": 10**9, "midway": 150, "never": 0}
# With "never", even the smallest nodes need level passes.
SLOW_NEVER = pytest.param("never", marks=pytest.mark.slow)


def grow_out_of_core(
    directory,
    model,
    y,
    local_rows,
    block_rows=400,
    n_threads=2,
    slots_per_pass=5000,
    trees_per_batch=2,
    client=None,
    features=X,
    weights=None,
):
    """Train with the parameters of the fitted estimator `model` and seed 0, from a store in `directory`.

    Return the `TreeEnsemble` and the names of the progress stages that ran.
    """
    stage_names = set()

    def record_stage(name, *_):
        stage_names.add(name.split(": ")[-1])

    runner = replace(create_local_runner(n_threads, None, directory), progress_callback=record_stage)
    if client is not None:
        runner = attach_cluster(runner, client)
    params = model.forest_.metadata.params
    learner = get_learner(params.learner)
    binning = BinningParams(model.max_bins)
    inputs = Inputs(features, y, weights)
    with open_profiled_source(inputs, ColumnRequest(), learner.get_table_binning(binning), None, runner) as source:
        store = source.to_store(directory / "store.zarr", block_rows, durable=False)
    pipeline = TrainingPipeline(runner, None)
    plan = replace(
        pipeline.create_plan(learner, store, params, binning, keeps_model_in_memory=True),
        in_memory=False,
        local_rows=local_rows,
        slots_per_pass=slots_per_pass,
        segment_bytes=20_000,
        trees_per_batch=trees_per_batch,
        trees_per_routing_pass=trees_per_batch,
    )
    context = TrainingContext(store, params, seed=0, runner=runner, binning=binning, history=pipeline.history)
    return pipeline.run_trainer(learner, learner.create_trainer(context, plan), context, plan), stage_names


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("switch_point", LOCAL_ROWS)
@pytest.mark.parametrize("execution", ["1 thread", "2 threads", pytest.param("cluster", marks=pytest.mark.slow)])
def test_trees_do_not_depend_on_the_switch_to_local_growth(target, switch_point, execution, tmp_path, request):
    model = create_forest(target, n_estimators=2).fit(X, Y[target])
    n_threads = 1 if execution == "1 thread" else 2
    client = request.getfixturevalue("client") if execution == "cluster" else None
    ensemble, stage_names = grow_out_of_core(
        tmp_path, model, Y[target], LOCAL_ROWS[switch_point], n_threads=n_threads, client=client
    )
    assert_same_trees(model, ensemble)
    assert ("level 2" in stage_names) == (switch_point != "root")
    assert ("finishing subtrees" in stage_names) == (switch_point != "never")
    assert (ensemble.trees.splits["rule"] & CATEGORICAL).any()
    assert [path.name for path in tmp_path.iterdir()] == ["store.zarr"]


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("block_rows", [97, 1499, 5000])
def test_trees_do_not_depend_on_block_rows(target, block_rows, tmp_path):
    model = create_forest(target).fit(X, Y[target])
    ensemble, _ = grow_out_of_core(tmp_path, model, Y[target], local_rows=300, block_rows=block_rows)
    assert_same_trees(model, ensemble)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("slots_per_pass", [1, 7])
def test_trees_do_not_depend_on_slots_per_pass(target, slots_per_pass, tmp_path):
    model = create_forest(target, max_depth=3, n_estimators=2).fit(X, Y[target])
    ensemble, _ = grow_out_of_core(
        tmp_path, model, Y[target], local_rows=0, block_rows=1500, slots_per_pass=slots_per_pass
    )
    assert_same_trees(model, ensemble)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("switch_point", ["midway", SLOW_NEVER])
@pytest.mark.parametrize(
    "parameters",
    [
        {"min_samples_leaf": 7, "max_features": 1},
        {"min_samples_split": 0.05, "bootstrap": False},
        {"min_samples_split": 1.0},
        {"min_impurity_decrease": 0.001, "max_samples": 0.4},
        {"max_depth": 5, "max_bins": 1000, "max_samples": 2.5},
        {"max_bins": 4, "criterion": "entropy"},
        {"learner": "extra", "max_depth": 9},
        {"max_leaf_nodes": 40, "ccp_alpha": 0.002, "min_weight_fraction_leaf": 0.004},
    ],
    ids=str,
)
def test_level_passes_match_local_growth_for_each_parameter(target, switch_point, parameters, tmp_path):
    model = create_forest(target, n_estimators=2, **parameters)
    if target == "regression":
        model.set_params(criterion="squared_error")
    model.fit(X, Y[target])
    ensemble, _ = grow_out_of_core(tmp_path, model, Y[target], LOCAL_ROWS[switch_point], block_rows=1000)
    assert_same_trees(model, ensemble)


@pytest.mark.parametrize("target", [*TARGETS, "multi_output"])
@pytest.mark.parametrize("bootstrap", [True, False])
@pytest.mark.parametrize("switch_point", ["midway", SLOW_NEVER])
def test_level_passes_match_local_growth_with_weights(target, bootstrap, switch_point, tmp_path):
    if target == "multi_output":
        y = np.column_stack([Y["regression"], Y["multiclass"]])
        model = create_forest("regression", n_estimators=1, bootstrap=bootstrap)
    else:
        y = Y[target]
        model = create_forest(target, n_estimators=1, bootstrap=bootstrap)
    if target == "multiclass":
        model.set_params(class_weight="balanced")
    weights = np.random.default_rng(0).exponential(size=len(X))
    weights[::10] = 0
    model.fit(X, y, weights)
    ensemble, _ = grow_out_of_core(tmp_path, model, y, LOCAL_ROWS[switch_point], weights=weights)
    assert_same_trees(model, ensemble)


def test_level_passes_make_a_regression_node_with_a_constant_target_a_leaf(tmp_path):
    model = create_forest("regression").fit(X, Y["multiclass"])
    ensemble, _ = grow_out_of_core(tmp_path, model, Y["multiclass"], local_rows=0, block_rows=1000)
    assert_same_trees(model, ensemble)


@pytest.mark.slow
@pytest.mark.parametrize("target", TARGETS)
def test_trees_do_not_depend_on_where_histograms_are_merged(target, tmp_path, client, monkeypatch):
    monkeypatch.setattr(level_pass, "MAX_DIRECT_MERGE_BYTES", 0)
    model = create_forest(target).fit(X, Y[target])
    ensemble, _ = grow_out_of_core(tmp_path, model, Y[target], local_rows=200, client=client)
    assert_same_trees(model, ensemble)


@pytest.mark.parametrize("target", TARGETS)
def test_in_memory_trees_do_not_depend_on_threads_or_buffer_sizes(target, monkeypatch):
    model = create_forest(target, n_jobs=1).fit(X, Y[target])
    monkeypatch.setattr(local_grower, "COMPACT_BUFFER_BYTES", 3000)
    monkeypatch.setattr(local_grower, "compute_region_buffer_rows", lambda *_: 400)
    monkeypatch.setattr(local_grower, "_INITIAL_OUTPUT_SIZE", 1)
    monkeypatch.setattr(local_grower, "_INITIAL_STACK_SIZE", 1)
    assert_same_trees(model, create_forest(target, n_jobs=2).fit(X, Y[target]))


@pytest.mark.parametrize("target", ["multiclass", pytest.param("regression", marks=pytest.mark.slow)])
def test_trees_do_not_depend_on_a_memory_limit_that_forces_level_passes(target, tmp_path):
    rng = np.random.default_rng(0)
    features = rng.normal(size=(400_000, 12)).astype(np.float32)
    y = features[:, 0] * features[:, 1] + rng.normal(size=len(features))
    if target == "multiclass":
        y = np.digitize(y, [-1, 1])
    work_dir = tmp_path / "work"
    limited_model = create_forest(target, max_depth=8, n_jobs=2, memory_limit="18MB", work_dir=work_dir)
    limited_model.fit(features, y)
    assert_same_trees(limited_model, create_forest(target, max_depth=8).fit(features, y))
    assert list(work_dir.iterdir()) == []  # the fit created the directory, and removed its scratch files


def test_a_smaller_forest_is_a_prefix_of_a_larger_one():
    small_trees = list_trees(create_forest("binary", n_estimators=2).fit(X, Y["binary"]))
    large_trees = list_trees(create_forest("binary", n_estimators=5).fit(X, Y["binary"]))
    for small_tree, large_tree in zip(small_trees, large_trees[:2], strict=True):
        assert np.array_equal(small_tree.splits, large_tree.splits)
    assert not np.array_equal(large_trees[0].splits[:5], large_trees[1].splits[:5])
