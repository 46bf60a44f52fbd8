"""Time a Llama model of transformers in llama.cpp."""

from __future__ import annotations

import importlib
import json
import subprocess
from pathlib import Path
from typing import Any


def write_gguf(model: Any, path: Path) -> None:
    """In Q8_0, and for timing only: it has no vocabulary, and the heads' rows are not reordered."""
    gguf, config = importlib.import_module("gguf"), model.config
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(config.vocab_size)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for key, parameter in model.named_parameters():
        dtype = gguf.GGMLQuantizationType["Q8_0" if parameter.dim() == 2 else "F32"]
        data = gguf.quantize(parameter.detach().numpy(), dtype)
        writer.add_tensor(names.get_name(key, (".weight",)), data, raw_dtype=dtype)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def seconds_per_token(program: Path, file: Path, prompt: int, tokens: int, threads: int) -> float:
    options = {
        "-m": file,
        "-p": 0,
        "-d": prompt,
        "-n": tokens,
        "-t": threads,
        "-r": 1,
        "-o": "json",
    }
    command = [str(program), *(str(part) for pair in options.items() for part in pair)]
    (result,) = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
    return 1 / float(result["avg_ts"])
