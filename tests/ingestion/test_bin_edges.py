"""Test that the default bin edges resolve tails, rare clusters and gaps (wide intervals without values)."""

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from scipy.special import ndtr, ndtri
from sklearn.metrics import average_precision_score

import daskforest
from daskforest import RandomForestClassifier, RandomForestRegressor, ingest
from daskforest.core.params import BinningParams
from daskforest.ingestion.bin_edges import compute_edges
from daskforest.ingestion.extremes import EXTREMES_GROUP_COUNT, GroupExtremes, extract_tails, merge_extremes
from tests.tables import assert_same_trees

COLUMN_STRATEGY = arrays(
    np.float64, st.integers(1, 600), elements=st.floats() | st.integers(-3, 3).map(float), fill=st.nothing()
)
LARGE_ROW_COUNT = 1_500_000  # one row in 23 is sampled


def compute_unsampled_edges(values, max_bins=255):
    """Return the edges for a sample that is the whole column."""
    return compute_edges(values, None, 1.0, 0, BinningParams(max_bins))


def count_rows_per_bin(values, edges):
    return np.bincount(np.searchsorted(edges, values))


def fit_schema(X, sample_weight=None, **parameters):
    model = daskforest.DecisionTreeClassifier(max_depth=1, **parameters)
    return model.fit(X, np.zeros(X.shape[0]), sample_weight).forest_.metadata.schema


def assert_rows_have_separate_bins(X, rows, schema):
    for column, edges in zip(X.T, np.split(schema.bin_edges, schema.edge_offsets[1:-1]), strict=True):
        bin_indices = np.searchsorted(edges, column)
        assert np.isin(bin_indices, bin_indices[rows]).sum() == len(rows)


def create_rare_cluster(seed, sign=1):
    """Return 20,000 normal rows with 10 positives at 6 to 7 in the first column, and 200 more positives."""
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(20_200, 3))
    X[-210:, 0] = sign * rng.uniform(6, 7, 210)
    return X[:20_000], np.arange(20_000) >= 19_990, X[20_000:]


def create_skewed_tables(seed, sign=1):
    """Return a training and a test matrix whose first column is lognormal."""
    rng = np.random.default_rng(seed)
    return np.split(np.column_stack([sign * rng.lognormal(3, 1.5, 80_000), rng.normal(size=80_000)]), 2)


