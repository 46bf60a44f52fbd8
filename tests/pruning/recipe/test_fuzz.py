"""Damaged recipes either load and round-trip, or raise RecipeError.

SPARSELAYERS_FUZZ_CASES sets the number of cases; each is seeded by its index.
"""

import copy
import json
import os
import random
import re
from fractions import Fraction

import numpy as np
import pytest
import torch
from common import containers

from sparselayers.core.errors import RecipeError
from sparselayers.recipe import Recipe, as_recipe
from sparselayers.recipe.builder import build

CASES = int(os.environ.get("SPARSELAYERS_FUZZ_CASES", 500))

TEXT = """\
version: 1
model:
  - {type: SparseLinear, in_features: 8, out_features: 4, sparsity: 50%, dtype: bfloat16}
  - ReLU
  - type: Conv1d
    in_channels: 4
    out_channels: 2
    kernel_size: [3]
prune:
  - &base
    targets: ["*", 're:fc\\d', 0]
    ignore: head  # stays dense
    sparsity: 9e-1
    schedule: {type: cubic, start: 4, end: 24, every: 5, initial: 0.0}
  - <<: *base
    regrow: {method: rigl, fraction: 0.3, every: 10, end: 40}
  - {structure: 2:4, method: wanda, types: [Embedding]}
train:
  betas: [0.9, 0.99]
  note: |
    text
"""
FRAGMENTS = [
    *"[]{}:,-?&*!|>'\"%@`#\\\t\n\r \0\x85\u2028\ufeff\u00a0“é٣²",
    *["<<: ", "*base", "&base ", "---\n", "...\n", "? ", ": ", "- ", "null", "yes", "re:("],
    *["!!int ", "!!float ", "!!set ", "!!binary ", "!!python/object:a.b ", "!<%ff> ", "!e!x "],
    *['"\\UFFFFFFFF"', '"\\ud800"', "%YAML 9.9\n", "%TAG ! %\n", "|9", ".inf", ".nan", "0x", "-1"],
    *["1e999", "1e999%", "9" * 5000, "0,9", "1.000", "0:0", "4x0", "[" * 50, "re:a{99999999999}"],
]
VALUES = [
    *[None, True, 0, -1, 1, 90, 124, 10**5000, 0.5, 1e308, float("nan"), float("inf"), 1j, ...],
    *["", "x", "2:4", "4x4", "90%", "%", "global", "re:(", "re:" + "(" * 900, "\ud800", b"\xff"],
    *[[], {}, [[]], [None], {1: 2}, {"type": None}, {"end": 1}, {"kind": "n:m"}, {0.5, "a"}],
    *[range(10**30), Fraction(10**400), np.zeros(3), np.float16(2), torch.zeros(2), object()],
]
KEYS = [*sorted(set(re.findall(r"(\w+):", TEXT))), "distribution", "location", "", 1, None, (1,)]


def damage_text(rng):
    text = TEXT
    for _ in range(rng.randint(1, 3)):
        start = rng.randrange(len(text) + 1)
        action = rng.randrange(5)
        if action == 0:
            text = text[:start] + rng.choice(FRAGMENTS) + text[start:]
        elif action == 1:
            text = text[:start] + text[start + rng.choice([1, 5, 50, 5000]) :]
        elif action == 2:
            lines = text.split("\n")
            lines.insert(rng.randrange(len(lines)), rng.choice(lines))
            text = "\n".join(lines)
        elif words := list(re.finditer(r"(?<=: )[\w.%:-]+", text)):
            word = rng.choice(words)
            text = text[: word.start()] + rng.choice(FRAGMENTS) + text[word.end() :]
    raw = bytearray(text.encode(rng.choice(["utf-8"] * 6 + ["utf-16", "utf-16-be", "utf-32"])))
    if raw and rng.random() < 0.15:
        raw[rng.randrange(len(raw))] = rng.randrange(256)
    return bytes(raw)


def damage_mapping(rng, clean):
    data = copy.deepcopy(clean)
    nodes = list(containers(data))
    for _ in range(rng.randint(1, 3)):
        node = rng.choice(nodes)
        keys = list(node) if isinstance(node, dict) else range(len(node))
        value = rng.choice(nodes if rng.random() < 0.15 else VALUES)  # a node may close a cycle
        action = rng.randrange(4)
        if keys and action == 0:
            del node[rng.choice(keys)]
        elif keys and action < 3:
            node[rng.choice(keys)] = value
        elif isinstance(node, dict):
            node[rng.choice(KEYS)] = value
        else:
            node.append(value)
    return data


def refusal_of(source):
    """Return the error message, or None once the recipe has round-tripped and been built."""
    try:
        recipe = as_recipe(source)
    except RecipeError as error:
        return str(error)
    assert as_recipe(json.loads(json.dumps(recipe.to_dict()))) == recipe
    try:
        with torch.device("meta"):  # damaged sizes must not be allocated
            build(recipe)
    except RecipeError as error:
        return str(error)
    return None


@pytest.mark.filterwarnings("ignore")
def test_only_recipe_errors_come_out(tmp_path):
    path = tmp_path / "recipe.yaml"
    path.write_text(TEXT, encoding="utf-8")
    assert refusal_of(path) is None
    clean = Recipe.load(path).to_dict()
    refused = 0
    for seed in range(CASES):
        rng = random.Random(seed)
        if seed % 2:
            source, prefix = damage_mapping(rng, clean), "recipe: "
        else:
            path.write_bytes(damage_text(rng))
            source, prefix = path, rf"{re.escape(str(path))}:(\d+: | there is no `model:`)"
        try:
            message = refusal_of(source)
        except Exception as error:
            raise AssertionError(f"case {seed} raised {type(error).__name__}") from error
        if message is not None:
            assert re.match(prefix, message), f"case {seed} names no place: {message}"
            refused += 1
    print(f"recipes: {refused} of {CASES} refused")
    assert refused > CASES // 2
