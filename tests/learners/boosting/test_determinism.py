"""A boosted model does not depend on where its rows are kept or on how its passes are planned."""

import pickle
from dataclasses import replace
from itertools import count

import numpy as np
import pytest
from distributed import get_task_stream
from sklearn.base import clone

from daskforest import ingest, load
from daskforest.engine.shard_pool import ShardPool
from daskforest.learners.boosting import booster
from daskforest.learners.boosting.learner import BoostingLearner
from daskforest.learners.boosting.planner import plan_boosting
from tests.tables import assert_same_trees, create_booster, list_task_names, make_mixed_table

X, Y = make_mixed_table()
WEIGHTS = np.random.default_rng(0).integers(4, size=len(X)) / 3

BINARY_CASE = ("binary", {"max_features": 0.5})
MULTICLASS_CASE = ("multiclass", {"subsample": 0.7, "early_stopping": True, "max_leaf_nodes": 6, "max_iter": 2})
MEDIAN_CASE = ("regression", {"loss": "absolute_error", "early_stopping": True, "max_iter": 2})
UNLIMITED_LEAVES_CASE = ("regression", {"max_leaf_nodes": None, "min_samples_leaf": 2, "max_iter": 2})
MANY_LEAVES_CASE = ("regression", {"max_leaf_nodes": 150, "min_samples_leaf": 2, "max_iter": 1})

OUT_OF_CORE = {"in_memory": False, "storage_location": "store", "block_rows": 300}


@pytest.fixture
def override_plan(monkeypatch):
    """Return a function that overrides fields of the shard plan and of the plan in later fits."""

    def override_plan(shard_fields, **plan_fields):
        def create_plan(*arguments):
            plan = plan_boosting(*arguments)
            return replace(plan, shard_plan=plan.shard_plan._replace(**shard_fields), **plan_fields)

        monkeypatch.setattr(BoostingLearner, "plan_for_shape", staticmethod(create_plan))
        monkeypatch.setattr(booster, "_MIN_PARALLEL_VALUES", 0)

    return override_plan


def assert_same_model(expected, actual):
    assert_same_trees(expected, actual)
    assert expected.forest_.metadata.baseline == actual.forest_.metadata.baseline
    assert expected.validation_score_.tolist() == actual.validation_score_.tolist()


@pytest.mark.parametrize(
    ("target", "parameters"),
    [
        BINARY_CASE,
        MULTICLASS_CASE,
        MEDIAN_CASE,
        pytest.param(*UNLIMITED_LEAVES_CASE, marks=pytest.mark.slow),
        MANY_LEAVES_CASE,
    ],
)
@pytest.mark.parametrize(
    ("shard_fields", "plan_fields"),
    [
        ({"n_threads": 2}, {}),
        ({"n_threads": 3}, {"local_rows": 170, "slots_per_pass": 2}),
        ({"n_threads": 2, "max_resident_rows": 500}, OUT_OF_CORE | {"local_rows": 400, "slots_per_pass": 7}),
    ],
)
def test_threads_shard_size_and_spilling_do_not_change_the_model(
    override_plan, target, parameters, shard_fields, plan_fields
):
    expected = create_booster(target, **parameters).fit(X, Y[target], WEIGHTS)
    override_plan(shard_fields, **plan_fields)
    assert_same_model(expected, create_booster(target, **parameters).fit(X, Y[target], WEIGHTS))


@pytest.mark.parametrize(("target", "parameters"), [MULTICLASS_CASE, MEDIAN_CASE])
def test_a_lost_shard_cache_is_rebuilt(override_plan, monkeypatch, target, parameters):
    """Unpickling gives an empty cache, like the one that replaces the cache of a lost worker."""
    request_indices = count()
    broadcast_request = ShardPool.broadcast_request

    def drop_cache_and_broadcast(pool, *arguments):
        if next(request_indices) % 3 == 2:
            pool._local_caches[0] = pickle.loads(pickle.dumps(pool._local_caches[0]))
        return broadcast_request(pool, *arguments)

    expected = create_booster(target, **parameters).fit(X, Y[target], WEIGHTS)
    override_plan({"n_threads": 2, "max_resident_rows": 500}, **OUT_OF_CORE, local_rows=200)
    monkeypatch.setattr(ShardPool, "broadcast_request", drop_cache_and_broadcast)
    assert_same_model(expected, create_booster(target, **parameters).fit(X, Y[target], WEIGHTS))


def test_class_threads_do_not_change_the_model(override_plan):
    target, parameters = MULTICLASS_CASE
    model = create_booster(target, **parameters)
    expected = clone(model).fit(X, Y[target], WEIGHTS)
    override_plan({"n_class_threads": 3})
    assert_same_model(expected, model.fit(X, Y[target], WEIGHTS))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("target", "parameters", "storage_location"), [(*MULTICLASS_CASE, "workers"), (*MEDIAN_CASE, "store")]
)
def test_a_cluster_does_not_change_the_model(client, override_plan, target, parameters, storage_location):
    parameters = parameters | {"max_leaf_nodes": 4}
    expected = create_booster(target, **parameters).fit(X, Y[target], WEIGHTS)
    override_plan({"is_distributed": True}, storage_location=storage_location, block_rows=300)
    with client.as_current(), get_task_stream(client) as stream:
        assert_same_model(expected, create_booster(target, **parameters).fit(X, Y[target], WEIGHTS))
    assert "handle_remote_request" in list_task_names(stream)


@pytest.mark.parametrize(("target", "parameters"), [BINARY_CASE, MULTICLASS_CASE, MEDIAN_CASE])
def test_a_warm_start_from_a_saved_model_equals_one_fit(tmp_path, target, parameters):
    store = ingest(X, Y[target], store=tmp_path / "store")
    create_booster(target, **parameters).fit(store).save(tmp_path / "model")
    resumed = load(tmp_path / "model").set_params(warm_start=True, max_iter=6).fit(store)
    assert_same_model(create_booster(target, **parameters | {"max_iter": 6}).fit(store), resumed)


def test_the_command_line_and_the_estimator_give_the_same_model(run):
    X.assign(y=Y["regression"]).to_csv("t.csv", index=False)
    train_command = ["train", "t.csv", "--target", "y", "--model", "m", "--learner", "boosting"]
    settings = ["--set", "loss=absolute_error", "--set", "learning_rate=0.3", "--trees", 3, "--max-depth", 3]
    assert run(*train_command, *settings)[0] == 0
    expected = create_booster("regression", loss="absolute_error", learning_rate=0.3, max_iter=3, max_depth=3)
    assert_same_model(expected.fit(X, Y["regression"]), load("m"))
    assert load("m").get_params()["learning_rate"] == 0.3
    assert run("info", "m")[0] == 0
    assert run("evaluate", "m", "t.csv")[0] == 0

    status, output, _ = run("plan", "t.csv", "--target", "y", "--learner", "boosting")
    assert status == 0
    assert "rows and scores stay in this process" in output
    assert "--oob requires bootstrap sampling" in run(*train_command, "--oob")[2]
