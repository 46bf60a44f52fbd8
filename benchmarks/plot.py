"""Draw speed against sparsity."""

from __future__ import annotations

from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from benchmarks.measure import Speeds
from benchmarks.rivals import OURS


def plot(speeds: dict[float, Speeds], title: str, path: Path) -> None:
    figure = Figure(figsize=(9, 3.9), layout="constrained")
    figure.suptitle(title, fontsize=10)
    names = dict.fromkeys([OURS, *(name for rivals in speeds.values() for name in rivals)])
    ticks = [tick for tick in (0, 0.5, 0.7, 0.9, 0.95, 0.98) if tick <= max(speeds)]
    both_axes = figure.subplots(1, 2, sharey=True)
    for column, (axes, label) in enumerate(
        zip(both_axes, ("forward", "forward + backward"), strict=True)
    ):
        # Along 1 / density the arithmetic limit is a straight line.
        limit = 1 / (1 - np.array(sorted(speeds)))
        axes.plot(limit, limit, "k:", label="arithmetic limit")
        axes.axhline(1, color="black", linewidth=0.8, label="fastest dense")
        for index, name in enumerate(names):
            points = [
                (1 / (1 - sparsity), rivals[name][column])
                for sparsity, rivals in sorted(speeds.items())
                if name in rivals and rivals[name][column] is not None
            ]
            if points:
                style = {"color": f"C{index}", "linewidth": 2.8 if name == OURS else 1.1}
                axes.plot(*zip(*points, strict=True), ".-", label=name, **style)
        axes.set(xscale="log", yscale="log", title=label, xlabel="sparsity")
        axes.set_xticks([1 / (1 - tick) for tick in ticks], [f"{tick:.0%}" for tick in ticks])
        multiples = (0.05, 0.1, 0.2, 0.5, 1, 2, 5, 10, 20, 50)
        axes.set_yticks(multiples, [f"{multiple}×" for multiple in multiples])
        axes.minorticks_off()
        axes.grid(alpha=0.25)
    both_axes[0].set_ylabel("speed, as a multiple of the fastest dense")
    figure.legend(
        *both_axes[0].get_legend_handles_labels(), loc="outside right center", frameon=False
    )
    figure.savefig(path, dpi=110)
