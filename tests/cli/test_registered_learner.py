"""The commands and job steps on a third-party learner whose model has no trees, and which has no capabilities."""

import hashlib
import json
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from daskforest.api import registry
from daskforest.core.params import LearnerParams
from daskforest.engine.learner import Learner, Trainer
from daskforest.engine.plan import Plan
from daskforest.model.base import Model
from daskforest.model.codec import decode_metadata
from daskforest.model.metadata import ModelMetadata
from daskforest.model.storage import write_metadata
from daskforest.store.manifest import ManifestSection

TABLE_OPTIONS = "t.csv --target y --learner constant --task regression --set value=2.5"


@dataclass(frozen=True)
class ConstantParams(LearnerParams):
    value: float = 0.0

    def to_manifest(self):
        return {"kind": "constant", "value": self.value}


class ConstantPlan(Plan):
    def describe_strategy(self):
        return "no training is needed"


class ConstantModel(Model):
    def __init__(self, metadata):
        self.metadata = metadata

    def predict_encoded(self, rows):
        return np.full((rows.shape[0], 1), self.metadata.params.value)

    def fingerprint(self):
        return hashlib.sha256(repr(self.metadata.params.value).encode()).hexdigest()

    def __sizeof__(self):
        return 8


class ConstantTrainer(Trainer):
    def __init__(self, context):
        self.context = context

    def train(self, sink):
        context = self.context
        metadata = ModelMetadata(context.table.schema, context.params, context.seed, context.table.n_rows)
        sink.put_model(ConstantModel(metadata))


class ConstantLearner(Learner):
    """A regressor that predicts its parameter `value` for every row."""

    name = "constant"
    title = "Constant model"
    plural_name = "constant models"
    params_type = ConstantParams

    def create_plan(self, data, params, binning, runner, keeps_model_in_memory):
        return ConstantPlan(in_memory=True, storage_location="memory", block_rows=data.n_rows, memory_bytes=0)

    def create_trainer(self, context, plan):
        return ConstantTrainer(context)

    def write_model(self, staged_write, model):
        write_metadata(staged_write, model.metadata, model.artifacts)

    def read_model(self, reader, resources, trusted):
        params = self.create_params("regression", {"value": reader.manifest["value"]})
        return ConstantModel(decode_metadata(ManifestSection(reader.manifest), reader.read_schema(), params))


@pytest.fixture(autouse=True)
def constant_model(run, monkeypatch):
    """Register the learner for one test, and train the model m."""
    monkeypatch.setattr(registry, "_learners", dict(registry._learners))
    registry.register_learner(ConstantLearner())
    pd.DataFrame({"x": [1, 2, 3, 4], "y": [1.5, 3.5, 1.5, 3.5]}).to_csv("t.csv", index=False)
    status, _, log = run("train", *TABLE_OPTIONS.split(), "--model", "m")
    assert status == 0, log


def test_plan_info_predict_and_evaluate(run):
    assert "no training is needed" in run("plan", *TABLE_OPTIONS.split())[1]
    assert json.loads(run("plan", *TABLE_OPTIONS.split(), "--json")[1])["in_memory"]
    assert "value=2.5" in run("info", "m")[1]
    info = json.loads(run("info", "m", "--json")[1])
    assert (info["learner"], info["parameters"]["value"], info["rows"]) == ("constant", 2.5, 4)
    assert run("predict", "m", "t.csv", "--output", "-")[:2] == (0, '"prediction"\n' + "2.5\n" * 4)
    assert json.loads(run("evaluate", "m", "t.csv", "--json")[1])["rmse"] == 1


def test_job_trains_evaluates_and_predicts(run):
    Path("job.yaml").write_text("""
        steps:
          - ingest: {data: t.csv, target: y, store: out/store}
          - train: {data: out/store, model: out/m, learner: constant, set: {value: 1.5}}
          - evaluate: {model: out/m, data: t.csv}
          - predict: {model: out/m, data: t.csv, output: out/p.csv}
        """)
    status, _, log = run("run", "job.yaml")
    assert status == 0, log
    assert json.loads(Path("job.run.json").read_text())["steps"][2]["result"]["metrics"]["mae"] == 1
    assert pd.read_csv("out/p.csv").prediction.tolist() == [1.5] * 4
    assert run("run", "job.yaml")[2].count("already done") == 4


@pytest.mark.parametrize(
    ("command", "expected_message"),
    [
        ("explain m t.csv --output out.csv", "constant models do not support explanations"),
        ("report m t.csv --output out.html", "constant models do not support reports"),
        ("export m --output out.onnx", "constant models do not support exports"),
        ("predict m t.csv --quantiles 0.5 --output out.csv", "constant models do not support quantiles"),
        (f"tune {TABLE_OPTIONS} --model out", "constant models"),
        (f"train {TABLE_OPTIONS} --model out --oob", "bootstrap sampling, which --learner constant does not use"),
    ],
)
def test_missing_capability_is_a_one_line_error(run, command, expected_message):
    status, output, log = run(*command.split())
    assert (status, output, log.count("\n")) == (1, "", 1)
    assert expected_message in log
    assert not list(Path().glob("out*"))


@pytest.mark.parametrize(
    ("step_name", "keys"),
    [("explain", "data: t.csv, output: out.csv"), ("report", "output: out.html"), ("export", "output: out.onnx")],
)
def test_job_with_an_unsupported_step_is_rejected_before_training(run, step_name, keys):
    Path("job.yaml").write_text(f"""
        steps:
          - train: {{data: t.csv, target: y, model: out, learner: constant}}
          - {step_name}: {{model: out, {keys}}}
        """)
    status, _, log = run("run", "job.yaml")
    assert (status, log.count("\n")) == (1, 1)
    assert f"constant models do not support the {step_name} step" in log
    assert not list(Path().glob("out*"))
