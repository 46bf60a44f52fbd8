"""FSDP2, as each of two ranks sees it."""

import pytest
import torch
import torch.distributed.checkpoint as dcp
from integrations.distributed.checks import (
    GRADUAL,
    adamw,
    batches,
    check,
    dense_model,
    sparse_model,
    step,
)
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module
from torch.testing import assert_close

import sparselayers as sl
from sparselayers.core.collectives import agree
from sparselayers.core.positions import random_pattern
from sparselayers.nn.conversion.change import change
from sparselayers.nn.slot import Slot


def shard(model, mesh=None):
    mesh = mesh or init_device_mesh("cpu", (2,))
    fully_shard(model[0], mesh=mesh)
    return fully_shard(model, mesh=mesh)


@check(sharded={"shape": (2,)}, replicated={"shape": (2, 1)})
def fsdp_matches_one_process(rank, shape):
    model, alone = sparse_model(rank), sparse_model(0)
    for layer, other in zip(model[::2], alone[::2], strict=True):
        layer.bias.data.copy_(other.bias)  # FSDP2 itself takes each rank's share as it finds it
    shard(model, init_device_mesh("cpu", shape, mesh_dim_names=("a", "b")[: len(shape)]))
    optimizer, alone_optimizer = adamw(model), adamw(alone)
    for half, joined in zip(batches(3, rank), batches(3), strict=True):
        step(model, optimizer, half), step(alone, alone_optimizer, joined)
    assert model[0].values.to_local().numel() <= -(-alone[0].nnz // shape[-1])
    with torch.no_grad():
        assert_close(model(batches(1)), alone(batches(1)))


@check
def fsdp_refuses_a_new_pattern(rank):
    for model in (shard(sparse_model(0)), shard(dense_model(0))):
        for _ in range(2):
            for target in (model, model[2]):
                with pytest.raises(RuntimeError, match="shard"):
                    sl.sparsify(target, 0.9)
            with torch.no_grad():
                model(batches(1))  # the root now holds whole parameters
    with pytest.raises(RuntimeError, match="before sharding"):
        change(Slot(shard(sparse_model(0))[0]), random_pattern((16, 12), 77))
    with pytest.raises(RuntimeError, match="tune before sharding"):
        sl.tune(shard(sparse_model(0)), batches(1))


@check
def fsdp_refuses_a_pruner_made_before_sharding(rank):
    model = dense_model(0)
    pruner = sl.Pruner(model, {"prune": [GRADUAL]}, None)
    optimizer = adamw(shard(model))

    def train():
        for half in batches(4, rank):
            step(model, optimizer, half)
            pruner.step()

    with pytest.raises(RuntimeError, match="before sharding"):
        train()


@check
def fsdp_in_mixed_precision(rank):
    model, alone = sparse_model(0).float(), sparse_model(0).bfloat16()
    policy = MixedPrecisionPolicy(torch.bfloat16, torch.float32)
    fully_shard(model, mesh=init_device_mesh("cpu", (2,)), mp_policy=policy)
    input = batches(1).bfloat16()
    for module in (model, alone):
        module(input).sin().mean().backward()
    assert_close(model[0].values.grad.full_tensor(), alone[0].values.grad.float())


@check
def fsdp_saves_through_a_full_state_dict(rank):
    model, whole = shard(sparse_model(0)), sparse_model(1)
    with pytest.raises(TypeError, match="shard"):
        sl.save(model, f"sharded{rank}.safetensors")
    whole.load_state_dict(
        get_model_state_dict(model, options=StateDictOptions(full_state_dict=True))
    )
    assert_close(whole.state_dict(), sparse_model(0).state_dict(), rtol=0, atol=0)


@check
def tensor_parallel_styles_raise(rank):
    with pytest.raises(NotImplementedError, match="Linear"):
        parallelize_module(sparse_model(0), init_device_mesh("cpu", (2,)), {"0": ColwiseParallel()})


@check
def fsdp_refuses_different_sizes(rank):
    with pytest.raises(RuntimeError, match="different numbers of weights"):
        shard(sparse_model(0, 0.3 + 0.3 * rank))


@check
def fsdp_from_the_meta_device(rank):
    model = shard(sparse_model(rank, device="meta")).to_empty(device="cpu")
    model[0].reset_parameters(), model[2].reset_parameters()
    result = model(batches(1))
    assert result.isfinite().all()
    assert torch.equal(result, agree(result, "cpu"))


@check
def fsdp_patterns_that_part_raise(rank):
    model = shard(sparse_model(0))
    indices = {key: t for key, t in sparse_model(rank + 1).state_dict().items() if "indices" in key}
    model.load_state_dict({**model.state_dict(), **indices})
    with pytest.raises(RuntimeError, match="same pattern"):
        model(batches(1))


@check
def fsdp_resumes_from_a_distributed_checkpoint(rank):
    source, target = shard(sparse_model(0)), shard(sparse_model(1))
    dcp.save(source.state_dict(), checkpoint_id="sharded")
    state = target.state_dict()
    dcp.load(state, checkpoint_id="sharded")
    target.load_state_dict(state)
    assert torch.equal(target(batches(1)), source(batches(1)))
