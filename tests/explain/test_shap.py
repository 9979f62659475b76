"""SHAP values, compared with their definition and with the shap package."""

import dask.array as da
import dask.dataframe as dd
import numpy as np
import pytest
import scipy.sparse
from sklearn.exceptions import NotFittedError

from daskforest import DecisionTreeRegressor, ParameterError, RandomForestRegressor, ResourceError
from daskforest.kernels.explain import shap as shap_kernels
from tests.explain.streaming import create_streamed_copy
from tests.reference.explanations import compute_shapley_values, predict_outputs
from tests.tables import TARGETS, create_forest, make_mixed_table, make_noisy_table


def ensure_output_axis(shap_values):
    return shap_values.reshape(*shap_values.shape[:2], -1)


def convert_to_shap_tree(nodes, n_trees):
    """Return one tree of a forest in the dictionary format of `shap.TreeExplainer`."""
    return {
        "children_left": nodes.children_left,
        "children_right": nodes.children_right,
        "children_default": np.where(nodes.missing_go_to_left, nodes.children_left, nodes.children_right),
        "features": nodes.feature,
        "thresholds": nodes.threshold,
        "values": nodes.value.reshape(nodes.node_count, -1) / n_trees,
        "node_sample_weight": nodes.weighted_n_node_samples,
    }


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("is_weighted", [False, True])
def test_values_match_the_definition(target, is_weighted):
    X, targets = make_mixed_table(400)
    X = X.iloc[:, :7]
    weights = np.random.default_rng(0).random(400) if is_weighted else None
    model = create_forest(target, n_estimators=2, max_depth=6, bootstrap=not is_weighted)
    model.fit(X, targets[target], weights)
    X_test = X[:6].assign(city=[None, "nowhere", *X.city[2:6]], smooth=[0, 1, np.nan, np.inf, -1, 2])
    expected = np.mean([compute_shapley_values(tree, X_test) for tree in model], axis=0)
    assert np.abs(expected[:, [3, 4]]).max() > 0.01  # the categorical columns contribute
    np.testing.assert_allclose(ensure_output_axis(model.shap_values(X_test)), expected, atol=1e-12)


@pytest.mark.parametrize(
    ("target", "output_shape"), [("binary", (2,)), ("multiclass", (5,)), ("regression", ()), ("multioutput", (2,))]
)
@pytest.mark.parametrize("learner", ["forest", "extra"])
def test_values_sum_to_the_prediction(target, output_shape, learner):
    X, targets = make_mixed_table()
    targets["multioutput"] = np.column_stack([targets["regression"], 1e9 + X.smooth])
    model = create_forest("regression" if target == "multioutput" else target, learner).fit(X, targets[target])
    values = model.shap_values(X[:70])
    assert values.shape == (70, X.shape[1], *output_shape)
    sums = ensure_output_axis(values).sum(axis=1) + model.expected_value_
    np.testing.assert_allclose(sums, predict_outputs(model, X[:70]), rtol=1e-14, atol=1e-12)
    assert not values[:, X.columns.get_loc("constant")].any()


@pytest.mark.slow
@pytest.mark.parametrize("target", ["multiclass", "regression"])
def test_values_match_the_shap_package(target):
    import shap  # slow to import

    X, y = make_noisy_table(800, 12)
    X = np.where(np.random.default_rng(1).random(X.shape) < 0.1, np.nan, X.astype(float))
    model = create_forest(target).fit(X, y if target == "regression" else np.digitize(y, [-1, 1]))
    trees = [convert_to_shap_tree(tree.tree_, len(model)) for tree in model]
    explainer = shap.TreeExplainer({"trees": trees, "input_dtype": np.float64, "internal_dtype": np.float64})
    np.testing.assert_allclose(model.shap_values(X[:50]), explainer.shap_values(X[:50]), atol=1e-10)
    np.testing.assert_allclose(model.expected_value_, explainer.expected_value, atol=1e-10)


def test_paths_with_hundreds_of_features_need_few_quadrature_points(monkeypatch):
    model = DecisionTreeRegressor().fit(scipy.sparse.eye_array(300, format="csr"), 1.02 ** np.arange(300))
    assert model.get_depth() > 250
    row_densities = np.linspace(0, 1, 8)[:, None] ** 4
    X_test = scipy.sparse.csr_array(np.random.default_rng(0).random((8, 300)) < row_densities, dtype=float)
    values = model.shap_values(X_test)
    np.testing.assert_allclose(values.sum(axis=1) + model.expected_value_, model.predict(X_test), rtol=1e-10)

    monkeypatch.setattr(shap_kernels, "count_quadrature_points", lambda n_features: n_features // 2 + 1)  # exact
    np.testing.assert_allclose(values, model.shap_values(X_test.toarray()), atol=1e-9)


def test_values_of_a_single_leaf_are_zero():
    model = create_forest("regression").fit(np.ones((5, 2)), np.full(5, 3.0))
    assert model.shap_values(np.ones((1, 2))).tolist() == [[0, 0]]
    assert model.expected_value_ == 3


def test_dask_dataframe_gives_a_lazy_result():
    X, targets = make_mixed_table(300)
    model = create_forest("binary").fit(X, targets["binary"])
    lazy_values = model.shap_values(dd.from_pandas(X, 3))
    assert list(lazy_values.columns[:3]) == ["smooth_no", "smooth_yes", "with_missing_no"]
    np.testing.assert_array_equal(lazy_values.compute(), model.shap_values(X).reshape(300, -1))


@pytest.mark.parametrize("target", ["binary", "regression"])
def test_dask_array_gives_a_lazy_result(target):
    X, y = make_noisy_table(100)
    model = create_forest(target).fit(X, y > 0 if target == "binary" else y)
    expected = model.shap_values(X)
    lazy_values = model.shap_values(da.from_array(X, (30, 2)))
    assert lazy_values.shape == expected.shape
    np.testing.assert_array_equal(lazy_values.compute(), expected)


def test_streamed_model_gives_the_same_values(tmp_path, monkeypatch):
    X, targets = make_mixed_table()
    model = create_forest("multiclass").fit(X, targets["multiclass"])
    streamed_model = create_streamed_copy(model, tmp_path / "model", monkeypatch)
    np.testing.assert_array_equal(streamed_model.shap_values(X[:40]), model.shap_values(X[:40]))
    np.testing.assert_allclose(streamed_model.expected_value_, model.expected_value_)


def test_unfitted_and_rotated_models_are_rejected():
    X, y = make_noisy_table(100)
    with pytest.raises(NotFittedError):
        RandomForestRegressor().shap_values(X)
    with pytest.raises(ParameterError, match="linear combinations of columns"):
        create_forest("regression", "rotation").fit(X, y).shap_values(X)


def test_tree_beyond_the_memory_limit_is_rejected():
    X, y = make_noisy_table(30_000)
    model = create_forest("regression", n_estimators=1).fit(X, y).set_params(memory_limit="2MB")
    with pytest.raises(ResourceError, match=r"explaining .* needs at least .* raise memory_limit"):
        model.shap_values(X[:1])
