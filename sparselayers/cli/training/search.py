"""For `--speedup`: time mixes of depth and sparsity, train a few briefly, and choose the best."""

from __future__ import annotations

import contextlib
import copy
import json
import math
import time
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
import yaml
from torch import nn

from sparselayers.cli.check import RecipeDumper
from sparselayers.cli.console import CommandError, say
from sparselayers.cli.training import resuming, trainer
from sparselayers.cli.training.batches import Batches, without_labels
from sparselayers.cli.training.results import NEAR_ENOUGH, in_int8
from sparselayers.core.errors import RecipeError
from sparselayers.core.progress import clock_time
from sparselayers.inference.comparison import seconds_per_batch
from sparselayers.pruning.allocation.depth import find_stacks, kept_in, remove_blocks
from sparselayers.pruning.fidelity.scores import Reference
from sparselayers.pruning.one_shot import Split, sparsify
from sparselayers.pruning.report import summary
from sparselayers.recipe import Recipe, as_recipe

STATE_NAME = "search.json"
_TIMED = (0.4, 0.7, 0.9)  # the sparsities between which times are interpolated
_SPARSITIES = (0, *(percent / 100 for percent in range(40, 91, 5)))
_TRIAL_SHARE, _FINAL_SHARE = 0.06, 0.8  # of --minutes
_MOST_EPOCHS, _WARMUP_STEPS, _SHORTEST_TIMING = 10, 5, 0.05


def with_defaults(recipe: Recipe, model: Any, max_length: int | None) -> Recipe:
    """The user's `train:`, over settings that suit a short distillation."""
    # Dense tables would cost the optimizer more than all the rest.
    tables = [name for name, each in model.named_modules() if isinstance(each, nn.Embedding)]
    # Adam moves every weight alike, so a wider layer's outputs move further.
    lr = round(0.5 / max(getattr(model.config, "hidden_size", 768), 384), 5)
    train: dict[str, Any] = {"lr": lr, "freeze": tables, "trainer": {"adam_beta2": 0.98}}
    if model.main_input_name == "input_ids" and "batch_size" not in recipe.train:
        train["batch_tokens"] = 512
    train |= {**recipe.to_dict()["train"], **({"max_length": max_length} if max_length else {})}
    return Recipe(train=train, location="--speedup")


def stopwatch() -> Callable[[], float]:
    """Gives the seconds since now, less those for which other programs had the processor."""
    wall, own = time.perf_counter(), time.process_time()
    return lambda: min(time.perf_counter() - wall, time.process_time() - own)


def _time_call(call: Callable[[], object], devices: object) -> float:
    elapsed, count = stopwatch(), 0
    while not count or elapsed() < _SHORTEST_TIMING:  # the process's clock is coarse on Windows
        call()
        count += 1
    return elapsed() / count


def best_of(mixes: list[dict[str, Any]], speedup: float) -> dict[str, Any]:
    """Of those that a trial cannot tell from the best, the deepest: it gains for longest."""
    if not (fast := [mix for mix in mixes if mix["speedup"] >= NEAR_ENOUGH * speedup]):
        return max(mixes, key=lambda mix: mix["speedup"])
    top = max(fast, key=lambda mix: mix["fidelity"])
    # Two standard errors of a difference in counted answers. Other metrics get no margin.
    is_counted = top["metric"].startswith("equal")
    margin = 2 * math.sqrt(2 * (1 - top["fidelity"]) / top["rows"]) if is_counted else 0
    alike = [mix for mix in fast if mix["fidelity"] >= top["fidelity"] - margin]
    return max(alike, key=lambda mix: (mix["sparsity"], mix["fidelity"]))


