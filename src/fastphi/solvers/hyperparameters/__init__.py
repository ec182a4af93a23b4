"""Parameters of the penalty and of the loss that a fit estimates beside the coefficients.

All share the interface and the stopping rule of ../hyperparameter_optimizer.py. They differ in what an update needs:

- Smoothing parameters need only a quadratic model, so smoothing_schedule.py updates them in each Newton iteration.
- Parameters of the loss need a converged fit, so alternation.py updates them between two solves. These are a family's
  nuisance parameters, a quantile's bandwidth and a scale model's variance correction.
"""
