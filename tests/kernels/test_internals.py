"""Each private part of Numba, llvmlite and NumPy that `internals` uses. A failure here means that a library changed."""

import ast
from pathlib import Path

import numba
import numpy as np
import pytest

import fastphi
from fastphi.kernels import links
from fastphi.kernels.runtime import internals, records, simd


def test_no_other_file_imports_private_parts():
    private_prefixes = ("numba.core", "numba.np", "numba.cpython", "numpy._")
    for path in Path(fastphi.__file__).parent.rglob("*.py"):
        imports = [node for node in ast.walk(ast.parse(path.read_text("utf-8"))) if isinstance(node, ast.ImportFrom)]
        assert path.name == "internals.py" or not any(
            (node.module or "").startswith(private_prefixes) for node in imports
        ), path


def test_the_address_of_an_array(tmp_path):
    memory_map = np.memmap(tmp_path / "rows", float, "w+", shape=(9, 4))
    for array in (np.arange(9.0)[3::2], memory_map[2:, 1], np.broadcast_to(1.0, 5), np.ma.array([1, 2])[::-1]):
        assert internals.get_address(array) == array.ctypes.data


def test_options_switch_off_reference_counts_and_wrappers():
    with pytest.raises(Exception, match="NRT"):
        numba.njit(**internals.get_runtime_options(allocates=False))(lambda: np.zeros(3))()
    unwrapped = numba.njit("f8(f8)", **internals.get_wrapper_options(from_python=False))(lambda x: x)
    (code,) = unwrapped.inspect_llvm().values()
    assert "cpython" not in code and "cfunc" not in code


def test_cpu_features_are_listed():
    assert all(feature[0] in "+-" for feature in internals.get_cpu_features().split(",") if feature)


def test_pool_flag_and_compiler_lock(run_python):
    run_python("""
        import numba
        from fastphi.kernels.runtime import internals
        assert not internals.is_pool_started()
        numba.get_num_threads()
        assert internals.is_pool_started()
        @numba.extending.intrinsic
        def probe(typing):
            assert internals.compiler_lock.is_locked()
            return numba.void(), lambda context, *_: context.get_dummy_value()
        numba.njit(lambda: probe())()
    """)


def test_compiled_code_is_cached_and_called_by_its_address():
    assert isinstance(links.invert_log_link.ensure_compiled(), int)
    assert type(links.invert_log_link.dispatcher._cache).__name__ == "_FaultTolerantCache"
    call = links.call_inverse_link
    assert numba.njit(lambda slot: call(slot, (1,)))(links.invert_log_link.slot) == pytest.approx(np.e)


def test_arrays_are_made_and_read_with_bounds_checks():
    values = np.arange(12.0)
    view = records.view
    add = simd.add_scaled_4
    assert numba.njit(lambda address: view(address, 3, np.float64).sum())(values[4:].ctypes.data) == 15
    add_with_bounds_check = numba.njit(boundscheck=True)(lambda values, offset: add((values, offset, 2.0, values, 4)))
    add_with_bounds_check(values, 0)
    assert values[:4].tolist() == [8, 11, 14, 17]
    with pytest.raises(IndexError):
        add_with_bounds_check(values, 9)


def test_the_kernels_request_wide_vectors(run_python, tmp_path):
    code = """
        from fastphi.kernels.formulas import fill_gaussian
        fill_gaussian.ensure_compiled()
        (code,) = fill_gaussian.dispatcher.inspect_llvm().values()
        assert '"prefer-vector-width"="512"' in code and " x double>" in code
    """
    run_python(code, NUMBA_CACHE_DIR=str(tmp_path))
