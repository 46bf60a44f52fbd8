"""Subclasses that keep their own forward, against the same class with a masked dense weight."""

import copy
import pickle

import pytest
import torch
from calibration_oracle import mask_of, surgeon
from kind_samples import Conv2dSame, masked
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import prune
from torch.testing import assert_close

import sparselayers as sl

pytestmark = pytest.mark.filterwarnings("error:.*builds the dense", "error:.*a parent reads")


class StaticSamePadding(nn.Conv2d):
    """As in EfficientNet."""

    def __init__(self):
        super().__init__(8, 8, 3, stride=2)
        self.static_padding = nn.ZeroPad2d((0, 1, 0, 1))

    def forward(self, x):
        settings = self.stride, self.padding, self.dilation, self.groups
        return F.conv2d(self.static_padding(x), self.weight, self.bias, *settings)


class WithNorm(nn.Conv2d):
    """As in Detectron2. Its calls leave marks."""

    def __init__(self):
        super().__init__(8, 8, 3, padding=1, padding_mode="reflect")
        self.norm, self.seen = nn.BatchNorm2d(8), []

    def forward(self, x):
        self.seen.append(len(x))
        return self.activate(self.norm(super().forward(x)))

    def activate(self, x):
        return x.relu()


class Causal(nn.ConvTranspose2d):
    def forward(self, x):
        return super().forward(x)[..., :-1]


class Dilated(nn.Conv2d):
    def _conv_forward(self, x, weight, bias):
        return F.conv2d(x, weight.to(x.dtype), bias, dilation=2)


class Spelled(nn.Linear):
    """As in Falcon."""

    def forward(self, input):
        product = input @ self.weight.T
        return product if self.bias is None else product + self.bias


CLASSES = {
    "static": StaticSamePadding,
    "norm": WithNorm,
    "causal": lambda: Causal(8, 8, 3, 2),
    "dilated": lambda: Dilated(8, 8, 2),
    "spelled": lambda: Spelled(8, 8),
    "unbiased": lambda: Spelled(8, 8, bias=False),
}
every_class = pytest.mark.parametrize("name", CLASSES)


def dense(name):
    torch.manual_seed(0)
    return nn.Sequential(CLASSES[name]()).double().eval()


def images():
    return torch.randn(6, 8, 8, 8, generator=torch.Generator().manual_seed(1)).double()


@every_class
def test_the_forward_is_kept_through_copies_and_files(name, tmp_path):
    model, x = dense(name), images()
    assert sl.sparsify(model, 0.75).sparsity == 0.75
    twin = masked(dense(name), model)
    sl.save(model, tmp_path / "file")
    copies = [
        pickle.loads(pickle.dumps(model)),
        sl.load(dense(name), tmp_path / "file"),
        sl.load(dense(name).to("meta"), tmp_path / "file"),
        type(model[0]).__mro__[1].from_dense(twin[0]),
        model[0].to_module(),
    ]
    for each in (model, *copies):
        assert_close(each(x), twin(x))
    assert type(copies[-1]) is type(twin[0])
    for each in (model, twin):
        each(x).sin().sum().backward()
    assert_close(model[0].values.grad, own_entries(model[0], twin[0].weight.grad))


def own_entries(layer, stock):
    stock = stock.transpose(0, 1) if isinstance(layer, Causal) else stock
    return stock.flatten(1)[mask_of(layer.pattern)]


@pytest.mark.parametrize("name", [name for name in CLASSES if name != "causal"])
def test_int8_keeps_it_too(name, tmp_path):
    model, x = dense(name).float(), images().float()
    sl.sparsify(model, 0.5)
    expected = model(x)
    sl.quantize(model)
    assert type(model[0]).__name__.startswith("Int8")
    assert_close(model(x), expected, rtol=0, atol=0.05)
    sl.save(model, tmp_path / "file")
    for each in (sl.load(dense(name).float(), tmp_path / "file"), copy.deepcopy(model)):
        assert torch.equal(each(x), model(x))
    assert type(sl.densify(model)[0]) is type(dense(name)[0])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "is_int8"),
    [("static", True), ("spelled", False), ("causal", False), ("dilated", False)],
)
def test_a_compiled_or_exported_forward_stays_sparse(name, is_int8):
    def backend(graph, _):
        graphs.append(graph.graph)
        return graph

    torch.compiler.reset()
    model, x, graphs = dense(name).float(), images().float(), []
    sl.sparsify(model, 0.75)
    if is_int8:
        sl.quantize(model)
    with torch.no_grad():
        assert_close(torch.compile(model, backend=backend, fullgraph=True)(x), model(x))
        program = torch.export.export(model, (x,))
        assert_close(program.module()(x), model(x))
    for graph in (*graphs, program.graph):
        assert "sparselayers." in str(graph)
        assert not any(word in str(graph) for word in ("conv2d", "matmul", "scatter", "index_put"))


