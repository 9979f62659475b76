"""A complete learner, defined only in this file, that works through every interface after one registration.

docs/contributing.md uses it as the example of adding a learner. It predicts the class frequencies in the bin of one
feature, and its model has no trees.
"""

import hashlib
import json
import pickle
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from daskforest import LearnerClassifier, ParameterError, StoreError, load
from daskforest.api import registry
from daskforest.core.params import LearnerParams, is_integer_value, validate_parameter
from daskforest.engine.checkpoint import CheckpointSchedule
from daskforest.engine.learner import Learner, Trainer
from daskforest.engine.plan import Plan
from daskforest.model.artifacts import EMPTY_ARTIFACTS
from daskforest.model.base import Model
from daskforest.model.codec import decode_metadata
from daskforest.model.metadata import ModelMetadata
from daskforest.model.storage import write_metadata
from daskforest.store.blocks import count_blocks
from daskforest.store.manifest import ManifestSection

BLOCK_ROWS = 100


@dataclass(frozen=True)
class LookupParams(LearnerParams):
    feature: int = 0

    def __post_init__(self):
        validate_parameter("feature", self.feature, is_integer_value(self.feature, 0), "a feature index")

    def to_manifest(self):
        return {"kind": "lookup", "task": self.task, "feature": self.feature}


class LookupModel(Model):
    def __init__(self, metadata, counts):
        self.metadata = metadata
        self.counts = counts  # int64[n_bins, n_classes]

    def predict_encoded(self, rows):
        smoothed_counts = self.counts[rows[:, self.metadata.params.feature]] + 1
        return smoothed_counts / smoothed_counts.sum(axis=1, keepdims=True)

    def fingerprint(self):
        return hashlib.sha256(self.counts.tobytes()).hexdigest()

    def __sizeof__(self):
        return self.counts.nbytes


class LookupPlan(Plan):
    def describe_strategy(self):
        return "one pass over the blocks"


class LookupTrainer(Trainer):
    def __init__(self, context):
        self.context = context
        schema = context.table.schema
        self.counts = np.zeros((schema.max_n_bins, len(schema.target.classes)), np.int64)
        self.next_block = 0

    def train(self, sink):
        context = self.context
        while self.next_block < count_blocks(context.table):
            self.count_block(context.table.read_block(self.next_block))
            self.next_block += 1
            sink.save_checkpoint_if_due()
        table = context.table
        metadata = ModelMetadata(table.schema, context.params, context.seed, table.n_rows, binning=context.binning)
        sink.put_model(LookupModel(metadata, self.counts))

    def count_block(self, block):
        np.add.at(self.counts, (block.X_binned[:, self.context.params.feature], block.target), 1)

    def get_state(self):
        return {"counts": self.counts.copy(), "next_block": np.array(self.next_block)}

    def restore_state(self, state):
        self.counts, self.next_block = state["counts"].copy(), int(state["next_block"])


class LookupLearner(Learner):
    name = "lookup"
    title = "Lookup table"
    plural_name = "lookup tables"
    params_type = LookupParams

    def create_plan(self, data, params, binning, runner, keeps_model_in_memory):
        return LookupPlan(in_memory=False, storage_location="store", block_rows=BLOCK_ROWS, memory_bytes=2**20)

    def create_trainer(self, context, plan):
        return LookupTrainer(context)

    def write_model(self, staged_write, model):
        write_metadata(staged_write, model.metadata, EMPTY_ARTIFACTS)
        staged_write.write_array("counts", model.counts)

    def read_model(self, reader, resources, trusted):
        with reader.translate_read_errors("its manifest"):
            manifest = ManifestSection(reader.manifest)
            params = self.create_params(manifest.get_value("task", str), {"feature": manifest.get_value("feature")})
            metadata = decode_metadata(manifest, reader.read_schema(), params)
        return LookupModel(metadata, reader.read_array("counts"))


X = pd.DataFrame({"noise": np.arange(1000) % 7, "signal": np.arange(1000) % 10})
y = np.where(X.signal < 4, "low", "high")
TRAIN_COMMAND = ["train", "table.csv", "--target", "y", "--model", "model", "--learner", "lookup", "--set", "feature=1"]


