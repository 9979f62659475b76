"""Kill a training process, and check that the same command resumes from its checkpoint."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from daskforest import ingest, load
from daskforest.core.errors import DamagedStoreError
from daskforest.engine import checkpoint, model_sink
from daskforest.engine.context import TreeContext
from daskforest.runtime.runner import attach_cluster, create_local_runner, generate_scratch_name
from daskforest.runtime.tasks import create_task
from daskforest.store import arrays
from daskforest.store.binned import BinnedStore
from tests.tables import assert_same_trees, create_booster, create_forest, make_mixed_table, make_noisy_table

X, Y = make_mixed_table()
TRAIN_COMMAND = ["train", "t.parquet", "--target", "y", "--model", "m", "--trees", "10", "--work-dir", "work"]
CHUNK_BYTES = 4000  # so that some trees are in complete chunks, and some only in the checkpoint's record
REMAINING_TREES = [6, 7, 8, 9]
TABLE_KEY = "digest of the input"
TABLE_CHUNK_PATTERN = "work/*/binned.zarr/g-*/codes/c/0/0"

# Runs the command line with a checkpoint after every tree, and sends itself a signal after the sixth.
KILLED_TRAINING_SCRIPT = f"""
import os, sys, time
from daskforest.cli.main import main
from daskforest.engine import checkpoint, model_sink
from daskforest.runtime.runner import generate_scratch_name
from daskforest.store import arrays

signal_number = int(sys.argv.pop(1))
add_tree = model_sink.CheckpointSink.add_tree
checkpoint.MIN_CHECKPOINT_SECONDS = 0
model_sink._MAX_CHECKPOINT_TIME_FRACTION = 1e9
arrays.CHUNK_BYTES = {CHUNK_BYTES}

def add_tree_and_send_signal(sink, fragments):
    add_tree(sink, fragments)
    if len(sink) == 6:
        os.kill(os.getpid(), signal_number)
        time.sleep(1)

