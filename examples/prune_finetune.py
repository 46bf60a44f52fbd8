"""Train a classifier while pruning it, save and reload it, and compare it with the dense one.

python examples/prune_finetune.py
python examples/prune_finetune.py configs/fashion_mnist.yaml --data DIR
python examples/prune_finetune.py configs/fashion_mnist_cnn.yaml --data DIR
python examples/prune_finetune.py configs/fashion_mnist_rigl.yaml --data DIR --seeds 0 1 2
"""

from __future__ import annotations

import argparse
import dataclasses
import math
import statistics
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import torch
from image_data import Split, load
from rich.console import Console
from rich.table import Table
from torch import Tensor, nn

import sparselayers as sl
from sparselayers.core.progress import track

DEFAULT_CONFIG = Path(__file__).resolve().parent.parent / "configs" / "digits.yaml"
TIMED_ROWS = 256


@dataclass(frozen=True)
class Settings:
    """The recipe's `train:` section."""

    data: str = "digits"
    epochs: int = 20
    batch_size: int = 256
    lr: float = 2e-3
    weight_decay: float = 0.01
    label_smoothing: float = 0.0

    @classmethod
    def of(cls, recipe: sl.Recipe) -> Settings:
        defaults = dataclasses.asdict(cls())
        for key, value in recipe.train.items():
            if key not in defaults:
                raise ValueError(f"expected train keys out of {list(defaults)}, got {key!r}.")
            kind = type(defaults[key])
            if type(value) is not kind and (type(value), kind) != (int, float):
                raise ValueError(f"expected train.{key} like {defaults[key]!r}, got {value!r}.")
            least = 1 if kind is int else 0
            if kind is not str and not value >= least:
                raise ValueError(f"expected train.{key} of at least {least}, got {value}.")
        return cls(**recipe.train)

    def steps(self, data: Split) -> int:
        return self.epochs * math.ceil(len(data) / self.batch_size)


@dataclass(frozen=True)
class Result:
    model: nn.Module
    accuracy: float
    reloaded_accuracy: float
    file_bytes: int
    training_seconds: float
    processor_seconds: float


def train(recipe: sl.Recipe, data: Split, seed: int, title: str) -> nn.Module:
    settings = Settings.of(recipe)
    torch.manual_seed(seed)
    model = sl.build(recipe)
    optimizer = torch.optim.AdamW(
        model.parameters(), settings.lr, weight_decay=settings.weight_decay, fused=True
    )
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, settings.steps(data))
    criterion = nn.CrossEntropyLoss(label_smoothing=settings.label_smoothing)
    pruner = sl.Pruner(model, recipe, optimizer)
    shuffler = torch.Generator().manual_seed(seed)
    for _ in track(range(settings.epochs), title):
        for batch in torch.randperm(len(data), generator=shuffler).split(settings.batch_size):
            optimizer.zero_grad()
            criterion(model(data.inputs[batch]), data.labels[batch]).backward()
            optimizer.step()
            scheduler.step()
            pruner.step()
    return model.eval()


@torch.no_grad()
def accuracy(model: nn.Module, data: Split) -> float:
    guesses = torch.cat([model(batch).argmax(1) for batch in data.inputs.split(1024)])
    return float((guesses == data.labels).double().mean())


def run(recipe: sl.Recipe, data: tuple[Split, Split], seed: int, title: str, path: Path) -> Result:
    start, used = time.perf_counter(), time.process_time()
    model = train(recipe, data[0], seed, title)
    seconds, used = time.perf_counter() - start, time.process_time() - used
    sl.save(model, path)
    reloaded = sl.build(recipe).eval()
    sl.load(reloaded, path)
    scores = accuracy(model, data[1]), accuracy(reloaded, data[1])
    print(f"{title}: {scores[0]:.2%} after {seconds:.1f} s")
    return Result(reloaded, *scores, path.stat().st_size, seconds, used)


def variants_of(recipe: sl.Recipe) -> dict[str, sl.Recipe]:
    """The recipe and its baselines. One seed gives them the same start and the same batches."""
    variants = {"dense": dataclasses.replace(recipe, prune=())}
    if any(rule.regrow for rule in recipe.prune):
        rules = tuple(dataclasses.replace(rule, regrow=None) for rule in recipe.prune)
        variants["no regrowth"] = dataclasses.replace(recipe, prune=rules)
    return {**variants, "sparse": recipe}


