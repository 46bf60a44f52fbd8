"""Remove whole blocks from a model's stacks of like blocks."""

from __future__ import annotations

import contextlib
import copy
import re
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import nn

from sparselayers.core.errors import RecipeError
from sparselayers.core.progress import track
from sparselayers.nn.conversion.events import replica_group
from sparselayers.nn.slot import slots_of
from sparselayers.pruning.batches import evaluating, random_subset, try_batch
from sparselayers.pruning.calibration.blocks import chained_blocks
from sparselayers.pruning.fidelity.losses import OUTPUT_LOSSES
from sparselayers.pruning.fidelity.outputs import outputs_of
from sparselayers.recipe import Recipe
from sparselayers.recipe.values import as_share, matches, suggest

_NOTE = "_kept_blocks"  # on a stack: the numbers that its blocks first had, and how many there were
_BATCHES = 8
_COUNT = re.compile("layer|depth|block")
_Batches = Sequence[Any] | None
_Edit = tuple[Any, str, Any]  # an object, an attribute and its new value


class Kept(NamedTuple):
    blocks: tuple[int, ...]
    of: int


class CannotRemove(ValueError):
    """The model would not run, or not open again, without these blocks."""


def find_stacks(module: nn.Module, prefix: str = "") -> dict[str, Any]:
    """The outermost lists of blocks that have one class, and weights of the same shapes."""
    is_list = isinstance(module, nn.ModuleList | nn.Sequential)
    if _NOTE in vars(module) or (is_list and _are_alike(module._modules)):
        return {prefix[:-1]: module}
    found = (find_stacks(child, f"{prefix}{name}.") for name, child in module.named_children())
    return {name: stack for each in found for name, stack in each.items()}


def _are_alike(blocks: Mapping[str, Any]) -> bool:
    shapes: dict[tuple[str, str], Any] = {}
    for block in blocks.values():
        for path, module in block.named_modules() if block is not None else ():
            for slot in slots_of(module) if path else ():
                if shapes.setdefault((path, slot.name), slot.layout.shape) != slot.layout.shape:
                    return False
    is_numbered = len(blocks) > 1 and all(map(str.isdecimal, blocks))
    return bool(shapes) and is_numbered and len({*map(type, blocks.values())}) == 1


def kept_in(stack: Any) -> Kept:
    return Kept(*vars(stack).get(_NOTE, (tuple(range(len(stack))), len(stack))))


def shortened_stacks(model: nn.Module) -> dict[str, Kept]:
    return {name: kept_in(each) for name, each in model.named_modules() if _NOTE in vars(each)}


def remove_blocks(model: nn.Module, recipe: Recipe, batches: _Batches) -> None:
    with blocks_removed(model, recipe, batches):
        pass


@contextlib.contextmanager
def blocks_removed(model: nn.Module, recipe: Recipe, batches: _Batches) -> Iterator[None]:
    """Follow the recipe's `depth`. The blocks come back if the body raises."""
    with contextlib.ExitStack() as undo:
        try:
            goals = {} if recipe.depth is None else _goals(model, recipe.depth, batches)
            if goals and replica_group(model) is not None:
                raise CannotRemove("remove the blocks with sl.sparsify before DDP wraps the model.")
            judge = _Judge(model, (batches or []) if goals else [])
            for name, goal in goals.items():
                kept = judge.best_blocks(name, goal) if isinstance(goal, int) else goal
                undo.enter_context(keeping(model, name, kept))
                judge.error()
        except CannotRemove as error:
            raise RecipeError(f"{recipe.location}: depth: {error}") from None
        yield
        undo.pop_all()


