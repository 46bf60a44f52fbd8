"""Find a model's blocks, and route their calls.

Calibration runs, skips and prunes a model in units. A unit is a repeated block, such as a
Transformer layer with its experts or a ResNet's bottleneck. Outside such blocks it is a layer, or a
module that holds nothing to prune.
"""

from __future__ import annotations

import contextlib
import functools
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from torch import Tensor, nn

from sparselayers.core.torch_compat import CALL_OVERRIDE, call_with_hooks
from sparselayers.nn.slot import Slot, slots_of
from sparselayers.pruning.batches import setting, tensors_in

_CHAIN = nn.Sequential.forward


def find_units(
    model: nn.Module, slots: Sequence[Slot], run: Callable[[], object]
) -> list[nn.Module]:
    """`run` makes a forward pass, which is needed only where blocks lie within blocks."""
    owners = {slot.module for slot in slots}
    holds = functools.cache(lambda module: any(each in owners for each in module.modules()))
    repeated = {block for parent in model.modules() for block in _repeated_in(parent)}
    deep = {block for block in repeated if sum(len(slots_of(m)) for m in block.modules()) > 1}
    inner = {block: deep.intersection(block.modules()) - {block} for block in repeated}
    chained = chained_blocks({each for block in filter(holds, inner) for each in inner[block]}, run)

    def units_in(module: nn.Module, is_block: bool) -> Iterator[nn.Module]:
        can_be_called = type(module).forward is not nn.Module.forward or "forward" in vars(module)
        is_stage = not chained.isdisjoint(inner.get(module, ()))
        if can_be_called and (module in owners or not holds(module) or (is_block and not is_stage)):
            yield module
            return
        for child in module.children():
            yield from units_in(child, child in repeated or (is_block and not can_be_called))

    return list(dict.fromkeys(units_in(model, False)))


def outermost_blocks(module: nn.Module, prefix: str = "") -> Iterator[str]:
    """The names of the outermost blocks that a ModuleList holds or a Sequential repeats."""
    blocks = _repeated_in(module) if isinstance(module, nn.Sequential) else []
    blocks = _containers_in(module) if isinstance(module, nn.ModuleList) else blocks
    for name, child in module.named_children():
        if child in blocks and not isinstance(child, nn.ModuleList | nn.ModuleDict):
            yield prefix + name
        else:
            yield from outermost_blocks(child, f"{prefix}{name}.")


def _containers_in(parent: nn.Module) -> list[nn.Module]:
    return [child for child in parent.children() if any(True for _ in child.children())]


def _repeated_in(parent: nn.Module) -> list[nn.Module]:
    counts = Counter(map(type, containers := _containers_in(parent)))
    return [child for child in containers if counts[type(child)] > 1]


def chained_blocks(blocks: set[nn.Module], run: Callable[[], object]) -> set[nn.Module]:
    """Those that are fed by one of their own class, as a stage's blocks are and experts are not."""
    chained: set[nn.Module] = set()
    latest: dict[type, list[Tensor]] = {}

    def enter(block: nn.Module, args: Any, kwargs: Any) -> None:
        given = tensors_in((args, kwargs))
        if any(one is other for one in given for other in latest.get(type(block), ())):
            chained.add(block)

    def leave(block: nn.Module, args: Any, output: Any) -> None:
        latest[type(block)] = tensors_in(output)[:1]

    with contextlib.ExitStack() as hooks:
        for block in blocks:
            hooks.enter_context(block.register_forward_pre_hook(enter, with_kwargs=True))
            hooks.enter_context(block.register_forward_hook(leave))
        if blocks:
            run()
    return chained


class BlockRouter:
    """Routes the units' calls to `step`, before their own hooks run."""

    # Gets a unit and its arguments. Calls from within a unit are not routed.
    step: Callable[..., Any] | None = None
    # How many of the given number of steps, which form a Sequential, to leave out altogether.
    skip: Callable[[int], int] | None = None

    @contextlib.contextmanager
    def installed(self, model: nn.Module, units: Sequence[nn.Module]) -> Iterator[None]:
        known = set(units)
        with contextlib.ExitStack() as undo:
            for module in model.modules():
                is_chain = type(module).forward is _CHAIN and "forward" not in vars(module)
                if module in known:
                    _override(undo, module, CALL_OVERRIDE, functools.partial(self._call, module))
                elif is_chain and known.issuperset(module._modules.values()):
                    _override(undo, module, "forward", functools.partial(self._run_chain, module))
            yield

    def _call(self, unit: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        step = self.step or call_with_hooks
        with setting(self, "step", None):
            return step(unit, *args, **kwargs)

    def _run_chain(self, module: Any, *args: Any, **kwargs: Any) -> Any:
        if len(args) != 1 or kwargs:  # torch's own error, or its own reading of a keyword
            return _CHAIN(module, *args, **kwargs)
        (input,), chain = args, list(module)
        first = self.skip(len(chain)) if self.step and self.skip else 0
        for index in range(first, len(chain)):
            input = chain[index](input)
        return input


def _override(undo: contextlib.ExitStack, module: nn.Module, name: str, value: Any) -> None:
    # A module that turns sparse gets a copy of its attributes, so they are looked up anew.
    if name in vars(module):
        undo.callback(lambda old: vars(module).update({name: old}), vars(module)[name])
    else:
        undo.callback(lambda: vars(module).pop(name, None))
    vars(module)[name] = value
