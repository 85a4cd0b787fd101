"""SIMD vectors of sixteen float32 lanes for compiled code, and the layout of boxes in them.

LLVM lowers a `Vector` to the target's vector registers. Its auto-vectorizer rejects the solvers' loops, which
are short and call exp and log. `+`, `-`, `*`, `/`, `min` and `max` are elementwise and broadcast scalars.
"""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from jaxtyping import Float, Float32
from llvmlite import ir
from numba import extending, types
from numba.core import cgutils
from numba.extending import lower_builtin, models, register_model, type_callable

from sg_retrieval.core.jit import inline_kernel

LANES = 16

type Vector = Any
# x, y, width and height of LANES boxes.
type BoxVectors = tuple[Vector, Vector, Vector, Vector]

# Callers omit an intrinsic's first parameter (the typing context), which type checkers do not know.
intrinsic: Callable[..., Callable[..., Any]] = extending.intrinsic

_FLOATS = ir.VectorType(ir.FloatType(), LANES)
_INTEGERS = ir.VectorType(ir.IntType(32), LANES)
_MANTISSA_BITS = 23


class _VectorType(types.Type):
    def __init__(self) -> None:
        super().__init__(name="Vector")


_VECTOR = _VectorType()


@register_model(_VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, numba_type: types.Type) -> None:
        super().__init__(manager, numba_type, _FLOATS)


def _broadcast_value(
    context: Any, builder: ir.IRBuilder, value: ir.Value, numba_type: types.Type
) -> ir.Value:
    if numba_type == _VECTOR:
        return value
    scalar = context.cast(builder, value, numba_type, types.float32)
    first = builder.insert_element(_FLOATS(ir.Undefined), scalar, ir.IntType(32)(0))
    return builder.shuffle_vector(first, first, _INTEGERS(None))


def _create_generator(emit_ir: Callable[..., ir.Value]) -> Callable[..., ir.Value]:
    """Wrap `emit_ir`, a function of LLVM vectors, as a code generator that broadcasts scalar arguments."""

    def generate_code(
        context: Any, builder: ir.IRBuilder, signature: Any, arguments: list[ir.Value]
    ) -> ir.Value:
        typed_arguments = zip(arguments, signature.args, strict=True)
        return emit_ir(
            builder, *(_broadcast_value(context, builder, *argument) for argument in typed_arguments)
        )

    return generate_code


def _call_intrinsic(builder: ir.IRBuilder, name: str, result: ir.Type, *arguments: ir.Value) -> ir.Value:
    signature = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), arguments)


def _define_operators(emit_ir: Callable[..., ir.Value], *functions: Callable[..., Any]) -> None:
    for function in functions:
        type_callable(function)(lambda _: lambda left, right: _VECTOR if _VECTOR in (left, right) else None)
        for operands in (
            (_VectorType, _VectorType),
            (_VectorType, types.Number),
            (types.Number, _VectorType),
        ):
            lower_builtin(function, *operands)(_create_generator(emit_ir))


_define_operators(ir.IRBuilder.fadd, operator.add, operator.iadd)
_define_operators(ir.IRBuilder.fsub, operator.sub, operator.isub)
_define_operators(ir.IRBuilder.fmul, operator.mul, operator.imul)
_define_operators(ir.IRBuilder.fdiv, operator.truediv)
# If either argument is NaN, `max` and `min` return the second.
_define_operators(lambda builder, a, b: builder.select(builder.fcmp_ordered(">", a, b), a, b), max)
_define_operators(lambda builder, a, b: builder.select(builder.fcmp_ordered("<", a, b), a, b), min)


def _emit_address(context: Any, builder: ir.IRBuilder, signature: Any, arguments: list[ir.Value]) -> ir.Value:
    data = context.make_array(signature.args[0])(context, builder, arguments[0]).data
    return builder.bitcast(builder.gep(data, [arguments[1]]), _FLOATS.as_pointer())


def _is_float32_row(array: types.Type) -> bool:
    layout = types.float32, 1, "C"
    return isinstance(array, types.Array) and (array.dtype, array.ndim, array.layout) == layout


@intrinsic
def load(_: Any, row: Any, start: Any) -> Any:
    """Return `row[start : start + LANES]`, without a bounds check."""

    def generate_code(
        context: Any, builder: ir.IRBuilder, signature: Any, arguments: list[ir.Value]
    ) -> ir.Value:
        return builder.load(_emit_address(context, builder, signature, arguments), align=4, typ=_FLOATS)

    return (_VECTOR(row, types.intp), generate_code) if _is_float32_row(row) else None


