"""Out-of-bag scores, pruning, multiple targets and access to the trees of a forest."""

import numpy as np
import pandas as pd
import pytest
from sklearn import metrics

from daskforest import (
    DecisionTreeClassifier,
    DecisionTreeRegressor,
    ExtraTreesRegressor,
    RandomForestClassifier,
    RandomForestRegressor,
    ingest,
    load,
)
from daskforest.engine.context import TreeContext
from daskforest.store.blocks import InMemoryTable
from tests.estimators.integer_table import X_INTEGER, Y_MULTI_TARGET
from tests.reference.forest import draw_poisson_count
from tests.tables import TARGETS, assert_same_trees, create_forest, list_trees, make_mixed_table

X, Y = make_mixed_table()


def compute_out_of_bag_mask(model, store):
    """Return bool[n_trees, n_rows], which is True if the tree's bootstrap sample does not contain the row."""
    metadata = model.forest_.metadata
    context = TreeContext(store.schema, store.n_rows, metadata.params, metadata.seed)
    keys = [context.derive_tree_seeds(index, store).bootstrap_key for index in range(len(model))]
    return np.array([[draw_poisson_count(key, row, 1) == 0 for row in range(store.n_rows)] for key in keys])


@pytest.mark.parametrize("target", TARGETS)
def test_out_of_bag_predictions_average_the_trees_that_did_not_sample_the_row(target, tmp_path, monkeypatch):
    monkeypatch.setattr(InMemoryTable, "block_rows", 400)
    model = create_forest(target, n_estimators=6, oob_score=True).fit(X, Y[target])
    store = ingest(X, Y[target], store=tmp_path)
    if target == "regression":
        tree_outputs = np.array([tree.predict(X)[:, None] for tree in model.estimators_])
        actual = model.oob_prediction_
        metric = metrics.r2_score
    else:
        tree_outputs = np.array([tree.predict_proba(X) for tree in model.estimators_])
        actual = model.oob_decision_function_
        metric = metrics.accuracy_score
    is_out_of_bag = compute_out_of_bag_mask(model, store)
    is_scored = is_out_of_bag.any(axis=0)
    output_sums = (tree_outputs * is_out_of_bag[:, :, None]).sum(axis=0)
    expected = (output_sums[is_scored] / is_out_of_bag.sum(axis=0)[is_scored, None]).squeeze()
    np.testing.assert_allclose(actual[is_scored], expected, atol=1e-12)
    assert np.isnan(actual[~is_scored]).all()

    model_with_metric = create_forest(target, n_estimators=6, oob_score=metric).fit(X, Y[target])
    model_from_store = create_forest(target, n_estimators=6, oob_score=True).fit(store)
    assert model.oob_score_ == pytest.approx(model_with_metric.oob_score_)
    assert model.oob_score_ == pytest.approx(model_from_store.oob_score_)


@pytest.mark.parametrize("target", ["binary", "regression"])
def test_refitting_without_oob_score_removes_the_out_of_bag_attributes(target):
    model = create_forest(target, oob_score=True).fit(X, Y[target])
    model.set_params(oob_score=False).fit(X, Y[target])
    assert not any(hasattr(model, name) for name in ("oob_score_", "oob_prediction_", "oob_decision_function_"))


def test_a_rare_class_in_every_bootstrap_sample_does_not_inflate_the_score(caplog):
    model = RandomForestClassifier(
        30, class_weight="balanced", oob_score=metrics.balanced_accuracy_score, random_state=0
    )
    assert model.fit(X_INTEGER, np.arange(len(X_INTEGER)) < 20).oob_score_ < 0.55
    assert "20 row(s) were drawn by every tree" in caplog.text


@pytest.mark.slow
def test_the_out_of_bag_score_works_out_of_core():
    features = np.random.default_rng(0).normal(size=(400_000, 12)).astype(np.float32)
    y = features[:, 0] + features[:, 1] > 0
    out_of_core_model, in_memory_model = (
        create_forest("binary", max_depth=6, oob_score=True, n_jobs=2, memory_limit=memory_limit).fit(features, y)
        for memory_limit in ("20MB", None)
    )
    assert out_of_core_model.oob_score_ == in_memory_model.oob_score_ > 0.8
    assert not hasattr(out_of_core_model, "oob_decision_function_")


