"""`daskforest migrate` converts the pickles of 0.6.0, and runs nothing that a file names.

pickles-0.6.0.zip was written by that release, and must never be regenerated. Its index.json lists each file with input
rows and with the fingerprint and outputs that 0.6.0 gave. The same applies to pickles-0.6.0-wrapped.zip, whose
estimators are inside other objects. It has expected.json, and the script that wrote it.
"""

import bz2
import gzip
import io
import json
import lzma
import os
import pickle
import pickletools
import sys
import tracemalloc
import zipfile
import zlib
from functools import partial
from pathlib import Path

import joblib
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from sklearn.base import clone

import daskforest
from daskforest import RandomForestClassifier, ResourceError, StoreError, load
from daskforest.estimators.migration import convert_legacy_pickle
from daskforest.estimators.pickle_migration import migrate_pickle

ARCHIVE = zipfile.ZipFile(io.BytesIO(Path(__file__).with_name("pickles-0.6.0.zip").read_bytes()))
ENTRIES = json.loads(ARCHIVE.read("index.json"))["models"]
FOREST_PICKLE = ARCHIVE.read("models/forest-classifier.pkl")
FOREST_JOBLIB = ARCHIVE.read("models/forest-classifier-table.joblib")
SKLEARN_TREE = "sklearn.tree._tree.Tree"
WRAPPED_ARCHIVE = zipfile.ZipFile(io.BytesIO(Path(__file__).with_name("pickles-0.6.0-wrapped.zip").read_bytes()))
EXPECTED = json.loads(WRAPPED_ARCHIVE.read("expected.json"))
TABLE = pd.DataFrame(EXPECTED["table"])
X = TABLE[["a", "b"]].to_numpy()


@pytest.fixture
def migrate(run, tmp_path):
    """Return a function that migrates a file's content to tmp_path / "model", and returns (status, stdout, stderr)."""

    def run_migrate(content, *options):
        (tmp_path / "old.pkl").write_bytes(content)
        return run("migrate", "old.pkl", "--model", "model", *options)

    return run_migrate


@pytest.fixture
def get_migration_error(migrate, tmp_path):
    """Return a function that checks that a migration fails with one line and saves nothing, and returns that line."""

    def run_failing_migration(content, *options):
        status, _, error_output = migrate(content, *options)
        assert (status, error_output.count("\n")) == (1, 1), error_output
        assert [path.name for path in tmp_path.iterdir()] == ["old.pkl"]
        return error_output

    return run_failing_migration


def read_input(entry):
    file = io.BytesIO(ARCHIVE.read(entry["input"]))
    if entry["input_kind"] == "dense":
        return np.load(file)["X"]
    return scipy.sparse.load_npz(file) if entry["input_kind"] == "sparse" else pd.read_parquet(file)


@pytest.mark.parametrize("entry", ENTRIES, ids=lambda entry: Path(entry["file"]).name)
def test_migrated_model_has_the_same_fingerprint_and_outputs(entry, migrate, tmp_path):
    if entry["has_sklearn_experts"]:
        pytest.importorskip("skops")
    trusted = [SKLEARN_TREE] if "sklearn-tree" in entry["file"] else []
    status, output, error_output = migrate(ARCHIVE.read(entry["file"]), *(f"--trust={name}" for name in trusted))
    assert status == 0, error_output
    assert entry["fingerprint"] in output
    estimator = load(tmp_path / "model", trusted=trusted)
    assert estimator.forest_.fingerprint() == entry["fingerprint"]
    assert entry["estimator"] in (type(estimator).__name__, "ForestSearch")
    expected_outputs = np.load(io.BytesIO(ARCHIVE.read(entry["expected"])))
    for method in entry["methods"]:
        actual = np.asarray(getattr(estimator, method)(read_input(entry)))
        if actual.dtype.kind == "f":  # exp and BLAS round differently on other machines
            np.testing.assert_allclose(actual, expected_outputs[method], rtol=1e-12, atol=1e-12)
        else:
            assert actual.tolist() == expected_outputs[method].tolist()


def test_archive_covers_every_estimator_class():
    class_names = {name for name in daskforest.__all__ if name.endswith(("Classifier", "Regressor", "Search"))}
    added_after_0_6_0 = {"LearnerClassifier", "LearnerRegressor"}
    assert {entry["estimator"] for entry in ENTRIES} == class_names - added_after_0_6_0


@pytest.mark.parametrize(
    "compress", [bz2.compress, lzma.compress, lambda content: lzma.compress(content, lzma.FORMAT_ALONE)]
)
def test_other_compression_formats_migrate(compress, migrate):
    assert migrate(compress(FOREST_JOBLIB))[:2] == migrate(FOREST_JOBLIB)[:2]


