"""The register of checks that two ranks run together, and what they share."""

import torch
import torch.distributed as dist
from torch import nn
from torch.testing import assert_close

import sparselayers as sl

CHECKS = {}
GRADUAL = {"sparsity": 0.8, "schedule": {"type": "cubic", "start": 1, "end": 7, "every": 2}}


def check(function=None, **variants):
    """Register a check, or one for each variant of its options."""

    def register(function):
        for name, options in (variants or {"": {}}).items():
            CHECKS[f"{function.__name__} {name}".strip()] = (function, options)
        return function

    return register(function) if function else register


def dense_model(seed):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(12, 16), nn.Tanh(), nn.Linear(16, 5)).double()


def sparse_model(seed, sparsity=0.6, device=None):
    torch.manual_seed(seed)
    options = {"sparsity": sparsity, "device": device, "dtype": torch.float64}
    return nn.Sequential(
        sl.SparseLinear(12, 16, **options), nn.Tanh(), sl.SparseLinear(16, 5, **options)
    )


def batches(count, rank=None):
    """A rank's half of each batch, or with None the joined batch."""
    joined = torch.randn(count, 8, 12, generator=torch.Generator().manual_seed(5)).double()
    return joined if rank is None else joined.chunk(2, dim=1)[rank]


def step(model, optimizer, input):
    optimizer.zero_grad()
    model(input).sin().mean().backward()
    optimizer.step()


def adamw(model):
    return torch.optim.AdamW(model.parameters(), 0.05)


def assert_ranks_agree(model):
    states = [None, None]
    dist.all_gather_object(states, model.state_dict())
    assert_close(*states, rtol=0, atol=0)
