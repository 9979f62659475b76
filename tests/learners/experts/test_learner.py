"""The regions, the experts and the gates behave as docs/experts.md specifies."""

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from sklearn.linear_model import LogisticRegression, Ridge, RidgeClassifier
from sklearn.neighbors import KNeighborsRegressor
from sklearn.preprocessing import scale
from sklearn.utils.estimator_checks import check_estimator

import daskforest
from daskforest import DataError, ParameterError
from tests.learners.experts.regional_table import (
    LABELS,
    LABELS_TEST,
    MISSING_VALUE_COLUMN,
    N_ROWS,
    X_TEST,
    Y_TEST,
    X,
    Y,
    create_classifier,
    create_regressor,
)

GATES = ["region", "average", "stack"]
COORDINATES = X[["east", "north"]].to_numpy()


def compute_test_mse(model):
    return np.mean((model.predict(X_TEST) - Y_TEST) ** 2)


@pytest.mark.slow
@pytest.mark.parametrize("estimator_class", [daskforest.LocalExpertsClassifier, daskforest.LocalExpertsRegressor])
def test_estimator_checks(estimator_class):
    results = check_estimator(estimator_class(), on_skip=None)
    assert sum(result["status"] == "passed" for result in results) > 50


@pytest.mark.parametrize("gate", GATES)
@pytest.mark.parametrize(
    "partition_params", [{"partition": "output"}, {"reduction": "ranking", "n_dimensions": 2}], ids=str
)
def test_local_linear_experts_beat_one_linear_model(partition_params, gate):
    global_model = create_regressor(region_rows=N_ROWS).fit(X, Y)
    assert global_model.n_regions_ == 1
    assert (
        compute_test_mse(create_regressor(gate=gate, **partition_params).fit(X, Y)) < compute_test_mse(global_model) / 3
    )


def test_principal_components_find_clusters_among_noise():
    rng = np.random.default_rng(0)
    X_wide = np.hstack([np.repeat(COORDINATES, 4, axis=1), rng.normal(size=(N_ROWS, 8))])
    regions = create_regressor(reduction="pca", n_dimensions=2, region_rows=300).fit(X_wide, Y).apply(X_wide)
    assert len(set(zip(regions, *(COORDINATES > 6).T, strict=True))) == len(set(regions)) == 4


def test_the_partition_tree_is_pruned_on_noise_and_large_leaves_get_several_experts():
    model = create_regressor(partition="output", region_rows=100).fit(X, np.random.default_rng(0).normal(size=N_ROWS))
    assert model.n_regions_ <= 2
    assert model.regions_["rows"].sum() == N_ROWS
    assert model.regions_["rows"].max() <= 250


def test_a_linear_expert_is_the_ridge_regression_of_its_region():
    model = create_regressor(region_rows=300).fit(COORDINATES, Y)
    is_in_region = model.apply(COORDINATES) == 1
    X_scaled = scale(COORDINATES[is_in_region])
    reference = Ridge().fit(X_scaled, Y[is_in_region])
    np.testing.assert_allclose(model.predict(COORDINATES[is_in_region]), reference.predict(X_scaled))


def test_a_linear_expert_is_the_logistic_regression_of_its_region():
    model = create_classifier(region_rows=600).fit(COORDINATES, LABELS)
    is_in_region = model.apply(COORDINATES) == 1
    X_scaled = scale(COORDINATES[is_in_region])
    reference = LogisticRegression(tol=1e-8).fit(X_scaled, LABELS[is_in_region])
    probabilities = model.predict_proba(COORDINATES[is_in_region])[:, np.isin(model.classes_, reference.classes_)]
    np.testing.assert_allclose(probabilities, reference.predict_proba(X_scaled), atol=0.01)


