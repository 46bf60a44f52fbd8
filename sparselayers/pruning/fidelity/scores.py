"""Record a model's outputs, and score how well another model, or a later state, repeats them."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from sparselayers.core.progress import track
from sparselayers.pruning.batches import evaluating, first_float, samples_in
from sparselayers.pruning.fidelity.outputs import UnreadableOutput, outputs_of

_RECORDED_VALUES = 2**23  # for each output; a language model's logits would take gigabytes
_FEW_ROWS = 100
_NEIGHBOURS, _NEAREST, _MOST_QUERIES = "same 10 nearest neighbours", 10, 1000
_Key = tuple[int, str]  # a batch's number and an output's name

# The first is the fidelity. The others are shown beside it, as they see what it does not.
_METRICS = {
    "softmax": ("equal top answers",),
    "sigmoid": ("equal label sets",),
    "embedding": ("mean cosine", "R2", _NEIGHBOURS),
    "score": ("rank correlation", "R2"),
    "values": ("R2",),
    "unknown": ("R2", "equal top answers"),
}


@dataclass(frozen=True)
class Fidelity:
    """`scores` has the fidelity first, by its metric. `rows` counts predictions, such as tokens."""

    scores: Mapping[str, float]
    samples: int
    rows: int

    @property
    def metric(self) -> str:
        return next(iter(self.scores))

    @property
    def value(self) -> float:
        return self.scores[self.metric]

    def __str__(self) -> str:
        others = "".join(f"; {key} {rounded_down(x)}" for key, x in [*self.scores.items()][1:])
        basis = f"{self.samples:,} sample{'s' * (self.samples != 1)}"
        if self.rows > self.samples:
            basis += f" ({self.rows:,} predictions)"
        caution = ", so only a rough figure" if self.rows < _FEW_ROWS else ""
        return f"{rounded_down(self.value)} ({self.metric}{others}) on {basis}{caution}"


class _Record(NamedTuple):
    """What the metrics need of one output for one batch."""

    kind: str
    shape: torch.Size
    answers: Tensor  # of every row, and -1 where it holds NaN
    values: Tensor  # of as many rows as the memory allows


class Reference:
    """A model's outputs for batches, by their numbers. They are recorded in eval mode."""

    def __init__(
        self, model: nn.Module, batches: Mapping[int, Any], kind: str | None = None
    ) -> None:
        self._batches, self._dtype = batches, first_float(model).dtype
        self._samples = sum(len(samples_in(model, batch)) for batch in batches.values())
        self._kind, self._records = kind, dict[_Key, _Record]()
        self._records = dict(self._run(model, "Recording the dense outputs"))
        for (number, _), record in self._records.items():
            if (record.answers < 0).any():
                raise ValueError(f"expected a finite output, but batch {number} gives NaN.")
        if not self._records:
            raise UnreadableOutput("expected batches with samples, got nothing but padding.")

    def score(self, model: nn.Module) -> Fidelity:
        """Of a model with several outputs, the one that matches least."""
        records = dict(self._run(model, "Measuring the fidelity"))
        pairs: dict[str, list[tuple[_Record, _Record]]] = {}
        for (number, name), wanted in self._records.items():
            own = records.get((number, name))
            if own is None or own.shape != wanted.shape:
                raise UnreadableOutput(
                    f"expected the output {name!r} to have the dense model's rows and features, "
                    f"{tuple(wanted.shape)}, got {own and tuple(own.shape)} for batch {number}."
                )
            pairs.setdefault(name, []).append((own, wanted))
        scored = [_fidelity(each, self._samples) for each in pairs.values()]
        return min(scored, key=lambda each: -math.inf if math.isnan(each.value) else each.value)

    def _run(self, model: nn.Module, description: str) -> Iterator[tuple[_Key, _Record]]:
        cast = first_float(model).dtype != self._dtype
        for number, batch in track(self._batches.items(), description):
            with evaluating(model):
                outputs = outputs_of(model, number, batch, cast=cast, kind=self._kind, pool=True)
            for name, (rows, kind) in outputs.items():
                if rows.numel():
                    wanted = self._records.get((number, name))
                    yield (number, name), self._record(rows, wanted.kind if wanted else kind)

    def _record(self, rows: Tensor, kind: str) -> _Record:
        answers = rows > 0 if kind == "sigmoid" else rows.argmax(1, keepdim=True)
        answers = answers.int().masked_fill_(rows.amax(1, keepdim=True).isnan(), -1)
        count = max(_RECORDED_VALUES // len(self._batches) // rows.shape[1], 1)
        order = torch.randperm(len(rows), generator=torch.Generator().manual_seed(0), device="cpu")
        values = rows[order[: count if "R2" in _METRICS[kind] else 0].to(rows.device)].cpu()
        # A class may be barred by -inf.
        return _Record(kind, rows.shape, answers.cpu(), values.masked_fill_(values.isneginf(), 0))


def _fidelity(pairs: Sequence[tuple[_Record, _Record]], samples: int) -> Fidelity:
    is_equal = torch.cat([(own.answers == wanted.answers).all(1) for own, wanted in pairs])
    widths = {wanted.shape[1] for _, wanted in pairs}
    width = widths.pop() if len(widths) == 1 else 1  # it may be a sequence's length
    sides = ([each.values.reshape(-1, width) for each in side] for side in zip(*pairs, strict=True))
    own, wanted = (torch.cat(side).double() for side in sides)
    formulas = {
        "mean cosine": lambda: F.cosine_similarity(own, wanted).mean().item(),
        "rank correlation": lambda: _rank_correlation(own, wanted),
        "R2": lambda: _r_squared(own, wanted),
        _NEIGHBOURS: lambda: _same_neighbours(own, wanted),
    }
    metrics, agreement = _METRICS[pairs[0][1].kind], is_equal.double().mean().item
    metrics = metrics[: None if len(own) >= _FEW_ROWS else 2]  # among a few, any ten are near
    scores = {metric: min(formulas.get(metric, agreement)(), 1.0) for metric in metrics}
    return Fidelity(scores, samples, len(is_equal))


def _same_neighbours(own: Tensor, wanted: Tensor) -> float:
    """The share of a dense vector's neighbours that its new one finds in the dense index."""
    index, nearest = F.normalize(wanted), []
    for queries in (own, wanted):
        scores = queries[:_MOST_QUERIES] @ index.T
        scores.diagonal().fill_(-math.inf)
        nearest.append(scores.topk(_NEAREST).indices)
    return (nearest[0][:, :, None] == nearest[1][:, None]).any(2).double().mean().item()


def _r_squared(own: Tensor, wanted: Tensor) -> float:
    error, spread = (own - wanted).square().sum(), (wanted - wanted.mean(0)).square().sum()
    return float(1 - error / spread if spread else error == 0)


def _rank_correlation(own: Tensor, wanted: Tensor) -> float:
    """Spearman's. Constant scores have no order, and match only if they are equal."""
    from scipy.stats import spearmanr  # imported late, since it takes half a second

    if any(len(side.unique()) == 1 for side in (own, wanted)):
        return float(torch.equal(own, wanted))
    return float(spearmanr(own[:, 0].numpy(), wanted[:, 0].numpy()).statistic)


def rounded_down(score: float) -> str:
    """To three places, so that only a perfect match reads 1.000."""
    return f"{math.floor(score * 1000 + 1e-6) / 1000 if math.isfinite(score) else score:.3f}"
