"""Write an ONNX model with its mostly zero initializers stored sparsely."""

from __future__ import annotations

from pathlib import Path

import numpy as np
import onnx
import onnx_ir

from sparselayers.checkpoint.files import publish_folder, staging_folder

# Protocol buffers end at 2 GiB. The rest is room for the graph.
_LARGEST_FILE = 2**31 - 2**26


def write(model: onnx_ir.Model, path: Path) -> int:
    """Takes the sparse weights out of `model`, and returns how many there were."""
    initializers, sparse, dense_bytes = model.graph.initializers, [], 0
    for name, value in list(initializers.items()):
        assert value.const_value is not None
        if not value.is_graph_output() and (tensor := _sparse(name, value.const_value)):
            sparse.append(tensor)
            del initializers[name]
        else:
            dense_bytes += value.const_value.nbytes
    sparse_bytes = sum(tensor.ByteSize() for tensor in sparse)
    if sparse_bytes > _LARGEST_FILE:
        raise ValueError(
            f"the sparse weights take {sparse_bytes / 1e9:.2f} GB, and an ONNX file holds 2 GB. "
            "With sparse=False there is no such limit, and the weights are written densely."
        )
    with staging_folder(path.parent) as stage:
        if sparse_bytes + dense_bytes > _LARGEST_FILE:
            onnx_ir.external_data.unload_from_model(
                model, stage, f"{path.name}.data", size_threshold_bytes=1024
            )
        proto = onnx_ir.to_proto(model)
        proto.graph.sparse_initializer.extend(sparse)
        (stage / path.name).write_bytes(proto.SerializeToString())
        publish_folder(stage, path.parent, (), path.name)
    return len(sparse)


def _sparse(name: str, tensor: onnx_ir.TensorProtocol) -> onnx.SparseTensorProto | None:
    """None unless it is smaller that way."""
    if not tensor.dtype.is_floating_point() or len(tensor.shape) < 2:
        return None
    flat = tensor.numpy().reshape(-1)
    is_kept = flat != 0
    # Outside `raw_data` an int64 is stored in 7-bit groups: 3 or 4 bytes for a position, not 8.
    position_bytes = -(-flat.size.bit_length() // 7)
    if np.count_nonzero(is_kept) * (flat.itemsize + position_bytes) >= flat.nbytes:
        return None
    # ONNX's checker takes no empty list of values.
    positions = np.flatnonzero(is_kept) if is_kept.any() else np.zeros(1, np.int64)
    sparse = onnx.SparseTensorProto(dims=tensor.shape.numpy())
    sparse.values.CopyFrom(onnx.numpy_helper.from_array(flat[positions], name))
    sparse.indices.data_type = onnx.TensorProto.INT64
    sparse.indices.dims.append(len(positions))
    sparse.indices.int64_data.extend(positions.tolist())
    return sparse
