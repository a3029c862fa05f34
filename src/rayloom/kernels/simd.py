"""Explicit vectors of float32 or int32 for CPU kernels.

LLVM lowers a vector of any length to what the processor has (AVX-512, AVX2, NEON), so each kernel is written once.
Arithmetic works lane by lane, and a scalar operand takes the vector's own type: a literal never widens anything.
`load(array, (row, column), lanes)` reads `lanes` neighbours in memory, starting at that element, unchecked.
"""

import math
import operator
import platform
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils, codegen, config
from numba.extending import intrinsic, models, overload, register_model
from numba.np.arrayobj import populate_array

from rayloom.base.jit import device

Vector = Any  # In annotations: a value of `VectorType`, which exists only inside compiled code.
Typed = tuple[Any, Callable[..., Any]]  # What an intrinsic returns: its signature, and the function that emits it.

_FEATURES = codegen.get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES
HAS_AVX512 = "+avx512f" in _FEATURES
HAS_BFLOAT16 = "+avx512bf16" in _FEATURES
HAS_FLOAT16 = "+f16c" in _FEATURES or platform.machine().lower() in ("arm64", "aarch64")
_INT = ir.IntType(32)
_FAST = ("nsz", "arcp", "contract")


class VectorType(types.Type):
    def __init__(self, element: Any, lanes: int) -> None:
        self.element, self.lanes = element, lanes
        super().__init__(f"{element}x{lanes}")


@register_model(VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: VectorType) -> None:
        super().__init__(manager, vector, ir.VectorType(manager.lookup(vector.element).get_value_type(), vector.lanes))


def _address(context: Any, builder: Any, signature: Any, args: Any, pointee: Any) -> Any:
    """A pointer to `array[index]`, where those two are the intrinsic's first arguments."""
    array_type, index_type = signature.args[:2]
    if isinstance(index_type, types.BaseTuple):
        index = list(zip(cgutils.unpack_tuple(builder, args[1]), index_type, strict=True))
    else:
        index = [(args[1], index_type)]
    array = context.make_array(array_type)(context, builder, args[0])
    place = [context.cast(builder, value, kind, types.intp) for value, kind in index]
    return builder.bitcast(cgutils.get_item_pointer(context, builder, array_type, array, place), pointee.as_pointer())


def _shuffle(builder: Any, first: Any, second: Any, lanes: Iterable[int]) -> Any:
    picks = list(lanes)
    return builder.shuffle_vector(first, second, ir.VectorType(_INT, len(picks))(picks))


def _spread(context: Any, builder: Any, value: Any, kind: Any, vector: VectorType) -> Any:
    """`value` as a `vector`: itself if it is one, else in every lane."""
    if isinstance(kind, VectorType):
        return value
    scalar = context.cast(builder, value, kind, vector.element)
    single = builder.insert_element(ir.VectorType(scalar.type, 1)(ir.Undefined), scalar, _INT(0))
    return _shuffle(builder, single, single, [0] * vector.lanes)


def _call(builder: Any, name: str, result: Any, args: list[Any], flags: tuple[str, ...] = ()) -> Any:
    kind = ir.FunctionType(result, [arg.type for arg in args])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), args, fastmath=flags)


@intrinsic(prefer_literal=True)
def load(_: Any, array: Any, index: Any, lanes: Any) -> Typed:
    vector = VectorType(array.dtype, lanes.literal_value)

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.load(_address(context, builder, signature, args, context.get_value_type(vector)), align=4)

    return vector(array, index, lanes), emit


@intrinsic
def store(_: Any, array: Any, index: Any, vector: Any) -> Typed:
    assert array.dtype == vector.element

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        builder.store(args[2], _address(context, builder, signature, args, args[2].type), align=4)

    return types.none(array, index, vector), emit


@intrinsic
def widened(_: Any, vector: Any) -> Typed:
    """Numba has no float16, so uint16 stands for it. Such a vector becomes float32, and one of float32 stays."""
    floats = VectorType(types.float32, vector.lanes)

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        if vector == floats:
            return args[0]
        short = builder.bitcast(args[0], ir.VectorType(ir.HalfType(), vector.lanes))
        return builder.fpext(short, context.get_value_type(floats))

    return floats(vector), emit


@intrinsic
def narrowed(_: Any, vector: Any, array: Any) -> Typed:
    """The way back from `widened`, to the type of `array`."""
    stored = VectorType(array.dtype, vector.lanes)

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        if vector == stored:
            return args[0]
        short = builder.fptrunc(args[0], ir.VectorType(ir.HalfType(), vector.lanes))
        return builder.bitcast(short, context.get_value_type(stored))

    return stored(vector, array), emit


