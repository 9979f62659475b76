"""A Delta table gives the model of its live rows."""

import json
import shutil
import sys

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from deltalake import DeltaTable, WriterProperties, write_deltalake

from daskforest import DataError, ParameterError, ingest, load
from tests.readers.lakehouse.delta_tables import add_deletion_vector, append_commit, generate_rows, read_actions
from tests.tables import assert_same_trees, create_forest

ROWS = generate_rows()


@pytest.fixture
def root(tmp_path):
    return tmp_path / "lake" / "my table"


@pytest.fixture
def live_rows(root):
    """Write a partitioned table that is then overwritten and has rows deleted."""
    write_deltalake(root, ROWS[300:].assign(y=-1.0), partition_by=["day"])
    write_deltalake(root, ROWS, mode="overwrite")
    DeltaTable(root).delete("id >= 130 AND id < 210")
    return ROWS[(ROWS.id < 130) | (ROWS.id >= 210)]


@pytest.mark.slow
def test_every_path_form_gives_the_live_rows(root, live_rows, assert_same_model, tmp_path):
    (tmp_path / "link").symlink_to(root)
    for data in (
        root,
        root.parent,
        tmp_path / "link",
        f"{root}/*",
        f"{root}/**/*.parquet",
        f"{root.parent}/*/day=*/*.parquet",
        sorted(root.glob("*")),  # as a shell expands it, with _delta_log
        sorted(root.glob("*/*.parquet")),
    ):
        assert_same_model(data, live_rows)


