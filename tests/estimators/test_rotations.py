"""Random rotation ensembles."""

import json
import pickle
from contextlib import nullcontext

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import scipy.stats

from daskforest import DataError, ParameterError, ResourceError, StoreError, ingest, load
from daskforest.kernels.ingest.rotation import draw_rotation
from daskforest.model import storage, stored_ensemble
from daskforest.store.container import StagedWrite
from tests.tables import TARGETS, create_forest, make_mixed_table

X, Y = make_mixed_table()
X_TEST = make_mixed_table(300, seed=1)[0]


def create_rotation_ensemble(target, **parameters):
    return create_forest(target, "rotation", **parameters)


def draw_rotation_matrix(key, size):
    matrix = np.zeros((size, size), np.float32)
    draw_rotation(key, np.empty((2, size), np.float32), matrix)
    return matrix


@pytest.mark.parametrize("size", [1, 2, 3, 40])
def test_a_matrix_is_a_rotation(size):
    matrix = draw_rotation_matrix(7, size)
    np.testing.assert_allclose(matrix @ matrix.T, np.eye(size), atol=2e-6)
    assert np.linalg.det(matrix) == pytest.approx(1, abs=1e-4)


@pytest.mark.parametrize("size", [2, 3, 4])
def test_rotations_are_uniformly_distributed(size):
    def compute_statistics(matrices):
        return matrices[:, 0, 0], matrices[:, -1, 0], matrices.trace(axis1=1, axis2=2)

    matrices = np.array([draw_rotation_matrix(key, size) for key in range(3000)])
    reference_matrices = scipy.stats.special_ortho_group.rvs(size, 3000, random_state=0)
    for actual, expected in zip(compute_statistics(matrices), compute_statistics(reference_matrices), strict=True):
        assert scipy.stats.ks_2samp(actual, expected).pvalue > 0.001


def test_trees_read_rotated_values_categories_and_missing_indicators():
    metadata = create_rotation_ensemble("binary", max_bins=16).fit(X, Y["binary"]).forest_.metadata
    schema = metadata.schema
    rotations = metadata.rotations
    rotated_names = [schema.column_names[column] for column in schema.feature_columns[rotations.features]]
    assert rotated_names == ["smooth", "with_missing", "count"]
    X_binned = np.random.default_rng(0).integers(schema.n_bins, size=(100, schema.n_features)).astype(np.uint8)
    scaled_values = rotations.bin_values[np.arange(3), X_binned[:, :3]]
    missing_indicator = 1 + (X_binned[:, 1] == 0)
    for index, (matrix, edges) in enumerate(zip(rotations.matrices, rotations.edges, strict=True)):
        rotated_values = sum(scaled_values[:, [feature]] * matrix[:, feature] for feature in range(3))
        bin_indices = 1 + (rotated_values[:, :, None] > edges).sum(axis=2)
        expected = np.column_stack([bin_indices, X_binned[:, 3:], missing_indicator])
        actual = rotations.rotate_and_bin(X_binned, index, schema.zero_bin_indices, np.uint8)
        np.testing.assert_array_equal(actual, expected)
        assert bin_indices.max() == 16


def test_rotations_outperform_a_forest_on_an_oblique_boundary_at_any_scale():
    rng = np.random.default_rng(0)
    features = rng.normal(size=(4000, 8))
    y = features.sum(axis=1) > 0
    features = features * 10.0 ** np.arange(-140, 180, 40) + [0, 0, 0, 0, 1e25, 0, 0, 0]
    forest_accuracy, rotation_accuracy = (
        create_forest("binary", learner, n_estimators=60)
        .fit(features[:2000], y[:2000])
        .score(features[2000:], y[2000:])
        for learner in ("forest", "rotation")
    )
    assert 1 - rotation_accuracy < 0.6 * (1 - forest_accuracy)


def test_missing_values_and_categories_can_determine_the_class():
    y = X.with_missing.isna() ^ (X.colour == "red")
    model = create_rotation_ensemble("binary", max_features=None).fit(X, y)
    assert model.score(X_TEST, X_TEST.with_missing.isna() ^ (X_TEST.colour == "red")) > 0.99


