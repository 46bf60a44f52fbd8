"""sl.Distillation against its formula, computed in float64 for one unpadded sample at a time."""

import copy
import pickle

import pytest
import torch
import transformers as hf
from sklearn.datasets import load_digits
from torch import nn

import sparselayers as sl

LENGTHS = [6, 3, 1]
BERT = {"hidden_size": 8, "intermediate_size": 16, "num_attention_heads": 2, "num_hidden_layers": 2}


def bert(kind=hf.BertForSequenceClassification, **options):
    return kind(hf.BertConfig(vocab_size=20, initializer_range=0.5, **BERT, **options))


def gpt2():
    sizes = {"n_embd": 8, "n_head": 2, "n_layer": 2, "bos_token_id": 0, "eos_token_id": 0}
    return hf.GPT2LMHeadModel(hf.GPT2Config(vocab_size=20, initializer_range=0.5, **sizes))


def with_teacher(teacher):
    model = copy.deepcopy(teacher.double().eval())
    sl.sparsify(model, 0.5)
    return model, teacher


def padded_batch():
    mask = (torch.arange(6) < torch.tensor(LENGTHS)[:, None]).long()
    return {"input_ids": torch.randint(20, (3, 6)), "attention_mask": mask}


def samples(batch):
    return [ids[None, :length] for ids, length in zip(batch["input_ids"], LENGTHS, strict=True)]


def divergence(own, wanted, temperature=2):
    p, q = (wanted / temperature).softmax(-1), (own / temperature).softmax(-1)
    return (p * (p / q).log()).sum(-1).mean() * temperature**2


def relative_error(own, wanted):
    return (own - wanted).square().sum() / wanted.square().sum()


def assert_same_loss(actual, expected, model):
    torch.testing.assert_close(actual, expected)
    parameters = list(model.parameters())
    gradients = [
        torch.autograd.grad(loss, parameters, materialize_grads=True) for loss in (actual, expected)
    ]
    torch.testing.assert_close(*gradients)


def test_logits_blocks_and_labels_without_padding():
    model, teacher = with_teacher(bert(num_labels=3))
    batch = {**padded_batch(), "labels": torch.tensor([2, 0, 1])}
    own, wanted = (
        [side(ids, output_hidden_states=True) for ids in samples(batch)]
        for side in (model, teacher)
    )
    logits = [torch.cat([output.logits for output in side]) for side in (own, wanted)]
    errors = [
        relative_error(
            *(torch.cat([o.hidden_states[n][0] for o in side]) for side in (own, wanted))
        )
        for n in (1, 2)
    ]
    on_labels = nn.functional.cross_entropy(logits[0], batch["labels"])
    expected = divergence(*logits, 3) + 5 * sum(errors) / 2 + 0.25 * on_labels
    distillation = sl.Distillation(model, teacher, temperature=3, block_weight=5, label_weight=0.25)
    assert distillation.blocks == ("bert.encoder.layer.0", "bert.encoder.layer.1")
    assert_same_loss(distillation(batch), expected, model)
    distillation(batch).backward()
    assert all(parameter.grad is None for parameter in teacher.parameters())
    assert not model.bert.encoder.layer[0].attention.output._forward_hooks


def yes_or_no(own, wanted):
    p, q = (wanted / 2).sigmoid(), (own / 2).sigmoid()
    return 4 * (p * (p / q).log() + (1 - p) * ((1 - p) / (1 - q)).log()).mean()


@pytest.mark.parametrize(
    ("build", "key", "formula"),
    [
        (gpt2, "logits", divergence),
        (lambda: bert(num_labels=1), "logits", relative_error),
        (lambda: bert(num_labels=3, problem_type="regression"), "logits", relative_error),
        (lambda: bert(problem_type="multi_label_classification"), "logits", yes_or_no),
        (lambda: hf.GPT2Model(gpt2().config), "last_hidden_state", relative_error),
    ],
)
def test_each_kind_of_output(build, key, formula):
    model, teacher = with_teacher(build())
    batch = padded_batch()
    rows = [
        torch.cat([side(ids)[key].flatten(0, -2) for ids in samples(batch)])
        for side in (model, teacher)
    ]
    assert_same_loss(sl.Distillation(model, teacher, block_weight=0)(batch), formula(*rows), model)


def test_answers_are_chosen_among_the_real_positions():
    model, teacher = with_teacher(bert(hf.BertForQuestionAnswering))
    batch = padded_batch()
    parts = [
        divergence(model(ids)[key], teacher(ids)[key])
        for ids in samples(batch)
        for key in ("start_logits", "end_logits")
    ]
    assert_same_loss(sl.Distillation(model, teacher, block_weight=0)(batch), sum(parts) / 6, model)


def mlp():
    return nn.Sequential(nn.Linear(6, 8), nn.ReLU(inplace=True), nn.Linear(8, 4))


