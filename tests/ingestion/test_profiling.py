"""Test the bin edges and categories that profiling selects, and training from the resulting store."""

import numpy as np
import pandas as pd
import pytest

from daskforest import DataError, ParameterError, RandomForestClassifier, RandomForestRegressor, ingest
from tests.tables import assert_same_trees, create_forest, make_mixed_table


def test_a_rare_value_of_a_column_with_few_values_keeps_its_bin(tmp_path):
    X = np.zeros((400_000, 1))
    X[-1] = 2
    X[1234] = 1
    assert ingest(X, np.zeros(len(X)), store=tmp_path / "store").schema.bin_edges.tolist() == [0.5, 1.5]


def test_edges_of_sorted_rows_cover_the_whole_table(tmp_path):
    X = np.arange(400_000.0)[:, None]
    edges = ingest(X, np.zeros(400_000), store=tmp_path / "store", max_bins=4).schema.bin_edges
    np.testing.assert_allclose(edges, [100_000, 200_000, 300_000], rtol=0.01)


def test_random_edges_are_uniform_over_the_range_and_repeatable(tmp_path):
    X = np.random.default_rng(0).random((5000, 2)) ** 4
    first_store, second_store = (ingest(X, X[:, 0] > 0.1, store=tmp_path / "store", binning="random") for _ in range(2))
    edges = first_store.schema.bin_edges.reshape(2, 254)
    np.testing.assert_array_equal(first_store.schema.bin_edges, second_store.schema.bin_edges)
    assert np.abs(np.median(edges, axis=1) - 0.5).max() < 0.1  # quantile edges would center on 0.06
    assert not np.allclose(edges[0], edges[1], atol=0.01)
    assert RandomForestClassifier(5, random_state=0).fit(second_store).score(X, X[:, 0] > 0.1) > 0.98


def test_rare_categories_and_all_ids_are_pooled(tmp_path):
    categories = np.random.default_rng(0).zipf(1.3, 5000)
    X = pd.DataFrame(
        {"zipf": categories.astype(str), "id": np.arange(5000).astype(str), "few": (categories % 3).astype(str)}
    )
    schema = ingest(X.astype("category"), categories == 1, store=tmp_path / "store", max_bins=10).schema
    assert schema.pooled_columns == (0, 1)
    assert schema.categories == {0: tuple("123456789"), 1: (), 2: ("0", "1", "2")}


@pytest.mark.parametrize("target", ["multiclass", "regression"])
def test_a_store_and_its_source_table_produce_the_same_model(target, tmp_path):
    X, y = make_mixed_table()
    store = ingest(X.assign(label=y[target]), target="label", store=tmp_path / "store")
    expected = create_forest(target).fit(X, y[target])
    assert_same_trees(expected, create_forest(target).fit(store))
    assert_same_trees(expected, create_forest(target).fit(tmp_path / "store"))


def test_a_store_with_an_integer_target_supports_regression(tmp_path):
    X, y = make_mixed_table()
    store = ingest(X, y["multiclass"], store=tmp_path / "store")
    assert_same_trees(create_forest("regression").fit(store), create_forest("regression").fit(X, y["multiclass"]))


def test_a_store_rejects_incompatible_parameters(tmp_path):
    X, y = make_mixed_table(100)
    store = ingest(X, y["binary"], store=tmp_path / "store")
    with pytest.raises(ParameterError, match="binned with max_bins=255"):
        RandomForestClassifier(max_bins=256).fit(store)
    with pytest.raises(ParameterError, match="holds 'count' as numbers"):
        RandomForestClassifier(categorical_features=["count"]).fit(store)
    with pytest.raises(ParameterError, match="already contains the target"):
        RandomForestClassifier().fit(store, y["binary"])
    with pytest.raises(DataError, match="regression needs numbers"):
        RandomForestRegressor().fit(store)


def test_a_small_table_keeps_more_categories_by_default(tmp_path, monkeypatch):
    categories = np.tile(np.arange(6000), 5)
    X = pd.DataFrame({"shop": pd.Categorical(categories)})
    schema = ingest(X, categories % 2, store=tmp_path / "small").schema
    assert (len(schema.categories[0]), schema.pooled_columns) == (6000, ())
    assert len(ingest(X, categories % 2, store=tmp_path / "explicit", max_bins=5000).schema.categories[0]) == 4999
    monkeypatch.setattr("daskforest.ingestion.category_profile._MAX_ROW_CATEGORY_PRODUCT", 1000 * len(X))
    assert len(ingest(X, categories % 2, store=tmp_path / "large").schema.categories[0]) == 4094
