"""Permutation importance and partial dependence, compared with predictions on each modified table."""

import dask
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from sklearn import inspection, metrics

from daskforest import DataError, DecisionTreeRegressor, ParameterError, ResourceError
from daskforest.explain import context, importance
from daskforest.kernels.common.hashing import derive_key
from tests.explain.streaming import create_streamed_copy
from tests.reference.explanations import predict_outputs
from tests.tables import TARGETS, create_forest, make_mixed_table, make_noisy_table

SCORERS = {  # higher is better
    "accuracy": lambda model, X, y, weights: metrics.accuracy_score(y, model.predict(X), sample_weight=weights),
    "log_loss": lambda model, X, y, weights: -metrics.log_loss(y, model.predict_proba(X), sample_weight=weights),
    "r2": lambda model, X, y, weights: metrics.r2_score(y, model.predict(X), sample_weight=weights),
    "rmse": lambda model, X, y, weights: -metrics.root_mean_squared_error(y, model.predict(X), sample_weight=weights),
}


def permute_column(X, column_name, repeat_index):
    """Return a copy of `X` with the permutation that `permutation_importance` applies for random_state=0."""
    permutation = importance._draw_permutation(len(X), derive_key(0, repeat_index))
    return X.assign(**{column_name: X[column_name].to_numpy()[permutation]})


def make_table_with_target(target, n_rows, seed):
    X, targets = make_mixed_table(n_rows, seed)
    if target == "multioutput":
        return X, np.column_stack([targets["regression"], X.smooth + 1e6])
    return X, targets[target]


@pytest.mark.parametrize("learner", ["forest", "rotation"])
@pytest.mark.parametrize(
    ("target", "scoring"),
    [("binary", "accuracy"), ("multiclass", "log_loss"), ("regression", "r2"), ("multioutput", "rmse")],
)
def test_importance_is_the_score_decrease_on_the_permuted_table(learner, target, scoring):
    min_samples_leaf = 31 if scoring == "log_loss" else 1  # avoids probabilities of 0, which are clipped differently
    task = "regression" if target == "multioutput" else target
    model = create_forest(task, learner, min_samples_leaf=min_samples_leaf)
    model.fit(*make_table_with_target(target, 1500, seed=0))
    X, y = make_table_with_target(target, 700, seed=1)
    weights = 0.5 + np.arange(700) % 3
    result = model.permutation_importance(X, y, weights, scoring=scoring, n_repeats=2)

    compute_score = SCORERS[scoring]
    baseline_score = compute_score(model, X, y, weights)
    permuted_scores = [[compute_score(model, permute_column(X, name, i), y, weights) for i in range(2)] for name in X]
    np.testing.assert_allclose(result.importances, baseline_score - np.array(permuted_scores), atol=1e-9)
    assert result.score == pytest.approx(abs(baseline_score))
    assert result.out_of_bag is False
    assert list(result.feature_names) == list(X)


@pytest.mark.parametrize("parameters", [{}, {"class_weight": "balanced"}, {"max_samples": 30}, {"learner": "rotation"}])
def test_training_table_is_scored_out_of_bag(parameters):
    X, y = make_table_with_target("binary", 500, seed=0)
    model = create_forest("binary", n_estimators=30, oob_score=True, **parameters).fit(X, y)
    result = model.permutation_importance(X, y, columns=["SMOOTH", 6])
    assert result.out_of_bag
    assert result.score == pytest.approx(model.oob_score_)
    assert result.importances_mean[0] > 0.05
    assert not result.importances[1].any()
    assert model.permutation_importance(X, y, oob=False).score == model.score(X, y)


def test_modified_table_is_not_recognized_as_the_training_table(caplog):
    X, y = make_noisy_table(400)
    weights = np.arange(400) % 3
    model = create_forest("regression", n_estimators=20).fit(X, y, weights)
    assert model.permutation_importance(X, y, weights, oob=True).out_of_bag
    modified_tables = [(X[::-1], y[::-1], weights), (X, y), (X, y, weights[::-1]), (X[1:], y[1:], weights[1:])]
    for table in modified_tables:
        with pytest.raises(DataError, match="400 training rows in their order"):
            model.permutation_importance(*table, oob=True)
    assert not model.permutation_importance(X, y).out_of_bag
    assert "treated as held out" in caplog.text


