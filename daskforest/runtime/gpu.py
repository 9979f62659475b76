"""GPU discovery, validation of the `device` parameter, and the GPU memory budget.

Importing this module does not load CUDA, so it works without the `cuda` extra.
"""

import importlib.util
import os
from collections import Counter
from collections.abc import Collection
from typing import NamedTuple

import dask

from daskforest.core.errors import ParameterError, ResourceError
from daskforest.core.params import validate_parameter
from daskforest.runtime.memory import parse_memory_size

GPU_MEMORY_CONFIG_KEY = "daskforest.gpu-memory"
CUDA_HOST_OVERHEAD_BYTES = 700 * 10**6  # the host memory that the driver and the compiler add to a process
_USABLE_MEMORY_FRACTION = 0.85  # of the free memory; the driver needs the rest for kernel code and thread stacks
_VISIBLE_DEVICES_VARIABLE = "CUDA_VISIBLE_DEVICES"


class GpuInfo(NamedTuple):
    """The GPU that one process uses."""

    name: str
    device_id: str  # the UUID, which is equal in all processes that share the GPU
    free_bytes: int


def is_cuda_device(device: object, parameter_name: str = "device") -> bool:
    """Return whether `device` is "cuda". Raise ParameterError unless it is "cpu" or "cuda"."""
    is_valid = isinstance(device, str) and device in ("cpu", "cuda")
    validate_parameter(parameter_name, device, is_valid, "cpu or cuda")
    return device == "cuda"


def reject_unsupported_on_gpu(is_requested: object, capability: str) -> None:
    """Raise ParameterError if `is_requested` is truthy. `capability` is a noun phrase, such as "sparse tables"."""
    if is_requested:
        raise ParameterError(f"the cuda device does not support {capability}; use the cpu device")


def find_gpu() -> GpuInfo:
    """Describe the first GPU that is visible to this process. Raise ResourceError if none can run a kernel."""
    if importlib.util.find_spec("numba_cuda") is None:
        raise ResourceError("the cuda device requires daskforest's cuda extra, which is not installed")
    try:
        from daskforest.kernels.cuda.stream import get_gpu_info

        return GpuInfo(*get_gpu_info())
    except Exception as error:  # the driver, its bindings and the compiler raise unrelated exception classes
        single_line_reason = " ".join(str(error).split()).strip(" :")
        raise ResourceError(f"the cuda device has no usable GPU: {single_line_reason}") from error


def compute_gpu_budget(gpus: Collection[GpuInfo]) -> int:
    """Return the bytes of GPU memory that every process may use. `gpus` has one entry for each process.

    Processes that share a GPU divide its memory equally. Dask's GPU_MEMORY_CONFIG_KEY setting can lower the result.
    """
    process_counts = Counter(gpu.device_id for gpu in gpus)
    budget_bytes = min(int(_USABLE_MEMORY_FRACTION * gpu.free_bytes) // process_counts[gpu.device_id] for gpu in gpus)
    configured_bytes = parse_memory_size(GPU_MEMORY_CONFIG_KEY, dask.config.get(GPU_MEMORY_CONFIG_KEY, None))
    if configured_bytes:
        budget_bytes = min(budget_bytes, configured_bytes)
    return max(1, budget_bytes)  # callers interpret a budget of 0 as the cpu device


def list_visible_gpus() -> list[str]:
    """Return an identifier for each visible GPU, as `set_visible_gpu` takes it. Raise ResourceError if none works."""
    find_gpu()
    from daskforest.kernels.cuda.stream import count_gpus

    visible_devices = os.environ.get(_VISIBLE_DEVICES_VARIABLE)
    if visible_devices:
        return visible_devices.split(",")[: count_gpus()]
    return [str(index) for index in range(count_gpus())]


def set_visible_gpu(gpu_id: str) -> None:
    """Restrict this process to one GPU. This has no effect once the process has initialized CUDA."""
    os.environ[_VISIBLE_DEVICES_VARIABLE] = gpu_id
