"""Every use of the private parts of Numba, llvmlite and NumPy. tests/kernels/test_internals.py tests each."""

import contextlib
import ctypes
import functools
from collections.abc import Callable
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba.core import cgutils
from numba.core.caching import FunctionCache
from numba.core.codegen import get_host_cpu_features
from numba.core.compiler_lock import global_compiler_lock
from numba.np.arrayobj import populate_array
from numba.np.ufunc import parallel

WORD = ir.IntType(64)
compiler_lock = global_compiler_lock
unpack_tuple = cgutils.unpack_tuple
stack_slot = cgutils.alloca_once_value
stack_array = cgutils.alloca_once
strided_loop = cgutils.for_range_slice
_read_word = ctypes.c_ssize_t.from_address


def get_address(array: np.ndarray) -> int:
    """Return `array.ctypes.data` in a fifth of the time. NumPy's ABI stores it right after the object's header."""
    return _read_word(id(array) + object.__basicsize__).value


def get_runtime_options(*, allocates: bool) -> dict[str, Any]:
    """Return `njit` options that omit reference counts, on which threads contend, unless the code allocates."""
    return {"_nrt": allocates}


def get_wrapper_options(*, from_python: bool) -> dict[str, Any]:
    """Return `njit` options that omit unused wrappers, which take as long to compile as a small kernel."""
    return {"no_cfunc_wrapper": True, "no_cpython_wrapper": not from_python}


@functools.cache
def get_cpu_features() -> str:
    """Return the features of the CPU that Numba compiles for, such as "+avx2,-avx512f"."""
    configured_features = numba.config.CPU_FEATURES
    return str(get_host_cpu_features() if configured_features is None else configured_features)


def is_pool_started() -> bool:
    return bool(parallel._is_initialized)


def disable_pool_process_lock() -> None:
    """Keep Numba from creating a `multiprocessing` lock when it starts its pool, as it does under "spawn" anyway.

    That lock fixes the start method, and under "forkserver" it leaves a named semaphore and a resource tracker. It
    only excludes children that are forked while the pool starts, and `compiler_lock` makes such a fork wait.
    """
    parallel._backend_init_process_lock = parallel._nop()


class _FaultTolerantCache(FunctionCache):  # type: ignore[misc]
    """A disk cache that treats a damaged file as a miss, and ignores a failure to write."""

    def load_overload(self, *arguments: Any) -> Any:
        try:
            return super().load_overload(*arguments)
        except Exception:  # unpickling can raise anything
            with contextlib.suppress(OSError):
                self.flush()
            return None

    def save_overload(self, *arguments: Any) -> None:
        with contextlib.suppress(Exception):
            super().save_overload(*arguments)


def compile_cached(function: Callable[..., Any], signature: Any, options: dict[str, Any]) -> tuple[Any, int]:
    """Compile `function` or load it from disk, and return its dispatcher and the address of its machine code."""
    dispatcher = numba.njit(**options)(function)
    with contextlib.suppress(RuntimeError):  # no cache directory is writable, so every process compiles
        dispatcher._cache = _FaultTolerantCache(function)
    dispatcher.compile(signature)
    dispatcher.disable_compile()
    (result,) = dispatcher.overloads.values()
    return dispatcher, result.library.get_pointer_to_function(result.fndesc.llvm_func_name)


def emit_call(context: Any, builder: Any, address: Any, signature: Any, argument_types: Any, arguments: Any) -> Any:
    """Emit a call to the machine code at `address` with a tuple of arguments, which propagates any exception."""
    convention = context.call_conv
    function_type = convention.get_function_type(signature.return_type, signature.args)
    function = builder.inttoptr(address, function_type.as_pointer())
    casts = zip(unpack_tuple(builder, arguments), argument_types, signature.args, strict=True)
    values = [context.cast(builder, value, from_type, to_type) for value, from_type, to_type in casts]
    status, result = convention.call_function(builder, function, signature.return_type, signature.args, values)
    with cgutils.if_unlikely(builder, status.is_error):
        convention.return_status_propagate(builder, status)
    return result


def add_function_attribute(builder: Any, attribute: str) -> None:
    set.add(builder.function.attributes, attribute)  # llvmlite's override of `add` rejects string attributes


def unpack_array(context: Any, builder: Any, array_type: Any, value: Any) -> Any:
    """Return the structure of an array value, with its `data` and `nitems`."""
    return context.make_array(array_type)(context, builder, value)


def emit_array(context: Any, builder: Any, array_type: Any, pointer: Any, shape: list[Any]) -> Any:
    """Emit a C-ordered view of the memory at `pointer`, with one or two dimensions."""
    array = context.make_array(array_type)(context, builder)
    item_size = WORD(context.get_abi_sizeof(context.get_data_type(array_type.dtype)))
    strides = [builder.mul(item_size, shape[1]), item_size] if len(shape) == 2 else [item_size]
    populate_array(array, builder.bitcast(pointer, array.data.type), shape, strides, item_size, None)
    return array._getvalue()


def emit_bounds_check(context: Any, builder: Any, index: Any, size: Any) -> None:
    if context.enable_boundscheck:
        cgutils.do_boundscheck(context, builder, index, size)
