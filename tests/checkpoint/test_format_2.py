"""Bitmasks, gaps and int8 layers in files."""

import json
import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from int8_oracle import QUANTIZABLE, pruned_sample
from kind_samples import SAMPLES, batch, sample
from safetensors.torch import load_file, save_file
from torch import nn
from torch.testing import assert_close

import sparselayers as sl
from sparselayers.checkpoint.encoding import MANIFEST, sealed
from sparselayers.checkpoint.masks import smallest_form

X = batch(1, torch.float32)


def contents(path):
    tensors = {key: tensor.clone() for key, tensor in load_file(path).items()}
    return tensors, json.loads(bytes(tensors[MANIFEST].tolist()))


def mask_by_the_manual(encoding, data, shape, block):
    grid = [size // length for size, length in zip(shape, block, strict=True)]
    kept, at = np.zeros(math.prod(grid), int), 0
    for number, item in enumerate(data.tolist()):
        if encoding == "bitmask":
            kept[[8 * number + bit for bit in range(8) if item >> bit & 1]] = 1
        elif item == torch.iinfo(data.dtype).max:
            at += item
        else:
            kept[at + item], at = 1, at + item + 1
    return torch.from_numpy(np.kron(kept.reshape(grid), np.ones(block, int))).bool()


@given(
    st.lists(st.tuples(st.integers(1, 40), st.integers(1, 4)), min_size=2, max_size=3),
    st.sampled_from([0, 0.0005, 0.004, 0.05, 0.5, 1]),
)
def test_any_mask_comes_back(axes, density):
    grid, block = zip(*axes, strict=True)
    mask = torch.kron(torch.rand(grid) < density, torch.ones(block, dtype=torch.bool))
    form = smallest_form(mask)
    assert form.data.nbytes <= math.ceil(math.prod(grid) / 8)
    assert torch.equal(mask_by_the_manual(form.encoding, form.data, form.shape, form.block), mask)
    assert torch.equal(form.to_mask(), mask)
    assert torch.equal(form.to_positions(), mask.flatten().nonzero()[:, 0])
    assert form.count() == mask.sum()


@pytest.mark.parametrize("gap", [254, 255, 256, 510, 65_534, 65_535, 65_536])
def test_gaps_at_the_limits_of_their_dtype(gap):
    mask = (torch.arange(3 * gap + 4) % (gap + 1) == gap)[None]
    form = smallest_form(mask)
    assert (form.encoding, form.count()) == ("gaps", 3)
    assert torch.equal(mask_by_the_manual("gaps", form.data, form.shape, form.block), mask)
    assert torch.equal(form.to_mask(), mask)


@pytest.mark.parametrize("name", SAMPLES)
def test_float_layers_of_every_kind(name, path):
    sl.save(model := pruned_sample(name), path)
    assert not any(key.endswith("indices") for key in load_file(path))
    loaded = sl.load(sample(name, 1, torch.float32), path)
    assert_close(loaded.state_dict(), model.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("name", QUANTIZABLE)
def test_int8_layers_load_into_any_form_of_the_model(name, path):
    sl.save(model := sl.quantize(pruned_sample(name)), path)
    dense, hollow = sample(name, 1, torch.float32), sample(name, 1).to("meta")
    for fresh in (dense, hollow, pruned_sample(name, 1), sl.quantize(pruned_sample(name, 1))):
        assert torch.equal(sl.load(fresh, path)(X), model(X))
        assert_close(fresh.state_dict(), model.state_dict(), rtol=0, atol=0)
    assert sl.load(sample(name, 1), path)(X.double()).dtype == torch.float64
    with pytest.raises(RuntimeError, match="size mismatch"):
        sample(name).load_state_dict(load_file(path), strict=False)


@pytest.mark.parametrize(
    ("rule", "encoding", "block", "bits"),
    [
        ({"sparsity": 0.5}, "bitmask", [1, 1, 1], 1),
        ({"sparsity": 0.9}, "gaps", [1, 1, 1], 0.81),
        ({"sparsity": 0.7, "structure": "1x4"}, "bitmask", [1, 4, 1], 0.25),
        ({"sparsity": 0.95, "structure": "4x1"}, "gaps", [4, 1, 1], 0.11),
    ],
)
def test_an_int8_layer_is_stored_as_the_manual_says(rule, encoding, block, bits, path):
    sl.sparsify(layer := nn.Conv1d(32, 16, 3), {"types": "Conv", **rule})
    sl.save(sl.quantize(layer), path)
    tensors, manifest = contents(path)
    entry = {"kind": "conv1d", "shape": [16, 32, 3], "positions": encoding, "block": block}
    assert manifest == {"version": 2, "layers": {"": entry | {"quantized": "int8"}}, "aliases": {}}
    assert 8 * tensors[encoding].nbytes <= bits * 16 * 32 * 3
    weight = torch.zeros(16, 32, 3)
    weight[mask_by_the_manual(encoding, tensors[encoding], [16, 32, 3], block)] = tensors[
        "values"
    ].float()
    assert torch.equal(weight * tensors["scales"][:, None, None], layer.to_dense())


@pytest.mark.parametrize(
    ("sparsity", "format", "version"),
    [(0.8, None, 1), (0.95, None, 1), (0.78, None, 2), (0.7, 1, 1), (0.9, 2, 2)],
)
def test_which_format_is_written(sparsity, format, version, path):
    sl.sparsify(layer := nn.Linear(67, 33), sparsity)
    sl.save(layer, path, format=format)
    tensors, manifest = contents(path)
    assert (manifest["version"], "col_indices" in tensors) == (version, version == 1)
    assert sl.load(nn.Linear(67, 33), path).pattern == layer.pattern


def test_each_float_layer_takes_its_smaller_form(path):
    def build(last):
        return nn.ModuleList([sl.SparseLinear(64, 64, sparsity=s) for s in (0.1, 0.1, 0.95, last)])

    sl.save(model := build(0.999), path)
    forms = [entry.get("positions") for entry in contents(path)[1]["layers"].values()]
    assert forms == ["bitmask", "bitmask", "gaps", None]
    assert_close(sl.load(build(0.5), path).state_dict(), model.state_dict())


def test_what_format_1_cannot_do(path):
    layer = sl.SparseLinear(64, 64, sparsity=0.4, dtype=torch.bfloat16)
    with pytest.warns(match="more than the 8,192 of dense.*Leave out `format`"):
        sl.save(layer, path, format=1)
    before = path.read_bytes()
    with pytest.raises(ValueError, match="format 1 cannot hold a quantised model"):
        sl.save(sl.quantize(layer), path, format=1)
    for format in (4, "1", True):
        with pytest.raises(ValueError, match="expected format to be 1, 2"):
            sl.save(layer, path, format=format)
    assert path.read_bytes() == before
    with pytest.raises(sl.CheckpointError, match="float in the file and int8 in the model"):
        sl.load(layer, path)


def dense():
    return nn.Sequential(nn.Linear(6, 3), nn.Linear(40, 4), nn.Linear(6, 3))


def as_float(tensors, manifest):
    del manifest["layers"]["1"]["quantized"], tensors["1.scales"]
    tensors["1.values"] = tensors["1.values"].float()
    manifest["layers"]["1"]["shape"] = [2**40, 40]


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda t, m: m.update(version=1), "crow_indices"),
        (lambda t, m: m["layers"]["0"].update(positions="runs"), "bitmask or gaps.*upgrade"),
        (lambda t, m: m["layers"]["0"].update(quantized="int4"), "int4.*upgrade"),
        (lambda t, m: m["layers"]["0"].update(kind="embedding"), "can be in int8"),
        (lambda t, m: m["layers"]["0"].update(block=[1, 4]), "block that divides"),
        (lambda t, m: m["layers"]["0"].update(block=[0, 1]), "block that divides"),
        (lambda t, m: m["layers"]["0"].update(shape=[3, 2**40]), "bitmask of 412316860416 bytes"),
        (lambda t, m: m["layers"]["0"].update(shape=[2**62, 2**62]), "positions, got shape"),
        (lambda t, m: m["layers"]["1"].update(shape=[4, 2**40]), r"shape \(4, 40\), got"),
        (lambda t, m: m["layers"]["1"].update(shape=[2**40, 40]), "scales of shape"),
        (lambda t, m: m["layers"]["1"].update(copy_of="2.weight"), "float weight '2.weight'"),
        (lambda t, m: m["layers"]["1"].update(copy_of="1.weight"), "float weight '1.weight'"),
        (as_float, "as many values as its"),
        (lambda t, m: t["0.bitmask"][-1:].fill_(128), "no bit after the first 18"),
        (lambda t, m: t["2.bitmask"].zero_(), r"values of shape \(0,\)"),
        (lambda t, m: t["1.gaps"].fill_(254), "gaps within 160"),
        (lambda t, m: t["0.scales"].fill_(torch.inf), "finite scales"),
        (lambda t, m: t.update({"0.values": t["0.values"].float()}), "torch.int8"),
        (lambda t, m: t.update({"2.values": t["0.values"].clone()}), "got torch.int8"),
        (lambda t, m: t.update({"0.bitmask": t["0.bitmask"].int()}), "vector of torch.uint8"),
        (lambda t, m: t.update({"0.weight": torch.empty(0).int()}), "empty weight"),
        (lambda t, m: t.update({"2.col_indices": torch.empty(0)}), "no '2.col_indices'"),
        (lambda t, m: t.pop("2.bias"), "the file lacks '2.bias'"),
    ],
)
def test_inconsistent_files_with_a_correct_checksum(edit, message, path, unchanged):
    model = dense()
    for index, sparsity in enumerate((0.5, 0.95, 0.5)):
        model[index] = sl.SparseLinear.from_dense(model[index], sparsity)
    sl.quantize(model[0]), sl.quantize(model[1])
    sl.save(model, path)
    tensors, manifest = contents(path)
    edit(tensors, manifest)
    save_file(sealed(tensors, manifest), path, {"sparselayers_format_version": "2"})
    for target in (dense(), model):
        with unchanged(target), pytest.raises(sl.CheckpointError, match=message):
            sl.load(target, path)


def test_a_module_under_two_names_is_int8_under_both(path, unchanged):
    model, shared = dense(), dense()
    shared[2] = shared[0]
    for index, message in ((0, "all or none"), (2, "differs under")):
        sl.quantize(model[index], dense=True)
        sl.save(model, path)
        with unchanged(shared), pytest.raises(sl.CheckpointError, match=message):
            sl.load(shared, path)
    model[2] = model[0]
    sl.save(model, path)
    assert torch.equal(sl.load(shared, path)[2].packed, model[0].packed)
