"""The code that Apple's GPU takes, run on the CPU, may use only what torch has for MPS."""

import contextlib
import functools
import traceback
from importlib.resources import files

import pytest
import torch
import yaml
from gpu_samples import INT8_KINDS, KINDS, input_on, sparse_sample, step
from kind_samples import batch
from pretend_gpu import Waits, pretend, tensors_in, waits
from torch import nn

import sparselayers as sl
from sparselayers import functional as SF
from sparselayers.ops.backends import BACKENDS, choice

MPS = torch.device("mps")
pytestmark = pytest.mark.filterwarnings("ignore:pruning leaves the model")


@functools.cache
def not_on_mps():
    """The operations that have a kernel for the CPU, and none that MPS can use."""
    text = (files("torchgen") / "packaged/ATen/native/native_functions.yaml").read_bytes()
    entries = {each["func"].partition("(")[0]: each for each in yaml.load(text, yaml.CSafeLoader)}

    def is_missing(entry):
        own = {key.strip() for keys in entry.get("dispatch", ()) for key in keys.split(",")}
        if any(key == "MPS" or key.startswith("Composite") for key in own):
            return False
        delegate = entries.get(entry.get("structured_delegate"))
        return "CPU" in own or (delegate is not None and is_missing(delegate))

    missing = {name for name, entry in entries.items() if is_missing(entry)}
    # torch itself picks these, and only for a CPU.
    return {name for name in missing if not ("for_cpu" in name or "mkldnn" in name)}


@contextlib.contextmanager
def on_mps():
    faults, track_host = set(), Waits.saw

    def saw(self, func, args, kwargs, result):
        name = func.name().removeprefix("aten::")
        given = [each for each in tensors_in([args, kwargs]) if not self.is_on_host(each)]
        if given and name.startswith("_assert_async") and name in not_on_mps():
            raise NotImplementedError(name)  # which the package must catch
        made = tensors_in(result)
        is_widened = {each.dtype for each in made} - {each.dtype for each in given} == {
            torch.double
        }
        is_csr = any(each.layout == torch.sparse_csr for each in made)
        if is_csr or (given and (name in not_on_mps() or is_widened)):
            stack = [
                each for each in traceback.extract_stack() if "/sparselayers/" in each.filename
            ]
            faults.update(f"{name} in {each.filename}:{each.lineno}" for each in stack[-1:])
        track_host(self, func, args, kwargs, result)

    with pytest.MonkeyPatch.context() as patch:
        pretend(patch, choice.default_backend(MPS))
        patch.setattr(torch.Tensor, "is_mps", property(lambda _: True))
        patch.setattr(Waits, "saw", saw)
        with waits(torch.device("cpu")):
            yield
    assert not faults


def test_the_imitation_notices_a_csr_product():
    with pytest.raises(AssertionError, match="sparse"), on_mps(), sl.use_backend("torch"):
        sl.SparseLinear(8, 8)(torch.randn(2, 8))
    assert "take" in not_on_mps()
    assert BACKENDS["torch"].why_missing(MPS)


@pytest.mark.parametrize("name", KINDS)
def test_a_step_of_every_kind(name):
    with on_mps():
        step(sparse_sample(name, "cpu", 0.9), input_on("cpu"))


@pytest.mark.parametrize("name", INT8_KINDS[:3])
def test_int8(name):
    with on_mps():
        model = sl.quantize(sparse_sample(name, "cpu"), calibration=[batch(0, torch.float32)])
        model(batch(1, torch.float32))


@pytest.mark.parametrize(
    "rule",
    [
        {"regrow": {"method": "set", "every": 1, "end": 9}},
        {"regrow": {"method": "rigl", "every": 1, "end": 9}},
        {"schedule": {"end": 2, "every": 1}, "structure": "2x2", "distribution": "global"},
        {"schedule": {"end": 2, "every": 1}, "method": "movement"},
        {"structure": "2:4", "sparsity": 0.5},
        {"method": "random", "distribution": "erk"},
        {"method": lambda weight: weight.grad.abs()},
        {"method": "wanda", "distribution": "sensitivity"},
        {"method": "sparsegpt"},
        {"method": "admm", "reconstruct": {"epochs": 1}},
    ],
)
@pytest.mark.filterwarnings("ignore:the Pruner has no use")
def test_pruning_while_training(rule):
    blocks = (nn.Sequential(nn.Linear(16, 16), nn.Tanh()) for _ in range(2))
    model, x = nn.Sequential(*blocks), batch(0, torch.float32)
    optimizer = torch.optim.AdamW(model.parameters())
    step(model, x)
    optimizer.step()
    with on_mps():
        pruner = sl.Pruner(model, {"sparsity": 0.8, **rule}, optimizer, calibration=[x])
        for _ in range(2):
            step(model, x)
            optimizer.step()
            pruner.step()
        model.load_state_dict(model.state_dict())
        assert sl.summary(model).sparsity >= 0.5
        sl.densify(model)


def test_the_functions():
    pattern = sl.SparsityPattern.window(8, 1)
    values, x = torch.randn(pattern.nnz, requires_grad=True), torch.randn(8, 8, requires_grad=True)
    with on_mps():
        a = sl.SparseMatrix(pattern, values)
        results = [SF.mm(a, x, reduce=how) for how in ("sum", "mean", "max")]
        results += [SF.softmax(a) @ x, SF.attention(x, x, x, pattern), a.sum(0)]
        results.append(SF.sparse_mm_dense(x * (x > 2), x))
        sum(each.sum() for each in results).backward()
