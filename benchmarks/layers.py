"""SparseLinear beside the fastest dense code and the other sparse libraries: tables and a plot.

`make benchmark` installs the rivals in an environment of their own, and writes to runs/benchmark.
--dlmc takes patterns of the Deep Learning Matrix Collection (Gale et al. 2020). For a run that is
held to AVX2, as docs/performance.md describes, pass `--sections headline`.
"""

from __future__ import annotations

import argparse
import itertools
import statistics
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from benchmarks.measure import Speeds, measure, pruned_linear
from benchmarks.plot import plot
from benchmarks.rivals import DENSE_INT8, OURS, PEERS, RIVALS
from benchmarks.timing import processor
from sparselayers.ops.backends import native

FEED_FORWARD = ((768, 3072), (3072, 768))
SECTIONS = ("headline", "sparsity", "rows", "threads", "shapes", "bfloat16", "dlmc")


@dataclass
class Case:
    """One line of a table: the geometric mean over its masks."""

    label: str
    masks: list[Tensor]
    rows: int = 512
    threads: int = 2
    dtype: torch.dtype = torch.float32
    rivals: Sequence[str] = ()


def random_masks(sparsity: float, shapes: Sequence[tuple[int, int]] = FEED_FORWARD) -> list[Tensor]:
    return [torch.rand(outputs, inputs) >= sparsity for inputs, outputs in shapes]


def read_smtx(path: Path) -> Tensor:
    """The mask of a file of the Deep Learning Matrix Collection (Gale et al. 2020)."""
    lines = path.read_text().replace(",", " ").splitlines()
    (rows, cols, nnz), crow, col = ([int(word) for word in line.split()] for line in lines[:3])
    matrix = torch.sparse_csr_tensor(
        crow, col, torch.ones(nnz), (rows, cols), check_invariants=True
    )
    return matrix.to_dense().bool()


def counted(rows: int) -> str:
    return "1 row" if rows == 1 else f"{rows:,} rows"


def cases_of(section: str, dlmc: Path | None) -> Iterator[Case]:
    if section == "headline":
        for sparsity in (0.5, 0.7, 0.9):
            yield Case(f"{sparsity:.0%}", random_masks(sparsity), rivals=DENSE_INT8)
    elif section == "sparsity":
        for sparsity in (0, 0.3, 0.5, 0.7, 0.9, 0.98):
            # Below 50% the peers take seconds for a call.
            rivals = [*PEERS, *DENSE_INT8, "masked dense"] if sparsity >= 0.5 else []
            yield Case(f"{sparsity:.0%}", random_masks(sparsity), rivals=rivals)
    elif section == "rows":
        for rows in (1, 4, 16, 64):
            yield Case(f"90%, {counted(rows)}", random_masks(0.9), rows, rivals=PEERS)
    elif section == "threads":
        for rows in (1, 64, 512):
            label = f"90%, {counted(rows)}, 1 thread"
            yield Case(label, random_masks(0.9), rows, threads=1)
    elif section == "shapes":
        shapes = [(0.9, 1024, 1024), (0.9, 1000, 2999), (0.9, 4096, 4096), (0.999, 50_000, 512)]
        for sparsity, inputs, outputs in shapes:
            masks = random_masks(sparsity, [(inputs, outputs)])
            yield Case(f"{sparsity:.1%}, {inputs}→{outputs}", masks)
    elif section == "bfloat16":
        for rows, sparsity in itertools.product((512, 16, 1), (0, 0.1, 0.5, 0.7, 0.9)):
            label = f"{sparsity:.0%}, {counted(rows)}, bfloat16"
            yield Case(label, random_masks(sparsity), rows, dtype=torch.bfloat16)
    elif dlmc is not None:
        for path in sorted(dlmc.glob("*.smtx")):
            yield Case(path.stem, [read_smtx(path)], rivals=PEERS)


def run(case: Case, rounds: int, peers: bool, left_out: dict[str, str]) -> Speeds:
    rivals = [name for name in case.rivals if peers or name not in PEERS]
    each = []
    for mask in case.masks:
        source = pruned_linear(mask, case.dtype)
        speeds, reasons = measure(source, case.rows, case.threads, rivals, rounds)
        each.append(speeds)
        for name, reason in reasons.items():
            left_out.setdefault(name, f"first at {case.label}: {reason}")

    def mean(name: str, column: int) -> float | None:
        values = [speeds[name][column] for speeds in each]
        return None if None in values else statistics.geometric_mean(values)

    complete = [name for name in each[0] if all(name in speeds for speeds in each)]
    return {name: (mean(name, 0), mean(name, 1)) for name in complete}


def table(section: str, lines: dict[str, Speeds]) -> str:
    others = [name for name in RIVALS if any(name in speeds for speeds in lines.values())]
    names = [OURS, *(name for name in others if name != OURS)]

    def cell(speeds: Speeds, name: str) -> str:
        shown = [f"{speed:.{1 if speed >= 2 else 2}f}" for speed in speeds.get(name, ()) if speed]
        return " / ".join(shown)

    rows = [[section, *names], ["---"] * (1 + len(names))]
    rows += [[label, *(cell(speeds, name) for name in names)] for label, speeds in lines.items()]
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--sections", nargs="+", choices=SECTIONS, default=SECTIONS)
    parser.add_argument("--dlmc", type=Path, metavar="DIR", help="a folder of .smtx patterns")
    parser.add_argument("--no-peers", action="store_true", help="leave out the sparse libraries")
    parser.add_argument("--rounds", type=int, default=7, help="turns for each rival")
    parser.add_argument("--out", type=Path, default=Path("runs/benchmark"), metavar="DIR")
    options = parser.parse_args()
    if options.dlmc and not any(options.dlmc.glob("*.smtx")):
        parser.error(f"{options.dlmc} holds no .smtx file")
    warnings.filterwarnings("ignore", "Sparse (CSR|CSC|invariant)")
    torch.manual_seed(0)
    options.out.mkdir(parents=True, exist_ok=True)
    machine = f"{processor()}, {native.instruction_set()} kernels, torch {torch.__version__}"
    left_out: dict[str, str] = {}
    with (options.out / "layers.md").open("w", encoding="utf-8") as file:

        def say(text: str) -> None:
            print(text, end="\n\n", flush=True)
            print(text, end="\n\n", file=file, flush=True)

        say(
            "Multiples of the fastest dense code of the same dtype, forward / forward plus "
            f"backward, on {machine}. Unless a line says otherwise: float32, 512 rows, 2 threads, "
            "geometric mean of 768→3072 and 3072→768."
        )
        for section in options.sections:
            lines = {
                case.label: run(case, options.rounds, not options.no_peers, left_out)
                for case in cases_of(section, options.dlmc)
            }
            say(table(section, lines) if lines else "No real patterns were timed: give --dlmc.")
            if section == "sparsity":
                by_sparsity = {float(label[:-1]) / 100: line for label, line in lines.items()}
                title = f"768→3072 and 3072→768, 512 rows, float32, 2 threads; {machine}"
                plot(by_sparsity, title, options.out / "speed.png")
        for name, reason in left_out.items():
            say(f"{name} was left out, {reason}")


if __name__ == "__main__":
    main()
