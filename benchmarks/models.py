"""Whole models under sl.compile, as multiples of OpenVINO on the unpruned model.

Each result is checked against the same weights in dense float32, and its relative error is shown.
The pretrained models are pruned by magnitude, since speed does not depend on the method.

It needs openvino, nncf, onnx and onnxruntime. Run `opt_in_out --opt_out` first, which turns off
OpenVINO's telemetry.
"""

from __future__ import annotations

import argparse
import copy
import functools
import tempfile
import time
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers
from PIL import Image
from torch import Tensor

import sparselayers as sl
from benchmarks import runtimes
from benchmarks.runtimes import Inputs, Runner
from benchmarks.timing import interleaved, processor
from sparselayers.ops.backends import native

_CALIBRATION_SAMPLES, _TOKENS = 32, 128
# A wrong result is off by about 1. Rounding alone can reach a third in a pruned, untuned model.
_TOLERANCES = {"int8": 0.5, "float32": 1e-4}


@dataclass
class Subject:
    checkpoint: str
    targets: str
    shapes: tuple[tuple[int, ...], ...]  # samples, and tokens for text
    loader: Any = transformers.AutoModel

    def build(self, **options: Any) -> Any:
        return self.loader.from_pretrained(self.checkpoint, **options).eval()


_TEXTS, _CLASSIFIER = ((8, 128), (1, 16)), transformers.AutoModelForImageClassification
SUBJECTS = {
    "distilbert": Subject(
        "distilbert/distilbert-base-uncased-finetuned-sst-2-english", "transformer.*", _TEXTS
    ),
    "minilm": Subject("sentence-transformers/all-MiniLM-L6-v2", "encoder.*", _TEXTS),
    "vit": Subject("google/vit-base-patch16-224", "vit.layers.*", ((1,),), _CLASSIFIER),
    "resnet": Subject("microsoft/resnet-50", "resnet.encoder.*", ((8,), (1,)), _CLASSIFIER),
}


def samples_of(subject: Subject, options: argparse.Namespace, count: int) -> Inputs:
    if subject.loader is _CLASSIFIER:
        images = [
            Image.open(path).convert("RGB") for path in sorted(options.images.iterdir())[:count]
        ]
        config = transformers.ImageProcessingMixin.get_image_processor_dict(subject.checkpoint)[0]
        pixels = torch.stack(
            [torch.tensor(bytearray(each.resize((224, 224)).tobytes())) for each in images]
        )
        pixels = pixels.view(-1, 224, 224, 3) / 255 - torch.tensor(config["image_mean"])
        return {
            "pixel_values": (pixels / torch.tensor(config["image_std"])).movedim(3, 1).contiguous()
        }
    tokenizer = transformers.AutoTokenizer.from_pretrained(subject.checkpoint)
    words = options.text.read_text(encoding="utf-8").split()
    texts = [" ".join(words[at * _TOKENS : (at + 1) * _TOKENS]) for at in range(count)]
    encoded = tokenizer(texts, truncation=True, max_length=_TOKENS, return_tensors="pt")
    return {name: encoded[name] for name in ("input_ids", "attention_mask")}


def sparse_model(
    subject: Subject, sparsity: float, calibration: list[Inputs] | None, path: Path
) -> Any:
    """In blocks and int8 if there is `calibration`."""
    model = subject.build()
    if not path.exists():
        rule = {"targets": subject.targets, "sparsity": sparsity}
        if sparsity:
            sl.sparsify(model, rule | ({"structure": "1x4"} if calibration else {}))
        if calibration:
            sl.quantize(model, dense=not sparsity, calibration=calibration)
        sl.save(model, path)
    else:
        sl.load(model, path)
    return model


def first_output(model: Any, inputs: Inputs) -> Tensor:
    return model(**inputs)[0]


def run(name: str, options: argparse.Namespace, cache: Path) -> None:
    subject, is_int8 = SUBJECTS[name], options.precision == "int8"
    samples = samples_of(subject, options, _CALIBRATION_SAMPLES + 8)
    batches = [
        {key: each[at : at + 8] for key, each in samples.items()}
        for at in range(0, _CALIBRATION_SAMPLES + 8, 8)
    ]
    calibration, dense = batches[1:], subject.build()
    models = {
        sparsity: sparse_model(
            subject,
            sparsity,
            calibration if is_int8 else None,
            cache / f"{name}-{sparsity}-{options.precision}.safetensors",
        )
        for sparsity in options.sparsities
    }
    for shape in subject.shapes:
        inputs = {key: each[tuple(map(slice, shape))].clone() for key, each in batches[0].items()}
        rival = f"OpenVINO {options.precision}"
        runners: dict[str, Runner] = {
            rival: runtimes.openvino(subject.build, calibration, inputs, cache / name, is_int8)
        }
        if is_int8 and "input_ids" in inputs and not options.only_openvino:
            runners["ONNX Runtime int8"] = runtimes.onnx_runtime(
                subject.build, inputs, cache / name
            )
        with torch.inference_mode():
            expected = dict.fromkeys(runners, first_output(dense, inputs))
            for sparsity, model in models.items():
                twin = sl.densify(copy.deepcopy(model))
                ways = {"compiled": sl.compile(copy.deepcopy(model))}
                ways |= {"eager": model} if options.eager else {}
                for way, each in ways.items():
                    runners[label := f"{sparsity:.0%} {way}"] = functools.partial(
                        first_output, each, inputs
                    )
                    expected[label] = first_output(twin, inputs)
            print(f"{name}, {' × '.join(map(str, shape))}")
            report(runners, expected, options)


def report(
    runners: dict[str, Runner], expected: dict[str, Tensor], options: argparse.Namespace
) -> None:
    errors, first_calls = {}, {}
    for label, runner in runners.items():
        start, result = time.perf_counter(), runner()
        first_calls[label] = time.perf_counter() - start
        errors[label] = float((result - expected[label]).norm() / expected[label].norm())
        if not errors[label] < _TOLERANCES[options.precision]:
            raise ArithmeticError(f"{label} is wrong, by {errors[label]:.1%}")
    seconds = interleaved(runners, options.rounds)
    for label, each in seconds.items():
        print(
            f"  {label}: {each * 1e3:.2f} ms, {next(iter(seconds.values())) / each:.2f}×, "
            f"error {errors[label]:.1%}, first call {first_calls[label]:.1f} s",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("models", nargs="+", choices=SUBJECTS)
    parser.add_argument("--text", type=Path, help="a file of at least 5,200 words of English")
    parser.add_argument("--images", type=Path, help="a folder of at least 40 photographs")
    parser.add_argument("--precision", choices=_TOLERANCES, default="int8")
    parser.add_argument("--sparsities", type=float, nargs="*", default=[0.7, 0.8, 0.9])
    parser.add_argument("--eager", action="store_true", help="also time them without sl.compile")
    parser.add_argument("--only-openvino", action="store_true", help="leave out ONNX Runtime")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--cache", type=Path, help="a folder that keeps the prepared models")
    options = parser.parse_args()
    for name in options.models:
        needed = "images" if SUBJECTS[name].loader is _CLASSIFIER else "text"
        if getattr(options, needed) is None:
            parser.error(f"{name} needs --{needed}")
    torch.set_num_threads(options.threads)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    warnings.filterwarnings("ignore", category=torch.jit.TracerWarning)
    print(f"{options.threads} threads, {processor()}, {native.instruction_set()}")
    with tempfile.TemporaryDirectory() as scratch:
        (cache := options.cache or Path(scratch)).mkdir(parents=True, exist_ok=True)
        for name in options.models:
            run(name, options, cache)


if __name__ == "__main__":
    main()
