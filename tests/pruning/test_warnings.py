"""Calls that are allowed, but are unlikely to do what their author meant."""

import re
import warnings

import pytest
import torch
from pruning.models import mlp
from torch import nn

import sparselayers as sl

SPECIFIC, GENERAL = {"targets": "0", "sparsity": 0.5}, {"sparsity": 0.75}


def test_a_rule_that_later_ones_replace_whole():
    with pytest.warns(match="later rules take all its modules"):
        report = sl.sparsify(mlp(), {"prune": [SPECIFIC, GENERAL]})
    assert report.layers["0"].sparsity == 0.75


def test_a_rule_that_ignores_all_its_targets():
    with pytest.warns(match="ignores all its targets"):
        assert not sl.sparsify(mlp(), {**SPECIFIC, "ignore": "0"}).layers


def test_a_pruner_that_has_no_use_for_its_batches():
    with pytest.warns(match="no use for `calibration`"):
        sl.Pruner(mlp(), {**GENERAL, "method": "magnitude"}, None, calibration=[torch.ones(2, 16)])


def test_a_pruner_whose_modules_are_all_skipped():
    with pytest.warns(match="nothing to prune.*at most four inputs"):
        sl.Pruner(nn.Conv1d(2, 2, 3), 0.5, None)


@pytest.mark.parametrize("structure", ["unstructured", "1x2"])
def test_a_layer_of_zeros_keeps_weights_for_every_output(structure):
    head = nn.Linear(200, 10)
    nn.init.zeros_(head.weight)
    with pytest.warns(match="only zeros"):
        sl.sparsify(head, {"sparsity": 0.8, "structure": structure})
    assert head.nnz == 400
    assert head.crow_indices.diff().min() > 0


def test_their_sound_neighbours_are_quiet():
    head = nn.Linear(4, 4)
    nn.init.zeros_(head.weight)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        sl.sparsify(mlp(), {"prune": [GENERAL, SPECIFIC]})
        sl.Pruner(mlp(), {"train": {"epochs": 1}}, None)
        sl.Pruner(head, {**GENERAL, "schedule": {"start": 5, "end": 10}}, None)


@pytest.mark.parametrize(
    ("dtype", "sparsity", "message"),
    [
        (torch.bfloat16, 0.5, r"5\d.\d% larger than the dense one in memory \(.*\)\. .*above 67%"),
        (torch.float32, 0.4, "above 50% sparsity.*sl.quantize"),
        (torch.float32, 0.01, "on file too"),
        (torch.float32, 0.5, None),
        (torch.bfloat16, 0.7, None),
    ],
)
@pytest.mark.parametrize("is_gradual", [False, True])
def test_a_model_that_ends_up_larger(dtype, sparsity, message, is_gradual, recwarn):
    layer = nn.Linear(127, 63, dtype=dtype)
    if is_gradual:  # it starts at no sparsity at all, and is judged by its end
        sl.Pruner(layer, {"sparsity": sparsity, "schedule": {"end": 10}}, None)
    else:
        report = sl.sparsify(layer, sparsity)
        assert (report.bytes > 1.01 * report.dense_bytes) == bool(message)
    assert len(recwarn) == bool(message)
    assert all(re.search(message, str(w.message)) and w.filename == __file__ for w in recwarn)