@intrinsic
def store(_: Any, row: Any, start: Any, values: Any) -> Any:
    """Set `row[start : start + LANES]` to `values`, a vector or a scalar, without a bounds check."""

    def generate_code(context: Any, builder: ir.IRBuilder, signature: Any, arguments: list[ir.Value]) -> None:
        vector = _broadcast_value(context, builder, arguments[2], signature.args[2])
        builder.store(vector, _emit_address(context, builder, signature, arguments), align=4)

    return (types.void(row, types.intp, values), generate_code) if _is_float32_row(row) else None


@intrinsic
def prefetch(_: Any, array: Any, start: Any) -> Any:
    """Prefetch `array.flat[start]` into the CPU cache. An index out of bounds is harmless."""

    def generate_code(context: Any, builder: ir.IRBuilder, signature: Any, arguments: list[ir.Value]) -> None:
        read_flag, locality, cache_type = (ir.IntType(32)(flag) for flag in (0, 3, 1))
        address = _emit_address(context, builder, signature, arguments)
        _call_intrinsic(builder, "llvm.prefetch.p0", ir.VoidType(), address, read_flag, locality, cache_type)

    return (types.void(array, types.intp), generate_code) if array.layout == "C" else None


@intrinsic
def splat(_: Any, value: Any) -> Any:
    """Broadcast the scalar `value` to every lane."""
    return _VECTOR(value), _create_generator(lambda _, values: values)


@intrinsic
def multiply_add(_: Any, a: Any, b: Any, c: Any) -> Any:
    """Return `a * b + c`, fused if the target supports it."""
    name = f"llvm.fmuladd.v{LANES}f32"
    return _VECTOR(a, b, c), _create_generator(
        lambda builder, *values: _call_intrinsic(builder, name, _FLOATS, *values)
    )


@intrinsic
def select_greater(_: Any, a: Any, b: Any, if_true: Any, if_false: Any) -> Any:
    """Return `if_true` in the lanes where `a > b`, and `if_false` in the others."""

    def emit_ir(builder: ir.IRBuilder, a: ir.Value, b: ir.Value, *choices: ir.Value) -> ir.Value:
        return builder.select(builder.fcmp_ordered(">", a, b), *choices)

    return _VECTOR(a, b, if_true, if_false), _create_generator(emit_ir)


@intrinsic
def compare_greater(_: Any, a: Any, b: Any) -> Any:
    """Return a bitmask in which bit i is set if `a > b` in lane i."""

    def emit_ir(builder: ir.IRBuilder, a: ir.Value, b: ir.Value) -> ir.Value:
        return builder.zext(
            builder.bitcast(builder.fcmp_ordered(">", a, b), ir.IntType(LANES)), ir.IntType(64)
        )

    return types.int64(a, b), _create_generator(emit_ir)


@intrinsic
def find_first_lane(_: Any, mask: Any) -> Any:
    """Return the index of the lowest set bit of `mask`. `mask &= mask - 1` clears it."""

    def generate_code(
        context: Any, builder: ir.IRBuilder, signature: Any, arguments: list[ir.Value]
    ) -> ir.Value:
        return builder.cttz(arguments[0], ir.IntType(1)(0))

    return types.int64(types.int64), generate_code


@intrinsic
def reduce_max(_: Any, values: Any) -> Any:
    """Return the maximum lane of `values`, which must not contain NaN."""

    def emit_ir(builder: ir.IRBuilder, values: ir.Value) -> ir.Value:
        result = _call_intrinsic(builder, f"llvm.vector.reduce.fmax.v{LANES}f32", ir.FloatType(), values)
        result.fastmath.add("nnan")
        return result

    return types.float32(values), _create_generator(emit_ir)


@intrinsic
def _add_to_exponent(_: Any, values: Any, steps: Any) -> Any:
    """Return `values * 2 ** n`, where n is the integer in the low mantissa bits of `steps`."""

    def emit_ir(builder: ir.IRBuilder, values: ir.Value, steps: ir.Value) -> ir.Value:
        shifted = builder.shl(builder.bitcast(steps, _INTEGERS), _INTEGERS(_MANTISSA_BITS))
        return builder.bitcast(builder.add(builder.bitcast(values, _INTEGERS), shifted), _FLOATS)

    return _VECTOR(values, steps), _create_generator(emit_ir)


