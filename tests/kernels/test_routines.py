"""The slots of routines, their pickles, and the disk cache of their machine code."""

import pickle
import shutil
from pathlib import Path

import pytest
from numba import types

import fastphi
from fastphi.kernels import formulas
from fastphi.kernels.runtime import compiler

# A routine that compiles quickly, and inlines one helper from kernels/ and one from its own directory.
PROBE_MODULE = """
from numba import types
from fastphi.kernels.elementary import exp_negative
from fastphi.kernels.runtime.compiler import routine
from .probe_helper import get_constant

@routine(types.float64(types.float64), from_python=True)
def evaluate(x):
    return exp_negative(x) + get_constant()
"""
HELPER_MODULE = """
from fastphi.kernels.runtime.compiler import inlined

@inlined
def get_constant():
    return 1.0
"""


@pytest.fixture
def package_copy(tmp_path):
    """A copy of fastphi that `run_python` imports, with a probe in kernels/ and in families/."""
    source = Path(fastphi.__file__).parent
    destination = shutil.copytree(source, tmp_path / "fastphi", ignore=shutil.ignore_patterns("__pycache__"))
    for package in ("kernels", "families"):
        (destination / package / "probe.py").write_text(PROBE_MODULE, "utf-8")
        (destination / package / "probe_helper.py").write_text(HELPER_MODULE, "utf-8")
    return destination


@pytest.fixture
def declare_routine(monkeypatch):
    monkeypatch.setattr(compiler, "_routines_by_slot", dict(compiler._routines_by_slot))
    return lambda function, **options: compiler.routine(types.void(), **options)(function)


def replace_in_file(path, old, new):
    text = path.read_text("utf-8")
    assert old in text
    path.write_text(text.replace(old, new), "utf-8")


def test_slots_and_pickles_do_not_depend_on_imports(run_python, package_copy):
    first_process = """
        import pickle
        import fastphi.kernels.probe
        from fastphi.families.probe import evaluate
        from fastphi.kernels.formulas import fill_gaussian
        print(fill_gaussian.slot, evaluate.slot, pickle.dumps(evaluate).hex())
    """
    gaussian_slot, probe_slot, probe_pickle = run_python(first_process).split()
    assert int(gaussian_slot) == formulas.fill_gaussian.slot
    second_process = f"""
        import pickle
        evaluate = pickle.loads(bytes.fromhex("{probe_pickle}"))
        print(evaluate.name, evaluate.slot)
    """
    assert run_python(second_process).split() == ["fastphi.families.probe.evaluate", probe_slot]


def test_a_routine_unpickles_to_itself():
    assert pickle.loads(pickle.dumps(formulas.fill_gaussian)) is formulas.fill_gaussian


def test_routines_cannot_share_a_slot(declare_routine, monkeypatch):
    assert 0 <= declare_routine(print).slot < len(compiler._addresses)
    with pytest.raises(RuntimeError, match=r"is taken by builtins\.print"):
        declare_routine(print)
    with pytest.raises(RuntimeError, match=r"slot 63 .* is taken by fastphi\.kernels\.packed\.predict"):
        declare_routine(len, slot=compiler.PACKED_SLOT)
    monkeypatch.setattr(compiler, "_hash_to_slot", lambda name: formulas.fill_gaussian.slot)
    with pytest.raises(RuntimeError, match=r"builtins\.len is taken by .*fill_gaussian"):
        declare_routine(len)


def test_the_packed_slot_is_reserved_before_its_routine_is_declared(declare_routine, monkeypatch):
    del compiler._routines_by_slot[compiler.PACKED_SLOT]
    monkeypatch.setattr(compiler, "_hash_to_slot", lambda name: compiler.PACKED_SLOT)
    with pytest.raises(RuntimeError, match="reserved"):
        declare_routine(len)


def test_an_edit_invalidates_the_routines_that_can_inline_it(run_python, package_copy):
    code = """
        from numba.core.event import install_recorder
        import fastphi.families.probe, fastphi.kernels.probe
        for package in (fastphi.kernels, fastphi.families):
            with install_recorder("numba:compile") as recorder:
                print(package.probe.evaluate(-1000.0), "compiled" if recorder.buffer else "cached")
    """
    assert run_python(code).splitlines() == ["1.0 compiled", "1.0 compiled"]
    replace_in_file(package_copy / "families" / "probe_helper.py", "return 1.0", "return 2.25")
    assert run_python(code).splitlines() == ["1.0 cached", "2.25 compiled"]
    replace_in_file(package_copy / "kernels" / "elementary.py", "return 0.0 if x <", "return 7.25 if x <")
    assert run_python(code).splitlines() == ["8.25 compiled", "9.5 compiled"]


def test_no_writable_cache(run_python, package_copy, tmp_path):
    # A file at the path of each cache directory stops even the superuser.
    for directory in list(package_copy.glob("**/")):
        (directory / "__pycache__").touch()
    (tmp_path / "blocked").touch()
    environment = dict.fromkeys(("HOME", "XDG_CACHE_HOME", "NUMBA_CACHE_DIR"), str(tmp_path / "blocked" / "cache"))
    code = "import fastphi as fp; print(fp.design_matrix(fp.Linear(), [3]))"
    assert run_python(code, **environment) == "[[1. 3.]]\n"
    assert not list(tmp_path.rglob("*.nbi"))


def test_a_full_disk_or_damaged_cache_causes_recompilation(run_python, package_copy, tmp_path):
    code = "from fastphi.kernels.probe import evaluate; print(evaluate(-1000.0))"
    cache_directory = tmp_path / "cache"
    environment = {"NUMBA_CACHE_DIR": str(cache_directory), "PYTHONDONTWRITEBYTECODE": "1"}
    limit_file_size = (
        "import resource, signal\n"
        "signal.signal(signal.SIGXFSZ, signal.SIG_IGN)\n"
        "resource.setrlimit(resource.RLIMIT_FSIZE, (9, 9))\n"
    )
    assert run_python(limit_file_size + code, **environment) == "1.0\n"
    assert run_python(code, **environment) == "1.0\n"
    index_files = list(cache_directory.rglob("*.nbi"))
    assert index_files
    for index_file in index_files:
        index_file.write_bytes(b"")
    assert run_python(code, **environment) == "1.0\n"
    assert all(index_file.stat().st_size for index_file in index_files)


def test_disabled_jit_is_named_in_the_error(run_python):
    code = """
        import pytest, fastphi as fp
        with pytest.raises(RuntimeError, match="NUMBA_DISABLE_JIT"):
            fp.fit(fp.Linear(), [0, 1, 2], [0, 1, 3])
    """
    run_python(code, NUMBA_DISABLE_JIT="1")
