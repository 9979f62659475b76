"""The documented URL forms, on servers that listen on the loopback interface."""

import asyncio
import os
import subprocess
import sys
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import asyncssh
import fsspec.config
import numpy as np
import pandas as pd
import pytest
from deltalake import DeltaTable, write_deltalake
from fsspec.implementations.sftp import SFTPFileSystem

from daskforest import ResourceError, ingest, load
from daskforest.core.filesystem import get_file_signature
from daskforest.core.paths import format_location, resolve_location
from tests.integration.urls.server import SECRET
from tests.readers.lakehouse.delta_tables import add_deletion_vector, generate_rows, read_actions
from tests.tables import assert_same_trees, create_forest

TRAIN_OPTIONS = ("--target", "label", "--trees", 3, "--seed", 0)


class PasswordServer(asyncssh.SSHServer):
    def password_auth_supported(self):
        return True

    def validate_password(self, username, password):
        return (username, password) == ("tester", SECRET)


@pytest.fixture
def sftp_url(tmp_path, monkeypatch):
    """Serve `tmp_path / "served"`, with the password in fsspec's configuration."""

    async def start_server():
        return await asyncssh.listen(
            "127.0.0.1",
            server_factory=PasswordServer,
            server_host_keys=[asyncssh.generate_private_key("ssh-ed25519")],
            sftp_factory=partial(asyncssh.SFTPServer, chroot=bytes(tmp_path / "served")),
            gss_host=None,
        )

    (tmp_path / "served").mkdir()
    monkeypatch.setitem(fsspec.config.conf, "sftp", {"password": SECRET, "look_for_keys": False, "allow_agent": False})
    loop = asyncio.new_event_loop()
    server = loop.run_until_complete(start_server())
    thread = threading.Thread(target=loop.run_forever, daemon=True)
    thread.start()
    yield f"sftp://tester@127.0.0.1:{server.get_port()}"
    SFTPFileSystem.clear_instance_cache()
    loop.call_soon_threadsafe(server.close)
    loop.call_soon_threadsafe(loop.stop)
    thread.join()


class NoRangeHandler(SimpleHTTPRequestHandler):
    """Ignores `Range`, as its base class does. Under /streamed, it sends no Content-Length either."""

    def send_header(self, keyword, value):
        if keyword != "Content-Length" or not self.path.startswith("/streamed"):
            super().send_header(keyword, value)

    def log_message(self, *_):
        pass


@pytest.fixture
def http_url(tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(NoRangeHandler, directory=tmp_path)) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def write_rows(rows, path):
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix == ".parquet":
        rows.to_parquet(path, row_group_size=100)
    else:
        rows.to_csv(path, index=False)


def assert_training_matches(run, data, expected_model, *options, model_path="model.zarr"):
    status, _, log = run("train", data, "--model", model_path, *TRAIN_OPTIONS, *options)
    assert status == 0, log
    assert_same_trees(load(model_path), expected_model)


@pytest.mark.parametrize("name", ["rows.parquet", "rows.csv"])
def test_a_file_is_read_without_permission_to_list_its_bucket(name, run, url, server, s3, table, model, tmp_path):
    write_rows(table, tmp_path / name)
    s3.put_file(tmp_path / name, f"{url}/{name}")
    server.inject_fault("AccessDenied", lambda request: request.method == "LIST" or not request.path.endswith(name))
    assert_training_matches(run, f"{url}/{name}", model)
    np.testing.assert_array_equal(model.predict(f"{url}/{name}"), model.predict(table))
    with pytest.raises(ResourceError, match=f"cannot reach {url}/absent.csv"):
        model.predict(f"{url}/absent.csv")


@pytest.mark.slow
@pytest.mark.parametrize("suffix", ["parquet", "csv"])
def test_inputs_models_and_outputs_can_be_on_sftp(suffix, sftp_url, run, table, model, tmp_path):
    for index in range(4):
        write_rows(table[index * 150 : index * 150 + 150], tmp_path / f"served/data/{index}.{suffix}")
    model_url = f"{sftp_url}/model.zarr"
    output_url = f"{sftp_url}/out.{suffix}"
    for data in (f"{sftp_url}/data", f"{sftp_url}/data/*.{suffix}"):
        assert_training_matches(
            run, data, model, "--threads", 2, "--work-dir", f"{sftp_url}/work", model_path=model_url
        )
        assert run("predict", model_url, data, "--output", output_url)[0] == 0
    read_output = pd.read_parquet if suffix == "parquet" else pd.read_csv
    np.testing.assert_array_equal(read_output(tmp_path / f"served/out.{suffix}").prediction, model.predict(table))
    assert {path.name for path in (tmp_path / "served").iterdir()} == {"data", "model.zarr", f"out.{suffix}", "work"}
    assert len(list(tmp_path.glob("served/model.zarr/*"))) == 2


