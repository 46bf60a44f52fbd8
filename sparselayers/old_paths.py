"""The module paths that released versions wrote into pickles, and where their classes are now."""

from __future__ import annotations

import functools
import importlib
import sys
from types import ModuleType
from typing import Any

_MOVED = {
    "averaging": "integrations.averaging",
    "errors": "core.errors",
    "hf.callback": "integrations.hf.callback",
    "matrix": "core.matrix",
    "nn.attention": "nn.layers.attention",
    "nn.bmm": "nn.layers.bmm",
    "nn.convolution": "nn.layers.convolution",
    "nn.embedding": "nn.layers.embedding",
    "nn.experts": "nn.layers.experts",
    "nn.int8_weight": "nn.formats.int8_weight",
    "nn.linear": "nn.layers.linear",
    "nn.recurrent": "nn.layers.recurrent",
    "nn.transformers_conv1d": "nn.layers.transformers_conv1d",
    "nn.weight": "nn.formats.weight",
    "pattern": "core.pattern",
    "pruner": "pruning.training.pruner",
    "pruning.distillation": "distillation",
    "pruning.distillation.distillation": "distillation.distillation",
    "pruning.distillation.lessons": "distillation.recording",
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
    return getattr(importlib.import_module(f"sparselayers.{present}"), name)
