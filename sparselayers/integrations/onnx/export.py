"""Export a sparse model as the graph of its stock twin."""

from __future__ import annotations

import contextlib
import functools
import importlib
import os
import warnings
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from sparselayers.checkpoint.files import as_path
from sparselayers.nn.conversion.adapters import refuse_masked_adapters
from sparselayers.nn.conversion.convert import check_is_module
from sparselayers.nn.conversion.device_hooks import is_offloaded
from sparselayers.nn.conversion.kinds import STOCK_CLASS
from sparselayers.nn.conversion.stock_view import as_stock, dense_weight
from sparselayers.nn.slot import Slot, int8_slots, sparse_slots

# torch.onnx.export's options that decide how the weights are stored, or rule out its graph object.
_FIXED_OPTIONS = {"dynamo": True, "export_params": True, "keep_initializers_as_inputs": False}
_FIXED_OPTIONS |= {"external_data": False}


def export_onnx(model: nn.Module, args: Any, path: str | os.PathLike[str], **options: Any) -> None:
    """Write an ONNX file that stores each mostly zero weight as a sparse initializer.

    `args` and `options`, such as `dynamic_shapes`, are those of `torch.onnx.export`. The file is
    small, but ONNX Runtime makes the weights dense as it loads them, and computes densely.
    """
    check_is_module(model)
    for option, value in _FIXED_OPTIONS.items():
        if (given := options.pop(option, value)) != value:
            raise ValueError(
                f"sl.export_onnx cannot honour {option}={given!r}. torch.onnx.export can, and "
                "writes the weights densely."
            )
    target = as_path(path).resolve()
    if target.is_dir() or os.fsdecode(path).endswith(("/", os.sep)):
        raise IsADirectoryError(f"expected the path of a file, got the folder {os.fspath(path)}.")
    try:
        initializers = importlib.import_module("sparselayers.integrations.onnx.initializers")
        importlib.import_module("onnxscript")  # torch's exporter needs it
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f'sl.export_onnx needs {error.name}. Install it with: pip install "sparselayers[onnx]"',
            name=error.name,
        ) from None
    with _exportable(model):
        program: Any = torch.onnx.export(model, args, **{"verbose": False, **options})
    if not initializers.write(program.model, target):
        warnings.warn(
            f"no weight has enough zeros to gain from sparse storage, so {target.name} is as large "
            "as a dense file. Prune more than half of the weights first, with sl.sparsify.",
            stacklevel=2,
        )


@functools.cache
def wrap_stock_export() -> None:
    """The exporter can be taught our ops only call by call, and not how to unpack int8."""
    stock = torch.onnx.export

    @functools.wraps(stock)
    def export(model: Any, *args: Any, **kwargs: Any) -> Any:
        with _exportable(model) if isinstance(model, nn.Module) else contextlib.nullcontext():
            return stock(model, *args, **kwargs)

    torch.onnx.export = export


@contextlib.contextmanager
def _exportable(model: nn.Module) -> Iterator[None]:
    refuse_masked_adapters(model, "export")
    quantized = list(int8_slots(model))
    for path, slot in (*sparse_slots(model), *quantized):
        if reason := _why_not_exportable(slot):
            raise ValueError(
                f"cannot export {slot.label(path) or 'the model'!r} to ONNX: {reason}."
            )
    if quantized:
        warnings.warn(
            "int8 layers are exported with float weights and their inputs are not rounded, so the "
            "outputs will differ a little. Export before sl.quantize, which gains nothing in ONNX.",
            stacklevel=4,
        )
    with as_stock(model, dense_weight):
        yield


def _why_not_exportable(slot: Slot) -> str | None:
    module, kind = slot.module, slot.kind
    if is_offloaded(module) or slot.is_sharded or slot.parameter.is_meta:
        return "its weight is offloaded, sharded or on the meta device. Load the whole model first"
    layer = kind.layer_for(vars(module).get(STOCK_CLASS, kind.stock))
    if slot.is_sparse and type(module) is not layer:
        return (
            f"no stock module does what {type(module).__name__} adds to {layer.__name__}. Let it "
            "hold the sparse layer as a child, in place of extending it"
        )
    return kind.why_not_onnx(module)