@given(COLUMN_STRATEGY, st.integers(2, 70), st.sampled_from([1, 2, 300]))
def test_edges_ascend_within_max_bins(values, max_bins, sample_stride):
    values = np.tile(values, sample_stride)
    extremes = GroupExtremes.allocate_empty(1, np.float64)
    extremes.add_rows(values[:, None], 0)
    tails = extract_tails(extremes, sample_stride)[0] if sample_stride > 1 else None
    edges = compute_edges(
        values[: len(values) // sample_stride], tails, float(sample_stride), 0, BinningParams(max_bins)
    )
    assert len(edges) < max_bins
    assert not np.isnan(edges).any()
    assert (edges[1:] > edges[:-1]).all()
    distinct_values = np.unique(values[~np.isnan(values)])
    if len(distinct_values) <= max_bins:
        assert len(np.unique(np.searchsorted(edges, distinct_values))) == len(distinct_values)


@pytest.mark.parametrize(("distribution", "max_ratio"), [("uniform", 1.2), ("normal", 1.3), ("lognormal", 1.35)])
def test_tail_edges_increase_the_largest_bin_only_slightly(distribution, max_ratio):
    values = getattr(np.random.default_rng(0), distribution)(size=25_500)
    counts = count_rows_per_bin(values, compute_unsampled_edges(values))
    assert len(counts) == 255
    assert counts.max() <= 100 * max_ratio


def test_a_frequent_value_takes_one_bin():
    values = np.concatenate([np.zeros(90_000), np.random.default_rng(0).normal(size=10_000)])
    counts = np.sort(count_rows_per_bin(values, compute_unsampled_edges(values)))
    assert len(counts) == 255
    assert counts[-1] == 90_000
    assert counts[-2] < 100


def test_no_bin_contains_values_of_two_clusters():
    rng = np.random.default_rng(0)
    clusters = rng.integers(40, size=30_000)
    values = 1e9 + 3 * clusters + rng.random(30_000)
    bin_indices = np.searchsorted(compute_unsampled_edges(values), values)
    assert pd.Series(clusters).groupby(bin_indices).nunique().max() == 1


@pytest.mark.parametrize("order", ["C", "F"])
def test_extremes_do_not_depend_on_the_batches(order):
    rng = np.random.default_rng(0)
    is_missing = rng.random((8 * EXTREMES_GROUP_COUNT, 3)) < 0.7
    X = np.asarray(np.where(is_missing, np.nan, rng.normal(size=(1, 3))), order=order)
    X *= rng.normal(size=X.shape)
    range_extremes = [GroupExtremes.allocate_empty(3, X.dtype, order == "C") for _ in range(2)]
    for index, (start, stop) in enumerate([(1200, len(X)), (0, 5), (5, 100), (100, 1200)]):
        range_extremes[index % 2].add_rows(X[start:stop], start)
    groups = pd.DataFrame(X).groupby(np.arange(len(X)) % EXTREMES_GROUP_COUNT)
    np.testing.assert_array_equal(merge_extremes(range_extremes), [groups.min().T, groups.max().T])


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize(
    "model",
    [
        RandomForestClassifier(30),
        daskforest.ExtraTreesClassifier(),
        daskforest.DecisionTreeClassifier(),
        daskforest.GradientBoostingClassifier(min_samples_leaf=5, max_iter=30, early_stopping=False),
        daskforest.EvolvedTreeClassifier(class_weight="balanced", population_size=32, n_generations=40),
    ],
    ids=lambda model: type(model).__name__,
)
def test_a_rare_cluster_in_a_tail_is_recalled(model, sign):
    X, y, positives = create_rare_cluster(0, sign)
    assert model.set_params(random_state=0).fit(X, y).predict(positives).mean() >= 0.95


@pytest.mark.parametrize("decimals", [1, 8], ids=["few_values", "many_values"])
def test_the_near_end_of_a_rare_cluster_is_recalled_on_dense_and_sparse_data(decimals):
    X, y, positives = create_rare_cluster(1)
    X = X.round(decimals)
    positives[:, 0] = 6.0
    dense, sparse = (
        RandomForestClassifier(random_state=0).fit(convert(X), y) for convert in (np.asarray, scipy.sparse.csr_array)
    )
    assert_same_trees(dense, sparse)
    assert dense.predict(positives).mean() >= 0.95


@pytest.mark.parametrize("sign", [1, -1])
def test_the_tail_of_a_skewed_column_is_resolved(sign):
    X_train, X_test = create_skewed_tables(0, sign)
    threshold = np.quantile(np.abs(X_train[:, 0]), 0.999)
    classifier = RandomForestClassifier(30, random_state=0).fit(X_train, np.abs(X_train[:, 0]) > threshold)
    assert average_precision_score(np.abs(X_test[:, 0]) > threshold, classifier.predict_proba(X_test)[:, 1]) >= 0.98
    regressor = RandomForestRegressor(10, random_state=0).fit(X_train, 1.1 * X_train[:, 0])
    assert regressor.score(X_test, 1.1 * X_test[:, 0]) >= 0.97


def test_rotations_resolve_the_tail_of_a_skewed_column():
    X_train, X_test = create_skewed_tables(0)
    model = daskforest.RandomRotationRegressor(10, random_state=0).fit(X_train, 1.1 * X_train[:, 0])
    assert model.score(X_test, 1.1 * X_test[:, 0]) >= 0.95


def test_an_outlier_does_not_reduce_the_resolution_of_a_rotated_feature():
    X = np.random.default_rng(0).normal(size=(6000, 2))
    y = X.sum(axis=1) > 0
    X[:3, 0] = 1e30
    X[3, 1] = -np.inf
    model = daskforest.RandomRotationClassifier(10, random_state=0).fit(X[:4000], y[:4000])
    assert model.score(X[4000:], y[4000:]) > 0.98


@pytest.mark.parametrize("max_bins", [32, 100])
def test_coarsening_keeps_separate_bins_for_rare_clusters(max_bins, tmp_path):
    X, y, _ = create_rare_cluster(0)
    X[:, 1] += np.sign(X[:, 1]) * 10
    X[y, 1] = np.linspace(-0.5, 0.5, 10)
    model = RandomForestClassifier(1, max_bins=max_bins).fit(ingest(X[:, :2], y, store=tmp_path / "store"))
    assert model.forest_.metadata.schema.max_n_bins == max_bins + 1
    assert_rows_have_separate_bins(X[:, :2], np.flatnonzero(y), model.forest_.metadata.schema)


@pytest.fixture(scope="module")
def large_table():
    """Return columns in which the same 10 rows form a rare cluster, and those rows."""
    rng = np.random.default_rng(0)
    normal = rng.normal(size=LARGE_ROW_COUNT)
    is_upper = rng.random(LARGE_ROW_COUNT) < 0.5
    uniform = rng.random(LARGE_ROW_COUNT)
    columns_and_centers = [
        (normal, 6.5),
        (normal + 1000, 993.5),
        (normal + np.where(is_upper, 10, -10), 0),
        (np.where(is_upper, 49 * uniform, 51 + 49 * uniform), 50),
        (np.where(is_upper, 9999, normal), 7),  # the sentinel is the maximum of every group
        (np.where(is_upper, 0, 1e6 + normal), 5),
        (np.where(is_upper, -np.inf, normal), -7),
    ]
    X = np.column_stack([column for column, _ in columns_and_centers])
    rare_rows = rng.choice(LARGE_ROW_COUNT, 10, replace=False)
    X[rare_rows] = np.add.outer(np.linspace(-0.4, 0.4, 10), [center for _, center in columns_and_centers])
    return X, rare_rows


def test_rare_clusters_outside_the_sample_get_separate_bins(large_table):
    X, rare_rows = large_table
    schema = fit_schema(X)
    assert schema.bin_dtype == np.uint8
    assert_rows_have_separate_bins(X, rare_rows, schema)


@pytest.mark.parametrize("seed", range(5))
def test_ten_rows_in_100_million_are_separated_from_a_nearby_normal_tail(seed):
    rng = np.random.default_rng(seed)
    row_count = 10**8
    # The normal rows beyond 4 standard deviations, which include every group's extremes.
    tail = -ndtri(rng.uniform(0, ndtr(-4), round(row_count * ndtr(-4))))
    cluster = tail.max() + rng.uniform(0.2, 1.2, 10)
    extremes = GroupExtremes.allocate_empty(1, np.float64)
    extremes.add_rows(rng.permutation([*tail, *-tail, *cluster])[:, None], 0)
    sample = rng.normal(size=65_280)
    sample_stride = row_count / len(sample)
    edges = compute_edges(sample, extract_tails(extremes, sample_stride)[0], sample_stride, 0, BinningParams())
    assert np.searchsorted(edges, tail.max()) < np.searchsorted(edges, cluster.min())


def test_sampled_edges_do_not_depend_on_format_or_partitioning():
    rng = np.random.default_rng(0)
    shape = (200_000, 4)
    X = (rng.standard_cauchy(shape) * (rng.random(shape) < [1, 1, 0.3, 0.002])).astype(np.float32)
    X[:, 1] = 100 + np.abs(X[:, 1])
    X[77, 1] = 0
    X[::5, 2] = np.nan
    weights = rng.integers(4, size=len(X))
    weights[77] = 1
    expected = fit_schema(X, weights, n_jobs=1)
    X[weights == 0] = 1e9
    for table in (X, pd.DataFrame(X.astype(np.float64)), scipy.sparse.csr_array(X)):
        schema = fit_schema(table, weights, n_jobs=3, memory_limit="100MB")
        np.testing.assert_array_equal(schema.edge_offsets, expected.edge_offsets)
        np.testing.assert_array_equal(schema.bin_edges, expected.bin_edges)


def test_integers_beyond_float64_keep_their_tails():
    values = 2**62 + np.random.default_rng(0).integers(3000, size=(100_000, 1))
    values[12_345] += 10**7
    model = daskforest.DecisionTreeRegressor().fit(values, values[:, 0] - 2**62)
    np.testing.assert_allclose(model.predict(values), values[:, 0] - 2**62, atol=30)
