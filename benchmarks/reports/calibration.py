"""Coverage of 95% intervals and rejection rates of null terms at the 5% level, by seeded simulation.

python -m benchmarks.reports.calibration [REPLICATE_COUNT] [SCENARIO ...]
"""

import sys
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import NamedTuple

import numpy as np
from scipy import special, stats

import fastphi as fp
from fastphi.inference.significance import compute_p_value

from .timing import print_header, print_row

DEFAULT_REPLICATE_COUNT = 300
ROW_COUNT = 1000
SLOPE = 0.5  # of the column "linear"
TRIAL_COUNT = 8
COVERAGE_BOUNDS, REJECTION_BOUNDS = (0.92, 0.98), (0.03, 0.08)
INTERVALS = ("slope", "curve", "mean")
NULL_TERMS = ("null_curve", "null_category", "null_random_intercept")
PENALTIES = (0, "auto")
_GRID = np.linspace(0.05, 0.95, 19)
_CHECKED_ROW_COUNT = 50  # whose intervals of the mean are checked
_CLASS_LOADINGS = np.array([1.0, 0.0, -1.0])  # each class's η, as a multiple of the scenario's
_THRESHOLDS = np.array([-1.0, 0.0, 1.5])  # of the ordinal scenario


def draw_normal(rng, eta):
    return eta + rng.standard_normal(len(eta))


def draw_bernoulli(rng, eta):
    return rng.binomial(1, special.expit(eta))


def draw_binomial(rng, eta):
    return rng.binomial(TRIAL_COUNT, special.expit(eta)) / TRIAL_COUNT


def draw_beta_binomial(rng, eta):
    """The dispersion is 1 + (TRIAL_COUNT − 1) / 7."""
    mean = special.expit(eta)
    return rng.binomial(TRIAL_COUNT, rng.beta(6 * mean, 6 * (1 - mean))) / TRIAL_COUNT


def draw_poisson(rng, eta):
    return rng.poisson(np.exp(eta))


def draw_overdispersed_counts(rng, eta):
    """The variance is twice the mean."""
    return rng.negative_binomial(np.exp(eta), 0.5)


def draw_negative_binomial(rng, eta):
    return rng.negative_binomial(2, 2 / (2 + np.exp(eta)))


def draw_gamma(rng, eta):
    return rng.gamma(2, np.exp(eta) / 2)


def draw_tweedie(rng, eta):
    """The power is 1.5 and the dispersion 1: a Poisson number of exponential amounts."""
    root_mean = np.exp(eta / 2)
    return rng.gamma(rng.poisson(2 * root_mean), root_mean / 2)


def draw_student(rng, eta):
    return eta + rng.standard_t(4, len(eta))


def draw_heteroscedastic(rng, eta):
    """η is the quantile 0.8."""
    return eta + np.exp(eta / 2) * (rng.standard_normal(len(eta)) - stats.norm.ppf(0.8))


def draw_classes(rng, eta):
    return np.argmax(np.outer(eta, _CLASS_LOADINGS) + rng.gumbel(size=(len(eta), len(_CLASS_LOADINGS))), axis=1)


def draw_ordered_classes(rng, eta):
    return np.digitize(eta + rng.logistic(size=len(eta)), _THRESHOLDS)


def draw_scaled_noise(rng, eta):
    return np.exp(eta) * rng.standard_normal(len(eta))


def draw_mean_and_scale(rng, eta):
    return eta + draw_scaled_noise(rng, eta)


class Scenario(NamedTuple):
    family: object  # or a function from the basis to the family
    draw_target: Callable  # (rng, η) → y
    inverse_link: Callable = np.positive
    trial_count: int | None = None
    checks_scale: bool = False  # whether the intervals and tests are those of `model.scale`


SCENARIOS = {
    "normal": Scenario("normal", draw_normal),
    "bernoulli": Scenario("bernoulli", draw_bernoulli, special.expit),
    "binomial": Scenario("binomial", draw_binomial, special.expit, TRIAL_COUNT),
    "quasibinomial": Scenario("quasibinomial", draw_beta_binomial, special.expit, TRIAL_COUNT),
    "poisson": Scenario("poisson", draw_poisson, np.exp),
    "quasipoisson": Scenario("quasipoisson", draw_overdispersed_counts, np.exp),
    "negative_binomial": Scenario("negative_binomial", draw_negative_binomial, np.exp),
    "gamma": Scenario("gamma", draw_gamma, np.exp),
    "tweedie": Scenario("tweedie", draw_tweedie, np.exp),
    "student_t": Scenario("student_t", draw_student),
    "median": Scenario(fp.Quantile(0.5), draw_normal),
    "quantile_0.8": Scenario(fp.Quantile(0.8), draw_heteroscedastic),
    "multinomial": Scenario(
        "multinomial", draw_classes, lambda eta: special.softmax(np.outer(eta, _CLASS_LOADINGS), axis=1)[:, 0]
    ),
    "ordinal": Scenario("ordinal", draw_ordered_classes, lambda eta: special.expit(_THRESHOLDS[0] - eta)),
    "scale_model_mean": Scenario(lambda basis: fp.Normal(scale=basis), draw_mean_and_scale),
    "scale_model_sigma": Scenario(lambda basis: fp.Normal(scale=basis), draw_scaled_noise, np.exp, checks_scale=True),
}


