"""sl.compare and the report's fidelity, against each metric worked out on unpadded samples."""

import copy
import doctest
import types

import numpy as np
import pytest
import torch
import transformers as hf
from torch import nn

import sparselayers as sl
from sparselayers.pruning import report, timing
from sparselayers.pruning.batches import tensors_in
from sparselayers.pruning.fidelity import scores as fidelity
from sparselayers.pruning.one_shot import hold_out

BERT = {"hidden_size": 8, "intermediate_size": 16, "num_attention_heads": 2, "num_hidden_layers": 1}


def bert(kind=hf.BertForSequenceClassification, **options):
    return kind(hf.BertConfig(vocab_size=20, initializer_range=0.5, **BERT, **options)).eval()


def mlp(outputs=3, **attributes):
    model = nn.Sequential(nn.Linear(6, 16), nn.Tanh(), nn.Linear(16, outputs))
    vars(model).update(attributes)
    return model


def disturbed(model, by=0.3):
    other = copy.deepcopy(model)
    for parameter in other.parameters():
        parameter.data *= 1 + by * torch.randn_like(parameter)
    return other


def texts(count):
    lengths = torch.arange(count) % 5 + 2
    mask = (torch.arange(6) < lengths[:, None]).long()
    return {"input_ids": torch.randint(20, (count, 6)), "attention_mask": mask}


def top_answers(own, wanted):
    return (own.argmax(-1) == wanted.argmax(-1)).double().mean()


def label_sets(own, wanted):
    return ((own.sigmoid() > 0.5) == (wanted.sigmoid() > 0.5)).all(1).double().mean()


def cosine(own, wanted):
    return ((own * wanted).sum(1) / own.norm(dim=1) / wanted.norm(dim=1)).mean()


def ranks(own, wanted):
    return np.corrcoef([side[:, 0].argsort().argsort() for side in (own, wanted)])[0, 1]


def r_squared(own, wanted):
    return 1 - (own - wanted).square().mean() / wanted.var(0, correction=0).mean()


def logits(output):
    return output.logits.flatten(0, -2)


@pytest.mark.parametrize(
    ("build", "read", "formula", "metric"),
    [
        (lambda: bert(num_labels=9), logits, top_answers, "equal top answers"),
        (lambda: bert(hf.BertForMaskedLM), logits, top_answers, "equal top answers"),
        (lambda: bert(num_labels=1), logits, ranks, "rank correlation"),
        (lambda: bert(num_labels=3, problem_type="regression"), logits, r_squared, "R2"),
        (
            lambda: bert(num_labels=9, problem_type="multi_label_classification"),
            logits,
            label_sets,
            "equal label sets",
        ),
        (lambda: bert(hf.BertModel), lambda o: o.last_hidden_state.mean(1), cosine, "mean cosine"),
    ],
)
@torch.no_grad()
def test_transformers_outputs_without_padding(build, read, formula, metric):
    dense, batch = build(), texts(20)
    other = disturbed(dense)
    samples = [ids[mask == 1][None] for ids, mask in zip(*batch.values(), strict=True)]
    own, wanted = (torch.cat([read(side(ids)) for ids in samples]) for side in (other, dense))
    padded = {key: nn.functional.pad(each, (0, 0, 0, 3)) for key, each in batch.items()}
    result = sl.compare(dense, other, [padded])
    assert (result.metric, result.match.samples) == (metric, 20)
    assert result.fidelity == pytest.approx(float(formula(own, wanted)), abs=1e-5)
    assert result.fidelity < 1


@torch.no_grad()
def test_answers_are_real_positions_and_the_worse_output_counts():
    dense, batch = bert(hf.BertForQuestionAnswering), texts(20)
    other = disturbed(dense)
    samples = [ids[mask == 1][None] for ids, mask in zip(*batch.values(), strict=True)]
    shares = [
        np.mean([top_answers(other(ids)[key], dense(ids)[key]) for ids in samples])
        for key in ("start_logits", "end_logits")
    ]
    assert sl.compare(dense, other, batch).fidelity == pytest.approx(min(shares))


