"""Sixty-four floats as one value in numba, which then keeps them in the processor's vector registers."""

from typing import Any

from llvmlite import binding, ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, register_model

LANES = 64
_CACHE_LINE = 64  # bytes
_VECTOR = ir.VectorType(ir.FloatType(), LANES)

# vLLM 0.32 on a CPU looks into the `__dict__` of all that is imported, and fails on the one that llvmlite makes up.
getattr(binding.ffi.lib, "_fntab", {}).setdefault("__dict__", {})


class _Lanes(types.Type):
    def __init__(self) -> None:
        super().__init__("Lanes")


@register_model(_Lanes)
class _LanesModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: Any) -> None:
        super().__init__(manager, kind, _VECTOR)


def _address(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    array = context.make_array(signature.args[0])(context, builder, arguments[0])
    return builder.bitcast(builder.gep(array.data, [arguments[1]]), _VECTOR.as_pointer())


@intrinsic
def load(typing: Any, array: Any, start: Any) -> Any:
    """`array[start : start + LANES]` of a flat float32 array. Its bounds are not checked."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.load(_address(context, builder, signature, arguments), align=4)

    return _Lanes()(array, types.intp), emit


@intrinsic
def store(typing: Any, array: Any, start: Any, lanes: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        builder.store(arguments[2], _address(context, builder, signature, arguments), align=4)

    return types.void(array, types.intp, lanes), emit


@intrinsic
def multiply_add(typing: Any, weight: Any, lanes: Any, total: Any) -> Any:
    """`weight * lanes + total`."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        first = builder.insert_element(_VECTOR(None), arguments[0], ir.IntType(32)(0))
        spread = builder.shuffle_vector(first, first, ir.VectorType(ir.IntType(32), LANES)(None))
        kind = ir.FunctionType(_VECTOR, [_VECTOR] * 3)
        fused = cgutils.get_or_insert_function(builder.module, kind, f"llvm.fmuladd.v{LANES}f32")
        return builder.call(fused, [spread, *arguments[1:]])

    return _Lanes()(types.float32, lanes, total), emit


@intrinsic
def prefetch(typing: Any, array: Any, start: Any) -> Any:
    """Ask for these lanes ahead of their use. They need not exist."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        address, word = (
            builder.bitcast(_address(context, builder, signature, arguments), cgutils.voidptr_t),
            ir.IntType(32),
        )
        kind = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, word, word, word])
        fetch = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        for line in range(0, 4 * LANES, _CACHE_LINE):
            builder.call(fetch, [builder.gep(address, [word(line)]), word(0), word(2), word(1)])

    return types.void(array, types.intp), emit
