"""Show the sparse layers of a saved model."""

from __future__ import annotations

import argparse
import json
import math
import sys
from pathlib import Path
from typing import Any

from rich.box import SIMPLE_HEAD
from rich.table import Table

from sparselayers.checkpoint.contents import Checkpoint
from sparselayers.checkpoint.encoding import VERSION
from sparselayers.checkpoint.files import as_path, read
from sparselayers.cli.console import print_table, printable, require
from sparselayers.cli.plot import plot_patterns
from sparselayers.integrations.transformers_folder import WEIGHTS_NAME
from sparselayers.nn.kinds import kinds_by_name


def add_arguments(parser: argparse.ArgumentParser) -> None:
    # argparse would list the file last, where --plot takes it for the image.
    parser.usage = "%(prog)s file [-h] [--json] [--plot [IMAGE]]"
    parser.add_argument(
        "file", type=as_path, help="a file from sl.save, or a folder from sl.hf.save_pretrained"
    )
    parser.add_argument("--json", action="store_true", help="print JSON in place of the table")
    parser.add_argument(
        "--plot",
        nargs="?",
        type=as_path,
        const=Path("patterns.png"),
        metavar="IMAGE",
        help="draw the patterns into a .png, .svg or .pdf file (default: patterns.png)",
    )


def run(arguments: argparse.Namespace) -> int:
    if arguments.plot is not None:
        require("matplotlib", extra="plot")
    file = arguments.file / WEIGHTS_NAME if arguments.file.is_dir() else arguments.file
    checkpoint = read(file)
    facts = {"file_bytes": file.stat().st_size, **_facts(checkpoint)}
    if arguments.json:
        print(json.dumps(facts, indent=2))
    else:
        _print(facts)
    if arguments.plot is not None:
        plot_patterns(_distinct_layers(checkpoint), arguments.plot)
        print(f"Drew the patterns into {arguments.plot}", file=sys.stderr)
    return 0


def _distinct_layers(checkpoint: Checkpoint) -> dict[str, Any]:
    """A module that a model holds under two names counts once."""
    first_names: dict[int, str] = {}
    return {
        name: layer
        for name, layer in checkpoint.layers.items()
        if first_names.setdefault(id(layer.pattern), name) == name
    }


def _facts(checkpoint: Checkpoint) -> dict[str, Any]:
    layers: dict[str, Any] = {
        name: {
            "type": kinds_by_name()[layer.kind].layer.__name__,
            "shape": list(layer.shape),
            "dtype": str(checkpoint.state[layer.keys[0]].dtype).removeprefix("torch."),
            "nnz": layer.pattern.nnz,
            "sparsity": layer.pattern.sparsity,
        }
        for name, layer in _distinct_layers(checkpoint).items()
    }
    sparse = {key for layer in checkpoint.layers.values() for key in layer.keys}
    others = {id(tensor): tensor for key, tensor in checkpoint.state.items() if key not in sparse}
    nnz = sum(layer["nnz"] for layer in layers.values())
    positions = sum(math.prod(layer["shape"]) for layer in layers.values())
    return {
        "format_version": VERSION,
        "nnz": nnz,
        "sparsity": 1 - nnz / positions if positions else 0.0,
        "dense_elements": sum(tensor.numel() for tensor in others.values()),
        "layers": layers,
    }


def _print(facts: dict[str, Any]) -> None:
    table = Table(box=SIMPLE_HEAD, show_edge=False, pad_edge=False)
    table.add_column("layer", overflow="fold")
    for title in ("type", "shape", "dtype", "nnz", "sparsity"):
        table.add_column(title, justify="right" if title in ("nnz", "sparsity") else "left")
    for name, layer in facts["layers"].items():
        table.add_row(
            printable(name) or "(the model)",
            layer["type"],
            "x".join(map(str, layer["shape"])),
            layer["dtype"],
            f"{layer['nnz']:,}",
            f"{layer['sparsity']:.2%}",
        )
    table.add_row("all sparse layers", "", "", "", f"{facts['nnz']:,}", f"{facts['sparsity']:.2%}")
    print_table(table)
    print(
        f"{facts['dense_elements']:,} more numbers in dense tensors. "
        f"{facts['file_bytes']:,} bytes, format {facts['format_version']}, checksum correct."
    )
