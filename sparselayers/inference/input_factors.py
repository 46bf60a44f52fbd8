"""Even out the sizes of a layer's inputs before they are rounded to int8.

Neighbouring inputs share a scale, as do a row's weights, so small ones beside large ones are lost.
Each input is multiplied by a factor and its weights are divided by it, which leaves the product as
it was (SmoothQuant, Xiao et al. 2023).
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from sparselayers.nn.formats.int8 import by_input, rounded
from sparselayers.nn.slot import Slot
from sparselayers.pruning.batches import evaluating, token_masks, try_batch
from sparselayers.pruning.calibration.capture import capture_products
from sparselayers.pruning.calibration.products import Product
from sparselayers.pruning.calibration.statistics import rows_by_part

# Factors are held only if they divide the squared error by this much. Without data that is an
# estimate, which rests on an assumption about the inputs.
_MEASURED_GAIN, _ESTIMATED_GAIN = 2, 32
_SMALLEST_FACTOR = 2.0**-40
_SAMPLE_ROWS, _FEWEST_SAMPLE_ROWS = 256, 32  # for a weight, and for each of its experts
_GROUP = 64  # the inputs that share a scale


class InputSample:
    """The sums of squares of all the rows that a matrix has received, and a random few of them."""

    def __init__(self, size: int, cols: int) -> None:
        self.rows = torch.empty(0, cols, dtype=torch.float32, device="cpu")
        self.squares = torch.zeros(cols, dtype=torch.float64, device="cpu")
        self._size, self._keys, self._generator = size, self.rows.new_empty(0), torch.Generator()

    def add(self, rows: Tensor) -> None:
        rows = rows.float().cpu()
        self.squares += torch.linalg.vector_norm(rows, dim=0).double().square()
        keys = torch.rand(len(rows), generator=self._generator, device="cpu")
        keys, chosen = keys.topk(min(self._size, len(keys)))
        keys, rows = torch.cat([self._keys, keys]), torch.cat([self.rows, rows[chosen]])
        self._keys, chosen = keys.topk(min(self._size, len(keys)))
        self.rows = rows[chosen]


def sample_inputs(
    model: nn.Module, groups: Sequence[Sequence[Slot]], batches: list[Any]
) -> dict[Slot, dict[int, InputSample]]:
    """By the first slot of each group that shares a matrix, and by piece. Padding is left out."""
    firsts, masks = {slot: group[0] for group in groups for slot in group}, list[Tensor]()
    samples: dict[Slot, dict[int, InputSample]] = defaultdict(dict)

    def record(product: Product) -> None:
        slot = firsts[product.slot]
        size = max(_SAMPLE_ROWS // slot.pieces, _FEWEST_SAMPLE_ROWS)
        for part, rows in () if product.is_transposed else rows_by_part(product, masks):
            samples[slot].setdefault(part, InputSample(size, rows.shape[1])).add(rows)

    with evaluating(model), capture_products(list(firsts), record):
        for number, batch in enumerate(batches):
            masks = token_masks(model, batch)
            try_batch(model, number, batch)
            own = (each for pieces in samples.values() for each in pieces.values())
            if not all(each.squares.isfinite().all() for each in own):
                raise ValueError(f"calibration batch {number} gives a layer NaN or infinity.")
    return dict(samples)


def input_factors(slot: Slot, matrix: Tensor, samples: Mapping[int, InputSample]) -> Tensor | None:
    """As (pieces, inputs), or None if the inputs are even already."""
    pieces = enumerate(_by_input(slot, matrix))
    factors = torch.stack([_factors(piece, samples.get(number)) for number, piece in pieces])
    return None if (factors == 1).all() else factors


def has_uneven_columns(slot: Slot, matrix: Tensor) -> bool:
    return any(_weight_sizes(piece)[1] for piece in _by_input(slot, matrix))


def _by_input(slot: Slot, matrix: Tensor) -> Tensor:
    return by_input(matrix, slot.pieces, matrix.shape[1] // slot.layout.positions)


def _factors(piece: Tensor, sample: InputSample | None) -> Tensor:
    """For a matrix as (rows, inputs, positions)."""
    weights, is_uneven = _weight_sizes(piece := piece.float())
    none = torch.ones_like(weights)
    if sample is None and not is_uneven:
        return none
    if sample is None:
        # With the weights' sizes as factors, an input is rounded in proportion to what it adds to
        # the output. The gain is that for inputs which all add alike.
        squares = weights[weights > 0].cpu().double().square()
        gain = (squares.mean() / squares.min() + squares.max() * (1 / squares).mean()) / 2
        return _normalised(weights) if gain >= _ESTIMATED_GAIN else none
    inputs = sample.squares.view(len(weights), -1).sum(1).sqrt().to(weights)
    shares = inputs * weights
    if not shares.any():
        return _factors(piece, None)
    # An input that was silent in the sample may not stay so.
    shares = shares.clamp(min=float(shares[shares > 0].median()) / 4)
    rows = sample.rows.to(piece.device).view(-1, *piece.shape[1:])
    choices = [none, _normalised(weights), _normalised(weights / shares.sqrt())]
    errors = [_squared_error(piece, rows, factors) for factors in choices]
    errors[0] /= _MEASURED_GAIN
    return choices[errors.index(min(errors))]


def _normalised(factors: Tensor) -> Tensor:
    """No input grows, so none overflows."""
    return (factors / factors.max()).clamp(min=_SMALLEST_FACTOR)


def _squared_error(piece: Tensor, rows: Tensor, factors: Tensor) -> float:
    """Of the product with both sides rounded as the kernels do it, whatever the device."""
    weight, inputs = ((piece / factors[:, None]).mT, (rows * factors[:, None]).mT)
    weight, inputs = weight.flatten(1), inputs.flatten(1)
    groups = F.pad(inputs, (0, -inputs.shape[1] % _GROUP)).view(-1, _GROUP)
    coarse = _round_rows(groups).view(len(inputs), -1)[:, : inputs.shape[1]]
    error = coarse @ _round_rows(weight).t() - inputs @ weight.t()
    return float(error.cpu().double().square().sum())


def _round_rows(matrix: Tensor) -> Tensor:
    result = rounded(matrix, None)
    return result.values * result.extras["scales"].unsqueeze(1)


def _weight_sizes(piece: Tensor) -> tuple[Tensor, bool]:
    """Each input's mean weight as a share of its row's, and whether they differ beyond chance."""
    sizes, is_kept = piece.abs().float(), piece != 0
    rows = sizes.sum((1, 2), keepdim=True) / is_kept.sum((1, 2), keepdim=True).clamp(min=1)
    counts = is_kept.sum((0, 2))
    means = sizes.div_(rows.masked_fill(rows == 0, 1)).sum((0, 2)) / counts.clamp(min=1)
    logs, counts = means[means > 0].log(), counts[means > 0]
    # For random weights each of these is about 1, and has long tails unless it counts several.
    deviations = (logs - logs.median()).square() * counts
    return means, bool(deviations.mean() > 3 or (deviations[counts >= 4] > 25).any())
