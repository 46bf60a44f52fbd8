import pytest
import torch
from common import assert_identical
from integrations.loops import jobs
from integrations.loops.accelerate_jobs import reset, run
from integrations.loops.jobs import GRADUAL, RECIPES
from kind_samples import EVERYTHING, SAMPLES, batch, sample
from torch import nn
from torch.utils.data import DataLoader

import sparselayers as sl

pytestmark = pytest.mark.filterwarnings("error:.*(saw no|decays)")


@pytest.fixture(autouse=True)
def _fresh_accelerate():
    reset()
    yield
    reset()


@pytest.mark.parametrize("method", ["magnitude", "movement"])
def test_it_trains_like_a_masked_twin(tmp_path, method):
    expected = jobs.twin(jobs.rows(32).split(8) * 3, method=method)
    jobs.assert_like_twin(run(jobs.network(), RECIPES[method], tmp_path), expected)


@pytest.mark.parametrize("name", RECIPES)
@pytest.mark.parametrize("precision", ["no", "bf16"])
def test_a_run_with_dropout_and_shuffling_resumes_exactly(tmp_path, name, precision):
    def begin(**options):
        model = jobs.network(torch.float32).insert(1, nn.Dropout(0.2))
        data = DataLoader(jobs.rows(32, torch.float32), batch_size=4, shuffle=True)
        return run(model, RECIPES[name], tmp_path, data=data, mixed_precision=precision, **options)

    whole = begin()
    assert_identical(begin(resume=True), whole)


def squares(model, x):
    return model(x).square().mean()


def tied():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Embedding(32, 16), nn.Linear(16, 32, bias=False))
    model[1].weight = model[0].weight
    return model


@pytest.mark.parametrize("name", [*SAMPLES, "tied"])
def test_every_kind_resumes_from_accelerates_safetensors(tmp_path, name):
    def begin(**options):
        if name == "tied":
            model, rule, inputs = tied(), {"types": "Embedding"}, torch.arange(32)
        else:
            model, rule, inputs = sample(name), EVERYTHING, torch.cat([batch(0)] * 8)
        model.loss_of = squares
        return run(model, GRADUAL | rule, tmp_path, data=DataLoader(inputs, 4), **options)

    whole = begin()
    assert_identical(begin(resume=True), whole)


@pytest.mark.parametrize("name", ["magnitude", "rigl"])
def test_resuming_without_the_pruners_state_raises(tmp_path, name):
    run(jobs.network(), RECIPES[name], tmp_path, registers=False)
    with pytest.raises(sl.CheckpointError, match=r"start over.*register_for_checkpointing"):
        run(jobs.network(), RECIPES[name], tmp_path, registers=False, resume=True)