@pytest.mark.parametrize("other_rows", ["zero_weight", "constant"])
def test_a_few_informative_rows_get_all_the_bins(other_rows):
    features = np.random.default_rng(0).normal(size=(50_000, 3))
    is_informative = np.arange(50_000) < 300
    weights = None
    if other_rows == "zero_weight":
        weights = is_informative
    else:
        features = features * is_informative[:, None]
    model = create_rotation_ensemble("binary", max_bins=16).fit(features, features[:, 0] > 0, weights)
    assert (np.diff(model.forest_.metadata.rotations.edges) > 0).all()
    assert np.isfinite(model.forest_.metadata.rotations.edges).all()


def test_infinities_and_tables_with_nothing_to_rotate():
    features = X.assign(smooth=np.where(X.smooth > 1, np.inf, np.where(X.smooth < -1, -np.inf, X.smooth * 1e308)))
    assert (
        create_rotation_ensemble("binary", n_estimators=10).fit(features, X.smooth > 0).score(features, X.smooth > 0)
        > 0.98
    )
    assert create_rotation_ensemble("binary").fit(X[["city", "flag"]], X.flag).score(X[["city", "flag"]], X.flag) > 0.98


def test_rotations_are_assigned_evenly_and_a_smaller_forest_is_a_prefix_of_a_larger():
    metadata = create_rotation_ensemble("binary", n_estimators=7, n_rotations=3).fit(X, Y["binary"]).forest_.metadata
    assert len(metadata.rotations) == 3
    assert np.bincount([metadata.params.get_rotation_index(tree) for tree in range(7)]).tolist() == [3, 2, 2]
    small_leaves, large_leaves = (
        create_rotation_ensemble("binary", n_estimators=size).fit(X, Y["binary"]).apply(X_TEST) for size in (2, 4)
    )
    np.testing.assert_array_equal(small_leaves, large_leaves[:, :2])


@pytest.mark.parametrize(("target", "n_rotations"), list(zip(TARGETS, [None, 1, 2], strict=True)))
@pytest.mark.parametrize(
    "execution",
    [
        "one_thread",
        "store",
        pytest.param("cluster", marks=pytest.mark.slow),
        pytest.param("cluster_without_shared_disk", marks=pytest.mark.slow),
    ],
)
@pytest.mark.parametrize("strategy", ["in_memory", "level_passes"])
def test_the_model_does_not_depend_on_the_execution(target, n_rotations, execution, strategy, request, tmp_path):
    model = create_rotation_ensemble(target, n_rotations=n_rotations, oob_score=True, max_depth=7).fit(X, Y[target])
    expected_fingerprint = model.forest_.fingerprint()
    expected_score = model.oob_score_
    client = request.getfixturevalue("client") if execution.startswith("cluster") else None
    if strategy == "level_passes":
        request.getfixturevalue("force_level_passes")
    if execution == "cluster_without_shared_disk":
        request.getfixturevalue("private_temp_directory")
    fit_arguments = (X, Y[target])
    if execution == "store":
        fit_arguments = (ingest(X, Y[target], store=tmp_path / "store"),)
    with nullcontext() if client is None else client.as_current():
        model.set_params(n_jobs=1 if execution == "one_thread" else 2).fit(*fit_arguments)
    assert model.forest_.fingerprint() == expected_fingerprint
    assert model.oob_score_ == pytest.approx(expected_score)


@pytest.mark.parametrize("strategy", ["in_memory", "level_passes"])
def test_sparse_rows_and_rows_with_zero_weight(strategy, request):
    numbers = np.nan_to_num(X.select_dtypes("number").to_numpy()).round(1)
    weights = np.arange(len(X)) % 3
    expected = create_rotation_ensemble("regression").fit(numbers, Y["regression"], weights)
    if strategy == "level_passes":
        request.getfixturevalue("force_level_passes")
    sparse = scipy.sparse.csr_array(np.where(weights[:, None], numbers, 1e9))
    model = create_rotation_ensemble("regression").fit(sparse, Y["regression"], weights)
    np.testing.assert_array_equal(model.predict(scipy.sparse.csr_array(numbers)), expected.predict(numbers))


