"""Loading a job file, and rejecting an invalid job before any step runs."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import PurePosixPath
from typing import NamedTuple

from daskforest.api.registry import get_learner
from daskforest.cli.options import ExecutionOptions
from daskforest.core.errors import DaskforestError, ParameterError
from daskforest.core.filesystem import path_exists
from daskforest.core.paths import Location, resolve_location
from daskforest.jobs.schema import ExecutionSection, RootSection, parse_section, suggest_key
from daskforest.jobs.steps import STEP_TYPES, IngestStep, JobStep, OutputType, SavedModelStep, TrainStep
from daskforest.jobs.yaml_document import KeyPath, YamlDocument
from daskforest.readers.files import find_files
from daskforest.store.container import check_replaceable, read_content_type


class JobSpec(NamedTuple):
    """A validated job. All its paths are absolute."""

    path: Location
    record_path: Location
    execution_options: ExecutionOptions
    steps: list[tuple[str, JobStep]]  # each with the name of its type, which is a key of `STEP_TYPES`


def load_job(job_path: str) -> JobSpec:
    """Read and validate a job file. Raise ParameterError, with a line number, for the first error in it."""
    # Symbolic links are resolved in the directory, so that the steps' paths do not depend on how the job was named.
    # The file's own link is not, because a Kubernetes ConfigMap links it to a directory whose name changes.
    unresolved_path = resolve_location(job_path, follow_symlinks=False)
    path = resolve_location(unresolved_path.parent) / unresolved_path.name
    if not path_exists(path):
        raise ParameterError(f"no such job file: {job_path}")
    document = YamlDocument(path)
    root = parse_section(RootSection, document.content, document, ())
    execution = parse_section(ExecutionSection, root.where, document, ("where",))
    with _locate_errors(document, ("where",)):
        execution.check_options()
    named_steps = [_parse_step(entry, document, ("steps", index)) for index, entry in enumerate(root.steps)]
    steps = [step for _, step in named_steps]
    _enable_raw_values(steps)

    record_path = resolve_location(root.record or path.with_suffix(".run.json"))
    job = JobSpec(path, record_path, execution.extract_options(ExecutionOptions), named_steps)
    learners_by_model = {step.model: get_learner(step.learner) for step in steps if isinstance(step, TrainStep)}
    for index, (step_name, step) in enumerate(named_steps):
        with _locate_errors(document, ("steps", index, step_name)):
            _check_outputs(job, step, steps[:index])
            _check_inputs(step, steps[:index])
            if isinstance(step, SavedModelStep) and step.model in learners_by_model:
                learner = learners_by_model[step.model]
                learner.require_capability(step.is_supported_by(learner.capabilities), f"the {step_name} step")
    return job


@contextmanager
def _locate_errors(document: YamlDocument, key_path: KeyPath) -> Iterator[None]:
    """Prefix any DaskforestError with the file, line and keys of `key_path`."""
    try:
        yield
    except DaskforestError as error:
        raise document.create_error(key_path, str(error)) from error


def _parse_step(entry: dict[str, object], document: YamlDocument, key_path: KeyPath) -> tuple[str, JobStep]:
    if len(entry) != 1:
        message = f"a step has one key ({', '.join(STEP_TYPES)}), with its settings indented beneath"
        raise document.create_error(key_path, message)
    [(step_name, values)] = entry.items()
    step_key_path = (*key_path, step_name)
    if step_name not in STEP_TYPES:
        raise document.create_error(step_key_path, f"unknown step; {suggest_key(step_name, STEP_TYPES)}")
    step = parse_section(STEP_TYPES[step_name], values or {}, document, step_key_path)
    with _locate_errors(document, step_key_path):
        step.check_options()
    return step_name, step


def _enable_raw_values(steps: list[JobStep]) -> None:
    """Set `keep_raw` on each ingest step whose store is read by a learner that needs raw values."""
    raw_paths = {path for step in steps if isinstance(step, TrainStep) and step.needs_raw_values for path in step.data}
    for step in steps:
        if isinstance(step, IngestStep) and step.store in raw_paths:
            step.keep_raw = True


def _check_outputs(job: JobSpec, step: JobStep, earlier_steps: list[JobStep]) -> None:
    """Raise if `step` would change a path that it or an earlier step uses, or replace something of another type."""
    earlier_outputs = _collect_outputs(earlier_steps)
    input_paths = [path for reading_step in (*earlier_steps, step) for path in reading_step.get_inputs()]
    for output_path, output_type in step.get_outputs().items():
        if any(_contains_path(output_path, str(path)) for path in (job.path, job.record_path)):
            raise ParameterError(f"writing {output_path} would overwrite the job file or its run record")
        if any(_contains_path(path, output_path) or _contains_path(output_path, path) for path in earlier_outputs):
            raise ParameterError(f"{output_path} overlaps the output of an earlier step")
        for input_path in input_paths:
            if _contains_path(input_path, output_path):
                raise ParameterError(f"writing {output_path} would change the input {input_path}")
        if output_type == "file":
            if resolve_location(output_path).is_dir():
                raise ParameterError(f"{output_path} is a directory")
        elif path_exists(resolve_location(output_path)):
            check_replaceable(output_path, output_type)


def _check_inputs(step: JobStep, earlier_steps: list[JobStep]) -> None:
    """Raise unless each input of `step` has a suitable type, and exists or is written by an earlier step."""
    earlier_outputs = _collect_outputs(earlier_steps)
    for input_path in step.get_inputs():
        output_types = [
            output_type for path, output_type in earlier_outputs.items() if _contains_path(input_path, path)
        ]
        content_type = output_types[0] if output_types else read_content_type(input_path)
        step.check_input(input_path, content_type or "file")
        if not content_type:
            find_files([input_path])  # raises if there is no such file


def _collect_outputs(steps: list[JobStep]) -> dict[str, OutputType]:
    return {path: output_type for step in steps for path, output_type in step.get_outputs().items()}


def _contains_path(container: str, path: str) -> bool:
    """Return whether `container`, which is a file, a directory or a glob, matches `path` or one of its ancestors."""
    pattern = PurePosixPath(str(resolve_location(container)))
    resolved_path = PurePosixPath(str(resolve_location(path)))
    return any(
        candidate == pattern or candidate.match(str(pattern)) for candidate in (resolved_path, *resolved_path.parents)
    )
