"""An evolved tree does not depend on where its rows are kept, on how work is divided, or on interruptions."""

from dataclasses import replace
from itertools import count

import numpy as np
import pytest
import scipy.sparse
from distributed import get_task_stream

from daskforest import DataError, ParameterError, ingest, load
from daskforest.engine import checkpoint, model_sink
from daskforest.learners.evolution import execution, operator_context, trainer
from daskforest.learners.evolution.learner import EvolutionLearner
from daskforest.learners.evolution.planner import plan_evolution
from daskforest.learners.evolution.population import OffspringFactory, SelectionPool
from daskforest.learners.evolution.state import EvolutionState
from tests.tables import create_evolved_tree, list_task_names, make_mixed_table

X, Y = make_mixed_table()
y = Y["multiclass"]
WEIGHTS = np.random.default_rng(0).integers(4, size=len(X)) / 3
OUT_OF_CORE = {"in_memory": False, "storage_location": "store", "block_rows": 300, "local_rows": 170}

# Values of `_MIN_ROW_PARALLEL_ROWS` that select what threads divide.
BY_ROWS = 0
BY_OFFSPRING = 10**6


@pytest.fixture(autouse=True)
def limit_sample_size(monkeypatch):
    """Make the operators' sample smaller than the table."""
    monkeypatch.setattr(operator_context, "_MAX_SAMPLE_ROWS", 500)


@pytest.fixture
def override_plan(monkeypatch):
    """Return a function that overrides fields of the shard plan and of the plan in later fits."""

    def override_plan(shard_fields, **plan_fields):
        def create_plan(*arguments):
            plan = plan_evolution(*arguments)
            return replace(plan, shard_plan=plan.shard_plan._replace(**shard_fields), **plan_fields)

        monkeypatch.setattr(EvolutionLearner, "plan_for_shape", staticmethod(create_plan))

    return override_plan


def assert_same_model(expected, actual):
    assert expected.forest_.fingerprint() == actual.forest_.fingerprint()
    for key in ("fitness", "gappy_splits"):
        assert expected.forest_.artifacts.history[key] == actual.forest_.artifacts.history[key]


def raise_on_call(function, call_index, error):
    """Wrap `function` so that call number `call_index`, counted from 0, raises `error`."""
    call_indices = count()

    def call_or_raise(*arguments):
        if next(call_indices) == call_index:
            raise error
        return function(*arguments)

    return call_or_raise


@pytest.mark.parametrize("weights", [None, WEIGHTS])
@pytest.mark.parametrize(
    ("shard_fields", "plan_fields", "min_row_parallel_rows"),
    [
        ({"n_threads": 3}, {}, BY_OFFSPRING),
        ({"n_threads": 3}, {}, BY_ROWS),
        ({"n_threads": 2, "max_resident_rows": 900}, OUT_OF_CORE, BY_ROWS),
    ],
)
def test_threads_and_spilling_do_not_change_the_tree(
    override_plan, monkeypatch, weights, shard_fields, plan_fields, min_row_parallel_rows
):
    expected = create_evolved_tree(n_jobs=1, random_state=2).fit(X, y, weights)
    assert expected.forest_.metadata.oblique_splits
    other_seed_model = create_evolved_tree(random_state=1).fit(X, y, weights)
    assert expected.forest_.fingerprint() != other_seed_model.forest_.fingerprint()
    override_plan(shard_fields, **plan_fields)
    monkeypatch.setattr(execution, "_MIN_ROW_PARALLEL_ROWS", min_row_parallel_rows)
    assert_same_model(expected, create_evolved_tree(n_jobs=3, random_state=2).fit(X, y, weights))


def test_the_processor_does_not_change_the_tree(monkeypatch):
    """AVX-512 and NUMBA_CPU_NAME=generic agree on this tree. Check both after a change to the search."""
    monkeypatch.setattr(operator_context, "_MAX_SAMPLE_ROWS", 3000)
    rng = np.random.default_rng(0)
    table = rng.integers(100, size=(3000, 4))
    labels = (table @ [3, -2, 1, 0] + rng.integers(60, size=3000)) // 90 % 3
    assert create_evolved_tree().fit(table, labels).forest_.fingerprint().startswith("8d5d9844a4637554")


@pytest.mark.parametrize("min_row_parallel_rows", [BY_ROWS, BY_OFFSPRING])
def test_there_may_be_more_threads_than_offspring(override_plan, monkeypatch, min_row_parallel_rows):
    expected = create_evolved_tree(population_size=2, n_jobs=1).fit(X, y)
    override_plan({"n_threads": 3})
    monkeypatch.setattr(execution, "_MIN_ROW_PARALLEL_ROWS", min_row_parallel_rows)
    assert_same_model(expected, create_evolved_tree(population_size=2, n_jobs=3).fit(X, y))


