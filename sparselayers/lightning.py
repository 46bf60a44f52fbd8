"""Prune while Lightning's Trainer trains, under either of the package's two names.

Importing this wraps `LightningModule.load_state_dict`, so that it first converts the layers that
the state has sparse or int8. Lightning has no hook before it loads: callbacks come afterwards, and
never run in a process that has spawned its workers, which would drop their weights without a word.
"""

from __future__ import annotations

import importlib
import importlib.util
import math
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from sparselayers.checkpoint import convert_as_saved
from sparselayers.core.pattern import SparsityPattern, trusted_pattern
from sparselayers.integrations import training
from sparselayers.integrations.wrapping import Stock, wrap
from sparselayers.nn.conversion.change import change
from sparselayers.nn.conversion.convert import adapt_parents
from sparselayers.nn.slot import Slot, sparse_slots
from sparselayers.pruning.batches import as_batches
from sparselayers.pruning.training.pruner import Pruner
from sparselayers.recipe import RecipeLike, as_recipe

__all__ = ["PruningCallback"]

_PACKAGES = [
    importlib.import_module(name)
    for name in ("lightning.pytorch", "pytorch_lightning")
    if importlib.util.find_spec(name.partition(".")[0])
]
if not _PACKAGES:
    raise ModuleNotFoundError(
        'sl.lightning needs Lightning. Install it with: pip install "sparselayers[lightning]"',
        name="lightning",
    )
_AVERAGERS = tuple(
    getattr(package.callbacks, name)
    for package in _PACKAGES
    for name in ("StochasticWeightAveraging", "WeightAveraging")
)
if TYPE_CHECKING:
    _Callback = object
else:
    _Callback = type("_Callback", tuple(package.Callback for package in _PACKAGES), {})


