"""The `fastphi` logger reports each solve, iteration and hyperparameter update at DEBUG level."""

import logging
import re

import numpy as np
import pytest

import fastphi as fp

pytestmark = pytest.mark.filterwarnings("ignore::fastphi.BoundaryWarning")


def fit_and_log(caplog, basis=None, **options):
    """Return a model of counts that rise and then fall, and the messages of its fit."""
    rng = np.random.default_rng(0)
    x = rng.random(400)
    y = rng.poisson(rng.gamma(4, 2 * np.sin(2.5 * x) ** 2))
    with caplog.at_level(logging.DEBUG, "fastphi"):
        model = fp.fit(fp.BSpline(6) if basis is None else basis, x, y, **options)
    assert {(record.name, record.levelno) for record in caplog.records} == {("fastphi", logging.DEBUG)}
    return model, caplog.messages


@pytest.mark.parametrize(
    ("options", "method"),
    [
        ({}, "NewtonRule with ExactHessian"),
        ({"solver": "lbfgs"}, "LimitedMemoryBFGS with ExactHessian"),
        ({"solver": "gd"}, "PreconditionedGradientDescent with ExactHessian"),
        ({"solver": "sgd"}, "PreconditionedStochasticGradientDescent with ExactHessian"),
        ({"penalty": fp.Lasso(1.0)}, "ProximalRule with WorkingSetHessian"),
        ({"basis": fp.BSpline(6, shape="increasing")}, "ProjectedRule with ReusedHessian"),
    ],
    ids=str,
)
def test_each_iteration_is_logged(options, method, caplog):
    model, messages = fit_and_log(caplog, family="poisson", **{"penalty": 1.0} | options)
    last_solve = "\n".join(messages[messages.index(f"solve: {method} on 400 rows") :])
    iterations = np.array(re.findall(r"^iteration (\d+): objective=(\S+)$", last_solve, re.MULTILINE), float)
    assert iterations[:, 0].tolist() == list(range(1, len(model.history) + 1))
    # `history` also includes the constant of the log-likelihood.
    np.testing.assert_allclose(np.diff(iterations[:, 1]), np.diff(model.history), atol=1e-7)
    assert f"solve ended: CONVERGED after {len(model.history)} iterations" in last_solve


@pytest.mark.parametrize(
    ("options", "name"),
    [
        ({"family": "normal", "penalty": "auto"}, "REML"),
        ({"family": "poisson", "penalty": "auto"}, "REML"),
        ({"family": fp.NegativeBinomial()}, "nuisance parameter"),
        ({"family": fp.Quantile(0.7)}, "bandwidth"),
        ({"family": fp.Quantile(0.7)}, "duality gap"),
        ({"family": fp.Normal(scale=fp.Linear()), "penalty": "auto"}, "variance correction"),
    ],
    ids=str,
)
def test_each_hyperparameter_update_is_logged(options, name, caplog):
    _, messages = fit_and_log(caplog, **options)
    counts = re.findall(rf"^{name} update (\d+): change=\S+, tolerance=\S+$", "\n".join(messages), re.MULTILINE)
    assert counts and counts == [str(count + 1) for count in range(len(counts))]


def test_barrier_stages_are_logged(caplog):
    _, messages = fit_and_log(caplog, family=fp.Poisson(link="identity"))
    assert sum(message.startswith("barrier stage") for message in messages) > 1
