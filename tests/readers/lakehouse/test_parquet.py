"""Parquet files as warehouses, Spark and pandas write them."""

import datetime
import subprocess
import sys

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from daskforest import BinnedStore, DataError, ingest, load
from tests.readers.lakehouse.delta_tables import generate_rows

ROWS = generate_rows()


def write_parquet(rows, path, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.table(rows), path, **options)
    return path


@pytest.mark.parametrize("store_schema", [False, True])
def test_int96_beyond_the_range_of_nanoseconds(store_schema, tmp_path, assert_same_model):
    times = [datetime.datetime(9999, 12, 31), datetime.datetime(2020, 5, 6, 7), datetime.datetime(1, 1, 1), None]
    rows = ROWS.assign(valid_to=pd.Series(times * 150, dtype="datetime64[us]"))
    options = {"use_deprecated_int96_timestamps": True, "store_schema": store_schema}
    assert_same_model(write_parquet(rows, tmp_path / "rows.parquet", **options), rows)


@pytest.mark.parametrize("binary_type", [pa.binary(), pa.large_binary(), pa.dictionary(pa.int32(), pa.binary())])
@pytest.mark.parametrize("use_dictionary", [False, True])
def test_text_stored_as_binary(binary_type, use_dictionary, tmp_path, assert_same_model):
    rows = ROWS.assign(city=ROWS.city.replace("Oslo", "Tromsø"))
    cities = pa.array([city.encode() for city in rows.city], binary_type)
    table = pa.table(rows).set_column(3, "city", cities)
    assert_same_model(write_parquet(table, tmp_path / "rows.parquet", use_dictionary=use_dictionary), rows)


def test_binary_that_is_not_text_can_be_dropped_and_kept(tmp_path, run):
    keys = [b"\xff" + bytes([index % 256]) for index in range(len(ROWS))]
    path = write_parquet(ROWS.assign(key=keys), tmp_path / "rows.parquet")
    train = ("train", path, "--target", "y", "--model", "model.zarr", "--trees", 1)
    assert "column 'key' of" in run(*train)[2]
    assert run(*train, "--drop", "key")[0] == 0
    assert run("predict", "model.zarr", path, "--keep", "key", "--output", "out.parquet")[0] == 0
    assert pq.read_table("out.parquet")["key"].to_pylist() == keys


@pytest.mark.parametrize("frequency", ["M", "Q-NOV", "W", "h"])
def test_a_period_is_its_start_time(frequency, tmp_path, assert_same_model):
    periods = pd.Series(pd.period_range("1965-01", periods=len(ROWS), freq=frequency)).mask(ROWS.id % 7 == 0)
    path = write_parquet(ROWS.assign(period=periods), tmp_path / "rows.parquet")
    assert_same_model(path, ROWS.assign(period=periods.dt.start_time))


def test_a_period_in_a_process_where_pandas_has_not_registered_its_type(tmp_path):
    rows = pd.DataFrame({"month": pd.period_range("1970-01", periods=2, freq="M"), "y": [0, 1]})
    path = write_parquet(rows, tmp_path / "rows.parquet")
    command = ["ingest", path, "--target", "y", "--store", tmp_path / "store.zarr"]
    subprocess.run([sys.executable, "-m", "daskforest", *command], check=True)
    expected = ingest(rows[["month"]].assign(month=rows.month.dt.start_time), rows.y, store=tmp_path / "expected.zarr")
    assert BinnedStore(tmp_path / "store.zarr").schema.bin_edges.tolist() == expected.schema.bin_edges.tolist()


def test_files_with_no_extension(tmp_path, assert_same_model):
    names = ["000000_0", "000001_0.snappy", "000002_0.parquet.gzip", "000010_0"]
    for index, name in enumerate(names):
        write_parquet(ROWS[index * 150 : index * 150 + 150], tmp_path / "data" / name)
    for name in ("000000_0.bak", "000003_0._COPYING_"):
        write_parquet(ROWS, tmp_path / "data" / name)
    (tmp_path / "data/README").write_text("a,b\n1,2\n")
    assert_same_model(tmp_path / "data", ROWS)


@pytest.mark.parametrize(
    ("name", "cause"), [("b.csv.xz", "an unsupported compression"), ("b.txt", "the header"), ("b.gz", "the header")]
)
def test_a_table_under_another_name_is_not_skipped(name, cause, tmp_path, assert_same_model):
    directory = tmp_path / "data"
    directory.mkdir()
    for accepted_name in ("a.csv", "a.csv.zip", "a.csv.bak"):
        ROWS.to_csv(directory / accepted_name, index=False)
    (directory / "README.txt").write_text("Daily exports")
    assert_same_model(directory, ROWS)
    ROWS.to_csv(directory / name, index=False)
    with pytest.raises(DataError, match=f"{name} has {cause}"):
        ingest(directory, target="y", store=tmp_path / "rejected.zarr")