def test_training_table_without_bootstrap_gives_a_warning(caplog):
    X, y = make_noisy_table(400)
    assert not DecisionTreeRegressor().fit(X, y).permutation_importance(X, y).out_of_bag
    assert "every tree was trained on all of it" in caplog.text


def test_high_weight_rows_that_are_never_out_of_bag_are_an_error():
    X, y = make_noisy_table(2000)
    labels = y > 3
    model = create_forest("binary", n_estimators=20, class_weight="balanced").fit(X, labels)
    with pytest.raises(DataError, match="high-weight rows are in almost every bootstrap sample"):
        model.permutation_importance(X, labels)
    assert model.set_params(max_samples=0.03).fit(X, labels).permutation_importance(X, labels).out_of_bag


def test_importance_when_few_rows_have_weight():
    X, y = make_noisy_table(100_000, 2)
    model = create_forest("regression", max_depth=6).fit(X, y)
    has_weight = np.arange(100_000) % 2000 == 7
    result = model.permutation_importance(X[1:], y[1:], has_weight[1:], n_repeats=50)
    expected = model.permutation_importance(X[has_weight], y[has_weight], n_repeats=50)
    np.testing.assert_allclose(result.importances_mean, expected.importances_mean, rtol=0.3)


@pytest.mark.parametrize("scale", [2.0**700, 2.0**-700])
def test_importance_does_not_depend_on_the_scale_of_the_target(scale):
    X, y = make_noisy_table(500, 2)
    expected = create_forest("regression").fit(X, y).permutation_importance(X, y)
    result = create_forest("regression").fit(X, y * scale).permutation_importance(X, y * scale)
    np.testing.assert_allclose(result.importances, expected.importances)


@pytest.mark.parametrize("ids", [np.arange(3000), [f"id {row % 1000}" for row in range(3000)]])
def test_uninformative_id_column_has_no_importance(ids):
    X, y = make_noisy_table(3000, 3)
    X = pd.DataFrame(X, columns=["a", "b", "c"]).assign(id=ids)
    model = create_forest("regression", n_estimators=40).fit(X[:2000], y[:2000])
    for rows in (slice(2000), slice(2000, None)):
        importances = model.permutation_importance(X[rows], y[rows]).importances_mean
        assert abs(importances[3]) < 0.01
        assert importances[:2].min() > 0.4


class TestSortedTableLargerThanTheSample:
    """Replacement values must come from the whole table. Within one tile, a sorted column is almost constant."""

    @pytest.fixture
    def frame(self):
        X, y = make_noisy_table(6000, 3)
        return pd.DataFrame(X, columns=["a", "b", "c"]).assign(y=y + 3 * X[:, 2]).sort_values("c", ignore_index=True)

    @pytest.fixture
    def model(self, frame):
        return create_forest("regression", n_estimators=15).fit(frame.drop(columns="y"), frame.y)

    @staticmethod
    def shrink_sample_and_tiles(monkeypatch):
        monkeypatch.setattr(context, "_MAX_SAMPLE_ROWS", 1000)
        monkeypatch.setattr(context, "_MAX_TILE_ROWS", 170)

    def test_importances_match_those_from_a_complete_sample(self, frame, model, monkeypatch):
        X = frame.drop(columns="y")
        expected = model.permutation_importance(X, frame.y).importances_mean
        self.shrink_sample_and_tiles(monkeypatch)
        np.testing.assert_allclose(model.permutation_importance(X, frame.y).importances_mean, expected, rtol=0.1)
        for max_rows in (800, 2000):
            result = model.permutation_importance(X, frame.y, max_rows=max_rows)
            np.testing.assert_allclose(result.importances_mean[2], expected[2], rtol=0.1)

    @pytest.mark.slow
    def test_cluster_gives_the_same_importances(self, frame, model, monkeypatch, tmp_path, client):
        self.shrink_sample_and_tiles(monkeypatch)
        expected = model.permutation_importance(frame.drop(columns="y"), frame.y)
        frame.to_parquet(tmp_path / "table.parquet", row_group_size=500)
        with dask.config.set(scheduler=client):
            dask_frame = dd.from_pandas(frame, 7)
            results = [
                model.permutation_importance(tmp_path / "table.parquet", frame.y),
                model.permutation_importance(dask_frame[["a", "b", "c"]], dask_frame.y),
            ]
        for result in results:
            assert result.out_of_bag
            np.testing.assert_allclose(result.importances, expected.importances, atol=1e-12)


