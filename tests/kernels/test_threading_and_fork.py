"""fastphi inside a host process that has its own threads, forks and limits. Most tests run in a new process."""

import ctypes.util
import os
import subprocess
import sys
import threading
from contextvars import ContextVar

import pytest

from fastphi.kernels.runtime import launch, thread_limiter

DEFINE_FIT = """
import hashlib, numpy as np, fastphi as fp
rng = np.random.default_rng(0)
x = rng.random(150_000)
y = rng.logistic(size=x.size) < np.sin(6 * x)
def fit_and_hash(_=None):
    model = fp.fit(fp.Gaussian(16), x, y, family="bernoulli")
    return hashlib.sha256(model.predict(x).tobytes()).hexdigest()
"""
FIT_ONCE = DEFINE_FIT + "print(fit_and_hash())"
DEFINE_BLAS_LIMITS = """
import threadpoolctl
def get_blas_limits():
    return [pool["num_threads"] for pool in threadpoolctl.threadpool_info() if pool["user_api"] == "blas"]
"""
LOAD_OPENMP = """
import ctypes, ctypes.util, os, signal
gomp = ctypes.CDLL(ctypes.util.find_library("gomp"), ctypes.RTLD_GLOBAL)
"""
needs_openmp = pytest.mark.skipif(not ctypes.util.find_library("gomp"), reason="no GNU OpenMP")
needs_fork = pytest.mark.skipif(not hasattr(os, "fork"), reason="no fork")


@pytest.fixture(scope="module")
def expected_hash():
    return subprocess.run([sys.executable, "-c", FIT_ONCE], capture_output=True, text=True, check=True).stdout


@pytest.fixture
def two_threads(monkeypatch):
    monkeypatch.setattr(thread_limiter, "get_max_thread_count", lambda: 2)


def test_import_has_no_side_effects(run_python):
    run_python("""
        import multiprocessing, os, sys, threading, warnings
        import numba, numpy, scipy.linalg, scipy.special
        from numba.core.event import install_recorder
        def get_settings():
            library_settings = list(warnings.filters), numpy.geterr(), dict(vars(numba.config))
            return dict(os.environ), library_settings, threading.active_count()
        initial_settings = get_settings()
        with install_recorder("numba:compile") as recorder:
            import fastphi
        assert not recorder.buffer
        assert get_settings() == initial_settings
        assert not {"sklearn", "pandas", "matplotlib", "dask"} & set(sys.modules)
        assert not numba.np.ufunc.parallel._is_initialized
        assert multiprocessing.get_start_method(allow_none=True) is None
    """)


@pytest.mark.parametrize("layer", ["workqueue", "omp", "tbb"])
def test_concurrent_fits_in_eight_threads(run_python, expected_hash, layer):
    probe = subprocess.run(
        [sys.executable, "-c", "import numba; numba.get_num_threads()"],
        env=os.environ | {"NUMBA_THREADING_LAYER": layer},
        capture_output=True,
    )
    if probe.returncode:
        pytest.skip(f"{layer} is not installed")
    code = """
from concurrent.futures import ThreadPoolExecutor
initial_limits = get_blas_limits()
with ThreadPoolExecutor(8) as pool:
    print(*set(pool.map(fit_and_hash, range(24))) | {fit_and_hash()})
assert get_blas_limits() == initial_limits
"""
    assert run_python(DEFINE_FIT + DEFINE_BLAS_LIMITS + code, NUMBA_THREADING_LAYER=layer) == expected_hash


@needs_fork
def test_fits_before_during_and_after_a_fork(run_python, expected_hash):
    code = """
import multiprocessing
first_hash = fit_and_hash()
multiprocessing.set_start_method("fork")
with multiprocessing.Pool(2) as pool:
    print(*{first_hash, *pool.map_async(fit_and_hash, range(4)).get(120), fit_and_hash()})
"""
    assert run_python(DEFINE_FIT + code) == expected_hash


