"""Parsing and validating job files."""

from pathlib import Path

import pytest

from daskforest.cli.options import ExecutionOptions, InputFormatOptions, LearnerOptions, TableOptions
from daskforest.cli.training_config import parse_training_config
from daskforest.jobs.loader import load_job
from daskforest.jobs.yaml_document import MAX_BYTES

TRAIN_JOB = "steps:\n  - train:\n      data: t.csv\n      target: y\n      model: out/m\n"
INGEST_JOB = "steps:\n  - ingest: {data: t.csv, target: y, store: s}\n"
EXPONENTIAL_ALIASES = "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 30}]\n" for n in range(8))


def build_train_job(*lines):
    """Return TRAIN_JOB with more lines in its step."""
    return TRAIN_JOB + "".join(f"      {line}\n" for line in lines)


def build_predict_job(output, data="t.csv", model="out/m"):
    """Return TRAIN_JOB followed by a predict step."""
    return f"{TRAIN_JOB}  - predict: {{model: {model}, data: '{data}', output: '{output}'}}\n"


INVALID_JOBS = [
    (build_train_job("tress: 3"), "line 6: steps.train.tress: unknown key; did you mean trees?"),
    (TRAIN_JOB.replace("model:", "modle:"), "line 5: steps.train.modle: unknown key; did you mean model?"),
    (TRAIN_JOB.replace("train:", "trian:"), "line 2: steps.trian: unknown step; did you mean train?"),
    (TRAIN_JOB + "were: {}", "line 6: were: unknown key; did you mean where?"),
    (build_train_job("settings: [max_bins=8]"), "steps.train.settings: unknown key"),
    (build_train_job("trees: 3", "trees: 4"), "line 7: steps.train.trees: this key is given twice"),
    (build_train_job("trees: many"), "line 6: steps.train.trees: expected an integer"),
    (build_train_job("trees: 2.5"), "expected an integer"),
    (build_train_job("trees: true"), "expected an integer"),
    (build_train_job("oob: perhaps"), "steps.train.oob: expected true or false"),
    (build_train_job("drop:", "  - a", "  - {b: c}"), "line 8: steps.train.drop: expected text"),
    (build_train_job("drop: null"), "steps.train.drop: no value is given"),
    (build_train_job("set: max_bins=8"), "steps.train.set: expected a mapping"),
    (build_train_job("trees: 0"), "line 2: steps.train: --trees must be a positive integer"),
    (build_train_job("learner: bush"), "must be forest or"),
    (build_train_job("set: {min_sample_leaf: 5}"), "did you mean min_samples_leaf?"),
    (build_train_job("set: {max_features: 1.5}"), "max_features must be"),
    (build_train_job("oob: true", "learner: extra"), "requires bootstrap sampling, but bootstrap is False"),
    (build_train_job("decimal: ;"), "decimal must be"),
    (TRAIN_JOB + "where: {memory: 2}", "line 6: where: memory must be a size"),
    (TRAIN_JOB + "where: {threads: 0}", "threads must be"),
    (TRAIN_JOB + "where: {workers: 2, scheduler: 'tcp://127.0.0.1:1'}", "not both"),
    (TRAIN_JOB + "  - evaluate: {data: t.csv}", "line 6: steps.evaluate.model: this key is required"),
    (TRAIN_JOB + "  - evaluate:\n    data: t.csv", "line 6: steps: a step has one key"),
    (TRAIN_JOB + "  - evaluate", "line 6: steps: expected a mapping"),
    (build_predict_job("p.csv", data="absent.csv"), "line 6: steps.predict: no such file"),
    (build_predict_job("p.csv", model="m"), "no earlier step saves one"),
    (build_predict_job("t.csv"), "would change the input"),
    (build_predict_job("p.csv", data="*.csv"), "would change the input"),
    (build_predict_job("out/m/p.csv"), "overlaps the output of an earlier step"),
    (build_predict_job("r.csv") + "record: r.csv", "would overwrite the job file or its run record"),
    (TRAIN_JOB + "record: out/m/run.json", "would overwrite the job file or its run record"),
    (INGEST_JOB + "  - train: {data: s, model: m, drop: x}", "line 3: steps.train: a store is already read"),
    (INGEST_JOB + "  - train: {data: t.csv, model: m}", "line 3: steps.train: name the column to predict"),
    (INGEST_JOB + "  - ingest: {data: s, store: again}", "is a daskforest store, but this step reads tables"),
    (build_predict_job("-"), "steps.predict.output: a path must be"),
    (build_predict_job("memory://me:secret@bucket/p.csv"), "must hold no password"),
    (TRAIN_JOB.replace("out/m", "notes.txt"), "is not a daskforest model"),
    (TRAIN_JOB + "record: notes.txt", "is not a daskforest run record"),
    ("", "steps: this key is required"),
    ("steps: []", "the list is empty"),
    ("- train", "expected a mapping"),
    (TRAIN_JOB + "\ttrees: 3", "line 6: not valid YAML"),
    (TRAIN_JOB + "---\n" + TRAIN_JOB, "expected a single document"),
    (build_train_job("weight: !!python/name:os.getcwd ''"), "is not allowed"),
    (build_train_job("weight: caf\xe9").encode("cp1252"), "not UTF-8 text"),
    (EXPONENTIAL_ALIASES, "aliases expand the file"),
    ("steps: &loop [*loop]", "nested more than 10 deep"),
    ("steps: " + "[" * 2000, "nested more than 10 deep"),
    (TRAIN_JOB + "#" * MAX_BYTES, "at most 262,144 bytes"),
]


