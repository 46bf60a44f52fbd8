"""Prune a causal language model in one shot, and compare its perplexity before and after.

    python examples/prune_language_model.py --data DIR --config configs/distilgpt2_wanda.yaml

DIR holds plain text: valid.txt to calibrate on and test.txt to score, as WikiText-2 does.
"""

from __future__ import annotations

import math
import time
from pathlib import Path
from typing import Any

import torch
from pretrained_options import parse_arguments, with_held_out
from torch import Tensor, nn
from torch.nn import functional as F
from transformers import AutoModelForCausalLM, AutoTokenizer

import sparselayers as sl

MODEL = "distilbert/distilgpt2"
CONFIG = Path(__file__).parents[1] / "configs" / "distilgpt2_sparsegpt.yaml"


def read_windows(path: Path, tokenizer: Any, count: int, length: int) -> Tensor:
    """The text's first `count` windows of `length` tokens."""
    text = path.read_text(encoding="utf-8")
    tokens = tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]
    if len(tokens) < count * length:
        raise SystemExit(f"{path}: expected at least {count * length} tokens, got {len(tokens)}")
    return torch.tensor(tokens[: count * length]).view(count, length)


@torch.no_grad()
def perplexity(model: nn.Module, windows: Tensor) -> float:
    losses = [
        F.cross_entropy(model(window[None]).logits[0, :-1].float(), window[1:]).item()
        for window in windows
    ]
    return math.exp(sum(losses) / len(losses))


def main() -> None:
    arguments = parse_arguments(__doc__, MODEL, CONFIG, ("valid.txt", "test.txt"))
    recipe = sl.Recipe.load(arguments.config)
    settings = recipe.train
    tokenizer = AutoTokenizer.from_pretrained(arguments.model)
    model = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.float32).eval()
    counts = {
        "valid.txt": with_held_out(settings["calibration_windows"]),
        "test.txt": settings["test_windows"],
    }
    calibration, test = (
        read_windows(arguments.data / name, tokenizer, count, settings["window"])
        for name, count in counts.items()
    )

    dense = perplexity(model, test)
    started = time.process_time()
    print(sl.sparsify(model, recipe, calibration=calibration.split(settings["batch_size"])))
    print(f"pruned in {time.process_time() - started:.0f} s of CPU time")
    print(f"perplexity: dense {dense:.2f}, sparse {perplexity(model, test):.2f}")
    if arguments.output is not None:
        sl.hf.save_pretrained(model, arguments.output)
        tokenizer.save_pretrained(arguments.output)


if __name__ == "__main__":
    main()
