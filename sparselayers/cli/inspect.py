"""Show the sparse and int8 layers of a saved model."""

from __future__ import annotations

import argparse
import json
import math
import sys
from collections.abc import Mapping, Sequence
from typing import Any

from sparselayers.checkpoint.contents import Checkpoint, SavedWeight
from sparselayers.checkpoint.decoding import decode
from sparselayers.checkpoint.files import as_path, read_tensors
from sparselayers.cli.console import printable
from sparselayers.cli.plot import add_plot_argument, check_image_name, plot_patterns
from sparselayers.integrations.hf.folder import weight_files
from sparselayers.nn.conversion.kinds import kinds_by_name
from sparselayers.pruning.report import text_table


def add_arguments(parser: argparse.ArgumentParser) -> None:
    # argparse would list the file last, where --plot takes it for the image.
    parser.usage = "%(prog)s file [-h] [--json] [--plot [IMAGE]]"
    parser.add_argument(
        "file", type=as_path, help="a file from sl.save, or a folder from sl.hf.save_pretrained"
    )
    parser.add_argument("--json", action="store_true", help="print JSON in place of the table")
    add_plot_argument(parser, "the patterns", "patterns.png")


def run(arguments: argparse.Namespace) -> None:
    if arguments.plot is not None:
        check_image_name(arguments.plot)
    files = weight_files(arguments.file) if arguments.file.is_dir() else [arguments.file]
    tensors = {key: each for file in files for key, each in read_tensors(file).items()}
    checkpoint = decode(tensors, str(files[0] if len(files) == 1 else arguments.file))
    layers = _distinct_layers(checkpoint)
    facts = {"file_bytes": sum(file.stat().st_size for file in files), **_facts(checkpoint, layers)}
    if arguments.json:
        print(json.dumps(facts, indent=2))
    else:
        _print(facts)
    if arguments.plot is not None:
        sparse = {name: layer for name, layer in layers.items() if _is_sparse(layer)}
        plot_patterns(sparse, arguments.plot)
        print(f"Drew the patterns into {arguments.plot}", file=sys.stderr)


def _is_sparse(weight: SavedWeight) -> bool:
    """All are but the dense layers in int8."""
    return not weight.format.is_quantized or len(weight.values) < math.prod(weight.shape)


def _distinct_layers(checkpoint: Checkpoint) -> dict[str, SavedWeight]:
    """A module that a model holds under two names counts once."""
    layers: dict[int, tuple[str, SavedWeight]] = {}
    for name, weight in checkpoint.weights.items():
        layers.setdefault(id(weight.positions), (name, weight))
    return dict(layers.values())


def _facts(checkpoint: Checkpoint, layers: Mapping[str, SavedWeight]) -> dict[str, Any]:
    keys = {key for layer in checkpoint.weights.values() for key in layer.keys}
    others = {id(tensor): tensor for key, tensor in checkpoint.state.items() if key not in keys}
    dense = [*others.values(), *(each.values for each in layers.values() if not _is_sparse(each))]
    sparse = [layer for layer in layers.values() if _is_sparse(layer)]
    return {
        "format_version": checkpoint.version,
        **_counts(sparse),
        "dense_elements": sum(tensor.numel() for tensor in dense),
        "layers": {
            name: {
                "type": kinds_by_name()[layer.kind].layer_for(None, layer.format).__name__,
                "shape": list(layer.shape),
                "dtype": str(layer.values.dtype).removeprefix("torch."),
                **_counts([layer]),
            }
            for name, layer in layers.items()
        },
    }


def _counts(layers: Sequence[SavedWeight]) -> dict[str, Any]:
    nnz = sum(len(layer.values) for layer in layers)
    positions = sum(math.prod(layer.shape) for layer in layers)
    return {"nnz": nnz, "sparsity": 1 - nnz / positions if positions else 0.0}


def _print(facts: dict[str, Any]) -> None:
    rows = []
    for name, layer in facts["layers"].items():
        form = layer["type"], "x".join(map(str, layer["shape"])), layer["dtype"]
        counts = f"{layer['nnz']:,}", f"{layer['sparsity']:.2%}"
        rows.append((printable(name) or "(the model)", *form, *counts))
    rows.append(("all sparse layers", "", "", "", f"{facts['nnz']:,}", f"{facts['sparsity']:.2%}"))
    print(text_table(["layer", "type", "shape", "dtype", "nnz", "sparsity"], rows, 4, ruled=False))
    print(
        f"{facts['dense_elements']:,} more numbers in dense tensors. "
        f"{facts['file_bytes']:,} bytes, format {facts['format_version']}, checksum correct."
    )