def _goals(model: nn.Module, depth: Any, batches: _Batches) -> dict[str, Any]:
    """For each stack that is still too deep, a count or the numbers of the blocks to keep."""
    stacks, goals = find_stacks(model), dict[str, Any]()
    if batches:  # experts and parallel heads are alike too
        blocks = {block for stack in stacks.values() for block in stack}
        with evaluating(model):
            fed = chained_blocks(blocks, lambda: try_batch(model, 0, batches[0]))
        stacks = {n: each for n, each in stacks.items() if _NOTE in vars(each) or each[-1] in fed}
    if not stacks:
        like = "like blocks, with weights of the same shapes,"
        raise CannotRemove(f"the model has no list of {like} in which each feeds the next.")
    for pattern, goal in depth.items() if isinstance(depth, Mapping) else [("*", depth)]:
        if not (names := [name for name in stacks if matches(pattern, name)]):
            raise CannotRemove(f"{pattern!r} is no stack of blocks. {suggest(pattern, stacks)}")
        goals |= dict.fromkeys(names, goal)
    for name, goal in list(goals.items()):
        own, total = kept_in(stacks[name])
        goals[name] = goal = max(round(as_share(goal) * total), 1) if type(goal) is str else goal
        if goal in (own, len(own)):
            del goals[name]
        elif isinstance(goal, int) and goal > len(own):
            raise CannotRemove(f"cannot keep {goal} blocks of {name!r}, which has {len(own)}.")
        elif isinstance(goal, int) and not batches:
            raise CannotRemove(
                "choosing the blocks needs sample inputs. Pass `calibration=`, or list the blocks "
                f"to keep, as in {{{name}: [0, {total - 1}]}}."
            )
    return goals


class _Judge:
    """Measures how far the model's outputs are from those that it gave at first."""

    def __init__(self, model: nn.Module, batches: Sequence[Any]) -> None:
        numbers = random_subset(range(len(batches)), _BATCHES)
        self._model, self._batches = model, {number: batches[number] for number in numbers}
        self._wanted = self._outputs()

    def _outputs(self) -> list[Any]:
        outputs: list[Any] = []
        for number, batch in self._batches.items():
            with evaluating(self._model):
                outputs += outputs_of(self._model, number, batch).values()
        return outputs

    def error(self) -> float:
        try:
            pairs = list(zip(self._outputs(), self._wanted, strict=True))
        except ValueError as error:
            cause = error.__cause__ or error
            raise CannotRemove(f"the model fails with fewer blocks: {cause}") from None
        if any(own.rows.shape != wanted.rows.shape for own, wanted in pairs):
            raise CannotRemove("the model's output has another shape with fewer blocks.")
        losses = (OUTPUT_LOSSES[b.kind](a.rows.float(), b.rows.float(), 2) for a, b in pairs)
        return sum(loss.nan_to_num(torch.inf).item() for loss in losses)

    def best_blocks(self, name: str, count: int) -> tuple[int, ...]:
        """Remove one block at a time: that without which the outputs change least."""
        kept = kept_in(self._model.get_submodule(name)).blocks
        for _ in track(range(len(kept) - count), f"Choosing blocks of {name}"):
            errors = {}
            for rest in (kept[:n] + kept[n + 1 :] for n in range(len(kept))):
                try:
                    with keeping(self._model, name, rest):
                        errors[rest] = self.error()
                except CannotRemove as error:  # T5's first block holds the others' position bias
                    refusal = error
            if not errors:
                raise refusal
            kept = min(errors, key=errors.__getitem__)
        return kept


def keeping(model: nn.Module, name: str, blocks: Sequence[int]) -> contextlib.ExitStack:
    """Keep these blocks of a stack, by their first numbers. Closing the result restores all."""
    stack: Any = model.get_submodule(name)
    own, total = kept_in(stack)
    if not set(blocks) <= set(own):
        raise CannotRemove(f"cannot keep the blocks {[*blocks]} of {name!r}, which has {[*own]}.")
    places = [own.index(number) for number in blocks]
    edits = list(_edits(model, name, places))
    edits.append((stack, "_modules", {str(new): stack[old] for new, old in enumerate(places)}))
    with contextlib.ExitStack() as undo:
        for owner, key, value in edits:
            undo.callback(setattr, owner, key, getattr(owner, key))
            setattr(owner, key, value)
        before = vars(stack).get(_NOTE)
        undo.callback(lambda: setattr(stack, _NOTE, before) if before else delattr(stack, _NOTE))
        vars(stack)[_NOTE] = tuple(blocks), total
        return undo.pop_all()


