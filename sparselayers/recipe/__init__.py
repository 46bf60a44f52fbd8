"""Recipes: what to build and how to prune it, read from YAML into frozen dataclasses."""

from sparselayers.recipe.schema import (
    LayerSpec,
    Recipe,
    RecipeLike,
    Reconstruct,
    Regrow,
    Rule,
    Schedule,
    Structure,
    as_recipe,
)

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
