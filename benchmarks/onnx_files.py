"""The size of sl.export_onnx's files against the dense export, and their error in ONNX Runtime.

python -m benchmarks.onnx_files [--models resnet distilbert] [--sparsity 0.9]
"""

from __future__ import annotations

import argparse
import tempfile
from pathlib import Path
from typing import Any

import onnxruntime
import torch
import transformers as hf
from torch import Tensor, nn

import sparselayers as sl

DISTILBERT = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"


def distilbert() -> tuple[nn.Module, Tensor, list[Any]]:
    """The model, an input, and the `types` to prune, each of which includes the one before."""
    model = hf.AutoModelForSequenceClassification.from_pretrained(DISTILBERT)
    return model, torch.randint(1000, 30000, (2, 64)), ["all", ["all", "Embedding"]]


def resnet() -> tuple[nn.Module, Tensor, list[Any]]:
    model = hf.AutoModelForImageClassification.from_pretrained("microsoft/resnet-50")
    return model, torch.randn(2, 3, 224, 224), ["all"]


def main() -> None:
    models = {"distilbert": distilbert, "resnet": resnet}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=models, default=list(models))
    parser.add_argument("--sparsity", type=float, default=0.9)
    arguments = parser.parse_args()
    torch.manual_seed(0)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    for name in arguments.models:
        model, input, steps = models[name]()
        with tempfile.TemporaryDirectory() as folder, torch.no_grad():
            path = Path(folder, "model.onnx")
            torch.onnx.export(model.eval(), (input,), path, external_data=False, verbose=False)
            dense = path.stat().st_size
            for types in steps:
                rule = {"types": types, "sparsity": arguments.sparsity, "spare_head": False}
                sl.sparsify(model, rule)
                sl.export_onnx(model, (input,), path)
                session = onnxruntime.InferenceSession(path, options)
                (output,) = session.run(None, {session.get_inputs()[0].name: input.numpy()})
                expected, size = model(input).logits, path.stat().st_size
                print(
                    f"{name}, types {types}: {size / 1e6:.1f} MB of {dense / 1e6:.1f} "
                    f"({size / dense:.1%}); logits up to {expected.abs().max():.3g} differ by "
                    f"{(torch.from_numpy(output) - expected).abs().max():.2g}",
                    flush=True,
                )


if __name__ == "__main__":
    main()
