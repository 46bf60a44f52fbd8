"""What every kind of layer gets, held against its stock module with masked weights."""

import copy
import json
import pickle

import pytest
import torch
from common import step
from kind_samples import ALL_SAMPLES, EVERYTHING, SAMPLES, batch, masked, masks_of, sample
from torch.testing import assert_close

import sparselayers as sl
from sparselayers.cli import main
from sparselayers.nn.conversion.kinds import KINDS, kind_of
from sparselayers.pruning.training import gradients

VARIANTS = [
    pytest.param(name, marks=pytest.mark.slow) for name in ALL_SAMPLES if name not in SAMPLES
]
every_kind = pytest.mark.parametrize("name", [*SAMPLES, *VARIANTS])
pytestmark = pytest.mark.filterwarnings("error::UserWarning", "ignore:LSTM with projections")


def pruned(name, dtype=torch.float64, **rule):
    model = sample(name, dtype=dtype)
    sl.sparsify(model, {**EVERYTHING, "sparsity": 0.5, **rule})
    return model, masked(sample(name, dtype=dtype), model)


def test_every_kind_has_a_sample():
    multiplying = {kind for kind in KINDS if kind.rule_type and not kind.is_table}
    assert {kind_of(sample(name).layer) for name in ALL_SAMPLES} == multiplying


@every_kind
def test_gradual_pruning_is_masked_training(name):
    model, twin = sample(name), sample(name)
    own, theirs = (torch.optim.AdamW(each.parameters(), 0.05) for each in (model, twin))
    schedule = {"type": "linear", "end": 4, "every": 2}
    pruner = sl.Pruner(model, {**EVERYTHING, "sparsity": 0.75, "schedule": schedule}, own)
    masks = {key: torch.ones_like(twin.get_parameter(key)) for key in masks_of(model)}
    for number in range(1, 6):
        step(model, own, batch(number)), step(twin, theirs, batch(number))
        pruner.step()
        for key, mask in masks.items():
            weight = twin.get_parameter(key).data.mul_(mask)
            if number in (2, 4):
                kept = round(mask.numel() * (1 - 0.75 * number / 4))
                mask *= weight.abs() >= weight.abs().flatten().topk(kept).values[-1]
                weight *= mask
    assert type(sl.densify(model).layer) is type(twin.layer)
    assert list(model.state_dict()) == list(twin.state_dict())
    assert_close(model.state_dict(), twin.state_dict(), rtol=1e-6, atol=1e-6)


@every_kind
@pytest.mark.parametrize("distribution", ["uniform", "global", "erk"])
def test_blocks_and_groups_run_along_the_inputs(name, distribution):
    def inputs_last(key, mask):
        if key == "layer.w2":
            return mask.view(4, 8, 16).mT
        if name == "Conv1D" or name.startswith("transposed"):
            return mask.movedim(0, -1)
        return mask.movedim(1, -1) if is_kernel or name == "llama4" else mask

    is_kernel = hasattr(sample(name).layer, "kernel_size")
    for key, mask in masks_of(pruned(name, structure="2:4")[0]).items():
        assert (inputs_last(key, mask).reshape(-1, 4).sum(1) == 2).all()
    model, twin = pruned(name, structure="1x4", distribution=distribution)
    assert sl.summary(model).sparsity == 0.5
    for key, mask in masks_of(model).items():
        assert set(inputs_last(key, mask).reshape(-1, 4).sum(1).tolist()) <= {0, 4}
    assert_close(model(batch(0)), twin(batch(0)))


@every_kind
def test_rigl_grows_where_the_dense_gradient_is_largest(name, monkeypatch):
    monkeypatch.setattr(gradients, "_CHUNK_ELEMENTS", 1)
    model, regrow = sample(name), {"every": 1, "end": 10**9, "fraction": 0.25}
    pruner = sl.Pruner(model, {**EVERYTHING, "sparsity": 0.75, "regrow": regrow}, None)
    before, twin = masks_of(model), copy.deepcopy(masked(sample(name), model))
    for each in (model, twin):
        each(batch(0)).sin().sum().backward()
    pruner.step()
    for key, mask in masks_of(model).items():
        weight, nnz = twin.get_parameter(key), int(before[key].sum())
        count = round(nnz / 4)
        kept = weight.abs() >= weight.abs().flatten().topk(nnz - count).values[-1]
        slopes = weight.grad.abs() * ~kept
        assert torch.equal(mask, kept | (slopes >= slopes.flatten().topk(count).values[-1])), key


@every_kind
def test_set_resumes_from_state_dicts(name):
    def begin():
        model, regrow = sample(name), {"method": "set", "every": 1, "end": 9}
        optimizer = torch.optim.Adam(model.parameters())
        return (
            model,
            optimizer,
            sl.Pruner(model, {**EVERYTHING, "sparsity": 0.7, "regrow": regrow}, optimizer),
        )

    whole, resumed = begin(), begin()
    step(*whole[:2], batch(0)), whole[2].step()
    for source, target in zip(whole, resumed, strict=True):
        target.load_state_dict(copy.deepcopy(source.state_dict()))
    for run in (whole, resumed):
        step(*run[:2], batch(1)), run[2].step()
    assert_close(resumed[0].state_dict(), whole[0].state_dict(), rtol=0, atol=0)


@every_kind
@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_a_file_loads_and_is_inspected(name, device, tmp_path, capsys):
    model, path = pruned(name)[0], tmp_path / "model"
    sl.save(model, path)
    assert torch.equal(sl.load(sample(name, 1).to(device), path)(batch(0)), model(batch(0)))
    assert main(["inspect", str(path), "--json"]) == 0
    shown = json.loads(capsys.readouterr().out)["layers"]
    rows = sl.summary(model).layers.items()
    assert {key: (row["shape"], row["nnz"]) for key, row in shown.items()} == {
        key: (list(row.shape), row.nnz) for key, row in rows
    }


@every_kind
def test_copies_casts_and_tuning_keep_the_function(name):
    model, twin = pruned(name)
    assert list(sl.tune(model, batch(0))) == list(sl.summary(model).layers)
    copies = [model, copy.deepcopy(model), pickle.loads(pickle.dumps(model))]
    for each in copies:
        assert_close(each(batch(0)), twin(batch(0)))
    single = batch(0, torch.float32)
    assert_close(copies[1].float()(single), twin.float()(single), rtol=1e-4, atol=1e-4)
    with torch.autocast("cpu", torch.bfloat16):
        output = copies[1](single)
    output.float().sum().backward()
    assert_close(output.float(), twin(single), rtol=0.1, atol=0.1)
    assert all(each.grad.dtype == torch.float32 for each in copies[1].parameters())


@every_kind
@pytest.mark.slow
def test_compiled_and_exported_models_stay_right(name):
    torch.compiler.reset()
    (model, twin), input = pruned(name), batch(0).requires_grad_()
    output = torch.compile(model, fullgraph=True, backend="aot_eager")(input)
    expected, upstream = twin(input), torch.randn_like(output)
    assert_close(output, expected)
    assert_close(*(torch.autograd.grad(each, input, upstream) for each in (output, expected)))
    program = torch.export.export(model, (batch(0),))
    assert "sparselayers." in str(program.graph)
    assert_close(program.module()(batch(1)), twin(batch(1)))
