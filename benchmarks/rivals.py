"""The layers that the benchmark compares, each made from the same pruned nn.Linear."""

from __future__ import annotations

import copy
import functools
import importlib
import os
import tempfile
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import prune

import sparselayers as sl

DENSE, OURS = "nn.Linear", "sparselayers"


@dataclass
class Layer:
    forward: Callable[[Tensor], Tensor]
    weights: Tensor | None  # None if it cannot train
    bias: Tensor
    # Picks the stored weights' part, in row-major order, out of the gradient of `weights`.
    stored: Callable[[Tensor], Tensor] = lambda gradient: gradient


def _dense(source: nn.Linear) -> Layer:
    layer, mask = copy.deepcopy(source), source.weight != 0
    return Layer(layer, layer.weight, layer.bias, lambda gradient: gradient[mask])


def _onednn(source: nn.Linear) -> Layer:
    """MKL, behind nn.Linear, is not at its best on AMD. In inference the weight is prepacked."""
    layer, mask = copy.deepcopy(source), source.weight != 0

    def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        return torch.ops.mkldnn._linear_pointwise.default(x, weight, bias, "none", [], "")

    @functools.cache
    def packed(rows: int) -> Tensor:
        return torch.ops.mkldnn._reorder_linear_weight(layer.weight, rows)

    class Product(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, weight, bias):
            ctx.save_for_backward(x, weight)
            return linear(x, weight, bias)

        @staticmethod
        def backward(ctx, grad):
            x, weight = ctx.saved_tensors
            return linear(grad, weight.t()), linear(grad.t(), x.t()), grad.sum(0)

    def forward(x: Tensor) -> Tensor:
        if torch.is_grad_enabled():
            return Product.apply(x, layer.weight, layer.bias)
        return linear(x, packed(len(x)), layer.bias)

    return Layer(forward, layer.weight, layer.bias, lambda gradient: gradient[mask])


def onnx_session(model: bytes | Path, int8: bool = False) -> Any:
    """ONNX Runtime on as many threads as torch has, after its dynamic quantisation if `int8`."""
    if torch.backends.cpu.get_cpu_capability() == "AVX2" and "ATEN_CPU_CAPABILITY" in os.environ:
        raise RuntimeError("it cannot be held to AVX2")
    runtime = importlib.import_module("onnxruntime")
    options = runtime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    # Or its idle threads would take the cores from the next rival.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    if int8:
        with tempfile.TemporaryDirectory() as folder:
            source, result = Path(folder, "float.onnx"), Path(folder, "int8.onnx")
            if isinstance(model, bytes):
                source.write_bytes(model)
            quantize = importlib.import_module("onnxruntime.quantization").quantize_dynamic
            quantize(source if isinstance(model, bytes) else model, result, per_channel=True)
            model = result.read_bytes()
    return runtime.InferenceSession(model, options, providers=["CPUExecutionProvider"])


def _onnx_runtime(source: nn.Linear, int8: bool = False) -> Layer:
    onnx, bias = importlib.import_module("onnx"), source.bias.detach()
    make, constant = onnx.helper, onnx.numpy_helper.from_array
    graph = make.make_graph(
        [make.make_node("MatMul", ["x", "w"], ["xw"]), make.make_node("Add", ["xw", "b"], ["y"])],
        "linear",
        [make.make_tensor_value_info("x", onnx.TensorProto.FLOAT, ["rows", source.in_features])],
        [make.make_tensor_value_info("y", onnx.TensorProto.FLOAT, ["rows", source.out_features])],
        [constant(source.weight.detach().t().numpy(), "w"), constant(bias.numpy(), "b")],
    )
    model = make.make_model_gen_version(graph, opset_imports=[make.make_opsetid("", 17)])
    session = onnx_session(model.SerializeToString(), int8)
    return Layer(lambda x: torch.from_numpy(session.run(None, {"x": x.numpy()})[0]), None, bias)


def _torch_int8(source: nn.Linear) -> Layer:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # it is deprecated, and still the usual way
        model = torch.ao.quantization.quantize_dynamic(nn.Sequential(source), {nn.Linear})
    return Layer(model[0], None, source.bias.detach())


