"""Slow float64 versions of Wanda and SparseGPT, and a way to run the real ones on a model."""

import copy

import torch
from torch import nn

import sparselayers as sl
from sparselayers.nn.conversion.change import change
from sparselayers.nn.slot import Slot
from sparselayers.pruning.calibration.sequential import prune_sequentially
from sparselayers.pruning.methods import METHODS, Job


def weight_of(layer):
    if isinstance(layer, sl.SparseLinear):
        return layer.to_dense().detach()
    return layer.weight.detach() if isinstance(layer, nn.Linear) else layer.weight.detach().t()


def mask_of(pattern):
    return sl.SparseMatrix(pattern, torch.ones(pattern.nnz)).to_dense().bool()


def halving_jobs(model, method, names=None):
    kinds = ("Linear", "NonDynamicallyQuantizableLinear", "SparseLinear", "Conv1D")
    return [
        Job(name, Slot(layer), METHODS[method], weight_of(layer).numel() // 2)
        for name, layer in model.named_modules()
        if type(layer).__name__ in kinds and (names is None or names in name)
    ]


def run(model, jobs, batches):
    """Prune, leaving stock layers stock. Returns each layer's mask and weight, in order."""
    results = {}

    def apply(job, pattern, values):
        assert pattern.nnz == job.nnz
        assert values.dtype == weight_of(job.slot.module).dtype
        weight = sl.SparseMatrix(pattern, values).to_dense()
        results[job.name] = mask_of(pattern), weight
        if isinstance(job.slot.module, sl.SparseLinear):
            change(job.slot, pattern, values)
        else:
            weight_of(job.slot.module).copy_(weight)

    prune_sequentially(model, jobs, batches, apply)
    return results


def run_layer(layer, inputs, method, nnz, *structure):
    layer = copy.deepcopy(layer)
    return run(layer, [Job("", Slot(layer), METHODS[method], nnz, *structure)], inputs.split(16))[
        ""
    ]


def wanda_scores(weight, inputs):
    return weight.double().abs() * inputs.double().norm(dim=0)


def wanda_half(weight, inputs):
    scores = wanda_scores(weight, inputs)
    return scores > scores.median(dim=1, keepdim=True).values


def damped_hessian(inputs):
    hessian = inputs.double().t() @ inputs.double()
    return hessian + 0.01 * hessian.diagonal().mean() * torch.eye(len(hessian)).double()


def surgeon(weight, inputs, mask=None, n_of_m=None):
    """Optimal Brain Surgeon from left to right, with a fresh inverse for each column."""
    weight, hessian = weight.double().clone(), damped_hessian(inputs)
    inverses = [torch.linalg.inv(hessian[j:, j:])[0] for j in range(len(hessian))]
    mask = torch.zeros_like(weight, dtype=torch.bool) if mask is None else mask
    for j, inverse in enumerate(inverses):
        if n_of_m and j % n_of_m[1] == 0:
            n, m = n_of_m
            costs = weight[:, j : j + m] ** 2 / torch.stack([row[0] for row in inverses[j : j + m]])
            mask[:, j : j + m].scatter_(1, costs.topk(n).indices, True)
        weight[:, j:] -= torch.outer(weight[:, j] * ~mask[:, j] / inverse[0], inverse)
    return mask, weight * mask


def output_error(weight, pruned, inputs):
    return ((weight.double() - pruned.double()) @ inputs.double().t()).square().sum()


def correlated(rows, features):
    mixed = torch.randn(rows, 8) @ torch.randn(8, features) + torch.randn(rows, features)
    return mixed * torch.rand(features).add(0.2)