def evaluate_curve(x):
    """A cubic, so that an unpenalised spline has no bias."""
    return 12 * x * (x - 0.4) * (x - 1) + 0.2


def build_basis(penalty):
    spline_size = 10 if penalty == "auto" else 5
    basis = fp.Linear(on="linear") + fp.BSpline(spline_size, on=["curve", "null_curve"])
    basis += fp.Categorical(on="null_category", shrink=False)
    if penalty == "auto":
        basis += fp.Categorical(on="null_random_intercept", shrink=True)
    return basis


def draw_table(rng):
    curve = rng.random(ROW_COUNT)
    return {
        "linear": rng.uniform(-1, 1, ROW_COUNT),
        "curve": curve,
        # Correlated with "curve", so that its test must allow for the error of that term.
        "null_curve": np.where(rng.random(ROW_COUNT) < 0.3, curve, rng.random(ROW_COUNT)),
        "null_category": rng.integers(4, size=ROW_COUNT),
        "null_random_intercept": rng.integers(12, size=ROW_COUNT),
    }


def get_first_output(values):
    return values if values.ndim == 1 else values[:, 0]


def compute_coverage(lower, upper, expected):
    return np.mean((get_first_output(lower) <= expected) & (expected <= get_first_output(upper)))


def compute_term_p_value(model, column):
    """The p-value that `summary` shows for the first output, before rounding."""
    return compute_p_value(model._effects, model._effects.find_effect(column), 0)


def run_replicate(name, penalty, seed):
    """Return the covered fraction of each kind of interval, and the p-value of each null term."""
    scenario, basis = SCENARIOS[name], build_basis(penalty)
    rng = np.random.default_rng([seed, *name.encode()])
    table = draw_table(rng)
    curve = evaluate_curve(table["curve"])
    eta = SLOPE * table["linear"] + curve
    model = fp.fit(
        basis,
        table,
        scenario.draw_target(rng, eta),
        family=scenario.family(basis) if callable(scenario.family) else scenario.family,
        penalty=penalty,
        sample_weight=scenario.trial_count and np.full(ROW_COUNT, scenario.trial_count),
    )
    if scenario.checks_scale:
        model = model.scale

    slope_band = model.effect("linear", [table["linear"].mean() + 1])
    curve_band = model.effect("curve", _GRID)
    lower, upper = model.interval({column: values[:_CHECKED_ROW_COUNT] for column, values in table.items()})
    result = {
        "slope": compute_coverage(slope_band["lower"], slope_band["upper"], SLOPE),
        "curve": compute_coverage(curve_band["lower"], curve_band["upper"], evaluate_curve(_GRID) - curve.mean()),
        "mean": compute_coverage(lower, upper, scenario.inverse_link(eta[:_CHECKED_ROW_COUNT])),
    }
    for column in NULL_TERMS:
        if column in model.columns:
            result[column] = compute_term_p_value(model, column)
    return result


def simulate_cell(name, penalty, replicate_count):
    """Return each result of `run_replicate` as an array over the seeds 0 … replicate_count − 1."""
    results = [run_replicate(name, penalty, seed) for seed in range(replicate_count)]
    return {key: np.array([result[key] for result in results]) for key in results[0]}


def format_rate(key, values):
    """The coverage or the rejection rate, in bold if it is outside its bounds."""
    rate = np.mean(values if key in INTERVALS else values < 0.05)
    low, high = COVERAGE_BOUNDS if key in INTERVALS else REJECTION_BOUNDS
    return f"{rate:.1%}" if low <= rate <= high else f"**{rate:.1%}**"


def print_calibration_table(replicate_count, names):
    keys = (*INTERVALS, *NULL_TERMS)
    print_header("Scenario", "`penalty`", *(key.replace("_", " ").capitalize() for key in keys))
    with ProcessPoolExecutor() as executor:
        futures = {
            (name, penalty): executor.submit(simulate_cell, name, penalty, replicate_count)
            for name in names
            for penalty in PENALTIES
        }
        for (name, penalty), future in futures.items():
            cell = future.result()
            print_row(name, penalty, *(format_rate(key, cell[key]) if key in cell else "" for key in keys))
    print(f"\nA rate of 5% or 95% has the standard error {np.sqrt(0.05 * 0.95 / replicate_count):.1%}.")


if __name__ == "__main__":
    print_calibration_table(
        int(sys.argv[1]) if sys.argv[1:] else DEFAULT_REPLICATE_COUNT, sys.argv[2:] or list(SCENARIOS)
    )
