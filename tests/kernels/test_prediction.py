"""The traversal and vectorized prediction kernels, called through fitted models."""

import numpy as np
import pytest

from daskforest.model import tree_ensemble
from daskforest.model.encoder import BinEncoder
from daskforest.readers.selection import ColumnRequest
from daskforest.readers.source_factory import Inputs, open_source
from daskforest.runtime.runner import create_local_runner
from tests.reference import forest as reference
from tests.tables import TARGETS, create_booster, create_forest, list_trees, make_mixed_table


def bin_table(X, schema):
    with open_source(Inputs(X), ColumnRequest(schema=schema), create_local_runner(1, None)) as source:
        (batch,) = source.read((0, len(X)), len(X))
    return BinEncoder(schema).encode(batch)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("max_depth", [3, None])
@pytest.mark.parametrize("dropped_columns", [[], ["city", "colour"]], ids=["with categories", "numeric only"])
def test_traversal_matches_the_reference_implementation(target, max_depth, dropped_columns):
    X, targets = make_mixed_table()
    X = X.drop(columns=dropped_columns)
    ensemble = create_forest(target, max_depth=max_depth).fit(X, targets[target]).forest_
    metadata = ensemble.metadata
    X_test, _ = make_mixed_table(1100, seed=1)
    X_test.loc[::7, "city"] = "unknown city"
    X_test.loc[::5, "smooth"] = np.nan
    X_binned = bin_table(X_test, metadata.schema)

    tree_predictions = [reference.predict(tree, X_binned, len(metadata.classes)) for tree in list_trees(ensemble)]
    expected = np.mean(tree_predictions, axis=0)
    if target == "regression":
        expected = expected / 2.0**metadata.scale_bits + metadata.schema.target.centers[0]
    np.testing.assert_allclose(ensemble.predict_encoded(X_binned), expected, rtol=1e-12, atol=1e-12)
    for n_rows in (1, 7, 100):  # the number of flat top levels depends on the number of rows
        np.testing.assert_array_equal(
            ensemble.predict_encoded(X_binned[:n_rows]), ensemble.predict_encoded(X_binned)[:n_rows]
        )


@pytest.mark.parametrize(("target", "max_bins"), [("multiclass", 255), ("regression", 1000)])
def test_vectorized_prediction_matches_traversal(target, max_bins, monkeypatch):
    X, targets = make_mixed_table()
    booster = create_booster(target, max_iter=12, max_bins=max_bins, min_samples_leaf=2)
    ensemble = booster.fit(X, targets[target]).forest_
    schema = ensemble.metadata.schema
    X_binned = np.random.default_rng(0).integers(schema.n_bins, size=(2500, schema.n_features)).astype(schema.bin_dtype)
    # Batches of 100 rows are too small for vectorized prediction.
    expected = np.vstack([ensemble.predict_encoded(batch) for batch in np.split(X_binned, 25)])
    monkeypatch.delattr(tree_ensemble, "accumulate_leaf_values")  # traversal now raises
    np.testing.assert_array_equal(ensemble.predict_encoded(X_binned), expected)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_small_batch_has_the_same_predictions_as_a_large_one(dtype):
    X, targets = make_mixed_table()
    X_numeric = X.select_dtypes("number").to_numpy(dtype)
    model = create_forest("multiclass").fit(X_numeric, targets["multiclass"])
    for method in (model.predict, model.predict_proba, model.apply):
        np.testing.assert_array_equal(method(X_numeric[:9]), method(X_numeric)[:9])
