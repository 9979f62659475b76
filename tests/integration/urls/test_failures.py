"""Every failure at a URL is reported in one line that contains the URL."""

import socket
import time

import pytest
from s3fs import S3File, S3FileSystem

from daskforest import DataError, ResourceError, StoreError, ingest, load
from tests.integration.urls.server import DISCONNECT, SECRET, strip_scheme

FAULTS = [DISCONNECT, "AccessDenied", "InternalError"]
LOCAL_TABLE = "rows.parquet"
LOCAL_MODEL = "saved.zarr"


def run_failing_command(run, *arguments):
    """Assert that the command fails with one error line, and does not log the secret key. Return that line."""
    status, _, log = run(*arguments)
    assert status == 1, log
    last_line = log.splitlines()[-1]
    assert last_line.startswith("error: "), log
    assert log.count("error: ") == 1, log
    assert SECRET not in log
    return last_line


def list_reading_commands(url):
    """Return commands whose first argument is an input under `url`."""
    return [
        ("train", f"{url}/rows.csv", "--target", "label", "--model", "model.zarr"),
        ("train", f"{url}/*.csv", "--target", "label", "--model", "model.zarr"),
        ("info", f"{url}/model.zarr"),
        ("evaluate", f"{url}/model.zarr", LOCAL_TABLE),
        ("run", f"{url}/job.yaml"),
    ]


def list_commands(url):
    """Return a command for each kind of input and output that can be under `url`."""
    return [
        *list_reading_commands(url),
        ("train", LOCAL_TABLE, "--target", "label", "--model", f"{url}/model.zarr"),
        ("train", LOCAL_TABLE, "--target", "label", "--model", "model.zarr", "--work-dir", f"{url}/work"),
        ("ingest", LOCAL_TABLE, "--target", "label", "--store", f"{url}/store.zarr"),
        ("predict", LOCAL_MODEL, LOCAL_TABLE, "--output", f"{url}/out.csv"),
    ]


@pytest.fixture
def local_files(tmp_path, table, model):
    table.to_parquet(tmp_path / LOCAL_TABLE)
    model.save(tmp_path / LOCAL_MODEL)


@pytest.mark.usefixtures("url", "local_files")
def test_a_missing_bucket_is_reported(run):
    for command in list_commands("s3://absent"):
        assert "the bucket absent does not exist" in run_failing_command(run, *command), command


@pytest.mark.usefixtures("local_files")
def test_a_missing_object_is_reported(run, url):
    for command in list_reading_commands(url):
        error_line = run_failing_command(run, *command)
        assert error_line.startswith("error: no such ")
        assert error_line.endswith(command[1])


@pytest.mark.usefixtures("local_files")
def test_a_refused_connection_is_reported(run, monkeypatch, request):
    with socket.socket() as reserved_socket:  # bound but not listening, so that no other program can use the port
        reserved_socket.bind(("127.0.0.1", 0))
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{reserved_socket.getsockname()[1]}")
        S3FileSystem.clear_instance_cache()
        request.addfinalizer(S3FileSystem.clear_instance_cache)
        for command in list_commands("s3://unreachable"):
            error_line = run_failing_command(run, *command)
            assert "s3://unreachable/" in error_line, command
            assert "Could not connect" in error_line


@pytest.mark.usefixtures("local_files")
def test_denied_access_is_reported(run, url, server):
    server.inject_fault("AccessDenied")
    for command in list_commands(url):
        assert f"cannot reach {url}/" in run_failing_command(run, *command), command


def test_credentials_for_one_prefix_can_save_and_load(url, server, model):
    server.inject_fault("AccessDenied", lambda request: not request.path.startswith(strip_scheme(url)))
    model.save(f"{url}/model.zarr")
    assert load(f"{url}/model.zarr").forest_.fingerprint() == model.forest_.fingerprint()


def test_a_password_in_a_url_is_rejected_and_not_logged(run):
    assert "no password" in run_failing_command(run, "info", f"s3://dummy:{SECRET}@bucket/model.zarr")