def _edits(model: nn.Module, name: str, places: Sequence[int]) -> Iterable[_Edit]:
    """What must follow the stack: the config, the counts of blocks and the cache's numbers."""
    parts, stack = name.split("."), model.get_submodule(name)
    for size in range(len(parts)):
        owner = model.get_submodule(".".join(parts[:size]))
        if any(cls.__name__ == "PreTrainedModel" for cls in type(owner).__mro__):
            return _edits_by_config(owner, ".".join(parts[size:]), places)
    parent, blocks = model.get_submodule(".".join(parts[:-1])), list(stack.children())
    counts = _entries(parent, len(blocks))
    return [(parent, key, len(places)) for key in counts] + [
        (module, "layer_idx", new)
        for new, old in enumerate(places)
        for module in blocks[old].modules()
        if vars(module).get("layer_idx") == old
    ]


def _entries(owner: object, count: int) -> list[str]:
    return [k for k, n in vars(owner).items() if _COUNT.search(k) and type(n) is int and n == count]


def _edits_by_config(model: Any, name: str, places: Sequence[int]) -> Iterator[_Edit]:
    """The differences between the empty models that transformers builds for both depths."""
    full = _empty_model(model, model.config)
    short = _empty_shorter_model(model, name, places)
    renamed = {f"{name}.{new}": f"{name}.{old}" for new, old in enumerate(places)}
    removed = {f"{name}.{old}" for old in range(len(model.get_submodule(name)))}
    removed -= {*renamed.values()}
    block_of = re.compile(rf"{re.escape(name)}\.\d+").match
    expected = {p for p, _ in full.named_modules() if not (b := block_of(p)) or b[0] not in removed}
    paths = {
        path: renamed[block[0]] + path[block.end() :] if (block := block_of(path)) else path
        for path, _ in short.named_modules()
    }
    problem = f"the blocks of {name!r} cannot be removed or renumbered, since"
    if differing := sorted(expected ^ {*paths.values()}):
        raise CannotRemove(f"{problem} transformers would then build {differing[0]!r} otherwise.")
    live = dict(model.named_modules())
    for path, old_path in paths.items():
        old, new, own = full.get_submodule(old_path), short.get_submodule(path), live.get(old_path)
        for key, before, after in _differences(old, new):
            is_number = type(after) is int and _COUNT.search(key)
            if block_of(path) and not (is_number or "drop" in key):
                raise CannotRemove(f"{problem} {old_path}.{key} is {before} only in its place.")
            if hasattr(own, key):
                yield own, key, after
        if (
            hasattr(vars(old).get("config"), "to_dict") and own is not None
        ):  # T5's parts have copies
            for key, _, after in _differences(old.config, new.config):
                yield own.config, key, after


def _differences(old: object, new: object) -> Iterator[tuple[str, Any, Any]]:
    def is_plain(value: object) -> bool:
        items = value if isinstance(value, list | tuple) else [value]
        return all(isinstance(item, int | float | str | None) for item in items)

    for key, after in vars(new).items():
        if is_plain(after) and is_plain(before := vars(old).get(key)) and before != after:
            yield key, before, after


def _empty_shorter_model(model: Any, name: str, places: Sequence[int]) -> Any:
    """Try each entry of the config that may be the stack's length."""
    count = len(model.get_submodule(name))
    for part in ("", *model.config.sub_configs):
        for key in _entries(getattr(model.config, part, None) or model.config, count):
            config = copy.deepcopy(model.config)
            entries = vars(getattr(config, part, None) or config)
            entries[key] = len(places)
            for other, each in entries.items():  # such as `layer_types`
                if isinstance(each, list | tuple) and len(each) == count and "layer" in other:
                    entries[other] = [each[place] for place in places]
            if entries.get("_out_indices") == [count]:  # a backbone names its last block
                stages = entries["stage_names"] = entries["stage_names"][: len(places) + 1]
                entries.update(_out_features=stages[-1:], _out_indices=[len(places)])
            with contextlib.suppress(Exception):  # a config is rejected with any kind of error
                type(config).from_dict(config.to_dict())
                if len((short := _empty_model(model, config)).get_submodule(name)) == len(places):
                    return short
    raise CannotRemove(f"no entry of the config shortens {name!r}, so it could not be reloaded.")


def _empty_model(model: Any, config: Any) -> Any:
    with torch.device("meta"), torch.random.fork_rng([]), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return type(model)(copy.deepcopy(config))
