"""`python -m ntrf_jax` is the `ntrf` command."""

from ntrf_jax.cli.main import script

script()