@torch.no_grad()
def test_an_image_backbone_is_scored_by_its_pooled_embedding():
    config = hf.ResNetConfig(embedding_size=4, hidden_sizes=[8], depths=[1])
    dense, x = hf.ResNetModel(config).eval(), torch.randn(4, 3, 16, 16)
    other = disturbed(dense)
    expected = cosine(*(side(x).pooler_output.flatten(1) for side in (other, dense)))
    assert sl.compare(dense, other, x).fidelity == pytest.approx(float(expected), abs=1e-5)


@pytest.mark.parametrize(
    ("build", "outputs", "formula"),
    [
        (mlp, None, r_squared),
        (mlp, "softmax", top_answers),
        (mlp, "embedding", cosine),
        (lambda: mlp(1), None, ranks),
        (lambda: mlp(1), "values", r_squared),
        (lambda: mlp(num_classes=3), None, top_answers),
        (lambda: mlp(num_classes=0), None, cosine),
    ],
)
@torch.no_grad()
def test_plain_tensors(build, outputs, formula):
    dense, x = build(), torch.randn(100, 6)
    other = disturbed(dense)
    result = sl.compare(dense, other, x.split(33), outputs=outputs)
    assert result.fidelity == pytest.approx(float(formula(other(x), dense(x))), abs=1e-5)


def test_a_tensor_that_may_be_logits_shows_the_top_answers_too():
    dense, x = mlp(), torch.randn(100, 6)
    other = disturbed(dense)
    share = top_answers(other(x), dense(x))
    assert f"(R2; equal top answers {share:.3f}) on 100 samples." in str(
        sl.compare(dense, other, x)
    )


def test_nan_is_no_match_and_only_a_perfect_one_reads_1():
    dense, x = mlp(), torch.randn(50, 6)
    dense[2].bias.data[0] = 100  # the argmax of NaNs is 0 too
    other = copy.deepcopy(dense)
    assert "Fidelity: 1.000" in str(sl.compare(dense, other, x))
    other[2].bias.data += 1e-4
    assert "Fidelity: 0.999" in str(sl.compare(dense, other, x))
    other[0].bias.data[0] = torch.nan
    assert sl.compare(dense, other, x, outputs="softmax").fidelity == 0
    with pytest.raises(ValueError, match="batch 0 gives NaN"):
        sl.compare(other, dense, x)
    with pytest.raises(TypeError, match=r"\(50, 3\), got \(50, 4\)"):
        sl.compare(dense, mlp(4), x)
    with pytest.raises(ValueError, match=r"^batch 1 fails"):
        sl.compare(dense, other, [x, x[:, :1]])


def test_both_models_are_timed_warm_in_turns_and_left_as_they_were(monkeypatch):
    dense = nn.Sequential(nn.Linear(6, 4), nn.BatchNorm1d(4), nn.Dropout())
    other, calls, clock = copy.deepcopy(dense).bfloat16(), [], [0.0]

    def tick(seconds):
        clock[0] += seconds if calls.count(seconds) > 1 else 100
        calls.append(seconds)

    dense.register_forward_hook(lambda *_: tick(3))
    other.register_forward_hook(lambda *_: tick(2))
    monkeypatch.setattr(timing, "time", types.SimpleNamespace(perf_counter=lambda: clock[0]))
    result = sl.compare(dense, other, torch.randn(8, 6))
    assert calls[2:6] == [3, 2, 2, 3]
    assert (result.seconds, result.bytes) == ((3, 2), (44 * 4 + 8, 44 * 2 + 8))
    assert "1.50x faster" in str(result)
    assert 0.99 < result.fidelity < 1
    assert (dense.training, dense[1].num_batches_tracked) == (True, 0)


