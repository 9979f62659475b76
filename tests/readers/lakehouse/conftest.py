import pandas as pd
import pytest

from daskforest import ingest
from tests.tables import assert_same_trees, create_forest


@pytest.fixture
def assert_same_model(tmp_path):
    """Assert that the files `data` give the model and the predictions of `expected_rows`, whose target is `y`."""

    def assert_same_model(data, expected_rows, **options):
        features = expected_rows.drop(columns="y")
        expected_model = create_forest("regression").fit(features, expected_rows.y)
        store = ingest(data, target="y", store=tmp_path / "store.zarr", **options)
        assert (store.n_rows, store.schema.column_names) == (len(features), tuple(features.columns))
        assert_same_trees(expected_model, create_forest("regression").fit(store))
        pd.testing.assert_series_equal(*(pd.Series(expected_model.predict(rows)) for rows in (data, features)))

    return assert_same_model