@pytest.mark.parametrize("before", ["dense", "masked", "sparse"])
@pytest.mark.parametrize("name", ["static", "norm", "dilated", "spelled", "unbiased"])
def test_calibration_sees_what_the_weight_is_multiplied_by(name, before):
    model, x = dense(name), images()
    if before == "sparse":
        sl.sparsify(model, 0.0)
    elif before == "masked":
        prune.identity(model[0], "weight")
    patches = {
        "static": lambda: F.unfold(F.pad(x, (0, 1, 0, 1)), 3, stride=2).mT,
        "norm": lambda: F.unfold(F.pad(x, (1,) * 4, "reflect"), 3).mT,
        "dilated": lambda: F.unfold(x, 2, dilation=2).mT,
    }.get(name, lambda: x)().flatten(0, -2)
    sl.sparsify(model, {"sparsity": 0.5, "method": "sparsegpt"}, calibration=[x])
    weight = dense(name)[0].weight.detach().flatten(1)
    _, expected = surgeon(weight, patches, mask_of(model[0].pattern))
    assert_close(model[0].to_dense().flatten(1), expected)


def test_the_trial_leaves_no_mark():
    model, calls = dense("norm"), []
    model[0].norm.register_forward_hook(lambda *_: calls.append(1))
    state = torch.get_rng_state()
    sl.sparsify(model, {"sparsity": 0.5})
    assert (model[0].seen, calls, model[0].norm.num_batches_tracked) == ([], [], 0)
    assert not model[0].norm.training
    assert torch.equal(state, torch.get_rng_state())


def swallowing(self, x):
    try:
        return F.linear(x, self.weight.tanh())
    except Exception:
        return x


@pytest.mark.parametrize(
    ("members", "reason"),
    [
        ({"forward": lambda s, x: F.linear(x, s.weight - s.weight.mean())}, "needs the dense"),
        ({"forward": lambda s, x: x @ (s.weight.T if s.training else -s.weight.T)}, "needs the"),
        ({"forward": lambda s, x: x @ s.weight}, "needs the dense weight"),
        ({"forward": swallowing}, "needs the dense weight"),
        ({"forward": lambda s, x: F.linear(x, s.weight.data.clamp_(-1, 1))}, "read-only"),
        ({"forward": lambda s, x, mask: F.linear(x, s.weight)}, "missing 1 required"),
        ({"forward": Spelled.forward, "train": lambda s, mode: s}, "has its own train"),
        ({"forward": Spelled.forward, "to_dense": lambda s: s}, "has its own to_dense"),
    ],
)
def test_any_other_subclass_stays_dense_and_is_reported(members, reason):
    layer = type("Own", (nn.Linear,), members)(8, 8)
    assert reason in sl.sparsify(layer, 0.5).skipped[""]
    assert not isinstance(layer, sl.SparseModule)
    with pytest.raises(ValueError, match=reason):
        sl.SparseLinear.from_dense(layer)


class Flagged(Conv2dSame):
    doubles = False

    def forward(self, x):
        return F.conv2d(x, 2 * self.weight) if self.doubles else super().forward(x)


def test_a_branch_that_the_trial_missed_is_still_right():
    torch.compiler.reset()
    sl.sparsify(layer := Flagged(8, 8, 3).double(), 0.5)
    layer.doubles, expected = True, F.conv2d(images(), 2 * layer.to_dense())
    with pytest.warns(UserWarning, match="builds the dense"):
        assert_close(layer(images()), expected)
    assert_close(torch.export.export(layer, (images(),)).module()(images()), expected)
