"""Child processes, semaphores, CPU quotas and per-thread BLAS limits. Each test runs in a new process."""

import ctypes.util
import sys

import pytest

LARGE_FIT = """
import numpy as np, fastphi as fp
x = np.linspace(0, 1, 300_000)
fp.fit(fp.Gaussian(16), x, x, progress=True)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("start_method", [None, "forkserver"])
def test_a_fit_leaves_no_process_or_semaphore(run_python, start_method):
    code = f"""
import multiprocessing, pathlib, psutil
multiprocessing.set_start_method({start_method!r}, force=True)
{LARGE_FIT}
assert fp.kernels.runtime.internals.is_pool_started()
assert not psutil.Process().children()
assert "/dev/shm/sem." not in pathlib.Path("/proc/self/maps").read_text()
assert multiprocessing.get_start_method(allow_none=True) == {start_method!r}
"""
    run_python(code)


def test_the_cpu_quota_limits_the_thread_count(run_python, monkeypatch):
    monkeypatch.delenv("NUMBA_NUM_THREADS", raising=False)
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    code = """
        import os, unittest.mock, numba
        from fastphi.kernels.runtime.thread_limiter import get_max_thread_count
        numba.get_num_threads = lambda: 64
        with unittest.mock.patch("joblib.cpu_count", return_value=2):
            assert get_max_thread_count() == 2
            os.environ["OMP_NUM_THREADS"] = "8"
            assert get_max_thread_count() == 8
            os.environ["NUMBA_NUM_THREADS"] = "64"
            assert get_max_thread_count() == 64
    """
    run_python(code)


@pytest.mark.skipif(not ctypes.util.find_library("gomp"), reason="no GNU OpenMP")
def test_a_per_thread_blas_limit_applies_in_every_thread(run_python):
    """For OpenBLAS on OpenMP, threadpoolctl sets OpenMP's limit, so libgomp substitutes for that build."""
    code = """
        import ctypes, ctypes.util
        from concurrent.futures import ThreadPoolExecutor
        from threadpoolctl import ThreadpoolController
        from fastphi.kernels.runtime import blas, launch
        gomp = ctypes.CDLL(ctypes.util.find_library("gomp"), ctypes.RTLD_GLOBAL)
        controller = ThreadpoolController().select(user_api="openmp")
        blas._get_controller = lambda: controller
        def get_limit(_=None):
            return gomp.omp_get_max_threads()
        def get_limits_inside_and_after():
            with blas.limit_blas_threads():
                inside = get_limit()
            return inside, get_limit()
        with blas.limit_blas_threads():
            with ThreadPoolExecutor(1) as pool:
                assert pool.submit(get_limits_inside_and_after).result() == (1, 3)
            with launch.map_in_threads(get_limit, iter(range(6))) as limits:
                assert set(limits) == {1}
        assert get_limit() == 3
    """
    run_python(code, OMP_NUM_THREADS="3", NUMBA_NUM_THREADS="2")
