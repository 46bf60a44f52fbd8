"""DistributedDataParallel, as each of two ranks sees it."""

import copy
import gc
import time
from datetime import timedelta
from unittest import mock

import pytest
import torch
from integrations.distributed.checks import (
    GRADUAL,
    adamw,
    assert_ranks_agree,
    batches,
    check,
    dense_model,
    sparse_model,
    step,
)
from kind_samples import EVERYTHING, SAMPLES, batch, sample
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook
from torch.distributed.optim import ZeroRedundancyOptimizer, _apply_optimizer_in_backward
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.nn.parallel.distributed import _MixedPrecision
from torch.testing import assert_close

import sparselayers as sl
from sparselayers.core.collectives import agree, average_
from sparselayers.nn.conversion.events import replica_group


@check
def collectives(rank):
    for shared in (torch.arange(6).view(2, 3).t(), torch.ones(0), torch.tensor(True)):
        assert torch.equal(agree(shared if rank == 0 else None, "cpu"), shared)
    own = torch.full((rank + 2,), rank)
    assert agree(own, "cpu").tolist() == [0, 0]
    assert own.tolist() == [rank] * (rank + 2)
    assert average_(torch.tensor([6e4, rank], dtype=torch.float16)).tolist() == [6e4, 0.5]


@check(
    seeds={},
    sizes={"sparsities": (0.6, 0.3)},
    empty={"sparsities": (1.0, 0.3)},
    no_buffer_broadcast={"broadcast_buffers": False},
)
def wrapping_takes_the_first_rank(rank, sparsities=(0.6, 0.6), **options):
    model, alone = sparse_model(rank, sparsities[rank]), sparse_model(0, sparsities[0])
    optimizer, alone_optimizer = adamw(model), adamw(alone)
    wrapper = DDP(model, **options)
    for half, joined in zip(batches(3, rank), batches(3), strict=True):
        step(wrapper, optimizer, half), step(alone, alone_optimizer, joined)
    assert_ranks_agree(model)
    assert_close(model.state_dict(), alone.state_dict())


@check(
    pruner_after_wrap={},
    pruner_before_wrap={"wrap_first": False},
    find_unused={"find_unused_parameters": True},
    bucket_view={"gradient_as_bucket_view": True},
    static_graph={"static_graph": True},
    forward_called_directly={"call": lambda ddp: ddp.forward, "find_unused_parameters": True},
    compiled={"call": lambda ddp: torch.compile(ddp, backend="eager")},
)
def gradual_pruning_matches_one_process(rank, wrap_first=True, call=lambda ddp: ddp, **options):
    recipe = {"prune": [{**GRADUAL, "distribution": "global"}]}
    model, alone = dense_model(rank), dense_model(0)
    optimizer, alone_optimizer = adamw(model), adamw(alone)
    alone_pruner = sl.Pruner(alone, recipe, alone_optimizer)
    wrapper = DDP(model, **options) if wrap_first else None
    pruner = sl.Pruner(model, recipe, optimizer)
    wrapper = wrapper or DDP(model, **options)
    forward = call(wrapper)
    for half, joined in zip(batches(10, rank), batches(10), strict=True):
        step(forward, optimizer, half), step(alone, alone_optimizer, joined)
        pruner.step(), alone_pruner.step()
        assert_ranks_agree(model)
        assert_close(model.state_dict(), alone.state_dict())
    assert sl.summary(model).sparsity == pytest.approx(0.8, abs=0.01)


@check(
    random={"rule": {**GRADUAL, "method": "random"}},
    set={"rule": {"sparsity": 0.7, "regrow": {"method": "set", "every": 2, "end": 20}}},
    rigl={"rule": {"sparsity": 0.7, "regrow": {"method": "rigl", "every": 2, "end": 20}}},
)
def ranks_agree_after_every_update(rank, rule):
    model = dense_model(rank)
    optimizer = adamw(model)
    pruner = sl.Pruner(model, {"prune": [rule]}, optimizer)
    wrapper, patterns = DDP(model), set()
    for half in batches(8, rank):
        step(wrapper, optimizer, half)
        pruner.step()
        assert_ranks_agree(model)
        patterns.add(model[0].pattern)
    assert len(patterns) >= 4


@check
def rigl_matches_one_process(rank):
    recipe = {"prune": [{"sparsity": 0.7, "regrow": {"method": "rigl", "every": 2, "end": 20}}]}
    model, alone = dense_model(rank), dense_model(0)
    optimizer, alone_optimizer, wrapper = adamw(model), adamw(alone), DDP(model)
    pruners = sl.Pruner(wrapper, recipe, optimizer), sl.Pruner(alone, recipe, alone_optimizer)
    for half, joined in zip(batches(7, rank), batches(7), strict=True):
        step(wrapper, optimizer, half), step(alone, alone_optimizer, joined)
        pruners[0].step(), pruners[1].step()
    assert_close(model.state_dict(), alone.state_dict())