@pytest.mark.parametrize("is_streamed", [False, True])
def test_saving_loading_and_lazy_prediction(is_streamed, tmp_path, monkeypatch):
    monkeypatch.setattr(storage, "MAX_LOADED_BUDGET_FRACTION", 0 if is_streamed else 1)
    monkeypatch.setattr(stored_ensemble, "MAX_FRAGMENT_BYTES", 700)
    model = create_rotation_ensemble("multiclass", n_rotations=2, max_bins=300).fit(X, Y["multiclass"])
    model.save(tmp_path / "m")
    for copy in (load(tmp_path / "m"), pickle.loads(pickle.dumps(load(tmp_path / "m")))):
        assert (type(copy), copy.get_params()) == (type(model), model.get_params())
        np.testing.assert_array_equal(copy.apply(X_TEST), model.apply(X_TEST))
        lazy_probabilities = copy.predict_proba(dd.from_pandas(X_TEST, npartitions=2))
        np.testing.assert_array_equal(lazy_probabilities.compute(), model.predict_proba(X_TEST))


def test_loading_rotations_with_an_invalid_feature_index_raises(tmp_path, monkeypatch):
    write_array = StagedWrite.write_array

    def write_corrupted_array(staged_write, name, values):
        write_array(staged_write, name, values + 99 if name == "rotation_gappy" else values)

    monkeypatch.setattr(StagedWrite, "write_array", write_corrupted_array)
    create_rotation_ensemble("binary").fit(X, Y["binary"]).save(tmp_path / "m")
    with pytest.raises(StoreError, match="its rotations"):
        load(tmp_path / "m")


def test_the_command_line(run):
    X.assign(y=Y["binary"]).to_parquet("t.parquet")
    options = ["--learner", "rotation", "--trees", 3, "--set", "n_rotations=2", "--set", "max_bins=32"]
    assert run("train", "t.parquet", "--target", "y", "--model", "m", *options)[0] == 0
    model_info = json.loads(run("info", "m", "--json")[1])
    expected = create_rotation_ensemble("binary", n_rotations=2, max_bins=32)
    assert model_info["fingerprint"] == expected.fit(X, Y["binary"]).forest_.fingerprint()
    assert (model_info["format_version"], model_info["rotations"], model_info["rotated_columns"]) == (2, 2, 3)
    assert run("predict", "m", "t.parquet", "--output", "p.csv")[0] == 0
    assert pd.read_csv("p.csv").prediction.tolist() == expected.predict(X).tolist()
    assert "for the rotation learner" in run("train", "t.parquet", "--target", "y", "--model", "m", *options[4:])[2]


@pytest.mark.slow
def test_exceeded_limits_raise_with_the_limit(tmp_path):
    wide_table = np.random.default_rng(0).random((20, 2049))
    with pytest.raises(DataError, match="at most 2,048 columns that vary, and this table has 2,049"):
        create_rotation_ensemble("regression").fit(wide_table, wide_table[:, 0])
    with pytest.raises(ResourceError, match="raise memory_limit, or lower n_rotations"):
        create_rotation_ensemble("regression", n_estimators=100, memory_limit="500MB").fit(
            wide_table[:, 1:], wide_table[:, 0]
        )
    create_rotation_ensemble("regression").fit(wide_table[:, :300], wide_table[:, 0]).save(tmp_path / "m")
    with pytest.raises(ResourceError, match=r"this model's rotations .* raise memory_limit"):
        load(tmp_path / "m", "2MB")
    with pytest.raises(ParameterError, match="n_rotations must be at most the 3 trees"):
        create_rotation_ensemble("binary", n_rotations=4).fit(X, Y["binary"])
    assert not hasattr(create_rotation_ensemble("binary").fit(X, Y["binary"]), "feature_importances_")
