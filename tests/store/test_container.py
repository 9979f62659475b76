"""Containers are replaced atomically, and damage to them is detected."""

import errno
import json
from pathlib import Path

import numpy as np
import pytest
import zarr

from daskforest import BinnedStore, ParameterError, StoreError, ingest, load
from daskforest.store import arrays
from daskforest.store.container import FORMAT_VERSIONS, ContainerReader, open_staged_write
from daskforest.store.memory_container import MemoryStagedWrite
from tests.tables import TARGETS, assert_same_trees, create_forest, make_mixed_table

X, Y = make_mixed_table()


@pytest.fixture
def model():
    return create_forest("multiclass", max_depth=6).fit(X, Y["multiclass"])


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


@pytest.mark.parametrize("target", TARGETS)
def test_loaded_model_equals_the_saved_model(target, tmp_path, monkeypatch):
    monkeypatch.setattr(arrays, "CHUNK_BYTES", 1000)  # so that trees straddle chunks
    options = {"max_depth": np.int64(9), "max_bins": 300, "categorical_features": ["count"], "max_features": 0.5}
    model = create_forest(target, **options).fit(X, Y[target])
    model.save(tmp_path / "m")
    loaded = load(tmp_path / "m")
    assert_same_trees(model, loaded)
    assert (type(loaded), loaded.get_params()) == (type(model), model.get_params())
    np.testing.assert_array_equal(loaded.predict(X), model.predict(X), strict=True)
    np.testing.assert_array_equal(loaded.feature_importances_, model.feature_importances_)


def test_model_records_its_random_seed(tmp_path):
    model = create_forest("binary", random_state=None).fit(X, Y["binary"])
    model.save(tmp_path / "m")
    assert_same_trees(model, load(tmp_path / "m").fit(X, Y["binary"]))


def test_zarr_alone_can_read_a_model(model, tmp_path):
    model.save(tmp_path / "m")
    root = zarr.open_group(tmp_path / "m", mode="r")
    generation = root[root.attrs["daskforest"]["generation"]]
    np.testing.assert_array_equal(generation["leaves"][:], model.forest_.trees.leaves)
    assert {array.dtype.kind for _, array in generation.arrays()} == set("uif")


def test_saving_again_replaces_the_model_and_keeps_other_files(model, tmp_path):
    create_forest("regression").fit(X, Y["regression"]).save(tmp_path)
    (tmp_path / "notes.txt").write_text("user data")
    model.save(tmp_path)
    assert_same_trees(model, load(tmp_path))
    assert sorted(path.name[:2] for path in tmp_path.iterdir()) == ["g-", "no", "za"]


@pytest.mark.parametrize("existing_type", ["file", "directory", "zarr", "store"])
def test_saving_never_overwrites_anything_else(existing_type, model, tmp_path):
    path = tmp_path / "existing"
    if existing_type == "zarr":
        zarr.create_group(path)
    elif existing_type == "store":
        ingest(X, Y["binary"], store=path)
    else:
        file = path if existing_type == "file" else path / "thesis.txt"
        file.parent.mkdir(exist_ok=True)
        file.write_text("user data")
    original_files = read_files(tmp_path)
    with pytest.raises(StoreError, match="is not a daskforest model, so it is not replaced"):
        model.save(path)
    assert read_files(tmp_path) == original_files


@pytest.mark.parametrize("is_first_save", [True, False])
def test_failed_save_leaves_the_path_unchanged(is_first_save, model, tmp_path, monkeypatch):
    if not is_first_save:
        model.save(tmp_path / "m")
    original_files = read_files(tmp_path)

    write_chunk = arrays.ChunkedArray.write_chunk

    def write_until_disk_is_full(array, index, rows):
        if array.directory.name != "starts":
            return write_chunk(array, index, rows)
        if not is_first_save:
            assert_same_trees(model, load(tmp_path / "m"))  # a concurrent reader
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(arrays.ChunkedArray, "write_chunk", write_until_disk_is_full)
    with pytest.raises(OSError, match="No space left"):
        model.save(tmp_path / "m")
    assert read_files(tmp_path) == original_files
    assert len(list(tmp_path.iterdir())) == (not is_first_save)


