"""Decoders report a missing, mistyped or unknown manifest key, and encoders reproduce released manifests."""

import json
import shutil
from pathlib import Path

import pytest

from daskforest.api.models import open_model
from daskforest.core.errors import StoreError
from daskforest.model.codec import encode_metadata, encode_tree_scales
from daskforest.store.container import ContainerReader, compute_json_digest
from daskforest.store.schema_codec import encode_schema


def extract_model(format_version, model_name, output_directory):
    shutil.unpack_archive(Path(__file__).with_name(f"format-{format_version}.zip"), output_directory)
    return output_directory / model_name


@pytest.mark.parametrize(
    ("format_version", "model_name", "expected_kind"),
    [
        (1, "classifier", "forest"),
        (1, "regressor", "forest"),
        (2, "rotations", "forest"),
        (3, "boosted", "boosting"),
        (5, "evolved", "evolution"),
        (6, "parsed", "forest"),
    ],
)
def test_encoders_reproduce_released_manifest(format_version, model_name, expected_kind, tmp_path):
    path = extract_model(format_version, model_name, tmp_path)
    manifest = ContainerReader(path, "model").manifest
    metadata = open_model(path).metadata
    schema_values, _ = encode_schema(metadata.schema)
    encoded = encode_metadata(metadata) | encode_tree_scales(metadata) | {"schema": schema_values}
    assert encoded.pop("kind") == expected_kind  # these releases did not write the key
    content_version = encoded.pop("format_version")
    assert format_version == (6 if "parsing" in schema_values else content_version)
    assert json.dumps(encoded) == json.dumps({key: manifest[key] for key in encoded})


@pytest.mark.parametrize(
    ("edit_manifest", "expected_message"),
    [
        (lambda manifest: manifest.pop("seed"), "key 'seed' is missing; expected int"),
        (lambda manifest: manifest.update(n_rows=True), "key 'n_rows' is True; expected int"),
        (lambda manifest: manifest["growth"].pop("max_depth"), "key 'growth.max_depth' is missing"),
        (lambda manifest: manifest["growth"].update(depth=1), "key 'growth.depth' is unknown"),
        (lambda manifest: manifest["schema"].update(pooled=["0"]), r"key 'schema.pooled\[0\]' is '0'; expected int"),
        (lambda manifest: manifest.update(kind="network"), "key 'kind' is 'network'; expected 'forest'"),
        (lambda manifest: manifest.update(kind="boosting"), "key 'kind' is 'boosting'; expected 'forest'"),
    ],
)
def test_invalid_manifest_raises_store_error(edit_manifest, expected_message, tmp_path):
    path = extract_model(1, "classifier", tmp_path)
    metadata = json.loads((path / "zarr.json").read_text())
    manifest = metadata["attributes"]["daskforest"]
    del manifest["sha256"]
    edit_manifest(manifest)
    manifest["sha256"] = compute_json_digest(manifest)
    (path / "zarr.json").write_text(json.dumps(metadata))
    with pytest.raises(StoreError, match=f"is damaged: .*{expected_message}"):
        open_model(path)