@check
def comm_hooks_and_no_sync_outlive_pruning(rank):
    model, calls = dense_model(rank), []

    def hook(state, bucket):
        calls.append(bucket.buffer().numel())
        return default_hooks.allreduce_hook(state, bucket)

    wrapper = DDP(model)
    wrapper.register_comm_hook(None, hook)
    sl.sparsify(model, 0.5)
    alone = copy.deepcopy(model)
    with wrapper.no_sync():
        wrapper(batches(2, rank)[0]).sin().mean().backward()
    wrapper(batches(2, rank)[1]).sin().mean().backward()
    (2 * alone(batches(2)).sin().mean()).backward()
    assert calls == [sum(parameter.numel() for parameter in model.parameters())]
    assert_close(model[0].values.grad, alone[0].values.grad)


@check
def loading_densifying_and_copying_after_the_wrap(rank):
    wrapper = DDP(sparse_model(rank))
    step(wrapper, adamw(wrapper), batches(1, rank)[0])
    wrapper = copy.deepcopy(wrapper)
    model = wrapper.module
    for change in (lambda m: m.load_state_dict(sparse_model(7, 0.2).state_dict()), sl.densify):
        change(model)
        with torch.inference_mode():
            wrapper(batches(1, rank)[0])
        optimizer = adamw(model)
        for half in batches(2, rank):
            step(wrapper, optimizer, half)
        assert_ranks_agree(model)


@check
def zero_redundancy_optimizer(rank):
    model, alone, recipe = dense_model(rank), dense_model(0), {"prune": [GRADUAL]}
    wrapper, alone_optimizer = DDP(model), adamw(alone)
    optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.AdamW, lr=0.05)
    pruners = sl.Pruner(model, recipe, optimizer), sl.Pruner(alone, recipe, alone_optimizer)
    for half, joined in zip(batches(9, rank), batches(9), strict=True):
        step(wrapper, optimizer, half), step(alone, alone_optimizer, joined)
        pruners[0].step(), pruners[1].step()
    assert_close(model.state_dict(), alone.state_dict())


@check
def sparse_gradients(rank):
    def table(seed):
        torch.manual_seed(seed)
        return sl.SparseEmbedding(20, 6, sparsity=0.5, sparse_grad=True)

    model, alone, ids = table(rank), table(0), torch.tensor([[1, 2, 2], [2, 9, 19]])
    wrapper = DDP(model)
    wrapper(ids[rank]).sin().mean().backward()
    alone(ids).sin().mean().backward()
    assert model.values.grad.is_sparse
    assert_close(model.values.grad.to_dense(), alone.values.grad.to_dense())


@check
def layers_that_ddp_ignores_stay_local(rank):
    model = sparse_model(rank, 0.3 + 0.3 * rank)
    DDP._set_params_and_buffers_to_ignore_for_model(model, ["0.values"])
    before, wrapper = model[0].to_dense(), DDP(model)
    wrapper(batches(1, rank)[0]).sum().backward()
    assert torch.equal(model[0].to_dense(), before)
    assert_ranks_agree(model[2])


@check
def patterns_that_part_after_the_wrap_raise(rank):
    model = sparse_model(0)
    wrapper = DDP(model)
    model.load_state_dict(sparse_model(rank + 1).state_dict())
    with pytest.raises(RuntimeError, match="same pattern in 0, 2"):
        wrapper(batches(1, rank)[0])


def with_power_sgd(model):
    wrapper = DDP(model)
    wrapper.register_comm_hook(powerSGD_hook.PowerSGDState(None), powerSGD_hook.powerSGD_hook)
    return wrapper, None


def with_delayed_all_reduce(model):
    delayed = {"delay_all_reduce_named_params": [("2.weight", model[2].weight)]}
    return DDP(model, **delayed, param_to_hook_all_reduce=model[0].bias), None


def with_optimizer_in_backward(model):
    _apply_optimizer_in_backward(torch.optim.SGD, model.parameters(), {"lr": 0.1})
    return DDP(model), None


def with_mixed_precision(model):
    with mock.patch("torch.Stream"):  # some torches have none for the CPU; only a forward uses it
        return DDP(model, mixed_precision=_MixedPrecision(torch.bfloat16)), None


def with_zero_bucket_view(model):
    options = {"parameters_as_bucket_view": True}
    return DDP(model), ZeroRedundancyOptimizer(model.parameters(), torch.optim.SGD, **options)


@check(
    power_sgd={"wrap": with_power_sgd, "message": "PowerSGD"},
    delayed={"wrap": with_delayed_all_reduce, "message": "delay_all_reduce"},
    in_backward={"wrap": with_optimizer_in_backward, "message": "runs in backward"},
    zero={"wrap": with_zero_bucket_view, "message": "parameters_as_bucket_view"},
    mixed_precision={"wrap": with_mixed_precision, "message": "mixed_precision"},
)
def options_of_a_fixed_size_raise(rank, wrap, message):
    wrapper, optimizer = wrap(dense_model(rank))
    with pytest.raises((RuntimeError, TypeError), match=message):
        sl.sparsify(wrapper.module, 0.5, optimizer=optimizer)
    assert type(wrapper.module[0]) is type(wrapper.module[2]) is nn.Linear


