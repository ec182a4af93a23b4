"""A sparse polynomial surrogate of the Ishigami function, with its derivatives and Sobol' indices."""

import numpy as np

import fastphi as fp


def evaluate_ishigami(X):
    return np.sin(X[:, 0]) * (1 + 0.1 * X[:, 2] ** 4) + 7 * np.sin(X[:, 1]) ** 2


test = np.random.default_rng(0).uniform(-np.pi, np.pi, (10_000, 3))
train = np.random.default_rng(1).uniform(-np.pi, np.pi, (400, 3))  # fewer runs than the 679 features
basis = fp.Legendre(14, domain=(-np.pi, np.pi), interactions=True)
model = fp.path(basis, train, evaluate_ishigami(train), strengths=np.geomspace(100, 1e-4, 25)).best

error = np.sqrt(np.mean((model.predict(test) - evaluate_ishigami(test)) ** 2))
slope_error = np.sqrt(np.mean((model.derivative(test)[:, 1] - 7 * np.sin(2 * test[:, 1])) ** 2))
print(f"{np.count_nonzero(model.coef[1:])} active features: RMSE {error:.1e}, and {slope_error:.1e} for d/dx1")

# Legendre polynomials are orthogonal under uniform inputs, so each adds a separate term to the variance.
variances = model.coef[1:] ** 2 * np.mean(fp.design_matrix(model.basis, test, intercept=False) ** 2, axis=0)
sobol = []
for k in range(3):
    is_main_effect = [name.count("(") == 1 and f"(x{k})" in name for name in model.basis.names]
    sobol.append(variances[is_main_effect].sum() / variances.sum())
print("first-order Sobol' indices:", np.round(sobol, 2), "(exactly: 0.31, 0.44, 0)")
