"""Build a transformers model whose weights take no memory, and fill it from a checkpoint."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.overrides import TorchFunctionMode

from sparselayers.checkpoint.contents import Checkpoint, key_of
from sparselayers.checkpoint.restore import restore
from sparselayers.integrations.hf.folder import LOADED_COUNTS, weight_counts


class _MatricesOnMeta(TorchFunctionMode):
    """Layers allocate their weights with torch.empty, so divert that and nothing else.

    Under torch.device("meta"), buffers that are computed and never saved, such as rotary
    frequencies, would be lost as well.
    """

    def __init__(self, spared: set[int]) -> None:
        super().__init__()
        self.spared = spared  # calls to leave alone, by their number
        self.calls = 0
        self.strays: dict[torch.UntypedStorage, int] = {}  # diverted, and not yet a parameter

    def note_parameter(self, module: nn.Module, name: str, parameter: Tensor | None) -> None:
        if parameter is not None and parameter.is_meta:
            self.strays.pop(parameter.untyped_storage(), None)

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is torch.empty:
            size = args[0] if args and isinstance(args[0], Sequence) else kwargs.get("size", args)
            self.calls += 1
            if len(size) >= 2 and self.calls not in self.spared:
                matrix = func(*args, **{**kwargs, "device": "meta"})
                self.strays[matrix.untyped_storage()] = self.calls
                return matrix
        return func(*args, **kwargs)


def build_skeleton(model_class: Any, config: Any) -> Any:
    """The model with its matrices on the meta device."""
    model = _construct(model_class, config, spared=set())
    saved = model.state_dict().keys()
    for key, buffer in model.named_buffers():
        if buffer.is_meta and key not in saved:
            raise ValueError(
                f"its buffer {key} is neither saved nor computed. Build the model yourself, and "
                "load model.safetensors into it with sl.load."
            )
    return model


def fill(model: Any, checkpoint: Checkpoint) -> None:
    """Give the model the checkpoint's tensors, on the CPU, with their own dtypes and ties."""
    _tie_as_saved(model, checkpoint)
    saved = model.state_dict().keys()
    for key, buffer in model.named_buffers():
        if key in saved:
            path, _, name = key.rpartition(".")
            setattr(model.get_submodule(path), name, buffer.to("meta"))
    restore(model, checkpoint)
    vars(model)[LOADED_COUNTS] = weight_counts(model)


def _construct(model_class: Any, config: Any, spared: set[int]) -> Any:
    """A matrix that is not a parameter must be real: a product with a meta one returns garbage.

    Which ones those are shows only afterwards, so a model that has any is built again.
    """
    mode = _MatricesOnMeta(spared)
    try:
        with (
            register_module_parameter_registration_hook(mode.note_parameter),
            torch.random.fork_rng(devices=[]),
            torch.device("cpu"),
            mode,
        ):
            model = model_class._from_config(config)
        if not mode.strays:
            return model
    except RuntimeError:  # as from reading a meta tensor
        if not mode.strays:
            raise
    return _construct(model_class, config, spared | set(mode.strays.values()))


def _tie_as_saved(model: Any, checkpoint: Checkpoint) -> None:
    """A config may say that weights are tied which its user has untied, or the reverse."""
    parameters: dict[int, nn.Parameter] = {}
    sparse = {each.stock_key: checkpoint.state[each.keys[0]] for each in checkpoint.layers.values()}
    sparse |= {each.stock_key: each.values for each in checkpoint.quantized.values()}
    for path, module in model.named_modules(remove_duplicate=False):
        for name, own in module._parameters.items():
            if own is not None:
                key = key_of(path, name)
                saved: Tensor = checkpoint.state.get(key, sparse.get(key, own))
                fresh = nn.Parameter(torch.empty_like(own, device="meta"), own.requires_grad)
                is_saved = key in sparse or (saved is not own and saved.shape == own.shape)
                tied = parameters.setdefault(id(saved), fresh) if is_saved else fresh
                module._parameters[name] = tied
    named = dict(model.named_parameters(remove_duplicate=False))
    ties = getattr(model, "all_tied_weights_keys", {})
    for target, source in list(ties.items()):
        if named.get(target) is not named.get(source):
            del ties[target]
