"""The `ntrf` command."""
