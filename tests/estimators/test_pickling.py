"""A pickle holds the versioned model format: it is portable, reproducible and free of internal names."""

import copy
import inspect
import io
import json
import pickle
import pkgutil
import sys

import joblib
import numpy as np
import pytest
from sklearn.base import clone
from sklearn.linear_model import Ridge
from sklearn.tree import DecisionTreeRegressor

import daskforest
from daskforest import ForestSearch, LocalExpertsRegressor, RandomForestClassifier, StoreError, load
from daskforest.api.models import open_model
from tests.tables import make_mixed_table

X, TARGETS = make_mixed_table(300)
PARAMETERS_BY_CLASS = {
    "RandomForestClassifier": {"n_estimators": 4, "class_weight": {"yes": 2}},
    "RandomForestRegressor": {"n_estimators": 12},
    "ExtraTreesClassifier": {"n_estimators": 4},
    "ExtraTreesRegressor": {"n_estimators": 4},
    "DecisionTreeClassifier": {},
    "DecisionTreeRegressor": {},
    "RandomRotationClassifier": {"n_estimators": 4},
    "RandomRotationRegressor": {"n_estimators": 4},
    "GradientBoostingClassifier": {"max_iter": 4, "early_stopping": True},
    "GradientBoostingRegressor": {"max_iter": 4},
    "EvolvedTreeClassifier": {"population_size": 16, "n_generations": 10},
    "LocalExpertsClassifier": {"region_rows": 100},
    "LocalExpertsRegressor": {"region_rows": 100, "experts": ["linear", "tree"], "gate": "stack"},
}


def fit_estimator(class_name="RandomForestClassifier", **parameters):
    estimator = getattr(daskforest, class_name)(random_state=0, **PARAMETERS_BY_CLASS[class_name] | parameters)
    return estimator.fit(X, TARGETS["binary" if class_name.endswith("Classifier") else "regression"])


def restore_estimator(estimator):
    return pickle.loads(pickle.dumps(estimator))


def list_global_names(content):
    names = set()

    def resolve_name(name):
        names.add(name.replace(":", "."))
        return pkgutil.resolve_name(name)

    class RecordingUnpickler(pickle.Unpickler):
        def find_class(self, module, name):
            if (module, name) == ("pkgutil", "resolve_name"):
                return resolve_name
            names.add(f"{module}.{name}")
            return super().find_class(module, name)

    RecordingUnpickler(io.BytesIO(content)).load()
    return {name for name in names if not name.startswith(("numpy.", "builtins.", "copyreg."))}


def edit_serialized_model(estimator, edit):
    """Restore an estimator from its pickled state, after `edit` has changed the serialized model in it."""
    state = estimator.__getstate__()
    (serialized_model,) = state["_serialized_models"].values()
    edit(serialized_model)
    restored = object.__new__(type(estimator))
    restored.__setstate__(state)
    return restored


@pytest.mark.parametrize("class_name", PARAMETERS_BY_CLASS)
def test_pickle_is_reproducible_and_names_only_the_public_class(class_name, tmp_path):
    estimator = fit_estimator(class_name)
    content = pickle.dumps(estimator)
    restored = pickle.loads(content)
    assert list_global_names(content) == {f"daskforest.{class_name}"}
    assert restored.get_params() == estimator.get_params()
    assert restored.forest_.fingerprint() == estimator.forest_.fingerprint()
    np.testing.assert_array_equal(restored.predict(X), estimator.predict(X), strict=True)
    estimator.save(tmp_path / "model")
    for equal_estimator in (estimator, restored, fit_estimator(class_name), load(tmp_path / "model")):
        assert pickle.dumps(equal_estimator) == content


def test_pickle_does_not_depend_on_the_thread_count():
    estimators = [fit_estimator(n_jobs=n_jobs).set_params(n_jobs=None) for n_jobs in (1, 2)]
    assert pickle.dumps(estimators[0]) == pickle.dumps(estimators[1])


def test_pickled_history_has_no_timing_or_memory():
    estimator = fit_estimator("GradientBoostingClassifier")
    restored = restore_estimator(estimator)
    assert restored.forest_.artifacts.history.keys() == {"version", "search", "losses"}
    assert "phases" in estimator.forest_.artifacts.history
    np.testing.assert_array_equal(restored.validation_score_, estimator.validation_score_)


def test_search_pickles_with_its_results_and_renders_a_report(tmp_path):
    search = ForestSearch(RandomForestClassifier(20, random_state=0), {"max_depth": [1, 3]}).fit(X, TARGETS["binary"])
    content = pickle.dumps(search)
    restored = pickle.loads(content)
    assert list_global_names(content) == {"daskforest.ForestSearch", "daskforest.RandomForestClassifier"}
    assert pickle.dumps(clone(search).fit(X, TARGETS["binary"])) == content
    assert restored.best_params_ == search.best_params_
    np.testing.assert_array_equal(restored.predict_proba(X), search.predict_proba(X))
    restored.best_estimator_.report(path=tmp_path / "report.html")
    assert 'id="search"' in (tmp_path / "report.html").read_text("utf-8")