def test_fits_in_joblib_workers(run_python, expected_hash):
    code = """
from joblib import Parallel, delayed
print(*set(Parallel(2)(delayed(fit_and_hash)() for _ in range(4))))
"""
    assert run_python(DEFINE_FIT + code) == expected_hash


def test_processes_share_a_cold_cache_and_then_compile_nothing(run_python, tmp_path):
    code = """
import numpy as np, fastphi as fp
from numba.core.event import install_recorder
with install_recorder("numba:compile") as recorder:
    print(fp.design_matrix(fp.Gaussian([0, 0.5, 1]), np.linspace(0, 1, 100)).sum(), bool(recorder.buffer))
"""
    environment = {"NUMBA_CACHE_DIR": str(tmp_path / "cache")}
    command = [sys.executable, "-c", code]
    processes = [
        subprocess.Popen(command, env=os.environ | environment, stdout=subprocess.PIPE, text=True) for _ in range(2)
    ]
    outputs = [process.communicate(timeout=600)[0].split() for process in processes]
    total, has_compiled = run_python(code, **environment).split()
    assert [output[0] for output in outputs] == [total] * 2
    assert "True" in [output[1] for output in outputs]
    assert has_compiled == "False"


def test_a_second_process_and_other_sizes_or_dtypes_compile_nothing(run_python, expected_hash):
    code = """
from numba.core.event import install_recorder
from fastphi.kernels.runtime.compiler import _routines_by_slot
def list_loaded_routines():
    return [routine.name for routine in _routines_by_slot.values() if routine.dispatcher]
with install_recorder("numba:compile") as recorder:
    print(fit_and_hash())
    loaded_routines = list_loaded_routines()
    fp.fit(fp.Gaussian(5) + fp.Gaussian(40, 0.02), np.float32([x, x[::-1]]).T, y, family="bernoulli", penalty=1.0)
assert not recorder.buffer
assert list_loaded_routines() == loaded_routines
"""
    assert run_python(DEFINE_FIT + code) == expected_hash


@pytest.mark.parametrize(
    ("statement", "environment"),
    [("", {"NUMBA_NUM_THREADS": "1"}), ("", {"OMP_NUM_THREADS": "1"}), ("numba.set_num_threads(1)", {})],
)
def test_thread_limits_are_honoured(run_python, expected_hash, statement, environment, monkeypatch):
    monkeypatch.delenv("NUMBA_NUM_THREADS", raising=False)
    code = f"""
import numba
{statement}
del fp.kernels.runtime.launch._run_in_threads  # so that any use of threads raises
print(fit_and_hash())
"""
    assert run_python(DEFINE_FIT + code, **environment) == expected_hash


def test_a_stall_limits_later_short_calls_to_one_thread(two_threads, monkeypatch):
    limiter = thread_limiter.ThreadLimiter(launch._run_parallel_loop, launch.single_threaded)
    clock_readings = iter([0, 10**7])
    monkeypatch.setattr(thread_limiter, "_CONTENTION_BACKOFF_NANOSECONDS", 10**12)
    monkeypatch.setattr(thread_limiter.time, "perf_counter_ns", lambda: next(clock_readings, 0))
    thread_counts = []
    for nanoseconds in (1e5, 1e5, 1e9):
        with limiter.reserve_threads(8, nanoseconds) as thread_count:
            thread_counts.append(thread_count)
    assert thread_counts == [2, 1, 2]


def test_map_in_threads_keeps_order_and_context_and_bounds_its_read_ahead(two_threads):
    variable = ContextVar("variable")
    variable.set("from the caller")
    consumed_items = []

    def iter_items():
        for item in range(20):
            consumed_items.append(item)
            yield item

    with launch.map_in_threads(lambda item: (item, variable.get(), threading.get_ident()), iter_items()) as results:
        for expected_item, (item, value, thread_id) in zip(range(20), results, strict=True):
            assert (item, value) == (expected_item, "from the caller")
            assert thread_id != threading.get_ident()
            assert len(consumed_items) <= item + 3


