"""An ensemble that is read from its store in fragments gives exactly the results of one in memory."""

import copy
import gc
import os
import pickle

import dask.array as da
import dask.dataframe as dd
import numpy as np
import pytest
import scipy.sparse

from daskforest import StoreError, load
from daskforest.model import storage, stored_ensemble
from daskforest.model.stored_ensemble import StoredTreeEnsemble
from daskforest.store import arrays
from tests.tables import TARGETS, assert_same_trees, create_forest, make_mixed_table, make_noisy_table

X, Y = make_mixed_table()
Y["several"] = np.column_stack([Y["regression"], Y["multiclass"]])


@pytest.fixture
def open_stored(tmp_path, monkeypatch):
    """Return a function that saves a model and reopens it, with fragments of a few nodes and small chunks."""
    monkeypatch.setattr(storage, "MAX_LOADED_BUDGET_FRACTION", 0)
    monkeypatch.setattr(stored_ensemble, "MAX_FRAGMENT_BYTES", 700)
    monkeypatch.setattr(arrays, "CHUNK_BYTES", 2000)

    def save_and_open(model):
        model.save(tmp_path / "model")
        stored_model = load(tmp_path / "model")
        assert isinstance(stored_model.forest_, StoredTreeEnsemble)
        return stored_model

    return save_and_open


@pytest.mark.parametrize("target", [*TARGETS, "several"])
@pytest.mark.parametrize("parameters", [{}, {"min_samples_leaf": 5}, {"min_samples_split": 2000}], ids=str)
def test_predictions_and_attributes_equal_those_in_memory(target, parameters, open_stored):
    model = create_forest("regression" if target == "several" else target, **parameters).fit(X, Y[target])
    stored_model = open_stored(model)
    X_new, _ = make_mixed_table(seed=1)
    methods = ["predict", "apply"]
    if hasattr(model, "predict_proba"):
        methods.append("predict_proba")
    for method in methods:
        np.testing.assert_array_equal(getattr(stored_model, method)(X_new), getattr(model, method)(X_new))
        np.testing.assert_array_equal(getattr(stored_model, method)(X_new[:1]), getattr(model, method)(X_new[:1]))
    np.testing.assert_allclose(stored_model.feature_importances_, model.feature_importances_, atol=1e-12)
    np.testing.assert_array_equal(stored_model.estimators_[1].predict(X_new), model.estimators_[1].predict(X_new))
    assert stored_model.estimators_[2].get_depth() == model.estimators_[2].get_depth()
    assert stored_model.forest_.max_depth == model.forest_.max_depth
    assert stored_model.forest_.fingerprint() == model.forest_.fingerprint()


@pytest.mark.slow
def test_sparse_rows_and_dask_collections_are_predicted(open_stored, client):
    X_sparse = scipy.sparse.csr_array(np.nan_to_num(X.select_dtypes("number").to_numpy()))
    model = create_forest("regression", n_estimators=40).fit(X_sparse, Y["regression"])
    np.testing.assert_array_equal(open_stored(model).predict(X_sparse), model.predict(X_sparse))
    model.fit(X, Y["regression"])
    with client.as_current():
        lazy_predictions = open_stored(model).predict(dd.from_pandas(X, npartitions=3))
    np.testing.assert_array_equal(lazy_predictions.compute(scheduler=client), model.predict(X))


@pytest.mark.parametrize("target", TARGETS)
def test_save_and_warm_start_can_overwrite_the_open_store(target, open_stored, tmp_path):
    model = create_forest(target, min_samples_leaf=3).fit(X, Y[target])
    stored_model = open_stored(model)
    for name in ("other", "model"):
        stored_model.save(tmp_path / name)
        assert_same_trees(model, load(tmp_path / name))
    stored_model.set_params(warm_start=True, n_estimators=5).fit(X, Y[target], save_to=tmp_path / "model")
    assert_same_trees(stored_model, model.set_params(n_estimators=5).fit(X, Y[target]))


def test_a_pickle_contains_the_trees_and_a_replaced_store_raises(open_stored, tmp_path):
    model = create_forest("binary").fit(X, Y["binary"])
    stored_model = open_stored(model)
    pickled = pickle.dumps(stored_model)
    create_forest("binary", random_state=1).fit(X, Y["binary"]).save(tmp_path / "model")
    assert_same_trees(model, pickle.loads(pickled))
    with pytest.raises(StoreError, match="was replaced while it was in use"):
        stored_model.predict(X)


def test_damage_is_detected_by_load_and_by_predict(open_stored, tmp_path):
    stored_model = open_stored(create_forest("binary").fit(X, Y["binary"]))
    next(tmp_path.glob("model/g-*/leaves/c/3/0")).unlink()
    for read in (lambda: stored_model.predict(X), lambda: load(tmp_path / "model")):
        with pytest.raises(StoreError, match="chunk 3 of 'leaves'"):
            read()


@pytest.mark.slow
def test_a_temporary_store_is_removed_with_the_last_model_that_reads_it(tmp_path):
    X_noisy, y = make_noisy_table(30_000)
    parameters = {"n_estimators": 60, "max_features": 1, "oob_score": True}
    model = create_forest("regression", memory_limit="40MB", work_dir=tmp_path, **parameters).fit(X_noisy, y)
    assert isinstance(model.forest_, StoredTreeEnsemble)
    expected = create_forest("regression", **parameters).fit(X_noisy, y)
    model_copy = copy.deepcopy(model)
    assert model.oob_score_ == pytest.approx(expected.oob_score_)
    del model
    gc.collect()
    assert_same_trees(expected, model_copy)
    del model_copy
    gc.collect()
    assert list(tmp_path.iterdir()) == []


@pytest.mark.slow
@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_temporary_store_survives_a_forked_child_and_lasts_for_a_lazy_prediction(client, tmp_path):
    X_noisy, y = make_noisy_table(30_000)
    model = create_forest("regression", n_estimators=60, max_features=1, memory_limit="40MB", work_dir=tmp_path)
    model.fit(X_noisy, y)
    child_pid = os.fork()
    if child_pid == 0:
        del model
        gc.collect()
        os._exit(0)
    os.waitpid(child_pid, 0)
    expected = model.predict(X_noisy[:100])
    with client.as_current():
        lazy_predictions = model.predict(da.from_array(X_noisy[:100], (50, -1)))
    del model
    gc.collect()
    np.testing.assert_array_equal(lazy_predictions.compute(scheduler=client), expected)


@pytest.mark.parametrize(
    ("array_name", "index", "value", "expected_message"),
    [
        ("splits", "feature", 999, r"array 'splits' has feature 999; expected 0 to \d+"),
        ("splits", "n_left", 10**6, r"array 'splits' has an n_left that exceeds its subtree; expected a tree of \d+"),
        ("splits", "rule", 2**31 + 2, r"array 'splits' refers to \d+ words of array 'category_sets'; expected at most"),
        ("leaves", (0, 0), -5, "array 'leaves' has weight -5; expected at least 1"),
        ("leaves", (0, 1), 99, "array 'leaves' or 'mixtures' has an invalid entry; expected class or target indices"),
    ],
)
def test_a_damage_message_names_the_array_and_the_expected_value(array_name, index, value, expected_message, tmp_path):
    model = create_forest("binary").fit(X, Y["binary"])
    getattr(model.forest_.trees, array_name)[index] = value
    model.save(tmp_path / "model")
    with pytest.raises(StoreError, match=expected_message):
        load(tmp_path / "model")