def test_named_blocks_are_recorded_before_the_next_layer_overwrites_them():
    (model, teacher), x = with_teacher(mlp()), torch.randn(5, 6).double()
    expected = relative_error(model(x), teacher(x)) + relative_error(model[0](x), teacher[0](x))
    distillation = sl.Distillation(model, teacher, blocks="0", block_weight=1, outputs="values")
    assert_same_loss(distillation((x,)), expected, model)


def test_a_plain_tensor_is_taken_for_logits_and_for_values_unless_its_kind_is_known():
    (model, teacher), x = with_teacher(mlp()), torch.randn(5, 6).double()
    both = divergence(model(x), teacher(x)) + relative_error(model(x), teacher(x))
    assert_same_loss(sl.Distillation(model, teacher)(x), both, model)
    stated = sl.Distillation(model, teacher, outputs="softmax")(x)
    assert_same_loss(stated, divergence(model(x), teacher(x)), model)
    teacher.num_classes = model.num_classes = 4
    assert_same_loss(sl.Distillation(model, teacher)(x), divergence(model(x), teacher(x)), model)


def test_classes_that_are_barred_give_a_finite_gradient():
    (model, teacher), x = with_teacher(mlp()), torch.randn(5, 6).double()
    for side in (model, teacher):
        side.register_forward_hook(lambda *call: call[2] + torch.tensor([0, 0, 0, -torch.inf]))
    own, wanted = model(x)[:, :3], teacher(x)[:, :3]
    expected = divergence(own, wanted) + relative_error(own, wanted)
    assert_same_loss(sl.Distillation(model, teacher)(x), expected, model)


def train(model, loss, steps):
    optimizer = torch.optim.Adam(model.parameters(), 0.01, fused=True)
    for _ in range(steps):
        optimizer.zero_grad()
        loss().backward()
        optimizer.step()
    return model


def distilled(teacher, x, **options):
    model = copy.deepcopy(teacher)
    sl.sparsify(model, 0.8)
    distillation = sl.Distillation(model, teacher, **options)
    return train(model, lambda: distillation(x), 150)


@pytest.mark.parametrize("scale", [1, 15, 1000])
@pytest.mark.sweep("15")
def test_a_model_that_regresses_several_values_learns_them(scale):
    teacher = nn.Sequential(nn.Linear(4, 96), nn.ReLU(), nn.Linear(96, 3))
    x, unseen = torch.randn(2, 256, 4)
    y = (x @ torch.randn(4, 3) / 4).tanh() + 0.5
    train(teacher, lambda: (teacher(x) - y).square().mean(), 100)
    teacher.register_forward_hook(lambda *call: scale * call[2])
    assert relative_error(distilled(teacher, x)(unseen), teacher(unseen)).sqrt() < 0.15


@pytest.mark.slow
def test_a_plain_classifier_does_as_well_as_if_its_outputs_were_stated():
    x, y = map(torch.tensor, load_digits(return_X_y=True))
    x, teacher = x.float() / 16, nn.Sequential(nn.Linear(64, 32), nn.ReLU(), nn.Linear(32, 10))
    train(teacher, lambda: nn.functional.cross_entropy(teacher(x[::3]), y[::3]), 100)
    default, stated = (
        (distilled(teacher, x[::3], outputs=kind)(x).argmax(1) == y)[1::3].float().mean()
        for kind in (None, "softmax")
    )
    assert default > max(stated - 0.01, 0.9)


def test_every_head_is_trained():
    model, teacher = with_teacher(bert(hf.BertModel))
    batch = padded_batch()
    errors = []
    for key in ("last_hidden_state", "pooler_output"):
        rows = [[side(x)[key].flatten(0, -2) for x in samples(batch)] for side in (model, teacher)]
        errors.append(relative_error(*map(torch.cat, rows)))
    assert_same_loss(sl.Distillation(model, teacher, block_weight=0)(batch), sum(errors) / 2, model)


@pytest.mark.parametrize("wrap", [dict, hf.BatchEncoding, lambda batch: (batch,)])
def test_a_sentence_transformer_learns_its_embedding_whatever_the_padding(
    sentence_transformer, wrap
):
    model, teacher = with_teacher(sentence_transformer)
    batch = padded_batch()
    alone = [{"input_ids": ids, "attention_mask": torch.ones_like(ids)} for ids in samples(batch)]
    own, wanted = (
        torch.cat([side(dict(each))["sentence_embedding"] for each in alone])
        for side in (model, teacher)
    )
    loss = sl.Distillation(model, teacher, block_weight=0)(wrap(batch))
    assert_same_loss(loss, relative_error(own, wanted), model)
    longer = {key: nn.functional.pad(each, (0, 4)) for key, each in batch.items()}
    distillation = sl.Distillation(model, teacher, cache_gb=1)
    assert_same_loss(distillation(wrap(longer)), distillation(wrap(batch)), model)
    distillation(wrap(batch)).backward()
    assert all(parameter.grad.any() for parameter in model[2].parameters())
    assert set(batch) == {"input_ids", "attention_mask"}