@intrinsic
def _get_exponent(_: Any, values: Any) -> Any:
    """Return `floor(log2(values))` for positive `values`."""

    def emit_ir(builder: ir.IRBuilder, values: ir.Value) -> ir.Value:
        biased = builder.lshr(builder.bitcast(values, _INTEGERS), _INTEGERS(_MANTISSA_BITS))
        return builder.sitofp(builder.sub(biased, _INTEGERS(127)), _FLOATS)

    return _VECTOR(values), _create_generator(emit_ir)


# Adding this constant rounds a float32 to an integer, stored in the low mantissa bits of the sum.
_ROUNDING_CONSTANT = 1.5 * 2**_MANTISSA_BITS


@inline_kernel
def exp2(x: Vector) -> Vector:
    """Return `2 ** max(x, -100)` for `x < 127`, with a relative error of at most 3e-6."""
    x = max(x, -100.0)
    rounded = x + _ROUNDING_CONSTANT
    fraction = x - (rounded - _ROUNDING_CONSTANT)
    # Minimax polynomial on [-0.5, 0.5].
    polynomial = multiply_add(fraction, 0.00958285287, 0.0559064249)
    polynomial = multiply_add(fraction, polynomial, 0.240240986)
    polynomial = multiply_add(fraction, polynomial, 0.693124193)
    return _add_to_exponent(multiply_add(fraction, polynomial, 1.0), rounded)


@inline_kernel
def log2(x: Vector) -> Vector:
    """Return the base-2 logarithm of positive `x`, with an absolute error of at most 3e-6."""
    exponent = _get_exponent(x * 2**0.5)
    remainder = _add_to_exponent(x, _ROUNDING_CONSTANT - exponent) - 1.0
    # Minimax polynomial for 1 + remainder between the square roots of 1/2 and 2.
    polynomial = multiply_add(remainder, -0.206591638, 0.322154775)
    polynomial = multiply_add(remainder, polynomial, -0.367489994)
    polynomial = multiply_add(remainder, polynomial, 0.479348021)
    polynomial = multiply_add(remainder, polynomial, -0.721131858)
    polynomial = multiply_add(remainder, polynomial, 1.44271348)
    return multiply_add(remainder, polynomial, exponent)


@inline_kernel
def pad_to_lanes(count: int) -> int:
    """Round `count` up to a multiple of LANES."""
    return (count + LANES - 1) & -LANES


def pack_columns(boxes: Float[np.ndarray, "boxes fields"]) -> Float32[np.ndarray, "fields capacity"]:
    """Transpose `boxes`, and pad with unit boxes to a multiple of LANES columns."""
    columns = np.ones((boxes.shape[1], pad_to_lanes(len(boxes))), np.float32)
    columns[:, : len(boxes)] = boxes.T
    return columns


def pack_pair_columns(
    subjects: Float[np.ndarray, "pairs fields"], objects: Float[np.ndarray, "pairs fields"]
) -> tuple[Float32[np.ndarray, "fields capacity"], Float32[np.ndarray, "fields capacity"]]:
    """Check that `subjects` and `objects` are aligned arrays of boxes, and apply `pack_columns` to each."""
    if len(subjects) != len(objects) or min(subjects.shape[1], objects.shape[1]) < 4:
        raise ValueError(
            f"subjects has shape {subjects.shape} and objects has shape {objects.shape}. "
            "Expected equal row counts and at least 4 fields."
        )
    return pack_columns(subjects), pack_columns(objects)


@inline_kernel
def load_boxes(columns: Float32[np.ndarray, "fields capacity"], start: int) -> BoxVectors:
    return load(columns[0], start), load(columns[1], start), load(columns[2], start), load(columns[3], start)


@inline_kernel
def load_pairs(
    fixed_box: np.ndarray, fixed_is_subject: bool, columns: np.ndarray, start: int
) -> tuple[BoxVectors, BoxVectors]:
    """Return the subjects and objects that pair `fixed_box` with `columns[:, start : start + LANES]`."""
    fixed = splat(fixed_box[0]), splat(fixed_box[1]), splat(fixed_box[2]), splat(fixed_box[3])
    varying = load_boxes(columns, start)
    return (fixed, varying) if fixed_is_subject else (varying, fixed)
