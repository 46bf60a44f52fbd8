"""Draw sparsity patterns, without building a dense matrix, and the errors behind a plan."""

from __future__ import annotations

import argparse
import math
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from sparselayers.checkpoint.contents import SavedWeight
from sparselayers.checkpoint.files import as_path
from sparselayers.cli.console import CommandError, printable
from sparselayers.core.pattern import SparsityPattern
from sparselayers.core.positions import row_indices
from sparselayers.core.progress import track
from sparselayers.pruning.allocation.planning import Plan

_MAX_CELLS = 256
_PANEL_INCHES = 3.2
_MAX_FIGURE_INCHES = 60


def add_plot_argument(parser: argparse.ArgumentParser, subject: str, default: str) -> None:
    use = f"draw {subject} into a .png, .svg or .pdf file (default: {default})"
    parser.add_argument("--plot", nargs="?", const=default, type=as_path, metavar="IMAGE", help=use)


def density(pattern: SparsityPattern) -> np.ndarray:
    """The share of stored entries in each cell of a grid. A small matrix has a cell an entry."""
    cells, sizes = [], []
    for size, indices in zip(
        pattern.shape, (row_indices(pattern), pattern.col_indices), strict=True
    ):
        step = max(1, -(-size // _MAX_CELLS))
        cells.append(indices.long().numpy() // step)
        sizes.append(np.array([min(step, size - at) for at in range(0, size, step)] or [1], float))
    areas = np.outer(*sizes)
    counts = np.bincount(cells[0] * areas.shape[1] + cells[1], minlength=areas.size)
    return counts.reshape(areas.shape) / areas


def check_image_name(path: Path) -> None:
    from matplotlib.backend_bases import FigureCanvasBase  # optional

    if path.suffix[1:].lower() not in FigureCanvasBase.get_supported_filetypes():
        raise CommandError(f"expected an image name ending in .png, .svg or .pdf, got {path}.")


def plot_errors(plan: Plan, path: Path) -> None:
    """A line for each layer, coloured by its place in the model, with a dot at its sparsity."""
    from matplotlib import colormaps
    from matplotlib.figure import Figure  # optional, and needs no display

    figure = Figure(figsize=(8, 6))
    axes, sparsities = figure.add_subplot(), np.linspace(0.1, 0.999, 300) * plan.highest
    colours = colormaps["turbo"](np.linspace(0.03, 0.97, len(plan.sparsities)))
    for (layer, chosen), colour in zip(plan.sparsities.items(), colours, strict=True):
        label = f"{printable(layer.name)[-60:]}: {f'{chosen:.1%}' if chosen else 'no rule'}"
        errors = layer.error_at(sparsities, plan.curves)
        axes.plot(100 * sparsities, errors, color=colour, linewidth=1, label=f" {label}")
        if chosen:
            axes.plot(100 * chosen, layer.error_at(chosen, plan.curves), "o", color=colour)
    axes.set_yscale("log", nonpositive="mask")
    axes.set(xlabel="sparsity (%)", ylabel="estimated error of the model's output")
    axes.set_title(f"Each layer pruned alone by {plan.method}. A dot marks the plan.")
    axes.grid(alpha=0.3)
    columns = math.ceil(len(plan.sparsities) / max(36, 6 * math.sqrt(len(plan.sparsities))))
    legend = axes.legend(loc="upper left", bbox_to_anchor=(1, 1), ncols=columns, fontsize=6)
    for text in legend.get_texts():
        text.set_parse_math(False)
    figure.savefig(path, dpi=130, bbox_inches="tight")


def plot_patterns(layers: Mapping[str, SavedWeight], path: Path) -> None:
    """Draw a panel for each layer. Patterns are made one at a time, to bound the memory."""
    from matplotlib.figure import Figure  # optional, and needs no display

    if not layers:
        raise CommandError("the file has no sparse layer to draw.")
    across = math.ceil(math.sqrt(len(layers)))
    down = math.ceil(len(layers) / across)
    panel = min(_PANEL_INCHES, _MAX_FIGURE_INCHES / across)
    figure = Figure(figsize=(across * panel, down * panel))
    for number, (name, weight) in enumerate(track(layers.items(), "Drawing", len(layers)), 1):
        pattern = weight.pattern
        rows, cols = (max(size, 1) for size in pattern.shape)
        axes = figure.add_subplot(down, across, number)
        axes.imshow(
            density(pattern),
            cmap="Greys",
            vmin=0,
            extent=(0, cols, rows, 0),
            aspect="auto",
            interpolation="nearest",
        )
        title = f"{printable(name)[-48:]}\n{pattern.sparsity:.1%} sparse"
        axes.set_title(title, fontsize=8, parse_math=False)
        axes.tick_params(labelsize=7)
    figure.tight_layout()
    figure.savefig(path, dpi=130)
