"""Hessians by structure, and their factorisations. This package depends on no layout, family or objective.

- hessian.py and factorization.py are the interfaces that other packages use.
- dense.py and bordered.py implement them, with pseudo_inverse.py, block_diagonal.py and qr.py.
- assembly.py selects a form, and stacking.py combines the Hessians of several linear predictors.
- quadratic_penalty.py has the matrix that a factorisation adds to a Hessian.
- coordinate_descent.py solves the lasso's subproblem on a dense matrix.

A new form subclasses `Hessian`, and returns a `Factorization` and a `CholeskyDecomposition` of its own.
"""
