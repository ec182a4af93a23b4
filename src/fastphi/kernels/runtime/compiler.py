"""Compiler options, the disk cache, and calls between separately compiled routines.

Numba copies a callee's code into every caller and optimises it again. Routines call each other through a table of
addresses instead, so each is compiled once, and only when a model needs it.

A routine's *slot* is its index in that table, and is unrelated to the slots of a tile. Cached machine code and packed
models contain slots, so a slot is a hash of the routine's name: it is the same in every process, whichever modules were
imported and in whatever order.
"""

import functools
import hashlib
import importlib
import os
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import llvmlite.binding
import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from . import internals
from .internals import WORD, compiler_lock

Function = Callable[..., Any]

PACKED_SLOT = 63  # the only slot that users' cached code contains, so no release may change it
# With 100 routines, a new name collides with probability 1/2,600. Only the pages that are written take memory.
_SLOT_COUNT = 1 << 18
_SHARED_DIRECTORIES = Path(__file__).parents[:2]  # kernels/runtime/ and kernels/, whose code any routine can inline
_FUSED_FLAGS = frozenset({"contract"})  # fused multiply-adds only: full fastmath would delete the checks for NaN

# Compiled code finds the table by its symbol, so cached code contains no address of an earlier process.
_TABLE_SYMBOL = "fastphi_routines"
_addresses = np.zeros(_SLOT_COUNT, np.int64)
llvmlite.binding.add_symbol(_TABLE_SYMBOL, _addresses.ctypes.data)
_routines_by_slot: dict[int, Routine] = {}

if hasattr(os, "register_at_fork"):  # a child must not inherit an unfinished compilation
    os.register_at_fork(
        before=compiler_lock.acquire, after_in_parent=compiler_lock.release, after_in_child=compiler_lock.release
    )


def _build_options(flags: frozenset[str], from_python: bool = False, allocates: bool = False) -> dict[str, Any]:
    return {
        "fastmath": set(flags) or False,
        "error_model": "numpy",
        "nogil": True,
        **internals.get_runtime_options(allocates=allocates),
        **internals.get_wrapper_options(from_python=from_python),
    }


def _make_inlining_decorator(flags: frozenset[str]) -> Callable[[Function], Any]:
    return lambda function: numba.njit(forceinline=True, **_build_options(flags))(function)


# Decorators for helpers that are compiled into the routines that call them.
inlined = _make_inlining_decorator(_FUSED_FLAGS)
inlined_sum = _make_inlining_decorator(_FUSED_FLAGS | {"reassoc"})  # may reorder a sum, so that it vectorises
inlined_unfused = _make_inlining_decorator(frozenset())  # rounds every operation, as double-double arithmetic needs


def _hash_sources(prefix: str, paths: Iterable[Path]) -> str:
    sources = b"".join(path.read_bytes() for path in sorted(paths))
    return hashlib.sha256(prefix.encode() + sources).hexdigest()[:16]


@functools.cache
def compute_digest() -> str:
    """Hash what Numba's cache key omits: the files of `_SHARED_DIRECTORIES`, and the compiler's settings."""
    settings = (numba.__version__, numba.config.CPU_NAME, internals.get_cpu_features(), numba.config.BOUNDSCHECK)
    return _hash_sources(repr(settings), [*directory.glob("*.py") for directory in _SHARED_DIRECTORIES])


@functools.cache
def _compute_directory_digest(directory: Path) -> str:
    """Hash the sources that a routine in `directory` can inline: the shared ones, and the files of that directory."""
    if directory in _SHARED_DIRECTORIES:
        return compute_digest()
    return _hash_sources(compute_digest(), directory.glob("*.py"))


def _hash_to_slot(name: str) -> int:
    return int.from_bytes(hashlib.sha256(name.encode()).digest()[:8]) % _SLOT_COUNT


