"""`LearnerClassifier` and `LearnerRegressor`, with a learner that has neither trees nor an estimator class."""

import pickle
from dataclasses import dataclass

import dask.dataframe as dd
import numpy as np
import pytest
from sklearn.base import clone

from daskforest import (
    ForestSearch,
    LearnerClassifier,
    LearnerRegressor,
    LocalExpertsRegressor,
    ParameterError,
    RandomForestClassifier,
    RandomForestRegressor,
    load,
)
from daskforest.api import registry
from daskforest.core.params import LearnerParams
from daskforest.engine.learner import Learner, Trainer
from daskforest.engine.plan import Plan
from daskforest.model.artifacts import EMPTY_ARTIFACTS
from daskforest.model.base import Model
from daskforest.model.codec import decode_metadata
from daskforest.model.metadata import ModelMetadata
from daskforest.model.storage import write_metadata
from daskforest.store.blocks import read_all_blocks
from daskforest.store.manifest import ManifestSection
from tests.tables import assert_same_trees, make_mixed_table

X, Y = make_mixed_table(300)


@dataclass(frozen=True)
class ConstantParams(LearnerParams):
    offset: float = 0.0  # is added to the mean target

    def to_manifest(self):
        return {"kind": "constant", "task": self.task, "offset": self.offset, "positive_class": self.positive_class}


class ConstantModel(Model):
    def __init__(self, metadata, outputs):
        self.metadata = metadata
        self.outputs = outputs

    def predict_encoded(self, rows):
        return np.tile(self.outputs, (rows.shape[0], 1))

    def fingerprint(self):
        return self.outputs.tobytes().hex()

    def __sizeof__(self):
        return self.outputs.nbytes


class ConstantPlan(Plan):
    def describe_strategy(self):
        return "in memory"


class ConstantTrainer(Trainer):
    def __init__(self, context):
        self.context = context

    def train(self, sink):
        context = self.context
        table = context.table
        target = read_all_blocks(table).target
        if context.params.is_regression:
            outputs = target.mean(axis=0) + context.params.offset
        else:
            outputs = np.bincount(target) / len(target)
        metadata = ModelMetadata(table.schema, context.params, context.seed, table.n_rows, binning=context.binning)
        sink.put_model(ConstantModel(metadata, outputs))


class ConstantLearner(Learner):
    """Predicts the class frequencies or the mean target for every row."""

    name = "constant"
    title = "Constant model"
    plural_name = "constant models"
    params_type = ConstantParams

    def create_plan(self, data, params, binning, runner, keeps_model_in_memory):
        return ConstantPlan(in_memory=True, storage_location="memory", memory_bytes=2**20)

    def create_trainer(self, context, plan):
        return ConstantTrainer(context)

    def write_model(self, staged_write, model):
        write_metadata(staged_write, model.metadata, EMPTY_ARTIFACTS)
        staged_write.write_array("outputs", model.outputs)

    def read_model(self, reader, resources, trusted):
        manifest = ManifestSection(reader.manifest)
        values = {name: manifest.get_value(name) for name in ("offset", "positive_class")}
        params = self.create_params(manifest.get_value("task", str), values)
        return ConstantModel(decode_metadata(manifest, reader.read_schema(), params), reader.read_array("outputs"))


@pytest.fixture(autouse=True)
def register_constant_learner(monkeypatch):
    monkeypatch.setattr(registry, "_learners", dict(registry._learners))  # so that the registration ends with the test
    registry.register_learner(ConstantLearner())


def test_a_regressor_predicts_and_scores():
    y = Y["regression"]
    model = LearnerRegressor("constant", {"offset": 2.0}).fit(X, y)
    lazy_frame = dd.from_pandas(X, npartitions=2)
    np.testing.assert_allclose(model.predict(X), np.full(len(X), y.mean() + 2))
    np.testing.assert_array_equal(model.predict(lazy_frame).compute(), model.predict(X))
    assert model.score(X, y) == pytest.approx(-4 / y.var())
    assert model.score(lazy_frame, y) == pytest.approx(-4 / y.var())


def test_a_classifier_predicts_and_scores():
    labels, counts = np.unique(Y["binary"], return_counts=True)
    model = LearnerClassifier("constant").fit(X, Y["binary"])
    assert model.classes_.tolist() == labels.tolist()
    np.testing.assert_allclose(model.predict_proba(X[:1]), [counts / len(X)])
    assert model.score(X, Y["binary"]) == pytest.approx(counts.max() / len(X))


