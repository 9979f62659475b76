"""Other runtimes reproduce a model's predictions from its export, and unsupported models are rejected."""

import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest

from daskforest import DecisionTreeClassifier, ParameterError, ResourceError
from daskforest.core.dtypes import CATEGORICAL
from daskforest.export import onnx
from tests.explain.streaming import create_streamed_copy
from tests.export.runtimes import RUNTIMES_BY_SUFFIX, assert_runtimes_agree, parametrize_formats
from tests.tables import TARGETS, create_booster, create_forest, make_mixed_table, make_noisy_table

TREELITE_SOFTMAX_TOLERANCE = 2e-7  # it rounds to float32


@pytest.fixture
def export_path(tmp_path, suffix):
    return tmp_path / f"model.{suffix}"


def list_edge_case_values(schema, column, training_values):
    """Return a column's values at and next to each threshold, with missing, infinite and unseen values repeated."""
    if column in schema.categories:
        special_values = ["unseen", None] * (1 + training_values.nunique() // 10)
        return np.array([*training_values.dropna().unique(), *special_values], object)
    if training_values.dtype == bool:
        return [0, 1, np.nan]
    feature = schema.get_feature_index(column)
    if feature is None:
        edges = np.zeros(1)
    else:
        edges = schema.bin_edges[schema.edge_offsets[feature] : schema.edge_offsets[feature + 1]]
    special_values = [np.nan, np.nan, np.inf, -np.inf] * (1 + len(edges) // 10)
    return np.concatenate([edges, np.nextafter(edges, np.inf), np.nextafter(edges, -np.inf), special_values])


def make_edge_case_rows(model, X, n_rows=600):
    rng = np.random.default_rng(0)
    schema = model.forest_.metadata.schema
    return pd.DataFrame(
        {name: rng.choice(list_edge_case_values(schema, column, X[name]), n_rows) for column, name in enumerate(X)}
    )


@parametrize_formats
@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("parameters", [{}, {"learner": "extra", "max_depth": 6}])
def test_forests_on_edge_case_rows(export_path, target, parameters):
    X, targets = make_mixed_table()
    model = create_forest(target, **parameters).fit(X, targets[target])
    assert_runtimes_agree(model, export_path, make_edge_case_rows(model, X))


@parametrize_formats
@pytest.mark.parametrize("target", TARGETS)
def test_boosted_trees(export_path, suffix, target):
    X, targets = make_mixed_table()
    tolerance = TREELITE_SOFTMAX_TOLERANCE if suffix == "tl" and target == "multiclass" else 1e-9
    model = create_booster(target).fit(X, targets[target])
    assert_runtimes_agree(model, export_path, make_edge_case_rows(model, X), tolerance)

    single_leaf_model = create_booster(target, min_samples_leaf=len(X)).fit(X, targets[target])
    assert_runtimes_agree(single_leaf_model, export_path, X[:5], tolerance)

    constant_model = create_booster(target, min_samples_leaf=len(X)).fit(X, np.ones(len(X), int))
    assert_runtimes_agree(constant_model, export_path, X[:5])


@parametrize_formats
def test_many_categories_split_by_sets_and_by_thresholds(export_path):
    rng = np.random.default_rng(0)
    shop_ids = rng.zipf(1.2, 4000) % 900
    shop_names = pd.Series([f"shop {shop_id}" for shop_id in shop_ids]).mask(shop_ids == 3)
    X = pd.DataFrame({"shop": shop_names, "size": rng.random(4000)})
    model = create_forest("regression").fit(X, rng.normal(size=900)[shop_ids] + X["size"])
    splits = model.forest_.trees.splits
    shop_rules = splits["rule"][splits["feature"] == 0]
    assert model.forest_.metadata.schema.pooled_columns
    assert set((shop_rules & CATEGORICAL).tolist()) == {0, CATEGORICAL}
    assert_runtimes_agree(model, export_path, make_edge_case_rows(model, X, 1500))


@parametrize_formats
def test_splits_that_isolate_missing_and_infinite_values(export_path):
    values = np.tile([np.nan, -np.inf, 0.0, 1.0, np.inf], 40)
    X = pd.DataFrame({"value": values, "text": np.tile(["a", "b", None, "c"], 50)})
    for y in (np.isnan(values), values == -np.inf, values == np.inf, X.text.isna(), np.arange(200) % 5):
        model = DecisionTreeClassifier().fit(X, y)
        X_test = pd.concat([X[:20], make_edge_case_rows(model, X, 50)], ignore_index=True)
        assert_runtimes_agree(model, export_path, X_test)


@parametrize_formats
@pytest.mark.parametrize(
    "classes", [[False, True], [-3, 0, 7], [1, 2**40], [0.0, 2.0], ['a "b"', "<c>&", "é ü"], ["only"]]
)
@pytest.mark.parametrize("create_model", [create_forest, create_booster])
def test_class_labels_are_preserved(export_path, suffix, classes, create_model):
    X = pd.DataFrame(make_noisy_table(200, 2)[0], columns=["a", "b"]).astype(float)
    class_indices = (X.a.rank() * len(classes) // 201).astype(int)
    model = create_model("binary").fit(X, np.array(classes)[class_indices])
    assert_runtimes_agree(model, export_path, X, TREELITE_SOFTMAX_TOLERANCE if suffix == "tl" else 1e-9)


@pytest.mark.parametrize("suffix", ["onnx", "tl"])
def test_multiple_targets_with_a_large_offset(export_path):
    X, y = make_noisy_table(300)
    X = pd.DataFrame(X.astype(float), columns=list("abcdef"))
    model = create_forest("regression").fit(X, np.column_stack([y, 1e9 - y, y * y]))
    assert_runtimes_agree(model, export_path, X)


@pytest.mark.parametrize("suffix", RUNTIMES_BY_SUFFIX)
def test_streamed_model_gives_the_same_file(tmp_path, monkeypatch, export_path):
    X, targets = make_mixed_table()
    model = create_forest("multiclass", max_depth=8).fit(X, targets["multiclass"])
    model.export(export_path)
    streamed_path = export_path.with_stem("streamed")
    create_streamed_copy(model, tmp_path / "model", monkeypatch).export(streamed_path)
    assert streamed_path.read_bytes() == export_path.read_bytes()


def test_export_to_a_named_pipe(tmp_path):
    model = create_forest("binary").fit([[0], [1]], [0, 1])
    pipe_path = tmp_path / "pipe"
    os.mkfifo(pipe_path)
    with ThreadPoolExecutor() as pool:
        read_future = pool.submit(pipe_path.read_bytes)
        model.export(pipe_path, "pmml")
    assert read_future.result().endswith(b"</PMML>\n")


def test_export_into_a_saved_model_is_rejected(tmp_path):
    model = create_forest("binary").fit([[0], [1]], [0, 1])
    model.save(tmp_path / "model")
    with pytest.raises(ParameterError, match="inside the daskforest model"):
        model.export(tmp_path / "model/zarr.json", "pmml")


def test_unsupported_model_is_rejected_and_the_existing_file_is_unchanged(tmp_path, monkeypatch):
    X, y = make_noisy_table(3000)
    X_large_integers = pd.DataFrame({"id": 2**60 + np.arange(50)})
    monkeypatch.setattr(onnx, "MAX_TREE_BYTES", 100_000)
    cases = [
        ("onnx", create_forest("regression", "rotation").fit(X, y), "rotation ensemble cannot be exported"),
        (
            "tl",
            create_forest("regression").fit(X_large_integers, np.arange(50.0)),
            r"'id' between integers beyond 2\*\*53",
        ),
        ("pmml", create_forest("regression").fit(X, X[:, :2]), "one target"),
        ("xml", create_forest("binary").fit(X, np.where(y > 0, "bell\a", "none")), "control character"),
        ("onnx", create_forest("regression").fit(X, y), "limited to 2 GiB"),
        ("bin", create_forest("regression").fit(X, y), "specify its format"),
    ]
    for suffix, model, message in cases:
        path = tmp_path / f"model.{suffix}"
        path.write_text("previous content")
        with pytest.raises(ParameterError, match=message):
            model.export(path)
        assert list(tmp_path.iterdir()) == [path]
        assert path.read_text() == "previous content"
        path.unlink()


def test_export_beyond_the_memory_limit_is_rejected(tmp_path):
    model = create_forest("regression").fit(*make_noisy_table(3000)).set_params(memory_limit="1MB")
    with pytest.raises(ResourceError, match=r"exporting to Treelite .* raise memory_limit"):
        model.export(tmp_path / "model.bin", "treelite")
