"""The loss over a source, and its quadratic model. This is all that solvers see of the data."""