@pytest.mark.parametrize("min_row_parallel_rows", [BY_ROWS, BY_OFFSPRING])
@pytest.mark.parametrize(
    ("owner", "method"), [(OffspringFactory, "breed_offspring"), (EvolutionState, "add_generation")]
)
def test_an_error_in_one_thread_does_not_deadlock(override_plan, monkeypatch, owner, method, min_row_parallel_rows):
    override_plan({"n_threads": 3})
    monkeypatch.setattr(execution, "_MIN_ROW_PARALLEL_ROWS", min_row_parallel_rows)
    monkeypatch.setattr(owner, method, raise_on_call(getattr(owner, method), 4, MemoryError))
    with pytest.raises(MemoryError):
        create_evolved_tree(n_jobs=3).fit(X, y)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("plan_fields", "task_name"),
    [
        ({}, "create_offspring"),
        ({"storage_location": "workers", "block_rows": 300}, "create_offspring"),
        (OUT_OF_CORE, "handle_remote_request"),
        (OUT_OF_CORE | {"storage_location": "workers"}, "handle_remote_request"),
    ],
)
def test_a_cluster_does_not_change_the_tree(client, override_plan, plan_fields, task_name):
    expected = create_evolved_tree(n_generations=6).fit(X, y, WEIGHTS)
    override_plan({"is_distributed": True, "max_resident_rows": 500}, **plan_fields)
    with client.as_current(), get_task_stream(client) as stream:
        assert_same_model(expected, create_evolved_tree(n_generations=6).fit(X, y, WEIGHTS))
    assert task_name in list_task_names(stream)
    assert len({event["worker"] for event in stream.data if str(event["key"]).startswith(task_name)}) == 2


def test_a_store_gives_the_same_tree_and_needs_raw_values_only_for_oblique_splits(tmp_path):
    raw_store = ingest(X, y, store=tmp_path / "raw", keep_raw=True)
    binned_store = ingest(X, y, store=tmp_path / "binned", keep_raw=False)
    assert_same_model(create_evolved_tree().fit(X, y), create_evolved_tree().fit(raw_store))
    expected = create_evolved_tree(tree_type="univariate").fit(X, y)
    assert_same_model(expected, create_evolved_tree(tree_type="univariate").fit(binned_store))
    assert create_evolved_tree(max_bins=8).fit(raw_store).forest_.metadata.schema.max_bins == 8
    with pytest.raises(ParameterError, match=r"keep_raw.*univariate"):
        create_evolved_tree().fit(binned_store)


def test_sparse_and_dense_tables_give_the_same_tree():
    dense = X.select_dtypes("number").fillna(0).to_numpy(float)
    sparse = scipy.sparse.csr_array(dense)
    expected = create_evolved_tree(tree_type="univariate").fit(dense, y)
    assert_same_model(expected, create_evolved_tree(tree_type="univariate").fit(sparse, y))
    with pytest.raises(DataError, match=r"sparse.*univariate"):
        create_evolved_tree().fit(sparse, y)
    model = create_evolved_tree().fit(dense, y)
    np.testing.assert_array_equal(model.predict_proba(sparse), model.predict_proba(dense))


@pytest.mark.parametrize(
    ("owner", "function_name", "call_index", "expected_generations"),
    [
        (SelectionPool, "from_population", 8, 7),
        (trainer, "finalize_evolved_tree", 0, 20),
        (trainer.EvolutionTrainer, "build_artifacts", 0, 20),
    ],
)
def test_an_interrupted_run_resumes(
    tmp_path, monkeypatch, caplog, owner, function_name, call_index, expected_generations
):
    table_path = tmp_path / "t.parquet"
    model_path = tmp_path / "model"
    X.assign(y=y).to_parquet(table_path)
    store = ingest(table_path, target="y", store=tmp_path / "store", keep_raw=True)
    monkeypatch.setattr(checkpoint, "MIN_CHECKPOINT_SECONDS", 0)
    monkeypatch.setattr(model_sink, "_MAX_CHECKPOINT_TIME_FRACTION", np.inf)

    with monkeypatch.context() as patch:
        patch.setattr(owner, function_name, raise_on_call(getattr(owner, function_name), call_index, KeyboardInterrupt))
        with pytest.raises(KeyboardInterrupt):
            create_evolved_tree(random_state=None).fit(store, save_to=model_path)
    with caplog.at_level("INFO"):
        resumed = create_evolved_tree(random_state=None).fit(store, save_to=model_path)
    assert f"Resuming after {expected_generations} generation(s)" in caplog.text
    assert_same_model(create_evolved_tree(random_state=resumed.forest_.metadata.seed).fit(store), load(model_path))


def test_a_checkpointed_table_without_raw_values_is_not_reused_for_oblique_splits(run, monkeypatch):
    def fail_finalization(*_):
        raise DataError("interrupted")

    X.assign(y=y).to_csv("t.csv", index=False)
    monkeypatch.setattr(checkpoint, "MIN_CHECKPOINT_SECONDS", 0)
    train_command = ["train", "t.csv", "--target", "y", "--model", "m", "--learner", "evolved"]
    train_command += ["--set", "n_generations=20", "--set", "population_size=16"]
    with monkeypatch.context() as patch:
        patch.setattr(trainer, "finalize_evolved_tree", fail_finalization)
        assert run(*train_command, "--set", "tree_type=univariate")[0] == 1
        assert run(*train_command)[0] == 1
    status, output, log = run(*train_command)
    assert status == 0
    assert "Resuming with the table" in log
    expected = create_evolved_tree().fit(X, y)
    assert_same_model(expected, load("m"))
    assert output == expected.rules().replace("class =", "y =") + "\n"