@intrinsic
def prefetch(_: Any, array: Any, index: Any) -> Typed:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        read, second_level, data = _INT(0), _INT(2), _INT(1)
        address = _address(context, builder, signature, args, ir.IntType(8))
        _call(builder, "llvm.prefetch.p0", ir.VoidType(), [address, read, second_level, data])

    return types.none(array, index), emit


@intrinsic(prefer_literal=True)
def on_stack(_: Any, rows: Any, columns: Any, element: Any) -> Typed:
    """An uninitialised matrix of constant size that lives until the calling function returns."""
    array_type = types.Array(element.instance_type, 2, "C")
    height, width = rows.literal_value, columns.literal_value

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        item = context.get_data_type(array_type.dtype)
        size, index = context.get_abi_sizeof(item), cgutils.intp_t
        data = cgutils.alloca_once(builder, item, size=height * width)
        data.align = 64
        array = context.make_array(array_type)(context, builder)
        populate_array(array, data, [index(height), index(width)], [index(width * size), index(size)], size, None)
        return array._getvalue()

    return array_type(rows, columns, element), emit


@intrinsic(prefer_literal=True)
def splat(_: Any, value: Any, lanes: Any) -> Typed:
    """A float32 vector with `value` in every lane."""
    vector = VectorType(types.float32, lanes.literal_value)
    return vector(value, lanes), lambda context, builder, _, args: _spread(context, builder, args[0], value, vector)


@intrinsic
def first(_: Any, vector: Any) -> Typed:
    return vector.element(vector), lambda _, builder, __, args: builder.extract_element(args[0], _INT(0))


@intrinsic
def with_first(_: Any, vector: Any, value: Any) -> Typed:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.insert_element(args[0], context.cast(builder, args[1], value, vector.element), _INT(0))

    return vector(vector, value), emit


@intrinsic
def halves(_: Any, vector: Any) -> Typed:
    half = vector.lanes // 2

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        parts = [_shuffle(builder, args[0], args[0], range(start, start + half)) for start in (0, half)]
        return context.make_tuple(builder, signature.return_type, parts)

    return types.UniTuple(VectorType(vector.element, half), 2)(vector), emit


@intrinsic
def join(_: Any, low: Any, high: Any) -> Typed:
    whole = VectorType(low.element, 2 * low.lanes)
    return whole(low, high), lambda _, builder, __, args: _shuffle(builder, args[0], args[1], range(whole.lanes))


def rearranger(lanes: Iterable[int]) -> Callable[[Vector], Vector]:
    """Build the function that makes a vector of these lanes of another."""
    picks = list(lanes)

    @intrinsic
    def rearranged(_: Any, vector: Any) -> Typed:
        result = VectorType(vector.element, len(picks))
        return result(vector), lambda _, builder, __, args: _shuffle(builder, args[0], args[0], picks)

    return rearranged


@intrinsic
def where_positive(_: Any, mask: Any, value: Any) -> Typed:
    """`value` in the lanes where `mask` > 0, and zero elsewhere."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        zero = args[0].type(None)
        return builder.select(builder.fcmp_ordered(">", args[0], zero), args[1], zero)

    return value(mask, value), emit


@intrinsic
def choose(_: Any, mask: Any, yes: Any, no: Any) -> Typed:
    """`yes` in the lanes where `mask` > 0, and `no` elsewhere. Either may be a scalar."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        options = [_spread(context, builder, *pair, mask) for pair in zip(args[1:], (yes, no), strict=True)]
        return builder.select(builder.fcmp_ordered(">", args[0], args[0].type(None)), *options)

    return mask(mask, yes, no), emit


