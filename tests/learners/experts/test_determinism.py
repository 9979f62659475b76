"""The experts do not depend on the input format, the thread count, the memory limit or worker failures."""

import re
import tracemalloc
from dataclasses import replace

import dask.dataframe as dd
import numpy as np
import pytest
from dask.utils import parse_bytes
from sklearn.base import clone

from daskforest import ParameterError, ResourceError, ingest
from daskforest.ingestion import read_planner
from daskforest.learners.experts import planner, trainer
from tests.learners.experts.regional_table import (
    CROSS_VALIDATED_PARAMS,
    LABELS,
    X_TEST,
    X,
    Y,
    assert_same_experts,
    create_classifier,
    create_regressor,
)
from tests.processes import kill_workers_at, start_restarting_cluster


def force_disk_shuffle(monkeypatch):
    """Make a small table go through many segment files, as if it were far larger than the memory."""
    try_plan = planner._ExpertPlanner.try_plan

    def try_disk_plan(self, resources):
        return replace(try_plan(self, resources), bucket_location="disk", segment_bytes=3000)

    monkeypatch.setattr(planner._ExpertPlanner, "try_plan", try_disk_plan)
    monkeypatch.setattr(read_planner, "_MAX_BATCH_ROWS", 70)


def test_frames_files_and_stores_give_the_same_model_out_of_core(tmp_path, monkeypatch):
    expected = create_regressor(**CROSS_VALIDATED_PARAMS, n_jobs=1).fit(X, Y)
    force_disk_shuffle(monkeypatch)
    X[:500].to_parquet(tmp_path / "0.parquet", row_group_size=130)
    X[500:].to_parquet(tmp_path / "1.parquet")
    store = ingest(X, Y, store=tmp_path / "store", keep_raw=True)
    work_directory = tmp_path / "work"
    for fit_arguments in ((str(tmp_path / "*.parquet"), Y), (dd.from_pandas(X, npartitions=5), Y), (store,)):
        model = create_regressor(**CROSS_VALIDATED_PARAMS, n_jobs=3, work_dir=work_directory)
        assert_same_experts(expected, model.fit(*fit_arguments))
    assert not any(work_directory.iterdir())
    lazy_predictions = expected.predict(dd.from_pandas(X_TEST, npartitions=3))
    np.testing.assert_array_equal(lazy_predictions.compute(), expected.predict(X_TEST))


def test_a_store_without_raw_values_is_rejected(tmp_path):
    with pytest.raises(ParameterError, match="keep_raw"):
        create_regressor().fit(ingest(X, Y, store=tmp_path / "store"))


@pytest.mark.slow
def test_the_suggested_memory_limit_is_respected_and_gives_the_same_model():
    X_large = np.random.default_rng(0).normal(size=(600_000, 20))
    y = X_large[:, 0] * X_large[:, 1]
    unlimited_model = create_regressor(region_rows=None, gate="stack", n_jobs=2).fit(X_large, y)
    limited_model = clone(unlimited_model)
    memory_limit = "1MB"
    for _ in range(2):  # the read planner, and then the training planner, suggests a sufficient limit
        with pytest.raises(ResourceError, match="raise memory_limit") as error:
            limited_model.set_params(memory_limit=memory_limit).fit(X_large, y)
        memory_limit = re.search("needs at least (.*) of memory", str(error.value))[1]
    tracemalloc.start()  # it also traces NumPy's arrays
    try:
        limited_model.set_params(memory_limit=memory_limit).fit(X_large, y)
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak_bytes <= parse_bytes(memory_limit) < X_large.nbytes / 2.5
    assert limited_model.forest_.fingerprint() == unlimited_model.forest_.fingerprint()


@pytest.mark.slow
@pytest.mark.usefixtures("private_temp_directory")
def test_a_worker_is_killed_while_it_holds_the_only_copy_of_some_segments(tmp_path_factory):
    def fit_models():
        return [create_classifier().fit(X, LABELS), create_regressor(gate="stack").fit(X, Y)]

    expected_models = fit_models()
    with (
        start_restarting_cluster(2) as client,
        kill_workers_at(client, tmp_path_factory.mktemp("kills"), "fit_experts", "fit_stacks"),  # one for each model
    ):
        actual_models = fit_models()
    for expected, actual in zip(expected_models, actual_models, strict=True):
        assert_same_experts(expected, actual)


def test_experts_that_exceed_the_model_budget_raise_with_their_projected_size(monkeypatch):
    fit_plan = planner.ExpertFitPlan(n_threads=1, model_budget_bytes=1000)
    monkeypatch.setattr(trainer, "create_expert_fit_plan", lambda *_: fit_plan)
    with pytest.raises(ResourceError, match=r"the experts will take about .*raise memory_limit"):
        create_regressor().fit(X, Y)