@pytest.mark.parametrize("learner", ["forest", "rotation"])
@pytest.mark.parametrize("target", TARGETS)
def test_dependence_is_the_mean_prediction_for_each_grid_value(learner, target):
    X, y = make_table_with_target(target, 600, seed=0)
    model = create_forest(target, learner).fit(X, y)
    weights = np.arange(600) % 3
    expected_grid_sizes = {"with_missing": 9, "colour": 4, "city": 8, "flag": 2, "constant": 1, "absent": 1}
    for name, expected_size in expected_grid_sizes.items():
        curve = model.partial_dependence(X, name, sample_weight=weights, grid_resolution=8)
        assert len(curve.grid_values) == expected_size
        predictions = [predict_outputs(model, X.assign(**{name: value})) for value in curve.grid_values]
        np.testing.assert_allclose(curve.average.T, np.average(predictions, axis=1, weights=weights), atol=1e-10)


def test_dependence_matches_scikit_learn():
    X, y = make_noisy_table(2000)
    X = X.astype(float)
    model = create_forest("regression").fit(X, y + X[:, 2])
    curve = model.partial_dependence(X, 2)
    expected = inspection.partial_dependence(model, X, [2], method="brute", custom_values={2: curve.grid_values})
    np.testing.assert_allclose(curve.average, expected.average)
    np.testing.assert_allclose(curve.grid_values[[0, -1]], [-1.64, 1.64], atol=0.1)  # normal quantiles at 5% and 95%


def test_sparse_input_and_streamed_model_give_the_same_results(tmp_path, monkeypatch):
    X, y = make_noisy_table(900)
    X[np.abs(X) < 0.8] = 0
    model = create_forest("regression").fit(X, y)
    expected_importances = model.permutation_importance(X, y).importances
    expected_dependence = model.partial_dependence(X, 0).average
    streamed_model = create_streamed_copy(model, tmp_path / "model", monkeypatch)
    for tested_model, X_input in ((model, scipy.sparse.csr_array(X)), (streamed_model, X)):
        result = tested_model.permutation_importance(X_input, y, oob=True)
        np.testing.assert_allclose(result.importances, expected_importances)
        np.testing.assert_allclose(tested_model.partial_dependence(X_input, 0).average, expected_dependence)


@pytest.mark.parametrize(
    "options",
    [
        {"scoring": "accuracy"},
        {"n_repeats": 0},
        {"columns": "x0"},
        {"columns": [6]},
        {"max_rows": 0},
        {"oob": "yes"},
        {"random_state": -1},
    ],
)
def test_invalid_options_are_rejected(options):
    X, y = make_noisy_table(300)
    model = create_forest("regression").fit(X, y)
    with pytest.raises(ParameterError):
        model.permutation_importance(X, y, **options)


def test_invalid_tables_are_rejected():
    X, y = make_noisy_table(300)
    model = create_forest("regression").fit(X, y)
    with pytest.raises(DataError, match="y is needed"):
        model.permutation_importance(X)
    with pytest.raises(DataError, match="no rows"):
        model.permutation_importance(X[:0], y[:0])
    with pytest.raises(DataError, match="constant"):
        model.permutation_importance(X[:9], np.ones(9))
    with pytest.raises(DataError, match="has no column 'x9'"):
        model.partial_dependence(X, "x9")


def test_oob_requires_bootstrap_sampling():
    X, y = make_noisy_table(300)
    with pytest.raises(ParameterError, match="False for a model without bootstrap sampling"):
        create_forest("regression", "extra").fit(X, y).permutation_importance(X, y, oob=True)


def test_insufficient_memory_limit_is_rejected():
    X, y = make_noisy_table(300)
    model = create_forest("regression").fit(X, y).set_params(memory_limit="1MB")
    with pytest.raises(ResourceError, match="raise memory_limit"):
        model.permutation_importance(X, y)