class Search:
    """A mix is a dict with the `depth` and `sparsity`, and after its trial with the findings."""

    def __init__(
        self, command: Any, recipe: Recipe, model: Any, teacher: Any, training: Batches, device: Any
    ) -> None:
        self._command, self._recipe, self._model, self._teacher = command, recipe, model, teacher
        self._training, self._settings, self._device = training, training.task.settings, device
        self._batches = training.inputs(self._settings.calibration_batches)
        self._dense = self._as_served(model)
        self._stacks = {name: kept_in(stack).blocks for name, stack in find_stacks(model).items()}

    def choose(self, held_out: Batches, folder: Path, identity: Any) -> tuple[Recipe, str]:
        """The best recipe, and its text. What is known is kept in `folder`, to resume from."""
        command, file = self._command, folder / STATE_NAME
        goal = {"speed-up": command.speedup, "--minutes": command.minutes, "int8": command.quantize}
        state: dict[str, Any] = identity | goal
        if file.exists() and not command.restart:
            resuming.check_unchanged(saved := json.loads(file.read_bytes()), state, folder)
            state = saved
        else:
            checkpoints = resuming.Checkpoints(folder, identity)
            if not command.restart:
                checkpoints.latest()  # which raises if a recipe's run is unfinished
            state["mixes"] = self._mixes()
            checkpoints.discard()
            _write(state, file)
        mixes, reference = state["mixes"], None
        if untried := [mix for mix in mixes if "fidelity" not in mix]:
            seconds = 60 * command.minutes * (_TRIAL_SHARE * len(untried) + _FINAL_SHARE)
            say(f"Mixes to try: {len(untried)} of {len(mixes)}. The same command resumes a run")
            say(f"All training takes up to {clock_time(seconds)}")
            batches = dict(enumerate(held_out.inputs(trainer.QUICK_BATCHES)))
            reference = Reference(self._model, batches)
        for mix in mixes:
            if reference is not None and mix in untried:
                mix |= self._try(mix, reference)
                _write(state, file)
            found = f"{mix['speedup']:.2f} times as fast, {mix['metric']} {mix['fidelity']:.3f}"
            say(f"{self._describe(mix)}: {found} after {mix['steps']} steps")
        best = best_of(mixes, command.speedup)
        length, seconds = self._length(best)
        say(f"Chose {self._describe(best)}. Expect about {clock_time(seconds)} of training")
        written = self._as_recipe(best, "sparsegpt") | {"train": self._recipe.to_dict()["train"]}
        written["train"] |= length
        options = f"--speedup {command.speedup:g}{' --quantize-dense' * command.quantize}"
        how = f"# Chosen for {options}\n"
        return as_recipe(written), how + yaml.dump(written, Dumper=RecipeDumper, sort_keys=False)

    def _mixes(self) -> list[dict[str, Any]]:
        """The deepest mix that should be fast enough, two of the densest, and one between."""
        say("Timing the model at several depths and sparsities")
        shallow = copy.deepcopy(self._model)
        for name in list(self._stacks):
            first = Recipe(depth={name: self._stacks[name][:1]})
            try:
                remove_blocks(shallow, first, self._batches[:1])
            except RecipeError as error:
                say(f"Keeping all of {name}: {str(error).partition('depth: ')[2]}")
                del self._stacks[name]
        models = [self._as_served(shallow), self._dense]
        for sparsity in _TIMED:
            self._prune(sparse := copy.deepcopy(self._model), {"sparsity": sparsity}, "magnitude")
            models.append(self._as_served(sparse))
        one_block, *whole = seconds_per_batch(models, self._batches, _time_call)
        full = max(map(len, self._stacks.values()), default=1)
        outside = max(one_block - (whole[0] - one_block) / max(full - 1, 1), 0)

        def speedup(count: int, sparsity: float) -> float:
            inside = float(np.interp(sparsity, (0, *_TIMED), whole)) - outside
            return whole[0] / (outside + inside * count / full)

        least: dict[int, float] = {}
        for count in range(full, 0, -1):
            enough = [each for each in _SPARSITIES if speedup(count, each) >= self._command.speedup]
            if enough and 0 not in least.values():
                least[count] = enough[0]
        if not least:
            most = f"{speedup(1, _TIMED[-1]):.1f} times as fast, with one block at 90% sparsity"
            raise CommandError(f"this model runs at most {most}. Ask for less.")
        middle = min(least, key=lambda count: abs(count - math.sqrt(min(least) * max(least))))
        counts = sorted({min(least), middle, max(least)})
        mixes = [{"depth": self._blocks(n / full), "sparsity": least[n]} for n in counts]
        # Before training, the last blocks seem to matter most. Of a few, others may learn better.
        with contextlib.suppress(RecipeError):
            even = mixes[0] | {"depth": self._blocks(min(least) / full, is_even=True)}
            mixes += [even] * (even not in mixes)
        return mixes

    def _blocks(self, share: float, *, is_even: bool = False) -> dict[str, list[int]]:
        """This share of each stack: evenly spread blocks, or those that the data chooses."""
        depth, model = dict[str, Any](), copy.deepcopy(self._model)
        for name, blocks in self._stacks.items():
            places = np.linspace(0, len(blocks) - 1, math.ceil(round(len(blocks) * share, 6)))
            depth[name] = [blocks[round(place)] for place in places] if is_even else len(places)
        remove_blocks(model, Recipe(depth=depth or None), self._batches)
        return {name: [*kept] for name, (kept, _) in summary(model).depth.items() if name in depth}

    def _as_recipe(self, mix: Mapping[str, Any], method: str) -> dict[str, Any]:
        rule = {"sparsity": mix["sparsity"], "method": method}
        rule |= {"targets": [f"{name}.*" for name in self._stacks]} if self._stacks else {}
        rule |= {"structure": "1x4"} if self._command.quantize else {}
        parts = {"version": 2, "depth": mix.get("depth"), "prune": mix["sparsity"] and [rule]}
        return {key: each for key, each in parts.items() if each}

    def _prune(self, model: nn.Module, mix: Mapping[str, Any], method: str) -> None:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # the final run gives those of the mix that counts
            sparsify(model, self._as_recipe(mix, method), calibration=Split(self._batches))

    def _as_served(self, model: Any) -> Any:
        return in_int8(model) if self._command.quantize else model

    def _try(self, mix: Mapping[str, Any], reference: Reference) -> dict[str, Any]:
        """Train for a fixed time, since a mix that trains faster gets more steps in the end too."""
        model, settings = copy.deepcopy(self._model).to(self._device), self._settings
        self._teacher.to(self._device)
        self._prune(model, mix, "sparsegpt")
        trainer.freeze(model, self._recipe, settings)
        trainer.set_modes(model, settings)
        loss_of = trainer.distillation(model, self._teacher, self._recipe, settings, cache=True)
        trained = [each for each in model.parameters() if each.requires_grad]
        optimizer = torch.optim.AdamW(trained, betas=(0.9, 0.98), weight_decay=0, fused=True)

        def take_step(number: int, rate: float) -> None:
            batch = self._training[number]
            loss_of(batch if settings.needs_labels else without_labels(batch)).backward()
            nn.utils.clip_grad_norm_(trained, 1.0).item()  # which waits for a GPU
            optimizer.param_groups[0]["lr"] = rate
            optimizer.step()
            optimizer.zero_grad()

        elapsed, steps, allowed = stopwatch(), 0, 60 * self._command.minutes * _TRIAL_SHARE
        while (done := max(elapsed() / allowed, steps / len(self._training))) < 1 or not steps:
            take_step(steps, settings.lr * min((steps + 1) / _WARMUP_STEPS, max(1 - done, 0)))
            steps += 1
        pace, elapsed, again = elapsed() / steps, stopwatch(), min(steps, _WARMUP_STEPS)
        for number in range(again):  # now the teacher's outputs are cached
            take_step(number, 0)
        later_pace, match = elapsed() / again, reference.score(model)
        served = [self._dense, self._as_served(model.cpu())]
        dense, own = seconds_per_batch(served, self._batches, _time_call)
        found = {"speedup": dense / own, "steps": steps, "metric": match.metric, "rows": match.rows}
        fidelity = -math.inf if math.isnan(match.value) else match.value
        return found | {"fidelity": fidelity, "paces": (pace, max(later_pace, pace / 10))}

    def _length(self, mix: Mapping[str, Any]) -> tuple[dict[str, int], float]:
        """The steps that fill the time, unless the user has given the length, and their seconds."""
        (first, later), epoch, settings = mix["paces"], len(self._training), self._settings
        allowed = 60 * self._command.minutes * _FINAL_SHARE
        batches = min(allowed / first, epoch) + max(allowed - epoch * first, 0) / later
        batches = min(batches, _MOST_EPOCHS * epoch)
        given = (settings.steps or 0) * settings.accumulation or (settings.epochs or 0) * epoch
        length = {} if given else {"steps": math.ceil(batches / settings.accumulation)}
        batches = given or batches
        return length, min(batches, epoch) * first + max(batches - epoch, 0) * later

    def _describe(self, mix: Mapping[str, Any]) -> str:
        depth = " and ".join(f"blocks {kept} of {name}" for name, kept in mix["depth"].items())
        return f"{depth or 'all blocks'} at {mix['sparsity']:.0%} sparsity"


def _write(state: Mapping[str, Any], file: Path) -> None:
    file.parent.mkdir(parents=True, exist_ok=True)
    (draft := file.with_suffix(".part")).write_text(json.dumps(state), encoding="utf-8")
    draft.replace(file)
