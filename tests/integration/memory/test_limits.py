"""The default memory limit, the limit that an error suggests, and the checks of free disk space."""

import re

import psutil
import pytest

from daskforest import ResourceError, ingest
from daskforest.cli.options import ExecutionOptions
from daskforest.cli.settings import open_cli_runner
from daskforest.ingestion import binning
from daskforest.model import storage
from daskforest.runtime.memory import get_system_memory_bytes
from tests.tables import create_forest, make_noisy_table


@pytest.mark.parametrize(
    ("cgroup_membership", "cgroup_files", "expected_bytes"),
    [
        ("0::/", {"memory.max": "2000000"}, 2_000_000),
        ("0::/", {"memory.max": "max", "memory.high": "max"}, None),
        ("0::/batch/job", {"batch/job/memory.max": "max", "batch/memory.max": "3000000"}, 3_000_000),
        ("0::/job", {"job/memory.max": "5000000", "job/memory.high": "4000000"}, 4_000_000),
        ("5:cpu:/other\n4:memory:/docker/abc", {"memory/memory.limit_in_bytes": "6000000"}, 6_000_000),
        ("4:memory:/", {"memory/memory.limit_in_bytes": str(2**63 - 4096)}, None),
    ],
)
def test_system_memory_is_the_lowest_cgroup_limit(cgroup_membership, cgroup_files, expected_bytes, tmp_path):
    """If `expected_bytes` is None, no cgroup has a limit and the physical memory applies."""
    contents = {f"sys/fs/cgroup/{name}": content for name, content in cgroup_files.items()}
    contents["proc/self/cgroup"] = cgroup_membership
    for relative_path, content in contents.items():
        path = tmp_path / relative_path
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(content + "\n")
    assert get_system_memory_bytes(tmp_path) == (expected_bytes or psutil.virtual_memory().total)


@pytest.mark.parametrize("initial_limit", ["360MB", "450MB", "600MB", "2GB"])
@pytest.mark.parametrize("additional_bytes", [10**6, 10**8, 10**9])
def test_the_suggested_limit_provides_the_required_budget(initial_limit, additional_bytes):
    with open_cli_runner(ExecutionOptions(memory=initial_limit)) as runner:
        required_bytes = runner.local_resources.budget_bytes + additional_bytes
        suggested_limit = runner.local_resources.compute_memory_limit(required_bytes)
    with open_cli_runner(ExecutionOptions(memory=str(suggested_limit))) as runner:
        assert runner.local_resources.budget_bytes >= required_bytes


def test_a_model_larger_than_the_free_disk_space_is_rejected_after_its_first_trees(tmp_path, monkeypatch):
    monkeypatch.setattr(storage, "_SAMPLE_BYTES", 1)
    monkeypatch.setattr(storage, "get_free_disk_bytes", lambda _: 10**8)
    message = rf"remaining trees will take about .*{re.escape(str(tmp_path))} has 100 MB"
    with pytest.raises(ResourceError, match=message):
        create_forest("regression", n_estimators=5000).fit(*make_noisy_table(20_000), save_to=tmp_path / "model")


def test_a_store_larger_than_the_free_disk_space_is_rejected_before_it_is_written(tmp_path, monkeypatch):
    monkeypatch.setattr(binning, "get_free_disk_bytes", lambda _: 50_000)
    with pytest.raises(ResourceError, match=r"will take over 120 kB, but .* has 50 kB free"):
        ingest(*make_noisy_table(20_000), store=tmp_path / "store")
    assert list(tmp_path.iterdir()) == []
