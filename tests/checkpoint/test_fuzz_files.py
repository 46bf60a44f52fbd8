"""A damaged checkpoint loads correctly, or raises CheckpointError and changes nothing.

SPARSELAYERS_FUZZ_CASES sets the number of cases; each is seeded by its index. Damage to bytes is
stopped early by the checksum, so half of the cases edit the contents and seal them again.
"""

import copy
import json
import os
import random

import pytest
import torch
from common import containers
from int8_oracle import assert_near
from safetensors.torch import load_file, save
from torch import nn

import sparselayers as sl
from sparselayers.checkpoint.encoding import CHECKSUM, MANIFEST, sealed

CASES = int(os.environ.get("SPARSELAYERS_FUZZ_CASES", 500))
NUMBERS = [-1, 0, 1, 2, 3, 5, 255, 2**16, 2**31 - 1, 2**31, 2**40, 2**62, 2**63, 2**64, 10**400]
JSON_VALUES = [*NUMBERS, None, True, 0.5, float("nan"), "", "bmm", "embedding", "\ud800", "F4"]
JSON_VALUES += ["linear.values", "linear.col_indices", "bag.crow_indices", "BOOL", "I32", "F8_E5M2"]
JSON_VALUES += ["bitmask", "gaps", "int8", "table.weight", "head.weight", [1, 2], [2, 1], [4, 40]]
JSON_VALUES += [[], {}, [[]], [0, 2**62, 2**62], [2**40, 0], [4, 5], [1, 1, 1], {"kind": []}]
DTYPES = [torch.bool, torch.int8, torch.uint8, torch.int16, torch.uint16, torch.int32, torch.uint32]
DTYPES += [torch.int64, torch.uint64, torch.float16, torch.float64, torch.float8_e4m3fn]


def build():
    model = nn.ModuleDict(
        {
            "linear": nn.Linear(5, 4),
            "bag": nn.EmbeddingBag(4, 5),
            "bmm": sl.SparseBmm(2, 2, 5, sparsity=0.5),
            "table": nn.Embedding(3, 2),
            "head": nn.Linear(2, 3),
            "wide": nn.Linear(40, 4),
            "conv": nn.Conv1d(4, 2, 3),
        }
    )
    model.head.weight = model.table.weight
    return model


def damage_json(rng, data, names):
    node = rng.choice(list(containers(data)))
    keys = list(node) if isinstance(node, dict) else range(len(node))
    value = copy.deepcopy(rng.choice(JSON_VALUES if rng.random() < 0.8 else list(containers(data))))
    action = rng.randrange(5)
    if keys and action == 0:
        del node[rng.choice(keys)]
    elif keys and action < 4:
        node[rng.choice(keys)] = value
    elif isinstance(node, dict):
        node[rng.choice([*names, "", "head", "table", "a.b"])] = value
    else:
        node.append(value)


def damage_bytes(rng, raw):
    raw = bytearray(raw)
    at = rng.randrange(len(raw))
    action = rng.randrange(5)
    if action == 0:
        del raw[at : at + rng.choice([1, 8, 10**6])]
    elif action == 1:
        raw[at:at] = rng.randbytes(rng.choice([1, 4, 64]))
    elif action == 2:
        raw[:8] = (rng.choice(NUMBERS) % 2**64).to_bytes(8, "little")
    else:
        raw[at] ^= rng.randrange(1, 256)
    return bytes(raw)


def damage_header(rng, raw):
    end = 8 + int.from_bytes(raw[:8], "little")
    header = json.loads(raw[8:end])
    damage_json(rng, header, list(header))
    text = json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + raw[end:]


def damage_contents(rng, clean, format):
    tensors = {key: value.clone() for key, value in clean.items() if key != CHECKSUM}
    manifest = json.loads(bytes(tensors.pop(MANIFEST).tolist()))
    key, other = rng.choice(list(tensors)), rng.choice(list(tensors))
    tensor, action = tensors[key], rng.randrange(9)
    if action == 0:
        del tensors[key]
    elif action == 1:
        tensors[key] = tensor.to(rng.choice(DTYPES))
    elif action == 2:
        tensors[key] = rng.choice([tensor[1:], tensor[None], tensor[:0], tensors[other]]).clone()
    elif action == 3:
        del tensors[key]
        manifest["aliases"][key] = other
    elif action < 6:
        key = rng.choice([key for key in tensors if key.endswith(("indices", "bitmask", "gaps"))])
        indices = tensors[key].long()
        indices[rng.randrange(len(indices))] = rng.choice(NUMBERS[:12])
        tensors[key] = indices.to(rng.choice([torch.int64, tensors[key].dtype]))
    else:
        damage_json(rng, manifest, list(tensors))
    return save(sealed(tensors, manifest), {"sparselayers_format_version": str(format)})


def fingerprint(model):
    return {key: tensor.tolist() for key, tensor in model.state_dict().items()}


def check_products(model):
    x = torch.randn(2, 5)
    expected = x @ model.linear.to_dense().t() + model.linear.bias
    torch.testing.assert_close(model.linear(x), expected)
    torch.testing.assert_close(model.bmm(x), (model.bmm.to_dense() @ x[..., None])[..., 0])
    torch.testing.assert_close(model.bag(torch.arange(4)[:, None]), model.bag.to_dense())
    for layer, input in ((model.wide, torch.randn(2, 40)), (model.conv, torch.randn(2, 4, 5))):
        input = input.to(layer.weight.dtype)
        assert_near(layer(input), sl.densify(copy.deepcopy(layer))(input))


@pytest.mark.filterwarnings("ignore:sl.quantize leaves", "ignore:in format 1")
@pytest.mark.parametrize("format", [1, 2])
@pytest.mark.slow
def test_only_checkpoint_errors_come_out(path, format):
    saved = build()
    if format == 2:  # gaps, blocks and a dense copy in int8, beside bitmasks in float
        blocks = torch.tensor([[1, 0, 1], [0, 1, 1]]).bool()[:, None].expand(2, 4, 3)
        sl.sparsify(saved, {"targets": "wide", "sparsity": 0.95}, masks={"conv": blocks})
        linear = saved.pop("linear")
        sl.quantize(saved, dense=True).linear = linear
    saved.linear = sl.SparseLinear.from_dense(saved.linear, 0.5)
    saved.bag = sl.SparseEmbeddingBag.from_dense(saved.bag, 0.5)
    sl.save(saved, path, format=format)
    raw, clean = path.read_bytes(), {k: v.clone() for k, v in load_file(path).items()}
    model, refused = build(), 0
    for seed in range(CASES):
        rng = random.Random(seed)
        resealed = seed % 2
        damage = damage_bytes if seed % 4 else damage_header
        path.write_bytes(damage_contents(rng, clean, format) if resealed else damage(rng, raw))
        before = fingerprint(model)
        try:
            sl.load(model, path)
        except sl.CheckpointError:
            assert fingerprint(model) == before, f"case {seed} changed the model"
            refused += 1
            continue
        except Exception as error:
            raise AssertionError(f"case {seed} raised {type(error).__name__}") from error
        assert resealed or fingerprint(model) == fingerprint(saved), f"case {seed} was misread"
        check_products(model)
        model = build() if rng.random() < 0.5 else model
    print(f"format {format}: {refused} of {CASES} refused")
    assert refused > CASES * 0.8
