"""Tools for a finished model."""
