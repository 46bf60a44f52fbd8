"""Exported files in the real ONNX Runtime, against masked dense twins."""

import copy
import sys

import onnx
import onnx_ir
import onnxruntime
import pytest
import torch
import transformers as hf
from kind_samples import EVERYTHING, SAMPLES, Sample, batch, masked, routed, sample
from torch import nn
from torch.testing import assert_close
from transformers.models.gpt_oss.modeling_gpt_oss import GptOssExperts

import sparselayers as sl
from sparselayers.nn.conversion.convert import as_stock

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")


def run(path, *inputs):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    feed = {each.name: x.numpy() for each, x in zip(session.get_inputs(), inputs, strict=True)}
    return [torch.from_numpy(output) for output in session.run(None, feed)]


def operators(path):
    return {node.op_type for node in onnx.load(path).graph.node}


class EveryKind(nn.ModuleDict):
    """One model, since each export takes seconds."""

    def __init__(self):
        super().__init__({name: sample(name, dtype=torch.float32) for name in SAMPLES})
        self["lstm"].layer = nn.LSTM(16, 8, 2)  # ONNX's has no projection
        self.table, self.bag = nn.Embedding(40, 16, 0), nn.EmbeddingBag(40, 16)
        self.head = nn.Linear(16, 40, bias=False)
        self.head.weight = self.table.weight

    def forward(self, x, ids):
        return *(self[name](x) for name in SAMPLES), self.head(self.table(ids)), self.bag(ids)


@pytest.mark.slow
def test_every_kind_is_exported_and_the_model_is_left_as_it_was(tmp_path):
    dense, inputs = EveryKind().eval(), (batch(0, torch.float32), torch.randint(40, (3, 5)))
    model = copy.deepcopy(dense)
    rules = [{"types": ["all", "Embedding", "EmbeddingBag"], "sparsity": 0.7}]
    sl.sparsify(model, {"prune": [*rules, {"targets": "grouped.layer", "sparsity": 0.7}]})
    before = [(type(each), vars(each)) for each in model.modules()]
    sl.export_onnx(model, inputs, tmp_path / "model.onnx")
    for each, (cls, attributes) in zip(model.modules(), before, strict=True):
        assert type(each) is cls
        assert not getattr(each, "_sparse_weights", None) or vars(each) is attributes
    inputs = (batch(1, torch.float32), torch.randint(40, (3, 5)))  # another routing too
    expected = masked(dense, model)(*inputs)
    assert_close(run(tmp_path / "model.onnx", *inputs), list(expected), atol=1e-4, rtol=1e-4)
    assert_close(model(*inputs), expected, atol=1e-4, rtol=1e-4)


def test_the_exported_form_of_transposed_experts_with_biases():
    sizes = {"hidden_size": 16, "intermediate_size": 8, "num_local_experts": 4}
    dense = Sample(GptOssExperts(hf.GptOssConfig(**sizes, experts_implementation="eager")), routed)
    for parameter in dense.parameters():
        nn.init.normal_(parameter, std=0.3)
    model, x = copy.deepcopy(dense), batch(0, torch.float32)
    sl.sparsify(model, {**EVERYTHING, "sparsity": 0.6})
    expected = masked(dense, model)(x)
    with as_stock(model, with_values=True):
        assert_close(model(x), expected)


def encoder():
    sizes = {"dim": 128, "hidden_dim": 512, "n_heads": 2, "n_layers": 1, "vocab_size": 1000}
    model = hf.DistilBertForSequenceClassification(hf.DistilBertConfig(**sizes))
    return model, lambda rows: torch.randint(1000, (rows, 2 * rows)), {0: "batch", 1: "length"}


def resnet():
    sizes = {"embedding_size": 16, "hidden_sizes": [96, 128], "depths": [1, 1]}
    model = hf.ResNetForImageClassification(hf.ResNetConfig(**sizes, layer_type="basic"))
    model(torch.randn(4, 3, 32, 32))  # so that the norms have statistics
    return model, lambda rows: torch.randn(rows, 3, 32, 32), {0: "batch"}


@pytest.mark.slow
@pytest.mark.parametrize("build", [encoder, resnet])
def test_a_small_file_that_takes_other_sizes(build, tmp_path):
    dense, make_input, axes = build()
    model, path = copy.deepcopy(dense.eval()), tmp_path / "model.onnx"
    types = ["all", "Embedding"] if build is encoder else "all"
    sl.sparsify(model, {"types": types, "sparsity": 0.9})
    sl.export_onnx(model, (make_input(2),), path, dynamic_shapes=(axes,))
    onnx.checker.check_model(path, full_check=True)
    assert path.stat().st_size < 0.35 * sum(each.nbytes for each in dense.parameters())
    input = make_input(3)
    assert_close(run(path, input)[0], masked(dense, model)(input).logits, atol=1e-6, rtol=1e-4)


