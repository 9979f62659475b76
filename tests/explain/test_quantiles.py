"""Predicted quantiles: their coverage, shapes, reproducibility and errors."""

import pickle

import dask.array as da
import numpy as np
import pandas as pd
import pytest
import scipy.sparse

from daskforest import ForestSearch, ParameterError, StoreError, ingest, load
from daskforest.engine.checkpoint import CheckpointSchedule
from daskforest.engine.model_sink import CheckpointSink
from daskforest.model.artifacts import TrainingArtifacts
from tests.explain.streaming import create_streamed_copy
from tests.tables import create_forest, make_noisy_table


def make_heteroscedastic_table(n_rows, n_features, seed=0):
    """Return features in [0, 10], and a target whose noise grows with the first feature."""
    rng = np.random.default_rng(seed)
    X = rng.uniform(0, 10, (n_rows, n_features))
    noise = (0.1 + 0.3 * X[:, 0]) * rng.normal(size=n_rows)
    return X, X[:, 0] * np.sin(X[:, 0]) + noise


@pytest.mark.parametrize("n_features", [1, 4])
@pytest.mark.parametrize(
    "parameters",
    [{}, {"min_samples_leaf": 20}, {"max_depth": 4}, {"learner": "extra", "bootstrap": True}, {"learner": "rotation"}],
)
def test_intervals_have_nominal_coverage_at_low_and_high_noise(n_features, parameters):
    model = create_forest("regression", n_estimators=100, **parameters)
    model.fit(*make_heteroscedastic_table(6000, n_features))
    X, y = make_heteroscedastic_table(6000, n_features, seed=1)
    lower, median, upper = model.predict_quantiles(X).T
    is_covered = (lower <= y) & (y <= upper)
    assert 0.87 <= is_covered.mean() <= 0.93
    assert 0.47 <= (y < median).mean() <= 0.53

    has_low_noise = X[:, 0] < 3
    has_high_noise = X[:, 0] > 7
    widths = upper - lower
    assert is_covered[has_low_noise].mean() > 0.8
    assert is_covered[has_high_noise].mean() > 0.8
    assert widths[has_high_noise].mean() > 1.5 * widths[has_low_noise].mean()


def test_quantiles_follow_skew_and_weights_and_stay_in_range():
    rng = np.random.default_rng(0)
    X = rng.random((8000, 1))
    y = rng.exponential(size=8000)
    quantiles = [0, 0.1, 0.5, 0.9, 1]
    predictions = create_forest("regression", n_estimators=30, max_depth=2).fit(X, y).predict_quantiles(X, quantiles)
    np.testing.assert_allclose(np.median(predictions, axis=0)[1:-1], np.quantile(y, quantiles[1:-1]), atol=0.15)
    assert (np.diff(predictions) >= 0).all()
    assert y.min() <= predictions.min() < predictions.max() <= y.max()

    weights = np.where(y > 3, 0, np.exp(y))  # with these, the target is uniform on [0, 3]
    weighted_model = create_forest("regression", n_estimators=30, max_depth=2, max_samples=4000).fit(X, y, weights)
    predictions = weighted_model.predict_quantiles(X, quantiles)
    np.testing.assert_allclose(np.median(predictions, axis=0), 3 * np.array(quantiles), atol=0.25)


@pytest.mark.parametrize("change", ["row_order", "max_samples", "bootstrap"])
def test_warm_start_with_other_bootstrap_samples_ignores_the_earlier_trees(change):
    X, y = make_heteroscedastic_table(3000, 3)
    X_test, y_test = make_heteroscedastic_table(3000, 3, seed=1)
    model = create_forest("regression", n_estimators=40, warm_start=True, bootstrap=change != "bootstrap").fit(X, y)
    rows = np.arange(3000)[::-1] if change == "row_order" else np.arange(3000)
    for n_trees in (50, 60):
        model.set_params(n_estimators=n_trees, bootstrap=True, max_samples=0.3 if change == "max_samples" else None)
        lower, upper = model.fit(X[rows], y[rows]).predict_quantiles(X_test, [0.05, 0.95]).T
        assert np.mean((lower <= y_test) & (y_test <= upper)) > 0.85
    assert not model.permutation_importance(X, y).out_of_bag


def test_result_shapes():
    X, y = make_noisy_table(300)
    model = create_forest("regression").fit(X, y)
    assert model.predict_quantiles(X[:7], 0.5).shape == (7,)
    assert model.predict_quantiles(X[:7], [0.5]).shape == (7, 1)
    assert model.predict_quantiles(X[:7], (0.9, 0.1)).shape == (7, 2)
    assert model.predict_quantiles(X[:0]).shape == (0, 3)

    multioutput_model = create_forest("regression").fit(X, np.column_stack([y, 1e9 + y]))
    predictions = multioutput_model.predict_quantiles(X)
    np.testing.assert_allclose(predictions[:, 1] - 1e9, predictions[:, 0], atol=1e-5)
    np.testing.assert_array_equal(multioutput_model.predict_quantiles(da.from_array(X, 100)).compute(), predictions)


