"""Every use of numba-cuda's private API, each with its reason.

tests/cuda/test_numba_cuda_internals.py fails if the library changes anything that this module relies on. Run it
before raising the upper version bound in pyproject.toml.

A *dispatcher* is the object that `cuda.jit` returns. It compiles its function once for each signature.
"""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, TypeAlias, TypeVar

import numpy as np
from numba import cuda
from numba.core.compiler_lock import global_compiler_lock
from numba.cuda.cudadrv import driver, nvvm

from daskforest.core.dtypes import Array
from daskforest.core.jit import DependencyAwareCache

# Numba has no type annotations, and its simulator uses other classes than the real target.
CudaDispatcher: TypeAlias = Any
DeviceArray: TypeAlias = Any

_Compiled = TypeVar("_Compiled")

# A failed allocation raises this class, which `numba.cuda` does not export.
CudaAPIError = driver.CudaAPIError


def compile_without_fma(compile_function: Callable[..., _Compiled], *arguments: object, **options: object) -> _Compiled:
    """Call `compile_function(*arguments, **options)` with fused multiply-add (FMA) disabled.

    FMA rounds once where the CPU kernels round twice, which can change a split. NVVM has an option to disable it, but
    `cuda.jit` cannot pass it. So `nvvm.compile_ir` is replaced during the call, under Numba's compiler lock.
    """
    with global_compiler_lock:
        original_compile_ir = nvvm.compile_ir
        nvvm.compile_ir = partial(original_compile_ir, fma=False)
        try:
            return compile_function(*arguments, **options)
        finally:
            nvvm.compile_ir = original_compile_ir


def disable_fma(dispatcher: CudaDispatcher) -> None:
    """Make the dispatcher compile every signature through `compile_without_fma`.

    This relies on a launch calling `dispatcher.compile`, and on that method generating the PTX before it returns.
    """
    dispatcher.compile = partial(compile_without_fma, dispatcher.compile)


def enable_disk_cache(dispatcher: CudaDispatcher) -> None:
    """Cache the dispatcher's compiled kernels on disk, if a cache directory is writable.

    The public option, `cache=True`, does not notice changes to helpers in other files, and is unsafe when processes
    compile different signatures concurrently. `DependencyAwareCache` fixes both, but there is no API to install it.
    """
    from numba.cuda.dispatcher import CUDACache  # the simulator does not define it

    class CudaKernelCache(DependencyAwareCache, CUDACache):
        pass

    with suppress(RuntimeError):  # no writable cache directory: each process compiles
        dispatcher._cache = CudaKernelCache(dispatcher.py_func)


def flush_pending_deallocations() -> None:
    """Free the GPU memory of arrays that are no longer referenced.

    Numba defers these deallocations until they reach a fifth of the GPU's memory, which the memory planner does not
    allow for. The public API can only defer them further.
    """
    cuda.current_context().memory_manager.deallocations.clear()


def unwrap_simulated_array(array: DeviceArray) -> Array:
    """Return the NumPy array that backs a device array of the simulator, without a copy.

    The simulator unwraps kernel arguments itself, but not the members of a named tuple, and compiled CPU helpers
    reject its wrapper class. A structured array becomes a record array, because kernels read fields as attributes.
    """
    host_array = array._ary
    return host_array.view(np.recarray) if host_array.dtype.names else host_array
