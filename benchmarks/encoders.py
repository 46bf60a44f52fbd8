"""Score what `sparselayers finetune --speedup` saved, or its dense model, on public test sets.

    python -m benchmarks.encoders embedder MODEL --stsb test.csv --cranfield FOLDER
    python -m benchmarks.encoders reranker MODEL --cranfield FOLDER
    python -m benchmarks.encoders speed MODEL --dense DENSE --texts FILE

STS-B's file has sentence1, sentence2 and score. Cranfield's folder has corpus.jsonl and
queries.jsonl, with id and text, and relevant.tsv, with query and document.
"""

from __future__ import annotations

import argparse
import csv
import json
import random
from functools import partial
from pathlib import Path

import numpy as np
import torch
from scipy.stats import spearmanr
from sentence_transformers import CrossEncoder, SentenceTransformer

import sparselayers as sl
import sparselayers.hf
from benchmarks.timing import interleaved, processor
from sparselayers.cli.pretrained import load_model, load_processor

EMBEDDER, LENGTH, RERANKED = "sentence-transformers/all-MiniLM-L6-v2", 128, 20


def rows_of(file: Path, delimiter: str) -> list[dict[str, str]]:
    with file.open(encoding="utf-8", newline="") as stream:
        return list(csv.DictReader(stream, delimiter=delimiter))


class Cranfield:
    def __init__(self, folder: Path) -> None:
        corpus, queries = (
            [json.loads(line) for line in (folder / name).read_text(encoding="utf-8").splitlines()]
            for name in ("corpus.jsonl", "queries.jsonl")
        )
        self.passages, self.queries = ([row["text"] for row in each] for each in (corpus, queries))
        pairs = {
            (int(r["query"]), int(r["document"])) for r in rows_of(folder / "relevant.tsv", "\t")
        }
        self.gains = np.array([[(q["id"], p["id"]) in pairs for p in corpus] for q in queries])

    def ndcg(self, scores: np.ndarray) -> float:
        """At 10, in percent, over the queries that have a relevant passage."""
        found, ideal = (
            np.take_along_axis(self.gains, np.argsort(-each, 1)[:, :10], 1)
            @ (1 / np.log2(range(2, 12)))
            for each in (scores, self.gains.astype(float))
        )
        return float(100 * np.mean(found[ideal > 0] / ideal[ideal > 0]))


def opened(cls: type, name: str):
    model = cls(name, device="cpu")
    model.max_seq_length = LENGTH
    is_int8 = any("Int8" in type(module).__name__ for module in model.modules())
    return sl.compile(model) if is_int8 else model


def dense_vectors(data: Cranfield) -> tuple[np.ndarray, np.ndarray]:
    dense = opened(SentenceTransformer, EMBEDDER)
    return dense.encode(data.queries), dense.encode(data.passages)


def embedder(arguments: argparse.Namespace) -> None:
    model, data = opened(SentenceTransformer, arguments.model), Cranfield(arguments.cranfield)
    rows = rows_of(arguments.stsb, ",")
    one, other = (model.encode([row[key] for row in rows]) for key in ("sentence1", "sentence2"))
    correlation = spearmanr((one * other).sum(1), [float(row["score"]) for row in rows]).statistic
    print(f"STS-B: {100 * correlation:.1f}")
    queries = model.encode(data.queries)
    for name, index in (("own", model.encode(data.passages)), ("dense", dense_vectors(data)[1])):
        print(f"Cranfield nDCG@10 with the {name} index: {data.ndcg(queries @ index.T):.1f}")


def reranker(arguments: argparse.Namespace) -> None:
    model, data = opened(CrossEncoder, arguments.model), Cranfield(arguments.cranfield)
    queries, index = dense_vectors(data)
    found = np.argsort(-queries @ index.T, 1)[:, :RERANKED]
    pairs = [(q, data.passages[n]) for q, own in zip(data.queries, found, strict=True) for n in own]
    scores = np.full(data.gains.shape, -np.inf)
    np.put_along_axis(scores, found, model.predict(pairs, batch_size=8).reshape(found.shape), 1)
    print(f"Cranfield nDCG@10 after reranking the top {RERANKED}: {data.ndcg(scores):.1f}")


@torch.no_grad()
def speed(arguments: argparse.Namespace) -> None:
    """Of eight texts from the file, against the dense model in int8. Both are compiled."""
    texts = random.Random(0).sample(arguments.texts.read_text(encoding="utf-8").splitlines(), 8)
    options = {"padding": True, "truncation": True, "max_length": LENGTH, "return_tensors": "pt"}
    batch = load_processor(arguments.dense)(texts, **options)
    dense = sl.quantize(load_model(arguments.dense, "cpu"), dense=True)
    models = {"dense": dense, "result": load_model(arguments.model, "cpu")}
    calls = {name: partial(sl.compile(model), **batch) for name, model in models.items()}
    for threads in (1, 2):
        torch.set_num_threads(threads)
        before, after = interleaved(calls, rounds=5).values()
        print(
            f"{processor()}, {threads} threads, {list(batch['input_ids'].shape)} tokens: "
            f"{before * 1e3:.1f} ms -> {after * 1e3:.1f} ms, {before / after:.2f}x"
        )


def main() -> None:
    jobs = {job.__name__: job for job in (embedder, reranker, speed)}
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("job", choices=jobs)
    parser.add_argument("model")
    parser.add_argument("--dense")
    for name in ("--stsb", "--cranfield", "--texts"):
        parser.add_argument(name, type=Path)
    arguments = parser.parse_args()
    jobs[arguments.job](arguments)


if __name__ == "__main__":
    main()
