"""The disk cache of compiled kernels, tested in subprocesses that import a copy of the package."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import daskforest

# Prints the cache hits of one kernel, and the result of another that calls a helper in `hashing.py`.
TWO_KERNELS_SCRIPT = """
import sys
import numpy as np
from daskforest.core.dtypes import DenseView
from daskforest.kernels.common.bootstrap import create_bootstrap_sampler, is_bootstrap_sample_empty
from daskforest.kernels.common.partitioning import transpose_view

dtype = sys.argv[1]
bin_indices = np.arange(6).astype(dtype)
out = np.empty(6, dtype)
transpose_view(2, 3, DenseView(bin_indices, 3, 1, out), DenseView(out, 1, 2, out))
assert out.tolist() == [0, 3, 1, 4, 2, 5]
is_empty = is_bootstrap_sample_empty(create_bootstrap_sampler(100, 100), 1, 100)
print(sum(transpose_view.stats.cache_hits.values()), is_empty)
"""

# Prints the cache hits of a kernel that compiles quickly.
SMALL_KERNEL_SCRIPT = """
from daskforest.kernels.common.hashing import derive_key

derive_key(0, 0)
print(sum(derive_key.stats.cache_hits.values()))
"""


@pytest.fixture
def package_directory(tmp_path):
    """A copy of the package, with an empty cache."""
    source_directory = Path(daskforest.__file__).parent
    return shutil.copytree(source_directory, tmp_path / "daskforest", ignore=shutil.ignore_patterns("__pycache__"))


def start_script(package_directory, script=TWO_KERNELS_SCRIPT, dtype="u1", **variables):
    environment = {name: value for name, value in os.environ.items() if name != "NUMBA_CACHE_DIR"}
    command = [sys.executable, "-c", script, dtype]
    return subprocess.Popen(
        command, cwd=package_directory.parent, env=environment | variables, stdout=subprocess.PIPE, text=True
    )


def run_script(package_directory, script=TWO_KERNELS_SCRIPT, **variables):
    output, _ = start_script(package_directory, script, **variables).communicate()
    return output


@pytest.mark.slow
def test_concurrent_processes_can_fill_an_empty_cache(package_directory):
    dtypes = ["u1", "u2", "i8"]
    for expected in ("0 False\n", "1 False\n"):
        processes = [start_script(package_directory, dtype=dtype) for dtype in dtypes]
        assert [process.communicate()[0] for process in processes] == [expected] * len(dtypes)


@pytest.mark.slow
def test_editing_a_helper_in_another_file_recompiles_its_callers(package_directory):
    assert run_script(package_directory) == "0 False\n"
    helper_path = package_directory / "kernels/common/hashing.py"
    helper_path.write_text(helper_path.read_text().replace("signed(unsigned(mix_key(key, salt)) >> unsigned(1))", "0"))
    assert run_script(package_directory) == "0 True\n"


@pytest.mark.slow
def test_editing_any_kernel_package_or_compile_option_invalidates_the_cache(package_directory):
    assert run_script(package_directory, SMALL_KERNEL_SCRIPT) == "0\n"
    assert run_script(package_directory, SMALL_KERNEL_SCRIPT) == "1\n"
    for name in ("kernels/predict/traversal.py", "core/jit.py", "core/numba_internals.py", "core/dtypes.py"):
        with (package_directory / name).open("a") as source_file:
            source_file.write("# edited\n")
        assert run_script(package_directory, SMALL_KERNEL_SCRIPT) == "0\n", name
    assert run_script(package_directory, SMALL_KERNEL_SCRIPT) == "1\n"


@pytest.mark.slow
def test_kernels_run_without_a_writable_cache_directory(package_directory):
    blocking_file = package_directory / "kernels/common/__pycache__"
    blocking_file.touch()  # a regular file, so that not even root can create the directories
    assert run_script(package_directory, HOME=str(blocking_file), XDG_CACHE_HOME=str(blocking_file)) == "0 False\n"