@check
def uneven_inputs_need_a_fixed_pattern(rank):
    model = sparse_model(rank)
    wrapper, optimizer = DDP(model), adamw(model)
    with wrapper.join():
        for half in batches(2 + rank, rank):
            step(wrapper, optimizer, half)
        with pytest.raises(RuntimeError, match="Join"):
            sl.sparsify(model, 0.9)
    assert_ranks_agree(model)


@check
def a_discarded_wrapper_is_forgotten(rank):
    model = sparse_model(rank)
    wrapper = DDP(model)
    assert replica_group(model) is wrapper.process_group
    assert replica_group(sparse_model(rank)) is None
    del wrapper
    gc.collect()
    assert replica_group(model) is None


@check
def a_norm_that_is_frozen_during_an_update_is_averaged_again(rank):
    model = nn.Sequential(dense_model(rank), nn.LayerNorm(5, dtype=torch.float64))
    wrapper, optimizer = DDP(model, find_unused_parameters=True), adamw(model)
    pruner = sl.Pruner(model, {"sparsity": 0.5, "schedule": {"end": 2}}, optimizer)
    for number, half in enumerate(batches(7, rank)):
        model[1].requires_grad_(number not in (1, 2, 3))
        step(wrapper, optimizer, half)
        pruner.step()
        assert_ranks_agree(model)


@check
def pruning_on_the_first_rank_alone_names_the_cause(rank):
    model = dense_model(rank)
    wrapper = DDP(model)
    if rank == 0:
        with mock.patch("sparselayers.core.collectives._PATIENCE", 0.2):
            with pytest.raises(RuntimeError, match=r"all 2 ranks.*deepcopy"):
                sl.sparsify(model, 0.5)
            assert type(model[0]) is nn.Linear
            assert sl.sparsify(copy.deepcopy(model), 0.5).sparsity == 0.5
    torch.distributed.barrier()
    sl.sparsify(model, {"sparsity": 0.5, "method": "random"})
    step(wrapper, adamw(model), batches(1, rank)[0])
    assert_ranks_agree(model)


@check
def the_others_outwait_their_timeout_while_the_first_rank_prunes(rank):
    def slow_scores(weight):
        time.sleep(2)
        return weight.values.abs()

    torch.distributed.barrier()
    model, group = dense_model(0), torch.distributed.new_group(timeout=timedelta(seconds=3))
    sl.Pruner(model, {"sparsity": 0.5, "method": slow_scores}, None, process_group=group)
    assert_ranks_agree(model)


@check(admm={"method": "admm"}, reconstruct={"reconstruct": {"epochs": 1}})
def fitted_biases_and_norms_are_the_first_ranks(rank, **rule):
    def build():
        return nn.Sequential(*dense_model(0), nn.BatchNorm1d(5).double())

    model, alone = build(), build()
    wrapper = DDP(model)
    sl.sparsify(wrapper, {"sparsity": 0.6, **rule}, calibration=list(batches(3, rank) + 1))
    sl.sparsify(alone, {"sparsity": 0.6, **rule}, calibration=list(batches(3, 0) + 1))
    assert_ranks_agree(model)
    assert_close(model.state_dict(), alone.state_dict())
    step(wrapper, adamw(model), batches(1, rank)[0])


@check
def every_kind_matches_one_process(rank):
    regrow = {"method": "rigl", "every": 2, "end": 9}
    recipe = {**EVERYTHING, "sparsity": 0.6, "schedule": {"end": 1}, "regrow": regrow}
    for name in SAMPLES:
        model, alone = sample(name, rank), sample(name, 0)
        wrapper, optimizers = DDP(model), (adamw(model), adamw(alone))
        pruners = [sl.Pruner(m, recipe, o) for m, o in zip((model, alone), optimizers, strict=True)]
        for number in range(3):
            step(wrapper, optimizers[0], batch(2 * number + rank))
            optimizers[1].zero_grad()
            for other in range(2):
                (alone(batch(2 * number + other)).sin().mean() / 2).backward()
            optimizers[1].step(), pruners[0].step(), pruners[1].step()
        assert_ranks_agree(model)
        assert_close(model.state_dict(), alone.state_dict(), rtol=1e-5, atol=1e-5)


@check(magnitude={"method": "magnitude"}, sparsegpt={"method": "sparsegpt"})
def sensitivity_goes_by_the_first_rank(rank, method):
    recipe = {**GRADUAL, "distribution": "sensitivity", "method": method}
    model, alone = dense_model(rank), dense_model(0)
    optimizer, alone_optimizer = adamw(model), adamw(alone)
    wrapper = DDP(model)
    pruner = sl.Pruner(wrapper, recipe, optimizer, calibration=list(batches(4, rank)))
    alone_pruner = sl.Pruner(alone, recipe, alone_optimizer, calibration=list(batches(4, 0)))
    for half, joined in zip(batches(9, rank), batches(9), strict=True):
        step(wrapper, optimizer, half), step(alone, alone_optimizer, joined)
        pruner.step(), alone_pruner.step()
    assert_ranks_agree(model)
    assert_close(model.state_dict(), alone.state_dict())
    assert sl.summary(model).nnz == round(0.2 * (12 * 16 + 16 * 5))
