"""Prune an ImageNet classifier in one shot, and compare its accuracy before and after.

    python examples/prune_image_model.py --data DIR --config configs/resnet50_admm_70.yaml

DIR/calibration holds JPEG images without labels. DIR/test holds those to score, each named by the
number of its class, as in 281.jpg or 281_tabby.jpg. All are cut to 224 × 224 about their centre.
"""

from __future__ import annotations

import time
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageOps
from pretrained_options import parse_arguments, with_held_out
from torch import Tensor, nn
from transformers import AutoModelForImageClassification

import sparselayers as sl

MODEL = "microsoft/resnet-50"
CONFIG = Path(__file__).parents[1] / "configs" / "resnet50_admm_70.yaml"
SIZE = (224, 224)
MEAN, DEVIATION = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])  # of ImageNet


def images_in(folder: Path) -> list[Path]:
    paths = sorted(path for path in folder.iterdir() if path.suffix.lower() in (".jpg", ".jpeg"))
    if not paths:
        raise SystemExit(f"{folder}: expected JPEG images, got none")
    return paths


def read_images(paths: list[Path]) -> Tensor:
    pixels = np.stack([ImageOps.fit(Image.open(path).convert("RGB"), SIZE) for path in paths])
    return ((torch.from_numpy(pixels) / 255 - MEAN) / DEVIATION).permute(0, 3, 1, 2).contiguous()


@torch.no_grad()
def accuracy(model: nn.Module, images: Tensor, labels: Tensor) -> float:
    guesses = torch.cat([model(batch).logits.argmax(1) for batch in images.split(4)])
    return (guesses == labels).float().mean().item()


def main() -> None:
    arguments = parse_arguments(__doc__, MODEL, CONFIG, ("calibration", "test"))
    recipe = sl.Recipe.load(arguments.config)
    settings = recipe.train
    model = AutoModelForImageClassification.from_pretrained(arguments.model).eval()
    count = with_held_out(settings["calibration_images"])
    unlabelled = images_in(arguments.data / "calibration")[:count]
    scored = images_in(arguments.data / "test")[:: settings["test_every"]]
    calibration, test = read_images(unlabelled), read_images(scored)
    labels = torch.tensor([int(path.stem.partition("_")[0]) for path in scored])

    dense = accuracy(model, test, labels)
    started = time.process_time()
    print(sl.sparsify(model, recipe, calibration=calibration.split(settings["batch_size"])))
    print(f"pruned in {time.process_time() - started:.0f} s of CPU time")
    print(f"top-1 accuracy: dense {dense:.1%}, sparse {accuracy(model, test, labels):.1%}")
    if arguments.output is not None:
        sl.hf.save_pretrained(model, arguments.output)


if __name__ == "__main__":
    main()
