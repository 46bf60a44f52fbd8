"""Sparse experts on two ranks, each of which sends tokens to experts that the other does not."""

import types

import torch
from integrations.distributed.checks import adamw, assert_ranks_agree, batches, check
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

import sparselayers as sl

RULE = {"types": "Experts", "sparsity": 0.6}
# An index of 4 chooses no expert, so in the last step the second rank has no token for any.
CHOICES = torch.tensor(
    [[0, 1, 0, 1, 2, 2, 1, 2], [3, 3, 3, 3, 0, 1, 0, 1], [0, 1, 2, 3, 4, 4, 4, 4]]
)


def experts():
    from transformers.models.mixtral.modeling_mixtral import MixtralExperts

    sizes = {"num_local_experts": 4, "hidden_size": 12, "intermediate_size": 6}
    module = MixtralExperts(types.SimpleNamespace(**sizes, hidden_act="silu")).double()
    torch.manual_seed(0)
    for parameter in module.parameters():
        torch.nn.init.normal_(parameter, std=0.3)
    return module


def train(model, optimizer, rank, after_step=lambda: None):
    choices = CHOICES if rank is None else CHOICES.chunk(2, dim=1)[rank]
    for tokens, ids in zip(batches(3, rank), choices[..., None], strict=True):
        optimizer.zero_grad()
        model(tokens, ids, torch.ones_like(tokens[:, :1])).sin().mean().backward()
        optimizer.step()
        after_step()


@check(
    gradual={"schedule": {"end": 2, "every": 1}},
    rigl={"regrow": {"method": "rigl", "every": 1, "end": 9}},
)
def experts_under_ddp(rank, **rule):
    model, alone = experts(), experts()
    for wrapper, own_rank in ((DistributedDataParallel(model), rank), (alone, None)):
        optimizer = adamw(wrapper)
        train(wrapper, optimizer, own_rank, sl.Pruner(wrapper, RULE | rule, optimizer).step)
    assert_ranks_agree(model)
    assert_close(model.state_dict(), alone.state_dict())


@check
def experts_under_fsdp(rank):
    model, alone = experts(), experts()
    sl.sparsify(model, RULE), sl.sparsify(alone, RULE)
    fully_shard(model, mesh=init_device_mesh("cpu", (2,)))
    train(model, adamw(model), rank), train(alone, adamw(alone), None)
    assert_close([each.full_tensor() for each in model.parameters()], list(alone.parameters()))
