"""Analytic and empirical kernels as pure functions."""
