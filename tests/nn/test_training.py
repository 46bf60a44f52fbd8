"""Optimizers and the usual tools of a training loop, also while the pattern changes."""

import copy

import pytest
import torch
from common import step
from oracle import assert_same_gradients, mask_of, masked_twin, pattern_of, scatter, small_model
from torch import nn, optim
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
from torch.testing import assert_close

import sparselayers as sl
from sparselayers.core.positions import random_pattern
from sparselayers.nn.conversion.change import change
from sparselayers.nn.slot import Slot

OPTIMIZERS = {
    "SGD": lambda p: optim.SGD(p, 0.1, momentum=0.9, weight_decay=0.1, nesterov=True),
    "SGD fused": lambda p: optim.SGD(p, 0.1, momentum=0.9, fused=True),
    "Adam amsgrad": lambda p: optim.Adam(p, 0.1, amsgrad=True),
    "AdamW foreach": lambda p: optim.AdamW(p, 0.1, foreach=True),
    "AdamW fused": lambda p: optim.AdamW(p, 0.1, fused=True),
    "Adagrad fused": lambda p: optim.Adagrad(p, 0.1, fused=True),
    "RMSprop": lambda p: optim.RMSprop(p, momentum=0.5, centered=True),
    **{
        name: getattr(optim, name)
        for name in ("Adadelta", "Adagrad", "Adamax", "ASGD", "NAdam", "RAdam", "Rprop")
    },
}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_optimizer_state_follows_the_pattern(name):
    layer = sl.SparseLinear(7, 5, sparsity=0.3, dtype=torch.float64)
    dense = layer.to_module()
    own, other = (OPTIMIZERS[name](module.parameters()) for module in (layer, dense))
    mask = mask_of(layer.pattern)
    dense.weight.register_hook(lambda grad: grad * mask)
    # Shrink, move at the same size, empty, and grow.
    for nnz in (15, 15, 0, 30, 8):
        for input in torch.randn(2, 4, 7, dtype=torch.float64):
            step(layer, own, input), step(dense, other, input)
        assert_close(layer.to_dense(), dense.weight * mask)
        before, mask = mask, mask_of(random_pattern((5, 7), nnz))
        change(Slot(layer), pattern_of(mask))
        dense.weight.data.mul_(before & mask)
        for key, state in other.state[dense.weight].items():
            if state.dim() == 2:
                state.masked_fill_(~(before & mask), 0.01 if key == "step_size" else 0)
                assert_close(own.state[layer.values][key], state[mask])
        assert_close(layer.values.grad, (dense.weight.grad * before)[mask])


def test_sparse_adam_state_follows_the_pattern():
    layer = sl.SparseLinear(7, 5, bias=False, sparsity=0.3)
    optimizer, before = optim.SparseAdam(layer.parameters()), mask_of(layer.pattern)
    layer.values.grad = torch.randn(layer.nnz).to_sparse()
    optimizer.step()
    momentum = scatter(before, optimizer.state[layer.values]["exp_avg"])
    change(Slot(layer), random_pattern((5, 7), 12))
    assert_close(optimizer.state[layer.values]["exp_avg"], momentum[mask_of(layer.pattern)])
    assert layer.values.grad.is_sparse
    optimizer.step()


def test_adafactor_follows_and_starts_afresh_between_shapes():
    layer = sl.SparseLinear(7, 5, sparsity=0.3)
    optimizer, before = optim.Adafactor(layer.parameters()), mask_of(layer.pattern)
    step(layer, optimizer, torch.randn(4, 7))
    variance = scatter(before, optimizer.state[layer.values]["variance"])
    change(Slot(layer), random_pattern((5, 7), 12))
    assert_close(optimizer.state[layer.values]["variance"], variance[mask_of(layer.pattern)])
    for convert, key in [(sl.densify, "row_var"), (lambda m: sl.sparsify(m, 0.7), "variance")]:
        with pytest.warns(UserWarning, match="starts afresh"):
            convert(layer)
        optimizer.step()
        assert key in optimizer.state[next(layer.parameters())]


def test_lbfgs_trains_a_fixed_pattern_and_refuses_a_new_one():
    layer, input = sl.SparseLinear(7, 5, sparsity=0.3), torch.randn(4, 7)
    optimizer = optim.LBFGS(layer.parameters())

    def closure():
        optimizer.zero_grad()
        (loss := layer(input).square().sum()).backward()
        return loss

    assert optimizer.step(closure) > 100 * closure()
    before = layer.to_dense()
    with pytest.raises(TypeError, match="LBFGS"):
        change(Slot(layer), random_pattern((5, 7), 12))
    assert torch.equal(layer.to_dense(), before)


def test_muon_fails_loudly():
    with pytest.raises(ValueError, match="2D"):
        optim.Muon([sl.SparseLinear(7, 5).values])
    layer = nn.Linear(3, 3)
    with pytest.raises(TypeError, match="Muon"):
        sl.sparsify(layer, 0.5, optimizer=optim.Muon([layer.weight]))
    assert layer.weight.shape == (3, 3)