class PruningCallback(_Callback):
    """Runs a `sl.Pruner` under Lightning's Trainer. Resuming needs nothing more.

    A step is a batch in which an optimizer stepped. Only a fully pruned model can be the best one,
    and early stopping waits for the schedule's end. `fit` raises `RecipeError` if a schedule ends
    after the run, and `RuntimeError` under FSDP, DeepSpeed or weight averaging.

    Args:
        recipe: As in `sl.Pruner`, with targets named from the LightningModule. A step may also be
            a share of the run, such as "60%".
        calibration: Batches of inputs for the module's `forward`, for the methods that need them.

    Example:
        >>> import lightning
        >>> callback = sl.lightning.PruningCallback({"sparsity": 0.8, "schedule": {"end": "60%"}})
        >>> trainer = lightning.Trainer(max_steps=100, callbacks=[callback], logger=False)
    """

    def __init__(self, recipe: RecipeLike, *, calibration: Iterable[Any] | None = None) -> None:
        self._recipe = as_recipe(recipe)  # which may have shares for steps
        self._calibration = None if calibration is None else as_batches(calibration)
        self._pruner: Pruner | None = None  # only while training
        self._state: dict[str, Any] = {}
        self._sparse_at_setup: set[Slot] | None = None  # only until there are optimizers
        self._set_aside: list[tuple[list[Slot], SparsityPattern]] = []

    @property
    def state_key(self) -> str:
        return "sparselayers.PruningCallback"  # Lightning's pruning callbacks have similar names

    def state_dict(self) -> dict[str, Any]:
        own = {} if self._pruner is None else {"pruner": self._pruner.state_dict()}
        return self._state | own

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        self._state = dict(state_dict)

    def setup(self, trainer: Any, pl_module: nn.Module, stage: str) -> None:
        self._stop()
        self._sparse_at_setup, self._set_aside = None, []
        if stage != "fit":
            return
        if trainer.strategy.restore_checkpoint_after_setup:
            raise RuntimeError(
                f"{type(trainer.strategy).__name__} shards or copies the weights, which cannot be "
                'pruned then. Use strategy="ddp".'
            )
        for callback in trainer.callbacks:
            if isinstance(callback, _AVERAGERS):
                raise RuntimeError(
                    f"{type(callback).__name__} keeps a copy of the model, which cannot follow "
                    "new patterns. Prune in one fit, and average in a second one without the "
                    "PruningCallback."
                )
        self._sparse_at_setup = {slot for _, slot in sparse_slots(pl_module)}

    def on_load_checkpoint(self, trainer: Any, pl_module: nn.Module, checkpoint: Any) -> None:
        """`configure_optimizers` must see dense weights again, or it may group them differently."""
        self._state = {}
        if self._sparse_at_setup is None:
            return
        pruned = checkpoint["callbacks"].get(self.state_key, {}).get("pruner", {}).get("nnz", ())
        for path, slot in list(sparse_slots(pl_module)):
            if slot.label(path) in pruned and slot.is_sparse and slot not in self._sparse_at_setup:
                own = slot.pattern
                pattern = trusted_pattern(own.crow_indices, own.col_indices, own.shape)
                self._set_aside.append((slot.holders(), pattern))
                change(slot, None)

    def on_fit_start(self, trainer: Any, pl_module: nn.Module) -> None:
        self._sparse_at_setup = None
        while self._set_aside:
            (slot, *tied), pattern = self._set_aside.pop()
            change(slot, pattern, tied=tied)
        adapt_parents(pl_module)

    def on_train_start(self, trainer: Any, pl_module: nn.Module) -> None:
        # Under manual optimisation, Lightning counts each optimizer's steps.
        per_batch = max(len(trainer.optimizers), 1)
        if trainer.global_step == 0 or "pruner" not in self._state:
            self._state = {"first_step": trainer.global_step // per_batch}
            training.warn_if_late(self._state["first_step"], "this run began")
        steps = _run_length(trainer, per_batch) - self._state["first_step"]
        recipe = self._recipe if math.isinf(steps) else self._recipe.for_run(max(int(steps), 1))
        if not (math.isinf(steps) or trainer.fast_dev_run):
            training.check_ends_in_time(recipe, steps)
        batches = self._calibration and trainer.precision_plugin.convert_input(self._calibration)
        pruner = Pruner(pl_module, recipe, trainer.optimizers, calibration=batches)
        if "pruner" in self._state:
            pruner.load_state_dict(self._state.pop("pruner"))
        self._pruner, self._end = pruner, training.last_pruning_step(recipe)
        self._step, self._global_step = pruner.state_dict()["step"], trainer.global_step

    def on_train_batch_end(self, trainer: Any, *_: Any, **__: Any) -> None:
        if self._pruner is None or trainer.global_step == self._global_step:
            return
        self._pruner.step()
        self._step, self._global_step = self._step + 1, trainer.global_step
        # Step 1 too, since the scores of an earlier fit may be a dense model's.
        if self._step <= max(self._end, 1):
            _forget_scores(trainer)

    def on_train_end(self, trainer: Any, pl_module: nn.Module) -> None:
        if self._pruner is None:
            return
        self._stop()
        training.warn_if_interrupted(self._step, self._end)
        for saver in _monitoring_savers(trainer):
            if saver.best_model_score == _worst_score(saver):  # none was scored since the end
                saver.best_model_path = saver.format_checkpoint_name({}, f"end-{self._global_step}")
                trainer.save_checkpoint(saver.best_model_path, saver.save_weights_only)

    def _stop(self) -> None:
        """Keep the position, for another `fit`, and let go of the model and its optimizers."""
        self._state, self._pruner = self.state_dict(), None


def _run_length(trainer: Any, per_batch: int) -> float:
    """How many batches will step an optimizer, or infinity if that is not known."""
    estimate: float = trainer.estimated_stepping_batches
    limit = math.inf if trainer.max_steps < 0 else math.ceil(trainer.max_steps / per_batch)
    return min(math.inf if estimate < 0 else estimate, limit)


def _monitoring_savers(trainer: Any) -> list[Any]:
    """The checkpoint callbacks that have saved a model for its score."""
    savers = trainer.checkpoint_callbacks
    return [each for each in savers if getattr(each, "monitor", None) and each.best_k_models]


def _worst_score(callback: Any) -> torch.Tensor:
    return torch.tensor(math.inf if callback.mode == "min" else -math.inf)


def _forget_scores(trainer: Any) -> None:
    """Let any later model beat the earlier ones, whose files Lightning then deletes as usual."""
    for saver in _monitoring_savers(trainer):
        saver.best_model_score = saver.kth_value = _worst_score(saver)
        saver.best_k_models = dict.fromkeys(saver.best_k_models, saver.kth_value)
    for stopper in trainer.early_stopping_callbacks:
        stopper.best_score, stopper.wait_count = _worst_score(stopper), 0


for _package in _PACKAGES:

    @wrap(_package.LightningModule, "load_state_dict")
    def _load(stock: Stock, self: Any, state_dict: Any, *args: Any, **kwargs: Any) -> Any:
        if isinstance(state_dict, Mapping):
            convert_as_saved(self, state_dict)
        return stock(self, state_dict, *args, **kwargs)
