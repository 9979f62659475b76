import os
import uuid
from typing import NamedTuple

import fsspec.config
import pytest
from s3fs import S3FileSystem

from tests.integration.urls.server import BUCKET, SECRET, S3Server
from tests.tables import create_forest, make_mixed_table


@pytest.fixture(scope="session")
def server():
    with S3Server().serve_requests() as server:
        yield server


@pytest.fixture(scope="module", autouse=True)
def s3(server, tmp_path_factory):
    """Configure this process and its children for the server, without the user's settings. Yield a file system."""
    missing_path = str(tmp_path_factory.mktemp("settings") / "missing")
    environment = {
        "AWS_ACCESS_KEY_ID": "dummy",
        "AWS_SECRET_ACCESS_KEY": SECRET,
        "AWS_ENDPOINT_URL": server.endpoint,
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_MAX_ATTEMPTS": "1",
        "AWS_CONFIG_FILE": missing_path,
        "AWS_SHARED_CREDENTIALS_FILE": missing_path,
        "FSSPEC_CONFIG_DIR": missing_path,
    }
    with pytest.MonkeyPatch.context() as monkeypatch:
        for name in list(os.environ):
            if name.startswith(("AWS_", "FSSPEC_")) or name.lower().endswith("_proxy"):
                monkeypatch.delenv(name)
        for name, value in environment.items():
            monkeypatch.setenv(name, value)
        monkeypatch.setitem(fsspec.config.conf, "s3", {})
        monkeypatch.setattr(S3FileSystem, "retries", 1)
        S3FileSystem.clear_instance_cache()
        filesystem = S3FileSystem(use_listings_cache=False)
        filesystem.call_s3("create_bucket", Bucket=BUCKET)
        yield filesystem
        S3FileSystem.clear_instance_cache()


@pytest.fixture
def url(server, s3):
    """A unique prefix. No test may create or delete a bucket, leave an upload open, or write the secret key."""
    prefix = f"s3://{BUCKET}/{uuid.uuid4().hex[:8]}"
    server.requests.clear()
    yield prefix
    server.clear_fault()
    bucket_requests = [request for request in server.requests if "/" not in request.path]
    assert [request for request in bucket_requests if request.method in ("PUT", "DELETE")] == []
    assert s3.list_multipart_uploads(BUCKET) == []
    for path in s3.find(prefix):
        if "/c/" not in path:  # Zarr chunks contain only numbers
            assert SECRET.encode() not in s3.cat_file(path), path


@pytest.fixture(scope="session")
def table():
    X, targets = make_mixed_table(600)
    return X.assign(label=targets["binary"])


@pytest.fixture(scope="session")
def features(table):
    return table.drop(columns="label")


@pytest.fixture(scope="session")
def model(features, table):
    return create_forest("binary").fit(features, table.label)


@pytest.fixture(scope="session")
def other_model(features, table):
    return create_forest("binary", random_state=1).fit(features, table.label)


class SavedUrls(NamedTuple):
    table: str
    model: str


@pytest.fixture(scope="module")
def saved_urls(s3, table, model):
    """The URLs of `table` and `model`. Tests must not modify them."""
    urls = SavedUrls(f"s3://{BUCKET}/saved/table.parquet", f"s3://{BUCKET}/saved/model.zarr")
    s3.pipe_file(urls.table, table.to_parquet())
    model.save(urls.model)
    return urls