@pytest.fixture(autouse=True)
def register_lookup_learner(monkeypatch):
    monkeypatch.setattr(registry, "_learners", dict(registry._learners))  # so that the registration ends with the test
    registry.register_learner(LookupLearner())


@pytest.fixture
def counted_blocks(monkeypatch):
    """Interrupt the first run at its seventh block. The list has an entry for every block that was counted."""
    counted_blocks = []
    count_block = LookupTrainer.count_block

    def count_or_interrupt(trainer, block):
        counted_blocks.append(trainer.next_block)
        if len(counted_blocks) == 7:
            raise KeyboardInterrupt
        count_block(trainer, block)

    monkeypatch.setattr(LookupTrainer, "count_block", count_or_interrupt)
    monkeypatch.setattr(CheckpointSchedule, "is_due", lambda _: True)
    return counted_blocks


def create_estimator():
    return LearnerClassifier("lookup", learner_params={"feature": 1})


def test_it_fits_saves_loads_and_pickles_in_python(tmp_path):
    model = create_estimator().fit(X, y)
    model.save(tmp_path / "model")
    for copy in (model, load(tmp_path / "model"), pickle.loads(pickle.dumps(model))):
        np.testing.assert_array_equal(copy.predict(X), y)
        assert copy.forest_.fingerprint() == model.forest_.fingerprint()


def test_it_resumes_in_python(counted_blocks, tmp_path):
    with pytest.raises(KeyboardInterrupt):
        create_estimator().fit(X, y, save_to=tmp_path / "model")
    model = create_estimator().fit(X, y, save_to=tmp_path / "model")
    assert counted_blocks == [0, 1, 2, 3, 4, 5, 6, 6, 7, 8, 9]
    assert model.forest_.counts.sum() == len(X)


def test_it_works_in_every_general_command(run):
    X.assign(y=y).to_csv("table.csv", index=False)
    assert "one pass" in run("plan", "table.csv", "--target", "y", "--learner", "lookup")[1]
    assert run(*TRAIN_COMMAND)[0] == 0
    assert json.loads(run("info", "model", "--json")[1])["parameters"]["feature"] == 1
    assert json.loads(run("evaluate", "model", "table.csv", "--json")[1])["accuracy"] == 1
    assert run("predict", "model", "table.csv", "--output", "predictions.csv")[0] == 0
    np.testing.assert_array_equal(pd.read_csv("predictions.csv").prediction, y)


def test_it_resumes_on_the_command_line(counted_blocks, run):
    X.assign(y=y).to_csv("table.csv", index=False)
    assert run(*TRAIN_COMMAND)[0] != 0
    assert not Path("model").exists()
    assert run(*TRAIN_COMMAND)[0] == 0
    assert counted_blocks == [0, 1, 2, 3, 4, 5, 6, 6, 7, 8, 9]
    assert load("model").forest_.counts.sum() == len(X)


@pytest.mark.parametrize(
    "command",
    [
        ["explain", "model", "table.csv"],
        ["export", "model", "--output", "model.onnx"],
        ["tune", "table.csv", "--target", "y", "--learner", "lookup"],
        [*TRAIN_COMMAND, "--oob"],
    ],
    ids=["explain", "export", "tune", "oob"],
)
def test_features_outside_its_capabilities_are_rejected_in_one_line(command, run):
    X.assign(y=y).to_csv("table.csv", index=False)
    run(*TRAIN_COMMAND)
    status, _, stderr = run(*command)
    assert status != 0
    assert len(stderr.splitlines()) == 1
    assert "lookup" in stderr


def test_its_model_is_rejected_where_it_is_not_registered(tmp_path):
    create_estimator().fit(X, y).save(tmp_path / "model")
    del registry._learners["lookup"]
    with pytest.raises(StoreError, match="'lookup', which is not registered"):
        load(tmp_path / "model")


def test_a_name_cannot_be_registered_twice():
    with pytest.raises(ParameterError, match="already registered"):
        registry.register_learner(LookupLearner())