def test_an_sftp_location_keeps_its_host_and_its_signature_ignores_access_time(sftp_url, tmp_path):
    path = tmp_path / "served/rows.csv"
    path.write_text("a\n1\n")
    location = resolve_location(f"{sftp_url}/rows.csv")
    assert format_location(location) == f"{sftp_url}/rows.csv"
    signature = get_file_signature(location)
    os.utime(path, (0, path.stat().st_mtime))
    assert get_file_signature(location) == signature


@pytest.mark.parametrize("name", ["sized/rows.parquet", "sized/rows.csv", "streamed/rows.parquet", "streamed/rows.csv"])
def test_an_http_server_need_not_support_range_requests(name, http_url, run, table, model, tmp_path):
    write_rows(table[:10], tmp_path / name)
    os.utime(tmp_path / name, (0, 0))
    assert len(model.predict(f"{http_url}/{name}")) == 10
    write_rows(table, tmp_path / name)
    assert_training_matches(run, f"{http_url}/{name}", model)
    assert_training_matches(run, f"simplecache::{http_url}/{name}", model)


@pytest.mark.slow
def test_a_cache_prefix_never_returns_outdated_content(run, url, s3, table):
    data = f"simplecache::{url}/rows.parquet"
    model_url = f"simplecache::{url}/model.zarr"
    for rows in (table[:100], table):
        s3.pipe_file(f"{url}/rows.parquet", rows.to_parquet())
        expected_model = create_forest("binary").fit(rows.drop(columns="label"), rows.label)
        assert_training_matches(run, data, expected_model, model_path=model_url)


@pytest.mark.parametrize("prefix", ["file://", "file://localhost", "file:", "simplecache::file://"])
def test_a_file_url_is_percent_decoded(prefix, run, table, model, tmp_path):
    write_rows(table, tmp_path / "my data é/100%.csv")
    directory_url = (tmp_path / "my data é").as_uri().replace("file://", prefix)
    assert_training_matches(run, f"{directory_url}/100%25.csv", model, model_path=f"{directory_url}/my%20model.zarr")
    assert (tmp_path / "my data é/my model.zarr").is_dir()


@pytest.mark.slow
def test_a_remote_delta_table_excludes_deleted_rows(url, s3, tmp_path):
    rows = generate_rows()
    root = tmp_path / "table"
    write_deltalake(root, rows, partition_by=["day"], configuration={"delta.enableDeletionVectors": "true"})
    first_file = min(read_actions(root, "add"), key=lambda action: action["path"])
    DeltaTable(root).delete("id >= 580")
    DeltaTable(root).create_checkpoint()
    add_deletion_vector(root, first_file, [3, 4])
    s3.put(str(root), f"{url}/table", recursive=True)
    live_rows = rows[:580].drop([3, 4])
    expected_model = create_forest("regression").fit(live_rows.drop(columns="y"), live_rows.y)
    for data in (f"{url}/table", f"{url}/table/day=*/*.parquet"):
        store = ingest(data, target="y", store=tmp_path / "store.zarr")
        assert_same_trees(create_forest("regression").fit(store), expected_model)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("scheme", "settings", "message"),
    [
        ("tls", {}, "needs a TLS certificate"),
        ("tls", {"TLS__CA_FILE": "absent.pem", "TLS__CLIENT__CERT": "absent.pem"}, "cannot load the certificates"),
        ("tcp", {"REQUIRE_ENCRYPTION": "True"}, "is not a tls:// address"),
    ],
)
def test_invalid_tls_settings_are_reported_in_one_line(scheme, settings, message, server, table, tmp_path):
    write_rows(table, tmp_path / "rows.csv")
    address = server.endpoint.replace("http", scheme)
    command = ["train", "rows.csv", "--target", "label", "--model", "model.zarr", "--scheduler", address]
    environment = os.environ | {f"DASK_DISTRIBUTED__COMM__{name}": value for name, value in settings.items()}
    process = subprocess.run(
        [sys.executable, "-m", "daskforest", *command], cwd=tmp_path, env=environment, capture_output=True, text=True
    )
    [line] = process.stderr.splitlines()
    assert process.returncode == 1
    assert message in line
