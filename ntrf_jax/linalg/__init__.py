"""Tiling, kernel operators and the solvers that work on them."""
