"""Machine operations that Numba does not expose, in portable LLVM IR. None checks array bounds.

Numba calls an `@intrinsic` function at compile time, with a typing context and the types of the arguments. The
function returns the signature and a code generator, which receives the arguments' LLVM values in `args`. The
docstrings describe the call as a kernel writes it.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from daskforest.core.numba_internals import emit_call, emit_data_pointer, emit_memcpy

TRANSPOSE_TILE_SIZE = 16

_INT1 = ir.IntType(1)
_INT32 = ir.IntType(32)
_BYTE_POINTER = ir.IntType(8).as_pointer()


def emit_item_pointer(context: Any, builder: Any, array_type: Any, array: Any, index: Any) -> Any:
    """Emit a pointer to the item at the flat `index` of a contiguous `array`."""
    return builder.gep(emit_data_pointer(context, builder, array_type, array), [index])


@intrinsic
def count_trailing_zeros(_typing_context: Any, bits: Any) -> Any:
    """Return the position of the lowest set bit of a uint64, or 64 if there is none."""

    def generate_code(_context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        is_zero_undefined = _INT1(0)
        return builder.cttz(args[0], is_zero_undefined)

    return types.int64(types.uint64), generate_code


@intrinsic
def bits_to_float(_typing_context: Any, bits: Any) -> Any:
    """Reinterpret an int64 as a float64."""

    def generate_code(_context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        return builder.bitcast(args[0], ir.DoubleType())

    return types.float64(types.int64), generate_code


@intrinsic
def select_branchless(_typing_context: Any, condition: Any, if_true: Any, if_false: Any) -> Any:
    """Select one of two integers without a branch, for a `condition` that the processor cannot predict."""

    def generate_code(_context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        selection = builder.select(*args)
        selection.set_metadata("unpredictable", builder.module.add_metadata([]))
        return selection

    return types.int64(types.boolean, types.int64, types.int64), generate_code


@intrinsic
def prefetch_item(_typing_context: Any, array: Any, index: Any) -> Any:
    """Start loading the item at the flat `index` into the CPU cache. An `index` out of range is harmless."""

    def generate_code(context: Any, builder: Any, _signature: Any, args: Any) -> None:
        address = builder.bitcast(emit_item_pointer(context, builder, array, *args), _BYTE_POINTER)
        read_access = _INT32(0)
        all_cache_levels = _INT32(3)
        data_cache = _INT32(1)
        emit_call(builder, "llvm.prefetch.p0", ir.VoidType(), [address, read_access, all_cache_levels, data_cache])

    return types.void(array, types.int64), generate_code


@intrinsic
def copy_items(
    _typing_context: Any, source: Any, source_start: Any, target: Any, target_start: Any, n_items: Any
) -> Any:
    """Copy `n_items` items between two contiguous arrays of the same dtype. The ranges must not overlap."""

    def generate_code(context: Any, builder: Any, _signature: Any, args: Any) -> None:
        source_pointer = emit_item_pointer(context, builder, source, args[0], args[1])
        target_pointer = emit_item_pointer(context, builder, target, args[2], args[3])
        emit_memcpy(builder, target_pointer, source_pointer, args[4], source.dtype.bitwidth // 8)

    return types.void(source, types.int64, target, types.int64, types.int64), generate_code


@intrinsic
def transpose_tile(_typing_context: Any, source: Any, source_layout: Any, target: Any, target_layout: Any) -> Any:
    """Transpose a square of TRANSPOSE_TILE_SIZE rows between two flat arrays of the same dtype.

    A layout is a tuple of the index of the tile's first item and the stride between its rows.
    """

    def generate_code(context: Any, builder: Any, _signature: Any, args: Any) -> None:
        row_type = ir.VectorType(context.get_value_type(source.dtype), TRANSPOSE_TILE_SIZE)

        def emit_row_pointers(array_type: Any, array: Any, layout: Any) -> list[Any]:
            start = builder.extract_value(layout, 0)
            stride = builder.extract_value(layout, 1)
            pointers = []
            for row in range(TRANSPOSE_TILE_SIZE):
                row_start = builder.add(start, builder.mul(stride, stride.type(row)))
                item_pointer = emit_item_pointer(context, builder, array_type, array, row_start)
                pointers.append(builder.bitcast(item_pointer, row_type.as_pointer()))
            return pointers

        rows = [builder.load(pointer, align=1, typ=row_type) for pointer in emit_row_pointers(source, *args[:2])]
        columns = _emit_transposition(builder, rows)
        for column, pointer in zip(columns, emit_row_pointers(target, *args[2:]), strict=True):
            builder.store(column, pointer, align=1)

    layout_type = types.UniTuple(types.int64, 2)
    return types.void(source, layout_type, target, layout_type), generate_code


def _emit_transposition(builder: Any, vectors: list[Any]) -> list[Any]:
    """Transpose a square of vectors. Each round of interleaving moves one bit of the row index into the lane index."""
    size = len(vectors)
    half_size = size // 2
    interleaving_masks = [
        ir.VectorType(_INT32, size)([first_lane + lane // 2 + lane % 2 * size for lane in range(size)])
        for first_lane in (0, half_size)
    ]
    for _ in range(half_size.bit_length()):
        vectors = [
            builder.shuffle_vector(upper, lower, mask)
            for upper, lower in zip(vectors[:half_size], vectors[half_size:], strict=True)
            for mask in interleaving_masks
        ]
    return vectors
