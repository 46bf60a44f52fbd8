import lightning
import pytest
import pytorch_lightning
import torch
from common import assert_identical
from integrations.loops import jobs
from integrations.loops.jobs import GRADUAL, RECIPES
from integrations.loops.lightning_jobs import Job, Module, loader, trainer_for
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from lightning.pytorch.plugins import MixedPrecision
from torch import nn

import sparselayers as sl

pytestmark = pytest.mark.filterwarnings(
    "error:.*(saw no|decays only|stay below|not fully pruned)",
    "ignore:.*(does not have many workers|no `val_dataloader`|exists and is not empty|dirpath)",
)
BATCHES = jobs.rows(32).split(8) * 3
SHARES = {"sparsity": 0.9, "schedule": {"start": "17%", "end": "83%", "every": 2}}


class OldName(Job, pytorch_lightning.LightningModule):
    pass


class Manual(Module):
    """An optimizer for each layer."""

    automatic_optimization = False

    def training_step(self, x, index):
        self.manual_backward(jobs.loss_of(self, x) / 2)
        for optimizer in self.optimizers() if index % 2 else ():
            optimizer.step()
            optimizer.zero_grad()

    def configure_optimizers(self):
        return jobs.adamw(self.net[0]), jobs.adamw(self.net[2])


@pytest.mark.parametrize(
    ("module", "recipe", "options"),
    [
        (Module, GRADUAL, {}),
        (Module, SHARES, {}),
        (Module, RECIPES["movement"], {"gradient_clip_val": 0.05}),
        (OldName, GRADUAL, {"package": pytorch_lightning}),
        (Manual, GRADUAL, {"accumulate_grad_batches": 1}),
        (Manual, RECIPES["movement"], {"accumulate_grad_batches": 1}),
    ],
)
def test_it_trains_like_a_masked_twin_and_resumes_exactly(tmp_path, module, recipe, options):
    whole, resumed = module(), module()
    trainer_for(tmp_path, recipe, **options).fit(whole, loader())
    method, clip = recipe.get("method"), options.get("gradient_clip_val")
    jobs.assert_like_twin(whole.net, jobs.twin(BATCHES, method=method, clip=clip))
    checkpoint = tmp_path / "epoch=0.ckpt"
    trainer_for(tmp_path / "b", recipe, **options).fit(resumed, loader(), ckpt_path=checkpoint)
    assert_identical(resumed, whole)
    assert_identical(module.load_from_checkpoint(tmp_path / "epoch=2.ckpt"), whole)


def test_shares_allow_for_max_steps_counting_each_optimizer(tmp_path):
    model, options = Manual(), {"accumulate_grad_batches": 1, "max_steps": 24, "max_epochs": None}
    trainer_for(tmp_path, SHARES, **options).fit(model, loader())
    jobs.assert_like_twin(model.net, jobs.twin(BATCHES))


def float16():
    """The scaler's first steps overflow, and are skipped."""
    scaler = torch.amp.GradScaler("cpu", init_scale=2.0**24, backoff_factor=2.0**-6)
    return {"plugins": MixedPrecision("16-mixed", "cpu", scaler)}


@pytest.mark.parametrize(
    ("recipe", "options"),
    [
        (RECIPES["random"], dict),
        (RECIPES["set"], dict),
        (RECIPES["rigl"], lambda: {"precision": "bf16-mixed"}),
        (RECIPES["movement"], float16),
        (
            GRADUAL | {"method": "wanda"},
            lambda: {"precision": "bf16-true", "calibration": iter([jobs.rows(8).float()])},
        ),
    ],
)
def test_other_methods_and_precisions_resume_exactly(tmp_path, recipe, options):
    whole, resumed, data = Module(torch.float32), Module(torch.float32), loader(torch.float32)
    trainer_for(tmp_path, recipe, **options()).fit(whole, data)
    assert sl.summary(whole).sparsity == pytest.approx(recipe["sparsity"])
    checkpoint = tmp_path / "epoch=0.ckpt"
    trainer_for(tmp_path / "b", recipe, **options()).fit(resumed, data, ckpt_path=checkpoint)
    assert_identical(resumed, whole)


class Tied(Module):
    def __init__(self):
        super().__init__()
        self.net.insert(0, nn.Linear(12, 12).double()).insert(0, nn.Linear(12, 12).double())
        self.net[1].weight = self.net[0].weight

    def on_load_checkpoint(self, checkpoint):
        sl.load_state_dict(self, checkpoint["state_dict"])


def test_a_module_that_converts_itself_resumes_with_its_ties(tmp_path):
    whole, resumed, recipe = Tied(), Tied(), GRADUAL | {"types": "all"}
    trainer_for(tmp_path, recipe).fit(whole, loader())
    trainer_for(tmp_path / "b", recipe).fit(resumed, loader(), ckpt_path=tmp_path / "epoch=1.ckpt")
    assert_identical(resumed, whole)
    assert resumed.net[0].values is resumed.net[1].values


class StopAfterOneEpoch(lightning.Callback):
    def on_train_epoch_end(self, trainer, module):
        trainer.should_stop = trainer.current_epoch == 0


