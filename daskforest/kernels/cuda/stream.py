"""Host-side access to a GPU: device queries, memory transfers and kernel launches.

Kernel arguments are scalars, arrays, or nested named tuples of those. A *grid-stride* kernel loops over its items in
increments of the grid size, so it is correct for any number of threads.
"""

import sys
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import TypeVar, cast

import numpy as np
from numba import cuda
from numpy.typing import DTypeLike

from daskforest.core.dtypes import Array
from daskforest.core.errors import ResourceError
from daskforest.kernels.cuda.compilation import IS_SIMULATED, MAX_THREADS_PER_BLOCK
from daskforest.kernels.cuda.initialization import copy_strided_rows
from daskforest.kernels.cuda.numba_cuda_internals import (
    CudaAPIError,
    CudaDispatcher,
    DeviceArray,
    flush_pending_deallocations,
    unwrap_simulated_array,
)

_Argument = TypeVar("_Argument")

_GRID_STRIDE_THREADS_PER_BLOCK = 256
_GRID_STRIDE_BLOCKS_PER_MULTIPROCESSOR = 32

_SIMULATED_THREADS_PER_BLOCK = 3
_SIMULATED_GRID_STRIDE_BLOCKS = 2
_SIMULATED_FREE_BYTES = 2**30
_SIMULATED_SWITCH_INTERVAL_SECONDS = 1e-5

# Numba loads a cached kernel at its first launch, which is not thread-safe. The simulator runs one kernel at a time.
_launch_lock = threading.Lock()


def get_gpu_info() -> tuple[str, str, int]:
    """Return the name, UUID and free bytes of the first visible GPU. Raise if it cannot run a kernel."""
    if IS_SIMULATED:
        return "Numba's CUDA simulator", "", _SIMULATED_FREE_BYTES
    context = cuda.current_context()
    _check_kernel_launch()
    release_gpu_memory()
    return context.device.name, context.device.uuid, context.get_memory_info().free


@cache
def _check_kernel_launch() -> None:
    """Run a trivial kernel, to fail early if the compiler is incompatible with the GPU, its driver or NumPy."""
    stream = CudaStream()
    array = stream.upload_arrays(np.zeros(1, np.uint8))
    stream.launch_grid_stride_kernel(copy_strided_rows, 1, array, 1, 1, 1, array, 1)
    stream.synchronize()


def count_gpus() -> int:
    """Return the number of GPUs that are visible to this process."""
    return len(cuda.gpus)


def count_multiprocessors() -> int:
    """Return the number of streaming multiprocessors of the current GPU."""
    return 1 if IS_SIMULATED else cuda.get_current_device().MULTIPROCESSOR_COUNT


def release_gpu_memory() -> None:
    """Free the memory of unreferenced device arrays now, instead of when Numba chooses to."""
    if not IS_SIMULATED:
        flush_pending_deallocations()


def map_arrays(function: Callable[[Array], Array], value: _Argument) -> _Argument:
    """Apply `function` to an array, or to each array in nested named tuples. Scalars are returned unchanged."""
    if isinstance(value, tuple):
        members = [map_arrays(function, member) for member in value]
        return type(value)(*members)
    if getattr(value, "ndim", 0):
        return cast(_Argument, function(cast(Array, value)))
    return value


class CudaStream:
    """A queue of transfers and launches that the GPU executes in order, concurrently with other streams.

    Only `download_array` and `synchronize` wait for the queued work.
    """

    def __init__(self) -> None:
        self._stream = cuda.stream()

    def allocate_array(self, shape: int | tuple[int, ...], dtype: DTypeLike) -> Array:
        """Return an uninitialized device array. Raise ResourceError if the allocation fails."""
        try:
            return cuda.device_array(shape, dtype, stream=self._stream)
        except CudaAPIError as error:
            raise ResourceError(
                f"cannot allocate an array of shape {shape} and dtype {np.dtype(dtype)} on the GPU; "
                f"check whether another process is using its memory ({error})"
            ) from error

    def upload_arrays(self, value: _Argument) -> _Argument:
        """Return a device copy of an array, or of each array in nested named tuples."""
        return map_arrays(lambda array: self.copy_array(array, self.allocate_array(array.shape, array.dtype)), value)

    def copy_array(self, source: Array, destination: DeviceArray) -> Array:
        """Copy a host or device array to a device array of the same shape, and return `destination`."""
        if source.size:
            if isinstance(source, np.ndarray):
                source = np.ascontiguousarray(source)
            destination.copy_to_device(source, self._stream)
        return destination

    def download_array(self, array: DeviceArray, out: Array | None = None) -> Array:
        """Copy a device array to `out` or to a new host array, wait for the stream, and return the host array."""
        if out is None:
            out = np.empty(array.shape, array.dtype)
        if array.size:
            array.copy_to_host(out, self._stream)
        self.synchronize()
        return out

    def synchronize(self) -> None:
        """Wait until all queued work has finished."""
        self._stream.synchronize()

    def launch_kernel(
        self, kernel: CudaDispatcher, n_blocks: int, n_threads: int, *arguments: object, shared_bytes: int = 0
    ) -> None:
        """Queue a launch with `n_threads` threads and `shared_bytes` of dynamic shared memory per block.

        The kernel must be correct for any number of warps per block, because the simulator ignores `n_threads`.
        """
        if not IS_SIMULATED:
            with _launch_lock:
                kernel[n_blocks, min(n_threads, MAX_THREADS_PER_BLOCK), self._stream, shared_bytes](*arguments)
            return
        with _launch_lock, _configure_interpreter_for_simulator():
            host_arguments = [
                map_arrays(unwrap_simulated_array, argument) if isinstance(argument, tuple) else argument
                for argument in arguments
            ]
            kernel[n_blocks, _SIMULATED_THREADS_PER_BLOCK, 0, shared_bytes](*host_arguments)

    def launch_grid_stride_kernel(self, kernel: CudaDispatcher, n_items: int, *arguments: object) -> None:
        """Queue a grid-stride kernel with a grid that is sized for `n_items`. Do nothing if `n_items` is 0."""
        max_blocks = _GRID_STRIDE_BLOCKS_PER_MULTIPROCESSOR * count_multiprocessors()
        if IS_SIMULATED:
            max_blocks = _SIMULATED_GRID_STRIDE_BLOCKS
        n_blocks = min(-(-n_items // _GRID_STRIDE_THREADS_PER_BLOCK), max_blocks)
        if n_blocks:
            self.launch_kernel(kernel, n_blocks, _GRID_STRIDE_THREADS_PER_BLOCK, *arguments)


@contextmanager
def _configure_interpreter_for_simulator() -> Iterator[None]:
    """Ignore integer overflow warnings, and shorten the thread switch interval.

    The kernels rely on integer wraparound. The simulator polls its threads, so each barrier costs one switch interval.
    """
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "overflow encountered")
        original_interval = sys.getswitchinterval()
        sys.setswitchinterval(_SIMULATED_SWITCH_INTERVAL_SECONDS)
        try:
            yield
        finally:
            sys.setswitchinterval(original_interval)
