"""Export a sparse model as the graph of its stock twin."""

from __future__ import annotations

import contextlib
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


def export_onnx(
    model: nn.Module,
    args: Any,
    path: str | os.PathLike[str],
    *,
    sparse: bool = True,
    **options: Any,
) -> None:
    """Write an ONNX file that stores each mostly zero weight as a sparse initializer.

    The file is small, but ONNX Runtime makes the weights dense as it loads them, and computes
    densely. Int8 layers are written as floats, with a warning.

    Args:
        model: Any module. It stays as it is.
        args: Example inputs, as in `torch.onnx.export`.
        path: The file to write.
        sparse: False writes ordinary dense weights, for tools that read no sparse initializers.
        **options: As in `torch.onnx.export`, such as `dynamic_shapes`.

    Raises:
        ValueError: If a layer has no ONNX form, or an option rules out sparse storage.

    Example:
        >>> layer = sl.SparseLinear(64, 64, sparsity=0.9).eval()
        >>> sl.export_onnx(layer, (torch.randn(2, 64),), "model.onnx")
    """
    check_is_module(model)
    if not sparse:
        with _exportable(model):
            torch.onnx.export(model, args, as_path(path), **{"verbose": False, **options})
        return
    for option, value in _FIXED_OPTIONS.items():
        if (given := options.pop(option, value)) != value:
            raise ValueError(
                f"sl.export_onnx cannot honour {option}={given!r} with sparse weights. Pass "
                "sparse=False to write them densely."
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
