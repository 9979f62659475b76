import runpy
from pathlib import Path

import pytest


@pytest.fixture
def make_data(monkeypatch):
    """Run the data generator of the example jobs, which writes train/ and test.parquet in a directory."""

    def make_data(directory):
        monkeypatch.setattr("sys.argv", ["make_data.py", str(directory), "--rows", "2400"])
        runpy.run_path(str(Path(__file__).parents[2] / "pipelines/jobs/make_data.py"), run_name="__main__")

    return make_data
