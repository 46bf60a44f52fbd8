"""Recipes: what to build and how to prune it, read from YAML into frozen dataclasses."""

from sparselayers.recipe.recipes import LayerSpec, Recipe, RecipeLike, as_recipe  # noqa: F401
from sparselayers.recipe.rules import Reconstruct, Regrow, Rule, Schedule, Structure  # noqa: F401
