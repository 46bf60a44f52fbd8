"""sl.plan for a speed-up, beside uniform sparsity of the same speed.

The data is a folder of images, or a TSV file with a `sentence` column. Both models are pruned by
the plan's method, and judged on inputs that neither has seen.
"""

from __future__ import annotations

import argparse
import copy
import csv
import random
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

import sparselayers as sl
from benchmarks.timing import interleaved, processor
from sparselayers.cli import pretrained
from sparselayers.cli.data import folders, images

Batches = list[dict[str, Tensor]]
UNIFORM_SPARSITIES = (0.4, 0.6, 0.8, 0.95)


def load(name: str, data: Path) -> tuple[nn.Module, Batches, Batches]:
    """The model, 16 batches to calibrate on and 16 to judge by."""
    model, reader = pretrained.load_model(name, "cpu"), pretrained.load_processor(name)
    if data.is_dir():
        files = random.Random(0).sample(folders.find_files(data, images.SUFFIXES), 256)
        batches = [images.image_inputs(files[at::32], model, reader) for at in range(32)]
        return model, batches[::2], batches[1::2]
    with data.open(encoding="utf-8", newline="") as stream:
        rows = list(csv.DictReader(stream, delimiter="\t", quoting=csv.QUOTE_NONE))
    # Sentences of like length share a batch, so that little of it is padding.
    texts = sorted((row["sentence"] for row in random.Random(0).sample(rows, 1024)), key=len)
    options = {"padding": True, "return_tensors": "pt", "return_token_type_ids": False}
    batches = [dict(reader(texts[at : at + 32], **options)) for at in range(0, 1024, 32)]
    return model, batches[::2], batches[1::2]


def pruned(model: nn.Module, recipe: Any, calibration: Batches | None = None) -> nn.Module:
    twin = copy.deepcopy(model)
    sl.sparsify(twin, recipe, calibration=calibration)
    return twin


def speedups(
    dense: nn.Module, models: Mapping[str, nn.Module], calibration: Batches, rounds: int
) -> dict[str, float]:
    """On the batch of the median size, as in the plan."""
    by_size = sorted(calibration, key=lambda batch: sum(map(Tensor.numel, batch.values())))
    batch, rivals = by_size[len(by_size) // 2], {"dense": dense, **models}
    with torch.inference_mode():
        calls = {name: (lambda model=model: model(**batch)) for name, model in rivals.items()}
        seconds = interleaved(calls, rounds)
    return {name: seconds["dense"] / seconds[name] for name in models}


def uniform_as_fast(model: nn.Module, recipe: sl.Recipe, calibration: Batches) -> dict[str, Any]:
    """The search goes by magnitude patterns, which take no time to make."""
    quick = sl.Recipe(prune=[replace(rule, method="magnitude") for rule in recipe.prune])
    models = {str(s): pruned(model, {"types": "all", "sparsity": s}) for s in UNIFORM_SPARSITIES}
    planned, *others = speedups(
        model, {"plan": pruned(model, quick), **models}, calibration, 5
    ).values()
    sparsity = np.interp(-1 / planned, -1 / np.maximum.accumulate(others), UNIFORM_SPARSITIES)
    return {"types": "all", "sparsity": round(float(sparsity), 3), "method": recipe.prune[0].method}


@torch.inference_mode()
def predictions(model: nn.Module, batches: Batches) -> Tensor:
    return torch.cat([model(**batch).logits for batch in batches]).double().log_softmax(1)


def describe(model: nn.Module, held_out: Batches, wanted: Tensor) -> str:
    found = predictions(model, held_out)
    divergence = nn.functional.kl_div(found, wanted, reduction="batchmean", log_target=True)
    agreement = (found.argmax(1) == wanted.argmax(1)).double().mean()
    removed = sl.summary(model).removed
    return f"KL {divergence:.4g}, same class {agreement:.1%}, {removed:.1%} of the model removed"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("data", type=Path)
    parser.add_argument("--speedup", type=float, default=2)
    parser.add_argument("--threads", type=int, default=2)
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    model, calibration, held_out = load(options.model, options.data)
    planned = sl.plan(model, calibration, speedup=options.speedup)
    uniform = uniform_as_fast(model, planned, calibration)
    recipes = {"plan": planned, f"uniform {uniform['sparsity']:.1%}": uniform}
    models = {name: pruned(model, recipe, calibration) for name, recipe in recipes.items()}
    wanted = predictions(model, held_out)
    print(f"{options.model}, float32, {options.threads} threads, {processor()}")
    for name, speedup in speedups(model, models, calibration, 11).items():
        print(f"{name}: {speedup:.2f}×, {describe(models[name], held_out, wanted)}")


if __name__ == "__main__":
    main()
