"""Quantities derived from a `FitResult`: estimates and their covariance, predictions, intervals, effects and tests."""
