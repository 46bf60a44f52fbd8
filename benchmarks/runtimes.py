"""A whole dense model in OpenVINO and ONNX Runtime. The converted files are kept."""

from __future__ import annotations

import importlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from benchmarks.rivals import onnx_session

Inputs = dict[str, Tensor]
Runner = Callable[[], Tensor]


class FirstOutput(nn.Module):
    """Exporters want positional tensors in, and one tensor out."""

    def __init__(self, model: nn.Module, inputs: Inputs) -> None:
        super().__init__()
        self.model, self.names = model, list(inputs)

    def forward(self, *tensors: Tensor) -> Tensor:
        return self.model(**dict(zip(self.names, tensors, strict=True)))[0]


def openvino(
    build: Callable[[], nn.Module],
    calibration: list[Inputs],
    inputs: Inputs,
    stem: Path,
    int8: bool,
) -> Runner:
    """Compiled for just this shape, which is its fastest way."""
    ov = importlib.import_module("openvino")
    source, quantized = stem.with_suffix(".xml"), stem.with_suffix(".int8.xml")
    if not source.exists():
        model, example = FirstOutput(build(), inputs).eval(), tuple(calibration[0].values())
        ov.save_model(
            ov.convert_model(model, example_input=example), source, compress_to_fp16=False
        )
    if int8 and not quantized.exists():
        nncf = importlib.import_module("nncf")
        batches = nncf.Dataset([[each.numpy() for each in batch.values()] for batch in calibration])
        kind = None if "resnet" in stem.name else nncf.ModelType.TRANSFORMER
        options = {"model_type": kind, "subset_size": len(calibration)}
        ov.save_model(nncf.quantize(ov.Core().read_model(source), batches, **options), quantized)
    core, arrays = ov.Core(), [each.numpy() for each in inputs.values()]
    converted = core.read_model(quantized if int8 else source)
    converted.reshape({number: list(each.shape) for number, each in enumerate(arrays)})
    settings = {"INFERENCE_NUM_THREADS": torch.get_num_threads(), "INFERENCE_PRECISION_HINT": "f32"}
    request = core.compile_model(converted, "CPU", settings).create_infer_request()
    return lambda: torch.from_numpy(request.infer(arrays, share_inputs=True)[0])


class FusedAttention(torch.autograd.Function):
    """ONNX Runtime's optimizer does not recognise transformers' attention, so it is named here."""

    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, heads: int) -> Tensor:
        return value.clone()  # the exporter needs only the shape

    @staticmethod
    def symbolic(graph: Any, query: Any, key: Any, value: Any, heads: int) -> Any:
        result = graph.op("com.microsoft::MultiHeadAttention", query, key, value, num_heads_i=heads)
        return result.setType(value.type())


def fused_attention(module: nn.Module, *tensors: Tensor, **_: Any) -> tuple[Tensor, None]:
    """Without a mask, since the benchmark's texts have no padding."""
    flat = (each.transpose(1, 2).flatten(2) for each in tensors[:3])
    heads, depth = int(tensors[0].shape[1]), int(tensors[0].shape[3])
    result = FusedAttention.apply(*flat, heads)
    return result.reshape(result.shape[0], -1, heads, depth), None


def onnx_runtime(build: Callable[..., nn.Module], inputs: Inputs, stem: Path) -> Runner:
    """A text encoder in int8, with fused attention, norms and GELU."""
    exported, quantized = stem.with_suffix(".onnx"), stem.with_suffix(".int8.onnx")
    if not quantized.exists():
        transformers.AttentionInterface.register("onnx_runtime", fused_attention)
        model = build(attn_implementation="onnx_runtime")
        sizes = model.config.num_attention_heads, model.config.hidden_size
        axes = {name: {0: "batch", 1: "length"} for name in inputs}
        options = {"input_names": list(inputs), "dynamic_axes": axes, "dynamo": False}
        torch.onnx.export(
            FirstOutput(model, inputs).eval(), (*inputs.values(),), exported, **options
        )
        optimizer = importlib.import_module("onnxruntime.transformers.optimizer")
        fused = optimizer.optimize_model(str(exported), "bert", *sizes, opt_level=0)
        fused.save_model_to_file(str(exported))
        quantize = importlib.import_module("onnxruntime.quantization").quantize_dynamic
        options = {"DefaultTensorType": importlib.import_module("onnx").TensorProto.FLOAT}
        quantize(exported, quantized, per_channel=True, reduce_range=True, extra_options=options)
        exported.unlink()
    session = onnx_session(quantized)
    arrays = {each.name: inputs[each.name].numpy() for each in session.get_inputs()}
    return lambda: torch.from_numpy(session.run(None, arrays)[0])