def test_a_pickle_keeps_the_options_and_the_size_of_the_cache():
    (model, teacher), x = with_teacher(mlp()), torch.randn(5, 6).double()
    distillation = sl.Distillation(model, teacher, temperature=3, blocks="0", cache_gb=1)
    expected, again = distillation(x), pickle.loads(pickle.dumps(distillation))
    assert (again(x), again._capacity) == (expected, 1e9)


def test_a_model_that_equals_its_teacher_has_nothing_to_learn():
    layer = nn.TransformerEncoderLayer(8, 2, 16, dropout=0, batch_first=True)
    teacher = nn.TransformerEncoder(layer, 2)
    padding = padded_batch()["attention_mask"] == 0
    batch = {"src": torch.randn(3, 6, 8), "src_key_padding_mask": padding}
    distillation = sl.Distillation(copy.deepcopy(teacher), teacher)
    assert distillation.blocks == ("layers.0", "layers.1")
    assert distillation(batch).abs() < 1e-5


def test_the_cache_goes_by_contents_and_stops_when_full():
    model, teacher = with_teacher(mlp())
    teacher.bfloat16()
    batches = list(torch.randn(3, 5, 6).double())
    expected = [sl.Distillation(model, teacher)(batch) for batch in batches]
    calls = []
    teacher.register_forward_hook(lambda *_: calls.append(1))
    distillation = sl.Distillation(model, teacher, cache_gb=100e-9)  # two outputs of 40 bytes
    reused = torch.empty_like(batches[0])
    assert [distillation(reused.copy_(batch)) for batch in batches * 2] == expected * 2
    assert len(calls) == 4


@pytest.mark.filterwarnings("ignore::FutureWarning")  # the newer name is not in transformers 5.0
def test_with_gradient_checkpointing():
    model, teacher = with_teacher(bert(hidden_dropout_prob=0, attention_probs_dropout_prob=0))
    batch, distillation = padded_batch(), sl.Distillation(model.train(), teacher)
    expected = distillation(batch)
    model.gradient_checkpointing_enable({"use_reentrant": False})
    assert_same_loss(distillation(batch), expected, model)


@pytest.mark.slow
def test_a_compiled_model_gives_the_whole_loss_or_an_error():
    teacher, x = mlp(), torch.randn(5, 6)
    compiled = torch.compile(model := mlp(), backend="eager")
    distillation = sl.Distillation(compiled, teacher, blocks="2")
    torch.compiler.reset()
    compiled(x)
    with pytest.raises(ValueError, match=r"torch\.compiler\.reset"):
        distillation(x)
    torch.compiler.reset()
    torch.testing.assert_close(distillation(x), sl.Distillation(model, teacher, blocks="2")(x))


def test_under_trainer_accumulated_batches_are_averaged(tmp_path):
    model, teacher = with_teacher(gpt2())
    for module in model.modules():
        if isinstance(module, nn.Dropout):
            module.p = 0.0
    ids, expected = torch.randint(20, (2, 6)), copy.deepcopy(model)
    losses = [sl.Distillation(expected, teacher)({"input_ids": row[None]}) for row in ids]
    (sum(losses) / 2).backward()
    torch.optim.SGD(expected.parameters(), 0.01).step()

    arguments = hf.TrainingArguments(
        tmp_path,
        max_steps=1,
        per_device_train_batch_size=1,
        gradient_accumulation_steps=2,
        optim="sgd",
        learning_rate=0.01,
        max_grad_norm=0,
        use_cpu=True,
        report_to="none",
    )
    data = [{"input_ids": row, "labels": row} for row in ids]
    trainer = hf.Trainer(model, arguments, train_dataset=data, eval_dataset=data)
    sl.Distillation(model, teacher).attach(trainer)
    trainer.train()
    torch.testing.assert_close(model.state_dict(), expected.state_dict())
    assert trainer.evaluate()["eval_loss"] == pytest.approx(expected(ids, labels=ids).loss.item())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"temperature": 0}, "temperature above 0"),
        ({"block_weight": -1}, "block_weight to be a finite number"),
        ({"outputs": "logits"}, "one of"),
        ({"blocks": "22"}, "matches no module of the teacher. Closest: '2'"),
        ({"label_weight": 1}, "returns a `loss`"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(ValueError, match=message):
        sl.Distillation(mlp(), mlp(), **options)(torch.ones(1, 6))


def test_teachers_that_do_not_fit():
    model = mlp()
    with pytest.raises(ValueError, match=r"copy\.deepcopy"):
        sl.Distillation(model, model)
    with pytest.raises(ValueError, match=r"\(1, 1\), got \(1, 4\)"):
        sl.Distillation(model, nn.Linear(6, 1))(torch.ones(1, 6))
    with pytest.raises(ValueError, match=r"has the block 'transformer\.h\.0'"):
        sl.Distillation(model, gpt2())
    with pytest.raises(ValueError, match="was called"):
        sl.Distillation(gpt2(), gpt2(), blocks="transformer.h")(padded_batch())