def test_large_outputs_are_recorded_in_bounded_memory(monkeypatch):
    monkeypatch.setattr(fidelity, "_RECORDED_VALUES", 20_000)
    dense, x = mlp(100), torch.randn(4, 10, 50, 6)
    other, reference = disturbed(dense), fidelity.Reference(dense, dict(enumerate(x)))
    held = [each for record in reference._records.values() for each in record[2:]]
    assert sum(each.untyped_storage().nbytes() for each in held) <= 4 * (20_000 + 2000)
    scores, rows = reference.score(other).scores, [m(x).flatten(0, -2).data for m in (other, dense)]
    assert scores["equal top answers"] == pytest.approx(float(top_answers(*rows)))
    assert scores["R2"] == pytest.approx(float(r_squared(*rows)), abs=0.02)


@pytest.mark.parametrize("size", [109, 40, 8, 1])
@pytest.mark.sweep("40")
def test_sparsify_scores_on_a_tenth_that_it_does_not_calibrate_on(size):
    dense, x = mlp(), torch.randn(109, 6)
    recipe, model = {"sparsity": 0.6, "method": "sparsegpt"}, copy.deepcopy(dense)
    kept = torch.cat(tensors_in(hold_out(dense, x.split(size)).batches))
    is_held = ~(x[:, None] == kept).all(2).any(1)
    assert (len(kept), is_held.sum()) == (99, 10)
    assert is_held[:54].any() & is_held[54:].any()

    result = sl.sparsify(model, recipe, calibration=iter(x.split(size)))
    expected = r_squared(model(x[is_held]), dense(x[is_held])).item()
    assert (result.fidelity, result.metric) == (pytest.approx(expected, abs=1e-5), "R2")
    assert "on 10 samples, so only a rough figure" in str(result)
    x[is_held] = torch.randn(10, 6)
    sl.sparsify(dense, recipe, calibration=x.split(size))
    torch.testing.assert_close(dense.state_dict(), model.state_dict(), rtol=0, atol=0)


def test_rows_of_padding_are_no_samples():
    batch = {key: nn.functional.pad(each, (0, 0, 0, 30)) for key, each in texts(20).items()}
    result = sl.sparsify(bert(), 0.5, calibration=batch)
    assert (result.metric, result.held_out.samples) == ("equal top answers", 2)


class Graph(nn.Sequential):
    def forward(self, x, adjacency):
        return super().forward(adjacency @ x)


@pytest.mark.parametrize(
    ("build", "batch"),
    [
        (lambda: nn.GRU(6, 8), lambda: torch.randn(20, 2, 6)),
        (lambda: Graph(nn.Linear(6, 8)), lambda: (torch.randn(20, 6), torch.rand(20, 20))),
    ],
)
def test_time_steps_and_nodes_are_not_taken_for_samples(build, batch):
    batches = [batch() for _ in range(10)]
    few = hold_out(build(), batches[:9])
    assert [*map(id, few.batches)] == [*map(id, batches[:9])]
    assert "not measured: it takes 10 samples, or 10 batches" in str(few.report(build()))
    kept = hold_out(build(), batches).batches
    assert len(kept) == len({*map(id, kept)} & {*map(id, batches)}) == 9


def test_a_model_without_scores_is_still_pruned():
    model = mlp()
    model.register_forward_hook(lambda _, __, output: output.argmax(1))
    result = sl.sparsify(model, 0.5, calibration=torch.randn(40, 6))
    assert (result.sparsity, result.fidelity, result.metric) == (0.5, None, None)
    assert "not measured: expected the model to return a floating-point" in str(result)


def test_a_sentence_transformer_is_scored_by_its_embedding(sentence_transformer):
    dense = sentence_transformer
    batch = dense.preprocess([" ".join(f"w{n}" for n in range(1, 3 + k % 7)) for k in range(30)])
    other = copy.deepcopy(dense)
    result = sl.sparsify(other, 0.5, calibration=[batch])
    assert (result.metric, result.held_out.samples) == ("mean cosine", 3)
    expected = cosine(*(side(dict(batch))["sentence_embedding"] for side in (other, dense)))
    assert sl.compare(dense, other, [batch]).fidelity == pytest.approx(expected.item(), abs=1e-5)


def test_the_reports_examples():
    result = doctest.testmod(report)
    assert result.attempted > result.failed == 0
