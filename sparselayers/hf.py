"""Hugging Face transformers and peft. Importing this lets their loaders open sparse models."""

from sparselayers.integrations.hf import (
    PruningCallback,
    from_pretrained,
    get_peft_model,
    save_pretrained,
)

__all__ = ["PruningCallback", "from_pretrained", "get_peft_model", "save_pretrained"]
