"""Saved models."""

import io
import json
import os
import pickle
import stat
import tracemalloc
import zipfile
from pathlib import Path

import joblib
import numpy as np
import pytest
from cases import CASES, assert_close, generate_data

import fastphi as fp

SAVED_MODELS = Path(__file__).parents[1] / "models"
AIC_INDEX = 6  # in `compute_results`
X, Y = generate_data(400)


def compute_results(model, X):
    return [
        model.coef,
        model.stderr,
        model.predict(X),
        *model.interval(X),
        model.derivative(X),
        model.aic,
        model.history,
    ]


@pytest.mark.parametrize("case", [case for case in CASES if case != "custom"])
@pytest.mark.parametrize(
    "options", [{}, {"penalty": "auto"}, {"family": "gamma", "penalty": 1.0, "offset": 0.5}], ids=str
)
def test_round_trip(case, options, tmp_path):
    y = Y
    if "family" in options:
        y = np.exp(Y)
    elif options:
        y = np.column_stack([Y, Y**2])
    model = fp.fit(CASES[case], X, y, **options)
    model.save(tmp_path / "model")
    assert [path.name for path in tmp_path.iterdir()] == ["model"]
    for copy in (fp.load(tmp_path / "model"), pickle.loads(pickle.dumps(model))):
        assert copy.basis == model.basis and copy.summary() == model.summary()
        for actual, expected in zip(compute_results(copy, X), compute_results(model, X), strict=True):
            np.testing.assert_array_equal(actual, expected)
        if "family" not in options:
            assert_close(copy.update(X[:50], y[:50]).coef, model.update(X[:50], y[:50]).coef, 1e-9)


@pytest.mark.parametrize(
    "path", sorted(SAVED_MODELS.glob("v*/*.fastphi")), ids=lambda path: f"{path.parent.name}-{path.stem}"
)
def test_files_of_released_versions_open(path):
    model = fp.load(path)
    expected = json.loads((path.parent / "expected.json").read_text())
    X = expected["X"] if isinstance(expected["X"], dict) else np.array(expected["X"])
    version = path.parent.name
    if version == "v1" and model.family.name == "gamma":  # that AIC was not at the most likely shape
        assert model.aic - 2 < expected[path.stem][AIC_INDEX]
        expected[path.stem][AIC_INDEX] = model.aic
    elif version < "v3" and model._inference.family.uses_pearson_dispersion:  # those AICs left out the dispersion
        expected[path.stem][AIC_INDEX] += 2 * np.size(model.dispersion)
    for actual, recorded in zip(compute_results(model, X), expected[path.stem], strict=True):
        np.testing.assert_allclose(actual, recorded, rtol=1e-9, atol=1e-11)
    phi = fp.reference.design_matrix(model.basis, X, intercept=model.intercept)
    assert_close(model.linear_predictor(X, 0), phi @ model.coef, 1e-9)
    if model.family.name == "normal" and model.penalty != "auto":
        assert_close(model.update(X, model.predict(X)).predict(X), model.predict(X), 1e-8)


def test_the_file_does_not_grow_with_the_rows(tmp_path):
    for row_count in (400, 40_000):
        fp.fit(CASES["bspline"], *generate_data(row_count)).save(tmp_path / str(row_count))
    assert (tmp_path / "40000").stat().st_size < (tmp_path / "400").stat().st_size + 100


def test_saving_ignores_the_reproducible_build_date(tmp_path, monkeypatch):
    monkeypatch.setenv("SOURCE_DATE_EPOCH", "0")  # before 1980, which a ZIP archive cannot hold
    model = fp.fit(CASES["linear"], X, Y)
    model.save(tmp_path / "model")
    np.testing.assert_array_equal(fp.load(tmp_path / "model").coef, model.coef)