DAMAGE = {
    "deleted": Path.unlink,
    "truncated": lambda path: path.write_bytes(path.read_bytes()[:-9]),
    "altered": lambda path: path.write_bytes(path.read_bytes().replace(b"1", b"2", 1)[:-1] + b"\x55"),
}


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize("content", ["model", "store"])
def test_damage_to_any_file_is_an_error(content, damage, model, tmp_path):
    if content == "model":
        model.save(tmp_path)
    else:
        ingest(X, Y["multiclass"], store=tmp_path)
    for path, original_content in read_files(tmp_path).items():
        if path.parent.name.startswith("g-"):
            continue  # the generation's group metadata, which only other Zarr readers need
        DAMAGE[damage](path)
        component = path.relative_to(tmp_path).parts[1:2] or ["zarr.json"]
        with pytest.raises(StoreError, match=f"damaged.*{component[0]}|{component[0]} is damaged"):
            load(tmp_path) if content == "model" else model.fit(BinnedStore(tmp_path))
        path.write_bytes(original_content)


def rewrite_manifest(directory, **changes):
    root = json.loads((directory / "zarr.json").read_text())
    root["attributes"]["daskforest"].update(changes)
    (directory / "zarr.json").write_text(json.dumps(root))


def test_edited_or_newer_manifest_is_rejected(model, tmp_path):
    model.save(tmp_path)
    rewrite_manifest(tmp_path, scale_bits=3)
    with pytest.raises(StoreError, match="checksum does not match"):
        load(tmp_path)
    rewrite_manifest(tmp_path, format_version=99)
    with pytest.raises(StoreError, match="format version 99"):
        load(tmp_path)


@pytest.mark.parametrize(
    ("array", "index", "value"),
    [
        ("splits", "feature", 999),
        ("splits", "n_left", 10**6),
        ("splits", "rule", 2**31 + 2),
        ("leaves", (0, 1), 99),
        ("mixtures", (0, 0), -1),
    ],
)
def test_trees_with_out_of_range_indices_are_rejected(array, index, value, model, tmp_path):
    getattr(model.forest_.trees, array)[index] = value
    model.save(tmp_path)
    with pytest.raises(StoreError, match="is damaged: its trees"):
        load(tmp_path)


def test_invalid_path_raises_a_specific_error(model, tmp_path):
    with pytest.raises(StoreError, match="no such model"):
        load(tmp_path / "typo")
    with pytest.raises(StoreError, match="is a daskforest store, not a model"):
        load(ingest(X, Y["binary"], store=tmp_path / "s").path)
    with pytest.raises(ParameterError, match=r"^s3:// URLs must hold no password[^@]*$"):
        model.save("s3://key:secret@bucket/model")


@pytest.mark.parametrize(("content_version", "expected_version"), [(3, 6), (7, 7)])
def test_text_formats_never_lower_the_format_version(content_version, expected_version, tmp_path, monkeypatch):
    monkeypatch.setitem(FORMAT_VERSIONS, "model", (*FORMAT_VERSIONS["model"], 7))
    with open_staged_write(tmp_path / "m", "model") as staged_write:
        staged_write.manifest.update(format_version=content_version, schema={"parsing": {}})
    assert ContainerReader(tmp_path / "m", "model").manifest["format_version"] == expected_version


def test_memory_container_accepts_chunks_in_any_order():
    staged_write = MemoryStagedWrite()
    values = np.arange(10).reshape(5, 2)
    array = staged_write.create_array("values", values.shape, values.dtype, chunk_rows=2)
    for index in (2, 0, 1):
        array.write_chunk(index, values[2 * index : 2 * index + 2])
    np.testing.assert_array_equal(staged_write.to_serialized_model()["arrays"]["values"], values, strict=True)
