"""Kernels take a named tuple of arrays as one pointer.

Numba's own way is to pass every field of every array as an argument, about 200 for a shield's
rule, and to copy them all wherever the tuple is named. Compiling that took most of a first run.
Inside a kernel such a tuple offers its fields by name, and can be passed on, and nothing else.
"""

import hashlib
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.imputils import impl_ret_borrowed, lower_getattr_generic
from numba.core.typing.templates import AttributeTemplate, infer_getattr
from numba.experimental import structref
from numba.extending import NativeValue, intrinsic, models, register_model, unbox


def layout(kind: Any) -> str:
    """A Numba type as text, with the field names that Numba's name for it leaves out."""
    members = [*getattr(kind, "types", ()), *getattr(kind, "field_dict", {}).values()]
    fields = getattr(getattr(kind, "instance_class", None), "_fields", ())
    return f"{kind}{fields}{[layout(member) for member in members]}"


class Reference(types.Type):
    """The address of a named tuple, which its caller keeps unchanged for the whole call."""

    def __init__(self, target: Any) -> None:
        self.target = target
        digest = hashlib.sha256(layout(target).encode()).hexdigest()[:16]
        super().__init__(f"{target.instance_class.__name__}_{digest}")

    @property
    def key(self) -> Any:
        return self.target


def referred(kind: Any) -> Any:
    """The type that kernels see: a `Reference` for a named tuple that holds arrays."""
    named = isinstance(kind, types.BaseNamedTuple)
    large = named and any(isinstance(referred(item), types.Array | Reference) for item in kind)
    return Reference(kind) if large else kind


@register_model(Reference)
class _Model(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: Reference) -> None:
        super().__init__(manager, kind, manager.lookup(kind.target).get_value_type().as_pointer())


@unbox(Reference)
def _unbox(kind: Reference, given: Any, c: Any) -> Any:
    whole = c.unbox(kind.target, given)

    def cleanup() -> None:
        if whole.cleanup:
            whole.cleanup()
        if c.context.enable_nrt:
            c.context.nrt.decref(c.builder, kind.target, whole.value)

    return NativeValue(cgutils.alloca_once_value(c.builder, whole.value), whole.is_error, cleanup)


@infer_getattr
class _Fields(AttributeTemplate):
    key = Reference

    def generic_resolve(self, kind: Reference, name: str) -> Any:
        fields = kind.target.fields
        return referred(kind.target[fields.index(name)]) if name in fields else None


@lower_getattr_generic(Reference)
def _field(context: Any, builder: Any, kind: Reference, address: Any, name: str) -> Any:
    place = kind.target.fields.index(name)
    field, address = kind.target[place], cgutils.gep_inbounds(builder, address, 0, place)
    if referred(field) != field:
        return address
    value = _constant_load(builder, address, context.get_value_type(field))
    return impl_ret_borrowed(context, builder, field, value)


def _constant_load(builder: Any, address: Any, shape: Any) -> Any:
    """Load number by number, and tell LLVM that no store changes them, so they leave loops."""
    if not isinstance(shape, ir.Aggregate):
        value = builder.load(address)
        value.set_metadata("invariant.load", builder.module.add_metadata([]))
        return value
    value = shape(ir.Undefined)
    for place, item in enumerate(shape.elements):
        inside = cgutils.gep_inbounds(builder, address, 0, place)
        value = builder.insert_value(value, _constant_load(builder, inside, item), place)
    return value


@structref.register
class _BoxType(types.StructRef):
    pass


class Box(structref.StructRefProxy):
    """A named tuple that is unpacked once, for kernels that Python calls very often.

    A kernel makes one with `Box(copied(reference))`. Another is compiled for an `Address`, and is
    called with `box.address` for as long as the box lives.
    """

    @property
    def address(self) -> int:
        return int(self._meminfo.data)


structref.define_proxy(Box, _BoxType, ["held"])


@intrinsic
def copied(_: Any, kind: Reference) -> Any:
    """The tuple itself, which may outlive the call."""

    def generate(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        return impl_ret_borrowed(context, builder, kind.target, builder.load(arguments[0]))

    return kind.target(kind), generate


class Address(Reference):
    """A `Reference` to what a `Box` holds, given as a number, which is quicker to read."""

    def __init__(self, box: Any) -> None:
        super().__init__(box.field_dict["held"])


register_model(Address)(_Model)


@unbox(Address)
def _unbox_address(kind: Address, number: Any, c: Any) -> Any:
    address = c.pyapi.long_as_voidptr(number)
    return NativeValue(c.builder.bitcast(address, c.context.get_value_type(kind)))
