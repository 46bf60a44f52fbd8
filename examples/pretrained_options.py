"""The command line that the examples on pretrained models share."""

from __future__ import annotations

import argparse
from pathlib import Path


def parse_arguments(
    description: str, model: str, config: Path, data_files: tuple[str, ...]
) -> argparse.Namespace:
    """`model` and `config` are defaults. `data_files` must be in the folder given as --data."""
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--data", type=Path, required=True, help=f"holds {', '.join(data_files)}")
    parser.add_argument("--config", type=Path, default=config, help="the recipe")
    parser.add_argument("--model", default=model, help="a model's name or folder")
    parser.add_argument("--output", type=Path, help="where to save the sparse model")
    arguments = parser.parse_args()
    for path in (*(arguments.data / name for name in data_files), arguments.config):
        if not path.exists():
            parser.error(f"{path} does not exist")
    return arguments


def with_held_out(count: int) -> int:
    """How many samples leave `count` to calibrate on, once `sl.sparsify` has held out a tenth."""
    return count + (count - 1) // 9
