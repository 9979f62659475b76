"""Every use of a private Numba API in CPU code, each with its reason.

These APIs can change in any Numba release. `pyproject.toml` therefore bounds Numba's version, and
`tests/core/test_numba_internals.py` fails when a behavior that this module relies on changes.

A *dispatcher* is the callable that `numba.njit` returns. A *helper* is a compiled function that only other compiled
functions call. A *code library* holds the LLVM module of one function while Numba optimizes and links it.
"""

import hashlib
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import numba
from llvmlite import ir
from numba.core import cgutils
from numba.core.caching import FunctionCache, IndexDataCacheFile
from numba.core.codegen import JITCodeLibrary
from numba.core.compiler import Compiler

_LARGE_HELPER_BITCODE_BYTES = 50_000
_MANGLED_NAME_PREFIX = "_ZN"  # of the LLVM functions that Numba generates from Python functions


class _InlinedHelperLibrary(JITCodeLibrary):
    """Skip the optimization of a large inlined helper, to save compile time.

    Numba optimizes a helper on its own and then again inside each caller, and has no option to prevent that. For a
    large helper, optimizing it inside the kernel is enough.
    """

    def _optimize_final_module(self) -> None:
        if len(self._final_module.as_bitcode()) < _LARGE_HELPER_BITCODE_BYTES:
            super()._optimize_final_module()


class _NoinlineHelperLibrary(JITCodeLibrary):
    """Give a helper LLVM's `noinline` attribute. Numba has an option to force inlining, but none to forbid it."""

    def add_ir_module(self, module: ir.Module) -> None:
        for function in module.functions:
            is_definition = bool(function.blocks)
            if is_definition and function.name.startswith(_MANGLED_NAME_PREFIX):
                function.attributes.add("noinline")
        super().add_ir_module(module)


class _HelperCompiler(Compiler):
    """Compile a helper into one of the two code libraries above. Numba has no option that selects the library."""

    def compile_extra(self, function: Callable[..., Any]) -> Any:
        library_class = _InlinedHelperLibrary if self.state.flags.forceinline else _NoinlineHelperLibrary
        self.state.library = library_class(self.state.targetctx.codegen(), function.__qualname__)
        return super().compile_extra(function)


# Undocumented options of `numba.njit`, for every kernel and helper.
PRIVATE_KERNEL_OPTIONS = {
    "_nrt": False,  # without Numba's allocator, creating an array view costs no atomic reference counting
    "no_cfunc_wrapper": True,  # no C code calls a kernel, and the wrapper costs compile time
}
# Further options for helpers.
PRIVATE_HELPER_OPTIONS = {
    "no_cpython_wrapper": True,  # Python never calls a compiled helper, and the wrapper costs compile time
    "pipeline_class": _HelperCompiler,
}


class PerSignatureCache:
    """A mixin for Numba's disk cache classes, with a custom source stamp and one index file for each signature.

    `cache=True` has two defects. Its source stamp, which invalidates the cache, covers only the file that defines the
    kernel and not the helpers in other files. And all signatures share one index file, so processes that compile
    different signatures concurrently can claim the same data file.
    """

    cache_path: str
    _impl: Any
    _py_func: Callable[..., Any]

    def compute_source_stamp(self, source_directory: Path) -> str:
        """Return a string that changes with any source file that a kernel in `source_directory` depends on."""
        raise NotImplementedError

    def report_cache_miss(self) -> None:
        """Handle the event that a kernel is about to be compiled."""
        raise NotImplementedError

    def load_overload(self, signature: Any, target_context: Any) -> Any:
        """Return the cached compilation result for `signature`, or None. Numba calls this before it compiles."""
        self._select_index_file(signature, target_context.codegen())
        compile_result = super().load_overload(signature, target_context)  # type: ignore[misc]
        if compile_result is None:
            self.report_cache_miss()
        return compile_result

    def save_overload(self, signature: Any, compile_result: Any) -> None:
        """Cache a compilation result. Numba calls this after it compiles."""
        self._select_index_file(signature, compile_result.codegen)
        with suppress(OSError):  # a full disk must not fail the job
            super().save_overload(signature, compile_result)  # type: ignore[misc]

    def _select_index_file(self, signature: Any, codegen: Any) -> None:
        # `magic_tuple` identifies the target processor. Numba's own cache key ignores bounds checking.
        variant = repr((signature, codegen.magic_tuple(), numba.config.BOUNDSCHECK))
        variant_digest = hashlib.sha256(variant.encode()).hexdigest()[:16]
        source_stamp = self.compute_source_stamp(Path(self._py_func.__code__.co_filename).parent)
        file_stem = f"{self._impl.filename_base}.{variant_digest}"
        self._cache_file = IndexDataCacheFile(self.cache_path, file_stem, source_stamp)


class CpuFunctionCache(FunctionCache):
    """Numba's disk cache for CPU functions, as a base class to combine with a `PerSignatureCache`."""


def enable_disk_cache(dispatcher: Any, cache_class: type[CpuFunctionCache]) -> None:
    """Make `dispatcher` cache its compiled code with `cache_class`. Numba has no option that selects the class.

    If no cache directory is writable, the dispatcher is left unchanged, and each process compiles for itself.
    """
    with suppress(RuntimeError):
        dispatcher._cache = cache_class(dispatcher.py_func)


def get_named_tuple_class(numba_type: Any) -> type | None:
    """Return the Python class behind the Numba type of a named tuple, or None for any other type."""
    return getattr(numba_type, "instance_class", None)


# The functions below serve intrinsics, which emit LLVM IR. `numba.extending` passes an intrinsic a target `context`
# and an IR `builder`, but exports nothing that reaches an array's memory, an LLVM built-in or the target processor.


def get_cpu_features(context: Any) -> str:
    """Return the target's LLVM feature list, such as "+avx2,-avx512dq". It respects `NUMBA_CPU_NAME`."""
    _triple, _cpu_name, features = context.codegen().magic_tuple()
    return features


def emit_data_pointer(context: Any, builder: ir.IRBuilder, array_type: Any, array: ir.Value) -> ir.Value:
    """Emit a pointer to the first item of `array`."""
    return context.make_array(array_type)(context, builder, array).data


def emit_call(builder: ir.IRBuilder, name: str, return_type: ir.Type, arguments: list[ir.Value]) -> ir.Value:
    """Emit a call of the LLVM built-in function `name`, and declare it unless the module already does."""
    function_type = ir.FunctionType(return_type, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, function_type, name), arguments)


def emit_memcpy(builder: ir.IRBuilder, target: ir.Value, source: ir.Value, n_items: ir.Value, item_bytes: int) -> None:
    """Emit a copy of `n_items` items from pointer `source` to pointer `target`."""
    cgutils.raw_memcpy(builder, target, source, n_items, item_bytes)