def test_each_region_selects_the_candidate_with_the_lowest_loss():
    y = np.where(COORDINATES[:, 0] > 6, COORDINATES[:, 1], np.sin(4 * COORDINATES[:, 0]))
    model = create_regressor(["linear", "tree"], region_rows=300, n_folds=3).fit(COORDINATES, y)
    expert_names = model.regions_["expert"][model.apply(COORDINATES)]
    assert set(expert_names[COORDINATES[:, 0] < 6]) == {"tree"}
    assert np.isfinite(model.regions_["cv_loss"]).all()
    assert set(create_regressor(["tree", "linear"], region_rows=300).fit(COORDINATES, Y).regions_["expert"]) == {
        "linear"
    }


@pytest.mark.parametrize(
    "expert",
    [daskforest.RandomForestRegressor(5), {"learner": "boosting", "max_iter": 20}, KNeighborsRegressor()],
    ids=str,
)
def test_every_type_of_expert_learns(expert):
    assert (
        create_regressor(expert, region_rows=300)
        .fit(COORDINATES, Y)
        .score(X_TEST[["east", "north"]].to_numpy(), Y_TEST)
        > 0.9
    )


@pytest.mark.parametrize("expert", ["linear", {"learner": "boosting", "max_iter": 8}, RidgeClassifier()], ids=str)
def test_regions_that_lack_some_classes_give_probabilities_that_sum_to_one(expert):
    model = create_classifier(expert, gate="stack", reduction="pca", n_dimensions=3).fit(X, LABELS)
    assert any(len(fitted_expert.output_indices) == 2 for fitted_expert in model.forest_.experts)
    np.testing.assert_allclose(model.predict_proba(X_TEST).sum(axis=1), 1)
    assert model.score(X_TEST, LABELS_TEST) > 0.75


def test_collinear_columns_are_removed():
    X_collinear = np.column_stack([COORDINATES, COORDINATES[:, 0] - COORDINATES[:, 1]])
    model = create_regressor(collinearity=0.99, region_rows=300).fit(X_collinear, Y)
    assert {tuple(expert.column_indices) for expert in model.forest_.experts} == {(0, 1)}


def test_stacking_weights_are_fitted_to_holdout_rows():
    """An expert that has memorized its training rows would have no error on them."""
    noise = np.random.default_rng(0).normal(size=N_ROWS)
    model = create_regressor(KNeighborsRegressor(1), gate="stack", stack_fraction=0.3).fit(COORDINATES, noise)
    assert model.regions_["rows"].sum() == pytest.approx(0.7 * N_ROWS, rel=0.05)
    weights = model.forest_.stacking_model.weights
    assert weights.min() >= 0
    np.testing.assert_allclose(weights.sum(axis=1), 1)
    assert weights[:, 0].mean() < 0.35


def test_averaging_smooths_the_boundary_between_regions():
    X_line = np.linspace(0, 1, 600)[:, None]
    max_jumps = {
        gate: np.abs(np.diff(create_regressor(gate=gate).fit(X_line, np.cos(20 * X_line[:, 0])).predict(X_line))).max()
        for gate in ("region", "average")
    }
    assert max_jumps["average"] < max_jumps["region"] / 4


@pytest.mark.parametrize("gate", GATES)
def test_empty_tiny_and_one_class_regions(gate):
    X_small = np.vstack([COORDINATES[:200], [[90, 90]] * 3])
    labels = np.append(np.where(COORDINATES[:200, 0] > 6, "east", "west"), ["far"] * 3)
    for region_rows in (2, 40):
        model = create_classifier(gate=gate, region_rows=region_rows).fit(X_small, labels)
        assert set(model.regions_["expert"]) == {"constant"}
        np.testing.assert_allclose(model.predict_proba(X_small).sum(axis=1), 1)
        assert model.score(X_small, labels) > 0.95
        assert (model.regions_["rows"].min() == 0) == (region_rows == 2)


def test_a_prediction_does_not_depend_on_the_other_rows_in_the_batch():
    model = create_regressor(["linear", "tree"], gate="average", n_folds=2).fit(
        X, np.where(X.east > 6, Y, np.sign(X.north))
    )
    assert {"linear", "tree"} <= set(model.regions_["expert"])
    np.testing.assert_array_equal(model.predict(X_TEST[5:9]), model.predict(X_TEST)[5:9])


