"""Compare two Hugging Face models: how well their outputs match, their speed and their size."""

from __future__ import annotations

import argparse
from dataclasses import replace

from sparselayers.checkpoint.files import as_path
from sparselayers.cli import options
from sparselayers.cli.console import reporting_errors, require, say
from sparselayers.cli.data import samples
from sparselayers.inference.comparison import compare


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("dense", help="a name on the Hugging Face Hub, or a local folder")
    parser.add_argument("other", help="the same for the pruned or quantised model")
    parser.add_argument(
        "--data", required=True, type=as_path, metavar="PATH", help=samples.DATA_HELP
    )
    samples.add_text_arguments(parser)
    parser.add_argument(
        "--samples",
        type=options.count,
        metavar="N",
        help="the most to use (default: 32 windows, 1,000 texts or 500 images)",
    )
    parser.add_argument("--device", default="cpu", help="where to run (default: cpu)")


def run(arguments: argparse.Namespace) -> int:
    options.check_exists(arguments.data)
    require("transformers", extra="hf")
    from sparselayers.cli import pretrained, sentence_files  # slow, and other commands need neither

    sources = (arguments.dense, arguments.other)
    say(f"Loading {' and '.join(sources)}")
    dense, other = (pretrained.load_model(source, arguments.device) for source in sources)
    processor = pretrained.load_processor(arguments.dense)
    pretrained.check_alike(dense, processor, other, arguments.other)
    sizes = (pretrained.stored_bytes(dense, sources[0]), pretrained.stored_bytes(other, sources[1]))
    encoder = sentence_files.encoder_of(arguments.dense, dense)
    found = samples.read(
        arguments.data, dense, processor, encoder, arguments, arguments.samples, for_scoring=True
    )
    batches = found.as_batches(found.items[: arguments.samples or found.to_score])
    if encoder is not None:
        dense, other = encoder, sentence_files.load_encoder(arguments.other, other)
    with reporting_errors():
        print(replace(compare(dense, other, batches), bytes=sizes))
    return 0
