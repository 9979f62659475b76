import gc
import os
import shutil
import tempfile
from dataclasses import replace

import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")

# Kernels skip bounds checks in production. Here an invalid index raises, in worker processes too.
os.environ.setdefault("NUMBA_BOUNDSCHECK", "1")
# The tests of the cuda device use a GPU where there is one.
os.environ.setdefault("NUMBA_ENABLE_CUDASIM", "0" if shutil.which("nvidia-smi") else "1")

_SLOWEST_DIRECTORIES = ("cluster", "memory", "contract")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Run each directory in one process, so that two seldom compile the same kernel, and start with the slowest."""
    for item in items:
        item.add_marker(pytest.mark.xdist_group(item.path.parent.name))
    items.sort(key=lambda item: item.path.parent.name not in _SLOWEST_DIRECTORIES)
    gc.freeze()  # or each full collection walks every library again


@pytest.fixture(scope="session")
def client():
    """A real cluster of two worker processes. It is not the default Client."""
    from daskforest.runtime.cluster import start_local_cluster

    with start_local_cluster(2, 1) as client:
        yield client


@pytest.fixture
def force_level_passes(monkeypatch):
    """Plan a small table as if it were far beyond memory, with histograms so large that workers merge them."""
    from daskforest.learners.forest import level_pass, planner

    plan_out_of_core = planner._ForestPlanner.plan_out_of_core
    changes = {"local_rows": 200, "block_rows": 150, "segment_bytes": 20_000}
    monkeypatch.setattr(planner._ForestPlanner, "plan_in_memory", lambda _: None)
    monkeypatch.setattr(
        planner._ForestPlanner, "plan_out_of_core", lambda *arguments: replace(plan_out_of_core(*arguments), **changes)
    )
    monkeypatch.setattr(level_pass, "MAX_DIRECT_MERGE_BYTES", 0)


@pytest.fixture
def run(capsys, monkeypatch, tmp_path):
    """Run the command line in this process, in a temporary directory. Return (status, stdout, stderr)."""
    from daskforest.cli.main import main

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("signal.signal", lambda *_: None)

    def run_command(*arguments):
        monkeypatch.setattr("sys.argv", ["daskforest", *map(str, arguments)])
        with pytest.raises(SystemExit) as exit_info:
            main()
        return exit_info.value.code or 0, *capsys.readouterr()

    return run_command


@pytest.fixture
def private_temp_directory(monkeypatch, tmp_path):
    """Make the temporary directory one that no other process can reach, like the disk of another machine."""
    if not os.path.isdir("/proc/self/fd"):  # noqa: PTH112
        pytest.skip("needs Linux")
    directory_descriptor = os.open(tmp_path, os.O_DIRECTORY)
    descriptor = os.dup2(directory_descriptor, 900, inheritable=False)
    monkeypatch.setattr(tempfile, "tempdir", f"/proc/self/fd/{descriptor}")
    yield tempfile.tempdir
    os.close(directory_descriptor)
    os.close(descriptor)
