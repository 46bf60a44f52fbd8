"""Write what users of commit ba2e537 may have saved, and the numbers that it gave them.

Run it with that commit installed: `python write_ba2e537.py FOLDER`. It uses the public interface
only, and test_ba2e537.py builds the same models with the functions below.
"""

import copy
import sys
from pathlib import Path

import torch
import transformers
from torch import nn
from torch.optim.swa_utils import AveragedModel
from transformers.pytorch_utils import Conv1D

import sparselayers as sl

STEPS_BEFORE, STEPS_AFTER = range(7), range(7, 20)
RECIPE = """\
model:
  - {type: Linear, in_features: 8, out_features: 12}
  - Tanh
  - {type: Linear, in_features: 12, out_features: 12}
  - Tanh
  - {type: Linear, in_features: 12, out_features: 8}
  - Tanh
  - {type: Linear, in_features: 8, out_features: 4}
prune:
  - {targets: ["0"], sparsity: 75%, schedule: {start: 2, end: 14, every: 3}}
  - {targets: ["2"], sparsity: 0.6, method: random, regrow: {method: set, every: 3, end: 15}}
  - {targets: ["4"], sparsity: 0.5, regrow: {method: rigl, every: 4, end: 16}}
  - {targets: ["6"], structure: "2:4", method: wanda, schedule: {type: linear, end: 12, every: 6}}
train: {lr: 1e-2, betas: [0.9, 0.99], note: {by: fixture}}
"""


def seeded(seed, *shape):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed), dtype=torch.float64)


def dense_zoo():
    layers = {
        "linear": nn.Linear(8, 6),
        "conv1d": Conv1D(6, 8),
        "table": nn.Embedding(10, 8, padding_idx=0),
        "bag": nn.EmbeddingBag(10, 8, mode="sum"),
        "encoder": nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 12, batch_first=True), 1),
        "built": sl.SparseLinear(8, 6, sparsity=0.5),
        "copied": sl.SparseLinear.from_dense(Conv1D(6, 8), 0.5),
        "built_table": sl.SparseEmbedding(10, 8, sparsity=0.5, sparse_grad=True),
        "built_bag": sl.SparseEmbeddingBag(10, 8, sparsity=0.5),
        "bmm": sl.SparseBmm(2, 5, 8, sparsity=0.5),
    }
    return nn.ModuleDict(layers).double().eval()


def run_zoo(zoo):
    ids = torch.tensor([[0, 3, 9], [4, 4, 1]])
    inputs = {"encoder": seeded(0, 2, 3, 8), "bmm": seeded(0, 2, 8, 3)}
    return {
        name: layer(ids if "table" in name or "bag" in name else inputs.get(name, seeded(0, 3, 8)))
        for name, layer in zoo.items()
    }


def begin(recipe):
    model = sl.build(recipe).double()
    optimizer = torch.optim.AdamW(model.parameters(), recipe.train["lr"])
    return model, optimizer, sl.Pruner(model, recipe, optimizer, calibration=[seeded(99, 16, 8)])


def train(model, optimizer, pruner, steps):
    for step in steps:
        x = seeded(step, 16, 8)
        optimizer.zero_grad()
        nn.functional.mse_loss(model(x), x[:, :4]).backward()
        optimizer.step()
        pruner.step()


def run_language_model(model):
    return model(torch.tensor([[1, 5, 7, 2]])).logits


def write(folder):
    torch.manual_seed(0)
    (folder / "recipe.yaml").write_text(RECIPE)
    recipe, zoo = sl.Recipe.load(folder / "recipe.yaml"), dense_zoo()
    report = sl.sparsify(zoo, {"targets": ["*", "table", "bag"], "sparsity": 0.6})
    torch.save(zoo, folder / "model.pt")
    torch.save(zoo.state_dict(), folder / "state_dict.pt")
    sl.save(zoo, folder / "model.safetensors")
    layer = zoo["linear"]
    objects = {
        "recipe": recipe,
        "report": report,
        "pattern": layer.pattern,
        "matrix": sl.SparseMatrix(layer.pattern, layer.values.detach()),
        "hollow": sl.SparseLinear(8, 6, sparsity=0.5, device="meta"),
        "average": AveragedModel(layer, multi_avg_fn=sl.ema_multi_avg_fn(0.5), use_buffers=True),
        "callback": sl.hf.PruningCallback(recipe),
        "errors": [sl.RecipeError("bad recipe"), sl.CheckpointError("bad file")],
    }
    torch.save(objects, folder / "objects.pt")

    run = begin(recipe)
    train(*run, STEPS_BEFORE)
    torch.save(run, folder / "run.pt")
    torch.save([part.state_dict() for part in run], folder / "checkpoint.pt")
    train(*run, STEPS_AFTER)

    exported = copy.deepcopy(nn.Sequential(zoo["table"], zoo["linear"]))
    ids = torch.tensor([1, 4, 9])
    program = torch.export.export(exported, (ids,))
    for node in program.graph.nodes:  # they name this machine's folders
        node.meta.pop("stack_trace", None)
    torch.export.save(program, folder / "program.pt2")

    sizes = {"n_embd": 8, "n_head": 2, "n_layer": 1, "n_positions": 8, "vocab_size": 12}
    config = transformers.GPT2Config(bos_token_id=1, eos_token_id=2, **sizes)
    language_model = transformers.GPT2LMHeadModel(config).eval()
    sl.sparsify(language_model, 0.5)
    sl.hf.save_pretrained(language_model, folder / "gpt2")

    with torch.no_grad():
        expected = {
            "zoo": run_zoo(zoo),
            "dense": {name: zoo[name].to_dense() for name in report.layers if name in zoo},
            "report": {name: [row.type, row.nnz] for name, row in report.layers.items()},
            "recipe": recipe.to_dict(),
            "trained": dict(run[0].state_dict()),
            "exported": exported(ids),
            "logits": run_language_model(language_model),
        }
    torch.save(expected, folder / "expected.pt")


if __name__ == "__main__":
    write(Path(sys.argv[1]))
