"""SIMD vectors for kernels, in portable LLVM IR that compiles to SSE, AVX or NEON, or on a GPU to scalar code.

A vector has a fixed number of *lanes*, its `width`. A *mask* is the vector of booleans that a comparison returns.
Operators work lane by lane, and a scalar operand is converted to the vector's dtype. So a formula written for scalars
also accepts vectors, and rounds identically. Nothing here checks array bounds: callers pad their arrays.

`intrinsics.py` explains how an `@intrinsic` function is written.
"""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

from daskforest.core.numba_internals import emit_call, emit_data_pointer, get_cpu_features
from daskforest.kernels.common.intrinsics import emit_item_pointer

Vector = Any  # for annotations: a vector exists only in compiled code and has no Python class

EXACT_FLOAT_LIMIT = 2**52  # a non-negative integer below this fits in the mantissa of a float64

_INT32 = ir.IntType(32)
_INT64 = ir.IntType(64)
_BITS_OF_2_POW_52 = 0x4330_0000_0000_0000
_BITS_OF_2_POW_84_PLUS_2_POW_63 = 0x4530_0000_8000_0000

# Called with an IR builder, the lanes' Numba dtype and the two operands. Returns the LLVM value of the result.
_OperatorEmitter = Callable[[Any, Any, Any, Any], Any]


class SimdVector(types.Type):
    """The Numba type of a vector with `width` lanes of the Numba type `dtype`."""

    def __init__(self, dtype: Any, width: int) -> None:
        self.dtype = dtype
        self.width = width
        super().__init__(f"Simd({dtype}, {width})")


@register_model(SimdVector)
class _SimdVectorModel(models.PrimitiveModel):
    """Represent a SimdVector as an LLVM vector."""

    def __init__(self, manager: Any, vector_type: SimdVector) -> None:
        lane_type = manager.lookup(vector_type.dtype).get_value_type()
        super().__init__(manager, vector_type, ir.VectorType(lane_type, vector_type.width))


def _find_vector_type(*operand_types: Any) -> SimdVector | None:
    return next((operand_type for operand_type in operand_types if isinstance(operand_type, SimdVector)), None)


def _emit_vector_pointer(
    context: Any, builder: Any, array_type: Any, array: Any, start: Any, vector_type: SimdVector
) -> Any:
    item_pointer = emit_item_pointer(context, builder, array_type, array, start)
    return builder.bitcast(item_pointer, context.get_value_type(vector_type).as_pointer())


def _emit_broadcast(context: Any, builder: Any, value: Any, value_type: Any, vector_type: SimdVector) -> Any:
    """Emit a vector with the scalar `value` in every lane. A `value` that is a vector is returned unchanged."""
    if isinstance(value_type, SimdVector):
        return value
    scalar = context.cast(builder, value, value_type, vector_type.dtype)
    vector = builder.insert_element(context.get_value_type(vector_type)(ir.Undefined), scalar, _INT32(0))
    zero_indices = ir.VectorType(_INT32, vector_type.width)(None)
    return builder.shuffle_vector(vector, vector, zero_indices)


