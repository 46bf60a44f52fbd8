"""Put a checkpoint into a model: all of it, or nothing."""

from __future__ import annotations

import contextlib
import copy
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor, nn

from sparselayers.checkpoint.capture import inner_model, plain_path
from sparselayers.checkpoint.contents import Checkpoint
from sparselayers.checkpoint.fit import Fit, check_fit, holds_already, is_extra_state
from sparselayers.core.errors import CheckpointError
from sparselayers.core.pattern import trusted_pattern
from sparselayers.core.process import finish
from sparselayers.nn.conversion import optimizer_state
from sparselayers.nn.conversion.change import Holding, Step, change, packed, steps_to_quantize
from sparselayers.nn.conversion.convert import adapt_parents
from sparselayers.nn.conversion.ties import tied_to
from sparselayers.nn.slot import Slot
from sparselayers.pruning.allocation.depth import CannotRemove, find_stacks, keeping


def restore(model: nn.Module, checkpoint: Checkpoint) -> None:
    model = inner_model(model)
    with contextlib.ExitStack() as undo:
        for name, stack in find_stacks(model).items() if checkpoint.depth else ():
            kept, total = checkpoint.depth.get(plain_path(name), ((), 0))
            try:
                if len(kept) < len(stack) <= total:
                    undo.enter_context(keeping(model, name, kept))
            except CannotRemove as error:
                raise CheckpointError(f"{checkpoint.source} does not fit: {error}") from None
        checkpoint = checkpoint.renamed(_compiled_paths(model))
        fit = check_fit(model, checkpoint)
        if any(_has_own_loading_code(module) for module in model.modules()):
            _rehearse(model, checkpoint)
        finish(undo.pop_all, *_steps(model, fit, checkpoint))


def convert(model: nn.Module, checkpoint: Checkpoint) -> None:
    """Take only the checkpoint's sparse and quantised weights, and run no module's loading code."""
    checkpoint = checkpoint.renamed(_compiled_paths(model))
    finish(*_conversion(model, check_fit(model, checkpoint), checkpoint))


def _compiled_paths(model: nn.Module) -> dict[str, str]:
    """From a module's name in a file to its name in this model's state dict."""
    paths = (key.rpartition(".")[0] for key in model.state_dict(keep_vars=True))
    return {plain_path(path): path for path in paths}


def _has_own_loading_code(module: nn.Module) -> bool:
    methods = (type(module)._load_from_state_dict, type(module).set_extra_state)
    return bool(module._load_state_dict_pre_hooks or module._load_state_dict_post_hooks) or any(
        not method.__module__.startswith(("torch.", "sparselayers.")) for method in methods
    )


def _rehearse(model: nn.Module, checkpoint: Checkpoint) -> None:
    """Whether a module's own code takes the state can be learnt only by running it, on a copy."""
    copies: dict[int, Any] = {}
    for module in model.modules():
        for held in (*module._buffers.values(), *vars(module).values()):
            if isinstance(held, Tensor) and not held.is_leaf:  # torch refuses to copy these
                copies[id(held)] = held.detach().clone()
    try:
        copied = copy.deepcopy(model, copies)
    except (TypeError, RuntimeError):
        return  # such a model has no way back, and refusing it would help nobody
    try:
        for step in _steps(copied, check_fit(copied, checkpoint), checkpoint):
            step()
    except Exception as error:
        raise CheckpointError(f"{checkpoint.source} does not fit the model: {error}") from error


def _steps(model: nn.Module, fit: Fit, checkpoint: Checkpoint) -> list[Step]:
    return [*_conversion(model, fit, checkpoint), lambda: _load_tensors(model, checkpoint)]


def _conversion(model: nn.Module, fit: Fit, checkpoint: Checkpoint) -> list[Step]:
    """Quantised weights are packed now, while a failure still leaves the model as it was."""
    holders: dict[object, dict[Slot, str]] = defaultdict(dict)
    for name, slot in fit.slots.items():
        if (saved := checkpoint.weights[name]).format.is_quantized:
            holders[slot.layout, id(slot.parameter), saved.identity][slot] = name
    holdings: dict[Slot, Holding] = {}
    for names in holders.values():
        slot, name = next(iter(names.items()))
        saved, source = checkpoint.weights[name], fit.sources.get(name)
        tied = tied_to(slot, fit.ties)
        holdings |= packed(list(names), saved.format, saved.quantized(), tied, source, saved.dtype)
    return [*steps_to_quantize(holdings), lambda: _make_sparse(model, fit, checkpoint)]


def _make_sparse(model: nn.Module, fit: Fit, checkpoint: Checkpoint) -> None:
    taken: set[int] = set()
    for name, slot in fit.slots.items():
        if slot.is_quantized or (slot.is_sparse and not slot.parameter.is_meta):
            continue
        saved = checkpoint.weights[name]
        pattern, values = saved.pattern, saved.values.detach().clone()
        tied = [each for each in tied_to(slot, fit.ties) if each and not each.is_quantized]
        if id(pattern) in taken:  # only the holders of one weight may share index buffers
            pattern = trusted_pattern(pattern.crow_indices, pattern.col_indices, pattern.shape)
        taken.add(id(pattern))
        change(slot, pattern, values, tied=tied, is_loading=True)
    adapt_parents(model)


def _load_tensors(model: nn.Module, checkpoint: Checkpoint) -> None:
    _materialize(model, checkpoint)
    state = model.state_dict(keep_vars=True)  # it also carries the modules' versions
    for key, tensor in checkpoint.state.items():
        if isinstance(tensor, Tensor) and is_extra_state(key):
            state[key] = tensor.clone()  # it is kept as given, and may be a view of the file
        elif not (isinstance(tensor, Tensor) and holds_already(state[key], tensor)):
            state[key] = tensor
    nn.Module.load_state_dict(model, state)


def _materialize(model: nn.Module, checkpoint: Checkpoint) -> None:
    """Give memory to the tensors on the meta device. Unlike `to_empty`, this keeps ties."""
    live = model.state_dict(keep_vars=True)
    real: dict[int, Tensor] = {}
    for key, own in live.items():
        if isinstance(own, Tensor) and own.is_meta and id(own) not in real:
            empty = torch.empty_like(checkpoint.state[key])
            is_parameter = isinstance(own, nn.Parameter)
            real[id(own)] = nn.Parameter(empty, own.requires_grad) if is_parameter else empty
    for module in model.modules():
        stores: tuple[dict[str, Any], ...] = (module._parameters, module._buffers)
        for store in stores:
            store.update({key: real[id(own)] for key, own in store.items() if id(own) in real})
    replaced = (own for own in live.values() if id(own) in real)
    optimizer_state.replace_parameters({own: real[id(own)] for own in replaced})
