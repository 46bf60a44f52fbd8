"""Patterns, matrices, index arithmetic, conversion to and from torch and SciPy, and checks."""