@intrinsic
def positive_lanes(_: Any, mask: Any) -> Typed:
    """A bit for each lane where `mask` > 0."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        positive = builder.fcmp_ordered(">", args[0], args[0].type(None))
        return builder.zext(builder.bitcast(positive, ir.IntType(mask.lanes)), ir.IntType(64))

    return types.int64(mask), emit


@intrinsic
def lowest_lane(_: Any, bits: Any) -> Typed:
    """The number of the lowest bit that is set. There must be one."""
    return types.uint64(bits), lambda _, builder, __, args: builder.cttz(args[0], cgutils.true_bit)


@intrinsic
def gather(_: Any, array: Any, indices: Any) -> Typed:
    """The elements of a contiguous array at int32 `indices`, counted as if it were flat."""
    vector = VectorType(array.dtype, indices.lanes)

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        data, result = context.make_array(array)(context, builder, args[0]).data, context.get_value_type(vector)(None)
        for lane in map(_INT, range(vector.lanes)):
            element = builder.load(builder.gep(data, [builder.extract_element(args[1], lane)]))
            result = builder.insert_element(result, element, lane)
        return result

    return vector(array, indices), emit


@intrinsic
def to_float32(_: Any, vector: Any) -> Typed:
    floats = VectorType(types.float32, vector.lanes)

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return (builder.sitofp if vector.element.signed else builder.uitofp)(args[0], context.get_value_type(floats))

    return floats(vector), emit


@intrinsic
def total(_: Any, vector: Any) -> Typed:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        name, scalar = f"llvm.vector.reduce.fadd.v{vector.lanes}f32", ir.FloatType()
        return _call(builder, name, scalar, [scalar(0), args[0]], (*_FAST, "reassoc"))

    return types.float32(vector), emit


@intrinsic
def paired(_: Any, low: Any, high: Any) -> Typed:
    """Two float32 vectors, rounded to bfloat16, in the halves of int32 lanes."""
    whole = ir.VectorType(_INT, low.lanes)

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        a, b = (builder.add(builder.bitcast(arg, whole), whole([0x8000] * low.lanes)) for arg in args)
        return builder.or_(builder.lshr(a, whole([16] * low.lanes)), builder.and_(b, whole([-0x10000] * low.lanes)))

    return VectorType(types.int32, low.lanes)(low, high), emit


@intrinsic
def add_paired_products(_: Any, sums: Any, pair: Any, pairs: Any) -> Typed:
    """`sums` + low * low + high * high, of one pair and each of `pairs`. Needs `HAS_BFLOAT16`, and 16 or 64 lanes."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        spread, parts = _spread(context, builder, args[1], pair, VectorType(types.int32, 16)), []
        for start in range(0, sums.lanes, 16):
            old, across = (_shuffle(builder, arg, arg, range(start, start + 16)) for arg in (args[0], args[2]))
            parts.append(_call(builder, "llvm.x86.avx512bf16.dpbf16ps.512", old.type, [old, across, spread]))
        while len(parts) > 1:
            parts = [_shuffle(builder, a, b, range(2 * a.type.count)) for a, b in zip(*[iter(parts)] * 2, strict=True)]
        return parts[0]

    return sums(sums, pair, pairs), emit


@intrinsic
def _to_int32(_: Any, vector: Any) -> Typed:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.fptosi(args[0], ir.VectorType(_INT, vector.lanes))

    return VectorType(types.int32, vector.lanes)(vector), emit


@intrinsic
def to_int16(_: Any, vector: Any) -> Typed:
    shorts = VectorType(types.int16, vector.lanes)
    return shorts(vector), lambda context, builder, _, args: builder.fptosi(args[0], context.get_value_type(shorts))


@intrinsic
def _bits_as_float32(_: Any, vector: Any) -> Typed:
    floats = VectorType(types.float32, vector.lanes)
    return floats(vector), lambda context, builder, _, args: builder.bitcast(args[0], context.get_value_type(floats))


@intrinsic
def bits_of(_: Any, vector: Any) -> Typed:
    whole = VectorType(types.int32, vector.lanes)
    return whole(vector), lambda context, builder, _, args: builder.bitcast(args[0], context.get_value_type(whole))