@pytest.mark.sweep
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_other_tools_check_read_and_fold_the_weights(dtype, tmp_path):
    model = nn.Sequential(sl.SparseLinear(400, 500, sparsity=0.9), nn.Linear(500, 400)).eval()
    model[1].weight.data[1:-1] = 0  # more zeros in a row than 16 bits can count
    path, again, x = tmp_path / "model.onnx", tmp_path / "again.onnx", torch.randn(2, 400).to(dtype)
    sl.export_onnx(model.to(dtype), (x,), path)
    onnx.checker.check_model(path, full_check=True)
    assert path.stat().st_size < (20_000 + 1000) * (dtype.itemsize + 2)
    onnx_ir.save(onnx_ir.load(path), again)
    if dtype == torch.float32:
        assert_close(run(again, x), [model(x)])
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath = str(folded := tmp_path / "folded.onnx")
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    onnxruntime.InferenceSession(again, options, providers=["CPUExecutionProvider"])
    assert "ScatterElements" in operators(again) - operators(folded)
    weights = onnx_ir.load(folded).graph.initializers.values()
    matrices = {
        each.const_value.shape[0]: each.const_value.numpy()
        for each in weights
        if len(each.const_value.shape) == 2
    }
    assert torch.equal(torch.tensor(matrices[500]).to(dtype), model[0].to_dense())
    assert torch.equal(torch.tensor(matrices[400]).to(dtype), model[1].weight)


@pytest.mark.parametrize("dynamo", [True, False])
def test_torchs_own_exporter_takes_linear_layers_and_convolutions(dynamo, tmp_path):
    dense = nn.Sequential(nn.Conv2d(4, 6, 3, (1, 2), (2, 1), groups=2), nn.Linear(4, 9)).eval()
    model, path, x = copy.deepcopy(dense), tmp_path / "model.onnx", torch.randn(3, 4, 8, 8)
    sl.sparsify(model, {"targets": ["0", "1"], "sparsity": 0.8})
    assert not model[1].pattern.crow_indices.diff().all()  # some rows are empty
    sizes = {"dynamic_shapes": ({0: "n"},)} if dynamo else {"dynamic_axes": {"x": {0: "n"}}}
    torch.onnx.export(
        model, (x[:2],), path, input_names=["x"], dynamo=dynamo, verbose=False, **sizes
    )
    assert_close(run(path, x), [masked(dense, model)(x)])


@pytest.mark.parametrize("dynamo", [True, False])
def test_dense_weights_for_other_tools(dynamo, tmp_path):
    model = nn.Sequential(sl.SparseLinear(16, 16), sl.SparseBmm(4, 5, 8, sparsity=0.5)).eval()
    x, (first, second) = batch(0, torch.float32), model
    int8 = sl.quantize(sl.SparseLinear(16, 16)).eval()
    with pytest.raises(RuntimeError, match=r"sl\.export_onnx" if dynamo else "sparselayers::"):
        torch.onnx.export(int8, (x,), tmp_path / "model.onnx", dynamo=dynamo, verbose=False)
    sl.export_onnx(model, (x,), tmp_path / "model.onnx", sparse=False, dynamo=dynamo)
    assert "ScatterElements" not in operators(tmp_path / "model.onnx")
    expected = second.to_dense() @ (x @ first.to_dense().T + first.bias)
    assert_close(run(tmp_path / "model.onnx", x), [expected])
    assert {node.domain for node in onnx.load(tmp_path / "model.onnx").graph.node} == {""}


@pytest.mark.slow
def test_int8_goes_out_in_float_and_dense_weights_move_aside_when_too_large(tmp_path, monkeypatch):
    layers = (
        sl.SparseLinear(16, 64),
        Residual(sl.SparseLinear(64, 64, sparsity=1)),
        nn.Linear(64, 64),
    )
    model, x = nn.Sequential(*layers).eval(), batch(0, torch.float32)
    sl.quantize(model[0])
    monkeypatch.setattr("sparselayers.integrations.onnx._LARGEST_FILE", 10_000)
    with pytest.warns(UserWarning, match="exported with float weights"):
        sl.export_onnx(model, (x,), tmp_path / "model.onnx")
    assert sorted(each.name for each in tmp_path.iterdir()) == ["model.onnx", "model.onnx.data"]
    assert_close(run(tmp_path / "model.onnx", x), [sl.densify(model)(x)])


class Residual(nn.Sequential):
    def forward(self, x):
        return x + super().forward(x)


def test_what_cannot_be_had_is_said(tmp_path, monkeypatch):
    class Scaled(sl.SparseLinear):
        def forward(self, input):
            return 2 * super().forward(input)

    x, path = torch.randn(2, 16), tmp_path / "model.onnx"
    with pytest.raises(ValueError, match=r"'0' to ONNX: no stock module does what Scaled"):
        sl.export_onnx(nn.Sequential(Scaled(16, 4)), (x,), path)
    with pytest.raises(ValueError, match="no proj_size"):
        sl.export_onnx(sl.SparseLSTM(16, 8, proj_size=4), (x,), path)
    layer = sl.SparseLinear(16, 16).eval()
    with pytest.raises(ValueError, match="cannot honour dynamo=False"):
        sl.export_onnx(layer, (x,), path, dynamo=False)
    with pytest.raises(IsADirectoryError):
        sl.export_onnx(layer, (x,), tmp_path)
    with pytest.raises(torch.onnx.OnnxExporterError):
        sl.export_onnx(layer, (x[:, :3],), path)
    assert type(layer) is sl.SparseLinear
    assert list(tmp_path.iterdir()) == []
    with pytest.warns(UserWarning, match="as large as a dense file"):
        sl.export_onnx(nn.Linear(16, 4).eval(), (x,), path)
    monkeypatch.setitem(sys.modules, "onnxscript", None)
    with pytest.raises(ModuleNotFoundError, match=r"sparselayers\[onnx\]"):
        sl.export_onnx(layer, (x,), path)
