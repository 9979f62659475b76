"""Saved experts load unchanged, and a damaged or malicious model is rejected without running code."""

import io
import json
import os
import pickle
import shutil
import zipfile
from pathlib import Path

import numpy as np
import pytest
import skops.io
import zarr
from sklearn.linear_model import Lasso, Ridge
from sklearn.tree import DecisionTreeRegressor

from daskforest import StoreError, load
from daskforest.learners.experts import array_codec, storage
from daskforest.store.container import ContainerReader
from tests.learners.experts.regional_table import (
    LABELS,
    X_TEST,
    X,
    Y,
    assert_same_experts,
    create_classifier,
    create_regressor,
)

CANDIDATES = ["linear", {"learner": "tree", "max_depth": 4}, Lasso(0.02)]


@pytest.fixture(scope="module")
def model():
    """A model with a constant, a linear, a tree and an external expert."""
    step_function = 30 + np.sign(X.east)
    noise = np.random.default_rng(0).normal(size=len(X))
    y = np.select([X.east > 6, X.north > 6], [np.where(X.north > 6, Y, noise - 30), step_function], 0)
    return create_regressor(CANDIDATES, partition="output", gate="stack", n_folds=2, region_rows=100).fit(X, y)


def test_a_loaded_model_equals_the_saved_model(model, tmp_path, monkeypatch):
    boosted = create_classifier({"learner": "boosting", "max_iter": 3}, gate="average").fit(X, LABELS)
    assert set(model.regions_["expert"]) == {"constant", "linear", "tree", "Lasso"}
    for saved in (model, boosted):
        assert_same_experts(saved, pickle.loads(pickle.dumps(saved)))
        saved.save(tmp_path / "m")
        load(tmp_path / "m")  # loads the kernels first, because Numba's cache uses pickle
        with monkeypatch.context() as patch:
            patch.setattr(pickle, "loads", None)
            loaded = load(tmp_path / "m")
        assert_same_experts(saved, loaded)
        assert repr(loaded) == repr(saved)
    root = zarr.open_group(tmp_path / "m", mode="r")
    manifest = root.attrs["daskforest"]
    assert manifest["format_version"] == 4
    assert root[manifest["generation"]]["expert_facts"][::3].tolist() == boosted.regions_["rows"].tolist()


def test_a_model_of_format_4_still_opens(tmp_path):
    """The archive holds stacked linear, tree and constant experts, and their predictions. Never regenerate it."""
    shutil.unpack_archive(Path(__file__).with_name("format-4.zip"), tmp_path)
    np.testing.assert_allclose(load(tmp_path / "model").predict(X_TEST[:200]), np.load(tmp_path / "predictions.npy"))


@pytest.mark.slow
def test_damage_to_any_chunk_is_an_error(model, tmp_path):
    model.save(tmp_path)
    chunks = [path for path in tmp_path.glob("*/*/c/**/*") if path.is_file()]
    assert len(chunks) > 25
    for chunk in chunks:
        content = chunk.read_bytes()
        chunk.write_bytes(content[:-5] + bytes([content[-5] ^ 1]) + content[-4:])
        with pytest.raises(StoreError, match="damaged"):
            load(tmp_path)
        chunk.write_bytes(content)


@pytest.mark.parametrize(
    "name",
    [
        *("design_gappy", "design_levels", "space_columns", "region_experts", "stack_neighbours"),
        *("expert_facts", "expert_forests", "expert_starts", "expert_splits", "expert_skops_starts"),
        *("partition_forests", "partition_splits"),
    ],
)
def test_an_index_out_of_range_is_reported_with_its_array(name, model, tmp_path, monkeypatch):
    """The values change after their checksums are verified, as if the checksums had been recomputed."""
    model.save(tmp_path)
    read_array = ContainerReader.read_array

    def read_modified_array(reader, array_name):
        array = read_array(reader, array_name)
        return array + np.uint8(99) if array_name == name else array

    monkeypatch.setattr(ContainerReader, "read_array", read_modified_array)
    with pytest.raises(StoreError, match=f"damaged.*'{name}'.*expected"):
        load(tmp_path)


def test_a_wrong_shape_is_reported_with_the_expected_shape(model, tmp_path, monkeypatch):
    def write_transposed_means(staged_write, arrays):
        arrays = {name: array.T if name == "expert_means" else array for name, array in arrays.items()}
        array_codec.write_flat_arrays(staged_write, arrays)

    monkeypatch.setattr(storage, "write_flat_arrays", write_transposed_means)
    model.save(tmp_path)
    n_experts = len(model.forest_.experts)
    message = rf"array 'expert_means' has shape \(1, {n_experts}\), expected \({n_experts}, 1\)"
    with pytest.raises(StoreError, match=message):
        load(tmp_path)


class MkdirOnUnpickle:
    """Creates a directory when it is unpickled, which shows that code was run."""

    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


def replace_archive_type(content, module, name):
    """Return a skops archive that claims to contain another type."""
    modified = io.BytesIO()
    with zipfile.ZipFile(io.BytesIO(content)) as source, zipfile.ZipFile(modified, "w") as archive:
        schema = json.loads(source.read("schema.json")) | {"__module__": module, "__class__": name}
        archive.writestr("schema.json", json.dumps(schema))
    return modified.getvalue()


@pytest.mark.parametrize("payload", ["pickle", "function", "import"])
def test_a_malicious_estimator_runs_no_code(payload, model, tmp_path, monkeypatch):
    marker_path = tmp_path / "marker"
    (tmp_path / "untrusted_module.py").write_text(f"import os\nos.mkdir({str(marker_path)!r})")
    monkeypatch.syspath_prepend(tmp_path)
    estimator = Ridge()
    estimator.predict = os.mkdir
    content = {
        "pickle": pickle.dumps(MkdirOnUnpickle(marker_path)),
        "function": skops.io.dumps(estimator),
        "import": replace_archive_type(skops.io.dumps(Ridge()), "untrusted_module", "Expert"),
    }[payload]
    monkeypatch.setattr(array_codec, "serialize_estimator", lambda _: np.frombuffer(content, np.uint8))
    model.save(tmp_path / "m")
    with pytest.raises(StoreError, match="damaged" if payload == "pickle" else "not trusted"):
        load(tmp_path / "m")
    assert not marker_path.exists()


def test_untrusted_types_load_once_they_are_trusted(run):
    model = create_regressor(DecisionTreeRegressor(max_depth=2), region_rows=600).fit(X, Y)
    model.save("m")
    with pytest.raises(StoreError, match=r"not trusted: sklearn\.tree\._tree\.Tree\."):
        load("m")
    assert_same_experts(model, load("m", trusted=["sklearn.tree._tree.Tree"]))
    X_TEST.to_parquet("new.parquet")
    predict_arguments = ["predict", "m", "new.parquet", "--output", "p.csv"]
    assert "--trust" in run(*predict_arguments)[2]
    assert run(*predict_arguments, "--trust", "sklearn.tree._tree.Tree")[0] == 0
    assert "DecisionTreeRegressor=2" in run("info", "m")[1]
