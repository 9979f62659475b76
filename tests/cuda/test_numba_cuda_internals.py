"""These tests fail when numba-cuda changes a private API that `numba_cuda_internals` uses.

The simulator replaces most of the library, and is selected at import. So each `check_` function runs in a subprocess
that executes this file. Only the calls that need a GPU driver are stubbed.
"""

import logging
import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

COMPUTE_CAPABILITY = (8, 0)


def multiply_and_add(values):
    values[0] = values[1] * values[2] + values[3]


def stub_gpu_driver():
    """Let a dispatcher compile to PTX, and cache the result, without a GPU."""
    from numba.cuda import codegen, dispatcher
    from numba.cuda.cudadrv import devices

    device = SimpleNamespace(compute_capability=COMPUTE_CAPABILITY)
    dispatcher.get_current_device = lambda: device
    devices.get_context = lambda: SimpleNamespace(device=device)
    codegen.JITCUDACodegen.magic_tuple = lambda _: COMPUTE_CAPABILITY
    dispatcher._Kernel.bind = lambda _: None


def compile_as_launch_does(dispatcher, dtype):
    """Call the method that a launch calls for a new signature, and return the kernel's PTX."""
    kernel = dispatcher._compile_for_args(np.zeros(4, dtype))
    return kernel.inspect_asm(cc=None)  # the current device; an explicit value would compile again


def check_launch_compiles_without_fma():
    from numba import cuda

    from daskforest.kernels.cuda.compilation import device_kernel

    stub_gpu_driver()
    ptx = compile_as_launch_does(device_kernel(multiply_and_add), np.float64)
    assert "mul.rn.f64" in ptx
    assert "fma." not in ptx
    # Other kernels in the process keep the default.
    assert "fma.rn.f64" in compile_as_launch_does(cuda.jit(multiply_and_add, lto=False), np.float64)


def check_failed_compilation_restores_compiler():
    from numba.cuda.cudadrv import nvvm

    from daskforest.kernels.cuda.numba_cuda_internals import compile_without_fma

    original_compile_ir = nvvm.compile_ir
    with pytest.raises(ZeroDivisionError):
        compile_without_fma(divmod, 1, 0)
    assert nvvm.compile_ir is original_compile_ir


def check_dispatcher_uses_dependency_aware_cache():
    from daskforest.kernels.cuda.compilation import device_kernel

    stub_gpu_driver()
    first_dispatcher = device_kernel(multiply_and_add)
    expected_ptx = compile_as_launch_does(first_dispatcher, np.float64)
    compile_as_launch_does(first_dispatcher, np.float32)
    # Numba's default cache has one index file for all signatures.
    assert len(list(Path(first_dispatcher.stats.cache_path).glob("*.nbi"))) == 2

    second_dispatcher = device_kernel(multiply_and_add)
    assert compile_as_launch_does(second_dispatcher, np.float64) == expected_ptx
    assert second_dispatcher.stats.cache_hits.total() == 1
    assert second_dispatcher.stats.cache_misses.total() == 0


def check_pending_deallocations_are_flushed():
    from numba import cuda
    from numba.cuda.cudadrv import driver

    from daskforest.kernels.cuda.numba_cuda_internals import flush_pending_deallocations

    context = driver.Context(device=None, handle=None)
    cuda.current_context = lambda: context
    context.memory_manager.deallocations.memory_capacity = 2**30
    driver._logger = logging.getLogger(__name__)  # normally set when the driver is initialized
    freed_pointers = []
    driver.driver = SimpleNamespace(cuMemFree=freed_pointers.append)
    finalize_allocation = driver._alloc_finalizer(context.memory_manager, "pointer", "key", 8)
    finalize_allocation()
    assert freed_pointers == []
    flush_pending_deallocations()
    assert freed_pointers == ["pointer"]


def check_failed_allocation_raises_resource_error():
    from numba import cuda
    from numba.cuda.cudadrv import driver

    from daskforest.core.errors import ResourceError
    from daskforest.kernels.cuda.stream import CudaStream

    def fail_allocation(*_arguments, **_options):
        raise driver.CudaAPIError(2, "CUDA_ERROR_OUT_OF_MEMORY")

    cuda.stream = lambda: None
    cuda.device_array = fail_allocation
    with pytest.raises(ResourceError, match=r"shape \(3, 2\) and dtype int64.*CUDA_ERROR_OUT_OF_MEMORY"):
        CudaStream().allocate_array((3, 2), np.int64)


def check_simulated_array_is_unwrapped_without_copy():
    from numba import cuda

    from daskforest.kernels.cuda.numba_cuda_internals import unwrap_simulated_array

    device_array = cuda.to_device(np.zeros(2, [("depth", np.int32)]))
    unwrap_simulated_array(device_array)[1].depth = 7
    assert device_array.copy_to_host()["depth"].tolist() == [0, 7]
    assert type(unwrap_simulated_array(cuda.to_device(np.zeros(2)))) is np.ndarray


def run_checks_in_subprocess(checks, cache_directory, use_simulator):
    environment = os.environ | {
        "NUMBA_ENABLE_CUDASIM": str(int(use_simulator)),
        "NUMBA_BOUNDSCHECK": "0",
        "NUMBA_CACHE_DIR": str(cache_directory),
    }
    subprocess.run([sys.executable, __file__, *(check.__name__ for check in checks)], check=True, env=environment)


@pytest.mark.slow
def test_fma_is_disabled_only_for_our_kernels(tmp_path):
    checks = [check_launch_compiles_without_fma, check_failed_compilation_restores_compiler]
    run_checks_in_subprocess(checks, tmp_path, use_simulator=False)


@pytest.mark.slow
def test_disk_cache(tmp_path):
    run_checks_in_subprocess([check_dispatcher_uses_dependency_aware_cache], tmp_path, use_simulator=False)


@pytest.mark.slow
def test_memory_management(tmp_path):
    checks = [check_pending_deallocations_are_flushed, check_failed_allocation_raises_resource_error]
    run_checks_in_subprocess(checks, tmp_path, use_simulator=False)


@pytest.mark.slow
def test_simulated_arrays(tmp_path):
    run_checks_in_subprocess([check_simulated_array_is_unwrapped_without_copy], tmp_path, use_simulator=True)


if __name__ == "__main__":
    for check_name in sys.argv[1:]:
        globals()[check_name]()
