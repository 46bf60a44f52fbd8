"""Find the blocks of a model, and record their outputs."""

from __future__ import annotations

import difflib
import functools
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import Tensor, nn

from sparselayers.pruning.fidelity.outputs import first_tensor
from sparselayers.recipe.values import matches


def repeated_blocks(module: nn.Module, prefix: str = "") -> Iterator[str]:
    """The outermost composite members of a ModuleList, or those that a Sequential repeats.

    Inner ones will not do: two models send different tokens to each of their experts.
    """
    classes = Counter(map(type, module.children()))
    for name, child in module.named_children():
        is_member = isinstance(module, nn.ModuleList) or (
            isinstance(module, nn.Sequential) and classes[type(child)] > 1
        )
        is_composite = any(True for _ in child.children())
        if is_member and is_composite and not isinstance(child, nn.ModuleList | nn.ModuleDict):
            yield prefix + name
        else:
            yield from repeated_blocks(child, f"{prefix}{name}.")


def named_blocks(model: nn.Module, patterns: Sequence[str]) -> list[str]:
    """The outermost modules that each pattern matches."""
    names = [name for name, _ in model.named_modules()][1:]
    blocks: list[str] = []
    for pattern in patterns:
        found = [name for name in names if matches(pattern, name)]
        if not found:
            closest = difflib.get_close_matches(pattern, names, n=1, cutoff=0)
            advice = f" Closest: {closest[0]!r}." if closest else ""
            raise ValueError(f"the block {pattern!r} matches no module of the teacher.{advice}")
        outer = None
        for name in found:  # a parent comes just before its descendants
            if outer is None or not name.startswith(f"{outer}."):
                blocks.append(outer := name)
    return list(dict.fromkeys(blocks))


@contextmanager
def recording(model: nn.Module, names: Sequence[str]) -> Iterator[dict[str, list[Tensor]]]:
    """Yields a mapping that fills with each block's outputs, one for each of its calls."""
    outputs: dict[str, list[Tensor]] = {}

    def record(name: str, block: nn.Module, inputs: Any, output: Any) -> None:
        if (state := first_tensor(output)) is not None:
            # The next layer may overwrite it, as ReLU(inplace=True) does.
            outputs.setdefault(name, []).append(state.clone())

    with ExitStack() as hooks:
        for name in names:
            hook = functools.partial(record, name)
            hooks.enter_context(model.get_submodule(name).register_forward_hook(hook))
        yield outputs
