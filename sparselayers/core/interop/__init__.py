"""Translate between patterns and the sparse formats of torch and SciPy."""
