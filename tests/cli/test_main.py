"""What all commands have in common: error lines, progress bars, signals and lazy imports."""

import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
from functools import partial

import pytest

from tests.cli.training_table import TRAIN_COMMAND, write_training_table

SET_SIGNAL_HANDLER = signal.signal  # saved because the `run` fixture replaces it
PRINT_IMPORTED_MODULES = """
import atexit, sys
from daskforest.cli.main import main
atexit.register(lambda: print(*sys.modules))
main()
"""


def list_imported_modules(*arguments):
    """Run a command in a new process, and return the names of the modules that it imported."""
    command = [sys.executable, "-c", PRINT_IMPORTED_MODULES, *map(str, arguments)]
    return set(subprocess.check_output(command, text=True).splitlines()[-1].split())


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        ("train typo.csv --target y --model new", "no such file: typo.csv"),
        ("train t.csv --target cityy --model new", "no target column 'cityy'; did you mean 'city'?"),
        ("train t.csv --model new", "--target"),
        ("train ragged.csv --target y --model new", "row 3 of"),
        ("train t.csv --target y --model t.csv", "t.csv exists and is not a daskforest model"),
        ("train t.csv --target y --model no/directory", "does not exist"),
        ("train t.csv --target y --model new --trees 0", "--trees must be"),
        ("train t.csv --target y --model new --trees many", "--trees"),
        ("train t.csv --target y --model new --set max_feature=2", "did you mean max_features?"),
        ("train t.csv --target y --model new --set min_samples_leaf=-1", "min_samples_leaf must be"),
        ("train t.csv --target y --model new --task regression", "regression needs numbers"),
        ("train t.csv --target y --model new --task clustering", "task must be"),
        ("train t.csv --target y --model new --learner svm", "--learner must be"),
        ("train t.csv --target y --model new --memory 50MB", "--memory must be at least"),
        ("train t.csv --target y --model new --memory lots", "--memory must be a size"),
        ("train t.csv --target y --model new --workers 2 --scheduler x", "not both"),
        ("train t.csv --target y --model new --work-dir t.csv", "work directory"),
        ("train t.csv --target y --model new --bogus", "--bogus"),
        ("ingest ragged.csv --target y --store new", "row 3 of"),
        ("ingest t.csv --target y --store m", "not a daskforest store"),
        ("predict typo t.csv --output new.csv", "no such model: typo"),
        ("predict m ragged.csv --output new.csv", "no feature column"),
        ("predict m t.csv --output t.csv", "also an input"),
        ("predict m t.csv --output new.csv --keep nothing", "no column 'nothing'"),
        ("evaluate m t.csv --target nothing", "no target column 'nothing'"),
        ("predict m t.csv --output m/zarr.json", "inside the daskforest model"),
        ("train t.csv t.csv --target y --model new", "named more than once"),
        ("train t.csv --target y --model new --encoding hex", "not a text encoding"),
        ("train t.csv --target y --model new --weight smooth", "the weight 'smooth' must be a number from 0"),
        ("train t.csv --target y --model new --learner tree --trees 2", "n_estimators must be 1"),
        (
            "train t.csv --target y --model new --learner boosting --oob",
            "--oob requires bootstrap sampling, which --learner boosting does not use",
        ),
        ("train t.csv --target y --model new --learner extra --oob", "use --set bootstrap=true"),
        ("info t.csv", "not a daskforest model or store"),
    ],
)
def test_invalid_command_prints_one_line_and_writes_nothing(arguments, expected_message, run, tmp_path, monkeypatch):
    write_training_table()
    run(*TRAIN_COMMAND)
    (tmp_path / "ragged.csv").write_text("a,b,y\n1,2,3\n4,5\n")
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    initial_paths = sorted(tmp_path.rglob("*"))
    status, output, log = run(*arguments.split())
    assert status != 0
    assert output == ""
    [error_line] = [line for line in log.splitlines() if not line.startswith("Compiling")]
    assert error_line.startswith("error: ")
    assert expected_message in error_line
    assert sorted(tmp_path.rglob("*")) == initial_paths


def test_help_imports_no_numerical_library():
    assert list_imported_modules("train", "--help") & {"numpy", "dask", "numba", "sklearn"} == set()


@pytest.mark.slow
def test_forest_commands_import_no_other_learner_or_unused_feature(run):
    write_training_table()
    other_learners = {f"daskforest.learners.{name}" for name in ("boosting", "evolution", "experts")}
    unused_modules = {"sklearn", "daskforest.jobs", "daskforest.search", "daskforest.export", *other_learners}
    assert list_imported_modules(*TRAIN_COMMAND) & unused_modules == set()
    unused_modules |= {"daskforest.api.training", "daskforest.explain", "daskforest.report"}
    assert list_imported_modules("predict", "m", "t.csv", "--output", "p.csv") & unused_modules == set()


@pytest.mark.slow
@pytest.mark.skipif(os.name != "posix", reason="needs a pseudo-terminal")
def test_terminal_shows_progress_bars(run):
    write_training_table()
    parent_descriptor, child_descriptor = os.openpty()
    command = [sys.executable, "-m", "daskforest", *map(str, TRAIN_COMMAND)]
    with subprocess.Popen(command, stderr=child_descriptor, env=os.environ | {"TERM": "xterm"}) as process:
        os.close(child_descriptor)
        terminal_output = b""
        with suppress(OSError):  # how Linux reports that the child has closed the terminal
            while chunk := os.read(parent_descriptor, 4096):
                terminal_output += chunk
    os.close(parent_descriptor)
    assert process.returncode == 0
    assert b"Growing trees" in terminal_output
    assert "━".encode() in terminal_output


@pytest.mark.slow
@pytest.mark.skipif(os.name != "posix", reason="needs signals")
@pytest.mark.parametrize("signal_name", ["SIGINT", "SIGTERM"])
def test_signal_before_the_first_checkpoint_removes_all_output(signal_name, run, tmp_path):
    write_training_table()
    signal_number = getattr(signal, signal_name)
    # On a slow machine, even this short run would otherwise save a checkpoint.
    program = (
        "from daskforest.cli.main import main; from daskforest.engine import checkpoint;"
        "checkpoint.MIN_CHECKPOINT_SECONDS = 1e9; main()"
    )
    arguments = [*TRAIN_COMMAND[:-1], "1000000", "--work-dir", "work", "--memory", "400MB"]
    restore_sigint = partial(SET_SIGNAL_HANDLER, signal.SIGINT, signal.SIG_DFL)  # a background process ignores it
    command = [sys.executable, "-c", program, *arguments]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, preexec_fn=restore_sigint) as process:
        while process.poll() is None and not list(tmp_path.glob(".m.*")):  # until the model is being written
            time.sleep(0.05)
        process.send_signal(signal_number)
        assert "Traceback" not in process.communicate()[1]
    assert process.returncode == 128 + signal_number
    assert sorted(path.name for path in tmp_path.rglob("*")) == ["t.csv", "work"]