model_sink.CheckpointSink.add_tree = add_tree_and_send_signal
main()
"""

pytestmark = pytest.mark.skipif(os.name != "posix", reason="needs signals")


@pytest.fixture
def grown_trees(monkeypatch):
    """The indices of the forest trees that this process grows or submits to workers."""
    tree_indices = []
    derive_tree_seeds = TreeContext.derive_tree_seeds

    def record_tree_index(context, tree_index, table, *variant_arguments):
        if variant_arguments:  # only the forest trainer passes a variant index
            tree_indices.append(tree_index)
        return derive_tree_seeds(context, tree_index, table, *variant_arguments)

    monkeypatch.setattr(TreeContext, "derive_tree_seeds", record_tree_index)
    return tree_indices


@pytest.fixture
def training_file(run, monkeypatch):
    """Write the regression table to the working directory of `run`."""
    monkeypatch.setattr(arrays, "CHUNK_BYTES", CHUNK_BYTES)
    X.assign(y=Y["regression"]).to_parquet("t.parquet")


@pytest.fixture
def kill_training(training_file):
    """Return a function that runs TRAIN_COMMAND in a subprocess, which is killed after six trees."""

    def run_until_killed(signal_number=signal.SIGKILL, *options):
        command = [sys.executable, "-c", KILLED_TRAINING_SCRIPT, str(signal_number), *TRAIN_COMMAND, *options]
        expected_status = -signal_number if signal_number == signal.SIGKILL else 128 + signal_number
        assert subprocess.run(command).returncode == expected_status

    return run_until_killed


def assert_finished(y=Y["regression"], **parameters):
    """Check that the model equals that of an uninterrupted run, and that no checkpoint file remains."""
    expected = create_forest("regression", **{"n_estimators": 10} | parameters).fit(X, y)
    assert_same_trees(load("m"), expected)
    assert sorted(path.name for path in Path().iterdir()) == ["m", "t.parquet", "work"]
    assert list(Path("work").iterdir()) == []
    assert len(list(Path("m").iterdir())) == 2


def truncate_file(directory, pattern):
    (path,) = Path(directory).glob(pattern)
    path.write_bytes(path.read_bytes()[:-9])


@pytest.mark.slow
@pytest.mark.parametrize("signal_number", [signal.SIGKILL, signal.SIGTERM])
def test_the_table_and_finished_trees_are_reused_with_other_resources(signal_number, kill_training, run, grown_trees):
    kill_training(signal_number)
    assert not Path("m").exists()
    status, _, log = run(*TRAIN_COMMAND, "--memory", "400MB", "--threads", 1)
    assert status == 0
    assert "Resuming with the table that was already binned" in log
    expected_trees = REMAINING_TREES
    if signal_number == signal.SIGTERM:  # running tasks finish first, so more than six trees may have been saved
        expected_trees = REMAINING_TREES[len(REMAINING_TREES) - len(grown_trees) :]
    assert grown_trees == expected_trees
    assert_finished()


@pytest.mark.slow
def test_boosting_resumes_in_the_middle_of_a_round(kill_training, run):
    X.assign(y=Y["multiclass"]).to_parquet("t.parquet")
    options = ["--learner", "boosting", "--set", "early_stopping=true", "--set", "subsample=0.8"]
    kill_training(signal.SIGKILL, *options)
    _, _, log = run(*TRAIN_COMMAND, *options)
    assert "Resuming after 6" in log
    expected = create_booster("multiclass", max_iter=10, early_stopping=True, subsample=0.8).fit(X, Y["multiclass"])
    assert_same_trees(load("m"), expected)
    assert load("m").validation_score_.tolist() == expected.validation_score_.tolist()


@pytest.mark.slow
def test_training_resumes_on_a_cluster_and_out_of_core(kill_training, run, client, force_level_passes, grown_trees):
    kill_training()
    status, _, log = run(*TRAIN_COMMAND, "--scheduler", client.scheduler.address)
    assert (status, grown_trees) == (0, REMAINING_TREES)
    assert "out of core" in log
    assert_finished()


@pytest.mark.slow
def test_changed_values_are_detected_despite_the_same_modification_time(kill_training, run, grown_trees):
    kill_training()
    original_stat = Path("t.parquet").stat()
    y = Y["regression"].copy()
    y[[3, 4]] = y[[4, 3]]
    X.assign(y=y).to_parquet("t.parquet")
    os.utime("t.parquet", ns=(original_stat.st_atime_ns, original_stat.st_mtime_ns))
    status, _, log = run(*TRAIN_COMMAND)
    assert (status, len(grown_trees)) == (0, 10)
    assert "Resuming" not in log
    assert_finished(y)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "parameters"),
    [(["--seed", 5], {"random_state": 5}), (["--max-depth", 4], {"max_depth": 4})],
    ids=str,
)
def test_changed_parameters_reuse_the_table_but_not_the_trees(options, parameters, kill_training, run, grown_trees):
    kill_training()
    status, _, log = run(*TRAIN_COMMAND, *options)
    assert (status, len(grown_trees)) == (0, 10)
    assert "Resuming with the table" in log
    assert_finished(**parameters)


@pytest.mark.slow
@pytest.mark.parametrize("pattern", ["m.daskforest-checkpoint", ".m.*/g-*/splits/c/1/0", TABLE_CHUNK_PATTERN])
def test_a_damaged_checkpoint_does_not_affect_the_model(pattern, kill_training, run):
    kill_training()
    truncate_file(".", pattern)
    if pattern == TABLE_CHUNK_PATTERN:
        status, _, log = run(*TRAIN_COMMAND)
        assert status != 0
        assert "chunk 0 of 'codes'" in log
    status, _, log = run(*TRAIN_COMMAND)
    assert status == 0
    if pattern == TABLE_CHUNK_PATTERN:
        assert "Resuming with the table" not in log
    assert_same_trees(load("m"), create_forest("regression", n_estimators=10).fit(X, Y["regression"]))


@pytest.fixture(params=["threads", pytest.param("cluster", marks=pytest.mark.slow)])
def runner(request, tmp_path):
    """A runner whose tasks run in this process, or in worker processes."""
    local_runner = create_local_runner(None, None, tmp_path / "work")
    if request.param == "threads":
        return local_runner
    return attach_cluster(local_runner, request.getfixturevalue("client"))


def create_checkpoint_with_table(model_path, runner):
    """Leave a checkpoint that has a binned table and progress, and return the table's path."""
    with checkpoint.CheckpointStore(model_path, runner) as store:
        ingest(X, Y["regression"], store=store.table_path)
        store.set_table_key(TABLE_KEY)
        store.load_state("progress key")
        store.save_state({"n_trees": np.array(6)})
    return store.table_path


def damage_and_read_table(table_path, model_path, runner):
    """Damage a binned table, and check that a task that reads it ends a run with the checkpoint of `model_path`."""
    truncate_file(table_path, "g-*/codes/c/0/0")
    task = create_task(BinnedStore(table_path).read_block, index=0)
    with (
        pytest.raises(DamagedStoreError, match="chunk 0 of 'codes'"),
        checkpoint.CheckpointStore(model_path, runner) as store,
    ):
        store.runner.run_tasks([task])


def test_a_damaged_checkpoint_table_is_discarded_but_the_progress_is_kept(runner, tmp_path):
    table_path = create_checkpoint_with_table(tmp_path / "m", runner)
    damage_and_read_table(table_path, tmp_path / "m", runner)
    with checkpoint.CheckpointStore(tmp_path / "m", runner) as store:
        assert store.open_table(TABLE_KEY) is None
        assert store.load_state("progress key") == {"n_trees": 6}


