"""DistilBERT at 90% beside the dense model: inference, and a whole fine-tuning step."""

from __future__ import annotations

import argparse
import copy
from collections.abc import Callable

import torch
from torch import nn
from transformers import DistilBertConfig, DistilBertForSequenceClassification

import sparselayers as sl
from benchmarks.timing import interleaved, processor

RECIPE = {"prune": [{"targets": ["distilbert.transformer.*"], "sparsity": 0.9}]}


def training_step(
    model: nn.Module, batch: dict[str, torch.Tensor], fused: bool
) -> Callable[[], None]:
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5, fused=fused)

    def step() -> None:
        model(**batch).loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def report(label: str, seconds: dict[str, float]) -> None:
    dense, sparse = seconds["dense"], seconds["sparse"]
    print(
        f"{label}: {dense * 1e3:.0f} ms dense, {sparse * 1e3:.0f} ms sparse, {dense / sparse:.2f}×"
    )


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=7)
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    torch.manual_seed(0)
    # Random weights time like trained ones, and need no download.
    config = DistilBertConfig()
    sparse = DistilBertForSequenceClassification(config).eval()
    sl.sparsify(sparse, RECIPE)
    dense = copy.deepcopy(sparse)
    sl.densify(dense)
    models = {"dense": dense, "sparse": sparse}
    ids, labels = torch.randint(config.vocab_size, (8, 128)), torch.randint(2, (8,))
    print(f"8 × 128 tokens, float32, {options.threads} threads, {processor()}")
    with torch.inference_mode():
        torch.testing.assert_close(sparse(ids).logits, dense(ids).logits, rtol=1e-4, atol=1e-5)
        calls = {name: (lambda model=model: model(ids)) for name, model in models.items()}
        report("inference", interleaved(calls, options.rounds))
    batch = {"input_ids": ids, "labels": labels}
    for label, fused in (("AdamW", False), ("AdamW(fused=True)", True)):
        steps = {name: training_step(model.train(), batch, fused) for name, model in models.items()}
        report(f"step with {label}", interleaved(steps, options.rounds))


if __name__ == "__main__":
    main()
