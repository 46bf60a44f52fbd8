import pytest
import torch
from common import assert_identical
from safetensors.torch import load_file, save_file
from torch import nn
from transformers import (
    AutoModelForCausalLM,
    EarlyStoppingCallback,
    Trainer,
    TrainerCallback,
    TrainingArguments,
)

import sparselayers as sl

STEPS = 9
GRADUAL = {"sparsity": 0.8, "schedule": {"start": 1, "end": 7, "every": 2}}
TEXTS = torch.randint(3, 40, (20, 6), generator=torch.Generator().manual_seed(0))
DATA = [{"input_ids": ids, "labels": ids} for ids in TEXTS]

pytestmark = pytest.mark.filterwarnings("error:.*(builds the dense|without its Pruner|starts over)")


def trainer_for(model, folder, recipe, model_init=None, **options):
    defaults = {"max_steps": STEPS, "save_steps": 4, "learning_rate": 0.01, "weight_decay": 0.1}
    arguments = TrainingArguments(
        folder,
        per_device_train_batch_size=2,
        gradient_accumulation_steps=2,
        use_cpu=True,
        disable_tqdm=True,
        report_to="none",
        **defaults | options,
    )
    calibration = iter([TEXTS]) if recipe and recipe.get("method") == "wanda" else None
    callbacks = [sl.hf.PruningCallback(recipe, calibration=calibration)] if recipe else []
    return Trainer(
        model,
        arguments,
        train_dataset=DATA,
        eval_dataset=DATA[:2],
        callbacks=callbacks,
        model_init=model_init,
    )


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("name", "recipe", "options"),
    [
        ("gpt2", GRADUAL, {}),
        ("gpt2", GRADUAL | {"method": "random"}, {"optim": "adamw_torch"}),
        ("gpt2", GRADUAL | {"method": "movement"}, {}),
        ("llama", GRADUAL | {"distribution": "global"}, {"gradient_checkpointing": True}),
        ("llama", GRADUAL | {"method": "wanda"}, {"restore_callback_states_from_checkpoint": True}),
        ("gpt2", {"sparsity": 0.8, "regrow": {"method": "rigl", "every": 1, "end": 8}}, {}),
        ("t5", {"sparsity": 0.8, "regrow": {"method": "set", "every": 3, "end": 8}}, {}),
    ],
)
def test_a_resumed_run_ends_identical(tiny, tmp_path, name, recipe, options):
    whole, resumed = tiny(name), tiny(name)
    trainer_for(whole, tmp_path / "whole", recipe, **options).train()
    assert sl.summary(whole).sparsity == pytest.approx(0.8, abs=0.005)
    checkpoint = tmp_path / "whole" / "checkpoint-4"
    trainer_for(resumed, tmp_path / "resumed", recipe, **options).train(str(checkpoint))
    assert_identical(resumed, whole)


def test_checkpoints_load_with_our_loader_and_with_the_stock_one(tiny, tmp_path):
    model = tiny("gpt2")
    trainer = trainer_for(model, tmp_path, GRADUAL)
    trainer.train()
    trainer.save_model(tmp_path / "final")
    assert 0.3 < sl.summary(sl.hf.from_pretrained(tmp_path / "checkpoint-4")).sparsity < 0.7
    for folder in (tmp_path / "final", tmp_path / f"checkpoint-{STEPS}"):
        assert_identical(sl.hf.from_pretrained(folder), model)
        assert_identical(AutoModelForCausalLM.from_pretrained(folder), model)


def test_resuming_with_model_init(tiny, tmp_path):
    whole, resumed = (
        trainer_for(None, tmp_path / run, GRADUAL, lambda: tiny("gpt2")) for run in ("a", "b")
    )
    whole.train()
    resumed.train(str(tmp_path / "a" / "checkpoint-4"))
    assert_identical(resumed.model, whole.model)


def test_a_fixed_pattern_resumes_without_the_callback(tiny, tmp_path):
    whole, resumed = tiny("gpt2"), tiny("gpt2")
    sl.sparsify(whole, 0.5)
    trainer_for(whole, tmp_path / "a", None).train()
    trainer_for(resumed, tmp_path / "b", None).train(str(tmp_path / "a" / "checkpoint-4"))
    assert_identical(resumed, whole)


class Plain(nn.Module):
    _keys_to_ignore_on_save = None  # Trainer reads this of any model whose checkpoint lacks keys

    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Embedding(40, 8), nn.Linear(8, 40))

    def forward(self, input_ids, labels):
        return {"loss": nn.functional.cross_entropy(self.layers(input_ids).mT, labels)}