@pytest.mark.parametrize("store_name", ["binned.zarr", "my-binned.zarr.copy"])
def test_a_damaged_user_store_does_not_discard_the_checkpoint_table(store_name, runner, tmp_path):
    create_checkpoint_with_table(tmp_path / "m", runner)
    ingest(X, Y["regression"], store=tmp_path / store_name)
    damage_and_read_table(tmp_path / store_name, tmp_path / "m", runner)
    with checkpoint.CheckpointStore(tmp_path / "m", runner) as store:
        assert store.open_table(TABLE_KEY).n_rows == len(X)


@pytest.mark.slow
def test_a_table_with_blocks_too_large_for_a_lower_limit_is_binned_again(kill_training, run, grown_trees):
    X_noisy, y = make_noisy_table(130_000, 28)
    pd.DataFrame(X_noisy).rename(columns=str).assign(y=y).to_parquet("t.parquet", row_group_size=5000)
    kill_training(signal.SIGKILL, "--max-depth", "3")
    status, _, log = run(*TRAIN_COMMAND, "--max-depth", 3, "--memory", "400MB", "--threads", 2)
    assert (status, grown_trees) == (0, REMAINING_TREES)
    assert "Resuming with the table" not in log


def test_an_exit_during_out_of_bag_scoring_keeps_the_trees(training_file, run, grown_trees, monkeypatch):
    sigterm_status = 128 + signal.SIGTERM
    with monkeypatch.context() as patches:
        patches.setattr("daskforest.api.training.score_out_of_bag", lambda *_: sys.exit(sigterm_status))
        status, _, _ = run(*TRAIN_COMMAND, "--oob")
        assert status == sigterm_status
    status, scores, _ = run(*TRAIN_COMMAND, "--oob")
    assert (status, len(grown_trees)) == (0, 10)
    assert "r2" in scores
    assert_finished()


@pytest.mark.slow
def test_an_earlier_model_is_loadable_until_the_resumed_run_replaces_it(kill_training, run, grown_trees):
    earlier_model = create_forest("binary").fit(X, Y["binary"])
    earlier_model.save("m")
    kill_training()
    assert_same_trees(earlier_model, load("m"))
    grown_trees.clear()
    status, _, _ = run(*TRAIN_COMMAND)
    assert (status, grown_trees) == (0, REMAINING_TREES)
    assert_finished()


@pytest.mark.parametrize("is_changed", [False, True])
def test_fit_resumes_an_unseeded_forest_only_on_the_same_rows(is_changed, tmp_path, monkeypatch, grown_trees):
    add_tree = model_sink.CheckpointSink.add_tree

    def add_tree_and_interrupt(sink, fragments):
        add_tree(sink, fragments)
        if len(sink) == 2:
            raise KeyboardInterrupt

    X_noisy, y = make_noisy_table(500)
    model = create_forest("regression", n_estimators=4, random_state=None, work_dir=tmp_path)
    monkeypatch.setattr(checkpoint, "MIN_CHECKPOINT_SECONDS", 0)
    monkeypatch.setattr(model_sink, "_MAX_CHECKPOINT_TIME_FRACTION", 1e9)
    with monkeypatch.context() as patches:
        patches.setattr(model_sink.CheckpointSink, "add_tree", add_tree_and_interrupt)
        with pytest.raises(KeyboardInterrupt):
            model.fit(X_noisy, y, save_to=tmp_path / "m")
    grown_trees.clear()
    if is_changed:
        y = np.roll(y, 1)
    model.fit(X_noisy, y, save_to=tmp_path / "m")
    assert grown_trees == ([0, 1, 2, 3] if is_changed else [2, 3])
    seed = load(tmp_path / "m").random_state
    assert_same_trees(model, create_forest("regression", n_estimators=4, random_state=seed).fit(X_noisy, y))
    assert [path.name for path in tmp_path.iterdir()] == ["m"]


def test_the_files_of_an_earlier_release_are_removed(tmp_path, caplog):
    """The record is written as 0.6.0 wrote it. Its keys cannot match, because they include the version."""
    scratch_directory = tmp_path / generate_scratch_name()
    (scratch_directory / "shelf").mkdir(parents=True)
    generation = "g-0123456789abcdef"
    (tmp_path / f".m.{generation}.partial" / generation).mkdir(parents=True)
    record = {"folder": str(scratch_directory), "table_key": "a", "trees_key": "b", "generation": generation, "seed": 1}
    with (tmp_path / "m.daskforest-checkpoint").open("wb") as file:
        np.savez(file, record=json.dumps(record), starts=np.zeros((2, 4), np.int64))

    create_forest("binary", work_dir=tmp_path).fit(X, Y["binary"], save_to=tmp_path / "m")
    assert [path.name for path in tmp_path.iterdir()] == ["m"]
    assert "damaged" not in caplog.text