class Routine:
    """A function with one signature, which is compiled or loaded from disk on first use. See `routine`."""

    def __init__(
        self,
        function: Function,
        signature: Any,
        options: dict[str, Any],
        callees: tuple[Routine, ...],
        slot: int | None,
    ) -> None:
        self.function = function
        self.signature = signature
        self.options = options
        # Its direct and indirect callees, each after its own.
        self.dependencies: tuple[Routine, ...] = tuple(
            dict.fromkeys([*(*callee.dependencies, callee) for callee in callees])
        )
        self.name = f"{function.__module__}.{function.__qualname__}"
        self.slot = _hash_to_slot(self.name) if slot is None else slot
        self.dispatcher: Any = None
        self._register(has_explicit_slot=slot is not None)

    def _register(self, has_explicit_slot: bool) -> None:
        if self.slot in _routines_by_slot:
            other_name = _routines_by_slot[self.slot].name
            raise RuntimeError(f"slot {self.slot} of routine {self.name} is taken by {other_name}; rename one of them")
        if self.slot == PACKED_SLOT and not has_explicit_slot:
            raise RuntimeError(f"slot {self.slot} of routine {self.name} is reserved as PACKED_SLOT; rename it")
        _routines_by_slot[self.slot] = self

    def ensure_compiled(self) -> int:
        """Compile or load this routine and its callees, and return its slot."""
        if self.dispatcher is not None:
            return self.slot
        if numba.config.DISABLE_JIT:
            raise RuntimeError("fastphi's kernels must be compiled, but NUMBA_DISABLE_JIT is set; unset it")
        with compiler_lock:
            for required in (*self.dependencies, self):
                if required.dispatcher is not None:
                    continue
                function = required.function
                digest = _compute_directory_digest(Path(function.__code__.co_filename).parent)
                function.__qualname__ = f"{function.__name__}_{digest}"  # Numba names the cache files after it
                dispatcher, address = internals.compile_cached(function, required.signature, required.options)
                _addresses[required.slot] = address
                required.dispatcher = dispatcher  # last, since other threads read it without the lock
        return self.slot

    def __call__(self, *arguments: Any) -> Any:
        if self.dispatcher is None:
            self.ensure_compiled()
        return self.dispatcher(*arguments)

    def __reduce__(self) -> tuple[Function, tuple[str, int]]:
        return _load_routine, (self.function.__module__, self.slot)


def _load_routine(module_name: str, slot: int) -> Routine:
    importlib.import_module(module_name)  # which declares the routine
    return _routines_by_slot[slot]


def routine(
    signature: Any,
    *,
    calls: tuple[Routine, ...] = (),
    from_python: bool = False,
    allocates: bool = False,
    slot: int | None = None,
    **options: Any,
) -> Callable[[Function], Routine]:
    """Declare a module-level function as a routine.

    Parameters
    ----------
    signature
        Its only Numba signature.
    calls
        The routines that it always needs, which are compiled with it.
    from_python
        Whether Python calls it. Otherwise only compiled code can, through `make_caller`.
    allocates
        Whether it creates arrays, and so needs reference counts.
    slot
        A fixed slot, instead of the hash of its name.
    **options
        Further options for `numba.njit`.
    """
    merged_options = _build_options(_FUSED_FLAGS, from_python, allocates) | options
    return lambda function: Routine(function, signature, merged_options, calls, slot)


def _emit_address_lookup(builder: Any, slot: Any) -> Any:
    table = builder.module.globals.get(_TABLE_SYMBOL) or ir.GlobalVariable(builder.module, WORD, _TABLE_SYMBOL)
    return builder.load(builder.gep(table, [slot]))


def make_caller(signature: Any) -> Any:
    """Return an intrinsic `call(slot, (arguments...))` for the routines that have this signature."""

    @intrinsic
    def call(typing_context: Any, slot: Any, argument_types: Any) -> Any:
        def generate(context: Any, builder: Any, _: Any, values: Any) -> Any:
            address = _emit_address_lookup(builder, values[0])
            return internals.emit_call(context, builder, address, signature, argument_types, values[1])

        return signature.return_type(types.int64, argument_types), generate

    return call


@intrinsic
def is_available(typing_context: Any, slot: Any) -> Any:
    """Return whether this process has compiled or loaded the routine in `slot`."""

    def generate(context: Any, builder: Any, _: Any, values: Any) -> Any:
        return builder.icmp_unsigned("!=", _emit_address_lookup(builder, values[0]), WORD(0))

    return types.boolean(types.int64), generate


@intrinsic
def prefer_wide_vectors(typing_context: Any) -> Any:
    """Let the calling function use 512-bit vectors. On Intel's AVX-512 cores LLVM otherwise chooses 256 bits."""

    def generate(context: Any, builder: Any, *_: Any) -> Any:
        internals.add_function_attribute(builder, '"prefer-vector-width"="512"')
        return context.get_dummy_value()

    return types.void(), generate
