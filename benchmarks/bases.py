"""Every basis in the tests' table of cases."""

import sys
from pathlib import Path

import numpy as np

import fastphi as fp

sys.path.append(str(Path(__file__).parents[1] / "tests"))
import cases


class Bases:
    params, param_names = list(cases.CASES), ["case"]

    def setup(self, case):
        self.X, self.y = cases.generate_data(200_000, "bernoulli")
        self.objective = fp.Objective(cases.CASES[case], self.X, self.y, family="bernoulli")
        self.basis, self.w = self.objective.basis, cases.generate_coef(self.objective)
        # Compile, and build the tables.
        fp.design_matrix(self.basis, self.X), self.objective.gradient(self.w), self.objective.hessian(self.w)

    def time_design_matrix(self, case):
        fp.design_matrix(self.basis, self.X)

    def time_gradient(self, case):
        self.objective.gradient(self.w)

    def time_hessian(self, case):
        self.objective.hessian(self.w)

    def peakmem_design_matrix(self, case):
        fp.design_matrix(self.basis, self.X)

    def track_design_matrix_error(self, case):
        X = self.X[:20_000]
        return _compute_relative_error(fp.design_matrix(self.basis, X), fp.reference.design_matrix(self.basis, X))

    def track_gradient_error(self, case):
        reference = fp.reference.Objective(self.basis, self.X, self.y, family="bernoulli")
        return _compute_relative_error(self.objective.gradient(self.w), reference.gradient(self.w))

    track_design_matrix_error.unit = track_gradient_error.unit = "fraction of the largest entry"


def _compute_relative_error(actual, expected):
    return float(np.abs(actual - expected).max() / np.abs(expected).max())
