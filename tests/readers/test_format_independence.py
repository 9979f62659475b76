"""The trained model does not depend on the input's format or partitioning."""

import datetime
import decimal

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import zarr

from daskforest import DataError, ingest
from daskforest.ingestion.read_planner import ReadPlan
from daskforest.learners.forest import planner
from tests.tables import TARGETS, assert_same_trees, create_forest, make_mixed_table

X, Y = make_mixed_table()


def fit_files(data, tmp_path, target, **options):
    return create_forest(target).fit(ingest(data, target="y", store=tmp_path / "store.zarr", **options))


def write_frame(frame, path, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    if ".csv" in path.name:
        frame.to_csv(path, index=False)
    else:
        frame.to_parquet(path, **options)
    return path


@pytest.fixture(autouse=True)
def small_row_ranges(monkeypatch):
    """Read small tables like large ones: in row ranges and batches that do not align with the files."""
    monkeypatch.setattr(
        "daskforest.ingestion.binning.create_read_plan",
        lambda *_: ReadPlan(batch_rows=130, n_row_ranges=4, memory_bytes=0),
    )
    monkeypatch.setattr(planner, "compute_block_rows", lambda *_: 170)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("suffix", ["csv", "csv.gz", "parquet"])
@pytest.mark.parametrize("path_form", ["directory", "glob", "list"])
def test_files_give_the_same_model_as_the_frame(target, suffix, path_form, tmp_path):
    frame = X.assign(y=Y[target]).sort_values(
        ["y", "with_missing"]
    )  # so that classes and missing values cluster in some files
    bounds = [0, 0, 1, 400, 400, 500, 600, 700, 800, 900, 1499, 1500, 1500]
    paths = []
    for index in range(len(bounds) - 1):
        file_rows = frame[bounds[index] : bounds[index + 1]]
        if index == 5:  # columns are matched by name
            file_rows = file_rows[file_rows.columns[::-1]]
        paths.append(write_frame(file_rows, tmp_path / f"data/part-{index}.{suffix}", row_group_size=250))
    (tmp_path / "data/_SUCCESS").touch()
    data = {"directory": tmp_path / "data", "glob": f"{tmp_path}/data/*", "list": paths}[path_form]
    expected = create_forest(target).fit(frame.drop(columns="y"), frame.y)
    assert_same_trees(expected, fit_files(data, tmp_path, target))
    np.testing.assert_array_equal(expected.predict(data), expected.predict(frame))


@pytest.mark.parametrize(
    "form", ["fortran", "float64", "big-endian", "list", "frame", "object", "zarr", "memmap", "masked"]
)
def test_arrays_give_the_same_model(form, tmp_path):
    matrix = X.select_dtypes("number").to_numpy(np.float32).copy()
    y = Y["multiclass"]
    np.save(tmp_path / "X.npy", matrix)
    converted_matrix = {
        "fortran": lambda: np.asfortranarray(matrix),
        "float64": lambda: matrix.astype(float),
        "big-endian": lambda: matrix.astype(">f8"),
        "list": matrix.tolist,
        "frame": lambda: pd.DataFrame(matrix),
        "object": lambda: matrix.astype(object),
        "zarr": lambda: zarr.create_array(tmp_path / "X.zarr", data=matrix, chunks=(333, 4)),
        "memmap": lambda: np.load(tmp_path / "X.npy", mmap_mode="r"),
        "masked": lambda: np.ma.array(np.nan_to_num(matrix), mask=np.isnan(matrix)),
    }[form]()
    labels = zarr.create_array(tmp_path / "y.zarr", data=y, chunks=(200,)) if form == "zarr" else y
    assert_same_trees(
        create_forest("multiclass").fit(matrix, y), create_forest("multiclass").fit(converted_matrix, labels)
    )


def test_pandas_types_give_the_same_model():
    typed = X.astype(
        {"colour": "category", "city": object, "count": "Int16", "with_missing": "Float64", "flag": "boolean"}
    )
    assert_same_trees(
        create_forest("binary").fit(X, Y["binary"]), create_forest("binary").fit(typed, pd.Series(Y["binary"]))
    )


def test_times_and_decimals_are_the_same_in_every_format(tmp_path):
    days = [datetime.date(2020, 1, 1) + datetime.timedelta(day) for day in range(200)]
    frame = pd.DataFrame(
        {
            "day": days,
            "moment": pd.to_datetime([*days[:-1], None]).as_unit("ns") + pd.Timedelta("1h 0.123s"),
            "zoned": pd.to_datetime(days).tz_localize("Europe/Paris"),
            "clock": [datetime.time(day % 24, 30, day % 60) for day in range(200)],
            "wait": pd.to_timedelta(np.arange(200) * 7919, "s"),
            "price": [decimal.Decimal(day) / 100 for day in range(200)],
            "y": np.arange(200) // 30,
        }
    )
    expected = create_forest("multiclass").fit(frame.drop(columns="y"), frame.y)
    for name in ("t.csv", "t.parquet"):
        assert_same_trees(expected, fit_files(write_frame(frame, tmp_path / name), tmp_path, "multiclass"))


def test_categories_and_labels_are_normalized_in_every_format(tmp_path):
    frame = pd.DataFrame({"day": pd.to_datetime(["2020-01-02", "2021-05-06"] * 5), "y": ["a ", "b", "a", "b", "a"] * 2})
    for name in ("t.csv", "t.parquet"):
        store = ingest(
            write_frame(frame, tmp_path / name), target="y", store=tmp_path / "s", categorical_features=["day"]
        )
        assert store.schema.categories == {0: ("2020-01-02", "2021-05-06")}
        assert store.schema.target.classes.tolist() == ["a", "b"]


def test_glob_finds_the_same_files_as_its_directory(tmp_path):
    for directory_name in ("g=007", "g=7", "_temporary"):
        write_frame(pd.DataFrame({"x": [1, 2], "y": [0, 1]}), tmp_path / f"data/{directory_name}/part.parquet")
    for data in (tmp_path / "data", f"{tmp_path}/data/**/*.parquet"):
        store = ingest(data, target="y", store=tmp_path / "s")
        assert (store.n_rows, store.schema.categories) == (4, {1: ("007", "7")})


def test_hive_partition_directories_are_columns(tmp_path):
    frame = X[["smooth", "count", "city"]].assign(y=Y["binary"])
    pq.write_to_dataset(pa.table(frame), tmp_path / "data", partition_cols=["count"])
    ordered = frame.sort_values("count", kind="stable")
    expected = create_forest("binary").fit(ordered[["smooth", "city", "count"]], ordered.y)
    assert_same_trees(expected, fit_files(tmp_path / "data", tmp_path, "binary"))


@pytest.mark.parametrize("suffix", ["csv", "parquet"])
def test_inconsistent_files_are_rejected(suffix, tmp_path):
    first = write_frame(pd.DataFrame({"a": [1, 2, 3], "y": 0}), tmp_path / f"1.{suffix}")
    for columns, message in [
        ({"b": [1], "y": 0}, "column '[ab]'"),
        ({"a": [1], "b": 1, "y": 0}, "column 'b'"),
        ({"a": ["word"], "y": 0}, "column 'a' holds"),
        ({"a": [1, 2], "y": [0, None]}, rf"missing \(NaN\) or infinite in data row 2 of .*2\.{suffix}"),
    ]:
        with pytest.raises(DataError, match=message):
            fit_files([first, write_frame(pd.DataFrame(columns), tmp_path / f"2.{suffix}")], tmp_path, "binary")
    assert not list(tmp_path.glob("*store*"))


def test_error_names_the_corrupt_parquet_file(tmp_path):
    path = write_frame(X.assign(y=1), tmp_path / "t.parquet")
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(DataError, match=r"cannot read .*t\.parquet as Parquet"):
        fit_files(path, tmp_path, "binary")