@pytest.mark.parametrize(
    ("estimator", "target"),
    [
        (LearnerRegressor("constant", {"offset": 2.0}, max_bins=16, random_state=3), "regression"),
        (LearnerClassifier("constant", {"offset": 0.0}, positive_class="yes", random_state=3), "binary"),
    ],
    ids=["regressor", "classifier"],
)
def test_saving_pickling_and_cloning_preserve_the_parameters_and_the_model(estimator, target, tmp_path):
    model = clone(estimator).fit(X, Y[target], save_to=tmp_path / "from_fit")
    model.save(tmp_path / "from_save")
    loaded_models = [load(tmp_path / "from_fit"), load(tmp_path / "from_save")]
    refitted_model = clone(loaded_models[0]).fit(X, Y[target])
    for copy in (*loaded_models, refitted_model, pickle.loads(pickle.dumps(model))):
        assert type(copy) is type(estimator)
        assert copy.get_params() == estimator.get_params()
        assert copy.forest_.fingerprint() == model.forest_.fingerprint()
        np.testing.assert_array_equal(copy.predict(X), model.predict(X))


def test_features_outside_the_capabilities_raise(tmp_path):
    model = LearnerRegressor("constant").fit(X, Y["regression"])
    for method, arguments in [
        (model.shap_values, [X]),
        (model.permutation_importance, [X, Y["regression"]]),
        (model.partial_dependence, [X, "smooth"]),
        (model.report, [tmp_path / "report.html"]),
        (model.export, [tmp_path / "model.onnx"]),
    ]:
        with pytest.raises(ParameterError, match="constant models do not support"):
            method(*arguments)
    for name in ("feature_importances_", "expected_value_"):
        with pytest.raises(AttributeError, match=f"constant models do not support {name}"):
            getattr(model, name)
    with pytest.raises(ParameterError, match="constant models"):
        ForestSearch(model).fit(X, Y["regression"])
    assert "Trained on" not in model._repr_html_()


@pytest.mark.parametrize(
    ("learner", "learner_params", "message"),
    [
        ("unknown", None, "learner must be .*constant"),
        (["constant"], None, "learner must be"),
        ("constant", {"depth": 1}, "no parameter depth"),
        ("constant", ["offset"], "learner_params must be"),
        ("constant", {1: 2}, "learner_params must be"),
    ],
)
def test_invalid_parameters_raise(learner, learner_params, message):
    with pytest.raises(ParameterError, match=message):
        LearnerRegressor(learner, learner_params).fit(X, Y["regression"])


def test_a_builtin_learner_gives_the_model_of_its_estimator_class(tmp_path):
    model = LearnerClassifier("forest", {"n_estimators": 3}, random_state=0).fit(X, Y["binary"], save_to=tmp_path / "m")
    expected = RandomForestClassifier(3, random_state=0).fit(X, Y["binary"])
    assert_same_trees(model, expected)
    np.testing.assert_array_equal(model.feature_importances_, expected.feature_importances_)
    assert type(load(tmp_path / "m")) is RandomForestClassifier


def test_a_search_reads_and_updates_learner_params():
    grid = {"max_depth": [1, 4], "max_bins": [16]}
    estimator = LearnerRegressor("forest", {"n_estimators": 3}, random_state=0)
    best_estimator = ForestSearch(estimator, grid).fit(X, Y["regression"]).best_estimator_
    expected = ForestSearch(RandomForestRegressor(3, random_state=0), grid).fit(X, Y["regression"]).best_estimator_
    assert_same_trees(best_estimator, expected)
    assert best_estimator.learner_params == {"n_estimators": 3, "max_depth": expected.max_depth}
    assert best_estimator.max_bins == 16
    assert estimator.learner_params == {"n_estimators": 3}


def test_an_expert_is_equivalent_to_the_dict_of_its_parameters():
    actual, expected = (
        LocalExpertsRegressor(expert, random_state=0).fit(X, Y["regression"]).forest_.fingerprint()
        for expert in (LearnerRegressor("tree", {"max_depth": 2}), {"learner": "tree", "max_depth": 2})
    )
    assert actual == expected
    with pytest.raises(ParameterError, match="experts must be"):
        LocalExpertsRegressor(LearnerRegressor("constant")).fit(X, Y["regression"])