@pytest.fixture(autouse=True)
def job_directory(tmp_path):
    (tmp_path / "t.csv").write_text("x,y\n1,0\n2,1\n")
    (tmp_path / "notes.txt").write_text("unrelated")
    return tmp_path


def load_job_text(job_directory, text, encoding="utf-8"):
    (job_directory / "job.yaml").write_text(text, encoding)
    return load_job(str(job_directory / "job.yaml"))


@pytest.mark.parametrize(
    ("text", "expected_message"), INVALID_JOBS, ids=[expected_message for _, expected_message in INVALID_JOBS]
)
def test_invalid_job_is_rejected_in_one_line_before_any_step(text, expected_message, run, job_directory):
    Path("job.yaml").write_bytes(text if isinstance(text, bytes) else text.encode())
    status, output, log = run("run", "job.yaml")
    assert (status, output, log.count("\n")) == (1, "", 1)
    assert expected_message in log
    assert "secret" not in log
    assert sorted(path.name for path in job_directory.iterdir()) == ["job.yaml", "notes.txt", "t.csv"]
    assert Path("notes.txt").read_text() == "unrelated"


@pytest.mark.parametrize("name", ["no", "On", "007", "1.10", "1e3", "0x1F", "1_000", "12:30", "2024-01-01", "="])
def test_column_names_are_not_converted_to_yaml_types(name, job_directory):
    [(_, step)] = load_job_text(
        job_directory, build_train_job(f"weight: {name}", f"drop: {name}", f"na: [{name}, null, ~]")
    ).steps
    assert (step.weight, step.drop, step.na) == (name, [name], [name, "null", "~"])


def test_values_have_the_same_types_as_on_the_command_line(job_directory):
    settings = (
        "{max_features: 1.0, min_samples_leaf: 1, ccp_alpha: 1e-3, max_samples: null, class_weight: {no: 2, 07: 1}}"
    )
    [(_, step)] = load_job_text(job_directory, build_train_job("trees: 010", f"set: {settings}")).steps
    config = parse_training_config(step.extract_options(TableOptions), step.extract_options(LearnerOptions))
    assert config.learner == "forest"
    assert {name: repr(value) for name, value in config.values.items()} == {
        "n_estimators": "10",
        "max_features": "1.0",
        "min_samples_leaf": "1",
        "ccp_alpha": "0.001",
        "max_samples": "None",
        "class_weight": "{'no': 2.0, '07': 1.0}",
    }


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_paths_are_relative_to_the_job_file(encoding, job_directory):
    job = load_job_text(
        job_directory, (build_train_job("weight: größe") + "where: {work_dir: work}").replace("\n", "\r\n"), encoding
    )
    [(_, step)] = job.steps
    assert (step.data, step.model, step.weight) == (
        [str(job_directory / "t.csv")],
        str(job_directory / "out/m"),
        "größe",
    )
    assert job.execution_options == ExecutionOptions(work_dir=str(job_directory / "work"))
    assert job.record_path == job_directory / "job.run.json"


def test_brackets_in_the_directory_name_are_not_a_glob(job_directory):
    subdirectory = job_directory / "runs [old]"
    subdirectory.mkdir()
    (job_directory / "t.csv").rename(subdirectory / "t.csv")
    [(_, step)] = load_job_text(subdirectory, TRAIN_JOB.replace("t.csv", "'*.csv'")).steps
    assert step.data == [f"{job_directory}/runs [[]old]/*.csv"]


def test_steps_can_share_keys(job_directory):
    base_job = "steps:\n  - train: &base {data: t.csv, target: y, model: a, delimiter: ';', trees: 3}\n"
    _, (_, step) = load_job_text(job_directory, base_job + "  - train: {model: b, <<: *base, trees: 5}").steps
    assert (step.model, step.trees) == (str(job_directory / "b"), 5)
    assert step.extract_options(InputFormatOptions) == InputFormatOptions(delimiter=";")
