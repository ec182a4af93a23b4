"""The mathematics behind fastphi, in four steps. Each result is checked against its formula, and drawn."""

import warnings

import matplotlib.pyplot as plt
import numpy as np

import fastphi as fp

figure, panels = plt.subplot_mosaic("abcd;ppff;eeee", figsize=(12, 9), layout="constrained")

# 1. Likelihood. A target t of 0 or 1 has the probability pᵗ(1 − p)¹⁻ᵗ, and a sample has the product of these.
t = np.array([1, 0, 1])
bernoulli = fp.Bernoulli()
print("likelihood of 1, 0, 1 at p = 0.5:", bernoulli.likelihood(t, 0.5))
assert np.isclose(bernoulli.likelihood(t, 0.5), 0.5 * 0.5 * 0.5)

# Its logarithm is a sum over rows, and is largest where p is the mean of t.
p = np.linspace(0.001, 0.999, 999)
best_p = p[bernoulli.log_likelihood(t, p).argmax()]
panels["p"].plot(p, bernoulli.likelihood(t, p))
panels["p"].set(title="The likelihood of 1, 0, 1", xlabel="p")
print(f"the best p on a grid: {best_p:.3f}; by the formula: {bernoulli.mle(t):.3f}")
assert abs(best_p - t.mean()) < 0.001

# 2. Bases. A basis turns x into features φ(x). The design matrix Φ has a row of them for each x, after a 1.
x = np.linspace(-1, 1, 50)
centers = np.array([-0.5, 0, 0.5])
width = 0.4
z = (x[:, None] - centers) / width
for panel, basis, formula in (
    ("a", fp.Polynomial(3), x[:, None] ** [1, 2, 3]),
    ("b", fp.Gaussian(centers, width), np.exp(-(z**2) / 2)),
    ("c", fp.Sigmoid(centers, width), 1 / (1 + np.exp(-z))),
    ("d", fp.Tanh(centers, width), np.tanh(z)),
):
    phi = fp.design_matrix(basis, x)
    print(f"{basis} at x = 1: {phi[-1].round(3)}")
    assert np.allclose(phi[:, 1:], formula)
    basis.bind(x).plot(panels[panel])

# 3. The square loss. With normal noise, the maximum-likelihood coefficients minimise E(w) = ½ Σ (w·φ(x) − t)².
t = np.sin(3 * x) + np.random.default_rng(0).normal(0, 0.1, x.size)
basis = fp.Gaussian(centers, width)
E = fp.Objective(basis, x, t)
phi = fp.design_matrix(basis, x)
w = np.zeros(4)
print(f"E(0) = {E.value(w):.4f}")
assert np.isclose(E.value(w), 0.5 * np.sum((phi @ w - t) ** 2))
assert np.allclose(E.gradient(w), phi.T @ (phi @ w - t))

# 4. Gradient descent repeats w ← w − step·∇E(w). With a step, solver="gd" is exactly this loop.
for _ in range(100):
    w = w - 0.02 * E.gradient(w)
with warnings.catch_warnings(action="ignore", category=fp.ConvergenceWarning):  # 100 steps are not quite enough
    descent_model = fp.fit(basis, x, t, solver="gd", step=0.02, max_iter=100)
assert np.allclose(descent_model.coef, w)

# By default, fit solves directly for the minimum, where the gradient is zero.
exact = fp.fit(basis, x, t)
print(f"E after 100 steps: {E.value(w):.4f}; at the minimum: {E.value(exact.coef):.4f}")
assert np.allclose(E.gradient(exact.coef), 0)

exact.plot(x, t, ax=panels["f"])
panels["e"].semilogy(range(1, 101), descent_model.history)
panels["e"].axhline(exact.history[-1], color="0.5", linestyle="--")
panels["e"].set(title="E(w) falls to its minimum", xlabel="epoch", ylabel="E(w)")
figure.savefig("tutorial.png", dpi=80)
print("tutorial.png shows the bases, the likelihood, the fit and the descent.")