@pytest.mark.parametrize(
    "values",
    [
        ROWS.day,
        pd.Timestamp("2024-01-01 22:30") + pd.to_timedelta(ROWS.id // 100, "h"),
        ROWS.id // 200 + 0.5,
        ROWS.id >= 300,
    ],
    ids=["date", "time", "float", "boolean"],
)
def test_partition_values_have_the_types_of_the_frame(values, tmp_path, assert_same_model):
    rows = ROWS.drop(columns="day").assign(partition=values)
    pq.write_to_dataset(pa.table(rows), tmp_path / "data", partition_cols=["partition"])
    assert_same_model(tmp_path / "data", rows)


def test_later_days_are_later_times(tmp_path, run):
    rows = ROWS[["day"]].assign(y=ROWS.id >= 200)
    rows[:400].to_parquet("train", partition_cols=["day"])
    rows[400:].to_parquet("later", partition_cols=["day"])
    assert run("train", "train", "--target", "y", "--model", "model.zarr", "--trees", 3)[0] == 0
    model = load("model.zarr")
    assert model.predict("later").all()
    assert model.predict("train/day=2024-01-25").tolist() == [False] * 50


def test_a_partition_name_may_start_with_an_underscore(tmp_path, assert_same_model):
    rows = ROWS.assign(**{"_batch": ROWS.id // 50, "a=b": "c=d/e"})
    for batch, file_rows in ROWS.groupby(rows["_batch"]):
        path = tmp_path / f"data/_batch={batch}/a%3Db=c%3Dd%2Fe/part.parquet"
        write_parquet(file_rows.reset_index(drop=True), path)
    write_parquet(ROWS, tmp_path / "data/_temporary/part.parquet")
    for data in (tmp_path / "data", f"{tmp_path}/data/*"):
        assert_same_model(data, rows)


def test_a_model_of_all_partitions_predicts_one(tmp_path, run):
    rows = ROWS.assign(batch=ROWS.id // 200).drop(columns=["id", "day"])
    rows.to_parquet(tmp_path / "data", partition_cols=["batch"])
    assert run("train", "data", "--target", "y", "--model", "model.zarr", "--trees", 2)[0] == 0
    model = load("model.zarr")
    assert model.predict("data/batch=2").tolist() == model.predict(rows[400:]).tolist()


def test_small_files_with_different_ordered_categories(tmp_path, assert_same_model):
    rows = ROWS.assign(shop=[f"shop {index // 3}" for index in ROWS.id])
    for start in range(0, len(rows), 100):  # each file's dictionary indices fit int8, but their union does not
        file_rows = rows[start : start + 100].astype({"shop": pd.CategoricalDtype(ordered=True)})
        write_parquet(file_rows, tmp_path / f"data/{start}.parquet")
    assert_same_model(tmp_path / "data", rows)


def test_files_that_gained_a_column(tmp_path, assert_same_model):
    later_rows = ROWS[250:].assign(z=lambda rows: rows.y * 2, kind="new")
    paths = [write_parquet(ROWS[:250], tmp_path / "1.parquet"), write_parquet(later_rows, tmp_path / "2.parquet")]
    assert_same_model(paths, ROWS, drop=["z", "kind"])
    assert_same_model(paths[::-1], pd.concat([ROWS[250:], ROWS[:250]]), drop=["z", "kind"])
    with pytest.raises(DataError, match=r"1\.parquet has no column 'z', but other files do; drop it"):
        ingest(paths, target="y", store=tmp_path / "rejected.zarr")


def test_conflicts_matter_only_in_the_columns_that_are_read(tmp_path, assert_same_model):
    local_time = pd.Timestamp("2024-01-01")
    for first, second, message in [
        ({"z": 1}, {"z": "one"}, "column 'z' holds"),
        ({"z": local_time}, {"z": local_time.tz_localize("UTC")}, "column 'z' holds"),
        ({"z": 1}, {"renamed": 1}, "has no column 'renamed'"),
    ]:
        write_parquet(ROWS[:250].assign(**first), tmp_path / "data/1.parquet")
        write_parquet(ROWS[250:].assign(**second), tmp_path / "data/2.parquet")
        with pytest.raises(DataError, match=message):
            ingest(tmp_path / "data", target="y", store=tmp_path / "rejected.zarr")
        assert_same_model(tmp_path / "data", ROWS, drop=list(first | second))