def test_type_that_skops_does_not_trust_needs_the_trust_option(get_migration_error):
    message = get_migration_error(ARCHIVE.read("models/experts-sklearn-tree.pkl"))
    assert f"not trusted: {SKLEARN_TREE}. " in message


class DirectoryCreator:
    """Unpickling an instance creates a directory in the working directory."""

    def __reduce__(self):
        return Path.mkdir, (Path("created"),)


def test_unknown_function_is_rejected_by_name_and_not_called(get_migration_error):
    assert "Path.mkdir" in get_migration_error(pickle.dumps(DirectoryCreator()))


def test_unknown_module_is_not_imported(get_migration_error):
    content = ARCHIVE.read("models/forest-classifier-table.protocol-2.pkl")
    assert "not trusted: this.Notes" in get_migration_error(content.replace(b"daskforest.model.notes", b"this"))
    assert "this" not in sys.modules


def test_function_in_a_nested_joblib_pickle_is_rejected(get_migration_error):
    content = FOREST_JOBLIB.replace(b"_reconstruct", b"_reconstrucT")
    assert "not trusted: numpy._core.multiarray._reconstrucT" in get_migration_error(content)


@pytest.mark.parametrize(
    "content",
    [FOREST_PICKLE, FOREST_JOBLIB, zlib.compress(FOREST_JOBLIB), gzip.compress(FOREST_JOBLIB)],
    ids=["pickle", "joblib", "zlib", "gzip"],
)
def test_truncated_file_is_rejected(content, get_migration_error):
    for n_bytes in [*range(10, len(content), len(content) // 8), len(content) - 1]:
        assert "truncated" in get_migration_error(content[:n_bytes])


@pytest.mark.parametrize("compress", [bytes, zlib.compress], ids=["uncompressed", "zlib"])
def test_oversized_content_is_rejected(compress, get_migration_error):
    message = get_migration_error(compress(pickle.dumps(bytes(3 * 10**6))), "--memory", "10MB")
    assert "its content is larger than" in message


def test_excessive_object_count_is_rejected(get_migration_error):
    assert "too many objects" in get_migration_error(pickle.dumps([None] * 10**5), "--memory", "10MB")


@pytest.mark.parametrize(
    ("content", "expected_message"),
    [
        (b"", "expected a pickle of protocol 2 or later"),
        (b"a,b\n1,2\n", "expected a pickle of protocol 2 or later"),
        (pickle.dumps({"model": 1}), "it holds a dict; expected an estimator"),
        (pickle.dumps(RandomForestClassifier()), "later release than 0.6.0"),
        (FOREST_PICKLE.replace(b"forest_", b"forest0"), "its RandomForestClassifier has no fitted model"),
        (FOREST_PICKLE.replace(b"scale_bits", b"scale_byte"), "is not from daskforest 0.6.0"),
    ],
    ids=["empty", "csv", "dict", "current", "unfitted", "attribute"],
)
def test_file_without_a_legacy_model_is_rejected(content, expected_message, get_migration_error):
    assert expected_message in get_migration_error(content)


def test_invalid_tree_is_rejected(get_migration_error, tmp_path):
    (tmp_path / "old.pkl").write_bytes(FOREST_PICKLE)
    splits = convert_legacy_pickle(tmp_path / "old.pkl", 10**9).trees.splits.tobytes()
    assert "is damaged" in get_migration_error(FOREST_PICKLE.replace(splits, b"\x7f" * len(splits)))


@pytest.mark.parametrize("name", ["forest-classifier", "experts-linear-classifier", "search-boosting"])
def test_plain_unpickling_names_the_migrate_command(name):
    with pytest.raises(ModuleNotFoundError, match="daskforest migrate OLD --model OUT"):
        pickle.loads(ARCHIVE.read(f"models/{name}.pkl"))


@pytest.mark.parametrize(
    ("filename", "content"),
    [("old", FOREST_PICKLE), ("old.joblib.gz", gzip.compress(FOREST_JOBLIB))],
    ids=["raw", "gzip"],
)
def test_loading_a_pickle_names_the_migrate_command(filename, content, run, tmp_path):
    (tmp_path / filename).write_bytes(content)
    (tmp_path / "rows.csv").write_text("x\n1\n")
    with pytest.raises(StoreError, match="daskforest migrate"):
        load(tmp_path / filename)
    assert f"daskforest migrate {filename}" in run("predict", filename, "rows.csv", "--output", "-")[2]
    assert f"daskforest migrate {filename}" in run("info", filename)[2]


@pytest.fixture
def migrate_to_pickle(run, tmp_path):
    """Return a function that migrates a file's content with --pickle, and returns the unpickled result."""

    def run_migrate(content, *trusted):
        (tmp_path / "old.pkl").write_bytes(content)
        options = [f"--trust={name}" for name in trusted]
        status, _, error_output = run("migrate", "old.pkl", "--pickle", "new.pkl", *options)
        assert status == 0, error_output
        assert (tmp_path / "old.pkl").read_bytes() == content
        assert b"daskforest." not in (tmp_path / "new.pkl").read_bytes()
        return joblib.load(tmp_path / "new.pkl")

    return run_migrate


def assert_expected_probabilities(estimator, filename):
    actual = estimator.predict_proba(TABLE if filename.startswith("pipeline") else X)
    np.testing.assert_allclose(actual, EXPECTED["probabilities"][filename], rtol=1e-12)


@pytest.mark.parametrize("entry", ENTRIES, ids=lambda entry: Path(entry["file"]).name)
def test_migrated_pickle_has_the_same_class_and_fingerprint(entry, migrate_to_pickle):
    estimator = migrate_to_pickle(ARCHIVE.read(entry["file"]), SKLEARN_TREE)
    assert type(estimator) is getattr(daskforest, entry["estimator"])
    assert getattr(estimator, "best_estimator_", estimator).forest_.fingerprint() == entry["fingerprint"]
    assert estimator.get_params(deep=False).keys() <= vars(estimator).keys()


@pytest.mark.parametrize(
    "filename", ["pipeline.joblib", "pipeline-index.pkl", "grid-search.joblib", "grid-search-scorer.pkl"]
)
def test_wrapper_migrates_only_to_a_pickle(filename, get_migration_error, migrate_to_pickle):
    content = WRAPPED_ARCHIVE.read(filename)
    assert "--pickle" in get_migration_error(content)
    assert_expected_probabilities(migrate_to_pickle(content), filename)


def test_grid_search_keeps_its_results_and_scorer(migrate_to_pickle):
    search = migrate_to_pickle(WRAPPED_ARCHIVE.read("grid-search.joblib"))
    assert search.cv_results_["param_max_features"].tolist() == ["sqrt", None] * 2
    assert search.cv_results_["param_max_depth"].tolist() == [1, 1, 2, 2]
    assert search.score(X, EXPECTED["y"]) == search.best_estimator_.score(X, EXPECTED["y"])


def test_dict_keeps_parameters_fitted_attributes_and_shared_references(migrate_to_pickle):
    values = migrate_to_pickle(WRAPPED_ARCHIVE.read("dict.pkl"))
    forest = values["forest"]
    assert_expected_probabilities(forest, "dict.pkl")
    assert (forest.class_weight, forest.work_dir, values["threshold"]) == ({0: 1, 1: 2}, Path("/tmp"), 0.25)
    assert forest.oob_score_ == EXPECTED["oob_score"]
    np.testing.assert_array_equal(forest.oob_decision_function_, EXPECTED["oob_decision_function"])
    assert values["list"][0] is forest
    assert vars(values["list"][1]) == vars(RandomForestClassifier(3, max_depth=2, random_state=0))

    search = values["search"]
    assert (search.best_params_, search.best_score_) == (EXPECTED["best_params"], EXPECTED["best_score"])
    assert search.score(X, EXPECTED["y"]) == EXPECTED["search_score"]
    assert search.held_out(EXPECTED["y"]).tolist() == EXPECTED["held_out"]
    assert vars(search).keys() == vars(clone(search).fit(X, EXPECTED["y"])).keys()


def test_subclass_migrates_to_a_model_without_being_imported(migrate, tmp_path):
    assert migrate(WRAPPED_ARCHIVE.read("subclass.pkl"))[0] == 0
    assert_expected_probabilities(load(tmp_path / "model"), "subclass.pkl")


def test_trusted_subclass_and_function_migrate_to_a_pickle(migrate_to_pickle, tmp_path, monkeypatch):
    WRAPPED_ARCHIVE.extract("custom_estimators.py", tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    forest = migrate_to_pickle(WRAPPED_ARCHIVE.read("subclass.pkl"), "custom_estimators.LabelledForest")
    pipeline = migrate_to_pickle(WRAPPED_ARCHIVE.read("function.pkl"), "custom_estimators.double_values")
    del sys.modules["custom_estimators"]
    assert forest.get_label() == "first"
    assert_expected_probabilities(forest, "subclass.pkl")
    assert_expected_probabilities(pipeline, "function.pkl")


def test_names_of_a_script_are_resolved_when_the_new_pickle_loads(tmp_path, monkeypatch):
    old_path = WRAPPED_ARCHIVE.extract("script.pkl", tmp_path)
    with pytest.raises(StoreError, match=r"not trusted: __main__\.ScriptForest, __main__\.halve_values"):
        migrate_pickle(old_path, tmp_path / "new.pkl", 10**9, ())
    migrate_pickle(old_path, tmp_path / "new.pkl", 10**9, ("__main__.ScriptForest", "__main__.halve_values"))
    subclass = type("ScriptForest", (RandomForestClassifier,), {})
    monkeypatch.setattr(sys.modules["__main__"], "ScriptForest", subclass, raising=False)
    monkeypatch.setattr(sys.modules["__main__"], "halve_values", lambda values: values / 2, raising=False)
    pipeline = joblib.load(tmp_path / "new.pkl")
    assert type(pipeline[-1]) is subclass
    assert_expected_probabilities(pipeline, "script.pkl")


@pytest.mark.parametrize(
    ("options", "expected_message"),
    [
        ([], "exactly one of --model and --pickle"),
        (["--model=model", "--pickle=new.pkl"], "exactly one of --model and --pickle"),
        (["--pickle=./old.pkl"], "is the file to convert"),
    ],
)
def test_invalid_output_options_are_rejected(options, expected_message, run, tmp_path):
    (tmp_path / "old.pkl").write_bytes(FOREST_PICKLE)
    status, _, error_output = run("migrate", "old.pkl", *options)
    assert status != 0
    assert expected_message in error_output
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [FOREST_PICKLE]


def test_failed_migration_keeps_the_previous_output(tmp_path):
    (tmp_path / "old.pkl").write_bytes(FOREST_PICKLE.replace(b"forest_", b"forest0"))
    (tmp_path / "new.pkl").write_bytes(b"previous")
    with pytest.raises(StoreError, match="outside a fitted estimator"):
        migrate_pickle(tmp_path / "old.pkl", tmp_path / "new.pkl", 10**9, ())
    assert sorted(path.name for path in tmp_path.iterdir()) == ["new.pkl", "old.pkl"]
    assert (tmp_path / "new.pkl").read_bytes() == b"previous"


class PickledCall:
    """Pickles as `function(*arguments)`, with an optional state."""

    def __init__(self, function, arguments, state=None):
        self.reduction = (function, arguments, state)

    def __reduce__(self):
        return self.reduction


def add_history_entry(value):
    """Return a pickle of 0.6.0 in which the model's training history has `value` as an additional entry."""
    content = ARCHIVE.read("models/forest-classifier-table.protocol-2.pkl")
    opcodes = list(pickletools.genops(content))
    start = next(position for _, argument, position in opcodes if argument == "phases")  # a key of the history
    key = pickle.dumps("added", 2)[2:-1].partition(b"q")[0]
    encoded = io.BytesIO()
    pickler = pickle.Pickler(encoded, 2)
    pickler.dump([[] for _ in opcodes])  # so that the memo indices of `value` are unused in `content`
    offset = encoded.tell()
    pickler.dump(value)
    return content[:start] + key + encoded.getvalue()[offset + 2 : -1] + content[start:]


def create_shared_lists(depth):
    value = [0]
    for _ in range(depth):
        value = [value, value]
    return value


RECONSTRUCT_ARRAY = np.empty(0).__reduce__()[0]
EXPANDING_VALUES = {
    "object-array": PickledCall(RECONSTRUCT_ARRAY, (), (1, (-1,), np.dtype(object), False, range(10**7))),
    "bytearray": PickledCall(bytearray, (b"a" * 10**5,) * 4000),
    "shared-lists": create_shared_lists(24),
    "range": range(10**7),
    "empty-array": np.empty((10**6, 0), np.uint8),
    "dtype-name": PickledCall(np.dtype, (create_shared_lists(24),), (3, "<", None, None, None, -1, -1, 0)),
}


@pytest.mark.parametrize("name", EXPANDING_VALUES)
@pytest.mark.parametrize("output", ["model", "pickle"])
def test_small_file_cannot_exceed_the_memory_limit(name, output, tmp_path):
    budget_bytes = 10**7
    path = tmp_path / "old.pkl"
    path.write_bytes(add_history_entry(EXPANDING_VALUES[name]))
    convert = {"model": convert_legacy_pickle, "pickle": partial(migrate_pickle, output_path=tmp_path / "new.pkl")}
    tracemalloc.start()
    try:
        with pytest.raises(ResourceError, match="raise --memory"):
            convert[output](path, budget_bytes=budget_bytes, trusted=())
        peak_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak_bytes < budget_bytes


def test_trusted_function_is_not_called(get_migration_error):
    content = add_history_entry(PickledCall(os.mkdir, ("created",)))
    assert "A trusted class is imported and constructed with data from the file" in get_migration_error(content)
    message = get_migration_error(content, f"--trust={os.mkdir.__module__}.mkdir")
    assert "mkdir, which is not a class" in message
