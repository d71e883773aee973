"""A Numba type for numbers that move together, which LLVM maps to the CPU's vector registers.

Numba's own vectoriser keeps sums in memory, and gives up on a loop over many arrays. BLAS rounds
differently from one batch shape or thread count to the next. With this type, every lane does the
arithmetic that is written, in that order. Operators work lane by lane, and a number stands for
itself in every lane.
"""

import operator
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.typing.templates import AbstractTemplate, infer_global
from numba.extending import intrinsic, lower_builtin, models, register_model

SINGLES, DOUBLES = 32, 8
"""The lanes for float32, and for float64 and the Booleans that go with it."""
_INDEX = ir.IntType(32)


class LanesType(types.Type):
    def __init__(self, dtype: Any, count: int = 0) -> None:
        self.dtype, self.count = dtype, count or (SINGLES if dtype == types.float32 else DOUBLES)
        super().__init__(f"Lanes({dtype}, {self.count})")


@register_model(LanesType)
class _Model(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: LanesType) -> None:
        element = manager.lookup(kind.dtype).get_value_type()
        super().__init__(manager, kind, ir.VectorType(element, kind.count))


def _spread(builder: Any, scalar: Any, count: int) -> Any:
    first = builder.insert_element(ir.VectorType(scalar.type, count)(None), scalar, _INDEX(0))
    return builder.shuffle_vector(first, first, ir.VectorType(_INDEX, count)(None))


def _as(lanes: LanesType, context: Any, builder: Any, kind: Any, value: Any) -> Any:
    """A value as these lanes. Booleans become 0 and 1."""
    if not isinstance(kind, LanesType):
        return _spread(builder, context.cast(builder, value, kind, lanes.dtype), lanes.count)
    return value if kind == lanes else builder.uitofp(value, context.get_value_type(lanes))


def _common(kinds: Any) -> LanesType:
    """The lanes in which to work on these types."""
    found = [kind for kind in kinds if isinstance(kind, LanesType)] or [LanesType(types.float64)]
    return max(found, key=lambda kind: kind.dtype != types.boolean)


def _call(builder: Any, name: str, result: Any, *arguments: Any) -> Any:
    kind = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), arguments)


def _suffix(vector: Any) -> str:
    return f"v{vector.count}{vector.element.intrinsic_name}"


def _define(functions: tuple[Any, ...], method: str, *relation: str) -> None:
    class Typing(AbstractTemplate):
        def generic(self, kinds: Any, _: Any) -> Any:
            if not any(isinstance(kind, LanesType) for kind in kinds):
                return None
            lanes = _common(kinds)
            return (LanesType(types.boolean, lanes.count) if relation else lanes)(*kinds)

    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        lanes, given = _common(signature.args), zip(signature.args, arguments, strict=True)
        return getattr(builder, method)(
            *relation, *(_as(lanes, context, builder, *x) for x in given)
        )

    for function in functions:
        infer_global(function)(Typing)
        for kinds in ((LanesType, types.Any), (types.Number, LanesType)):
            lower_builtin(function, *kinds)(build)


_define((operator.add, operator.iadd), "fadd")
_define((operator.sub,), "fsub")
_define((operator.mul,), "fmul")
_define((operator.truediv,), "fdiv")
_define((operator.and_,), "and_")
_define((operator.or_, operator.ior), "or_")
_define((operator.lt,), "fcmp_ordered", "<")
_define((operator.le,), "fcmp_ordered", "<=")
_define((operator.gt,), "fcmp_ordered", ">")
_define((operator.ge,), "fcmp_ordered", ">=")
_define((operator.eq,), "fcmp_ordered", "==")
_define((operator.ne,), "fcmp_unordered", "!=")