def test_restored_forest_keeps_out_of_bag_results_and_warm_starts():
    estimator = fit_estimator("RandomForestRegressor", oob_score=True, warm_start=True)
    restored = restore_estimator(estimator)
    np.testing.assert_array_equal(restored.oob_prediction_, estimator.oob_prediction_)
    for forest in (estimator, restored):
        forest.set_params(n_estimators=16).fit(X, TARGETS["regression"])
    np.testing.assert_array_equal(restored.predict_quantiles(X), estimator.predict_quantiles(X))


def test_one_tree_of_a_forest_pickles():
    tree = fit_estimator().estimators_[2]
    np.testing.assert_array_equal(restore_estimator(tree).predict_proba(X), tree.predict_proba(X))


def test_unfitted_estimator_pickles_with_its_parameters():
    estimator = RandomForestClassifier(7, random_state=np.random.RandomState(1))
    restored = restore_estimator(estimator)
    assert (restored.n_estimators, restored.random_state.rand()) == (7, estimator.random_state.rand())
    assert not hasattr(restored, "forest_")


def test_parameter_that_a_pickle_lacks_takes_its_default():
    estimator = RandomForestClassifier()
    del estimator.max_features
    assert restore_estimator(estimator).max_features == "sqrt"


@pytest.mark.parametrize("class_name", [*PARAMETERS_BY_CLASS, "ForestSearch", "LearnerClassifier"])
def test_source_of_an_estimator_class_is_available(class_name):
    assert f"class {class_name}(" in inspect.getsource(getattr(daskforest, class_name))


@pytest.mark.parametrize("protocol", range(pickle.HIGHEST_PROTOCOL + 1))
def test_no_protocol_names_an_internal_module(protocol):
    content = pickle.dumps(RandomForestClassifier(7), protocol)
    assert b"daskforest." not in content
    assert pickle.loads(content).n_estimators == 7


class CustomForest(RandomForestClassifier):
    pass


def test_subclass_pickles_under_its_own_module():
    assert list_global_names(pickle.dumps(CustomForest())) == {f"{__name__}.CustomForest"}


def test_stored_model_pickles_whole_and_copies_by_reference(tmp_path):
    estimator = fit_estimator()
    content = pickle.dumps(estimator)
    estimator.save(tmp_path / "model")
    estimator.forest_ = open_model(tmp_path / "model")
    assert pickle.dumps(estimator) == content
    assert copy.copy(estimator).forest_ is copy.deepcopy(estimator).forest_ is estimator.forest_


def test_deep_copy_is_independent_and_keeps_the_whole_history():
    estimator = fit_estimator()
    estimator_copy = copy.deepcopy(estimator)
    assert estimator_copy.class_weight is not estimator.class_weight
    assert estimator_copy.forest_.artifacts.history == estimator.forest_.artifacts.history


def test_joblib_file_loads_as_a_read_only_memory_map(tmp_path):
    estimator = fit_estimator()
    joblib.dump(estimator, tmp_path / "model.joblib")
    restored = joblib.load(tmp_path / "model.joblib", mmap_mode="r")
    assert restored.forest_.trees.leaves.flags.writeable
    np.testing.assert_array_equal(restored.predict_proba(X), estimator.predict_proba(X))


@pytest.mark.parametrize("expert", [Ridge(), DecisionTreeRegressor(max_depth=2)], ids=["ridge", "tree"])
def test_third_party_experts_pickle_without_skops(expert, monkeypatch):
    monkeypatch.setitem(sys.modules, "skops", None)
    monkeypatch.setitem(sys.modules, "skops.io", None)
    estimator = LocalExpertsRegressor(expert, region_rows=100, random_state=0).fit(X, TARGETS["regression"])
    np.testing.assert_array_equal(restore_estimator(estimator).predict(X), estimator.predict(X))


@pytest.mark.parametrize("class_name", ["RandomForestRegressor", "LocalExpertsRegressor"])
def test_big_endian_arrays_load(class_name):
    def convert_to_big_endian(serialized_model):
        arrays = serialized_model["arrays"]
        arrays.update({name: array.astype(array.dtype.newbyteorder(">")) for name, array in arrays.items()})

    estimator = fit_estimator(class_name)
    restored = edit_serialized_model(estimator, convert_to_big_endian)
    np.testing.assert_array_equal(restored.predict(X), estimator.predict(X))
    assert pickle.dumps(restored) == pickle.dumps(estimator)


def set_later_format_version(serialized_model):
    serialized_model["manifest"] = json.dumps(json.loads(serialized_model["manifest"]) | {"format_version": 99})


@pytest.mark.parametrize(
    ("edit", "expected_message"),
    [
        (set_later_format_version, "the pickle has format version 99"),
        (lambda model: model["arrays"].pop("leaves"), "the pickle is damaged: array 'leaves' is missing"),
        (lambda model: model["arrays"]["splits"].fill(999), "the pickle is damaged"),
    ],
)
def test_invalid_model_raises_store_error(edit, expected_message):
    with pytest.raises(StoreError, match=expected_message):
        edit_serialized_model(fit_estimator(), edit)
