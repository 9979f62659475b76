"""Running jobs: the run record, skipping finished steps, and resuming after a failure."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest

from daskforest import load
from daskforest.cli.commands import evaluation, prediction
from daskforest.core.paths import resolve_location

EXAMPLE_JOB_DIRECTORY = Path(__file__).parents[2] / "pipelines/jobs"
JOB = """
steps:
  - ingest: {data: data/train, target: clicked, drop: visit, store: out/store}
  - train: {data: out/store, model: out/model, trees: 3, max_depth: 6, oob: true}
  - evaluate: {model: out/model, data: data/test.parquet}
  - predict: {model: out/model, data: data/test.parquet, output: out/p.csv}
"""


@pytest.fixture
def run_job(run, make_data):
    """Write the data and job.yaml. Return a function that runs the job and returns the status of each step."""
    make_data("data")
    Path("job.yaml").write_text(JOB)

    def run_job(*options, expected_status=0):
        status, _, log = run("run", "job.yaml", *options)
        assert status == expected_status, log
        return " ".join(step["status"] for step in read_record()["steps"])

    return run_job


def read_record(path="job.run.json"):
    return json.loads(resolve_location(path).read_bytes())


def edit_job(old, new):
    Path("job.yaml").write_text(Path("job.yaml").read_text().replace(old, new))


def create_failing_command(error):
    def raise_error(*_):
        raise error

    return raise_error


def test_record_holds_metrics_timings_and_memory(run_job, run):
    assert run_job("--threads", 1, "--memory", "900MB") == "done done done done"
    [attempt_entry] = read_record()["attempts"]
    results = [step["result"] for step in read_record()["steps"]]
    assert read_record()["status"] == attempt_entry["status"] == "done"
    assert attempt_entry["resources"] == {"workers": 0, "threads": 1, "memory_limit_bytes": 900_000_000}
    assert results[1]["metrics"]["accuracy"] > 0.7
    assert results[2]["metrics"] == json.loads(run("evaluate", "out/model", "data/test.parquet", "--json")[1])
    assert all(isinstance(entry["seconds"], float) for entry in (attempt_entry, *results))
    assert all(entry["peak_memory"]["coordinator_bytes"] > 50e6 for entry in (attempt_entry, *results))


def test_finished_job_is_skipped_with_other_resources_or_working_directory(run_job, run, monkeypatch):
    _, scores, _ = run("run", "job.yaml")
    results = [step["result"] for step in read_record()["steps"]]
    edit_job("steps:", "where: {memory: 800MB}\nsteps:")
    assert run_job("--threads", 1) == "skipped skipped skipped skipped"
    monkeypatch.chdir("data")
    assert run("run", "../job.yaml")[:2] == (0, scores)
    assert [step["result"] for step in read_record("../job.run.json")["steps"]] == results


CHANGES = {
    "setting": (lambda: edit_job("trees: 3", "trees: 4"), "skipped done done done"),
    "last setting": (lambda: edit_job("p.csv", "p.csv, proba: true"), "skipped skipped skipped done"),
    "new file": (lambda: shutil.copy("data/test.parquet", "data/train"), "done done done done"),
    "input": (lambda: shutil.copy2("data/train/part-0.parquet", "data/test.parquet"), "skipped skipped done done"),
    "deleted model": (lambda: shutil.rmtree("out/model"), "skipped done done done"),
    "deleted output": (lambda: Path("out/p.csv").unlink(), "skipped skipped skipped done"),
    "edited output": (lambda: Path("out/p.csv").write_text("prediction\n"), "skipped skipped skipped done"),
    "new step": (
        lambda: edit_job("  - evaluate", "  - evaluate: {model: out/model, data: data/train}\n  - evaluate"),
        "skipped skipped done skipped skipped",
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize(("apply_change", "expected_statuses"), CHANGES.values(), ids=CHANGES)
def test_change_repeats_only_the_dependent_steps(apply_change, expected_statuses, run_job):
    run_job()
    apply_change()
    assert run_job() == expected_statuses


def test_replaced_model_is_trained_again(run_job, run):
    run_job()
    assert run("train", "out/store", "--model", "out/model", "--trees", 1)[0] == 0
    assert run_job() == "skipped done done done"


def test_failure_is_recorded_and_the_job_resumes(run_job):
    edit_job("evaluate: {", "evaluate: {target: absent, ")
    assert run_job(expected_status=1) == "done done failed pending"
    assert read_record()["status"] == "failed"
    assert read_record()["attempts"][0]["error"].startswith("step 3 of 4 (evaluate): ")
    edit_job("target: absent, ", "")
    assert run_job() == "skipped skipped done done"
    assert [step["result"]["attempt"] for step in read_record()["steps"]] == [1, 1, 2, 2]


def test_attempt_that_fails_to_start_keeps_earlier_results(run_job):
    run_job()
    assert run_job("--memory", "2MB", expected_status=1) == "pending pending pending pending"
    assert run_job() == "skipped skipped skipped skipped"


def test_terminated_step_is_recorded_as_interrupted(run_job, monkeypatch):
    monkeypatch.setattr(
        prediction, "run_predict", create_failing_command(SystemExit(143))
    )  # as the handler of SIGTERM does
    assert run_job(expected_status=143) == "done done done interrupted"


@pytest.mark.slow
def test_killed_job_resumes(run_job):
    program = (
        "import os; from daskforest.cli.main import main; from daskforest.cli.commands import evaluation;"
        "evaluation.run_evaluate = lambda *_: os.kill(os.getpid(), 9); main()"
    )
    assert subprocess.run([sys.executable, "-c", program, "run", "job.yaml"], capture_output=True).returncode == -9
    assert run_job() == "skipped skipped done done"
    assert [entry["status"] for entry in read_record()["attempts"]] == ["killed", "done"]


def test_errors_are_recorded_without_credentials(run_job, monkeypatch):
    error = OSError("no https://me:secret@host/a?Signature=secret or 'me:secret@host:1' or s3://me:se/cret@b here")
    monkeypatch.setattr(evaluation, "run_evaluate", create_failing_command(error))
    run_job(expected_status=1)
    assert read_record()["attempts"][0]["error"] == "OSError: no https://host/a or 'host:1' or s3://b here"


def test_password_with_a_slash_is_rejected_and_never_printed_or_recorded(run_job, run):
    status, _, log = run("run", "job.yaml", "--work-dir", "s3://key:dummy/secret@bucket/work")
    assert status == 1
    assert "must hold no password" in log
    assert not any("dummy/" in text for text in [log, *map(Path.read_text, Path().glob("*.json"))])


def test_record_can_be_at_a_url(run_job, run, tmp_path):
    url = f"memory://{tmp_path.name}/run.json"
    edit_job("steps:", f"record: {url}\nsteps:")
    assert run("run", "job.yaml")[0] == run("run", "job.yaml")[0] == 0
    assert {step["status"] for step in read_record(url)["steps"]} == {"skipped"}


@pytest.mark.slow
def test_scheduler_option_overrides_the_workers_of_the_job_file(run_job, client):
    edit_job("steps:", "where: {workers: 5, memory: 1GB}\nsteps:")
    assert run_job("--scheduler", client.scheduler.address) == "done done done done"
    peaks = read_record()["attempts"][0]["peak_memory"]["worker_bytes"]
    assert peaks.keys() == client.nthreads().keys()
    assert min(peaks.values()) > 50e6


@pytest.mark.slow
def test_example_jobs_train_the_same_model(run, make_data):
    make_data("data")
    for name, n_workers in (("laptop", 0), ("cluster", 2)):
        status, _, log = run("run", shutil.copy(EXAMPLE_JOB_DIRECTORY / f"{name}.yaml", "."))
        assert status == 0, log
        run_record = read_record(f"out/{name}/run.json")
        result = next(step["result"] for step in run_record["steps"] if step["step"] == "evaluate")
        assert result["metrics"]["accuracy"] > 0.85
        assert len(run_record["attempts"][0]["peak_memory"]["worker_bytes"]) == n_workers
    assert load("out/laptop/model.zarr").forest_.fingerprint() == load("out/cluster/model.zarr").forest_.fingerprint()
    predictions = pd.read_csv("out/laptop/predictions.csv"), pd.read_parquet("out/cluster/predictions.parquet")
    pd.testing.assert_frame_equal(*predictions, check_dtype=False)
