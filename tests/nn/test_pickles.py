"""A pickle names only public classes, so that the modules of the package may move."""

import io
import pickle

import pytest
import torch
from int8_oracle import QUANTIZABLE, pruned_sample
from kind_samples import SAMPLES

import sparselayers as sl


def names_in(thing):
    found = set()

    class Recorder(pickle.Unpickler):
        def find_class(self, module, name):
            found.add((module, name))
            return super().find_class(module, name)

    Recorder(io.BytesIO(pickle.dumps(thing))).load()
    return {each for each in found if each[0].startswith("sparselayers")}


def assert_public(thing):
    assert names_in(thing)
    assert names_in(thing) <= {("sparselayers", name) for name in sl.__all__}


@pytest.mark.parametrize("name", SAMPLES)
def test_layers(name):
    assert_public(model := pruned_sample(name))
    if name in QUANTIZABLE:
        assert_public(sl.quantize(model))


def test_a_head_that_is_a_copy_of_its_table():
    model = torch.nn.Sequential(torch.nn.Embedding(24, 16), torch.nn.Linear(16, 24, False))
    model[1].weight = model[0].weight
    assert_public(sl.quantize(model, dense=True))


def test_other_objects():
    layer = sl.SparseLinear(16, 16, sparsity=0.5)
    pruner = sl.Pruner(layer, {"sparsity": 0.9, "schedule": {"end": 4, "every": 1}}, None)
    report = sl.sparsify(torch.nn.Linear(16, 16), 0.9, calibration=torch.randn(200, 16))
    assert pickle.loads(pickle.dumps(report)) == report
    for each in (layer.pattern, sl.as_sparse(torch.eye(3).to_sparse()), pruner, report):
        assert_public(each)
