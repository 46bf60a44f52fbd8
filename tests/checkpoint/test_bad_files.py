"""A file that is damaged, foreign or for another model raises, and the model stays as it was."""

import json
import os
import pickle

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn

import sparselayers as sl
from sparselayers.checkpoint.encoding import MANIFEST, sealed

METADATA = {"sparselayers_format_version": "1"}


def dense():
    return nn.Sequential(nn.Linear(4, 3), nn.Linear(3, 3), nn.Linear(3, 3))


def pruned():
    model = dense()
    for index in (0, 1):
        model[index] = sl.SparseLinear.from_dense(model[index], 0.5)
    return model


@pytest.fixture
def refused(path, unchanged):
    sl.save(pruned(), path, format=1)

    def check(message, models=None):
        for model in models or (dense(), pruned()):
            with unchanged(model), pytest.raises(sl.CheckpointError, match=message) as caught:
                sl.load(model, path)
            assert str(path) in str(caught.value)

    return check


def test_every_truncation(path, refused):
    raw, models = path.read_bytes(), [dense()]
    for length in [*range(10), *range(10, len(raw), 13), len(raw) - 1]:
        path.write_bytes(raw[:length])
        refused("not a whole safetensors file", models)


def test_a_flipped_bit_in_any_tensor(path, refused):
    raw, models = path.read_bytes(), [dense()]
    for at in range(8 + int.from_bytes(raw[:8], "little"), len(raw)):
        path.write_bytes(raw[:at] + bytes([raw[at] ^ 1 << at % 8]) + raw[at + 1 :])
        refused("checksum|format version", models)


class Bomb:
    def __init__(self, marker):
        self.marker = marker

    def __reduce__(self):
        return os.mkdir, (str(self.marker),)


def test_nothing_is_unpickled(path, refused):
    marker = path.with_name("ran")
    for zipped in (True, False):
        torch.save(Bomb(marker), path, _use_new_zipfile_serialization=zipped)
        refused("got a pickle")
    path.write_bytes(pickle.dumps(Bomb(marker)))
    refused("not a whole safetensors file")
    assert not marker.exists()


def test_other_files(path, refused):
    tensors = load_file(path)
    save_file({k: v.clone() for k, v in tensors.items()}, path, {next(iter(METADATA)): "4"})
    refused("expected format version 1 to 3, got '4'.*upgrade")
    save_file(dense().state_dict(), path)
    refused("expected a file from sl.save")
    path.write_text("version https://git-lfs.github.com/spec/v1\n")
    refused("git lfs pull")
    path.unlink()
    refused("No such file")
    path.mkdir()
    refused("got a folder")


