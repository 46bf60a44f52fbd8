"""Write what users of commit 98cbe2e may have saved, and the numbers that it gave them.

Run it with that commit installed and `tests` on the path: `python write_98cbe2e.py FOLDER`. It uses
the public interface only, and test_98cbe2e.py builds the same models with the functions below.
"""

import copy
import os
import sys
from pathlib import Path

import peft
import torch
import transformers
from released.write_ba2e537 import seeded
from torch import nn
from transformers.models.mixtral.modeling_mixtral import MixtralExperts
from transformers.pytorch_utils import Conv1D

import sparselayers as sl

STEPS_BEFORE, STEPS_AFTER = range(7), range(7, 20)
IDS = torch.tensor([[1, 5, 7, 2], [3, 3, 9, 4]])
# It leans on each default of recipe version 1: the first rule takes the head and no convolution,
# by magnitude although there is data, and the second empties some rows of the table.
RECIPE = """\
version: 1
prune:
  - {sparsity: 75%, schedule: {start: 2, end: 14, every: 3}}
  - {targets: "*.word_embeddings", types: Embedding, sparsity: 0.9, schedule: {end: 12, every: 4}}
  - {targets: "*.query", sparsity: 0.5, method: movement, schedule: {start: 3, end: 13, every: 5}}
  - {targets: "*.value", sparsity: 0.5, method: wanda, schedule: {end: 12, every: 6}}
train: {lr: 1e-2}
"""
STRUCTURES = {"blocks": "1x4", "n_of_m": "8:16"}


def dense_zoo():
    sizes = {"hidden_size": 16, "intermediate_size": 8, "num_local_experts": 2}
    config = transformers.MixtralConfig(**sizes, experts_implementation="eager")
    layers = {
        **{name: nn.Linear(16, 16) for name in ("linear", "unpruned", *STRUCTURES)},
        "transposed": Conv1D(6, 16),
        "conv1d": nn.Conv1d(4, 6, 3, padding="same"),
        "conv2d": nn.Conv2d(4, 6, 2, stride=2),
        "grouped": nn.Conv2d(4, 6, 2, groups=2),
        "conv3d": nn.Conv3d(4, 6, 2),
        "attention": nn.MultiheadAttention(16, 2),
        "lstm": nn.LSTM(16, 4),
        "gru": nn.GRU(16, 4, bidirectional=True),
        "experts": MixtralExperts(config),
        "table": nn.Embedding(10, 16),
        "bag": nn.EmbeddingBag(10, 16),
        "tied_table": nn.Embedding(10, 16),
        "head": nn.Linear(16, 10, bias=False),
        "bmm": sl.SparseBmm(2, 5, 4, sparsity=0.5),
    }
    layers["head"].weight = layers["tied_table"].weight
    return nn.ModuleDict(layers).eval()


@torch.no_grad()
def run_zoo(zoo):
    x = seeded(0, 2, 4, 16).float()
    shares, chosen = x[0, :, :2].softmax(1).topk(2)
    arguments = {
        **dict.fromkeys(["conv2d", "grouped"], (x.view(2, 4, 4, 4),)),
        **dict.fromkeys(["table", "bag", "tied_table"], (IDS,)),
        "conv3d": (x.view(2, 4, 2, 2, 4),),
        "attention": (x, x, x),
        "experts": (x[0], chosen, shares),
    }
    return {name: layer(*arguments.get(name, (x,))) for name, layer in zoo.items()}


def dense_classifier():
    sizes = {"hidden_size": 8, "intermediate_size": 16, "max_position_embeddings": 4}
    config = transformers.BertConfig(
        vocab_size=12, num_hidden_layers=1, num_attention_heads=2, num_labels=4, **sizes
    )
    return transformers.BertForSequenceClassification(config).eval()


def begin(recipe):
    model = dense_classifier().double()
    optimizer = torch.optim.AdamW(model.parameters(), recipe.train["lr"])
    return model, optimizer, sl.Pruner(model, recipe, optimizer, calibration=[IDS])


