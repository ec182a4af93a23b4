"""Kernels for crossed categories, whose Hessian is a sum over the rows of products of level indicators."""
