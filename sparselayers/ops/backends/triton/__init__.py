"""The `triton` backend. Only `backend.py` is imported with the package: the rest needs Triton."""
