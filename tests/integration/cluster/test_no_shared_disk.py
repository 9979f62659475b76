"""Workers that cannot access the coordinator's disk keep the blocks and buckets in their memory."""

import dask.array as da
import dask.dataframe as dd
import numpy as np
import pytest
import scipy.sparse
from distributed import get_task_stream

from daskforest import ResourceError, ingest
from tests.tables import assert_same_trees, create_forest, list_task_names, make_mixed_table

X, Y = make_mixed_table()
X_NUMERIC = X.select_dtypes("number").to_numpy()

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("private_temp_directory")]


def create_inputs(input_type, y):
    """Return X and y for the fit on the cluster, and the same X in memory for the reference fit."""
    if input_type == "frame":
        return X, da.from_array(y, 400), X
    if input_type == "dask frame":
        return dd.from_pandas(X, npartitions=5), y, X
    if input_type == "dask array":
        return da.from_array(X_NUMERIC, (700, 4)), da.from_array(y, 400), X_NUMERIC
    X_sparse = scipy.sparse.csr_array(np.nan_to_num(X_NUMERIC))
    return X_sparse, y, X_sparse


@pytest.mark.parametrize("input_type", ["frame", "sparse", "dask frame", "dask array"])
@pytest.mark.parametrize("target", ["multiclass", "regression"])
@pytest.mark.parametrize("strategy", ["in memory", "level passes"])
def test_the_model_equals_that_of_a_local_fit(input_type, target, strategy, client, request, tmp_path):
    features, y, local_features = create_inputs(input_type, Y[target])
    expected = create_forest(target, n_estimators=12, oob_score=True).fit(local_features, Y[target])
    expected_task_names = {"grow_trees"}
    if strategy == "level passes":
        request.getfixturevalue("force_level_passes")
        expected_task_names = {"select_buckets", "grow_subtrees"}  # with a shared disk, no task selects buckets
    with client.as_current(), get_task_stream(client) as task_stream:
        model = create_forest(target, n_estimators=12, oob_score=True).fit(features, y)
    assert_same_trees(expected, model)
    assert model.oob_score_ == pytest.approx(expected.oob_score_)
    assert expected_task_names <= list_task_names(task_stream)
    assert list(tmp_path.iterdir()) == []


def test_a_dask_collection_is_scored_on_the_workers(client):
    model = create_forest("binary").fit(X, Y["binary"])
    with client.as_current():
        assert model.score(dd.from_pandas(X, npartitions=4), Y["binary"]) == model.score(X, Y["binary"])


def test_an_inaccessible_path_is_rejected_before_any_task_runs(client, private_temp_directory, tmp_path):
    X.assign(y=Y["binary"]).to_csv(tmp_path / "table.csv", index=False)
    with (
        client.as_current(),
        get_task_stream(client) as task_stream,
        pytest.raises(ResourceError, match=f"worker .* cannot access {private_temp_directory}.*work_dir"),
    ):
        ingest(tmp_path / "table.csv", target="y", store=tmp_path / "store")
    assert task_stream.data == []


def test_a_table_larger_than_the_worker_memory_is_rejected_with_both_remedies(client):
    features = np.random.default_rng(0).random((600_000, 30), np.float32)
    with client.as_current(), pytest.raises(ResourceError, match="raise memory_limit, or give a work directory"):
        create_forest("binary", memory_limit="30MB").fit(features, features[:, 0] > 0.5)
