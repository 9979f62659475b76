"""The simulator does not check types, so each kernel is also compiled for the arguments that training passes to it."""

import os
import pickle
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import daskforest
from tests.tables import create_forest, make_mixed_table

# Fused operations, operations without a rounding mode (which the assembler may fuse), and approximations.
INEXACT_INSTRUCTION_PATTERN = r"\b(fma\.\w+|mad\.\w+|add|sub|mul)\.f(32|64)|approx.f64"


def create_placeholder_array(array):
    return np.empty((2,) * array.ndim, array.dtype)


def record_kernel_launches(monkeypatch):
    """Train and predict on the cuda device, and return `{(module_name, kernel_name): placeholder arguments}`."""
    from daskforest.kernels.cuda.stream import CudaStream, map_arrays
    from daskforest.learners.forest.cuda.planner import GpuMemoryPlanner

    launches = {}
    original_launch_kernel = CudaStream.launch_kernel

    def record_launch(stream, kernel, n_blocks, n_threads, *arguments, **options):
        placeholders = [map_arrays(create_placeholder_array, argument) for argument in arguments]
        launches[kernel.py_func.__module__, kernel.py_func.__name__] = placeholders
        original_launch_kernel(stream, kernel, n_blocks, n_threads, *arguments, **options)

    monkeypatch.setattr(CudaStream, "launch_kernel", record_launch)
    X, targets = make_mixed_table(30)
    model = create_forest("binary", n_estimators=1, max_depth=2, device="cuda").fit(X, targets["binary"])
    model.predict(X)
    model.apply(X)
    # Train again as if the table did not fit on the GPU, which launches the level pass kernel.
    monkeypatch.setattr(GpuMemoryPlanner, "max_concurrent_trees", 0)
    monkeypatch.setattr(GpuMemoryPlanner, "compute_max_local_rows", lambda *_: 10)
    model.fit(X, targets["binary"])
    return launches


@pytest.mark.slow
def test_every_kernel_compiles_to_ptx_with_cpu_rounding(monkeypatch, tmp_path):
    launches_path = tmp_path / "launches"
    launches_path.write_bytes(pickle.dumps(record_kernel_launches(monkeypatch)))
    command = [sys.executable, Path(__file__).with_name("compile_to_ptx.py"), launches_path]
    subprocess.run(command, check=True, env=os.environ | {"NUMBA_ENABLE_CUDASIM": "0", "NUMBA_BOUNDSCHECK": "0"})

    ptx_by_kernel = {path.stem: path.read_text() for path in tmp_path.glob("*.ptx")}
    sources = "".join(path.read_text() for path in Path(daskforest.__file__).parent.glob("kernels/cuda/*.py"))
    assert set(ptx_by_kernel) == set(re.findall(r"@device_kernel\ndef (\w+)", sources))
    assert "mul.rn.f64" in ptx_by_kernel["grow_level"]
    assert "atom.shared.add.u32" in ptx_by_kernel["grow_level"]
    assert not re.search(INEXACT_INSTRUCTION_PATTERN, "".join(ptx_by_kernel.values()))