def time_per_batch(models: list[nn.Module], inputs: Tensor, *, backward: bool) -> list[float]:
    """Median seconds. The models take turns, so that a busy machine slows them alike."""
    samples: list[list[float]] = [[] for _ in models]
    with torch.set_grad_enabled(backward):
        for _ in range(40):
            for model, seconds in zip(models, samples, strict=True):
                model.zero_grad()
                start = time.perf_counter()
                output = model(inputs)
                if backward:
                    output.square().mean().backward()
                seconds.append(time.perf_counter() - start)
    return [statistics.median(seconds) for seconds in samples]


def comparison(results: dict[str, list[Result]], inputs: Tensor, tested_on: str) -> Table:
    def mean(field: str) -> list[float]:
        return [statistics.mean(getattr(run, field) for run in runs) for runs in results.values()]

    def add_cost(label: str, values: list[float], scale: float, style: str) -> None:
        cells = [style.format(value * scale) for value in values]
        table.add_row(label, *cells, f"{values[0] / values[-1]:.1f}x")

    models = [runs[-1].model for runs in results.values()]
    table = Table("")
    for heading in (*results, "dense / sparse"):
        table.add_column(heading, justify="right")
    table.add_row(f"{tested_on} accuracy", *(f"{value:.2%}" for value in mean("accuracy")))
    table.add_row("after reloading", *(f"{value:.2%}" for value in mean("reloaded_accuracy")))
    add_cost("parameters", [sl.summary(model).parameters for model in models], 1, "{:,}")
    add_cost("file size", mean("file_bytes"), 1e-3, "{:,.0f} kB")
    for label, backward in ((f"forward, {len(inputs)} rows", False), ("with backward", True)):
        add_cost(label, time_per_batch(models, inputs, backward=backward), 1e3, "{:.2f} ms")
    add_cost("whole training", mean("training_seconds"), 1, "{:.1f} s")
    add_cost("in processor time", mean("processor_seconds"), 1, "{:.1f} s")
    return table


def check_model_fits(model: nn.Module, data: Split) -> None:
    features, classes = data.inputs.shape[1], int(data.labels.max()) + 1
    expected = f"expected a model that takes {features} inputs and scores {classes} classes"
    try:
        shape = tuple(model(data.inputs[:2]).shape)
    except (RuntimeError, TypeError, ValueError) as error:
        raise ValueError(f"{expected}, but running it failed: {error}") from None
    if len(shape) != 2 or shape[1] < classes:
        raise ValueError(f"{expected}, got the shape {shape} for two examples.")


def check_schedules_end(recipe: sl.Recipe, steps: int) -> None:
    for rule in recipe.prune:
        if rule.schedule is not None and rule.schedule.end > steps:
            raise ValueError(
                f"{rule.location}: the schedule ends at step {rule.schedule.end}, but training "
                f"has only {steps} steps. End it earlier, or train for more epochs."
            )


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("config", nargs="?", type=Path, default=DEFAULT_CONFIG, help="a recipe")
    parser.add_argument("--data", type=Path, metavar="DIR", help="Fashion-MNIST's IDX files")
    parser.add_argument(
        "--seeds", type=int, nargs="+", default=[0], help="the table gives the mean"
    )
    parser.add_argument("--holdout", action="store_true", help="score on a sixth of the train set")
    parser.add_argument("--output", type=Path, metavar="DIR", help="keep the saved models here")
    arguments = parser.parse_args(argv)
    try:
        recipe = sl.Recipe.load(arguments.config)
        settings = Settings.of(recipe)
        # A dry run finds a misspelled layer or target before the baseline has trained.
        model = sl.build(recipe)
        sl.Pruner(model, recipe, None)
        data = load(settings.data, arguments.data, holdout=arguments.holdout)
        check_model_fits(model, data[0])
        check_schedules_end(recipe, settings.steps(data[0]))
        if arguments.output is not None:
            arguments.output.mkdir(parents=True, exist_ok=True)
    except (ValueError, OSError) as error:
        parser.exit(2, f"error: {error}\n")

    results: dict[str, list[Result]] = {}
    with tempfile.TemporaryDirectory() as scratch:
        folder = arguments.output or Path(scratch)
        for name, variant in variants_of(recipe).items():
            for seed in arguments.seeds:
                path = folder / f"{name.replace(' ', '-')}-{seed}.safetensors"
                result = run(variant, data, seed, f"{name}, seed {seed}", path)
                results.setdefault(name, []).append(result)
    print(f"\n{sl.summary(results['sparse'][-1].model)}\n")
    tested_on = "held-out" if arguments.holdout else "test"
    Console().print(comparison(results, data[1].inputs[:TIMED_ROWS], tested_on))


if __name__ == "__main__":
    main()
