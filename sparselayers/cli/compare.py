"""Compare two Hugging Face models: how well their outputs match, their speed and their size."""

from __future__ import annotations

import argparse
from dataclasses import replace

from sparselayers.cli import options
from sparselayers.cli.data import samples
from sparselayers.inference.comparison import compare


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("dense", help=options.MODEL_HELP)
    parser.add_argument("other", help="the same for the pruned or quantised model")
    options.add_path(parser, "--data", samples.DATA_HELP, required=True)
    samples.add_text_arguments(parser)
    parser.add_argument(
        "--samples",
        type=options.count,
        metavar="N",
        help="the most to use (default: 32 windows, 1,000 texts or 500 images)",
    )
    parser.add_argument("--device", default="cpu", help="where to run (default: cpu)")


def run(arguments: argparse.Namespace) -> None:
    options.check_exists(arguments.data)
    from sparselayers.cli import pretrained  # takes seconds, which other commands need not

    dense = pretrained.Pretrained(arguments.dense, arguments.device)
    other = pretrained.Pretrained(arguments.other, arguments.device)
    dense.check_alike(other)
    sizes, models = (dense.stored_bytes(), other.stored_bytes()), (dense.model, other.model)
    found = samples.read(arguments.data, dense, arguments, arguments.samples, scoring=True)
    batches = found.as_batches(found.items[: arguments.samples or found.to_score])
    if dense.encoder is not None:
        models = dense.encoder, pretrained.load_encoder(other.source, other.model)
    print(replace(compare(*models, batches), bytes=sizes))
