"""The promises that every registered learner keeps. A new learner is tested here as soon as it is registered."""

import json
import logging
import os
import pickle
import sys
from contextlib import suppress
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from distributed import get_task_stream

from daskforest import LearnerClassifier, ResourceError, ingest, load
from daskforest.api.registry import get_learner, list_learner_names
from daskforest.api.training import TrainingConfig, TrainingObserver, train_model
from daskforest.engine import checkpoint
from daskforest.readers.selection import ColumnRequest
from daskforest.readers.source_factory import Inputs
from daskforest.runtime.runner import attach_cluster, create_local_runner
from tests.processes import ANY_TASK, kill_workers_at, measure_peak_memory, start_restarting_cluster
from tests.tables import make_mixed_table, make_noisy_table

# Parameters that keep a fit short. A learner without an entry is tested with its defaults.
QUICK_PARAMETERS = {
    "forest": {"n_estimators": 4, "max_depth": 6},
    "extra": {"n_estimators": 4, "max_depth": 6},
    "tree": {"max_depth": 6},
    "rotation": {"n_estimators": 3, "max_depth": 6},
    "boosting": {"max_iter": 4, "max_leaf_nodes": 8, "learning_rate": 0.5},
    "evolved": {"population_size": 16, "n_generations": 6, "max_leaf_nodes": 16},
}
X, TARGETS = make_mixed_table()
y = TARGETS["binary"]

pytestmark = pytest.mark.parametrize("learner", list_learner_names())


def create_estimator(learner, **parameters):
    return LearnerClassifier(learner, learner_params=QUICK_PARAMETERS.get(learner), random_state=0, **parameters)


def assert_same_model(actual, expected):
    assert actual.forest_.fingerprint() == expected.forest_.fingerprint()
    np.testing.assert_array_equal(actual.predict_proba(X), expected.predict_proba(X))


def test_fit_learns_the_target(learner):
    majority_fraction = max(np.mean(y == "yes"), np.mean(y == "no"))
    model = create_estimator(learner).fit(X, y)
    assert model.score(X, y) > majority_fraction + 0.1
    np.testing.assert_allclose(model.predict_proba(X).sum(axis=1), 1)


def test_a_saved_model_loads_unchanged(learner, tmp_path):
    model = create_estimator(learner).fit(X, y)
    model.save(tmp_path / "model")
    assert_same_model(load(tmp_path / "model"), model)


def test_equal_fits_give_equal_pickles_without_internal_names(learner):
    model = create_estimator(learner).fit(X, y)
    content = pickle.dumps(model)
    assert content == pickle.dumps(create_estimator(learner).fit(X, y))
    assert b"daskforest." not in content
    assert_same_model(pickle.loads(content), model)


def test_the_thread_count_does_not_change_the_model(learner):
    assert_same_model(create_estimator(learner, n_jobs=1).fit(X, y), create_estimator(learner, n_jobs=3).fit(X, y))


def test_the_command_line_trains_the_same_model_as_python(learner, run):
    X.assign(y=y).to_parquet("table.parquet")
    status, _, stderr = run("train", "table.parquet", "--target", "y", "--model", "model", *format_options(learner))
    assert status == 0, stderr
    expected_fingerprint = create_estimator(learner).fit(X, y).forest_.fingerprint()
    assert json.loads(run("info", "model", "--json")[1])["fingerprint"] == expected_fingerprint


def format_options(learner):
    settings = [f"--set={name}={value}" for name, value in QUICK_PARAMETERS.get(learner, {}).items()]
    return ["--learner", learner, *settings]


class PlanRecorder(TrainingObserver):
    def report_plan(self, plan):
        self.plan = plan


def train(learner, inputs, runner, save_to=None):
    """Return the model's fingerprint and the plan."""
    config = TrainingConfig(learner, QUICK_PARAMETERS.get(learner, {}))
    recorder = PlanRecorder()
    result = train_model(inputs, ColumnRequest(), config, runner, save_to, recorder)
    return result.model.fingerprint(), recorder.plan


