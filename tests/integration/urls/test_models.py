"""Saving, replacing, loading and applying a model at a URL."""

import io
import json
import pickle
import uuid

import fsspec
import numpy as np
import pandas as pd
import pytest
from upath import UPath

from daskforest import StoreError, load
from daskforest.core.filesystem import TRANSFER_BUFFER_BYTES, open_atomic_write, remove_path
from daskforest.core.paths import resolve_location
from daskforest.model import storage
from tests.integration.urls.server import SECRET, strip_scheme
from tests.tables import assert_same_trees, create_forest


@pytest.fixture(params=["s3", "memory"])
def filesystem_and_url(request, url, s3):
    if request.param == "s3":
        return s3, url
    return fsspec.filesystem("memory"), f"memory://{uuid.uuid4().hex}"


def test_a_save_replaces_the_old_generation(url, s3, model, other_model):
    model.save(f"{url}/model")
    other_model.save(f"{url}/model")
    assert_same_trees(load(f"{url}/model/"), other_model)
    assert len(s3.ls(f"{url}/model")) == 2  # the manifest and one generation


@pytest.mark.parametrize("key", ["model", "model/notes.txt", "model/zarr.json"])
def test_a_save_does_not_overwrite_unrelated_objects(key, url, s3, model):
    s3.pipe_file(f"{url}/{key}", b"{}")
    with pytest.raises(StoreError, match="is not replaced"):
        model.save(f"{url}/model")
    assert s3.cat(s3.find(url)) == {f"{strip_scheme(url)}/{key}": b"{}"}


@pytest.mark.parametrize("name", ["model", "model*", "model[2]"])
@pytest.mark.parametrize("child_path", ["", "/c/0"])
def test_removal_keeps_paths_with_a_similar_name(name, child_path, filesystem_and_url):
    filesystem, url = filesystem_and_url
    sibling_urls = [f"{url}/model2{child_path}", f"{url}/model.daskforest-checkpoint"]
    for file_url in (f"{url}/{name}{child_path}", *sibling_urls):
        filesystem.pipe_file(file_url, b"1")
    for _ in range(2):  # removal is idempotent
        remove_path(resolve_location(f"{url}/{name}"))
    assert len(filesystem.find(url)) == 2
    assert all(map(filesystem.exists, sibling_urls))


@pytest.mark.parametrize("n_bytes", [0, TRANSFER_BUFFER_BYTES + 1])
def test_an_interrupted_write_keeps_the_old_file(n_bytes, filesystem_and_url):
    def write_and_interrupt():
        with open_atomic_write(resolve_location(f"{url}/file")) as file:
            file.write(bytes(n_bytes))
            raise KeyboardInterrupt

    filesystem, url = filesystem_and_url
    filesystem.pipe_file(f"{url}/file", b"old")
    with pytest.raises(KeyboardInterrupt):
        write_and_interrupt()
    assert [filesystem.cat_file(path) for path in filesystem.find(url)] == [b"old"]


def test_info_and_evaluate_read_from_urls(run, saved_urls, features, table, model):
    summary = json.loads(run("info", saved_urls.model, "--json")[1])
    assert summary["fingerprint"] == model.forest_.fingerprint()
    assert summary["disk_bytes"] > 0
    scores = json.loads(run("evaluate", saved_urls.model, saved_urls.table, "--target", "label", "--json")[1])
    assert scores["accuracy"] == pytest.approx(model.score(features, table.label))


@pytest.mark.parametrize("suffix", ["parquet", "csv", "csv.gz"])
def test_predictions_are_written_to_a_url(suffix, run, url, s3, saved_urls, features, model):
    output_url = f"{url}/out.{suffix}"
    status, _, log = run("predict", saved_urls.model, saved_urls.table, "--output", output_url, "--proba")
    assert status == 0, log
    content = io.BytesIO(s3.cat_file(output_url))
    if suffix == "parquet":
        predictions = pd.read_parquet(content)
    else:
        predictions = pd.read_csv(content, compression="gzip" if suffix == "csv.gz" else None)
    np.testing.assert_allclose(predictions.proba_yes, model.predict_proba(features)[:, 1])


def test_an_output_must_not_be_an_input_or_inside_a_model(run, saved_urls):
    command = ["predict", saved_urls.model, saved_urls.table, "--output"]
    assert "also an input" in run(*command, saved_urls.table)[2]
    assert "inside the daskforest model" in run(*command, f"{saved_urls.model}/zarr.json")[2]


@pytest.mark.slow
def test_the_credentials_of_a_upath_are_used_but_not_stored(url, server, features, table, monkeypatch):
    path = UPath(f"{url}/model.zarr", key="explicit", secret=SECRET, endpoint_url=server.endpoint)
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    fitted_model = create_forest("binary").fit(features, table.label, save_to=path)
    monkeypatch.setattr(storage, "MAX_LOADED_BUDGET_FRACTION", 0)
    streamed_model = load(path)
    assert SECRET not in str(streamed_model.forest_.path)
    assert SECRET.encode() not in pickle.dumps([fitted_model, streamed_model])
    assert_same_trees(fitted_model, streamed_model)