def test_quantiles_do_not_depend_on_how_the_model_was_trained_or_stored(tmp_path, monkeypatch, request):
    X, y = make_noisy_table(5000)
    model = create_forest("regression", n_estimators=4).fit(X, y)
    expected = model.predict_quantiles(X[:100])
    model.save(tmp_path / "model")
    warm_started_model = create_forest("regression", warm_start=True).fit(X, y).set_params(n_estimators=4).fit(X, y)
    equivalent_models = {
        "loaded": load(tmp_path / "model"),
        "unpickled": pickle.loads(pickle.dumps(model)),
        "sparse": create_forest("regression", n_estimators=4).fit(scipy.sparse.csr_array(X), y),
        "warm start": warm_started_model,
        "search": ForestSearch(model, {"max_features": [1.0]}, validation="oob").fit(X, y).best_estimator_,
    }
    request.getfixturevalue("force_level_passes")
    store = ingest(X, y, store=tmp_path / "store")
    equivalent_models["out of core"] = create_forest("regression", n_estimators=4).fit(store)
    equivalent_models["streamed"] = create_streamed_copy(model, tmp_path / "streamed", monkeypatch)
    for name, equivalent_model in equivalent_models.items():
        np.testing.assert_array_equal(equivalent_model.predict_quantiles(X[:100]), expected, err_msg=name)


def test_resumed_fit_has_the_residuals_of_all_trees(tmp_path, monkeypatch):
    X, y = make_noisy_table(500)
    model = create_forest("regression", n_estimators=6)
    expected = model.fit(X, y).predict_quantiles(X)
    add_tree = CheckpointSink.add_tree

    def interrupt_after_three_trees(sink, fragments):
        if len(sink) == 3:
            raise KeyboardInterrupt
        add_tree(sink, fragments)

    with monkeypatch.context() as patch:
        patch.setattr(CheckpointSchedule, "is_due", lambda _schedule: True)
        patch.setattr(CheckpointSink, "add_tree", interrupt_after_three_trees)
        with pytest.raises(KeyboardInterrupt):
            model.fit(X, y, save_to=tmp_path / "model")
    model.fit(X, y, save_to=tmp_path / "model")
    assert model.forest_.artifacts.history["resumed_trees"] == 3
    np.testing.assert_array_equal(model.predict_quantiles(X), expected)


@pytest.mark.parametrize("quantiles", [5, [], [0.5, np.nan], "0.5", [[0.5]], None])
def test_invalid_quantiles_are_rejected(quantiles):
    X, y = make_noisy_table(100)
    model = create_forest("regression").fit(X, y)
    with pytest.raises(ParameterError, match="numbers from 0 to 1"):
        model.predict_quantiles(X, quantiles)


def test_error_explains_why_a_model_has_no_residuals():
    X, y = make_noisy_table(100)
    with pytest.raises(ParameterError, match="bootstrap=True"):
        create_forest("regression", "extra").fit(X, y).predict_quantiles(X)
    with pytest.raises(ParameterError, match="too few high-weight rows"):
        create_forest("regression").fit(X, y, np.where(y > 2, 100, 1)).predict_quantiles(X)
    old_model = create_forest("regression").fit(X, y)
    old_model.forest_.artifacts = TrainingArtifacts()
    with pytest.raises(ParameterError, match="train it again"):
        old_model.predict_quantiles(X)


def test_invalid_residuals_are_a_store_error(tmp_path):
    model = create_forest("regression").fit(*make_noisy_table(100))
    residuals = model.forest_.artifacts.residuals
    model.forest_.artifacts = TrainingArtifacts(residuals._replace(row_indices=residuals.row_indices + 100))
    model.save(tmp_path / "model")
    with pytest.raises(StoreError, match="its residuals"):
        load(tmp_path / "model")


@pytest.mark.parametrize("is_categorical", [False, True])
def test_intervals_follow_a_feature_that_changes_only_the_noise(is_categorical, tmp_path):
    rng = np.random.default_rng(0)
    X = pd.DataFrame(rng.random((9000, 6)), columns=list("abcdef"))
    is_noisy = (X.c > 0.5).to_numpy()
    if is_categorical:
        X["c"] = np.where(is_noisy, "field", "laboratory")
    y = (10 * X.a + 5 * X.b + rng.normal(size=9000) * np.where(is_noisy, 2, 0.2)).to_numpy()
    model = create_forest("regression", n_estimators=50).fit(X[:6000], y[:6000], save_to=tmp_path / "model")
    bounds = model.predict_quantiles(X[6000:], [0.05, 0.95])
    is_covered = (bounds[:, 0] <= y[6000:]) & (y[6000:] <= bounds[:, 1])
    for row_mask in (is_noisy[6000:], ~is_noisy[6000:]):
        assert 0.86 <= is_covered[row_mask].mean() <= 0.95  # the intervals of low-noise rows are slightly too wide
    np.testing.assert_array_equal(load(tmp_path / "model").predict_quantiles(X[6000:], [0.05, 0.95]), bounds)


def test_constant_noise_gets_no_noise_model():
    rng = np.random.default_rng(0)
    X = rng.random((3000, 40))
    model = create_forest("regression", n_estimators=30).fit(X, X[:, 0] + rng.standard_t(2, 3000))
    assert model.forest_.artifacts.residuals.noise_features is None
