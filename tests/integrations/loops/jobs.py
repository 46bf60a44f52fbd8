"""One training job, and a masked dense twin of it that owes nothing to the package."""

import torch
from torch import nn
from torch.testing import assert_close

STEPS = 12
GRADUAL = {"sparsity": 0.9, "schedule": {"type": "cubic", "start": 2, "end": 10, "every": 2}}
RECIPES = {
    "magnitude": GRADUAL,
    "random": GRADUAL | {"method": "random"},
    "movement": GRADUAL | {"method": "movement"},
    "rigl": {"sparsity": 0.8, "regrow": {"method": "rigl", "every": 1, "end": 10}},
    "set": {"sparsity": 0.8, "regrow": {"method": "set", "every": 3, "end": 10}},
}


def network(dtype=torch.float64):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(12, 20), nn.Tanh(), nn.Linear(20, 5)).to(dtype)


def rows(count, dtype=torch.float64):
    return torch.randn(count, 12, generator=torch.Generator().manual_seed(1)).to(dtype)


def loss_of(model, x):
    return (model(x) - x[:, :5].sin()).square().mean()


def adamw(model):
    """With the usual groups, which tell a weight by its two dimensions."""
    weights = [each for each in model.parameters() if each.ndim >= 2]
    others = [each for each in model.parameters() if each.ndim < 2]
    groups = [{"params": weights}, {"params": others, "weight_decay": 0}]
    return torch.optim.AdamW(groups, lr=0.02, weight_decay=0.1)


def twin(batches, *, method="magnitude", clip=None):
    """The state of `network()` after a step on each batch, pruned by GRADUAL with masks."""
    model = network()
    optimizer, weights = adamw(model), [model[0].weight, model[2].weight]
    masks = [torch.ones_like(weight, dtype=torch.bool) for weight in weights]
    movements = [[] for _ in weights]
    for step, x in enumerate(batches, 1):
        optimizer.zero_grad()
        loss_of(model, x).backward()
        for weight, mask in zip(weights, masks, strict=True):
            weight.grad *= mask
        if clip:
            nn.utils.clip_grad_norm_(model.parameters(), clip)
        for weight, movement in zip(weights, movements, strict=True):
            movement.append(-weight.detach() * weight.grad)
        optimizer.step()
        for weight, mask, movement in zip(weights, masks, movements, strict=True):
            if step in range(2, 11, 2):
                sparsity = 0.9 * (1 - (1 - (step - 2) / 8) ** 3)
                terms, scores = torch.stack(movement), weight.detach().abs()
                if method == "movement":
                    scores = terms.sum(0) + 3 * terms.norm(dim=0)
                order = scores.masked_fill(~mask, -torch.inf).flatten().argsort(descending=True)
                mask.view(-1)[order[round(mask.numel() * (1 - sparsity)) :]] = False
            weight.data *= mask
    return model.state_dict()


def assert_like_twin(sparse, expected):
    for name in ("0", "2"):
        layer = sparse.get_submodule(name)
        assert layer.nnz * 10 == layer.in_features * layer.out_features
        assert_close(layer.to_dense(), expected[f"{name}.weight"], rtol=0, atol=1e-9)
        assert_close(layer.bias, expected[f"{name}.bias"], rtol=0, atol=1e-9)
