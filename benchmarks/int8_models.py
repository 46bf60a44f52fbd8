"""Whole models in sparse int8, beside dense int8: DistilBERT on a batch, and SmolLM2 generating.

Speed does not depend on which weights are kept, so the models are pruned by magnitude.

It needs onnx, onnxruntime and gguf. Torch's dense int8 is `quantize_dynamic` on its `x86` engine.
SmolLM2 generates 32 tokens greedily, after a prompt of 16 whose own pass is not counted.
"""

from __future__ import annotations

import argparse
import copy
import functools
import importlib
import statistics
import tempfile
import time
import warnings
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import nn

import sparselayers as sl
from benchmarks import llama_cpp
from benchmarks.rivals import onnx_session
from benchmarks.timing import interleaved, processor
from sparselayers.ops.backends import native

LANGUAGE_MODEL = "HuggingFaceTB/SmolLM2-135M"
TORCH_INT8, ONNX_INT8 = "torch int8", "ONNX Runtime int8"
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


def distilbert(**options: Any) -> Any:
    """Random weights time like trained ones, and need no download."""
    torch.manual_seed(0)
    config = transformers.DistilBertConfig(**options)
    return transformers.DistilBertForSequenceClassification(config).eval()


def onnx_int8(ids: torch.Tensor, path: Path) -> Callable[[], object]:
    """Exported for just this shape, and with ONNX Runtime's fused norms and GELU."""
    if not path.exists():
        exported, model = path.with_suffix(".float"), distilbert(attn_implementation="eager")
        torch.onnx.export(model, (ids,), exported, input_names=["ids"], dynamo=False)
        optimizer = importlib.import_module("onnxruntime.transformers.optimizer")
        fused = optimizer.optimize_model(str(exported), "bert", 12, 768, opt_level=0)
        fused.save_model_to_file(str(exported))
        quantize = importlib.import_module("onnxruntime.quantization").quantize_dynamic
        options = {"DefaultTensorType": importlib.import_module("onnx").TensorProto.FLOAT}
        quantize(exported, path, per_channel=True, extra_options=options)
        exported.unlink()
    return functools.partial(onnx_session(path).run, None, {"ids": ids.numpy()})


def profile(model: nn.Module, call: Callable[[], object], rounds: int) -> str:
    """The median milliseconds in each class of module, without those in its children."""
    spent, running = Counter[str](), list[str]()

    def switch(name: str | None, *_: object) -> None:
        """Enter a module of this class, or with None leave one."""
        now = time.perf_counter()
        spent.update(dict.fromkeys(running[-1:], now))
        running.append(name) if name else running.pop()
        spent.subtract(dict.fromkeys(running[-1:], now))

    for module in model.modules():
        module.register_forward_pre_hook(functools.partial(switch, type(module).__name__))
        module.register_forward_hook(functools.partial(switch, None))
    samples = []
    for _ in range(rounds):
        spent.clear()
        call()
        samples.append(spent.copy())
    medians = Counter({name: statistics.median(each[name] for each in samples) for name in spent})
    return ", ".join(f"{name} {seconds * 1e3:.1f}" for name, seconds in medians.most_common(5))


def encoder(options: argparse.Namespace, cache: Path) -> None:
    models = {"float32": distilbert()}
    models[TORCH_INT8] = torch_int8(models["float32"])
    for sparsity in (50, 70, 90):
        rule = {
            "targets": "distilbert.transformer.*",
            "sparsity": sparsity / 100,
            "structure": "1x4",
        }
        models[f"1x4 int8 at {sparsity}%"] = sparse_int8(
            distilbert, rule, cache / f"bert-{sparsity}"
        )
    for name in list(models)[-2:]:
        models[f"{name}, the rest in bfloat16"] = copy.deepcopy(models[name]).bfloat16()
    ids = torch.randint(30_000, (8, 128), generator=torch.Generator().manual_seed(0))
    calls = {name: functools.partial(model, ids) for name, model in models.items()}
    try:
        calls[ONNX_INT8] = onnx_int8(ids, cache / "bert-int8.onnx")
    except (ImportError, RuntimeError) as error:
        print(f"Without {ONNX_INT8}: {error}")
    with torch.inference_mode():
        seconds = interleaved(calls, options.rounds)
    rival = min(seconds.keys() & {TORCH_INT8, ONNX_INT8}, key=seconds.__getitem__)
    print(f"DistilBERT, 8 × 128 tokens, beside {rival}")
    for name, each in seconds.items():
        print(f"  {name}: {each * 1e3:.1f} ms, {seconds[rival] / each:.2f}×", flush=True)
    with torch.inference_mode():
        for name in ("1x4 int8 at 70%", "1x4 int8 at 90%"):
            print(f"  ms in {name}: {profile(models[name], calls[name], options.rounds)}")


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
    parts = {"encoder": encoder, "generation": generation}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--only", choices=parts)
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
        for name, part in parts.items():
            if options.only in (None, name):
                part(options, cache)


if __name__ == "__main__":
    main()
