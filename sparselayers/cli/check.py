"""Check a recipe, and print it with every default filled in."""

from __future__ import annotations

import argparse
from functools import partial

import torch
import yaml
from torch import nn

from sparselayers.cli.training.settings import likely_typos
from sparselayers.pruning.selection.targets import select_by_rules
from sparselayers.recipe import Recipe
from sparselayers.recipe.builder import build
from sparselayers.recipe.values import parse_plain


class RecipeDumper(yaml.SafeDumper):
    """Quotes text that a recipe would read as something else. PyYAML leaves "1e-3" bare."""

    def represent_text(self, text: str) -> yaml.ScalarNode:
        style = None if text.isascii() and parse_plain(text) == text else '"'
        return self.represent_scalar("tag:yaml.org,2002:str", text, style)


RecipeDumper.add_representer(str, RecipeDumper.represent_text)
as_yaml = partial(yaml.dump, Dumper=RecipeDumper, sort_keys=False)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("recipe", help="a YAML or JSON file")


def run(arguments: argparse.Namespace) -> None:
    recipe = Recipe.load(arguments.recipe)
    notes = _match_rules(recipe) if recipe.model else []
    if recipe.prune and not recipe.model:
        notes = ["Without a `model:` section, targets are checked only when a model is pruned."]
    print(as_yaml(recipe.to_dict(), width=100), end="")
    for note in [*(likely_typos(recipe) or ["The recipe is valid."]), *notes]:
        print(f"# {note}")


def _match_rules(recipe: Recipe) -> list[str]:
    model = _model_without_memory(recipe)
    selection = select_by_rules(model, recipe.prune, ())
    numbers = {id(rule): number for number, rule in enumerate(recipe.prune, 1)}
    notes = {each.module: f"pruned by rule {numbers[id(rule)]}" for rule, each in selection.pairs}
    notes |= {module: f"skipped: {reason}" for module, reason in selection.skipped.items()}
    return [f"Layer {name} is {notes[m]}." for name, m in model.named_modules() if m in notes]


def _model_without_memory(recipe: Recipe) -> nn.Module:
    """The recipe's model, of any size: each weight is a view of a single zero."""
    with torch.device("meta"):
        model = build(recipe)
    for module in model.modules():
        for name, own in list(module.named_parameters(recurse=False)):
            if not nn.parameter.is_lazy(own):
                zeros = torch.zeros((), dtype=own.dtype).expand(own.shape)
                module._parameters[name] = nn.Parameter(zeros, own.requires_grad)
    return model