def test_map_in_threads_releases_its_threads_after_an_interrupt(two_threads):
    initial_thread_count = threading.active_count()
    started_items = []
    with pytest.raises(KeyboardInterrupt), launch.map_in_threads(started_items.append, iter(range(1000))) as results:
        next(results)
        raise KeyboardInterrupt
    assert len(started_items) <= 3
    assert threading.active_count() <= initial_thread_count
    assert not launch._thread_limiter.lock.locked()


def test_overlapping_fits_restore_the_blas_limits(run_python):
    code = """
import threading, numpy as np, fastphi as fp
x = np.linspace(0, 1, 9000)
initial_limits = get_blas_limits()
second_started, first_finished, limits_checked = threading.Event(), threading.Event(), threading.Event()
def fit(callback):
    fp.fit(fp.Gaussian(20), x, x, callback=callback)
def run_second_fit():
    fit(lambda _: (second_started.set(), first_finished.wait()))
thread = threading.Thread(target=run_second_fit)
fit(lambda _: (thread.start(), second_started.wait()))
first_finished.set()
thread.join()
assert get_blas_limits() == initial_limits

def check_host_limits():
    with threadpoolctl.threadpool_limits(1):
        assert set(get_blas_limits()) == {1}
    assert get_blas_limits() == initial_limits
    limits_checked.set()
thread = threading.Thread(target=check_host_limits)
thread.start()
thread.join()
assert limits_checked.is_set()
"""
    run_python(DEFINE_BLAS_LIMITS + code)


@needs_openmp
@pytest.mark.parametrize("parent_import", ["import fastphi", ""], ids=["imported_before", "imported_after"])
def test_fork_after_another_library_has_used_openmp(run_python, expected_hash, parent_import):
    code = f"""
{parent_import}
gomp.GOMP_parallel(ctypes.CFUNCTYPE(None, ctypes.c_void_p)(lambda _: None), None, 2, 0)
if not os.fork():
    signal.alarm(200)
    exec({FIT_ONCE!r})
    os.sys.stdout.flush()
    os._exit(0)
assert os.wait()[1] == 0
"""
    assert run_python(LOAD_OPENMP + code) == expected_hash


@needs_openmp
def test_host_openmp_limit_is_preserved(run_python):
    check_limit = "fit_and_hash()\nassert gomp.omp_get_max_threads() == 1"
    run_python(LOAD_OPENMP + "gomp.omp_set_num_threads(1)" + DEFINE_FIT + check_limit)


@needs_fork
def test_fork_while_another_thread_is_inside_a_fit(run_python):
    code = """
import os, signal, threading, numpy as np, fastphi as fp
x = np.linspace(0, 1, 9000)
initial_limits = get_blas_limits()
read_started, fork_finished = threading.Event(), threading.Event()
class BlockingArray:  # read during a pass, while BLAS is limited
    shape = x.shape
    def __array__(self, *_, **__):
        read_started.set()
        fork_finished.wait()
        return x
thread = threading.Thread(target=fp.fit, args=(fp.Gaussian(x[::400], 0.1), lambda: [(x, x), (x, BlockingArray())]))
thread.start()
read_started.wait()
if not os.fork():
    signal.alarm(200)
    fp.fit(fp.Gaussian(20), x, x)
    os._exit(get_blas_limits() != initial_limits)
fork_finished.set()
thread.join()
assert os.wait()[1] == 0
"""
    run_python(DEFINE_BLAS_LIMITS + code)


def test_progress_bar_leaves_no_thread_or_start_method(run_python):
    run_python("""
        import multiprocessing, threading, fastphi as fp
        fp.fit(fp.Linear(), [0, 1, 2], [0, 1, 3], progress=True)
        assert threading.active_count() == 1
        assert multiprocessing.get_start_method(allow_none=True) is None
    """)