@pytest.mark.parametrize("shape", [[2**40], [2**62, 2**62], [0, 2**62, 2**62], [0, 2**63]])
def test_declared_sizes_are_not_believed(path, refused, shape):
    end = 4 * shape[0] if len(shape) == 1 else 0
    entry = {"dtype": "F32", "shape": shape, "data_offsets": [0, end]}
    header = json.dumps({"__metadata__": METADATA, "0.values": entry}).encode()
    path.write_bytes(len(header).to_bytes(8, "little") + header)
    refused("not a whole safetensors file|damaged")
    path.write_bytes((2**40).to_bytes(8, "little") + header)
    refused("not a whole safetensors file")


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda t, m: m.update(version=4), "upgrade"),
        (lambda t, m: m.update(layers=[]), "layers and aliases"),
        (lambda t, m: m["layers"]["1"].update(kind="conv"), "kinds .*linear.*got 'conv'"),
        (lambda t, m: m["layers"]["1"].update(kind="embedding"), "got a SparseEmbedding"),
        (lambda t, m: m["layers"]["1"].update(shape=[2**40, 3]), "crow_indices"),
        (lambda t, m: m["layers"]["1"].update(shape=[3, 2**40]), r"shape \(3, 3\), got"),
        (lambda t, m: m["layers"]["1"].update(shape=[3.0, 3]), "2 sizes"),
        (lambda t, m: m["layers"].pop("1"), "the model lacks|dense in the file"),
        (lambda t, m: m["aliases"].update(a="nowhere"), "alias 'a'"),
        (lambda t, m: m["aliases"].update({"2.bias": "1.bias"}), "alias '2.bias'"),
        (lambda t, m: t.pop("1.values"), "1.values"),
        (lambda t, m: t.pop("2.bias"), "the file lacks '2.bias'"),
        (lambda t, m: t["1.col_indices"].fill_(3), "below 3, got 3"),
        (lambda t, m: t["1.crow_indices"].fill_(0), "end at 4"),
        (lambda t, m: t.update({"1.values": torch.ones(5)}), r"shape \(4,\), got \(5,\)"),
        (lambda t, m: t.update({"1.values": torch.ones(4).int()}), "got torch.int32"),
        (lambda t, m: t.update({"1.col_indices": torch.ones(4)}), "got torch.float32"),
        (lambda t, m: t.update({"1.weight": torch.ones(3, 3)}), "an empty weight"),
        (lambda t, m: t.update({"2.bias": torch.ones(3).long()}), "got torch.int64"),
    ],
)
def test_inconsistent_files_with_a_correct_checksum(path, refused, edit, message):
    tensors = {key: tensor.clone() for key, tensor in load_file(path).items()}
    manifest = json.loads(bytes(tensors[MANIFEST].tolist()))
    edit(tensors, manifest)
    save_file(sealed(tensors, manifest), path, METADATA)
    refused(message)


class Squashed(nn.Linear):
    def forward(self, x):
        return nn.functional.linear(x, self.weight.tanh(), self.bias)


class Picky(nn.Linear):
    def _load_from_state_dict(self, *args):
        raise KeyError("not today")


@pytest.mark.parametrize(
    ("index", "module", "message"),
    [
        (1, lambda: nn.Linear(3, 5), r"shape \(5, 3\), got a SparseLinear of shape \(3, 3\)"),
        (1, lambda: sl.SparseLinear(7, 3), r"shape \(3, 7\)"),
        (1, lambda: nn.Linear(3, 3, bias=False), "the model lacks '1.bias'"),
        (1, lambda: nn.Embedding(3, 3), "model's Embedding"),
        (1, lambda: nn.ReLU(), "no layer '1'"),
        (1, lambda: nn.LayerNorm(3), "layer '1'"),
        (1, lambda: Squashed(3, 3), "forward"),
        (2, lambda: nn.Linear(3, 4), r"2.weight of shape \(4, 3\), got \(3, 3\)"),
        (2, lambda: sl.SparseLinear(3, 3), "sl.densify"),
        (2, lambda: Picky(3, 3), "not today"),
    ],
)
def test_another_architecture(refused, index, module, message):
    model = dense()
    model[index] = module()
    refused(message, [model])


def test_ties_that_the_file_contradicts(refused):
    weights, biases, modules = dense(), dense(), dense()
    weights[2].weight = weights[1].weight
    biases[2].bias = biases[0].bias
    modules[2] = modules[1]
    refused("2.weight and 1.values are one tensor in the model", [weights])
    refused("0.bias and 2.bias are one tensor in the model", [biases])
    refused("one tensor in the model", [modules])


def test_what_cannot_be_saved_is_refused_before_writing(path):
    class Stateful(nn.Module):
        def get_extra_state(self):
            return {"calls": 3}

    with pytest.raises(TypeError, match="got dict for _extra_state"):
        sl.save(Stateful(), path)
    with pytest.raises(ValueError, match="holds no data"):
        sl.save(nn.Linear(2, 2, device="meta"), path)
    with pytest.raises(TypeError, match=r"expected an nn\.Module"):
        sl.save(dense().state_dict(), path)
    with pytest.raises(IsADirectoryError):
        sl.save(dense(), path.parent)
    damaged = pruned()
    damaged[0].col_indices.data.zero_()
    with pytest.raises(RuntimeError, match="changed in place"):
        sl.save(damaged, path)
    assert not list(path.parent.iterdir())
