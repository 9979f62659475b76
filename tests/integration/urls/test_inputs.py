"""A table at a URL gives the same model as on a local disk."""

import gzip
import io
import uuid

import fsspec
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import zarr
from sklearn.datasets import dump_svmlight_file

from daskforest import BinnedStore, ingest, load
from daskforest.core.filesystem import get_file_signature
from daskforest.core.paths import resolve_location
from tests.integration.urls.server import BUCKET, strip_scheme
from tests.tables import assert_same_trees, create_forest


def serialize_libsvm(rows):
    file = io.BytesIO()
    dump_svmlight_file(rows[["smooth", "count", "rare_0"]], rows.label == "yes", file)
    return file.getvalue()


SERIALIZERS = {
    "parquet": lambda rows: rows.to_parquet(index=False, row_group_size=150),
    "csv": lambda rows: rows.to_csv(index=False).encode(),
    "csv.gz": lambda rows: gzip.compress(rows.to_csv(index=False).encode()),
    "svm": serialize_libsvm,
}


def fit_on_files(data, tmp_path, work_dir=None):
    store = ingest(data, target="label", store=tmp_path / "store.zarr", work_dir=work_dir)
    return create_forest("binary").fit(store)


@pytest.mark.slow
@pytest.mark.parametrize("suffix", SERIALIZERS)
def test_files_directories_and_globs_give_the_same_model(suffix, url, s3, table, tmp_path):
    local_directory = tmp_path / "data"
    local_directory.mkdir()
    rows_by_name = {f"part-2.{suffix}": table[:300], f"part-10.{suffix}": table[300:]}
    for name, rows in rows_by_name.items():
        content = SERIALIZERS[suffix](rows)
        (local_directory / name).write_bytes(content)
        s3.pipe_file(f"{url}/data/{name}", content)
    # These are not inputs: a success marker, a file under a longer prefix, and the S3 console's directory marker.
    s3.pipe_file(f"{url}/data/_SUCCESS", b"")
    s3.pipe_file(f"{url}/data2/part-3.{suffix}", content)
    s3.call_s3("put_object", Bucket=BUCKET, Key=f"{url.rpartition('/')[2]}/data/")

    expected = fit_on_files(local_directory, tmp_path)
    assert_same_trees(expected, fit_on_files([f"{url}/data/{name}" for name in rows_by_name], tmp_path))
    assert_same_trees(expected, fit_on_files(f"{url}/data/", tmp_path))
    assert_same_trees(expected, fit_on_files(f"{url}/d?ta/*", tmp_path, work_dir=f"{url}/work"))
    assert not s3.exists(f"{url}/work")


def test_partition_directories_become_a_column(url, s3, table, tmp_path):
    for flag, rows in table.groupby("flag"):
        s3.pipe_file(f"{url}/on={int(flag)}/a b#1.parquet", rows.to_parquet(index=False))
    for data in (url, f"{url}/on=*", f"{url}/**/*.parquet"):
        metadata = fit_on_files(data, tmp_path).forest_.metadata
        assert metadata.n_rows == len(table)
        assert metadata.schema.column_names[-1] == "on"


@pytest.mark.parametrize("suffix", ["parquet", "csv"])
def test_a_file_is_read_over_http_and_its_signature_follows_its_content(
    suffix, url, server, s3, features, table, model
):
    http_url = f"{server.endpoint}/{strip_scheme(url)}/rows.{suffix}"
    signatures = []
    for rows in (table[:10], table):
        s3.pipe_file(f"{url}/rows.{suffix}", SERIALIZERS[suffix](rows), ACL="public-read")
        signatures.append(get_file_signature(resolve_location(http_url)))
        assert get_file_signature(resolve_location(http_url)) == signatures[-1]
    assert signatures[0] != signatures[1]
    np.testing.assert_array_equal(model.predict(http_url), model.predict(features))


def test_a_remote_zarr_array_gives_the_same_model(url, table):
    X = table[["smooth", "with_missing", "count"]].to_numpy()
    zarr.create_array(f"{url}/X.zarr", data=X, chunks=(200, 3))
    model = create_forest("binary").fit(zarr.open_array(f"{url}/X.zarr", mode="r"), table.label)
    assert_same_trees(model, create_forest("binary").fit(X, table.label))


@pytest.mark.parametrize("is_sparse", [False, True])
def test_a_remote_store_gives_the_same_model(is_sparse, url, features, table):
    X = scipy.sparse.random_array((600, 40), density=0.05, rng=0).tocsr() if is_sparse else features
    store_url = f"{url}/store.zarr"
    ingest(X, table.label, store=store_url)
    assert (BinnedStore(store_url).n_entries is not None) == is_sparse
    assert_same_trees(create_forest("binary").fit(store_url), create_forest("binary").fit(X, table.label))


def test_threads_train_and_predict_on_the_memory_file_system(run, features, table):
    filesystem = fsspec.filesystem("memory")
    root_url = f"memory://{uuid.uuid4().hex}"
    model_url = f"{root_url}/model.zarr"
    rows = pd.concat([table] * 50)
    filesystem.pipe_file(f"{root_url}/data/rows.parquet", rows.to_parquet(index=False, row_group_size=500))
    filesystem.pipe_file(f"{root_url}/new.csv", SERIALIZERS["csv"](table))
    execution_options = ["--threads", 2, "--work-dir", f"{root_url}/work"]
    training_options = ["--target", "label", "--model", model_url, "--trees", 3, "--seed", 0]

    for _ in range(2):  # the second run replaces the model
        status, _, log = run("train", f"{root_url}/data/*.parquet", *training_options, *execution_options)
        assert status == 0, log
    expected = create_forest("binary").fit(rows.drop(columns="label"), rows.label)
    assert_same_trees(load(model_url), expected)

    output_url = f"{root_url}/out.csv"
    status, _, log = run("predict", model_url, f"{root_url}/new.csv", "--output", output_url, *execution_options)
    assert status == 0, log
    np.testing.assert_array_equal(pd.read_csv(output_url).prediction, expected.predict(features))
    assert filesystem.find(f"{root_url}/work") == []
    assert len(filesystem.ls(model_url)) == 2  # the manifest and one generation
    filesystem.rm(root_url, recursive=True)