@intrinsic
def pair_sums(_: Any, low: Any, high: Any) -> Typed:
    """Neighbouring lanes added: those of `low` fill the low half, and those of `high` the other."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.fadd(*(_shuffle(builder, args[0], args[1], range(i, 2 * low.lanes, 2)) for i in (0, 1)))

    return low(low, high), emit


def to_int32(value: Any) -> Any:
    """Round a scalar or a vector towards zero."""
    return np.int32(value)


@overload(to_int32, inline="always")
def _overload_to_int32(value):  # type: ignore[no-untyped-def]  # noqa: ANN001, ANN202  Numba compares signatures.
    return (lambda value: _to_int32(value)) if isinstance(value, VectorType) else lambda value: np.int32(value)


def _extend(function: Any, emit: Callable[..., Any], arity: int = 2) -> None:
    """Teach a Python or NumPy function to take vectors. `emit(builder, is_float, *operands)` builds the instruction."""
    from numba.core.imputils import lower_builtin
    from numba.core.typing.templates import AbstractTemplate, infer_global

    @infer_global(function)
    class _Typing(AbstractTemplate):
        def generic(self, operands: Any, _: Any) -> Any:
            vectors = {kind for kind in operands if isinstance(kind, VectorType)}
            return vectors.pop()(*operands) if len(vectors) == 1 else None

    def lower(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        vector = signature.return_type
        operands = [_spread(context, builder, *pair, vector) for pair in zip(args, signature.args, strict=True)]
        return emit(builder, vector.element == types.float32, *operands)

    mixes = [(VectorType, VectorType), (VectorType, types.Number), (types.Number, VectorType)]
    for operands in mixes if arity == 2 else [(VectorType,)]:
        lower_builtin(function, *operands)(lower)


def _arithmetic(name: str) -> Callable[..., Any]:
    def emit(builder: Any, is_float: bool, a: Any, b: Any) -> Any:
        return getattr(builder, "f" + name)(a, b, flags=_FAST) if is_float else getattr(builder, name)(a, b)

    return emit


def _choice(comparison: str) -> Callable[..., Any]:
    return lambda builder, _, a, b: builder.select(builder.fcmp_ordered(comparison, a, b), a, b)


def _llvm_function(name: str) -> Callable[..., Any]:
    return lambda builder, _, a: _call(builder, f"llvm.{name}.v{a.type.count}f32", a.type, [a])


for _operator, _name in {"add": "add", "sub": "sub", "mul": "mul", "truediv": "div"}.items():
    _extend(getattr(operator, _operator), _arithmetic(_name))
    _extend(getattr(operator, "i" + _operator), _arithmetic(_name))
_extend(operator.and_, _arithmetic("and_"))
_extend(min, _choice("<"))
_extend(max, _choice(">"))
_extend(np.floor, _llvm_function("floor"), arity=1)
_extend(np.ceil, _llvm_function("ceil"), arity=1)
_extend(abs, _llvm_function("fabs"), arity=1)
_extend(operator.neg, lambda builder, _, a: builder.fneg(a), arity=1)
_extend(np.sqrt, _llvm_function("sqrt"), arity=1)


@device
def lerp(low: Any, high: Any, fraction: Any) -> Any:
    return low + (high - low) * fraction


@device
def sin_turns(turns: Vector) -> Vector:
    """sin(2 pi turns), to 3e-7: a least-squares polynomial over one turn, with its three zeros factored out."""
    t = turns - np.floor(turns + 0.5)
    s = t * t
    return t * (0.25 - s) * (25.1327304 + s * (-64.8346855 + s * (67.0440121 + s * (-38.12418 + s * 12.2359303))))


@device
def cos_turns(turns: Vector) -> Vector:
    return sin_turns(turns + 0.25)


@device
def exp(x: Vector) -> Vector:
    """Good to a few parts in a million for |x| < 80. It is 2^n, put straight into the exponent bits, times a series."""
    n = np.floor(x * 1.44269504 + 0.5)
    rest = x - n * 0.69314718
    series = 1 + rest * (1 + rest * (1 / 2 + rest * (1 / 6 + rest * (1 / 24 + rest * (1 / 120)))))
    return series * _bits_as_float32((_to_int32(n) + 127) * (1 << 23))


@device
def exp2(x: Vector, whole: float) -> Vector:
    """2^(x + whole) to a part in 10,000, for exponents within 120 of 0, in half the time of `exp`."""
    rounded = x + (1.5 * 2**23 + whole)  # Its lowest bits are now the nearest whole exponent.
    rest = x - (rounded - (1.5 * 2**23 + whole))
    series = 0.999928 + rest * (0.693261 + rest * (0.242611 + rest * 0.0551715))
    return _bits_as_float32(bits_of(series) + bits_of(rounded) * (1 << 23))


@device
def log2(x: Vector) -> Vector:
    """Good to 2e-5 for positive, normal x. It is the exponent's bits, plus a series in the mantissa."""
    mantissa = _bits_as_float32((bits_of(x) & 0x007FFFFF) + 0x3F800000)
    t = (mantissa - 1) / (mantissa + 1)
    series = t * (2.88539008 + t * t * (0.96179669 + t * t * (0.57707802 + t * t * 0.41219858)))
    return to_float32(bits_of(x) & 0x7F800000) * (1 / 2**23) - 127 + series


@device
def angle(y: Vector, x: Vector) -> Vector:
    """atan2 for y > 0, to 1e-5. The angle is halved three times, which suits the tangent to a short series."""
    t = y / (np.sqrt(x * x + y * y) + x + 1e-18)
    t /= 1 + np.sqrt(1 + t * t)
    t /= 1 + np.sqrt(1 + t * t)
    s = t * t
    return 8 * t * (1 - s * (1 / 3 - s * (1 / 5 - s * (1 / 7 - s * (1 / 9 - s / 11)))))


@overload(math.exp, inline="always")
def _overload_exp(x):  # type: ignore[no-untyped-def]  # noqa: ANN001, ANN202  Numba compares signatures.
    return (lambda x: exp(x)) if isinstance(x, VectorType) else None
