"""Hugging Face transformers and peft. Importing this lets their loaders open sparse models."""

# ruff: noqa: E402  (an old transformers must be named before an import fails on it)

from __future__ import annotations

import importlib.util
from typing import Any

from torch import nn

try:
    from transformers.utils.versions import require_version
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        'sl.hf needs transformers. Install it with: pip install "sparselayers[hf]"', name=error.name
    ) from None

require_version("transformers>=5.27", 'sl.hf needs it: pip install --upgrade "sparselayers[hf]"')

from sparselayers.integrations import hooks
from sparselayers.integrations.hf.callback import PruningCallback
from sparselayers.integrations.hf.pretrained import from_pretrained, save_pretrained
from sparselayers.nn.conversion import events

__all__ = ["PruningCallback", "from_pretrained", "get_peft_model", "save_pretrained"]

PruningCallback.__module__ = __name__  # pickles name it by its public path
events.install_hooks()  # loaders run before any sparse layer exists
if importlib.util.find_spec("peft"):
    hooks.load_integration("peft.injection")  # peft reads an adapter's type before any model


def get_peft_model(
    model: nn.Module, lora_config: Any, adapter_name: str = "default", **options: Any
) -> Any:
    """`peft.get_peft_model`, with each sparse layer's update masked to that layer's pattern.

    Merging is then exact, and leaves the model as sparse as it was. Dense and int8 layers get
    plain LoRA.

    Args:
        model: Any module, which is changed in place. A `PeftModel` gets one more adapter.
        lora_config: A `peft.LoraConfig`.
        adapter_name: The new adapter's name.
        **options: As in `peft.get_peft_model`.

    Returns:
        The `PeftModel`.

    Raises:
        ValueError: If a target or an option needs a dense layer. The model stays as it was.

    Example:
        >>> from peft import LoraConfig
        >>> model = nn.Sequential(sl.SparseLinear(10, 10, sparsity=0.8))
        >>> tuned = sl.hf.get_peft_model(model, LoraConfig(r=2, target_modules=["0"]))
        >>> tuned.merge_and_unload()[0].nnz
        20
    """
    injection = importlib.import_module("sparselayers.integrations.peft.injection")
    return injection.get_peft_model(model, lora_config, adapter_name, **options)