def test_state_of_another_pattern_is_refused():
    layer = sl.SparseLinear(7, 5, sparsity=0.3)
    optimizer = optim.AdamW(layer.parameters(), fused=True)
    step(layer, optimizer, torch.randn(4, 7))
    old_state = copy.deepcopy(optimizer.state_dict())
    change(Slot(layer), random_pattern((5, 7), 30))
    optimizer.load_state_dict(old_state)
    with pytest.raises(RuntimeError, match=r"shape \(30,\), got \(24,\)"):
        step(layer, optimizer, torch.randn(4, 7))


@pytest.mark.parametrize("sparsity", [0.6, 0.2])
@pytest.mark.parametrize("optimizer_first", [False, True])
def test_resuming_in_either_order(sparsity, optimizer_first):
    models = small_model(), small_model(sparsity)
    optimizers = [optim.AdamW(model.parameters(), 0.1, fused=True) for model in models]
    for pair in zip(models, optimizers, strict=True):
        step(*pair, torch.randn(4, 7))
    for source, target in (optimizers, models) if optimizer_first else (models, optimizers):
        target.load_state_dict(copy.deepcopy(source.state_dict()))
    input = torch.randn(4, 7)
    for pair in zip(models, optimizers, strict=True):
        step(*pair, input)
    assert_close(models[1].state_dict(), models[0].state_dict(), rtol=0, atol=0)


def test_shrinking_keeps_hooks_while_the_last_loss_is_alive():
    layer, seen = sl.SparseLinear(7, 5, sparsity=0.3), []
    layer.values.register_hook(lambda grad: seen.append(len(grad)))
    layer.values.register_post_accumulate_grad_hook(lambda p: seen.append(len(p.grad)))
    (last_loss := layer(torch.randn(4, 7)).sum()).backward()
    change(Slot(layer), random_pattern((5, 7), 12))
    layer(torch.randn(4, 7)).sum().backward()
    assert last_loss.grad_fn is not None
    assert seen == [24, 24, 12, 12]
    assert layer.values.untyped_storage().nbytes() == 12 * 4


@pytest.mark.parametrize("nnz", [24, 12])
def test_a_new_pattern_between_forward_and_backward_raises(nnz):
    layer = sl.SparseLinear(7, 5, sparsity=0.3)
    loss = layer(torch.randn(4, 7)).sum()
    change(Slot(layer), random_pattern((5, 7), nnz))
    with pytest.raises(RuntimeError, match="between this forward and its backward"):
        loss.backward()
    assert layer.values.grad is None


def test_gradient_accumulation():
    model, input = small_model(), torch.randn(12, 7)
    twin = masked_twin(model)
    for part in input.split(5):
        model(part).square().sum().backward()
    twin(input).square().sum().backward()
    assert_same_gradients(model, twin)


def test_scaler_clipping_autocast_and_adamw_together():
    model = small_model()
    twin, inputs = masked_twin(model), torch.randn(5, 8, 7)
    inputs[2, 0] = torch.inf  # the scaler must skip this step
    for module in (model, twin):
        optimizer = optim.AdamW(module.parameters(), 0.01, eps=1e-2)
        scaler = torch.amp.GradScaler("cpu", init_scale=256)
        for input in inputs:
            optimizer.zero_grad()
            with torch.autocast("cpu", torch.float16):
                loss = module(input).float().square().sum()
            scaler.scale(loss).backward()
            scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_(module.parameters(), 0.5)
            scaler.step(optimizer)
            scaler.update()
        assert scaler.get_scale() == 128
    assert_close(list(model.parameters()), list(twin.parameters()), rtol=0, atol=2e-4)


@pytest.mark.parametrize("use_buffers", [False, True])
@pytest.mark.parametrize("decay", [0.9, 0.9999])
def test_moving_average(use_buffers, decay):
    layer = sl.SparseLinear(300, 20, dtype=torch.float64)
    averaged = AveragedModel(
        layer, multi_avg_fn=sl.ema_multi_avg_fn(decay), use_buffers=use_buffers
    )
    averaged.update_parameters(layer)
    expected = layer.to_dense()
    for _ in range(3):
        layer.reset_parameters()
        averaged.update_parameters(layer)
        expected = decay * expected + (1 - decay) * layer.to_dense()
    input = torch.randn(3, 300, dtype=torch.float64)
    assert_close(averaged(input), nn.functional.linear(input, expected, averaged.module.bias))


def test_averaged_indices_never_reach_a_kernel(backend):
    layer = sl.SparseLinear(3000, 20)
    averaged = AveragedModel(layer, multi_avg_fn=get_ema_multi_avg_fn(0.9), use_buffers=True)
    averaged(torch.randn(3, 3000))
    for _ in range(2):
        averaged.update_parameters(layer)
    if torch.equal(averaged.module.col_indices, layer.col_indices):
        pytest.skip("this torch averages integers exactly")
    with pytest.raises(RuntimeError, match="ema_multi_avg_fn"):
        averaged(torch.randn(3, 3000))


def test_a_wrong_decay_is_named():
    with pytest.raises(ValueError, match="from 0 to 1, got 99"):
        sl.ema_multi_avg_fn(99)
