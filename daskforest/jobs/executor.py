"""The run command: run a job's steps in order on one runner, and skip those that are up to date.

A *signature* is a digest that changes whenever a file, store or model does. The run record holds the signatures of each
finished step's inputs and outputs, under the key "stamps". A step is up to date if its settings, those signatures and
the library version are unchanged.
"""

import logging
from contextlib import ExitStack, suppress
from dataclasses import asdict, replace

from daskforest.cli.console import print_scores
from daskforest.cli.options import ExecutionOptions
from daskforest.cli.settings import open_cli_runner
from daskforest.core.errors import DaskforestError, DataError, ResourceError, StoreError
from daskforest.core.filesystem import get_file_signature, make_directory
from daskforest.core.paths import resolve_location
from daskforest.core.version import VERSION
from daskforest.jobs.loader import load_job
from daskforest.jobs.run_record import RunRecord
from daskforest.jobs.steps import JobStep
from daskforest.readers.files import find_files
from daskforest.runtime.memory import release_freed_memory
from daskforest.runtime.runner import Runner
from daskforest.store.container import ContainerReader, compute_json_digest, read_content_type

logger = logging.getLogger(__name__)


def run_job(job_path: str, overrides: ExecutionOptions) -> None:
    """Run a job file. The options that are set in `overrides` replace those under its key `where`."""
    job = load_job(job_path)
    step_settings = [(name, step.model_dump(by_alias=True, exclude_defaults=True)) for name, step in job.steps]
    record = RunRecord(job.record_path, job.path, step_settings)
    # The cluster must outlive the `except` block, where closing the record queries the workers' peak memory.
    with ExitStack() as stack:
        try:
            runner = stack.enter_context(open_cli_runner(_apply_overrides(job.execution_options, overrides)))
            record.record_resources(runner)
            for index, (step_name, step) in enumerate(job.steps):
                _run_step(f"{index + 1} of {len(job.steps)} ({step_name})", step, runner, record, index)
        except BaseException as error:
            with suppress(OSError, ResourceError):  # a full disk or an outage must not hide the original error
                record.close(error)
            raise
        record.close()
        logger.info("Wrote the run record to %s", job.record_path)


def _apply_overrides(options: ExecutionOptions, overrides: ExecutionOptions) -> ExecutionOptions:
    if overrides.workers is not None or overrides.scheduler is not None:  # either one replaces the file's cluster
        options = replace(options, workers=None, scheduler=None)
    return replace(options, **{name: value for name, value in asdict(overrides).items() if value is not None})


def _run_step(title: str, step: JobStep, runner: Runner, record: RunRecord, step_index: int) -> None:
    previous_result = record.get_step_result(step_index)
    try:
        # The inputs are signed before the step, so that the next attempt repeats it if one changes meanwhile.
        input_signatures = {path: _compute_signature(path) for path in step.get_inputs()}
        signatures = {"version": VERSION, "inputs": input_signatures, "outputs": _compute_output_signatures(step)}
        if previous_result.get("stamps") == signatures:
            logger.info("Step %s: already done", title)
            record.skip_step(step_index)
            if previous_result.get("metrics"):
                print_scores(previous_result["metrics"])
            return
        logger.info("Step %s", title)
        record.start_step(step_index)
        for output_path in step.get_outputs():
            make_directory(resolve_location(output_path).parent, parents=True)
        metrics = step.run(runner)
    except DaskforestError as error:
        raise type(error)(f"step {title}: {error}") from error
    signatures["outputs"] = _compute_output_signatures(step)
    record.finish_step(step_index, signatures, metrics)
    release_freed_memory()


def _compute_output_signatures(step: JobStep) -> dict[str, str | None]:
    """Return None for an output that is absent or damaged, so that the step runs again."""
    signatures: dict[str, str | None] = {}
    for path, output_type in step.get_outputs().items():
        try:
            if output_type == "file":
                signatures[path] = compute_json_digest(get_file_signature(resolve_location(path)))
            else:
                signatures[path] = _compute_signature(path)
        except (StoreError, DataError, FileNotFoundError):
            signatures[path] = None
    return signatures


def _compute_signature(path: str) -> str:
    """Return the signature of a store, of a model, or of the table files that `path` matches."""
    content_type = read_content_type(path)
    if content_type:
        reader = ContainerReader(path, "store" if content_type == "store" else "model")
        return compute_json_digest(reader.manifest)
    file_signatures = []
    for file_path, entry in find_files([path]).items():
        delta_version = entry.delta.version if entry.delta else ""
        file_signatures.append(get_file_signature(file_path) + delta_version)
    return compute_json_digest(file_signatures)