def _access(context: Any, builder: Any, array: Any, arguments: Any, lanes: Any = None) -> Any:
    """Load, or else store `lanes`, for the arguments (array, at, count)."""
    data, count = context.make_array(array)(context, builder, arguments[0]).data, arguments[2]
    size = LanesType(array.dtype).count
    vector, ranks = ir.VectorType(data.type.pointee, size), ir.VectorType(count.type, size)
    address = builder.bitcast(builder.gep(data, [arguments[1]]), vector.as_pointer())
    used = builder.icmp_signed("<", ranks(list(range(size))), _spread(builder, count, size))
    name, room = f"llvm.masked.{{}}.{_suffix(vector)}.p0", cgutils.alloca_once(builder, vector)
    # Masks cost nothing with AVX-512. Other CPUs get them only at the end of a row.
    masked = builder.icmp_signed("<", count, count.type(size))
    always = "+avx512f" in context.codegen().magic_tuple()[2]
    with builder.if_else(cgutils.true_bit if always else masked, likely=False) as (some, whole):
        with some:
            if lanes is None:
                given = address, _INDEX(1), used, vector(None)
                builder.store(_call(builder, name.format("load"), vector, *given), room)
            else:
                _call(builder, name.format("store"), ir.VoidType(), lanes, address, _INDEX(1), used)
        with whole:
            if lanes is None:
                builder.store(builder.load(address, align=1), room)
            else:
                builder.store(lanes, address, align=1)
    return builder.load(room)


@intrinsic
def load(_: Any, array: Any, at: Any, count: Any) -> Any:
    """A contiguous array's elements from the flat index `at` on. Lanes from `count` on are 0."""

    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        lanes = _access(context, builder, array, arguments)
        flags = array.dtype == types.boolean
        return builder.icmp_unsigned("!=", lanes, lanes.type(None)) if flags else lanes

    typed = LanesType(array.dtype)(array, types.intp, types.intp)
    return (typed, build) if array.layout == "C" else None


@intrinsic
def store(_: Any, array: Any, at: Any, count: Any, value: Any) -> Any:
    """Write at most `count` lanes to a contiguous array, from the flat index `at` on."""

    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        lanes = _as(LanesType(array.dtype), context, builder, value, arguments[3])
        if array.dtype == types.boolean:
            lanes = builder.zext(lanes, ir.VectorType(ir.IntType(8), DOUBLES))
        _access(context, builder, array, arguments, lanes)

    typed = types.none(array, types.intp, types.intp, value)
    return (typed, build) if array.layout == "C" else None


@intrinsic
def spread(_: Any, scalar: Any) -> Any:
    """The same number in every lane."""
    lanes = LanesType(types.unliteral(scalar))
    return lanes(lanes.dtype), lambda _, builder, __, given: _spread(builder, given[0], lanes.count)


@intrinsic
def counting(_: Any) -> Any:
    """0, 1, 2 and so on, as doubles."""
    ranks = ir.VectorType(ir.DoubleType(), DOUBLES)([float(rank) for rank in range(DOUBLES)])
    return LanesType(types.float64)(), lambda *_: ranks


@intrinsic
def where(_: Any, condition: Any, one: Any, other: Any) -> Any:
    """`np.where`."""
    lanes = _common([one, other])

    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        given = zip((one, other), arguments[1:], strict=True)
        return builder.select(arguments[0], *(_as(lanes, context, builder, *x) for x in given))

    return lanes(condition, one, other), build


@intrinsic
def any_set(_: Any, flags: Any) -> Any:
    """Whether any lane is True."""

    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        word = builder.bitcast(arguments[0], ir.IntType(flags.count))
        return builder.icmp_unsigned("!=", word, word.type(0))

    return types.boolean(flags), build


@intrinsic
def total(_: Any, lanes: Any) -> Any:
    """The sum of the lanes, from the first to the last."""

    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        vector = arguments[0].type
        name = f"llvm.vector.reduce.fadd.{_suffix(vector)}"
        return _call(builder, name, vector.element, vector.element(0), arguments[0])

    return lanes.dtype(lanes), build


@intrinsic
def add_product(_: Any, before: Any, weight: Any, value: Any) -> Any:
    """`before + weight * value` for one weight, rounded once if the CPU can."""

    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        start, factor, lanes = arguments
        name, factors = (
            f"llvm.fmuladd.{_suffix(start.type)}",
            _spread(builder, factor, before.count),
        )
        return _call(builder, name, start.type, factors, lanes, start)

    return before(before, before.dtype, before), build


@intrinsic
def prefetch(_: Any, array: Any, at: Any) -> Any:
    """Start to bring the element at a flat index into the cache. It may lie outside the array."""

    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        data = context.make_array(array)(context, builder, arguments[0]).data
        address = builder.bitcast(builder.gep(data, [arguments[1]]), cgutils.voidptr_t)
        _call(builder, "llvm.prefetch.p0", ir.VoidType(), address, _INDEX(0), _INDEX(3), _INDEX(1))

    return types.none(array, types.intp), build
