"""Skip the finished blocks of a stack, so that the work grows with its depth and not the square.

A pass records what the block before the current one returns. In the next pass that block and all
before it return the record at once. That is right only where each block feeds just the next, so
the chain is watched on every batch, and the walk compares a skipping pass with a full one.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

from torch import Tensor, nn

from sparselayers.core.torch_compat import tree_leaves, tree_map_only


class Shortcut:
    """Holds one block's output for each batch."""

    def __init__(self, blocks: Sequence[nn.Module] = ()) -> None:
        self.blocks = list(blocks)  # those that the record stands for
        self._outputs: dict[int, Any] = {}

    def leads_into(self, stack: Sequence[nn.Module], batch_numbers: Sequence[int]) -> bool:
        """Whether it stands for the start of `stack`, before its last block, in these batches."""
        is_prefix = bool(self.blocks) and self.blocks == list(stack[:-1][: len(self.blocks)])
        return is_prefix and all(number in self._outputs for number in batch_numbers)

    def forget(self, batch_number: int) -> None:
        self._outputs.pop(batch_number, None)

    @contextlib.contextmanager
    def taken(self, batch_number: int) -> Iterator[None]:
        def replay(*args: Any, **kwargs: Any) -> Any:
            return _copy(self._outputs[batch_number])

        with contextlib.ExitStack() as undo:
            for block in self.blocks:
                attributes = vars(block)
                if "forward" in attributes:
                    undo.callback(attributes.update, forward=attributes["forward"])
                else:
                    undo.callback(attributes.pop, "forward")
                attributes["forward"] = replay
            yield

    @contextlib.contextmanager
    def recording(self, batch_number: int, current: nn.Module) -> Iterator[None]:
        """Keep the last block's output, if the blocks up to `current` ran as a plain chain."""
        entered: list[nn.Module] = []
        latest: list[Any] = []
        record: Any = None
        is_chain = True

        def enter(block: nn.Module, args: Any, kwargs: Any) -> None:
            nonlocal is_chain
            given = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
            is_chain &= not entered or any(one is other for one in given for other in latest)
            entered.append(block)

        def leave(block: nn.Module, args: Any, kwargs: Any, output: Any) -> None:
            nonlocal record
            latest[:] = tree_leaves(output)
            is_plain = all(isinstance(leaf, Tensor | int | float | None) for leaf in latest)
            if block is self.blocks[-1] and is_plain:
                record = _copy(output)

        with contextlib.ExitStack() as hooks:
            for block in (*self.blocks, current):
                hooks.enter_context(block.register_forward_pre_hook(enter, with_kwargs=True))
            for block in self.blocks:
                hooks.enter_context(block.register_forward_hook(leave, with_kwargs=True))
            yield
        if is_chain and record is not None and entered == [*self.blocks, current]:
            self._outputs[batch_number] = record


def _copy(output: Any) -> Any:
    """The next block may overwrite its input."""
    return tree_map_only(Tensor, Tensor.clone, output)
