"""Small steps that tests of every subject take."""

import copy

import torch
from torch import nn

import sparselayers as sl
from sparselayers.ops.backends import native


def pruned(model, recipe=0.75, **options):
    sl.sparsify(model, recipe, **options)
    return model


def pruned_copy(model, recipe, **options):
    return pruned(copy.deepcopy(model), recipe, **options)


def step(model, optimizer, input):
    optimizer.zero_grad()
    model(input).sin().sum().backward()
    optimizer.step()


def tied(tokens=32):
    """A table and a head that share their weight."""
    table, head = nn.Embedding(tokens, 16), nn.Linear(16, tokens, bias=False)
    head.weight = table.weight
    return nn.Sequential(table, nn.Linear(16, 16), head)


def assert_identical(actual, expected):
    assert list(map(type, actual.modules())) == list(map(type, expected.modules()))
    torch.testing.assert_close(actual.state_dict(), expected.state_dict(), rtol=0, atol=0)


def containers(node):
    """Every dict and list in a parsed file, for a fuzzer to change."""
    if isinstance(node, dict | list):
        yield node
        for child in node.values() if isinstance(node, dict) else node:
            yield from containers(child)


def float_instruction_sets():
    """A set whose name extends another's, as avx512vnni does, adds only integer kernels."""
    names = native.instruction_sets()
    return [name for name in names if not any(map(name.startswith, {*names} - {name}))]
