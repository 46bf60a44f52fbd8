"""Pruning and regrowth while a model trains."""
