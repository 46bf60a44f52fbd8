"""Run a model's layers, and what lies between them, as a few native calls."""

from __future__ import annotations

import functools
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

import torch
from torch import nn

from sparselayers.core.errors import warn
from sparselayers.core.torch_compat import (
    has_global_hooks,
    is_any_autocast_enabled,
    is_observed,
    tracing_errors,
    with_compiler_settings,
)
from sparselayers.nn.conversion.convert import check_is_module
from sparselayers.nn.slot import converted_slots
from sparselayers.ops.backends.native.library import why_missing

_Model = TypeVar("_Model", bound=nn.Module)


def compile(model: _Model, *, verbose: bool = False) -> _Model:
    """Fuse a model's sparse and int8 layers with their norms, activations and attention, in place.

    It speeds up float32 inference on the CPU, in eval mode and under `torch.no_grad()` or
    `torch.inference_mode()`. Any other call, and any decoder, runs as before. The first call takes
    some seconds, and then every batch size and length is served.

    Args:
        model: A module, such as a transformers model, a `SentenceTransformer` or a `CrossEncoder`.
        verbose: Print what is fused and what is left, whenever a graph is compiled.

    Returns:
        `model`.

    Raises:
        ValueError: The model has no sparse or int8 layer, or its `forward` has been replaced.

    >>> import sparselayers as sl
    >>> model = nn.Sequential(nn.Linear(64, 256), nn.GELU(), nn.Linear(256, 64)).eval()
    >>> _ = sl.sparsify(model, 0.8)
    >>> with torch.inference_mode():
    ...     output = sl.compile(model, verbose=True)(torch.randn(32, 64))
    Native calls: 1
    Fused: 2 spmm, 1 activate
    Left as it was: nothing
    """
    check_is_module(model)
    if not _has_layers(model):
        raise ValueError(
            "the model has no sparse or int8 layer. Call sl.sparsify or sl.quantize first."
        )
    parts = list(_compilable_parts(model))
    if any("forward" in vars(part) and not hasattr(part.forward, "fusions") for part in parts):
        raise ValueError(
            "the model's `forward` has been replaced, as a device_map does. Load it without that."
        )
    if reason := _why_idle(parts):
        warn(f"sl.compile will not speed this model up: {reason}")
    for part in parts:
        part.forward = _compiled_forward(part, _Compiler(verbose))
    return model


def backend(
    graph: torch.fx.GraphModule, example_inputs: list[Any], *, reporters: Iterable[Any] = ()
) -> Callable[..., Any]:
    """What `torch.compile(model, backend="sparselayers")` runs."""
    from sparselayers.inference.fusion.rewriting import fuse  # sympy takes a second to import

    fusion = fuse(graph)
    for report in reporters:
        report(fusion)
    return graph.forward


class _Compiler:
    """The graphs of one module and its copies."""

    def __init__(self, verbose: bool) -> None:
        self.verbose, self.fusions, self.has_breaks = verbose, list[Any](), False
        self._whole, self._in_parts = self._compiled(True), self._compiled(False)

    def _compiled(self, is_whole: bool) -> Callable[..., Any]:
        # Dynamo keeps, and limits, graphs by code object, so each module gets its own.
        entry = types.FunctionType(_enter.__code__.replace(), _enter.__globals__)
        own = functools.partial(backend, reporters=[self.fusions.append, *[print] * self.verbose])
        options: Any = {"guard_filter_fn": _needed_guards}
        compiled = torch.compile(
            entry, backend=own, dynamic=True, fullgraph=is_whole, options=options
        )
        return with_compiler_settings(compiled, suppress_errors=not is_whole)

    def run(self, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        if self.has_breaks:
            return self._in_parts(forward, args, kwargs)
        try:
            return self._whole(forward, args, kwargs)
        except tracing_errors():
            pass
        # Dynamo gives up for good on code that it had to split, so a bad input must raise first.
        result = forward(*args, **kwargs)
        self.has_breaks = True
        return result


def _compiled_forward(module: nn.Module, compiler: _Compiler) -> Callable[..., Any]:
    """Libraries also call `forward` directly. A bound method pickles as the class's own."""

    @functools.wraps(type(module).forward)
    def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        # The class is looked up anew, since converting a module changes it.
        if torch.compiler.is_dynamo_compiling() or not _is_inference(self):
            return type(self).forward(self, *args, **kwargs)
        return compiler.run(types.MethodType(type(self).forward, self), args, kwargs)

    forward.__name__, vars(forward)["fusions"] = "forward", compiler.fusions
    return types.MethodType(forward, module)


def _is_inference(module: nn.Module) -> bool:
    if is_any_autocast_enabled() or is_observed() or has_global_hooks():
        return False
    if module.training != torch.is_grad_enabled():
        warn("this call runs uncompiled. For inference, use both model.eval() and torch.no_grad().")
    return not (module.training or torch.is_grad_enabled())


def _enter(forward: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return forward(*args, **kwargs)


def _needed_guards(guards: list[Any]) -> list[bool]:
    """Guards take a fifth of a short call. These matter only with gradients, or beside another."""
    needless = ("._backward_hooks", "._backward_pre_hooks", "_hooks_with_kwargs")
    return [not guard.name.endswith(needless) for guard in guards]


def _has_layers(module: nn.Module) -> bool:
    return any(True for _ in converted_slots(module))


def _compilable_parts(module: nn.Module) -> Iterator[nn.Module]:
    """The module, or the transformers base models in it: what wraps those handles text."""
    bases = {each for each in module.modules() if getattr(each, "base_model", None) is each}
    has_decoder = any(map(_is_decoder, module.modules()))
    if has_decoder or (module not in bases and any(map(_has_layers, bases))):
        for child in module.children():
            if not bases.isdisjoint(child.modules()):
                yield from _compilable_parts(child)
    elif _has_layers(module):
        yield module


def _is_decoder(module: nn.Module) -> bool:
    return any(getattr(module, name, None) is True for name in ("is_causal", "is_decoder"))


def _why_idle(parts: list[nn.Module]) -> str | None:
    tensors = [t for part in parts for t in part.parameters() if t.is_floating_point()]
    if reason := why_missing():
        return f"the native backend is missing: {reason}"
    if not parts:
        return "its sparse layers are in a decoder, which runs as before."
    if tensors and not any(t.is_cpu and t.dtype is torch.float32 for t in tensors):
        return "it fuses float32 on the CPU, which `model.cpu().float()` gives."
    return None