def train(model, optimizer, pruner, steps):
    for step in steps:
        optimizer.zero_grad()
        model((IDS + step) % 12, labels=torch.tensor([step % 4, 1])).loss.backward()
        optimizer.step()
        pruner.step()


@torch.no_grad()
def logits_of(model):
    return model.eval()(IDS).logits


def write_zoos():
    zoo = dense_zoo()
    for parameter in zoo.parameters():
        parameter.data.normal_(0, 0.3)
    names = [name for name in zoo if name not in ("unpruned", "tied_table", "head", "bmm")]
    rules = [{"targets": names, "types": ["all", "Embedding", "EmbeddingBag"], "sparsity": 0.6}]
    rules += [{"targets": "blocks", "sparsity": 0.5, "structure": "1x4"}]
    rules += [{"targets": "n_of_m", "structure": "8:16"}]
    report, outputs = sl.sparsify(zoo, {"prune": rules}), {}
    for precision in ("float", "int8"):
        if precision == "int8":
            sl.quantize(zoo, dense=True)
        torch.save(zoo, f"{precision}.pt")
        torch.save(zoo.state_dict(), f"{precision}_state_dict.pt")
        sl.save(zoo, f"{precision}.safetensors")
        outputs[precision] = run_zoo(zoo)
    exported = nn.Sequential(zoo["conv1d"], zoo["blocks"], zoo["unpruned"], zoo["linear"])
    x = seeded(0, 2, 4, 16).float()
    program = torch.export.export(exported, (x,))
    for node in program.graph.nodes:  # they name this machine's folders
        node.meta.pop("stack_trace", None)
    torch.export.save(program, "int8.pt2")
    return report, outputs | {"exported": exported(x).detach()}


def write_run(recipe):
    run = begin(recipe)
    train(*run, STEPS_BEFORE)
    torch.save(run, "run.pt")
    torch.save([part.state_dict() for part in run], "checkpoint.pt")
    train(*run, STEPS_AFTER)
    return {"trained": {name: each.detach() for name, each in run[0].named_parameters()}}


def write_folders():
    model = dense_classifier()
    for parameter in model.parameters():
        parameter.data.normal_(0, 0.3)
    sl.sparsify(model, 0.5)
    model.save_pretrained("bert")
    quantized = sl.quantize(copy.deepcopy(model))
    quantized.save_pretrained("bert_int8", max_shard_size="2kB")
    logits = {"bert": logits_of(model), "bert_int8": logits_of(quantized)}
    config = peft.LoraConfig(r=2, target_modules=["query", "value"], init_lora_weights=False)
    tuned = sl.hf.get_peft_model(sl.hf.from_pretrained("bert"), config)
    tuned.save_pretrained("adapter")
    Path("adapter/README.md").unlink()
    return logits | {"adapter": logits_of(tuned)}


def write():
    torch.manual_seed(0)
    Path("recipe.yaml").write_text(RECIPE)
    recipe, (report, expected) = sl.Recipe.load("recipe.yaml"), write_zoos()
    teacher = nn.Sequential(nn.Linear(16, 8), nn.Tanh(), nn.Linear(8, 4))
    student, x = copy.deepcopy(teacher), seeded(0, 3, 16).float()
    sl.sparsify(student, 0.5)
    distillation = sl.Distillation(student, teacher, outputs="softmax", cache_gb=1)
    expected["loss"] = distillation(x).detach()
    objects = {
        "recipe": recipe,
        "report": report,
        "distillation": distillation,
        "callback": sl.hf.PruningCallback(recipe),
        "lightning": sl.lightning.PruningCallback(recipe),
    }
    torch.save(objects, "objects.pt")
    expected["report"] = {name: [row.type, row.nnz] for name, row in report.layers.items()}
    torch.save(expected | write_run(recipe) | write_folders(), "expected.pt")


if __name__ == "__main__":
    os.chdir(sys.argv[1])  # so that what is saved names no other folder
    write()
