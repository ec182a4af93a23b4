"""Recover the Lorenz equations from noisy samples of one trajectory."""

import numpy as np
from scipy.integrate import solve_ivp
from scipy.signal import savgol_filter

import fastphi as fp


def compute_lorenz_rates(_, state):
    x, y, z = state
    return 10 * (y - x), x * (28 - z) - y, x * y - 8 / 3 * z


step = 0.001
times = np.arange(0, 30, step)
samples = solve_ivp(compute_lorenz_rates, (0, 30), (-8, 7, 27), t_eval=times, rtol=1e-9).y
samples += np.random.default_rng(0).normal(0, 0.1, samples.shape)
states, rates = (savgol_filter(samples, 61, 4, deriv=order, delta=step)[:, 30:-30] for order in (0, 1))

# The 19 monomials up to degree 3 are the candidates. They are scaled to unit RMS, so the lasso treats them equally.
basis = fp.Polynomial(3, interactions=True).bind(dict(zip("xyz", states, strict=True)))
candidates = fp.design_matrix(basis, dict(zip("xyz", states, strict=True)), intercept=False)
scaled = candidates / np.sqrt(np.mean(candidates**2, 0))
equations = {}
for name, rate in zip("xyz", rates, strict=True):
    active_indices = np.flatnonzero(fp.fit(fp.Linear(), scaled, rate, penalty=fp.Lasso(20), intercept=False).coef)
    for _ in range(3):  # refit without the lasso's shrinkage, and drop the negligible coefficients
        coef = fp.fit(fp.Linear(), scaled[:, active_indices], rate, intercept=False).coef
        active_indices = active_indices[np.abs(coef) > 0.05 * rate.std()]
    coef = fp.fit(fp.Linear(), candidates[:, active_indices], rate, intercept=False).coef
    equations[name] = {basis.names[k]: value for k, value in zip(active_indices, coef, strict=True)}
    print(f"d{name}/dt =", " ".join(f"{value:+.2f} {term}" for term, value in equations[name].items()))
