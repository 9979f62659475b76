"""The Kubernetes Job's command, in a process that simulates its pod: one CPU, no root, and read-only files."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import daskforest
from daskforest.runtime.memory import get_system_memory_bytes
from tests.jobs.manifests import read_manifest, read_pod_specs

pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform != "linux", reason="containers run Linux")]

POD = read_pod_specs()["job"]
[CONTAINER] = POD["containers"]
IS_WRITABLE_BY_MOUNT = {mount["mountPath"]: not mount.get("readOnly") for mount in CONTAINER["volumeMounts"]}
PROBE_SCRIPT = """
import os, daskforest
from daskforest import RandomForestClassifier
print(os.geteuid() != 0, len(os.sched_getaffinity(0)), os.path.exists(os.path.expanduser("~")))
open(daskforest.__file__ + ".new", "w")
"""


def build_unprivileged_prefix():
    """Return the command prefix that drops root privileges."""
    if os.geteuid() != 0:
        return []
    user, group = (POD["securityContext"][name] for name in ("runAsUser", "runAsGroup"))
    prefix = ["setpriv", f"--reuid={user}", f"--regid={group}", "--clear-groups"]
    # Root's Python and temporary directories may be private. This capability allows reading them, but not writing.
    prefix += ["--inh-caps=-all,+dac_read_search", "--ambient-caps=+dac_read_search"]
    if not shutil.which("setpriv") or subprocess.run([*prefix, "true"], capture_output=True).returncode:
        pytest.skip("as root, this needs setpriv and CAP_DAC_READ_SEARCH")
    return prefix


@pytest.fixture
def run_in_pod(tmp_path, make_data):
    """Create the pod's file system under tmp_path, and yield a function that runs Python in it."""

    def relocate_mount_paths(text):
        return re.sub(rf"(?<!\S)({'|'.join(IS_WRITABLE_BY_MOUNT)})\b", lambda match: f"{tmp_path}{match[0]}", text)

    prefix = [*build_unprivileged_prefix(), "taskset", "--cpu-list", str(min(os.sched_getaffinity(0)))]
    install_directory = tmp_path / "install"
    shutil.copytree(
        Path(daskforest.__file__).parent, install_directory / "daskforest", ignore=lambda *_: ["__pycache__"]
    )
    make_data(tmp_path / "volume/data")
    for mount in IS_WRITABLE_BY_MOUNT:
        Path(relocate_mount_paths(mount)).mkdir(exist_ok=True)
    for name, text in read_manifest("config")["data"].items():
        (tmp_path / "config" / name).write_text(relocate_mount_paths(text))
    for path in (tmp_path, *tmp_path.rglob("*")):
        path.chmod(0o777 if IS_WRITABLE_BY_MOUNT.get(f"/{path.relative_to(tmp_path)}") else 0o555)
    base_environment = {
        "PATH": os.environ["PATH"],
        "HOME": str(tmp_path / "absent"),
        "TMPDIR": relocate_mount_paths("/tmp"),
        "PYTHONPATH": str(install_directory),
    }

    def run_in_pod(*arguments, variables=CONTAINER["env"]):
        environment = base_environment | {
            variable["name"]: relocate_mount_paths(variable["value"]) for variable in variables
        }
        command = [*prefix, sys.executable, *map(relocate_mount_paths, arguments)]
        return subprocess.run(command, env=environment, cwd=install_directory, capture_output=True, text=True)

    yield run_in_pod
    for path in (tmp_path, *tmp_path.rglob("*")):
        path.chmod(0o755)


def test_job_command_runs_within_its_limits_and_resumes(run_in_pod, tmp_path):
    for status in ("done", "skipped"):
        process = run_in_pod("-m", *CONTAINER["command"])
        assert process.returncode == 0, process.stderr
        record = json.loads((tmp_path / "volume/out/run.json").read_text())
        assert [step["status"] for step in record["steps"]] == [status] * 4
    assert record["steps"][2]["result"]["metrics"]["accuracy"] > 0.85
    first_attempt = record["attempts"][0]
    assert first_attempt["resources"]["threads"] == 1
    assert (
        first_attempt["peak_memory"]["coordinator_bytes"]
        < first_attempt["resources"]["memory_limit_bytes"]
        < get_system_memory_bytes()
    )
    assert (tmp_path / "volume/out/model.zarr").stat().st_uid != 0
    assert any((tmp_path / "cache").iterdir())
    assert not list(tmp_path.glob("install/**/__pycache__"))


def test_package_runs_without_a_writable_kernel_cache(run_in_pod, tmp_path):
    probe = run_in_pod("-c", PROBE_SCRIPT, variables=())
    assert probe.stdout.split() == ["True", "1", "False"], probe.stderr
    assert f"Permission denied: '{tmp_path}/install/daskforest/" in probe.stderr
    ingest = ["ingest", "/volume/data/train", "--target", "clicked", "--store", "/volume/store"]
    process = run_in_pod("-m", "daskforest", *ingest, variables=())
    assert process.returncode == 0, process.stderr
    assert (tmp_path / "volume/store").is_dir()
    assert not list(tmp_path.rglob("*.nbi"))
