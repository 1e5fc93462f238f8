"""Figures drawn from result records."""
