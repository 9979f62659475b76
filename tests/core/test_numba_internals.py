"""The private Numba behavior that `core/numba_internals.py` relies on. Check these tests first after an upgrade."""

import re
from pathlib import Path

import numba
import numpy as np
import pytest
from llvmlite import ir
from numba import types
from numba.core.codegen import JITCodeLibrary
from numba.core.errors import NumbaError
from numba.extending import intrinsic

import daskforest
from daskforest.core import numba_internals
from daskforest.core.dtypes import DenseView
from daskforest.core.jit import inlined, noinline
from daskforest.core.numba_internals import PRIVATE_HELPER_OPTIONS, PRIVATE_KERNEL_OPTIONS

compile_uncached = numba.njit(**PRIVATE_KERNEL_OPTIONS)


def add_one(value):
    return value + 1


def get_llvm_ir(dispatcher):
    (signature,) = dispatcher.signatures
    return dispatcher.inspect_llvm(signature)


def create_caller(decorator):
    """Return a dispatcher that calls a new helper named `triple_value`."""

    @decorator
    def triple_value(value):
        return 3 * value

    return compile_uncached(lambda value: triple_value(value) + 1)


@pytest.fixture
def cache_directory(tmp_path, monkeypatch):
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))
    return tmp_path


def run_with_cache(argument, source_stamp="stamp"):
    """Call `add_one` through a new dispatcher, and return the numbers of cache hits and of reported misses."""
    reported_misses = []

    class RecordingCache(numba_internals.PerSignatureCache, numba_internals.CpuFunctionCache):
        def compute_source_stamp(self, source_directory):
            assert source_directory == Path(__file__).parent
            return source_stamp

        def report_cache_miss(self):
            reported_misses.append(argument)

    dispatcher = compile_uncached(add_one)
    numba_internals.enable_disk_cache(dispatcher, RecordingCache)
    assert dispatcher(argument) == argument + 1
    return sum(dispatcher.stats.cache_hits.values()), len(reported_misses)


def test_kernels_cannot_allocate():
    with pytest.raises(NumbaError, match="NRT"):
        compile_uncached(lambda length: np.empty(length).sum())(3)


def test_the_options_omit_the_c_and_python_wrappers():
    def list_wrappers(**options):
        dispatcher = numba.njit("int64(int64)", **options)(add_one)
        return set(re.findall(r"^define .*?(cfunc|cpython)", get_llvm_ir(dispatcher), re.MULTILINE))

    assert list_wrappers() == {"cfunc", "cpython"}
    assert list_wrappers(**PRIVATE_KERNEL_OPTIONS) == {"cpython"}
    assert list_wrappers(**PRIVATE_KERNEL_OPTIONS, **PRIVATE_HELPER_OPTIONS) == set()


@pytest.mark.parametrize(("decorator", "is_called"), [(inlined, False), (noinline, True)])
def test_only_a_noinline_helper_remains_a_call(decorator, is_called):
    caller = create_caller(decorator)
    assert caller(2) == 7
    assert bool(re.search(r"call .*triple_value", get_llvm_ir(caller))) == is_called


@pytest.mark.parametrize(("large_helper_bytes", "is_optimized"), [(10**9, True), (0, False)])
def test_only_a_small_inlined_helper_is_optimized_separately(large_helper_bytes, is_optimized, monkeypatch):
    optimized_names = []
    optimize_final_module = JITCodeLibrary._optimize_final_module

    def record_optimization(library):
        optimized_names.append(library.name)
        optimize_final_module(library)

    monkeypatch.setattr(JITCodeLibrary, "_optimize_final_module", record_optimization)
    monkeypatch.setattr(numba_internals, "_LARGE_HELPER_BITCODE_BYTES", large_helper_bytes)
    assert create_caller(inlined)(2) == 7
    assert any("triple_value" in name for name in optimized_names) == is_optimized


def test_the_source_stamp_decides_whether_the_cache_is_valid(cache_directory):
    assert run_with_cache(1) == (0, 1)
    assert run_with_cache(1) == (1, 0)
    assert run_with_cache(1, source_stamp="edited") == (0, 1)


def test_each_signature_and_bounds_check_setting_has_an_index_file(cache_directory, monkeypatch):
    assert run_with_cache(1) == (0, 1)
    assert run_with_cache(1.5) == (0, 1)
    monkeypatch.setattr(numba.config, "BOUNDSCHECK", not numba.config.BOUNDSCHECK)
    assert run_with_cache(1) == (0, 1)
    assert len(list(cache_directory.rglob("*.nbi"))) == 3


def test_a_failed_cache_write_is_ignored(cache_directory, monkeypatch):
    def raise_disk_full(*_arguments):
        raise OSError("No space left on device")

    monkeypatch.setattr(numba_internals.IndexDataCacheFile, "save", raise_disk_full)
    assert run_with_cache(1) == (0, 1)
    assert run_with_cache(1) == (0, 1)


def test_a_named_tuple_type_exposes_its_class():
    view = DenseView(np.empty(0, np.uint8), 1, 1, np.empty(0, np.int64))
    assert numba_internals.get_named_tuple_class(numba.typeof(view)) is DenseView
    assert numba_internals.get_named_tuple_class(types.int64) is None


def test_cpu_features_are_an_llvm_feature_list():
    features = numba_internals.get_cpu_features(compile_uncached(add_one).targetctx)
    assert re.fullmatch(r"([+-][^,]+,?)*", features)


def test_an_intrinsic_can_copy_array_memory_and_call_an_llvm_function():
    @intrinsic
    def copy_and_count_bits(_typing_context, source, target, n_items):
        def generate_code(context, builder, _signature, args):
            source_pointer = numba_internals.emit_data_pointer(context, builder, source, args[0])
            target_pointer = numba_internals.emit_data_pointer(context, builder, target, args[1])
            numba_internals.emit_memcpy(builder, target_pointer, source_pointer, args[2], 8)
            return numba_internals.emit_call(builder, "llvm.ctpop.i64", ir.IntType(64), [args[2]])

        return types.int64(source, target, types.int64), generate_code

    target = np.zeros(4, np.int64)
    run_intrinsic = compile_uncached(lambda source, target: copy_and_count_bits(source, target, 3))
    assert run_intrinsic(np.array([5, 6, 7, 8], np.int64), target) == 2
    assert target.tolist() == [5, 6, 7, 0]


def test_no_other_cpu_module_imports_numba_core():
    package_directory = Path(daskforest.__file__).parent
    importers = [
        path.relative_to(package_directory).as_posix()
        for path in package_directory.rglob("*.py")
        if "cuda" not in path.relative_to(package_directory).as_posix()
        and re.search(r"^\s*(from|import) numba\.core", path.read_text(encoding="utf-8"), re.MULTILINE)
    ]
    assert importers == ["core/numba_internals.py"]