def _masked(source: nn.Linear) -> Layer:
    layer, mask = copy.deepcopy(source), source.weight != 0
    prune.custom_from_mask(layer, "weight", mask)
    return Layer(layer, layer.weight_orig, layer.bias, lambda gradient: gradient[mask])


def _ours(source: nn.Linear) -> Layer:
    layer = sl.SparseLinear.from_dense(source)
    return Layer(layer, layer.values, layer.bias)


def _torch_csr(source: nn.Linear) -> Layer:
    """torch's CSR ops at their best: its own autograd would form a dense weight gradient."""
    weight, bias = source.weight.detach().to_sparse_csr(), copy.deepcopy(source.bias)
    crow, col = weight.crow_indices().int(), weight.col_indices().int()
    values = nn.Parameter(weight.values().clone())
    numbered = torch.arange(len(values), dtype=torch.float64)
    by_column = torch.sparse_csr_tensor(crow, col, numbered, weight.shape).to_sparse_csc()
    ccol, row = by_column.ccol_indices(), by_column.row_indices()
    order = by_column.values().long()

    class Product(torch.autograd.Function):
        @staticmethod
        def forward(ctx, values, x):
            ctx.save_for_backward(values, x)
            return (torch.sparse_csr_tensor(crow, col, values, weight.shape) @ x.t()).t()

        @staticmethod
        def backward(ctx, grad):
            values, x = ctx.saved_tensors
            matrix = torch.sparse_csr_tensor(crow, col, values, weight.shape)
            transpose = torch.sparse_csr_tensor(ccol, row, values[order], weight.shape[::-1])
            grad_t, x_t = grad.t().contiguous(), x.t().contiguous()
            sampled = torch.sparse.sampled_addmm(matrix, grad_t, x_t.t(), beta=0)
            return sampled.values(), (transpose @ grad_t).t()

    return Layer(lambda x: Product.apply(values, x) + bias, values, bias)


def _torch_sparse(source: nn.Linear) -> Layer:
    torch_sparse = importlib.import_module("torch_sparse")
    matrix = torch_sparse.SparseTensor.from_dense(source.weight.detach()).fill_cache_()
    values, bias = nn.Parameter(matrix.storage.value()), copy.deepcopy(source.bias)
    matrix = matrix.set_value(values, layout="csr")
    return Layer(lambda x: (matrix @ x.t().contiguous()).t() + bias, values, bias)


def _sparselab(source: nn.Linear) -> Layer:
    sparselab = importlib.import_module("sparselab")
    # It caches transposes by id(), which a new matrix may inherit from a freed one.
    sparselab.ops._clear_transpose_cache()
    layer = sparselab.SparseLinear(source.in_features, source.out_features)
    # Its constructor takes no pattern.
    layer._csr = sparselab.layout.from_dense(source.weight.detach())
    layer._values = nn.Parameter(torch.from_numpy(layer._csr.values))
    layer.bias = copy.deepcopy(source.bias)
    is_stored = layer._values != 0
    return Layer(layer, layer._values, layer.bias, lambda gradient: gradient[is_stored])


def _sparseprop(source: nn.Linear) -> Layer:
    layer = importlib.import_module("sparseprop.modules.linear").SparseLinear.from_dense(source)
    return Layer(layer, layer.W_val, layer.bias)


# sparselab comes first: its own OpenMP threads spin on for a while, and must not slow nn.Linear.
RIVALS: dict[str, Callable[[nn.Linear], Layer]] = {
    "sparselab": _sparselab,
    "sparseprop": _sparseprop,
    "torch-sparse": _torch_sparse,
    "torch CSR": _torch_csr,
    "masked dense": _masked,
    "ONNX Runtime int8": functools.partial(_onnx_runtime, int8=True),
    "ONNX Runtime": _onnx_runtime,
    "torch int8": _torch_int8,
    "oneDNN": _onednn,
    OURS: _ours,
    DENSE: _dense,
}
PEERS = ("sparselab", "sparseprop", "torch-sparse", "torch CSR")
DENSE_FLOAT = (DENSE, "oneDNN", "ONNX Runtime")
DENSE_INT8 = ("torch int8", "ONNX Runtime int8")
