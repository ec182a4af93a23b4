"""Every family and link, each with targets drawn from it."""

import numpy as np

import fastphi as fp
from fastphi.families.links import LINK_CONVERSIONS


def compute_log_cosh_loss(y, eta):
    return np.logaddexp(eta - y, y - eta), np.tanh(eta - y), 1 - np.tanh(eta - y) ** 2


def list_link_variants(families):
    return [
        type(family)(**family.get_arguments() | {"link": link})
        for family in families
        for link in (family.default_link, *LINK_CONVERSIONS[family.default_link])
    ]


SCALE_FAMILY = fp.Normal(scale=fp.Polynomial(2, on=1))
CUSTOM_FAMILY = fp.CustomFamily(compute_log_cosh_loss)
GLM_FAMILIES = [fp.Normal(), fp.Bernoulli(), fp.Poisson(), fp.Gamma(), fp.NegativeBinomial(2.5), fp.Tweedie(1.4)]
# These have several predictors, or a loss in NumPy.
LINKLESS_FAMILIES = [fp.Multinomial(), SCALE_FAMILY, CUSTOM_FAMILY, fp.Ordinal()]
# Every parameter of these losses is given, so they have an `Objective`.
SPECIFIED_FAMILIES = list_link_variants([*GLM_FAMILIES, fp.StudentT(4, 0.5), fp.Quantile(0.8)]) + LINKLESS_FAMILIES
NUISANCE_FAMILIES = [fp.NegativeBinomial(), fp.Tweedie(), fp.Poisson(None), fp.StudentT(), fp.Quantile(0.3)]
# One family for each code path beyond that of a plain generalised linear model.
SPECIAL_FAMILIES = [*NUISANCE_FAMILIES, *LINKLESS_FAMILIES, fp.Bernoulli(link="probit"), fp.Gamma(link="inverse")]


def get_typical_mean(family):
    return 0.4 if family.name == "bernoulli" else 3.0


def draw_data(family, row_count, seed=0):
    """Return X, with two numeric columns and one of three levels, and y."""
    rng = np.random.default_rng(seed)
    X = np.column_stack([rng.uniform(-2, 2, (row_count, 2)), rng.integers(3, size=row_count)])
    if family.name == "multinomial":
        eta = np.column_stack([X[:, 0], np.sin(X[:, 1]), np.zeros(row_count)])
        return X, np.argmax(eta + rng.gumbel(size=(row_count, 3)), 1)
    if family.name == "ordinal":
        return X, np.digitize(np.sin(2 * X[:, 0]) + 0.5 * X[:, 1] + rng.logistic(size=row_count), [-1, 0, 1.5])
    mean = get_typical_mean(family) * np.exp(0.2 * np.sin(2 * X[:, 0]) + 0.1 * X[:, 1] - 0.1 * (X[:, 2] == 1))
    match family.name:
        case "bernoulli":
            y = rng.random(row_count) < mean
        case "poisson":
            y = rng.poisson(mean)
        case "quasipoisson":
            y = 3 * rng.poisson(mean / 3)
        case "negative_binomial":
            y = rng.poisson(rng.gamma(2.5, mean / 2.5))
        case "gamma":
            y = rng.gamma(5, mean / 5)
        case "tweedie":  # with the power 1.4 and the dispersion 1
            y = rng.gamma(1.5 * rng.poisson(mean**0.6 / 0.6), 0.4 * mean**0.4)
        case "student_t":
            y = mean + 0.5 * rng.standard_t(4, row_count)
        case _:
            y = rng.normal(mean, 0.4 * np.exp(0.2 * X[:, 1]))
    return X, y.astype(float)
