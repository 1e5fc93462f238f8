"""Theorem 3.3's term: the least loss in the NTRF class."""