@intrinsic(prefer_literal=True)
def load_vector(_typing_context: Any, array: Any, start: Any, width: Any) -> Any:
    """Return `array[start : start + width]` of a contiguous array. `width` must be a constant."""
    vector_type = SimdVector(array.dtype, width.literal_value)

    def generate_code(context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        pointer = _emit_vector_pointer(context, builder, array, args[0], args[1], vector_type)
        return builder.load(pointer, align=array.dtype.bitwidth // 8, typ=context.get_value_type(vector_type))

    return vector_type(array, types.int64, width), generate_code


@intrinsic
def store_vector(_typing_context: Any, array: Any, start: Any, vector: Any) -> Any:
    """Write `vector` to a contiguous array, from `start` on. Compilation fails if their dtypes differ."""
    if vector.dtype != array.dtype:
        return None

    def generate_code(context: Any, builder: Any, _signature: Any, args: Any) -> None:
        pointer = _emit_vector_pointer(context, builder, array, args[0], args[1], vector)
        builder.store(args[2], pointer, align=array.dtype.bitwidth // 8)

    return types.void(array, types.int64, vector), generate_code


@intrinsic(prefer_literal=True)
def create_lane_indices(_typing_context: Any, dtype: Any, width: Any) -> Any:
    """Return the vector 0, 1, ..., `width` - 1. `width` must be a constant."""
    vector_type = SimdVector(dtype.instance_type, width.literal_value)

    def generate_code(context: Any, _builder: Any, _signature: Any, _args: Any) -> Any:
        return context.get_value_type(vector_type)(list(range(vector_type.width)))

    return vector_type(dtype, width), generate_code


@intrinsic
def where(_typing_context: Any, mask: Any, if_true: Any, if_false: Any) -> Any:
    """Select lane by lane, like `np.where`. If both choices are scalars, the result has the dtype of `if_true`."""
    vector_type = _find_vector_type(if_true, if_false) or SimdVector(if_true, mask.width)

    def generate_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        true_values = _emit_broadcast(context, builder, args[1], signature.args[1], vector_type)
        false_values = _emit_broadcast(context, builder, args[2], signature.args[2], vector_type)
        return builder.select(args[0], true_values, false_values)

    return vector_type(mask, if_true, if_false), generate_code


def _has_vector_conversion(context: Any, builder: Any) -> bool:
    """Return whether the target converts int64 vectors to float64 efficiently.

    Without AVX-512DQ, x86 converts one lane at a time. There it is faster to insert the integer into the mantissa of a
    power of two, and to subtract that power.
    """
    return not builder.module.triple.startswith("x86") or "+avx512dq" in get_cpu_features(context)


@intrinsic
def to_float64(_typing_context: Any, vector: Any) -> Any:
    """Convert a vector of int64, or a scalar int64, to float64."""

    def generate_scalar_code(_context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        return builder.sitofp(args[0], ir.DoubleType())

    if not isinstance(vector, SimdVector):
        return types.float64(types.int64), generate_scalar_code
    result_type = SimdVector(types.float64, vector.width)

    def generate_code(context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        (integers,) = args
        float_type = context.get_value_type(result_type)
        if _has_vector_conversion(context, builder):
            return builder.sitofp(integers, float_type)
        # The two 32-bit halves are converted separately. Only the last addition rounds, so the result is the same.
        high = builder.xor(builder.lshr(integers, integers.type(32)), integers.type(_BITS_OF_2_POW_84_PLUS_2_POW_63))
        low = builder.or_(builder.and_(integers, integers.type(0xFFFF_FFFF)), integers.type(_BITS_OF_2_POW_52))
        high_less_offsets = builder.fsub(builder.bitcast(high, float_type), float_type(2.0**84 + 2.0**63 + 2.0**52))
        return builder.fadd(high_less_offsets, builder.bitcast(low, float_type))

    return result_type(vector), generate_code


@intrinsic
def small_to_float64(_typing_context: Any, vector: Any) -> Any:
    """Convert a vector of int64 in [0, EXACT_FLOAT_LIMIT) to float64, faster than `to_float64`."""
    result_type = SimdVector(types.float64, vector.width)

    def generate_code(context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        (integers,) = args
        float_type = context.get_value_type(result_type)
        if _has_vector_conversion(context, builder):
            return builder.sitofp(integers, float_type)
        float_bits = builder.or_(integers, integers.type(_BITS_OF_2_POW_52))
        return builder.fsub(builder.bitcast(float_bits, float_type), float_type(float(EXACT_FLOAT_LIMIT)))

    return result_type(vector), generate_code


@intrinsic
def widen_vector(_typing_context: Any, vector: Any, dtype: Any) -> Any:
    """Convert a vector of unsigned integers to the wider integer `dtype`."""
    result_type = SimdVector(dtype.instance_type, vector.width)

    def generate_code(context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        return builder.zext(args[0], context.get_value_type(result_type))

    return result_type(vector, dtype), generate_code


@intrinsic
def gather_vector(_typing_context: Any, array: Any, start: Any, indices: Any) -> Any:
    """Return `array[start + indices]`, by scalar loads: on many processors the gather instruction is slower."""
    result_type = SimdVector(array.dtype, indices.width)

    def generate_code(context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        base_pointer = builder.gep(emit_data_pointer(context, builder, array, args[0]), [args[1]])
        vector = context.get_value_type(result_type)(None)
        for lane in map(_INT32, range(result_type.width)):
            item = builder.load(builder.gep(base_pointer, [builder.extract_element(args[2], lane)]))
            vector = builder.insert_element(vector, item, lane)
        return vector

    return result_type(array, types.int64, indices), generate_code


@intrinsic
def float_to_bits(_typing_context: Any, value: Any) -> Any:
    """Reinterpret a float64, or a vector of them, as int64. Non-negative floats keep their order."""
    result_type = SimdVector(types.int64, value.width) if isinstance(value, SimdVector) else types.int64

    def generate_code(context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        return builder.bitcast(args[0], context.get_value_type(result_type))

    return result_type(value), generate_code


@intrinsic
def pack_mask_bits(_typing_context: Any, mask: Any) -> Any:
    """Pack a mask into a uint64, with lane 0 in the lowest bit."""

    def generate_code(_context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        return builder.zext(builder.bitcast(args[0], ir.IntType(mask.width)), _INT64)

    return types.uint64(mask), generate_code


@intrinsic
def count_true_lanes(_typing_context: Any, first_mask: Any, second_mask: Any) -> Any:
    """Count the true lanes in two masks of the same width.

    Each mask supplies 16 bits of every 32-bit lane of one vector, so a single instruction extracts the sign bits of
    all bytes. A true lane sets two of those bits.
    """
    width = first_mask.width

    def generate_code(_context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        n_halves = 2 * width
        n_bytes = 4 * width
        halves = [
            builder.bitcast(builder.sext(mask, ir.VectorType(_INT32, width)), ir.VectorType(ir.IntType(16), n_halves))
            for mask in args
        ]
        blend_indices = ir.VectorType(_INT32, n_halves)([half + half % 2 * n_halves for half in range(n_halves)])
        blended = builder.bitcast(builder.shuffle_vector(*halves, blend_indices), ir.VectorType(ir.IntType(8), n_bytes))
        sign_bits = builder.bitcast(builder.icmp_signed("<", blended, blended.type(None)), ir.IntType(n_bytes))
        return builder.lshr(builder.ctpop(builder.zext(sign_bits, _INT64)), _INT64(1))

    return types.int64(first_mask, second_mask), generate_code


@intrinsic
def count_set_bits(_typing_context: Any, vector: Any) -> Any:
    """Count the set bits in all lanes of a vector of 64-bit integers."""

    def generate_code(_context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        type_suffix = f"v{vector.width}i64"
        lane_counts = emit_call(builder, f"llvm.ctpop.{type_suffix}", args[0].type, [args[0]])
        return emit_call(builder, f"llvm.vector.reduce.add.{type_suffix}", _INT64, [lane_counts])

    return types.int64(vector), generate_code


@intrinsic
def reduce_max(_typing_context: Any, vector: Any) -> Any:
    """Return the maximum of a vector of signed integers."""

    def generate_code(_context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        maxima = args[0]
        half_width = vector.width // 2
        while half_width:  # CUDA's compiler lacks LLVM's built-in reduction
            upper_lanes = [lane % half_width + half_width for lane in range(vector.width)]
            upper_half = builder.shuffle_vector(maxima, maxima, ir.VectorType(_INT32, vector.width)(upper_lanes))
            maxima = builder.select(builder.icmp_signed(">", upper_half, maxima), upper_half, maxima)
            half_width //= 2
        return builder.extract_element(maxima, _INT32(0))

    return vector.dtype(vector), generate_code


def _register_operator(function: Callable[..., Any], emit: _OperatorEmitter, returns_mask: bool = False) -> None:
    """Implement a binary `function` of the `operator` module for two vectors, and for a vector and a scalar."""

    def infer_result_type(left: Any, right: Any) -> SimdVector | None:
        vector_type = _find_vector_type(left, right)
        if vector_type is not None and returns_mask:
            return SimdVector(types.boolean, vector_type.width)
        return vector_type

    def generate_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        vector_type = _find_vector_type(*signature.args)
        assert vector_type is not None
        left = _emit_broadcast(context, builder, args[0], signature.args[0], vector_type)
        right = _emit_broadcast(context, builder, args[1], signature.args[1], vector_type)
        return emit(builder, vector_type.dtype, left, right)

    type_callable(function)(lambda _context: infer_result_type)
    for operand_types in ((SimdVector, SimdVector), (SimdVector, types.Number), (types.Number, SimdVector)):
        lower_builtin(function, *operand_types)(generate_code)


def _register_arithmetic(
    function: Callable[..., Any], integer_instruction: str = "", float_instruction: str = ""
) -> None:
    """Implement an operator by the named methods of the IR builder. An empty name leaves those dtypes unsupported."""

    def emit_instruction(builder: Any, dtype: Any, left: Any, right: Any) -> Any:
        instruction = float_instruction if isinstance(dtype, types.Float) else integer_instruction
        return getattr(builder, instruction)(left, right)

    _register_operator(function, emit_instruction)


def _register_comparison(function: Callable[..., Any], symbol: str) -> None:
    """Implement a comparison. Every comparison with NaN is false, including `!=`."""

    def emit_instruction(builder: Any, dtype: Any, left: Any, right: Any) -> Any:
        if isinstance(dtype, types.Float):
            return builder.fcmp_ordered(symbol, left, right)
        if dtype.signed:
            return builder.icmp_signed(symbol, left, right)
        return builder.icmp_unsigned(symbol, left, right)

    _register_operator(function, emit_instruction, returns_mask=True)


_register_arithmetic(operator.add, "add", "fadd")
_register_arithmetic(operator.iadd, "add", "fadd")
_register_arithmetic(operator.sub, "sub", "fsub")
_register_arithmetic(operator.mul, "mul", "fmul")
_register_arithmetic(operator.truediv, float_instruction="fdiv")
_register_arithmetic(operator.and_, "and_")
_register_arithmetic(operator.or_, "or_")
_register_arithmetic(operator.xor, "xor")
_register_arithmetic(operator.lshift, "shl")
_register_arithmetic(operator.rshift, "lshr")  # a logical shift, also for signed lanes
_register_comparison(operator.lt, "<")
_register_comparison(operator.gt, ">")
_register_comparison(operator.ge, ">=")
_register_comparison(operator.ne, "!=")
