"""A hint that loads a cache line before a kernel uses it."""

from typing import Any

from llvmlite import ir

from ..runtime.simd import Emitter, make_operation

_INT32 = ir.IntType(32)
_OPTIONS = (_INT32(0), _INT32(3), _INT32(1))  # of llvm.prefetch: for reading, into every cache level, as data


def _emit_prefetch(e: Emitter, array: Any, offset: Any) -> None:
    address = e.builder.gep(array.data, [offset])
    signature = ir.FunctionType(ir.VoidType(), [address.type, _INT32, _INT32, _INT32])
    e.builder.call(e.builder.module.declare_intrinsic("llvm.prefetch.p0", fnty=signature), [address, *_OPTIONS])


# It takes (array, offset). An offset outside the array is harmless.
prefetch = make_operation(_emit_prefetch)
