"""Lists of callbacks, by which `integrations` learns of changes to weights."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from sparselayers.nn.slot import Slot

# Called by `install_hooks`, whenever a sparse or int8 weight is about to be made or changed.
before_use: list[Callable[[], None]] = []
# Called with a parameter whose entries are about to move, to raise if they must not.
before_move: list[Callable[[Tensor], None]] = []
# Called with a parameter whose entries have moved. DDP must rebuild its buckets then.
after_move: list[Callable[[Tensor], None]] = []
# Called with a weight whose values are about to be drawn, and may give it another pattern.
before_reset: list[Callable[[Slot], None]] = []
# Called with a model whose layers may have turned sparse or int8, or back.
after_conversion: list[Callable[[nn.Module], None]] = []
# Each gives the process group whose ranks hold copies of a model, or None.
replica_finders: list[Callable[[nn.Module], Any]] = []


def install_hooks() -> None:
    announce(before_use)


def announce(listeners: list[Any], *arguments: Any) -> list[Any]:
    return [listener(*arguments) for listener in listeners]


def replica_group(model: nn.Module) -> Any:
    return next(filter(None, announce(replica_finders, model)), None)