def test_resuming_a_module_that_is_not_from_transformers(tmp_path):
    whole, resumed = Plain(), Plain()
    checkpoint = str(tmp_path / "a" / "checkpoint-4")
    trainer_for(whole, tmp_path / "a", GRADUAL).train()
    trainer_for(resumed, tmp_path / "b", GRADUAL).train(checkpoint)
    assert_identical(resumed, whole)
    late = trainer_for(Plain(), tmp_path / "c", None)
    late.add_callback(sl.hf.PruningCallback(GRADUAL))
    with pytest.raises(RuntimeError, match="size mismatch"):
        late.train(checkpoint)
    state = load_file(file := f"{checkpoint}/model.safetensors")
    save_file({key: each for key, each in state.items() if each.numel()}, file)  # as 0.1 saved it
    with pytest.raises(sl.CheckpointError, match="Trainer's constructor"):
        late.train(checkpoint)


def test_pruning_can_start_from_a_dense_checkpoint(tiny, tmp_path):
    trainer_for(tiny("gpt2"), tmp_path, None, max_steps=4).train()
    model = tiny("gpt2")
    with pytest.warns(UserWarning, match="steps count from its step 4"):
        trainer_for(model, tmp_path, GRADUAL, max_steps=11).train(resume_from_checkpoint=True)
    assert sl.summary(model).sparsity == pytest.approx(0.8, abs=0.005)


def test_a_run_shorter_than_its_schedule_is_refused_before_it_starts(tiny, tmp_path):
    model = tiny("gpt2")
    with pytest.raises(sl.RecipeError, match="ends at step 7, but training at step 2"):
        trainer_for(model, tmp_path, GRADUAL, max_steps=2).train()
    assert not sl.summary(model).layers


@pytest.mark.parametrize(("every", "best"), [(2, 8), (5, STEPS)])
def test_the_best_model_is_fully_pruned(tiny, tmp_path, every, best):
    """The score only falls, so the best model is the first that may count."""
    model = tiny("gpt2")
    options = {"load_best_model_at_end": True, "eval_strategy": "steps", "eval_steps": every}
    options |= {"metric_for_best_model": "score", "save_steps": every, "save_total_limit": 2}
    trainer = trainer_for(model, tmp_path, GRADUAL, **options)
    trainer.compute_metrics = lambda _: {"score": -trainer.state.global_step}
    trainer.train()
    assert sl.summary(model).sparsity == pytest.approx(0.8, abs=0.005)
    assert_identical(model, sl.hf.from_pretrained(tmp_path / f"checkpoint-{best}"))


def test_early_stopping_waits_for_the_schedule(tiny, tmp_path):
    options = {"eval_strategy": "steps", "eval_steps": 2, "metric_for_best_model": "loss"}
    trainer = trainer_for(tiny("gpt2"), tmp_path, GRADUAL, save_steps=2, max_steps=20, **options)
    trainer.add_callback(EarlyStoppingCallback(early_stopping_threshold=100))
    assert trainer.train().global_step == 10  # step 8 is the first to count, and 10 is no better
    assert sl.summary(trainer.model).sparsity == pytest.approx(0.8, abs=0.005)


def test_a_run_that_is_stopped_says_so(tiny, tmp_path):
    class Stop(TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            control.should_training_stop = state.global_step == 2

    trainer = trainer_for(tiny("gpt2"), tmp_path, GRADUAL)
    trainer.add_callback(Stop())
    with pytest.warns(UserWarning, match="stopped at step 2 of a schedule that ends at step 7"):
        trainer.train()


def test_resuming_without_the_callback_raises(tiny, tmp_path):
    trainer_for(tiny("gpt2"), tmp_path, GRADUAL).train()
    with pytest.raises(sl.CheckpointError, match=r"stop short.*pass the PruningCallback again"):
        trainer_for(tiny("gpt2"), tmp_path / "b", None).train(str(tmp_path / "checkpoint-4"))


def test_trainer_decays_sparse_weights(tiny, tmp_path):
    model = tiny("llama")
    sl.sparsify(model, 0.8)
    groups = trainer_for(model, tmp_path, None).create_optimizer().param_groups
    decayed = {id(each) for group in groups if group["weight_decay"] for each in group["params"]}
    values = {id(each) for name, each in model.named_parameters() if name.endswith(".values")}
    assert values
    assert values <= decayed