def test_a_failed_save_keeps_the_old_file(tmp_path, monkeypatch):
    (tmp_path / "model").write_text("old")
    custom = fp.fit(CASES["custom"], X, Y)
    with pytest.raises(ValueError, match=r"Custom.*pickle"):
        custom.save(tmp_path / "model")
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(custom)).predict(X), custom.predict(X))
    monkeypatch.setattr(np, "save", lambda *_, **__: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        fp.fit(CASES["linear"], X, Y).save(tmp_path / "model")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


@pytest.fixture
def path(tmp_path):
    fp.fit(CASES["mixed"], X, Y).save(tmp_path / "model")
    return tmp_path / "model"


def test_truncated_damaged_and_foreign_files(path):
    original = path.read_bytes()
    foreign = io.BytesIO()
    np.savez(foreign, a=X)
    middle = len(original) // 2
    for content in (
        b"",
        original[:middle],
        original[:-1],
        original[:middle] + b"12345678" + original[middle + 8 :],
        foreign.getvalue(),
        pickle.dumps(X),
    ):
        path.write_bytes(content)
        with pytest.raises(ValueError, match="not a fastphi model, or is truncated or damaged"):
            fp.load(path)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda keys: keys.update(version=6), "version 6, newer"),
        (lambda keys: keys.update(format="other"), "format"),
        (lambda keys: keys.update(intercept=False), "shape"),
        (lambda keys: keys.pop("rows"), "missing required field `rows`"),
        (lambda keys: keys.update(columns=[0]), "columns"),
        (lambda keys: keys.update(rows=True), r"Expected `int`, got `bool` - at `\$.rows`"),
        (lambda keys: keys.update(weight=0), r"\$.weight"),
        (lambda keys: keys.update(penalty="strong"), r"\$.penalty"),
        (lambda keys: keys.update(family="normal2"), "family"),
        (lambda keys: keys.update(ranges=[]), "`ranges` must hold an interval"),
        (lambda keys: keys.update(carriers=[[0, 2]]), "`carriers`"),
        (lambda keys: keys.update(least_losses=[]), "`least_losses`"),
        (lambda keys: keys["outputs"][0]["uncertainty"].update(is_conditional=True), "`is_conditional`"),
        (lambda keys: keys.update(means="absent"), "absent.npy"),
        (lambda keys: keys["outputs"][0].update(loss=float("nan")), r"\$.outputs\[0\].loss"),
        (lambda keys: keys["outputs"][0].update(loss=float("inf")), r"\$.outputs\[0\].loss"),
        (lambda keys: keys["outputs"][0].update(too_small=[]), "`too_small`"),
        (lambda keys: keys["outputs"][0].update(quadratic=None), "`quadratic`"),
        (lambda keys: keys.update(outputs=[]), "outputs"),
        (lambda keys: keys["basis"]["parts"][2]["arguments"].update(size=9), "knots"),
        (lambda keys: keys["basis"]["parts"][2]["arguments"].update(knots="uniform"), "learn"),
        (lambda keys: keys["basis"]["parts"][0].update(kind="Custom"), "kind"),
        (lambda keys: keys["outputs"][0].update(weights=keys["outputs"][0]["uncertainty"]["root"]), "shape"),
    ],
)
def test_inconsistent_and_newer_files(path, change, message):
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    description = json.loads(members["model.json"])
    change(description)
    with zipfile.ZipFile(path, "w") as archive:
        for name, content in (members | {"model.json": json.dumps(description)}).items():
            archive.writestr(name, content)
    with pytest.raises(ValueError, match=message):
        fp.load(path)


def test_a_private_file_stays_private_throughout(path, monkeypatch):
    path.chmod(0o600)
    modes = set()
    save = np.save

    def record_modes(*arguments, **options):
        modes.update(stat.S_IMODE(file.stat().st_mode) for file in path.parent.iterdir())
        save(*arguments, **options)

    monkeypatch.setattr(np, "save", record_modes)
    fp.load(path).save(path)
    assert modes == {stat.S_IMODE(path.stat().st_mode)} == {0o600}


def test_only_a_regular_file_is_replaced(path):
    pipe = path.with_name("pipe")
    os.mkfifo(pipe)
    with pytest.raises(ValueError, match="not a regular file"):
        fp.load(path).save(pipe)
    assert pipe.is_fifo()


@pytest.mark.parametrize("content", [b"\x93NUMPY\x01\x00\x08\x00{'a': (\n", bytes(10**8)], ids=["header", "bomb"])
def test_bad_members_are_refused_before_they_inflate(path, content):
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()} | {"array0.npy": content}
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, member in members.items():
            archive.writestr(name, member)
    tracemalloc.start()
    with pytest.raises(ValueError, match="damaged"):
        fp.load(path)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 10**7


@pytest.mark.parametrize("case", ["mixed", "gaussian"])
def test_a_model_in_read_only_memory(case, tmp_path):
    model = fp.fit(CASES[case], X, Y, penalty="auto")
    large_X, large_y = generate_data(100_000)
    joblib.dump(model, tmp_path / "model")
    copy = joblib.load(tmp_path / "model", mmap_mode="r")
    for inputs in (X[:1], large_X):
        for actual, expected in zip(compute_results(copy, inputs), compute_results(model, inputs), strict=True):
            np.testing.assert_array_equal(actual, expected)
    np.testing.assert_array_equal(copy.pack(), model.pack())
    np.testing.assert_array_equal(copy.update(large_X, large_y).coef, model.update(large_X, large_y).coef)


def write_changed_output(name, change, path):
    """Copy a saved model of version 5 to `path`, applying `change` to the record of its first output."""
    with zipfile.ZipFile(SAVED_MODELS / "v5" / f"{name}.fastphi") as original, zipfile.ZipFile(path, "w") as damaged:
        description = json.loads(original.read("model.json"))
        change(description["outputs"][0])
        for member in original.namelist():
            damaged.writestr(member, json.dumps(description) if member == "model.json" else original.read(member))


def test_a_random_term_without_a_strength_is_refused(tmp_path):
    write_changed_output("crossed_random", lambda output: output["strengths"][3].clear(), tmp_path / "damaged")
    with pytest.raises(ValueError, match=r"damaged: .*`strengths\[3\]` is empty"):
        fp.load(tmp_path / "damaged")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda output: output["uncertainty"].update(local_columns=10**7), "equal column counts"),
        (lambda output: output["family_arguments"].update(thresholds=None), "`thresholds`"),
        (lambda output: output["scores"][0].append(1.0), "`scores`"),
    ],
)
def test_an_inconsistent_ordinal_output_is_refused(change, message, tmp_path):
    write_changed_output("crossed_ordinal", change, tmp_path / "damaged")
    with pytest.raises(ValueError, match=f"damaged: .*{message}"):
        fp.load(tmp_path / "damaged")
