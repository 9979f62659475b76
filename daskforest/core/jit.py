"""The decorators that compile every CPU kernel, with their options.

A *kernel* is a compiled function that Python calls. A *helper* is one that only compiled code calls.

Kernels release the GIL, since Dask supplies the threads. They run without Numba's allocator: callers allocate every
buffer, so the planner can count the buffers, and array views cost no reference counting. There is no `fastmath`,
because split scores must round identically on every machine.
"""

import hashlib
import logging
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any, TypeVar, cast

import numba
import numpy as np
from numba.extending import overload, register_jitable

from daskforest.core.dtypes import SparseView
from daskforest.core.numba_internals import (
    PRIVATE_HELPER_OPTIONS,
    PRIVATE_KERNEL_OPTIONS,
    CpuFunctionCache,
    PerSignatureCache,
    enable_disk_cache,
    get_named_tuple_class,
)

logger = logging.getLogger(__name__)

Function = TypeVar("Function", bound=Callable[..., Any])

_KERNEL_OPTIONS = {**PRIVATE_KERNEL_OPTIONS, "error_model": "numpy"}  # a division by zero raises no exception
_INLINED_OPTIONS = {**_KERNEL_OPTIONS, **PRIVATE_HELPER_OPTIONS, "forceinline": True}
_NOINLINE_OPTIONS = {**_INLINED_OPTIONS, "forceinline": False}

# The modules outside `kernels/` that determine a kernel's machine code.
_CORE_SOURCES = ("core/jit.py", "core/numba_internals.py", "core/dtypes.py")

# Casts for compiled code. Numba tests a signed index for a negative value at every access, so hot loops index with
# `unsigned(i)`. Do not mix the two in arithmetic: Numba may then compute in float64.
unsigned = cast(Callable[[Any], Any], np.uint64)
signed = cast(Callable[[Any], int], np.int64)


def kernel(function: Function) -> Function:
    """Compile an entry point that Python calls, and cache it on disk if a cache directory is writable."""
    dispatcher = numba.njit(nogil=True, **_KERNEL_OPTIONS)(function)
    enable_disk_cache(dispatcher, _KernelCache)
    return cast(Function, dispatcher)


def inlined(function: Function) -> Function:
    """Compile a helper into its callers, where constant arguments are folded. Python calls it uncompiled."""
    return cast(Function, register_jitable(**_INLINED_OPTIONS)(function))


def noinline(function: Function) -> Function:
    """Compile a helper as a separate function, which can use every register.

    Inlined into a large kernel, a hot loop may be allocated too few registers.
    """
    return cast(Function, register_jitable(**_NOINLINE_OPTIONS)(function))


def dispatch_by_layout(dense: Callable[..., Any], sparse: Callable[..., Any]) -> Callable[..., Any]:
    """Return an inlined helper that compiles to `sparse` if an argument is a SparseView, and otherwise to `dense`."""

    def helper(*arguments: Any) -> Any:
        raise NotImplementedError(f"The helper that dispatches to {dense.__name__} can only be called by compiled code")

    def select_implementation(*argument_types: Any) -> Callable[..., Any]:
        is_sparse = any(get_named_tuple_class(argument_type) is SparseView for argument_type in argument_types)
        return sparse if is_sparse else dense

    overload(helper, jit_options=_INLINED_OPTIONS, strict=False)(select_implementation)
    return helper


@cache
def _compute_sources_digest(source_directory: Path) -> str:
    """Hash every source file that a kernel defined in `source_directory` may depend on."""
    package_directory = Path(__file__).parents[1]
    core_paths = [package_directory / name for name in _CORE_SOURCES]
    kernel_paths = sorted({*package_directory.glob("kernels/**/*.py"), *source_directory.glob("*.py")})
    return hashlib.sha256(b"".join(path.read_bytes() for path in core_paths + kernel_paths)).hexdigest()


@cache  # logs once in each process
def _announce_compilation() -> None:
    logger.info("Compiling kernels for this machine; later runs reuse them")


class DependencyAwareCache(PerSignatureCache):
    """A mixin for Numba's CPU and CUDA disk caches. An edit to any kernel source file invalidates every kernel."""

    def compute_source_stamp(self, source_directory: Path) -> str:
        return _compute_sources_digest(source_directory)

    def report_cache_miss(self) -> None:
        _announce_compilation()


class _KernelCache(DependencyAwareCache, CpuFunctionCache):
    """The disk cache of a CPU kernel."""
