"""Turn a model's layers into frozen int8 ones, unless that would harm, slow or enlarge them."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from sparselayers.core.errors import listed, warn
from sparselayers.core.positions import mask_of
from sparselayers.core.process import finish
from sparselayers.inference.input_factors import has_uneven_columns, input_factors, sample_inputs
from sparselayers.nn.conversion.adapters import adapters, refuse_masked_adapters
from sparselayers.nn.conversion.change import Holding, Holdings, packed, steps_to_quantize, trying
from sparselayers.nn.conversion.convert import adapt_parents
from sparselayers.nn.conversion.kinds import KINDS
from sparselayers.nn.conversion.obstacles import why_not_format
from sparselayers.nn.conversion.ties import find_ties, tied_to
from sparselayers.nn.formats.int8 import Int8Weight, rounded
from sparselayers.nn.formats.weight import sparse_weights
from sparselayers.nn.slot import Slot, slots_of
from sparselayers.pruning.batches import as_batches, evaluating, random_subset
from sparselayers.pruning.fidelity.outputs import outputs_of
from sparselayers.pruning.selection.targets import unwrapped

_Model = TypeVar("_Model", bound=nn.Module)
_Holders = Mapping[int, list[Slot]]  # by the id of their Parameter
_Reasons = dict[Slot, str]  # why each stays in float
_RAW = "it may read raw features, so it is quantised only with `calibration`"
_LEAST_DENSITY = 0.02
_PADDING_BYTES = 4096  # a small layer may grow by this much, since it is padded to whole chunks
_MANY_INPUTS = 256
_TOLERANCE = 0.05  # of the outputs' standard deviation
_ROWS = 256  # of outputs, which suffice to measure an error


def quantize(model: _Model, *, dense: bool = False, calibration: Any = None) -> _Model:
    """Turn sparse linear layers, convolutions and experts into int8, in place, for inference.

    Inputs of unlike size are evened out by a factor each. A layer that int8 would harm, slow down
    or enlarge stays in float, and one warning names them all. After an error nothing has changed.

    Args:
        model: The model, or a part of one.
        dense: Also take the linear layers and experts that are not pruned, and a tied head.
        calibration: Batches of the model's inputs, as for `sparsify`. With them, the inputs' sizes
            and the harm to the outputs are measured. Without, they are judged from the weights.

    Returns:
        `model`.

    Raises:
        ValueError: The model has no layer to quantise, a weight is not finite, or a batch fails.

    >>> model = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 8))
    >>> type(sl.quantize(model, dense=True, calibration=torch.randn(32, 64))[0]).__name__
    'Int8Linear'
    """
    inner = unwrapped(model)
    if not isinstance(dense, bool):
        raise TypeError(f"expected True or False for dense, got {dense!r}.")
    batches = None if calibration is None else as_batches(calibration, model)
    refuse_masked_adapters(model, "quantise")
    names = {s: s.label(path) for path, module in inner.named_modules() for s in slots_of(module)}
    holders = defaultdict(list)
    for slot in names:
        holders[id(slot.parameter)].append(slot)
    taken, left = _select(inner, names, holders, dense, bool(batches))
    if not taken and any(slot.is_quantized for slot in names):
        return model
    if not taken:
        raise ValueError(_why_nothing(left, names, dense))
    for slot in taken:
        _check_weight(slot, names[slot])
    weights = _packed_weights(inner, taken, holders, batches, left)
    if left:
        warn(f"sl.quantize leaves in float: {_listed(left, names)}.")
    finish(*steps_to_quantize(weights), lambda: adapt_parents(inner))
    return model


def _packed_weights(
    model: nn.Module,
    taken: list[Slot],
    holders: _Holders,
    batches: list[Any] | None,
    left: _Reasons,
) -> Holdings:
    """Those of `taken` that gain from int8. The others are added to `left`."""
    left |= {slot: reason for slot in taken if (reason := _why_slower(slot))}
    groups = _same_matrix([slot for slot in taken if slot not in left])
    samples = sample_inputs(model, groups, batches) if batches else {}
    ties, chosen, readers = find_ties(model), set(taken), set(_input_layers(model))
    holdings: dict[Slot, Holding] = {}
    for group in groups:
        first = group[0]
        if first not in samples and readers.intersection(group) and _may_be_raw(first):
            left[first] = _RAW
        source = next((s for s in holders[id(first.parameter)] if s not in chosen), None)
        matrix = first.layout.as_matrix(first.stock_tensor().detach())
        factors = input_factors(first, matrix, samples.get(first, {}))
        integers = rounded(matrix, mask_of(first.pattern) if first.is_sparse else None, factors)
        holdings |= packed(group, Int8Weight, integers, tied_to(first, ties), source)
        if _is_larger(first, holdings[first]):
            left[first] = "it would be larger in int8"
    if batches:
        for slot in _OutputError(model, batches).harmful(_units(holdings, left)):
            left[slot] = "int8 would change the model's outputs by over 5%"
    return {slot: each for unit in _units(holdings, left) for slot, each in unit.items()}


def _select(
    model: nn.Module, names: Mapping[Slot, str], holders: _Holders, dense: bool, is_measured: bool
) -> tuple[list[Slot], _Reasons]:
    """The weights to quantise, and why others stay in float that one would expect among them."""
    spared = {each: why for kind in KINDS for each, why in kind.spared(model).items()}
    taken, left, trained = [], {}, adapters(model)
    pruned_kinds = {slot.kind for slot in names if slot.is_sparse}
    for slot in names:
        # Pruning spares a network's first convolution, which then takes much of its time.
        is_stem = slot.module in spared and slot.layout.positions > 1 and not _why_slower(slot)
        is_stem = is_stem and is_measured and slot.kind in pruned_kinds
        is_pruned = is_stem or bool(sparse_weights(slot.module))
        is_asked = dense and not slot.kind.is_table and slot.module not in trained
        if slot.is_quantized or not (is_pruned or is_asked):
            continue
        if reason := why_not_format(slot, Int8Weight):
            left[slot] = reason
        elif not (is_pruned or slot.kind.gains_unpruned):
            left[slot] = f"{slot.kind.rule_type} layers are quantised only once they are pruned"
        elif not is_pruned and slot.module in spared:
            left[slot] = spared[slot.module].replace("`all`", "it")
        else:
            taken.append(slot)
    for slot in () if dense else taken:
        if other := next((each for each in holders[id(slot.parameter)] if each in left), None):
            left[slot] = f"it is tied to {names[other]!r}, and dense=True gives it an int8 copy"
    # A module turns int8 as a whole.
    kept = {slot.module for slot in left}
    return [slot for slot in taken if slot.module not in kept], left


def _same_matrix(slots: list[Slot]) -> list[list[Slot]]:
    """Layers may share their values, and differ in pattern or, as a Conv1D does, in layout."""
    groups = defaultdict(list)
    for slot in slots:
        pattern = slot.pattern if slot.is_sparse else id(slot.mask)
        groups[id(slot.parameter), slot.layout, pattern].append(slot)
    return list(groups.values())


def _units(holdings: Holdings, left: _Reasons) -> list[Holdings]:
    """Slots with a module or a weight in common turn int8 together, unless one of them is left."""
    units: dict[object, Holdings] = {}  # by each module and placeholder in them
    for slot, holding in holdings.items():
        unit = {**units.get(slot.module, {}), **units.get(id(holding.parameter), {}), slot: holding}
        for each, own in unit.items():
            units[each.module] = units[id(own.parameter)] = unit
    distinct = {id(unit): unit for unit in units.values()}.values()
    return [unit for unit in distinct if left.keys().isdisjoint(unit)]


def _check_weight(slot: Slot, name: str) -> None:
    if slot.parameter.is_meta:
        raise ValueError(
            f"expected weights to quantise, but those of {name!r} are on device meta. Load them "
            "first. sl.load needs no sl.quantize before it."
        )
    values = (slot.parameter if slot.is_sparse else slot.stock_tensor()).detach()
    if not (is_finite := values.float().isfinite()).all():
        raise ValueError(
            f"expected finite weights to quantise, got {values[~is_finite][0]} in {name!r}. "
            "Nothing was changed."
        )


def _why_nothing(left: _Reasons, names: Mapping[Slot, str], dense: bool) -> str:
    wanted = "linear layer, experts or sparse" if dense else "sparse linear layer, experts or"
    found = f" These stay in float: {_listed(left, names)}." if left else ""
    advice = "" if dense else " Call sl.sparsify first, or pass dense=True for dense linear layers."
    return f"the model has no {wanted} convolution to quantise.{found}{advice}"


def _listed(left: _Reasons, names: Mapping[Slot, str]) -> str:
    groups = defaultdict(list)
    for slot, reason in left.items():
        groups[reason].append(repr(names[slot]) if names[slot] else "the model")
    return "; ".join(f"{listed(own)} ({reason})" for reason, own in groups.items())


def _why_slower(slot: Slot) -> str | None:
    if slot.layout.parts > slot.pieces:
        return "a grouped convolution is slower in int8"
    if slot.is_sparse and slot.pattern.nnz < _LEAST_DENSITY * math.prod(slot.layout.shape):
        return "above 98% sparsity, int8 is slower or larger"
    return None


def _is_larger(slot: Slot, holding: Holding) -> bool:
    in_float = sum(getattr(slot.module, key).nbytes for key in slot.keys)
    return sum(each.nbytes for each in holding.buffers) > in_float + _PADDING_BYTES


def _input_layers(model: nn.Module) -> Iterator[Slot]:
    """The weights that may read the model's inputs, as no earlier module has outputs that fit.

    A layer that is passed on its own is not among them.
    """
    if sum(bool(slots_of(module)) for module in model.modules()) < 2:
        return
    widths: set[int] = set()
    for module in model.modules():
        for slot in (slots := slots_of(module)):
            layout = slot.layout
            outputs, inputs = layout.matrix_shape[0], layout.matrix_shape[1] // layout.positions
            # Flattening multiplies a width, and a gate or a split divides it.
            if inputs and not any(inputs % each == 0 or each % inputs == 0 for each in widths):
                yield slot
            widths.add(inputs if slot.kind.is_table else outputs // slot.pieces)
        if not slots:  # a norm, for example
            own = (*module.parameters(recurse=False), *module.buffers(recurse=False))
            widths.update(each.shape[-1] for each in own if each.dim())
        widths -= {0, 1}


def _may_be_raw(slot: Slot) -> bool:
    """Whether an input layer may read a table, whose columns have units of their own.

    Its weights need not show it: training can leave them even while the inputs differ 1,000-fold.
    """
    layout = slot.layout
    if layout.matrix_shape[1] // layout.positions < _MANY_INPUTS:
        return True
    return has_uneven_columns(slot, layout.as_matrix(slot.stock_tensor().detach()))


class _OutputError:
    """Measures how far int8 layers move a model's outputs, on some of the batches."""

    def __init__(self, model: nn.Module, batches: list[Any]) -> None:
        self._model, self._batches = model, batches
        self._expected: dict[int, list[Tensor]] = {}  # by the number of the batch
        order = torch.randperm(len(batches), generator=torch.Generator(), device="cpu")
        for number in order.tolist():
            self._expected[number] = self._outputs(number)
            if sum(min(map(len, each)) for each in self._expected.values()) >= _ROWS:
                break

    def harmful(self, units: Sequence[Holdings]) -> list[Slot]:
        """The weights of the units that exceed the tolerance on their own, found by bisection."""
        holdings = {slot: each for unit in units for slot, each in unit.items()}
        if not holdings or self._error(holdings) <= _TOLERANCE:
            return []
        half = len(units) // 2
        return self.harmful(units[:half]) + self.harmful(units[half:]) if half else list(holdings)

    def _error(self, holdings: Holdings) -> float:
        try:
            with trying(holdings):
                adapt_parents(self._model)
                found = [self._outputs(number) for number in self._expected]
        finally:
            adapt_parents(self._model)
        pairs: dict[tuple[int, int], list[Tensor]] = {}
        for outputs, expected in zip(found, self._expected.values(), strict=True):
            if [each.shape for each in outputs] != [each.shape for each in expected]:
                return math.inf
            for place, pair in enumerate(zip(outputs, expected, strict=True)):
                pairs.setdefault((place, pair[0].shape[1]), []).append(torch.stack(pair))
        return max(_relative_error(*torch.cat(each, 1)) for each in pairs.values())

    def _outputs(self, number: int) -> list[Tensor]:
        """Some rows of each float output, without padding."""
        with evaluating(self._model), torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            outputs = outputs_of(self._model, number, self._batches[number])
        samples = (rows[random_subset(range(len(rows)), _ROWS)] for rows, _ in outputs.values())
        return [rows.float().cpu() for rows in samples]


def _relative_error(found: Tensor, expected: Tensor) -> float:
    is_finite = expected.isfinite()  # a model may mask its logits with -inf
    found, expected = (each.double().where(is_finite, 0) for each in (found, expected))
    spread = (expected - expected.mean(0)).norm() or expected.norm()
    return float(((found - expected).norm() / spread.clamp(min=1e-300)).nan_to_num(math.inf))
