"""Decorators that compile CUDA kernels, for a GPU or for Numba's simulator.

The simulator (`NUMBA_ENABLE_CUDASIM=1`) interprets a kernel as Python, with one Python thread for each GPU thread.
"""

from collections.abc import Callable
from typing import cast

from numba import cuda

from daskforest.core.jit import Function, kernel
from daskforest.kernels.cuda.numba_cuda_internals import CudaDispatcher, disable_fma, enable_disk_cache

IS_SIMULATED = bool(cuda.config.ENABLE_CUDASIM)
MAX_THREADS_PER_BLOCK = 1024

# Small grids are expected: the first and last levels of a forest have few nodes.
cuda.config.CUDA_LOW_OCCUPANCY_WARNINGS = False


def device_kernel(function: Callable[..., None]) -> CudaDispatcher:
    """Compile an entry point without fused multiply-add, and cache it on disk.

    The launch bounds limit the registers per thread, so that a block can have `MAX_THREADS_PER_BLOCK` threads.
    """
    if IS_SIMULATED:
        return cuda.jit(function)
    dispatcher = cuda.jit(function, lto=False, launch_bounds=(MAX_THREADS_PER_BLOCK, 1))
    disable_fma(dispatcher)
    enable_disk_cache(dispatcher)
    return dispatcher


def device_function(function: Function) -> Function:
    """Compile a helper that uses the `cuda` module, and inline it into its callers."""
    options = {} if IS_SIMULATED else {"forceinline": True}
    return cast(Function, cuda.jit(function, device=True, **options))


def wrap_cpu_helper(helper: Function) -> Function:
    """Make an `inlined` helper that uses compiler intrinsics callable from a CUDA kernel.

    A GPU compiles the helper as it is. The simulator cannot interpret intrinsics, so it calls the helper as a
    separately compiled CPU kernel.
    """
    return kernel(helper) if IS_SIMULATED else helper