def test_an_interrupted_run_resumes(learner, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(checkpoint.CheckpointSchedule, "is_due", lambda _: True)
    runner = create_local_runner(1, None, tmp_path)
    events = []
    expected, _ = train(learner, Inputs(X, y), replace(runner, progress_callback=lambda *event: events.append(event)))
    stage_name, _, total_units = events[-1]

    def interrupt_halfway(name, completed_units, _total_units):
        if name == stage_name and 2 * completed_units >= total_units:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        train(learner, Inputs(X, y), replace(runner, progress_callback=interrupt_halfway), tmp_path / "model")
    assert not (tmp_path / "model").exists()
    with caplog.at_level(logging.INFO, "daskforest"):
        assert train(learner, Inputs(X, y), runner, tmp_path / "model")[0] == expected
    assert "Resuming" in caplog.text
    assert load(tmp_path / "model").forest_.fingerprint() == expected
    assert [path.name for path in tmp_path.iterdir()] == ["model"]


def make_large_table(n_rows):
    features, values = make_noisy_table(n_rows, 28)
    return pd.DataFrame(features, copy=False).add_prefix("x"), values > 0


@pytest.fixture(scope="module")
def large_store(tmp_path_factory):
    """A store of many small blocks, which is larger than the smallest budget of any learner."""
    store_path = tmp_path_factory.mktemp("contract") / "store"
    return ingest(*make_large_table(300_000), store=store_path, keep_raw=True, memory_limit="60MB")


def limit_to_smallest_budget(learner, store, runner):
    """Return `runner` with roughly the smallest memory budget for which the learner has a plan."""
    learner = get_learner(learner)
    config = TrainingConfig(learner.name)
    params = learner.create_params("classification", QUICK_PARAMETERS.get(learner.name, {}))
    budget_bytes = 2**22
    while True:
        limited_runner = replace(
            runner,
            resources=replace(runner.resources, budget_bytes=budget_bytes),
            local_resources=replace(runner.local_resources, budget_bytes=budget_bytes),
        )
        with suppress(ResourceError):
            learner.create_plan(store, params, config.binning, limited_runner, True)
            return limited_runner
        budget_bytes += budget_bytes // 8
        assert budget_bytes < runner.resources.budget_bytes


@pytest.fixture
def expected_fingerprint(learner, large_store):
    fingerprint, plan = train(learner, Inputs(large_store), create_local_runner(2, "4GB"))
    assert plan.in_memory
    return fingerprint


@pytest.mark.slow
def test_training_out_of_core_gives_the_same_model(learner, large_store, expected_fingerprint):
    runner = limit_to_smallest_budget(learner, large_store, create_local_runner(2, "4GB"))
    fingerprint, plan = train(learner, Inputs(large_store), runner)
    assert not plan.in_memory
    assert fingerprint == expected_fingerprint


@pytest.fixture(scope="module")
def restarting_cluster():
    with start_restarting_cluster(2) as client:
        yield client


@pytest.mark.slow
@pytest.mark.skipif(os.name != "posix", reason="needs SIGKILL")
def test_a_cluster_gives_the_same_model_even_if_a_worker_is_killed(
    learner, large_store, expected_fingerprint, restarting_cluster, tmp_path
):
    client = restarting_cluster
    client.wait_for_workers(2, timeout=60)
    # With the smallest budget, no learner can keep the table in the coordinator.
    runner = limit_to_smallest_budget(learner, large_store, attach_cluster(create_local_runner(1, "4GB"), client))
    with get_task_stream(client) as task_stream:
        assert train(learner, Inputs(large_store), runner)[0] == expected_fingerprint
    assert len({task["worker"] for task in task_stream.data}) == 2

    with kill_workers_at(client, tmp_path, ANY_TASK, n_skipped_tasks=len(task_stream.data) // 4 - 1):
        assert train(learner, Inputs(large_store), runner)[0] == expected_fingerprint


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="the sizes are Linux's")
def test_the_process_stays_within_the_memory_limit(learner, run):
    features, labels = make_large_table(1_000_000)
    features.assign(y=labels).to_parquet("table.parquet", row_group_size=50_000, use_dictionary=False, compression=None)
    arguments = ["train", "table.parquet", "--target", "y", "--threads", 2, *format_options(learner)]
    limit_bytes = 500 * 10**6 if learner == "experts" else 420 * 10**6  # experts also import scikit-learn
    peak_bytes, _, log = measure_peak_memory(*arguments, "--memory", limit_bytes, "--model", "limited")
    assert peak_bytes <= limit_bytes
    assert "in memory" not in log
    assert run(*arguments, "--model", "unlimited")[0] == 0
    assert load("limited").forest_.fingerprint() == load("unlimited").forest_.fingerprint()