@pytest.mark.parametrize("target", TARGETS)
def test_pruning_gives_the_same_arrays_as_a_depth_limit(target):
    stumps, pruned_trees = (
        create_forest(target, max_features=None, **limits).fit(X[["city"]], Y[target])
        for limits in ({"max_depth": 1}, {"max_leaf_nodes": 2, "ccp_alpha": 1e-9})
    )
    assert_same_trees(stumps, pruned_trees)
    model = create_forest(target, max_leaf_nodes=30).fit(X, Y[target])
    assert all(map(model.forest_.metadata.is_valid_tree, list_trees(model)))
    assert [tree.get_n_leaves() for tree in model.estimators_] == [30] * 3
    assert model.score(X, Y[target]) > 0.5


def test_the_forest_is_the_mean_of_its_trees():
    model = create_forest("multiclass", max_depth=5).fit(X, Y["multiclass"])
    tree_probabilities = [tree.predict_proba(X) for tree in model.estimators_]
    np.testing.assert_allclose(np.mean(tree_probabilities, axis=0), model.predict_proba(X))
    for tree, leaf_indices in zip(model, model.apply(X).T, strict=True):
        assert isinstance(tree, DecisionTreeClassifier)
        np.testing.assert_allclose(tree.tree_.value[leaf_indices, 0], tree.predict_proba(X))


def test_multiple_targets_are_fitted_saved_and_loaded(tmp_path):
    model = RandomForestRegressor(5, random_state=0, oob_score=True).fit(X_INTEGER, pd.DataFrame(Y_MULTI_TARGET))
    model.save(tmp_path)
    np.testing.assert_array_equal(load(tmp_path).predict(X_INTEGER), model.predict(X_INTEGER))
    assert (model.n_outputs_, model.oob_prediction_.shape) == (3, (4000, 3))
    tree = DecisionTreeRegressor().fit(X_INTEGER, Y_MULTI_TARGET)
    np.testing.assert_allclose(tree.predict(X_INTEGER), Y_MULTI_TARGET, atol=1e-9)


@pytest.mark.parametrize("n_rows", [40, 400], ids=["sorted_rows", "histograms"])
def test_random_thresholds_are_uniform_over_the_bins_of_the_node(n_rows):
    column = np.arange(n_rows)[:, None] % 5
    model = ExtraTreesRegressor(400, max_depth=1, random_state=0).fit(column, column[:, 0])
    thresholds, counts = np.unique([tree.tree_.threshold[0] for tree in model.estimators_], return_counts=True)
    assert thresholds.tolist() == [0.5, 1.5, 2.5, 3.5]
    assert counts.min() > 70


@pytest.mark.slow
def test_high_cardinality_columns_are_learned_and_identifiers_do_not_reduce_accuracy():
    rng = np.random.default_rng(0)
    n_rows = 90_000
    n_training_rows = 75_000
    frame = pd.DataFrame({f"size_{size}": rng.integers(size, size=n_rows) for size in (1, 42, 300, 50_000)})
    x = rng.normal(size=n_rows)
    signal = x + rng.normal(size=42)[frame.size_42] + rng.normal(size=300)[frame.size_300]
    y = signal + rng.normal(scale=0.5, size=n_rows) > 0
    frame = frame.assign(id=range(n_rows)).map("level {}".format).assign(x=x)

    def fit_and_score(columns):
        model = RandomForestClassifier(20, random_state=0).fit(frame[columns][:n_training_rows], y[:n_training_rows])
        return model, model.score(frame[n_training_rows:], y[n_training_rows:])

    model, score_with_noise_columns = fit_and_score(frame.columns)
    _, score_without_noise_columns = fit_and_score(["size_42", "size_300", "x"])
    pooled_names = [model.feature_names_in_[column] for column in model.forest_.metadata.schema.pooled_columns]
    assert pooled_names == ["size_50000", "id"]
    assert score_with_noise_columns > score_without_noise_columns - 0.01 > 0.86
