"""Corollary 3.10's complexity and its infimum."""