def test_a_run_shorter_than_its_schedule_is_refused_before_it_starts(tmp_path):
    with pytest.raises(sl.RecipeError, match="ends at step 10, but training at step 4"):
        trainer_for(tmp_path, GRADUAL, max_epochs=1).fit(model := Module(), loader())
    assert not sl.summary(model).layers
    with pytest.warns(UserWarning, match="stopped at step 1 of"):
        trainer_for(tmp_path, GRADUAL, fast_dev_run=True).fit(model, loader())


def test_a_second_fit_goes_on_with_the_schedule(tmp_path):
    model, trainer = Module(), trainer_for(tmp_path, GRADUAL, StopAfterOneEpoch())
    with pytest.warns(UserWarning, match="stopped at step 4 of a schedule that ends at step 10"):
        trainer.fit(model, loader())
    model.configure_optimizers = lambda: torch.optim.SGD(model.parameters(), 0.1)
    trainer.fit(model, loader())
    assert sl.summary(model).sparsity == pytest.approx(0.9)


def test_pruning_can_start_from_a_dense_checkpoint(tmp_path):
    trainer_for(tmp_path, None, max_epochs=1).fit(Module(), loader())
    model, trainer = Module(), trainer_for(tmp_path, SHARES, max_epochs=4)
    with pytest.warns(UserWarning, match="count from its step 4"):
        trainer.fit(model, loader(), ckpt_path=tmp_path / "epoch=0.ckpt")
    resumed, checkpoint = Module(), tmp_path / "epoch=1.ckpt"
    trainer_for(tmp_path / "b", SHARES, max_epochs=4).fit(resumed, loader(), ckpt_path=checkpoint)
    assert sl.summary(model).sparsity == pytest.approx(0.9)
    assert_identical(resumed, model)


class Ungrouped(Module):
    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


def test_resuming_without_the_callback_raises(tmp_path):
    trainer_for(tmp_path, GRADUAL).fit(Ungrouped(), loader())
    assert sl.lightning  # what lets a dense module take the checkpoint
    with pytest.raises(sl.CheckpointError, match=r"without its Pruner's state.* stop short"):
        trainer_for(tmp_path, None).fit(Ungrouped(), loader(), ckpt_path=tmp_path / "epoch=0.ckpt")


def test_early_stopping_and_the_best_checkpoint_wait_for_the_schedule(tmp_path):
    """The score only worsens, and the schedule ends in the third epoch."""
    best = ModelCheckpoint(tmp_path, "{epoch}", monitor="epoch_number")
    trainer = trainer_for(
        tmp_path, GRADUAL, best, EarlyStopping("epoch_number", 0, 1), max_epochs=9
    )
    trainer.fit(Module(), loader(), loader())
    assert trainer.current_epoch == 4
    assert [file.name for file in tmp_path.glob("*.ckpt")] == ["epoch=2.ckpt"]
    restored = Module.load_from_checkpoint(best.best_model_path)
    assert sl.summary(restored).sparsity == pytest.approx(0.9)


def test_the_last_model_is_the_best_if_no_pruned_one_was_scored(tmp_path):
    model, best = Module(), ModelCheckpoint(tmp_path, monitor="epoch_number")
    trainer_for(tmp_path, GRADUAL, best, check_val_every_n_epoch=2).fit(model, loader(), loader())
    assert_identical(Module.load_from_checkpoint(best.best_model_path), model)


def test_another_base_class_keeps_its_load_state_dict():
    class Net(nn.Module):
        def load_state_dict(self, state):
            return super().load_state_dict({f"net.{key}": each for key, each in state.items()})

    class Mixed(Job, lightning.LightningModule, Net):
        pass

    assert sl.lightning
    source, model = jobs.network(), Mixed()
    nn.init.normal_(source[0].weight)
    model.load_state_dict(source.state_dict())
    assert_identical(model.net, source)


def test_a_share_of_an_endless_run_is_refused(tmp_path):
    with pytest.raises(sl.RecipeError, match="share of the run"):
        trainer_for(tmp_path, SHARES, max_epochs=-1).fit(Module(), loader())


def test_what_holds_other_copies_of_the_weights_is_refused_at_the_start(tmp_path):
    averaging = lightning.pytorch.callbacks.StochasticWeightAveraging(0.01)
    with pytest.raises(RuntimeError, match="average in a second one"):
        trainer_for(tmp_path, GRADUAL, averaging).fit(Module(), loader())
    trainer = trainer_for(
        tmp_path, None, strategy=lightning.pytorch.strategies.ModelParallelStrategy()
    )
    with pytest.raises(RuntimeError, match="ModelParallelStrategy shards"):
        sl.lightning.PruningCallback(GRADUAL).setup(trainer, Module(), "fit")


def test_loading_is_as_strict_as_asked():
    source = Module(torch.float32)
    sl.sparsify(source, 0.8)
    sl.quantize(source.net[2])
    assert issubclass(sl.lightning.PruningCallback, lightning.Callback)
    state = {key: each for key, each in source.state_dict().items() if key != "net.0.bias"}
    with pytest.raises(RuntimeError, match=r"Missing key.*net\.0\.bias"):
        Module(torch.float32).load_state_dict(state)
    fresh = Module(torch.float32)
    assert fresh.load_state_dict(state, strict=False) == (["net.0.bias"], [])
    assert_identical(fresh, source)
