"""The command line of a benchmark that is made of named cases."""

from __future__ import annotations

import argparse
import warnings
from collections.abc import Callable, Mapping

import torch

from benchmarks.timing import processor


def run_cases(cases: Mapping[str, Callable[[], None]], description: str) -> None:
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("cases", nargs="*", help=f"some of {', '.join(cases)}; by default all")
    names = parser.parse_args().cases or list(cases)
    if unknown := set(names) - set(cases):
        parser.error(f"expected some of {', '.join(cases)}, got {', '.join(sorted(unknown))}")
    warnings.filterwarnings("ignore", "Sparse (CSR tensor support|invariant checks)")
    print(f"{processor()}, {torch.get_num_threads()} threads, torch {torch.__version__}, float32")
    for name in names:
        torch.manual_seed(0)
        cases[name]()
