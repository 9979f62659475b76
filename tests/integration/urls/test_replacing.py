"""Saves and outputs on file systems whose rename does not overwrite, or whose writes commit on close."""

import gc
import uuid

import fsspec
import pandas as pd
import pyarrow as pa
import pytest
from fsspec.implementations.memory import MemoryFile, MemoryFileSystem
from fsspec.registry import _registry
from fsspec.spec import AbstractBufferedFile

from daskforest import DaskforestError, load
from daskforest.cli.output import open_table_writer
from daskforest.core.paths import resolve_location
from tests.tables import assert_same_trees


class CommitOnCloseFile(AbstractBufferedFile):
    def _upload_chunk(self, final=False):
        if final:
            self.fs.pipe_file(self.path, self.buffer.getvalue())
        return final


class CommitOnCloseFileSystem(MemoryFileSystem):
    """Like adlfs, it ignores `autocommit`."""

    protocol = "abfs"
    root_marker = ""

    @classmethod
    def _strip_protocol(cls, path):
        return path.removeprefix("abfs://").rstrip("/")

    def _open(self, path, mode="rb", **options):
        if mode == "wb":
            return CommitOnCloseFile(self, path, mode)
        return super()._open(path, mode)

    def pipe_file(self, path, value, **_):
        MemoryFile(self, path, value).commit()


@pytest.fixture
def memory_url():
    url = f"memory://{uuid.uuid4().hex}"
    yield url
    fsspec.filesystem("memory").rm(url, recursive=True)


def patch_rename(monkeypatch, before_rename=lambda source, target: None, raises_error=False):
    """Make the rename of memory:// keep an existing target: silently as in WebHDFS, or with an error as in SMB."""

    def rename_file(self, source, target):
        before_rename(source, target)
        if not self.exists(target):
            self.cp_file(source, target)
            self.rm_file(source)
        elif raises_error:
            raise FileExistsError(target)

    monkeypatch.setattr(MemoryFileSystem, "mv", rename_file)


def list_names(url):
    return sorted(path.name for path in resolve_location(url).iterdir())


@pytest.mark.parametrize("raises_error", [False, True])
def test_a_second_save_and_output_replace_the_first(
    raises_error, memory_url, run, table, model, other_model, monkeypatch
):
    patch_rename(monkeypatch, raises_error=raises_error)
    table.to_csv("rows.csv", index=False)
    for saved_model in (model, other_model):
        saved_model.save(f"{memory_url}/model")
        assert_same_trees(load(f"{memory_url}/model"), saved_model)
        assert run("predict", f"{memory_url}/model", "rows.csv", "--output", f"{memory_url}/out[1].csv")[0] == 0
        with resolve_location(f"{memory_url}/out[1].csv").open("rb") as file:
            assert pd.read_csv(file).prediction.tolist() == saved_model.predict(table).tolist()
    assert list_names(memory_url) == ["model", "out[1].csv"]
    assert len(list_names(f"{memory_url}/model")) == 2


def test_the_old_model_is_readable_during_and_after_a_failed_replacement(memory_url, model, other_model, monkeypatch):
    def fail_between_renames(source, target):
        is_new_manifest = source.endswith(".partial") and target.endswith("model/zarr.json")
        if is_new_manifest and not resolve_location(manifest_url).exists():
            loaded_models.append(load(f"{memory_url}/model"))
            raise ConnectionError("the connection was lost")

    manifest_url = f"{memory_url}/model/zarr.json"
    loaded_models = []
    model.save(f"{memory_url}/model")
    expected_names = list_names(f"{memory_url}/model")
    patch_rename(monkeypatch, fail_between_renames)
    with pytest.raises(DaskforestError, match="the connection was lost"):
        other_model.save(f"{memory_url}/model")
    assert_same_trees(loaded_models[0], model)
    assert_same_trees(load(f"{memory_url}/model"), model)
    assert list_names(f"{memory_url}/model") == expected_names


def test_the_old_model_is_kept_if_the_rename_loses_the_new_manifest(memory_url, model, other_model, monkeypatch):
    original_rename = MemoryFileSystem.mv

    def discard_manifest(self, source, target):
        if target.endswith("model/zarr.json"):
            self.rm_file(source)
        else:
            original_rename(self, source, target)

    model.save(f"{memory_url}/model")
    monkeypatch.setattr(MemoryFileSystem, "mv", discard_manifest)
    with pytest.raises(DaskforestError, match=r"zarr\.json was not replaced"):
        other_model.save(f"{memory_url}/model")
    assert_same_trees(load(f"{memory_url}/model"), model)


@pytest.mark.parametrize("protocol", ["abfs", "s3"])
@pytest.mark.parametrize("name", ["out.csv", "out.csv.gz", "out.parquet"])
def test_a_failed_output_keeps_the_old_file(protocol, name, url, monkeypatch):
    def write_output(batch, error=None):
        with open_table_writer(output_url, batch.schema, False, 1) as write_batch:
            write_batch(batch)
            write_batch(batch)
            if error:
                raise error

    monkeypatch.setitem(_registry, "abfs", CommitOnCloseFileSystem)
    directory_url = url.replace("s3", protocol, 1)
    output_url = f"{directory_url}/{name}"
    write_output(pa.record_batch({"a": [1, 2]}))
    content = resolve_location(output_url).read_bytes()
    with pytest.raises(KeyboardInterrupt):
        write_output(pa.record_batch({"a": [3]}), KeyboardInterrupt)
    gc.collect()  # fsspec closes a file when it is collected
    assert resolve_location(output_url).read_bytes() == content
    assert list_names(directory_url) == [name]
