"""SmolLM2 generating in sparse int8, beside torch's dense int8 and llama.cpp.

Speed does not depend on which weights are kept, so the model is pruned by magnitude. Torch's dense
int8 is `quantize_dynamic` on its `x86` engine. It generates 32 tokens greedily, after a prompt of
16 whose own pass is not counted.
"""

from __future__ import annotations

import argparse
import functools
import statistics
import tempfile
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import nn

import sparselayers as sl
from benchmarks import llama_cpp
from benchmarks.timing import processor
from sparselayers.ops.backends import native

LANGUAGE_MODEL = "HuggingFaceTB/SmolLM2-135M"
TORCH_INT8 = "torch int8"
PROMPT_TOKENS, NEW_TOKENS = 16, 32


def sparse_int8(build: Callable[[], nn.Module], rule: dict[str, Any], folder: Path) -> Any:
    if not (folder / "model.safetensors").exists():
        model = build()
        sl.sparsify(model, rule)
        sl.hf.save_pretrained(sl.quantize(model, dense=True), folder)
    return sl.hf.from_pretrained(folder)


def torch_int8(model: nn.Module) -> nn.Module:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # it is deprecated, and still the usual way
        return torch.ao.quantization.quantize_dynamic(model, {nn.Linear})


def seconds_per_token(model: Any) -> float:
    """Of greedy `generate`, without the prompt's pass."""
    times = []

    def note(ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        times.append(time.perf_counter())
        return scores

    prompt = torch.arange(100, 100 + PROMPT_TOKENS)[None]
    lengths = {"min_new_tokens": NEW_TOKENS + 1, "max_new_tokens": NEW_TOKENS + 1}
    with torch.inference_mode():
        model.generate(prompt, do_sample=False, pad_token_id=0, logits_processor=[note], **lengths)
    return (times[-1] - times[0]) / NEW_TOKENS


def generation(options: argparse.Namespace, cache: Path) -> None:
    load = transformers.AutoModelForCausalLM.from_pretrained
    build = functools.partial(load, LANGUAGE_MODEL, dtype=torch.float32)
    models = {"float32": build()}
    models[TORCH_INT8] = torch_int8(models["float32"])
    for kept in (8, 4):
        rule = {"targets": "model.layers.*", "structure": f"{kept}:16"}
        models[f"{kept}:16 int8"] = sparse_int8(build, rule, cache / f"smol-{kept}of16")
    turns = {name: functools.partial(seconds_per_token, model) for name, model in models.items()}
    if options.llama_bench is not None:
        if not (file := cache / "smol-q8_0.gguf").exists():
            llama_cpp.write_gguf(models["float32"], file)
        settings = (options.llama_bench, file, PROMPT_TOKENS, NEW_TOKENS, options.threads)
        turns["llama.cpp Q8_0"] = functools.partial(llama_cpp.seconds_per_token, *settings)
    rounds = [{name: turn() for name, turn in turns.items()} for _ in range(options.rounds)]
    seconds = {name: statistics.median(each[name] for each in rounds) for name in turns}
    print(f"SmolLM2-135M generating, beside {TORCH_INT8}")
    for name, each in seconds.items():
        print(f"  {name}: {1 / each:.1f} tokens/s, {seconds[TORCH_INT8] / each:.2f}×", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--cache", type=Path, help="a folder that keeps the prepared models")
    parser.add_argument("--llama-bench", type=Path, help="llama.cpp's program; needs `gguf` too")
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    transformers.logging.disable_progress_bar()
    print(f"{options.threads} threads, {processor()}, {native.library.library().instruction_set}")
    with tempfile.TemporaryDirectory() as scratch:
        (cache := options.cache or Path(scratch)).mkdir(parents=True, exist_ok=True)
        generation(options, cache)


if __name__ == "__main__":
    main()
