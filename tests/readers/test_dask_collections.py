"""Dask arrays and dataframes give the same model as the same rows in memory."""

from contextlib import nullcontext

import dask
import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
import scipy.sparse

from daskforest import DataError
from tests.tables import assert_same_trees, create_forest, make_mixed_table

X, Y = make_mixed_table()
MATRIX = X.select_dtypes("number").to_numpy()


@pytest.fixture(params=["threads", "cluster"])
def threads_or_cluster(request):
    with request.getfixturevalue("client").as_current() if request.param == "cluster" else nullcontext():
        yield


def fail_on_compute(*_args, **_kwargs):
    raise AssertionError("a lazy call triggered a computation")


@pytest.mark.usefixtures("threads_or_cluster")
class TestDaskCollections:
    def test_one_class_per_partition_and_missing_values_only_in_the_last(self):
        frame = X.fillna({"with_missing": 0}).assign(y=np.arange(len(X)) // 500)
        frame.loc[len(X) - 1, ["smooth", "y"]] = np.nan, 3
        collection = dd.from_pandas(frame, npartitions=3)
        model = create_forest("multiclass").fit(collection.drop(columns="y"), collection.y)
        assert_same_trees(model, create_forest("multiclass").fit(frame.drop(columns="y"), frame.y))
        assert model.classes_.tolist() == [0, 1, 2, 3]

    def test_empty_partitions_and_the_index(self):
        frame = X.assign(y=Y["binary"], partition=np.arange(len(X)) // 300).set_axis(np.arange(len(X)) * 7)
        collection, local_frame = (
            data[data.partition % 2 == 1].drop(columns="partition")
            for data in (dd.from_pandas(frame, npartitions=5), frame)
        )
        model = create_forest("binary").fit(collection.drop(columns="y"), collection.y)
        assert_same_trees(model, create_forest("binary").fit(local_frame.drop(columns="y"), local_frame.y))
        with dask.config.set(scheduler=fail_on_compute):
            labels = model.predict(collection)
            probabilities = model.predict_proba(collection)
        pd.testing.assert_series_equal(
            labels.compute(), pd.Series(model.predict(local_frame), local_frame.index, name="prediction")
        )
        pd.testing.assert_frame_equal(
            probabilities.compute(), pd.DataFrame(model.predict_proba(local_frame), local_frame.index, ["no", "yes"])
        )
        assert model.score(collection, collection.y) == model.score(local_frame, local_frame.y)
        with pytest.raises(DataError, match="no rows"):
            model.fit(collection[collection["count"] < 0].drop(columns="y"), collection[collection["count"] < 0].y)
        with pytest.raises(DataError, match="no feature column 'city'"):
            model.predict(collection.drop(columns="city"))

    @pytest.mark.parametrize("target", ["multiclass", "regression"])
    def test_arrays_with_different_chunks_are_aligned(self, target):
        weights = np.random.default_rng(0).random(len(X))
        features = da.from_array(MATRIX, ((1050, 450), 4))
        y = da.from_array(Y[target], 750)
        dask_weights = da.from_array(weights, ((150, 1350),))
        model = create_forest(target).fit(features, y, dask_weights)
        assert_same_trees(model, create_forest(target).fit(MATRIX, Y[target], weights))
        assert_same_trees(model, create_forest(target).fit(features, Y[target], weights))
        with dask.config.set(scheduler=fail_on_compute):
            results = [model.predict(features), model.apply(features)]
        assert [result.shape for result in results] == [(1500,), (1500, 3)]
        np.testing.assert_equal(dask.compute(*results), (model.predict(MATRIX), model.apply(MATRIX)))

    def test_unknown_chunk_sizes(self):
        is_selected = MATRIX[:, 0] > 0
        all_features = da.from_array(MATRIX, (400, -1))
        features = all_features[all_features[:, 0] > 0]
        y = da.from_array(Y["multiclass"], 333)[da.from_array(is_selected, 333)]
        model = create_forest("multiclass").fit(features, y)
        assert_same_trees(model, create_forest("multiclass").fit(MATRIX[is_selected], Y["multiclass"][is_selected]))
        np.testing.assert_array_equal(model.predict_proba(features).compute(), model.predict_proba(MATRIX[is_selected]))
        with pytest.raises(DataError, match="inconsistent numbers of samples"):
            model.fit(features, Y["multiclass"])

    def test_sparse_blocks(self):
        blocks = da.from_array(MATRIX, (400, -1)).map_blocks(scipy.sparse.csr_array)
        assert_same_trees(*(create_forest("binary").fit(data, Y["binary"]) for data in (blocks, MATRIX)))

    def test_a_shuffle_keeps_rows_with_their_labels(self):
        collection = dd.from_pandas(X.assign(y=X.smooth > 0), npartitions=4).shuffle("city")
        model = create_forest("binary", max_features=None).fit(collection.drop(columns="y"), collection.y)
        assert model.score(X, X.smooth > 0) > 0.99
