"""A model's repr, summary and plots."""

import matplotlib.dates
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from cases import CASES, assert_close, generate_data
from matplotlib.collections import PolyCollection, QuadMesh

import fastphi as fp


@pytest.fixture(autouse=True)
def close_figures():
    yield
    plt.close("all")


def test_repr_and_summary():
    model = fp.fit(fp.Linear(), {"x": [99, 100, 101, 102], "y": [0, 1, 1, 2]}, "y")
    assert repr(model) == "Model(Linear(on='x'), family='normal', penalty=0.0, rows=4, coefficients=2, converged=True)"
    rows = [line.split() for line in model.summary().splitlines()]
    assert ["edf", "2.00"] in rows and ["x", "0.6", "0.1414"] in rows and ["dispersion", "0.1"] in rows


def test_a_summary_says_why_it_has_no_errors():
    assert "no residual degrees of freedom" in fp.fit(fp.Linear(), [0, 1], [0, 1]).summary()


@pytest.mark.parametrize("case", CASES)
def test_every_basis_has_labelled_panels(case):
    figure = fp.fit(CASES[case], *generate_data(500), penalty="auto").plot()
    figure.canvas.draw()
    panels = [ax for ax in figure.axes if ax.get_title()]
    assert panels and all(ax.get_xlabel() and ax.get_ylabel() and ax.has_data() for ax in panels)


def test_a_curve_is_the_term_less_its_mean_and_has_a_band():
    X, y = generate_data(500)
    model = fp.fit(fp.BSpline(8), X[:, 0], y)
    (ax,) = model.plot().axes
    x, effect = ax.lines[0].get_data()
    assert_close(effect, model.predict(x) - y.mean(), 1e-10)
    (band,) = ax.collections
    assert isinstance(band, PolyCollection) and band.get_paths()[0].vertices[:, 1].max() > effect.max()


def test_a_product_is_a_surface():
    assert isinstance(
        fp.fit(CASES["surface"], *generate_data(500), penalty="auto").plot().axes[0].collections[0], QuadMesh
    )


def test_dates_are_dates():
    days = pd.DataFrame({"day": pd.date_range("2020-01-01", periods=400, tz="UTC"), "y": np.sin(np.arange(400) / 40)})
    (ax,) = fp.fit(fp.BSpline(8), days, "y").plot().axes
    assert [matplotlib.dates.num2date(end).year for end in ax.get_xlim()] == [2019, 2021]
    assert isinstance(ax.xaxis.get_major_formatter(), matplotlib.dates.ConciseDateFormatter)


def test_users_text_is_escaped():
    price = r"$ per $\nosuchcommand$"
    levels = ["_first", "$5 to $^", "a\x1b[2J\nb"]
    rng = np.random.default_rng(0)
    table = {price: rng.random(90), "$kind$": levels * 30, "y": rng.random(90)}
    model = fp.fit(
        fp.BSpline(4, on=price) * fp.Categorical(on="$kind$") + fp.Categorical(on="$kind$"), table, "y", penalty=1.0
    )
    assert "\x1b" not in model.summary()
    figure = model.plot()
    with pytest.warns(UserWarning, match="Glyph"):  # as mathematics, these would raise
        figure.canvas.draw()
    assert "_first" in [text.get_text() for text in figure.axes[0].get_legend().get_texts()]


def test_a_model_of_one_column_is_drawn_over_its_rows():
    X, y = generate_data(500, "poisson")
    model = fp.fit(fp.BSpline(8), X[:, 0], y, family="poisson")
    (ax,) = model.plot(X[:, 0], y).axes
    assert_close(ax.lines[0].get_ydata(), model.predict(ax.lines[0].get_xdata()), 1e-12)
    assert_close(ax.collections[-1].get_offsets(), np.column_stack([X[:, 0], y]), 0)


@pytest.mark.parametrize("with_rows", [False, True])
def test_selected_terms_on_the_callers_axes_with_empty_regions_masked(with_rows):
    X, y = generate_data(3000)
    X[:, 1] = X[:, 0] + X[:, 1] / 4
    model = fp.fit(CASES["surface"] + CASES["categorical"], X, y, penalty="auto")
    figure, axes = plt.subplots(2)
    sample = (X, y) if with_rows else ()
    assert model.plot(*sample, terms=[model.terms[0], 4], ax=axes) is figure
    mask = axes[0].collections[0].get_array().mask
    assert mask[0, -1] and mask[-1, 0] and not mask[30, 30] and axes[1].get_title() == "Categorical(x4)"
    with pytest.raises(ValueError, match="3 panels"):
        model.plot(ax=axes[0])


def test_a_periodic_term_is_drawn_over_one_period_of_local_time():
    times = pd.date_range("2024-01-01", periods=9000, freq="h", tz="Europe/Paris")
    (ax,) = fp.fit(fp.Fourier(1, pd.Timedelta(days=1)), times, np.cos(np.pi * (times.hour - 15) / 12)).plot().axes
    hours, effect = ax.lines[0].get_data()
    assert np.ptp(hours) == pytest.approx(24, abs=0.1) and hours[effect.argmax()] == pytest.approx(15, abs=0.1)


@pytest.mark.parametrize("case", CASES)
def test_a_bound_basis_draws_its_functions(case):
    figure = CASES[case].bind(generate_data(500)[0]).plot()
    assert all(ax.has_data() for ax in figure.axes)


def test_overdispersion_note_treats_frequency_weights_as_repeated_rows():
    x = np.array([0.0, 0.0, 1.0, 1.0])
    y = np.array([1.0, 6.0, 2.0, 9.0])
    frequencies = np.full(4, 200)
    repeated = fp.fit(fp.Linear(), x.repeat(frequencies), y.repeat(frequencies), family="poisson")
    weighted = fp.fit(fp.Linear(), x, y, family="poisson", sample_weight=frequencies, weight_type="frequency")
    assert "overdispersed" in repeated.summary()
    assert "overdispersed" in weighted.summary()
