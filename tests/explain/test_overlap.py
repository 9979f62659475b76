"""Row hashes, and the estimate of which fraction of a table is training data."""

import dask
import numpy as np
import pytest
import scipy.sparse

from daskforest import DecisionTreeRegressor, StoreError, ingest, load
from daskforest.engine.evaluate import evaluate_model
from daskforest.engine.overlap import TrainingOverlap
from tests.tables import create_forest, make_noisy_table

FULL_OVERLAP = TrainingOverlap(is_training_data=True, fraction=1)
NO_OVERLAP = TrainingOverlap(is_training_data=False, fraction=0)


def measure_overlap(model, X, y, weights=None):
    runner = model._create_runner()
    with model._open_source(X, y, weights, runner) as source:
        return evaluate_model(model.forest_, source, runner).overlap


@pytest.mark.parametrize("n_values", [2, 10, 100, 1000])
@pytest.mark.parametrize("is_skewed", [False, True])
def test_duplicates_in_discrete_data_are_not_overlap(n_values, is_skewed):
    rng = np.random.default_rng(n_values)
    X = rng.zipf(1.5, (40_000, 2)) % n_values if is_skewed else rng.integers(n_values, size=(40_000, 2))
    y = X.sum(axis=1) % 2
    model = create_forest("binary", n_estimators=1, max_depth=2).fit(X[:20_000], y[:20_000])
    assert measure_overlap(model, X[:20_000], y[:20_000]) == FULL_OVERLAP
    for n_rows in (20, 500, 20_000):
        assert measure_overlap(model, X[-n_rows:], y[-n_rows:]) == NO_OVERLAP


def test_overlap_is_estimated_on_a_table_larger_than_the_sample():
    X, y = make_noisy_table(150_000, 3)
    model = DecisionTreeRegressor(max_depth=2).fit(X[:100_000], y[:100_000])
    for start, expected_fraction in ((50_000, 0.5), (90_000, 1 / 6), (100_000, 0)):
        overlap = measure_overlap(model, X[start:], y[start:])
        assert overlap == (False, pytest.approx(expected_fraction, abs=0.02))


def test_rows_of_weight_zero_are_not_training_rows():
    X, y = make_noisy_table(2000)
    weights = np.arange(2000) % 2
    model = create_forest("regression").fit(X, y, weights)
    assert measure_overlap(model, X, y, weights) == FULL_OVERLAP
    assert measure_overlap(model, X, y, 1 - weights) == NO_OVERLAP


@pytest.mark.slow
def test_row_hashes_do_not_depend_on_format_or_cluster(tmp_path, client):
    X, y = make_noisy_table(3000)
    X[np.abs(X) < 1] = 0
    expected = create_forest("regression").fit(X, y).forest_.artifacts.row_hashes
    assert len(np.unique(expected)) == 2048

    sparse_model = create_forest("regression").fit(scipy.sparse.csr_array(X), y)
    np.testing.assert_array_equal(sparse_model.forest_.artifacts.row_hashes, expected)

    store = ingest(X, y, store=tmp_path / "store")
    with dask.config.set(scheduler=client):
        create_forest("regression").fit(store, save_to=tmp_path / "model")
    np.testing.assert_array_equal(load(tmp_path / "model").forest_.artifacts.row_hashes, expected)
    assert measure_overlap(create_forest("regression", max_bins=16).fit(store), X, y) == FULL_OVERLAP


def test_invalid_row_hashes_are_a_store_error(tmp_path):
    model = create_forest("regression").fit(*make_noisy_table(50))
    model.forest_.artifacts = model.forest_.artifacts._replace(row_hashes=np.ones(51, np.uint32))
    model.save(tmp_path / "model")
    with pytest.raises(StoreError, match="row hashes"):
        load(tmp_path / "model")
