"""The module paths that released versions wrote into pickles, and where their classes are now.

Today's pickles name only public classes, so these tables do not grow.
"""

from __future__ import annotations

import functools
import importlib
import sys
from types import ModuleType
from typing import Any

_LAYERS = ("attention", "bmm", "convolution", "embedding", "experts", "linear", "recurrent")
_OF_PUBLIC_CLASSES = ("errors", "matrix", "pattern", "pruner", *(f"nn.{each}" for each in _LAYERS))
_MOVED = dict.fromkeys(_OF_PUBLIC_CLASSES, "") | {
    "averaging": "integrations.averaging",
    "hf.callback": "integrations.hf.callback",
    "integrations.lightning": "lightning",
    "nn.int8_weight": "nn.formats.int8",
    "nn.weight": "nn.formats.weight",
    "pruning.distillation": "distillation",
    "pruning.distillation.distillation": "distillation",
    "pruning.distillation.lessons": "distillation",
    "pruning.recipe": "recipe",
    "pruning.recipe.frozen": "recipe.frozen",
    "pruning.recipe.schema": "recipe",
    "recipe.schema": "recipe",
    "pruning.targets": "pruning.selection.targets",
    "report": "pruning.report",
    "targets": "pruning.selection.targets",
}


def register() -> None:
    """pickle imports the package before it looks for one of these, and then finds it loaded."""
    for old, present in _MOVED.items():
        module = sys.modules[f"sparselayers.{old}"] = ModuleType(f"sparselayers.{old}")
        vars(module).update(__path__=[], __getattr__=functools.partial(_find, present))


def _find(present: str, name: str) -> Any:
    if name.startswith("__"):  # as by tools that look through all loaded modules
        raise AttributeError(name)
    module = importlib.import_module(f"sparselayers.{present}".rstrip("."))
    if name == "_unfilled":  # it made empty experts, whose state now gives them their class
        return lambda *classes: module.SparseModule()
    return getattr(module, "SparseModule" if name.startswith("Int8") and not present else name)