def test_a_disconnection_during_a_metadata_request_is_reported(run, url, server):
    server.inject_fault(DISCONNECT, lambda request: request.method == "HEAD" and "model.zarr" in request.path)
    assert "cannot reach" in run_failing_command(run, "info", f"{url}/model.zarr")


@pytest.mark.parametrize("n_valid_rows", [10, 150_000])
def test_no_thread_is_still_reading_after_an_invalid_row(n_valid_rows, url, s3, tmp_path, monkeypatch):
    """A thread that is still reading would abort the process at exit."""
    active_reads = []
    original_read = S3File.read

    def read_slowly(file, size):
        active_reads.append(file)
        if file.tell() > 0:
            time.sleep(0.1)
        content = original_read(file, size)
        active_reads.pop()
        return content

    s3.pipe_file(f"{url}/rows.csv", b"a,b\n" + b"1,2\n" * n_valid_rows + b"1,2,3\n" + b"1,2\n" * 1_000_000)
    monkeypatch.setattr(S3File, "read", read_slowly)
    with pytest.raises(DataError, match=f"row {n_valid_rows + 2} of {url}/rows.csv"):
        ingest(f"{url}/rows.csv", target="b", store=tmp_path / "store.zarr")
    assert active_reads == []


@pytest.mark.slow
@pytest.mark.parametrize("content", [None, b"", b"altered"])
def test_the_error_names_a_missing_or_corrupt_chunk(content, run, url, s3, model):
    model_url = f"{url}/model.zarr"
    model.save(model_url)
    [chunk_path] = s3.glob(f"{model_url}/*/splits/c/0/0")
    if content is None:
        s3.rm_file(chunk_path)
    else:
        s3.pipe_file(chunk_path, content)
    assert f"{model_url} is damaged: chunk 0 of 'splits'" in run_failing_command(run, "info", model_url)
    with pytest.raises(StoreError, match="chunk 0 of 'splits'"):
        load(model_url)


@pytest.mark.usefixtures("url")
@pytest.mark.parametrize("fault", FAULTS)
def test_an_outage_is_not_reported_as_corruption(fault, server, saved_urls):
    server.inject_fault(fault, lambda request: "splits/c" in request.path)
    with pytest.raises(ResourceError, match=r"cannot reach s3://.*/splits/c/0/0"):
        load(saved_urls.model)


@pytest.mark.parametrize("fault", FAULTS)
def test_a_failed_save_keeps_the_old_model(fault, url, server, s3, model):
    model.save(f"{url}/model.zarr")
    expected_paths = s3.find(url)
    server.inject_fault(fault, lambda request: request.method == "PUT" and "starts/c" in request.path)
    with pytest.raises(ResourceError, match="cannot reach"):
        model.save(f"{url}/model.zarr")
    assert s3.find(url) == expected_paths


@pytest.mark.usefixtures("local_files")
@pytest.mark.parametrize("suffix", ["parquet", "csv"])
@pytest.mark.parametrize(
    ("method", "request_index"),
    [("GET", 0), ("GET", -1), ("PUT", 0), ("POST", -1)],
    ids=["first read", "last read", "upload part", "upload completion"],
)
def test_a_failed_prediction_leaves_no_output(suffix, method, request_index, run, url, server, s3, table):
    input_url = f"{url}/in.{suffix}"
    output_url = f"{url}/out.{suffix}"
    command = ["predict", LOCAL_MODEL, input_url, "--output", output_url]
    s3.pipe_file(input_url, table.to_parquet() if suffix == "parquet" else table.to_csv(index=False).encode())

    # A successful run determines the request to fail, and how many equal requests precede it.
    server.requests.clear()
    assert run(*command)[0] == 0
    s3.rm_file(output_url)
    candidates = [request for request in server.requests if request.method == method and request.path.endswith(suffix)]
    failing_request = candidates[request_index]
    n_preceding = candidates[:request_index].count(failing_request)

    server.requests.clear()
    server.inject_fault(
        DISCONNECT, lambda request: request == failing_request and server.requests.count(request) > n_preceding
    )
    assert failing_request.path in run_failing_command(run, *command)
    assert s3.find(url) == [strip_scheme(input_url)]
