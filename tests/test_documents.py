"""The examples, and the code in the README and docs/."""

import inspect
import re
import runpy
from pathlib import Path

import pytest

import fastphi as fp

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
CODE = {page.name: re.findall(r"^```python\n(.*?)^```", page.read_text("utf-8"), re.M | re.S) for page in PAGES}


@pytest.fixture
def run_example(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return lambda name: runpy.run_path(str(ROOT / "examples" / f"{name}.py"), run_name="__main__")


def test_tutorial(run_example):
    assert run_example("tutorial")["exact"].converged


def test_flights(run_example, capsys, tmp_path):
    run_example("flights")
    printed = capsys.readouterr().out
    for measure in ("RMSE", "log loss"):
        constant, exact, descended, automatic = map(float, re.findall(rf"{measure} ([\d.]+)", printed))
        assert automatic < exact < constant / 2 and descended == pytest.approx(exact, rel=1e-3)
    assert (tmp_path / "flights.png").stat().st_size > 10_000


def test_forecast(run_example):
    results = run_example("forecast")
    assert results["error"] < results["naive"] and results["covered"] > 0.85


def test_measles(run_example):
    covered = run_example("measles")["covered"]
    assert covered["poisson"] < 0.5 and 0.93 < covered["negative_binomial"] < 0.97


def test_lectures(run_example, tmp_path):
    without_levels, with_lecturers, with_both = run_example("lectures")["errors"]
    assert with_both < with_lecturers < without_levels and with_both < 1.2
    assert (tmp_path / "lectures.png").stat().st_size > 10_000


def test_lorenz(run_example):
    equations = run_example("lorenz")["equations"]
    assert equations["x"] == pytest.approx({"x": -10, "y": 10}, rel=0.02)
    assert equations["y"] == pytest.approx({"x": 28, "y": -1, "x z": -1}, rel=0.02)
    assert equations["z"] == pytest.approx({"z": -8 / 3, "x y": 1}, rel=0.02)


def test_surrogate(run_example):
    results = run_example("surrogate")
    assert results["error"] < 1e-3 and results["slope_error"] < 1e-2
    assert results["sobol"] == pytest.approx([0.3139, 0.4424, 0], abs=0.01)  # Ishigami and Homma's function has these


@pytest.mark.parametrize("page", [name for name, blocks in CODE.items() if blocks])
def test_the_code_on_each_page_runs(run_python, page):
    run_python("import warnings; warnings.filterwarnings('error', module='fastphi|__main__')\n" + "\n".join(CODE[page]))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    for target in re.findall(r"\]\(([^):#]+)[#)]", page.read_text("utf-8")):
        assert (page.parent / target).exists()


def test_the_reference_names_everything_public():
    """A name counts only as a whole identifier inside a code span."""
    page = (ROOT / "docs" / "api.md").read_text("utf-8")
    code_spans = [code for _, code in re.findall(r"(`+)(.+?)\1", page, re.S)]
    documented_names = set(re.findall(r"\w+", " ".join(code_spans)))
    public_names = {name for name in [*fp.__all__, *dir(fp.Model)] if not name.startswith("_")}
    assert public_names - documented_names == set()


@pytest.mark.parametrize("name", fp.__all__)
def test_help_has_an_example(name):
    """pytest runs each as a doctest."""
    assert inspect.ismodule(getattr(fp, name)) or ">>> " in getattr(fp, name).__doc__