@pytest.mark.slow
def test_a_subdirectory_gives_its_live_rows(root, live_rows, assert_same_model, tmp_path):
    assert_same_model(f"{root}/day=2024-02-*", live_rows[live_rows.id >= 350])
    (tmp_path / "link").symlink_to(root / "day=2024-01-27")
    for data in (root / "day=2024-01-27", tmp_path / "link"):
        assert_same_model(data, live_rows[live_rows.id // 50 == 2])
    with pytest.raises(DataError, match=r"day=2024-01-28.* was removed from the Delta table"):
        ingest(root / "day=2024-01-28", target="y", store=tmp_path / "removed.zarr")


@pytest.mark.slow
def test_other_files_in_the_directory_are_read_only_when_named(root, live_rows, assert_same_model):
    ROWS.to_parquet(root / "export.parquet")
    ROWS.to_csv(root / "export.csv", index=False)
    assert_same_model(root, live_rows)
    assert_same_model(root / "export.parquet", ROWS)
    assert_same_model(root / "export.csv", ROWS)


@pytest.mark.parametrize("partition_by", [None, ["city"]])
def test_commits_keep_their_order_across_a_checkpoint(partition_by, root, assert_same_model):
    commit_frames = [ROWS[start : start + 100].sort_values("city", kind="stable") for start in range(0, 600, 100)]
    for index, frame in enumerate(commit_frames):
        write_deltalake(root, frame.reset_index(drop=True), mode="append", partition_by=partition_by)
        if index == 3:
            DeltaTable(root).create_checkpoint()
    assert_same_model(root, pd.concat(commit_frames))
    DeltaTable(root).delete("id = 150")
    assert_same_model(root, pd.concat(commit_frames).query("id != 150"))


@pytest.mark.slow
def test_a_log_that_starts_at_a_checkpoint(root, assert_same_model):
    for start in range(0, 600, 100):
        write_deltalake(root, pa.table(ROWS[start : start + 100]), mode="append")
        if start == 300:
            DeltaTable(root).create_checkpoint()
    for path in sorted(root.glob("_delta_log/*.json"))[:3]:
        path.unlink()
    assert_same_model(root, ROWS)


@pytest.mark.slow
def test_partitions_have_the_types_of_the_schema(root, assert_same_model):
    rows = ROWS.assign(
        code=["007", "a/b %20", None] * 200, _level=[10, 9, -1, 2] * 150, flag=[True, False] * 300
    ).sort_values(["code", "_level", "flag"], kind="stable")
    write_deltalake(root, rows, partition_by=["code", "_level", "flag"])  # with its index, which is not a feature
    assert_same_model(root, rows)


@pytest.mark.slow
def test_training_on_a_date_partitioned_table_with_units_gives_the_model_of_the_clean_frame(root, run):
    distances = np.random.default_rng(0).integers(80, 5000, len(ROWS))
    clean_rows = ROWS.assign(distance=distances, y=ROWS.y + distances / 1000)
    write_deltalake(root, clean_rows.assign(distance=[f"{miles:,} mi" for miles in distances]), partition_by=["day"])
    status, _, log = run("train", root, "--target", "y", "--model", "model.zarr", "--trees", 3, "--seed", 0)
    assert status == 0, log
    expected_model = create_forest("regression").fit(clean_rows.drop(columns="y"), clean_rows.y)
    assert_same_trees(load("model.zarr"), expected_model)
    np.testing.assert_array_equal(load("model.zarr").predict(root), expected_model.predict(clean_rows))


@pytest.mark.slow
def test_an_added_column_is_missing_in_earlier_files(root, assert_same_model):
    write_deltalake(root, ROWS[:200])
    later_rows = ROWS[200:].assign(z=lambda rows: rows.y * 2, kind="new")
    write_deltalake(root, later_rows, mode="append", schema_mode="merge")
    assert_same_model(root, pd.concat([ROWS[:200], later_rows]))


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["name", "id"])
def test_column_mapping_with_a_dropped_and_a_renamed_column(mode, root, assert_same_model):
    write_deltalake(root, ROWS, partition_by=["day"], configuration={"delta.columnMapping.mode": mode})
    DeltaTable(root).alter.drop_columns("id")
    metadata = read_actions(root, "metaData")[-1]
    schema_text = metadata["schemaString"].replace('"x"', '"new x"')
    append_commit(root, {"metaData": metadata | {"schemaString": schema_text}})
    assert_same_model(root, ROWS.drop(columns="id").rename(columns={"x": "new x"}))


def test_deletion_vectors(root, assert_same_model, run):
    rows = ROWS.assign(partition=np.where(ROWS.id < 400, "a %20/b", "c"))
    write_deltalake(
        root,
        rows,
        partition_by=["partition"],
        configuration={"delta.enableDeletionVectors": "true"},
        writer_properties=WriterProperties(max_row_group_size=100),
    )
    first_file = min(read_actions(root, "add"), key=lambda action: action["path"])
    deleted_ids = [0, 7, *range(100, 200), 201, 333]
    add_deletion_vector(root, first_file, deleted_ids)
    expected_rows = rows.drop(deleted_ids)
    assert sorted(pa.table(DeltaTable(root).scan())["id"].to_pylist()) == expected_rows.id.tolist()
    assert_same_model(root, expected_rows)
    assert run("train", root, "--target", "y", "--model", "model.zarr", "--trees", 1)[0] == 0
    assert run("predict", "model.zarr", root, "--keep", "id", "--keep", "city", "--output", "out.csv")[0] == 0
    assert pd.read_csv("out.csv").id.tolist() == expected_rows.id.tolist()


@pytest.mark.slow
def test_int96_timestamps_are_instants(root, assert_same_model):
    rows = ROWS.assign(day=pd.to_datetime(ROWS.day, utc=True).dt.as_unit("us"))
    write_deltalake(root, rows)
    [path] = root.glob("*.parquet")
    pq.write_table(pq.read_table(path), path, use_deprecated_int96_timestamps=True, store_schema=False)
    assert_same_model(root, rows)


@pytest.mark.slow
def test_a_shallow_clone(root, assert_same_model, tmp_path):
    write_deltalake(root, ROWS)
    clone_root = tmp_path / "clone"
    (clone_root / "_delta_log").mkdir(parents=True)
    [add_action] = read_actions(root, "add")
    actions = [{action_type: read_actions(root, action_type)[0]} for action_type in ("protocol", "metaData")]
    append_commit(clone_root, *actions, {"add": add_action | {"path": (root / add_action["path"]).as_uri()}})
    assert_same_model(clone_root, ROWS)


@pytest.mark.slow
def test_a_job_runs_again_after_a_commit_that_changes_no_data_file(root, run, tmp_path):
    write_deltalake(root, ROWS, configuration={"delta.enableDeletionVectors": "true"})
    step = {"train": {"data": str(root), "target": "y", "model": "model.zarr", "trees": 1}}
    (tmp_path / "job.yaml").write_text(json.dumps({"steps": [step]}))
    assert run("run", "job.yaml")[0] == 0
    add_deletion_vector(root, read_actions(root, "add")[0], [1, 2])
    assert run("run", "job.yaml")[0] == 0
    assert load("model.zarr").forest_.metadata.n_rows == len(ROWS) - 2


@pytest.mark.slow
def test_a_cluster_reads_the_same_rows(root, live_rows, client, tmp_path):
    with client.as_current():
        store = ingest(root, target="y", store=tmp_path / "store.zarr")
    expected_model = create_forest("regression").fit(live_rows.drop(columns="y"), live_rows.y)
    assert_same_trees(expected_model, create_forest("regression").fit(store))


@pytest.mark.slow
def test_unreadable_table_is_rejected_with_the_cause(root, tmp_path, monkeypatch):
    def assert_rejected(error_type, message):
        with pytest.raises(error_type, match=message):
            ingest(root, target="y", store=tmp_path / "store.zarr")

    write_deltalake(root, ROWS, partition_by=["day"])
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "deltalake", None)
        assert_rejected(ParameterError, r"Delta table .* needs daskforest\[delta\]")
    shutil.rmtree(root / "day=2024-01-26")
    assert_rejected(DataError, "cannot read .*day=2024-01-26")
    DeltaTable(root).delete()
    assert_rejected(DataError, "Delta table .* has no rows")
    features = {"readerFeatures": ["futureFeature"], "writerFeatures": ["futureFeature"]}
    append_commit(root, {"protocol": {"minReaderVersion": 3, "minWriterVersion": 7, **features}})
    assert_rejected(DataError, "cannot read the Delta table .*futureFeature")
    (root / f"_delta_log/{2:020}.json").write_text("{truncated")
    assert_rejected(DataError, "cannot read the Delta table")


@pytest.mark.parametrize(
    ("table_format", "metadata_path"),
    [("Iceberg", "metadata/00001-3f9c.metadata.json"), ("Hudi", ".hoodie/hoodie.properties")],
)
def test_iceberg_and_hudi_tables_are_rejected(table_format, metadata_path, root, tmp_path):
    for path in (root / metadata_path, root / "data/partition.parquet"):
        path.parent.mkdir(parents=True)
        path.write_bytes(ROWS.to_parquet() if path.suffix == ".parquet" else b"{}")
    for data in (root, root.parent, root / "data", f"{root}/**/*.parquet", root / "data/partition.parquet"):
        with pytest.raises(DataError, match=f"my table is an Apache {table_format} table"):
            ingest(data, target="y", store=tmp_path / "store.zarr")
