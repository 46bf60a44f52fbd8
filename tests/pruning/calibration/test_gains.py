"""ADMM spends its weights on the rows whose errors the block passes on."""

import copy

import pytest
import torch
from calibration_oracle import correlated, mask_of
from torch import nn
from torch.testing import assert_close

import sparselayers as sl
from sparselayers.pruning.methods.moments import Moments

ADMM = {"sparsity": 0.5, "method": "admm", "types": "all"}


class Block(nn.Module):
    """The second half of its hidden units hardly reaches the output."""

    def __init__(self, between=torch.relu_):
        super().__init__()
        self.up, self.down, self.between = nn.Linear(32, 16), nn.Linear(16, 32), between
        self.down.weight.data[:, 8:] *= 0.01

    def forward(self, x):
        return x + self.down(self.between(self.up(x)))


def kept_by_half(layer):
    return [int(half.sum()) for half in mask_of(layer.pattern).chunk(2)]


@pytest.mark.parametrize("is_frozen", [False, True])
def test_rows_that_the_block_ignores_lose_their_weights(is_frozen):
    model = nn.Sequential(Block(), Block()).requires_grad_(not is_frozen)
    sl.sparsify(model, ADMM, calibration=torch.randn(256, 32).split(64))
    for block in model:
        used, ignored = kept_by_half(block.up)
        assert used > 4 * ignored
    assert all(each.grad is None and each.requires_grad != is_frozen for each in model.parameters())


def test_a_block_without_a_backward_pass_treats_its_rows_alike():
    model = nn.Sequential(*(Block(lambda x: x.sigmoid().mul_(2)) for _ in "ab"))
    sl.sparsify(model, ADMM, calibration=torch.randn(256, 32).split(64))
    used, ignored = kept_by_half(model[0].up)
    assert used < 1.5 * ignored


def test_lack_of_memory_is_not_taken_for_a_missing_backward_pass():
    def greedy(x):
        if x.requires_grad:
            x.register_hook(lambda gradient: torch.empty(2**58))
        return x

    model = nn.Sequential(Block(greedy), Block(greedy))
    with pytest.raises(RuntimeError, match="memory"):
        sl.sparsify(model, ADMM, calibration=[torch.randn(64, 32)])


@pytest.mark.parametrize("is_nested", [False, True])
def test_a_channel_counts_as_its_norm_scales_it(is_nested):
    def layers():
        conv, norm = nn.Conv2d(8, 16, 3, padding=1), nn.BatchNorm2d(16)
        norm.weight.data[8:] = 0.01
        return [conv, norm, nn.Conv2d(16, 8, 1)]

    blocks = [nn.Sequential(*layers()) for _ in "ab"] if is_nested else layers()
    model = nn.Sequential(*blocks).eval()
    sl.sparsify(model, ADMM, calibration=[torch.randn(8, 8, 6, 6)])
    used, ignored = kept_by_half(model[0][0] if is_nested else model[0])
    assert used > 4 * ignored


def test_nearly_constant_inputs_keep_their_variance():
    rows = torch.cat([correlated(20_000, 8), 30 + 0.2 * torch.randn(20_000, 8)], dim=1)
    moments = Moments(16, True, rows)
    for chunk in rows.split(50):
        moments.add(chunk)
    exact = rows.double()
    centred = exact - exact.mean(0)
    assert_close(moments.hessian().double(), exact.t() @ exact, rtol=1e-4, atol=20)
    found = moments.arranged(is_centred=True).hessian().double()
    assert_close(found[8:, 8:], (centred.t() @ centred)[8:, 8:], rtol=0, atol=0.1)


def test_constant_inputs_do_not_spoil_the_fit():
    dense = nn.Linear(64, 8)
    rows = torch.cat([correlated(4000, 16), (torch.rand(48) * 9).expand(4000, -1)], dim=1)
    model = copy.deepcopy(dense)
    sl.sparsify(model, {"sparsity": 0.5, "method": "admm"}, calibration=rows.split(10))
    assert_close(model(rows), dense(rows), rtol=0, atol=0.02 * dense(rows).std(0).mean().item())
