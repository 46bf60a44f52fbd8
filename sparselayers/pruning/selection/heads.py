"""The task heads of transformers models, found without importing it, which takes seconds."""

from __future__ import annotations

from torch import nn

_USUAL_NAMES = ("lm_head", "classifier")


def task_heads(model: nn.Module) -> set[nn.Module]:
    """The modules that a model for a task adds to its base model, other than tied ones."""
    found: set[nn.Module] = set()
    for parent in filter(_is_pretrained, model.modules()):
        children = dict(parent.named_children())
        has_base = parent.base_model_prefix in children  # T5 and CLIP hold their parts directly
        heads = [
            child
            for name, child in children.items()
            if (name != parent.base_model_prefix if has_base else name in _USUAL_NAMES)
            and not any(map(_is_pretrained, child.modules()))
        ]
        body = (child for child in children.values() if child not in heads)
        shared = {id(each) for child in body for each in child.parameters()}
        found.update(
            module
            for head in heads
            for module in head.modules()
            if shared.isdisjoint(map(id, module.parameters(recurse=False)))
        )
    return found


def _is_pretrained(module: nn.Module) -> bool:
    return hasattr(type(module), "base_model_prefix")
