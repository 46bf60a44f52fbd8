"""Adapters such as LoRA's, known by their looks, since importing peft takes seconds."""

from __future__ import annotations

from torch import nn

# Where a LoRA layer lists those of its adapters that are masked to its base layer's pattern.
MASKED_ADAPTERS = "lora_pattern"


def adapters(model: nn.Module) -> dict[nn.Module, str]:
    """The modules that adapters are made of, each with its method's name, such as "lora"."""
    found: dict[nn.Module, str] = {}
    for parent in model.modules():
        children = dict(parent.named_children())
        is_pefts = "base_layer" in children and hasattr(parent, "adapter_layer_names")
        for name, child in children.items():
            if (is_pefts and name != "base_layer") or name.lower().startswith("lora_"):
                found |= dict.fromkeys(child.modules(), name.partition("_")[0])
    return found


def refuse_masked_adapters(model: nn.Module, action: str) -> None:
    """For an action that takes away the patterns, without which such an adapter is another."""
    for path, module in model.named_modules():
        if module._modules.get(MASKED_ADAPTERS):
            raise ValueError(
                f"cannot {action} a model whose LoRA adapters are masked to its patterns, as in "
                f"{path!r}. First merge them: model = model.merge_and_unload()."
            )
