"""Every kind of layer as a function of a device, with a step to take on it."""

import torch
from kind_samples import ALL_SAMPLES, EVERYTHING, Sample, batch, plainly, sample
from torch import nn

import sparselayers as sl


def ids_of(x):
    return (x[..., 0].detach() * 1000).long() % 40


def looked_up(layer, x):
    return layer(ids_of(x))


def bagged(layer, x):
    ids = ids_of(x).flatten()
    return layer(ids, torch.arange(0, len(ids), 5, device=x.device), x[..., 1].flatten())


def chosen_outputs(layer, x):
    return layer(x, outputs=ids_of(x)[0] % 8)


LOOKUPS = {
    "embedding": (lambda: sl.SparseEmbedding(40, 16, 3, sparsity=0.8), looked_up),
    "sparse_grad": (lambda: sl.SparseEmbedding(40, 16, sparse_grad=True), looked_up),
    "bag": (lambda: sl.SparseEmbeddingBag(40, 16, padding_idx=3), looked_up),
    "offsets": (lambda: sl.SparseEmbeddingBag(40, 16, mode="sum"), bagged),
    "outputs": (lambda: sl.SparseLinear(16, 8), chosen_outputs),
}
OWN = {"bmm": (lambda: sl.SparseBmm(4, 5, 8, sparsity=0.8), plainly), **LOOKUPS}
KINDS = [*ALL_SAMPLES, *OWN]
INT8_KINDS = ["linear", "Conv1D", "conv2d", "experts", "llama4", "jetmoe", "dbrx"]
ROUTED = {"experts", "llama4", *LOOKUPS}  # their sizes depend on the input's data


def sparse_sample(name, device, sparsity=0.8, **rule):
    if name in OWN:
        make, call = OWN[name]
        return Sample(make(), call).to(device)
    model = sample(name, dtype=torch.float32).to(device)
    sl.sparsify(model, {"sparsity": sparsity, **EVERYTHING, **rule})
    return model


def input_on(device, seed=0):
    return batch(seed, torch.float32).to(device).requires_grad_()


def step(model: nn.Module, x):
    model(x).square().sum().backward()
