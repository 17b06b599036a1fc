"""Many floats as one value in numba, which then keeps them in the processor's vector registers."""

from typing import Any

import torch
from llvmlite import binding, ir
from numba import config, types
from numba.core import cgutils
from numba.extending import intrinsic, models, register_model

from sophia_eval.engine.native.pages import CACHE_LINE, PAGE
from sophia_eval.reasoning.states import Array

LANES = PAGE  # so that one vector holds a number for each token of a page
_FEATURES = config.CPU_FEATURES or binding.get_host_cpu_features().flatten()
HAS_AVX2 = "+avx2" in _FEATURES
# Six rows of a matrix product this wide, and one of its weights, just fill the registers.
PANEL = 64 if "+avx512f" in _FEATURES else 16
WORDS = 16  # of four bytes each, in a panel of int8 weights: two of AVX2's registers
_CARRIERS = {torch.float32: torch.float32, torch.float16: torch.int16, torch.bfloat16: torch.uint16}

# vLLM 0.32 on a CPU looks into the `__dict__` of all that is imported, and fails on the one that llvmlite makes up.
getattr(binding.ffi.lib, "_fntab", {}).setdefault("__dict__", {})


def as_array(tensor: torch.Tensor) -> Array:
    """numba has no 16-bit floats, so they travel as integers, which `load` knows by their sign."""
    return tensor.view(_CARRIERS[tensor.dtype]).numpy()


class _Lanes(types.Type):
    def __init__(self, count: int) -> None:
        super().__init__(f"Lanes{count}")
        self.count = count


def _floats(count: int) -> Any:
    return ir.VectorType(ir.FloatType(), count)


@register_model(_Lanes)
class _LanesModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: Any) -> None:
        super().__init__(manager, kind, _floats(kind.count))


def _address(context: Any, builder: Any, signature: Any, arguments: Any, kind: Any) -> Any:
    array = context.make_array(signature.args[0])(context, builder, arguments[0])
    return builder.bitcast(builder.gep(array.data, [arguments[1]]), kind.as_pointer())


def _loader(count: int) -> Any:
    @intrinsic
    def load(typing: Any, array: Any, start: Any) -> Any:
        """`array[start : start + count]` of a flat array, as float32. Its bounds are not checked."""

        def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            kind = {types.float32: ir.FloatType(), types.int16: ir.HalfType(), types.uint16: ir.IntType(16)}[
                array.dtype
            ]
            found = builder.load(_address(context, builder, signature, arguments, ir.VectorType(kind, count)), align=2)
            if array.dtype == types.uint16:  # bfloat16 is the upper half of a float32
                words = ir.VectorType(ir.IntType(32), count)
                return builder.bitcast(builder.shl(builder.zext(found, words), words([16] * count)), _floats(count))
            return builder.fpext(found, _floats(count))

        return _Lanes(count)(array, types.intp), emit

    return load


load, load_panel, load_words = _loader(LANES), _loader(PANEL), _loader(WORDS)


@intrinsic
def as_element(typing: Any, array: Any, value: Any) -> Any:
    """A float32 as a float32 or float16 array holds it."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        if array.dtype == types.float32:
            return arguments[1]
        return builder.bitcast(builder.fptrunc(arguments[1], ir.HalfType()), ir.IntType(16))

    return array.dtype(array, types.float32), emit


@intrinsic
def empty_panel(typing: Any) -> Any:
    return _Lanes(PANEL)(), lambda *_: _floats(PANEL)(None)


@intrinsic
def store(typing: Any, array: Any, start: Any, lanes: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        builder.store(arguments[2], _address(context, builder, signature, arguments, arguments[2].type), align=4)

    return types.void(array, types.intp, lanes), emit


@intrinsic
def multiply_add(typing: Any, weight: Any, lanes: Any, total: Any) -> Any:
    """`weight * lanes + total`."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        vector = _floats(lanes.count)
        first = builder.insert_element(vector(None), arguments[0], ir.IntType(32)(0))
        spread = builder.shuffle_vector(first, first, ir.VectorType(ir.IntType(32), lanes.count)(None))
        kind = ir.FunctionType(vector, [vector] * 3)
        fused = cgutils.get_or_insert_function(builder.module, kind, f"llvm.fmuladd.v{lanes.count}f32")
        return builder.call(fused, [spread, *arguments[1:]])

    return lanes(types.float32, lanes, total), emit


@intrinsic
def dot_add(typing: Any, word: Any, words: Any, totals: Any) -> Any:
    """Add to each int32 of `totals` the dot product of four unsigned bytes, `word`, and its own four signed `words`.

    The lanes carry their bits as floats. It needs AVX2, which adds each pair of products in 16 bits.
    """

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        bytes_, shorts, ints = (ir.VectorType(ir.IntType(bits), 256 // bits) for bits in (8, 16, 32))
        whole = ir.VectorType(ir.IntType(32), WORDS)

        def call(name: str, gives: Any, *values: Any) -> Any:
            kind = ir.FunctionType(gives, [each.type for each in values])
            return builder.call(cgutils.get_or_insert_function(builder.module, kind, f"llvm.x86.avx2.{name}"), values)

        first = builder.insert_element(ints(None), arguments[0], ir.IntType(32)(0))
        spread, halves = builder.bitcast(builder.shuffle_vector(first, first, ints(None)), bytes_), []
        for start in (0, WORDS // 2):
            half = builder.shuffle_vector(arguments[1], arguments[1], ints(list(range(start, start + WORDS // 2))))
            pairs = call("pmadd.ub.sw", shorts, spread, builder.bitcast(half, bytes_))
            halves.append(call("pmadd.wd", ints, pairs, shorts([1] * shorts.count)))
        sums = builder.shuffle_vector(*halves, whole(list(range(WORDS))))
        return builder.bitcast(builder.add(sums, builder.bitcast(arguments[2], whole)), _floats(WORDS))

    return totals(types.int32, words, totals), emit


@intrinsic
def prefetch(typing: Any, array: Any, start: Any) -> Any:
    """Ask for `array[start : start + LANES]` ahead of its use. It need not exist."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        address, word = _address(context, builder, signature, arguments, ir.IntType(8)), ir.IntType(32)
        kind = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, word, word, word])
        fetch = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        for line in range(0, array.dtype.bitwidth // 8 * LANES, CACHE_LINE):
            builder.call(fetch, [builder.gep(address, [word(line)]), word(0), word(2), word(1)])

    return types.void(array, types.intp), emit
