"""Recipes: what to build and how to prune it, read from YAML into frozen dataclasses."""

from sparselayers.recipe.recipes import LayerSpec, Recipe, RecipeLike, as_recipe
from sparselayers.recipe.rules import Reconstruct, Regrow, Rule, Schedule, Structure

__all__ = [
    "LayerSpec",
    "Recipe",
    "RecipeLike",
    "Reconstruct",
    "Regrow",
    "Rule",
    "Schedule",
    "Structure",
    "as_recipe",
]
