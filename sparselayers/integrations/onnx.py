"""Export a sparse model to ONNX, which has no sparse operators, as the graph of its dense twin."""

from __future__ import annotations

import importlib.util
import os
from typing import Any

import numpy as np
import torch
from torch import nn

from sparselayers.checkpoint.files import as_path, publish_folder, staging_folder
from sparselayers.core.errors import warn
from sparselayers.nn.conversion.adapters import refuse_masked_adapters
from sparselayers.nn.conversion.convert import as_stock, check_is_module
from sparselayers.nn.conversion.device_hooks import is_offloaded
from sparselayers.nn.conversion.kinds import STOCK_CLASS
from sparselayers.nn.slot import Slot, converted_slots, quantized_slots

# torch.onnx.export's options that decide how the weights are stored, or rule out its graph object.
_FIXED_OPTIONS = {"dynamo": True, "export_params": True, "keep_initializers_as_inputs": False}
_FIXED_OPTIONS |= {"external_data": False}
_LARGEST_FILE = 2**31 - 2**26  # protocol buffers end at 2 GiB, and the graph needs room too
_NODE_BYTES = 512  # about what the nodes that expand one weight take


def export_onnx(
    model: nn.Module,
    args: Any,
    path: str | os.PathLike[str],
    *,
    sparse: bool = True,
    **options: Any,
) -> None:
    """Write an ONNX file that stores only the nonzero entries of each mostly zero weight.

    The file is small, but ONNX Runtime makes the weights dense as it loads them, and computes
    densely. Int8 layers are written as floats, with a warning.

    Args:
        model: Any module. It stays as it is.
        args: Example inputs, as in `torch.onnx.export`.
        path: The file to write.
        sparse: False writes ordinary dense weights, for tools that fold no constants.
        **options: As in `torch.onnx.export`, such as `dynamic_shapes`.

    Raises:
        ValueError: If a layer has no ONNX form, or an option rules out sparse storage.

    Example:
        >>> layer = sl.SparseLinear(64, 64, sparsity=0.9).eval()
        >>> sl.export_onnx(layer, (torch.randn(2, 64),), "model.onnx")
    """
    check_is_module(model)
    _check_exportable(model)
    if not sparse:
        with as_stock(model, with_values=True):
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
    if missing := [name for name in ("onnx", "onnxscript") if not importlib.util.find_spec(name)]:
        raise ModuleNotFoundError(
            f'sl.export_onnx needs {missing[0]}. Install it with: pip install "sparselayers[onnx]"',
            name=missing[0],
        )
    import onnx_ir

    with as_stock(model, with_values=True):
        program: Any = torch.onnx.export(model, args, **{"verbose": False, **options})
    graph = program.model.graph
    weights = enumerate(list(graph.initializers.values()))
    stored_sparsely = [_store_sparsely(graph, weight, f"sparse{n}") for n, weight in weights]
    is_large = sum(each.const_value.nbytes for each in graph.initializers.values()) > _LARGEST_FILE
    with staging_folder(target.parent) as stage:
        data_file = f"{target.name}.data" if is_large else None
        onnx_ir.save(program.model, stage / target.name, "protobuf", data_file)
        publish_folder(stage, target.parent, (), target.name)
    if not any(stored_sparsely):
        warn(
            f"no weight has enough zeros to gain from sparse storage, so {target.name} is as large "
            "as a dense file. Prune more than half of the weights first, with sl.sparsify."
        )


def _store_sparsely(graph: Any, weight: Any, prefix: str) -> bool:
    """If that is smaller, let constant nodes scatter the weight from its nonzero entries.

    ONNX's own sparse initializers fail its full check, and onnx_ir drops them when it loads.
    """
    import onnx_ir as ir

    if not weight.const_value.dtype.is_floating_point():
        return False
    dense = weight.const_value.numpy()
    is_kept = dense.reshape(-1) != 0
    is_kept[:: 2**16 - 1] = True  # so that the gaps between entries fit in 16 bits
    gaps = np.diff(np.flatnonzero(is_kept), prepend=0)
    gaps, values = gaps.astype(np.min_scalar_type(gaps.max(initial=0))), dense.reshape(-1)[is_kept]
    if gaps.nbytes + values.nbytes + _NODE_BYTES >= dense.nbytes:
        return False
    first = graph[0]

    def stored(name: str, array: Any) -> Any:
        value = ir.val(f"{prefix}_{name}", const_value=ir.tensor(array))
        graph.register_initializer(value)
        return value

    def node(op: str, *inputs: Any, output: Any = None, **attributes: Any) -> Any:
        output = output or ir.val(f"{prefix}_{op}")
        graph.insert_before(first, ir.node(op, inputs, attributes, outputs=[output]))
        return output

    del graph.initializers[weight.name]
    weight.const_value = None
    wide_gaps = node("Cast", stored("gaps", gaps), to=ir.DataType.INT64)
    positions = node("CumSum", wide_gaps, stored("axis", np.array(0)))
    zero = stored("zero", np.zeros(1, dense.dtype))
    zeros = node("Expand", zero, stored("size", np.array([dense.size], np.int64)))
    flat = node("ScatterElements", zeros, positions, stored("values", values))
    node("Reshape", flat, stored("shape", np.array(dense.shape, np.int64)), output=weight)
    return True


def _check_exportable(model: nn.Module) -> None:
    refuse_masked_adapters(model, "export")
    for path, slot in converted_slots(model):
        if reason := _why_not_exportable(slot):
            name = slot.label(path) or "the model"
            raise ValueError(f"cannot export {name!r} to ONNX: {reason}.")
    if any(quantized_slots(model)):
        warn(
            "int8 layers are exported with float weights and their inputs are not rounded, so the "
            "outputs will differ a little. Export before sl.quantize, which gains nothing in ONNX."
        )


def _why_not_exportable(slot: Slot) -> str | None:
    module, kind = slot.module, slot.kind
    if is_offloaded(module) or slot.is_sharded or slot.parameter.is_meta:
        return "its weight is offloaded, sharded or on the meta device. Load the whole model first"
    layer = kind.layer_for(vars(module).get(STOCK_CLASS, kind.stock))
    if slot.is_sparse and type(module) not in (layer, kind.layer):
        return (
            f"no stock module does what {type(module).__name__} adds to {layer.__name__}. Let it "
            "hold the sparse layer as a child, in place of extending it"
        )
    return kind.why_not_onnx(module)