def test_unseen_categories_missing_values_and_outliers_give_bounded_predictions():
    X_extreme = pd.DataFrame(
        {"east": [1e30, np.nan], "north": [np.inf, 0], MISSING_VALUE_COLUMN: [0, -1e300], "shade": ["new", None]}
    )
    predictions = create_regressor().fit(X, Y).predict(X_extreme)
    assert (np.abs(predictions - Y.mean()) < np.ptp(Y)).all()


@pytest.mark.parametrize("partition", ["input", "output"])
def test_a_few_outliers_do_not_distort_the_regions(partition):
    X_outliers = X.assign(east=X.east.mask(X.index < 5, -999_999))
    y = np.append(Y[:-1], 1e12)
    errors = create_regressor(partition=partition).fit(X_outliers, y).predict(X_TEST) - Y_TEST
    assert np.median(np.abs(errors)) < 0.5


def test_the_number_of_regions_depends_only_on_rows_with_positive_weight():
    X_repeated = pd.concat([X] * 20)
    model = create_regressor(region_rows=None).fit(X_repeated, np.tile(Y, 20), np.arange(len(X_repeated)) < N_ROWS)
    assert len(model.regions_["rows"]) == len(create_regressor(region_rows=None).fit(X, Y).regions_["rows"]) > 1


def test_a_collinear_column_keeps_its_missing_values_for_trees():
    is_missing = X[MISSING_VALUE_COLUMN].isna()
    X_collinear = X[["east"]].assign(doubled=(2 * X.east).mask(is_missing))
    y = np.where(is_missing, 1.5, 0.0)
    model = create_regressor("tree", collinearity=0.8, region_rows=N_ROWS).fit(X_collinear, y)
    assert model.score(X_collinear, y) == pytest.approx(1)


def test_class_weights_by_label_are_rejected_in_an_external_estimator():
    with pytest.raises(ParameterError, match="class_weight cannot be a dict"):
        create_classifier(LogisticRegression(class_weight={1: 100})).fit(X, 1 + (Y > 5))


def test_rows_of_weight_zero_affect_no_expert():
    weights = np.tile([0.0, 1.5], N_ROWS // 2)
    first, second = (
        create_regressor().fit(X, np.where(weights, Y, ignored_target), weights) for ignored_target in (0, 1e6)
    )
    assert first.regions_["rows"].sum() == N_ROWS // 2
    np.testing.assert_array_equal(first.predict(X_TEST), second.predict(X_TEST))


@pytest.mark.parametrize(
    ("parameters", "message"),
    [
        ({"gate": "unknown"}, "gate must be"),
        ({"n_folds": 3}, "when there is one candidate"),
        ({"partition": "output", "reduction": "pca"}, "when partition is output"),
        ({"experts": "lasso"}, "experts must be"),
        ({"experts": {"learner": "linear", "depth": 1}}, "no parameter depth"),
        ({"experts": LogisticRegression()}, "estimator for regression"),
        ({"experts": KNeighborsRegressor()}, "takes no sample_weight"),
        ({"experts": daskforest.RandomForestRegressor(n_jobs=2)}, "n_jobs of an expert"),
        ({"guidance_rows": 3}, "at least the number of regions \\(8\\), not 3"),
    ],
    ids=str,
)
def test_an_invalid_or_unused_parameter_is_rejected(parameters, message):
    with pytest.raises(ParameterError, match=message):
        create_regressor(**parameters).fit(X, Y, np.arange(N_ROWS))


def test_features_that_need_a_single_tree_ensemble_are_rejected(tmp_path):
    model = create_regressor().fit(X, Y)
    for method, argument, feature in (
        ("shap_values", X, "explanations"),
        ("report", tmp_path / "r.html", "reports"),
        ("export", tmp_path / "m.onnx", "exports"),
    ):
        with pytest.raises(ParameterError, match=f"local experts do not support {feature}"):
            getattr(model, method)(argument)
    with pytest.raises(ParameterError, match="experts"):
        daskforest.ForestSearch(model).fit(X, Y)
    with pytest.raises(DataError, match="sparse"):
        model.fit(scipy.sparse.csr_array(COORDINATES), Y)
